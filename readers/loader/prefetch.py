"""Loads batches on worker threads before they are asked for. They can be discarded at any time and loaded again."""

import contextlib
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType

from blobflow.proto.errors import Closed
from blobflow.readers.batch import Batch, Transfer
from blobflow.readers.loader.collate import MOST_BATCHES_PER_TRANSFER, Collator, LoadOptions, collator_for
from blobflow.readers.loader.loading import Loader
from blobflow.readers.sampling.order import Order
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime import profile
from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.threads.forks import tell_of_forks
from blobflow.runtime.threads.pool import PoolTask, ThreadPool
from blobflow.runtime.threads.waiting import wait_until
from blobflow.runtime.transforms.sample_context import default_threads

_MOST_TRANSFERS = 6
_TRANSFER_SECONDS = 0.02  # the most that grouping batches may delay the first of them
_USER_SECONDS = 0.01  # the time for which the batches of a transfer may run the user's function
_LONGEST_BACK_OFF = 1024
# Stands in for the next batch's number while the queues are being changed. If an interrupt leaves it there, the next
# call discards what was prefetched and restarts.
_INVALID = -1


class _Pace:
    """How many batches a transfer is to have. It follows their time, since a user's function may take any."""

    def __init__(self, batches: int, most: int) -> None:
        self.batches, self._most, self._is_fixed = batches, most, batches == most

    def timed(self, load: Callable[[], list[Transfer | Exception]], batches: int) -> list[Transfer | Exception]:
        start = time.perf_counter()
        loaded = load()
        if not self._is_fixed:
            fitting = int(_USER_SECONDS * batches / max(time.perf_counter() - start, 1e-9))
            self.batches = max(1, min(fitting, 2 * self.batches, self._most))
        return loaded


