"""Files of records end to end that say where they stop, with or without gzip around them."""

import gzip
from abc import abstractmethod
from typing import IO, Any

import numpy as np

from blobflow.readers.stores.index_cache import Index
from blobflow.readers.stores.mapped import MappedFile
from blobflow.readers.stores.mapping import GZIP_MAGIC, mapped, unpacked
from blobflow.runtime.values import Array

_FIRST_BYTES = 1 << 20
_FEW = 256  # so few records are scanned faster than a cache file is read


class FramedFile(MappedFile):
    """A damaged stretch of the file counts as one record, which is then refused when it is parsed.

    So a reader that skips loses nothing else, and one that does not still gives the good records before it.
    """

    cut = False  # the gzip around the records ends early

    @staticmethod
    @abstractmethod
    def starts_like(head: bytes) -> bool:
        """Whether a file's first bytes are of this format."""

    def contents(self, file: IO[bytes], limit: int | None) -> Array:
        head = file.read(512)
        if not head.startswith(GZIP_MAGIC) or self.starts_like(head):
            return mapped(file)
        most = limit and _FIRST_BYTES
        while True:
            file.seek(0)
            with gzip.open(file) as stream:
                self.data, self.cut = unpacked(stream, self.name, most)
            if not (most and limit) or len(self.data) < most or len(self.scan(limit + 2)[0]) > limit + 1:
                return self.data
            most *= 8

    def is_worth_caching(self, index: Index) -> bool:
        return len(index[0]) >= _FEW


def grown(array: Array) -> Any:
    return np.concatenate([array, np.empty_like(array)])
