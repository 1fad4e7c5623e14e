"""Reads an ONNX model, and translates its main graph."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from blobflow.importers.imported_model import ImportedModel, MissingWeights, chosen_inputs, outside_reads
from blobflow.importers.onnx.files import read_model
from blobflow.importers.onnx.graphs import nodes_within, reads, subgraphs
from blobflow.importers.onnx.translator import Scope, Translator, declared_spec, opsets_of, with_named_sizes
from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.pruning import check_outputs, pruned
from blobflow.importers.writing.failures import Abandoned
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, within
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.ir.dims import check_size
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.threads import gc_pause

OLDEST_OPSET = 7  # the first with NumPy's broadcasting. An older model is converted to it


def import_onnx(path: Path, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> ImportedModel:
    model = _supported_version(read_model(path), path)
    graph = model.graph
    if not all(isinstance(name, str) for name in _names(model)):
        raise DataError(f"{path} is damaged: it has a name that is not UTF-8")
    given = [info.name for info in (*graph.input, *graph.initializer)]
    names = [*given, *(name for node in graph.node for name in node.output)]
    net = OnnxWriter(path.stem.encode(errors="replace").decode(), [*names, ""])
    wanted = list(dict.fromkeys(outputs or (info.name for info in graph.output)))
    with within(path), gc_pause.paused_for(len(graph.node)):
        if not all(wanted) or not wanted:
            raise NetError("it has no outputs, or one without a name")
        check_outputs(wanted, set(names))
        translator = Translator(path, model, net)
        scope = translator.enter(graph, Scope(opsets_of(model.opset_import), is_main=True))
        feeds = _feeds(graph, scope, net, translator, inputs)
        with contextlib.suppress(Abandoned):
            for name, value in zip(wanted, translator.results(graph.node, wanted, scope), strict=True):
                if value.spec.kind is Kind.ARRAY or value.stored_as:
                    translator.failures.unsupported("outputs", [f"the type {value.stored_as or 'sequence'}"])
                elif value.blob != name:
                    net.op("Copy", [value.blob], name)
    translator.failures.raise_any(translator.last_good or ())
    result = pruned(net.net, wanted)
    used = {*outside_reads(result), *wanted}
    weights = {name: spec for name, spec in net.weights.items() if name in used}
    for name, spec in (feeds | weights).items():  # with these, the net can be checked without its weights
        _declare(result, name, spec)
    result.external_output.extend(wanted)
    # A net's declarations cannot tell a scalar from a tensor of any rank, but an example can.
    examples = {name: () if spec.shape == () else None for name, spec in feeds.items()}
    imported = ImportedModel(result, {}, {**examples}, wanted, path.parent.absolute())
    try:
        with within(path):
            imported.params = {name: net.loaders[name]() for name in weights}
    except MissingWeights as error:
        error.model = imported
        raise
    return imported


def _supported_version(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    opset = opsets_of(model.opset_import).get("", OLDEST_OPSET)
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise NetError(f"{path} needs opset {opset}, and the onnx package knows {newest}", "upgrade that package")
    if opset < OLDEST_OPSET:
        try:
            return onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except Exception as error:  # its C++ raises many kinds
            raise NetError(
                f"{path} has opset {opset}, and does not convert to {OLDEST_OPSET}: {error!s:.200}"
            ) from None
    return model


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    """Yields the names that reach the net or an error. Protobuf gives one that it cannot decode as bytes."""
    outer = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nodes = [*outer, *(inner for node in outer for inner in nodes_within(node))]
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from (each.name for each in (*graph.input, *graph.initializer, *graph.output))
    for node in nodes:
        yield from (node.op_type, node.domain, node.name, *node.input, *node.output)


def _feeds(
    graph: onnx.GraphProto, scope: Scope, net: OnnxWriter, translator: Translator, chosen: Sequence[str] | None
) -> dict[str, Spec]:
    """Adds the inputs to the scope. One that has an initializer is a weight, unless the user has chosen to feed it."""
    feeds: dict[str, Spec] = {}
    for info in graph.input:
        if info.name in scope.values and info.name not in (chosen or ()):
            continue
        try:
            feeds[info.name] = declared_spec(info)
        except NotTranslated as error:
            scope.values[info.name] = None
            translator.failures.unsupported("inputs", [error.message])
    if chosen:
        read = [*feeds, *(name for node in graph.node for name in reads(node) if name in scope.values)]
        for name in chosen_inputs(chosen, read):
            if name not in feeds and (weight := scope.values[name]):
                feeds[name] = weight.spec.but(value=None)
    for name, spec in feeds.items():
        if not name:
            raise NetError("an input has no name")
        check_size(spec.shape or ())
        net.specs[name], scope.values[name] = with_named_sizes(spec, net), Value(net, name)
    return feeds


def _declare(net: NetDef, name: str, spec: Spec) -> None:
    dims = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
    net.var.add(name=name, dtype=DATA_TYPES[spec.dtype], dims=dims)
    net.external_input.append(name)
