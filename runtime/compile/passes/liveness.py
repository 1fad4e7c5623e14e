"""Drops the operators whose results nobody wants."""

from collections.abc import Collection

from blobflow.runtime.compile.graph import Graph, Node


def live_nodes(graph: Graph, kept: Collection[int]) -> list[Node]:
    needed = set(kept)
    live = []
    for node in reversed(graph.nodes):
        if not node.op.pure or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]
