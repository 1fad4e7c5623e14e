"""Quantized operators, as QuantizeLinear and DequantizeLinear around float ones, which the CPU computes on integers."""

import functools
from typing import Any

import numpy as np

from blobflow.importers.onnx.files import dtype_for
from blobflow.importers.onnx.rules import rule
from blobflow.importers.onnx.translations.layers import matmul
from blobflow.importers.onnx.translations.windows import convolve
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated

_EXACT_IN_FLOAT32 = 1 << 24


def _parameters(x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> list[Value]:
    """Returns the scale and any zero point. Those of blocks are repeated to the shape of X."""
    given = [scale, zero] if zero else [scale]
    if block_size <= 0:
        return given
    blocks = x.net.arange(x.size(axis)) // block_size
    return [each.take(blocks, axis) for each in given]


@rule("QuantizeLinear", ignores="saturate")
def quantize(
    net: OnnxWriter,
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    dtype = dtype_for(precision) if precision else scale.dtype if scale.dtype.kind == "f" else np.dtype(np.float32)
    parameters = _parameters(x, scale.astype(dtype), zero, axis, block_size)
    return x.astype(dtype).apply(
        "QuantizeLinear", *parameters, axis=axis, to=dtype_for(output_dtype) if output_dtype else None
    )


@rule("DequantizeLinear")
def dequantize(
    net: OnnxWriter,
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    if scale.stored_as and not output_dtype:
        raise NotTranslated(f"the type {scale.stored_as}")
    scale = scale.astype(dtype_for(output_dtype)) if output_dtype else scale
    return x.apply("DequantizeLinear", *_parameters(x, scale, zero, axis, block_size), axis=axis)


@rule("DynamicQuantizeLinear")
def quantize_by_range(net: OnnxWriter, x: Value) -> Any:
    """As its function body, which however divides by 0 where X is all zeros."""
    low, high = x.apply("ReduceMin", keepdims=False).minimum(0), x.apply("ReduceMax", keepdims=False).maximum(0)
    scale = high.equals(low).where(1, (high - low) / 255)
    zero = (0 - low).apply("QuantizeLinear", scale)
    return x.apply("QuantizeLinear", scale, zero), scale, zero


def _real(x: Value, scale: Any, zero: Value | None, axis: int) -> Value:
    return x.apply(
        "DequantizeLinear", x.net.value(scale, np.float32).astype(np.float32), *filter(None, [zero]), axis=axis
    )


@rule("MatMulInteger")
def integer_matmul(net: OnnxWriter, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    zeros = [zero or net.value(0, x.dtype) for x, zero in ((a, a_zero), (b, b_zero))]
    if a.rank > 1 and b.rank > 1 and all(zero.rank <= 1 for zero in zeros):
        return a.apply("MatMulInteger", b, *zeros)
    left, right = (x.astype(np.float64) - zero.astype(np.float64) for x, zero in zip((a, b), zeros, strict=True))
    return matmul(net, left, right).astype(np.int64).astype(np.int32)


@rule("QLinearMatMul")
def quantized_matmul(
    net: OnnxWriter,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    y = matmul(net, _real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return y.apply("QuantizeLinear", scale.astype(np.float32), zero, axis=-2)


@rule("QLinearConv")
def quantized_conv(
    net: OnnxWriter,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    b: Value | None,
    **window: Any,
) -> Value:
    bias = b and b.astype(np.float32) * (x_scale * w_scale)
    y = convolve(net, _real(x, x_scale, x_zero, 1), _real(w, w_scale, w_zero, 0), bias, **window)
    return y.apply("QuantizeLinear", scale, zero)


@rule("ConvInteger")
def integer_conv(
    net: OnnxWriter, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, **window: Any
) -> Value:
    """The sums pass through floats. So channels are summed in parts that are exact in float32, or else in float64."""
    parts = _exact_parts(w, w_zero) if window["group"] == 1 or _exact_parts(w, w_zero) == 1 else 0
    if not parts:
        wide = (_real(*each).astype(np.float64) for each in ((x, 1, x_zero, 1), (w, 1, w_zero, 0)))
        return convolve(net, next(wide), next(wide), None, **window).astype(np.int64).astype(np.int32)
    step, sums = -(-w.shape[1] // parts), []
    for start in range(0, w.shape[1], step):
        images, filters = (each.cut(1, start, start + step) if parts > 1 else each for each in (x, w))
        y = convolve(net, _real(images, 1, x_zero, 1), _real(filters, 1, w_zero, 0), None, **window)
        sums.append(y.apply("Round").astype(np.int32))
    return functools.reduce(Value.__add__, sums)


def _exact_parts(w: Value, zero: Value | None) -> int:
    """Into how many parts the channels must be split so that no sum passes 2 ** 24, or 0 if that is unknown."""
    filters, zeros = w.constant, zero.constant if zero else np.zeros(1)
    if filters is None or zeros is None or filters.ndim < 3 or not filters.size or zeros.size not in (1, len(filters)):
        return 0
    largest = np.abs(filters.reshape(*filters.shape[:2], -1).astype(np.int32) - zeros.reshape(-1, 1, 1)).sum(2) * 255
    for parts in (1, 2, 4, 8, 16):
        starts = np.arange(0, filters.shape[1], -(-filters.shape[1] // parts))
        if np.add.reduceat(largest, starts, axis=1).max() <= _EXACT_IN_FLOAT32:
            return parts
    return 0
