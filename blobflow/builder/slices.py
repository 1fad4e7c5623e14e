"""The part of a net that leads from some blobs to others."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from blobflow.proto.errors import NetError, did_you_mean
from blobflow.runtime.compile.graph import Graph, Node


class Slice(NamedTuple):
    nodes: list[Node]  # in the net's order
    reads: dict[str, int]  # the blobs that they take from elsewhere, each with its value
    needed: set[int]  # the values that they read, and the outputs


def slice_of(graph: Graph, outputs: Iterable[str], inputs: Collection[str] = ()) -> Slice:
    """An input that the net overwrites stands for the value that is fed, if one is, and else for the last one used.

    An operator that reads is among the nodes if a field is needed that is not an input.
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
