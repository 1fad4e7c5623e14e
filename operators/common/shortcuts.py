"""Fast paths for large host arrays, where NumPy's own loop is slow. Small and GPU arrays take the plain call."""

import math
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array

LEAST_SIZE = 1 << 12
_SHORT = 16  # NumPy spends as long on starting an inner loop as on this many elements


def is_large(x: Array) -> bool:
    return x.size >= LEAST_SIZE and type(x) is np.ndarray


def lengthwise(x: Array, axes: tuple[int, ...] | None) -> Array:
    """Returns `x` with strides that give NumPy long inner loops when it reduces or broadcasts over `axes`.

    An operator's result must not keep those strides: later sums would round differently with and without fusion.
    """
    if not (axes and is_large(x) and x.flags.c_contiguous):
        return x
    is_reduced = [axis in axes or axis - x.ndim in axes for axis in range(x.ndim)]
    first = max(
        (axis + 1 for axis in range(x.ndim) if x.shape[axis] > 1 and is_reduced[axis] != is_reduced[-1]), default=0
    )
    longest = max(range(x.ndim), key=x.shape.__getitem__)
    if math.prod(x.shape[first:]) >= _SHORT or x.shape[longest] < 4 * _SHORT:
        return x
    return np.moveaxis(np.moveaxis(x, longest, -1).copy(), -1, longest)


def reduction(method: str, x: Array, axes: tuple[int, ...] | None, **options: Any) -> Any:
    """Calls a reduction such as `x.sum` on `lengthwise(x, axes)`, and returns a result with ordinary strides."""
    relaid = lengthwise(x, axes)
    y = getattr(relaid, method)(axis=axes, **options)
    return y if relaid is x else y.copy()


def chosen(condition: Any, a: Array, b: Array | None = None) -> Array:
    """Like `np.where`, with zeros for a missing `b`, but selects by bit masks to avoid mispredicted branches."""
    if not (is_large(condition) and a.dtype.kind in "fiu" and (b is None or b.dtype == a.dtype)):
        return np.where(condition, a, 0 if b is None else b)
    bits = np.dtype(f"i{a.itemsize}")
    if b is None:
        return (a.view(bits) * condition).view(a.dtype)  # type: ignore[no-any-return]
    result: Array = (a.view(bits) ^ b.view(bits)) * condition
    result ^= b.view(bits)
    return result.view(a.dtype)


def times(a: Array, b: Array) -> Any:
    """Returns a @ b. Large float16 operands go through float32, since NumPy has no BLAS for float16."""
    if a.itemsize == 2 and (is_large(a) or is_large(b)):
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    return a @ b


def row_dots(a: Array, b: Array) -> Any:
    """The sum of each row of a * b."""
    # BLAS would share a longer row among its threads, and the result would depend on their number.
    if is_large(a) and a.dtype != np.float16 and _SHORT <= a.shape[1] <= 1 << 13:
        return np.vecdot(a, b)
    return reduction("sum", a * b, (1,))
