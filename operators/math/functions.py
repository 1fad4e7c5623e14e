"""Elementwise mathematical functions: roots, rounding, trigonometry and the error function."""

import math
from typing import Any

import numpy as np

from blobflow.operators.base import derived
from blobflow.operators.math.binary import Binary
from blobflow.operators.math.unary import Unary
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.formula import polynomial
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, NUMBERS, UINT8, Port
from blobflow.runtime.op.registry import register

# erfc(z) = (1 + a1 z + ... + a7 z^7) ** -16 to within 2e-7, for z >= 0. The form is that of Abramowitz and Stegun,
# 7.1.28. The coefficients are a minimax fit with more weight on the tail, which GELU multiplies by z.
_ERFC = (1.0, 0.0705242977, 0.0422655807, 0.00934112378, 1.84800646e-05, 0.000399016836, -9.9964441e-06, 8.65345734e-06)
# erf(x) = x P(x^2) / Q(x^2), by a minimax fit with a relative error of 2e-8. The quotient has passed 1 at _ERF_IS_ONE.
_ERF_P = (1.12837915, 0.189666141, 0.0526679832, 0.00373831523, 0.000285061269, 2.0664748e-06)
_ERF_Q = (1.0, 0.501420023, 0.113818668, 0.0149142142, 0.00115736833, 3.82699896e-05)
_ERF_IS_ONE = 4.25


@register
class Reciprocal(Unary):
    """Y = 1 / X."""

    def expression(self, x: Array) -> Any:
        return 1 / x

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Negative", g.add("Mul", g.dy, g.add("Sqr", g.y)))


@register
class Rsqrt(Unary):
    """Y = 1 / sqrt(X)."""

    def expression(self, x: Array) -> Any:
        return 1 / np.sqrt(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Scale", g.add("Mul", g.dy, g.add("Div", g.y, g.x)), scale=-0.5)


@register
class Log1p(Unary):
    """Y = log(1 + X), which stays accurate for a small X."""

    def expression(self, x: Array) -> Any:
        return np.log1p(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Div", g.dy, g.add("Exp", g.y))


@register
class Expm1(Unary):
    """Y = exp(X) - 1, which stays accurate for a small X."""

    from_caffe2 = False

    def expression(self, x: Array) -> Any:
        return np.expm1(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.dy, g.add("Exp", g.x))


def reciprocal_erfc(x: Array, factor: float = 1.0) -> Any:
    """Returns 1 / erfc(factor * x), for a product from 0 to about 10.

    NumPy has no erf. This approximation uses only correctly rounded operations, so it can be fused.
    """
    power = polynomial(x, [a * factor**n for n, a in enumerate(_ERFC)])
    for _ in range(4):
        power = power * power
    return power


@register
class Erf(Unary):
    """Y = the error function of X, to within 1e-6."""

    def expression(self, x: Array) -> Any:
        if x.dtype == np.float16:
            return self.expression(x.astype(np.float32)).astype(np.float16)
        x = np.minimum(np.maximum(x, -_ERF_IS_ONE), _ERF_IS_ONE)
        square = x * x
        return np.minimum(np.maximum(x * polynomial(square, _ERF_P) / polynomial(square, _ERF_Q), -1), 1)

    def gradient(self, g: Backward) -> Gradients:
        bell = g.add("Exp", g.add("Negative", g.add("Sqr", g.x)))
        return g.add("Scale", g.add("Mul", g.dy, bell), scale=2 / math.sqrt(math.pi))


class Stepwise(Unary):
    """The base of piecewise constant functions."""

    gradient = stops


@register
class Floor(Stepwise):
    """Y = X rounded down."""

    def expression(self, x: Array) -> Any:
        return np.floor(x)


@register
class Ceil(Stepwise):
    """Y = X rounded up."""

    def expression(self, x: Array) -> Any:
        return np.ceil(x)


@register
class Round(Stepwise):
    """Y = the integer nearest to X. A tie goes to the even one."""

    from_caffe2 = False
    half_away: bool = arg(default=False, doc="A tie goes away from zero instead.")

    def expression(self, x: Array) -> Any:
        if not self.half_away:
            return np.rint(x)
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) == 0.5, x + (x - whole), np.rint(x))


@register
class Sign(Stepwise):
    """Y = 1 where X is positive, -1 where it is negative, and else 0."""

    inputs = (Port("X", NUMBERS),)

    def expression(self, x: Array) -> Any:
        return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@register
class IsNaN(Stepwise):
    """Y = 1 where X is NaN and else 0, as uint8."""

    outputs = (Port("Y", UINT8),)

    def expression(self, x: Array) -> Any:
        return (x != x).astype(np.uint8)


@register
class Sin(Unary):
    """Y = sin(X)."""

    def expression(self, x: Array) -> Any:
        return np.sin(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.dy, g.add("Cos", g.x))


@register
class Cos(Unary):
    """Y = cos(X)."""

    def expression(self, x: Array) -> Any:
        return np.cos(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Negative", g.add("Mul", g.dy, g.add("Sin", g.x)))


@register
class Tan(Unary):
    """Y = tan(X)."""

    def expression(self, x: Array) -> Any:
        return np.tan(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Div", g.dy, g.add("Sqr", g.add("Cos", g.x)))


@register
class Sinh(Unary):
    """Y = sinh(X)."""

    def expression(self, x: Array) -> Any:
        return np.sinh(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.dy, g.add("Cosh", g.x))


@register
class Cosh(Unary):
    """Y = cosh(X)."""

    def expression(self, x: Array) -> Any:
        return np.cosh(x)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Mul", g.dy, g.add("Sinh", g.x))


class InverseFunction(Unary):
    """The base of the inverse trigonometric and hyperbolic functions."""

    gradient = derived

    def expression(self, x: Array) -> Any:
        return getattr(np, "arc" + type(self).__name__[1:])(x)


@register
class Asin(InverseFunction):
    """Y = the angle from -pi / 2 to pi / 2 whose sine is X."""


@register
class Acos(InverseFunction):
    """Y = the angle from 0 to pi whose cosine is X."""


@register
class Atan(InverseFunction):
    """Y = the angle from -pi / 2 to pi / 2 whose tangent is X."""


@register
class Asinh(InverseFunction):
    """Y = the number whose hyperbolic sine is X."""

    from_caffe2 = False


@register
class Acosh(InverseFunction):
    """Y = the number from 0 up whose hyperbolic cosine is X."""

    from_caffe2 = False


@register
class Atanh(InverseFunction):
    """Y = the number whose hyperbolic tangent is X."""

    from_caffe2 = False


@register
class Atan2(Binary):
    """C = the angle of the point (B, A), from -pi to pi."""

    inputs = (Port("A", FLOATS), Port("B", like="A"))
    from_caffe2, gradient = False, InverseFunction.gradient

    def expression(self, a: Array, b: Array) -> Any:
        return np.arctan2(a, b)
