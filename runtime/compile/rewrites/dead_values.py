"""Spares an operator the work for a last output that nothing reads, such as the gradient of a net's data."""

from dataclasses import replace

from blobflow.runtime.compile.rewrites.block import Block


def drop_last_outputs(block: Block) -> None:
    readers = block.readers()
    for call in block.calls:
        node, op = call.node, call.node.op
        if (
            op.spares_last
            and call.placement
            and not (call.outputs[-1] in block.live_out or call.outputs[-1] in readers)
        ):
            call.outputs, call.placement = (
                call.outputs[:-1],
                replace(call.placement, outputs=call.placement.outputs[:-1]),
            )
            op = op.placed(outputs=op.site.outputs[:-1])
            call.node = replace(node, op=op, outputs=call.outputs, output_ports=node.output_ports[:-1])


def drop_unused_functions(block: Block) -> None:
    """Functions that the rewrites put in, and that turned out not to be needed."""
    read: set[int] = set()
    calls = []
    for call in reversed(block.calls):
        if not call.function or any(value in read or value in block.live_out for value in call.outputs):
            read.update(call.inputs)
            calls.append(call)
    block.calls = calls[::-1]
