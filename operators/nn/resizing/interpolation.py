"""Resizing of feature maps."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.nn.resizing.spatial import scaled_size
from blobflow.operators.nn.windows.adaptive_windows import Spatial, check_spatial
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.formula import polynomial
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.symbolic import is_symbolic, larger
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, UINT8, Port
from blobflow.runtime.op.registry import register

_CUBIC = -0.75  # the parameter of Keys' kernel, as in OpenCV and PyTorch


def cubic_weights(a: float) -> tuple[list[float], list[float]]:
    """Keys' kernel, as the coefficients of a polynomial for distances up to 1, and of one for those from 1 to 2."""
    return [1, 0, -a - 3, a + 2], [-4 * a, 8 * a, -5 * a, a]


def size_as_float(xp: Any, size: int) -> Any:
    """Returns a size for use in float64 arithmetic. A symbolic size becomes a tensor, so that it stays symbolic."""
    return xp.full((), size, np.float64) if is_symbolic(size) else np.float64(size)


def _cubic(x: Array, axis: int, positions: Array) -> Any:
    """Blends the four cells around each position along an axis. Those past an edge repeat it."""
    below = np.floor(positions)
    rest, cells, terms = per_row((positions - below).astype(x.dtype), x.ndim - axis), below.astype(np.int64), []
    for offset in (-1, 0, 1, 2):
        coefficients = cubic_weights(_CUBIC)[offset not in (0, 1)]
        inside = np.minimum(np.maximum(cells + offset, 0), x.shape[axis] - 1)
        terms.append(x.take(inside, axis=axis) * polynomial(np.abs(rest - offset), coefficients))
    return sum(terms[1:], terms[0])


@register
class Interpolate(Spatial):
    """Resizes each spatial dimension from n to m cells, without antialiasing. Cell i of Y lies at r i in X.

    The ratio r is 1 / scale where a scale is given, else n / m. An image that keeps its size is copied.
    """

    inputs = (
        Port("X", FLOATS + UINT8, rank=3, or_more=True),
        Port("target", INDICES + FLOAT32, optional=True, host=True),
    )
    method: Literal["nearest", "bilinear", "bicubic"] = arg(
        default="bilinear", doc="In each dimension, take the cell at or before it, blend two, or blend four."
    )
    size: tuple[int, ...] = arg(default=(), ge=1, doc="The spatial sizes. A `target` of integers replaces them.")
    scale: tuple[float, ...] = arg(
        default=(), doc="Their factors, which give the size where there is none. A `target` of floats replaces it."
    )
    align_corners: bool = arg(default=False, doc="r is (n - 1) / (m - 1), and nearest rounds to the closest cell.")
    half_pixel: bool = arg(default=False, doc="Unless nearest or align_corners: cell i lies at r (i + 0.5) - 0.5.")
    recompute_scale: bool = arg(default=False, doc="A scale only gives the size, and r is n / m.")

    def check(self) -> None:
        if len(self.site.inputs) == 1 and not (self.size or self.scale):
            raise NetError("it needs size, scale or a second input")

    def geometry(self, shape: Any, dtype: Any = None, target: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
        """Returns the output's spatial sizes, and the scale factors if any were given. `dtype` is the target's."""
        size, scale = self.size, self.scale
        if target and dtype.kind == "f":
            scale = tuple(target) * (len(shape) - 2 if len(target) == 1 else 1)
        elif target:
            size = tuple(target)
        if not size:
            size = tuple(f and scaled_size(n, f) for n, f in zip(self.sizes(shape), scale, strict=True))  # type: ignore[misc]
        if any(isinstance(n, int | float) and n < 1 for n in (*size, *self.sizes(shape))):
            raise ShapeError(f"cannot resize {self.sizes(shape)} to {size}")
        return size, () if self.recompute_scale else scale

    def infer(self, x: Spec, target: Spec | None = None) -> Spec:
        for name, values in (("size", self.size), ("scale", self.scale)):
            if values:
                check_spatial(name, len(values), x)
        if target is None:
            return self.resized(x, self.channels(x.shape), self.geometry(x.shape)[0])
        count, rank = product(target.shape), len(x.shape) - 2
        if conflict(count, rank) and (conflict(count, 1) or target.dtype.kind != "f"):
            raise ShapeError(f"target has {count} values, but needs one for each spatial dimension")
        size, _ = self.geometry(x.shape, target.dtype, target.value or (None,) * rank)
        return self.resized(x, self.channels(x.shape), size)

    def positions(self, xp: Any, old: int, new: int, scale: float | None) -> Array:
        """Returns each output cell's coordinate in the input. The ratio is rounded to float32, which decides ties."""
        if self.align_corners:
            ratio = size_as_float(xp, old - 1) / size_as_float(xp, larger(new - 1, 1))
        elif new == 1:
            ratio = np.float64(0)
        elif scale and 0 < scale < math.inf:
            ratio = np.float64(1 / scale)
        else:
            ratio = size_as_float(xp, old) / size_as_float(xp, new)
        cells, ratio = xp.arange(new, dtype=np.float32), ratio.astype(np.float32)
        if self.method == "nearest":
            cells = (cells * ratio).astype(np.float64) + 0.5 * self.align_corners
        elif self.half_pixel and not self.align_corners:
            cells = (cells + 0.5) * ratio - 0.5
        else:
            cells = cells * ratio
        last = size_as_float(xp, old - 1).astype(cells.dtype)
        inside: Array = cells if self.method == "bicubic" else np.minimum(np.maximum(cells, 0), last)
        return inside

    def run(self, x: Array, target: Array | None = None) -> Array:
        given = () if target is None else (target.dtype, target.reshape(-1).tolist())
        size, scale = self.geometry(x.shape, *given)
        shape = self.infer(Spec(x.shape, x.dtype), Spec((len(size),), np.int64, value=size)).shape
        if shape == x.shape:
            return x.copy()
        y = x if self.method == "nearest" else x.astype(np.float32) if x.dtype.kind == "u" else widened(x)
        # The width goes first, so that the larger second pass copies whole rows.
        for axis, factor in reversed(list(zip(self.spatial_axes(x.ndim), scale or (None,) * len(size), strict=True))):
            copies = shape[axis] // x.shape[axis] if self.method == "nearest" and not self.align_corners else 0
            is_whole = copies in (1, 2, 4, 8, 16, 32) and shape[axis] == copies * x.shape[axis]
            if is_whole and shape[axis] < 1 << 24 and factor in (None, copies):
                y = y.repeat(copies, axis)  # the ratio is a power of two, and so is not rounded
                continue
            positions = self.positions(self.xp, x.shape[axis], shape[axis], factor)
            if self.method == "bicubic":
                y = _cubic(y, axis, positions)
                continue
            cells = positions.astype(np.int64)
            lower = y.take(cells, axis=axis)
            if self.method == "bilinear":
                share = per_row((positions - cells).astype(y.dtype), x.ndim - axis)
                lower *= 1 - share
                lower += y.take(np.minimum(cells + 1, x.shape[axis] - 1), axis=axis) * share
            y = lower
        return y.astype(x.dtype, copy=False)
