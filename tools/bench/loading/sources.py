"""S5, which is S1 as a TFRecord with its checksums verified, and the speed of the other sources."""

import io
import struct
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.proto.example_pb2 import Example, Feature
from blobflow.runtime.ir.values import Array
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import BATCH, MEAN, RECORDS, STD, Images
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    WrongResult,
    against,
    best_of,
    imported,
    isolated,
    rate,
    require,
    trials_of,
)
from blobflow.tools.bench.loading.databases.streaming import NET, SMALL, dali_rate, data_loader

DECLARATION = f"""
var {{ name: "reader"  kind: READER
      field {{ name: "image"  dtype: UINT8  dims: {list(SMALL)} }}  field {{ name: "label"  dtype: INT32 }} }}
""".encode()
SHUFFLE_BUFFER = 1024  # of the peers that have no random access; it is DALI's default


def s5(settings: Settings) -> Iterator[Figure]:
    images = Images(settings.folder / "images.tfrecord", max(BATCH, int(100_000 * settings.scale)), SMALL)
    write_tfrecord(
        images.path,
        ({"image": bytes_feature(images.pixels(i).tobytes()), "label": int_feature([i])} for i in range(images.count)),
    )
    seconds, threads = settings.seconds, (1, default_threads())
    dali = trials_of(_dali, images, threads, "threads, no checksums", seconds)
    tf_data = trials_of(_tf_data, images, threads, "parallel calls", seconds)
    peers = [best_of("S5", "DALI", RECORDS, dali), best_of("S5", "tf.data", RECORDS, tf_data)]
    ours = Figure("S5", "bf.stream on the CPU", isolated(_stream, images, seconds), RECORDS)
    yield from (*peers, ours, against(ours, peers, 10))


def sources(settings: Settings) -> Iterator[Figure]:
    """Times each source, shuffled, unconverted and in batches of 256. Record i has the label i."""
    count, seconds = max(BATCH, int(50_000 * settings.scale)), settings.seconds
    text, tar = settings.folder / "text.tfrecord", settings.folder / "samples.tar"
    write_tfrecord(text, sentences(count))
    write_tar(tar, Images(tar, count, SMALL))
    workers, threads = (0, default_threads()), (1, default_threads())
    tf_text = trials_of(_tf_text, text, threads, "parallel calls", seconds)
    by_batch, by_sample = (trials_of(peer, count, workers, "workers", seconds) for peer in (_batched_loader, _loader))
    for what, source, name, trials in [
        ("a TFRecord of text and ragged tokens", partial(str, text), "tf.data", tf_text),
        ("a dict of arrays", partial(_arrays, count), "DataLoader", by_batch),
        ("a tar of npy and cls", partial(str, tar), "DALI", trials_of(_dali_tar, tar, threads, "threads", seconds)),
        ("an object with __getitem__", partial(Samples, count), "DataLoader", by_sample),
    ]:
        peer = best_of("sources", f"{what}: {name}", RECORDS, trials)
        ours = Figure("sources", f"{what}: bf.stream", isolated(_plain, source, count, seconds), RECORDS)
        yield from (peer, ours, against(ours, [peer], None))


def bytes_feature(value: bytes) -> Feature:
    return Feature(bytes_list=Feature.BytesList(value=[value]))


def int_feature(values: Iterable[int]) -> Feature:
    return Feature(int64_list=Feature.Int64List(value=values))


def sentences(count: int) -> Iterator[dict[str, Feature]]:
    rng = np.random.default_rng(0)
    for i in range(count):
        tokens = rng.integers(0, 30_000, rng.integers(4, 64)).tolist()
        yield {
            "label": int_feature([i]),
            "text": bytes_feature(" ".join(map(str, tokens)).encode()),
            "tokens": int_feature(tokens),
        }


def write_tfrecord(path: Path, examples: Iterable[dict[str, Feature]]) -> None:
    """Writes a TFRecord of Examples, and beside it the index file that DALI needs."""
    import numba

    from blobflow.readers.io.crc_kernels import masked_crc

    crc = numba.njit(lambda address, size: masked_crc(address, size))

    def checked(data: bytes) -> bytes:
        return data + struct.pack("<I", crc(np.frombuffer(data, np.uint8).ctypes.data, len(data)))

    with open(path, "wb") as file, open(path.with_suffix(".idx"), "w") as index:
        for features in examples:
            entries = [Example.Entry(key=k.encode(), feature=f.SerializeToString()) for k, f in features.items()]
            payload = Example(features=Example.Features(entry=entries)).SerializeToString()
            print(file.tell(), len(payload) + 16, file=index)
            file.write(checked(struct.pack("<Q", len(payload))) + checked(payload))


def write_tar(path: Path, images: Images) -> None:
    write_samples(path, "npy", (as_npy(images.pixels(i)) for i in range(images.count)), "08")


