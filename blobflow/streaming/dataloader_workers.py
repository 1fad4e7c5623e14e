"""Streams and worker processes: a stream's own pool, and a stream inside the workers of a DataLoader."""

import contextlib
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np

from blobflow.proto.errors import NetError
from blobflow.readers.processes.pool import HANG_SECONDS, ProcessPool
from blobflow.runtime.threads.forks import forks_by_this_thread

_MOST_PROCESSES = 1024
_REMEMBERED_LOOPS = 160
_LOOP = np.dtype([("parent", np.int64), ("key", np.int64), ("number", np.int64)])


def pool_for(processes: Any, timeout: Any, reader_arguments: dict[str, Any]) -> ProcessPool | None:
    """Checks `processes=` and `timeout=`, and returns the pool that they ask for."""
    if timeout is not None and not (processes and isinstance(timeout, Real) and float(timeout) > 0):
        raise NetError(f"timeout= must be a positive number of seconds and goes with processes=, but is {timeout!r}")
    if processes is None:
        return None
    if isinstance(processes, bool) or not isinstance(processes, Integral) or not 0 <= int(processes) <= _MOST_PROCESSES:
        raise NetError(f"processes= must be a whole number from 0 to {_MOST_PROCESSES}, not {processes!r}")
    if not processes:  # the generators are global, so no other thread may run the user's code
        reader_arguments["prefetch"] = 0
    return ProcessPool(int(processes), float(timeout or HANG_SECONDS))


def current_worker() -> Any:
    """PyTorch's description of this worker process (`id`, `num_workers`, `seed`, `dataset`), or None outside one."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def all_run_the_same_loop(worker: Any) -> bool:
    """Whether this is one of several workers that each iterate an IterableDataset, and so need sharding."""
    iterable = sys.modules["torch.utils.data"].IterableDataset
    return bool(worker.num_workers > 1 and isinstance(worker.dataset, iterable))


class ForkedLoops:
    """Counts the DataLoader loops over a stream, in memory that its process shares with the workers that it forks.

    Each loop forks new workers, and their copies of the stream would all start at the same epoch.
    """

    def __init__(self) -> None:
        self._creator = os.getpid()
        # The table holds the latest loop first. A job's ranks may be forks too, so each entry has its DataLoader's pid.
        self._loops = np.frombuffer(mmap.mmap(-1, _REMEMBERED_LOOPS * _LOOP.itemsize), _LOOP)

    def clear(self) -> None:
        """Resets the count of this process's loops."""
        if self._loops["parent"].any():
            with self._locked():
                self._loops[self._loops["parent"] == os.getpid()] = 0

    def number(self, worker: Any) -> int:
        """Returns the number of loops before this worker's. All workers of one loop get the same number."""
        # A loop forks its workers consecutively, so the fork count identifies it. Its seed alone would repeat if the
        # user seeds PyTorch before each loop. blobflow's own DataLoader numbers its loops.
        key = hash((worker.seed - worker.id, getattr(worker, "loop", forks_by_this_thread() - worker.id)))
        loops, parent = self._loops, os.getppid()
        with self._locked():
            earlier = loops[loops["parent"] == parent]
            for number in earlier["number"][earlier["key"] == key]:
                return int(number)
            number = int(earlier["number"][0]) + 1 if len(earlier) else 0
            loops[1:], loops[0] = loops[:-1].copy(), (parent, key, number)
            return number

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with open(os.devnull, "wb") as file:  # locking /dev/null spares each stream an open descriptor
            fcntl.lockf(file, fcntl.LOCK_EX, 1, self._creator)
            yield
