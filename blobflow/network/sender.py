"""A producer's side of the Produce call: sends entries, keeps them until they are accepted, and reconnects."""

import contextlib
import os
import re
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from blobflow.network.calls import CallError
from blobflow.network.entries import Encoded, take_request
from blobflow.network.transport import PING, PRODUCE, ClientEndpoint, keep_freed_pages
from blobflow.proto.errors import Closed, DataError, Error, NetError, Timeout
from blobflow.proto.queues_pb2 import Close, Open, ProduceReply, ProduceRequest
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.threads.waiting import POLL_SECONDS, Condition, wait_until

WINDOW_BYTES = 12 << 20  # the most that is put but not yet accepted, unless one entry is larger
_ATTEMPT_SECONDS = 2.0  # the least time that a server gets to answer, however short the timeout
_STOPPED_SECONDS = 0.5  # how long to go on trying after a server has said that it stops
_FINAL = {
    "FAILED_PRECONDITION": Closed,
    "INVALID_ARGUMENT": DataError,
    "RESOURCE_EXHAUSTED": DataError,
    "NOT_FOUND": NetError,
    "UNAUTHENTICATED": NetError,
    "UNIMPLEMENTED": NetError,
}
# gRPC gives a certificate that it refuses the same status as a server that is down.
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|erification (check )?failed|not in peer certificate")
_BEFORE_CAUSE = re.compile(r"^.*last error: (.* error: )?")
_START = "start one with `blobflow run NET --listen ADDRESS` or `ws.listen(address)`"
_HINTS = {
    "No such file": _START,
    "Connection refused": _START,
    "Socket closed": "if the server has a certificate, give it as ca=",
    "WRONG_VERSION_NUMBER": "the server may have no certificate; leave out ca=",
}


