"""Dropout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, shaped
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import shapes_conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, Operator, Part, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


class Masking(Caffe2Operator):
    ratio: float = arg(default=0.5, ge=0, doc="The share of the elements to drop.")

    def check(self) -> None:
        if self.ratio >= 1:
            raise NetError(f"ratio must be below 1, not {self.ratio}")

    def masked(self, x: Array, mask: Array) -> Array:
        y: Array = x * mask
        y *= 1 / (1 - self.ratio)
        return y


@register
class Dropout(Masking):
    """In training, zeroes elements at random and scales the rest by 1 / (1 - ratio). `mask` marks those kept."""

    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"), Port("mask", BOOL, optional=True))
    pure = False
    contextual = True
    is_test: bool = arg(doc="1 keeps every element as it is.")

    def check(self) -> None:
        super().check()
        self.set_trait("pure", self.is_test)

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return x, x

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(others=0 if self.is_test else size_of(inputs[0]))

    def run(self, context: Context, x: Array) -> tuple[Array, ...]:
        if self.is_test:
            return (x, self.xp.ones(x.shape, bool)) if len(self.site.outputs) > 1 else (x,)
        mask = move(self.drawn(context, x.shape), self.site.device)
        return self.masked(x, mask), mask

    def drawn(self, context: Context, shape: tuple[int, ...]) -> Array:
        return (context.rng(self).random(math.prod(shape), np.float32) >= self.ratio).reshape(shape)

    def parts(self, x: Spec) -> Sequence[Part] | None:
        if self.is_test or self.site.device is CPU:
            return None
        draw, outputs = DropoutMask(dropout=self, like=x), range(1, 1 + len(self.site.outputs))
        return Part(draw, [], ["drawn"]), Part(MaskedDropout(ratio=self.ratio), [0, "drawn"], outputs)

    def gradient(self, g: Backward) -> Gradients:
        return g.dy if self.is_test else g.gradient_op("DropoutGrad", g.dy, g.output(1))


class DropoutMask(Operator):
    """The part of Dropout that draws the mask on the host. A CUDA graph takes it as an input, anew at each replay."""

    outputs = (Port("mask", BOOL),)
    pure = False
    contextual = True
    host_only = True
    dropout: Dropout
    like: Spec

    def infer(self) -> Spec:
        return shaped(self.like)

    def run(self, context: Context) -> Any:
        shape: Any = self.like.shape
        return self.dropout.drawn(context, shape)


class MaskedDropout(Masking):
    """The part of Dropout that applies a given mask, and so can be captured in a CUDA graph."""

    inputs = (*Dropout.inputs, *DropoutMask.outputs)
    outputs = Dropout.outputs

    def infer(self, x: Spec, mask: Spec) -> tuple[Spec, Spec]:
        return x, x

    def run(self, x: Array, mask: Array) -> tuple[Array, Array]:
        return self.masked(x, mask), mask


@register
class DropoutGrad(Masking):
    """The gradient of Dropout: dX = dY * mask / (1 - ratio)."""

    inputs = (Port("dY", FLOATS), Port("mask", BOOL, optional=True))
    outputs = (Port("dX", like="dY"),)
    gradient = Gradient.gradient
    is_test: bool = arg(default=False, doc="1 gives dY as it is, and needs no mask.")

    def infer(self, dy: Spec, mask: Spec | None = None) -> Spec:
        if self.is_test:
            return dy
        if mask is None:
            raise NetError("it needs the mask as its second input, unless is_test is 1")
        if shapes_conflict(dy.shape, mask.shape):
            raise ShapeError(f"dY has shape {show(dy.shape)}, but mask has {show(mask.shape)}")
        return dy.but(shape=tuple(map(unify, dy.shape, mask.shape)))

    def run(self, dy: Array, mask: Array | None = None) -> Array:
        return dy if self.is_test or mask is None else self.masked(dy, mask)
