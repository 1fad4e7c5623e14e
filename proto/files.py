"""Reading and writing whole files, with errors that name them."""

import contextlib
import os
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
    """Puts the system's errors in words that name the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: PathLike) -> None:
    """For a file that is written after long work. This leaves no temporary file, which a kill would leave behind."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if not (target.is_char_device() or target.is_fifo()):
            tempfile.TemporaryFile(dir=target.parent).close()


@contextlib.contextmanager
def write_whole(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, so a failure leaves the earlier one."""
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
    """An empty folder to `replace` the one at `path`, and where `path` really leads. What is left of it is removed."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.exists() and not target.is_dir():
            raise DataError(f"cannot write {path}: it is a file, and this type of database is a folder")
        with staging_folder(target.parent) as staging:
            (staged := staging / "draft").mkdir()
            yield staged, target
