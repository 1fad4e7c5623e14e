"""LevelDB, in key order, through plyvel.

LevelDB cannot open a database only to read: it takes the folder's lock, and rewrites its files. So a reader opens
a private folder, with links to the tables, which never change, and copies of the few other files.
"""

import contextlib
import itertools
import os
import re
import shutil
import struct
import tempfile
import time
import weakref
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blobflow.proto.atomic import replace, staging_folder
from blobflow.proto.errors import DataError
from blobflow.proto.files import staged_folder
from blobflow.readers.io import sigbus
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.mapping import mapped, scratch_file
from blobflow.readers.stores.store import Ids, Ranges, Store, show_key
from blobflow.runtime.ir.values import Array, offsets_of

_OWN_FILE = re.compile(r"CURRENT|LOCK|LOG(\.old)?|MANIFEST-\d+|\d+\.(log|ldb|sst|dbtmp)")
_ATTEMPTS = 20
_BLOCK = 1 << 15  # of a log or a manifest
_FRAGMENT = struct.Struct("<4xHB")  # of an entry in those: a checksum, its length and its kind
_FIRST, _MIDDLE = 2, 3  # the kinds that more must follow
_WRITE_SECONDS = 0.2  # in which a writer that is alive goes on with an entry
# A manifest record: checksum, length, "whole record", "next file number", 2**40. Without it the private database
# could give a new table the number of one that a writer has just begun, and empty that one through its link.
_SKIP_FILE_NUMBERS = bytes.fromhex("5c05cbc6 0700 01 03 808080808020")


def _plyvel(name: str) -> Any:
    try:
        import plyvel
    except ImportError as error:
        cause = "plyvel is not installed" if error.name == "plyvel" else f"plyvel does not load: {error}"
        raise DataError(f"cannot open the LevelDB {name}: {cause}", 'pip install "blobflow[leveldb]"') from None
    return plyvel


def _cause(error: Exception) -> str:
    said = error.args[0] if len(error.args) == 1 else getattr(error, "strerror", error)
    return said.decode(errors="replace") if isinstance(said, bytes) else str(said)


def _manifest(path: Path) -> tuple[str, bytes]:
    name = (path / "CURRENT").read_bytes().decode(errors="replace").strip()
    if not re.fullmatch(r"MANIFEST-\d+", name):
        raise OSError("its file CURRENT is damaged")
    return name, (path / name).read_bytes()


def _check_whole(log: Path, data: bytes) -> None:
    """Raises OSError if a log ends in an unfinished entry. LevelDB would drop it silently, and hide lost records."""
    at, kind = max(len(data) - 1, 0) & -_BLOCK, 0
    end = at + _BLOCK - _FRAGMENT.size
    while at <= min(end, len(data) - _FRAGMENT.size):
        size, kind = _FRAGMENT.unpack_from(data, at)
        if not kind:  # zeros, with which old writers make room
            return
        at += _FRAGMENT.size + size
    if at > len(data) or at < len(data) and at <= end or kind in (_FIRST, _MIDDLE):
        time.sleep(_WRITE_SECONDS)
        if log.stat().st_size == len(data):
            raise OSError(f"its file {log.name} is cut short, or its writer was killed")


