"""One recurrent layer, in one direction."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from blobflow.operators.autodiff.functions import vjp
from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import check_range
from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import product, shapes_conflict, show, total, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Operator, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


def _ports(*states: str) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    inputs = (
        Port("X", FLOATS, rank=3),
        *(Port(name, like="X", rank=2) for name in ("W_input", "W_hidden")),
        *(Port(name, like="X", rank=1) for name in ("b_input", "b_hidden")),
        *(Port(name, like="X", rank=2) for name in states),
        Port("lengths", INDICES, rank=1, optional=True),
    )
    return inputs, (Port("Y", like="X"), *(Port(f"last_{name}", like="X", optional=True) for name in states))


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@primitive
def scan(
    xp: Any, step: Callable[..., Sequence[Array]], reverse: bool, states: Sequence[Array], *sequences: Array
) -> Array:
    """Applies `step(elements, states)` along the sequences. The states all have one shape and dtype.

    Returns their history, as (states, steps + 1, ...). Step t lies between its rows t and t + 1, in either direction.
    """
    steps = len(sequences[0])
    history: Array = xp.empty((len(states), steps + 1, *states[0].shape), states[0].dtype)
    for row in reversed(range(steps + 1)) if reverse else range(steps + 1):
        if row != steps * reverse:
            states = step([sequence[row if reverse else row - 1] for sequence in sequences], states)
        for i, state in enumerate(states):
            history[i, row] = state
    return history


def _parts(history: Array, reverse: bool) -> tuple[list[Array], ...]:
    """Returns the states of a scan before each step, after each step, and at the end."""
    steps = history.shape[1] - 1
    earlier, later = history[:, :steps], history[:, 1:]
    parts = (later, earlier, history[:, 0]) if reverse else (earlier, later, history[:, steps])
    return tuple([part[i] for i in range(len(history))] for part in parts)


class Recurrent(Operator):
    gates: ClassVar[int]
    reverse: bool = arg(default=False, doc="Go from the last step to the first.")

    def step(self, given: Array, recurring: Array, *states: Array) -> tuple[Array, ...]:
        """Returns the next states, given the gates' terms from the input and from h, each as (batch, gates, hidden)."""
        raise NotImplementedError

    def infer(self, x: Spec, *others: Spec) -> tuple[Spec, ...]:
        states = len(self.outputs) - 1
        hidden, batch = unify(others[1].shape[1], others[4].shape[1]), unify(x.shape[1], others[4].shape[0])
        rows = product((self.gates, hidden))
        needed = [(rows, x.shape[2]), (rows, hidden), (rows,), (rows,), *[(batch, hidden)] * states, (batch,)]
        for port, spec, shape in zip(self.inputs[1:], others, needed, strict=False):
            if shapes_conflict(spec.shape, shape):
                raise ShapeError(
                    f"{port.name} has shape {show(spec.shape)}, but needs {show(shape)}",
                    "X is laid out (steps, batch, features), and a W (gates * hidden, features)",
                )
        return Spec((x.shape[0], batch, hidden)), *[Spec((batch, hidden))] * states

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        x, w, u, b = inputs[:4]
        rows = product(x.shape[:2])
        return Cost(product((rows, total(map(size_of, (w, u))))), product((rows, size_of(b))))

    def advance(self, given: Array, recurring: Array, states: Sequence[Array], *active: Array) -> Sequence[Array]:
        """`step` on terms of shape (rows, gates * hidden). Rows that are not `active` keep their states."""
        by_gate = given.shape[0], self.gates, states[0].shape[1]
        new = self.step(given.reshape(by_gate), recurring.reshape(by_gate), *states)
        return [np.where(active[0], *pair) for pair in zip(new, states, strict=True)] if active else new

    def unrolled(self, x: Array, w: Array, u: Array, b: Array, d: Array, *others: Array) -> tuple[Array, ...]:
        """Returns the states' history, the input's terms, and, given lengths, whether each row of each step counts."""
        states, (steps, batch, _) = others[: len(self.outputs) - 1], x.shape
        sequences = [x @ w.T + b]
        if len(others) > len(states):
            check_range(others[-1], 0, steps + 1, "length")
            sequences.append(self.xp.arange(steps).reshape(steps, 1, 1) < others[-1].reshape(batch, 1))

        def step(elements: Sequence[Array], states: Sequence[Array]) -> Sequence[Array]:
            return self.advance(elements[0], states[0] @ u.T + d, states, *elements[1:])

        return scan(self.xp, step, self.reverse, states, *sequences), *sequences

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        history, _, *active = self.unrolled(*inputs)
        _, after, last = _parts(history, self.reverse)
        return np.where(active[0], after[0], 0) if active else after[0], *(state.copy() for state in last)

    def gradient(self, g: Backward) -> Gradients:
        states = range(1, len(self.outputs))
        last = [g.grad(i) if i < len(self.site.outputs) else g.zeros(g.inputs[4 + i]) for i in states]
        return g.gradient_op(f"{type(self).__name__}Gradient", g.dy, *last, *g.inputs, outputs=5 + len(states))


