"""Finds the operators whose results are the same at every run."""

from collections.abc import Collection, Iterable, Sequence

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


def live_nodes(graph: Graph, kept: Collection[int]) -> list[Node]:
    needed = set(kept)
    live = []
    for node in reversed(graph.nodes):
        if not node.op.pure or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def exclusive_values(graph: Graph, results: Sequence[int], state: Iterable[int]) -> set[int]:
    group = list(range(len(graph.names)))  # values that may be views of each other, as a union-find forest

    def root(value: int) -> int:
        while group[value] != value:
            group[value] = group[group[value]]
            value = group[value]
        return value

    staying = {*graph.inputs.values(), *state}
    constant: set[int] = set()
    for node in graph.nodes:
        if node.op.pure and constant.issuperset(node.inputs):
            constant.update(node.outputs)
        if not node.op.allocates:
            sizes = {value for port, value in zip(node.input_ports, node.inputs, strict=False) if port.host}
            related = [*node.outputs, *(value for value in node.inputs if value not in sizes)]
            for value in related:
                group[root(value)] = root(related[0])
            if not node.op.pure:  # it may keep what it is given, or what it gives
                staying.update(related)
    taken = set(map(root, staying | constant))
    exclusive = set()
    for value in results:
        if root(value) not in taken:
            exclusive.add(value)
            taken.add(root(value))
    return exclusive
