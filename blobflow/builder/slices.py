"""Program slicing: finds the operators of a net that lead from some blobs to others."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from blobflow.proto.errors import NetError, did_you_mean
from blobflow.runtime.compile.graph import Graph, Node


class Slice(NamedTuple):
    nodes: list[Node]  # in the net's order
    reads: dict[str, int]  # the blobs that those nodes read from outside the slice, with their SSA values
    needed: set[int]  # the SSA values that those nodes read, and the outputs


def slice_of(graph: Graph, outputs: Iterable[str], inputs: Collection[str] = ()) -> Slice:
    """Returns the nodes that compute `outputs` from `inputs`.

    If the net overwrites an input, the name means the value that is fed, if there is one, and else the last value used.
    A reading operator stays in the slice if any needed field is not an input.
    """
    known = [*graph.inputs, *graph.written]
    outputs = list(outputs)
    for name in (*outputs, *inputs):
        if name not in graph.inputs and name not in graph.written:
            raise NetError(f'net "{graph.name}" has no blob "{name}"', did_you_mean(str(name), known))
    needed = {graph.value_of(name) for name in outputs}
    cuts = {name for name in inputs if name not in graph.inputs}
    nodes: list[Node] = []
    reads: dict[str, int] = {}
    for node in reversed(graph.nodes):
        used = [value for value in node.outputs if value in needed]
        given = [value for value in used if graph.names[value] in cuts]
        runs = len(given) < len(used)
        for value in given:
            if reads.setdefault(graph.names[value], value) != value or (runs and not node.op.takes_batches):
                raise NetError(
                    f'"{graph.names[value]}" cannot be an input: op {node.index} ({node.type}) would overwrite it',
                    "choose an earlier or a later blob, or give its values different names",
                )
        if runs:
            nodes.append(node)
            needed.update(node.inputs)
    reads |= {name: value for name, value in graph.inputs.items() if value in needed}
    return Slice(nodes[::-1], reads, needed)
