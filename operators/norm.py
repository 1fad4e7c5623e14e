"""Normalisation."""

import math

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, Caffe2Operator, elements, tuned_kernel
from blobflow.operators.channels import ChannelFactors, Ordered, ScaleShift, widened
from blobflow.operators.pool import pool
from blobflow.operators.window import Window
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in, conflict, product
from blobflow.runtime.operator import FLOATS, Operator, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array

_IMAGES = Port("X", FLOATS, rank=2, or_more=True)


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """X less its mean, the mean and the biased variance, in at least float32. Both are 0 over no elements."""
    x = widened(x)
    count = max(1, math.prod(x.shape[axis] for axis in axes))
    # NumPy sums pairwise only along the last axis. Along others, float32 drifts over a large batch.
    accumulator = x.dtype if x.ndim - 1 in axes else np.float64

    def average(values: Array) -> Array:
        mean: Array = values.sum(axis=axes, dtype=accumulator, keepdims=True) / count
        return mean.astype(x.dtype, copy=False)

    mean = average(x)
    centred = x - mean
    return centred, mean, average(centred * centred)


def _narrowed(like: Array, *results: Array) -> tuple[Array, ...]:
    return tuple(result.astype(like.dtype, copy=False) for result in results)


def _running_factors(scale: Array, bias: Array, mean: Array, var: Array, epsilon: float) -> tuple[Array, Array]:
    factor = scale / np.sqrt(var + epsilon)
    return factor, bias - mean * factor


class RunningFactors(ChannelFactors):
    epsilon: float = arg(doc="Added to the variance.")

    def factors(self, *parameters: Array) -> tuple[Array, ...]:
        scale, bias, mean, var = (parameter.reshape(-1) for parameter in parameters[:4])
        return _running_factors(scale, bias, mean, var, self.epsilon)


@register
class SpatialBN(Ordered):
    """Batch normalisation: Y = (X - mean) / sqrt(var + epsilon) * scale + bias, for each channel.

    Training uses the batch's own mean and variance, and gives five outputs; testing gives Y alone.
    """

    inputs = (
        _IMAGES,
        *(Port(name, like="X") for name in ("scale", "bias", "mean", "var")),
        *(Port(name, like="X", optional=True) for name in ("sums", "sumsq")),
    )
    outputs = (
        Port("Y", like="X"),
        *(Port(name, like="X", optional=True) for name in ("mean", "var", "batch_mean", "batch_inv_std")),
    )
    is_test: bool = arg(doc="1 normalises by the given mean and var. 0 trains, and updates them.")
    epsilon: float = arg(default=1e-5, ge=0, doc="Added to the variance.")
    momentum: float = arg(default=0.9, ge=0, le=1, doc="The share of the old value in the updated mean and var.")
    num_batches: int = arg(
        default=1, ge=1, doc="Above 1, the batch's moments come from `sums` and `sumsq` over this many such batches."
    )

    def check(self) -> None:
        given, needed = len(self.site.outputs), 1 if self.is_test else 5
        if given and given != needed:
            raise NetError(f"it has {counted(given, 'output')}, but with is_test={self.is_test:d} needs {needed}")
        if self.num_batches > 1 and not self.is_test and 0 < len(self.site.inputs) < 7:
            raise NetError(f"num_batches={self.num_batches} needs the inputs sums and sumsq")

    def infer(self, x: Spec, *parameters: Spec) -> tuple[Spec, ...]:
        y = self.with_parameters(x, **{port.name: p for port, p in zip(self.inputs[1:], parameters, strict=False)})
        return y, *[Spec((self.channels(y.shape),))] * (0 if self.is_test else 4)

    def decomposed(self, x: Spec) -> tuple[Operator, Operator] | None:
        if not self.is_test or x.dtype == np.float16:
            return None
        return RunningFactors(order=self.order, rank=len(x.shape), epsilon=self.epsilon), ScaleShift(order=self.order)

    def run(self, x: Array, *parameters: Array) -> tuple[Array, ...]:
        scale, bias, mean, var, *sums = (widened(parameter).reshape(-1) for parameter in parameters)
        if self.is_test:
            return _narrowed(x, self.affine(x, *_running_factors(scale, bias, mean, var, self.epsilon)))
        if not x.size:
            return _narrowed(x, x.copy(), mean.copy(), var.copy(), np.zeros_like(mean), np.zeros_like(var))

        count = x.size // len(scale) * self.num_batches
        if self.num_batches > 1:
            batch_mean = sums[0] / count
            batch_var = sums[1] / count - batch_mean * batch_mean
            y = x - self.per_channel(batch_mean, x.ndim)
        else:
            y, batch_mean, batch_var = moments(x, (0, *self.spatial_axes(x.ndim)))
            batch_mean, batch_var = batch_mean.reshape(-1), batch_var.reshape(-1)
        inv_std = 1 / np.sqrt(batch_var + self.epsilon)
        y *= self.per_channel(scale * inv_std, x.ndim)
        y += self.per_channel(bias, x.ndim)
        unbiased = batch_var * (count / max(1, count - 1))
        mean = self.momentum * mean + (1 - self.momentum) * batch_mean
        var = self.momentum * var + (1 - self.momentum) * unbiased
        return _narrowed(x, y, mean, var, batch_mean, inv_std)