R = TypeVar("R", bound=Recurrent)


def _gradient_ports(kind: type[Recurrent]) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    given = (Port(f"d{port.name}", like="X", rank=3 if port.name == "Y" else 2) for port in kind.outputs)
    return (*given, *kind.inputs), tuple(Port(f"d{port.name}", like="X") for port in kind.inputs[:-1])


class RecurrentGradient(Gradient[R]):
    """Backpropagation through time. Only the states' gradients need a scan; the rest takes all steps at once."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        taken = inputs[len(self.forward.outputs) :]
        for port, y, dy in zip(self.inputs, self.forward.infer(*taken), inputs, strict=False):
            check_gradient(y, **{port.name: dy})
        return tuple(map(shaped, taken[: len(self.outputs)]))

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        x, w, u = inputs[len(self.forward.outputs) :][:3]
        return Cost(product((*x.shape[:2], total(map(size_of, (w, w, w, u, u, u, u))))))

    def run(self, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        layer, count = self.forward, len(self.forward.outputs) - 1
        x, w, u, _, d = inputs[count : count + 5]
        history, given, *active = layer.unrolled(*inputs[count:])
        before = _parts(history, layer.reverse)[0]
        sequences = [np.where(active[0], dy, 0) if active else dy, given, before[0] @ u.T + d, *before, *active]

        def pulled(elements: Sequence[Array], later: Sequence[Array]) -> list[Array]:
            """The gradients of a step's two terms and of its states, apart from what h gets through its term."""

            def advance(given: Array, recurring: Array, *states: Array) -> Sequence[Array]:
                return layer.advance(given, recurring, states, *elements[3 + count :])

            return vjp(self.xp, advance, elements[1 : 3 + count], [later[0] + elements[0], *later[1:]])

        def step(elements: Sequence[Array], later: Sequence[Array]) -> Sequence[Array]:
            _, recurring, h, *others = pulled(elements, later)
            return h + recurring @ u, *others

        def rows(array: Array) -> Array:
            return array.reshape(x.shape[0] * x.shape[1], array.shape[2])

        later, _, first = _parts(scan(self.xp, step, not layer.reverse, inputs[:count], *sequences), not layer.reverse)
        given, recurring, *_ = pulled(list(map(rows, sequences)), list(map(rows, later)))
        weights = given.T @ rows(x), recurring.T @ rows(before[0]), given.sum(axis=0), recurring.sum(axis=0)
        return (given @ w).reshape(x.shape), *weights, *(state.copy() for state in first)


@register
class LSTM(Recurrent):
    """Long short-term memory over X, which is (steps, batch, features). The gates are input, forget, cell, output.

    Past a sequence's length, Y is 0 and the states are held.
    """

    inputs, outputs = _ports("h", "c")
    gates = 4

    def step(self, given: Array, recurring: Array, *states: Array) -> tuple[Array, ...]:
        terms = given + recurring
        gates = sigmoid(terms)
        cell = gates[:, 1] * states[1] + gates[:, 0] * np.tanh(terms[:, 2])
        return gates[:, 3] * np.tanh(cell), cell


@register
class GRU(Recurrent):
    """Gated recurrent units over X, which is (steps, batch, features). The gates are reset, update, candidate.

    The reset gate multiplies the hidden term after its bias. Past a sequence's length, Y is 0 and h is held.
    """

    inputs, outputs = _ports("h")
    gates = 3

    def step(self, given: Array, recurring: Array, *states: Array) -> tuple[Array, ...]:
        gates = sigmoid(given[:, :2] + recurring[:, :2])
        candidate = np.tanh(given[:, 2] + gates[:, 0] * recurring[:, 2])
        return (candidate + gates[:, 1] * (states[0] - candidate),)


@register
class RNN(Recurrent):
    """h = activation(W_input x + b_input + W_hidden h + b_hidden) over X, which is (steps, batch, features).

    Past a sequence's length, Y is 0 and h is held.
    """

    inputs, outputs = _ports("h")
    gates = 1
    activation: Literal["tanh", "relu"] = arg(default="tanh", doc="What is applied to the sum.")

    def step(self, given: Array, recurring: Array, *states: Array) -> tuple[Array, ...]:
        total = given[:, 0] + recurring[:, 0]
        return (np.tanh(total) if self.activation == "tanh" else np.maximum(total, 0),)


@register
class LSTMGradient(RecurrentGradient[LSTM]):
    """The gradients of LSTM's float inputs. It takes those of the outputs first, and computes the states again."""

    inputs, outputs = _gradient_ports(LSTM)


@register
class GRUGradient(RecurrentGradient[GRU]):
    """The gradients of GRU's float inputs. It takes those of the outputs first, and computes the states again."""

    inputs, outputs = _gradient_ports(GRU)


@register
class RNNGradient(RecurrentGradient[RNN]):
    """The gradients of RNN's float inputs. It takes those of the outputs first, and computes the states again."""

    inputs, outputs = _gradient_ports(RNN)
