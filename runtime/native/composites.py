"""NumPy's functions for Tensors, where they need no kernel of their own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from blobflow.runtime.ir.formula import Untraceable, polynomial
from blobflow.runtime.native.tracing import Tensor, implements

_MOST_SLICES = 64  # of a reflected or repeated border
_EXACT_INTEGERS = 1 << 52  # float64 rounds no quotient of smaller integers up to a whole number
_LARGEST_ANGLE = 1e8  # float64 reduces a smaller one to well within float32's precision
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]


@implements(np.broadcast_to)
def _broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.broadcast_to(tuple(shape))


@implements(np.zeros_like)
def _zeros_like(x: Tensor) -> Any:
    return x.tracer.xp.zeros(x.shape, x.dtype)


@implements(np.moveaxis)
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x.transpose(order)


def _any_power(base: Any, exponent: Any) -> Any:
    like = base if isinstance(base, Tensor) else exponent
    if like.dtype != np.float32:
        raise Untraceable
    trace = like.tracer
    trace.is_exact = False
    return trace.add("power", like.dtype, *(trace.step_of(operand, like.dtype) for operand in (base, exponent)))


@implements(np.power)
def _power(x: Any, exponent: Any) -> Any:
    """Small multiples of a quarter go by square roots and products."""
    if not (isinstance(exponent, int | float) and 0 < abs(exponent) <= 4 and (4 * exponent) % 1 == 0):
        return _any_power(x, exponent)
    quarters = int(abs(exponent) * 4)
    x.tracer.is_exact &= exponent in (-1, 0.5, 1, 2)
    if quarters % 4 and exponent != 0.5:  # unlike a square root, these powers take -inf for inf, and -0 for 0
        x = np.where(x == -math.inf, math.inf, x + 0)
    factors = [x] * (quarters // 4) + [np.sqrt(x)] * (quarters // 2 % 2) + [np.sqrt(np.sqrt(x))] * (quarters % 2)
    if exponent < 0:  # each reciprocal by itself, since their product may be in range where that of x is not
        factors = [1 / factor for factor in factors]
    return math.prod(factors[1:], start=factors[0].copy())


def _quotient(a: Any, b: Any, rounded: np.ufunc) -> Any:
    """Divides integers in float64. The launch declines for those that are too large for that."""
    like = a if isinstance(a, Tensor) else b
    if like.dtype.kind not in "iu":
        raise Untraceable
    top, bottom = (like.tracer.tensor(x, np.float64) for x in (a, b))
    if like.dtype.itemsize == 8:
        (np.maximum(abs(top), abs(bottom)) >= _EXACT_INTEGERS).decline_where()
    return rounded(top / bottom).astype(np.int64).astype(like.dtype)


@implements(np.floor_divide)
def _floor_divide(a: Any, b: Any) -> Any:
    return _quotient(a, b, np.floor)


@implements(np.remainder)
def _remainder(a: Any, b: Any) -> Any:
    return a - _quotient(a, b, np.floor) * b


@implements(np.fmod)
def _fmod(a: Any, b: Any) -> Any:
    return a - _quotient(a, b, np.trunc) * b


def _sine(x: Any, shift: float) -> Any:
    """Returns sin(x + shift pi), by a Taylor series in float64 about the nearest multiple of pi."""
    if x.dtype != np.float32:
        raise Untraceable
    x.tracer.is_exact = False
    (abs(x) > _LARGEST_ANGLE).decline_where()
    wide = x.astype(np.float64)
    half_turns = np.rint(wide * (1 / math.pi) + shift)
    rest = wide - (half_turns - shift) * math.pi
    y = rest * polynomial(rest * rest, _SINE)
    return np.where(np.floor(half_turns * 0.5) * 2 == half_turns, y, -y).astype(np.float32)


@implements(np.sin)
def _sin(x: Tensor) -> Any:
    return _sine(x, 0)


@implements(np.cos)
def _cos(x: Tensor) -> Any:
    return _sine(x, 0.5)


def _along(shape: Sequence[int], axis: int, start: int, count: int) -> Any:
    return tuple((start, count, 1) if at == axis else (0, size, 1) for at, size in enumerate(shape))


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    like = next(array for array in arrays if isinstance(array, Tensor))
    axis, tensors = normalize_axis_index(axis, like.ndim), [like.tracer.tensor(array, like.dtype) for array in arrays]
    starts = list(itertools.accumulate((tensor.shape[axis] for tensor in tensors), initial=0))
    shape = (*like.shape[:axis], starts.pop(), *like.shape[axis + 1 :])
    parts = [(_along(shape, axis, start, x.shape[axis]), x) for start, x in zip(starts, tensors, strict=True)]
    return like.tracer.assemble(shape, parts)


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    return concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in arrays], axis)


@implements(np.pad)
def pad(x: Tensor, widths: Sequence[Sequence[int]], mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """Each axis adds its borders by `concatenate`. All the results end up in one buffer, so X is copied only once."""
    for axis, (before, after) in reversed(list(enumerate(widths))):
        size, outer = x.shape[axis], (slice(None),) * axis
        if mode == "constant":
            shapes = ((*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after))
            first, last = ([x.tracer.xp.full(s, constant_values, x.dtype)] if s[axis] else [] for s in shapes)
        elif mode == "wrap":
            first, last = [x[*outer, size - before :]] if before else [], [x[*outer, :after]] if after else []
        elif mode not in ("reflect", "edge") or before + after > _MOST_SLICES:
            raise Untraceable
        else:
            step = mode == "reflect"
            cells = [i * step for i in range(before, 0, -1)], [size - 1 - i * step for i in range(1, after + 1)]
            first, last = ([x[*outer, cell : cell + 1] for cell in side] for side in cells)
        x = concatenate([*first, x, *last], axis)
    return x
