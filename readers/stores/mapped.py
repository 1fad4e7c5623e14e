"""Stores whose records lie whole in files that are mapped into memory."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from blobflow.readers.stores import index_cache
from blobflow.readers.stores.arrays import Arrays
from blobflow.readers.stores.base import Ids, Picks, Ranges, Store
from blobflow.readers.stores.index_cache import Index
from blobflow.readers.stores.mapping import Watch, mapped, opened
from blobflow.runtime.values import Array, offsets_of

_HEAD_BYTES = 1 << 17  # holds both of LMDB's meta pages at any page size
_FILES_CHECKED_AT_ONCE = 16


class MappedFile(Store):
    """A format says how to scan a file for its index, whose first two arrays are each value's offset and size.

    With `limit`, only that many records need be there, and nothing is written to the cache.
    """

    def __init__(self, path: Path, name: str, limit: int | None = None) -> None:
        self.path, self.name = path, name
        with opened(path, name) as file:
            self._watch = Watch(path, name, file)
            self.data = self.contents(file, limit)
        self.base = self.data.ctypes.data
        stamp = index_cache.stamp_of(type(self).__name__, self._watch.status, self.data[:_HEAD_BYTES].tobytes())
        stamp = stamp and [*stamp, len(self.data)]  # with `limit`, only the start of a compressed file is there
        index = index_cache.load(path, stamp)
        if index is None:
            index = self.scan(limit)
            self.check_unchanged()
            if limit is None and self.is_worth_caching(index):
                index_cache.save(path, stamp, index)
                index = index_cache.load(path, stamp) or index  # mapped, it takes no memory of our own
        self.index = index
        self.starts, self.sizes = index[:2]

    def contents(self, file: IO[bytes], limit: int | None) -> Array:
        return mapped(file)

    @abstractmethod
    def scan(self, limit: int | None) -> Index: ...

    def is_worth_caching(self, index: Index) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.sizes)

    def ranges(self, ids: Ids) -> Ranges:
        self.check_unchanged()
        return Ranges(self.starts[ids] + self.base, self.sizes[ids].astype(np.int64), [self.data])

    def key(self, i: int) -> bytes:
        """For an index that goes on with the end of each key, and the keys."""
        _, _, ends, keys = self.index
        return keys[ends[i - 1] if i else 0 : ends[i]].tobytes()

    def check_unchanged(self) -> None:
        self._watch.check()


class Joined(Store):
    """Several files as one store."""

    def __init__(self, parts: Sequence[Store], name: str) -> None:
        self.name, self.parts = name, parts
        self._firsts = offsets_of([len(part) for part in parts])
        self._turn = itertools.cycle(parts)
        self._record_bytes = parts[0].record_bytes if isinstance(parts[0], Arrays) else None
        files = [part for part in parts if isinstance(part, MappedFile)]
        # One table for all, since a shuffled batch takes a few records from each of many files.
        self._table = None
        if len(files) == len(parts):
            self._table = np.concatenate([p.starts + p.base for p in files]), np.concatenate([p.sizes for p in files])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _find(self, i: int) -> tuple[Store, int]:
        part = int(self._firsts.searchsorted(i, "right")) - 1
        return self.parts[part], i - int(self._firsts[part])

    def ranges(self, ids: Ids) -> Ranges | Picks:
        if self._record_bytes is not None:
            self.check_unchanged()
            return Picks(ids, np.full(len(ids), self._record_bytes))
        if self._table is None:
            return Ranges.of([part.value(i) for part, i in map(self._find, ids.tolist())])
        self.check_unchanged()
        return Ranges(self._table[0][ids], self._table[1][ids].astype(np.int64), [self.parts])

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

    def check_unchanged(self) -> None:
        for part in itertools.islice(self._turn, min(len(self.parts), _FILES_CHECKED_AT_ONCE)):
            part.check_unchanged()
