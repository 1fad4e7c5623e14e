"""Lets a download be used before it is on the disk, and yet never after a crash has cut it.

Waiting for the disk would take as long as a fast download. So a file is created with the sticky bit, which is cleared
only after an fsync. Until then its mtime holds a tag of the present boot, whose page cache has all of its bytes.
Where those marks cannot be kept or relied on, a file is synced at once.
"""

import contextlib
import ctypes
import functools
import os
import stat
import time
import zlib
from collections import deque
from pathlib import Path

from blobflow.readers.io.sigbus import libc

NEW_FILE_MODE = 0o600 | stat.S_ISVTX
_WRITTEN_BACK_SECONDS = 60  # by then the system has written a file by itself, and an fsync costs little
_SYNCED_AT_ONCE = 2
_SECOND = 10**9
_LOCAL_FILE_SYSTEMS = 0xEF53, 0x58465342, 0x9123683E, 0x794C7630  # ext4, XFS, Btrfs and overlayfs

_unsynced: deque[tuple[float, Path]] = deque()  # this process's files, with the times at which they were finished


@functools.cache
def _boot_tag() -> int | None:
    with contextlib.suppress(OSError):
        return zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes()) % _SECOND
    return None


def _is_unsynced(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_ISVTX)


def is_local(descriptor: int) -> bool:
    """Whether a file is on a disk that no other machine shares. Another would take its tag for one of a past boot."""
    fields = (ctypes.c_long * 32)()  # Linux's struct statfs, which starts with the type
    return not libc().fstatfs(descriptor, fields) and fields[0] in _LOCAL_FILE_SYSTEMS


def is_sound(status: os.stat_result) -> bool:
    """Whether a finished file still has what was written: it is on the disk, or the machine has not restarted."""
    return not _is_unsynced(status) or status.st_mtime_ns % _SECOND == _boot_tag()


def finish(descriptor: int, path: Path) -> None:
    """Makes a written file sound. It is about to get the name `path`."""
    now = time.time_ns()
    os.utime(descriptor, ns=(now, now - now % _SECOND + (_boot_tag() or 0)))
    if _is_unsynced(status := os.fstat(descriptor)) and is_sound(status) and is_local(descriptor):
        _unsynced.append((time.monotonic(), path))
    else:
        _sync(descriptor)
    for _ in range(_SYNCED_AT_ONCE):
        with contextlib.suppress(IndexError, FileNotFoundError):
            if _unsynced[0][0] < time.monotonic() - _WRITTEN_BACK_SECONDS:
                with open(earlier := _unsynced.popleft()[1], "rb") as file:
                    if not sync_if_due(file.fileno(), os.fstat(file.fileno())):
                        earlier.unlink()


def sync_if_due(descriptor: int, status: os.stat_result) -> bool:
    """Lets a file outlast a restart, if that no longer means waiting. Returns False if the disk failed to take it."""
    try:
        if _is_unsynced(status) and is_sound(status) and status.st_mtime < time.time() - _WRITTEN_BACK_SECONDS + 1:
            _sync(descriptor)
    except OSError:
        return False
    return True


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if _is_unsynced(os.fstat(descriptor)):
        os.fchmod(descriptor, NEW_FILE_MODE & ~stat.S_ISVTX)
