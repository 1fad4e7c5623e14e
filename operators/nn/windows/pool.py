"""Pooling."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import widened
from blobflow.operators.nn.windows.window import Dilated, Window, given_values, per_dimension
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import Shape, product
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


@primitive
def pool(xp: Any, x: Array, axes: tuple[int, ...], window: Window, combine: np.ufunc, neutral: float) -> Array:
    """Combines the cells of each window, one axis after another: k + k passes for a k by k window."""
    for dim, axis in enumerate(axes):
        outer = (slice(None),) * axis
        y = xp.full((*x.shape[:axis], window.output[dim], *x.shape[axis + 1 :]), neutral, x.dtype)
        for _, windows, cells in window.taps_along(dim):
            results = y[*outer, windows]
            combine(results, x[*outer, cells], out=results)
        x = y
    return x


@primitive
def unpool(
    xp: Any, x: Array, y: Array, dy: Array, axes: tuple[int, ...], window: Window, passed: Callable[..., Array]
) -> Array:
    """The gradient of a pool: each cell of X gets `passed(x, y, dy)` from each window that covers it."""
    dx: Array = xp.zeros(x.shape, dy.dtype)
    for tap in window.taps():
        cells, windows = (((slice(None),) * axes[0] + index) for index in (tap.cells, tap.windows))
        sums = dx[cells]
        sums += passed(x[cells], y[windows], dy[windows])
    return dx


class Pool(Dilated):
    """The base of pools. It accepts the dilation arguments, as Caffe2 does, but only with the value 1."""

    inputs = (Port("X", FLOATS, rank=3, or_more=True),)
    outputs = (Port("Y", like="X"),)
    ignored = ("group",)
    global_pooling: bool = arg(default=False, doc="One window covers all of X, whatever the kernel.")

    def check(self) -> None:
        super().check()
        if max(given_values(self, "dilation"), default=1) > 1:
            raise NetError(f"a pool's dilation must be 1, not {max(given_values(self, 'dilation'))}")
        if self.global_pooling and (any(given_values(self, "pad")) or max(given_values(self, "stride"), default=1) > 1):
            raise NetError("global_pooling takes no padding and no stride")

    def check_kernel(self) -> None:
        if not self.global_pooling:
            super().check_kernel()

    def window(self, sizes: tuple[int, ...]) -> Window:
        if not self.global_pooling:
            return super().window(sizes)
        zeros, ones = (0,) * len(sizes), (1,) * len(sizes)
        return Window(sizes, sizes, ones, ones, zeros, zeros, ones)

    def output_sizes(self, sizes: Shape) -> Shape:
        rank = len(sizes)
        if self.global_pooling:
            if 0 in sizes:
                raise ShapeError("X has a spatial dimension of size 0")
            return (1,) * rank
        for pad, kernel in zip(
            per_dimension(self, "pad", rank, 0), per_dimension(self, "kernel", rank, 1) * 2, strict=True
        ):
            if pad >= kernel:
                raise ShapeError(f"padding of {pad} must be smaller than the kernel of {kernel}")
        return super().output_sizes(sizes)

    def infer(self, x: Spec) -> Spec:
        return self.resized(x, self.channels(x.shape), self.output_sizes(self.sizes(x.shape)))

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        if self.global_pooling:
            return Cost(others=size_of(inputs[0]))
        return Cost(others=product((size_of(outputs[0]), *per_dimension(self, "kernel", len(inputs[0].shape) - 2, 1))))

    def run(self, x: Array) -> Array:
        window, axes = self.window(self.sizes(x.shape)), self.spatial_axes(x.ndim)
        if x.size and window.is_global:
            return self.over_all(x, axes)
        return self.over_windows(x, axes, window)

    def over_all(self, x: Array, axes: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def over_windows(self, x: Array, axes: tuple[int, ...], window: Window) -> Array:
        raise NotImplementedError


P = TypeVar("P", bound=Pool)


class PoolGradient(Gradient[P]):
    inputs = (*Pool.inputs, Port("Y", like="X"), Port("dY", like="X"))
    outputs = (Port("dX", like="X"),)

    def infer(self, x: Spec, y: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(x), Y=y, dY=dy)
        return shaped(x)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return self.forward.cost(inputs[:1], inputs[1:])

    def run(self, x: Array, y: Array, dy: Array) -> Array:
        window = self.forward.window(self.forward.sizes(x.shape))
        dy = self.per_cell(widened(dy), window)
        if window.is_global:
            dx: Array = self.xp.broadcast_to(self.passed(x, y, dy), x.shape).copy()
        else:
            dx = unpool(self.xp, x, y, dy, self.forward.spatial_axes(x.ndim), window, self.passed)
        return dx.astype(x.dtype, copy=False)

    def per_cell(self, dy: Array, window: Window) -> Array:
        return dy

    def passed(self, x: Array, y: Array, dy: Array) -> Array:
        """Returns the gradient that an input cell `x` gets from a window with output `y` and gradient `dy`."""
        return dy


@register
class MaxPool(Pool):
    """The largest value in each window of each channel. Padding never wins."""

    def over_all(self, x: Array, axes: tuple[int, ...]) -> Array:
        y: Array = x.max(axis=axes, keepdims=True)
        return y

    def over_windows(self, x: Array, axes: tuple[int, ...], window: Window) -> Array:
        return pool(self.xp, x, axes, window, np.maximum, -math.inf)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("MaxPoolGradient", g.x, g.y, g.dy)


@register
class MaxPoolGradient(PoolGradient[MaxPool]):
    """Each window's dY, added to its largest cell. Tied cells all get the whole of it."""

    def passed(self, x: Array, y: Array, dy: Array) -> Array:
        return np.where(x == y, dy, 0)


