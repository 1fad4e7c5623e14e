"""Pooling and padding whose windows follow from the size of the image."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.windows.pool import (
    AveragePool,
    AveragePoolGradient,
    MaxPool,
    MaxPoolGradient,
    Pool,
    PoolGradient,
    pool,
)
from blobflow.operators.nn.windows.window import LegacyPad, Window, per_dimension
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, Shape
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def same_padding(size: int, kernel: int, stride: int) -> tuple[int, int]:
    """Returns the SAME padding before and after a dimension: the least that fits a window at every stride.

    If the total is odd, the extra cell goes after.
    """
    total = max((size - 1) // stride * stride + kernel - size, 0)
    return total // 2, total - total // 2


def check_spatial(name: str, count: int, x: Spec) -> None:
    if count != len(x.shape) - 2:
        raise ShapeError(
            f"{name} has {counted(count, 'value')}, but X has {counted(len(x.shape) - 2, 'spatial dimension')}"
        )


class Spatial(ExtensionOperator, Ordered):
    outputs = (Port("Y", like="X"),)


class OverhangingPool(Pool):
    """A pool whose windows may reach past the padding.

    Each dimension has (size + padding - kernel) / stride + 1 windows, with the division rounding toward zero.
    """

    from_caffe2 = False
    legacy_pad: int = arg(default=0, ge=0, le=2, doc="1: no padding. 2: the least that gives a window at every stride.")
    ceil_mode: bool = arg(default=False, doc="Round the number of windows up, even if the last holds no cell of X.")

    def _slide(self, dim: int, rank: int, size: int) -> tuple[int, ...]:
        """Returns the kernel, stride, dilation, padding before and after, and output size of one dimension."""
        kernel, stride = per_dimension(self, "kernel", rank, 1)[dim], per_dimension(self, "stride", rank, 1)[dim]
        before, after = per_dimension(self, "pad", rank, 0)[dim::rank]
        if self.legacy_pad == LegacyPad.SAME:
            before, after = same_padding(size, kernel, stride)
        room = size + before + after - kernel + (stride - 1) * self.ceil_mode
        if not size or room <= -stride:
            raise ShapeError(f"the window spans {kernel} cells, but X has {size + before + after} with its padding")
        last = max(room, 0) // stride
        return kernel, stride, 1, before, max(0, last * stride + kernel - size - before), last + 1

    def window(self, sizes: tuple[int, ...]) -> Window:
        if self.global_pooling:
            return super().window(sizes)
        return Window(sizes, *zip(*(self._slide(dim, len(sizes), n) for dim, n in enumerate(sizes)), strict=True))

    def output_sizes(self, sizes: Shape) -> Shape:
        if self.global_pooling:
            return super().output_sizes(sizes)
        return tuple(self._slide(dim, len(sizes), n)[-1] if isinstance(n, int) else None for dim, n in enumerate(sizes))

    def is_usual(self, window: Window) -> bool:
        """Whether Caffe2's pool gives the same result for these windows, so that its tuned kernel can be used."""
        return all(pad < size for pad, size in zip(window.before + window.after, window.kernel * 2, strict=True))

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return super().tuned(request) if self.is_usual(self.window(self.sizes(request.inputs[0].shape))) else None


@register
class OverhangingMaxPool(OverhangingPool, MaxPool):
    """MaxPool whose windows may reach past the padding. One that holds no cell gives the lowest finite number."""

    def over_windows(self, x: Array, axes: tuple[int, ...], window: Window) -> Array:
        lowest = -math.inf if self.is_usual(window) else float(np.finfo(x.dtype).min)
        return pool(self.xp, x, axes, window, np.maximum, lowest)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("OverhangingMaxPoolGradient", g.x, g.y, g.dy)


@register
class OverhangingMaxPoolGradient(MaxPoolGradient, PoolGradient[OverhangingMaxPool]):
    """MaxPoolGradient for the windows of OverhangingMaxPool."""


@register
class OverhangingAveragePool(OverhangingPool, AveragePool):
    """AveragePool whose windows may reach past the padding. One that counts no cell gives NaN."""

    count_include_pad: bool = arg(
        default=False, doc="Count padding as zeros, but no more cells past the end of X than come before its start."
    )

    def is_usual(self, window: Window) -> bool:
        overhangs = any(after > before for before, after in zip(window.before, window.after, strict=True))
        return super().is_usual(window) and not (overhangs and self.count_include_pad)

    def counts(self, window: Window, dtype: DType) -> Any:
        if self.is_usual(window):
            return super().counts(window, dtype)
        rank = len(window.image) + 2
        total: Any = 1
        for dim, axis in enumerate(self.spatial_axes(rank)):
            margin = window.before[dim] * self.count_include_pad
            starts = self.xp.arange(window.output[dim]) * window.strides[dim] - window.before[dim]
            counts = np.minimum(starts + window.kernel[dim], window.image[dim] + margin) - np.maximum(starts, -margin)
            total = per_row(counts.astype(dtype), rank - axis) * total
        return total

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("OverhangingAveragePoolGradient", g.x, g.y, g.dy)


@register
class OverhangingAveragePoolGradient(AveragePoolGradient, PoolGradient[OverhangingAveragePool]):
    """AveragePoolGradient for the windows of OverhangingAveragePool."""


