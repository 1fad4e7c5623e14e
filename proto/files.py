"""Reading and writing whole files, with errors that name them."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from blobflow.proto.atomic import copy_permissions, replace, staging_folder
from blobflow.proto.errors import DataError

PathLike: TypeAlias = str | os.PathLike[str]

_BUFFER_BYTES = 1 << 18  # with the default, every few small records cost a system call

MAX_MESSAGE_BYTES = 1 << 31  # protobuf's own limit


def read_message(path: PathLike) -> bytes:
    """The bytes of a file that holds one message."""
    try:
        if os.path.getsize(path) >= MAX_MESSAGE_BYTES:
            raise DataError(f"cannot read {path}: it is larger than the limit of 2 GiB for a net or program")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns an OSError into a DataError that names the file."""
    try:
        yield
    except OSError as error:
        is_url = re.search(r"(^|/)(s3|gs|https?):/", os.fspath(path))
        hint = "blobflow writes only to disks: write a file, and then upload it" if is_url else ""
        raise DataError(f"cannot write {path}: {error.strerror or error}", hint) from error


def check_writable(path: PathLike) -> None:
    """Raises DataError now if `path` could not be written after a long job. It leaves no temporary file."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if not (target.is_char_device() or target.is_fifo()):
            tempfile.TemporaryFile(dir=target.parent).close()


@contextlib.contextmanager
def write_whole(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a file for an atomic write: it replaces `path` once complete, and a failure leaves the old one."""
    target, owner = Path(os.path.realpath(path)), os.getpid()
    with writing(path):
        if target.is_char_device() or target.is_fifo():  # renaming would replace /dev/null itself
            with open(target, "wb") as file:
                yield file
            return
        with staging_folder(target.parent) as staging:
            with open(staged := staging / "draft", "xb", _BUFFER_BYTES) as file:
                copy_permissions([target], staged)
                try:
                    yield file
                finally:
                    if os.getpid() != owner:  # a forked child must not write its copy of the buffer
                        file.raw.close()  # type: ignore[attr-defined]
                file.flush()
                os.fsync(file.fileno())
            replace(staged, target)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields an empty temporary folder, and the real path that it is to `replace`. Removes what is left of it."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.exists() and not target.is_dir():
            raise DataError(f"cannot write {path}: it is a file, and this type of database is a folder")
        with staging_folder(target.parent) as staging:
            (staged := staging / "draft").mkdir()
            yield staged, target
