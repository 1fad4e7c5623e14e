"""Rules for elementwise functions and the rarer activations."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from blobflow.importers.paddle.rules import rule
from blobflow.importers.paddle.translations.math.arithmetic import binary, unary
from blobflow.importers.paddle.translations.operands import PADDLE_3, PADDLE_3_1, choose, converted, with_number
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError

_SAME_NAME = (
    "Abs Exp Expm1 Log Log1p Reciprocal Rsqrt Erf Floor Ceil Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh"
)

for _kind in _SAME_NAME.split():
    unary(_kind.lower(), _kind)
unary("square", "Sqr")
unary("share_data", "Copy")
unary("memcpy", "Copy", ignores="dst_place_type")
binary("elementwise_floordiv", "FloorDiv")
binary("elementwise_mod", "Mod", sign_follow_divisor=True)
binary("elementwise_max", "Max", broadcast=True)
binary("elementwise_min", "Min", broadcast=True)
for _kind in ("And", "Or", "Xor"):
    binary(f"bitwise_{_kind.lower()}", f"Bitwise{_kind}")


def _formula(name: str, write: Callable[[NetWriter, str, str], object]) -> None:
    """Registers an operator from X to Out that has no attributes."""

    @rule(name)
    def translate(net: NetWriter, X: str, Out: str) -> None:
        write(net, X, Out)


def _magnitude(net: NetWriter, kind: str, name: str, bound: float, output: str | None = None) -> str:
    """Compares absolute values with a number."""
    return with_number(net, kind, net.op("Abs", [name]), bound, output)


def _floats(net: NetWriter, name: str) -> str:
    return name if net.dtype(name).kind == "f" else net.cast(name, np.float64)


def _sign(net: NetWriter, x: str, y: str) -> None:
    choose(net, net.op("EQ", [x, x]), net.op("Sign", [x]), x, y)  # Paddle keeps a NaN


def _trunc(net: NetWriter, x: str, y: str) -> None:
    real = _floats(net, x)
    whole = choose(net, with_number(net, "LT", real, 0), net.op("Ceil", [real]), net.op("Floor", [real]))
    converted(net, whole, net.dtype(x), y)


def _inverted(net: NetWriter, x: str, y: str) -> None:
    with_number(net, "BitwiseXor", x, 255 if net.dtype(x) == np.uint8 else -1, y)


_formula("sign", _sign)
_formula("trunc", _trunc)
_formula("bitwise_not", _inverted)
_formula("log2", lambda net, x, y: with_number(net, "Div", net.op("Log", [x]), math.log(2), y))
_formula("log10", lambda net, x, y: with_number(net, "Div", net.op("Log", [x]), math.log(10), y))
_formula("silu", lambda net, x, y: net.op("Mul", [x, net.op("Sigmoid", [x])], y))
_formula("softsign", lambda net, x, y: net.op("Softsign", [x], y))
_formula("tanh_shrink", lambda net, x, y: net.op("Sub", [x, net.op("Tanh", [x])], y))
_formula("logsigmoid", lambda net, x, y: net.op("Negative", [net.op("Softplus", [net.op("Negative", [x])])], y))
_formula("logical_not", lambda net, x, y: net.op("Not", [net.cast(x, np.bool_)], y))
_formula("isnan_v2", lambda net, x, y: net.op("NE", [x, x], y))
_formula("isinf_v2", lambda net, x, y: _magnitude(net, "EQ", _floats(net, x), math.inf, y))
_formula("isfinite_v2", lambda net, x, y: _magnitude(net, "LT", _floats(net, x), math.inf, y))


def _logical(name: str, kind: str) -> None:
    @rule(name)
    def translate(net: NetWriter, X: str, Y: str, Out: str) -> None:
        net.op(kind, [net.cast(X, np.bool_), net.cast(Y, np.bool_)], Out)


for _kind in ("And", "Or", "Xor"):
    _logical(f"logical_{_kind.lower()}", _kind)

binary("less_than", "LT")
binary("less_equal", "LE")
binary("greater_than", "GT")
binary("greater_equal", "GE")


def _equality(name: str, is_equal: bool) -> None:
    @rule(name, ignores="force_cpu", keeps_lod=True)
    def translate(net: NetWriter, X: str, Y: str, Out: str, *, axis: Literal[-1] = -1) -> None:
        if net.dtype(X).kind != "f" or net.release >= PADDLE_3:
            net.op("EQ" if is_equal else "NE", [X, Y], Out)
            return
        # Paddle 2 takes floats that are less than 1e-8 apart for equal.
        near = _magnitude(net, "LE", net.op("Sub", [X, Y]), 1e-8)
        equal = net.op("Or", [net.op("EQ", [X, Y]), near], Out if is_equal else None)
        if not is_equal:
            net.op("Not", [equal], Out)


_equality("equal", True)
_equality("not_equal", False)


@rule()
def isclose(
    net: NetWriter,
    Input: str,
    Other: str,
    Rtol: str | None,
    Atol: str | None,
    Out: str,
    *,
    rtol: float | str = 1e-5,
    atol: float | str = 1e-8,
    equal_nan: bool = False,
) -> None:
    try:
        relative, absolute = (
            net.cast(tensor, net.dtype(Other)) if tensor else net.number(float(number), net.dtype(Other))
            for tensor, number in ((Rtol, rtol), (Atol, atol))
        )
    except ValueError:
        raise NetError(f"rtol={rtol!r:.40} or atol={atol!r:.40} is not a number") from None
    bound = net.op("Add", [net.op("Mul", [net.op("Abs", [Other]), relative]), absolute])
    is_near = net.op("LE", [net.op("Abs", [net.op("Sub", [Input, Other])]), bound])
    is_same = net.op("EQ", [Input, Other])
    if equal_nan:
        is_same = net.op("Or", [is_same, net.op("And", [net.op("NE", [x, x]) for x in (Input, Other)])])
    net.op("Or", [is_same, is_near], Out)


@rule()
def elementwise_heaviside(net: NetWriter, X: str, Y: str, Out: str, *, axis: Literal[-1] = -1) -> None:
    choose(net, with_number(net, "EQ", X, 0), Y, net.cast(with_number(net, "GT", X, 0), net.dtype(X)), Out)


@rule()
def where(net: NetWriter, Condition: str, X: str, Y: str, Out: str) -> None:
    choose(net, Condition, X, Y, Out)


@rule("round")
def nearest_integer(net: NetWriter, X: str, Out: str, *, decimals: Literal[0] = 0) -> None:
    net.op("Round", [X], Out, half_away=net.release < PADDLE_3_1)


@rule("pow")
def power(net: NetWriter, X: str, FactorTensor: str | None, Out: str, *, factor: float = 1.0) -> None:
    if FactorTensor:
        elementwise_pow(net, X, net.reshaped(FactorTensor, []), Out)
    elif net.dtype(X).kind == "f":
        net.op("Pow", [X], Out, exponent=factor)
    else:
        elementwise_pow(net, X, net.number(factor, net.dtype(X)), Out)


@rule(keeps_lod=True)
def elementwise_pow(net: NetWriter, X: str, Y: str, Out: str, *, axis: Literal[-1] = -1) -> None:
    known, rank = net.spec(Y).value or (), len(net.spec(Y).shape or ())
    is_number = len(known) == 1 and isinstance(known[0], int | float) and rank <= len(net.spec(X).shape or ())
    if net.dtype(X) == np.float32 and is_number:  # small exponents then become products
        net.op("Pow", [X], Out, exponent=known[0])
    elif net.dtype(X).kind == "f":
        net.op("Pow", [X, net.cast(Y, net.dtype(X))], Out)
    else:
        result = net.op("Pow", [net.cast(X, np.float64), net.cast(Y, np.float64)])
        converted(net, result, net.dtype(X), Out)


@rule()
def atan2(net: NetWriter, X1: str, X2: str, Out: str) -> None:
    net.op("Atan2", [_floats(net, X1), _floats(net, X2)], Out)


@rule()
def lerp(net: NetWriter, X: str, Y: str, Weight: str, Out: str) -> None:
    net.op("Add", [X, net.op("Mul", [Weight, net.op("Sub", [Y, X])])], Out)


@rule()
def logit(net: NetWriter, X: str, Out: str, *, eps: float = 1e-6) -> None:
    inside = net.op("Clip", [X], min=eps, max=1 - eps) if eps else X
    net.op("Log", [net.op("Div", [inside, net.op("Sub", [net.number(1, net.dtype(X)), inside])])], Out)


@rule()
def brelu(net: NetWriter, X: str, Out: str, *, t_min: float = 0.0, t_max: float = 24.0) -> None:
    net.op("Clip", [X], Out, min=t_min, max=t_max)


@rule()
def elu(net: NetWriter, X: str, Out: str, *, alpha: float = 1.0) -> None:
    net.op("Elu", [X], Out, alpha=alpha)


@rule()
def celu(net: NetWriter, X: str, Out: str, *, alpha: float = 1.0) -> None:
    below = net.op("Expm1", [with_number(net, "Div", net.op("Clip", [X], max=0.0), alpha)])
    net.op("Add", [net.op("Relu", [X]), net.op("Scale", [below], scale=alpha)], Out)


@rule()
def selu(net: NetWriter, X: str, Out: str, *, scale: float = 1.050701, alpha: float = 1.6732632) -> None:
    net.op("Selu", [X], Out, alpha=alpha, scale=scale)


@rule()
def softplus(net: NetWriter, X: str, Out: str, *, beta: float = 1.0, threshold: float = 20.0) -> None:
    steep = X if beta == 1 else net.op("Scale", [X], scale=beta)
    soft = net.op("Softplus", [steep])
    choose(
        net,
        with_number(net, "GT", steep, threshold),
        X,
        with_number(net, "Div", soft, beta) if beta != 1 else soft,
        Out,
    )


@rule()
def soft_relu(net: NetWriter, X: str, Out: str, *, threshold: float = 40.0) -> None:
    net.op("Softplus", [net.op("Clip", [X], min=-threshold, max=threshold)], Out)


@rule()
def mish(net: NetWriter, X: str, Out: str, *, threshold: float = 20.0) -> None:
    softplus(net, X, soft := net.fresh(), threshold=threshold)
    net.op("Mul", [X, net.op("Tanh", [soft])], Out)


@rule()
def stanh(net: NetWriter, X: str, Out: str, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> None:
    net.op("Scale", [net.op("Tanh", [net.op("Scale", [X], scale=scale_a)])], Out, scale=scale_b)


@rule()
def hard_shrink(net: NetWriter, X: str, Out: str, *, threshold: float = 0.5) -> None:
    choose(net, _magnitude(net, "GT", X, threshold), X, 0, Out)


@rule()
def softshrink(net: NetWriter, X: str, Out: str, *, lambda_: float = 0.5) -> None:
    net.op("Sub", [X, net.op("Clip", [X], min=-lambda_, max=lambda_)], Out)


@rule()
def thresholded_relu(net: NetWriter, X: str, Out: str, *, threshold: float = 1.0, value: float = 0.0) -> None:
    choose(net, with_number(net, "GT", X, threshold), X, value, Out)


@rule(ignores="Noise")
def rrelu(
    net: NetWriter, X: str, Out: str, *, is_test: Literal[True], lower: float = 1 / 8, upper: float = 1 / 3
) -> None:
    net.op("LeakyRelu", [X], Out, alpha=(lower + upper) / 2)


def _skipping_nan(name: str, kind: str) -> None:
    @rule(name)
    def translate(net: NetWriter, X: str, Y: str, Out: str, *, axis: Literal[-1] = -1) -> None:
        choose(net, net.op("Or", [net.op(kind, [X, Y]), net.op("NE", [Y, Y])]), X, Y, Out)


_skipping_nan("elementwise_fmax", "GE")
_skipping_nan("elementwise_fmin", "LE")
