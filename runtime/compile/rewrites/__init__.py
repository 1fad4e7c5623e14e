"""What makes a segment fast. Each rewrite can be switched off by name, and all are tested against the interpreter."""

from blobflow.runtime.compile.rewrites.block import Block
from blobflow.runtime.compile.rewrites.copies import separate_copies
from blobflow.runtime.compile.rewrites.decompose import decompose
from blobflow.runtime.compile.rewrites.elementwise import fuse_elementwise
from blobflow.runtime.compile.rewrites.kernels import use_kernels
from blobflow.runtime.compile.rewrites.outputs import drop_last_outputs
from blobflow.runtime.compile.rewrites.parts import split_off_host_work
from blobflow.runtime.compile.rewrites.weights import fold_weights

REWRITES = (
    "constants",
    "dead_values",
    "staging",
    "decompose",
    "kernels",
    "epilogues",
    "channels_last",
    "elementwise",
    "weights",
    "buffers",
    "graphs",
)


def rewrite(block: Block) -> None:
    if "dead_values" not in block.without:
        drop_last_outputs(block)
    if "decompose" not in block.without:
        decompose(block)
        split_off_host_work(block)
    separate_copies(block)
    if "kernels" not in block.without:
        use_kernels(block)
    _drop_unused(block)
    if "elementwise" not in block.without:
        fuse_elementwise(block)
    fold_weights(block)


def _drop_unused(block: Block) -> None:
    """Functions that the rewrites put in, and that turned out not to be needed."""
    read: set[int] = set()
    calls = []
    for call in reversed(block.calls):
        if not call.function or any(value in read or value in block.live_out for value in call.outputs):
            read.update(call.inputs)
            calls.append(call)
    block.calls = calls[::-1]