class AdaptivePool(Spatial):
    inputs = (Port("X", FLOATS, rank=3, or_more=True),)
    output_size: tuple[int, ...] = arg(ge=1, doc="The size of Y in each spatial dimension.")

    def infer(self, x: Spec) -> Spec:
        check_spatial("output_size", len(self.output_size), x)
        if 0 in self.sizes(x.shape):
            raise ShapeError("X has a spatial dimension of size 0")
        return self.resized(x, self.channels(x.shape), self.output_size)

    def run(self, x: Array) -> Array:
        y = widened(x)
        if max(self.output_size) == 1:  # one reduction, of all spatial dimensions together
            axes, shape = self.spatial_axes(x.ndim), self.joined(x.shape[0], self.channels(x.shape), self.output_size)
            cells = y.reshape(self.joined(*(shape[0], self.channels(shape)), (1, math.prod(self.sizes(x.shape)))))
            return self.combined(cells, axes[0], None).reshape(shape).astype(x.dtype, copy=False)  # type: ignore[no-any-return]
        for axis, count in zip(self.spatial_axes(x.ndim), self.output_size, strict=True):
            size = y.shape[axis]
            if size % count == 0:
                y = self.combined(y.reshape(*y.shape[:axis], count, size // count, *y.shape[axis + 1 :]), axis, None)
                continue
            edges = self.xp.arange(count + 1).reshape(-1, 1) * size
            starts, stops = edges[:-1] // count, (edges[1:] + (count - 1)) // count
            cells = starts + self.xp.arange(size // count + 2)
            inside = cells < stops
            y = self.combined(y.take(np.minimum(cells, stops - 1), axis=axis), axis, inside)
        return y.astype(x.dtype, copy=False)

    def combined(self, windows: Array, axis: int, inside: Array | None) -> Any:
        """Reduces each window to one value.

        The windows lie along `axis`, and their cells along the next axis. A shorter window is filled up with copies of
        its last cell, where `inside` is false. `inside` is None if all windows have the same size.
        """
        raise NotImplementedError


@register
class AdaptiveAveragePool(AdaptivePool):
    """Averages n cells down to m: cell i is the mean of those from floor(i n / m) up to ceil((i + 1) n / m)."""

    def combined(self, windows: Array, axis: int, inside: Array | None) -> Any:
        if inside is None:
            return windows.sum(axis=axis + 1) / windows.shape[axis + 1]
        inside = inside.reshape(*inside.shape, *[1] * (windows.ndim - 2 - axis))
        return np.where(inside, windows, 0).sum(axis=axis + 1) / inside.sum(axis=1, dtype=windows.dtype)


@register
class AdaptiveMaxPool(AdaptivePool):
    """The largest value in each of AdaptiveAveragePool's windows."""

    def combined(self, windows: Array, axis: int, inside: Array | None) -> Any:
        return windows.max(axis=axis + 1)


class SamePadding(Spatial):
    cost = free
    kernels: tuple[int, ...] = arg(ge=1, doc="The window's size in each spatial dimension.")
    strides: tuple[int, ...] = arg(ge=1, doc="The step between windows in each.")

    def check(self) -> None:
        if len(self.kernels) != len(self.strides):
            raise NetError(f"there are {len(self.kernels)} kernels, but {len(self.strides)} strides")

    def margins(self, sizes: Shape) -> list[Any]:
        """Returns the SAME padding before and after each dimension, or None for a dimension of unknown size."""
        steps = zip(sizes, self.kernels, self.strides, strict=True)
        return [same_padding(n, kernel, stride) if isinstance(n, int) else None for n, kernel, stride in steps]

    def changed(self, x: Spec, like: Spec, sign: int) -> Spec:
        for spec in (x, like):
            check_spatial("kernels", len(self.kernels), spec)
        sizes: list[Dim] = [
            size + sign * sum(margin) if margin and isinstance(size, int) else None
            for size, margin in zip(self.sizes(x.shape), self.margins(self.sizes(like.shape)), strict=True)
        ]
        if any(isinstance(size, int) and size < 1 for size in sizes):
            raise ShapeError("a spatial dimension of X leaves no output")
        return self.resized(x, self.channels(x.shape), tuple(sizes))


@register
class PadSame(SamePadding):
    """Adds the fewest zeros that make room for a window at every stride. The odd cell goes last."""

    inputs = (Port("X", FLOATS, rank=3, or_more=True),)

    def infer(self, x: Spec) -> Spec:
        return self.changed(x, x, 1)

    def run(self, x: Array) -> Any:
        none: Any = (0, 0)
        return self.xp.pad(x, self.joined(none, none, tuple(self.margins(self.sizes(x.shape)))))


@register
class CropSame(SamePadding):
    """Takes off X the cells that PadSame would add to `like`."""

    inputs = (Port("X", FLOATS, rank=3, or_more=True), Port("like", rank=3, or_more=True, anywhere=True))

    def infer(self, x: Spec, like: Spec) -> Spec:
        return self.changed(x, like, -1)

    def run(self, x: Array, like: Array) -> Any:
        whole: Any = slice(None)
        kept: Any = tuple(slice(before, -after or None) for before, after in self.margins(self.sizes(like.shape)))
        return x[self.joined(whole, whole, kept)].copy()
