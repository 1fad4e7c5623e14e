"""Activations, products, reductions, ranking and quantization."""

import string
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import aligned, rule
from blobflow.exporters.onnx.tracing.control import loop
from blobflow.exporters.onnx.tracing.functions import pad
from blobflow.exporters.onnx.tracing.sizes import is_extent, larger, same, smaller
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, full, node, symbol, widest, zeros
from blobflow.exporters.onnx.translation import spec_of
from blobflow.operators.common.arrays import per_row
from blobflow.operators.math import activations, binary, einsum, fourier, functions, linear, ranking, reduce, unary
from blobflow.operators.quantized.linear import DequantizeLinear, QuantizeLinear
from blobflow.operators.quantized.products import MatMulInteger
from blobflow.proto.tensors import dtype_of

# Operators that ONNX has under the same name, with their arguments by ONNX's names for them.
_ALIKE: dict[type, dict[str, str]] = {
    **{kind: {} for kind in (unary.Relu, unary.Sigmoid, unary.Softplus, functions.Erf, functions.Reciprocal)},
    **{kind: {} for kind in (activations.HardSwish, activations.Softsign, activations.Mish)},
    **{kind: {"alpha": "alpha"} for kind in (unary.LeakyRelu, unary.Elu, activations.ThresholdedRelu)},
    activations.HardSigmoid: {"alpha": "alpha", "beta": "beta"},
    activations.Selu: {"alpha": "alpha", "gamma": "scale"},
}


def _has_kernels(x: Operand) -> bool:
    """Runtimes have few activations for float64 or integers, so those are traced."""
    return x.dtype in (np.float32, np.float16)


@rule(*_ALIKE)
def _alike(op: Any, x: Operand) -> Any:
    kind = next(base for base in type(op).__mro__ if base in _ALIKE)
    attributes: Any = {name: float(getattr(op, ours)) for name, ours in _ALIKE[kind].items()}
    return node(kind.__name__, x, **attributes) if _has_kernels(x) else NotImplemented


@rule(activations.Gelu)
def _gelu(op: Any, x: Operand) -> Any:
    return node("Gelu", x, approximate="tanh" if op.fast_gelu else "none") if _has_kernels(x) else NotImplemented


@rule(activations.Swish)
def _swish(op: Any, x: Operand) -> Any:
    return x * node("Sigmoid", x)


@rule(functions.Sign)
def _sign(op: Any, x: Operand) -> Any:
    return NotImplemented if x.dtype.kind == "f" else np.sign(x)  # ONNX leaves the sign of NaN open


@rule(unary.Clip)
def _clip(op: Any, x: Operand) -> Any:
    return node("Clip", x, symbol(op.min, x.dtype), symbol(op.max, x.dtype)) if _has_kernels(x) else NotImplemented


@rule(binary.Div)
def _divide(op: Any, *inputs: Operand) -> Any:
    a, b = aligned(op, *inputs)
    if a.dtype.kind == "f":
        return a / b
    are_sizes = all(x.elements is not None and all(map(is_extent, x.elements.flat)) for x in (a, b))
    return a // b if are_sizes else node("Div", widest(a), widest(b))


@rule(linear.FC, linear.FCTransposed)
def _fully_connected(op: Any, x: Operand, w: Operand, b: Operand) -> Any:
    w, is_by_output = linear.as_matrix(w, op.axis_w), isinstance(op, linear.FC)
    outer, features = x.shape[: op.axis], w.shape[int(is_by_output)]
    if len(outer) == 1:
        return node("Gemm", x if x.ndim == 2 else node("Flatten", x), w, b, transB=int(is_by_output))
    return (x if x.ndim == len(outer) + 1 else x.reshape(*outer, features)) @ (w.T if is_by_output else w) + b


@rule(einsum.Einsum)
def _einsum(op: Any, *inputs: Operand) -> Any:
    terms, result = op._labels([x.ndim for x in inputs])
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term), string.ascii_letters, strict=False))
    *given, wanted = ("".join(letters[label] for label in term) for term in (*terms, result))
    return node("Einsum", *inputs, equation=f"{','.join(given)}->{wanted}")


