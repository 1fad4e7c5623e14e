"""A reader's threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from blobflow.runtime.waiting import wait_until
from blobflow.runtime.work import default_threads as default_threads

T = TypeVar("T")


class Workers:
    """Threads start when there is work for them, and end when this object is closed or dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pid = os.getpid()
        self._pool = ThreadPoolExecutor(threads, "blobflow-reader")

    def submit(self, job: Callable[[], T]) -> Future[T]:
        return self._pool.submit(job)

    def share(self, job: Callable[[T], None], parts: list[T], helpers: int) -> None:
        """Does every part, helped by idle threads. It waits only for parts already begun, so a worker may call it."""
        remaining = iter(parts)
        futures = []
        try:
            for _ in range(min(helpers, len(parts) - 1, self.threads - 1)):
                futures.append(self._pool.submit(_work_through, job, remaining))
        except RuntimeError:  # closing
            pass
        try:
            _work_through(job, remaining)
        finally:
            begun = [future for future in futures if not future.cancel()]
            if begun:
                wait(begun)  # they write to buffers that the caller is about to give up
        for future in begun:
            future.result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def shared(workers: Workers | None, job: Callable[[T], None], parts: list[T], helpers: int) -> None:
    """Does every part: in order and on this thread, unless there are workers and `helpers`."""
    if workers and helpers:
        workers.share(job, parts, helpers)
    else:
        _work_through(job, parts)


def _work_through(job: Callable[[T], None], remaining: Iterable[T]) -> None:
    for part in remaining:
        job(part)


def result_of(future: Future[T]) -> T:
    """Like `future.result()`, but Ctrl-C and a failed sibling end the wait."""

    def attempt(seconds: float) -> bool:
        try:
            future.exception(seconds)
        except TimeoutError:
            return False
        return True

    wait_until(attempt)
    return future.result()
