"""Imports a model stored as NetDef files: an init net and a predict net, or one net that also loads its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blobflow.importers.imported_model import (
    ImportedModel,
    check_operators,
    chosen_inputs,
    claimed_example,
    example_shape,
    outside_reads,
)
from blobflow.importers.init_net import load_own_net, read_init_net
from blobflow.importers.init_run import run_init
from blobflow.importers.int8 import translate_int8
from blobflow.importers.placeholders import find_inputs
from blobflow.importers.pruning import pruned, pruned_init
from blobflow.proto import Argument, NetDef, TensorProto
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import DATA_TYPES, STRING, from_array
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.arguments import encode_argument

_WEIGHTS = "weight_ops"  # a single net's argument that counts its leading weight fills
_EXAMPLE = "example_shape:"  # followed by an input's name: the argument that holds its example shape
# Larger weights are stored as raw bytes. As text, each value takes a line and tens of microseconds.
_MOST_LISTED = 1 << 12


class NetPair(NamedTuple):
    init: Path
    predict: Path


def import_pair(pair: NetPair, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> ImportedModel:
    predict = load_own_net(pair.predict)
    init, weights = read_init_net(pair.init)
    for path, net in zip(pair, (init, predict), strict=True):
        if not net.op and (net is predict or not path.stat().st_size):
            raise NetError(f"{path} has no operators: it is empty or cut short")
    translate_int8(init, predict)
    predict = pruned(predict, outputs)
    init = pruned_init(init, predict, outputs)
    check_operators(pair.predict.parent, (init, predict))
    root = pair.predict.parent.absolute()
    made: dict[str, Checked] = dict(weights)
    run_init(init, made, root, pair.init)
    reads = outside_reads(predict)
    if inputs is None:
        names = find_inputs(init, predict, reads, made)
    else:
        names = [*chosen_inputs(inputs, reads), *(name for name in reads if name not in made)]
    params = {name: value for name, value in made.items() if name not in weights and name not in names}
    examples = {name: example_shape(made.get(name)) for name in names}
    return ImportedModel(predict, params, examples, list(dict.fromkeys(predict.external_output)), root)


def as_single_net(imported: ImportedModel) -> NetDef:
    net = NetDef()
    for name, value in imported.params.items():
        if not isinstance(value, np.ndarray):
            raise DataError(f'a net cannot hold the parameter "{name}", which is {spec_of(value)}', "save to a folder")
        given = [encode_argument("shape", value.shape), encode_argument("dtype", int(DATA_TYPES[value.dtype]))]
        net.op.add(type="GivenTensorFill", output=[name], arg=[*given, Argument(name="values", t=_tensor(value))])
    net.MergeFrom(imported.net)
    net.arg.add(name=_WEIGHTS, i=len(imported.params))
    examples = {name: shape for name, shape in imported.inputs.items() if shape is not None}
    net.arg.extend(Argument(name=_EXAMPLE + name, ints=shape) for name, shape in examples.items())
    net.external_input[:], net.external_output[:] = list(imported.inputs), imported.outputs
    return net


def _tensor(weight: Array) -> TensorProto:
    if weight.size <= _MOST_LISTED or weight.dtype == STRING:
        return from_array(weight)
    data_type: Any = DATA_TYPES[weight.dtype]
    return TensorProto(dims=weight.shape, data_type=data_type, storage_type=TensorProto.RAW, raw_data=weight.tobytes())


def is_single_net(net: NetDef) -> bool:
    return any(argument.name == _WEIGHTS for argument in net.arg)


def import_single_net(
    path: Path, net: NetDef, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> ImportedModel:
    at = next(at for at, argument in enumerate(net.arg) if argument.name == _WEIGHTS)
    count, root = net.arg.pop(at).i, path.parent.absolute()
    if not 0 <= count <= len(net.op):
        raise DataError(f"{path} has {len(net.op)} operators, but {_WEIGHTS} is {count}")
    init = NetDef(name=net.name, op=net.op[:count])
    del net.op[:count]
    net = pruned(net, outputs)
    check_operators(path, [init, net])
    made: dict[str, Checked] = {}
    run_init(init, made, root, path)
    reads = outside_reads(net)
    names = list(net.external_input) if inputs is None else chosen_inputs(inputs, reads)
    names += [name for name in reads if name not in made]
    params = {name: value for name, value in made.items() if name not in names}
    net.external_input[:] = list(dict.fromkeys([*names, *params]))
    examples: dict[str, tuple[int, ...] | None] = dict.fromkeys(names)
    for at, argument in reversed(list(enumerate(net.arg))):
        if str(argument.name).startswith(_EXAMPLE):
            if (name := argument.name.removeprefix(_EXAMPLE)) in examples:
                examples[name] = claimed_example(argument.ints)
            del net.arg[at]
    return ImportedModel(net, params, examples, list(dict.fromkeys(net.external_output)), root)
