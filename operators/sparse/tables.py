"""New versions of a large table, in the time that it takes to write the rows that change.

A value never changes, so a sparse update needs other memory for its result. Once nothing refers to the version before
the last, its memory serves: it lacks only the rows that the last update wrote.
"""

import weakref
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array

_LEAST_BYTES = 1 << 18
_MOST_SHARE = 1 / 4  # of the rows. Beyond it, copying them all is as quick


class _Version:
    """The base of one version's array. It lives as long as that array or any view of it."""

    def __init__(self, memory: Array) -> None:
        address, _ = memory.__array_interface__["data"]
        self.__array_interface__ = memory.__array_interface__ | {"data": (address, True)}
        self.memory, self.unclaimed = memory, [memory]  # several updates may start here, and one gets the memory
        self.earlier: tuple[Any, list[Array], Array] | None = None  # a reference, its `unclaimed`, its stale rows


def next_version(table: Array, rows: Array) -> tuple[Array, Array]:
    """A copy of the table as a value, and the same to write to: now, and only in `rows`, which are on the host."""
    if type(table) is not np.ndarray or table.nbytes < _LEAST_BYTES or rows.size > _MOST_SHARE * len(table):
        copy = table.copy()
        return copy, copy
    last = table.base if isinstance(table.base, _Version) else None
    version = _Version(_caught_up(last, table))
    version.earlier = last and (weakref.ref(last), last.unclaimed, rows.flatten())
    return np.asarray(version), version.memory


def _caught_up(last: _Version | None, table: Array) -> Array:
    if last and last.earlier:
        reference, unclaimed, stale = last.earlier
        try:
            if reference() is None:
                memory = unclaimed.pop()
                memory[stale] = table.take(stale, axis=0)
                return memory
        except IndexError:  # another update has it
            pass
    return table.copy()
