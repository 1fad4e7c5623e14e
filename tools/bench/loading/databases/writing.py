"""Writing a database of small images, beside the usual loop over the lmdb and protobuf packages."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.datasets import BATCH, RECORDS, Images
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, isolated, rate

Write = Callable[[Path, Array, Array], None]


def writing(settings: Settings) -> Iterator[Figure]:
    for shape, count in (((1, 28, 28), 200_000), ((3, 32, 32), 50_000)):
        images = Images(settings.folder / "written", max(BATCH, int(count * settings.scale)), shape)
        yield (peer := _measured("lmdb and protobuf", _plain, images, ".lmdb", settings))
        for what, write in (("add", _by_record), ("add_batch", _by_batch)):
            ours = _measured(f"Writer.{what}, LMDB", write, images, ".lmdb", settings)
            yield from (ours, against(ours, [peer], None))
        yield _measured("Writer.add_batch, minidb", _by_batch, images, ".minidb", settings)


def _measured(what: str, write: Write, images: Images, suffix: str, settings: Settings) -> Figure:
    value = isolated(_rate, write, images, suffix, settings.seconds)
    return Figure("WRITING", f"{what}, {np.prod(images.shape):,} bytes", value, RECORDS)


def _rate(write: Write, images: Images, suffix: str, seconds: float) -> float:
    """Returns the records/s of `write`. Each timed pass ends with the database on the disk."""
    pixels, labels = map(np.ascontiguousarray, images.arrays().values())
    path = images.path / f"db{suffix}"

    def one_pass() -> int:
        shutil.rmtree(images.path, ignore_errors=True)
        images.path.mkdir()
        write(path, pixels, labels)
        return images.count

    one_pass()
    with bf.stream(path, batch_size=images.count, shard=None) as stream:
        if not all(map(np.array_equal, next(iter(stream)).values(), (pixels, labels))):
            raise WrongResult("the database does not hold the records that were written")
    return rate(one_pass, seconds)


def _plain(path: Path, pixels: Array, labels: Array) -> None:
    import lmdb

    with lmdb.open(str(path), map_size=1 << 36) as env, env.begin(write=True) as transaction:
        for i, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True)):
            record = bf.TensorProtos()
            record.protos.add(data_type=bf.TensorProto.BYTE, dims=image.shape, byte_data=image.tobytes())
            record.protos.add(data_type=bf.TensorProto.INT32, int32_data=[label])
            transaction.put(b"%08d" % i, record.SerializeToString(), append=True)


def _by_record(path: Path, pixels: Array, labels: Array) -> None:
    with bf.Writer(path) as writer:
        for image, label in zip(pixels, labels, strict=True):
            writer.add({"image": image, "label": label})


def _by_batch(path: Path, pixels: Array, labels: Array) -> None:
    with bf.Writer(path) as writer:
        for first in range(0, len(labels), BATCH):
            writer.add_batch({"image": pixels[first : first + BATCH], "label": labels[first : first + BATCH]})
