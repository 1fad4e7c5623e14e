"""Image files at URLs. Each is downloaded into the cache when it is about to be read."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.formats.images.image_folder import MOST_BYTES, ImageFiles
from blobflow.readers.formats.images.listings import Names
from blobflow.readers.io.byte_source import REQUESTS
from blobflow.readers.io.remote import cache
from blobflow.readers.io.remote.client import Missing, Stat
from blobflow.readers.io.remote.file import KEY_LENGTH, Background, RemoteFile
from blobflow.readers.stores.store import Ids, RecordIndices
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.pool import in_parallel


class ListedFiles(Sequence[RemoteFile]):
    """Some files of a folder's listing. Each is made on demand, since a million objects would take a gigabyte."""

    def __init__(self, folder: RemoteFile, paths: Sequence[str], listing: Mapping[str, Stat | None]) -> None:
        stats = [listing[path] for path in paths]
        self._folder, self._paths = folder, Names.of([path.encode() for path in paths])
        self._sizes = np.array([stat.size if stat else -1 for stat in stats], np.int64)
        self._tags = Names.of([stat.tag.encode() if stat else b"" for stat in stats])
        self._unlisted: dict[int, RemoteFile] = {}  # a web page gives no versions, so each file keeps the one it finds

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, i: Any) -> Any:
        size, path = int(self._sizes[i]), self._paths[i].decode()
        if size < 0:
            return self._unlisted.get(i) or self._unlisted.setdefault(i, self._folder.at(path))
        return self._folder.at(path, Stat(size, self._tags[i].decode()))


class RemoteImages(ImageFiles):
    """The parser reads the cache's folder like a folder of images, and calls `value` for a file that has gone."""

    is_remote = True

    def __init__(
        self,
        name: str,
        files: Sequence[RemoteFile],
        keys: Sequence[str],
        labels: Array | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        super().__init__(cache.folder(), name, Names.of(list(map(os.fsencode, keys))), labels, classes)
        self._remote, self._background = files, Background.shared()
        self._entries = np.zeros(len(files), f"S{KEY_LENGTH + 1}")  # each file's name in the cache, once it is known
        self._sizes = np.full(len(files), -1, np.int64)

    def names(self, ids: Ids) -> Ids:
        return ids * self._entries.itemsize + self._entries.ctypes.data

    def _size(self, i: int) -> int:
        with contextlib.suppress(Missing):
            return self._remote[i].size
        return 0

    def _fetch(self, i: int) -> None:
        if 0 < (size := self._size(i)) <= MOST_BYTES:
            self._entries[i], self._sizes[i] = self._remote[i].local_path().name, size

    def _lacking(self, ids: Ids) -> list[int]:
        lacking: list[int] = ids[super().ranges(ids).sizes != self._sizes[ids]].tolist()
        return list(dict.fromkeys(lacking))

    def ranges(self, ids: Ids) -> RecordIndices:
        in_parallel(self._fetch, self._lacking(ids), REQUESTS)
        return RecordIndices(ids, np.maximum(self._sizes[ids], 0))

    def size_of(self, ids: Ids) -> Array:
        return np.array(in_parallel(self._size, ids.tolist(), REQUESTS), np.int64)

    def read_ahead(self, ids: Ids) -> None:
        self._background.start(self._fetch, self._lacking(ids))

    def value(self, i: int) -> bytes:
        size = self._remote[i].size
        if not 0 < size <= MOST_BYTES:
            too_large = f"the file has {size} bytes, and the limit for an image is {MOST_BYTES}"
            raise DataError(too_large if size else "the file is empty")
        return self._remote[i].read_range(0, size)
