"""The rows of `blobflow bench formats`: every source and form of record, with the peers that read the same."""

import gzip
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import blobflow as bf
from blobflow.proto import CaffeDatum
from blobflow.proto.example_pb2 import Feature
from blobflow.readers.formats.databases.lmdb_store import write_lmdb
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import imported
from blobflow.tools.bench.loading.formats import peers
from blobflow.tools.bench.loading.sources import as_npy, bytes_feature, int_feature, write_samples, write_tfrecord
from blobflow.tools.bench.photos import scene


class Sizes(NamedTuple):
    records: int
    values: int  # in a record
    images: int
    side: int


SIZES = {"small": Sizes(8000, 23, 1000, 20), "large": Sizes(200, 20_011, 16, 900)}


@dataclass(frozen=True)
class Case:
    """`source` is what `bf.stream` takes, with these `keywords`. A peer gives a function that reads an epoch."""

    source: Any
    records: int
    peers: Mapping[str, peers.Peer]
    keywords: dict[str, Any] = field(default_factory=dict)
    reopened: bool = False  # reopen the source for each epoch, since unpacking is part of the work


def cases(folder: Path, s: Sizes) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Yields each case's name, and a function that writes its data and returns the Case."""
    for form in _FORMS:
        yield f"minidb, {form}", partial(_tensors, folder / "a.minidb", form, s)
    for kind in ("lmdb", "leveldb"):
        yield f"{kind}, byte_data", partial(_tensors, folder / f"a.{kind}", "byte_data", s)
    yield "protodb", partial(_protodb, folder / "a.protodb", s)
    for form in ("data", "float_data", "JPEG"):
        yield f"Datums, {form}", partial(_datums, folder / "datums.lmdb", form, s)
    for form in ("floats", "integers", "ragged integers", "strings", "floats, gzip", "JPEG"):
        yield f"TFRecord, {form}", partial(_examples, folder / "a.tfrecord", form, s)
    for form in ("npy", "txt", "npy, gzip", "PNG", "JPEG"):
        yield f"tar, {form}", partial(_tar, folder / "a.tar", form, s)
    for form in ("npy", "npz", "compressed npz", "dict", "dict of strided arrays", "dict of lists", "object"):
        yield form, partial(_arrays, folder, form, s)
    for form in ("JPEG", "PNG", "WebP"):
        for image in ("decode", "eval"):
            yield f"folder of {form}, {image}", partial(_folder, folder / "images", form, image, s)


def _rows(s: Sizes, dtype: Any, ragged: bool = False) -> list[Array]:
    numbers = np.random.default_rng(0).integers(0, 30_000, s.records + s.values).astype(dtype)
    return [numbers[i : i + s.values - ragged * (i * 7 % s.values)] for i in range(s.records)]


