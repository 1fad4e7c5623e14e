"""Translates nodes: by a rule, or by inlining a local function or the operator's function body."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from blobflow.importers.onnx import translations  # noqa: F401 (the rules)
from blobflow.importers.onnx.files import Tensors, dtype_for, held_dtype, type_name
from blobflow.importers.onnx.float16 import in_float32
from blobflow.importers.onnx.graphs import expanded_size, function_key, needed, nodes_within, reads
from blobflow.importers.onnx.rules import NEWEST_OPSET, RULES, check_node
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.failures import Abandoned, Failures
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import Error, NetError, counted
from blobflow.proto.tensors import shape_of
from blobflow.runtime.ir.spec import Kind, Spec

_TAKE_STORED_TYPES = ("Cast", "DequantizeLinear", "Identity")  # give the same results on a weight in a wider dtype


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def declared_spec(info: onnx.ValueInfoProto) -> Spec:
    """Returns what a graph states of a tensor, with None for each free dimension."""
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise NotTranslated(f"the type {str(kind).removesuffix('_type')}")
    tensor = info.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    return Spec(shape if tensor.HasField("shape") else None, dtype_for(tensor.elem_type))


@dataclass(frozen=True)
class Scope:
    """The names that a graph or a function sees. One whose node could not be translated is None."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    declared: Mapping[str, onnx.ValueInfoProto] = field(default_factory=dict)
    attributes: Mapping[str, tuple[onnx.AttributeProto, "Scope"]] = field(default_factory=dict)  # of a function's call
    is_main: bool = False  # its names are those of the net's blobs
    is_standard: bool = False  # it is in an operator's function body, whose failures are that operator's


class Subgraph:
    """A graph attribute. Calling it on Values translates it, and returns its results."""

    def __init__(self, translator: "Translator", graph: onnx.GraphProto, scope: Scope) -> None:
        self._translator, self._graph, self._scope = translator, graph, scope
        self.outputs = len(graph.output)

    def __call__(self, *arguments: Value) -> list[Value]:
        translator, graph = self._translator, self._graph
        scope = replace(self._scope, values=self._scope.values.new_child(), is_main=False)
        scope = translator.enter(graph, scope)
        inputs = [info.name for info in graph.input if info.name not in scope.values.maps[0]]
        if len(inputs) != len(arguments):
            raise NetError(f"its graph takes {counted(len(inputs), 'input')}, but is given {len(arguments)}")
        if not all(info.name for info in graph.output):
            raise NetError("its graph has an output without a name")
        scope.values.update(zip(inputs, arguments, strict=True))
        if not scope.is_standard:
            translator.failures.visit(len(graph.node))
        return translator.results(graph.node, [info.name for info in graph.output], scope)


