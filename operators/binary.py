"""Elementwise operators of two tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Shape, conflict, product, show
from blobflow.runtime.operator import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.registry import register
from blobflow.runtime.values import Array


class Aligning(Caffe2Operator):
    """Has the arguments of Caffe2's legacy broadcast, which lines B's axes up with some of A's."""

    axis: int = arg(default=-1, ge=-1, doc="The axis of A where B starts. -1 lines up their ends.")
    axis_str: str = arg(default="", doc="`axis` as a letter of `order`.")
    order: str = arg(default="NCHW", doc="The letters for `axis_str`.")

    def check(self) -> None:
        if self.axis != -1 and self.axis_str:
            raise NetError("axis and axis_str cannot be used together")
        if self.axis_str and (len(self.axis_str) != 1 or self.axis_str not in self.order):
            raise NetError(f'axis_str "{self.axis_str}" is not a letter of order "{self.order}"')

    def aligned(self, a: Shape, b: Shape) -> Shape:
        return legacy_broadcast(a, b, self.order.index(self.axis_str) if self.axis_str else self.axis)


class Binary(Aligning, Elementwise):
    inputs = (Port("A", NUMBERS), Port("B", like="A"))
    outputs = (Port("C", like="A"),)
    allocates = True
    ignored = ("allow_broadcast_fastpath",)
    broadcast: bool = arg(default=False, doc="0: NumPy's broadcasting. 1: B's axes line up with A's from `axis` on.")

    def check(self) -> None:
        super().check()
        if (self.axis != -1 or self.axis_str) and not self.broadcast:
            raise NetError("axis and axis_str need broadcast=1")

    def align(self, *shapes: Shape) -> Sequence[Shape]:
        if not self.broadcast or len(shapes) == 1:
            return shapes
        a, b = shapes
        return a, self.aligned(a, b)

    def run(self, *inputs: Array) -> Any:
        return super().run(*inputs) if self.broadcast else self.expression(*inputs)


@functools.lru_cache(maxsize=1024)  # kernels ask at every run
def legacy_broadcast(a: Shape, b: Shape, axis: int = -1) -> Shape:
    """B's shape with ones added, so that its first axis lines up with A's `axis`."""
    if product(b) == 1:
        return ()
    if len(b) > len(a):
        raise ShapeError(f"B has {len(b)} dimensions, which is more than A's {len(a)}")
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


def divide(a: Array, b: Array | int) -> Any:
    """a / b in a's dtype, so integers are truncated toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@register
class Div(Binary):
    """C = A / B. Integers are truncated toward zero, and dividing one by zero is an error."""

    def expression(self, a: Array, b: Array) -> Any:
        if a.dtype.kind != "f" and not b.all():
            raise DataError("integer division by zero")
        return divide(a, b)


@register
class Pow(Binary):
    """C = A to the power of B, or of `exponent` if there is no B."""

    inputs = (Port("A", FLOATS), Port("B", like="A", optional=True))
    exponent: float | None = arg(default=None, doc="The exponent, where there is no B.")

    def check(self) -> None:
        super().check()
        if self.exponent is None and len(self.site.inputs) == 1:
            raise NetError("it needs a second input or the exponent argument")

    def expression(self, a: Array, b: Array | None = None) -> Any:
        exponent: Any = self.exponent if b is None else b
        return a**exponent


class Comparison(Binary):
    inputs = (Port("A", NUMBERS + BOOL), Port("B", like="A"))
    outputs = (Port("C", BOOL),)


@register
class EQ(Comparison):
    """C = (A == B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a == b


@register
class NE(Comparison):
    """C = (A != B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a != b


@register
class LT(Comparison):
    """C = (A < B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a < b


@register
class LE(Comparison):
    """C = (A <= B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a <= b


@register
class GT(Comparison):
    """C = (A > B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a > b


@register
class GE(Comparison):
    """C = (A >= B), as bool."""

    def expression(self, a: Array, b: Array) -> Any:
        return a >= b


@register
class And(Binary):
    """C = A and B."""

    inputs = (Port("A", BOOL), Port("B", like="A"))

    def expression(self, a: Array, b: Array) -> Any:
        return np.logical_and(a, b)


@register
class Or(Binary):
    """C = A or B."""

    inputs = (Port("A", BOOL), Port("B", like="A"))

    def expression(self, a: Array, b: Array) -> Any:
        return np.logical_or(a, b)