def write_samples(path: Path, extension: str, files: Iterable[bytes], digits: str = "") -> None:
    """Writes a tar in which sample i is a file and the label i. `digits` is the format of i in their names."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for i, file in enumerate(files):
            add_sample(archive, f"{i:{digits}}", {"cls": b"%d" % i, extension: file})


def add_sample(archive: tarfile.TarFile, key: str, files: dict[str, bytes]) -> None:
    for suffix, data in files.items():
        member = tarfile.TarInfo(f"{key}.{suffix}")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))


def as_npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _arrays(count: int) -> dict[str, Array]:
    return {"image": np.random.default_rng(0).integers(0, 256, (count, *SMALL), np.uint8), "label": np.arange(count)}


class Samples:
    def __init__(self, count: int) -> None:
        self._images = _arrays(count)["image"]

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, i: int) -> dict[str, Any]:
        return {"image": self._images[i], "label": i}


def checked_rate(epoch: Callable[[], Iterable[Any]], count: int | None, seconds: float) -> float:
    """Checks an epoch's labels and returns the records/s. `epoch()` yields the labels of each batch."""
    order = np.concatenate([np.asarray(labels).reshape(-1) for labels in epoch()])
    if (np.diff(order) == 1).all() or not np.array_equal(np.sort(order), np.arange(count or len(order))):
        raise WrongResult("the epoch is not a shuffle of the records")
    return rate(lambda: sum(map(len, epoch())), seconds)


def _plain(source: Callable[[], Any], count: int, seconds: float) -> float:
    with bf.stream(source(), batch_size=BATCH, shuffle=True, shard=None) as stream:
        return checked_rate(lambda: (b["cls"] if "cls" in b else b["label"] for b in stream), count, seconds)


def _stream(images: Images, seconds: float) -> float:
    with bf.stream(DECLARATION + NET, db=images.path, shard=None) as stream:
        images.check((batch["x"], batch["label"]) for batch in stream)
        return rate(lambda: sum(len(batch["label"]) for batch in stream), seconds)


def _dali(images: Images, threads: int, seconds: float) -> float:
    require("nvidia.dali", "DALI")
    from nvidia.dali import Pipeline, fn, tfrecord, types

    features = {
        "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
        "label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    pipeline = Pipeline(batch_size=BATCH, num_threads=threads, device_id=None, prefetch_queue_depth=4, seed=0)
    with pipeline:
        index = str(images.path.with_suffix(".idx"))
        record = fn.readers.tfrecord(path=str(images.path), index_path=index, features=features, random_shuffle=True)
        pixels = fn.reshape(record["image"], shape=images.shape)
        pipeline.set_outputs((pixels - types.Constant(MEAN)) * types.Constant(1 / STD), record["label"])
    return dali_rate(pipeline, images, seconds)


def _dali_tar(path: Path, threads: int, seconds: float) -> float:
    """Times DALI's WebDataset reader, which returns the members' bytes undecoded."""
    require("nvidia.dali", "DALI")
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=BATCH, num_threads=threads, device_id=None, prefetch_queue_depth=4, seed=0)
    with pipeline:
        pipeline.set_outputs(*fn.readers.webdataset(paths=str(path), ext=["cls", "npy"], random_shuffle=True))
    pipeline.build()
    if not np.asarray(pipeline.run()[0][0]).tobytes().isdigit():
        raise WrongResult("DALI's label is not a number")
    return rate(lambda: sum(len(pipeline.run()[0]) for _ in range(16)), seconds)


def _examples(path: Path, calls: int, parse: Callable[[Any, Any], Any]) -> Any:
    """Returns a tf.data pipeline that parses a batch at a time, which is its fast path."""
    tf = imported("tensorflow", "TensorFlow")
    batches = tf.data.TFRecordDataset(str(path), buffer_size=1 << 22).shuffle(SHUFFLE_BUFFER, seed=0).batch(BATCH)
    return batches.map(lambda records: parse(tf, records), num_parallel_calls=calls).prefetch(4)


def _tf_data(images: Images, calls: int, seconds: float) -> float:
    def parse(tf: Any, records: Any) -> Any:
        features = {"image": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}
        record = tf.io.parse_example(records, features)
        pixels = tf.reshape(tf.io.decode_raw(record["image"], tf.uint8), (-1, *images.shape))
        return (tf.cast(pixels, tf.float32) - MEAN) * (1 / STD), record["label"]

    data = _examples(images.path, calls, parse)
    images.check(data.as_numpy_iterator())
    return rate(lambda: sum(len(labels) for _, labels in data.as_numpy_iterator()), seconds)


def _tf_text(path: Path, calls: int, seconds: float) -> float:
    def parse(tf: Any, records: Any) -> Any:
        features = {
            "label": tf.io.FixedLenFeature((), tf.int64),
            "text": tf.io.FixedLenFeature((), tf.string),
            "tokens": tf.io.RaggedFeature(tf.int64),
        }
        record = tf.io.parse_example(records, features)
        return record["label"], record["text"], record["tokens"].values, record["tokens"].row_splits

    data = _examples(path, calls, parse)
    return checked_rate(lambda: (batch[0] for batch in data.as_numpy_iterator()), None, seconds)


def _loader(count: int, workers: int, seconds: float) -> float:
    loader = data_loader(Samples(count), BATCH, workers, shuffle=True)
    return checked_rate(lambda: (batch["label"] for batch in loader), count, seconds)


def _batched_loader(count: int, workers: int, seconds: float) -> float:
    """Times a TensorDataset, which takes a whole batch's indices at once."""
    torch = imported("torch", "PyTorch")
    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, _arrays(count).values()))
    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(data), BATCH, drop_last=False)
    loader = data_loader(data, None, workers, sampler=sampler)
    return checked_rate(lambda: (labels for _, labels in loader), count, seconds)
