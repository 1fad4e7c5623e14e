"""Files as arrays of bytes."""

import contextlib
import ctypes
import functools
import gzip
import mmap
import os
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.runtime.values import Array

GZIP_MAGIC = b"\x1f\x8b\x08"
_CHUNK_BYTES = 1 << 20


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc


class _Mapping:
    """Python's own mmap keeps the file open, and a data set may have more shards than a process may have files."""

    def __init__(self, file: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc().munmap, address, size).atexit = False  # threads may still be reading
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}


def mapped(file: IO[bytes]) -> Array:
    size = os.fstat(file.fileno()).st_size
    return np.asarray(_Mapping(file.fileno(), size)) if size else np.frombuffer(b"", np.uint8)


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait
            raise DataError(f"cannot read {name}: it is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror or error}") from error


class Watch:
    """Notices that a file has changed. Touching a mapped page that the file has lost would kill the process."""

    def __init__(self, path: Path, name: str, file: IO[bytes]) -> None:
        self._path, self._name, self.status = path, name, os.fstat(file.fileno())

    def check(self) -> None:
        try:
            now, then = self._path.stat(), self.status
        except OSError:
            return  # deleted or moved: the mapping still holds it as it was
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise DataError(f"{self._name} changed while it was being read", "finish writing it, then open it again")


def unpacked(stream: Any, name: str, most: int | None = None) -> tuple[Array, bool]:
    """What a compressed stream holds, or about the first `most` bytes, and whether the stream is cut short.

    The bytes are kept in a nameless temporary file.
    """
    try:
        with tempfile.TemporaryFile(prefix="blobflow-") as file:
            cut = False
            try:
                while (most is None or file.tell() < most) and (chunk := stream.read1(_CHUNK_BYTES)):
                    file.write(chunk)
            except EOFError:
                cut = True
            file.flush()
            return mapped(file), cut
    except (zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"cannot read {name}: its compression is damaged: {error}") from None
    except OSError as error:
        raise DataError(
            f"cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror or error}",
            "set TMPDIR to a folder with room for it",
        ) from error
