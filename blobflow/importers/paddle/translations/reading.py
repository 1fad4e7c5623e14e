"""Rules for `read` and the readers.

A chain of readers is only recorded until a `read` uses it, because the `read` names its fields.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.importers.paddle.rules import rule
from blobflow.importers.paddle.variables import READER, dtype_for, tensor_spec
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto import VarDef
from blobflow.proto.errors import NetError, counted
from blobflow.runtime.ir.spec import Field, Spec
from blobflow.runtime.op.declarations import field_def

_CAPACITY = 64  # in records. Programs do not store it, since Paddle's queues are made from Python.


@dataclass(frozen=True)
class _OnQueue:
    name: str
    queue: str
    fields: Sequence[tuple[Spec, bool]]  # each with whether Paddle checks it


@dataclass(frozen=True)
class _Wrapping:
    name: str
    source: "_OnQueue | _Wrapping"
    kind: str
    arguments: dict[str, Any]


def _declared_fields(net: NetWriter, name: str) -> list[Spec]:
    if name not in net.variables or net.variables[name].type.type != READER:
        raise NetError(f'"{name}" is not declared as a READER')
    return list(map(tensor_spec, net.variables[name].type.reader.lod_tensor))


def _described(net: NetWriter, name: str) -> _OnQueue | _Wrapping:
    """Returns a reader's description. One that another program makes, such as the startup program, gets a queue."""
    if name not in net.readers:
        fields = [(spec, False) for spec in _declared_fields(net, name)]
        net.readers[name] = _OnQueue(name, net.fresh(f"{name}_queue"), fields)
    described: _OnQueue | _Wrapping = net.readers[name]
    return described


@rule(ignores="use_data_config device_index device_count")
def create_py_reader(
    net: NetWriter,
    blocking_queue: str,
    Out: str,
    *,
    shape_concat: Sequence[int] = (),
    ranks: Sequence[int] = (),
    dtypes: Sequence[int] = (),
    lod_levels: Sequence[int] = (),
    need_check_feed: Sequence[int] = (),
) -> None:
    specs = _declared_fields(net, Out) if Out in net.variables else []
    if ranks and (dtypes or not specs):
        if not (len(ranks) == len(dtypes) == len(lod_levels) and sum(ranks) == len(shape_concat) and min(ranks) >= 0):
            raise NetError("its shape_concat, ranks, dtypes and lod_levels do not describe the same fields")
        spans = itertools.pairwise(itertools.accumulate(ranks, initial=0))
        specs = [
            Spec(tuple(shape_concat[start:stop]), dtype_for(dtype), lod_level=level)
            for (start, stop), dtype, level in zip(spans, dtypes, lod_levels, strict=True)
        ]
    checked = itertools.chain(map(bool, need_check_feed), itertools.repeat(False))
    net.readers[Out] = _OnQueue(Out, blocking_queue, list(zip(specs, checked, strict=False)))


@rule(ignores="place")
def create_double_buffer_reader(net: NetWriter, UnderlyingReader: str, Out: str) -> None:
    """Passes the reader through. The producer already works ahead, and Read delivers to the net's device."""
    net.readers[Out] = _described(net, UnderlyingReader)


def _wrap(net: NetWriter, source: str, name: str, kind: str, attribute: str, **arguments: int) -> None:
    if min(arguments.values()) < 1:
        raise NetError(f"{attribute} must be at least 1, not {min(arguments.values())}")
    net.readers[name] = _Wrapping(name, _described(net, source), kind, arguments)


@rule()
def create_batch_reader(net: NetWriter, UnderlyingReader: str, Out: str, *, batch_size: int) -> None:
    _wrap(net, UnderlyingReader, Out, "CreateJoiningReader", "batch_size", batch_size=batch_size)


@rule()
def create_shuffle_reader(net: NetWriter, UnderlyingReader: str, Out: str, *, buffer_size: int) -> None:
    _wrap(net, UnderlyingReader, Out, "CreateShufflingReader", "buffer_size", buffer_size=buffer_size)


@rule()
def create_multi_pass_reader(net: NetWriter, UnderlyingReader: str, Out: str, *, pass_num: int) -> None:
    _wrap(net, UnderlyingReader, Out, "CreateRepeatingReader", "pass_num", passes=pass_num)


@rule(ignores="infer_out drop_last")
def read(net: NetWriter, Reader: str, Out: list[str], *, throw_eof_exp: bool = True) -> None:
    chain, reader = [], _described(net, Reader)
    while isinstance(reader, _Wrapping):
        chain.append(reader)
        reader = reader.source
    if len(Out) != len(reader.fields) or not Out:
        raise NetError(f"it has {counted(len(Out), 'output')}, but its reader has {len(reader.fields)} fields")
    if reader.name not in net.specs:
        _write_reader(net, reader, Out, any(link.kind == "CreateJoiningReader" for link in chain))
    for link in reversed(chain):
        if link.name not in net.specs:
            net.op(link.kind, [link.source.name], link.name, **link.arguments)
    net.ops("Read", [(chain[0] if chain else reader).name], Out, throw_eof_exp=None if throw_eof_exp else False)


def _write_reader(net: NetWriter, reader: _OnQueue, names: Sequence[str], joined: bool) -> None:
    fields = []
    for name, (spec, checked) in zip(names, reader.fields, strict=True):
        # The rows of a LoD field have one shape, and the first size of joined records is that of the whole.
        dims: Any = spec.shape if checked or spec.lod_level else (None,) * len(spec.shape)
        free = max(spec.lod_level, joined and bool(dims))
        fields.append(Field(name, spec.dtype, (None,) * free + dims[bool(free) :], lod_level=spec.lod_level))
    net.net.var.add(name=reader.name, kind=VarDef.READER, field=map(field_def, fields))
    if reader.queue not in net.specs:
        net.op("CreateBlobsQueue", [], reader.queue, capacity=_CAPACITY, num_blobs=len(names), field_names=names)
    net.op("CreateReader", [reader.queue], reader.name, batch_size=0)
