"""Recurrent layers over the sequences of a LoD tensor, whose rows are the input's terms of the gates."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from blobflow.operators.sequence.sequences import OnSequences
from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, LoDTensor
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.registry import register

Squashing: TypeAlias = Literal["sigmoid", "tanh", "relu", "identity"]
_FUNCTIONS: dict[str, Callable[[Array], Any]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "identity": lambda x: x,
}


class RaggedCell(OnSequences):
    """The base of these layers. The states start as zeros."""

    inputs: ClassVar[Any] = (Port("X", FLOATS, rank=2, ragged=True), Port("W", like="X", rank=2))
    host_only = True
    gradient = refuses("it is implemented for inference only")
    gates: ClassVar[int]
    reverse: bool = arg(default=False, doc="Go from each sequence's last row to its first.")
    gate_activation: Squashing = arg(default="sigmoid", doc="The function of the gates.")
    activation: Squashing = arg(default="tanh", doc="The function of the candidate state.")

    def step(self, given: Array, states: list[Array], *weights: Array) -> list[Array]:
        """Returns the next states of some sequences."""
        raise NotImplementedError

    def infer(self, x: Spec, w: Spec, *more: Spec) -> tuple[Spec, ...]:
        self.check_lod(x)
        width = product((self.gates, w.shape[0]))
        if conflict(x.shape[1], width) or conflict(w.shape[1], width):
            raise ShapeError(f"X has {x.shape[1]} columns and W {w.shape[1]}, but {self.gates} gates need {width}")
        for peepholes in more:
            if conflict(peepholes.shape[0], 3) or conflict(peepholes.shape[1], w.shape[0]):
                raise ShapeError(f"peepholes needs 3 rows of {w.shape[0]}")
        return (Spec((x.shape[0], w.shape[0]), lod_level=x.lod_level),) * len(self.outputs)

    def run(self, x: LoDTensor, w: Array, *more: Array) -> tuple[LoDTensor, ...]:
        offsets = self.offsets(x)
        order = np.argsort(-np.diff(offsets), kind="stable")  # so that those that go on are always the first
        lengths, firsts = np.diff(offsets)[order], offsets[1:][order] - 1 if self.reverse else offsets[order]
        results = [np.empty((len(x.data), len(w)), x.dtype) for _ in self.outputs]
        states = [np.zeros((len(order), len(w)), x.dtype) for _ in self.outputs]
        for time in range(lengths.max(initial=0)):
            rows = firsts[lengths > time] + (-time if self.reverse else time)
            states = self.step(x.data[rows], [state[: len(rows)] for state in states], w, *more)
            for result, state in zip(results, states, strict=True):
                result[rows] = state
        return tuple(map(x.holding, results))


@register
class SequenceLSTM(RaggedCell):
    """An LSTM whose gates are X + h @ W, in the order candidate, input, forget, output. It gives each h and c.

    The rows of `peepholes` weigh c for the input, forget and output gates.
    """

    inputs = (*RaggedCell.inputs, Port("peepholes", like="X", rank=2, optional=True))
    outputs: ClassVar[Any] = (Port("h", like="X"), Port("c", like="X", optional=True))
    gates = 4
    cell_activation: Squashing = arg(default="tanh", doc="The function of c that the output gate lets through.")

    def step(self, given: Array, states: list[Array], *weights: Array) -> list[Array]:
        (h, c), gate, peepholes = states, _FUNCTIONS[self.gate_activation], weights[1] if weights[1:] else (0, 0, 0)
        candidate, taking, keeping, giving = np.split(given + h @ weights[0], 4, axis=1)
        c = _FUNCTIONS[self.activation](candidate) * gate(taking + c * peepholes[0]) + c * gate(
            keeping + c * peepholes[1]
        )
        return [_FUNCTIONS[self.cell_activation](c) * gate(giving + c * peepholes[2]), c]


@register
class SequenceGRU(RaggedCell):
    """A GRU whose columns are the update gate u, the reset gate r and the candidate c, which takes (r * h) @ W."""

    gates = 3
    update_keeps: bool = arg(default=False, doc="h becomes u * h + (1 - u) * c, and not (1 - u) * h + u * c.")

    def step(self, given: Array, states: list[Array], *weights: Array) -> list[Array]:
        (h,), (w,), size = states, weights, 2 * len(weights[0])
        update, reset = np.split(_FUNCTIONS[self.gate_activation](given[:, :size] + h @ w[:, :size]), 2, axis=1)
        candidate = _FUNCTIONS[self.activation](given[:, size:] + (reset * h) @ w[:, size:])
        return [candidate + update * (h - candidate) if self.update_keeps else h + update * (candidate - h)]
