"""The shards of a data set as one store."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.readers.io import sigbus
from blobflow.readers.io.mapping import scratch_room
from blobflow.readers.io.watch import Watches
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.readers.stores.store import ColumnStore, Ids, Ranges, RecordIndices, Records, Store
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.threads.forks import new_lock


class Joined(Store):
    """Several files as one store. It keeps nothing for each record, and a batch costs no Python for each file."""

    def __init__(self, parts: Sequence[Store], name: str) -> None:
        self.name, self.parts = name, parts
        self._firsts = offsets_of([len(part) for part in parts])
        self._tables = [part for part in parts if isinstance(part, ColumnStore)]
        files = [part for part in parts if isinstance(part, MappedFile)]
        self._files = files if len(files) == len(parts) else []
        self._indexes = np.array([(f.starts.ctypes.data, f.sizes.ctypes.data, f.sizes.itemsize) for f in self._files])
        self._bases = np.array([file.data.ctypes.data if file.is_ready else 0 for file in self._files], np.int64)
        packed = sum(file.data_size(file.index) for file in self._files if not file.is_ready)
        # If the compressed ones would crowd the scratch folder: how many records each has given since it was unpacked.
        self._given = np.zeros(len(parts), np.int64) if packed and packed > scratch_room() // 2 else None
        self._lock = new_lock()
        self._links = np.array([part.links for part in parts], np.int64)
        self._link_count = int(self._links.sum())
        # Other parts are read one record at a time, and check themselves.
        watches = [part.watch for part in self._files or self._tables if part.watch]
        self._watches = Watches(watches) if len(watches) == len(parts) else None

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

    def _located(self, ids: Ids, numbers: Ids, bases: Ids) -> Ranges:
        from blobflow.readers.stores.shard_kernels import locate

        ranges = Ranges(np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), [self.parts])
        locate(ids, numbers, self._firsts, self._indexes, bases, ranges.addresses, ranges.sizes)
        return ranges

    def ranges(self, ids: Ids) -> Records:
        if not sigbus.CAUGHT:
            self.check_unchanged(ids)
        if self._tables:
            return RecordIndices(ids, np.full(len(ids), self._tables[0].record_bytes))
        if not self._files:
            return Ranges.of([part.value(i) for part, i in map(self._find, ids.tolist())])
        numbers, touched = self._find_all(ids)
        lacking = touched[self._bases[touched] == 0]
        unpacked = [self._files[number].data for number in lacking.tolist()]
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
            yield self._files[number], rows, ids[rows] - self._firsts[number]

    def _release_finished(self, given: Ids, numbers: Ids) -> None:
        """Frees the scratch space of each shard whose records have all been read.

        Reading in order then needs room for a few shards only, and no order decompresses one twice in an epoch.
        """
        with self._lock:
            given += np.bincount(numbers, minlength=len(given))
            finished = np.flatnonzero((given >= np.diff(self._firsts)) & (given > 0))
            given[finished] = 0
        for number in finished.tolist():
            if not self._bases[number]:
                self._files[number].release_resources()

    def size_of(self, ids: Ids) -> Array:
        if not self._files:
            return super().size_of(ids)
        numbers = self._find_all(ids)[0]
        sizes = self._located(ids, numbers, self._bases).sizes
        for file, rows, own_ids in self._in_files_with_links(ids, numbers):
            sizes[rows] = file.size_of(own_ids)
        return sizes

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
        numbers = self._find_all(ids)[0]
        if self._files:
            ready = self._bases[numbers] != 0
            self._located(ids[ready], numbers[ready], self._bases).read_ahead()
        elif self._tables:
            Ranges.of_rows(self._rows[numbers], ids - self._firsts[numbers]).read_ahead()

    @cached_property
    def _rows(self) -> Array:
        tables = [part.rows() for part in self._tables]
        most = max(map(len, tables))
        return np.stack([np.pad(table, ((0, most - len(table)), (0, 0))) for table in tables])
