"""Recurrent layers: one step is traced, and the launch list repeats its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from blobflow.operators.sequence.recurrent import scan
from blobflow.runtime.native.nodes import PLACEHOLDER, SCAN, Node, Recurrence, ancestors
from blobflow.runtime.native.tracing import Tensor, implements


@implements(scan)
def _scan(
    xp: Any, step: Callable[..., Sequence[Tensor]], reverse: bool, states: Sequence[Tensor], *sequences: Tensor
) -> Tensor:
    trace, steps = next(x.tracer for x in sequences if isinstance(x, Tensor)), sequences[0].shape[0]
    states, sequences = list(map(trace.tensor, states)), tuple(map(trace.tensor, sequences))
    old = [trace.node(PLACEHOLDER, (), object(), x.shape, x.dtype) for x in states]
    elements = [trace.node(PLACEHOLDER, (), object(), x.shape[1:], x.dtype) for x in sequences]
    before, given, after = (tuple(x.node for x in tensors) for tensors in (old, elements, step(elements, old)))
    inside, outside = {*before, *given}, dict[Node, None]()
    for node in ancestors(after, {x.node for x in (*states, *sequences)}):
        if not inside.isdisjoint(node.inputs):
            inside.add(node)
            outside |= {source: None for source in node.inputs if source not in inside}
    inputs = [*states, *sequences, *(Tensor(trace, node) for node in outside)]
    shape = (len(states), steps + 1, *states[0].shape)
    return trace.node(SCAN, inputs, Recurrence(before, given, after, reverse), shape, states[0].dtype)
