"""Targets for saved weights, workspaces and readers' states."""

import contextlib
import copy
import functools
import io
import itertools
import json
import math
import struct

import numpy as np

import blobflow as bf
from blobflow.importers.paddle.variables import dtype_for
from blobflow.operators.data.saved.checkpoint import STATE
from blobflow.operators.data.saved.writing import Encoding, save_blobs
from blobflow.proto.paddle_pb2 import TensorDesc
from blobflow.proto.saved_pb2 import BlobProto, WorkspaceProto
from blobflow.proto.tensors import DTYPES, elements_of
from blobflow.readers.formats.databases.checkpoint_checksums import with_checksums
from blobflow.runtime.ir.values import LoDTensor, TensorList
from support import conformance
from support.databases import declare, reading, write
from support.nets import net, op
from support.paddle import Program

from .choices import little, spoil_bytes, spoil_json, spoil_list, spoil_message
from .files import minidb_record, minidb_records, written
from .guards import refusal
from .records import any_array, any_shape

_PADDLE_TYPES = [0, 1, 2, 3, 4, 5, 5, 5, 6, 20, 21]


def _paddle_parts(rng):
    """A weight, as the pieces that its file is made of."""
    data_type, shape = rng.choice(_PADDLE_TYPES), any_shape(rng)
    array = any_array(rng, dtype_for(data_type), shape)
    levels = rng.choice([[], [], [[0, len(array)]], [[0, 2], [0, 0, len(array)]]]) if shape else []
    described = TensorDesc(data_type=data_type, dims=shape).SerializeToString()
    if rng.one_in(3):
        described = rng.several(spoil_message, described)
    lod = [part for level in levels for part in (little(8 * len(level), 8), np.int64(level).tobytes())]
    return [bytes(4), little(len(levels), 8), *lod, bytes(4), little(len(described), 4), described, array.tobytes()]


def _paddle_weight(file):
    def take(size):
        assert 0 <= size <= len(file.getbuffer()) - file.tell()
        return file.read(size)

    version, levels = struct.unpack("<IQ", take(12))
    lod = [np.frombuffer(take(*struct.unpack("<Q", take(8))), np.int64).tolist() for _ in range(levels)]
    inner_version, size = struct.unpack("<Ii", take(8))
    described = TensorDesc.FromString(take(size))
    assert version == inner_version == 0 and described.HasField("data_type")
    dtype, dims = dtype_for(described.data_type), tuple(described.dims)
    return dtype, dims, take(math.prod(dims) * dtype.itemsize), lod


def _plain(value):
    array, lod = (value.data, [x.tolist() for x in value.lod]) if isinstance(value, LoDTensor) else (value, [])
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes(), lod


def fuzz_pdiparams(rng, folder):
    from blobflow.importers.paddle.finding import PaddleFiles
    from blobflow.importers.paddle.weights import read_weights

    def spoil(rng, part):
        old = int.from_bytes(part[:8], "little")
        return little(rng.number(old), len(part)) if len(part) in (4, 8) else spoil_bytes(rng, part)

    names = "abc"[: rng.randint(1, 3)]
    parts = [part for _ in names for part in _paddle_parts(rng)]
    data = b"".join(parts if rng.one_in(3) else rng.several(lambda rng, items: spoil_list(rng, items, spoil), parts))
    written(folder / "model.pdiparams", data)
    with refusal("model.pdiparams"):
        weights, file = read_weights(PaddleFiles(folder / "model.pdmodel"), dict.fromkeys(names)), io.BytesIO(data)
        assert [_plain(weights[name]) for name in names] == [_paddle_weight(file) for _ in names]
        assert not file.read()
    if rng.one_in(16):  # the whole way, with a program that declares the weight
        program = Program().feed("x", [-1, 3]).weight("w", np.ones((3, 2), "f")).op("mul", "X=x Y=w", "Out=y")
        path = program.save(folder, "y") / "model.pdiparams"
        written(path, spoil_bytes(rng, path.read_bytes()))
        with refusal("model.pdiparams"), np.errstate(all="ignore"):
            assert bf.load(folder / "model.pdmodel").run({"x": np.ones((1, 3), "f")})["y"].shape == (1, 2)


def _unsealed(value):
    blob = BlobProto.FromString(value)
    for name in ("format_version", "record", "last_record", "checksum"):
        blob.ClearField(name)
    return blob.SerializeToString()


def _file_of(records):
    return b"".join(minidb_record(*record) for record in records)


def _spoil_record(rng, record):
    key, value = record
    return (spoil_bytes(rng, key), value) if rng.one_in(8) else (key, spoil_message(rng, value))


_LOAD = net(op("Load", db="saved.minidb", db_type="minidb", load_all=1))


@functools.cache
def _saved_blobs(folder, variant):
    """Files that Caffe2 wrote, and then ours, with each kind of value."""
    recorded = sorted(conformance.DATA.glob("data/*/s[at]*ed.minidb"))
    if variant < len(recorded):
        return recorded[variant].read_bytes()
    dtype = list(DTYPES.values())[variant % len(DTYPES)]
    array = np.array([b"a", b"", b"bc", b"d"], object) if dtype.hasobject else np.arange(4).astype(dtype)
    blobs = {"a": array.reshape(2, 2), "text": b"x", "lod": LoDTensor.checked(array, [[0, 1, 4]])}
    blobs["list"] = TensorList.of([array[:1], array[1:]])
    save_blobs(folder / "seed", "minidb", blobs, lambda name: Encoding(3, bfloat16=name == "a"))
    return (folder / "seed").read_bytes()


