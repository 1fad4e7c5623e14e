"""Waits that Ctrl-C, a timeout or a failed sibling can end."""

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
    """Wakes the threads that wait for a change. It needs no lock, and a ring that an interrupt cuts costs one poll."""

    def __init__(self) -> None:
        self._alarms: set[threading.Lock] = set()

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """What `ready` says, at once if that is true, else after a ring or `seconds`."""
        alarm = threading.Lock()
        alarm.acquire()
        try:
            self._alarms.add(alarm)
            if ready():
                return True
            alarm.acquire(timeout=seconds)
        finally:
            self._alarms.discard(alarm)
        return ready()

    def notify_all(self) -> None:
        while self._alarms:
            try:
                self._alarms.pop().release()
            except KeyError:  # another thread was quicker
                return


class DeadlockDetector:
    """The threads that run one plan. If all of them wait for what only they could bring about, none ever wakes.

    A team `is_alone` if no other thread can touch any queue, as in the command, which has no user's program around it.
    """

    def __init__(self, fed_queues: Collection[str] = (), is_alone: bool = False) -> None:
        self.fed_queues = fed_queues  # the blobs of the queues that its nets write to
        self.is_alone = is_alone
        self.data_has_ended = False  # for one of its steps
        self._lock = threading.Lock()
        self._members = 1
        self._polls: dict[int, int] = {}  # of each waiting member, since anything last happened

    def resize(self, change: int) -> None:
        with self._lock:
            self._members += change
            self._polls.clear()

    def is_stuck(self) -> bool:
        """For a member that has just found that it must go on waiting."""
        with self._lock:
            me = threading.get_ident()
            self._polls[me] = self._polls.get(me, 0) + 1
            return len(self._polls) == self._members and min(self._polls.values()) > _POLLS_UNTIL_STUCK


class _Local(threading.local):
    flags: tuple[CancellationToken, ...] = ()
    team: DeadlockDetector | None = None


_local = _Local()


def cancellation_tokens() -> tuple[CancellationToken, ...]:
    """The flags that cancel this thread, to be passed on to the threads that it starts."""
    return _local.flags


def current_detector() -> DeadlockDetector | None:
    return _local.team


def run_in(team: DeadlockDetector | None, cancelled_by: tuple[CancellationToken, ...], job: Callable[[], T]) -> T:
    earlier = _local.team, _local.flags
    _local.team, _local.flags = team, cancelled_by
    try:
        return job()
    finally:
        _local.team, _local.flags = earlier


def check_cancelled() -> None:
    for flag in _local.flags:
        if flag.is_set:
            raise Cancelled


def wait_until(
    attempt: Callable[[float], object],
    timeout: float | None = None,
    what: str = "",
    up_to_team: Callable[[], bool] | None = None,
    give_up: Callable[[], None] = lambda: None,
    since: float | None = None,
) -> None:
    """Calls `attempt(seconds)`, which waits at most that long, until it returns something true.

    A wait on a queue gives `up_to_team`, which says whether only this thread's team could end the wait. If the team
    cannot, because a step's data has ended, `give_up` passes the end on. The timeout counts from `since`, by
    `time.monotonic`, or from now.
    """
    team, deadline = _local.team, None if timeout is None else (since or time.monotonic()) + timeout
    if team:
        team.resize(0)

    def poll() -> None:  # apart from the `try`, for the reason that runtime/threads/interrupts.py gives
        while not attempt(POLL_SECONDS if deadline is None else max(0, min(POLL_SECONDS, deadline - time.monotonic()))):
            check_cancelled()
            if deadline is not None and time.monotonic() >= deadline:
                raise Timeout(f"timed out after {timeout:g} s waiting for {what}")
            if team and up_to_team and (team.is_alone or deadline is None and up_to_team()) and team.is_stuck():
                if not team.data_has_ended:
                    raise _deadlock(what, team)
                give_up()

    try:
        poll()
    finally:
        if team:
            team.resize(0)


def _deadlock(what: str, team: DeadlockDetector) -> NetError:
    if team.is_alone:
        return NetError(
            f"it would wait for ever for {what}: no other step is left to act on the queue, and no program feeds it",
            "fill it with EnqueueBlobs and end it with CloseBlobsQueue, in an earlier file (if its capacity holds all "
            "the entries) or in a concurrent step of a plan; or run the net from Python, and use ws.queue(name)",
        )
    return NetError(
        f"it would wait for ever for {what}: every other step of the plan has ended, or is waiting too",
        "a step that is done with a queue should run CloseBlobsQueue",
    )
