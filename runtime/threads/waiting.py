"""Blocking waits that end on Ctrl-C, a timeout, cancellation or a deadlock."""

import threading
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from blobflow.proto.errors import NetError, Timeout

T = TypeVar("T")

# A signal that lands on another thread does not wake a lock, so no wait sleeps longer than this.
POLL_SECONDS = 0.1
_POLLS_UNTIL_STUCK = 3


class Cancelled(BaseException):
    """Unwinds a thread whose work is no longer wanted. Like KeyboardInterrupt, it passes `except Exception`."""


class CancellationToken:
    """Once it is set, the threads that work under it are cancelled."""

    is_set = False


class Condition:
    """A condition variable without a lock.

    `threading.Condition` does not serve, because an interrupt can leave its lock held (interrupts.py, rule 2). Here an
    interrupted `notify_all` only delays a waiter until its next poll.
    """

    def __init__(self) -> None:
        self._waiters: set[threading.Lock] = set()

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Returns True at once if `ready()`. Otherwise waits for a notification or `seconds`, and returns `ready()`."""
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters.add(waiter)
            if ready():
                return True
            waiter.acquire(timeout=seconds)
        finally:
            self._waiters.discard(waiter)
        return ready()

    def notify_all(self) -> None:
        while self._waiters:
            try:
                self._waiters.pop().release()
            except KeyError:  # another thread was quicker
                return


class DeadlockDetector:
    """Detects that all the threads of one plan, its members, wait on queues that only they could act on.

    `is_alone` says that no other thread can touch any queue, as under `blobflow run`, where there is no user's program.
    """

    def __init__(self, fed_queues: Collection[str] = (), is_alone: bool = False) -> None:
        self.fed_queues = fed_queues  # the blobs of the queues that its nets write to
        self.is_alone = is_alone
        self.data_has_ended = False  # whether one of the plan's steps has reached the end of its data
        self._lock = threading.Lock()
        self._members = 1
        self._polls: dict[int, int] = {}  # for each waiting member, its polls since any member last made progress

    def resize(self, change: int) -> None:
        """Changes the number of members, and notes progress. A change of 0 does only the latter."""
        with self._lock:
            self._members += change
            self._polls.clear()

    def is_stuck(self) -> bool:
        """Counts a failed poll of the calling member. Returns whether every member has now failed several in a row."""
        with self._lock:
            me = threading.get_ident()
            self._polls[me] = self._polls.get(me, 0) + 1
            return len(self._polls) == self._members and min(self._polls.values()) > _POLLS_UNTIL_STUCK


class _Local(threading.local):
    tokens: tuple[CancellationToken, ...] = ()
    detector: DeadlockDetector | None = None


_local = _Local()


def cancellation_tokens() -> tuple[CancellationToken, ...]:
    """The tokens that cancel this thread, to be passed on to the threads that it starts."""
    return _local.tokens


def current_detector() -> DeadlockDetector | None:
    return _local.detector


def run_in(detector: DeadlockDetector | None, cancelled_by: tuple[CancellationToken, ...], job: Callable[[], T]) -> T:
    """Runs `job` on this thread, as a member of the detector and subject to these cancellation tokens."""
    earlier = _local.detector, _local.tokens
    _local.detector, _local.tokens = detector, cancelled_by
    try:
        return job()
    finally:
        _local.detector, _local.tokens = earlier


def check_cancelled() -> None:
    for token in _local.tokens:
        if token.is_set:
            raise Cancelled


def wait_until(
    attempt: Callable[[float], object],
    timeout: float | None = None,
    what: str = "",
    is_internal: Callable[[], bool] | None = None,
    give_up: Callable[[], None] = lambda: None,
    since: float | None = None,
) -> None:
    """Calls `attempt(seconds)`, which waits at most that long, until it returns something true.

    The timeout counts from `since`, a `time.monotonic()`, or from now. `what` names the awaited thing in errors.
    A wait on a queue passes `is_internal`, which says whether only the threads of this thread's plan could end the
    wait. If all of those are stuck, that is a deadlock and raises, unless a step's data has ended: then `give_up` is
    called, to pass the end of the data on.
    """
    detector, deadline = _local.detector, None if timeout is None else (since or time.monotonic()) + timeout
    if detector:
        detector.resize(0)

    def poll() -> None:  # a function of its own, by rule 3 of interrupts.py
        while not attempt(POLL_SECONDS if deadline is None else max(0, min(POLL_SECONDS, deadline - time.monotonic()))):
            check_cancelled()
            if deadline is not None and time.monotonic() >= deadline:
                raise Timeout(f"timed out after {timeout:g} s waiting for {what}")
            if not (detector and is_internal):
                continue
            if (detector.is_alone or deadline is None and is_internal()) and detector.is_stuck():
                if not detector.data_has_ended:
                    raise _deadlock(what, detector)
                give_up()

    try:
        poll()
    finally:
        if detector:
            detector.resize(0)


def _deadlock(what: str, detector: DeadlockDetector) -> NetError:
    if detector.is_alone:
        return NetError(
            f"it would wait for ever for {what}: no other step is left to act on the queue, and no program feeds it",
            "give --listen unix:PATH, and feed it from other processes with bf.connect; or fill it with EnqueueBlobs "
            "and end it with CloseBlobsQueue, in an earlier file (if its capacity holds all the entries) or in a "
            "concurrent step of a plan",
        )
    return NetError(
        f"it would wait for ever for {what}: every other step of the plan has ended, or is waiting too",
        "a step that is done with a queue should run CloseBlobsQueue",
    )
