"""A thread pool that is safe under Ctrl-C and fork, and that never holds up the exit.

`concurrent.futures` does not serve here. An interrupt can leave a Future's lock held (interrupts.py, rule 2). A
ThreadPoolExecutor joins its threads at exit, however long a task blocks, and has no working threads after a fork.
"""

import atexit
import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from blobflow.runtime.threads.forks import is_importing, new_lock, tell_of_forks
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.threads.waiting import CancellationToken, Cancelled, check_cancelled, run_in, wait_until

T = TypeVar("T")
P = TypeVar("P")

_EXIT_SECONDS = 1.0


class PoolTask(Generic[T]):
    """A future with one waiter: one thread runs the work, and one other may wait for it or cancel it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._unclaimed = [work]
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._is_done = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        if work := self._claim():
            try:
                self._results.append(work())
            except BaseException as error:
                self._errors.append(error)
            self._is_done = True
            self._running.release()
            del self, work  # an error's traceback holds this frame

    def cancel(self) -> bool:
        """Keeps the work from starting. Returns False if it has started already."""
        return self._claim() is not None

    def _claim(self) -> Callable[[], T] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None

    def wait(self, seconds: float = -1) -> bool:
        """Returns False if the timeout ran out before the task finished. -1 waits without limit."""
        return self._is_done or self._running.acquire(timeout=seconds)

    def result(self) -> T:
        """Returns the work's result or raises its error. Call it once, after the task has finished."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class ThreadPool:
    """Up to `threads` daemon threads, started on demand. The owner must close the pool, which cancels its tasks."""

    def __init__(self, threads: int, name: str) -> None:
        self.threads, self._name = threads, name
        self.closed = CancellationToken()
        self._tasks: SimpleQueue[PoolTask[Any] | None] = SimpleQueue()
        self._members: list[threading.Thread] = []
        self._idle: set[threading.Thread] = set()
        self._lock = new_lock()
        _pools.add(self)
        _register_exit_hook()
        tell_of_forks(self)

    def submit(self, work: Callable[[], T]) -> PoolTask[T]:
        """Queues the work. If the pool is closed, the returned task never runs."""
        task = PoolTask(work)
        if not self.closed.is_set:
            self._tasks.put(task)
            if len(self._members) < self.threads and self._tasks.qsize() > len(self._idle):
                try:
                    start_thread(self._serve, self._name)
                except RuntimeError:  # the system has no more threads
                    if not self._members:
                        raise
        return task

    def share(self, job: Callable[[T], object], parts: list[T], helpers: int) -> None:
        """Runs `job` on every part, on the calling thread and on up to `helpers` of the pool's.

        It waits only for helpers that have started, so a task of the same pool may call it without deadlock.
        """
        remaining, tasks = iter(parts), []
        with contextlib.suppress(RuntimeError):
            for _ in range(min(helpers, len(parts) - 1, self.threads - 1)):
                tasks.append(self.submit(partial(work_through, job, remaining)))
        try:
            work_through(job, remaining)
        except (Exception, Cancelled):  # on Ctrl-C the helpers are not awaited
            deque(remaining, 0)  # leaves the helpers no more parts
            _finished(tasks)
            raise
        for task in _finished(tasks):
            task.result()

    def close(self) -> None:
        self.closed.is_set = True
        self._tasks.put(None)

    def after_fork(self) -> None:
        self._abandoned = self._tasks  # not freed, since a child must not touch its parent's GPU memory
        self._tasks, self._members, self._idle = SimpleQueue(), [], set()

    def _serve(self) -> None:
        me = threading.current_thread()
        with self._lock:
            if len(self._members) == self.threads:
                return
            self._members.append(me)
        run_in(None, (self.closed,), partial(self._take_tasks, me))

    def _take_tasks(self, me: threading.Thread) -> None:
        while True:
            self._idle.add(me)
            task = self._tasks.get()
            self._idle.discard(me)
            if task is None:
                return self._tasks.put(None)  # passes the stop signal on to the next thread
            if not self.closed.is_set:
                task.run()
            del task


def in_parallel(job: Callable[[P], T], parts: Sequence[P], threads: int) -> list[T]:
    """Maps a job that blocks, such as a download, over threads of its own. Raises the error of the first failed part.

    The main thread only waits, so Ctrl-C ends the call at once. Jobs that are still running are then cancelled.
    """
    if not parts or len(parts) == 1 and threading.get_ident() != threading.main_thread().ident:
        return list(map(job, parts))
    pool = ThreadPool(threads, "blobflow-fetch")
    try:
        return list(map(_awaited, [pool.submit(partial(job, part)) for part in parts]))
    finally:
        pool.close()


def _awaited(task: PoolTask[T]) -> T:
    wait_until(task.wait)
    return task.result()


def work_through(job: Callable[[T], object], remaining: Iterable[T]) -> None:
    for part in remaining:
        check_cancelled()
        job(part)


def _finished(tasks: list[PoolTask[None]]) -> list[PoolTask[None]]:
    """Cancels the tasks that have not started, and returns the others once they have finished."""
    return [task for task in [task for task in tasks if not task.cancel()] if task.wait()]


_pools: WeakSet[ThreadPool] = WeakSet()


@cache
def _register_exit_hook() -> None:
    atexit.register(_stop_all)


def _stop_all() -> None:
    """Gives the threads a moment to end at exit: one that returns from C++ during shutdown aborts the process."""
    pools, deadline = list(_pools), time.monotonic() + _EXIT_SECONDS
    for pool in pools:
        pool.close()
    for thread in [thread for pool in pools for thread in pool._members]:
        thread.join(max(0, deadline - time.monotonic()))


def shielded(function: Callable[[], T]) -> T:
    """Calls a compiler where no signal lands. Ctrl-C ends the wait for it, but never leaves its locks held."""
    if threading.get_ident() != threading.main_thread().ident or is_importing(sys._getframe()):
        return function()
    task = PoolTask(function)
    thread = start_thread(task.run, "blobflow-compiler")
    wait_until(task.wait)
    thread.join()
    return task.result()
