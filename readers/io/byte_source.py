"""Byte sources: where a data set's files are kept. A format reads any of them, and knows nothing else of its files.

To read from another place, such as an object store, subclass `ByteSource` and add its URL scheme to `SCHEMES`.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO

from blobflow.proto.errors import DataError, did_you_mean
from blobflow.proto.file_types import head_of
from blobflow.readers.io.mapping import opened
from blobflow.readers.io.watch import Watch
from blobflow.runtime.system.sandbox import PathSandbox, is_pattern


class ByteSource(ABC):
    """A named file, which need not exist. Making one reads nothing."""

    name: str  # as the user wrote it, for messages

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


# The byte source for each URL scheme. It must refuse a name that the sandbox does not allow.
SCHEMES: dict[str, Callable[[str, PathSandbox], ByteSource]] = {
    "": lambda name, sandbox: LocalFile(sandbox.to_read(name), name, sandbox),
}


def byte_source(name: str, sandbox: PathSandbox) -> ByteSource:
    """Returns the byte source for a name. One that does not start with a known scheme and "://" is a local path."""
    scheme, is_url, _ = name.partition("://")
    return SCHEMES[scheme if is_url and scheme in SCHEMES else ""](name, sandbox)
