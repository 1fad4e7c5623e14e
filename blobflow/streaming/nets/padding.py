"""The operators that `bf.stream` writes for its `pad=`."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from blobflow.operators.data.mapping import RecordFunction
from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.transforms.net_writer import NetWriter
from blobflow.workspace.inference import infer_in


def pad_values(pad: Any) -> dict[str, Any]:
    """Checks `pad=`, and returns the value for each field. A name, or a list of names, is padded with 0."""
    if pad is None or isinstance(pad, str | list | tuple):
        names = [pad] if isinstance(pad, str) else pad or ()
        pad = dict.fromkeys(names, 0) if all(isinstance(name, str) for name in names) else pad
    if not isinstance(pad, Mapping) or not all(isinstance(name, str) for name in pad):
        raise NetError(
            f"pad= must be a dict of a value for each field, not {reprlib.repr(pad)}", 'write pad={"ids": 0}'
        )
    for name, value in pad.items():
        if not isinstance(value, Real | str | bytes | np.bool_):
            raise NetError(f'pad= needs one number or string for "{name}", not {reprlib.repr(value)}')
    return dict(pad)


def mask_of(name: str) -> str:
    return f"{name}_mask"


def with_masks(names: list[str], padded: Collection[str]) -> list[str]:
    """Puts the mask after each padded name, unless it is listed already."""
    masks = {name: [mask_of(name)] for name in padded if mask_of(name) not in names}
    return [each for name in names for each in (name, *masks.get(name, ()))]


def allow_any_length(net: NetDef, names: Collection[str]) -> None:
    """Declares these fields of a generated net's reader ragged, since they were inferred from a few records only."""
    for field in (field for var in net.var for field in var.field if field.name in names):
        if field.dims and -1 not in field.dims:
            field.dims[0] = -1


def allow_any_length_from_map(net: NetDef, workspace: Workspace, names: Collection[str]) -> None:
    """Like `allow_any_length`, for the results of the net's last `map=`."""
    for op in [op for op in net.op if op.type == "Map"][-1:]:
        if isinstance(function := workspace.blobs.get(op.input[0]), RecordFunction):
            function.fields = tuple(
                replace(f, dims=(None, *f.dims[1:])) if f.name in names and f.dims and not f.varies else f
                for f in function.fields
            )


def add_padding(net: NetDef, workspace: Workspace, values: Mapping[str, Any], limits: Mapping[str, int | None]) -> None:
    """Appends a PadBatch for each blob in `values`, and adds the masks to the outputs. `limits` has `max_tokens`."""
    writer = NetWriter(net, workspace, (None, None))
    if not writer.batched:
        raise NetError("pad= makes a batch dense, so it needs a batch_size above 0")
    written = {name for op in net.op for name in op.output}
    specs = {name: spec for name, spec in infer_in(workspace, net).items() if name in written}
    for name, value in values.items():
        if name not in specs:
            known = list(net.external_output)
            raise NetError(
                f'pad= names "{name}", which is no field',
                did_you_mean(name, known, f"the fields are {', '.join(known)}"),
            )
        if mask_of(name) in written:
            raise NetError(
                f'pad= would add "{mask_of(name)}", but there is such a field already',
                "leave that one out with fields=",
            )
        arguments = {
            "value": _argument(value),
            "axes": _varying_axes(name, specs[name]),
            "max_tokens": limits.get(name),
        }
        writer.add("PadBatch", [name], [name, mask_of(name)], **arguments)
    net.external_output[:] = with_masks(list(net.external_output), values)


def _varying_axes(name: str, spec: Spec) -> list[int] | None:
    if spec.shape is None or spec.lod_level:
        return None
    if len(spec.shape) < 2:
        raise NetError(f'pad= names "{name}", which is one value for each record and not a sequence')
    return [axis for axis, dim in enumerate(spec.shape[1:]) if dim is None] or None


def _argument(value: Any) -> Any:
    """An argument holds floats in 32 bits, so one that would be rounded is written as text."""
    with np.errstate(over="ignore"):
        is_rounded = isinstance(value, float) and float(np.float32(value)) != value
    return repr(float(value)) if is_rounded else value