def wait_for_server(endpoint: ClientEndpoint, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        seconds = min(max(deadline - time.monotonic(), _ATTEMPT_SECONDS), 60)
        try:
            with contextlib.closing(endpoint.call(PING, iter([b""]), seconds)) as replies:
                list(replies)
            return
        except CallError as error:
            cause = _passing_cause(error, endpoint)
        if time.monotonic() >= deadline:
            hint = next((hint for symptom, hint in _HINTS.items() if symptom in cause), "")
            raise Timeout(f"timed out after {timeout:g} s waiting for a server at {endpoint.address}: {cause}", hint)
        time.sleep(POLL_SECONDS)


def _passing_cause(error: CallError, endpoint: ClientEndpoint) -> str:
    """Returns why a call failed, if another attempt may succeed. Otherwise it raises."""
    details = error.details or error.status
    if kind := _FINAL.get(error.status):
        raise kind(f"{endpoint.address}: {details}") from None
    details = _BEFORE_CAUSE.sub("", details)
    if _UNTRUSTED.search(error.details):
        raise NetError(
            f"the certificate of {endpoint.address} is not trusted: {details}",
            "give the certificate, or that of its issuer, as ca=, and use a host name that is in it",
        ) from None
    return details


@dataclass
class _Call:
    requests: int = 1  # with the one that opens it
    replies: int = 0
    is_over: bool = False


class Sender:
    """One producer of one queue.

    Any thread may `put` and `finish`. The sender's own thread makes the calls and reads the replies, and another
    thread takes each call's requests from `_requests`. `_lock` guards the entries and their counts.
    """

    def __init__(self, endpoint: ClientEndpoint, queue: str, timeout: float) -> None:
        self.name, self.num_blobs = f'queue "{queue}" at {endpoint.address}', 0
        self._endpoint, self._timeout = endpoint, timeout
        label = f"process {os.getpid()} on {socket.gethostname()}"
        self._open = Open(queue=queue, producer=uuid.uuid4().hex, label=label)
        self._unsent: deque[Encoded] = deque()
        self._sent: deque[Encoded] = deque()  # and not yet accepted
        self.count = self.accepted = 0  # entries that have been put here, and in the queue
        self._held_bytes = 0
        self._limit = 0  # the count up to which the queue has room
        self._close: Close | None = None
        self._failure: Error | None = None
        self._is_done = self._server_refused = self._has_raised = False
        self._cancel: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._work, self._progress = Condition(), Condition()

    def start(self) -> None:
        """Returns once the server knows the producer."""
        keep_freed_pages()
        try:
            start_thread(self._run, "blobflow-sender")
            opened = partial(self._progress.wait, lambda: self._open.resume or self._is_done)
            wait_until(opened, self._timeout + _ATTEMPT_SECONDS, self.name)
            if not self._open.resume:
                raise self._error()
        except BaseException:
            self._abandon()
            raise

    def put(self, entry: Encoded, timeout: float | None) -> int:
        """Waits for room, and takes the entry. Returns its number from 1. If it raises, it has taken nothing."""
        size, since = entry[1], None
        while True:
            with self._lock:
                if self._is_done or self._close is not None:
                    raise self._error()
                if self._has_room(size):
                    self._work.notify_all()  # first, so that no call follows the change; see interrupts.py
                    self._unsent += (entry,)
                    self._held_bytes += size
                    self.count += 1
                    return self.count
            since = since or time.monotonic()
            attempt = partial(self._progress.wait, partial(self._ends_wait_for_room, size))
            wait_until(attempt, timeout, f"room in {self.name}", since=since)

    def _has_room(self, size: int) -> bool:
        return self.count < self._limit and (not self._held_bytes or self._held_bytes + size <= WINDOW_BYTES)

    def _ends_wait_for_room(self, size: int) -> bool:
        return self._is_done or self._close is not None or self._has_room(size)

    def wait_for(self, count: int, timeout: float | None) -> None:
        """Returns once the queue has accepted that many entries."""
        attempt = partial(self._progress.wait, lambda: self.accepted >= count or self._is_done)
        wait_until(attempt, timeout, f"room in {self.name}")
        if self.accepted < count:
            raise self._error()

    def finish(self, request: Close) -> None:
        """Has the request sent after the entries, unless an earlier one has been given. It does not wait."""
        if self._close is None:
            self._close = request
        self._work.notify_all()
        self._progress.notify_all()

    def join(self) -> None:
        """Waits for `finish` to take effect. Raises if the queue has not got every entry, or if that is not known."""
        wait_until(partial(self._progress.wait, lambda: self._is_done))
        if self._failure and (self.accepted < self.count or not self._server_refused):
            raise self._error()

    def join_quietly(self) -> None:
        """Like `join`, but it waits long only for entries, and raises only a loss that nobody has been told of."""
        if self.accepted < self.count and not self._has_raised:
            self.wait_for(self.count, None)
        with contextlib.suppress(Timeout):
            wait_until(partial(self._progress.wait, lambda: self._is_done), _ATTEMPT_SECONDS)
        self._abandon()

    def _abandon(self) -> None:
        self._is_done = True
        self._cancel()

    def _error(self) -> Error:
        self._has_raised = self._failure is not None
        if not self._failure:
            return Closed(f"{self.name} is closed, and takes no more entries")
        error = type(self._failure)(self._failure.message, self._failure.hint)
        if self.accepted < self.count:
            error.details.append(
                f"the server has confirmed {self.accepted:,} of this producer's {self.count:,} entries"
            )
        return error

    def _run(self) -> None:
        try:
            self._keep_calling()
        except Error as error:
            self._failure = error
        except Exception as error:
            self._failure = Closed(f"the connection to {self.name} failed: {type(error).__name__}: {error}")
        with self._lock:
            self._is_done = True
            self._unsent.clear()
            self._sent.clear()
        self._progress.notify_all()

    def _keep_calling(self) -> None:
        deadline, has_stopped = time.monotonic() + self._timeout, False
        while not self._is_done:
            call = _Call()
            try:
                return self._make_call(call)
            except CallError as error:
                self._server_refused = error.status == "FAILED_PRECONDITION" and call.replies > 0
                cause = _passing_cause(error, self._endpoint)
                if call.replies:
                    has_stopped = error.status == "CANCELLED"
                    deadline = time.monotonic() + (_STOPPED_SECONDS if has_stopped else self._timeout)
            if not call.replies and time.monotonic() >= deadline:
                if not self._open.resume:
                    raise Timeout(f"timed out after {self._timeout:g} s waiting for {self.name}: {cause}")
                if has_stopped:
                    self._server_refused = True
                    raise Closed(f"{self.name} is closed: its server has stopped")
                raise Closed(f"the connection to {self.name} broke, and was not back in {self._timeout:g} s: {cause}")
            time.sleep(POLL_SECONDS / 10 if call.replies else POLL_SECONDS)

    def _make_call(self, call: _Call) -> None:
        with contextlib.closing(self._endpoint.call(PRODUCE, self._requests(call))) as replies:
            self._cancel = replies.cancel
            try:
                for reply in replies:
                    self._note(call, ProduceReply.FromString(reply))
            finally:
                call.is_over = True
                self._work.notify_all()

    def _note(self, call: _Call, reply: ProduceReply) -> None:
        with self._lock:
            if not 0 <= reply.accepted - self.accepted <= len(self._sent):
                raise DataError(f"{self.name} counts {reply.accepted:,} entries of this producer, which it never sent")
            for _ in range(reply.accepted - self.accepted):
                self._held_bytes -= self._sent.popleft()[1]
            if not call.replies:  # the server takes nothing more from earlier calls, so the rest is sent again
                self._unsent.extendleft(reversed(self._sent))
                self._sent.clear()
            self.accepted, self._limit, self.num_blobs = reply.accepted, reply.accepted + reply.room, reply.num_blobs
            call.replies += 1
            self._open.resume = True
        if self._has_work(call):
            self._work.notify_all()
        self._progress.notify_all()

    def _has_work(self, call: _Call) -> bool:
        if call.is_over or not call.replies:
            return call.is_over
        wants_room = self.count >= self._limit and call.requests == call.replies
        return bool(self._unsent) or self._close is not None or wants_room

    def _requests(self, call: _Call) -> Iterator[bytes]:
        yield ProduceRequest(open=self._open).SerializeToString()
        while True:
            wait_until(partial(self._work.wait, partial(self._has_work_now, call)))
            with self._lock:
                if call.is_over:
                    return
                buffers, close = take_request(self._unsent, self._sent), self._close
                call.requests += 1
            if close is not None and not buffers:
                yield ProduceRequest(close=close).SerializeToString()
                return
            yield b"".join(buffers)  # with no entries, this asks for room

    def _has_work_now(self, call: _Call) -> bool:
        with self._lock:  # `put` notifies before it adds its entry
            return self._has_work(call)
