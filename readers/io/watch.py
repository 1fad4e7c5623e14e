"""Notices that a mapped file has changed.

A write moves the file's times before it changes a byte, so what was read before a check that passes is sound.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.io import sigbus
from blobflow.readers.io.mapping import mapped
from blobflow.readers.io.tripwires import lay_tripwire
from blobflow.runtime.ir.values import Array

_FEW = 4  # files, which Python checks as quickly as a kernel


class Watch:
    """Maps a file as `data`, and detects writes to it. Replacing or deleting the file leaves the mapping valid."""

    def __init__(self, path: Path, name: str, file: IO[bytes]) -> None:
        self.name, self.status = name, os.fstat(file.fileno())
        self.data = mapped(file)
        self.marks: dict[int, int] = {}  # by address
        where = os.fsencode(path.absolute())
        self._tripwire = lay_tripwire(where)
        self._seen = self.status, where  # one value, since threads share it
        self._paths = {where: where}  # all that it has had, since a kernel may still be reading one
        self._addresses = [self.data.ctypes.data]
        self._changed = False

    def mark(self, offsets: Sequence[int]) -> None:
        """Also watches up to two int64 counters in the file, since a writer that maps it may not update its times."""
        self.marks = {self._addresses[0] + at: int(self.data[at : at + 8].view(np.int64)[0]) for at in offsets}

    def rely_on(self, array: Array) -> None:
        """Makes `check` also fail on a SIGBUS in this array, such as the file's mapped index or decompressed copy."""
        self._addresses.append(array.ctypes.data)

    def check(self) -> None:
        if self._changed or self._has_changed():
            self._changed = True
            raise DataError(
                f"{self.name} changed while it was being read",
                "finish writing it, then open it again. What moves its mtime, such as touch, counts as a write",
            )
        if sigbus.any_lost() and any(map(sigbus.is_lost, self._addresses)):
            raise DataError(
                f"cannot read {self.name}: it or its index changed while it was being read, or the disk failed",
                "open it again",
            )

    def _has_changed(self) -> bool:
        for address, value in self.marks.items():
            if ctypes.c_int64.from_address(address).value != value:
                return True
        then, was_at = self._seen
        now = self._status_at(path := was_at) or self._status_at(path := self._follow(was_at))
        if now is None:
            self._seen = then, path
            return False
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        # A new ctime alone comes from a new name, link, owner or mode, or from a write whose mtime was put back.
        if now.st_ctime_ns != then.st_ctime_ns and self._was_written(path):
            return True
        self._seen = now, path
        return False

    def _was_written(self, path: bytes) -> bool:
        """Whether the tripwire saw a write. It is ignored if another file has just taken the path."""
        return self._tripwire is not None and self._tripwire.is_tripped(path) and self._status_at(path) is not None

    def _status_at(self, path: bytes) -> os.stat_result | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status if os.path.samestat(status, self.status) else None

    def _follow(self, path: bytes) -> bytes:
        """Returns the new path of a file that was moved, and may yet be written there. It is empty if deleted."""
        start, size = self._addresses[0], len(self.data) + -len(self.data) % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            path = path and os.readlink(b"/proc/self/map_files/%x-%x" % (start, start + size))
        return b"" if path.endswith(b" (deleted)") else self._paths.setdefault(path, path)

    def row(self) -> list[int]:
        """Returns the file's last known status and counters, as a row of the table that `first_doubtful` checks."""
        status, where = self._seen
        path = np.frombuffer(where, np.uint8).ctypes.data if where else 0
        marks = [number for mark in self.marks.items() for number in mark] + [0] * 4
        numbers = [path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, *marks[:4]]
        return [ctypes.c_int64(number).value for number in numbers]


class Watches:
    """Checks many files at a time, since a shuffled batch takes a few records from each."""

    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        self._table = np.array([watch.row() for watch in watches], np.int64)
        self._compiled = hasattr(sigbus.libc(), "statx")

    def check(self, numbers: Array) -> None:
        if self._compiled and len(numbers) > _FEW:
            from blobflow.readers.io.file_kernels import first_doubtful

            at = 0
            while (at := first_doubtful(self._table, numbers, at)) < len(numbers):
                watch = self._watches[numbers[at]]
                watch.check()
                self._table[numbers[at]] = watch.row()
                at += 1
            if not sigbus.any_lost():
                return
        for number in numbers.tolist():
            self._watches[number].check()
