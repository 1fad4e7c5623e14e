"""The files of a data set that is named by URLs: which they are, of what type, and how each is opened."""

import contextlib
import hashlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Self

import numpy as np

from blobflow.proto.errors import DataError, NetWarning, counted
from blobflow.proto.file_types import WHAT_IS_READ, by_suffix
from blobflow.readers.formats.identification.db_types import check_type, claims_data_set, known_type, type_of
from blobflow.readers.formats.identification.shards import check_complete, table_parts
from blobflow.readers.formats.images.image_folder import check_splits, warn_of_passed_over
from blobflow.readers.formats.images.listings import PassedOver, is_image, is_note
from blobflow.readers.formats.registry import FORMATS, MARKERS, UNMARKED_FOLDER, joined
from blobflow.readers.formats.remote.images import ListedFiles, RemoteImages
from blobflow.readers.io.byte_source import REQUESTS, SCHEMES, ByteSource, byte_source
from blobflow.readers.io.remote import cache
from blobflow.readers.io.remote.client import Missing
from blobflow.readers.io.remote.file import RemoteFile
from blobflow.readers.stores.store import Store
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import URL_SCHEMES
from blobflow.runtime.threads.pool import in_parallel

SCHEMES.update(dict.fromkeys(URL_SCHEMES, RemoteFile.of))

DOWNLOADS = 16  # files that are fetched at once
COUNTED_BYTES = 256 << 20  # the most that is downloaded only to give a length
_MOST_SUFFIXES = 8  # of each of which one file is checked before any record is read


class RemoteSet:
    """Each of `files` stays in the version in which it is first seen. A list may have local ones among them."""

    def __init__(
        self, name: str, files: Sequence[ByteSource], db_type: str, wanted: Sequence[str], images: Store | None = None
    ) -> None:
        self.name, self.files, self.db_type, self._wanted = name, files, db_type, wanted
        self._images = images
        self._sizes: list[int] | None = None

    @classmethod
    def find(
        cls, sandbox: PathSandbox, name: str, patterns: Sequence[str], db_type: str, wanted: Sequence[str]
    ) -> Self:
        files = [file for pattern in patterns for file in _matches(sandbox, pattern)]
        if [file.name for file in files] == [name] and isinstance(only := files[0], RemoteFile) and _is_folder(only):
            return cls._of_folder(only, db_type, wanted)
        if db_type in ("", UNMARKED_FOLDER) and any(map(_is_picture, files)):
            if not all(isinstance(file, RemoteFile) for file in files):
                raise DataError(f"{name} has both URLs and paths of images", "give one kind or the other")
            pictures = [file for file in files if isinstance(file, RemoteFile) and _is_picture(file)]
            _warn_of_others(name, [file.file_name for file in files])
            images = RemoteImages(name, pictures, [file.name for file in pictures])
            return cls(name, pictures, UNMARKED_FOLDER, (), images)
        return cls(name, files, db_type or _type_of_all(name, files), wanted)

    @classmethod
    def _of_folder(cls, folder: RemoteFile, db_type: str, wanted: Sequence[str]) -> Self:
        """Opens a folder as a local one would be: as an LMDB, as the parts of a table, or as classes of images."""
        start = folder.url.path.rstrip("/") + "/" * bool(folder.url.path)
        with contextlib.suppress(DataError):  # a bucket that may not be listed refuses what it lacks
            if (lmdb := folder.at(start + MARKERS["lmdb"])).size:
                return cls(folder.name, [lmdb], "lmdb", wanted)
        try:
            listed = folder.listing(deep=True)
        except Missing:
            if folder.url.path.endswith("/"):
                raise
            listed = {}
        paths = {folder.decoded(path[len(start) :]): path for path in listed}
        if not paths:
            raise DataError(f"database {folder.name} does not exist")
        if parts := [folder.at(paths[key], listed[paths[key]]) for key in table_parts(paths)]:
            return cls(folder.name, parts, db_type or _type_of_all(folder.name, parts), wanted)
        keys = [key for key in paths if is_image(os.fsencode(key.rpartition("/")[2]))]
        if not keys:
            raise _no_images_error(folder.name, list(paths))
        classes = sorted({key.partition("/")[0] for key in paths if "/" in key})
        inner = sorted((key for key in keys if "/" in key), key=_as_torchvision_sorts)
        _warn_of_others(folder.name, list(paths), len(keys) - len(inner) if inner else 0)
        holders = {key.partition("/")[0] for key in inner if key.count("/") == 1}
        check_splits(folder.name, classes, ({key.partition("/")[0] for key in inner} - holders).__contains__)
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[key.partition("/")[0]] for key in inner], np.int32) if inner else None
        pictures = ListedFiles(folder, [paths[key] for key in inner or keys], listed)
        images = RemoteImages(folder.name, pictures, inner or keys, labels, classes * bool(inner))
        return cls(folder.name, pictures, UNMARKED_FOLDER, (), images)

    def only(self, number: int) -> "RemoteSet":
        return RemoteSet(self.name, [self.files[number]], self.db_type, self._wanted)

    @property
    def is_streamed(self) -> bool:
        """Whether it has several files, each of which must be downloaded whole before its records can be counted."""
        return len(self.files) > 1 and self._images is None and not FORMATS[self.db_type].reads_ranges

    @property
    def sizes(self) -> list[int]:
        if self._sizes is None:
            self._sizes = in_parallel(_size_of, self.files, REQUESTS)
        return self._sizes

    @property
    def is_too_large_to_count(self) -> bool:
        return self.is_streamed and sum(self.sizes) > min(4 * COUNTED_BYTES, cache.limit_bytes())

    def fingerprint(self) -> str:
        """A digest of the files' sizes and versions. It leaves out their names, whose signatures expire."""
        versions = [(size, file.version) for size, file in zip(self.sizes, self.files, strict=True)]
        return hashlib.sha256(repr(versions).encode()).hexdigest()[:32]

    def first_with_records(self) -> int:
        filled = (number for number, file in enumerate(self.files) if file.size and len(self.open_file(number, 1)))
        return next(filled, 0)

    def open_file(self, number: int, limit: int | None = None) -> Store:
        file, open_store = self.files[number], FORMATS[self.db_type].open
        assert open_store
        with contextlib.ExitStack() as held:
            if isinstance(file, RemoteFile) and not FORMATS[self.db_type].reads_ranges:
                held.enter_context(file.downloaded())
            check_type(file, self.db_type)
            return open_store(file, limit, self._wanted)

    def open(self, limit: int | None) -> Store:
        """Opens all files as one store, or with `limit` enough of them for that many records."""
        if self._images is not None:
            return self._images
        parts: list[Store] = []
        if limit and self.is_streamed:
            while len(parts) < len(self.files) and sum(map(len, parts)) < limit:
                parts.append(self.open_file(len(parts), limit))
        else:
            if self.is_streamed and sum(self.sizes) > cache.limit_bytes():
                raise DataError(
                    f"this needs all of {self.name} at once, which is {sum(self.sizes) >> 20:,} MiB, "
                    f"and the cache holds {cache.limit_bytes() >> 20:,} MiB",
                    f"raise {cache.LIMIT_VARIABLE}, or name fewer shards. A stream needs only a few shards at a time, "
                    "unless it has indices, weights, buckets or a cache, or is part of a mix",
                )
            threads = DOWNLOADS if self.is_streamed else REQUESTS
            parts = in_parallel(partial(self.open_file, limit=limit), range(len(self.files)), threads)
        return joined(parts, self.name) if len(self.files) > 1 else parts[0]


