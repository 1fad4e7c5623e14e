"""Opens or writes a database by its path and type."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from blobflow.proto.errors import DataError, NetError, did_you_mean
from blobflow.readers.stores import npy
from blobflow.readers.stores.arrays import Arrays, open_npy, open_npz
from blobflow.readers.stores.base import Store
from blobflow.readers.stores.image_folder import ImageFiles, is_image, open_image_folder, warn_of_undecodable
from blobflow.readers.stores.leveldb_store import LevelDB, replace_leveldb
from blobflow.readers.stores.listings import Names, is_undecodable
from blobflow.readers.stores.lmdb_store import LMDB, MAGIC, write_lmdb
from blobflow.readers.stores.mapped import Joined
from blobflow.readers.stores.mapping import GZIP_MAGIC, opened
from blobflow.readers.stores.minidb import MiniDB, write_minidb
from blobflow.readers.stores.protodb import ProtoDB
from blobflow.readers.stores.tar import Tar
from blobflow.readers.stores.tfrecord import TFRecord
from blobflow.runtime.folder import Folder, is_pattern
from blobflow.runtime.work import default_threads

# Each takes the path, the name for messages, and how many records are enough (None: all).
STORES: dict[str, Callable[[Path, str, int | None], Store]] = {
    "leveldb": LevelDB,
    "lmdb": LMDB,
    "minidb": MiniDB,
    "protodb": ProtoDB,
}
# These take the names of the arrays that are wanted instead.
_ARRAYS: dict[str, Callable[[Path, str, Sequence[str]], Store]] = {"npy": open_npy, "npz": open_npz}
_FILES = STORES | {"images": open_image_folder, "tar": Tar, "tfrecord": TFRecord}
# What CreateDB opens. Only STORES can hold saved blobs.
DATA_SETS = sorted([*_FILES, *_ARRAYS])
# Each makes a database of (key, value) records, which appears whole or not at all.
WRITERS: dict[str, Callable[[Path, Iterable[tuple[bytes, bytes]]], None]] = {
    "leveldb": replace_leveldb,
    "lmdb": write_lmdb,
    "minidb": write_minidb,
}
# The file that makes a folder a database.
MARKERS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
# For a file whose first bytes do not tell, as when they are damaged. A shard's number or ".gz" may follow.
_SUFFIXES = {"mdb": "lmdb", "tgz": "tar", "tfrec": "tfrecord", "tfrecords": "tfrecord"}
_SUFFIXES |= {suffix: suffix for suffix in ("lmdb", "minidb", "npy", "npz", "protodb", "tar", "tfrecord")}
_SUFFIX = re.compile(rf"\.({'|'.join(_SUFFIXES)})(-\d+(-of-\d+)?)?(\.gz)?$")
_FEW_SHARDS = 8  # so few may each keep files open, or stay unpacked from the start
_HEAD_BYTES = 1 << 12
_OTHER_PACKING = {b"BZh91AY": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def check_db_type(db_type: str, known: Collection[str] = STORES) -> None:
    if db_type and db_type.lower() not in known:
        raise NetError(f'unknown db_type "{db_type}"', did_you_mean(db_type, known, f"use {', '.join(known)}"))


def folder_type(path: Path) -> str | None:
    """The type of the database that a folder is, if it is one."""
    return next((db_type for db_type, marker in MARKERS.items() if os.path.exists(path / marker)), None)


def type_of(path: Path, name: str) -> str:
    if path.is_dir():
        return folder_type(path) or "images"
    if db_type := known_type(path, name):
        return db_type
    head = _head(path)  # a minidb starts with the length of a key, whose upper bytes are zero
    return "protodb" if head[:1] == b"\n" and any(head[2:4]) else "minidb"


def known_type(path: Path, name: str) -> str | None:
    """The type of a file whose first bytes or name leave no doubt."""
    head = _head(path)
    if head[:28].find(MAGIC) in (16, 24):  # after the page header, whose size depends on the version
        return "lmdb"
    if packed := head.startswith(GZIP_MAGIC) and not TFRecord.starts_like(head):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, _HEAD_BYTES)
    if TFRecord.starts_like(head) or Tar.starts_like(head):
        return "tfrecord" if TFRecord.starts_like(head) else "tar"
    if head.startswith(npy.MAGIC):
        return "npy"
    for magic, packing in _OTHER_PACKING.items():
        if head.startswith(magic):
            raise DataError(f"cannot read {name}: it is compressed with {packing}", "unpack it, or use gzip")
    if suffix := _SUFFIX.search(path.name.lower()):
        return _SUFFIXES[suffix[1]]
    if packed:  # with no tar's mark inside, so if it is anything, it is a TFRecord that starts with damage
        return "tfrecord"
    if head.startswith(b"PK\3\4"):
        return "npz"
    if is_image(os.fsencode(path.name)):
        return "images"
    return "minidb" if any(head[:2]) and head[2:4] == b"\0\0" else None


def _head(path: Path) -> bytes:
    """Empty for what cannot be read: the store says why."""
    with contextlib.suppress(DataError), opened(path, "") as file:
        return file.read(_HEAD_BYTES)
    return b""


@dataclass(frozen=True)
class Location:
    """A database that has not been opened. `name` may be a glob."""

    folder: Folder
    name: str
    db_type: str = ""
    wanted: tuple[str, ...] = ()  # of a NumPy file, the arrays to open. By default, all.
    listed: tuple[str, ...] = ()  # its files, if `name` only describes them

    def files(self) -> list[str]:
        if self.listed:
            return [file for name in self.listed for file in Location(self.folder, name).files()]
        path = self.folder.to_read(self.name)
        if os.path.exists(path):
            return [self.name]
        if is_pattern(self.name) and (names := self.folder.matches(self.name)):
            return names
        if self.name.startswith("~"):
            raise DataError(f"{self.name} does not exist", "only a shell replaces ~, and not in quotes: write it out")
        if is_pattern(self.name):
            raise DataError(f"no database matches {self.name}", f"relative paths start at {self.folder.root}")
        try:
            neighbours = os.listdir(path.parent)
        except OSError:
            neighbours = []
        raise DataError(
            f"database {self.name} does not exist", did_you_mean(path.name, neighbours, f"looked for {path}")
        )

    def paths(self) -> list[Path]:
        return [self.folder.root / name for name in self.files()]

    def open(self, limit: int | None = None) -> Store:
        """With `limit`, the store may end after that many records, and nothing is written."""
        names = self.files()
        picture = next((name for name in names if is_image(os.fsencode(os.path.basename(name)))), None)
        if names != [self.name] and picture and self._type(picture) == "images":
            return self._pictures(names)
        types = self._types(names)
        open_one = partial(self._open, limit=limit, among_many=len(names) > _FEW_SHARDS)
        first = open_one(names[0], types[0])
        if len(names) == 1:
            return first
        if isinstance(first, ImageFiles):
            raise DataError(f"{self.name} matches several folders", "give the one folder that holds the class folders")
        parts = [first]
        if limit:
            for name, db_type in zip(names[1:], types[1:], strict=True):
                if sum(map(len, parts)) >= limit and not isinstance(first, Arrays):  # any of those may be ragged
                    break
                parts.append(open_one(name, db_type))
        else:
            with ThreadPoolExecutor(default_threads()) as pool:  # each is scanned, and perhaps unpacked
                parts += pool.map(open_one, names[1:], types[1:])
        return Joined(parts, self.name)

    def holds_arrays(self) -> bool:
        return self._type(self.files()[0]) in _ARRAYS

    def _path(self, name: str) -> Path:
        return self.folder.to_read(name)

    def _type(self, name: str) -> str:
        return self.db_type.lower() or type_of(self._path(name), name)

    def _types(self, names: Sequence[str]) -> list[str]:
        types = list(map(self._type, names))
        # A minidb has no mark, so a shard that is empty or starts with damage passes for one, unlike its neighbours.
        marked = {Path(name).suffix: t for name, t in zip(names, types, strict=True) if t in ("tar", "tfrecord")}
        types = [marked.get(Path(name).suffix, t) if t == "minidb" else t for name, t in zip(names, types, strict=True)]
        if len(set(types)) > 1 and set(types) - STORES.keys():
            examples = ", ".join(f"{names[types.index(db_type)]} is {db_type}" for db_type in dict.fromkeys(types))
            raise DataError(f"{self.name} matches files of different types: {examples}", "narrow the glob")
        return types

    def _open(self, name: str, db_type: str, limit: int | None, among_many: bool) -> Store:
        if db_type in _ARRAYS:
            return _ARRAYS[db_type](self._path(name), name, self.wanted)
        store = _FILES[db_type](self._path(name), name, limit)
        if among_many:
            store.shed()
        return store

    def _pictures(self, names: Sequence[str]) -> Store:
        files = list(map(os.fsencode, names))
        if not self.listed:
            warn_of_undecodable(self.name, [file for file in files if is_undecodable(os.path.basename(file))])
            files = [file for file in files if is_image(os.path.basename(file))]
        return ImageFiles(self.folder.root, self.name, Names.of(files))


@dataclass(frozen=True)
class InMemory(Location):
    """A store that is in no file."""

    store: Store = field(kw_only=True)

    def paths(self) -> list[Path]:
        return []

    def open(self, limit: int | None = None) -> Store:
        return self.store
