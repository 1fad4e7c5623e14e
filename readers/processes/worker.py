"""What runs inside a worker process: it calls jobs on the requests that arrive, and sends back their results."""

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.processes.channel import Channel, pickled, unpickled
from blobflow.readers.processes.seeding import seed_globals
from blobflow.runtime.ir.values import Array
from blobflow.runtime.transforms.sample_context import BadRecord

WHOLE_REQUEST = -1  # in place of a row: the job is working on all of its records at once
PROGRESS_BYTES = 16  # two int64: the current row, and a count of the rows begun
_PR_SET_PDEATHSIG = 1


class JobContext:
    """Lets a job say which record it is at, so that a crash or hang can name it, and allocate its results."""

    def __init__(self, progress: Any = None, channel: Channel | None = None) -> None:
        self._progress, self.channel = progress or [WHOLE_REQUEST, 0], channel
        self.may_share = False  # set by a job while what it makes goes straight into its result

    @property
    def row(self) -> int:
        return int(self._progress[0])

    def begin(self, row: int, seed: int | None = None) -> None:
        """Notes that the job turns to this row of its request, and seeds the global generators for it."""
        self._progress[0] = row
        self._progress[1] += 1
        if seed is not None:
            seed_globals(seed)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Returns an array for a result, which in a worker lies in shared memory."""
        return self.channel.allocate(shape, dtype) if self.channel else np.empty(shape, dtype)


WorkerFunction: TypeAlias = Callable[[Any, JobContext], Any]


def serve(
    connection: socket.socket, jobs: Sequence[WorkerFunction], start: Callable[[JobContext], None] | None
) -> None:
    """The main function of a worker. It ends when it is sent None, and at once when its parent does."""
    _end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to the whole group; the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # a collection would copy the parent's pages, and run the finalizers of its garbage
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        _, (descriptor,), _, _ = socket.recv_fds(connection, 1, 1)
        channel = Channel(connection)
        context = JobContext(memoryview(mmap.mmap(descriptor, PROGRESS_BYTES)).cast("q"), channel)
        while (message := unpickled(channel.receive())) is not None:
            context.begin(WHOLE_REQUEST)
            try:
                if start:
                    start(context)
                    start = None
                reply = pickled((jobs[message[0]](message[1], context), None))
            except Exception as error:
                reply = pickled((None, _portable(error, context.row)))
            channel.send(reply)
            del message, reply


def _end_with_parent() -> None:
    """Linux kills the process even while it holds the GIL. A thread covers other systems, and a fork server."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _portable(error: Exception, row: int) -> tuple[int, Exception, str]:
    """Returns the row that failed, its error in a form that survives pickling, and the traceback."""
    if isinstance(error, BadRecord):
        row, error = error.row, error.error
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = DataError(f"{type(error).__name__}: {error}")
    return row, error, trace
