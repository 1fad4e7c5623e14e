"""NumPy's ufuncs and functions as ONNX nodes, and the device on which operators are traced."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from blobflow.exporters.onnx.tracing.sizes import Size, is_static, same
from blobflow.exporters.onnx.tracing.tensor import FUNCTIONS, Operand, arange, full, node, symbol, widest, zeros
from blobflow.runtime.devices.base import Cpu
from blobflow.runtime.native.composites import moveaxis

_UNARY = """negative:Neg absolute:Abs sqrt:Sqrt exp:Exp log:Log tanh:Tanh sin:Sin cos:Cos tan:Tan sinh:Sinh cosh:Cosh
arcsin:Asin arccos:Acos arctan:Atan arcsinh:Asinh arccosh:Acosh arctanh:Atanh floor:Floor ceil:Ceil rint:Round
sign:Sign reciprocal:Reciprocal isnan:IsNaN isinf:IsInf"""
_BINARY = """add:Add subtract:Sub multiply:Mul divide:Div power:Pow maximum:Max minimum:Min equal:Equal less:Less
less_equal:LessOrEqual greater:Greater greater_equal:GreaterOrEqual"""
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


def _is_number(x: Operand, number: float) -> bool:
    return x.constant is not None and not x.constant.ndim and bool(x.constant == number)


def _arithmetic(op_type: str, *inputs: Operand) -> Operand:
    if op_type in _NEUTRAL and _is_number(inputs[1], _NEUTRAL[op_type]):
        return inputs[0]
    if op_type in ("Add", "Mul") and _is_number(inputs[0], _NEUTRAL[op_type]):
        return inputs[1]
    return node(op_type, *map(widest, inputs))


def _logical(op_type: str, *inputs: Operand) -> Operand:
    return node(op_type, *(x.astype(bool) for x in inputs))


def _bitwise(op_type: str, *inputs: Operand) -> Operand:
    return node(op_type if inputs[0].dtype == bool else f"Bitwise{op_type}", *inputs)


def _fmod(a: Operand, b: Operand) -> Operand:
    # Runtimes compute Mod with fmod=1 in floating point, which loses the low bits of large integers.
    if a.dtype.kind == "f":
        return node("Mod", a, b, fmod=1)
    return a - node("Div", widest(a), widest(b)) * b


def _remainder(a: Operand, b: Operand) -> Operand:
    if a.dtype.kind != "f":
        return node("Mod", widest(a), widest(b))
    rest = _fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(a: Operand, b: Operand) -> Operand:
    if a.dtype.kind == "f":
        return np.rint((a - _remainder(a, b)) / b)
    return node("Div", widest(a) - _remainder(a, b), widest(b))


def _log1p(x: Operand) -> Operand:
    """Corrects the logarithm of 1 + x for the rounding of that sum."""
    rounded = 1 + x
    return np.where(rounded == 1, x, np.log(rounded) * np.where(rounded > 2, 1, x / (rounded - 1)))


def _arctan2(y: Operand, x: Operand) -> Operand:
    angle = np.arctan(np.where((x == 0) & (y == 0), 0, y / x))
    return np.where((x < 0) | (1 / x < 0), np.where((y < 0) | (1 / y < 0), angle - math.pi, angle + math.pi), angle)


def _where(condition: Any, a: Any, b: Any) -> Operand:
    dtype = np.result_type(*(0 if isinstance(x, Size) else getattr(x, "dtype", x) for x in (a, b)))
    return node("Where", symbol(condition, bool), widest(symbol(a, dtype)), widest(symbol(b, dtype))).astype(dtype)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Operand:
    parts = list(map(symbol, arrays))
    dtype = np.result_type(*(x.dtype for x in parts))
    return node("Concat", *(x.astype(dtype) for x in parts), axis=axis) if len(parts) > 1 else parts[0].copy()


def stack(arrays: Sequence[Any], axis: int = 0) -> Operand:
    parts = list(map(symbol, arrays))
    axis %= parts[0].ndim + 1
    return concatenate([x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts], axis)


def _split(x: Operand, count: int, axis: int = 0) -> Operand:
    return node("Split", x, outputs=count, axis=axis, num_outputs=count)


def pad(x: Operand, widths: Sequence[Sequence[Any]], mode: str = "constant", constant_values: Any = 0) -> Operand:
    """A negative width crops, and does so after the other side has been padded."""
    pads = [pair[side] for side in (0, 1) for pair in widths]
    if all(same(width, 0) for width in pads):
        return x.copy()
    if mode != "constant" and is_static(*pads) and min(pads) < 0:
        grown = pad(x, [[max(width, 0) for width in pair] for pair in widths], mode)
        return pad(grown, [[min(width, 0) for width in pair] for pair in widths])
    filler = symbol(constant_values, x.dtype) if mode == "constant" else None
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return node("Pad", x, pads, filler, mode=mode, shape=shape)


def flatnonzero(x: Operand) -> Operand:
    return node("NonZero", x.reshape(-1)).reshape(-1)


def cumsum(x: Operand, axis: int = 0, dtype: Any = None) -> Operand:
    return node("CumSum", x.astype(np.zeros(0, x.dtype).sum(dtype=dtype).dtype), symbol(axis))


def _take_along_axis(x: Any, indices: Operand, axis: int) -> Operand:
    return node("GatherElements", x, indices, axis=axis, shape=indices.shape)


def _table(pairs: str) -> dict[Any, Callable[..., Any]]:
    names = (pair.split(":") for pair in pairs.split())
    return {getattr(np, name): functools.partial(_arithmetic, op_type) for name, op_type in names}


FUNCTIONS |= _table(_UNARY) | _table(_BINARY)
for _name in ("And", "Or", "Xor", "Not"):
    FUNCTIONS[getattr(np, f"logical_{_name.lower()}")] = functools.partial(_logical, _name)
    FUNCTIONS[getattr(np, f"bitwise_{_name.lower()}")] = functools.partial(_bitwise, _name)
FUNCTIONS |= {
    np.not_equal: lambda a, b: ~(a == b),
    np.positive: lambda x: x,
    np.square: lambda x: x * x,
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.expm1: lambda x: np.tanh(x * 0.5) * (np.exp(x) + 1),
    np.log1p: _log1p,
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.arctan2: _arctan2,
    np.fmax: lambda a, b: np.where((a > b) | (b != b), a, b),
    np.fmin: lambda a, b: np.where((a < b) | (b != b), a, b),
    np.fmod: _fmod,
    np.remainder: _remainder,
    np.floor_divide: _floor_divide,
    np.matmul: functools.partial(node, "MatMul"),
    np.where: _where,
    np.clip: lambda x, low, high: symbol(x).clip(low, high),
    np.concatenate: concatenate,
    np.stack: stack,
    np.split: _split,
    np.moveaxis: moveaxis,
    np.pad: pad,
    np.flatnonzero: flatnonzero,
    np.cumsum: cumsum,
    np.take: lambda x, indices, axis: symbol(x).take(indices, axis),
    np.take_along_axis: _take_along_axis,
    np.broadcast_to: lambda x, shape: x.broadcast_to(shape),
    np.zeros_like: lambda x: zeros(x.shape, x.dtype),
    np.full_like: lambda x, value: full(x.shape, value, x.dtype),
}


class Recorder(Cpu):
    """The device of an operator that is being exported. Its `xp` is NumPy, except that new arrays are Symbols."""

    def __init__(self) -> None:
        creating = {"arange": arange, "full": full, "zeros": zeros, "empty": zeros}
        self.xp = SimpleNamespace(**vars(np) | creating | {"ones": lambda shape, dtype=float: full(shape, 1, dtype)})
