"""Reads an init net, whose operators hold a model's weights.

Protobuf needs several times a weight's size to parse it. So a large file is read operator by operator, and float
weights go straight from the file into arrays.
"""

import math
import mmap
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf import unknown_fields
from google.protobuf.message import DecodeError

from blobflow.proto import Argument, NetDef, OpDef, TensorProto
from blobflow.proto.errors import NetError, within
from blobflow.proto.io import TEXT_SUFFIXES, load_net
from blobflow.proto.limits import check_operator_count
from blobflow.proto.tensors import MAX_RANK
from blobflow.proto.wire import Span, spans
from blobflow.runtime.ir.values import Array

_LARGE_FILE = 1 << 20
_LARGE_OPERATOR = 1 << 12
_FLOATS_AT_ONCE = 1 << 16
_VALUES = Argument(name="values").SerializeToString()
_FLOAT_TAG = Argument(floats=[0]).SerializeToString()[0]
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])  # `floats` is not packed


def read_init_net(path: Path) -> tuple[NetDef, dict[str, Array]]:
    """Returns the net, and the large weights that were read directly into arrays.

    Each such weight's fill is replaced by an Alias of its key in the dict.
    """
    try:
        if path.suffix.lower() not in TEXT_SUFFIXES and os.path.getsize(path) >= _LARGE_FILE:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, within(path):
                return _in_pieces(file, data)
    except (OSError, DecodeError):
        pass  # the file is text, or load_net will report what is wrong
    return load_own_net(path), {}


def load_own_net(path: Path) -> NetDef:
    """Loads a model's net. If the file links out of its folder, as in a download cache, errors do not quote it."""
    try:
        return load_net(path)
    except NetError:
        if path.resolve().parent == path.parent.resolve():
            raise
    raise NetError(f"{path} is a link to {path.resolve()}, which is not a valid net", "load_net on it says why")


def _in_pieces(file: BinaryIO, data: mmap.mmap) -> tuple[NetDef, dict[str, Array]]:
    """Parses an init net one field at a time.

    The mapping `data` is used only to locate fields, and payloads are read from `file`, because every mapped page that
    is touched counts as resident memory.
    """
    net = NetDef()
    weights: dict[str, Array] = {}
    for span in spans(data, 0, len(data)):
        is_large = span.number == NetDef.OP_FIELD_NUMBER and span.sized and span.stop - span.payload > _LARGE_OPERATOR
        if is_large and (fill := _float_fill(file, data, span)):
            name = f"!!WEIGHT_{len(weights)}"
            output, weights[name] = fill
            net.op.add(type="Alias", input=[name], output=[output])
        else:
            net.MergeFromString(_read(file, span.start, span.stop))
        check_operator_count(len(net.op))
        data.madvise(mmap.MADV_DONTNEED)
    if not net.op or len(unknown_fields.UnknownFieldSet(net)) or not all(op.type for op in net.op):
        raise DecodeError("not a plain binary net")
    return net, weights


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _float_fill(file: BinaryIO, data: mmap.mmap, span: Span) -> tuple[str, Array] | None:
    """Returns the output name and value of a well-formed float GivenTensorFill, or None for any other operator."""
    values = max(spans(data, span.payload, span.stop), key=lambda field: field.stop - field.start)
    first = values.payload + len(_VALUES)
    count, odd_bytes = divmod(values.stop - first, _TAGGED_FLOAT.itemsize)
    if values.number != OpDef.ARG_FIELD_NUMBER or data[values.payload : first] != _VALUES or odd_bytes or count < 1:
        return None
    op = OpDef.FromString(_read(file, span.payload, values.start) + _read(file, values.stop, span.stop))
    others = [argument for argument in op.arg if argument != Argument(name="dtype", i=TensorProto.FLOAT)]
    shape = list(others[0].ints) if others else []
    if op.type != "GivenTensorFill" or op.input or len(op.output) != 1 or not 0 < len(shape) <= MAX_RANK:
        return None
    if others != [Argument(name="shape", ints=shape)] or min(shape) < 1 or math.prod(shape) != count:
        return None
    weight = np.empty(count, np.float32)
    for at in range(0, count, _FLOATS_AT_ONCE):
        part = weight[at : at + _FLOATS_AT_ONCE]
        start = first + at * _TAGGED_FLOAT.itemsize
        tagged = np.frombuffer(_read(file, start, start + len(part) * _TAGGED_FLOAT.itemsize), _TAGGED_FLOAT)
        if (tagged["tag"] != _FLOAT_TAG).any():
            return None
        part[:] = tagged["value"]
    return op.output[0], weight.reshape(shape)
