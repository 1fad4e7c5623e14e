"""Emitted kernels that Python calls one at a time, where they cannot be part of a launch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p, py_object
from numbers import Integral
from typing import Any

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import INT64, Value, builder, call_named, constant, load, when
from blobflow.runtime.native.tasks import ARRAY_DATA, Pointer, compiled

_SHAPE, _STRIDES = ARRAY_DATA + 16, ARRAY_DATA + 24  # an ndarray's fields, which are part of NumPy's binary interface
_ALIGNMENT = 64
_OUT_OF_MEMORY = -1 << 63


class HostKernel:
    """Compiles `write(*variant, *arguments)` for each combination of dtypes and ranks that it is called with.

    `write` gets a Pointer for an ndarray, a Value for an int, and the address of bytes or a C array. A call
    releases the GIL, and returns the int64 that `write` does, or 0.
    """

    def __init__(self, write: Callable[..., Value | None], *variant: Hashable) -> None:
        self._write, self._variant = write, variant
        self._functions: dict[object, Callable[..., int]] = {}

    def __call__(self, *arguments: Array | int | bytes) -> int:
        kinds = tuple([(x.dtype, x.ndim) if isinstance(x, np.ndarray) else type(x) for x in arguments])
        function = self._functions.get(kinds) or self._functions.setdefault(kinds, self._compiled(kinds))
        if (result := function(*arguments)) == _OUT_OF_MEMORY:
            raise MemoryError("there is no memory left for a kernel's intermediate results")
        return result

    def _compiled(self, kinds: Sequence[tuple[DType, int] | type]) -> Any:
        arrays = [kind if isinstance(kind, tuple) else None for kind in kinds]

        def body(*words: Value) -> Value | None:
            arguments = (_pointer(word, *kind) if kind else word for word, kind in zip(words, arrays, strict=True))
            return self._write(*self._variant, *arguments)

        address = compiled(self._write, len(kinds), body, (self._variant, arrays))
        types = (py_object if isinstance(x, tuple) else c_int64 if issubclass(x, Integral) else c_void_p for x in kinds)
        return CFUNCTYPE(c_int64, *types)(address)


host_kernel = functools.lru_cache(maxsize=256)(HostKernel)


def _pointer(array: Value, dtype: DType, rank: int) -> Pointer:
    shape, strides = ([load(load(array + field), offset=8 * i) for i in range(rank)] for field in (_SHAPE, _STRIDES))
    return Pointer(load(array + ARRAY_DATA), dtype, shape, strides)


@contextlib.contextmanager
def allocated(*sizes: Value) -> Iterator[list[Value]]:
    """Emits code that holds aligned heap blocks of these sizes. If they cannot be had, the call raises MemoryError."""
    *offsets, total = itertools.accumulate(
        ((size + (_ALIGNMENT - 1)) & -_ALIGNMENT for size in sizes), initial=constant(0)
    )
    memory = Value(call_named("malloc", total.ir.type, (total + _ALIGNMENT).ir), INT64)
    with when(memory == 0, likely=False):
        builder().ret(constant(_OUT_OF_MEMORY).ir)
    yield [((memory + (_ALIGNMENT - 1)) & -_ALIGNMENT) + offset for offset in offsets]
    call_named("free", memory.ir.type, memory.ir)
