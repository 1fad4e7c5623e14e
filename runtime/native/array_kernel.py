"""Emitted kernels that an operator's plain kernel calls on NumPy's arrays, where it cannot be part of a launch."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import Value, load
from blobflow.runtime.native.tasks import ARRAY_DATA, Pointer, compiled

_SHAPE, _STRIDES = ARRAY_DATA + 16, ARRAY_DATA + 24  # an ndarray's fields, which are part of NumPy's binary interface


class ArrayKernel:
    """Compiles `write(*variant, *pointers)` for each combination of dtypes and ranks that it is called with.

    A call takes an ndarray for each Pointer, releases the GIL, and returns the int64 that `write` does, or 0.
    """

    def __init__(self, write: Callable[..., Value | None], *variant: Hashable) -> None:
        self._write, self._variant = write, variant
        self._functions: dict[Hashable, Callable[..., int]] = {}

    def __call__(self, *arrays: Array) -> int:
        kinds = tuple([(array.dtype, array.ndim) for array in arrays])
        function = self._functions.get(kinds) or self._functions.setdefault(kinds, self._compiled(kinds))
        return function(*arrays)

    def _compiled(self, kinds: Sequence[tuple[DType, int]]) -> Any:
        def body(*arrays: Value) -> Value | None:
            return self._write(*self._variant, *(_pointer(x, *kind) for x, kind in zip(arrays, kinds, strict=True)))

        address = compiled(self._write, len(kinds), body, (self._variant, kinds))
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * len(kinds))(address)


def _pointer(array: Value, dtype: DType, rank: int) -> Pointer:
    shape, strides = ([load(load(array + field), offset=8 * i) for i in range(rank)] for field in (_SHAPE, _STRIDES))
    return Pointer(load(array + ARRAY_DATA), dtype, shape, strides)
