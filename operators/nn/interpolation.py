"""Resizing of feature maps."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.nn.adaptive_windows import Spatial
from blobflow.operators.nn.spatial import scaled_size
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, UINT8, Port
from blobflow.runtime.op.registry import register


@register
class Interpolate(Spatial):
    """Resizes each image from n to m cells, without antialiasing. Cell i of Y lies at r i in X.

    The ratio r is 1 / scale where a scale is given, else n / m. An image that keeps its size is copied.
    """

    inputs = (Port("X", FLOATS + UINT8, rank=4), Port("target", INDICES + FLOAT32, optional=True, host=True))
    method: Literal["nearest", "bilinear"] = arg(default="bilinear", doc="Take the cell at or before it, or blend two.")
    size: tuple[int, ...] = arg(default=(), ge=1, doc="The height and width. A `target` of integers replaces it.")
    scale: tuple[float, ...] = arg(
        default=(), doc="Their factors, which give the size where there is none. A `target` of floats replaces it."
    )
    align_corners: bool = arg(default=False, doc="r is (n - 1) / (m - 1), and nearest rounds to the closest cell.")
    half_pixel: bool = arg(default=False, doc="For bilinear without align_corners: cell i lies at r (i + 0.5) - 0.5.")

    def check(self) -> None:
        if {len(self.size), len(self.scale)} - {0, 2}:
            raise NetError("size and scale each need two values, for the height and the width")
        if len(self.site.inputs) == 1 and not (self.size or self.scale):
            raise NetError("it needs size, scale or a second input")

    def geometry(self, shape: Any, dtype: Any = None, target: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
        """Returns the output's height and width, and the scale factors if any were given. `dtype` is the target's."""
        size, scale = self.size, self.scale
        if target and dtype.kind == "f":
            scale = (target[0], target[-1])
        elif target:
            size = tuple(target)
        if not size:
            size = tuple(f and scaled_size(n, f) for n, f in zip(self.sizes(shape), scale, strict=True))  # type: ignore[misc]
        if any(isinstance(n, int | float) and n < 1 for n in (*size, *self.sizes(shape))):
            raise ShapeError(f"cannot resize {self.sizes(shape)} to {size}")
        return size, scale

    def infer(self, x: Spec, target: Spec | None = None) -> Spec:
        if target is None:
            return self.resized(x, self.channels(x.shape), self.geometry(x.shape)[0])
        count = product(target.shape)
        if conflict(count, 2) and (conflict(count, 1) or target.dtype.kind != "f"):
            raise ShapeError(f"target has {count} values, but needs one for the height and one for the width")
        size, _ = self.geometry(x.shape, target.dtype, target.value or (None, None))
        return self.resized(x, self.channels(x.shape), size)

    def positions(self, xp: Any, old: int, new: int, scale: float | None) -> Array:
        """Returns each output cell's coordinate in the input. The ratio is rounded to float32, which decides ties."""
        if self.align_corners:
            ratio = (old - 1) / max(new - 1, 1)
        else:
            if not (scale and 0 < scale < math.inf):
                scale = new // old if new % old == 0 else None  # a number even where the sizes are symbolic
            ratio = 0.0 if new == 1 else 1 / scale if scale else old / new
        cells, ratio = xp.arange(new, dtype=np.float32), float(np.float32(ratio))
        if self.method == "nearest":
            cells = (cells * ratio).astype(np.float64) + 0.5 * self.align_corners
        elif self.half_pixel and not self.align_corners:
            cells = np.maximum((cells + 0.5) * ratio - 0.5, 0)
        else:
            cells = cells * ratio
        inside: Array = np.minimum(cells, old - 1)
        return inside

    def run(self, x: Array, target: Array | None = None) -> Array:
        given = () if target is None else (target.dtype, target.reshape(-1).tolist())
        size, scale = self.geometry(x.shape, *given)
        shape = self.infer(Spec(x.shape, x.dtype), Spec((2,), np.int64, value=size)).shape
        if shape == x.shape:
            return x.copy()
        y = x if self.method == "nearest" else x.astype(np.float32) if x.dtype.kind == "u" else widened(x)
        # The width goes first, so that the larger second pass copies whole rows.
        for axis, factor in reversed(list(zip(self.spatial_axes(4), scale or (None, None), strict=True))):
            copies = shape[axis] // x.shape[axis]
            is_exact = (
                copies in (1, 2, 4, 8, 16, 32) and shape[axis] == copies * x.shape[axis] and shape[axis] < 1 << 24
            )
            if self.method == "nearest" and is_exact and factor in (None, copies) and not self.align_corners:
                y = y.repeat(copies, axis)  # the ratio is a power of two, and so is not rounded
                continue
            positions = self.positions(self.xp, x.shape[axis], shape[axis], factor)
            cells = positions.astype(np.int64)
            lower = y.take(cells, axis=axis)
            if self.method == "bilinear":
                share = per_row((positions - cells).astype(y.dtype), 4 - axis)
                lower *= 1 - share
                lower += y.take(np.minimum(cells + 1, x.shape[axis] - 1), axis=axis) * share
            y = lower
        return y.astype(x.dtype, copy=False)
