"""The channel order (NCHW or NHWC), and the operators that act on each channel whatever its spatial size."""

import functools
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import (
    Caffe2Operator,
    Gradient,
    as_input,
    check_gradient,
    shaped,
)
from blobflow.operators.common.summing import long_sum_type, summed
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, Shape, conflict, product, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Elementwise, Operator, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

IMAGES = Port("X", FLOATS, rank=2, or_more=True)


class Ordered(Caffe2Operator):
    """The base of operators with an `order` argument, with helpers to find a batch's channel and spatial axes.

    A batch may have any number of spatial dimensions. A convolution's weights have their axes in the same order.
    """

    allocates = True
    order: Literal["NCHW", "NHWC", "nchw", "nhwc"] = arg(
        default="NCHW", doc="Whether the channels come before the spatial dimensions, or last."
    )

    @functools.cached_property
    def channels_last(self) -> bool:
        return self.order.upper() == "NHWC"

    def channel_axis(self, rank: int) -> int:
        return rank - 1 if self.channels_last else 1

    def spatial_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank - 1) if self.channels_last else range(2, rank))

    def channels(self, shape: tuple[Any, ...]) -> Any:
        return shape[self.channel_axis(len(shape))]

    def sizes(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return shape[1:-1] if self.channels_last else shape[2:]

    def joined(self, batch: Dim, channels: Dim, sizes: Shape) -> tuple[Any, ...]:
        return (batch, *sizes, channels) if self.channels_last else (batch, channels, *sizes)

    def resized(self, x: Spec, channels: Dim, sizes: Shape) -> Spec:
        """Returns the spec of a batch with the same samples as `x`, but these channels and spatial sizes."""
        shape = self.joined(x.shape[0], channels, sizes)
        return Spec(shape, layout=x.layout, lod_level=x.lod_level)

    def with_parameters(self, x: Spec, **parameters: Spec) -> Spec:
        """Checks that each parameter has one element per channel of `x`, and returns the spec of a result like `x`."""
        channels = self.channels(x.shape)
        for name, parameter in parameters.items():
            count = product(parameter.shape)
            if conflict(channels, count):
                raise ShapeError(f"X has {channels} channels, but {name} has {count}", self.order_hint(x, count))
            channels = unify(channels, count)
        return self.resized(x, channels, self.sizes(x.shape))

    def order_hint(self, x: Spec, channels: Dim) -> str:
        """Returns a hint for an error if `x` would have these channels in the other order, and otherwise ""."""
        other, axis = ("NCHW", 1) if self.channels_last else ("NHWC", -1)
        return f"order is {self.order}, but X looks like {other}" if x.shape[axis] == channels else ""

    def per_channel(self, values: Array, rank: int) -> Array:
        """Reshapes one value per channel so that it broadcasts against a batch of this rank."""
        ones = (1,) * (rank - 2)
        return values.reshape((1, *ones, values.size) if self.channels_last else (1, values.size, *ones))

    def channel_sums(self, x: Array) -> Array:
        """The sum of each channel over the whole batch."""
        axes = (0, *self.spatial_axes(x.ndim))
        sums: Array = x.sum(axis=axes, dtype=long_sum_type(x))
        return sums.astype(x.dtype)

    def affine(self, x: Array, scale: Array, bias: Array) -> Array:
        y: Array = x * self.per_channel(scale, x.ndim)
        y += self.per_channel(bias, x.ndim)
        return y

    def to_channels_first(self, x: Array) -> Array:
        return self._transposed(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))

    def from_channels_first(self, x: Array) -> Array:
        return self._transposed(x, (0, *range(2, x.ndim), 1))

    def _transposed(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes).copy(order="C") if self.channels_last else x


class ScaleShift(Elementwise, Ordered):
    """Y = X * scale + shift: the elementwise step into which the compiler decomposes a normalisation."""

    inputs = (Port("X"), Port("scale", like="X"), Port("shift", like="X"))
    outputs = (Port("Y", like="X"),)

    def expression(self, x: Array, scale: Array, shift: Array) -> Any:
        return x * scale + shift


class ChannelFactors(Ordered):
    """Computes ScaleShift's scale and shift from a normalisation's parameters, shaped to broadcast by channel."""

    inputs = (Port("parameters", variadic=True),)
    outputs = (Port("scale", like="parameters"), Port("shift", like="parameters"))
    allocates = False
    rank: int = arg(doc="Of the batch.")

    def infer(self, first: Spec, *others: Spec) -> tuple[Spec, Spec]:
        spec = Spec(self.joined(1, product(first.shape), (1,) * (self.rank - 2)))
        return spec, spec

    def factors(self, *parameters: Array) -> tuple[Array, ...]:
        return parameters

    def run(self, *parameters: Array) -> tuple[Array, ...]:
        return tuple(self.per_channel(factor, self.rank) for factor in self.factors(*parameters))