def _mirror(path: Path, private: Path) -> None:
    """Fills a new folder with the database as it is at one moment."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        private.mkdir()
        try:
            name, manifest = _manifest(path)
            for file in filter(_OWN_FILE.fullmatch, os.listdir(path)):
                if file.endswith(".log"):
                    _check_whole(path / file, Path(shutil.copyfile(path / file, private / file)).read_bytes())
                elif file.endswith((".ldb", ".sst")):
                    _link(path / file, private / file)
            _check_whole(path / name, manifest)
            if _manifest(path) == (name, manifest):
                (private / name).write_bytes(manifest + bytes(-len(manifest) % _BLOCK) + _SKIP_FILE_NUMBERS)
                (private / "CURRENT").write_text(f"{name}\n")
                return
        except FileNotFoundError:  # a writer has merged it into another
            if not attempts_left:
                raise
        shutil.rmtree(private)
    raise OSError("it keeps changing")


def _link(table: Path, link: Path) -> None:
    try:
        link.hardlink_to(table.resolve())  # this kind outlasts a writer's deleting the table
    except OSError:
        link.symlink_to(table.absolute())


def _discard(opened: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves its parent's files alone
        opened.close()


class LevelDB(Store):
    """The records that the database held when it was opened. Only the keys are kept in memory."""

    def __init__(self, folder: ByteSource, limit: int | None = None) -> None:
        path, name = folder.local_path(), folder.name
        plyvel = _plyvel(name)
        self.name, self._error = name, plyvel.Error
        if not os.path.isfile(path / "CURRENT"):
            raise DataError(f"{name} is not a LevelDB: that is a folder with a file named CURRENT")
        self._keys, self._offsets = bytearray(), array("q", [0])
        self._copy: tuple[Array, Array] | None = None  # the values, and their offsets
        opened = contextlib.ExitStack()
        self._discard = weakref.finalize(self, _discard, opened, os.getpid())
        try:
            private = opened.enter_context(staging_folder(Path(tempfile.gettempdir()))) / "db"
            _mirror(path, private)
            self._db = opened.enter_context(plyvel.DB(str(private), paranoid_checks=True))
            with self._db.iterator(include_value=False, verify_checksums=True, fill_cache=False) as keys:
                for key in itertools.islice(keys, limit):
                    self._keys += key
                    self._offsets.append(len(self._keys))
        except (plyvel.Error, OSError) as error:
            raise DataError(f"cannot read {name}: {_cause(error)}") from error

    def release_resources(self) -> None:
        """Moves the values to a mapped scratch file, and closes the database, which keeps several files open."""
        with scratch_file(self.name) as file:
            sizes = [file.write(self.value(i)) for i in range(len(self))]
            file.flush()
            self._copy = mapped(file), offsets_of(sizes)
        self._discard()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def key(self, i: int) -> bytes:
        return bytes(self._keys[self._offsets[i] : self._offsets[i + 1]])

    def value(self, i: int) -> bytes:
        if self._copy:
            data, offsets = self._copy
            copied = data[offsets[i] : offsets[i + 1]].tobytes()
            if sigbus.is_lost(data.ctypes.data):
                raise DataError(f"cannot read {self.source(i)}: the disk with its temporary copy failed")
            return copied
        try:
            value: bytes | None = self._db.get(self.key(i), verify_checksums=True)
        except self._error as error:
            raise DataError(f"cannot read {self.source(i)}: {_cause(error)}") from error
        if value is None:
            raise DataError(f"cannot read {self.source(i)}: the database is damaged")
        return value

    def ranges(self, ids: Ids) -> Ranges:
        return Ranges.of([self.value(i) for i in ids.tolist()])


def replace_leveldb(path: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Writes a new LevelDB, which takes the place of any earlier one once complete."""
    plyvel = _plyvel(str(path))
    with staged_folder(path) as (staged, target):
        for file in os.listdir(target) if target.exists() else ():
            if not _OWN_FILE.fullmatch(file):
                raise DataError(
                    f"cannot write {path}: the folder holds {file}, which is no part of a LevelDB and would be lost",
                    "give the database a folder of its own",
                )
        try:
            with plyvel.DB(str(staged), create_if_missing=True) as db:
                for key, value in records:
                    if db.get(key) is not None:
                        raise DataError(f"cannot write {path}: the key {show_key(key)} is there twice")
                    db.put(key, value)
                db.compact_range()  # into tables, which readers link to instead of copying
        except plyvel.Error as error:
            raise DataError(f"cannot write {path}: {_cause(error)}") from error
        replace(staged, target)
