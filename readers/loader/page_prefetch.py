"""Has the disk fetch records before the workers touch them, which would wait for one page at a time.

Asking costs a system call for each record, so it stops when it finds that nothing comes from the disk, and starts
again when something does.
"""

import mmap
import resource
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from blobflow.readers.io.mapping import read_only_what_is_asked
from blobflow.readers.io.store import Ids, Ranges, Store
from blobflow.readers.loader.cache import RecordCache
from blobflow.readers.loader.memory import free_bytes
from blobflow.readers.sampling.order import Order
from blobflow.runtime.threads.forks import new_lock, tell_of_forks
from blobflow.runtime.threads.waiting import POLL_SECONDS, Condition

LEAST_BYTES = 4 << 20  # of a data set. The system's own read-ahead takes in a smaller one at a few faults.
_HORIZON_BYTES = 32 << 20  # keeps a disk's queue full
_SWEEP_BYTES = 32 << 20
_LARGE_RECORD_BYTES = 1 << 17  # which a disk reads about as fast in any order
_FIRST_PATIENCE, _MOST_PATIENCE = 4, 256
_MOST_WAITS = 20  # for another thread's request, which only saves work
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def disk_reads() -> int:
    """A number that grows when this thread reads from a disk. Unlike `mincore`, it holds for anyone's files."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class PagePrefetcher:
    """Workers share it."""

    def __init__(self, store: Store, order: Order, record_bytes: int) -> None:
        self._store, self._order, self._record_bytes = store, order, record_bytes
        self._batch_bytes = order.size * max(record_bytes, mmap.PAGESIZE if order.scatters else 0)
        self._lock, self._done = new_lock(), Condition()
        self._latest = self._asked = 0  # the last batch begun, and the first that has not been asked for
        self._asking: set[range] = set()
        # It goes on asking for this many more loads, unless one of them meets the disk.
        self._patience = self._left = _FIRST_PATIENCE
        self._cold = False
        self._swept = 0
        tell_of_forks(self)

    def after_fork(self) -> None:
        self._asking = set()

    def before(self, first: int, batches: int, cache: RecordCache | None) -> int:
        """For a worker that is about to load these batches. It passes the result on to `after`."""
        reads = disk_reads()
        if self._left > 0:
            self._advance(first, batches, cache)
        return reads

    def after(self, reads: int) -> None:
        if disk_reads() == reads:
            self._left -= 1
            return
        if self._left <= 0:  # it stopped too soon
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._left, self._cold = self._patience, True

    def _advance(self, first: int, batches: int, cache: RecordCache | None) -> None:
        order = self._order
        needed = range(order.needs(first).start, order.needs(first + batches - 1).stop)
        horizon = first + max(len(needed), batches) + max(2 * batches, _HORIZON_BYTES // self._batch_bytes)
        with self._lock:
            if first < self._latest - 32 * batches:  # the position has gone back, and the pages may have gone since
                self._asked = 0
            if needed.start > self._asked + 8 * batches:  # a smaller gap is the batches of workers that are yet to come
                self._asked = needed.start
            self._latest = first
            # It gains on the horizon a little at a time, so that no batch waits long for later ones.
            stop = min(horizon, max(self._asked, needed.stop) + 3 * batches) if self._cold else needed.stop
        for run in self._claims(stop, batches):
            try:
                ids = order.upcoming(run.start, len(run))
                self._store.read_ahead(cache.lacking(ids) if cache else ids)
            finally:
                self._asking.discard(run)
                self._done.notify_all()
        if self._cold and self._fits and order.scatters:
            self._sweep(min(4 * batches * self._batch_bytes, _SWEEP_BYTES))

        def late() -> set[range]:
            return {run for run in self._asking.copy() if run.start < needed.stop and run.stop > needed.start}

        if late() and not any(self._done.wait(lambda: not late(), POLL_SECONDS) for _ in range(_MOST_WAITS)):
            self._asking -= late()

    def _claims(self, stop: int, batches: int) -> Iterator[range]:
        while True:
            with self._lock:
                if self._asked >= stop:
                    return
                run = range(self._asked, self._asked + self._order.run_length(self._asked, batches))
                self._asked = run.stop
                self._asking.add(run)
            yield run

    def _sweep(self, most: int) -> None:
        """Data that fits in memory will all be read, and comes far faster in order than page by page."""
        with self._lock:
            start, self._swept = self._swept, self._swept + most
        addresses, sizes, ends = self._to_sweep
        if len(ends) and start < ends[-1]:
            low, high = (np.clip(at - (ends - sizes), 0, sizes) for at in (start, start + most))
            Ranges(addresses + low, high - low, []).read_ahead()

    @cached_property
    def _fits(self) -> bool:
        """Whether the data fits in memory. If not, the system's own guesses would push out what was read ahead."""
        files = self._store.mappings()
        fits = sum(file.nbytes for file in files) < free_bytes() // 2
        for file in () if fits else files:
            read_only_what_is_asked(file)
        return fits

    @cached_property
    def _to_sweep(self) -> tuple[Ids, Ids, Ids]:
        wanted = self._record_bytes < _LARGE_RECORD_BYTES and self._order.covers(len(self._store))
        files = self._store.mappings() if wanted else []
        addresses, sizes = np.array([(file.ctypes.data, file.nbytes) for file in files], np.int64).reshape(-1, 2).T
        return addresses, sizes, sizes.cumsum()
