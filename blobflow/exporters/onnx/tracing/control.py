"""Conditionals and loops over Symbols, and the values other than tensors that they carry."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from blobflow.exporters.onnx.tracing.functions import concatenate
from blobflow.exporters.onnx.tracing.graph import OnnxValue, Scope, Type, current_scope, emit
from blobflow.exporters.onnx.tracing.serialization import read_for
from blobflow.exporters.onnx.tracing.sizes import INT64, dim_of, same, size_of
from blobflow.exporters.onnx.tracing.tensor import Operand, Symbol, symbol, zeros
from blobflow.runtime.ir.formula import Untraceable

_BOOL = np.dtype(bool)
_MOST_DEEP = 8  # a loop's body is traced until its types settle, so the work grows exponentially with the depth


@dataclass(frozen=True)
class Sequences:
    """The counterpart of a LoDTensor: rows, and a vector of offsets for each level."""

    data: Operand
    lod: tuple[Operand, ...]

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    def holding(self, data: Operand) -> "Sequences":
        return Sequences(data, self.lod)


@dataclass(frozen=True)
class TensorSequence:
    """The counterpart of a tensor array. It stays a Python list for as long as its length is known."""

    items: tuple[Operand, ...] | None = ()
    value: OnnxValue | None = None

    @property
    def type(self) -> Type:
        if self.value is not None:
            return self.value.type
        element = Type(None, None, True)
        for item in self.items or ():
            element = joined(element, item.value.type._replace(is_sequence=True))
        return element

    def as_value(self, dtype: Any = None) -> OnnxValue:
        if self.value is not None:
            return self.value
        if self.items:
            return emit("SequenceConstruct", [item.value for item in self.items], {}, [self.type])[0]
        dtype = np.dtype(np.float32) if dtype is None else dtype
        element = {"dtype": helper.np_dtype_to_tensor_dtype(dtype)}
        return emit("SequenceEmpty", [], element, [Type(dtype, None, True)])[0]


@dataclass(frozen=True)
class Missing:
    """A value that could not be exported. That is an error only if something needs it."""

    reason: str = ""  # empty if the cause has been reported


def joined(a: Type, b: Type) -> Type:
    """The type of a value that is either. A dtype of None marks an empty sequence, which takes the other's type."""
    if a.dtype is None or b.dtype is None:
        return b if a.dtype is None else a
    if a.dtype != b.dtype or a.is_sequence != b.is_sequence:
        raise Untraceable(f"a value is {a.dtype} on one path and {b.dtype} on another")
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return a._replace(dims=None)
    return a._replace(dims=tuple(x if x == y else None for x, y in zip(a.dims, b.dims, strict=True)))


def _types(x: Any) -> list[Type]:
    """The types of the ONNX values that carry `x`. None stands for a blob that does not exist yet."""
    if isinstance(x, Missing):
        raise Untraceable(x.reason)
    if isinstance(x, Sequences):
        return [part.value.type for part in (x.data, *x.lod)]
    return [] if x is None else [x.type if isinstance(x, TensorSequence) else x.value.type]


def _either(a: Sequence[Type], b: Sequence[Type]) -> list[Type]:
    """A LoD survives only if both have it."""
    return list(map(joined, a, b)) if a and b else [*a, *b]


def _values(x: Any, types: Sequence[Type]) -> list[OnnxValue]:
    """Flattens `x` to values of these types. A blob that does not exist gets a placeholder."""
    if not types:
        return []
    if types[0].is_sequence:
        return [(x or TensorSequence()).as_value(types[0].dtype)]
    if x is None:
        return [zeros([dim if isinstance(dim, int) else 0 for dim in t.dims or ()], t.dtype).value for t in types]
    return [part.value for part in ((x.data, *x.lod) if isinstance(x, Sequences) else (x,))][: len(types)]


def _gathered(values: Sequence[OnnxValue], types: Sequence[Sequence[Type]]) -> list[Any]:
    """The inverse of `_values`, for several operands."""
    remaining, results = iter(values), list[Any]()
    for own in types:
        if not own or own[0].is_sequence:
            results.append(TensorSequence(None, next(remaining)) if own else None)
        else:
            data, *lod = (Symbol(next(remaining)) for _ in own)
            results.append(Sequences(data, tuple(lod)) if lod else data)
    return results


def _flat(operands: Sequence[Any], types: Sequence[Sequence[Type]]) -> list[OnnxValue]:
    return [value for x, own in zip(operands, types, strict=True) for value in _values(x, own)]


def _nested() -> Scope:
    depth, scope = 0, current_scope()
    while scope.parent:
        depth, scope = depth + 1, scope.parent
    if depth >= _MOST_DEEP:
        raise Untraceable(f"its conditionals and loops nest more than {_MOST_DEEP} deep")
    return Scope(current_scope())


