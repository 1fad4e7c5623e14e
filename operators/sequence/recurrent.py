"""One recurrent layer, in one direction."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.base import ForInference
from blobflow.operators.common.arrays import check_range
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import product, shapes_conflict, show, total, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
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


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@primitive
def scan(
    xp: Any, step: Callable[..., Sequence[Array]], reverse: bool, states: Sequence[Array], *sequences: Array
) -> tuple[Array, Sequence[Array]]:
    """Applies `step(elements, states)` along the sequences. Returns the first state after each step, and the last."""
    y = xp.empty((len(sequences[0]), *states[0].shape), states[0].dtype)
    for t in reversed(range(len(y))) if reverse else range(len(y)):
        states = step([sequence[t] for sequence in sequences], states)
        y[t] = states[0]
    return y, states


class Recurrent(ForInference):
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

    def run(self, x: Array, w: Array, u: Array, b: Array, d: Array, *others: Array) -> tuple[Array, ...]:
        states: Sequence[Array] = others[: len(self.outputs) - 1]
        (steps, batch, _), hidden = x.shape, u.shape[1]
        by_gate = batch, self.gates, hidden
        sequences = [(x @ w.T + b).reshape(steps, *by_gate)]
        if len(others) > len(states):
            check_range(others[-1], 0, steps + 1, "length")
            sequences.append(self.xp.arange(steps).reshape(steps, 1, 1) < others[-1].reshape(batch, 1))

        def step(elements: Sequence[Array], states: Sequence[Array]) -> Sequence[Array]:
            new = self.step(elements[0], (states[0] @ u.T + d).reshape(by_gate), *states)
            return [np.where(elements[1], *pair) for pair in zip(new, states, strict=True)] if elements[1:] else new

        y, last = scan(self.xp, step, self.reverse, states, *sequences)
        return np.where(sequences[1], y, 0) if sequences[1:] else y, *last


@register
class LSTM(Recurrent):
    """Long short-term memory over X, which is (steps, batch, features). The gates are input, forget, cell, output.

    Past a sequence's length, Y is 0 and the states are held.
    """

    inputs, outputs = _ports("h", "c")
    gates = 4

    def step(self, given: Array, recurring: Array, *states: Array) -> tuple[Array, ...]:
        terms = given + recurring
        gates = _sigmoid(terms)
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
        gates = _sigmoid(given[:, :2] + recurring[:, :2])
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
