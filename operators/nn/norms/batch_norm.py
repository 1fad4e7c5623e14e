"""Batch normalisation."""

import numpy as np

from blobflow.operators.base import (
    Gradient,
    as_input,
    check_gradient,
    shaped,
)
from blobflow.operators.common.arrays import narrowed, widened
from blobflow.operators.nn.channels import IMAGES, ChannelFactors, Ordered, ScaleShift
from blobflow.operators.nn.norms.norm import moments
from blobflow.proto.errors import NetError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.registry import register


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
        IMAGES,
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
            return narrowed(x, self.affine(x, *_running_factors(scale, bias, mean, var, self.epsilon)))
        if not x.size:
            return narrowed(x, x.copy(), mean.copy(), var.copy(), np.zeros_like(mean), np.zeros_like(var))

        count = x.size // len(scale) * self.num_batches
        if self.num_batches > 1:
            batch_mean = sums[0] / count
            batch_var = sums[1] / count - batch_mean * batch_mean
            y = x - self.per_channel(batch_mean, x.ndim)
        else:
            y, batch_mean, batch_var = moments(x, (0, *self.spatial_axes(x.ndim)))
            batch_mean, batch_var = batch_mean.reshape(-1), batch_var.reshape(-1)
        statistics = self.statistics(mean, var, batch_mean, batch_var, count)
        y *= self.per_channel(scale * statistics[-1], x.ndim)
        y += self.per_channel(bias, x.ndim)
        return narrowed(x, y, *statistics)

    def statistics(self, mean: Array, var: Array, batch_mean: Array, batch_var: Array, count: int) -> tuple[Array, ...]:
        """Returns the new running mean and variance, and the batch's mean and 1 / std, for `count` values a channel."""
        unbiased = batch_var * (count / max(1, count - 1))
        mean = self.momentum * mean + (1 - self.momentum) * batch_mean
        var = self.momentum * var + (1 - self.momentum) * unbiased
        return mean, var, batch_mean, 1 / np.sqrt(batch_var + self.epsilon)

    def gradient(self, g: Backward) -> Gradients:
        if self.num_batches > 1 and not self.is_test:
            raise NetError("with num_batches above 1 its gradient needs sums over the other batches")
        statistics = g.inputs[3:5] if self.is_test else (g.output(3), g.output(4))
        dx, dscale, dbias = g.gradient_op("SpatialBNGradient", *g.inputs[:2], g.dy, *statistics, outputs=3)
        return dx, dscale, as_input(g, 2, dbias, like=1)


@register
class SpatialBNGradient(Gradient[SpatialBN]):
    """The gradients of X, scale and bias, from the batch's mean and 1 / std.

    With `num_batches` above 1, the last two inputs are dscale and dbias summed over all those batches.
    """

    inputs = (
        IMAGES,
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
        return narrowed(x, dy * (factor * inv_std), dscale.reshape(scale.shape), dbias.reshape(scale.shape))