@register
class InstanceNorm(Ordered):
    """Normalises each channel of each sample to mean 0 and variance 1, then applies its scale and bias."""

    inputs = (_IMAGES, Port("scale", like="X"), Port("bias", like="X"))
    outputs = (Port("Y", like="X"), Port("mean", like="X", optional=True), Port("inv_std", like="X", optional=True))
    ignored = ("is_test",)
    epsilon: float = arg(default=1e-5, ge=0, doc="Added to the variance.")

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> tuple[Spec, ...]:
        y = self.with_parameters(x, scale=scale, bias=bias)
        statistic = Spec((y.shape[0], self.channels(y.shape)), lod_level=x.lod_level)
        return y, statistic, statistic

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("norm", self, request, 4 * ELEMENT_WORK * elements(request.inputs[0]))

    def run(self, x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
        y, mean, var = moments(x, self.spatial_axes(x.ndim))
        inv_std = 1 / np.sqrt(var + self.epsilon)
        y *= inv_std * self.per_channel(scale, x.ndim)
        y += self.per_channel(bias, x.ndim)
        return _narrowed(x, y, mean.reshape(len(x), scale.size), inv_std.reshape(len(x), scale.size))


@register
class LayerNorm(Caffe2Operator):
    """Normalises X to mean 0 and variance 1 over all dimensions from `axis` on. `std` is sqrt(var + epsilon)."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("scale", like="X", optional=True),
        Port("bias", like="X", optional=True),
    )
    outputs = (Port("Y", like="X"), Port("mean", like="X", optional=True), Port("std", like="X", optional=True))
    allocates = True
    axis: int = arg(default=1, doc="First dimension of those that are normalised together.")
    epsilon: float = arg(default=1e-5, ge=0, doc="Added to the variance.")
    elementwise_affine: bool = arg(default=False, doc="Apply scale and bias, which have a value per feature.")

    def infer(self, x: Spec, *parameters: Spec) -> tuple[Spec, ...]:
        axis = axis_in(self.axis, len(x.shape))
        if self.elementwise_affine:
            if len(parameters) != 2:
                raise NetError("elementwise_affine needs the inputs scale and bias")
            features = product(x.shape[axis:])
            for name, parameter in zip(("scale", "bias"), parameters, strict=True):
                if conflict(features, count := product(parameter.shape)):
                    raise ShapeError(f"X has {features} features from axis={self.axis} on, but {name} has {count}")
        statistic = Spec((*x.shape[:axis], 1), lod_level=x.lod_level if axis else 0)
        return x, statistic, statistic

    def run(self, x: Array, *parameters: Array) -> tuple[Array, ...]:
        outer = x.shape[: self.axis]
        y, mean, var = moments(x.reshape(*outer, math.prod(x.shape[self.axis :])), (len(outer),))
        std = np.sqrt(var + self.epsilon)
        y /= std
        if self.elementwise_affine:
            y *= parameters[0].reshape(-1)
            y += parameters[1].reshape(-1)
        return _narrowed(x, y.reshape(x.shape), mean, std)


@register
class LRN(Ordered):
    """Y = X / scale ** beta, where scale = bias + alpha / size * (the sum of X ** 2 over `size` nearby channels)."""

    inputs = (_IMAGES,)
    outputs = (Port("Y", like="X"), Port("scale", like="X", optional=True))
    size: int = arg(ge=1, doc="The number of channels in each sum. If it is even, the odd one comes after.")
    alpha: float = arg(default=0.0, doc="The weight of the mean square.")
    beta: float = arg(default=0.0, doc="The exponent.")
    bias: float = arg(default=1.0, doc="Added to the weighted mean square.")

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return x, x

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("norm", self, request, 4 * ELEMENT_WORK * elements(request.inputs[0]))

    def run(self, x: Array) -> tuple[Array, ...]:
        channels, wide = (self.channels(x.shape),), widened(x)
        window = Window(channels, (self.size,), (1,), (1,), ((self.size - 1) // 2,), (self.size // 2,), channels)
        scale = pool(self.xp, wide * wide, (self.channel_axis(x.ndim),), window, np.add, 0)
        scale *= self.alpha / self.size
        scale += self.bias
        y = scale**-self.beta
        y *= wide
        return _narrowed(x, y, scale) if len(self.site.outputs) > 1 else _narrowed(x, y)
