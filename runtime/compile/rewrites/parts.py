"""Splits what needs the host off an operator, so that the rest can be fused, or be part of a CUDA graph."""

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.compile.rewrites.decompose import call_of
from blobflow.runtime.devices import get_device


def split_off_host_work(block: Block) -> None:
    first: list[Call] = []  # those that need nothing, and so need not interrupt any graph
    calls: list[Call] = []
    done: dict[tuple[str, tuple[int, ...]], tuple[int, ...]] = {}
    for call in block.calls:
        op = call.node.op
        splits = hasattr(op, "parts") and block.is_dense(call)
        if not (splits and (parts := op.placed(device=get_device(call.device)).parts(*map(block.spec, call.inputs)))):
            calls.append(call)
            continue
        values: dict[int | str, int] = dict(enumerate((*call.inputs, *call.outputs)))
        for part in parts:
            inputs = tuple(values[name] for name in part.inputs)
            key = repr(part.op), inputs
            # What many operators share, such as the check of one batch of labels, is done once.
            if not (part.op.pure and key in done and values.keys().isdisjoint(part.outputs)):
                outputs = [values[name] if name in values else block.new_value(None) for name in part.outputs]
                (calls if inputs else first).append(call_of(block, call, part.op, inputs, outputs))
                done[key] = tuple(outputs)
            values.update(zip(part.outputs, done[key], strict=True))
    block.calls = first + calls
