"""Padding and resizing of the spatial dimensions of a batch."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.common.summing import add_at
from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.windows.window import per_dimension, warn_if_ignored
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, check_size, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, NUMBERS, Operator, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
_MODES = "New cells hold `value`, mirror X about its last cell, repeat that cell, or continue from the other end."


@register
class PadImage(Ordered):
    """Adds cells around each image. Negative padding takes cells off."""

    inputs = (Port("X", NUMBERS, rank=3, or_more=True),)
    outputs = (Port("Y", like="X"),)
    # Caffe2 reads a window's arguments here too, and accepts only values that do nothing.
    ignored = tuple(name + end for name in ("kernel", "stride", "dilation") for end in ("", "s", "_h", "_w"))
    unsupported = ("legacy_pad", "global_pooling")
    cost = free
    pad: int | None = arg(default=None, doc="Cells to add on every side. By default, none.")
    pad_t: int | None = arg(default=None, doc="Rows to add at the top. The four sides are given together.")
    pad_l: int | None = arg(default=None, doc="Columns to add on the left.")
    pad_b: int | None = arg(default=None, doc="Rows to add at the bottom.")
    pad_r: int | None = arg(default=None, doc="Columns to add on the right.")
    pads: tuple[int, ...] = arg(default=(), doc="Cells to add at the start of each dimension, then at each end.")
    mode: PadMode = arg(default="constant", doc=_MODES)
    value: float = arg(default=0.0, doc="What constant padding holds.")

    def check(self) -> None:
        warn_if_ignored(self, "pad")

    def widths(self, rank: int) -> list[tuple[int, int]]:
        pads = per_dimension(self, "pad", rank, 0)
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def infer(self, x: Spec) -> Spec:
        if x.dtype.kind != "f" and not np.iinfo(x.dtype).min <= self.value <= np.iinfo(x.dtype).max:
            raise NetError(f"value {self.value} does not fit in {x.dtype}")
        sizes = self.sizes(x.shape)
        return self.resized(x, self.channels(x.shape), tuple(map(self._padded, sizes, self.widths(len(sizes)))))

    def _padded(self, size: Dim, width: tuple[int, int]) -> Dim:
        if not isinstance(size, int):
            return None if sum(width) else size
        if size + sum(width) < 0:
            raise ShapeError(f"padding of {width[0]} and {width[1]} takes off more than the {size} cells of X")
        if self.mode == "reflect" and max(width) >= max(size, 1):
            raise ShapeError(f"reflecting {max(width)} cells needs more than that many, but X has {size}")
        if self.mode == "wrap" and max(width) > size:
            raise ShapeError(f"wrapping {max(width)} cells needs at least that many, but X has {size}")
        if self.mode == "edge" and max(width) > 0 and not size:
            raise ShapeError("X has a spatial dimension of size 0, and so no edge")
        return size + sum(width)

    def run(self, x: Array) -> Array:
        options = {"constant_values": self.value} if self.mode == "constant" else {}
        return self.padded(x, self.widths(x.ndim - 2), **options)

    def padded(self, x: Array, widths: Sequence[tuple[int, int]], **options: float) -> Array:
        by_axis = dict(zip(self.spatial_axes(x.ndim), widths, strict=True))
        pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
        y: Array = self.xp.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], self.mode, **options)
        if min(map(min, pairs)) >= 0:
            return y
        kept = (slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(y.shape, pairs, strict=True))
        return y[tuple(kept)].copy()

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("PadImageGradient", g.dy)


def _added_along(xp: Any, dy: Array, axis: int, cells: Array, size: int) -> Array:
    """The gradient of `take(cells, axis)`: scatter-adds `dy` into zeros that have `size` entries along `axis`."""
    outer, inner = dy.shape[:axis], dy.shape[axis + 1 :]
    sums = add_at(xp, dy.reshape(math.prod(outer), len(cells), math.prod(inner)), cells, size)
    return sums.reshape(*outer, size, *inner)


@register
class PadImageGradient(Gradient[PadImage]):
    """dY without its padding. Each reflected or repeated cell is added to the one that it copied."""

    inputs = (Port("dY", FLOATS, rank=3, or_more=True),)
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec) -> Spec:
        forward, sizes = self.forward, list[Dim]()
        for size, width in zip(forward.sizes(dy.shape), forward.widths(len(dy.shape) - 2), strict=True):
            if isinstance(size, int) and size < sum(width):
                raise ShapeError(f"dY has {size} cells, which is fewer than its padding of {width[0]} and {width[1]}")
            sizes.append(size - sum(width) if isinstance(size, int) else None if sum(width) else size)
        x = forward.resized(dy, forward.channels(dy.shape), tuple(sizes))
        forward.infer(x.but(dtype=dy.dtype))
        return x

    def run(self, dy: Array) -> Array:
        forward = self.forward
        widths = forward.widths(dy.ndim - 2)
        if forward.mode == "constant":
            return forward.padded(dy, [(-before, -after) for before, after in widths], constant_values=0)
        for axis, (before, after) in zip(forward.spatial_axes(dy.ndim), widths, strict=True):
            last = dy.shape[axis] - before - after - 1
            cells = self.xp.arange(dy.shape[axis]) - before
            if forward.mode == "reflect":
                cells = last - np.abs(last - np.abs(cells))
            else:
                cells = cells.clip(0, last) if forward.mode == "edge" else cells % (last + 1)
            dy = _added_along(self.xp, dy, axis, cells, last + 1)
        return dy


@register
class Pad(Operator):
    """PadImage on all the axes of X. `pads` has the cells to add at the start of each axis, and then at each end."""

    inputs = (Port("X", NUMBERS, rank=1, or_more=True), Port("pads", INDICES, rank=1, host=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free
    mode: PadMode = arg(default="constant", doc=_MODES)
    value: float = arg(default=0.0, doc="What constant padding holds.")

    def on_images(self, pads: Sequence[int]) -> PadImage:
        """Returns the operator that pads a batch of one image of one channel, which is X."""
        return PadImage(pads=tuple(pads), mode=self.mode, value=self.value).placed(device=self.site.device)

    def infer(self, x: Spec, pads: Spec) -> Spec:
        rank = len(x.shape)
        if conflict(pads.shape[0], 2 * rank):
            raise ShapeError(f"pads has {pads.shape[0]} values, but needs two for each of X's {rank} axes")
        widths = pads.value or (None,) * 2 * rank
        known = [all(isinstance(width, int) for width in widths[axis::rank]) for axis in range(rank)]
        image = Spec(
            (1, 1, *(size if is_known else None for size, is_known in zip(x.shape, known, strict=True))), x.dtype
        )
        return Spec(self.on_images([width if isinstance(width, int) else 0 for width in widths]).infer(image).shape[2:])

    def run(self, x: Array, pads: Array) -> Array:
        y: Array = self.on_images(pads.tolist()).run(x.reshape(1, 1, *x.shape))
        return y.reshape(y.shape[2:])

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("PadGradient", g.dy, *g.inputs)


@register
class PadGradient(Gradient[Pad]):
    """PadImageGradient on all the axes of dY."""

    inputs = (Port("dY", FLOATS), Port("X", anywhere=True), Pad.inputs[1])
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec, x: Spec, pads: Spec) -> Spec:
        check_gradient(self.forward.infer(x, pads), dY=dy)
        return shaped(x)

    def run(self, dy: Array, x: Array, pads: Array) -> Array:
        on_images = PadImageGradient(pads=tuple(pads.tolist()), mode=self.forward.mode)  # type: ignore[call-arg]
        return on_images.placed(device=self.site.device).run(dy.reshape(1, 1, *dy.shape)).reshape(x.shape)


@register
class ResizeNearest(Ordered):
    """Resizes each image to int(size * scale) cells, of which cell i is the input's cell int(i / scale)."""

    inputs = (Port("X", NUMBERS, rank=4), Port("scales", FLOAT32, rank=1, optional=True, host=True))
    outputs = (Port("Y", like="X"),)
    cost = free
    height_scale: float = arg(default=1.0, doc="The factor for the height, unless `scales` holds both factors.")
    width_scale: float = arg(default=1.0, doc="The factor for the width.")

    def infer(self, x: Spec, scales: Spec | None = None) -> Spec:
        if scales is not None and conflict(scales.shape[0], 2):
            raise ShapeError(f"scales has {scales.shape[0]} values, but needs one for the height and one for the width")
        factors = (self.height_scale, self.width_scale) if scales is None else scales.value
        sizes = (None, None) if factors is None else tuple(map(scaled_size, self.sizes(x.shape), factors))
        return self.resized(x, self.channels(x.shape), sizes)

    def run(self, x: Array, scales: Array | None = None) -> Array:
        factors = self.factors(scales)
        sizes = tuple(map(scaled_size, self.sizes(x.shape), factors))
        shape = self.joined(x.shape[0], self.channels(x.shape), sizes)
        check_size(shape)
        if 0 in shape:
            empty: Array = self.xp.empty(shape, x.dtype)
            return empty
        # The width goes first, so that the larger second pass copies whole rows.
        for axis, factor in reversed(list(zip(self.spatial_axes(4), factors, strict=True))):
            if factor == int(factor) and shape[axis] < 1 << 20:
                x = x.repeat(int(factor), axis)
            else:
                x = x.take(self.cells(shape[axis], factor, x.shape[axis]), axis=axis)
        return x

    def factors(self, scales: Array | None) -> Sequence[float]:
        return (self.height_scale, self.width_scale) if scales is None else scales.tolist()

    def cells(self, count: int, factor: float, size: int) -> Any:
        """Returns the index of the input cell that each of `count` output cells along an axis copies."""
        return np.minimum((self.xp.arange(count, dtype=np.float32) / factor).astype(np.int64), size - 1)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("ResizeNearestGradient", g.dy, *g.inputs)


@register
class ResizeNearestGradient(Gradient[ResizeNearest]):
    """Each cell of dY, added to the cell of X that it copied."""

    inputs = (Port("dY", FLOATS, rank=4), Port("X", rank=4, anywhere=True), ResizeNearest.inputs[1])
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec, x: Spec, scales: Spec | None = None) -> Spec:
        check_gradient(self.forward.infer(x, scales), dY=dy)
        return shaped(x)

    def run(self, dy: Array, x: Array, scales: Array | None = None) -> Array:
        for axis, factor in zip(self.forward.spatial_axes(4), self.forward.factors(scales), strict=True):
            size = x.shape[axis]
            dy = _added_along(self.xp, dy, axis, self.forward.cells(dy.shape[axis], factor, size), size)
        return dy


def scaled_size(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise DataError(f"a scale must be positive and finite, not {scale}")
    if not isinstance(size, int):
        return product((size, int(scale))) if scale == int(scale) else None
    if scale == int(scale) and size * int(scale) < 1 << 24:
        return size * int(scale)
    # Caffe2 multiplies in float32, which decides how 10 * 0.7 is rounded.
    exact = size * float(np.float32(scale))
    return int(np.float32(exact) if exact < 2**63 else exact)
