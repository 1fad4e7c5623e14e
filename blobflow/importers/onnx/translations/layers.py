"""Products, normalisations and softmaxes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import alike, one_of, rule, rules
from blobflow.importers.onnx.translations.shapes import flatten
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import ShapeError

alike("Einsum", "LRN", InstanceNormalization="InstanceNorm")


@rule("MatMul")
def matmul(net: OnnxWriter, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":  # exact, where float64 would not be
        rows, columns = (a if b.rank == 1 else a.apply("ExpandDims", dims=[a.rank])), b
        if a.rank > 1 and b.rank > 1:
            columns = b.apply("ExpandDims", dims=[b.rank - 2])
        return (rows * columns).apply("ReduceSum", axes=[-1 if b.rank == 1 else -2], keepdims=False)
    y = a.apply("BatchMatMul", b, broadcast=True)
    return y.reshape() if len(a.spec.shape or ()) == len(b.spec.shape or ()) == 1 else y


@rule("Gemm")
def gemm(
    net: OnnxWriter, a: Value, b: Value, c: Value | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    if b.spec.shape is not None and b.rank != 2:
        raise ShapeError("B must be a matrix")
    if c and alpha == beta == 1 and not transA and transB and b.spec.shape and c.spec.shape == b.shape[:1]:
        return a.apply("FC", b, c, axis=1 if len(a.spec.shape or ()) == 2 else -1)
    y = a.apply("BatchMatMul", b, trans_a=bool(transA), trans_b=bool(transB), broadcast=True)
    y = y if alpha == 1 else y * alpha
    return y + (c if beta == 1 else c * beta) if c and beta else y


@rule("Det")
def determinant(net: OnnxWriter, x: Value) -> Value:
    return _widened(x).apply("Determinant").astype(x.dtype)


def _widened(x: Value) -> Value:
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _on_rows(function: Callable[[Value, int], Value], net: OnnxWriter, x: Value, *, axis: int) -> Value:
    """Before opset 13, all dimensions from `axis` on count as one."""
    if net.opset >= 13 or axis == -1 or axis == len(x.spec.shape or ()) - 1:
        return function(x, axis)
    return function(flatten(net, x, axis=axis), 1).apply("ResizeLike", x)


def _softmax(x: Value, axis: int) -> Value:
    if axis != -1 and x.spec.shape is None:
        return x.apply("LogSoftmax", axis=axis).apply("Exp")
    if axis == -1 or x.axis(axis) == x.rank - 1:
        return x.apply("Softmax", axis=-1)
    return x.moveaxis(axis, -1).apply("Softmax", axis=-1).moveaxis(-1, axis)


def _hardmax(x: Value, axis: int) -> Value:
    return x.apply("ArgMax", axis=axis).equals(x.net.arange(x.size(axis)).along(axis, x.rank)).astype(x.dtype)


rules(
    {"Softmax": _softmax, "LogSoftmax": lambda x, axis: x.apply("LogSoftmax", axis=axis), "Hardmax": _hardmax}, _on_rows
)


@rule("BatchNormalization")
def batch_norm(
    net: OnnxWriter,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    wide = _widened(x) if any(each.dtype != x.dtype for each in (scale, mean)) else x
    statistics: list[Any] = [mean, var]
    scale, bias, mean, var = (each.astype(wide.dtype) for each in (scale, bias, mean, var))
    if not spatial or x.spec.shape is not None and x.rank == 1:
        return ((wide - mean) / (var + epsilon).apply("Sqrt") * scale + bias).astype(x.dtype)
    if training_mode:
        axes = [0, *range(2, x.rank)]
        mean = wide.apply("ReduceMean", axes=axes, keepdims=False)
        var = (wide - mean.along(1, x.rank)).apply("Sqr").apply("ReduceMean", axes=axes, keepdims=False)
        pairs = zip(statistics, (mean, var), strict=True)
        statistics = [old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in pairs]
    y = wide.apply("SpatialBN", scale, bias, mean, var, epsilon=epsilon, is_test=True).astype(x.dtype)
    return [y, *statistics] if training_mode else y


@rule("LayerNormalization", ignores="stash_type")
def layer_norm(net: OnnxWriter, x: Value, scale: Value, bias: Value | None, *, axis: int, epsilon: float) -> Any:
    outputs = 3 if len(net.wanted) > 1 else 1
    if bias and axis == -1 and scale.spec.shape == bias.spec.shape and scale.rank == 1 and scale.shape != (1,):
        y, *moments = net.apply_many(
            "LayerNorm", outputs, x, scale, bias, axis=-1, epsilon=epsilon, elementwise_affine=True
        )
    else:
        y, *moments = net.apply_many("LayerNorm", outputs, x, axis=axis, epsilon=epsilon)
        y = y * scale + bias if bias else y * scale
    if not moments:
        return y
    kept = [*x.sizes[: x.axis(axis)], *[1] * (x.rank - x.axis(axis))]
    mean, std = (each.astype(np.float32).reshape(*kept) for each in moments)
    return y, mean, 1 / std


@rule("LpNormalization")
def lp_norm(net: OnnxWriter, x: Value, *, axis: int, p: int) -> Value:
    norms = x.apply(f"ReduceL{one_of('p', p, 1, 2)}", axes=[axis])
    return norms.equals(0).where(0, x / norms)


@rule("Dropout", ignores="seed")
def dropout(net: OnnxWriter, x: Value, ratio: Value | None, training_mode: Value | None) -> Any:
    if training_mode and any(training_mode.required("a training_mode")):
        raise NotTranslated("training_mode=True")
    if len(net.wanted) == 1:
        return x
    return x, net.full(x.apply("Shape"), 1, np.dtype(bool) if net.opset >= 10 else x.dtype)
