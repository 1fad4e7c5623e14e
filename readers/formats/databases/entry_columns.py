"""A view of a store in which a record is made of whole entries, one for each of some named columns."""

import bisect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.stores.store import Ids, RecordIndices, Store
from blobflow.runtime.ir.values import Array

# Under these keys, writers of LMDBs keep the number of samples or the list of their keys.
METADATA_KEYS = (b"num-samples", b"length", b"__len__", b"__keys__")
NUMBERED_KEY = re.compile(rb"([\w.]+)-(\d{1,18})")
_MOST_COLUMNS = 32


@dataclass(frozen=True)
class EntryMap:
    """Which entry each record has. From record `firsts[n]` on, it is the record's number plus `shifts[n]`."""

    firsts: Array
    shifts: Array

    @classmethod
    def of(cls, entries: Ids) -> Self:
        shifts = entries - np.arange(len(entries))
        firsts = np.flatnonzero(np.diff(shifts, prepend=shifts[:1] - 1))
        return cls(firsts, shifts[firsts])

    def __getitem__(self, ids: Any) -> Any:
        """The entries of these records, with -1 for a record that has none."""
        return ids + self.shifts[self.firsts.searchsorted(ids, "right") - 1]


class EntryColumns(Store):
    """Its records are dicts of bytes: each column's value, and as `key`, the key of the first of those."""

    def __init__(self, base: Store, count: int, columns: Mapping[str, EntryMap]) -> None:
        self.name, self.classes, self.base, self.columns, self._count = base.name, base.classes, base, columns, count

    @classmethod
    def of_parts(cls, base: Store, parts: Sequence[Store], tables: Sequence[Mapping[str, Ids]]) -> Self:
        """`tables` has for each part of `base` the entry of each record in each column, or -1."""
        joined: dict[str, list[Ids]] = {name: [] for table in tables for name in table}
        count = first_entry = 0
        for part, table in zip(parts, tables, strict=True):
            records = max(map(len, table.values()), default=0)
            for name, pieces in joined.items():
                pieces.append(
                    np.where(table[name] < 0, -1, table[name] + first_entry) if name in table else np.full(records, -1)
                )
            count, first_entry = count + records, first_entry + len(part)
        return cls(base, count, {name: EntryMap.of(np.concatenate(pieces)) for name, pieces in joined.items()})

    @classmethod
    def of_values(cls, base: Store) -> Self:
        """Each entry is a record, with the column `value`."""
        return cls(base, len(base), {"value": EntryMap.of(np.zeros(1, np.int64))})

    def __len__(self) -> int:
        return self._count

    def _entries(self, ids: Ids) -> Ids:
        entries = np.concatenate([column[ids] for column in self.columns.values()])
        return entries[entries >= 0]

    def _first_entry(self, i: int) -> int:
        return int(self._entries(np.array([i]))[0])

    def ranges(self, ids: Ids) -> RecordIndices:
        sizes = np.zeros(len(ids), np.int64)
        for column in self.columns.values():
            entries = column[ids]
            sizes[entries >= 0] += self.base.size_of(entries[entries >= 0])
        return RecordIndices(ids, sizes)

    def key(self, i: int) -> bytes:
        return self.base.key(self._first_entry(i))

    def source(self, i: int) -> str:
        return self.base.source(self._first_entry(i))

    def value(self, i: int) -> bytes:
        return self.base.value(self._first_entry(i))

    def record(self, i: int) -> dict[str, bytes]:
        entries = {name: entry for name, column in self.columns.items() if (entry := int(column[i])) >= 0}
        key = self.base.key(next(iter(entries.values())))
        return {"key": key, **{name: self.base.value(entry) for name, entry in entries.items()}}

    def check_unchanged(self, ids: Ids | None = None) -> None:
        self.base.check_unchanged(None if ids is None else self._entries(ids))

    def read_ahead(self, ids: Ids) -> None:
        self.base.read_ahead(self._entries(ids))

    def mappings(self) -> list[Array]:
        return self.base.mappings()

    def fingerprint(self) -> str:
        return self.base.fingerprint()


def metadata_in(store: Store) -> dict[bytes, int]:
    """The entry under each of `METADATA_KEYS` that a store with sorted keys has."""
    places = {key: bisect.bisect_left(range(len(store)), key, key=store.key) for key in METADATA_KEYS}
    return {key: entry for key, entry in places.items() if entry < len(store) and store.key(entry) == key}


def numbered_columns(store: Store) -> dict[str, Ids]:
    """For a store whose sorted keys are like `image-000000001` and `label-000000001`, a column for each name and a
    record for each number: its entry, or -1. Empty if the store has other keys than those and `METADATA_KEYS`.
    """
    runs: dict[str, tuple[int, Ids]] = {}  # each name's first entry, and the numbers of its entries
    at = 0
    while at < len(store):
        if (key := store.key(at)) in METADATA_KEYS:
            at += 1
            continue
        if not (match := NUMBERED_KEY.fullmatch(key)) or len(runs) == _MOST_COLUMNS:
            return {}
        stop = bisect.bisect_left(range(len(store)), match[1] + b"-:", at, key=store.key)  # ":" follows "9"
        if (numbers := _numbers(store, at, stop)) is None:
            return {}
        runs[match[1].decode()], at = (at, numbers), stop
    lists = [numbers for _, numbers in runs.values()]
    if all(np.array_equal(numbers, lists[0]) and (np.diff(numbers) > 0).all() for numbers in lists):
        return {name: np.arange(first, first + len(numbers)) for name, (first, numbers) in runs.items()}
    records = np.unique(np.concatenate(lists))
    columns = {name: np.full(len(records), -1) for name in runs}
    for name, (first, numbers) in runs.items():
        columns[name][records.searchsorted(numbers)] = np.arange(first, first + len(numbers))
        if np.count_nonzero(columns[name] >= 0) < len(numbers):
            raise DataError(f'{store.name} has two keys for one "{name}", whose numbers differ only in leading zeros')
    return columns


def _numbers(store: Store, first: int, stop: int) -> Ids | None:
    """The numbers in the keys of these entries, or None if one has none.

    Numbers that are padded with zeros sort in order, so if they have no gaps, the two ends tell them all.
    """
    low, high = (NUMBERED_KEY.fullmatch(store.key(entry)) for entry in (first, stop - 1))
    if (
        low
        and high
        and len(low[2]) == len(high[2]) > len(b"%d" % int(low[2]))
        and int(high[2]) - int(low[2]) == stop - first - 1
    ):
        return np.arange(int(low[2]), int(high[2]) + 1)
    matches = (NUMBERED_KEY.fullmatch(store.key(entry)) for entry in range(first, stop))
    numbers = np.fromiter((int(match[2]) if match else -1 for match in matches), np.int64)
    return numbers if numbers.min() >= 0 else None
