"""Elementwise operators of one tensor."""

import math
from typing import Any, TypeVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import STRING, dtype_of
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.op.registry import register


class Unary(Caffe2Operator, Elementwise):
    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True


U = TypeVar("U", bound=Unary)


class UnaryGradient(Gradient[U], Elementwise):
    inputs = (Port("Y", FLOATS), Port("dY", like="Y"))
    outputs = (Port("dX", like="dY"),)

    def infer(self, *inputs: Spec) -> Spec:
        check_gradient(inputs[0], dY=inputs[1])
        return super().infer(*inputs)

    def run(self, *inputs: Array) -> Any:
        return self.expression(*inputs)


class FromOutput(Unary):
    """A unary operator whose gradient needs only Y and dY, and is computed by the operator `<name>Gradient`."""

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", g.y, g.dy)


@register
class Relu(FromOutput):
    """Y = max(X, 0)."""

    def expression(self, x: Array) -> Any:
        return np.maximum(x, 0)


@register
class ReluGradient(UnaryGradient[Relu]):
    """dX = dY where Y > 0, else 0."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(y > 0, dy, 0)


@register
class LeakyRelu(Unary):
    """Y = X where X >= 0, else alpha * X."""

    alpha: float = arg(default=0.01, doc="The slope below zero.")

    def expression(self, x: Array) -> Any:
        if 0 < self.alpha <= 1:  # several times faster than choosing by sign
            return np.maximum(x, x * self.alpha)
        return np.where(x >= 0, x, x * self.alpha)

    def gradient(self, g: Backward) -> Gradients:
        # with alpha <= 0, Y does not show X's sign
        return g.gradient_op("LeakyReluGradient", g.y if self.alpha > 0 else g.x, g.dy)


@register
class LeakyReluGradient(UnaryGradient[LeakyRelu]):
    """dX = dY where Y >= 0, else alpha * dY."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(y >= 0, dy, dy * self.forward.alpha)


@register
class Elu(FromOutput):
    """Y = X where X >= 0, else alpha * (exp(X) - 1)."""

    alpha: float = arg(default=1.0, doc="Y tends to -alpha as X falls.")

    def expression(self, x: Array) -> Any:
        return np.maximum(x, 0) + np.expm1(np.minimum(x, 0)) * self.alpha


@register
class EluGradient(UnaryGradient[Elu]):
    """dX = dY where Y >= 0, else dY * (Y + alpha)."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(y < 0, dy * (y + self.forward.alpha), dy)


@register
class Sigmoid(FromOutput):
    """Y = 1 / (1 + exp(-X))."""

    def expression(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))


@register
class SigmoidGradient(UnaryGradient[Sigmoid]):
    """dX = dY * Y * (1 - Y)."""

    def expression(self, y: Array, dy: Array) -> Any:
        return dy * y * (1 - y)


@register
class Tanh(FromOutput):
    """Y = tanh(X)."""

    def expression(self, x: Array) -> Any:
        return np.tanh(x)


@register
class TanhGradient(UnaryGradient[Tanh]):
    """dX = dY * (1 - Y * Y)."""

    def expression(self, y: Array, dy: Array) -> Any:
        return dy * (1 - y * y)


def softplus(x: Array) -> Any:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@register
class Softplus(FromOutput):
    """Y = log(1 + exp(X))."""

    def expression(self, x: Array) -> Any:
        return softplus(x)


@register
class SoftplusGradient(UnaryGradient[Softplus]):
    """dX = dY * (1 - exp(-Y))."""

    def expression(self, y: Array, dy: Array) -> Any:
        return -dy * np.expm1(-y)


@register
class Exp(Unary):
    """Y = exp(X)."""

    def expression(self, x: Array) -> Any:
        return np.exp(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.y, g.dy)


@register
class Log(Unary):
    """Y = the natural logarithm of X."""

    def expression(self, x: Array) -> Any:
        return np.log(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Div", g.dy, g.x)


@register
class Sqrt(Unary):
    """Y = the square root of X."""

    def expression(self, x: Array) -> Any:
        return np.sqrt(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Div", g.add("Scale", g.dy, scale=0.5), g.y)


@register
class Sqr(Unary):
    """Y = X * X."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return x * x

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.add("Scale", g.dy, scale=2.0), g.x)


