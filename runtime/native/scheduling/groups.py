"""A fusion group: the nodes that one kernel computes, as a formula over one iteration space."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.formula import Instruction
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.native.formulas import OPERAND, RESULT, SCALAR, Epilogue, Fusion, Producer
from blobflow.runtime.native.loop_nests import plan_loop_nest
from blobflow.runtime.native.nodes import CHECK, FILL, Node
from blobflow.runtime.native.tasks import Job, Task
from blobflow.runtime.native.views import Sizes, View, inverse

MAX_STEPS = 96
_MAX_OPERANDS = 16
_BOUNDS = {"maximum": "at_least", "minimum": "at_most"}
_ANY = np.dtype(np.uint8)


class Unfusable(Exception):
    """The group cannot take the node."""


def position_in(shape: Sizes, order: Sequence[int] | None = None) -> View:
    """The position of a tensor that fills an iteration space with its axes in this order."""
    return View.dense(shape, _ANY, order)


class Member(NamedTuple):
    """A node that a group computes, or a view of one.

    Its `position` says which point of the iteration space gives each element: it is a view of that space, as if the
    space were a contiguous array.
    """

    group: "Group"
    step: int
    position: View
    root: Node  # the node that it is a view of, or itself
    is_reduced: bool  # it has one value along the group's reduced axes


class Group:
    """It starts with the result of a `producer`, whose epilogue it then is, or else becomes a loop nest."""

    def __init__(self, shape: Sizes, producer: Node | None = None, inputs: Sequence[View] = ()) -> None:
        self.shape, self.producer, self._inputs = shape, producer, inputs
        self.steps = [Instruction(RESULT, producer.dtype, ())] if producer else []
        self.reduced = (False,) * len(shape)
        self.members: dict[Node, Member] = {}
        self.sources: dict[Any, None] = {}
        self.is_open = True
        self._operands: dict[View, int] = {}
        self._scalars: list[int] = []

    def mark(self) -> tuple[Any, ...]:
        return len(self.steps), len(self._operands), len(self._scalars), self.reduced

    def undo(self, mark: tuple[Any, ...]) -> None:
        steps, operands, scalars, self.reduced = mark
        del self.steps[steps:], self._scalars[scalars:]
        while len(self._operands) > operands:
            self._operands.popitem()

    def space(self, is_reduced: bool) -> View:
        """The iteration space as a position. If reduced, it has size 1 along the reduced axes."""
        whole = position_in(self.shape)
        shape = [1 if is_it and is_reduced else size for size, is_it in zip(self.shape, self.reduced, strict=True)]
        return whole.strided(shape, whole.strides)

    def in_space(self, view: View, position: View, is_reduced: bool) -> View:
        """Rearranges a view of a tensor that has this position, so that its axes are those of the iteration space."""
        rearranged = view.transpose(position.order()).reshape(self.space(is_reduced).shape)
        if rearranged is None:
            raise Unfusable
        return rearranged.broadcast(self.shape)

    def from_space(self, view: View, member: Member) -> View:
        """The inverse of `in_space`."""
        order = member.position.order()
        view = view.strided(self.space(member.is_reduced).shape, view.strides)
        rearranged = view.reshape(tuple(member.position.shape[axis] for axis in order))
        if rearranged is None:
            raise Unfusable
        return rearranged.transpose(inverse(order))

    def check_access(self, view: View, stores: bool) -> None:
        """Raises Unfusable for a view that a producer's epilogue cannot reach."""
        if self.producer and self.shape[-1] != 1 and view.strides[-1] != 1 and (stores or view.strides[-1] != 0):
            raise Unfusable
        if self.producer and not self.producer.attribute.fuses and not view.is_contiguous:
            raise Unfusable

    def add(self, name: str, dtype: DType, *arguments: int) -> int:
        if len(self.steps) >= MAX_STEPS:
            raise Unfusable
        self.steps.append(Instruction(name, dtype, arguments))
        return len(self.steps) - 1

    def add_node(self, node: Node, arguments: Sequence[int]) -> int:
        bound = node.inputs[-1]
        is_number = bound.kind == FILL and not is_symbolic(bound.attribute)
        if node.kind in _BOUNDS and is_number and not np.isnan(np.frombuffer(bound.attribute, bound.dtype)[0]):
            return self.add(_BOUNDS[node.kind], node.dtype, *arguments)
        return self.add(node.kind, node.dtype, *arguments)

    def scalar(self, fill: Node) -> int:
        bits = fill.attribute
        self._scalars.append(bits if is_symbolic(bits) else int.from_bytes(bits, "little", signed=True))
        return self.add(SCALAR, fill.dtype, len(self._scalars) - 1)

    def operand(self, view: View) -> int:
        if view not in self._operands:
            self.check_access(view, stores=False)
            if len(self._operands) >= _MAX_OPERANDS:
                raise Unfusable
            self._operands[view] = self.add(OPERAND, view.dtype, len(self._operands))
        return self._operands[view]

    def reduce_over(self, position: View, axes: Sequence[int]) -> None:
        """Has the group reduce these axes of the tensor with this position. All its reductions share their axes."""
        probe = position.strided(position.shape, [0 if i in axes else s for i, s in enumerate(position.strides)])
        strides = self.in_space(probe, position, False).strides
        reduced = tuple(stride == 0 and size != 1 for stride, size in zip(strides, self.shape, strict=True))
        if self.producer or (any(self.reduced) and reduced != self.reduced):
            raise Unfusable
        self.reduced = reduced

    def job(self, stores: Sequence[tuple[int, View]]) -> Job | None:
        """Returns the job that stores these steps in these views, or None if it would have no effect."""
        if not stores and not any(step.name == CHECK for step in self.steps):
            return None
        if not stores and (self.producer or not self._operands):  # a kernel takes its shape from its output
            stores = [(0, View.dense(self.shape, self.steps[0].dtype))]
        fusion = Fusion(tuple(self.steps), tuple(step for step, _ in stores))
        views = [*self._inputs, *self._operands, *(view for _, view in stores)]
        job = Job(partial(plan_loop_nest, fusion, self._scalars, self.reduced), views, len(views) - len(stores))
        job.sources = list(self.sources)
        if self.producer:
            kernel: Producer = self.producer.attribute
            job.plan = partial(_plan_producer, kernel.plan, len(self._inputs), fusion, self._scalars)
            if parts := kernel.parts(self._inputs, self.shape):
                job.axes = [*parts.input_axes, *[parts.output_axis] * (len(views) - len(self._inputs))]
                job.samples, job.heads = parts.samples, parts.heads
            if banding := kernel.banding(self._inputs, self.shape):
                plan = partial(_plan_producer, banding.plan, len(self._inputs), fusion, self._scalars)
                job.banding = banding._replace(plan=plan)
        elif math.prod(self.shape) != 1:
            axis = next(axis for axis, size in enumerate(self.shape) if size != 1)
            job.axes = None if self.reduced[axis] else [axis] * len(views)
            job.heads = self.shape[axis + 1] if self.reduced[axis + 1 : axis + 2] == (False,) else 1
        return job


def _plan_producer(
    plan: Callable[..., Task], inputs: int, fusion: Fusion, scalars: Sequence[int], views: Sequence[View]
) -> Task:
    return plan(views[:inputs], Epilogue(fusion, views[inputs:], scalars))
