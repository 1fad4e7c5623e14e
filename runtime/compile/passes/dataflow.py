"""Dataflow analyses over a whole graph: constants, liveness, loop invariants and aliasing."""

from collections.abc import Collection, Iterable, Sequence

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import Analysis
from blobflow.runtime.ir.dims import product
from blobflow.runtime.ir.spec import SMALL, UNKNOWN
from blobflow.runtime.op.base import Operator, overrides

# A program keeps its constants alive, so large ones, such as a weight's initial value, are not folded.
MAX_ELEMENTS = 1 << 20
_MAX_TOTAL_ELEMENTS = 1 << 25


def constant_nodes(graph: Graph, analysis: Analysis) -> list[Node]:
    """Returns the nodes to constant-fold: the pure ones that depend on no graph input, within the size limits."""
    constant: set[int] = set()
    found, room = [], _MAX_TOTAL_ELEMENTS
    for node in graph.nodes:
        if node.op.pure and constant.issuperset(node.inputs):
            outputs = analysis.placements[node].outputs
            if all(spec.has_at_most(max(SMALL, min(MAX_ELEMENTS, room))) for spec in outputs):
                room -= sum(int(product(spec.shape) or 0) for spec in outputs)
                constant.update(node.outputs)
                found.append(node)
    return found


def live_nodes(graph: Graph, kept: Collection[int]) -> list[Node]:
    """Dead-code elimination: returns the nodes that have side effects, or that those or the values in `kept` need."""
    needed = set(kept)
    live = []
    for node in reversed(graph.nodes):
        if not node.op.pure or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def invariant_products(nodes: Sequence[Node], invariant: Collection[int], analysis: Analysis) -> list[Node]:
    """Loop-invariant code motion: returns the products and convolutions of `invariant` values, with what they need.

    Lighter work stays in the loop, where it fuses with its consumers.
    """
    same, candidates = set(invariant), []
    for node in nodes:
        if node.op.pure and same.issuperset(node.inputs):
            same.update(node.outputs)
            candidates.append(node)
    needed: set[int] = set()
    hoisted = []
    for node in reversed(candidates):
        if not needed.isdisjoint(node.outputs) or _multiplies(node, analysis):
            needed.update(node.inputs)
            hoisted.append(node)
    return hoisted[::-1]


def _multiplies(node: Node, analysis: Analysis) -> bool:
    inputs, outputs = ([analysis.specs[value] or UNKNOWN for value in side] for side in (node.inputs, node.outputs))
    if not (overrides(node.op, Operator.cost) and all(spec.is_known for spec in (*inputs, *outputs))):
        return False
    return bool(node.op.cost(inputs, outputs).multiply_adds)


def exclusive_values(graph: Graph, results: Sequence[int], state: Iterable[int]) -> set[int]:
    """Alias analysis: returns the `results` that can be handed to the user without a copy.

    Such a result shares no memory with a graph input, a constant, a value in `state` or an earlier result.
    """
    group = list(range(len(graph.names)))  # values that may be views of each other, as a union-find forest

    def root(value: int) -> int:
        while group[value] != value:
            group[value] = group[group[value]]
            value = group[value]
        return value

    retained = {*graph.inputs.values(), *state}
    constant: set[int] = set()
    for node in graph.nodes:
        if node.op.pure and constant.issuperset(node.inputs):
            constant.update(node.outputs)
        if not node.op.allocates:
            sizes = {value for port, value in zip(node.input_ports, node.inputs, strict=False) if port.host}
            related = [*node.outputs, *(value for value in node.inputs if value not in sizes)]
            for value in related:
                group[root(value)] = root(related[0])
            if not node.op.pure:  # an impure operator may hold on to its inputs or outputs
                retained.update(related)
    taken = set(map(root, retained | constant))
    exclusive = set()
    for value in results:
        if root(value) not in taken:
            exclusive.add(value)
            taken.add(root(value))
    return exclusive
