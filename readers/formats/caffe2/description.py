"""What a database from `bf.Writer` says about itself, in fields of its records that Caffe2 ignores."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from blobflow.proto import VarDef
from blobflow.proto.errors import DataError, NetWarning, listed
from blobflow.proto.written_pb2 import DatasetDef, RecordNotes
from blobflow.readers.formats.parsing.base import Fields, common_dims, parsed_or_empty
from blobflow.readers.stores.store import Store
from blobflow.runtime.op.declarations import declared_spec, field_def

VERSION = 1


@dataclass(frozen=True)
class Description:
    fields: Fields
    texts: tuple[str, ...]  # the fields whose strings are UTF-8
    classes: tuple[str, ...]

    def as_notes(self) -> RecordNotes:
        dataset = DatasetDef(
            version=VERSION,
            field=map(field_def, self.fields),
            text=self.texts,
            classes=[name.encode(errors="surrogateescape") for name in self.classes],
        ).SerializeToString()
        return RecordNotes(dataset=dataset, dataset_checksum=zlib.crc32(dataset))


def notes_in(record: bytes) -> RecordNotes:
    """Returns the metadata that `bf.Writer` added to a record. It is empty if the record does not parse."""
    return parsed_or_empty(RecordNotes, record)


def has_checksums(store: Store) -> bool:
    """Whether `bf.Writer` wrote the database. Both end records are tried, since one may be damaged."""
    return len(store) > 0 and any(notes_in(store.value(i)).HasField("checksum") for i in (0, len(store) - 1))


def description_of(parts: Sequence[Store]) -> Description | None:
    """Returns the description that a data set's shards share. A dimension that differs between them is ragged."""
    first = _description_in(parts[0])
    if first is None:
        return None
    fields = first.fields
    for part in parts[1:]:
        other = _description_in(part) or first
        for what, ours, theirs in (
            ("fields", [field.name for field in fields], [field.name for field in other.fields]),
            ("classes", first.classes, other.classes),
        ):
            if ours != theirs:
                raise DataError(
                    f"{parts[0].name} has the {what} {listed(ours)}, but {part.name} has {listed(theirs)}",
                    "shards are read as one data set, so they must have the same, in the same order",
                )
        fields = tuple(
            replace(a, dims=common_dims([a, b]))
            if len(a.dims) == len(b.dims) and (a.varies or b.varies) and not a.lod_level
            else a
            for a, b in zip(fields, other.fields, strict=True)
        )
    return replace(first, fields=fields)


def _description_in(store: Store) -> Description | None:
    notes = notes_in(store.value(0) if len(store) else b"")
    if not notes.HasField("dataset"):
        return None
    dataset = parsed_or_empty(DatasetDef, notes.dataset if zlib.crc32(notes.dataset) == notes.dataset_checksum else b"")
    if dataset.version > VERSION:
        raise DataError(
            f"{store.name} has format version {dataset.version}, and this blobflow reads up to version {VERSION}",
            "upgrade blobflow",
        )
    fields = declared_spec(VarDef(name="fields", kind=VarDef.READER, field=dataset.field)).fields
    if not fields:
        warnings.warn(
            f"{store.source(0)} is damaged, so its field and class names, layouts and ragged sizes are lost",
            NetWarning,
            stacklevel=1,
        )
        return None
    classes = tuple(name.decode(errors="surrogateescape") for name in dataset.classes)
    return Description(fields, tuple(dataset.text), classes)
