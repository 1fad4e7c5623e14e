"""Checks the number of records in a database from `bf.Writer` against the count in its last record."""

from collections.abc import Sequence

from blobflow.proto.errors import DataError
from blobflow.readers.formats.caffe2.description import has_checksums, notes_in
from blobflow.readers.stores.store import Ranges, Store

EMPTY_SHARD = "it is cut short: blobflow wrote the other shards, and writes no empty one"
_HINT = (
    "copy or write it again. A program that removes or adds records on purpose must call DiscardUnknownFields() on "
    "the last one"
)


def check_counts(parts: Sequence[Store]) -> None:
    """Raises DataError if a file, or one of several shards, has lost or gained records since it was written."""
    for part in parts:
        if cause := count_problem(part):
            raise DataError(f"cannot read {part.name}: {cause}", _HINT)
    for part in empty_shards(parts):
        raise DataError(f"cannot read {part.name}: {EMPTY_SHARD}", "copy or write it again, or remove it")


def empty_shards(parts: Sequence[Store]) -> list[Store]:
    """The shards that have no records, if all the others are from `bf.Writer`, which writes no empty one."""
    empty = [part for part in parts if not len(part)]
    written = 0 < len(empty) < len(parts) and all(has_checksums(part) for part in parts if len(part))
    return empty if written else []


def count_problem(part: Store) -> str | None:
    """Describes a wrong number of records in a file. Returns None if it is right, or the last record cannot tell."""
    end = len(part)
    while end:  # once, unless `cat` has joined several minidbs
        last = part.value(end - 1)
        notes = notes_in(last)
        if notes.records == end or not (notes.HasField("checksum") and _is_valid(last)):
            break
        if not notes.records:
            return f"it is cut short: the records after the first {end:,} are missing"
        if notes.records > end or not notes_in(part.value(end - notes.records)).HasField("dataset"):
            return f"it was written with {notes.records:,} records, and has {end:,}"
        end -= notes.records
    return None


def _is_valid(record: bytes) -> bool:
    from blobflow.readers.formats.caffe2.encoding import checksums_of

    stored, computed = checksums_of(Ranges.of([record]))
    return bool(stored[0] == computed[0])