@register
class AffineChannel(Ordered):
    """Y = X * scale + bias, with one scale and one bias per channel."""

    inputs = (IMAGES, Port("scale", like="X"), Port("bias", like="X"))
    outputs = (Port("Y", like="X"),)
    is_learnable: bool = arg(default=False, doc="Whether scale and bias have gradients.")

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> Spec:
        return self.with_parameters(x, scale=scale, bias=bias)

    def run(self, x: Array, scale: Array, bias: Array) -> Array:
        return self.affine(x, scale, bias)

    def decomposed(self, x: Spec) -> tuple[Operator, Operator]:
        return ChannelFactors(order=self.order, rank=len(x.shape)), ScaleShift(order=self.order)

    def gradient(self, g: Backward) -> Gradients:
        if not self.is_learnable:
            return g.gradient_op("AffineChannelGradient", g.dy, g.inputs[1])
        dx, dscale, dbias = g.gradient_op("AffineChannelGradient", g.dy, *g.inputs[:2], outputs=3)
        return dx, dscale, as_input(g, 2, dbias, like=1)


@register
class AffineChannelGradient(Gradient[AffineChannel]):
    """dX = dY * scale. With `is_learnable` it takes X too, and also gives the gradients of scale and bias."""

    inputs = (
        Port("dY", FLOATS, rank=2, or_more=True),
        Port("X", like="dY", optional=True, variadic=True),
        Port("scale", like="dY"),
    )
    outputs = (Port("dX", like="dY"), *(Port(name, like="dY", optional=True) for name in ("dscale", "dbias")))

    def infer(self, dy: Spec, *others: Spec) -> tuple[Spec, ...]:
        *x, scale = others
        if len(x) != self.forward.is_learnable:
            raise NetError("it needs the inputs dY, X and scale with is_learnable=1, and else dY and scale")
        check_gradient(x[0] if x else dy, dY=dy)
        return self.forward.with_parameters(dy, scale=scale), *[shaped(scale)] * (2 * len(x))

    def run(self, dy: Array, *others: Array) -> tuple[Array, ...]:
        forward, (*x, scale) = self.forward, others
        sums = [forward.channel_sums(terms).reshape(scale.shape) for terms in ((dy * x[0], dy) if x else ())]
        return dy * forward.per_channel(scale, dy.ndim), *sums


@register
class PRelu(Ordered):
    """Y = X where it is positive, and X * slope elsewhere. There is one slope, or one per channel."""

    inputs = (IMAGES, Port("slope", like="X"))
    outputs = (Port("Y", like="X"),)

    def infer(self, x: Spec, slope: Spec) -> Spec:
        return self.with_parameters(x, slope=slope) if conflict(product(slope.shape), 1) else x

    def run(self, x: Array, slope: Array) -> Array:
        y: Array = np.minimum(x, 0)
        y *= self.per_channel(slope, x.ndim)
        y += np.maximum(x, 0)
        return y

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("PReluGradient", g.y, g.dy, *g.inputs, outputs=2)


@register
class PReluGradient(Gradient[PRelu]):
    """dX = dY where X is positive, and dY * slope elsewhere. dslope is the sum of dY * X over those other places."""

    inputs = (Port("Y", like="X"), Port("dY", like="X"), *PRelu.inputs)
    outputs = (Port("dX", like="X"), Port("dslope", like="X"))

    def infer(self, y: Spec, dy: Spec, x: Spec, slope: Spec) -> tuple[Spec, Spec]:
        check_gradient(self.forward.infer(x, slope), Y=y, dY=dy)
        return shaped(x), shaped(slope)

    def run(self, y: Array, dy: Array, x: Array, slope: Array) -> tuple[Array, Array]:
        sums = self.forward.channel_sums(dy * np.minimum(x, 0))
        dx = np.where(x > 0, dy, dy * self.forward.per_channel(slope, x.ndim))
        return dx, (summed(sums) if slope.size == 1 else sums).reshape(slope.shape)


@register
class ChannelShuffle(Ordered):
    """Interleaves `group` blocks of channels: the first channel of each block, then the second, and so on."""

    inputs = (Port("X", rank=2, or_more=True),)
    outputs = (Port("Y", like="X"),)
    ignored = ("kernel",)
    cost = free
    group: int = arg(default=1, ge=1, doc="The number of blocks.")

    def infer(self, x: Spec) -> Spec:
        channels = self.channels(x.shape)
        if isinstance(channels, int) and channels % self.group:
            raise ShapeError(f"X has {channels} channels, which group={self.group} does not divide")
        return x

    def run(self, x: Array) -> Array:
        return self.interleaved(x, self.group, self.channels(x.shape) // self.group)

    def interleaved(self, x: Array, count: int, size: int) -> Array:
        axis = self.channel_axis(x.ndim)
        blocks = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        return blocks.swapaxes(axis, axis + 1).copy(order="C").reshape(x.shape)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("ChannelShuffleGradient", g.dy)


@register
class ChannelShuffleGradient(Gradient[ChannelShuffle]):
    """dY with its channels back in their blocks."""

    inputs = (Port("dY", FLOATS, rank=2, or_more=True),)
    outputs = (Port("dX", like="dY"),)
    cost = free

    def infer(self, dy: Spec) -> Spec:
        return self.forward.infer(dy)

    def run(self, dy: Array) -> Array:
        forward = self.forward
        return forward.interleaved(dy, forward.channels(dy.shape) // forward.group, forward.group)
