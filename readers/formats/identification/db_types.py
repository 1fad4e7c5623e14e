"""Tells the `db_type` of a file or folder, and refuses a file that is recognisably something else."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import (
    GZIP_MAGIC,
    NET,
    NPZ,
    ZIP,
    ZSTD,
    FileType,
    by_signature,
    by_suffix,
    looks_like,
    wrong_type,
)
from blobflow.readers.formats.images.listings import is_image
from blobflow.readers.formats.registry import FORMATS, MARKERS, UNMARKED_FILE, UNMARKED_FOLDER
from blobflow.readers.io.byte_source import ByteSource, LocalFile


def folder_type(path: Path) -> str | None:
    """The type of the database that a folder is, if it is one."""
    return next((db_type for db_type, marker in MARKERS.items() if os.path.exists(path / marker)), None)


def _registered_type(name: str, head: bytes) -> FileType | None:
    """Returns the first format's type whose signature fits. A type with no signature goes by the file's suffix."""
    if head.startswith(GZIP_MAGIC):  # `looks_like` looks inside
        return None
    types = (format.file_type for format in FORMATS.values() if format.file_type and not format.file_type.is_text)
    return next(
        (t for t in types if (t.starts(head) if t.signature else name.lower().endswith(tuple(t.suffixes.split())))),
        None,
    )


def file_type(file: ByteSource) -> FileType | None:
    """Like `looks_like`, but where the first bytes cannot tell, it reads further into the file."""
    name, head = file.file_name, file.head()
    found = _registered_type(name, head) or looks_like(name, head)
    if found is ZIP:
        try:
            with zipfile.ZipFile(file.local_path()) as archive:
                return NPZ if any(member.endswith(".npy") for member in archive.namelist()) else ZIP
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
            return NPZ if by_suffix(name) is NPZ else ZIP
    if head and not (found and found.db_type) and not by_signature(name, head):
        for format in FORMATS.values():
            if format.probe and format.probe(file, found):
                return format.file_type
    return found


def claims_data_set(name: str) -> bool:
    """Whether a name has the suffix of a data set, whatever the file holds."""
    return bool((named := by_suffix(name)) and named.db_type)


def known_type(file: ByteSource) -> str | None:
    """The `db_type` of a file or folder that is recognisably a data set. A folder of images is not recognised."""
    if folder := file.folder:
        return folder_type(folder)
    found = file_type(file)
    if found and found.db_type:
        return found.db_type
    return UNMARKED_FOLDER if is_image(os.fsencode(file.file_name)) else None


def _unmarked_type(file: ByteSource) -> str | None:
    """The `db_type` for any folder, and for a file that is empty or cannot be read, whose store will say why."""
    return UNMARKED_FOLDER if file.folder else None if file.head() else UNMARKED_FILE


def type_of(file: ByteSource) -> str:
    """The `db_type` with which to open a file or folder. Raises DataError for a file that is no data set."""
    if db_type := known_type(file) or _unmarked_type(file):
        return db_type
    raise wrong_type(DataError, file.name, file_type(file), "a data set")


def shard_types(files: Sequence[ByteSource]) -> list[str | None]:
    """The `db_type` of each of several files, and None for one that is no data set."""
    known = [(file, known_type(file)) for file in files]
    usual = {Path(file.name).suffix: t for file, t in known if t not in (None, UNMARKED_FOLDER, *MARKERS)}

    def presumed(file: ByteSource) -> str | None:
        """A shard that is empty or starts with damage is of the type of the others that have its suffix."""
        if file.folder:
            return UNMARKED_FOLDER
        if file_type(file) and not claims_data_set(file.file_name):
            return None
        return usual.get(Path(file.name).suffix) or _unmarked_type(file)

    return [db_type or presumed(file) for file, db_type in known]


def check_type(file: ByteSource, db_type: str) -> None:
    """Refuses a file that is to be opened as `db_type`, but is recognisably something else."""
    expected, marker = FORMATS[db_type].file_type, FORMATS[db_type].marker
    if marker and (folder := file.folder):
        file = LocalFile(folder / marker, os.path.join(file.name, marker))
    head = file.head()
    if not (head and expected and (expected.signature or expected.is_text)) or expected.starts(head):
        return
    found = by_signature(file.file_name, head) if expected.is_text else file_type(file)
    if expected.is_text and (
        found is None or found.is_text or found is NET or head.startswith(GZIP_MAGIC) or found is ZSTD
    ):
        return
    if found and not found.db_type:
        raise wrong_type(DataError, file.name, found, "a data set")
    if found and found is not expected and by_signature(file.file_name, head):  # a name does not overrule db_type
        raise DataError(
            f"{file.name} is not {expected.description}: it looks like {found.description}",
            f'leave db_type out, or set it to "{found.db_type}"',
        )
