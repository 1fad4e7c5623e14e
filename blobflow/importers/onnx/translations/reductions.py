"""Reductions, ranking, running sums and Fourier transforms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import rule, rules
from blobflow.importers.onnx.values import END, OnnxWriter, Value

Reduce = Callable[..., Value]  # takes an operator's name, its input, and optionally `keepdims`


def _extreme(kind: str, reduce: Reduce, x: Value) -> Value:
    if x.dtype.kind == "f" or x.dtype.itemsize >= 4:
        return reduce(kind, x, infinite=x.dtype.kind == "f" or None)
    low, high = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return reduce(kind, x.astype(np.int32)).maximum(low).minimum(high).astype(x.dtype)  # an empty axis gives a bound


def _log_sum_exp(reduce: Reduce, x: Value) -> Value:
    """It cannot overflow, and keeps the share of the small terms beside the largest one's 1."""

    def finite(peak: Value) -> Value:
        return (peak.apply("Abs") < math.inf).where(peak, 0)

    lowered = x - finite(reduce("ReduceMax", x, keepdims=True, infinite=True))
    is_peak = lowered.equals(0)
    rest = reduce("ReduceSum", is_peak.where(0, lowered.apply("Exp")))
    ties = reduce("ReduceSum", is_peak.astype(x.dtype)) - 1
    return (rest + ties).apply("Log1p") + finite(reduce("ReduceMax", x, infinite=True))


def _sum(reduce: Reduce, x: Value) -> Value:
    y = reduce("ReduceSum", x)
    if exponents := x.logarithm:
        y.logarithm = lambda: _in_floats(_log_sum_exp, reduce, exponents())
    return y


def _in_floats(formula: Callable[[Reduce, Value], Value], reduce: Reduce, x: Value) -> Value:
    return formula(
        reduce, x.astype(np.promote_types(x.dtype, np.float32 if x.dtype.kind == "f" else np.float64))
    ).astype(x.dtype)


def _reduction(
    formula: Callable[[Reduce, Value], Value],
    net: OnnxWriter,
    x: Value,
    axes: Value | None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    axes = axes if axes and axes.count else None
    if axes is None and noop_with_empty_axes:  # reducing an added axis applies the rest of the formula
        x, axes, keepdims = x.apply("ExpandDims", dims=[0]), net.value([0]), 0
    return formula(
        lambda kind, x, keepdims=bool(keepdims), **more: x.apply(kind, axes=axes, keepdims=keepdims, **more), x
    )


_FORMULAS: dict[str, Callable[[Reduce, Value], Value]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda reduce, x: reduce("ReduceMean", x),
    "ReduceProd": lambda reduce, x: reduce("ReduceProd", x),
    "ReduceL1": lambda reduce, x: reduce("ReduceL1", x),
    "ReduceSumSquare": lambda reduce, x: reduce("ReduceSum", x * x),
    "ReduceMax": functools.partial(_extreme, "ReduceMax"),
    "ReduceMin": functools.partial(_extreme, "ReduceMin"),
    "ReduceL2": functools.partial(_in_floats, lambda reduce, x: reduce("ReduceL2", x)),
    "ReduceLogSum": functools.partial(_in_floats, lambda reduce, x: reduce("ReduceSum", x).apply("Log")),
    "ReduceLogSumExp": functools.partial(_in_floats, _log_sum_exp),
}
rules(_FORMULAS, _reduction)


def _position(kind: str, net: OnnxWriter, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    if not select_last_index:
        return x.apply(kind, axis=axis, keepdims=bool(keepdims))
    last = net.value(x.size(axis) - 1, np.int64).reshape()
    return last - x.cut(axis, -1, -END, -1).apply(kind, axis=axis, keepdims=bool(keepdims))


rules({"ArgMax": "ArgMax", "ArgMin": "ArgMin"}, _position)


@rule("TopK", ignores="sorted")
def top(net: OnnxWriter, x: Value, k: Value, *, axis: int, largest: int = 1) -> Any:
    """The operator takes at least 1, and pads a short axis. ONNX takes 0, and a short axis fails the gather."""
    count, size = k.reshape(1), x.size(axis)
    results = net.apply_many("TopK", 2, x, count.maximum(1), axis=axis, largest=bool(largest), nan_largest=True)
    if isinstance(size, int) and count.constant is not None and 0 < count.constant[0] <= size:
        return results
    return [y.take(net.arange(size).take(net.arange(count), 0), axis) for y in results]


def _running(kind: str, net: OnnxWriter, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return x.apply(kind, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


rules({"CumSum": "CumSum", "CumProd": "CumProd"}, _running)


@rule("DFT")
def fourier(
    net: OnnxWriter, x: Value, length: Value | None, axis: Value | None, *, inverse: int, onesided: int
) -> Value:
    return x.apply("FFT", axis=axis, length=length, inverse=bool(inverse), onesided=bool(onesided))


@rule("STFT")
def short_time_fourier(
    net: OnnxWriter, x: Value, step: Value, window: Value | None, length: Value | None, *, onesided: int
) -> Value:
    if len(x.spec.shape or ()) == 2:  # a real signal as PyTorch writes it, without the axis that the standard asks for
        x = x.apply("ExpandDims", dims=[2])
    size = length.astype(np.int64) if length else (window.size(0) if window else x.size(1))
    step = step.astype(np.int64)
    starts = net.arange((x.size(1) - net.value(size, np.int64)) // step + 1) * step
    frames = x.take(starts.along(0, 2) + net.arange(size), 1)
    return (frames * window.along(0, 2) if window else frames).apply("FFT", onesided=bool(onesided))
