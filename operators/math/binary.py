"""Elementwise operators of two tensors."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import occurs
from blobflow.operators.common.summing import divide, sum_to
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.dims import Shape, conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.op.registry import register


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


@functools.lru_cache(maxsize=1024)  # cached, since `run` asks at every call
def legacy_broadcast(a: Shape, b: Shape, axis: int = -1) -> Shape:
    """Returns B's shape padded with ones, so that its first axis lines up with A's `axis`."""
    if product(b) == 1:
        return ()
    if len(b) > len(a):
        raise ShapeError(f"B has {len(b)} dimensions, which is more than A's {len(a)}")
    start = len(a) - len(b) if axis == -1 else min(axis, len(a))
    while b[-1] == 1:  # Caffe2 lets B's trailing ones reach past A
        b = b[:-1]
    aligned = (1,) * start + b + (1,) * (len(a) - start - len(b))
    if len(aligned) > len(a) or any(
        ours != 1 and conflict(ours, theirs) for ours, theirs in zip(aligned, a, strict=True)
    ):
        raise ShapeError(f"B's shape {show(b)} does not match A's {show(a)} from axis {max(axis, start)} on")
    return aligned


B = TypeVar("B", bound=Binary)


class BinaryGradient(Gradient[B]):
    """The base of binary gradients, which sums each input's gradient over the axes along which it was broadcast."""

    inputs: ClassVar[tuple[Port, ...]] = (Port("dC", FLOATS), Port("A", like="dC"), Port("B", like="dC"))
    outputs = (Port("dA", like="dC"), Port("dB", like="dC"))

    def infer(self, dc: Spec, a: Spec, b: Spec, *c: Spec) -> tuple[Spec, Spec]:
        check_gradient(self.forward.infer(a, b), **dict(zip(("dC", "C"), (dc, *c), strict=False)))
        return shaped(a), shaped(b)

    def run(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Array, Array]:
        aligned: Any = self.forward.align(a.shape, b.shape)[1]
        da, db = self.partials(dc, a, b.reshape(aligned), *c)
        return sum_to(da, a.shape), sum_to(db, aligned).reshape(b.shape)

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        """Returns dA and dB in the shape of C, before they are summed over the broadcast axes."""
        raise NotImplementedError


@register
class Add(Binary):
    """C = A + B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a + b

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("AddGradient", g.dy, *g.inputs, outputs=2)


@register
class AddGradient(BinaryGradient[Add]):
    """dA = dC and dB = dC, each summed over the axes along which it was broadcast."""

    allocates = False

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        return dc, dc


@register
class Sub(Binary):
    """C = A - B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a - b

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SubGradient", g.dy, *g.inputs, outputs=2)


@register
class SubGradient(BinaryGradient[Sub]):
    """dA = dC and dB = -dC, each summed over the axes along which it was broadcast."""

    allocates = False

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        return dc, -dc


@register
class Mul(Binary):
    """C = A * B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a * b

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("MulGradient", g.dy, *g.inputs, outputs=2)


@register
class MulGradient(BinaryGradient[Mul]):
    """dA = dC * B and dB = dC * A, each summed over the axes along which it was broadcast."""

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        return dc * b, dc * a


@register
class Div(Binary):
    """C = A / B. Integers are truncated toward zero, and dividing one by zero is an error."""

    def expression(self, a: Array, b: Array) -> Any:
        if a.dtype.kind != "f" and occurs(b == 0):
            raise DataError("integer division by zero")
        return divide(a, b)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("DivGradient", g.dy, *g.inputs, g.y, outputs=2)


@register
class DivGradient(BinaryGradient[Div]):
    """dA = dC / B and dB = -dC * C / B, each summed over the axes along which it was broadcast.

    In older nets it has the three inputs B, C and dC, and A has the shape of C.
    """

    inputs = (*BinaryGradient.inputs, Port("C", like="dC", optional=True))

    def infer(self, dc: Spec, a: Spec, b: Spec, *c: Spec) -> tuple[Spec, Spec]:
        return super().infer(dc, a, b, *c) if c else super().infer(b, a, dc, a)

    def run(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Array, Array]:
        return super().run(dc, a, b, *c) if c else super().run(b, a, dc, a)

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        da = dc / b
        return da, -da * c[0]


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

    def gradient(self, g: Backward) -> Gradients:
        if self.exponent is None or len(g.inputs) == 2:
            return g.gradient_op("PowGradient", g.dy, *g.inputs, g.y, outputs=2)
        if not self.exponent:
            return g.zeros(g.dy)
        return g.add("Scale", g.add("Mul", g.add("Pow", g.x, exponent=self.exponent - 1), g.dy), scale=self.exponent)


@register
class PowGradient(BinaryGradient[Pow]):
    """dA = dC * B * A ** (B - 1) and dB = dC * C * log(A), each summed over the axes along which it was broadcast."""

    inputs = (*BinaryGradient.inputs, Port("C", like="dC"))

    def partials(self, dc: Array, a: Array, b: Array, *c: Array) -> tuple[Any, Any]:
        # Where B or C is 0 the limit is 0, though the other factor may be infinite.
        return dc * np.where(b == 0, 0, b * a ** (b - 1)), dc * np.where(c[0] == 0, 0, c[0] * np.log(a))


class Comparison(Binary):
    inputs = (Port("A", NUMBERS + BOOL), Port("B", like="A"))
    outputs = (Port("C", BOOL),)
    gradient = stops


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
    gradient = stops

    def expression(self, a: Array, b: Array) -> Any:
        return np.logical_and(a, b)


@register
class Or(Binary):
    """C = A or B."""

    inputs = (Port("A", BOOL), Port("B", like="A"))
    gradient = stops

    def expression(self, a: Array, b: Array) -> Any:
        return np.logical_or(a, b)
