"""A pool of worker processes, seen from their parent.

Two threads speak to each worker, so Ctrl-C never lands inside the protocol (runtime/threads/interrupts.py). The one
that receives has also started the process, because Linux ends a worker when the thread that forked it ends.
"""

import contextlib
import mmap
import multiprocessing
import os
import selectors
import signal
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

from blobflow.proto.errors import Closed, DataError
from blobflow.readers.processes.channel import Channel, pickled, shared_file, unpickled
from blobflow.readers.processes.seeding import globals_preserved
from blobflow.readers.processes.worker import PROGRESS_BYTES, WHOLE_REQUEST, JobContext, WorkerFunction, serve
from blobflow.runtime.threads.forks import module_lock, new_lock, tell_of_forks
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.threads.waiting import POLL_SECONDS, Condition, wait_until
from blobflow.runtime.transforms.sample_context import BadRecord

HANG_SECONDS = 600.0  # the default for how long a worker may spend on one record
_EXIT_SECONDS = 5  # for a retired worker to flush its files
_starting = module_lock()  # or one worker would inherit the pipes by which another's end is noticed


class WorkerFailed(DataError, RuntimeError):
    """A worker process died or hung. That says nothing certain about the record, so it is never skipped."""


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a worker, which shows where."""


class WorkerTask:
    """A request, and later its result. `name_of(row)` names one of its records, or all for WHOLE_REQUEST."""

    def __init__(self, job: int, request: Any, name_of: Callable[[int], str]) -> None:
        self.message: Any = (job, request)
        self.name_of, self.is_done = name_of, False
        self._outcome: Any = None
        self._done, self._pid = Condition(), os.getpid()

    def finish(self, outcome: Any) -> None:
        """Stores a worker's reply, or a function that makes the error to raise."""
        self._outcome, self.is_done = outcome, True
        self._done.notify_all()

    def result(self) -> Any:
        """Waits for the result, and may be called again. Raises BadRecord if the job raised, or WorkerFailed."""
        if not self.is_done and self._pid != os.getpid():
            raise WorkerFailed(f"{self.name_of(WHOLE_REQUEST)} was asked of a worker before this process was forked")
        if not self.is_done:
            wait_until(partial(self._done.wait, lambda: self.is_done))
        if callable(self._outcome):
            raise self._outcome()
        result, failure = self._outcome
        if failure:
            row, error, trace = failure
            error.__cause__ = WorkerTraceback(f"\n{trace}")
            raise BadRecord(row, error)
        return result


def results_by_row(tasks: Mapping[int, WorkerTask]) -> list[Any]:
    """Waits for the parts of a batch, each under its first row. A BadRecord counts its row from the batch's first."""
    results = []
    for first, task in tasks.items():
        try:
            results.append(task.result())
        except BadRecord as bad:
            raise BadRecord(first + max(0, bad.row), bad.error) from None
    return results


def name_row(source: str, records: Any, row: int) -> str:
    """Names one of a request's records for a message, or all of them for WHOLE_REQUEST."""
    if row != WHOLE_REQUEST or len(records) == 1:
        return f"{source} at record {records[max(0, row)]}"
    return f"{source} at one of the records {', '.join(map(str, records))}"


class _InlineTask(WorkerTask):
    """Runs its job on the thread that asks for the result."""

    def __init__(self, job: WorkerFunction, request: Any, name_of: Callable[[int], str]) -> None:
        super().__init__(0, request, name_of)
        self._job = job

    def result(self) -> Any:
        if not self.is_done:
            context = JobContext()
            with globals_preserved():
                try:
                    self.finish((self._job(self.message[1], context), None))
                except BadRecord as bad:
                    self.finish(partial(BadRecord, bad.row, bad.error))
                except Exception as error:
                    self.finish(partial(BadRecord, context.row, error))
        return super().result()


