"""Finds the results that share memory with nothing that stays behind, and so can go to the user without a copy."""

from collections.abc import Iterable, Sequence

from blobflow.runtime.compile.graph import Graph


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
