"""Record offsets on disk, so that a large file is scanned once.

A cache file is a line of JSON, padded to 8 bytes, and then the arrays, each padded likewise. One that is stale,
damaged or unwritable is passed over: the index can always be made again.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blobflow.proto.errors import Error
from blobflow.proto.files import write_whole
from blobflow.readers.io.mapping import mapped, opened
from blobflow.runtime.system.cache_folder import cache_path, make_parent
from blobflow.runtime.threads.forks import call_in_child
from blobflow.runtime.threads.waiting import check_cancelled

Index: TypeAlias = Sequence[NDArray[Any]]

_VERSION = 5
_DTYPES = {np.dtype(kind).str for kind in (np.int64, np.int32, np.uint32, np.uint8)}
# File times advance in ticks, so a file younger than one could change again and keep its stamp.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000  # the latter where times are whole seconds
_LONGEST_DELAY = 0.05

_locks: set[int] = set()  # the files that this process has open to lock


def stamp_of(kind: str, statuses: Sequence[os.stat_result], content: bytes = b"") -> str | None:
    """Returns the cache key for an index of these files, or None if one changed within the clock's last tick.

    No program can put a ctime back. `content` covers writers that map a file, and so delay its times.
    """
    now = time.time_ns()
    for status in statuses:
        if abs(now - status.st_ctime_ns) < (_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS):
            return None
    facts = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return hashlib.sha256(repr((_VERSION, kind, facts)).encode() + content).hexdigest()


def cached(
    identity: str,
    stamp: str | None,
    build: Callable[[], Index],
    is_worth_keeping: Callable[[Index], bool] | None,
    is_valid: Callable[[Index], bool],
) -> Index:
    """Returns the index of the file with this `identity`. If several processes want it at once, only one builds it.

    Without `is_worth_keeping`, nothing is written.
    """
    if stamp is None:
        return build()
    target = cache_path("indexes", hashlib.sha256(os.fsencode(identity)).hexdigest()[:32])
    if (index := _load(target, stamp)) and is_valid(index):
        return index
    if is_worth_keeping is None:
        return build()
    with _exclusive_lock(target.with_suffix(".lock")):
        if (index := _load(target, stamp)) and is_valid(index):
            return index
        index = build()
        if not is_worth_keeping(index):
            return index
        _save(target, stamp, index)
        saved = _load(target, stamp)  # mapped, it takes no memory of our own, and the processes share it
        return saved if saved and is_valid(saved) else index


@contextlib.contextmanager
def _exclusive_lock(path: Path) -> Iterator[None]:
    """Holds a file lock, which ends with its process. It only prevents duplicate work, so a failure is ignored."""
    try:
        make_parent(path)
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        lock = -1
    if lock < 0:
        yield
        return
    call_in_child(_leave_locks)
    _locks.add(lock)
    try:
        _take(lock)
        yield
        with contextlib.suppress(OSError):
            path.unlink()
    finally:
        _locks.discard(lock)
        os.close(lock)


def _take(lock: int) -> None:
    delay = 0.001
    while _is_taken(lock):
        check_cancelled()
        time.sleep(delay := min(2 * delay, _LONGEST_DELAY))


def _is_taken(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _leave_locks() -> None:
    """Closes the inherited locks in a forked child, which would otherwise hold them for as long as it lived."""
    while _locks:
        os.close(_locks.pop())


def _load(target: Path, stamp: str) -> Index | None:
    try:
        with opened(target, "") as file:
            header = json.loads(file.readline(4096))
            if header["stamp"] != stamp:
                return None
            at, data = file.tell(), mapped(file)
        arrays = []
        for dtype, count in header["arrays"]:
            if dtype not in _DTYPES or at % 8:
                return None
            arrays.append(np.frombuffer(data, dtype, count, at))
            at += arrays[-1].nbytes + -arrays[-1].nbytes % 8
        return arrays if at == len(data) and _checksum(arrays) == header["checksum"] else None
    except (Error, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _save(target: Path, stamp: str, index: Index) -> None:
    header = json.dumps({"stamp": stamp, "arrays": _layout(index), "checksum": _checksum(index)})
    with contextlib.suppress(OSError, Error):
        make_parent(target)
        with write_whole(target) as file:
            file.write(f"{header}{' ' * (7 - len(header) % 8)}\n".encode())
            for array in index:
                file.write(array.data)
                file.write(bytes(-array.nbytes % 8))


def _layout(index: Index) -> list[tuple[str, int]]:
    return [(array.dtype.str, len(array)) for array in index]


def _checksum(index: Index) -> int:
    checksum = zlib.crc32(repr(_layout(index)).encode())
    for array in index:
        checksum = zlib.crc32(array.data, checksum)
    return checksum
