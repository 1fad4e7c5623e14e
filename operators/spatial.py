"""Padding and resizing of the spatial dimensions of a batch."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, elements, tuned_kernel
from blobflow.operators.channels import Ordered, check_size
from blobflow.operators.window import Padded
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Dim, conflict, product
from blobflow.runtime.operator import FLOAT32, NUMBERS, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array


@register
class PadImage(Padded):
    """Adds cells around each image. Negative padding takes cells off."""

    inputs = (Port("X", NUMBERS, rank=3, or_more=True),)
    outputs = (Port("Y", like="X"),)
    # Caffe2 reads a window's arguments here too, and accepts only values that do nothing.
    ignored = tuple(name + end for name in ("kernel", "stride", "dilation") for end in ("", "s", "_h", "_w"))
    unsupported = ("legacy_pad", "global_pooling")
    mode: Literal["constant", "reflect", "edge"] = arg(
        default="constant", doc="New cells hold `value`, mirror the image about its last cell, or repeat that cell."
    )
    value: float = arg(default=0.0, doc="What constant padding holds.")

    def _widths(self, rank: int) -> list[tuple[int, int]]:
        pads = self.spelled("pad", rank, 0)
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def infer(self, x: Spec) -> Spec:
        if x.dtype.kind != "f" and not np.iinfo(x.dtype).min <= self.value <= np.iinfo(x.dtype).max:
            raise NetError(f"value {self.value} does not fit in {x.dtype}")
        sizes = self.sizes(x.shape)
        return self.resized(x, self.channels(x.shape), tuple(map(self._padded, sizes, self._widths(len(sizes)))))

    def _padded(self, size: Dim, width: tuple[int, int]) -> Dim:
        if not isinstance(size, int):
            return None if sum(width) else size
        if size + sum(width) < 0:
            raise ShapeError(f"padding of {width[0]} and {width[1]} takes off more than the {size} cells of X")
        if self.mode == "reflect" and max(width) >= max(size, 1):
            raise ShapeError(f"reflecting {max(width)} cells needs more than that many, but X has {size}")
        if self.mode == "edge" and max(width) > 0 and not size:
            raise ShapeError("X has a spatial dimension of size 0, and so no edge")
        return size + sum(width)

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("spatial", self, request, ELEMENT_WORK * elements(request.outputs[0]))

    def run(self, x: Array) -> Array:
        widths = dict(zip(self.spatial_axes(x.ndim), self._widths(x.ndim - 2), strict=True))
        pairs = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
        options = {"constant_values": self.value} if self.mode == "constant" else {}
        y: Array = self.xp.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], self.mode, **options)
        if min(map(min, pairs)) >= 0:
            return y
        kept = (slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(y.shape, pairs, strict=True))
        return y[tuple(kept)].copy()


@register
class ResizeNearest(Ordered):
    """Resizes each image to int(size * scale) cells, of which cell i is the input's cell int(i / scale)."""

    inputs = (Port("X", NUMBERS, rank=4), Port("scales", FLOAT32, rank=1, optional=True, host=True))
    outputs = (Port("Y", like="X"),)
    height_scale: float = arg(default=1.0, doc="The factor for the height, unless `scales` holds both factors.")
    width_scale: float = arg(default=1.0, doc="The factor for the width.")

    def infer(self, x: Spec, scales: Spec | None = None) -> Spec:
        if scales is not None and conflict(scales.shape[0], 2):
            raise ShapeError(f"scales has {scales.shape[0]} values, but needs one for the height and one for the width")
        factors = (self.height_scale, self.width_scale) if scales is None else scales.value
        sizes = (None, None) if factors is None else tuple(map(_scaled, self.sizes(x.shape), factors))
        return self.resized(x, self.channels(x.shape), sizes)

    def run(self, x: Array, scales: Array | None = None) -> Array:
        factors: Sequence[float] = (self.height_scale, self.width_scale) if scales is None else scales.tolist()
        sizes = tuple(map(_scaled, self.sizes(x.shape), factors))
        shape = self.joined(len(x), self.channels(x.shape), sizes)
        check_size(shape)
        if 0 in shape:
            empty: Array = self.xp.empty(shape, x.dtype)
            return empty
        # The width goes first, so that the larger second pass copies whole rows.
        for axis, factor in reversed(list(zip(self.spatial_axes(4), factors, strict=True))):
            cells = (self.xp.arange(shape[axis], dtype=np.float32) / factor).astype(np.int64)
            x = x.take(np.minimum(cells, x.shape[axis] - 1), axis=axis)
        return x


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise DataError(f"a scale must be positive and finite, not {scale}")
    if not isinstance(size, int):
        return product((size, int(scale))) if scale == int(scale) else None
    # Caffe2 multiplies in float32, which decides how 10 * 0.7 is rounded.
    exact = size * float(np.float32(scale))
    return int(np.float32(exact) if exact < 2**63 else exact)
