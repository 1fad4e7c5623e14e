"""Opens a data set as the store whose records a reader gives, which may be a view of the one in its files."""

from collections.abc import Collection

import numpy as np

from blobflow.proto.errors import DataError, Unsupported
from blobflow.readers.formats.caffe2.counts import check_counts
from blobflow.readers.formats.caffe2.tensor_protos import holds_messages
from blobflow.readers.formats.databases.entry_columns import (
    METADATA_KEYS,
    NUMBERED_KEY,
    EntryColumns,
    metadata_in,
    numbered_columns,
)
from blobflow.readers.formats.databases.recognising import is_image_file
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.parsing.base import PEEKED, RAW_HINT
from blobflow.readers.formats.registry import container_of, format_of
from blobflow.readers.stores.store import Ids, Store

RAW_FIELDS = frozenset({"key", "value"})


def open_records(location: Location, limit: int | None = None, raw: bool = False, counted: bool = True) -> Store:
    """With `limit`, the store may end after that many records. With `raw`, a record is a key and a value.

    Unless `counted` is False, a database from `bf.Writer` must have as many records as it was written with.
    """
    store = location.open(limit)
    parts = store.shards()
    is_database = container_of(store).is_key_value
    if is_database and counted and (limit is None or len(store) < limit):
        check_counts(parts)
    if raw and not container_of(store).has_raw_values:
        raise Unsupported(f"{store.name} holds arrays, and so has no raw keys and values")
    if raw:
        return EntryColumns.of_values(store)
    if not (is_database and len(store) and _may_hold_images(store)):
        return store
    return _as_images(store if limit is None else location.open()) or store  # the labels come after all the images


def wants_raw(location: Location, names: Collection[str]) -> bool:
    """Whether these field names ask for raw records: `key` and `value` if the records have no such fields of their
    own, or either of them if the records cannot be decoded.
    """
    if not names or not RAW_FIELDS.issuperset(names) or location.is_columnar():
        return False
    try:
        store = open_records(location, PEEKED, counted=False)
        own = set(format_of(store).field_names(store))
    except DataError as error:
        return RAW_HINT in error.hint  # any other error comes again when the data set is read
    return not own or RAW_FIELDS.issubset(names) and not own & RAW_FIELDS


def _may_hold_images(store: Store) -> bool:
    """A quick look at the first entries, which passes over the usual databases."""
    key = store.key(0)
    if key in METADATA_KEYS or NUMBERED_KEY.fullmatch(key):
        return not holds_messages(store)
    return any(is_image_file(store.value(i)) for i in range(min(len(store), 2)))  # one of them may be damaged


def _as_images(store: Store) -> EntryColumns | None:
    """None unless each shard's values are image files, perhaps with labels under keys of their own."""
    parts = store.shards()
    tables = [_image_columns(part) if len(part) else {} for part in parts]
    if not all(table for table, part in zip(tables, parts, strict=True) if len(part)):
        return None
    return EntryColumns.of_parts(store, parts, tables)


def _image_columns(part: Store) -> dict[str, Ids]:
    is_sorted = container_of(part).has_sorted_keys
    metadata, columns = (metadata_in(part), numbered_columns(part)) if is_sorted else ({}, {})
    stated = {key: int(text) for key, i in metadata.items() if (text := part.value(i).strip()[:18]).isdigit()}
    count = max(map(len, columns.values()), default=0)
    # Keys such as cat-1 and dog-1 are numbered too, but are not the fields of one record.
    if not ("label" in columns or count in stated.values()):
        columns = {"image": np.delete(np.arange(len(part)), np.array(list(metadata.values()), int))}
    if not any(_are_images(part, entries[entries >= 0]) for entries in columns.values()):
        return {}
    count = max(map(len, columns.values()))
    for key in (key for key, number in stated.items() if number != count):
        raise DataError(
            f"{part.name} has {count:,} samples, but its {key.decode()} says {stated[key]:,}",
            f"write it again, or correct that value. Or {RAW_HINT}",
        )
    return columns


def _are_images(store: Store, entries: Ids) -> bool:
    """Whether nearly all of a sample of these entries are image files. The others will be bad records."""
    # Pairs of neighbours, since evenly spread entries could all miss the labels that alternate with images.
    places = np.linspace(0, len(entries) - 1, min(len(entries), PEEKED // 2)).astype(int)
    sample = entries[np.union1d(places, np.minimum(places + 1, len(entries) - 1))].tolist()
    others = sum(not is_image_file(store.value(i)) for i in sample)
    return others <= (len(sample) + 5) // 8 and others < len(sample)
