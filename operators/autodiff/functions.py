"""The pullbacks of NumPy's functions, and `vjp`, which differentiates code that calls them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from blobflow.operators.autodiff.variables import (
    RULES,
    Variable,
    axes_of,
    backpropagate,
    refuse,
    result_of,
    values,
    variable,
)
from blobflow.operators.common.summing import add_at, times

F = TypeVar("F", bound=Callable[..., Any])


def vjp(xp: Any, function: Callable[..., Sequence[Any]], inputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """Returns the gradient of each of a function's float inputs, given the gradient of each of its results."""
    variables = [variable(xp, x) for x in inputs]
    sources = [(each.record, x) for each, x in zip(variables, inputs, strict=True)]
    return backpropagate(xp, list(zip(function(*variables), gradients, strict=True)), sources)


def _rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _to_winner(g: Any, wins: Any, ties: Any) -> Any:
    return np.where(wins, g, np.where(ties, g * 0.5, 0))


# For each ufunc, the gradient of each operand from that of the result, the result, and the operands.
_UFUNCS: dict[str, Sequence[Callable[..., Any]]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "power": (lambda g, y, a, b: g * b * a ** (b - (b != 0)), lambda g, y, a, b: g * y * np.log(a + (a == 0))),
    "maximum": (lambda g, y, a, b: _to_winner(g, a > b, a == b), lambda g, y, a, b: _to_winner(g, b > a, a == b)),
    "minimum": (lambda g, y, a, b: _to_winner(g, a < b, a == b), lambda g, y, a, b: _to_winner(g, b < a, a == b)),
    "negative": (lambda g, y, x: -g,),
    "absolute": (lambda g, y, x: np.where(x > 0, g, np.where(x < 0, -g, 0)),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "square": (lambda g, y, x: g * 2 * x,),
    "exp": (lambda g, y, x: np.where(g == 0, 0, g * y),),  # in a saturated sigmoid, y is infinite and g is 0
    "expm1": (lambda g, y, x: np.where(g == 0, 0, g * (y + 1)),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sin": (lambda g, y, x: g * np.cos(x),),
    "cos": (lambda g, y, x: -g * np.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "sinh": (lambda g, y, x: g * np.cosh(x),),
    "cosh": (lambda g, y, x: g * np.sinh(x),),
    "arcsin": (lambda g, y, x: g / np.sqrt(1 - x * x),),
    "arccos": (lambda g, y, x: -g / np.sqrt(1 - x * x),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "arcsinh": (lambda g, y, x: g / np.sqrt(x * x + 1),),
    "arccosh": (lambda g, y, x: g / np.sqrt(x * x - 1),),
    "arctanh": (lambda g, y, x: g / (1 - x * x),),
    "arctan2": (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
}
# These give no floats, or are constant wherever they have a derivative.
_CONSTANT = (
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not isnan isinf isfinite "
    "signbit sign floor ceil rint trunc"
)


def _ufunc(name: str, *operands: Any) -> Any:
    given = values(*operands)
    y = getattr(np, name)(*given)

    def pullback(partial: Callable[..., Any]) -> Any:
        return lambda g: partial(g, y, *given)

    return result_of(y, *zip(operands, map(pullback, _UFUNCS[name]), strict=True)) if name in _UFUNCS else y


def _method(name: str, x: Variable, *arguments: Any, **options: Any) -> Any:
    return getattr(x.value, name)(*arguments, **options)


RULES.update((name, functools.partial(_ufunc, name)) for name in (*_UFUNCS, *_CONSTANT.split()))
RULES.update((name, functools.partial(_method, name)) for name in ("argmax", "argmin", "argsort", "any", "all"))


@_rule("where")
def _where(condition: Any, a: Any, b: Any) -> Any:
    (test,), y = values(condition), np.where(*values(condition, a, b))
    if not (isinstance(a, Variable) or isinstance(b, Variable)):
        return y
    return result_of(y, (a, lambda g: np.where(test, g, 0)), (b, lambda g: np.where(test, 0, g)))


@_rule("clip")
def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@_rule("matmul")
def _matmul(a: Any, b: Any) -> Any:
    if a.ndim == 1:
        return _matmul(a[None], b).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return _matmul(a, b[:, None]).squeeze(-1)
    left, right = values(a, b)
    operands = (a, lambda g: times(g, right.swapaxes(-1, -2))), (b, lambda g: times(left.swapaxes(-1, -2), g))
    return result_of(left @ right, *operands)


@_rule("astype")
def _astype(x: Variable, dtype: Any, order: str = "C", copy: bool = True) -> Any:
    return x if dtype == x.dtype and not copy else result_of(x.value.astype(dtype), (x, lambda g: g))


@_rule("copy", "ascontiguousarray")
def _copy(x: Variable, order: str = "C") -> Any:
    return result_of(x.value, (x, lambda g: g))


@_rule("zeros_like")
def _zeros_like(x: Variable) -> Any:
    return variable(x.xp, x.xp.zeros(x.shape, x.dtype))


@_rule("reshape")
def _reshape(x: Variable, *shape: Any) -> Any:
    return result_of(x.value.reshape(*shape), (x, lambda g: g.reshape(x.shape)), is_view=True)


@_rule("squeeze")
def _squeeze(x: Variable, axis: Any) -> Any:
    return x.reshape(x.value.squeeze(axis).shape)


@_rule("transpose")
def _transpose(x: Variable, *axes: Any) -> Any:
    order = axes_of(x, axes[0] if len(axes) == 1 else axes or range(x.ndim)[::-1])
    inverse = [order.index(axis) for axis in range(x.ndim)]
    return result_of(x.value.transpose(order), (x, lambda g: g.transpose(inverse)), is_view=True)


@_rule("swapaxes")
def _swapaxes(x: Variable, first: int, second: int) -> Any:
    return result_of(x.value.swapaxes(first, second), (x, lambda g: g.swapaxes(first, second)), is_view=True)


@_rule("moveaxis")
def _moveaxis(x: Variable, source: Any, target: Any) -> Any:
    return result_of(np.moveaxis(x.value, source, target), (x, lambda g: np.moveaxis(g, target, source)), is_view=True)


@_rule("broadcast_to")
def _broadcast_to(x: Variable, shape: Any) -> Any:
    return result_of(x.xp.broadcast_to(x.value, shape), (x, lambda g: g), is_view=True)


def _reduced(x: Variable, axis: Any, keepdims: bool, y: Any, pullback: Callable[[Any], Any]) -> Any:
    """`y` still has the reduced axes."""
    kept = result_of(y, (x, pullback))
    return kept if keepdims else kept.squeeze(axes_of(x, axis))


@_rule("sum")
def _sum(x: Variable, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    y = x.value.sum(axis, dtype, keepdims=True)
    return _reduced(x, axis, keepdims, y, lambda g: x.xp.broadcast_to(g, x.shape))


@_rule("mean")
def _mean(x: Variable, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return _sum(x, axis, dtype, keepdims) / math.prod(x.shape[at] for at in axes_of(x, axis))


@_rule("prod")
def _prod(x: Variable, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    value = x.value

    def pullback(g: Any) -> Any:
        """Each element gets the product of the others, which is 0 if one of them is."""
        is_zero, factors = value == 0, np.where(value == 0, 1, value)
        others = factors.prod(axis, keepdims=True) / factors
        return np.where(is_zero.sum(axis, keepdims=True) > is_zero, 0, g * others)

    return _reduced(x, axis, keepdims, value.prod(axis, dtype, keepdims=True), pullback)


def _extreme(name: str, x: Variable, axis: Any = None, keepdims: bool = False) -> Any:
    """Tied elements share the gradient."""
    value = x.value
    y = getattr(value, name)(axis, keepdims=True)

    def pullback(g: Any) -> Any:
        chosen = (value == y).astype(g.dtype)
        return chosen * (g / chosen.sum(axis, keepdims=True))

    return _reduced(x, axis, keepdims, y, pullback)


RULES.update((name, functools.partial(_extreme, name)) for name in ("max", "min"))


@_rule("cumsum")
def _cumsum(x: Variable, axis: int, dtype: Any = None) -> Any:
    backwards = (slice(None),) * (axis % x.ndim) + (slice(None, None, -1),)
    return result_of(x.value.cumsum(axis, dtype), (x, lambda g: g[backwards].cumsum(axis)[backwards]))


@_rule("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    xp, outer = next(x.xp for x in arrays if isinstance(x, Variable)), (slice(None),) * (axis % arrays[0].ndim)
    edges = itertools.pairwise(itertools.accumulate((x.shape[axis] for x in arrays), initial=0))
    pullbacks = [lambda g, cut=slice(*edge): g[*outer, cut] for edge in edges]
    return result_of(xp.concatenate(values(*arrays), axis), *zip(arrays, pullbacks, strict=True))


@_rule("stack")
def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    axis %= arrays[0].ndim + 1
    return _concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in arrays], axis)


@_rule("take")
def _take(x: Variable, indices: Any, axis: int) -> Any:
    axis %= x.ndim
    outer, size, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])

    def pullback(g: Any) -> Any:
        places = np.where(indices < 0, indices + size, indices).reshape(indices.size)
        return add_at(x.xp, g.reshape(outer, indices.size, inner), places, size).reshape(x.shape)

    return result_of(x.value.take(indices, axis), (x, pullback))


@_rule("repeat")
def _repeat(x: Variable, repeats: Any, axis: int) -> Any:
    axis %= x.ndim
    if not isinstance(repeats, int):
        return _moved(x, lambda array: array.repeat(repeats, axis))
    copies = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return result_of(x.value.repeat(repeats, axis), (x, lambda g: g.reshape(copies).sum(axis + 1)))


def _moved(x: Variable, move: Callable[[Any], Any], is_view: bool = False) -> Any:
    """Applies a function that only copies elements and adds zeros. On their numbers, it tells where each went."""

    def pullback(g: Any) -> Any:
        numbers = move((x.xp.arange(x.size) + 1).reshape(x.shape)).reshape(g.size)
        return add_at(x.xp, g.reshape(1, g.size, 1), numbers, x.size + 1).reshape(-1)[1:].reshape(x.shape)

    return result_of(move(x.value), (x, pullback), is_view=is_view)


def _rearranged(name: str, x: Variable, *arguments: Any, **options: Any) -> Any:
    return _moved(x, lambda array: getattr(x.xp, name)(array, *arguments, **options), is_view=name == "flip")


RULES.update(
    (name, functools.partial(_rearranged, name)) for name in ("flip", "roll", "tile", "tril", "triu", "take_along_axis")
)


@_rule("pad")
def _pad(x: Variable, widths: Any, mode: str = "constant", **options: Any) -> Any:
    if mode in ("reflect", "edge", "wrap", "symmetric") and not options:
        return _rearranged("pad", x, widths, mode)
    if mode != "constant":
        refuse(f"padding by {mode}")
    inside = tuple(slice(before, before + size) for (before, _), size in zip(widths, x.shape, strict=True))
    return result_of(x.xp.pad(x.value, widths, mode, **options), (x, lambda g: g[inside]))


def _is_basic(key: Any) -> bool:
    """Whether an index gives a view, and so names no element twice."""
    items = key if isinstance(key, tuple) else (key,)
    return all(item is None or item is ... or isinstance(item, int | np.integer | slice) for item in items)


@_rule("getitem")
def _getitem(x: Variable, key: Any) -> Any:
    if not _is_basic(key):
        return _moved(x, lambda array: array[key])

    def pullback(g: Any) -> Any:
        spread = x.xp.zeros(x.shape, g.dtype)
        spread[key] = g
        return spread

    return result_of(x.value[key], (x, pullback), is_view=True)


@_rule("replaced")
def _replaced(x: Variable, key: Any, part: Any) -> Any:
    """Returns x as it is after `x[key] = part`."""
    if not _is_basic(key) and isinstance(part, Variable):  # of the elements that go to one place, only one stays there
        sources = x.xp.arange(x.size).reshape(x.shape)
        sources[key] = x.xp.arange(part.size).reshape(part.shape) + x.size
        return _concatenate([x.reshape(-1), part.reshape(-1)]).take(sources, 0)

    def with_part(array: Any, value: Any) -> Any:
        array = array.copy()
        array[key] = value
        return array

    return result_of(with_part(x.value, *values(part)), (x, lambda g: with_part(g, 0)), (part, lambda g: g[key]))
