"""Emits fused pointwise formulas, by themselves or as the epilogue of a GEMM or another kernel.

Arithmetic rounds as NumPy's does, with no contraction to fused multiply-adds, so fusion changes no bit of a result.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.formula import INEXACT, Instruction, Tracer
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.jit import vector_math
from blobflow.runtime.jit.emitter import BOOL, Mask, Value, intrinsic, joined, load, select, split, store, when
from blobflow.runtime.native.nodes import CHECK
from blobflow.runtime.native.tasks import Banding, Pointer, Task, decline
from blobflow.runtime.native.views import Sizes, View

# Besides the primitives, a step may be one of these. Its one argument is then a number, and not a step.
RESULT, OPERAND, SCALAR = "result", "operand", "scalar"
COSTLY = frozenset({*INEXACT, "power", "rough_exp"})  # steps that take tens of instructions
IN_STEP = 4  # vectors whose chains of dependent instructions fill each other's gaps
_SHORT = 20  # steps of an epilogue that is worth unrolling over a whole tile


class Fusion(NamedTuple):
    """The steps of a fused kernel, and those that it stores. Its views are the operands, and then the outputs."""

    steps: tuple[Instruction, ...]
    stored: tuple[int, ...]


def part_at(pointer: Pointer, *at: Value | int) -> Pointer:
    """The part at these leading coordinates."""
    return Pointer(pointer.at(*at), pointer.dtype, pointer.shape[len(at) :], pointer.strides[len(at) :])


def traced_rule(rule: Callable[..., Sequence[Any]], dtype: DType, operands: int) -> tuple[Fusion, tuple[int, ...]]:
    """Traces a pointwise function of some operands, for a kernel to evaluate. Returns its steps and its scalars."""
    tracer = Tracer(dtype)
    results = rule(tracer.input, *(tracer.operand(None, dtype) for _ in range(operands - 1)))
    steps, scalars = [Instruction(OPERAND, dtype, (i,)) for i in range(operands)], list[int]()
    for step in tracer.steps[operands:]:
        if step.name == OPERAND:
            scalars.append(int.from_bytes(tracer.operands[step.arguments[0]].tobytes(), "little", signed=True))
        steps.append(Instruction(SCALAR, step.dtype, (len(scalars) - 1,)) if step.name == OPERAND else step)
    return Fusion(tuple(steps), tuple(term.step for term in results)), tuple(scalars)


def _cast(x: Value, dtype: DType) -> Value:
    if not (x.dtype.kind == "f" and dtype.kind == "i"):
        return x.astype(dtype)
    # LLVM leaves a float that does not fit undefined, so this spells out what NumPy gives on this processor.
    with np.errstate(invalid="ignore"):
        high, low, nan = np.array([np.inf, -np.inf, np.nan], x.dtype).astype(dtype).tolist()
    fits = intrinsic("fabs", x) < 2.0 ** (8 * dtype.itemsize - 1)
    result = select(fits, x, 0).astype(dtype)
    return select(fits, result, select(x > 0, high, select(x < 0, low, result + nan)))


def _extreme(beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """A NaN wins. Of two zeros the second does, as in NumPy."""

    def extreme(a: Value, b: Value) -> Value:
        winner = select(beats(a, b), a, b)  # one instruction, which LLVM keeps only if `a` is not selected again
        return select(a != a, a + b, winner) if a.dtype.kind == "f" else winner

    return extreme


EMITTERS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv},
    **{"equal": operator.eq, "less": operator.lt, "greater": operator.gt},
    **{"not_equal": operator.ne, "less_equal": operator.le, "greater_equal": operator.ge},
    **{"logical_and": operator.and_, "logical_or": operator.or_, "logical_not": operator.invert},
    "negative": operator.neg,
    "absolute": lambda x: intrinsic("fabs", x) if x.dtype.kind == "f" else x,  # signed integers are traced as a `where`
    **{name: partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    # The same where the second operand is known not to be NaN.
    "at_least": lambda a, b: select(a <= b, b, a),
    "at_most": lambda a, b: select(a >= b, b, a),
    "where": select,
    "bits": lambda x: x.view(np.int32),
    **{name: getattr(vector_math, name) for name in (*COSTLY, "to_bfloat16")},
}


def _unpacked(word: Value, dtype: DType) -> Value:
    """A scalar from the low bytes of a word."""
    return word != 0 if dtype == BOOL else word.astype(f"i{dtype.itemsize}").view(dtype)


class Evaluator:
    """Emits steps on demand, each once. Within a loop or a branch, use a `nested` one."""

    def __init__(
        self, fusion: Fusion, scalars: Sequence[Value], read: Callable[[int], Value], known: dict[int, Value]
    ) -> None:
        self._fusion, self._scalars, self._read, self.known = fusion, scalars, read, known

    def nested(self, read: Callable[[int], Value]) -> "Evaluator":
        return Evaluator(self._fusion, self._scalars, read, dict(self.known))

    def __call__(self, number: int) -> Value:
        if number not in self.known:
            name, dtype, arguments = self._fusion.steps[number]
            if name == OPERAND:
                value = self._read(*arguments)
            elif name == SCALAR:
                value = _unpacked(self._scalars[arguments[0]], dtype)
            elif name == "cast":
                value = _cast(self(*arguments), dtype)
            else:
                value = self(*arguments) if name == CHECK else EMITTERS[name](*map(self, arguments))
            self.known[number] = value
        return self.known[number]


def decline_if(fails: Value, frame: Value, mask: Mask) -> None:
    with when((fails if mask is None else fails & mask).any(), likely=False):
        decline(frame)


class Epilogue(NamedTuple):
    """What becomes of a kernel's results. Its views have the kernel's shape, and their last stride is 1 or 0."""

    fusion: Fusion
    views: Sequence[View]
    scalars: Sequence[int]

    @property
    def variant(self) -> "EpilogueVariant":
        return EpilogueVariant(self.fusion, tuple(tuple(stride != 0 for stride in v.strides) for v in self.views))

    @property
    def arguments(self) -> tuple[Sequence[View], Sequence[int]]:
        return self.views, self.scalars

    @property
    def work(self) -> int:
        """For one result."""
        return len(self.fusion.steps) + 4 * len(self.views)


class EpilogueVariant(NamedTuple):
    fusion: Fusion
    varies: tuple[tuple[bool, ...], ...]  # for each view and axis

    @property
    def is_short(self) -> bool:
        steps = [step.name for step in self.fusion.steps if step.name not in (RESULT, OPERAND, SCALAR)]
        return len(steps) <= _SHORT and COSTLY.isdisjoint(steps)

    def within(self, arguments: Any, at: Sequence[Value]) -> "tuple[EpilogueVariant, Any]":
        """The epilogue and its arguments for the part at these leading coordinates, whose addresses it emits now."""
        pointers = [part_at(pointer, *at) for pointer in arguments[0]]
        return self._replace(varies=tuple(varies[len(at) :] for varies in self.varies)), (pointers, arguments[1])

    def apply(self, arguments: Any, frame: Value, results: Sequence[tuple[Value, Sequence[Value], Mask]]) -> None:
        """Emits the epilogue for some vectors of results, each with the coordinates of its first lane and its mask.

        A long formula on one vector would wait for its own results, so it takes them all in step.
        """
        pointers: Sequence[Pointer] = arguments[0]
        starts: dict[tuple[int, ...], Value] = {}  # what the vectors have in common is emitted once
        loaded: dict[tuple[int, ...], Value] = {}

        def key(view: int, at: Sequence[Value]) -> tuple[int, ...]:
            return view, *(id(coordinate) * varies for coordinate, varies in zip(at, self.varies[view], strict=False))

        def address(view: int, at: Sequence[Value]) -> Value:
            pointer, varies = pointers[view], self.varies[view]
            if (row := key(view, at[:-1])) not in starts:
                starts[row] = pointer.at(*(at[axis] if varies[axis] else None for axis in range(len(at) - 1)))
            return starts[row] + at[-1] * pointer.dtype.itemsize if varies[-1] else starts[row]

        def read(view: int, at: Sequence[Value], mask: Mask) -> Value:
            if (place := key(view, at)) not in loaded:
                width = lanes if self.varies[view][-1] else 1
                loaded[place] = load(address(view, at), pointers[view].dtype, width, mask).splat(lanes)
            return loaded[place]

        def write(group: Sequence[tuple[Value, Sequence[Value], Mask]]) -> None:
            def operand(view: int) -> Value:
                return joined([read(view, at, mask) for _, at, mask in group])

            evaluate = Evaluator(self.fusion, arguments[1], operand, {0: joined([result for result, _, _ in group])})

            def parts(step: int) -> list[Value]:
                return split(evaluate(step).splat(lanes * len(group)), lanes)

            for view, values in enumerate([*map(parts, self.fusion.stored)], len(pointers) - len(self.fusion.stored)):
                for value, (_, at, mask) in zip(values, group, strict=True):
                    store(address(view, at), value, mask)
            for check in (parts(i) for i, step in enumerate(self.fusion.steps) if step.name == CHECK):
                for fails, (_, _, mask) in zip(check, group, strict=True):
                    decline_if(fails, frame, mask)

        lanes = results[0][0].lanes
        for group in ([result] for result in results) if self.is_short else [results]:
            write(group)


class Partition(NamedTuple):
    """How a kernel falls into independent parts. See Job."""

    input_axes: Sequence[int | None]
    output_axis: int
    samples: int = 1
    heads: int = 1


class Producer(ABC):
    """A kernel that is not generated from a formula, such as a GEMM. Subclasses are frozen dataclasses."""

    fuses = True  # False if its epilogue must be a plain store to a contiguous output
    is_exact = False  # it gives the plain kernel's bits, so it need not be compiled for a first run
    is_preparation = False  # it only rearranges its input, which for weights is done once

    @abstractmethod
    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task: ...

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        return None

    def banding(self, inputs: Sequence[View], shape: Sizes) -> Banding | None:
        """Its `plan` takes what this class's does."""
        return None
