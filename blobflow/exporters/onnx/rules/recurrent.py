"""Recurrent layers, step nets and decoding."""

from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.rules.segments import lengths_of, packed, unpacked
from blobflow.exporters.onnx.tracing.control import Sequences, loop
from blobflow.exporters.onnx.tracing.functions import concatenate
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, node, zeros
from blobflow.exporters.onnx.translation import translate
from blobflow.operators.sequence import decoding, ragged_cells, recurrent, step_nets

_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}  # ours, in ONNX's order


@rule(recurrent.LSTM, recurrent.GRU, recurrent.RNN)
def _recurrent_layer(op: Any, x: Operand, w: Operand, u: Operand, b: Operand, d: Operand, *others: Operand) -> Any:
    kind, count, hidden = type(op).__name__, len(op.outputs), int(u.shape[1])
    states, lengths = others[: count - 1], others[-1].reshape(-1).astype(np.int32) if others[count - 1 :] else None
    rows = (np.array(_GATES[kind])[:, None] * hidden + np.arange(hidden)).ravel()
    w, u, b, d = (weights.take(rows, 0)[None] for weights in (w, u, b, d))
    options: Any = {"hidden_size": hidden, "direction": "reverse" if op.reverse else "forward"}
    options |= {"linear_before_reset": 1} if kind == "GRU" else {}
    options |= {"activations": [op.activation.capitalize()]} if kind == "RNN" else {}
    initial = (state[None] for state in states)
    y, *last = node(kind, x, w, u, concatenate([b, d], 1), lengths, *initial, outputs=count, **options)
    last = [state.squeeze(0) for state in last]
    if lengths is not None:  # runtimes give zeros for an empty sequence
        last = [np.where(lengths[:, None] > 0, *pair) for pair in zip(last, states, strict=True)]
    return y.squeeze(1), *last


@rule(step_nets.RecurrentNetwork)
def _step_net(op: Any, *inputs: Operand) -> Any:
    (steps, batch), names = inputs[0].shape[:2], [op._graph.names[value] for value in op._results]
    first = [inputs[at].broadcast_to((1, batch, inputs[at].shape[-1])) for at in op.initial_recurrent_state_ids]

    def step(t: Operand, *states: Operand) -> list[Operand]:
        rows = [inputs[at][t + offset][None] for at, offset in op._sequences.values()]
        blobs = op._step_inputs(inputs, t.astype(np.int32).reshape(1), rows, states)
        new = [y.reshape(x.shape) for y, x in zip(translate(op._graph, blobs, names), first, strict=True)]
        return new * 2

    later = loop(steps, None, first, step)[len(first) :]
    history = [concatenate([x, y.reshape(steps, *x.shape[1:])]) for x, y in zip(first, later, strict=True)]
    return *(history[state][offset:] for state, offset in op._aliases()), zeros((), inputs[0].dtype)


@rule(ragged_cells.RaggedCell)
def _ragged_cell(op: Any, x: Sequences, w: Operand, *more: Operand) -> Any:
    given, inside = packed(x.data, lengths_of(x))
    batch, steps = inside.shape

    def step(t: Operand, *states: Operand) -> list[Operand]:
        t = steps - 1 - t if op.reverse else t
        new = op.step(given[:, t], list(states), w, *more)
        return [np.where(inside[:, t][:, None], *pair) for pair in zip(new, states, strict=True)] * 2

    first = [zeros((batch, w.shape[0]), x.dtype)] * len(op.outputs)
    history = (y.reshape(steps, batch, w.shape[0]) for y in loop(steps, None, first, step)[len(first) :])
    return [x.holding(unpacked((y[::-1] if op.reverse else y).swapaxes(0, 1), inside)) for y in history]


@rule(decoding.ViterbiDecode)
def _viterbi(op: Any, x: Any, transitions: Operand, ends: Operand, lengths: Operand = None) -> Any:
    lengths = lengths_of(x) if isinstance(x, Sequences) else lengths
    emissions = packed(x.data, lengths)[0] if isinstance(x, Sequences) else x
    batch, steps, tags = emissions.shape
    inside = arange(steps) < lengths[:, None]

    def forward(t: Operand, scores: Operand) -> list[Operand]:
        """Past a sequence's end its scores stay, and each tag comes from itself."""
        ways, is_active = scores[:, :, None] + transitions, inside[:, t][:, None]
        new = np.where(t == 0, scores, ways.max(1)) + emissions[:, t]
        return [np.where(is_active, new, scores), np.where(is_active, ways.argmax(1), arange(tags))]

    scores, sources = loop(steps, None, [ends[0].broadcast_to((batch, tags))], forward)
    totals, sources = scores + ends[1], sources.reshape(steps, batch, tags)

    def backward(t: Operand, tag: Operand) -> list[Operand]:
        return [np.take_along_axis(sources[-1 - t], tag, 1), tag]

    path = loop(steps, None, [totals.argmax(1, True)], backward)[1].reshape(steps, batch)[::-1].T
    best = np.where(lengths > 0, totals.max(1), 0)
    if isinstance(x, Sequences):
        return x.holding(unpacked(path[..., None], inside)), best
    return np.where(inside, path, 0)[:, : lengths.max().item() if op.trim else None], best


@rule(decoding.GatherTree)
def _gather_tree(op: Any, ids: Operand, parents: Operand) -> Any:
    def backward(t: Operand, beams: Operand) -> list[Operand]:
        return [np.take_along_axis(x[-1 - t], beams, 1) for x in (parents, ids)]

    first = arange(ids.shape[2], dtype=parents.dtype).broadcast_to(ids.shape[1:])
    return loop(ids.shape[0], None, [first], backward)[1].reshape(ids.shape)[::-1]
