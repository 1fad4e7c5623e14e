"""Record offsets on disk, so that a large file is scanned once.

A cache file is a line of JSON, padded to 8 bytes, and then the arrays, each padded likewise. One that is stale,
damaged or unwritable is passed over: the index can always be made again.
"""

import contextlib
import hashlib
import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blobflow.proto.errors import Error
from blobflow.proto.files import write_whole
from blobflow.readers.stores.mapping import mapped
from blobflow.runtime.cache import cache_path, make_parent

Index: TypeAlias = Sequence[NDArray[Any]]

_VERSION = 1
# File times advance in ticks, so a file younger than this could change again and keep its stamp.
_SETTLED_NS = 20_000_000


def stamp_of(kind: str, status: os.stat_result, head: bytes) -> list[Any] | None:
    """What must be the same for an index to hold. `head` covers writers that map the file, and so delay its times."""
    if 0 <= time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    return [_VERSION, kind, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(head)]


def _cache_file(path: Path) -> Path:
    return cache_path("indexes", hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32])


def load(path: Path, stamp: list[Any] | None) -> Index | None:
    try:
        with open(_cache_file(path), "rb") as file:
            header = json.loads(file.readline(4096))
            if header["stamp"] != stamp:
                return None
            at, data = file.tell(), mapped(file)
        arrays = []
        for dtype, count in header["arrays"]:
            arrays.append(np.frombuffer(data, dtype, count, at))
            at += arrays[-1].nbytes + -arrays[-1].nbytes % 8
        return arrays if _checksum(arrays) == header["checksum"] else None
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        return None


def save(path: Path, stamp: list[Any] | None, index: Index) -> None:
    if stamp is None:
        return
    header = json.dumps(
        {"stamp": stamp, "arrays": [[a.dtype.str, len(a)] for a in index], "checksum": _checksum(index)}
    )
    target = _cache_file(path)
    with contextlib.suppress(OSError, Error):
        make_parent(target)
        with write_whole(target) as file:
            file.write(f"{header}{' ' * (7 - len(header) % 8)}\n".encode())
            for array in index:
                file.write(array.data)
                file.write(bytes(-array.nbytes % 8))


def _checksum(index: Index) -> int:
    checksum = 0
    for array in index:
        checksum = zlib.crc32(array.data, zlib.crc32(array.dtype.str.encode(), checksum))
    return checksum
