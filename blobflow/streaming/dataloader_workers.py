"""Streams in the worker processes of PyTorch's DataLoader."""

import contextlib
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from blobflow.runtime.threads.forks import forks_by_this_thread

_REMEMBERED_LOOPS = 160
_LOOP = np.dtype([("parent", np.int64), ("key", np.int64), ("number", np.int64)])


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
        # user seeds PyTorch before each loop.
        key = hash((worker.seed - worker.id, forks_by_this_thread() - worker.id))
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
