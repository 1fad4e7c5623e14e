"""The producers of one queue, as the server sees them. This decides when the data ends, and whether with an error."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from blobflow.proto.errors import Closed, DataError, Error, Timeout
from blobflow.proto.queues_pb2 import Close, Open
from blobflow.readers.queues.queue import BlobsQueue, Entry

# Unless the number of producers is given, the data does not end this soon after the first has come. Processes that are
# started together do not connect together, and the first may be done before the last is ready.
START_UP_SECONDS = 2.0
_MAX_ID_CHARACTERS, _LABEL_CHARACTERS, _ERROR_CHARACTERS = 128, 100, 2000


class Superseded(Error):
    """The producer has reconnected, so its earlier call may do nothing more."""


@dataclass(eq=False)
class Producer:
    name: str  # for errors
    joined_at: float
    call: object = None  # the one call that may act for it; None while it is disconnected
    gone_at: float = 0.0  # when it last disconnected, or finished
    accepted: int = 0  # entries
    refusal: str = ""  # why the server ended its last call, if it did


class ProducerGroup:
    """Every producer that has opened a queue. Any thread may call it.

    `expected` is how many must have come before the data ends. `patience` is the seconds that one has to reconnect.
    """

    def __init__(self, queue: BlobsQueue, expected: int | None, patience: float) -> None:
        self.queue, self._expected, self._patience = queue, expected, patience
        self._by_id: dict[str, Producer] = {}  # finished ones too, which ask again if their last reply was lost
        self._unfinished: set[Producer] = set()
        self._left_open: list[Producer] = []  # they have gone without closing, and nobody has yet closed for them
        self._first_joined_at = self._last_finished_at = 0.0
        self._failure = ""  # why this group closed the queue, for the other producers
        self._lock = threading.RLock()
        queue.exposed = queue.may_hold_packed = True
        queue.failure_at_close = self._missing_producer

    def join(self, request: Open, call: object) -> Producer:
        """Finds or adds a producer. From now on only `call` acts for it, so its `accepted` is final for other calls."""
        if not 0 < len(request.producer) <= _MAX_ID_CHARACTERS:
            raise DataError(f"open.producer must have 1 to {_MAX_ID_CHARACTERS} characters")
        with self._lock:
            producer = self._by_id.get(request.producer)
            if producer is None:
                if request.resume:
                    raise Closed(f"the server of {self.queue.name} has been replaced, and does not know this producer")
                self.check_open()
                label = request.label[:_LABEL_CHARACTERS] or f"number {len(self._by_id) + 1}"
                producer = Producer(f"a producer of {self.queue.name} ({label})", time.monotonic())
                self._first_joined_at = self._first_joined_at or producer.joined_at
                self._by_id[request.producer] = producer
                self._unfinished.add(producer)
            elif not request.resume and (producer.accepted or producer not in self._unfinished):
                raise DataError("open.producer is in use already", "give each producer its own, or set open.resume")
            producer.call, producer.refusal = call, ""
            return producer

    def put(self, producer: Producer, call: object, entries: Sequence[Entry], start: int) -> int:
        """Puts the entries from `start` on for which there is room. Returns the index of the first that is left."""
        with self._lock:
            self._check_current(producer, call)
            if producer not in self._unfinished:
                raise Closed(f"this producer has closed {self.queue.name}")
            try:
                for index in range(start, len(entries)):
                    entry = entries[index]
                    self.queue.enqueue(entry, 0, len(entry) > 1 or type(entry[0]) is not bytes)
                    producer.accepted += 1
            except Timeout:
                return index
            except Closed:
                self.check_open()  # its error has the cause too
        return len(entries)

    def finish(self, producer: Producer, call: object, request: Close) -> None:
        with self._lock:
            self._check_current(producer, call)
            if producer not in self._unfinished:
                return
            self._unfinished.remove(producer)
            producer.gone_at = self._last_finished_at = time.monotonic()
            if request.error:
                self._fail(DataError(f"{producer.name} failed: {request.error[:_ERROR_CHARACTERS]}"))
            elif request.leave_open:
                self._left_open.append(producer)
            else:
                # A producer that left may have crashed, and a peer that worked beside it cannot know. A coordinator,
                # which puts nothing or comes afterwards, can.
                self._left_open = [x for x in self._left_open if producer.accepted and producer.joined_at < x.gone_at]
            self.review()

    def disconnect(self, producer: Producer, call: object, refusal: str) -> None:
        with self._lock:
            if producer.call is call:
                producer.call, producer.refusal = None, refusal
                if producer in self._unfinished:
                    producer.gone_at = time.monotonic()

    def review(self) -> None:
        """Closes the queue if its data has ended, or a producer is lost. Call it regularly, since time decides both."""
        with self._lock:
            now = time.monotonic()
            if self.queue.is_closed:
                return
            if error := self._missing_producer(now - self._patience):
                self._fail(error)
            elif self._unfinished or len(self._by_id) < (self._expected or 1):
                pass
            elif not self._left_open:
                if self._expected or now - self._first_joined_at >= START_UP_SECONDS:
                    self.queue.close()
            elif now - self._last_finished_at >= self._patience:
                self._fail(
                    DataError(
                        f"{self._left_open[0].name} ended without closing it, so its records may be incomplete",
                        "in the producer, write `with connection.queue(name) as queue:`",
                    )
                )

    def stop(self) -> None:
        """Closes the queue, since no producer can reach it any more."""
        with self._lock:
            self.queue.failure_at_close = None
            if self._unfinished or self._left_open or len(self._by_id) < (self._expected or 0):
                self._fail(Closed(f"the server stopped before the producers of {self.queue.name} had finished"))
            elif self._by_id:
                self.queue.close()

    def check_open(self) -> None:
        if self.queue.is_closed:
            cause = f": {self._failure}" if self._failure else ""
            raise Closed(f"{self.queue.name} is closed, and takes no more entries{cause}")

    def _fail(self, error: Error) -> None:
        if not self.queue.is_closed:
            self._failure = error.message
            self.queue.close(error)

    def _check_current(self, producer: Producer, call: object) -> None:
        if producer.call is not call:
            raise Superseded("this producer has made another call")

    def _missing_producer(self, since: float = float("inf")) -> Error | None:
        """The error for a producer that has been disconnected since that time, if there is one."""
        with self._lock:
            for producer in self._unfinished:
                if producer.call is None and producer.gone_at <= since:
                    fate = f"sent a bad request: {producer.refusal}" if producer.refusal else "died or was cut off"
                    return DataError(f"after {producer.accepted:,} of its entries, {producer.name} {fate}")
        return None
