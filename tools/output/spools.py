"""Spools a run's batches to disk until the output file is written, so that they need not fit in memory."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from blobflow.proto.errors import DataError
from blobflow.proto.files import writing

CHUNK_BYTES = 1 << 20


class Spools(contextlib.ExitStack):
    """Named, append-only byte streams on disk.

    If `lasting` is a folder, they are files in it, and a later process can resume from any `mark()`. Otherwise they are
    anonymous temporary files, so a killed job leaves nothing behind.
    """

    def __init__(self, output: Path, lasting: Path | None) -> None:
        super().__init__()
        self._output, self._lasting = output, lasting
        self._files: dict[str, IO[bytes]] = {}
        self.sizes: dict[str, int] = {}

    def append(self, name: str, data: bytes | memoryview, lasts: bool = True) -> None:
        with writing(self._output):
            self._file(name, lasts).write(data)
        self.sizes[name] = self.sizes.get(name, 0) + len(data)

    def rewound(self, name: str) -> IO[bytes]:
        file = self._file(name, False)
        file.seek(0)
        return file

    def chunks(self, name: str, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        file = self.rewound(name)
        return iter(lambda: file.read(size), b"")

    def mark(self) -> dict[str, int]:
        """Syncs the spools to disk, and returns their sizes for `resume_from`."""
        with writing(self._output):
            for file in self._files.values():
                file.flush()
                os.fsync(file.fileno())
        return dict(self.sizes)

    def resume_from(self, mark: Mapping[str, int]) -> None:
        """Reopens the spool files, and truncates them to their sizes at `mark`."""
        assert self._lasting
        self.sizes = dict(mark)
        for name, size in mark.items():
            path = self._lasting / name
            if not path.is_file() or path.stat().st_size < size:
                raise DataError(f"{path}, which held earlier batches, is missing or cut short")
            self._file(name, True)

    def _file(self, name: str, lasts: bool) -> IO[bytes]:
        if name not in self._files:
            file: IO[bytes]
            if self._lasting and lasts:
                self._lasting.mkdir(0o700, exist_ok=True)  # private, since the output may be
                file = open(self._lasting / name, "a+b")  # noqa: SIM115
                file.truncate(self.sizes.get(name, 0))
            else:
                file = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self._output)))  # noqa: SIM115
            self.callback(_discard, file)
            self._files[name] = file
        return self._files[name]


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing fails just as the write did
        file.close()
