"""How many records each shard has, as far as anybody has found out.

Whoever counts a shard appends that to a log in the machine's cache, and to one in the store of torch.distributed's job.
The logs only spare downloads: no order depends on who has counted what, and a log that fails is passed over.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from blobflow.runtime.system.cache_folder import cache_path, make_parent
from blobflow.runtime.system.launchers import job_store
from blobflow.runtime.threads.forks import new_lock

MOST_RECORDS = (1 << 32) - 1  # in one shard
_ENTRY = struct.Struct("<III")  # a shard's number, its count, and a checksum of both


def _entry(shard: int, count: int) -> bytes:
    return _ENTRY.pack(shard, count, zlib.crc32(b"%d %d" % (shard, count)))


class Counts:
    """`known` has -1 for a shard that is not counted. `key` names these versions of the shards. Threads share it."""

    def __init__(self, shards: int, key: str) -> None:
        self.known = np.full(shards, -1, np.int64)
        self.total, self.missing = 0, shards  # the records of the counted shards, and the number of the others
        self.uses_job = False  # set by a reader whose batches depend on other processes' shards
        self._key, self._path, self._lock = f"blobflow/counts/{key}", cache_path("counts", key), new_lock()
        self._in_file: set[int] = set()
        self._in_job: set[int] = set()
        self._file_bytes = self._job_bytes = 0  # that have been read
        self._stores: dict[int, Any] = {}  # by process, since a forked child must not use its parent's connection

    def _set(self, shard: int, count: int) -> None:
        earlier = int(self.known[shard])
        self.known[shard], self.total, self.missing = (
            count,
            self.total + count - max(earlier, 0),
            self.missing - (earlier < 0),
        )

    def pairs(self) -> list[list[int]]:
        """Returns each counted shard's number and count. In a state, they spare another machine those downloads."""
        return [[shard, count] for shard, count in enumerate(self.known.tolist()) if count >= 0]

    def assume(self, counts: Mapping[int, int]) -> None:
        """Takes the counts that a saved state has. They are checked when their shards are opened."""
        with self._lock:
            for shard in [shard for shard in counts if self.known[shard] < 0]:
                self._set(shard, counts[shard])
                self._in_file.add(shard)  # a damaged state must not spoil later runs

    def add(self, shard: int, count: int) -> bool:
        """Notes and publishes the count of an opened shard. Returns False if another was believed until now."""
        with self._lock:
            agrees = self.known[shard] in (-1, count)
            self._set(shard, count)
            if not agrees:
                self._in_file.discard(shard)
            self._publish([shard])
            return agrees

    @property
    def job(self) -> Any:
        """The job's store, or None if there is none or it is not used."""
        if self.uses_job and self._stores.get(os.getpid()) is None:
            with contextlib.suppress(RuntimeError, AttributeError):
                self._stores[os.getpid()] = job_store()
        return self._stores.get(os.getpid())

    def refresh(self) -> None:
        """Reads what is new in both logs, and adds to each what it lacks."""
        with self._lock:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                file.seek(self._file_bytes)
                self._file_bytes += self._take(file.read(), self._in_file)
            if (job := self.job) is not None:
                with contextlib.suppress(RuntimeError):  # the job is ending
                    job.append(self._key, b"")  # or `get` would wait for the key
                    self._job_bytes += self._take(job.get(self._key)[self._job_bytes :], self._in_job)
            self._publish(np.flatnonzero(self.known >= 0).tolist())

    def _take(self, log: bytes, listed: set[int]) -> int:
        """Adopts a log's entries, of which a later one corrects an earlier. Returns how many bytes they take."""
        log = log[: len(log) - len(log) % _ENTRY.size]
        entries = _ENTRY.iter_unpack(log)
        counts = {
            shard: count for shard, count, check in entries if _entry(shard, count) == _ENTRY.pack(shard, count, check)
        }
        for shard in [shard for shard in counts if shard < len(self.known)]:
            listed.add(shard)
            if self.known[shard] < 0:
                self._set(shard, counts[shard])
        return len(log)

    def _news(self, shards: Iterable[int], listed: set[int]) -> bytes:
        new = [shard for shard in shards if shard not in listed]
        listed.update(new)
        return b"".join(_entry(shard, int(self.known[shard])) for shard in new)

    def _publish(self, shards: list[int]) -> None:
        if news := self._news(shards, self._in_file):
            with contextlib.suppress(OSError):
                make_parent(self._path)
                with open(self._path, "ab", buffering=0) as file:
                    file.write(news)
        if (job := self.job) is not None and (news := self._news(shards, self._in_job)):
            with contextlib.suppress(RuntimeError):
                job.append(self._key, news)
