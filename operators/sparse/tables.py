"""Double buffering for large tables, so that a sparse update takes time only for the rows that it changes.

Values are immutable, so an update needs other memory for its result. Once nothing refers to the version before the
last, its memory is reused: it lacks only the rows that the last update wrote.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array

_LEAST_BYTES = 1 << 18
_LEAST_ROWS_FOR_EACH_CHANGED = 4  # if more of the rows change, copying the whole table is as fast


class _Memory:
    """A new copy of a table. It keeps the descriptions of itself, which take as long to make as many rows to copy."""

    def __init__(self, table: Array) -> None:
        self.array = table.copy()
        self.matrix = self.array.reshape(len(table), table.size // max(len(table), 1)).view(f"i{table.itemsize}")
        self.read_only = {"version": 3, "shape": table.shape, "typestr": table.dtype.str}
        self.read_only["data"] = self.array.ctypes.data, True


class _Version:
    """Owns the memory of one version of a table. As the array's `base`, it lives as long as any view of the array."""

    def __init__(self, memory: _Memory) -> None:
        self.__array_interface__ = memory.read_only
        self.memory, self.matrix = memory.array, memory.matrix
        self.unclaimed = [memory]  # of the updates that want to reuse it, only the first pops it
        # The previous version: a weak reference to it, its `unclaimed`, and the rows in which it is stale.
        self.earlier: tuple[Any, list[_Memory], Array] | None = None


def is_copied_whole(table_bytes: int, rows: int, changed: int) -> bool:
    return table_bytes < _LEAST_BYTES or changed * _LEAST_ROWS_FOR_EACH_CHANGED > rows


def next_version(table: Array, rows: Array) -> tuple[Array, Array]:
    """Returns a copy of the table, and a writable view of that copy.

    The caller must write through the view at once, and only to `rows`, which are on the host.
    """
    if type(table) is not np.ndarray or is_copied_whole(table.nbytes, len(table), rows.size):
        copy = table.copy()
        return copy, copy
    last = table.base if isinstance(table.base, _Version) else None
    version = _Version(_caught_up(last, table))
    version.earlier = last and (weakref.ref(last), last.unclaimed, rows.flatten())
    return np.asarray(version), version.memory


@functools.cache
def _row_copier() -> Callable[..., int]:
    from blobflow.operators.common.scatter_kernels import copy_rows  # it loads LLVM

    return copy_rows


def _caught_up(last: _Version | None, table: Array) -> _Memory:
    if last and last.earlier:
        reference, unclaimed, stale = last.earlier
        try:
            if reference() is None:
                memory = unclaimed.pop()
                _row_copier()(memory.matrix, last.matrix, stale)
                return memory
        except IndexError:  # another update has claimed the memory
            pass
    return _Memory(table)
