"""The parts of Caffe2's recurrent cells, and the operators on padded sequences that go around them."""

import math
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from blobflow.operators.autodiff.functions import vjp
from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, check_one_element, derived, shaped
from blobflow.operators.common.arrays import check_range
from blobflow.operators.sequence.recurrent import sigmoid
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Shape, axis_in, conflict, product, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_H = Port("h", FLOATS, rank=3)
_AFTER_STATES = Port("gates", like="h", rank=3), Port("lengths", INDICES), Port("timestep", INDICES, optional=True)


def _check_count(name: str, spec: Spec, rows: Shape, noun: str) -> None:
    if conflict(product(spec.shape), product(rows)):
        raise ShapeError(f"{name} has shape {show(spec.shape)}, but needs one for each of {product(rows)} {noun}")


class Differentiated(Caffe2Operator):
    allocates = True
    gradient = derived


class Unit(Differentiated):
    gates: ClassVar[int]
    sequence_lengths: bool = arg(
        default=True, doc="There is a `lengths` input. Without it, `timestep` takes its place."
    )
    drop_states: bool = arg(default=False, doc="Past a sequence's length the states are 0, instead of being held.")

    def check(self) -> None:
        needed = len(self.outputs) + 2 + self.sequence_lengths
        if self.site.inputs and len(self.site.inputs) != needed:
            raise NetError(f"with sequence_lengths={self.sequence_lengths:d} it needs {needed} inputs")

    def step(self, gates: list[Array], *states: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        count, (_, batch, hidden) = len(self.outputs), inputs[0].shape
        needed = [(1, batch, hidden)] * count + [(1, batch, product((self.gates, hidden)))]
        for port, spec, shape in zip(self.inputs, inputs, needed, strict=False):
            if shapes_conflict(spec.shape, shape):
                raise ShapeError(f"{port.name} has shape {show(spec.shape)}, but needs {show(shape)}")
        if self.sequence_lengths:
            _check_count("lengths", inputs[-2], (batch,), "sequences")
        check_one_element(inputs[-1], "timestep")
        return (Spec(needed[0]),) * count

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        count, (_, batch, hidden) = len(self.outputs), inputs[0].shape
        states, gates = inputs[:count], inputs[count].reshape(1, batch, self.gates, hidden)
        new = self.step([gates[:, :, i] for i in range(self.gates)], *states)
        if not self.sequence_lengths:
            return new
        active = inputs[-1].reshape(1, 1, 1) < inputs[-2].reshape(1, batch, 1)
        return tuple(np.where(active, x, 0 if self.drop_states else old) for x, old in zip(new, states, strict=True))


@register
class LSTMUnit(Unit):
    """One step of an LSTM, from its input, forget, output and cell gates. A state is (1, batch, hidden)."""

    inputs = (_H, Port("c", like="h", rank=3), *_AFTER_STATES)
    outputs = (Port("h", like="h"), Port("c", like="h"))
    gates = 4
    forget_bias: float = arg(default=0.0, doc="Added to the forget gate's term.")

    def step(self, gates: list[Array], *states: Array) -> tuple[Array, ...]:
        cell = sigmoid(gates[1] + self.forget_bias) * states[1] + sigmoid(gates[0]) * np.tanh(gates[3])
        return sigmoid(gates[2]) * np.tanh(cell), cell


@register
class GRUUnit(Unit):
    """One step of a GRU, from the terms of its reset, update and candidate gates. The net applies the first."""

    inputs, outputs = (_H, *_AFTER_STATES), (Port("h", like="h"),)
    gates = 3
    ignored = ("forget_bias",)

    def step(self, gates: list[Array], *states: Array) -> tuple[Array, ...]:
        update = sigmoid(gates[1])
        return (states[0] * update + np.tanh(gates[2]) * (1 - update),)


U = TypeVar("U", bound=Unit)


class UnitGradient(Gradient[U]):
    """Takes the unit's inputs, its outputs and their gradients. Gives the gradients of the states and the gates."""

    inputs = (_H, Port("others", variadic=True))

    def check(self) -> None:
        super().check()
        needed = 3 * len(self.forward.outputs) + 2 + self.forward.sequence_lengths
        if len(self.site.inputs) != needed:
            raise NetError(f"it needs {needed} inputs")

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        count = len(self.forward.outputs)
        if any(
            len(spec.shape) != 3 or spec.dtype != inputs[0].dtype for spec in (*inputs[: count + 1], *inputs[-count:])
        ):
            raise ShapeError("the states, the gates and the gradients must each have 3 dimensions, and one dtype")
        for y, dy in zip(self.forward.infer(*inputs[: -2 * count]), inputs[-count:], strict=True):
            check_gradient(y, dY=dy)
        return tuple(map(shaped, inputs[: count + 1]))

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        count = len(self.forward.outputs)
        floats, integers = inputs[: count + 1], inputs[count + 1 : -2 * count]
        return tuple(
            x.copy() for x in vjp(self.xp, lambda *x: self.forward.run(*x, *integers), floats, inputs[-count:])
        )


@register
class LSTMUnitGradient(UnitGradient[LSTMUnit]):
    """The gradients of h, c and the gates, from LSTMUnit's inputs, its outputs and their gradients."""

    outputs = tuple(Port(name, like="h") for name in ("dh", "dc", "dgates"))


@register
class GRUUnitGradient(UnitGradient[GRUUnit]):
    """The gradients of h and the gates, from GRUUnit's inputs, its output and that one's gradient."""

    outputs = tuple(Port(name, like="h") for name in ("dh", "dgates"))


@register
class ElementwiseLinear(Differentiated):
    """Y = X * w + b, where X is taken as a matrix at `axis`, and w and b have a number for each column."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("w", like="X", rank=1), Port("b", like="X", rank=1))
    outputs = (Port("Y", like="X"),)
    axis: int = arg(default=1, doc="The first dimension of X that holds columns.")

    def infer(self, x: Spec, w: Spec, b: Spec) -> Spec:
        for name, spec in ("w", w), ("b", b):
            _check_count(name, spec, x.shape[axis_in(self.axis, len(x.shape)) :], "columns")
        return x

    def run(self, x: Array, w: Array, b: Array) -> Any:
        return x * w.reshape(x.shape[self.axis :]) + b.reshape(x.shape[self.axis :])


@register
class SequenceMask(Differentiated):
    """X, taken as a matrix at `axis`, with `fill_val` past each row's length."""

    inputs, outputs = (Port("X", FLOATS, rank=2, or_more=True), Port("lengths", INDICES)), (Port("Y", like="X"),)
    unsupported = ("grad", "radius")
    mode: Literal["sequence"] = arg(doc="Caffe2's windows and triangles are not implemented.")
    axis: int = arg(default=1, doc="The first dimension of X that holds columns.")
    fill_val: float = arg(default=-math.inf, doc="What the masked elements become.")
    batch: int | None = arg(default=None, doc="Not implemented.")
    repeat_from_axis: int | None = arg(default=None, doc="Not implemented.")

    def check(self) -> None:
        if (self.batch, self.repeat_from_axis) != (None, None):
            raise NetError("batch and repeat_from_axis are not implemented")

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        _check_count("lengths", lengths, x.shape[: axis_in(self.axis, len(x.shape))], "rows")
        return x

    def run(self, x: Array, lengths: Array) -> Any:
        inside = self.xp.arange(math.prod(x.shape[self.axis :])) < lengths.reshape(lengths.size, 1)
        return np.where(inside.reshape(x.shape), x, self.fill_val)


class OnPadded(Differentiated):
    inputs = (Port("X", rank=3), Port("lengths", INDICES, rank=1))
    outputs = (Port("Y", like="X"),)
    cost = free

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        _check_count("lengths", lengths, x.shape[1:2], "sequences")
        return x


@register
class ReversePackedSegs(OnPadded):
    """Reverses each sequence of X, which is (steps, batch, features), up to its length. The padding stays."""

    def run(self, x: Array, lengths: Array) -> Any:
        steps, batch, features = x.shape
        check_range(lengths, 0, steps + 1, "length")
        t = self.xp.arange(steps).reshape(steps, 1)
        rows = np.where(t < lengths, lengths - 1 - t, t) * batch + self.xp.arange(batch)
        return x.reshape(steps * batch, features).take(rows.reshape(steps * batch), axis=0).reshape(x.shape)


@register
class VariableLengthSequencePadding(OnPadded):
    """X, which is (steps, batch, features), with zeros past each sequence's length."""

    inputs = (Port("X", FLOATS, rank=3), OnPadded.inputs[1])

    def run(self, x: Array, lengths: Array) -> Any:
        steps, batch, _ = x.shape
        return np.where(self.xp.arange(steps).reshape(steps, 1, 1) < lengths.reshape(batch, 1), x, 0)


@register
class ZeroGradient(Caffe2Operator):
    """Does nothing. Caffe2 puts it on a step net's states that no loss depends on."""

    inputs = (Port("X", anywhere=True),)
    gradient = stops
    cost = free

    def infer(self, x: Spec) -> None:
        return None

    def run(self, x: Array) -> tuple[()]:
        return ()
