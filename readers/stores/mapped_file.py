"""Stores whose records lie whole in files that are mapped into memory."""

from abc import abstractmethod

import numpy as np

from blobflow.proto.file_types import HEAD_BYTES
from blobflow.readers.io import index_cache, sigbus
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.index_cache import Index
from blobflow.readers.io.watch import Watch
from blobflow.readers.stores.store import Ids, Ranges, Store
from blobflow.runtime.ir.values import Array

_FEW = 64  # so few records are scanned faster than a cache file is read
_CHECKED_AT_ONCE = 1 << 16


class MappedFile(Store):
    """A store of one memory-mapped file. A subclass defines `scan`, and this class caches the index.

    With `limit`, the store may end after that many records, and the cache is not used.
    """

    watch: Watch

    def __init__(self, file: ByteSource, limit: int | None = None) -> None:
        self.name = file.name
        with file.open() as (stream, self.watch):
            head = stream.read(HEAD_BYTES)
        self.prepare(head)
        content = head + repr(list(self.watch.marks.values())).encode()
        is_cached = not (limit or file.is_remote)  # an index must not outlast its download
        stamp = index_cache.stamp_of(type(self).__name__, [self.watch.status], content) if is_cached else None
        self.index = index_cache.cached(
            file.identity, stamp, lambda: self._indexed(limit), self.is_worth_caching, self._is_valid
        )
        self.starts, self.sizes = self.index[:2]
        self.watch.rely_on(self.starts)

    def prepare(self, head: bytes) -> None:
        """Called before the index is made or loaded, with the file's first bytes."""

    @abstractmethod
    def scan(self, limit: int | None) -> Index:
        """Returns the file's index: a list of arrays that starts with each record's offset and size, as int64.

        It may stop after `limit` records. Raises DataError if the file is damaged.
        """

    def build(self, limit: int | None) -> Index:
        return self.scan(limit)

    def is_worth_caching(self, index: Index) -> bool:
        return len(index[0]) >= _FEW

    def _indexed(self, limit: int | None) -> Index:
        try:
            return self.build(limit)
        finally:
            self.check_unchanged()  # or a file that is being written would be called damaged

    def _is_valid(self, index: Index) -> bool:
        """Whether a cached index stays inside the data. Kernels follow it without checking bounds."""
        if len(index) < 2 or index[0].dtype != np.int64 or index[1].dtype not in (np.int64, np.uint32):
            return False
        size, (starts, sizes) = self.data_size(index), index[:2]
        if len(starts) != len(sizes) or not self.has_valid_extras(index):
            return False
        return all(
            _lie_within(starts[at : at + _CHECKED_AT_ONCE], sizes[at : at + _CHECKED_AT_ONCE], size)
            for at in range(0, len(starts), _CHECKED_AT_ONCE)
        )

    def has_valid_extras(self, index: Index) -> bool:
        """Whether a cached index has the further arrays that `key` reads."""
        return True

    def data_size(self, index: Index) -> int:
        return len(self.data)

    @property
    def data(self) -> Array:
        """The bytes that the index points into."""
        return self.watch.data

    def __len__(self) -> int:
        return len(self.sizes)

    def ranges(self, ids: Ids) -> Ranges:
        if not sigbus.CAUGHT:
            self.check_unchanged()
        ranges = self._located(ids)
        if self.links:
            self.follow_links(ranges, np.arange(len(ids)), ids)
        return ranges

    def follow_links(self, ranges: Ranges, rows: Ids, ids: Ids) -> None:
        """For a store with `links`: where `rows` of `ranges`, which are its records `ids`, have any, points them at
        copies that hold the linked bytes.
        """

    def _located(self, ids: Ids) -> Ranges:
        data = self.data
        return Ranges(self.starts[ids] + data.ctypes.data, self.sizes[ids].astype(np.int64), [data])

    def size_of(self, ids: Ids) -> Array:
        return self.sizes[ids]

    def value(self, i: int) -> bytes:
        if self.links:
            return self.checked(super().value(i))
        if not sigbus.CAUGHT:
            self.check_unchanged()
        start = int(self.starts[i])
        return self.checked(self.data[start : start + int(self.sizes[i])].tobytes())

    def checked(self, read: bytes) -> bytes:
        self.watch.check()
        return read

    def mappings(self) -> list[Array]:
        return [] if self.pending_bytes else [self.data]

    def read_ahead(self, ids: Ids) -> None:
        if not self.pending_bytes:
            self._located(ids).read_ahead()


def _lie_within(starts: Array, sizes: Array, size: int) -> bool:
    return bool(starts.min() >= 0 and sizes.min() >= 0 and (sizes <= size - starts).all())
