"""Reads many small files without the GIL, which Python's own calls would take back four times for each.

A file is given by the address of its name, which ends in a zero and starts at an open folder.
"""

import os
from typing import Any

import numba

from blobflow.readers.io.advice_kernels import MOST_BYTES
from blobflow.runtime.jit.decorators import inlined, jit

_INT, _LONG = numba.int32, numba.int64
_openat = numba.types.ExternalFunction("openat", _INT(_INT, _LONG, _INT))
_lseek = numba.types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
_pread = numba.types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_close = numba.types.ExternalFunction("close", _INT(_INT))
_advise = numba.types.ExternalFunction("posix_fadvise", _INT(_INT, _LONG, _LONG, _INT))
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
_MOST_AHEAD = 1 << 26
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a pipe would wait
_SEEK_END = os.SEEK_END


@inlined
def _open(folder: int, name: int) -> tuple[int, int]:
    """The file and its size, or -1 for what cannot be had."""
    file = _openat(folder, name, _FLAGS)
    return file, _lseek(file, 0, _SEEK_END) if file >= 0 else -1


@jit
def measure(folder: int, names: Any, sizes: Any) -> None:
    for row in range(len(names)):
        file, sizes[row] = _open(folder, names[row])
        if file >= 0:
            _close(file)


@jit
def will_need(folder: int, names: Any) -> None:
    for name in names:
        file, size = _open(folder, name)
        if file >= 0:
            for at in range(0, size if size <= _MOST_AHEAD else 0, MOST_BYTES):
                _advise(file, at, MOST_BYTES, _WILL_NEED)
            _close(file)


@jit
def read(folder: int, names: Any, targets: Any, sizes: Any, first: int, stop: int) -> int:
    """Returns the first row whose file is empty, cannot be read or is not of its size, or `stop`."""
    for row in range(first, stop):
        file, size = _open(folder, names[row])
        whole = 0 < size == sizes[row] and _pread(file, targets[row], size, 0) == size
        if file >= 0:
            _close(file)
        if not whole:
            return row
    return stop
