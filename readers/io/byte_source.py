"""Byte sources: where a data set's files are kept. A format reads any of them, and knows nothing else of its files.

To read from another place than a disk or a URL, subclass `ByteSource` and add its URL scheme to `SCHEMES`.
"""

import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from blobflow.proto.errors import DataError, did_you_mean
from blobflow.proto.file_types import head_of
from blobflow.readers.io.mapping import opened
from blobflow.readers.io.watch import Watch
from blobflow.runtime.system.sandbox import PathSandbox, is_pattern
from blobflow.runtime.system.urls import URL_SCHEMES, is_url
from blobflow.runtime.threads.pool import in_parallel

REQUESTS = 32  # small requests that are in flight at once


class Unreachable(DataError):
    """A remote file could not be fetched whole and unchanged. That says nothing of its records, so none is skipped."""


class ByteSource(ABC):
    """A named file, which need not exist. Making one reads nothing."""

    name: str  # as the user wrote it but without secrets, for messages
    is_remote = False

    @property
    def file_name(self) -> str:
        """The last part of the name, whose suffix may tell the format."""
        return PurePath(self.name).name

    @property
    def folder(self) -> Path | None:
        """The local folder that the name leads to, if it leads to one. A database or a set of images may be one."""
        return None

    @property
    @abstractmethod
    def identity(self) -> str:
        """The key of the file's cached index. All names for one file give the same, and no other file does."""

    @abstractmethod
    def expand(self) -> list[str]:
        """Returns the name itself, or the files that it matches as a pattern. Raises DataError if there are none."""

    @abstractmethod
    def head(self) -> bytes:
        """Returns the first `HEAD_BYTES`, which tell the format, or no bytes if the file cannot be read."""

    @abstractmethod
    def local_path(self) -> Path:
        """Returns a path from which the whole file can be mapped. A remote source fetches it into a cache first."""

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], Watch]]:
        """Yields the file, to read ranges of, and its mapping, which outlasts the block. Raises DataError."""
        path = self.local_path()
        with opened(path, self.name) as file:
            yield file, Watch(path, self.name, file)

    @property
    def size(self) -> int:
        return self._status().st_size

    @property
    def version(self) -> str:
        """A text that changes when the contents do."""
        return str(self._status().st_mtime_ns)

    def _status(self) -> os.stat_result:
        with opened(self.local_path(), self.name) as file:
            return os.fstat(file.fileno())

    def read_range(self, start: int, stop: int) -> bytes:
        """Returns the bytes from `start` up to `stop` or the file's end. Any thread may call it. Raises DataError."""
        with opened(self.local_path(), self.name) as file:
            file.seek(start)
            return file.read(max(0, min(stop, os.fstat(file.fileno()).st_size) - start))

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:  # noqa: B027 (a local file needs no download)
        """Starts to download these ranges for `read_range`, and does not wait."""

    def random_access(self) -> IO[bytes]:
        """Returns a seekable file that fetches only the ranges that are read. It is for one thread."""
        return _RangeReader(self)  # type: ignore[return-value]

    @property
    def open_folder(self) -> Path | None:
        """The local folder that holds the file, if any path from there may be read without asking `beside`."""
        return None

    def beside(self, name: str) -> "ByteSource":
        """Returns the file at a path that starts at this file's folder."""
        raise DataError(f"{self.name} is not in a folder, so it cannot name the file {name}")


class _RangeReader(io.RawIOBase):
    def __init__(self, file: ByteSource) -> None:
        self._file, self._size, self._at = file, file.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._file.read_range(self._at, self._size if size < 0 else self._at + size)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class LocalFile(ByteSource):
    """A file or folder on this machine. `sandbox` is where `name` is matched if it is a pattern."""

    def __init__(self, path: Path, name: str | None = None, sandbox: PathSandbox | None = None) -> None:
        self._path, self.name, self._sandbox = path, str(path) if name is None else name, sandbox or PathSandbox()

    @property
    def folder(self) -> Path | None:
        return self._path if os.path.isdir(self._path) else None

    @property
    def identity(self) -> str:
        return os.path.realpath(self._path)

    def expand(self) -> list[str]:
        name, path = self.name, self._path
        if os.path.exists(path):
            return [name]
        if is_pattern(name) and (names := self._sandbox.matches(name)):
            return names
        if name.lower().startswith(tuple(f"{scheme}:/" for scheme in URL_SCHEMES)):
            raise DataError(f"{name.replace(':/', '://', 1)} was given as a path", "give a URL as a str, not a Path")
        if "://" in name:
            raise DataError(f"cannot read {name}", f"a URL must start with one of {'://, '.join(URL_SCHEMES)}://")
        if name.startswith("~"):
            raise DataError(f"{name} does not exist", "only a shell replaces ~, and not in quotes: write it out")
        if is_pattern(name):
            raise DataError(f"no database matches {name}", f"relative paths start at {self._sandbox.root}")
        try:
            neighbours = os.listdir(path.parent)
        except OSError:
            neighbours = []
        raise DataError(f"database {name} does not exist", did_you_mean(path.name, neighbours, f"looked for {path}"))

    def head(self) -> bytes:
        return head_of(self._path)

    def local_path(self) -> Path:
        return self._path

    @property
    def open_folder(self) -> Path | None:
        return None if self._sandbox.sealed else self._path.parent

    def beside(self, name: str) -> ByteSource:
        return byte_source(name if is_url(name) else os.path.join(os.path.dirname(self.name), name), self._sandbox)


# The byte source for each URL scheme. It must refuse a name that the sandbox does not allow.
SCHEMES: dict[str, Callable[[str, PathSandbox], ByteSource]] = {
    "": lambda name, sandbox: LocalFile(sandbox.to_read(name), name, sandbox),
}


def byte_source(name: str, sandbox: PathSandbox) -> ByteSource:
    """Returns the byte source for a name. One that does not start with a known scheme and "://" is a local path."""
    scheme, has_scheme, _ = name.partition("://")
    return SCHEMES[scheme.lower() if has_scheme and scheme.lower() in SCHEMES else ""](name, sandbox)


def read_files(files: Sequence[ByteSource]) -> list[bytes | DataError]:
    """Returns each file's contents, or why it has none. Remote ones are fetched in parallel. Raises Unreachable."""

    def read(file: ByteSource) -> bytes | DataError:
        try:
            return file.read_range(0, file.size)
        except Unreachable:
            raise
        except DataError as error:
            return error

    return in_parallel(read, files, REQUESTS) if any(file.is_remote for file in files) else list(map(read, files))
