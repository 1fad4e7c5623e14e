"""Normalisation of each sample by its own mean and variance."""

import math

import numpy as np

from blobflow.operators.base import (
    Caffe2Operator,
    Gradient,
    as_input,
    check_gradient,
    shaped,
)
from blobflow.operators.common.arrays import narrowed, widened
from blobflow.operators.common.summing import long_sum_type, summed
from blobflow.operators.math.linear import as_matrix
from blobflow.operators.nn.channels import IMAGES, Ordered
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import axis_in, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.registry import register


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Returns x - mean, the mean and the biased variance, in at least float32. Over no elements, both are 0."""
    x = widened(x)
    count = max(1, math.prod(x.shape[axis] for axis in axes))
    accumulator = x.dtype if x.ndim - 1 in axes else long_sum_type(x)

    def average(values: Array) -> Array:
        mean: Array = values.sum(axis=axes, dtype=accumulator, keepdims=True) / count
        return mean.astype(x.dtype, copy=False)

    mean = average(x)
    centred = x - mean
    return centred, mean, average(centred * centred)


def _through_moments(dy: Array, normal: Array, inv_std: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Returns dX, given the gradient `dy` of normal = (x - mean) * inv_std with moments taken over `axes`.

    It also returns the sums of dy * normal and of dy over those axes.
    """
    slope, total = (summed(terms, axes, keepdims=True) for terms in (dy * normal, dy))
    count = max(1, math.prod(dy.shape[axis] for axis in axes))
    dx: Array = dy - total / count
    dx -= normal * (slope / count)
    dx *= inv_std
    return dx, slope, total


@register
class InstanceNorm(Ordered):
    """Normalises each channel of each sample to mean 0 and variance 1, then applies its scale and bias."""

    inputs = (IMAGES, Port("scale", like="X"), Port("bias", like="X"))
    outputs = (Port("Y", like="X"), Port("mean", like="X", optional=True), Port("inv_std", like="X", optional=True))
    ignored = ("is_test",)
    epsilon: float = arg(default=1e-5, ge=0, doc="Added to the variance.")

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> tuple[Spec, ...]:
        y = self.with_parameters(x, scale=scale, bias=bias)
        statistic = Spec((y.shape[0], self.channels(y.shape)), lod_level=x.lod_level)
        return y, statistic, statistic

    def run(self, x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
        y, mean, var = moments(x, self.spatial_axes(x.ndim))
        inv_std = 1 / np.sqrt(var + self.epsilon)
        y *= inv_std * self.per_channel(scale, x.ndim)
        y += self.per_channel(bias, x.ndim)
        return narrowed(x, y, mean.reshape(x.shape[0], scale.size), inv_std.reshape(x.shape[0], scale.size))

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("InstanceNormGradient", *g.inputs, g.dy, outputs=3)


@register
class InstanceNormGradient(Gradient[InstanceNorm]):
    """The gradients of X, scale and bias. It works out the statistics, unless it is given both."""

    inputs = (*InstanceNorm.inputs, Port("dY", like="X"), *InstanceNorm.outputs[1:])
    outputs = tuple(Port(name, like="X") for name in ("dX", "dscale", "dbias"))

    def infer(self, x: Spec, scale: Spec, bias: Spec, dy: Spec, *statistics: Spec) -> tuple[Spec, ...]:
        y, statistic, _ = self.forward.infer(x, scale, bias)
        check_gradient(y, dY=dy)
        check_gradient(statistic, **dict(zip(("mean", "inv_std"), statistics, strict=False)))
        return shaped(x), shaped(scale), shaped(bias)

    def run(self, x: Array, scale: Array, bias: Array, dy: Array, *statistics: Array) -> tuple[Array, ...]:
        forward, axes, dy = self.forward, self.forward.spatial_axes(x.ndim), widened(dy)
        if len(statistics) == 2:
            mean, inv_std = (
                widened(s).reshape(forward.joined(len(x), scale.size, (1,) * len(axes))) for s in statistics
            )
            normal = x - mean
        else:
            normal, _, var = moments(x, axes)
            inv_std = 1 / np.sqrt(var + forward.epsilon)
        normal *= inv_std
        dx, *sums = _through_moments(dy, normal, inv_std * forward.per_channel(scale, x.ndim), axes)
        dscale, dbias = map(forward.channel_sums, sums)
        return narrowed(x, dx, dscale.reshape(scale.shape), dbias.reshape(bias.shape))


@register
class LayerNorm(Caffe2Operator):
    """Normalises X to mean 0 and variance 1 over all dimensions from `axis` on. `std` is sqrt(var + epsilon)."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("scale", like="X", optional=True),
        Port("bias", like="X", optional=True),
    )
    outputs = (Port("Y", like="X"), Port("mean", like="X", optional=True), Port("std", like="X", optional=True))
    allocates = fusable = True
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
        return narrowed(x, y.reshape(x.shape), mean, std)

    def gradient(self, g: Backward) -> Gradients:
        given = g.dy, g.y, g.output(1), g.output(2), g.x
        if not self.elementwise_affine:
            return g.gradient_op("LayerNormGradient", *given)
        dx, dscale, dbias = g.gradient_op("LayerNormGradient", *given, g.inputs[1], outputs=3)
        return dx, dscale, as_input(g, 2, dbias, like=1)


@register
class LayerNormGradient(Gradient[LayerNorm]):
    """The gradient of X, and with `elementwise_affine` those of scale and bias."""

    inputs = (*(Port(name, like="X") for name in ("dY", "Y", "mean", "std")), *LayerNorm.inputs)
    outputs = (Port("dX", like="X"), *(Port(name, like="X", optional=True) for name in ("dscale", "dbias")))

    def infer(self, dy: Spec, y: Spec, mean: Spec, std: Spec, x: Spec, *parameters: Spec) -> tuple[Spec, ...]:
        pair = parameters[:1] * 2
        _, statistic, _ = self.forward.infer(x, *pair)
        check_gradient(x, dY=dy, Y=y)
        check_gradient(statistic, mean=mean, std=std)
        return shaped(x), *map(shaped, pair * self.forward.elementwise_affine)

    def run(self, dy: Array, y: Array, mean: Array, std: Array, x: Array, *parameters: Array) -> tuple[Array, ...]:
        inv_std = 1 / widened(std).reshape(-1, 1)
        normal = as_matrix(widened(x), self.forward.axis) - mean.reshape(-1, 1)
        normal *= inv_std
        dy, sums = widened(dy).reshape(normal.shape), []
        if self.forward.elementwise_affine:
            sums = [terms.sum(axis=0).reshape(parameters[0].shape) for terms in (dy * normal, dy)]
            dy = dy * parameters[0].reshape(-1)
        return narrowed(x, _through_moments(dy, normal, inv_std, (1,))[0].reshape(x.shape), *sums)
