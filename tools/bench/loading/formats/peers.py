"""The peers of `blobflow bench formats`. Each returns the CPU seconds of an epoch, with one worker."""

import gzip
import io
import struct
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import blobflow as bf
from blobflow.proto import CaffeDatum
from blobflow.proto.example_pb2 import Example, Feature
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import cpu_seconds, imported, require
from blobflow.tools.bench.nets.architectures import operator

BATCH, CROP = 100, 56

# A peer takes the seconds to spend and a function that times a net in Caffe2.
Peer: TypeAlias = Callable[[float, Callable[..., float]], float]


def _batches(records: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (records[i : i + BATCH] for i in range(0, len(records), BATCH))


def _values(tensor: Any) -> Array:
    name, values = tensor.ListFields()[-1] if tensor.data_type != tensor.BYTE else (None, tensor.byte_data)
    return np.frombuffer(values, np.uint8) if name is None else np.array(values, object if tensor.string_data else None)


def protobuf(records: Sequence[bytes], seconds: float, _: object) -> float:
    """Times the protobuf library alone, on records that are in memory."""

    def batch(part: Sequence[bytes]) -> list[Array]:
        rows = [list(map(_values, bf.TensorProtos.FromString(record).protos)) for record in part]
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    return cpu_seconds(lambda: list(map(batch, _batches(records[: len(records) // 10]))), seconds) * 10


def float_datums(path: Path, seconds: float, _: object) -> float:
    import lmdb

    with lmdb.open(str(path), readonly=True, lock=False) as db, db.begin() as reading:
        return cpu_seconds(
            lambda: [np.array(CaffeDatum.FromString(v).float_data) for _, v in reading.cursor()], seconds
        )


def examples(path: Path, seconds: float, _: object) -> float:
    """Times the protobuf library on a TFRecord, without verifying checksums."""

    def epoch() -> None:
        data = path.read_bytes()
        file = io.BytesIO(gzip.decompress(data) if data.startswith(b"\x1f\x8b\x08") else data)
        while head := file.read(12):
            for entry in Example.FromString(file.read(struct.unpack("<QI", head)[0] + 4)[:-4]).features.entry:
                np.array(Feature.FromString(entry.feature).ListFields()[0][1].value)

    return cpu_seconds(epoch, seconds)


def members(path: Path, seconds: float, _: object) -> float:
    def epoch() -> None:
        archive: Any
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                archive.extractfile(member).read()

    return cpu_seconds(epoch, seconds)


def numpy(arrays: Callable[[], dict[str, Array]], seconds: float, _: object) -> float:
    def epoch() -> None:
        columns = list(arrays().values())
        for ids in _batches(np.random.default_rng(0).permutation(len(columns[0]))):  # type: ignore[arg-type]
            [column[ids] for column in columns]

    return cpu_seconds(epoch, seconds)


def loader(samples: Any, seconds: float, _: object) -> float:
    torch = imported("torch", "PyTorch")
    torch.set_num_threads(1)
    batches = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
    return cpu_seconds(lambda: sum(1 for _ in batches), seconds)


def caffe2(count: int, path: Path, seconds: float, time: Callable[..., float]) -> float:
    """Times Caffe2's reader, which does not shuffle."""
    opening = operator("CreateDB", [], ["db"], db=str(path), db_type="minidb")
    net = bf.NetDef(op=[opening, operator("TensorProtosDBInput", ["db"], ["x", "y"], batch_size=BATCH)])
    return time(net, {}, {}, seconds) * count / BATCH


def dali(count: int, reader: str, *rest: Any, **arguments: Any) -> float:
    """Times the DALI reader named `reader`. `rest` may start with how to process the images."""
    require("nvidia.dali", "DALI")
    from nvidia.dali import Pipeline, fn

    image, seconds, batch = rest[0] if len(rest) > 2 else None, rest[-2], min(BATCH, count)
    # No prefetch thread: its CPU time could not be told from the next measurement's.
    pipeline = Pipeline(batch, 1, None, exec_pipelined=False, exec_async=False, exec_dynamic=False)
    with pipeline:
        read = getattr(fn.readers, reader)(random_shuffle=True, initial_fill=batch, **arguments)
        x, label = read.values() if isinstance(read, dict) else read
        x = fn.decoders.image(x) if image else x
        if image == "eval":
            x = fn.crop_mirror_normalize(fn.resize(x, resize_shorter=CROP * 256 // 224), crop=(CROP, CROP), std=[58.0])
        pipeline.set_outputs(x, label)
    return cpu_seconds(lambda: [pipeline.run() for _ in range(count // batch)], seconds)


def dali_examples(count: int, path: Path, kind: str, image: str | None, seconds: float, _: object) -> float:
    require("nvidia.dali", "DALI")
    from nvidia.dali import tfrecord

    numbers = tfrecord.VarLenFeature(*((tfrecord.float32, 0.0) if kind == "floats" else (tfrecord.int64, 0)))
    features = {
        "image": tfrecord.FixedLenFeature((), tfrecord.string, "") if image else numbers,
        "label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    index = str(path.with_suffix(".idx"))
    return dali(count, "tfrecord", image, seconds, None, path=str(path), index_path=index, features=features)


def tf_data(path: Path, form: str, seconds: float, _: object) -> float:
    tf = imported("tensorflow", "TensorFlow")
    dtype = tf.float32 if "floats" in form else tf.int64 if "integers" in form else tf.string
    features = {"image": tf.io.RaggedFeature(dtype), "label": tf.io.FixedLenFeature((), tf.int64)}
    data = tf.data.TFRecordDataset(str(path), "GZIP" * ("gzip" in form)).shuffle(BATCH).batch(BATCH)
    data = data.map(lambda records: tf.io.parse_example(records, features)["image"].values)
    data = data.unbatch().map(tf.io.decode_jpeg) if form == "JPEG" else data
    return cpu_seconds(lambda: sum(1 for _ in data.as_numpy_iterator()), seconds)
