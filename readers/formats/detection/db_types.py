"""Tells the `db_type` of a file or folder, and refuses a file that is recognisably something else."""

import contextlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import (
    GZIP_MAGIC,
    MINIDB,
    NPZ,
    ZIP,
    FileType,
    by_signature,
    by_suffix,
    head_of,
    looks_like,
    wrong_type,
)
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.formats.images.listings import is_image
from blobflow.readers.formats.registry import FORMATS, MARKERS

_TRIED_RECORDS = 16
_MINIDB_HEADER = 8  # bytes


def folder_type(path: Path) -> str | None:
    """The type of the database that a folder is, if it is one."""
    return next((db_type for db_type, marker in MARKERS.items() if os.path.exists(path / marker)), None)


def _registered_type(name: str, head: bytes) -> FileType | None:
    """Returns the first format's type whose signature fits. A type with no signature goes by the file's suffix."""
    if head.startswith(GZIP_MAGIC):  # `looks_like` looks inside
        return None
    types = (format.file_type for format in FORMATS.values() if format.file_type)
    return next(
        (t for t in types if (t.starts(head) if t.signature else name.lower().endswith(tuple(t.suffixes.split())))),
        None,
    )


def file_type(path: Path) -> FileType | None:
    """Like `looks_like`, but where the first bytes cannot tell, it reads further into the file."""
    head = head_of(path)
    found = _registered_type(path.name, head) or looks_like(path.name, head)
    if found is ZIP:
        try:
            with zipfile.ZipFile(path) as archive:
                return NPZ if any(name.endswith(".npy") for name in archive.namelist()) else ZIP
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
            return NPZ if by_suffix(path.name) is NPZ else ZIP
    if head and not (found and found.db_type) and not by_signature(path.name, head):
        if not found and len(head) <= _MINIDB_HEADER and not any(head[1:4]):  # it is cut before its first key
            return MINIDB
        # Keys need not be text, and nothing else marks a minidb.
        with contextlib.suppress(DataError):
            MiniDB(path, "", _TRIED_RECORDS)
            return MINIDB
    return found


def claims_data_set(name: str) -> bool:
    """Whether a name has the suffix of a data set, whatever the file holds."""
    return bool((named := by_suffix(name)) and named.db_type)


def known_type(path: Path) -> str | None:
    """The `db_type` of a file or folder that is recognisably a data set. A folder of images is not recognised."""
    if os.path.isdir(path):
        return folder_type(path)
    found = file_type(path)
    if found and found.db_type:
        return found.db_type
    return "images" if is_image(os.fsencode(path.name)) else None


def type_of(path: Path, name: str) -> str:
    """The `db_type` with which to open a path. Raises DataError for a file that is no data set."""
    if db_type := known_type(path):
        return db_type
    if os.path.isdir(path):
        return "images"
    if not head_of(path):  # an empty file holds no records, and the store says why any other cannot be read
        return "minidb"
    raise wrong_type(DataError, name, file_type(path), "a data set")


def shard_types(paths: Sequence[Path]) -> list[str | None]:
    """The `db_type` of each of several paths, and None for a file that is no data set."""
    types = list(map(known_type, paths))
    usual = {path.suffix: t for path, t in zip(paths, types, strict=True) if t not in (None, "images", *MARKERS)}

    def presumed(path: Path) -> str | None:
        """A shard that is empty or starts with damage is of the type of the others that have its suffix."""
        if os.path.isdir(path):
            return "images"
        if file_type(path) and not claims_data_set(path.name):
            return None
        return usual.get(path.suffix) or (None if head_of(path) else "minidb")

    return [db_type or presumed(path) for path, db_type in zip(paths, types, strict=True)]


def check_type(path: Path, name: str, db_type: str) -> None:
    """Refuses a file that is to be opened as `db_type`, but is recognisably something else."""
    expected, marker = FORMATS[db_type].file_type, FORMATS[db_type].marker
    if marker and os.path.isdir(path):
        path, name = path / marker, os.path.join(name, marker)
    head = head_of(path)
    if not (head and expected and expected.signature) or expected.starts(head):
        return
    found = file_type(path)
    if found and not found.db_type:
        raise wrong_type(DataError, name, found, "a data set")
    if found and found is not expected and by_signature(path.name, head):  # a name does not overrule db_type
        raise DataError(
            f"{name} is not {expected.description}: it looks like {found.description}",
            f'leave db_type out, or set it to "{found.db_type}"',
        )