def _assert_holds(ws, records):
    """Each chunk of a tensor, as the protobuf library reads it, is where it says."""
    for key, value in records:
        blob, name = BlobProto.FromString(value), key.decode(errors="backslashreplace")
        if blob.type == "std::string":
            assert ws.blobs[name] == blob.content
        elif blob.type == "Tensor":
            stem, _, number = name.rpartition("#%")
            held = ws.blobs[stem if stem != name and number.isascii() and number.isdigit() and "#%" in name else name]
            held, elements = held if isinstance(held, np.ndarray) else held.data, elements_of(blob.tensor)
            part = held.reshape(-1)[blob.tensor.segment.begin :][: len(elements)]
            assert held.shape == tuple(blob.tensor.dims) and _plain(part) == _plain(elements)


def _load(rng, folder):
    whole = _saved_blobs(folder, rng.randrange(24))
    records = minidb_records(whole)[0]
    checksummed = BlobProto.FromString(records[0][1]).HasField("checksum") and rng.one_in(3)
    if checksummed and rng.one_in(2):
        data = rng.several(spoil_bytes, whole)
    else:
        plain = records if checksummed else [(key, _unsealed(value)) for key, value in records]
        data = _file_of(rng.several(lambda rng, items: spoil_list(rng, items, _spoil_record), plain))
    written(folder / "saved.minidb", data)
    with bf.Workspace(root=folder) as ws, refusal("saved.minidb"):
        ws.run(_LOAD)
        found = minidb_records(data)[0]
        assert not checksummed or sorted(found) == sorted(records), "damage to what blobflow wrote must show"
        _assert_holds(ws, found)


_STEPS = [
    reading("data", shuffle=1, batch_size=4, epochs=2, var=declare('name: "x"', 'name: "label" dtype: INT32')),
    net(op("TensorProtosDBInput", "direct", "x label", batch_size=3), op("UniformFill", "", "noise", shape=[2])),
    net(op("CountUp", "counter", "label"), op("Add", "w w", "w")),
]
_SET_UP = net(
    op("CreateDB", "", "direct", db="data", num_shards=2, shard_id=1),
    op("CreateCounter", "", "counter"),
    op("CreateMutex", "", "mutex"),
    op("CreateBlobsQueue", "", "queue", capacity=2),
    op("ConstantFill", "", "w", shape=[2]),
)


@functools.cache
def _data(folder):
    return write(folder / "data", 10)


@functools.cache
def _saved_workspace(folder):
    _data(folder)
    with bf.Workspace(root=folder, seed=1) as ws:
        for step in (_SET_UP, *_STEPS):
            ws.run(step)
        ws.save(folder / "seed")
    return [(key, _unsealed(value)) for key, value in minidb_records((folder / "seed").read_bytes())[0]]


def _spoil_state(rng, content):
    with contextlib.suppress(Exception):  # once spoilt, it may not parse
        state = WorkspaceProto.FromString(content)
        entry = rng.choice(state.handles)
        if entry.position and rng.one_in(2):
            entry.position = json.dumps(spoil_json(rng, json.loads(entry.position)))
            return state.SerializeToString()
    return spoil_message(rng, content)


def _restore(rng, folder):
    """The checksums are made anew, or nothing would get past them."""
    (_, first), *records = _saved_workspace(folder)
    state = BlobProto.FromString(first)
    state.content = rng.several(_spoil_state, state.content)
    records = [(STATE.encode(), state.SerializeToString()), *records]
    records = spoil_list(rng, records, _spoil_record) if rng.one_in(6) else records
    path = written(folder / "saved.minidb", _file_of(with_checksums(records)))
    with bf.Workspace(root=folder) as ws:
        if rng.one_in(3):
            ws.run(_SET_UP)
        before = dict(ws.blobs)
        with refusal("saved.minidb") as refused:
            ws.restore(path)
        if refused:
            assert ws.blobs.keys() == before.keys() and all(ws.blobs[name] is before[name] for name in before)
            return
        with refusal():
            ws.run(rng.choice(_STEPS))
        with refusal():
            ws.to_checkpoint()


@functools.cache
def _stream(folder):
    stream = bf.stream(_data(folder), shuffle=True, batch_size=4, epochs=2, prefetch=0)
    next(iter(stream))
    return stream, stream.state_dict()


def _resume(rng, folder):
    stream, sound = _stream(folder)
    stream.load_state_dict(sound)
    state = copy.deepcopy(sound)
    if rng.one_in(8):
        state = spoil_json(rng, state)
    else:
        state["readers"] = {name: rng.several(spoil_json, saved) for name, saved in state["readers"].items()}
    with refusal() as refused:
        stream.load_state_dict(state)
    assert not refused or stream.state_dict() == sound
    (reader,) = stream.state_dict()["readers"].values()
    labels = [label for batch in itertools.islice(stream, 99) for label in batch["field1"].tolist()]
    assert all(labels.count(label) <= 2 + len(reader["returned"]) for label in labels), "a record is repeated"


def fuzz_checkpoint(rng, folder):
    rng.choice([_load, _load, _restore, _restore, _resume])(rng, folder)