@rule(*(getattr(reduce, f"Reduce{name}") for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2"]))
def _reduce(op: Any, x: Operand) -> Any:
    return x.reduced(type(op).__name__, op.axes or None, op.keepdims)


@rule(reduce.OverEnd)
def _reduce_end(op: Any, x: Operand, lengths: Operand = None) -> Any:
    if lengths is None:
        return x.reduced("ReduceMean" if op.mean else "ReduceSum", op._axes(x.ndim), False)
    rows = np.moveaxis(x, 0, -1) if op.front else x
    lengths = lengths.reshape(rows.shape[:-1])
    sums = np.where(arange(rows.shape[-1]) < lengths[..., None], rows, 0).sum(-1, x.dtype)
    return node("Div", sums, np.maximum(lengths, 1).astype(x.dtype)) if op.mean else sums


@rule(reduce.SumElements)
def _sum_elements(op: Any, x: Operand) -> Any:
    return x.reduced("ReduceMean" if op.average else "ReduceSum", None, False)


@rule(reduce.SumReduceLike)
def _sum_like(op: Any, a: Operand, b: Operand) -> Any:
    kept = op.aligned(spec_of(a).shape, spec_of(b).shape) or (1,) * a.ndim
    return a.sum([axis for axis, dim in enumerate(kept) if dim == 1], a.dtype).reshape(b.shape)


@rule(reduce.CumSum)
def _cumulative_sum(op: Any, x: Operand) -> Any:
    return node("CumSum", x, symbol(op.axis), exclusive=int(op.exclusive), reverse=int(op.reverse))


@rule(reduce.CumProd)
def _cumulative_product(op: Any, x: Operand) -> Any:
    """The opset has no such operator, so a loop multiplies one slice after another."""
    order = slice(None, None, -1 if op.reverse else None)
    rows = np.moveaxis(x, op.axis, 0)[order]

    def step(at: Operand, before: Operand) -> list[Operand]:
        after = before * rows[at]
        return [after, before if op.exclusive else after]

    products = loop(rows.shape[0], None, [full(rows.shape[1:], 1, x.dtype)], step)[1]
    return np.moveaxis(products.reshape(rows.shape)[order], 0, op.axis)


@rule(ranking.ArgMax, ranking.ArgMin)
def _position_of_extreme(op: Any, x: Operand) -> Any:
    return node(type(op).__name__, widest(x), axis=op.axis % x.ndim, keepdims=int(op.keepdims))


def top(x: Operand, count: Any = None, axis: int = -1, largest: bool = True) -> Any:
    """Returns at most `count` sorted values along an axis, and their indices. Equal values keep their order."""
    count = x.shape[axis] if count is None else smaller(count, x.shape[axis])
    return node("TopK", widest(x), [count], outputs=2, axis=axis, largest=int(largest))


@rule(ranking.Sort)
def _sort(op: Any, x: Operand) -> Any:
    return top(x, None, op.axis, op.descending)


@rule(ranking.TopK)
def _top_k(op: Any, x: Operand, k: Operand = None) -> Any:
    axis, count = op.axis % x.ndim, op.k or k.item()
    results = top(x, count, axis, op.largest)
    results.append(np.take_along_axis(arange(x.size).reshape(x.shape), results[1], axis))
    widths = [(0, larger(count - size, 0) if at == axis else 0) for at, size in enumerate(x.shape)]
    values, indices, flat = (pad(y, widths, "constant", filler) for y, filler in zip(results, (0, -1, -1), strict=True))
    return values, indices, flat.reshape(-1)


def _quantization(op: Any, x: Operand, *parameters: Operand) -> tuple[list[Operand], int | None] | None:
    """Returns the scale and zero point as ONNX takes them, and their axis, or None if they vary along several axes."""
    shaped = aligned(op, x, *parameters)[1:]
    axes = {x.ndim - p.ndim + at for p in shaped for at, size in enumerate(p.shape) if not same(size, 1)}
    if len(axes) > 1:
        return None
    if not axes:
        return [p.reshape(()) for p in shaped], None
    axis = axes.pop()
    count = next(p.size for p in shaped if not same(p.size, 1))
    return [p.reshape(-1).broadcast_to([count]) for p in shaped], axis


@rule(DequantizeLinear)
def _dequantize(op: Any, x: Operand, *parameters: Operand) -> Any:
    found = _quantization(op, x, *parameters)
    if found is None or not _has_kernels(parameters[0]) or x.dtype.kind == "f":
        return NotImplemented
    if x.dtype.itemsize > 2 and (len(parameters) > 1 or x.dtype != np.int32):
        return NotImplemented
    return node("DequantizeLinear", x, *found[0], axis=found[1])


@rule(QuantizeLinear)
def _quantize(op: Any, x: Operand, *parameters: Operand) -> Any:
    if (found := _quantization(op, x, *parameters)) is None or not _has_kernels(x):
        return NotImplemented
    (scale, *given), axis = found
    scale, zero = scale.astype(x.dtype), given[0] if given else zeros(scale.shape, dtype_of(op.to))
    step, shift = (p if axis is None else per_row(p, x.ndim - axis) for p in (scale, zero.astype(x.dtype)))
    limits = np.iinfo(zero.dtype)
    # ONNX rounds ties to even and saturates at the dtype's limits, so any other rule is applied to the input.
    if op.ties == "away":
        steps = x / step
        x = np.where(abs(steps - np.rint(steps)) == 0.5, (steps + np.sign(steps) * 0.5) * step, x)
    if op.min is not None and op.min > limits.min:
        x = np.maximum(x, (op.min - shift) * step)
    if op.max is not None and op.max < limits.max:
        x = np.minimum(x, (op.max - shift) * step)
    return node("QuantizeLinear", x, scale, zero, axis=axis)


@rule(MatMulInteger)
def _integer_product(op: Any, a: Operand, b: Operand, *zero_points: Operand) -> Any:
    if all(same(zero.size, 1) for zero in zero_points[:1]):
        return node("MatMulInteger", a, b, *(z.reshape(() if same(z.size, 1) else -1) for z in zero_points))
    right = b.astype(np.int32) - (zero_points[1].reshape(-1) if zero_points[1:] else 0)
    return (a.astype(np.int32) - zero_points[0].reshape(-1, 1)) @ right


@rule(linear.Determinant)
def _determinant(op: Any, x: Operand) -> Any:
    return node("Det", x)


@rule(fourier.FFT)
def _fourier(op: Any, x: Operand) -> Any:
    length = symbol(op.length) if op.length else None
    return node("DFT", x, length, symbol(op.axis), inverse=int(op.inverse), onesided=int(op.onesided))
