"""Reads, prefetches and checks many files without the GIL, which Python's own calls would take back for each.

A file is given by the address of its name, which ends in a zero and starts at an open dir_fd.
"""

import os
from typing import Any

import numba
import numpy as np

from blobflow.readers.io.page_kernels import REQUEST_BYTES
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, scratch

_INT, _LONG = numba.int32, numba.int64
_openat = numba.types.ExternalFunction("openat", _INT(_INT, _LONG, _INT))
_lseek = numba.types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
_pread = numba.types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_close = numba.types.ExternalFunction("close", _INT(_INT))
_advise = numba.types.ExternalFunction("posix_fadvise", _INT(_INT, _LONG, _LONG, _INT))
_FADV_WILLNEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
_MOST_AHEAD = 1 << 26
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a pipe would wait
_SEEK_END = os.SEEK_END
_statx = numba.types.ExternalFunction("statx", _INT(_INT, _LONG, _INT, _INT, _LONG))
_AT_FDCWD, _WANTED = -100, 0x3C0  # the inode, the size and the two times
_INODE, _SIZE, _CTIME, _MTIME = 4, 5, 12, 14  # in a struct statx, as words of 8 bytes


@inlined
def _open(dir_fd: int, name: int) -> tuple[int, int]:
    """Opens a file, and returns its descriptor and size. Each is -1 on failure."""
    file = _openat(dir_fd, name, _FLAGS)
    return file, _lseek(file, 0, _SEEK_END) if file >= 0 else -1


@jit
def measure(dir_fd: int, names: Any, sizes: Any) -> None:
    for row in range(len(names)):
        file, sizes[row] = _open(dir_fd, names[row])
        if file >= 0:
            _close(file)


@jit
def prefetch_files(dir_fd: int, names: Any) -> None:
    for name in names:
        file, size = _open(dir_fd, name)
        if file >= 0:
            for at in range(0, size if size <= _MOST_AHEAD else 0, REQUEST_BYTES):
                _advise(file, at, REQUEST_BYTES, _FADV_WILLNEED)
            _close(file)


@jit
def read(dir_fd: int, names: Any, targets: Any, sizes: Any, first: int, stop: int) -> int:
    """Returns the first row whose file is empty, cannot be read or is not of its size, or `stop`."""
    for row in range(first, stop):
        file, size = _open(dir_fd, names[row])
        whole = 0 < size == sizes[row] and _pread(file, targets[row], size, 0) == size
        if file >= 0:
            _close(file)
        if not whole:
            return row
    return stop


@jit
def first_doubtful(table: Any, numbers: Any, first: int) -> int:
    """Returns the first position in `numbers`, from `first`, whose file differs from its `Watch.row`, or the end."""
    buffer = scratch()
    now = array_at(buffer, 32, np.int64)
    for at in range(first, len(numbers)):
        then = table[numbers[at]]
        for mark in (5, 7):
            if then[mark] and array_at(then[mark], 1, np.int64)[0] != then[mark + 1]:
                return at
        if then[0] and (
            _statx(_AT_FDCWD, then[0], 0, _WANTED, buffer)
            or now[_INODE] != then[1]
            or now[_SIZE] != then[2]
            or now[_MTIME] * 1_000_000_000 + (now[_MTIME + 1] & 0xFFFFFFFF) != then[3]
            or now[_CTIME] * 1_000_000_000 + (now[_CTIME + 1] & 0xFFFFFFFF) != then[4]
        ):
            return at
    return len(numbers)
