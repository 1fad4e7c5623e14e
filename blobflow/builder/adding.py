"""Turns a Python call on a Net into an operator: its inputs and constants, its device, and its outputs' names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.builder import calls
from blobflow.builder.blob import Blob
from blobflow.builder.draft import Builder
from blobflow.builder.protos import set_device
from blobflow.proto import OpDef
from blobflow.proto.errors import NetError
from blobflow.runtime.devices import device_name
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import ArgumentError, parameters
from blobflow.runtime.op.base import Operator, Port, match_ports

OutputNames = int | str | Sequence[str] | None


def add_call(
    net: Builder,
    type: str,
    inputs: Sequence[Any],
    name: str | None,
    outputs: OutputNames,
    device: object,
    arguments: dict[str, Any],
) -> Any:
    kind = registry.find(type)
    fields = arguments.pop("fields", None) if kind.makes_handle else None
    by_name = {key: arguments.pop(key) for key in list(arguments) if _is_input(kind, key, arguments[key])}
    given = calls.in_port_order(kind, inputs, by_name, arguments)
    given = [net[x] if isinstance(x, str) else x for x in given]
    ports = match_ports(kind.inputs, len(given), "input")
    op = calls.op_def(kind, arguments)
    blobs = _with_constants(net, kind, ports, given, _place(net, kind, op, ports, given, device))
    op.input.extend(blobs)
    names = _name_outputs(net, kind, op, blobs, name, outputs)
    if fields is not None:
        net.draft.declare(op.output[0], kind.outputs[0].kinds[0], fields)
    return calls.results(net.draft.append(op), names)


def _place(
    net: Builder, kind: type[Operator], op: OpDef, ports: Sequence[Port], inputs: Sequence[Any], asked: object
) -> str:
    """Chooses an operator's device: the one asked for, else its inputs' GPU, else the net's."""
    held = [(port, x.device) for port, x in zip(ports, inputs, strict=True) if isinstance(x, Blob)]
    usual = net.draft.device or kind.default_device
    if asked is not None:
        device = device_name(asked)
        calls.backend_of(kind, device)
    else:
        device = usual if kind.host_only else next((where for _, where in held if where != "cpu"), usual)
    for port, where in held:
        calls.check_input_device(kind, port, device, where, "move it with .cpu() or .gpu(index)")
    if device != usual:
        set_device(op.device_option, device)
    return device


def _with_constants(
    net: Builder, kind: type[Operator], ports: Sequence[Port], inputs: Sequence[Any], device: str
) -> list[Blob]:
    """Returns the inputs as Blobs, adding a fill for each constant.

    Python numbers are converted last, so that they take the other inputs' dtype.
    """
    blobs = list(inputs)
    for numbers in (False, True):
        dtypes = calls.dtypes_by_group(ports, (x.dtype if isinstance(x, Blob) else None for x in blobs))
        for i, (port, x) in enumerate(zip(ports, blobs, strict=True)):
            if not isinstance(x, Blob) and calls.is_python_numbers(x) == numbers:
                x = calls.typed_numbers(x, port, dtypes.get(port.like or port.name)) if numbers else x
                blobs[i] = net.constant(x, device=calls.input_device(kind, port, device))
    return blobs


def _name_outputs(
    net: Builder, kind: type[Operator], op: OpDef, inputs: Sequence[Blob], name: str | None, outputs: OutputNames
) -> list[str]:
    """Names the operator's output blobs, and returns the keys that the caller's Outputs will have."""
    if name is not None and not isinstance(outputs, int | None):
        raise ArgumentError("name= and the names in outputs= cannot be used together")
    if not isinstance(outputs, int | str | list | tuple | None):
        raise ArgumentError(f"outputs must be a number, a name or a list of names, not {outputs!r:.60}")
    chosen = [outputs] if isinstance(outputs, str) else [] if isinstance(outputs, int | None) else list(outputs)
    count = outputs if isinstance(outputs, int | None) else len(chosen)
    fields = calls.field_names(kind, inputs[0].spec) if inputs else []
    labels = calls.output_names(kind, op, count, fields)
    chosen = chosen or ([] if name is None else [name][: len(labels)])
    for blob in chosen:
        if not isinstance(blob, Blob) or net[blob] is not blob:
            net.draft.check_free(blob)
    if len(set(chosen)) < len(chosen):
        raise NetError(f'it has the output "{max(chosen, key=chosen.count)}" twice')
    op.output.extend(chosen)
    stem = name or f"{op.type}_{len(net.draft.ops)}"
    for i, label in list(enumerate(labels))[len(chosen) :]:
        op.output.append(net.draft.unused(label if labels == fields else f"{stem}_{label}" if i else stem, op.output))
    return labels if isinstance(outputs, int | None) else list(op.output)


def _is_input(kind: type[Operator], keyword: str, value: Any) -> bool:
    """Whether a keyword is an input. If an argument has the same name, like Reshape's `shape`, the value decides."""
    if isinstance(value, Blob) or all(port.name != keyword for port in kind.inputs):
        return isinstance(value, Blob)
    parameter = parameters(kind).get(keyword)
    return parameter is None or isinstance(value, np.ndarray | list | tuple) and not parameter.takes_lists
