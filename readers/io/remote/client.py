"""What a remote file asks of its server, and the retries around each request."""

import contextlib
import math
import os
import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from blobflow.proto.errors import DataError, NetError, Timeout
from blobflow.readers.io.byte_source import Unreachable
from blobflow.runtime.system.urls import Url
from blobflow.runtime.threads.waiting import wait_until

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
INSTALL_HINT = 'pip install "blobflow[remote]"'
_ATTEMPTS = 7  # in a row that make no progress
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 60


class Stat(NamedTuple):
    """One version of an object."""

    size: int
    tag: str  # its ETag or time of change; empty if the server gives neither
    has_ranges: bool = True


class Missing(DataError):
    """No object has this URL."""


class Transient(Exception):
    """A request failed in a way that another attempt may not. Its text is the cause, without secrets."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after  # the seconds that the server has asked for


class Client(ABC):
    """Any thread may call a client. Each call is one attempt, and raises Missing, Transient or Unreachable."""

    def __init__(self) -> None:
        self.nonce = uuid.uuid4().hex  # stands for the version of an object that has no tag, while its data set is open

    @abstractmethod
    def stat(self, url: Url) -> Stat: ...

    @abstractmethod
    def get(self, url: Url, stat: Stat, start: int, stop: int) -> Iterator[Any]:
        """Yields a range of that version of the object, in buffers. It may end early."""

    @abstractmethod
    def list(self, folder: Url, deep: bool) -> dict[str, Stat | None]:
        """Returns the paths of the objects in a folder, or with `deep` below it, and what the listing says of each."""


def changed(url: Url) -> Unreachable:
    return Unreachable(f"{url} changed while it was being read", "finish writing it, then open it again")


def number_in(variable: str, default: float) -> float:
    """Returns the positive number in an environment variable."""
    text = os.environ.get(variable, "").strip()
    try:
        if 0 < (number := float(text or default)) < math.inf:
            return number
    except ValueError:
        pass
    raise NetError(f"{variable} must be a number above 0, not {text!r}")


def stall_seconds() -> float:
    """How long a connection may stay silent before it is dropped and tried again."""
    return number_in("BLOBFLOW_REMOTE_TIMEOUT", 20)


def retried(url: Url, attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """Repeats an attempt with exponential backoff. The count starts again whenever `progress` reaches a new high."""
    failures, best = 0, progress()
    while True:
        try:
            return attempt()
        except Transient as error:
            cause, asked = str(error), min(error.retry_after, _LONGEST_DELAY)
        failures, best = 1 if progress() > best else failures + 1, max(best, progress())
        if failures == _ATTEMPTS:
            raise Unreachable(f"cannot fetch {url}: {cause}, in each of {_ATTEMPTS} attempts")
        # Python's global generator is the user's, and may be seeded for a record.
        _pause(asked + _FIRST_DELAY * 2 ** (failures - 1) * random.SystemRandom().uniform(0.5, 1))


def _pause(seconds: float) -> None:
    """Sleeps, unless the thread is cancelled."""
    with contextlib.suppress(Timeout):
        wait_until(time.sleep, seconds)
