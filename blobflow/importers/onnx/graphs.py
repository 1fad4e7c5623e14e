"""Walks ONNX's graphs and functions: which nodes are needed, in which order, and how many they expand to."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx

from blobflow.proto.errors import NetError
from blobflow.proto.limits import MAX_NESTING, check_operator_count

Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]  # by domain, name and overload


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def nodes_within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for graph in subgraphs(node):
        for inner in graph.node:
            yield inner
            yield from nodes_within(inner)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(filter(None, names))


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[int]:
    """Returns the positions of the nodes that `outputs` need, in an order in which they can run.

    That is their own order, unless the file breaks the rule that it is topological, as edited ones often do.
    """
    producers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, at) != at:
                raise NetError(f'two nodes give "{name}"')
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (at := pending.pop()) not in sources:
            sources[at] = [producers[name] for name in reads(nodes[at]) if name in producers]
            pending += sources[at]
    if all(source < at for at, earlier in sources.items() for source in earlier):
        return sorted(sources)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise NetError(f'"{nodes[error.args[1][0]].output[0]}" is computed from itself') from None


def expanded_size(nodes: Sequence[onnx.NodeProto], functions: Functions) -> int:
    """Counts the nodes once all calls of local functions are inlined. Raises NetError past a limit."""
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise NetError(f"its graphs and functions are recursive, or nested deeper than the limit of {MAX_NESTING}")
        check_operator_count(total := len(nodes))
        for node in nodes:
            total += sum(size(graph.node, depth + 1) for graph in subgraphs(node))
            if (key := function_key(node)) in functions:
                if key not in sizes:
                    sizes[key] = size(functions[key].node, depth + 1)
                total += sizes[key]
            check_operator_count(total)
        return total

    return size(nodes, 0)
