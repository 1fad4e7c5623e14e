"""Dead-code elimination within a segment. `passes/dataflow.py` has already dropped whole dead operators."""

from dataclasses import replace

from blobflow.runtime.compile.rewrites.block import Block


def drop_last_outputs(block: Block) -> None:
    """Removes an operator's optional last output if nothing reads it, such as the gradient of a net's data."""
    needed = {*block.live_out, *block.consumers()}
    for call in block.calls:
        node, op = call.node, call.node.op
        if op.spares_last and call.placement and call.outputs[-1] not in needed:
            call.outputs = call.outputs[:-1]
            call.placement = replace(call.placement, outputs=call.placement.outputs[:-1])
            op = op.placed(outputs=op.site.outputs[:-1])
            call.node = replace(node, op=op, outputs=call.outputs, output_ports=node.output_ports[:-1])


def drop_unused_functions(block: Block) -> None:
    """Removes the helper functions that earlier rewrites added, if nothing reads their results."""
    read: set[int] = set()
    calls = []
    for call in reversed(block.calls):
        if not call.function or any(value in read or value in block.live_out for value in call.outputs):
            read.update(call.inputs)
            calls.append(call)
    block.calls = calls[::-1]
