"""Sums that several families of operators share."""

from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array

_WORTH_COMPILING = 1 << 16  # elements; loading Numba takes half a second


def divide(a: Array, b: Array | int) -> Any:
    """Returns a / b in the dtype of `a`, so integers are truncated toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def summed(x: Array, axes: tuple[int, ...] | None = None, keepdims: bool = False, mean: bool = False) -> Any:
    """The sum or mean over `axes`, by default all, in x's dtype. The mean of nothing is 0."""
    if axes == ():
        return x.copy()
    if x.dtype == np.float16:  # float16 is too narrow for a running sum
        return summed(x.astype(np.float32), axes, keepdims, mean).astype(np.float16)
    y = x.sum(axes, x.dtype, keepdims=keepdims)
    return divide(y, x.size // y.size) if mean and x.size else y


def times(a: Array, b: Array) -> Any:
    """Returns a @ b. On the host float16 goes through float32, since NumPy has no BLAS for it."""
    if a.dtype == np.float16 and type(a) is np.ndarray:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    return a @ b


def sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    """The gradient of broadcasting: sums `x` down to `shape` over the axes along which `shape` was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis in range(x.ndim) if padded[axis] != x.shape[axis])
    return (summed(x, axes) if axes else x).reshape(shape)


def add_at(xp: Any, values: Array, indices: Array, size: int) -> Array:
    """Scatter-adds (outer, count, inner) values into zeros of (outer, size, inner): the gradient of a `take`.

    The indices have the shape (count,) or (outer, count), and values from 0 to size - 1.
    """
    outer, count, inner = values.shape
    sums: Array = xp.zeros(outer * size * inner, np.promote_types(values.dtype, np.float32))
    if type(values) is np.ndarray and values.size >= _WORTH_COMPILING:
        from blobflow.operators.common.scatter_kernels import add_rows

        # Clipped, since another thread may have changed the indices since they were checked.
        places, rows = (
            np.ascontiguousarray(indices, np.int64).clip(0, size - 1),
            np.ascontiguousarray(values, sums.dtype).view(),
        )
        rows.flags.writeable = False  # always read-only, so that Numba compiles one version and not two
        add_rows(sums.reshape(outer, size, inner), places.reshape(-1, count), rows)
    elif values.size:
        rows = xp.arange(outer).reshape(outer, 1) * size + indices.reshape(-1, count)
        cells = rows.reshape(-1, 1) * inner + xp.arange(inner)
        xp.add.at(sums, cells.reshape(-1), values.reshape(-1).astype(sums.dtype, copy=False))  # fastest when flat
    return sums.reshape(outer, size, inner).astype(values.dtype, copy=False)
