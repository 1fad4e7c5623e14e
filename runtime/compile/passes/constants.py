"""Finds the operators whose results are the same at every run."""

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import Analysis
from blobflow.runtime.ir.dims import product
from blobflow.runtime.ir.spec import SMALL

# A program holds on to its constants, which is wrong for the initial value of a large weight.
MAX_ELEMENTS = 1 << 20
_MOST_IN_ALL = 1 << 25


def constant_nodes(graph: Graph, analysis: Analysis) -> list[Node]:
    constant: set[int] = set()
    found, room = [], _MOST_IN_ALL
    for node in graph.nodes:
        if node.op.pure and constant.issuperset(node.inputs):
            outputs = analysis.placements[node].outputs
            if all(spec.has_at_most(max(SMALL, min(MAX_ELEMENTS, room))) for spec in outputs):
                room -= sum(int(product(spec.shape) or 0) for spec in outputs)
                constant.update(node.outputs)
                found.append(node)
    return found
