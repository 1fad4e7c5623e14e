"""Turns a recorded graph into ONNX's messages. It drops the nodes that no output needs, and names the values."""

import itertools
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from blobflow.exporters.onnx.tracing.graph import OnnxNode, OnnxValue, Scope, Type, node_proto
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.values import Array


def _prune(scope: Scope, needed: set[OnnxValue]) -> None:
    """Keeps the nodes that the scope's outputs need, and adds what those read to `needed`."""
    needed.update(scope.outputs)
    kept = []
    for node in reversed(scope.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        nested = [x for x in node.attributes.values() if isinstance(x, Scope)]
        if node.op_type == "If":
            _keep_outputs(node, nested, [value in needed for value in node.outputs])
        elif node.op_type == "Loop":
            _drop_dead_states(node, nested[0], needed)
        for inner in nested:
            _prune(inner, needed)
        needed.update(filter(None, node.inputs))
        kept.append(node)
    scope.nodes = kept[::-1]


def _keep_outputs(node: OnnxNode, nested: Sequence[Scope], keep: Sequence[bool]) -> None:
    node.outputs = list(itertools.compress(node.outputs, keep))
    for scope in nested:
        leading = len(scope.outputs) - len(keep)  # a loop's condition
        scope.outputs = list(itertools.compress(scope.outputs, [True] * leading + list(keep)))


def read_for(scope: Scope, outputs: Sequence[OnnxValue]) -> set[OnnxValue]:
    """The values from which a scope computes some of its outputs."""
    read = set(outputs)
    for node in reversed(scope.nodes):
        if not read.isdisjoint(node.outputs):
            read.update(filter(None, node.inputs))
            read.update(*(read_for(x, x.outputs) for x in node.attributes.values() if isinstance(x, Scope)))
    return read


def _drop_dead_states(node: OnnxNode, body: Scope, needed: set[OnnxValue]) -> None:
    """A state is dead if neither what follows the loop, nor its condition, nor a live state reads it."""
    states, keep = body.inputs[2:], [value in needed for value in node.outputs]
    while True:
        read = read_for(body, list(itertools.compress(body.outputs, [True, *keep])))
        revived = [at for at, state in enumerate(states) if state in read and not keep[at]]
        if not revived:
            break
        keep = [is_kept or at in revived for at, is_kept in enumerate(keep)]
    body.inputs = list(itertools.compress(body.inputs, [True, True, *keep]))
    node.inputs = list(itertools.compress(node.inputs, [True, True, *keep]))
    _keep_outputs(node, [body], keep)


class Serializer:
    """Makes the main graph's message. `weights` then holds its initializers, which the message lacks."""

    def __init__(self, inputs: Mapping[str, OnnxValue], outputs: Sequence[str], size_names: Mapping[str, str]) -> None:
        self.weights: dict[str, Array] = {}
        self._names = {value: name for name, value in inputs.items()}
        self._taken = {*inputs, *outputs}
        self._outputs, self._size_names = outputs, dict(size_names)
        self._numbers = itertools.count(1)

    def main_graph(self, scope: Scope, name: str) -> onnx.GraphProto:
        _prune(scope, set())
        return self._graph(scope, name, self._outputs)

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def _name(self, value: OnnxValue) -> str:
        if value not in self._names:
            kind = value.node.op_type if value.node else "input" if value.constant is None else "constant"
            self._names[value] = self._unique(value.name or kind)
            if value.constant is not None:
                self.weights[self._names[value]] = value.constant
        return self._names[value]

    def _graph(self, scope: Scope, name: str, output_names: Sequence[str] | None = None) -> onnx.GraphProto:
        inputs = [self._described(self._name(value), value.type, scope) for value in scope.inputs]
        own, copies, outputs = set(scope.nodes), [], []
        for at, value in enumerate(scope.outputs):
            wanted = output_names[at] if output_names else self._unique(value.name or "result")
            if value.node in own and value not in self._names:
                self._names[value] = wanted
            elif self._names.get(value) != wanted:
                copies.append((value, wanted))
            outputs.append(self._described(wanted, value.type, scope))
        nodes = list(map(self._node, scope.nodes))
        nodes += [helper.make_node("Identity", [self._name(value)], [wanted]) for value, wanted in copies]
        return helper.make_graph(nodes, name, inputs, outputs)

    def _node(self, node: OnnxNode) -> onnx.NodeProto:
        inputs = [self._name(value) if value else "" for value in node.inputs]
        attributes = {key: self._graph(x, key) if isinstance(x, Scope) else x for key, x in node.attributes.items()}
        proto: onnx.NodeProto = node_proto(node.op_type, inputs, list(map(self._name, node.outputs)), attributes)
        proto.name = proto.output[0]
        return proto

    def _described(self, name: str, type: Type, scope: Scope) -> onnx.ValueInfoProto:
        def declared(axis: int, dim: Dim) -> Dim:
            if not isinstance(dim, str):
                return dim
            return None if scope.parent else self._size_names.setdefault(dim, f"{name}_dim{axis}")

        dims = (
            None if type.dims is None or type.is_sequence else tuple(itertools.starmap(declared, enumerate(type.dims)))
        )
        return helper.make_value_info(name, type._replace(dims=dims).proto())
