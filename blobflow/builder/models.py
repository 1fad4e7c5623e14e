"""Puts a loaded model's operators and weights in a Net."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from blobflow.builder import calls
from blobflow.builder.blob import Blob
from blobflow.builder.draft import Builder
from blobflow.builder.protos import set_device
from blobflow.builder.slices import slice_of
from blobflow.importers.imported_model import all_ops
from blobflow.model.model import Model
from blobflow.proto import NetDef
from blobflow.proto.errors import DTypeError, NetError, did_you_mean
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.op.arguments import ArgumentError
from blobflow.runtime.system.sandbox import PathSandbox

_STATISTICS = {"SpatialBN": ("mean", "var")}  # running statistics, which are never trained


def add_model(net: Builder, model: Model, inputs: Any, until: Any, trainable: bool | Iterable[str], prefix: str) -> Any:
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, not {type(model).__name__}", "open one with bf.load")
    graph = Graph(model.net, PathSandbox()).checked()
    given = _given(net, model, inputs)
    outputs = list(model.outputs) if until is None else listed(until)
    unused = model.inputs.keys() - graph.inputs.keys()  # an exporter may declare an input that no operator reads
    part = slice_of(graph, outputs, [name for name in given if name not in unused])
    for name in part.reads:
        if name in model.inputs and name not in given:
            raise NetError(f'the model\'s input "{name}" is not given', f'give inputs={{"{name}": blob}}')
    weights = {name: model.params[name] for name in part.reads if name in model.params and name not in given}
    measured = {
        graph.names[value]
        for node in part.nodes
        for port, value in zip(node.input_ports, node.inputs, strict=False)
        if port.name in _STATISTICS.get(node.type, ())
    }
    learned = _learned(weights, measured, trainable)

    names: dict[str, str] = dict(given)
    for name, value in weights.items():
        if prefix + name in net:
            raise NetError(f'there already is a blob "{prefix}{name}"', "give the model's blobs a prefix=")
        if not isinstance(value, np.ndarray):
            raise DTypeError(f'the model\'s "{name}" is not a tensor, so it cannot be a parameter')
        names[name] = net.param(prefix + name, init=value, trainable=name in learned)
    body = NetDef(op=[model.net.op[node.index] for node in part.nodes])
    written = dict.fromkeys(name for op in all_ops(body) for name in op.output)
    taken = {prefix + name for name in written}
    for name in written:
        own = net.draft.unused(prefix + name, taken if prefix + name in net else ())
        taken.add(own)
        if name in names:  # work on a copy, so that the caller's blob or the weight is not overwritten
            net.add("Copy", names[name], name=own)
        names[name] = own
    device = next((blob.device for blob in given.values() if blob.device != "cpu"), None)
    for op in all_ops(body):
        op.input[:], op.output[:] = ([names.get(name, name) for name in blobs] for blobs in (op.input, op.output))
        op.device_option.ClearField("device_type")
        op.device_option.ClearField("device_id")
        if device:
            set_device(op.device_option, device)
    for op in body.op:
        net.append(op)
    return calls.results([net[names[name]] for name in outputs], outputs)


def listed(names: Any) -> list[str]:
    """Converts one blob name, or several, to a list of distinct plain strings."""
    several = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in several:
        if not isinstance(name, str):
            raise ArgumentError(f"expected the name of a blob, not {type(name).__name__}")
    return list(dict.fromkeys(map(str.__str__, several)))


def _given(net: Builder, model: Model, inputs: Any) -> dict[str, Blob]:
    if not isinstance(inputs, Mapping):
        if len(model.inputs) != 1:
            raise NetError(f"the model has the inputs {list(model.inputs)}", "give a dict of them by name")
        inputs = dict.fromkeys(model.inputs, inputs)
    return {name: net[blob] for name, blob in inputs.items()}


def _learned(weights: Mapping[str, Any], measured: set[str], trainable: bool | Iterable[str]) -> set[str]:
    floats = {name for name, value in weights.items() if isinstance(value, np.ndarray) and value.dtype.kind == "f"}
    if isinstance(trainable, bool):
        return floats - measured if trainable else set()
    names = listed(trainable)
    for name in names:
        if name not in floats - measured:
            raise NetError(
                f'trainable names "{name}", which is not a weight that this part of the model can learn',
                did_you_mean(name, floats - measured),
            )
    return set(names)
