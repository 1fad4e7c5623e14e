"""Read-ahead. It can be dropped at any time, since a file's batches can be loaded again."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType

from blobflow.proto.errors import Closed
from blobflow.readers.batch import Batch, Transfer
from blobflow.readers.loader.collate import MOST_BATCHES_PER_TRANSFER, Collator, LoadOptions, collator_for
from blobflow.readers.loader.loading import Loader
from blobflow.readers.loader.memory import free_bytes
from blobflow.readers.sampling.order import Order
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime import profile
from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.threads.forks import tell_of_forks
from blobflow.runtime.threads.pool import PoolTask, ThreadPool
from blobflow.runtime.threads.waiting import wait_until
from blobflow.runtime.transforms.sample_context import default_threads

_MOST_TRANSFERS = 6
_LONGEST_BACK_OFF = 1024
_LOST = -1  # in the place of the next batch's number, while an interrupt would leave the books half kept


class Prefetcher:
    """Gives batches by number, and is quick when asked for them in order. One thread uses it at a time."""

    def __init__(self, loader: Loader, order: Order, prefetch: int | None, threads: int | None) -> None:
        self._loader, self._order = loader, order
        self._prefetch, self._threads = prefetch, threads or default_threads()
        self._workers = ThreadPool(self._threads, "blobflow-reader")
        self._collator: Collator | None = None
        self._group = self._depth = 1
        self._budget_bytes = self._most_bytes = 0  # for the transfers under way: as a rule, and at the very most
        self._ready: deque[Transfer | Exception] = deque()
        self._pending: deque[PoolTask[list[Transfer | Exception]]] = deque()
        self._first_ready = self._first_unasked = 0
        self._used = 0  # how many batches of the first ready transfer have been given
        self._setbacks = self._unaided = 0  # the latter counts batches to load without reading ahead
        self._follows_user = False
        weakref.finalize(self, self._workers.close)
        tell_of_forks(self)

    def get(self, number: int, device: Device, transform: Transform | None) -> Batch:
        transfer = self._first(number, device, transform)
        self._first_ready = _LOST
        if transfer is None:
            raise self._ready.popleft()  # type: ignore[misc]  # asked again, it loads the batch again
        if transfer.transform is not transform and (
            _has_per_sample(transform, transfer.transform) or any(column is None for column in transfer.columns)
        ):
            # It was prepared for another net. If nets keep taking turns, reading ahead is wasted, so back off.
            self._setbacks += 1
            self._unaided = min(1 << self._setbacks, _LONGEST_BACK_OFF)
            return self.get(number, device, transform)
        batch = transfer.batch(self._used)
        self._used += 1
        if self._used == len(transfer.bounds):
            self._ready.popleft()
            self._used = 0
        self._first_ready = number + 1
        return batch

    def take_transfer(self, number: int, device: Device, transform: Transform | None) -> tuple[Transfer, int] | None:
        """Gives away the transfer that has this batch, and the batch's index in it.

        Returns None for one that needs `get`: it has failed, has skipped records, or was made for another net.
        """
        transfer, index = self._first(number, device, transform), self._used
        if transfer is None or transfer.skipped or not transfer.is_for(device, transform):
            return None
        following, self._first_ready = number + len(transfer.bounds) - index, _LOST
        self._ready.popleft()
        self._used, self._first_ready = 0, following
        return transfer, index

    def put_back(self, number: int, transfer: Transfer, index: int) -> None:
        """Takes back the rest of the transfer that was last given away, from this batch and its index on."""
        if self._first_ready == number + len(transfer.bounds) - index != number:
            self._first_ready = _LOST
            self._ready.appendleft(transfer)
            self._used, self._first_ready = index, number

    def _first(self, number: int, device: Device, transform: Transform | None) -> Transfer | None:
        """None if the batch has failed. Its error stays out of the callers' frames, which it may itself refer to."""
        if number != self._first_ready:
            self._restart(number)
        if not self._ready:
            self._refill(device, transform)
            self._first_ready = number
        return None if isinstance(self._ready[0], Exception) else self._ready[0]

    def drop_stale(self) -> None:
        """Forgets the batches read ahead, if they depend on something that the user may have changed since."""
        if self._follows_user:
            self._first_ready = _LOST

    def close(self) -> None:
        self._workers.close()

    def after_fork(self) -> None:
        self._abandoned = self._collator, self._ready, self._pending  # freeing them might touch the parent's GPU
        self._collator, self._ready, self._pending, self._first_ready = None, deque(), deque(), _LOST

    def _restart(self, number: int) -> None:
        self._first_ready = _LOST
        while self._pending:
            self._pending.pop().cancel()
        self._ready.clear()
        self._used, self._first_ready, self._first_unasked = 0, number, number

    def _refill(self, device: Device, transform: Transform | None) -> None:
        number, self._first_ready = self._first_ready, _LOST
        if self._collator is None or self._collator.device is not device:
            self._collator = self._plan(device, transform)
        if self._prefetch == 0 or self._unaided:
            self._unaided = max(0, self._unaided - 1)
            self._ready += self._next_job(
                self._collator, LoadOptions(transform, None, 0, self._loader.record_bytes), 1
            )()
            return
        # Threads that no transfer of their own keeps busy help with the others'.
        collator, helpers = self._collator, -(-self._threads // self._depth) - 1
        options = LoadOptions(transform, self._workers, helpers, self._loader.record_bytes)
        # The user may change their data or their function between epochs, so the next is not read ahead.
        self._follows_user = self._loader.is_live or bool(transform and transform.runs_user_code)
        end = self._order.epoch_end(number) if self._follows_user else sys.maxsize
        is_sized = self._ask(collator, options, end, 1)
        self._first_ready, first, closed = number, self._pending[0], self._workers.closed
        if not first.wait(0):
            with profile.span(profile.WAIT, "net, for a reader's threads"):
                wait_until(lambda seconds: closed.is_set or first.wait(seconds))
        if closed.is_set:
            raise Closed("the reader was closed")
        self._first_ready = _LOST
        self._ready += self._pending.popleft().result()
        if not is_sized:
            self._ask(collator, options, end, 0)

    def _ask(self, collator: Collator, options: LoadOptions, end: int, needed: int) -> bool:
        """Starts transfers until the `needed` ones and the read-ahead are under way.

        Returns False if nothing is read ahead yet, because only a decoded transfer will show how large they are.
        """
        depth, size = self._depth, collator.allocated_bytes
        decodes = self._prefetch is None and options.transform and options.transform.decodes
        if decodes:
            # Two keep the threads busy, even beyond the budget, unless that takes too much of the device's memory.
            least = min(2, self._most_bytes // size - 2) if size else 0
            depth = min(depth, max(0, least, self._budget_bytes // size if size else 0))
        while len(self._pending) < depth + needed and self._first_unasked < end:
            self._pending.append(self._workers.submit(self._next_job(collator, options, self._group)))
        return bool(size or not decodes)

    def _next_job(
        self, collator: Collator, options: LoadOptions, batches: int
    ) -> Callable[[], list[Transfer | Exception]]:
        first = self._first_unasked
        self._first_unasked += self._order.run_length(first, batches)
        load = partial(self._loader.load, first, self._first_unasked - first, collator, options)
        return lambda: _untangled(load())

    def _plan(self, device: Device, transform: Transform | None) -> Collator:
        """Settles how many batches travel together, and how many such transfers are under way."""
        kind, record_bytes = collator_for(device), self._loader.record_bytes
        transfer_bytes, self._budget_bytes = kind.limits(device)
        self._most_bytes = (device.memory_bytes if isinstance(device, Gpu) else free_bytes() // local_processes()) // 4
        self._group = max(1, min(transfer_bytes // (record_bytes * self._order.size), MOST_BATCHES_PER_TRANSFER))
        if transform and transform.has_per_sample:  # its results may be far larger than the records
            most = 4 * transfer_bytes // max(1, transform.record_bytes * self._order.size)
            self._group = 1 if transform.is_slow else max(1, min(self._group, most))
        if self._prefetch is None:
            transfer = (record_bytes + (transform.record_bytes if transform else 0)) * self._order.size * self._group
            self._depth = max(2, min(self._threads, _MOST_TRANSFERS, self._budget_bytes // transfer))
        else:
            self._group = max(1, min(self._group, self._prefetch // (self._threads + 1)))
            self._depth = max(1, (self._prefetch + 1) // self._group - 1)
        return kind(device, self._depth)


def _untangled(loaded: list[Transfer | Exception]) -> list[Transfer | Exception]:
    """An error refers to the frames that collected it. That cycle would keep files and buffers until a collection."""
    if loaded and isinstance(error := loaded[-1], Exception) and error.__traceback__:
        frame: FrameType | None = error.__traceback__.tb_frame
        with contextlib.suppress(RuntimeError):  # at the first that is still running
            while frame:
                ended, frame = frame, frame.f_back
                ended.clear()
    return loaded


def _has_per_sample(*transforms: Transform | None) -> bool:
    """Per-sample operators may skip records, so their batches cannot be redone by interpreting the operators later."""
    return any(transform and transform.has_per_sample for transform in transforms)
