"""A bounded queue of tuples of blobs, which can be closed."""

import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

from blobflow.proto.errors import Closed, DataError, EndOfData, Timeout, Unsupported, counted
from blobflow.readers.queues.packed import unpacked
from blobflow.readers.reader import Offer
from blobflow.runtime import profile
from blobflow.runtime.ir.spec import Field, Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle, LoDTensor, Value
from blobflow.runtime.memory.blobs import host_copy, snapshot
from blobflow.runtime.threads.forks import new_lock, tell_of_forks
from blobflow.runtime.threads.interrupts import Undo, give_back, popped, start_thread
from blobflow.runtime.threads.waiting import Condition, DeadlockDetector, current_detector, wait_until

Entry: TypeAlias = tuple[Value, ...]

_PUT_ATTEMPT_SECONDS = 0.5


class BlobsQueue(Handle):
    """First in, first out, between any number of threads. Once closed it takes nothing more, but still drains.

    A producer's `with queue:` closes it at the end of the block, with the exception if there is one.
    A call that is interrupted has put or taken nothing; `runtime/threads/interrupts.py` says how.
    """

    def __init__(
        self, name: str, capacity: int, field_names: Sequence[str], declared: tuple[Field, ...] | None = None
    ) -> None:
        super().__init__()
        self.name, self.capacity, self.field_names, self.declared = f'queue "{name}"', capacity, field_names, declared
        self.num_blobs = len(field_names)
        self.entries: deque[Entry] = deque()
        self._closed = self._inherited = False
        self._failure: Callable[[], Exception] | None = None
        self.may_hold_packed = False  # whether entries may have PackedStrings, which only a DequeueBuffer takes
        # Set by a server. It returns the error for a producer that it has lost, which a plain `close` must not hide.
        self.failure_at_close: Callable[[], Exception | None] | None = None
        self._lock = new_lock()
        self._arrived, self._room = Condition(), Condition()
        # Waking the consumer for each entry would waste time in thread switches. So the entries that it waits for are
        # added to the capacity in `_limit`, and it is woken only once there are `_wake_at` of them.
        self._limit, self._reserved = capacity, 0
        self._wake_at = sys.maxsize
        self.blocked_writers = 0
        # The deadlock detectors of the first two plans that dequeued. None stands for a net outside any plan.
        self._readers: set[DeadlockDetector | None] = set()
        self._blob = name
        self.dequeue_buffers: dict[int | None, Any] = {}  # their contents, by `value_index`
        self._offer: weakref.ref[Offer] | None = None  # a reader's offer of the first entries
        tell_of_forks(self)

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.QUEUE, fields=self.declared, source=self.proxy)

    @property
    def waiting(self) -> int:
        """The number of entries that no consumer has taken yet."""
        return len(self.entries) + sum(len(held.incoming) for held in list(self.dequeue_buffers.values()))

    @property
    def room(self) -> int:
        """The number of entries that could be put now without waiting."""
        return max(0, self._limit - len(self.entries))

    @property
    def is_closed(self) -> bool:
        return self._closed

    def put(self, *blobs: Any, timeout: float | None = None) -> None:
        """Adds a copy of the blobs as one entry, waiting for room.

        Each is an array, a LoDTensor, `bytes` or a list of `bytes`.
        """
        if len(blobs) == self.num_blobs == 1 and type(blobs[0]) is bytes:
            self.enqueue(blobs, timeout, False)
        else:
            self.check_width(len(blobs))
            self.enqueue(tuple(map(copied, blobs)), timeout)

    def fill(self, entries: Iterable[Any]) -> threading.Thread:
        """Starts a thread that puts each entry and then closes the queue, with the exception if one is raised.

        An entry is a tuple of blobs. If entries have only one blob, that blob may be given alone.
        """
        self.check_process()
        return start_thread(partial(_produce, weakref.ref(self), entries), "blobflow-producer")

    def get(self, timeout: float | None = None) -> Entry:
        """The next entry as a tuple of host values. Raises EndOfData once the queue is closed and empty."""
        undo: Undo = []
        try:
            for entry in self.dequeue(1, undo, timeout):
                return tuple([blob if isinstance(blob, Handle) else host_copy(blob) for blob in entry])
        except BaseException:
            give_back(undo)
            raise
        raise self.ended()

    def close(self, error: Exception | None = None) -> None:
        """Ends the data. With an error, consumers get what is left, and then that error instead of EndOfData."""
        if not isinstance(error, Exception | None):
            raise DataError(f"a queue is closed with an exception or with nothing, not with {error!r:.60}")
        if error is None and (failure_at_close := self.failure_at_close) and not self._closed:
            error = failure_at_close()
        with self._lock:
            if error is not None and not self._closed:
                self._failure = _as_first_raised(error)
            self._closed = True
        self._arrived.notify_all()
        self._room.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):  # an interrupt is meant for its own thread
            error = DataError(f"the producer of {self.name} was stopped by {type(error).__name__}")
        self.close(error)

    def after_fork(self) -> None:
        self._closed = self._inherited = True
        if offer := self._offer and self._offer():
            offer.is_open = False

    def check_process(self) -> None:
        if self._inherited:
            raise Unsupported(
                f"{self.name} was made before this process was forked: "
                "what is put here would never reach the parent, and what is taken here it would get again",
                "to feed it from here, call ws.listen(address) in the parent, and bf.connect(address) in this process",
            )

    def ended(self) -> Exception:
        """What a consumer raises once the queue is closed and empty."""
        return self._failure() if self._failure else EndOfData(f"{self.name} is closed and empty")

    def check_width(self, count: int) -> None:
        if count != self.num_blobs:
            raise DataError(f"an entry of {self.name} has {counted(self.num_blobs, 'blob')} (num_blobs), not {count}")

    def enqueue(self, entry: Entry, timeout: float | None = None, may_hold_many: bool = True) -> None:
        """Adds an entry, waiting for room. `may_hold_many` says that it may contain several records.

        It reserves a place and wakes the consumer before it appends, so that no interrupt can follow the append. It
        takes no lock, whose release could be interrupted; under the GIL each change is atomic.
        """
        entries, since = self.entries, None
        while True:
            self._reserved += 1
            try:
                count = self._reserved + len(entries)
                fits = count <= self._limit
                if fits and (count >= self._wake_at or (may_hold_many and self._wake_at != sys.maxsize)):
                    self._wake_at = sys.maxsize
                    self._arrived.notify_all()
            finally:
                self._reserved -= 1
            if self._closed:
                self.check_process()
                raise Closed(f"{self.name} is closed, and takes no more entries")
            if fits:
                entries += (entry,)
                return
            since, attempt = since or time.monotonic(), partial(self._room.wait, self._has_room)
            self.blocked_writers += 1
            try:
                with profile.span(profile.WAIT, "producer, for room in a queue"):
                    wait_until(attempt, timeout, f"room in {self.name}", self._only_this_plan_reads, self.close, since)
            finally:
                self.blocked_writers -= 1

    def wait_for_room(self, seconds: float) -> None:
        """Sleeps until there is room or the queue is closed, but at most that long."""
        self.blocked_writers += 1
        try:
            self._room.wait(self._has_room, seconds)
        finally:
            self.blocked_writers -= 1

    def _only_this_plan_reads(self) -> bool:
        detector = current_detector()
        return not self.exposed and detector is not None and (detector.data_has_ended or self._readers == {detector})

    def _only_this_plan_writes(self) -> bool:
        detector = current_detector()
        return (
            not self.exposed and detector is not None and (detector.data_has_ended or self._blob in detector.fed_queues)
        )

    def _has_room(self) -> bool:
        return self._closed or len(self.entries) < self._limit

    def dequeue(self, count: int, undo: Undo, timeout: float | None = None) -> list[Entry]:
        """Takes `count` entries, or what is left in a closed queue. Appends to `undo` a function to put them back."""
        entries, since = self.entries, None
        self._note_reader()
        while True:
            with self._lock:
                self.withdraw_offer()
                if len(entries) >= count or self._closed:
                    if self._failure and not entries:
                        raise self.ended()
                    taken: list[Entry] = []
                    undo.append(partial(self._give_back, taken))
                    taken += popped(entries.popleft, min(count, len(entries)))
                    self._room.notify_all()
                    return list(map(unpacked, taken)) if self.may_hold_packed else taken[:]
            since = since or time.monotonic()
            self.wait_for(count, timeout, since)

    def move(self, count: int, into: deque[Entry]) -> bool:
        """Moves up to `count` entries to `into` without waiting. Returns True if the queue was closed and empty."""
        entries = self.entries
        self._note_reader()
        with self._lock:
            self.withdraw_offer()
            if not entries:
                return self._closed
            into += popped(entries.popleft, min(count, len(entries)))
            self.announce_room(0)
            return False

    def announce_room(self, leaving: int) -> None:
        """Wakes the writers if half of the queue is free once `leaving` more entries have gone.

        With less room, writers sleep until the reader's next call or their own next poll, which saves thread switches.
        """
        if len(self.entries) - leaving <= self.capacity // 2:
            self._room.notify_all()

    def peek(self, offer: Offer, count: int) -> list[Entry]:
        """Up to `count` entries, which stay in the queue. `offer` is withdrawn when anything else takes one."""
        self._note_reader()
        with self._lock:
            self.withdraw_offer()
            self._offer = weakref.ref(offer)
            while True:
                with contextlib.suppress(RuntimeError):  # a writer has added one meanwhile
                    return list(itertools.islice(self.entries, count))

    def withdraw_offer(self) -> None:
        if self._offer:
            with self._lock:
                if offer := self._offer and self._offer():
                    offer.withdraw()
                self._offer = None

    def _note_reader(self) -> None:
        self.check_process()
        if len(self._readers) < 2:
            self._readers.add(current_detector())

    def wait_for(
        self, count: int, timeout: float | None, since: float | None = None, served: Callable[[], bool] | None = None
    ) -> None:
        """Blocks until there are `count` entries or the queue is closed.

        A reader passes `served`, which ends the wait when it returns True. After one sleep, any entry then ends it too.
        """

        def has_enough() -> bool:
            with self._lock:
                self._wake_at = min(self._wake_at, count)  # first, so that a producer is counted or notifies
                return self._closed or self._reserved + len(self.entries) >= count or bool(served and served())

        def attempt(seconds: float) -> bool:
            return self._arrived.wait(has_enough, seconds) or bool(served and self.entries)

        self._limit += count
        try:
            self._room.notify_all()
            with profile.span(profile.WAIT, "net, for a queue's producer"):
                wait_until(attempt, timeout, f"an entry in {self.name}", self._only_this_plan_writes, self.close, since)
        finally:
            self._limit -= count

    def _give_back(self, taken: list[Entry]) -> None:
        """Moves entries to the front, whether or not there is room."""
        with self._lock:
            self.withdraw_offer()
            self.entries.extendleft(popped(taken.pop, len(taken)))
        self._arrived.notify_all()


