"""Rules for both of Paddle's quantized formats: the `fake_*` operators, and `quantize_linear` with its inverse.

Paddle's scale is the largest magnitude, where QuantizeLinear's is one step. Its quantized tensors are whole numbers
in floats, and its zero points are never read.
"""

from typing import Literal

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.writer import NetWriter

_STATISTICS = "InAccum InState Iter OutAccum OutState OutScales moving_rate window_size"  # of calibration


def _largest_integer(bits: int) -> int:
    if not 2 <= bits <= 16:
        raise NotTranslated(f"bit_length={bits}")
    return (1 << bits - 1) - 1


def _step(net: NetWriter, scale: str, largest: float) -> str:
    return net.op("Div", [net.reshaped(scale, [-1]), net.number(largest, net.dtype(scale))])


def _quantize(
    net: NetWriter, x: str, scale: str, y: str, largest: int, round_type: int, axis: int = 0, restores: bool = False
) -> None:
    """Writes whole numbers to `y`, or with `restores` the values that they stand for."""
    step, dtype = _step(net, scale, largest), "int8" if largest < 128 else "int16"
    least, ties = (-largest, "away") if round_type else (-largest - 1, "even")
    integers = net.op("QuantizeLinear", [x, step], axis=axis, to=dtype, ties=ties, min=least, max=largest)
    net.op("DequantizeLinear", [integers, step if restores else net.number(1, net.dtype(x))], y, axis=axis)


def _largest_magnitude(net: NetWriter, x: str, output: str | None, axis: int | None = None) -> str:
    others = [at for at in range(net.rank(x)) if at != axis]
    magnitudes = net.op("Abs", [x])
    return net.reshaped(net.op("ReduceMax", [magnitudes], axes=others) if others else magnitudes, [-1], output)


def _require_inference(is_test: bool) -> None:
    if not is_test:
        raise NotTranslated("is_test=False, which goes on calibrating")


def _add_fake_rules(restores: bool) -> None:
    """Each operator has a form that gives whole numbers, and one that dequantizes them again."""
    verb = "quantize_dequantize" if restores else "quantize"

    @rule(f"fake_{verb}_abs_max", keeps_lod=True)
    def by_tensor(
        net: NetWriter, X: str, Out: str, OutScale: str | None, *, bit_length: int = 8, round_type: Literal[0, 1] = 1
    ) -> None:
        scale = _largest_magnitude(net, X, OutScale)
        _quantize(net, X, scale, Out, _largest_integer(bit_length), round_type, restores=restores)

    @rule(f"fake_channel_wise_{verb}_abs_max", keeps_lod=True)
    def by_channel(
        net: NetWriter,
        X: str,
        Out: str,
        OutScale: str | None,
        *,
        bit_length: int = 8,
        round_type: Literal[0, 1] = 1,
        quant_axis: Literal[0, 1] = 0,
    ) -> None:
        scale = _largest_magnitude(net, X, OutScale, quant_axis)
        _quantize(net, X, scale, Out, _largest_integer(bit_length), round_type, quant_axis, restores)

    names = [f"fake_{verb}_moving_average_abs_max", *["fake_quantize_range_abs_max"] * (not restores)]

    @rule(*names, ignores=f"OutScale {_STATISTICS}", keeps_lod=True)
    def calibrated(
        net: NetWriter,
        X: str,
        InScale: str,
        Out: str,
        *,
        bit_length: int = 8,
        round_type: Literal[0, 1] = 1,
        is_test: bool = False,
    ) -> None:
        _require_inference(is_test)
        _quantize(net, X, InScale, Out, _largest_integer(bit_length), round_type, restores=restores)


_add_fake_rules(restores=False)
_add_fake_rules(restores=True)


@rule("fake_dequantize_max_abs", "dequantize_abs_max", keeps_lod=True)
def dequantize_tensor(net: NetWriter, X: str, Scale: str, Out: str, *, max_range: float) -> None:
    net.op("DequantizeLinear", [X, _step(net, Scale, max_range)], Out)


@rule(keeps_lod=True)
def fake_channel_wise_dequantize_max_abs(
    net: NetWriter,
    X: str,
    Scales: list[str],
    Out: str,
    *,
    quant_bits: tuple[int, ...] = (8,),
    quant_axis: Literal[0, 1] = 0,
    x_num_col_dims: int = 1,
) -> None:
    """With one scale X is a weight. With two it is the result of a product, and the second is its input's."""
    if not 1 <= len(Scales) <= min(2, len(quant_bits)):
        raise NotTranslated(f"{len(Scales)} scales with {len(quant_bits)} quant_bits")
    step, *others = (_step(net, scale, _largest_integer(bits)) for scale, bits in zip(Scales, quant_bits, strict=False))
    if others:
        step, quant_axis = net.op("Mul", [step, *others]), x_num_col_dims  # type: ignore[assignment]
    net.op("DequantizeLinear", [X, step], Out, axis=quant_axis)


@rule(ignores=f"OutScale {_STATISTICS}", keeps_lod=True)
def moving_average_abs_max_scale(net: NetWriter, X: str, Out: str | None) -> None:
    if Out:
        net.op("Alias", [X], Out)


def _range(bit_length: int, qmin: int | None, qmax: int | None) -> int:
    largest = _largest_integer(bit_length)
    if qmax not in (None, largest) or qmin not in (None, -largest - 1):
        raise NotTranslated(f"the range from qmin={qmin} to qmax={qmax}")
    return largest


@rule(ignores=f"ZeroPoint OutScale {_STATISTICS}", keeps_lod=True)
def quantize_linear(
    net: NetWriter,
    X: str,
    Scale: str,
    Y: str,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    round_type: Literal[0, 1] = 0,
    only_observer: bool = False,
    is_test: bool = True,
    qmin: int | None = None,
    qmax: int | None = None,
) -> None:
    _require_inference(is_test)
    if only_observer:
        net.op("Alias", [X], Y)
    else:
        _quantize(net, X, Scale, Y, _range(bit_length, qmin, qmax), round_type, quant_axis)


@rule(ignores=f"ZeroPoint OutScale round_type {_STATISTICS}", keeps_lod=True)
def dequantize_linear(
    net: NetWriter,
    X: str,
    Scale: str,
    Y: str,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    only_observer: bool = False,
    qmin: int | None = None,
    qmax: int | None = None,
) -> None:
    if only_observer:
        net.op("Alias", [net.cast(X, np.dtype(net.dtype(Scale)))], Y)
    else:
        net.op("DequantizeLinear", [X, _step(net, Scale, _range(bit_length, qmin, qmax))], Y, axis=quant_axis)
