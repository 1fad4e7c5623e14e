"""Large host arrays that are used again once nothing refers to them. Fresh ones cost a page fault every 4 KB."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from blobflow.runtime.forks import new_lock
from blobflow.runtime.spec import DType
from blobflow.runtime.values import Array

POOLED_BYTES = 1 << 18  # malloc reuses smaller blocks by itself
_ALIGNMENT = 64


class BufferPool:
    """An array belongs to whoever holds it or a view of it. At most `spare` idle blocks are kept."""

    def __init__(self, allocate: Callable[[int], Array], spare: int, least_bytes: int = 0) -> None:
        self._allocate, self._least_bytes = allocate, least_bytes
        self._free: deque[tuple[int, memoryview]] = deque(maxlen=spare)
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
        weakref.finalize(flat, _give_back, weakref.ref(self), capacity, block)
        return flat.reshape(shape)

    def _reuse(self, capacity: int) -> memoryview | None:
        with self._taking, contextlib.suppress(IndexError):
            for _ in range(len(self._free)):
                size, block = self._free.pop()  # the latest is the likeliest to be in the cache
                if size == capacity:
                    return block
                self._free.appendleft((size, block))
        return None

    def _fresh(self, capacity: int) -> memoryview:
        raw = self._allocate(capacity + _ALIGNMENT)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw.data[start : start + capacity]


def _give_back(owner: "weakref.ref[BufferPool]", capacity: int, block: memoryview) -> None:
    if pool := owner():
        pool._free.append((capacity, block))


def host_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)
