"""Where the channels are, NCHW or NHWC, and the operators that need to know nothing more."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, Caffe2Operator, elements, tuned_kernel
from blobflow.proto.errors import ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Dim, Shape, conflict, product, unify
from blobflow.runtime.operator import FLOATS, Elementwise, Operator, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array

_MOST_ELEMENTS = 1 << 56  # beyond any memory, and short of where NumPy's own arithmetic overflows


def widened(x: Array) -> Array:
    """float16 as float32, for a long sum to keep its precision. Other floats are not copied."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def check_size(shape: Shape) -> None:
    """For a shape that follows from arguments or values, and so may be of any size."""
    size = product(dim for dim in shape if isinstance(dim, int) and dim)
    if isinstance(size, int) and size > _MOST_ELEMENTS:
        raise ShapeError(f"the output would have {size} elements, which no memory holds")


class Ordered(Caffe2Operator):
    """Takes a batch with channels and any number of spatial dimensions. A filter has its axes in the same order."""

    allocates = True
    order: Literal["NCHW", "NHWC", "nchw", "nhwc"] = arg(
        default="NCHW", doc="Whether the channels come before the spatial dimensions, or last."
    )

    @property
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
        """The same samples with other dimensions."""
        shape = self.joined(x.shape[0], channels, sizes)
        check_size(shape)
        return Spec(shape, layout=x.layout, lod_level=x.lod_level)

    def with_parameters(self, x: Spec, **parameters: Spec) -> Spec:
        """A result like X, given that each parameter has one element per channel."""
        channels = self.channels(x.shape)
        for name, parameter in parameters.items():
            count = product(parameter.shape)
            if conflict(channels, count):
                raise ShapeError(f"X has {channels} channels, but {name} has {count}", self.order_hint(x, count))
            channels = unify(channels, count)
        return self.resized(x, channels, self.sizes(x.shape))

    def order_hint(self, x: Spec, channels: Dim) -> str:
        """For an X that lacks these channels: whether it would have them in the other order."""
        other, axis = ("NCHW", 1) if self.channels_last else ("NHWC", -1)
        return f"order is {self.order}, but X looks like {other}" if x.shape[axis] == channels else ""

    def per_channel(self, values: Array, rank: int) -> Array:
        """Shaped to broadcast against a batch of this rank."""
        return values.reshape(self.joined(1, values.size, (1,) * (rank - 2)))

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
    """X * scale + shift, the last part of a normalisation."""

    inputs = (Port("X"), Port("scale", like="X"), Port("shift", like="X"))
    outputs = (Port("Y", like="X"),)

    def expression(self, x: Array, scale: Array, shift: Array) -> Any:
        return x * scale + shift

    def tuned(self, request: Request) -> Kernel | None:
        """Only between tuned kernels. Elsewhere it is fused like any other expression."""
        return tuned_kernel("channels", self, request, 0)

    def channel_of(self, y: Spec) -> int:
        return self.channel_axis(len(y.shape))


class ChannelFactors(Ordered):
    """A scale and a shift for each channel, shaped to broadcast against a batch with `rank` dimensions."""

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

    inputs = (Port("X", FLOATS, rank=2, or_more=True), Port("scale", like="X"), Port("bias", like="X"))
    outputs = (Port("Y", like="X"),)
    is_learnable: bool = arg(default=False, doc="Whether scale and bias have gradients.")

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> Spec:
        return self.with_parameters(x, scale=scale, bias=bias)

    def run(self, x: Array, scale: Array, bias: Array) -> Array:
        return self.affine(x, scale, bias)

    def decomposed(self, x: Spec) -> tuple[Operator, Operator]:
        return ChannelFactors(order=self.order, rank=len(x.shape)), ScaleShift(order=self.order)


@register
class PRelu(Ordered):
    """Y = X where it is positive, and X * slope elsewhere. There is one slope, or one per channel."""

    inputs = (Port("X", FLOATS, rank=2, or_more=True), Port("slope", like="X"))
    outputs = (Port("Y", like="X"),)

    def infer(self, x: Spec, slope: Spec) -> Spec:
        return self.with_parameters(x, slope=slope) if conflict(product(slope.shape), 1) else x

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("channels", self, request, 2 * ELEMENT_WORK * elements(request.inputs[0]))

    def run(self, x: Array, slope: Array) -> Array:
        y: Array = np.minimum(x, 0)
        y *= self.per_channel(slope, x.ndim)
        y += np.maximum(x, 0)
        return y


@register
class ChannelShuffle(Ordered):
    """Interleaves `group` blocks of channels: the first channel of each block, then the second, and so on."""

    inputs = (Port("X", rank=2, or_more=True),)
    outputs = (Port("Y", like="X"),)
    ignored = ("kernel",)
    group: int = arg(default=1, ge=1, doc="The number of blocks.")

    def infer(self, x: Spec) -> Spec:
        channels = self.channels(x.shape)
        if isinstance(channels, int) and channels % self.group:
            raise ShapeError(f"X has {channels} channels, which group={self.group} does not divide")
        return x

    def run(self, x: Array) -> Array:
        axis = self.channel_axis(x.ndim)
        blocks = x.reshape(*x.shape[:axis], self.group, x.shape[axis] // self.group, *x.shape[axis + 1 :])
        return blocks.swapaxes(axis, axis + 1).copy(order="C").reshape(x.shape)
