"""Elementwise expressions, traced into a list of steps from which each device writes one kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from blobflow.runtime.ir.spec import DType

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "logical_and": "&&", "logical_or": "||"}
_INFIX |= {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_ROUNDINGS = "floor", "ceil", "trunc", "rint"
_WRAPPING = "add", "subtract", "multiply", "negative"  # on integers they may overflow, and must then wrap as in NumPy

# By the name of the ufunc, with the expression in C. Each is exactly rounded, so fusing changes no bit of a result.
PRIMITIVES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in ("sqrt", *_ROUNDINGS)},
    "logical_not": "!{0}",
    "negative": "-{0}",
    "absolute": "{0} > 0 ? {0} : 0 - {0}",
    # A NaN wins. Of two zeros the second does, so Relu turns -0 into 0, whose reciprocal is another infinity.
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
}
# Math libraries round these differently, so a kernel that fuses one may differ from NumPy or CuPy in the last bits.
INEXACT = {name: f"{name}({{0}})" for name in ("exp", "expm1", "log", "log1p", "tanh")}
ALL_PRIMITIVES = PRIMITIVES | INEXACT


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule, on an array or its stand-in. The first coefficient is the constant term."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


class Instruction(NamedTuple):
    name: str  # a primitive, "input" or "operand"
    dtype: DType
    arguments: tuple[int, ...]  # earlier steps; for an operand, its number

    @property
    def wraps(self) -> bool:
        """Whether it must be computed on unsigned integers: C assumes that signed ones never overflow."""
        return self.name in _WRAPPING and self.dtype.kind in "iu"


@dataclass(frozen=True)
class Formula:
    """Maps a matrix, which is step 0, to matrices of its shape.

    Each operand is a matrix too. Its rows repeat down the input's, and it has the input's columns where
    `by_column` says so, else one. Numbers are operands, so one kernel serves every value of them.
    """

    steps: tuple[Instruction, ...]
    by_column: tuple[bool, ...]
    outputs: tuple[int, ...]


class Untraceable(Exception):
    """The expression uses something that a fused kernel cannot do."""


def check_dtype(dtype: DType) -> None:
    if dtype.kind not in "biuf" or (dtype.kind, dtype.itemsize) in (("f", 2), ("u", 4), ("u", 8)):
        raise Untraceable


class Tracer:
    """Collects the steps of the expressions that are applied to its terms."""

    primitives: Collection[str] = PRIMITIVES

    def __init__(self, dtype: DType) -> None:
        self.steps: list[Instruction] = []
        self.operands: list[Any] = []  # a number as a 0-d array, or whatever the caller passed to `operand`
        self.add("input", dtype)

    @property
    def input(self) -> "Term":
        return Term(self, 0, self.steps[0].dtype)  # kept here, it would make a cycle

    def add(self, name: str, dtype: DType, *arguments: int) -> "Term":
        check_dtype(dtype)
        self.steps.append(Instruction(name, dtype, arguments))
        return Term(self, len(self.steps) - 1, dtype)

    def operand(self, operand: Any, dtype: DType) -> "Term":
        term = self.add("operand", dtype, len(self.operands))
        self.operands.append(operand)
        return term

    def step_of(self, value: Any, dtype: DType) -> int:
        if isinstance(value, Term):
            return value.astype(dtype).step
        if not (isinstance(value, int | float | np.generic) or type(value) is np.ndarray and not value.ndim):
            raise Untraceable
        try:
            return self.operand(np.array(value, dtype), dtype).step
        except OverflowError:  # NumPy compares an array with an integer that its dtype cannot hold
            raise Untraceable from None


class InexactTracer(Tracer):
    """Also takes the inexact primitives."""

    primitives = ALL_PRIMITIVES

    @property
    def is_exact(self) -> bool:
        return not any(step.name in INEXACT for step in self.steps)


class Term(NDArrayOperatorsMixin):
    """Stands in for an array while an expression is traced."""

    def __init__(self, tracer: Tracer, step: int, dtype: DType) -> None:
        self.tracer, self.step, self.dtype = tracer, step, dtype

    def astype(self, dtype: Any, copy: bool = True) -> "Term":
        dtype = np.dtype(dtype)
        # NumPy converts a float to a narrow integer by way of int32, and so wraps around.
        narrows = self.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4
        source = self.astype(np.int32) if narrows else self
        return self if self.dtype == dtype else self.tracer.add("cast", dtype, source.step)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> "Term":
        if ufunc.__name__ not in self.tracer.primitives or method != "__call__" or options:
            raise Untraceable
        given = [np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x)) for x in inputs]
        *taken, result = ufunc.resolve_dtypes((*given, None))
        if ufunc is np.absolute and result.kind == "i":  # it overflows for the lowest integer, so let negation wrap
            return cast(Term, np.where(self < 0, -self, self))
        if ufunc.__name__ in _ROUNDINGS and result.kind != "f":
            return self
        name = "logical_or" if ufunc is np.add and result.kind == "b" else ufunc.__name__
        taken = [result] * len(taken) if name.startswith("logical") else taken
        return self.tracer.add(name, result, *map(self.tracer.step_of, inputs, taken))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> "Term":
        if function is not np.where or len(inputs) != 3:
            raise Untraceable
        dtype = np.result_type(*(x.dtype if isinstance(x, Term) else x for x in inputs[1:]))
        return self.tracer.add("where", dtype, *map(self.tracer.step_of, inputs, (np.dtype(bool), dtype, dtype)))

    def __bool__(self) -> bool:
        raise Untraceable

    def __getattr__(self, name: str) -> Any:
        raise Untraceable
