"""Optimisations of one segment. `rewrite` applies them in order to a `Block`.

`Workspace(without=[...])` switches off those named in REWRITES, and each is tested against the interpreter.
`execute/program.py` itself applies `constants`, `staging`, `symbolic_shapes` and `graphs`.
"""

from blobflow.runtime.compile.rewrites.block import Block
from blobflow.runtime.compile.rewrites.dead_values import drop_last_outputs, drop_unused_functions
from blobflow.runtime.compile.rewrites.decompose import decompose, separate_copies, split_off_host_work
from blobflow.runtime.compile.rewrites.elementwise import fuse_elementwise
from blobflow.runtime.compile.rewrites.kernels import use_kernels
from blobflow.runtime.compile.rewrites.regions import form_regions
from blobflow.runtime.compile.rewrites.subgraphs import fuse_subgraphs
from blobflow.runtime.compile.rewrites.weights import fold_weights

REWRITES = (
    "constants",
    "dead_values",
    "staging",
    "decompose",
    "kernels",
    "subgraphs",
    "epilogues",
    "channels_last",
    "elementwise",
    "weights",
    "buffers",
    "tiling",
    "symbolic_shapes",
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
        if "subgraphs" not in block.without:
            fuse_subgraphs(block)
        use_kernels(block)
    drop_unused_functions(block)
    if "elementwise" not in block.without:
        fuse_elementwise(block)
    fold_weights(block)
    if "kernels" not in block.without:
        form_regions(block)
