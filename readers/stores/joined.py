"""The shards of a data set as one store."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from blobflow.readers.io import sigbus
from blobflow.readers.io.mapping import scratch_room
from blobflow.readers.io.watch import Watches
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.readers.stores.store import ColumnStore, Ids, Ranges, RecordIndices, Records, Store
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.threads.forks import new_lock

Part = TypeVar("Part", bound=Store)


class Joined(Store, Generic[Part]):
    """Several stores as one. It keeps nothing for each record. This class reads any stores, one record at a time."""

    def __init__(self, parts: Sequence[Part], name: str) -> None:
        """Without a watch for each part, the parts must check themselves as they are read."""
        self.name, self.parts, self.is_remote = name, parts, any(part.is_remote for part in parts)
        self._firsts = offsets_of([len(part) for part in parts])
        self._pending = np.array([part.pending_bytes for part in parts], np.int64)
        # If the sequential ones would crowd the scratch folder: how many records each has given since it was decoded.
        crowded = self._pending.any() and self._pending.sum() > scratch_room() // 2
        self._given = np.zeros(len(parts), np.int64) if crowded else None
        self._lock = new_lock()
        self._links = np.array([part.links for part in parts], np.int64)
        self._link_count = int(self._links.sum())
        watches = [part.watch for part in parts if part.watch]
        self._watches = Watches(watches) if watches and len(watches) == len(parts) else None

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def links(self) -> int:
        return self._link_count

    def shards(self) -> Sequence[Store]:
        return self.parts

    def _find(self, i: int) -> tuple[Store, int]:
        part = int(self._firsts.searchsorted(i, "right")) - 1
        return self.parts[part], i - int(self._firsts[part])

    def _find_all(self, ids: Ids) -> tuple[Ids, Ids]:
        """Returns the shard number of each record, and the distinct shard numbers."""
        from blobflow.readers.stores.shard_kernels import find

        numbers, touched = np.empty(len(ids), np.int64), np.empty(len(self.parts), np.int64)
        return numbers, touched[: find(ids, self._firsts, numbers, np.zeros(len(self.parts), bool), touched)]

    def ranges(self, ids: Ids) -> Records:
        ranges = Ranges.of([part.value(i) for part, i in map(self._find, ids.tolist())])
        if self._given is not None:
            self._release_finished(self._given, self._find_all(ids)[0])
        return ranges

    def row_groups(self) -> Ids | None:
        groups = [part.row_groups() for part in self.parts]
        firsts = [own + first for own, first in zip(groups, self._firsts, strict=False) if own is not None]
        return np.unique(np.concatenate(firsts)) if len(firsts) == len(groups) else None

    def _release_finished(self, given: Ids, numbers: Ids) -> None:
        """Frees the scratch space of each shard whose records have all been read.

        Reading in order then needs room for a few shards only, and no order decompresses one twice in an epoch.
        """
        with self._lock:
            given += np.bincount(numbers, minlength=len(given))
            finished = np.flatnonzero((given >= np.diff(self._firsts)) & (given > 0))
            given[finished] = 0
        for number in finished.tolist():
            if self._pending[number]:
                self.parts[number].release_resources()

    def key(self, i: int) -> bytes:
        part, i = self._find(i)
        return part.key(i)

    def value(self, i: int) -> bytes:
        part, i = self._find(i)
        return part.value(i)

    def record(self, i: int) -> Any:
        part, i = self._find(i)
        return part.record(i)

    def source(self, i: int) -> str:
        part, i = self._find(i)
        return part.source(i)

    def sample_digest(self, number: int, i: int) -> bytes:
        """Hashes the nearest record of the shard's own sample, which a compressed shard has in its index."""
        part, i = self._find(i)
        sample = part.sample()
        number = int(sample.searchsorted(i))
        return part.sample_digest(min(number, len(sample) - 1), int(sample[: number + 1][-1]))

    def check_unchanged(self, ids: Ids | None = None) -> None:
        if self._watches:
            self._watches.check(np.arange(len(self.parts)) if ids is None else self._find_all(ids)[1])

    def mappings(self) -> list[Array]:
        return [data for part in self.parts for data in part.mappings()]

    def read_ahead(self, ids: Ids) -> None:
        numbers, touched = self._find_all(ids)
        for number in touched.tolist():
            self.parts[number].read_ahead(ids[numbers == number] - self._firsts[number])


