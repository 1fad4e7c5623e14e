"""Elementwise operators and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.importers.onnx.files import dtype_for
from blobflow.importers.onnx.rules import alike, one_of, rule, rules
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated

_ALIKE = """Abs Acos Acosh Add And Asin Asinh Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Erf Expm1
Floor HardSwish Log1p Mish Mul Not Or Reciprocal Round Sigmoid Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Xor"""


def _folded(combine: Callable[[Value, Value], Value], net: OnnxWriter, *inputs: Value) -> Value:
    return functools.reduce(combine, inputs)


alike(*_ALIKE.split(), "Elu", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", Neg="Negative")
alike(Equal="EQ", Less="LT", LessOrEqual="LE", Greater="GT", GreaterOrEqual="GE")
rules({"Sum": Value.__add__, "Max": Value.maximum, "Min": Value.minimum}, _folded)


@rule("Exp")
def exp(net: OnnxWriter, x: Value) -> Value:
    y = x.apply("Exp")
    y.logarithm = lambda: x
    return y


@rule("Log")
def log(net: OnnxWriter, x: Value) -> Value:
    return x.logarithm() if x.logarithm else x.apply("Log")


@rule("Div")
def divide(net: OnnxWriter, a: Value, b: Value) -> Value:
    y = a / b
    y.quotient_of = a, b
    return y


@rule("Atan")
def arctangent(net: OnnxWriter, x: Value) -> Value:
    """ONNX has no atan2, so exporters write Atan(Div(a, b)). That is NaN at the origin, where atan2 is 0."""
    if x.quotient_of is None:
        return x.apply("Atan")
    a, b = x.quotient_of
    return (a.equals(0) & b.equals(0)).where(0, x.apply("Atan"))


@rule("Mean")
def mean(net: OnnxWriter, *inputs: Value) -> Value:
    return functools.reduce(Value.__add__, inputs) / len(inputs)


@rule("Relu")
def relu(net: OnnxWriter, x: Value) -> Value:
    return x.apply("Relu") if x.dtype.kind == "f" else x.maximum(0)


@rule("PRelu")
def prelu(net: OnnxWriter, x: Value, slope: Value) -> Value:
    return (x < 0).where(x * slope, x)


@rule("Selu")
def selu(net: OnnxWriter, x: Value, *, alpha: float, gamma: float) -> Value:
    return x.apply("Selu", alpha=alpha, scale=gamma)


@rule("Gelu")
def gelu(net: OnnxWriter, x: Value, *, approximate: str) -> Value:
    return x.apply("Gelu", fast_gelu=one_of("approximate", approximate, "none", "tanh") == "tanh")


@rule("Clip")
def clip(net: OnnxWriter, x: Value, min: Value | None, max: Value | None) -> Value:
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound}
    if x.dtype == np.float32 and all(bound.constant is not None for bound in bounds.values()):
        return x.apply("Clip", **bounds)
    for name, bound in bounds.items():
        x = (x.maximum if name == "min" else x.minimum)(bound.astype(x.dtype).reshape())
    return x


@rule("Pow")
def power(net: OnnxWriter, x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        if x.dtype == np.int64 and y.dtype.kind != "f":
            return _integer_power(x, y.astype(np.int64))
        return x.astype(np.float64).apply("Pow", y.astype(np.float64)).astype(x.dtype)
    exponent = y.constant if y.spec.shape == () else None
    if exponent is not None and np.float32(exponent) == exponent:
        return x.apply("Pow", exponent=float(exponent))
    return x.apply("Pow", y.astype(x.dtype))


def _integer_power(x: Value, y: Value) -> Value:
    """By squaring, since float64 cannot hold every int64. An exponent past 63 fits only where the base is 0 or +-1."""
    exponent = (y > 63).where(62 + y % 2, y)
    result, square = x.net.value(1, np.int64), x
    for bit in range(6):
        result, square = (exponent // (1 << bit) % 2).equals(1).where(result * square, result), square * square
    return ((y < 0) & (x.apply("Abs") > 1)).where(0, result)


@rule("Mod")
def mod(net: OnnxWriter, a: Value, b: Value, *, fmod: int) -> Value:
    return a.apply("Mod", b, sign_follow_divisor=not fmod)


@rule("Sign")
def sign(net: OnnxWriter, x: Value) -> Value:
    return x.equals(x).where(x.apply("Sign"), x) if x.dtype.kind == "f" else x.apply("Sign")


@rule("IsNaN")
def is_nan(net: OnnxWriter, x: Value) -> Value:
    return x.apply("NE", x)


@rule("IsInf")
def is_inf(net: OnnxWriter, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    return x.equals(-math.inf if detect_negative else math.nan) | x.equals(math.inf if detect_positive else math.nan)


@rule("Where")
def where(net: OnnxWriter, condition: Value, a: Value, b: Value) -> Value:
    return condition.where(a, b)


@rule("BitwiseNot")
def bitwise_not(net: OnnxWriter, x: Value) -> Value:
    return x.apply("BitwiseXor", np.array(-1).astype(x.dtype))


@rule("BitShift")
def bit_shift(net: OnnxWriter, x: Value, y: Value, *, direction: str) -> Value:
    return x.apply("BitShift", y, left=one_of("direction", direction, "LEFT", "RIGHT") == "LEFT")


@rule("BitCast")
def bit_cast(net: OnnxWriter, x: Value, *, to: int) -> Value:
    return x.apply("BitCast", to=dtype_for(to))


@rule("Cast", ignores="saturate round_mode")
def cast(net: OnnxWriter, x: Value, *, to: int) -> Value:
    return _cast(x, dtype_for(to))


@rule("CastLike", ignores="saturate round_mode")
def cast_like(net: OnnxWriter, x: Value, like: Value) -> Value:
    return _cast(x, like.dtype)


def _cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if dtype.hasobject != (x.spec.dtype is not None and x.dtype.hasobject):
        raise NotTranslated("strings")
    if x.load and x.dtype == np.float16 and dtype == np.float32:
        return x.widened()
    return x.apply("Cast", to=dtype) if x.stored_as else x.astype(dtype)