def _words(row: Array) -> list[bytes]:
    return [b"w%d" % number for number in row[: len(row) // 4 + 1].tolist()]


def _images(s: Sizes, form: str) -> list[bytes]:
    pixels = scene().clip(0, 255).astype(np.uint8)
    files = [io.BytesIO() for _ in range(min(s.images, 2000 // s.side))]
    for i, file in enumerate(files):
        crop = pixels[i : i + s.side - i % 5, i : i + s.side]
        Image.fromarray(crop).save(file, form, quality=80 if form == "WebP" else 95)
    return [files[i % len(files)].getvalue() for i in range(s.images)]


# The dtype of a row, and the TensorProto that holds it.
_FORMS: dict[str, tuple[Any, Callable[[Array], dict[str, Any]]]] = {
    "byte_data": (np.uint8, lambda x: {"data_type": "BYTE", "byte_data": x.tobytes(), "dims": [1, 1, len(x)]}),
    "float_data": (np.float32, lambda x: {"data_type": "FLOAT", "float_data": x.tolist()}),
    "double_data": (np.float64, lambda x: {"data_type": "DOUBLE", "double_data": x.tolist()}),
    "int32_data": (np.int32, lambda x: {"data_type": "INT32", "int32_data": x.tolist()}),
    "uint8 in int32_data": (np.uint8, lambda x: {"data_type": "UINT8", "int32_data": x.tolist()}),
    "int64_data": (np.int64, lambda x: {"data_type": "INT64", "int64_data": (x**3 - 999).tolist()}),
    "string_data": (np.int32, lambda x: {"data_type": "STRING", "string_data": _words(x), "dims": [len(x) // 4 + 1]}),
    "ragged": (np.float32, lambda x: {"float_data": x.tolist()}),
    "LoD": (np.int64, lambda x: {"data_type": "INT64", "int64_data": x.tolist()}),
}


def _write(path: Path, records: Sequence[bytes]) -> None:
    keyed = [(b"%08d" % i, record) for i, record in enumerate(records)]
    if path.suffix != ".leveldb":
        return (write_lmdb if path.suffix == ".lmdb" else write_minidb)(path, keyed)
    with imported("plyvel", "plyvel").DB(str(path), create_if_missing=True) as db:
        for key, record in keyed:
            db.put(key, record)


def _tensors(path: Path, form: str, s: Sizes) -> Case:
    (dtype, payload), ragged = _FORMS[form], form in ("ragged", "LoD")
    tensors = [{"dims": [len(row)]} | payload(row) for row in _rows(s, dtype, ragged)]
    records = [
        bf.TensorProtos(protos=[tensor, {"data_type": "INT32", "int32_data": [i]}]).SerializeToString()
        for i, tensor in enumerate(tensors)
    ]
    _write(path, records)
    others = {"protobuf": partial(peers.protobuf, records)}
    if path.suffix == ".lmdb":
        others["DALI"] = partial(peers.dali, s.records, "caffe2", path=str(path))
    if path.suffix == ".minidb" and not ragged:
        others["Caffe2"] = partial(peers.caffe2, s.records, path)
    first = {"name": "field0"} | ({"dims": [-1], "lod_level": int(form == "LoD")} if ragged else {})
    return Case(path, s.records, others, {"fields": [first, "field1"] if ragged else None})


def _protodb(path: Path, s: Sizes) -> Case:
    tensors = [{"dims": [s.values], "float_data": row.tolist()} for row in _rows(s, np.float32)]
    records = [bf.TensorProtos(protos=[tensor]).SerializeToString() for tensor in tensors]
    path.write_bytes(b"".join(records))
    return Case(path, s.records, {"protobuf": partial(peers.protobuf, records)}, {"db_type": "protodb"})


def _datums(path: Path, form: str, s: Sizes) -> Case:
    rows, shape = _rows(s, np.uint8), {"channels": 1, "height": 1, "width": s.values}
    datums: list[dict[str, Any]] = (
        [{"data": file, "encoded": True} for file in _images(s, form)]
        if form == "JPEG"
        else [shape | {form: row.tobytes() if form == "data" else row.tolist()} for row in rows]
    )
    _write(path, [CaffeDatum(label=i, **datum).SerializeToString() for i, datum in enumerate(datums)])
    image = "decode" if form == "JPEG" else None
    dali = partial(peers.dali, len(datums), "caffe", image, path=str(path))
    others = {"protobuf": partial(peers.float_datums, path)} if form == "float_data" else {"DALI": dali}
    return Case(path, len(datums), others, {"image": image})


def _examples(path: Path, form: str, s: Sizes) -> Case:
    kind, rows = form.removesuffix(", gzip").split()[-1], _rows(s, np.int64, "ragged" in form)
    makers: dict[str, Callable[[Any], Feature]] = {
        "floats": lambda row: Feature(float_list=Feature.FloatList(value=row.tolist())),
        "integers": lambda row: int_feature(row.tolist()),
        "strings": lambda row: Feature(bytes_list=Feature.BytesList(value=_words(row))),
        "JPEG": bytes_feature,
    }
    values, image = (_images(s, kind), "decode") if kind == "JPEG" else (rows, None)
    write_tfrecord(path, ({"image": makers[kind](x), "label": int_feature([i])} for i, x in enumerate(values)))
    others = {"tf.data": partial(peers.tf_data, path, form), "protobuf": partial(peers.examples, path)}
    if "gzip" not in form and kind != "strings":
        others["DALI"] = partial(peers.dali_examples, len(values), path, kind, image)
    if image:
        del others["protobuf"]
    return Case(_packed(path, form), len(values), others, {"image": image}, "gzip" in form)


def _packed(path: Path, form: str) -> Path:
    if "gzip" in form:
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path


def _tar(path: Path, form: str, s: Sizes) -> Case:
    extension, image = form[:3].lower().replace("jpe", "jpg"), "decode" if form.isupper() else None
    rows = _rows(s._replace(records=s.records // 2), np.float32)
    files = _images(s, form) if image else [b" ".join(_words(x)) if form == "txt" else as_npy(x) for x in rows]
    write_samples(path, extension, files)
    dali = partial(peers.dali, len(files), "webdataset", image, paths=str(path), ext=[extension, "cls"])
    others = {"tarfile": partial(peers.members, path)} if "gzip" in form else {"DALI, as bytes": dali}
    return Case(_packed(path, form), len(files), others, {"image": image}, "gzip" in form)


def _arrays(folder: Path, form: str, s: Sizes) -> Case:
    x = np.stack(_rows(s, np.float32))
    arrays: dict[str, Any] = {"x": np.asfortranarray(x) if "strided" in form else x, "label": np.arange(s.records)}
    if form in ("object", "dict of lists"):
        samples = [{"x": row, "label": i} for i, row in enumerate(x)]
        source = samples if form == "object" else {"x": list(x), "label": list(range(s.records))}
        return Case(source, s.records, {"DataLoader": partial(peers.loader, samples)})
    if "dict" in form:
        return Case(arrays, s.records, {"NumPy": partial(peers.numpy, lambda: arrays)})
    path, reopened = folder / f"a.{form[-3:]}", "compressed" in form
    if form == "npy":
        np.save(path, arrays.pop("x"))
        arrays = {"x": np.load(path, "r")}
    else:
        (np.savez_compressed if reopened else np.savez)(path, **arrays)
    numpy = partial(peers.numpy, lambda: dict(np.load(path)) if reopened else arrays)
    return Case(path, s.records, {"NumPy": numpy}, reopened=reopened)


def _folder(path: Path, form: str, image: str, s: Sizes) -> Case:
    for i, file in enumerate(_images(s, form)):
        (path / str(i % 3)).mkdir(parents=True, exist_ok=True)
        (path / str(i % 3) / f"{i}.{form.lower()}").write_bytes(file)
    keywords = {"image": image} | ({"size": peers.CROP} if image == "eval" else {})
    return Case(path, s.images, {"DALI": partial(peers.dali, s.images, "file", image, file_root=str(path))}, keywords)
