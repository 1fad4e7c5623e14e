"""The bounded cache of downloads, which all processes of a machine share.

An entry is written as `KEY.part` under an exclusive file lock, so that only one process downloads it, and gets its
name once it is whole. Its users hold a shared lock, which a mapping keeps for as long as it lasts.
Eviction takes the least recently used entries that nobody has locked.
"""

import contextlib
import fcntl
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from blobflow.readers.io.byte_source import Unreachable
from blobflow.readers.io.remote import durability
from blobflow.readers.io.remote.client import number_in
from blobflow.runtime.system.cache_folder import cache_path, make_parent
from blobflow.runtime.threads.waiting import check_cancelled

LIMIT_VARIABLE = "BLOBFLOW_CACHE_MB"
_MOST_BY_DEFAULT = 100 << 30
_USAGE = "usage"  # a file with the entries' total size, or more. It spares each download a scan of the folder.
_LONGEST_DELAY = 0.02


def folder() -> Path:
    """Returns the cache's folder, which it makes if need be."""
    path = cache_path("remote")
    if not os.path.isdir(path):
        with _writing("a download"):
            make_parent(path / _USAGE)
    return path


def limit_bytes() -> int:
    """The cache's bound: by default half of the room that the disk has for it, up to 100 GiB."""
    if os.environ.get(LIMIT_VARIABLE, "").strip():
        return int(number_in(LIMIT_VARIABLE, 1) * (1 << 20))
    used = 0
    with contextlib.suppress(OSError):
        used = int.from_bytes((folder() / _USAGE).read_bytes()[:8], "little")
    return min(_MOST_BY_DEFAULT, (shutil.disk_usage(folder()).free + used) // 2)


class Draft:
    """An entry that is being written. It closes only once no thread holds it, since a cancelled one may still write."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, durability.NEW_FILE_MODE)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def write(self, offset: int, data: Any) -> None:
        left = memoryview(data)
        while left:
            written = os.pwrite(self.descriptor, left, offset)
            offset, left = offset + written, left[written:]


def entry(key: str, size: int, name: str, fill: Callable[[Draft], None]) -> IO[bytes]:
    """Opens an entry, which stays in the cache while it is open or mapped. `fill` writes it if nobody has."""
    path, delay = folder() / key, 0.0005
    while True:
        with _writing(name):
            if file := _existing(path, size) or _made(path, size, fill):
                return file
        check_cancelled()
        time.sleep(delay := min(2 * delay, _LONGEST_DELAY))


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreachable(
            f"cannot keep {name} in {cache_path('remote')}: {error.strerror or error}",
            f"set BLOBFLOW_CACHE to a writable folder with room, or lower {LIMIT_VARIABLE}",
        ) from None


def _existing(path: Path, size: int) -> IO[bytes] | None:
    try:
        file = open(path, "rb")  # noqa: SIM115 (the caller closes it)
    except FileNotFoundError:
        return None
    if _locked(file.fileno(), path, fcntl.LOCK_SH):
        status = os.fstat(file.fileno())
        if status.st_size == size and durability.is_sound(status) and durability.sync_if_due(file.fileno(), status):
            os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
            return file
        path.unlink(missing_ok=True)
    file.close()
    return None


def _made(path: Path, size: int, fill: Callable[[Draft], None]) -> IO[bytes] | None:
    """Writes an entry and opens it. Returns None if another thread or process is writing it, or has just done so."""
    draft = Draft(part := path.with_suffix(".part"))
    if not _locked(draft.descriptor, part, fcntl.LOCK_EX):
        return None
    try:
        if os.path.exists(path):
            part.unlink()
            return None
        _reserve(draft, size)
        fill(draft)
        durability.finish(draft.descriptor, path)
        with _usage():  # no eviction may come between the writer's lock and the reader's
            part.rename(path)
            fcntl.flock(draft.descriptor, fcntl.LOCK_SH)
            return _existing(path, size)
    except BaseException:
        if _is_at(draft.descriptor, part):
            part.unlink()
        raise
    finally:
        fcntl.flock(draft.descriptor, fcntl.LOCK_UN)  # closing would not do: a forked child may share the descriptor


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _locked(descriptor: int, path: Path, kind: int) -> bool:
    """Tries to lock an open file. Returns True if that worked, and the file is still the one at `path`."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    if not (is_there := _is_at(descriptor, path)):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    return is_there


@contextlib.contextmanager
def _usage() -> Iterator[int]:
    """Yields the descriptor of the usage file, under the lock that eviction needs."""
    descriptor = os.open(folder() / _USAGE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _reserve(draft: Draft, size: int) -> None:
    """Gives a draft its size, after making room for it."""
    limit = limit_bytes()
    with _usage() as usage:
        stated = os.pread(usage, 8, 0)
        used = int.from_bytes(stated, "little")
        if len(stated) < 8 or used + size > limit:
            used = _evict(limit - limit // 8 - size)  # the margin lets many small downloads follow one scan
        os.ftruncate(draft.descriptor, size)
        os.pwrite(usage, (used + size).to_bytes(8, "little"), 0)


def _evict(most: int) -> int:
    """Removes entries until they take `most` bytes, or all that are left are in use. Returns what they take."""
    entries = []
    for path in folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries += [(status.st_atime_ns, status.st_size, path)] * (path.name != _USAGE)
    used = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if used <= most:
            break
        with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
            if _locked(file.fileno(), path, fcntl.LOCK_EX):
                path.unlink()
                used -= size
    return used
