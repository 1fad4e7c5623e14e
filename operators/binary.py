"""Elementwise operators of two tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Shape, conflict, product, show
from blobflow.runtime.operator import NUMBERS, Elementwise, Port
from blobflow.runtime.registry import register
from blobflow.runtime.values import Array


class Binary(Caffe2Operator, Elementwise):
    inputs = (Port("A", NUMBERS), Port("B", like="A"))
    outputs = (Port("C", like="A"),)
    allocates = True
    broadcast: bool = arg(default=False, doc="0: NumPy's broadcasting. 1: B's axes line up with A's from `axis` on.")
    axis: int = arg(default=-1, ge=-1, doc="With `broadcast`: the axis of A where B starts. -1 lines up their ends.")
    axis_str: str = arg(default="", doc="`axis` as a letter of `order`.")
    order: str = arg(default="NCHW", doc="The letters for `axis_str`.")

    def check(self) -> None:
        if self.axis != -1 and self.axis_str:
            raise NetError("axis and axis_str cannot be used together")
        if (self.axis != -1 or self.axis_str) and not self.broadcast:
            raise NetError("axis and axis_str need broadcast=1")
        if self.axis_str and (len(self.axis_str) != 1 or self.axis_str not in self.order):
            raise NetError(f'axis_str "{self.axis_str}" is not a letter of order "{self.order}"')

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        if not self.broadcast or len(shapes) == 1:
            return shapes
        a, b = shapes
        return a, legacy_broadcast(a, b, self.order.index(self.axis_str) if self.axis_str else self.axis)


def legacy_broadcast(a: Shape, b: Shape, axis: int = -1) -> Shape:
    """B's shape with ones added, so that its first axis lines up with A's `axis`."""
    if product(b) == 1:
        return ()
    if len(b) > len(a):
        raise ShapeError("with broadcast=1, B may not have more dimensions than A")
    start = len(a) - len(b) if axis == -1 else axis
    while b[-1] == 1:  # Caffe2 lets B's trailing ones reach past A
        b = b[:-1]
    aligned = (1,) * start + b + (1,) * (len(a) - start - len(b))
    if len(aligned) > len(a) or any(
        ours != 1 and conflict(ours, theirs) for ours, theirs in zip(aligned, a, strict=True)
    ):
        raise ShapeError(f"B's shape {show(b)} does not match A's {show(a)} from axis {start} on")
    return aligned


@register
class Add(Binary):
    """C = A + B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a + b


@register
class Sub(Binary):
    """C = A - B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a - b


@register
class Mul(Binary):
    """C = A * B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a * b


@register
class Div(Binary):
    """C = A / B. Integers are truncated toward zero, and dividing one by zero is an error."""

    def expression(self, a: Array, b: Array) -> Any:
        if a.dtype.kind == "f":
            return a / b
        if not b.all():
            raise DataError("integer division by zero")
        return (a - np.fmod(a, b)) // b
