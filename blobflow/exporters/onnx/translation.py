"""Translates a net's operators to ONNX nodes, and collects those that have no translation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import refusal, rule_for, traced
from blobflow.exporters.onnx.tracing.control import Missing, Sequences, TensorSequence
from blobflow.exporters.onnx.tracing.functions import Recorder
from blobflow.exporters.onnx.tracing.graph import Type, is_worth_folding, new_value, refine
from blobflow.exporters.onnx.tracing.sizes import dim_of
from blobflow.exporters.onnx.tracing.tensor import Symbol, symbol
from blobflow.operators.quantized.linear import DequantizeLinear
from blobflow.proto.errors import Error
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.values import LoDTensor
from blobflow.runtime.memory import blobs as stored
from blobflow.runtime.op.base import Scoped

_RECORDER = Recorder()


class Refusals(Exception):
    """`counts` says how often each operator, under the name that its model gives it, was refused for each reason."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, str]]()


def as_operand(value: Any, name: str = "") -> Any:
    """Converts a weight, or what an operator has computed from constants."""
    if isinstance(value, LoDTensor):
        return Sequences(as_operand(value.data, name), tuple(map(symbol, value.lod)))
    if not isinstance(value, np.ndarray | np.generic):
        return Missing(f'"{name}" is not a tensor')
    result = symbol(value)
    result.value.name = result.value.name or (name if value.size > 1 else "")
    return result


def spec_of(x: Any) -> Spec:
    """Describes an operand to the operators' shape rules."""
    if isinstance(x, Sequences):
        return spec_of(x.data).but(lod_level=len(x.lod))
    if isinstance(x, TensorSequence):
        return Spec(x.type.dims, x.type.dtype, Kind.ARRAY, batch=0 if x.type.dtype is None else None)
    if not isinstance(x, Symbol):
        return UNKNOWN
    if x.constant is not None:
        return stored.spec_of(x.constant, with_value=True)
    return Spec(x.value.type.dims, x.dtype, value=None if x.elements is None else tuple(map(dim_of, x.elements.flat)))