@register
class AveragePool(Pool):
    """The mean of each window of each channel."""

    count_include_pad: bool = arg(default=False, doc="Count padding as zeros, instead of leaving it out.")

    def over_all(self, x: Array, axes: tuple[int, ...]) -> Array:
        y: Array = widened(x).sum(axis=axes, keepdims=True)
        y /= x.size // y.size
        return y.astype(x.dtype, copy=False)

    def over_windows(self, x: Array, axes: tuple[int, ...], window: Window) -> Array:
        y = pool(self.xp, widened(x), axes, window, np.add, 0)
        y /= self.counts(window, y.dtype)
        return y.astype(x.dtype, copy=False)

    def counts(self, window: Window, dtype: DType) -> Any:
        """Returns the divisor of each window's sum: a number if all have the same, and otherwise an array."""
        if self.count_include_pad or not any(window.before + window.after):
            return math.prod(window.kernel)
        ones = self.xp.ones(self.joined(1, 1, window.image), dtype)
        # Caffe's rounding can put a last window wholly outside X.
        return np.maximum(pool(self.xp, ones, self.spatial_axes(ones.ndim), window, np.add, 0), 1)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("AveragePoolGradient", g.x, g.y, g.dy)


@register
class AveragePoolGradient(PoolGradient[AveragePool]):
    """Each window's dY, shared out among its cells."""

    def per_cell(self, dy: Array, window: Window) -> Array:
        shares: Array = dy / self.forward.counts(window, dy.dtype)
        return shares


@register
class MaxPool1D(MaxPool):
    """Another name for MaxPool."""


@register
class MaxPool1DGradient(MaxPoolGradient):
    """Another name for MaxPoolGradient."""


@register
class MaxPool2D(MaxPool):
    """Another name for MaxPool."""


@register
class MaxPool2DGradient(MaxPoolGradient):
    """Another name for MaxPoolGradient."""


@register
class MaxPool3D(MaxPool):
    """Another name for MaxPool."""


@register
class MaxPool3DGradient(MaxPoolGradient):
    """Another name for MaxPoolGradient."""


@register
class AveragePool1D(AveragePool):
    """Another name for AveragePool."""


@register
class AveragePool1DGradient(AveragePoolGradient):
    """Another name for AveragePoolGradient."""


@register
class AveragePool2D(AveragePool):
    """Another name for AveragePool."""


@register
class AveragePool2DGradient(AveragePoolGradient):
    """Another name for AveragePoolGradient."""


@register
class AveragePool3D(AveragePool):
    """Another name for AveragePool."""


@register
class AveragePool3DGradient(AveragePoolGradient):
    """Another name for AveragePoolGradient."""


@register
class LpPool(Pool):
    """The p-norm of each window."""

    gradient = refuses("it is implemented for inference only")
    p: float | int = arg(default=2.0, doc="The exponent.")

    def check(self) -> None:
        super().check()
        if not self.p > 0:
            raise NetError(f"p must be positive, not {self.p}")

    def run(self, x: Array) -> Array:
        window, axes = self.window(self.sizes(x.shape)), self.spatial_axes(x.ndim)
        y: Array = pool(self.xp, np.abs(widened(x)) ** self.p, axes, window, np.add, 0) ** (1 / self.p)
        return y.astype(x.dtype, copy=False)
