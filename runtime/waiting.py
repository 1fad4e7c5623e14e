"""Waits that Ctrl-C, a timeout or a failed sibling can end."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from blobflow.proto.errors import Timeout

# A signal that lands on another thread does not wake a lock, so no wait sleeps longer than this.
POLL_SECONDS = 0.1


class Cancelled(BaseException):
    """Unwinds a thread whose work is no longer wanted. Like KeyboardInterrupt, it passes `except Exception`."""


class _Local(threading.local):
    flags: tuple[threading.Event, ...] = ()


_local = _Local()


def cancel_flags() -> tuple[threading.Event, ...]:
    """The flags that cancel this thread, to be passed on to the threads that it starts."""
    return _local.flags


@contextlib.contextmanager
def cancelled_by(*flags: threading.Event) -> Iterator[None]:
    earlier, _local.flags = _local.flags, flags
    try:
        yield
    finally:
        _local.flags = earlier


def check_cancelled() -> None:
    for flag in _local.flags:
        if flag.is_set():
            raise Cancelled


def wait_until(attempt: Callable[[float], object], timeout: float | None = None, what: str = "") -> None:
    """Calls `attempt(seconds)`, which waits at most that long, until it returns something true."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while not attempt(POLL_SECONDS if deadline is None else max(0, min(POLL_SECONDS, deadline - time.monotonic()))):
        check_cancelled()
        if deadline is not None and time.monotonic() >= deadline:
            raise Timeout(f"timed out after {timeout:g} s waiting for {what}")
