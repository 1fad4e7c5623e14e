"""Cuts a model down to the operators that some outputs need, so that only those have to be supported."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from blobflow.importers.imported_model import ImportedModel, all_ops, outside_reads, unknown_types
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import NetError, did_you_mean


class Access(NamedTuple):
    """The blobs that an operator touches. One that it only may write, or writes in part, is also in `reads`."""

    reads: Collection[str]
    writes: Collection[str]


def needed_by(outputs: Iterable[str], accesses: Sequence[Access]) -> list[int]:
    """Returns the positions of the operators that compute the last values of `outputs`."""
    live, needed = set(outputs), []
    for at, (reads, writes) in reversed(list(enumerate(accesses))):
        if not live.isdisjoint(writes):
            live.difference_update(writes)
            live.update(reads)
            needed.append(at)
    return needed[::-1]


def check_outputs(outputs: Sequence[str], known: Collection[str]) -> None:
    for name in outputs:
        if name not in known:
            raise NetError(f'the model is asked for "{name}", but has no such blob', did_you_mean(name, known))


def _access(op: OpDef) -> Access:
    alone = NetDef(op=[op]) if any(argument.HasField("n") or argument.nets for argument in op.arg) else None
    if alone is None:
        return Access(op.input, op.output)
    writes = [name for inner in all_ops(alone) for name in inner.output]
    return Access([*outside_reads(alone), *writes], writes)


def pruned(net: NetDef, outputs: Sequence[str] | None) -> NetDef:
    """Returns the part of a net that `outputs` need, or with None the net itself."""
    if outputs is None:
        return net
    needed = set(needed_by(outputs, list(map(_access, net.op))))
    part = NetDef(op=[op for at, op in enumerate(net.op) if at in needed or (op.type == "Load" and not op.output)])
    part.MergeFrom(NetDef(**{field.name: value for field, value in net.ListFields() if field.name != "op"}))
    return part


def pruned_init(init: NetDef, predict: NetDef, outputs: Sequence[str] | None) -> NetDef:
    """Prunes an init net for a pruned predict net, but only if it could not run whole."""
    return pruned(init, [*outside_reads(predict), *outputs]) if outputs and unknown_types([init]) else init


def with_outputs(model: ImportedModel, outputs: Sequence[str]) -> ImportedModel:
    """Returns the model up to these blobs, with only the inputs and weights that they need."""
    check_outputs(outputs, {*model.inputs, *model.params, *(name for op in all_ops(model.net) for name in op.output)})
    net = pruned(model.net, outputs)
    used = {*outside_reads(net), *outputs}
    listed = [name for name in net.external_input if name in used or name not in model.params]
    net.external_input[:], net.external_output[:] = listed, outputs
    return dataclasses.replace(
        model,
        net=net,
        params={name: value for name, value in model.params.items() if name in used},
        inputs={name: example for name, example in model.inputs.items() if name in used},
        outputs=list(outputs),
    )
