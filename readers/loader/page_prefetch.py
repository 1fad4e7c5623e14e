"""Prefetches the pages of later batches from disk, so that workers do not wait for one page fault at a time.

A request costs a system call for each record. So prefetching stops once reads no longer reach the disk, and starts
again when one does. For a remote store the requests are downloads, and they never stop.
"""

import mmap
import resource
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from blobflow.readers.io.mapping import advise_random_access
from blobflow.readers.loader.cache import RecordCache
from blobflow.readers.sampling.order import Order
from blobflow.readers.stores.store import Ids, Ranges, Store
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.runtime.threads.forks import new_lock, tell_of_forks
from blobflow.runtime.threads.waiting import POLL_SECONDS, Condition

LEAST_BYTES = 4 << 20  # the kernel's own read-ahead loads a smaller data set in a few faults
_HORIZON_BYTES = 32 << 20  # how far ahead to request pages, enough to keep a disk's queue full
_SWEEP_BYTES = 32 << 20  # the most that one step of the sequential sweep requests
_LARGE_RECORD_BYTES = 1 << 17  # a disk reads records this large about as fast in any order
_FIRST_PATIENCE, _MOST_PATIENCE = 4, 256
_MOST_WAITS = 20  # polls for another thread's request; waiting is only an optimisation
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def disk_reads() -> int:
    """A number that grows when this thread reads from a disk. Unlike `mincore`, it works for other users' files."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class PagePrefetcher:
    """Requests pages for the batches to come. Workers share it, and call `before` and `after` around each load."""

    def __init__(self, store: Store, order: Order, record_bytes: int) -> None:
        self._store, self._order, self._record_bytes = store, order, record_bytes
        self._batch_bytes = order.size * max(record_bytes, mmap.PAGESIZE if order.scatters else 0)
        self._lock, self._done = new_lock(), Condition()
        self._latest = self._requested = 0  # the last batch begun, and the first not yet requested
        self._in_progress: set[range] = set()  # the runs of batches whose requests are in progress
        # Prefetching stops after `_left` more loads. A load that reads from disk resets that to `_patience`.
        self._patience = self._left = _FIRST_PATIENCE
        self._cold = store.is_remote  # some load has read from disk
        self._swept = 0
        tell_of_forks(self)

    def after_fork(self) -> None:
        self._in_progress = set()

    def before(self, first: int, batches: int, cache: RecordCache | None) -> int:
        """Requests pages for these batches and later ones. Returns the count of disk reads, to pass to `after`."""
        reads = disk_reads()
        if self._left > 0:
            self._advance(first, batches, cache)
        return reads

    def after(self, reads: int) -> None:
        if disk_reads() == reads and not self._store.is_remote:
            self._left -= 1
            return
        if self._left <= 0:  # prefetching had stopped too soon
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._left, self._cold = self._patience, True

    def _advance(self, first: int, batches: int, cache: RecordCache | None) -> None:
        order = self._order
        needed = range(order.needs(first).start, order.needs(first + batches - 1).stop)
        horizon = first + max(len(needed), batches) + max(2 * batches, _HORIZON_BYTES // self._batch_bytes)
        if self._store.is_remote:  # the next epoch may never be read, and has other records for this shard
            horizon = min(horizon, order.epoch_end(first))
        with self._lock:
            if first < self._latest - 32 * batches:  # the position has gone back, and the pages may have gone since
                self._requested = 0
            # A smaller gap is the batches of workers that are yet to come.
            if needed.start > self._requested + 8 * batches:
                self._requested = needed.start
            self._latest = first
            # Approach the horizon in small steps, so that no batch waits long behind the requests for later ones.
            stop = min(horizon, max(self._requested, needed.stop) + 3 * batches) if self._cold else needed.stop
        for run in self._claims(stop, batches):
            try:
                ids = order.upcoming(run.start, len(run))
                self._store.read_ahead(cache.lacking(ids) if cache else ids)
            finally:
                self._in_progress.discard(run)
                self._done.notify_all()
        if self._cold and self._fits and order.scatters:
            self._sweep(min(4 * batches * self._batch_bytes, _SWEEP_BYTES))

        def late() -> set[range]:
            return {run for run in self._in_progress.copy() if run.start < needed.stop and run.stop > needed.start}

        if late() and not any(self._done.wait(lambda: not late(), POLL_SECONDS) for _ in range(_MOST_WAITS)):
            self._in_progress -= late()

    def _claims(self, stop: int, batches: int) -> Iterator[range]:
        while True:
            with self._lock:
                if self._requested >= stop:
                    return
                run = range(self._requested, self._requested + self._order.run_length(self._requested, batches))
                self._requested = run.stop
                self._in_progress.add(run)
            yield run

    def _sweep(self, most: int) -> None:
        """Requests the next `most` bytes in file order. Data that fits in memory loads far faster so than at random."""
        with self._lock:
            start, self._swept = self._swept, self._swept + most
        addresses, sizes, ends = self._to_sweep
        if len(ends) and start < ends[-1]:
            low, high = (np.clip(at - (ends - sizes), 0, sizes) for at in (start, start + most))
            Ranges(addresses + low, high - low, []).read_ahead()

    @cached_property
    def _fits(self) -> bool:
        """Whether the data fits in memory. If not, turns off the kernel's read-ahead, which would evict our pages."""
        files = self._store.mappings()
        fits = sum(file.nbytes for file in files) < free_bytes() // 2
        for file in () if fits else files:
            advise_random_access(file)
        return fits

    @cached_property
    def _to_sweep(self) -> tuple[Ids, Ids, Ids]:
        wanted = self._record_bytes < _LARGE_RECORD_BYTES and self._order.covers(len(self._store))
        files = self._store.mappings() if wanted else []
        addresses, sizes = np.array([(file.ctypes.data, file.nbytes) for file in files], np.int64).reshape(-1, 2).T
        return addresses, sizes, sizes.cumsum()