def _size_of(file: ByteSource) -> int:
    return file.size


def _is_picture(file: ByteSource) -> bool:
    return is_image(os.fsencode(file.file_name))


def _as_torchvision_sorts(key: str) -> tuple[str, str, str]:
    folder, _, name = key.rpartition("/")
    return key.partition("/")[0], folder, name


def _matches(sandbox: PathSandbox, pattern: str) -> Sequence[ByteSource]:
    file = byte_source(pattern, sandbox)
    if not isinstance(file, RemoteFile):
        return [byte_source(name, sandbox) for name in file.expand()]
    files = file.matches()
    if file.url.is_glob:
        check_complete(sandbox, file.url.plain, [each.url.plain for each in files])
    return files


def _is_folder(file: RemoteFile) -> bool:
    """Whether a URL may be a folder. Some servers give one as an empty object."""
    try:
        return file.url.path.endswith("/") or not file.url.path or not (file.size or claims_data_set(file.file_name))
    except Missing:
        return True


def _type_of_all(name: str, files: Sequence[ByteSource]) -> str:
    """Tells the type from the first file, and checks one file of each other suffix."""
    first = next(filter(_size_of, files), files[0])
    named = by_suffix(first.file_name)
    if named and named.db_type in FORMATS and not FORMATS[named.db_type].reads_ranges:
        first.local_path()  # all of it is needed in any case, which spares a request for its first bytes
    db_type = type_of(first)
    by_ending = {re.sub(r"\d+", "0", PurePosixPath(file.file_name).suffix): file for file in [*files[::-1], first]}
    for other in list(by_ending.values())[:_MOST_SUFFIXES]:
        if other is not first and other.size and known_type(other) != db_type:
            raise DataError(
                f"{name} matches files of different types: {first.name} is {db_type}, and {other.name} is not",
                "narrow the glob",
            )
    return db_type


def _warn_of_others(name: str, names: Sequence[str], beside_classes: int = 0) -> None:
    encoded = map(os.fsencode, names)
    others = (each for each in encoded if not is_image(os.path.basename(each)) and not is_note(each))
    warn_of_passed_over(name, PassedOver.of(others))
    if beside_classes:
        left_out = counted(beside_classes, "image")
        warnings.warn(f"{name}: left out {left_out} beside the class folders", NetWarning, stacklevel=1)


def _no_images_error(name: str, keys: Sequence[str]) -> DataError:
    if MARKERS["leveldb"] in keys:
        return DataError(f"{name} is a LevelDB, which is read only from a disk", "copy its folder to one")
    if not (shards := Counter(re.sub(r"\d+", "*", key) for key in keys if claims_data_set(key))):
        return DataError(f"{name} is a folder with no images or shards: it holds files such as {keys[0]}", WHAT_IS_READ)
    pattern = f"{name.rstrip('/')}/{shards.most_common(1)[0][0]}"
    return DataError(f"{name} is a folder with no images", f"for its shards give a glob, such as {pattern}")
