"""Tells what the bytes of a record look like when they are of none of the formats that blobflow decodes."""

import contextlib
import re

from google.protobuf.message import DecodeError

from blobflow.proto.example_pb2 import Example, Feature
from blobflow.proto.file_types import HEAD_BYTES, PLAIN_TEXT, by_signature, compression_of, looks_like

_IMAGE = by_signature("", b"\x89PNG")
# A map with a string as its first key, or an array.
_MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf.{4})[\xa1-\xbf\xc4\xd9]|[\x91-\x9f\xdc\xdd](?!NUMPY)", re.DOTALL)


def is_image_file(value: bytes) -> bool:
    return _IMAGE is not None and _IMAGE.starts(value[:HEAD_BYTES])


def appearance(value: bytes) -> str | None:
    """Completes "it looks like", or is None if nothing is recognised."""
    head = value[:HEAD_BYTES]
    if re.match(rb"\x80[\x02-\x05]", head) and value.endswith(b"."):
        return "a Python pickle"
    if _MSGPACK.match(head):
        return "MessagePack (msgpack)"
    if _is_example(value):
        return "a tf.train.Example"
    found = looks_like("", head)
    if found and (found.is_foreign or found is _IMAGE or found.db_type in ("npy", "npz")):
        return found.description
    if compression := compression_of(head):
        return f"data compressed with {compression}"
    return PLAIN_TEXT.description if head and head.isascii() and head.decode().isprintable() else None


def _is_example(value: bytes) -> bool:
    with contextlib.suppress(DecodeError):
        entries = Example.FromString(value).features.entry
        return bool(entries) and all(e.key and Feature.FromString(e.feature).WhichOneof("kind") for e in entries)
    return False