@register
class Abs(Unary):
    """Y = |X|."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return np.abs(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("AbsGradient", g.x, g.dy)


@register
class AbsGradient(UnaryGradient[Abs]):
    """dX = dY times the sign of X, which is 0 at 0."""

    inputs = (Port("X", FLOATS), Port("dY", like="X"))

    def expression(self, x: Array, dy: Array) -> Any:
        return np.where(x == 0, 0, np.where(x > 0, dy, -dy))


@register
class Negative(Unary):
    """Y = -X."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return -x

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Negative", g.dy)


@register
class Not(Unary):
    """Y = not X."""

    inputs = (Port("X", BOOL),)
    gradient = stops

    def expression(self, x: Array) -> Any:
        return np.logical_not(x)


@register
class Clip(FromOutput):
    """Y = X, raised to `min` and then lowered to `max`."""

    min: float = arg(default=-math.inf, doc="The lower bound.")
    max: float = arg(default=math.inf, doc="The upper bound.")

    def expression(self, x: Array) -> Any:
        return np.minimum(np.maximum(x, self.min), self.max)


@register
class ClipGradient(UnaryGradient[Clip]):
    """dX = dY where Y is strictly between the bounds, else 0."""

    def expression(self, y: Array, dy: Array) -> Any:
        return np.where(np.logical_and(y > self.forward.min, y < self.forward.max), dy, 0)


@register
class Scale(Unary):
    """Y = X * scale."""

    scale: float = arg(default=1.0, doc="The factor.")

    def expression(self, x: Array) -> Any:
        return x * self.scale

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Scale", g.dy)


@register
class Cast(Unary):
    """Y = X in another dtype. Floats are truncated toward zero, and integers that do not fit wrap around."""

    inputs = (Port("X", NUMBERS + BOOL),)
    outputs = (Port("Y"),)
    ignored = ("from_type",)
    to: int | str = arg(default="float", doc="A TensorProto.DataType, by number or name.")

    def check(self) -> None:
        try:
            if dtype_of(self.to) == STRING:
                raise NetError("casting to strings is not implemented")
        except DataError as error:
            raise NetError(f"to: {error.message}", error.hint) from None

    def var_type(self, x: Spec) -> tuple[Spec]:
        return (Spec(dtype=dtype_of(self.to)),)

    def expression(self, x: Array) -> Any:
        dtype = dtype_of(self.to)
        if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
            x = x.astype(np.int32)  # cast directly to a narrow type, a float saturates on a GPU but wraps on a CPU
        return x.astype(dtype)

    def gradient(self, g: Backward) -> Gradients:
        dtype = g.specs[0].dtype
        return g.gradient_op("CastGradient", g.dy, g.x) if dtype is None else g.add("Cast", g.dy, to=dtype)


@register
class CastGradient(Gradient[Cast]):
    """dY in the dtype of X, or as it is if X is no float. It stands in for a Cast where X's dtype is undeclared."""

    inputs = (Port("dY", FLOATS), Port("X", anywhere=True))
    outputs = (Port("dX"),)

    def var_type(self, dy: Spec, x: Spec) -> tuple[Spec]:
        return (Spec(dtype=x.dtype if x.dtype is None or x.dtype.kind == "f" else dy.dtype),)

    def infer(self, dy: Spec, x: Spec) -> Spec:
        check_gradient(x, dY=dy)
        return shaped(dy)

    def run(self, dy: Array, x: Array) -> Array:
        return dy.astype(x.dtype if x.dtype.kind == "f" else dy.dtype)
