"""Large host arrays that are used again once nothing refers to them. Fresh ones cost a page fault every 4 KB."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import new_lock

POOLED_BYTES = 1 << 18  # malloc reuses smaller blocks by itself
_ALIGNMENT = 64
_REQUESTS_PER_SWEEP = 256
_RECENT_RESULTS = 2


@dataclass(slots=True, eq=False)
class _IdleBlock:
    capacity: int
    memory: memoryview
    since: int  # the pool's count of requests when the block came back


class BufferPool:
    """An array belongs to whoever holds it or a view of it. At most `spare` idle blocks are kept.

    Before the pool allocates, it frees idle blocks down to `max_idle_bytes`, so it never holds more than that above
    the peak of what was in use. Beyond that limit it keeps only blocks that it is still reusing, so requests of one
    size allocate nothing in the steady state, however large they are.
    """

    def __init__(
        self, allocate: Callable[[int], Array], spare: int, least_bytes: int = 0, max_idle_bytes: float = math.inf
    ) -> None:
        self._allocate, self._least_bytes, self._max_idle_bytes = allocate, least_bytes, max_idle_bytes
        self._free: deque[_IdleBlock] = deque(maxlen=spare)
        self._requests = 0
        self._taking = new_lock()  # returning takes no lock, since the collector may do it at any moment

    def take(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size <= self._least_bytes:
            return np.empty(shape, dtype)
        grain = max(1 << size.bit_length() >> 4, 4096)  # so that ragged batches of similar sizes share blocks
        capacity = -(-size // grain) * grain
        block = self._reuse(capacity) or self._fresh(capacity)
        # NumPy makes this array the base of every view of it, because its own base is not an array.
        flat = np.frombuffer(block, dtype, count)
        weakref.finalize(flat, _give_back, weakref.ref(self), block)
        return flat.reshape(shape)

    def _fits(self, capacity: int, needed: int) -> bool:
        return capacity == needed

    def _reuse(self, capacity: int) -> memoryview | None:
        with self._taking, contextlib.suppress(IndexError):
            self._requests += 1
            if self._requests % _REQUESTS_PER_SWEEP == 0:
                self._trim(idle_since=self._requests - _REQUESTS_PER_SWEEP)
            for _ in range(len(self._free)):
                block = self._free.pop()  # the latest is the likeliest to be in the cache
                if self._fits(block.capacity, capacity):
                    return block.memory
                self._free.appendleft(block)
        return None

    def _trim(self, idle_since: int) -> None:
        """Frees blocks that have been idle since that request, largest first, until the rest are within the limit."""
        with self._taking:
            blocks = sorted(self._free, key=attrgetter("capacity"), reverse=True)
            excess = sum(block.capacity for block in blocks) - self._max_idle_bytes
            for block in (block for block in blocks if block.since <= idle_since):
                if excess <= 0:
                    break
                excess -= block.capacity
                with contextlib.suppress(ValueError):  # a block that came back just now has pushed it out
                    self._free.remove(block)

    def _fresh(self, capacity: int) -> memoryview:
        self._trim(idle_since=self._requests)
        raw = self._allocate(capacity + _ALIGNMENT)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw.data[start : start + capacity]


class ResultPool(BufferPool):
    """The host memory for one result of a net, whose size may change from run to run.

    An array takes any block that is large enough. If the caller keeps it past the next few, the pages that it does not
    use go back to the system.
    """

    def __init__(self) -> None:
        super().__init__(host_bytes, 1, POOLED_BYTES)
        self._recent = deque[weakref.ref[Array]]()

    def _fits(self, capacity: int, needed: int) -> bool:
        return capacity >= needed

    def take(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = super().take(shape, dtype)
        if (flat := array.base) is not None:
            self._recent.append(weakref.ref(flat))
            if len(self._recent) > _RECENT_RESULTS and (kept := self._recent.popleft()()) is not None:
                _release_unused(kept)
        return array


def _release_unused(flat: Array) -> None:
    """Frees the whole pages of an array's block that lie past its end."""
    block = np.frombuffer(flat.base, np.uint8)  # type: ignore[arg-type]
    unused = block[flat.nbytes + -(block.ctypes.data + flat.nbytes) % mmap.PAGESIZE :]
    size = len(unused) - len(unused) % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(unused.ctypes.data), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _give_back(owner: "weakref.ref[BufferPool]", block: memoryview) -> None:
    if pool := owner():
        pool._free.append(_IdleBlock(len(block), block, pool._requests))


def host_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)
