"""Files of records end to end that say where they stop, compressed or not."""

from abc import abstractmethod
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import compression_of
from blobflow.readers.io.compression import decompressed
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import new_lock

_FIRST_BYTES = 1 << 20
_LARGE_BYTES = 1 << 20  # of a file whose scan may wait for the disk, however few records it has


class FramedFile(MappedFile):
    """A damaged stretch of the file counts as one record, which is then refused when it is parsed.

    So a reader that skips loses nothing else, and one that does not still gives the good records before it.
    The index of a compressed file ends with its unpacked size and the digests of its sample. So once that is cached,
    only reading its records unpacks it.
    """

    compressions: tuple[str, ...] = ("gzip",)  # those that the format may have around it
    cut = False  # the compressed stream around the records ends early

    @staticmethod
    @abstractmethod
    def starts_like(head: bytes) -> bool:
        """Whether a file's first bytes are of this format."""

    def prepare(self, head: bytes) -> None:
        found = compression_of(head)
        self.compression = found if found in self.compressions and not self.starts_like(head) else None
        self._data = None if self.compression else self.watch.data
        self._lock, self._whole = new_lock(), True

    def build(self, limit: int | None) -> Index:
        if not self.compression:
            return self.scan(limit)
        most = limit and _FIRST_BYTES
        while True:
            self._data = data = self._unpacked(most)
            if not (most and limit) or len(data) < most or len(self.scan(limit + 2)[0]) > limit + 1:
                break
            most *= 8
        self._whole, index = not limit, self.scan(limit)
        self.index, (self.starts, self.sizes) = index, index[:2]
        digests = b"".join(MappedFile.sample_digest(self, *each) for each in enumerate(self.sample().tolist()))
        return [*index, np.concatenate([[len(data)], np.frombuffer(digests, np.int64)])]

    def sample_digest(self, number: int, i: int) -> bytes:
        return self.index[-1][1 + number :][:1].tobytes() if self.compression else super().sample_digest(number, i)

    def release_resources(self) -> None:
        if self.compression and self._whole:
            self._data = None

    def is_worth_caching(self, index: Index) -> bool:
        return bool(self.compression) or len(self.data) >= _LARGE_BYTES or super().is_worth_caching(index)

    def data_size(self, index: Index) -> int:
        return int(index[-1][:1].sum()) if self.compression else len(self.data)

    @property
    def is_sequential(self) -> bool:
        return bool(self.compression)

    @property
    def pending_bytes(self) -> int:
        return max(1, self.data_size(self.index)) if self._data is None else 0

    @property
    def data(self) -> Array:
        if (data := self._data) is None:
            with self._lock:
                if (data := self._data) is None:
                    data = self._unpacked(None)
                    if len(data) != self.data_size(self.index):
                        raise DataError(f"{self.name} changed while it was being read", "open it again")
                    self._data = data
        return data

    def _unpacked(self, most: int | None) -> Array:
        """Decompresses the mapping, which holds the file as it was opened even if it has since been replaced."""
        try:
            data, self.cut = decompressed(self.watch.data, self.compression == "zlib", self.name, most)
        finally:
            self.check_unchanged()
        if most is None:
            self.watch.rely_on(data)
        return data


def grown(array: Array) -> Any:
    return np.concatenate([array, np.empty_like(array)])
