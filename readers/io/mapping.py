"""Files as arrays of bytes."""

import contextlib
import ctypes
import errno
import gzip
import io
import mmap
import os
import shutil
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal.igzip_lib import IsalError

from blobflow.proto.errors import DataError
from blobflow.readers.io import sigbus
from blobflow.runtime.ir.values import Array

ALWAYS_UNPACKED_BYTES, MAX_RATIO = 2 << 30, 250  # so that a small file cannot fill the disk
_CHUNK_BYTES = 1 << 20
_MOST_MAPPINGS = Path("/proc/sys/vm/max_map_count")
_SPARE_MAPPINGS = 5000  # for libraries, threads and large arrays
_USUAL_MAPPINGS = 30_000  # Linux allows twice as many by default


class _Mapping:
    """A memory map that, unlike Python's, keeps no file open: there may be more shards than file descriptors."""

    def __init__(self, file: int, size: int) -> None:
        count = len(sigbus.guarded) + _SPARE_MAPPINGS
        if count > _USUAL_MAPPINGS and _MOST_MAPPINGS.exists() and count > int(_MOST_MAPPINGS.read_text()):
            raise OSError(errno.ENOMEM, "too many files are mapped: use fewer shards, or raise vm.max_map_count")
        address = sigbus.libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        sigbus.guard(address, size)
        weakref.finalize(self, _unmap, address, size).atexit = False  # threads may still be reading
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}


def _unmap(address: int, size: int) -> None:
    sigbus.release(address)
    sigbus.libc().munmap(address, size)


def mapped(file: IO[bytes]) -> Array:
    """Maps a file as an array of bytes. If it is cut later it reads as zeros, so call `Watch.check` after reading."""
    size = os.fstat(file.fileno()).st_size
    return np.asarray(_Mapping(file.fileno(), size)) if size else np.frombuffer(b"", np.uint8)


class ArrayFile(io.RawIOBase):
    """An array of bytes as a file. Unlike BytesIO, it does not copy the whole."""

    def __init__(self, data: Array) -> None:
        self._data, self._at = data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        taken = self._data[self._at : self._at + len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(taken)] = taken
        self._at += len(taken)
        return len(taken)


def will_need(data: Array, start: int, size: int) -> None:
    """Prefetches a few pages of a mapping, and none around them, without waiting (MADV_WILLNEED)."""
    sigbus.libc().madvise(data.ctypes.data + start & -mmap.PAGESIZE, size, mmap.MADV_WILLNEED)


def advise_random_access(array: Array) -> None:
    """Sets MADV_RANDOM on the whole file that an array lies in, if `mapped` gave it.

    A fault then reads no pages around its own, and used pages are evicted no later than prefetched ones.
    """
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole.base, _Mapping):
        sigbus.libc().madvise(whole.ctypes.data, len(whole), mmap.MADV_RANDOM)


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait
            raise DataError(f"cannot read {name}: it is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror or error}") from error


@contextlib.contextmanager
def scratch_file(name: str) -> Iterator[IO[bytes]]:
    """Yields a temporary file for the decompressed contents of `name`. Its space is freed when it is unmapped."""
    try:
        with tempfile.TemporaryFile(prefix="blobflow-") as file:
            yield file
    except OSError as error:
        raise DataError(
            f"cannot unpack {name} into {tempfile.tempdir or 'a temporary file'}: {error.strerror or error}",
            "set TMPDIR to a folder with room for it",
        ) from error


def scratch_room() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:  # `scratch_file` will say why
        return 0


def check_unpacked_size(name: str, packed_bytes: int, size: int) -> None:
    if size > max(ALWAYS_UNPACKED_BYTES, MAX_RATIO * packed_bytes):
        raise DataError(
            f"cannot read {name}: it unpacks to more than the limit of {MAX_RATIO} times its size",
            "if you trust it, unpack it yourself",
        )


def unpacked(stream: Any, name: str, packed_bytes: int, most: int | None = None) -> tuple[Array, bool]:
    """Decompresses a stream, or about `most` bytes of it. Returns them, and whether the stream is cut short."""
    with scratch_file(name) as file:
        cut = False
        try:
            while (most is None or file.tell() < most) and (chunk := stream.read1(_CHUNK_BYTES)):
                file.write(chunk)
                check_unpacked_size(name, packed_bytes, file.tell())
        except EOFError:
            cut = True
        except (zlib.error, IsalError, gzip.BadGzipFile) as error:  # type: ignore[misc]  # its stub declares an instance
            raise DataError(f"cannot read {name}: its compression is damaged: {error}") from None
        file.flush()
        return mapped(file), cut
