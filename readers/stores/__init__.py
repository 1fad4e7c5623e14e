"""Opens or writes a database by its path and type."""

import glob
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from blobflow.proto.errors import DataError, NetError, did_you_mean
from blobflow.readers.stores.base import Store
from blobflow.readers.stores.image_folder import open_image_folder
from blobflow.readers.stores.leveldb_store import LevelDB, replace_leveldb
from blobflow.readers.stores.lmdb_store import LMDB, MAGIC, replace_lmdb
from blobflow.readers.stores.mapped import Joined
from blobflow.readers.stores.minidb import MiniDB, write_minidb
from blobflow.readers.stores.protodb import ProtoDB
from blobflow.runtime.folder import Folder

# Each takes the path, the name for messages, and how many records are enough (None: all).
STORES: dict[str, Callable[[Path, str, int | None], Store]] = {
    "leveldb": LevelDB,
    "lmdb": LMDB,
    "minidb": MiniDB,
    "protodb": ProtoDB,
}
# CreateDB opens these too, but they cannot hold saved blobs.
DATA_SETS = STORES | {"images": open_image_folder}
# Each makes a database of (key, value) records, which appears whole or not at all.
WRITERS: dict[str, Callable[[Path, Iterable[tuple[bytes, bytes]]], None]] = {
    "leveldb": replace_leveldb,
    "lmdb": replace_lmdb,
    "minidb": write_minidb,
}
# The file that makes a folder a database.
MARKERS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
_SUFFIXES = {".mdb": "lmdb", ".lmdb": "lmdb", ".protodb": "protodb"}


def check_db_type(db_type: str, known: Collection[str] = STORES) -> None:
    if db_type and db_type.lower() not in known:
        raise NetError(f'unknown db_type "{db_type}"', did_you_mean(db_type, known, f"use {', '.join(known)}"))


def folder_type(path: Path) -> str | None:
    """The type of the database that a folder is, if it is one."""
    return next((db_type for db_type, marker in MARKERS.items() if os.path.exists(path / marker)), None)


def type_of(path: Path, name: str) -> str:
    if path.is_dir():
        return folder_type(path) or "images"
    if path.is_file() and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            head = file.read(28)
        if head.find(MAGIC) in (16, 24):  # after the page header, whose size depends on the version
            return "lmdb"
        # A minidb starts with the length of a key, whose upper bytes are zero.
        if head[:1] == b"\n" and any(head[2:4]) and path.suffix.lower() != ".minidb":
            return "protodb"
    return _SUFFIXES.get(path.suffix.lower(), "minidb")


@dataclass(frozen=True)
class Location:
    """A database that has not been opened. `name` may be a glob."""

    folder: Folder
    name: str
    db_type: str = ""

    def files(self) -> list[str]:
        path = self.folder.to_read(self.name)
        if os.path.exists(path):
            return [self.name]
        if glob.escape(self.name) != self.name:
            if names := glob.glob(self.name, root_dir=self.folder.root, recursive=True):
                return sorted(names, key=os.fsencode)
            raise DataError(f"no database matches {self.name}", f"relative paths start at {self.folder.root}")
        try:
            neighbours = os.listdir(path.parent)
        except OSError:
            neighbours = []
        raise DataError(
            f"database {self.name} does not exist", did_you_mean(path.name, neighbours, f"looked for {path}")
        )

    def open(self, limit: int | None = None) -> Store:
        """With `limit`, the store may end after that many records, and nothing is written."""
        parts: list[Store] = []
        for name in self.files():
            path = self.folder.to_read(name)
            parts.append(DATA_SETS[self.db_type.lower() or type_of(path, name)](path, name, limit))
            if limit and sum(map(len, parts)) >= limit:
                break
        return parts[0] if len(parts) == 1 else Joined(parts, self.name)