class Translator:
    """Translates graphs. It continues past failures, so that one error lists them all."""

    def __init__(self, path: Path, model: onnx.ModelProto, net: OnnxWriter) -> None:
        self._net, self._tensors = net, Tensors(path)
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.failures = Failures(path, expanded_size(model.graph.node, self._functions))
        self.last_good: list[str] | None = None  # what the first node that failed reads

    def enter(self, graph: onnx.GraphProto, scope: Scope) -> Scope:
        """Adds a graph's initializers and declarations to its scope."""
        for tensor in graph.initializer:
            self._net.stem = tensor.name
            try:
                scope.values[tensor.name] = self.tensor(tensor, scope.is_main)
            except NotTranslated as error:
                self.failures.unsupported("initializers", [error.message])
                scope.values[tensor.name] = None
        for sparse in graph.sparse_initializer:
            self.failures.unsupported("sparse initializers")
            scope.values[sparse.values.name] = None
        return replace(scope, declared={info.name: info for info in (*graph.value_info, *graph.output)})

    def tensor(self, tensor: onnx.TensorProto, is_initializer: bool = False) -> Value:
        """Returns a constant, or a weight. An initializer with an array of floats is a weight, however small."""
        net, spec = self._net, Spec(shape_of(tensor), held_dtype(tensor.data_type))
        if spec.is_small and not (is_initializer and spec.dtype.kind == "f" and spec.shape):
            value = net.value(self._tensors.read(tensor))
        else:
            value = net.weight(spec, functools.partial(self._tensors.read, tensor))
        if is_initializer:
            value.name = tensor.name
        if spec.dtype != onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type):
            value.stored_as = type_name(tensor.data_type)
        return value

    def results(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value]:
        """Translates the nodes that `outputs` need. Raises Abandoned if one of those has failed."""
        net, (origin, stem, opset, wanted) = (
            self._net,
            (self._net.origin, self._net.stem, self._net.opset, self._net.wanted),
        )
        for at in needed(nodes, outputs):
            node = nodes[at]
            if not scope.is_standard:
                net.origin, net.stem = _own_type(node), next(filter(None, node.output))
            self._add(node, at, scope)
        net.origin, net.stem, net.opset, net.wanted = origin, stem, opset, wanted
        return self._look_up(outputs, scope)

    def _look_up(self, names: Iterable[str], scope: Scope) -> list[Any]:
        values = []
        for name in names:
            if name and name not in scope.values:
                raise NetError(f'it reads "{name}", which is no input, no initializer and no result of a node')
            if name and scope.values[name] is None:
                raise Abandoned
            values.append(scope.values[name] or None if name else None)
        return values

    def _add(self, node: onnx.NodeProto, at: int, scope: Scope) -> None:
        net, kind = self._net, _own_type(node)
        since, serial = len(net.net.op), next(net.serials)
        try:
            results = self._translate(node, scope)
            for at_output, name in enumerate(node.output):
                if name and (at_output >= len(results) or results[at_output] is None):
                    raise NotTranslated(f"{counted(at_output + 1, 'output')}")
            for name, value in zip(node.output, results, strict=False):
                if name:
                    if scope.is_main and value.serial > serial and value.items is None:
                        net.rename(value, name, since)
                        value.serial = serial
                    scope.values[name] = self._refined(value, name, scope)
            return
        except Abandoned:
            for inner in nodes_within(node):
                if self._is_unknown(inner, scope) and not all(scope.values.get(name) for name in reads(node)):
                    self.failures.unsupported(_own_type(inner))
        except Error as error:
            if scope.is_standard:
                raise
            if isinstance(error, NotTranslated):
                self.failures.unsupported(kind, [error.message] if error.message else [])
            else:
                self.failures.mistake(error, f"node {at} ({kind}{node.name and f' {node.name!r:.80}'})")
        if self.last_good is None and scope.is_main:
            self.last_good = [name for name in node.input if name in net.specs and net.specs[name].value is None]
        scope.values.update(dict.fromkeys(filter(None, node.output)))

    def _refined(self, value: Value, name: str, scope: Scope) -> Value:
        """Takes the rank from the graph where inference cannot tell it, and names the sizes that it cannot."""
        specs = self._net.specs
        spec = specs.maps[0].get(value.name)
        if spec and spec.kind in (Kind.TENSOR, Kind.UNKNOWN) and not spec.is_known and name in scope.declared:
            info = scope.declared[name]
            if info.type.tensor_type.elem_type:
                declared = declared_spec(info)
                spec = Spec(declared.shape and (None,) * len(declared.shape), spec.dtype or declared.dtype)
                specs[value.name] = spec
        if spec and spec.kind is Kind.TENSOR and len(specs.maps) == 1 and None in (spec.shape or ()):
            specs[value.name] = with_named_sizes(spec, self._net)
        return value

    def _is_unknown(self, node: onnx.NodeProto, scope: Scope) -> bool:
        schema = _schema(node.op_type, _domain(node.domain), scope.opsets.get("", 0))
        return function_key(node) not in self._functions and not (schema and (_rule(schema) or _body_versions(schema)))

    def _translate(self, node: onnx.NodeProto, scope: Scope) -> list[Any]:
        if self._is_unknown(node, scope):
            raise NotTranslated("")
        attributes = _resolved_attributes(node, scope)
        if function := self._functions.get(function_key(node)):
            opsets = {**scope.opsets, **opsets_of(function.opset_import)}
            self.failures.visit(len(function.node))
            return self._inline(function, node, scope, Scope(opsets, attributes=attributes))
        schema = _schema(node.op_type, "", scope.opsets[""])
        check_node(node, schema, {name: attribute for name, (attribute, _) in attributes.items()})
        defaults = {name: (each.default_value, scope) for name, each in _attributes(schema) if each.default_value.name}
        attributes = defaults | attributes
        if rule := _rule(schema):
            values = {name: self._attribute(*pair) for name, pair in attributes.items()}
            rule.check(values)
            self._look_up(reads(node), scope)
            inputs = self._look_up(node.input, scope)
            for x in inputs:
                if x and x.stored_as and node.op_type not in _TAKE_STORED_TYPES:
                    raise NotTranslated(f"the type {x.stored_as}")
            self._net.opset, self._net.wanted = schema.since_version, list(map(bool, node.output))
            return in_float32(lambda given: rule(self._net, given, values), schema, inputs)
        version, function = _body(schema, node, attributes, self._look_up(node.input, scope), scope.opsets[""])
        return self._inline(function, node, scope, Scope({"": version}, attributes=attributes, is_standard=True))

    def _inline(self, function: onnx.FunctionProto, node: onnx.NodeProto, caller: Scope, scope: Scope) -> list[Any]:
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise NetError("it has more inputs or outputs than its function")
        given = dict(zip(function.input, self._look_up(node.input, caller), strict=False))
        scope.values.update({name: given.get(name) or _ABSENT for name in function.input})
        defaults = {attribute.name: (attribute, scope) for attribute in function.attribute_proto}
        outputs = [formal if name else "" for formal, name in zip(function.output, node.output, strict=False)]
        return self.results(function.node, outputs, replace(scope, attributes=defaults | dict(scope.attributes)))

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        if attribute.type == attribute.GRAPH:
            return Subgraph(self, attribute.g, scope)
        if attribute.type == attribute.TENSOR:
            return self.tensor(attribute.t)
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type in (attribute.STRING, attribute.STRINGS):
            texts = [text.decode(errors="surrogateescape") for text in attribute.strings or [attribute.s]]
            return texts[: len(value)] if attribute.type == attribute.STRINGS else texts[0]
        return value