class JoinedFiles(Joined[MappedFile]):
    """Mapped files as one store. Kernels locate a batch's records, so it costs no Python for each file."""

    def __init__(self, parts: Sequence[MappedFile], name: str) -> None:
        super().__init__(parts, name)
        self._indexes = np.array([(f.starts.ctypes.data, f.sizes.ctypes.data, f.sizes.itemsize) for f in parts])
        self._bases = np.array([0 if file.pending_bytes else file.data.ctypes.data for file in parts], np.int64)

    def _located(self, ids: Ids, numbers: Ids, bases: Ids) -> Ranges:
        from blobflow.readers.stores.shard_kernels import locate

        ranges = Ranges(np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), [self.parts])
        locate(ids, numbers, self._firsts, self._indexes, bases, ranges.addresses, ranges.sizes)
        return ranges

    def ranges(self, ids: Ids) -> Ranges:
        if not sigbus.CAUGHT:
            self.check_unchanged(ids)
        numbers, touched = self._find_all(ids)
        lacking = touched[self._bases[touched] == 0]
        unpacked = [self.parts[number].data for number in lacking.tolist()]
        bases = self._bases if self._given is None else self._bases.copy()
        bases[lacking] = [data.ctypes.data for data in unpacked]
        ranges = self._located(ids, numbers, bases)
        for file, rows, own_ids in self._in_files_with_links(ids, numbers):
            file.follow_links(ranges, rows, own_ids)
        if self._given is not None:
            ranges.owners.append(unpacked)
            self._release_finished(self._given, numbers)
        return ranges

    def _in_files_with_links(self, ids: Ids, numbers: Ids) -> Iterator[tuple[MappedFile, Ids, Ids]]:
        """Yields each shard that has links, the rows of `ids` that are in it, and their record numbers there."""
        for number in np.unique(numbers[self._links[numbers] > 0]).tolist() if self.links else ():
            rows = np.flatnonzero(numbers == number)
            yield self.parts[number], rows, ids[rows] - self._firsts[number]

    def size_of(self, ids: Ids) -> Array:
        numbers = self._find_all(ids)[0]
        sizes = self._located(ids, numbers, self._bases).sizes
        for file, rows, own_ids in self._in_files_with_links(ids, numbers):
            sizes[rows] = file.size_of(own_ids)
        return sizes

    def read_ahead(self, ids: Ids) -> None:
        numbers = self._find_all(ids)[0]
        ready = self._bases[numbers] != 0
        self._located(ids[ready], numbers[ready], self._bases).read_ahead()


class JoinedColumns(Joined[ColumnStore]):
    """Column-oriented stores as one. The format's parser fetches the rows from the shards."""

    def ranges(self, ids: Ids) -> RecordIndices:
        if not sigbus.CAUGHT:
            self.check_unchanged(ids)
        return RecordIndices(ids, np.full(len(ids), self.parts[0].record_bytes))

    def read_ahead(self, ids: Ids) -> None:
        if not self._rows.size:  # no column lies in a mapping, so each shard prefetches in its own way
            return super().read_ahead(ids)
        numbers = self._find_all(ids)[0]
        Ranges.of_rows(self._rows[numbers], ids - self._firsts[numbers]).read_ahead()

    @cached_property
    def _rows(self) -> Array:
        tables = [part.rows() for part in self.parts]
        most = max(map(len, tables))
        return np.stack([np.pad(table, ((0, most - len(table)), (0, 0))) for table in tables])
