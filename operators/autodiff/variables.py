"""Stand-ins for float arrays that record how each result depends on its operands.

A Variable holds a NumPy array, a CuPy array or a traced Tensor, and its pullbacks are written with what those share. So
a derived gradient runs on both devices, and is native where the operator is.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from blobflow.operators.common.summing import sum_to
from blobflow.proto.errors import NetError
from blobflow.runtime.native.tracing import Tensor

Pullback: TypeAlias = Callable[[Any], Any]  # from the gradient of a result to that of one operand

# By the name of a NumPy function, a method or a ufunc: its version for Variables. functions.py adds them.
RULES: dict[str, Callable[..., Any]] = {}
_CREATORS = ("zeros", "ones", "empty", "full")
_order = itertools.count()


def refuse(what: str) -> NoReturn:
    raise NetError(
        f"it has no gradient: its kernel uses {what}, which cannot be differentiated",
        "put a StopGradient after it, or leave its inputs out of wrt",
    )


def rule_for(name: str) -> Callable[..., Any]:
    return RULES.get(name) or refuse(name)


class Record:
    """One result in the graph, with the records of its operands and the pullback to each."""

    def __init__(self, operands: Sequence[tuple["Record", Pullback]]) -> None:
        self.operands, self.number = operands, next(_order)


class Variable(NDArrayOperatorsMixin):
    """Stands in for a float array. Assigning to it gives it a new record, and using its other views is then refused."""

    flags = Tensor.flags  # its layout changes no gradient

    def __init__(self, xp: Any, value: Any, record: Record, writes: list[int] | None = None) -> None:
        self.xp, self._value, self.record, self.shape, self.dtype = xp, value, record, value.shape, value.dtype
        self.writes = writes or [0]  # counts the assignments to it and to its views
        self._seen = self.writes[0]

    @property
    def value(self) -> Any:
        return self._value if self._seen == self.writes[0] else refuse("an assignment through a view")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def assign(self, other: "Variable") -> "Variable":
        other = other.astype(self.dtype)
        self._value, self.record = other.value, other.record
        self._seen = self.writes[0] = self.writes[0] + 1
        return self

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, key: Any) -> Any:
        return RULES["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assign(RULES["replaced"](self, key, value))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        rule = rule_for(name)
        return lambda *arguments, **options: rule(self, *arguments, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method != "__call__" or options or not isinstance(target, Variable | None):
            refuse(f"this form of {ufunc.__name__}")
        result = rule_for(ufunc.__name__)(*inputs)
        return result if target is None else target.assign(result)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return rule_for(function.__name__)(*inputs, **options)

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        refuse("the values of an array")

    __bool__ = __float__ = __int__ = __array__


class _TracedVariable(Variable, Tensor):
    """NumPy offers a call to a subclass first, so this one gets `np.where(tensor, variable, 0)` and not the Tensor."""

    def __getattribute__(self, name: str) -> Any:
        if name in RULES:  # Tensor's method of this name must not be found
            raise AttributeError(name)
        return object.__getattribute__(self, name)


def values(*operands: Any) -> list[Any]:
    return [operand.value if isinstance(operand, Variable) else operand for operand in operands]


def variable(xp: Any, value: Any, *operands: tuple[Record, Pullback], writes: list[int] | None = None) -> Any:
    """Wraps a float array. Any other is returned as it is, since no gradient passes through it."""
    if value.dtype.kind != "f":
        return value
    return (_TracedVariable if isinstance(value, Tensor) else Variable)(xp, value, Record(operands), writes)


def result_of(value: Any, *operands: tuple[Any, Pullback], is_view: bool = False) -> Any:
    """Records a result. Each pullback may give its gradient in the shape to which the operand was broadcast."""

    def fitted(pullback: Pullback, shape: tuple[int, ...], dtype: Any) -> Pullback:
        return lambda g: sum_to(pullback(g), shape).astype(dtype, copy=False)

    known = [(x, pullback) for x, pullback in operands if isinstance(x, Variable)]
    first = known[0][0]
    recorded = ((x.record, fitted(pullback, x.shape, x.dtype)) for x, pullback in known)
    return variable(first.xp, value, *recorded, writes=first.writes if is_view else None)


def axes_of(x: Variable, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


class Namespace:
    """An array module whose new float arrays are Variables, and whose functions accept them."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._xp, name)
        if isinstance(function, type) or not callable(function):
            return function

        def call(*arguments: Any, **options: Any) -> Any:
            items = (item for given in arguments for item in (given if isinstance(given, list | tuple) else [given]))
            if any(isinstance(item, Variable) for item in items):
                return rule_for(name)(*arguments, **options)
            result = function(*arguments, **options)
            return variable(self._xp, result) if name in _CREATORS else result

        return call


def backpropagate(xp: Any, results: Sequence[tuple[Any, Any]], sources: Sequence[tuple[Record, Any]]) -> list[Any]:
    """Takes each result with its gradient. Returns the gradient of each source, which is a record with its array."""
    gradients: dict[Record, Any] = {}

    def give(record: Record, part: Any) -> None:
        gradients[record] = gradients[record] + part if record in gradients else part

    for result, gradient in results:
        if isinstance(result, Variable):
            give(result.record, gradient.reshape(result.value.shape))
    found, waiting = set(gradients), list(gradients)
    while waiting:
        new = {record for record, _ in waiting.pop().operands} - found
        found |= new
        waiting += new
    ordered, wanted = sorted(found, key=lambda record: record.number), {record for record, _ in sources}
    for record in ordered:
        if any(operand in wanted for operand, _ in record.operands):
            wanted.add(record)
    for record in reversed(ordered):
        if record.operands and record in wanted:
            gradient = gradients.pop(record)
            for operand, pullback in record.operands:
                if operand in wanted:
                    give(operand, pullback(gradient))
    return [gradients[record] if record in gradients else xp.zeros(x.shape, x.dtype) for record, x in sources]
