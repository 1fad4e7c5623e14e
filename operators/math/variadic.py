"""Elementwise operators of several tensors, which by default must have one shape."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, check_one_element, shaped
from blobflow.operators.common.summing import sum_to, summed
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Shape, shapes_conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.op.registry import register


def one_shape(*specs: Spec) -> Shape:
    """Checks that the tensors have the same shape, and returns the most specific form of that shape."""
    shape: Shape = specs[0].shape
    for spec in specs[1:]:
        if shapes_conflict(shape, spec.shape):
            raise ShapeError(f"shapes {show(shape)} and {show(spec.shape)} must be equal", "it does not broadcast")
        shape = tuple(map(unify, shape, spec.shape))
    return shape


class Folding(Caffe2Operator, Elementwise):
    """The base of operators that combine any number of inputs pairwise, from the left."""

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

    run = expression  # the inputs have one shape, so they need no alignment for broadcasting


@register
class Sum(Folding):
    """Y = X0 + X1 + ..., for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return a + b

    def gradient(self, g: Backward) -> Gradients:
        return [g.dy] * len(g.inputs)


@register
class Mean(Sum):
    """Y = (X0 + X1 + ...) / their number, for inputs of one shape."""

    inputs = (Port("X0", FLOATS), Folding.inputs[1])

    def expression(self, *inputs: Array) -> Any:
        return functools.reduce(self.combine, inputs) / len(inputs)

    run = expression

    def gradient(self, g: Backward) -> Gradients:
        return [g.add("Scale", g.dy, scale=1 / len(g.inputs))] * len(g.inputs)


class Choosing(Folding):
    broadcast: bool = arg(default=False, doc="Allow shapes that differ, with NumPy's broadcasting.")

    def infer(self, *inputs: Spec) -> Spec:
        return Elementwise.infer(self, *inputs) if self.broadcast else super().infer(*inputs)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", g.y, g.dy, *g.inputs, outputs=len(g.inputs))


class ChoiceGradient(Gradient[Choosing]):
    inputs = (Port("Y", FLOATS), Port("dY", like="Y"), Port("X", like="Y", variadic=True))
    outputs = (Port("dX", like="Y", variadic=True),)

    def infer(self, y: Spec, dy: Spec, *inputs: Spec) -> tuple[Spec, ...]:
        check_gradient(self.forward.infer(*inputs), Y=y, dY=dy)
        return tuple(map(shaped, inputs))

    def run(self, y: Array, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        return tuple(sum_to(np.where(x == y, dy, 0), x.shape) for x in inputs)


@register
class Max(Choosing):
    """The largest element at each position, for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return np.maximum(a, b)


@register
class MaxGradient(ChoiceGradient):
    """Each input gets dY where it is the largest. Tied inputs all get the whole of it."""


@register
class Min(Choosing):
    """The smallest element at each position, for inputs of one shape."""

    def combine(self, a: Array, b: Array) -> Any:
        return np.minimum(a, b)


@register
class MinGradient(ChoiceGradient):
    """Each input gets dY where it is the smallest. Tied inputs all get the whole of it."""


@register
class WeightedSum(Caffe2Operator, Elementwise):
    """Y = X0 * w0 + X1 * w1 + ..., for tensors of one shape and weights of one element."""

    inputs = (Port("X0", FLOATS), Port("w0", like="X0"), Port("X, w", like="X0", optional=True, variadic=True))
    outputs = (Port("Y", like="X0"),)
    allocates = True
    grad_on_w: bool = arg(default=False, doc="Whether the weights have gradients.")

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

    def gradient(self, g: Backward) -> Gradients:
        count = len(g.inputs) // 2
        found = g.gradient_op("WeightedSumGradient", g.dy, *g.inputs, outputs=count * (1 + self.grad_on_w))
        return [blob for pair in itertools.zip_longest(found[:count], found[count:]) for blob in pair]


@register
class WeightedSumGradient(Gradient[WeightedSum]):
    """The gradient of each tensor, and then with `grad_on_w` that of each weight."""

    inputs = (Port("dY", FLOATS), Port("X, w", like="dY", variadic=True))
    outputs = (Port("gradients", like="dY", variadic=True),)

    def infer(self, dy: Spec, *inputs: Spec) -> tuple[Spec, ...]:
        if len(inputs) % 2:
            raise NetError("it needs dY, and then a weight after each tensor")
        check_gradient(self.forward.infer(*inputs), dY=dy)
        return tuple(map(shaped, inputs[::2] + inputs[1::2] * self.forward.grad_on_w))

    def run(self, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
        on_weights = [summed(dy * x).reshape(w.shape) for x, w in pairs if self.forward.grad_on_w]
        return *(dy * w.reshape(()) for _, w in pairs), *on_weights


@register
class Where(Caffe2Operator, Elementwise):
    """Y = A where the condition holds, else B."""

    inputs = (Port("condition", BOOL), Port("A"), Port("B", like="A"))
    outputs = (Port("Y", like="A"),)
    allocates = True
    broadcast_on_rows: bool = arg(default=False, doc="The condition is a vector, with an element for each row.")
    broadcast: bool = arg(default=False, doc="Allow shapes that differ, with NumPy's broadcasting.")

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        condition, a, b = shapes
        return shapes if self.broadcast else (condition + (1,) * (len(a) - len(condition)), a, b)

    def infer(self, *inputs: Spec) -> Spec:
        if self.broadcast:
            return super().infer(*inputs)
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

    def gradient(self, g: Backward) -> Gradients:
        zeros = g.zeros(g.dy)
        parts = [g.gradient_op(type(self).__name__, g.x, *pair)[0] for pair in ((g.dy, zeros), (zeros, g.dy))]
        if self.broadcast:
            return None, *(g.add("ExpandGradient", part, x) for part, x in zip(parts, g.inputs[1:], strict=True))
        return None, *parts


@register
class Conditional(Where):
    """The rows of A for which the condition, a vector, holds, and else those of B."""

    broadcast_on_rows: bool = arg(default=True, doc="If false, the condition has an element for each of A's.")