class _Worker:
    """One process, and the tasks that it has yet to answer."""

    def __init__(self, make_process: Callable[[socket.socket], Any], timeout: float | None) -> None:
        self._make_process, self._timeout = make_process, timeout
        self._outbox: SimpleQueue[WorkerTask | None] = SimpleQueue()
        self._lock = new_lock()
        self._in_flight: deque[WorkerTask] = deque()
        self._process: Any = None
        self._is_closed = self.has_started = False
        self._ending: str | None = None  # how the process ended
        self._error: Callable[[], Exception] | None = None  # what its tasks are told of that
        self._started = Condition()

    def start(self) -> None:
        """Waits for the fork, so that the worker sees the caller's objects as they are now."""
        start_thread(self._run, "blobflow-worker")
        wait_until(partial(self._started.wait, lambda: self.has_started))

    @property
    def load(self) -> int:
        return len(self._in_flight) + self._outbox.qsize()

    @property
    def is_spent(self) -> bool:
        """Whether the process has ended, and a task has been told so."""
        return self._error is not None

    def submit(self, task: WorkerTask) -> None:
        with self._lock:
            if self._ending is None:
                self._outbox.put(task)
            else:
                self._fail(task, WHOLE_REQUEST)

    def retire(self) -> None:
        """Lets the process exit once it has answered its tasks."""
        self._outbox.put(None)

    def close(self) -> None:
        """Ends the process. One that is idle may exit by itself, and so flush the files that the user's code wrote."""
        self._is_closed = True
        self.retire()
        if self._in_flight and (process := self._process):
            with contextlib.suppress(ValueError):  # it has ended since
                process.kill()

    def _fail(self, task: WorkerTask, row: int) -> None:
        if self._is_closed:
            self._error = partial(Closed, "the worker processes were closed")
        self._error = self._error or partial(WorkerFailed, f"{task.name_of(row)}: its worker process {self._ending}")
        task.finish(self._error)

    def _run(self) -> None:
        row, ending = WHOLE_REQUEST, "has exited"
        try:
            with contextlib.ExitStack() as stack:
                channel, progress = self._launch(stack)
                try:
                    ending = self._receive(channel, progress)
                finally:
                    row = progress[0]
        except Exception as error:
            ending = f"failed with {type(error).__name__}: {error}"
        with self._lock:
            self._ending, self.has_started = ending, True
            while not self._outbox.empty():
                self._in_flight.extend(filter(None, [self._outbox.get()]))
            for task in self._in_flight:
                self._fail(task, row)
            self._in_flight.clear()
        self._started.notify_all()

    def _launch(self, stack: contextlib.ExitStack) -> tuple[Channel, Any]:
        """Starts the process and the thread that sends to it. Closing `stack` ends both."""
        with _starting:
            ours, theirs = socket.socketpair()
            stack.enter_context(ours).setblocking(True)
            with theirs:
                theirs.setblocking(True)
                progress = _progress_page(ours)
                process = self._make_process(theirs)
                process.start()
        self._process, channel = process, Channel(ours)
        del self._make_process
        sender = start_thread(partial(self._send, channel), "blobflow-worker")
        for step in (self._forget_process, sender.join, partial(self._outbox.put, None), process.join, process.kill):
            stack.callback(step)
        self.has_started = True
        self._started.notify_all()
        return channel, progress

    def _forget_process(self) -> None:
        self._process = None  # which closes its pipes

    def _send(self, channel: Channel) -> None:
        try:
            for task in iter(self._outbox.get, None):
                self._send_task(channel, task)
            channel.send(pickled(None))
        except OSError:  # the receiving thread then fails the tasks
            self._process.kill()

    def _send_task(self, channel: Channel, task: WorkerTask) -> None:
        try:
            parts, task.message = pickled(task.message), None
        except Exception as error:
            task.finish(partial(DataError, f"{task.name_of(WHOLE_REQUEST)} cannot be sent to a worker: {error}"))
        else:
            self._in_flight.append(task)
            channel.send(parts)

    def _receive(self, channel: Channel, progress: Any) -> str:
        """Hands out replies until the process ends or hangs. Returns what became of it."""
        process, steps, since = self._process, 0, time.monotonic()
        with selectors.PollSelector() as selector, contextlib.suppress(EOFError, ConnectionError):
            selector.register(channel.connection, selectors.EVENT_READ)
            while True:
                if selector.select(POLL_SECONDS):
                    self._answer(channel.receive())
                    since = time.monotonic()
                elif not process.is_alive() or self._is_closed:
                    break
                elif progress[1] != steps or not self._in_flight:
                    steps, since = progress[1], time.monotonic()
                elif self._timeout and time.monotonic() - since > self._timeout:
                    return f"timed out after {self._timeout:g} s, and was ended"
                continue
        process.join(_EXIT_SECONDS if not (self._is_closed and self._in_flight) else 0)
        return _described(process.exitcode)

    def _answer(self, parts: list[Any]) -> None:
        task = self._in_flight.popleft()
        try:
            task.finish(unpickled(parts))
        except Exception as error:
            task.finish(partial(DataError, f"{task.name_of(WHOLE_REQUEST)}: its result cannot be unpickled: {error}"))


