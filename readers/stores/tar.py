"""WebDataset: a tar in which files that follow each other and share a name up to its first dot are one sample."""

import numpy as np

from blobflow.readers.stores.base import show_key
from blobflow.readers.stores.framed import FramedFile, grown
from blobflow.readers.stores.index_cache import Index


class Tar(FramedFile):
    """A record is a sample's stretch of the archive, headers and all."""

    @staticmethod
    def starts_like(head: bytes) -> bool:
        return head[257:263] in (b"ustar\0", b"ustar ")

    def scan(self, limit: int | None) -> Index:
        from blobflow.readers.stores.tar_kernels import BLOCK, walk

        # Pages that are never written take no memory, so there is room for the most samples that could be there.
        room = limit + 3 if limit else len(self.data) // BLOCK + 4
        spans, keys = np.empty((room, 3), np.int64), np.empty(16 * room, np.uint8)
        while (result := walk(self.data.ctypes.data, len(self.data), spans, keys))[1] == 1:
            keys = grown(keys)
        starts, ends, key_ends = spans[: min(result[0], limit or room)].T.copy()
        return [starts, ends - starts, key_ends, keys[: key_ends[-1] if len(starts) else 0].copy()]

    def key(self, i: int) -> bytes:
        ends, keys = self.index[2:4]
        return keys[ends[i - 1] if i else 0 : ends[i]].tobytes()

    def source(self, i: int) -> str:
        if key := self.key(i):
            return f"{self.name}:{show_key(key)}"
        return f"{self.name} at byte {self.starts[i]}" + (f", after {show_key(self.key(i - 1))}" if i else "")
