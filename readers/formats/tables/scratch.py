"""Scratch files for the decoded rows that do not fit in memory."""

import contextlib
import itertools
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.io import sigbus
from blobflow.readers.io.mapping import mapped, scratch_file
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import new_lock, tell_of_forks

_SEGMENT_BYTES = 32 << 20
_ALIGNMENT = 64
# The kernel caches an aligned write as one large page, and reading any row of it maps the whole. A shuffle reads from
# hundreds of places at once, so writes are a small part of the budget.
_WRITES_IN_BUDGET, _LEAST_WRITE_BYTES = 512, 1 << 16


def drop_pages(data: Array) -> None:
    """Takes a mapped file's pages out of this process's resident memory. They stay in the page cache."""
    if len(data):
        sigbus.libc().madvise(data.ctypes.data, len(data), mmap.MADV_DONTNEED)


class _Segment:
    """A sparse temporary file that is filled from its start. Its space is freed with the last view of `data`."""

    def __init__(self, name: str, size: int) -> None:
        with scratch_file(name) as file:
            file.truncate(size)
            self.data, self.descriptor, self.used = mapped(file), os.dup(file.fileno()), 0
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # threads may still be writing


class Scratch:
    """Copies arrays into mapped files. Many share a file, since a process may have only so many mappings."""

    def __init__(self, name: str, budget_bytes: int) -> None:
        self._name, self._lock = name, new_lock()
        self._write_bytes = max(_LEAST_WRITE_BYTES, 1 << (budget_bytes // _WRITES_IN_BUDGET >> 1).bit_length())
        self._idle: list[_Segment] = []  # that have room, and no writer. Writers to one file would take turns.
        self._mappings: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        tell_of_forks(self)

    def after_fork(self) -> None:
        self._idle = []  # the parent goes on filling them

    def copies(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns read-only copies of contiguous arrays."""
        starts = [0, *itertools.accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
        with self._lock:
            segment = self._idle.pop() if self._idle else None
        if segment is None or segment.used + starts[-1] > len(segment.data):
            segment = _Segment(self._name, max(_SEGMENT_BYTES, starts[-1]))
            with self._lock:
                self._mappings[segment.data.ctypes.data] = segment.data
        first = segment.used
        with contextlib.suppress(OSError, AttributeError):  # it only spares the file system its accounts for each block
            os.posix_fallocate(segment.descriptor, first, starts[-1])
        for array, start in zip(arrays, starts, strict=False):
            self._write(segment, array.reshape(-1).view(np.uint8), first + start)
        segment.used += starts[-1]
        self._idle.append(segment)
        return [np.ndarray(a.shape, a.dtype, segment.data, first + at) for a, at in zip(arrays, starts, strict=False)]

    def _write(self, segment: _Segment, data: Array, at: int) -> None:
        from blobflow.readers.formats.tables.plane_kernels import write

        try:
            done = write(segment.descriptor, data.ctypes.data, len(data), at, self._write_bytes)
            while done < len(data):  # Python's own call says what is wrong
                done += os.pwrite(segment.descriptor, data.data[done:], at + done)
        except OSError as error:
            raise DataError(
                f"cannot keep the decoded rows of {self._name} in a temporary file: {error.strerror}",
                "set TMPDIR to a folder with room for them, or raise buffer_mb",
            ) from error

    def drop_pages(self) -> None:
        with self._lock:
            mappings = list(self._mappings.values())
        for data in mappings:
            drop_pages(data)
