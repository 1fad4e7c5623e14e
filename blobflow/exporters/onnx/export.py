"""Exports a whole model: declares its inputs, translates its net and writes the file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from blobflow.exporters.onnx import rules  # noqa: F401 (registers them)
from blobflow.exporters.onnx.files import write_model
from blobflow.exporters.onnx.inputs import completed
from blobflow.exporters.onnx.tracing.control import Missing, Sequences, TensorSequence
from blobflow.exporters.onnx.tracing.graph import OPSET, OnnxValue, Scope, Type
from blobflow.exporters.onnx.tracing.serialization import Serializer
from blobflow.exporters.onnx.tracing.tensor import Symbol
from blobflow.exporters.onnx.translation import Refusals, as_operand, translate
from blobflow.importers.imported_model import MOST_TYPES, ImportedModel, with_uses
from blobflow.proto.errors import NetError, listed
from blobflow.proto.files import check_writable
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.ir.dims import Shape
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.system.sandbox import PathSandbox

_IR_VERSION = 10  # the one that came with OPSET


def export(model: ImportedModel, inputs: Mapping[str, Spec], path: Path) -> None:
    check_writable(path)
    graph = Graph(model.net, PathSandbox(model.root, sealed=True))
    specs = completed(graph, {name: spec_of(value, with_value=True) for name, value in model.params.items()}, inputs)
    with Scope() as scope:
        declared = _Inputs(scope)
        blobs = {name: as_operand(value, name) for name, value in model.params.items()}
        blobs |= {name: declared.add(name, spec) for name, spec in specs.items()}
        try:
            results = translate(graph, blobs, model.outputs)
        except Refusals as refusals:
            raise NetError(f"cannot write {path} as ONNX: {_summary(refusals)}", _HINT) from refusals.__cause__
        scope.outputs = [_output(path, *pair) for pair in zip(model.outputs, results, strict=True)]
    for name, value in zip(model.outputs, scope.outputs, strict=True):
        if declared.values.get(name, value) is not value:
            raise NetError(f'cannot write {path} as ONNX: "{name}" names both an input and another value, an output')
    serializer = Serializer(declared.values, model.outputs, declared.size_names)
    proto = helper.make_model(
        serializer.main_graph(scope, graph.name or "model"),
        producer_name="blobflow",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    write_model(proto, serializer.weights, path)


_HINT = "load the model only up to a blob before them, with outputs="


def _summary(refusals: Refusals) -> str:
    by_reason: dict[str, list[str]] = {}
    for (name, reason), uses in sorted(refusals.counts.items()):
        by_reason.setdefault(reason, []).append(with_uses(name, uses))
    lines = (f"\n  {listed(names, MOST_TYPES)}: {reason}" for reason, names in by_reason.items())
    return "these operators have no translation" + "".join(lines)


class _Inputs:
    """Declares the graph's inputs, and names their free dimensions."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.values, self.size_names = scope, dict[str, OnnxValue](), dict[str, str]()

    def add(self, name: str, spec: Spec) -> Any:
        data = self._tensor(name, spec)
        offsets = Spec((None,), np.int64)
        lod = tuple(self._tensor(f"{name}_lod{level}", offsets) for level in range(spec.lod_level))
        return Sequences(data, lod) if lod else data

    def _tensor(self, name: str, spec: Spec) -> Symbol:
        dims = tuple(dim if isinstance(dim, int) else None for dim in spec.shape)
        value = self.values[name] = self.scope.add_input(Type(spec.dtype, dims))
        # Importers call every free first dimension "N", and runtimes rely on equal names to be equal sizes.
        for ours, given in zip(value.type.dims or (), spec.shape, strict=True):
            if isinstance(ours, str) and isinstance(given, str) and not (given == "N" and len(self.values) > 1):
                self.size_names[ours] = given
        return Symbol(value)


def _declared_dims(value: OnnxValue) -> Shape | None:
    """A detector's branch for finding nothing may give a constant of another rank. The other branch's is declared."""
    if value.type.dims is not None or value.node is None or value.node.op_type != "If":
        return value.type.dims
    branches = [scope.outputs[value.node.outputs.index(value)] for scope in value.node.attributes.values()]
    usual = [_declared_dims(x) for x in branches if x.constant is None and 0 not in (x.type.dims or ())]
    return (None,) * len(usual[0]) if len(usual) == 1 and usual[0] is not None else None


def _output(path: Path, name: str, result: Any) -> OnnxValue:
    result = result.data if isinstance(result, Sequences) else result
    if isinstance(result, Symbol) and (dims := _declared_dims(result.value)) is not None:
        result.value.type = result.value.type._replace(dims=dims)
        return result.value
    if isinstance(result, Missing | TensorSequence | None):
        reason = getattr(result, "reason", "it is not a tensor")
    else:
        reason = "the number of its dimensions depends on the inputs, and ONNX must state it"
    raise NetError(f'cannot write {path} as ONNX: output "{name}" has no translation: {reason}')
