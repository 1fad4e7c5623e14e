"""Elementwise operators of several tensors of one shape."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.fills import check_one_element
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Shape, shapes_conflict, show, unify
from blobflow.runtime.operator import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array


def one_shape(*specs: Spec) -> Shape:
    """All that is known of the shape that the tensors must share."""
    shape: Shape = specs[0].shape
    for spec in specs[1:]:
        if shapes_conflict(shape, spec.shape):
            raise ShapeError(f"shapes {show(shape)} and {show(spec.shape)} must be equal", "it does not broadcast")
        shape = tuple(map(unify, shape, spec.shape))
    return shape


class Folding(Caffe2Operator, Elementwise):
    """Combines its inputs two at a time, from the left."""

    inputs = (Port("X0", NUMBERS), Port("X", like="X0", optional=True, variadic=True))
    outputs = (Port("Y", like="X0"),)
    allocates = True

    def combine(self, a: Array, b: Array) -> Any:
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> Spec:
        shape = one_shape(*inputs)
        return super().infer(*inputs).but(shape=shape)

    def expression(self, *inputs: Array) -> Any:
        return functools.reduce(self.combine, inputs) if len(inputs) > 1 else inputs[0].copy()

    run = expression  # there is nothing to align


@register
class Sum(Folding):
    """Y = X0 + X1 + ..., for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return a + b


@register
class Max(Folding):
    """The largest element at each position, for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return np.maximum(a, b)


@register
class Min(Folding):
    """The smallest element at each position, for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return np.minimum(a, b)


@register
class WeightedSum(Caffe2Operator, Elementwise):
    """Y = X0 * w0 + X1 * w1 + ..., for tensors of one shape and weights of one element."""

    inputs = (Port("X0", FLOATS), Port("w0", like="X0"), Port("X, w", like="X0", optional=True, variadic=True))
    outputs = (Port("Y", like="X0"),)
    allocates = True
    ignored = ("grad_on_w",)

    def check(self) -> None:
        if len(self.site.inputs) % 2:
            raise NetError(f"it has {len(self.site.inputs)} inputs, but needs a weight after each tensor")

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        return [() if i % 2 else shape for i, shape in enumerate(shapes)]

    def infer(self, *inputs: Spec) -> Spec:
        for i, weight in enumerate(inputs[1::2]):
            check_one_element(weight, f"w{i}")
        shape = one_shape(*inputs[::2])
        return super().infer(*inputs).but(shape=shape)

    def expression(self, *inputs: Array) -> Any:
        y = inputs[0] * inputs[1]
        for i in range(2, len(inputs), 2):
            y = y + inputs[i] * inputs[i + 1]
        return y


@register
class Where(Caffe2Operator, Elementwise):
    """Y = A where the condition holds, else B."""

    inputs = (Port("condition", BOOL), Port("A"), Port("B", like="A"))
    outputs = (Port("Y", like="A"),)
    allocates = True
    broadcast_on_rows: bool = arg(default=False, doc="The condition is a vector, with an element for each row.")

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        condition, a, b = shapes
        return condition + (1,) * (len(a) - len(condition)), a, b

    def infer(self, *inputs: Spec) -> Spec:
        condition, a, b = inputs
        shape = one_shape(a, b)
        wanted = shape[:1] if self.broadcast_on_rows else shape
        if shapes_conflict(condition.shape, wanted):
            raise ShapeError(
                f"the condition has shape {show(condition.shape)}, but needs {show(wanted)}",
                "with broadcast_on_rows=1, it is a vector that chooses whole rows",
            )
        shape = (*map(unify, wanted, condition.shape), *shape[len(wanted) :])
        return super().infer(*inputs).but(shape=shape, lod_level=condition.lod_level or a.lod_level)

    def expression(self, condition: Array, a: Array, b: Array) -> Any:
        return np.where(condition, a, b)
