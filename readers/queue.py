"""A bounded queue of tuples of blobs, which can be closed."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeAlias

from blobflow.proto.errors import Closed, DataError, EndOfData, counted
from blobflow.runtime import profile
from blobflow.runtime.blobs import host_copy, snapshot
from blobflow.runtime.spec import Field, Kind, Spec
from blobflow.runtime.values import Handle, LoDTensor, Value
from blobflow.runtime.waiting import Team, current_team, wait_until

Entry: TypeAlias = tuple[Value, ...]


class BlobsQueue(Handle):
    """First in, first out, between any number of threads. Once closed it takes nothing more, but still drains.

    A producer's `with queue:` closes it at the end of the block, with the exception if there is one.
    """

    def __init__(
        self, name: str, capacity: int, field_names: Sequence[str], declared: tuple[Field, ...] | None = None
    ) -> None:
        super().__init__()
        self.name, self.capacity, self.field_names, self.declared = f'queue "{name}"', capacity, field_names, declared
        self.num_blobs = len(field_names)
        self._entries: deque[Entry] = deque()
        self._closed = False
        self._failure: Callable[[], Exception] | None = None
        self._lock = threading.Lock()
        self._arrived, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        # Threads that hand over each record spend their time switching. So the entries that a consumer is
        # waiting for count as already taken, and it is woken only when they are all there.
        self._limit = capacity
        self._wake_at = sys.maxsize
        self._readers: set[Team | None] = set()  # the plans that have taken from it; None is any other net
        self._blob = name
        self.backlogs: dict[int | None, Any] = {}  # records taken out for readers, whichever come next

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.QUEUE, fields=self.declared, source=self)

    @property
    def waiting(self) -> int:
        """The entries that nobody has taken yet."""
        return len(self._entries)

    def put(self, *blobs: Any, timeout: float | None = None) -> None:
        """Adds a copy of the blobs as one entry, waiting for room.

        Each is an array, a LoDTensor, `bytes` or a list of `bytes`.
        """
        if len(blobs) == self.num_blobs == 1 and type(blobs[0]) is bytes:
            self.enqueue(blobs, timeout, False)
        else:
            self.check_width(len(blobs))
            self.enqueue(tuple(map(_copied, blobs)), timeout)

    def fill(self, entries: Iterable[Any]) -> threading.Thread:
        """Starts a thread that puts each entry and then closes the queue, with the exception if one is raised.

        An entry is a tuple of blobs. Where it has only one, that blob will do.
        """

        def produce() -> None:
            with suppress(Exception), self:  # the consumer gets the exception, unless it has closed the queue itself
                for entry in entries:
                    is_whole = isinstance(entry, tuple) or (isinstance(entry, list) and self.num_blobs > 1)
                    self.put(*(entry if is_whole else [entry]))

        thread = threading.Thread(target=produce, name="blobflow-producer", daemon=True)
        thread.start()
        return thread

    def get(self, timeout: float | None = None) -> Entry:
        """The next entry as a tuple of host values. Raises EndOfData once the queue is closed and empty."""
        entries = self.dequeue(1, timeout)
        if not entries:
            raise self.ended()
        return tuple(blob if isinstance(blob, Handle) else host_copy(blob) for blob in entries[0])

    def close(self, error: Exception | None = None) -> None:
        """Ends the data. With an error, consumers get what is left, and then that in place of EndOfData."""
        if not isinstance(error, Exception | None):
            raise DataError(f"a queue is closed with an exception or with nothing, not with {error!r:.60}")
        with self._lock:
            if error is not None and not self._closed:
                self._failure = _as_first_raised(error)
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):  # an interrupt is meant for its own thread
            error = DataError(f"the producer of {self.name} was stopped by {type(error).__name__}")
        self.close(error)

    def _close(self) -> None:
        self._closed = True
        self._arrived.notify_all()
        self._room.notify_all()

    def ended(self) -> Exception:
        """What a consumer raises once the queue is closed and empty."""
        return self._failure() if self._failure else EndOfData(f"{self.name} is closed and empty")

    def check_width(self, count: int) -> None:
        if count != self.num_blobs:
            raise DataError(f"an entry of {self.name} has {counted(self.num_blobs, 'blob')} (num_blobs), not {count}")

    def enqueue(self, entry: Entry, timeout: float | None = None, may_hold_many: bool = True) -> None:
        entries = self._entries
        with self._lock:
            if len(entries) >= self._limit:
                with profile.span(profile.WAIT, "producer, for room in a queue"):
                    wait_until(self._has_room, timeout, f"room in {self.name}", self._only_team_reads, self._close)
            if self._closed:
                raise Closed(f"{self.name} is closed, and takes no more entries")
            entries.append(entry)
            if len(entries) >= self._wake_at or (may_hold_many and self._wake_at != sys.maxsize):
                self._wake_at = sys.maxsize
                self._arrived.notify_all()

    def _only_team_reads(self) -> bool:
        team = current_team()
        return not self.exposed and team is not None and (team.data_has_ended or self._readers == {team})

    def _only_team_writes(self) -> bool:
        team = current_team()
        return not self.exposed and team is not None and (team.data_has_ended or self._blob in team.fed_queues)

    def _has_room(self, seconds: float) -> bool:
        return self._room.wait_for(lambda: self._closed or len(self._entries) < self._limit, seconds)

    def dequeue(self, count: int, timeout: float | None = None, any_number: bool = False) -> list[Entry]:
        """`count` entries, or the last few of a closed queue. With `any_number`, it may settle for at least one.

        That is for a reader, which raises `ended()` itself after the records that it holds.
        """
        entries = self._entries
        self._readers.add(current_team())

        def has_enough(seconds: float) -> bool:
            if not (self._closed or len(entries) >= count):
                self._wake_at = min(self._wake_at, count)
                self._arrived.wait(seconds)
            return self._closed or len(entries) >= (1 if any_number else count)

        with self._lock:
            if len(entries) < count and not self._closed:
                self._limit += count
                try:
                    self._room.notify_all()
                    with profile.span(profile.WAIT, "net, for a queue's producer"):
                        wait_until(has_enough, timeout, f"an entry in {self.name}", self._only_team_writes, self._close)
                finally:
                    self._limit -= count
            if self._failure and not (entries or any_number):
                raise self.ended()
            taken = [entries.popleft() for _ in range(min(count, len(entries)))]
            # A reader comes back soon, so until half is gone a writer is left to sleep, or to its next poll.
            if not any_number or len(entries) <= self.capacity // 2:
                self._room.notify_all()
            return taken

    def give_back(self, entries: Sequence[Entry]) -> None:
        """Returns entries to the front, whether or not there is room."""
        with self._lock:
            self._entries.extendleft(reversed(entries))
            self._arrived.notify_all()


def _copied(blob: Any) -> Value:
    """A LoDTensor is checked, since the user may have made it."""
    lod: Any = blob.lod if isinstance(blob, LoDTensor) else None
    return snapshot(blob if lod is None else blob.data, lod)


def _as_first_raised(error: Exception) -> Callable[[], Exception]:
    """Gives the error for raising again, without the places and frames that earlier consumers have added to it."""
    state, notes, traceback = dict(vars(error)), tuple(getattr(error, "__notes__", ())), error.__traceback__

    def restored() -> Exception:
        error.__dict__ = state | {"__notes__": list(notes)}
        return error.with_traceback(traceback)

    return restored