_ABSENT: Any = ()  # an optional input that a function's call leaves out


def with_named_sizes(spec: Spec, net: OnnxWriter) -> Spec:
    """Gives each unknown size a name of its own. A file's names are not used, since some stand for several sizes."""
    return spec.but(shape=spec.shape and [f"n{next(net.serials)}" if size is None else size for size in spec.shape])


def _own_type(node: onnx.NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := _domain(node.domain)) else str(node.op_type)


def _resolved_attributes(node: onnx.NodeProto, scope: Scope) -> dict[str, tuple[onnx.AttributeProto, Scope]]:
    """Returns each attribute with the scope that a graph in it sees. One may refer to that of a function's call."""
    return {
        each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else (each, scope)
        for each in node.attribute
        if not each.ref_attr_name or each.ref_attr_name in scope.attributes
    }


@functools.lru_cache(maxsize=4096)
def _schema(op_type: str, domain: str, opset: int) -> Any:
    is_known = not domain and 0 < opset < 1 << 31 and onnx.defs.has(op_type, opset)
    return onnx.defs.get_schema(op_type, opset) if is_known else None


@functools.lru_cache(maxsize=4096)
def _attributes(schema: Any) -> list[tuple[str, Any]]:
    return list(schema.attributes.items())


def _rule(schema: Any) -> Any:
    return RULES.get(schema.name) if schema.since_version <= NEWEST_OPSET else None


def _body_versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def _body(
    schema: Any,
    node: onnx.NodeProto,
    attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]],
    inputs: Sequence[Value | None],
    opset: int,
) -> tuple[int, onnx.FunctionProto]:
    """Returns the standard's definition of an operator by simpler ones, and the opset that those belong to."""
    versions = _body_versions(schema)
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        serialized = schema.get_function_with_opset_version(version)
    else:
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, (attribute, _) in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        types = [(_type_proto(x) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
        try:
            serialized = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except Exception as error:  # its C++ raises many kinds
            raise NotTranslated(f"inputs or attributes that ONNX has no definition for: {error!s:.100}") from None
    function = onnx.FunctionProto.FromString(serialized)
    if not function.node:
        raise NotTranslated("inputs or attributes that ONNX has no definition for")
    return opsets_of(function.opset_import).get("", version), function


def _type_proto(x: Value) -> onnx.TypeProto:
    if x.spec.kind is Kind.ARRAY:
        return onnx.helper.make_sequence_type_proto(_type_proto(x.items[0]) if x.items else onnx.TypeProto())
    shape = x.spec.shape and [size if isinstance(size, int) else None for size in x.spec.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
