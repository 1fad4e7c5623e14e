"""What turns a quiet fault into a loud one: bounds checks, guard pages and a cap on memory.

Numba checks indexing only. A copy or a store through a bare address meets a guard page, and kills the process.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import sys
from pathlib import Path

import numpy as np

MEMORY_CAP = 384 << 20  # above what the process has when it is set
_MARGIN = 1 << 16
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def check_bounds(cache):
    """Numba's cache does not tell checked code from unchecked, so the checked gets a folder of its own."""
    assert "numba" not in sys.modules
    cache.mkdir(parents=True, exist_ok=True)
    assert os.access(cache, os.W_OK), "Numba would fall back on the usual cache"
    os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(cache), OPENBLAS_NUM_THREADS="1")
    import numba

    numba.njit(lambda: None)()  # it loads OpenBLAS, which under a cap on memory would retry for ever


def cap_memory():
    """Address space counts, so an allocation fails even if its pages would never be touched."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP, resource.getrlimit(resource.RLIMIT_AS)[1]))


class Guarded:
    """Arrays that lie against pages which nothing may touch. They last until `reset`."""

    def __init__(self, count, room):
        self._room = room = room + -room % mmap.PAGESIZE
        self._memory = mmap.mmap(-1, count * (room + _MARGIN) + _MARGIN, mmap.MAP_PRIVATE)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._starts = [_MARGIN + i * (room + _MARGIN) for i in range(count)]
        for start in [*self._starts, len(self._bytes)]:
            assert _mprotect(self._bytes.ctypes.data + start - _MARGIN, _MARGIN, 0) == 0
        self.reset(True)

    def reset(self, at_end):
        """Only one end of an array can touch a guard, so inputs take turns."""
        self._used, self.at_end = 0, at_end

    def empty(self, shape, dtype):
        size = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
        if size > self._room:
            raise MemoryError(f"{size} bytes for a small input")
        if self._used == len(self._starts):
            return np.empty(shape, dtype)
        start = self._starts[self._used] + (self._room - size) * self.at_end
        self._used += 1
        self._bytes[start : start + min(size, 1 << 16)] = 0xA5  # an earlier input's result must not pass for this one's
        return np.ndarray(shape, dtype, self._memory, start)

    def holding(self, data):
        array = self.empty((len(data),), np.uint8)
        array[:] = np.frombuffer(data, np.uint8)
        array.flags.writeable = False
        return array


GUARDED = Guarded(48, 1 << 25)


def guard_mapped_files():
    """A mapped file ends in the middle of a page, where a read past it would pass."""
    from blobflow.readers.io import mapping

    real = mapping.mapped

    def mapped(file, *more, **keywords):
        data = real(file, *more, **keywords)
        own = Guarded(1, len(data))  # a store may outlive an input
        own.reset(GUARDED.at_end)
        return own.holding(data)

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("blobflow") and vars(module).get("mapped") is real:
            module.mapped = mapped


class Refusal:
    error = None

    def __bool__(self):
        return self.error is not None


@contextlib.contextmanager
def refusal(naming=""):
    """Lets only a bf.Error pass, which names the file and does not hide a failed allocation or bounds check."""
    from blobflow import Error

    refused = Refusal()
    try:
        yield refused
    except Error as error:
        refused.error = cause = error
        while cause := cause.__cause__ or cause.__context__:
            if isinstance(cause, MemoryError) or str(cause) == "index is out of bounds":
                raise AssertionError(f"the error hides {cause!r}") from error
        assert naming in str(error), f"the error does not name the file: {error}"