def _progress_page(connection: socket.socket) -> Any:
    """Makes the memory in which a worker notes its current row, and sends it ahead of the first request."""
    descriptor = shared_file(PROGRESS_BYTES)
    try:
        progress = memoryview(mmap.mmap(descriptor, PROGRESS_BYTES)).cast("q")
        progress[0] = WHOLE_REQUEST
        socket.send_fds(connection, [b"p"], [descriptor])
    finally:
        os.close(descriptor)
    return progress


def _described(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited unexpectedly with status {exit_code}"
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


class ProcessPool:
    """Runs jobs in `count` processes, which start when first needed. With 0, a job runs in whoever asks for its result.

    A worker that spends `timeout` seconds on one record is ended. Each first calls `start(number, context)`. `context`
    is multiprocessing's; by default workers are forked, so jobs need not be picklable. Threads may share a pool.
    """

    def __init__(
        self,
        count: int,
        timeout: float | None = HANG_SECONDS,
        start: Callable[[int, JobContext], None] | None = None,
        context: Any = None,
    ) -> None:
        self.count, self._timeout, self._start = count, timeout, start
        self._context = context or multiprocessing.get_context("fork")
        self._jobs: list[WorkerFunction] = []
        self._workers: dict[int, _Worker] = {}
        self._all: weakref.WeakSet[_Worker] = weakref.WeakSet()  # with the retired ones that have not yet exited
        self._lock, self._is_closed = new_lock(), False
        weakref.finalize(self, _close_all, self._all)
        tell_of_forks(self)

    def add(self, job: WorkerFunction) -> int:
        """Registers a job, and returns its number for `submit`."""
        with self._lock:
            self._jobs.append(job)
            self.restart()
            return len(self._jobs) - 1

    def submit(self, job: int, request: Any, name_of: Callable[[int], str], worker: int | None = None) -> WorkerTask:
        """Queues a request with the given worker, or the least busy one. A worker that has failed is replaced."""
        if not self.count:
            return _InlineTask(self._jobs[job], request, name_of)
        task = WorkerTask(job, request, name_of)
        with self._lock:
            number = min(range(self.count), key=self._load) if worker is None else worker
            if not self._is_closed and (number not in self._workers or self._workers[number].is_spent):
                self._launch(number)
            if self._is_closed:
                _close_all(self._all)
                raise Closed("the worker processes were closed")
            self._workers[number].submit(task)
        return task

    def _load(self, number: int) -> int:
        return self._workers[number].load if number in self._workers else 0

    def _launch(self, number: int) -> None:
        start = partial(self._start, number) if self._start else None
        worker = _Worker(partial(_process, self._context, tuple(self._jobs), start), self._timeout)
        self._all.add(worker)
        worker.start()
        self._workers[number] = worker

    def restart(self) -> None:
        """Has new workers take the next requests, so that they see what the user has changed since the fork."""
        with self._lock:
            retired, self._workers = self._workers, {}
            for worker in retired.values():
                worker.retire()

    def close(self) -> None:
        self._is_closed = True
        _close_all(self._all)
        self._jobs = []  # they may refer back to the pool

    def after_fork(self) -> None:
        self._workers = {}
        self._all.clear()


# The pool of the stream that is being opened. Whatever holds the user's Python takes it from here when it is made.
opening_pool: ContextVar[ProcessPool | None] = ContextVar("opening_pool", default=None)


def _process(context: Any, jobs: Sequence[WorkerFunction], start: Any, connection: socket.socket) -> Any:
    return context.Process(target=serve, args=(connection, jobs, start), name="blobflow-worker", daemon=True)


def _close_all(workers: "weakref.WeakSet[_Worker]") -> None:
    for worker in list(workers):
        worker.close()
