"""Stores whose records lie whole in files that are mapped into memory."""

import itertools
import mmap
import os
import stat
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.stores import index_cache
from blobflow.readers.stores.base import Ids, Ranges, Store
from blobflow.readers.stores.index_cache import Index
from blobflow.runtime.values import offsets_of

_HEAD_BYTES = 1 << 17  # holds both of LMDB's meta pages at any page size
_FILES_CHECKED_AT_ONCE = 16


class MappedFile(Store):
    """A format says how to scan a file for its index, whose first two arrays are each value's offset and size.

    With `limit`, only that many records need be there, and nothing is written to the cache.
    """

    def __init__(self, path: Path, name: str, limit: int | None = None) -> None:
        self.path, self.name = path, name
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait
                raise DataError(f"cannot read {name}: it is not a regular file")
            with open(path, "rb") as file:
                self._status = os.fstat(file.fileno())
                size = self._status.st_size
                self.data = np.frombuffer(
                    mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"", np.uint8
                )
        except OSError as error:
            raise DataError(f"cannot read {name}: {error.strerror}") from error
        self.base = self.data.ctypes.data
        stamp = index_cache.stamp_of(type(self).__name__, self._status, self.data[:_HEAD_BYTES].tobytes())
        index = index_cache.load(path, stamp)
        if index is None:
            index = self.scan(limit)
            self.check_unchanged()
            if limit is None and self.is_worth_caching(index):
                index_cache.save(path, stamp, index)
                index = index_cache.load(path, stamp) or index  # mapped, it takes no memory of our own
        self.index = index
        self.starts, self.sizes = index[:2]

    @abstractmethod
    def scan(self, limit: int | None) -> Index: ...

    def is_worth_caching(self, index: Index) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.sizes)

    def ranges(self, ids: Ids) -> Ranges:
        self.check_unchanged()  # touching a mapped page that the file has lost would kill the process
        return Ranges(self.starts[ids] + self.base, self.sizes[ids].astype(np.int64), [self.data])

    def check_unchanged(self) -> None:
        try:
            now, then = self.path.stat(), self._status
        except OSError:
            return  # deleted or moved: the mapping still holds it as it was
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise DataError(f"{self.name} changed while it was being read", "finish writing it, then open it again")


class Joined(Store):
    """Several files as one store."""

    def __init__(self, parts: Sequence[Store], name: str) -> None:
        self.name, self._parts = name, parts
        self._firsts = offsets_of([len(part) for part in parts])
        self._turn = itertools.cycle(parts)
        mapped = [part for part in parts if isinstance(part, MappedFile)]
        # One table for all, since a shuffled batch takes a few records from each of many files.
        self._table = None
        if len(mapped) == len(parts):
            self._table = np.concatenate([p.starts + p.base for p in mapped]), np.concatenate([p.sizes for p in mapped])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _find(self, i: int) -> tuple[Store, int]:
        part = int(self._firsts.searchsorted(i, "right")) - 1
        return self._parts[part], i - int(self._firsts[part])

    def ranges(self, ids: Ids) -> Ranges:
        if self._table is None:
            return Ranges.of([part.value(i) for part, i in map(self._find, ids.tolist())])
        self.check_unchanged()
        return Ranges(self._table[0][ids], self._table[1][ids].astype(np.int64), [self._parts])

    def key(self, i: int) -> bytes:
        part, i = self._find(i)
        return part.key(i)

    def source(self, i: int) -> str:
        part, i = self._find(i)
        return part.source(i)

    def check_unchanged(self) -> None:
        for part in itertools.islice(self._turn, min(len(self._parts), _FILES_CHECKED_AT_ONCE)):
            part.check_unchanged()
