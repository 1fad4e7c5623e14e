"""Elementwise operators of one tensor."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import STRING, dtype_of
from blobflow.runtime.arguments import arg
from blobflow.runtime.operator import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array


class Unary(Caffe2Operator, Elementwise):
    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True


@register
class Relu(Unary):
    """Y = max(X, 0)."""

    def expression(self, x: Array) -> Any:
        return np.maximum(x, 0)


@register
class LeakyRelu(Unary):
    """Y = X where X >= 0, else alpha * X."""

    alpha: float = arg(default=0.01, doc="The slope below zero.")

    def expression(self, x: Array) -> Any:
        if 0 < self.alpha <= 1:  # several times faster than choosing by sign
            return np.maximum(x, x * self.alpha)
        return np.where(x >= 0, x, x * self.alpha)


@register
class Elu(Unary):
    """Y = X where X >= 0, else alpha * (exp(X) - 1)."""

    alpha: float = arg(default=1.0, doc="Y tends to -alpha as X falls.")

    def expression(self, x: Array) -> Any:
        return np.maximum(x, 0) + np.expm1(np.minimum(x, 0)) * self.alpha


@register
class Sigmoid(Unary):
    """Y = 1 / (1 + exp(-X))."""

    def expression(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))


@register
class Tanh(Unary):
    """Y = tanh(X)."""

    def expression(self, x: Array) -> Any:
        return np.tanh(x)


def softplus(x: Array) -> Any:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@register
class Softplus(Unary):
    """Y = log(1 + exp(X))."""

    def expression(self, x: Array) -> Any:
        return softplus(x)


@register
class Exp(Unary):
    """Y = exp(X)."""

    def expression(self, x: Array) -> Any:
        return np.exp(x)


@register
class Log(Unary):
    """Y = the natural logarithm of X."""

    def expression(self, x: Array) -> Any:
        return np.log(x)


@register
class Sqrt(Unary):
    """Y = the square root of X."""

    def expression(self, x: Array) -> Any:
        return np.sqrt(x)


@register
class Sqr(Unary):
    """Y = X * X."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return x * x


@register
class Abs(Unary):
    """Y = |X|."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return np.abs(x)


@register
class Negative(Unary):
    """Y = -X."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return -x


@register
class Not(Unary):
    """Y = not X."""

    inputs = (Port("X", BOOL),)

    def expression(self, x: Array) -> Any:
        return np.logical_not(x)


@register
class Clip(Unary):
    """Y = X, raised to `min` and then lowered to `max`."""

    min: float = arg(default=-math.inf, doc="The lower bound.")
    max: float = arg(default=math.inf, doc="The upper bound.")

    def expression(self, x: Array) -> Any:
        return np.minimum(np.maximum(x, self.min), self.max)


@register
class Scale(Unary):
    """Y = X * scale."""

    scale: float = arg(default=1.0, doc="The factor.")

    def expression(self, x: Array) -> Any:
        return x * self.scale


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
            x = x.astype(np.int32)  # straight to a narrow type, a GPU saturates where a CPU wraps
        return x.astype(dtype)