def _produce(reference: "weakref.ref[BlobsQueue]", entries: Iterable[Any]) -> None:
    """The producer thread of `fill`. It holds the queue weakly between attempts, and ends once that is dropped."""
    failure = None
    try:
        for entry in entries:
            while not _try_put(reference(), entry):
                pass
    except BaseException as error:  # the consumer gets it, unless it has closed the queue itself
        failure = error
    if queue := reference():
        queue.__exit__(None, failure, None)


def _try_put(queue: BlobsQueue | None, entry: Any) -> bool:
    if queue is None:
        raise Closed("the queue was dropped")
    is_whole = isinstance(entry, tuple) or (isinstance(entry, list) and queue.num_blobs > 1)
    try:
        queue.put(*(entry if is_whole else [entry]), timeout=_PUT_ATTEMPT_SECONDS)
    except Timeout:
        return False
    return True


def copied(blob: Any) -> Checked:
    """A private copy of a blob. A LoDTensor is validated, since the user may have made it."""
    lod: Any = blob.lod if isinstance(blob, LoDTensor) else None
    return snapshot(blob if lod is None else blob.data, lod)


def _as_first_raised(error: Exception) -> Callable[[], Exception]:
    """Returns a function that resets the error for re-raising, dropping notes and frames from earlier consumers."""
    state, notes, traceback = dict(vars(error)), tuple(getattr(error, "__notes__", ())), error.__traceback__

    def restored() -> Exception:
        error.__dict__ = state | {"__notes__": list(notes)}
        return error.with_traceback(traceback)

    return restored
