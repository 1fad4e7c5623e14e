"""Chooses the record format of a key-value database from its values, or says what undecodable values look like."""

import re
from collections import Counter

from blobflow.proto import CaffeDatum, TensorProtos
from blobflow.proto.errors import DataError
from blobflow.proto.example_pb2 import Example, Feature
from blobflow.proto.file_types import (
    ARROW,
    HDF5,
    HEAD_BYTES,
    NPY,
    NPZ,
    ONNX,
    PARQUET,
    PLAIN_TEXT,
    by_signature,
    compression_of,
    looks_like,
)
from blobflow.readers.formats.caffe2.datums import DatumFormat
from blobflow.readers.formats.caffe2.description import description_of, has_checksums
from blobflow.readers.formats.caffe2.tensor_protos import TensorProtosFormat, holds_messages
from blobflow.readers.formats.parsing.base import PEEKED, RAW_HINT, RecordFormat, parsed_or_empty
from blobflow.readers.stores.store import Store

_IMAGE = by_signature("", b"\x89PNG")
# A map with a string as its first key, or an array.
_MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf.{4})[\xa1-\xbf\xc4\xd9]|[\x91-\x9f\xdc\xdd](?!NUMPY)", re.DOTALL)


class UnknownRecords(DataError):
    """A database is sound, but its records are of no format that blobflow decodes."""


def database_format(store: Store) -> RecordFormat:
    """Returns the format of Caffe's Datums or of Caffe2's TensorProtos. Raises UnknownRecords for other values."""
    message, written = holds_messages(store), has_checksums(store)
    if message is CaffeDatum:
        return DatumFormat()
    if message is None and not written:
        _refuse_foreign_records(store)
    return TensorProtosFormat(description_of(store.shards()), written)


def _refuse_foreign_records(store: Store) -> None:
    """Raises UnknownRecords, unless a sampled record may be a faulty TensorProtos, which the parser will explain."""
    ids = sorted({*range(min(len(store), 4 * PEEKED)), *store.sample().tolist()})
    kinds = Counter[str]()
    for i in ids:
        value = store.value(i)
        if not (kind := appearance(value)) and parsed_or_empty(TensorProtos, value).protos:
            return
        kinds[kind or ""] += 1
    if ids:
        known = " or ".join(kind for kind, _ in kinds.most_common(3) if kind)
        raise UnknownRecords(
            f"{store.source(0)}: the record is not a TensorProtos or a Caffe Datum, and neither are the others. "
            + (f"They look like {known}" if known else f"It starts with {store.value(0)[:16]!r}"),
            RAW_HINT,
        )


def is_image_file(value: bytes) -> bool:
    return _IMAGE is not None and _IMAGE.starts(value[:HEAD_BYTES])


def appearance(value: bytes) -> str | None:
    """Describes an undecodable value for an error, such as "a Python pickle". Returns None if it is not recognised."""
    head = value[:HEAD_BYTES]
    if re.match(rb"\x80[\x02-\x05]", head) and value.endswith(b"."):
        return "a Python pickle"
    if _MSGPACK.match(head):
        return "MessagePack (msgpack)"
    if _is_example(value):
        return "a tf.train.Example"
    found = looks_like("", head)
    if found and (found.is_foreign or found.is_text or found in (_IMAGE, NPY, NPZ, ONNX, PARQUET, ARROW, HDF5)):
        return found.description
    if compression := compression_of(head):
        return f"data compressed with {compression}"
    return PLAIN_TEXT.description if head and head.isascii() and head.decode().isprintable() else None


def _is_example(value: bytes) -> bool:
    entries = parsed_or_empty(Example, value).features.entry
    return bool(entries) and all(e.key and parsed_or_empty(Feature, e.feature).WhichOneof("kind") for e in entries)
