"""Sums that several families of operators share."""

from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import Tensor, primitive

_WORTH_COMPILING = 1 << 16  # elements


def divide(a: Array, b: Array | int) -> Any:
    """Returns a / b in the dtype of `a`, so integers are truncated toward zero."""
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.itemsize <= 4:  # float64 rounds no quotient of these up to a whole number, and divides faster
        return (a.astype(np.float64) / b).astype(np.int64).astype(a.dtype)
    return (a - np.fmod(a, b)) // b


def long_sum_type(x: Array) -> Any:
    """The dtype for a sum over a batch. NumPy sums pairwise only along the last axis, and otherwise float32 drifts."""
    return x.dtype if isinstance(x, Tensor) else np.float64  # the native kernels add in blocks by themselves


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


@primitive
def add_at(xp: Any, values: Array, indices: Array, size: int) -> Array:
    """Scatter-adds (outer, count, inner) values into zeros of (outer, size, inner): the gradient of a `take`.

    The indices have the shape (count,) or (outer, count), and values from 0 to size - 1.
    """
    outer, _, inner = values.shape
    sums: Array = xp.zeros((outer, size, inner), np.promote_types(values.dtype, np.float32))
    add_into(xp, sums, values, indices)
    return sums.astype(values.dtype, copy=False)


def add_into(xp: Any, sums: Array, values: Array, indices: Array) -> None:
    """As `add_at`, but in place, on contiguous sums of at least float32."""
    (outer, count, inner), size = values.shape, sums.shape[1]
    if type(values) is np.ndarray and values.size >= _WORTH_COMPILING:
        from blobflow.operators.common.scatter_kernels import add_rows

        add_rows(sums, np.ascontiguousarray(indices).reshape(-1, count), np.ascontiguousarray(values, sums.dtype))
    elif values.size:
        rows = xp.arange(outer).reshape(outer, 1) * size + indices.reshape(-1, count)
        cells = rows.reshape(-1, 1) * inner + xp.arange(inner)
        flat = values.reshape(-1).astype(sums.dtype, copy=False)
        xp.add.at(sums.reshape(-1), cells.reshape(-1), flat)  # fastest when flat


@primitive
def put_at(xp: Any, table: Array, indices: Array, rows: Array, adds: bool = False) -> Array:
    """Returns a matrix with the rows written to it, or added, at their indices. The last of a repeated index wins."""
    y = table.astype(np.float32 if adds and table.dtype == np.float16 else table.dtype, order="C")
    if adds:
        xp.add.at(y, indices, rows.astype(y.dtype, copy=False))
    elif type(y) is np.ndarray:
        y[indices] = rows
    elif rows.size:  # a GPU's threads would race for a repeated index
        last = xp.zeros((table.shape[0],), np.int32)
        xp.maximum.at(last, indices, xp.arange(indices.size, dtype=np.int32))
        y[indices] = rows.take(last.take(indices), axis=0)
    return y.astype(table.dtype, copy=False)
