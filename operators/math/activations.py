"""Activations."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.math.functions import reciprocal_erfc
from blobflow.operators.math.unary import FromOutput, Unary, UnaryGradient, softplus
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Elementwise, Port
from blobflow.runtime.op.registry import register

_NO_TAIL = 12.0  # past this |x| the Gaussian tail is nil


class Activation(ExtensionOperator, Elementwise):
    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True


@register
class HardSwish(Activation):
    """Y = X * clip(X + 3, 0, 6) / 6."""

    def expression(self, x: Array) -> Any:
        return np.minimum(np.maximum(x + 3, 0), 6) * (1 / 6) * x


@register
class Gelu(Activation):
    """Y = X times the standard normal distribution function at X, which is computed to within 1e-6."""

    fast_gelu: bool = arg(default=False, doc="Use the approximation by tanh instead.")

    def expression(self, x: Array) -> Any:
        if x.dtype == np.float16:
            return self.expression(x.astype(np.float32)).astype(np.float16)
        if self.fast_gelu:
            return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        size = np.minimum(np.abs(x), _NO_TAIL)
        return np.maximum(x, 0) - size * 0.5 / reciprocal_erfc(size, 1 / math.sqrt(2))


@register
class HardSigmoid(FromOutput):
    """Y = clip(alpha * X + beta, 0, 1)."""

    alpha: float = arg(default=0.2, doc="The slope.")
    beta: float = arg(default=0.5, doc="The value at zero.")

    def expression(self, x: Array) -> Any:
        return np.minimum(np.maximum(x * self.alpha + self.beta, 0), 1)


@register
class HardSigmoidGradient(UnaryGradient[HardSigmoid]):
    """dX = alpha * dY where Y is strictly between 0 and 1, else 0."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(np.logical_and(y > 0, y < 1), dy * self.forward.alpha, 0)


@register
class Selu(FromOutput):
    """Y = scale * X where X > 0, else scale * alpha * (exp(X) - 1)."""

    alpha: float = arg(default=1.6732632, doc="Y tends to -scale * alpha as X falls.")
    scale: float = arg(default=1.050701, doc="The slope above zero.")

    def expression(self, x: Array) -> Any:
        return (np.maximum(x, 0) + np.expm1(np.minimum(x, 0)) * self.alpha) * self.scale


@register
class SeluGradient(UnaryGradient[Selu]):
    """dX = scale * dY where Y > 0, else dY * (Y + scale * alpha)."""

    def expression(self, y: Array, dy: Array) -> Any:
        return dy * np.where(y > 0, self.forward.scale, y + self.forward.scale * self.forward.alpha)


@register
class ThresholdedRelu(FromOutput):
    """Y = X where X > alpha, else 0."""

    alpha: float = arg(default=1.0, doc="The threshold.")

    def expression(self, x: Array) -> Any:
        return np.where(x > self.alpha, x, 0)


@register
class ThresholdedReluGradient(UnaryGradient[ThresholdedRelu]):
    """dX = dY where Y is not 0, else 0."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(y != 0, dy, 0)


@register
class Softsign(Unary):
    """Y = X / (1 + |X|)."""

    def expression(self, x: Array) -> Any:
        return x / (1 + np.abs(x))

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SoftsignGradient", g.x, g.dy)


@register
class SoftsignGradient(UnaryGradient[Softsign]):
    """dX = dY / (1 + |X|) ** 2."""

    inputs = (Port("X", FLOATS), Port("dY", like="X"))

    def expression(self, x: Array, dy: Array) -> Any:
        return dy / (1 + np.abs(x)) / (1 + np.abs(x))


@register
class Swish(Unary):
    """Y = X / (1 + exp(-X))."""

    def expression(self, x: Array) -> Any:
        return x / (1 + np.exp(-x))

    def gradient(self, g: Backward) -> Gradients:
        gate = g.add("Sigmoid", g.x)
        return g.add("Add", g.add("Mul", g.dy, gate), g.add("SigmoidGradient", gate, g.add("Mul", g.dy, g.x)))


@register
class Mish(Unary):
    """Y = X * tanh(log(1 + exp(X)))."""

    def expression(self, x: Array) -> Any:
        return x * np.tanh(softplus(x))

    def gradient(self, g: Backward) -> Gradients:
        gate = g.add("Tanh", soft := g.add("Softplus", g.x))
        through_gate = g.add("SoftplusGradient", soft, g.add("TanhGradient", gate, g.add("Mul", g.dy, g.x)))
        return g.add("Add", g.add("Mul", g.dy, gate), through_gate)