class Prefetcher:
    """Returns batches by number, and prefetches on the assumption that they are asked for in order.

    `prefetch` is the most batches to load ahead; None lets their size decide. One thread at a time may call it.
    """

    def __init__(self, loader: Loader, order: Order, prefetch: int | None, threads: int | None) -> None:
        self._loader, self._order = loader, order
        self._prefetch, self._threads = prefetch, threads or default_threads()
        self._workers = ThreadPool(self._threads, "blobflow-reader")
        self._collator: Collator | None = None
        self._depth = 1  # the most transfers in flight
        self._pace = _Pace(1, 1)
        self.host_collator: Collator | None = None  # a later prefetcher may take it over, to reuse its buffers
        self._budget_bytes = self._max_bytes = 0  # the soft and the hard limit for transfers in flight
        self._ready: deque[Transfer | Exception] = deque()
        self._pending: deque[PoolTask[list[Transfer | Exception]]] = deque()
        self._first_ready = self._first_unsubmitted = 0
        self._used = 0  # how many batches of the first ready transfer have been returned
        self._mismatches = 0  # how often a prefetched transfer was for another net
        self._synchronous_left = 0  # how many more batches to load on the calling thread, without prefetching
        self._follows_user = False  # the batches depend on data or code that the user may change between epochs
        weakref.finalize(self, self._workers.close)
        tell_of_forks(self)

    def get(self, number: int, device: Device, transform: Transform | None) -> Batch:
        transfer = self._first(number, device, transform)
        self._first_ready = _INVALID
        if transfer is None:
            raise self._ready.popleft()  # type: ignore[misc]  # a retry loads the batch again
        if transfer.transform is not transform and (
            _has_per_sample(transform, transfer.transform) or any(column is None for column in transfer.columns)
        ):
            # It was prepared for another net. If nets keep taking turns, prefetching is wasted, so back off.
            self._mismatches += 1
            self._synchronous_left = min(1 << self._mismatches, _LONGEST_BACK_OFF)
            return self.get(number, device, transform)
        batch = transfer.batch(self._used)
        self._used += 1
        if self._used == len(transfer.bounds):
            self._ready.popleft()
            self._used = 0
        self._first_ready = number + 1
        return batch

    def take_transfer(self, number: int, device: Device, transform: Transform | None) -> tuple[Transfer, int] | None:
        """Removes and returns the transfer that holds batch `number`, with the batch's index in it.

        Returns None if the batch needs `get`: it failed, has skipped records, or was loaded for another net.
        """
        transfer, index = self._first(number, device, transform), self._used
        if transfer is None or transfer.skipped or not transfer.is_for(device, transform):
            return None
        following, self._first_ready = number + len(transfer.bounds) - index, _INVALID
        self._ready.popleft()
        self._used, self._first_ready = 0, following
        return transfer, index

    def put_back(self, number: int, transfer: Transfer, index: int) -> None:
        """Undoes the last `take_transfer` for the batches from `number` on. `index` is that batch's in `transfer`."""
        if self._first_ready == number + len(transfer.bounds) - index != number:
            self._first_ready = _INVALID
            self._ready.appendleft(transfer)
            self._used, self._first_ready = index, number

    def _first(self, number: int, device: Device, transform: Transform | None) -> Transfer | None:
        """Waits for the transfer that holds batch `number`. Returns None if loading it failed.

        The error stays in `_ready`: in a caller's local variable, it could form a cycle with its own traceback.
        """
        if number != self._first_ready:
            self._restart(number)
        if not self._ready:
            self._refill(device, transform)
            self._first_ready = number
        return None if isinstance(self._ready[0], Exception) else self._ready[0]

    def drop_stale(self) -> None:
        """Discards the prefetched batches if they depend on something that the user may have changed since."""
        if self._follows_user:
            self._first_ready = _INVALID

    def close(self) -> None:
        self._workers.close()

    def after_fork(self) -> None:
        self._abandoned = self._collator, self._ready, self._pending  # freeing them might touch the parent's GPU
        self._collator, self._ready, self._pending, self._first_ready = None, deque(), deque(), _INVALID
        self.host_collator = None

    def _restart(self, number: int) -> None:
        self._first_ready = _INVALID
        while self._pending:
            self._pending.pop().cancel()
        self._ready.clear()
        self._used, self._first_ready, self._first_unsubmitted = 0, number, number

    def _refill(self, device: Device, transform: Transform | None) -> None:
        number, self._first_ready = self._first_ready, _INVALID
        if self._collator is None or self._collator.device is not device:
            self._collator = self._plan(device, transform)
        if self._prefetch == 0 or self._synchronous_left:
            self._synchronous_left = max(0, self._synchronous_left - 1)
            options = LoadOptions(transform, None, 0, self._loader.record_bytes)
            self._ready += self._next_job(self._collator, options, 1)()
            return
        # With more threads than transfers in flight, the spare threads help to parse each transfer.
        collator, helpers = self._collator, -(-self._threads // self._depth) - 1
        options = LoadOptions(transform, self._workers, helpers, self._loader.record_bytes)
        # The user may change their data or their function between epochs, so prefetching stops at an epoch's end.
        self._follows_user = self._loader.is_live or bool(transform and transform.runs_user_code)
        end = self._order.epoch_end(number) if self._follows_user or self._order.has_gaps else sys.maxsize
        # Another thread may just have found that the epoch ends before this batch. Loading it then says so.
        is_sized = self._submit(collator, options, max(end, number + 1), 1)
        self._first_ready, first, closed = number, self._pending[0], self._workers.closed
        if profile.active or not first.wait(0):
            with profile.span(profile.WAIT, "net, for a reader's threads"):
                wait_until(lambda seconds: closed.is_set or first.wait(seconds))
        if closed.is_set:
            raise Closed("the reader was closed")
        self._first_ready = _INVALID
        self._ready += self._pending.popleft().result()
        if not is_sized:
            self._submit(collator, options, end, 0)

    def _submit(self, collator: Collator, options: LoadOptions, end: int, needed: int) -> bool:
        """Submits transfers, stopping at batch `end`, until `needed` plus the prefetch depth are in flight.

        Returns False if nothing is prefetched yet, because the size of a transfer is unknown until one is decoded.
        """
        depth, size = self._depth, collator.allocated_bytes
        decodes = self._prefetch is None and options.transform and options.transform.decodes
        if decodes:
            # Two transfers keep the threads busy, so allow that many beyond the budget, up to the hard limit.
            least = min(2, self._max_bytes // size - 2) if size else 0
            depth = min(depth, max(0, least, self._budget_bytes // size if size else 0))
        while len(self._pending) < depth + needed and self._first_unsubmitted < end:
            self._pending.append(self._workers.submit(self._next_job(collator, options, self._pace.batches)))
        return bool(size or not decodes)

    def _next_job(
        self, collator: Collator, options: LoadOptions, batches: int
    ) -> Callable[[], list[Transfer | Exception]]:
        first = self._first_unsubmitted
        self._first_unsubmitted += self._order.run_length(first, batches)
        batches = self._first_unsubmitted - first
        load = partial(self._pace.timed, partial(self._loader.load, first, batches, collator, options), batches)
        return lambda: _without_cycles(load())

    def _plan(self, device: Device, transform: Transform | None) -> Collator:
        """Chooses the batches in a transfer and the transfers in flight, and makes a collator for the device."""
        kind, record_bytes = collator_for(device), self._loader.record_bytes
        transfer_bytes, self._budget_bytes = kind.limits(device)
        self._max_bytes = (device.memory_bytes if isinstance(device, Gpu) else free_bytes() // local_processes()) // 4
        batches = max(1, min(transfer_bytes // (record_bytes * self._order.size), MOST_BATCHES_PER_TRANSFER))
        if seconds := self._loader.record_seconds * self._order.size:  # no batch of a transfer comes before its last
            batches = max(1, min(batches, int(_TRANSFER_SECONDS / seconds)))
        if transform and transform.has_per_sample:  # its results may be far larger than the records
            most = 4 * transfer_bytes // max(1, transform.record_bytes * self._order.size)
            is_single = transform.is_slow or (transform.runs_user_code and self._prefetch is not None)
            batches = 1 if is_single else max(1, min(batches, most))
        if self._loader.is_seeded and self._order.has_gaps:  # the user's code gets whole batches, which may be uneven
            batches = 1
        if self._prefetch is None:
            transfer = (record_bytes + (transform.record_bytes if transform else 0)) * self._order.size * batches
            self._depth = max(2, min(self._threads, _MOST_TRANSFERS, self._budget_bytes // transfer))
        else:
            batches = max(1, min(batches, self._prefetch // (self._threads + 1)))
            self._depth = max(1, (self._prefetch + 1) // batches - 1)
        self._pace = _Pace(1 if transform and transform.runs_user_code else batches, batches)
        if kind is not Collator:
            return kind(device, self._depth)
        self.host_collator = self.host_collator or kind(device, self._depth)
        return self.host_collator


def _without_cycles(loaded: list[Transfer | Exception]) -> list[Transfer | Exception]:
    """Clears the finished frames in the traceback of a load's error.

    Those frames refer back to the error, and the cycle would keep files and buffers until a garbage collection.
    """
    if loaded and isinstance(error := loaded[-1], Exception) and error.__traceback__:
        frame: FrameType | None = error.__traceback__.tb_frame
        with contextlib.suppress(RuntimeError):  # raised at the first frame that is still running
            while frame:
                ended, frame = frame, frame.f_back
                ended.clear()
    return loaded


def _has_per_sample(*transforms: Transform | None) -> bool:
    """Per-sample operators may skip records, so their batches cannot be redone by interpreting the operators later."""
    return any(transform and transform.has_per_sample for transform in transforms)