def translate(graph: Graph, blobs: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
    """Returns the operands that the wanted blobs hold after the net, with None for one that does not exist."""
    needed, live = {graph.written[name] for name in wanted if name in graph.written}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    values, refusals = {value: blobs.get(name) for name, value in graph.inputs.items()}, Refusals()
    for node in reversed(live):
        inputs, specs = [values[value] for value in node.inputs], [UNKNOWN] * len(node.outputs)
        try:
            specs = _resolved(graph, node, inputs)
            if reason := refusal(type(node.op)):
                raise Untraceable(reason)
            results = _translated(graph, node, inputs, specs, [value in needed for value in node.outputs])
        except Exception as error:  # a plain kernel may fail on Symbols in any way
            if isinstance(error, Refusals):
                refusals.counts += error.counts
            elif reason := refusal(type(node.op)) or _reason(error):
                refusals.counts[node.origin or node.type, reason] += 1
            refusals.__cause__ = refusals.__cause__ or error
            results = list(map(_placeholder, specs))
        values.update(zip(node.outputs, results, strict=True))
    if refusals.counts:
        raise refusals
    return [values[graph.written[name]] if name in graph.written else blobs.get(name) for name in wanted]


class _Reported(Exception):
    """An input is missing because of an operator that has already been refused."""


def _reason(error: Exception) -> str:
    if isinstance(error, _Reported):
        return ""
    text = error.message if isinstance(error, Error) else str(error) if isinstance(error, Untraceable) else ""
    return text or "its kernel cannot be traced"


def _placeholder(spec: Spec) -> Any:
    """Stands for a refused operator's output, so that the operators after it are still examined."""
    is_dense = spec.kind is Kind.TENSOR and spec.is_known and not spec.lod_level
    return Symbol(new_value(Type(spec.dtype, spec.shape))) if is_dense else Missing()


def _resolved(graph: Graph, node: Node, inputs: Sequence[Any]) -> list[Spec]:
    for x in inputs[: len(node.input_ports)]:
        if isinstance(x, Missing):
            raise Untraceable(x.reason) if x.reason else _Reported
    if _runs_nets(node):  # the rule works out the types itself
        return [UNKNOWN] * len(node.outputs)
    return list(resolve_node(graph, node, [None if x is None else spec_of(x) for x in inputs], "cpu").outputs)


def _runs_nets(node: Node) -> bool:
    return isinstance(node.op, Scoped) or hasattr(node.op, "subnets")


def _translated(graph: Graph, node: Node, inputs: list[Any], specs: list[Spec], needed: list[bool]) -> list[Any]:
    names, ports = [graph.names[value] for value in node.outputs], node.input_ports
    lod = next((x.lod for x in inputs if isinstance(x, Sequences)), ())
    op, own_rule = node.op.placed(device=_RECORDER), rule_for(type(node.op))
    if isinstance(op, Scoped) and own_rule:
        blobs = {graph.names[value]: x for value, x in zip(node.inputs, inputs, strict=True)}
        wanted = [name for name, is_needed in zip(names, needed, strict=True) if is_needed]
        written = dict(zip(wanted, own_rule(op, blobs, wanted), strict=True))
        return [written.get(name) for name in names]
    given = [_as_taken(x, port.ragged) for port, x in zip(ports, inputs, strict=False)]
    results = _folded(node, given, specs)
    if results is NotImplemented and own_rule:
        results = own_rule(op, *given)
    if results is NotImplemented:
        if op.contextual or not op.pure:
            raise Untraceable("it has effects besides its outputs")
        results = traced(op, *given)
    results = list(results) if isinstance(results, tuple | list) else [results]
    for port, is_needed in list(zip(node.output_ports, needed, strict=True))[len(results) :]:
        if is_needed:
            raise Untraceable(f"its output {port.name} has no counterpart")
        results.append(Missing())
    return [_conformed(x, spec, lod, name) for x, spec, name in zip(results, specs, names, strict=False)]


def _as_taken(x: Any, takes_lod: bool) -> Any:
    x = x.data if isinstance(x, Sequences) and not takes_lod else x
    return x.copy() if isinstance(x, Symbol) else x


def _folded(node: Node, inputs: Sequence[Any], specs: Sequence[Spec]) -> Any:
    """Runs an operator on constants, or one that only moves sizes about on those. Else returns NotImplemented."""
    op = node.op
    if not op.pure or op.contextual or isinstance(op, DequantizeLinear):
        return NotImplemented
    if not all(isinstance(x, Symbol) for x in inputs) or any(spec.kind is Kind.ARRAY for spec in specs):
        return NotImplemented
    arrays = [x.constant for x in inputs]
    if all(x is not None for x in arrays) and is_worth_folding(arrays, [spec.shape for spec in specs]):
        with np.errstate(all="ignore"):
            return op.run(*arrays)
    moved = [at == 0 or bool(port.like) and not port.host for at, port in enumerate(node.input_ports)]
    arrays = [x.elements if is_moved else x.constant for x, is_moved in zip(inputs, moved, strict=True)]
    if op.rearranges and all(x is not None for x in arrays) and all(spec.is_small for spec in specs):
        results = op.run(*arrays)
        return tuple(map(symbol, results if isinstance(results, tuple) else (results,)))
    return NotImplemented


def _conformed(x: Any, spec: Spec, lod: tuple[Any, ...], name: str) -> Any:
    """Gives a result the dtype and LoD that the operator's shape rule states, and what that knows of its shape."""
    x = as_operand(x, name) if isinstance(x, np.ndarray | np.generic | LoDTensor) else x
    if isinstance(x, Sequences):
        return x.holding(_conformed(x.data, spec, (), name))
    if not isinstance(x, Symbol):
        return x
    x = x.copy() if spec.dtype is None else x.astype(spec.dtype)
    if spec.kind is Kind.TENSOR and spec.shape is not None:
        if spec.is_concrete and x.value.type.dims is not None and x.ndim != len(spec.shape):
            x = x.reshape(spec.shape)
        refine(x.value, spec.shape)
    if x.value.node:
        x.value.name = x.value.name or name
    return Sequences(x, lod) if lod and spec.lod_level else x