def cond(condition: Operand, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]) -> list[Any]:
    """Returns the results of one of two functions. Where their dtypes differ, the result is Missing."""
    if condition.constant is not None:
        return list(then() if condition else otherwise())
    with _nested() as first:
        ours = then()
    with _nested() as second:
        theirs = otherwise()
    types, missing = list[list[Type]](), {}
    for at, pair in enumerate(zip(ours, theirs, strict=True)):
        try:
            types.append(_either(*map(_types, pair)))
        except Untraceable as error:
            types.append([])
            missing[at] = Missing(str(error))
        if types[-1] and types[-1][0].dtype is None:
            types[-1], missing[at] = [], TensorSequence()  # type: ignore[assignment]
    for scope, results in ((first, ours), (second, theirs)):
        with scope:
            scope.outputs = _flat(results, types)
    # A placeholder has other sizes than the value that it stands in for.
    flat = [joined(a.type, b.type) for a, b in zip(first.outputs, second.outputs, strict=True)]
    known = [type for own in types for type in own]
    flat = [b if b.is_sequence else a for a, b in zip(flat, known, strict=True)]
    outputs = emit("If", [condition.reshape(()).value], {"then_branch": first, "else_branch": second}, flat)
    return [missing.get(at, result) for at, result in enumerate(_gathered(outputs, types))]


def loop(count: Any, condition: Any, states: Sequence[Any], body: Callable[..., Sequence[Any]]) -> list[Any]:
    """Repeats `body` at most `count` times, and while the condition holds. Either may be None.

    `body(step, *states)` returns the next condition if there is one, the next states, and any further tensors. The
    result has the last states, and each further tensor stacked over the steps.
    """
    types = list(map(_types, states))
    while True:
        with _nested() as scope:
            step, going = (Symbol(scope.add_input(Type(dtype, ()))) for dtype in (INT64, _BOOL))
            given = _gathered([scope.add_input(type) for own in types for type in own], types)
            results = list(body(step, *given))
            going = going if condition is None else results.pop(0).reshape(())
            later, stacked = results[: len(states)], results[len(states) :]
            if (retyped := _retyped(scope, states, given, later, going)) is not None:
                states, types = retyped, list(map(_types, retyped))
                continue
            wider = [_either(own, _types(x)) for own, x in zip(types, later, strict=True)]
            if list(map(repr, wider)) == list(map(repr, types)):  # NumPy takes the dtype None to equal float64
                scope.outputs = [going.value, *_flat(later, types), *(x.value for x in stacked)]
                break
        # A size of the first state is known outside the loop. One that only the body has given is not.
        types = [own if old and old[0].dtype else _without_names(own) for old, own in zip(types, wider, strict=True)]
    first = _flat(states, types)
    for parameter, value in zip(scope.inputs[2:], first, strict=True):
        if parameter.type.dtype is None:
            parameter.type = value.type
    steps = dim_of(count) if condition is None else None
    grown = _without_names([x.value.type for x in stacked])
    grown = [type._replace(dims=None if type.dims is None else (steps, *type.dims)) for type in grown]
    bounds: list[Any] = [
        None if count is None else symbol(count).value,
        symbol(True if condition is None else condition),
    ]
    outputs = emit(
        "Loop",
        [bounds[0], bounds[1].reshape(()).value, *first],
        {"body": scope},
        [*(type for own in types for type in own), *grown],
    )
    return [*_gathered(outputs[: len(first)], types), *map(Symbol, outputs[len(first) :])]


def _retyped(scope: Scope, states: Sequence[Any], given: Sequence[Any], later: Sequence[Any], going: Operand) -> Any:
    """Returns the first states with their placeholders in the body's types, or None if there are no such placeholders.

    Paddle starts a variable that only a loop's body defines as one arbitrary number, which the body never reads.
    """
    outputs = [going.value, *(x.value for x in later if isinstance(x, Symbol))]
    outputs += [value for added in scope.nodes for value in added.outputs if value.type.is_sequence]
    read, retyped = read_for(scope, outputs), list(states)
    for at, (first, parameter, x) in enumerate(zip(states, given, later, strict=True)):
        if isinstance(first, Symbol) and isinstance(x, Symbol) and x.value.type.dims is not None:
            is_placeholder = first.value.type.dims in ((), (1,)) and parameter.value not in read
            if is_placeholder and (first.dtype, first.ndim) != (x.dtype, x.ndim):
                number = 0 if first.constant is None else np.nan_to_num(first.constant)
                retyped[at] = symbol(number).astype(x.dtype).reshape([1] * x.ndim)
    return None if all(map(operator.is_, retyped, states)) else retyped


def _without_names(types: Sequence[Type]) -> list[Type]:
    return [t._replace(dims=t.dims and tuple(dim if isinstance(dim, int) else None for dim in t.dims)) for t in types]


def concatenated(count: Any, function: Callable[[Operand], Sequence[Operand]]) -> list[Operand]:
    """Calls `function` on each index below `count`, and joins each of its results along the first axis."""
    if same(count, 1):
        return list(function(symbol(0)))
    with _nested() as trial:
        like = [x.value.type for x in function(Symbol(trial.add_input(Type(INT64, ()))))]
    nothing = [zeros([0, *map(size_of, (type.dims or ())[1:])], type.dtype) for type in like]

    def body(step: Operand, *earlier: Operand) -> list[Operand]:
        return [concatenate(pair) for pair in zip(earlier, function(step), strict=True)]

    return loop(count, None, nothing, body)
