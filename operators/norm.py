"""Normalisation."""

import math

import numpy as np

from blobflow.operators.base import (
    ELEMENT_WORK,
    Caffe2Operator,
    Gradient,
    as_input,
    check_gradient,
    elements,
    shaped,
    tuned_kernel,
)
from blobflow.operators.channels import ChannelFactors, Ordered, ScaleShift, widened
from blobflow.operators.linear import as_matrix
from blobflow.operators.pool import pool
from blobflow.operators.summing import summed
from blobflow.operators.window import Window
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in, conflict, product
from blobflow.runtime.gradient import Backward, Gradients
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


def _through_moments(dy: Array, normal: Array, inv_std: Array, axes: tuple[int, ...]) -> Array:
    """The gradient of x from that of normal = (x - mean) * inv_std, whose moments are taken over `axes`."""
    mean, slope = (summed(terms, axes, keepdims=True, mean=True) for terms in (dy, dy * normal))
    dx: Array = dy - mean
    dx -= normal * slope
    dx *= inv_std
    return dx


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

    def gradient(self, g: Backward) -> Gradients:
        if self.num_batches > 1 and not self.is_test:
            raise NetError("with num_batches above 1 its gradient needs sums over the other batches")
        statistics = g.inputs[3:5] if self.is_test else (g.output(3), g.output(4))
        dx, dscale, dbias = g.twin("SpatialBNGradient", *g.inputs[:2], g.dy, *statistics, outputs=3)
        return dx, dscale, as_input(g, 2, dbias, like=1)


@register
class SpatialBNGradient(Gradient[SpatialBN]):
    """The gradients of X, scale and bias, from the batch's mean and 1 / std.

    With `num_batches` above 1, the last two inputs are dscale and dbias summed over all those batches.
    """

    inputs = (
        _IMAGES,
        *(Port(name, like="X") for name in ("scale", "dY", "mean", "inv_std")),
        *(Port(name, like="X", optional=True) for name in ("dscale_sum", "dbias_sum")),
    )
    outputs = tuple(Port(name, like="X") for name in ("dX", "dscale", "dbias"))
    is_test: bool = arg(default=False, doc="1: the statistics are constants, and the second is the variance.")

    def infer(self, x: Spec, scale: Spec, dy: Spec, *others: Spec) -> tuple[Spec, ...]:
        if self.forward.num_batches > 1 and not self.is_test and len(others) < 4:
            raise NetError(f"num_batches={self.forward.num_batches} needs the inputs dscale_sum and dbias_sum")
        named = {port.name: spec for port, spec in zip(self.inputs[3:], others, strict=False)}
        check_gradient(self.forward.with_parameters(x, scale=scale, **named), dY=dy)
        return shaped(x), shaped(scale), shaped(scale)

    def run(self, x: Array, scale: Array, dy: Array, *others: Array) -> tuple[Array, ...]:
        forward, dy = self.forward, widened(dy)
        factor, mean, inv_std, *sums = (forward.per_channel(widened(p), x.ndim) for p in (scale, *others))
        if self.is_test:
            inv_std = 1 / np.sqrt(inv_std + forward.epsilon)
        centred = x - mean
        if forward.num_batches > 1 and not self.is_test:
            dscale, dbias = (total / forward.num_batches for total in sums)
        else:
            dscale, dbias = (forward.channel_sums(terms).reshape(mean.shape) for terms in (dy * centred, dy))
            dscale *= inv_std
        if x.size and not self.is_test:
            count = x.size // scale.size
            centred *= dscale * inv_std / -count
            centred += dy
            centred -= dbias / count
            dy = centred
        return _narrowed(x, dy * (factor * inv_std), dscale.reshape(scale.shape), dbias.reshape(scale.shape))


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

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("InstanceNormGradient", *g.inputs, g.dy, outputs=3)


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
        dx = _through_moments(dy, normal, inv_std * forward.per_channel(scale, x.ndim), axes)
        dscale, dbias = forward.channel_sums(dy * normal), forward.channel_sums(dy)
        return _narrowed(x, dx, dscale.reshape(scale.shape), dbias.reshape(bias.shape))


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

    def gradient(self, g: Backward) -> Gradients:
        given = g.dy, g.y, g.output(1), g.output(2), g.x
        if not self.elementwise_affine:
            return g.twin("LayerNormGradient", *given)
        dx, dscale, dbias = g.twin("LayerNormGradient", *given, g.inputs[1], outputs=3)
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
        return _narrowed(x, _through_moments(dy, normal, inv_std, (1,)).reshape(x.shape), *sums)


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

    def nearby_sums(self, x: Array, before: int) -> Array:
        """Over `size` channels, of which this many come before each channel's own."""
        channels = (self.channels(x.shape),)
        window = Window(channels, (self.size,), (1,), (1,), (before,), (self.size - 1 - before,), channels)
        return pool(self.xp, x, (self.channel_axis(x.ndim),), window, np.add, 0)

    def scale_of(self, x: Array) -> Array:
        scale = self.nearby_sums(x * x, (self.size - 1) // 2)
        scale *= self.alpha / self.size
        scale += self.bias
        return scale

    def run(self, x: Array) -> tuple[Array, ...]:
        wide = widened(x)
        scale = self.scale_of(wide)
        y = scale**-self.beta
        y *= wide
        return _narrowed(x, y, scale) if len(self.site.outputs) > 1 else _narrowed(x, y)

    def gradient(self, g: Backward) -> Gradients:
        return g.twin("LRNGradient", g.x, g.y, g.dy)


@register
class LRNGradient(Gradient[LRN]):
    """dX = dY / scale ** beta - 2 * alpha * beta / size * X * (the sum of dY * Y / scale over nearby channels)."""

    inputs = (_IMAGES, Port("Y", like="X"), Port("dY", like="X"))
    outputs = (Port("dX", like="X"),)

    def infer(self, x: Spec, y: Spec, dy: Spec) -> Spec:
        check_gradient(x, Y=y, dY=dy)
        return shaped(x)

    def run(self, x: Array, y: Array, dy: Array) -> tuple[Array, ...]:
        forward, scale = self.forward, self.forward.scale_of(widened(x))
        dx = forward.nearby_sums(dy / scale * y, forward.size // 2)
        dx *= x
        dx *= -2 * forward.alpha * forward.beta / forward.size
        dx += dy * scale**-forward.beta
        return _narrowed(x, dx)
