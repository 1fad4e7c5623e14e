"""The host memory of launches. Fresh memory costs a page fault every 4 KB, so it is used again."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.buffer_pool import POOLED_BYTES, BufferPool, host_bytes

_OVERSIZED = 2  # the result that a caller still holds, and the next


class Memory:
    """What the launches of one program share."""

    def __init__(self) -> None:
        self.arenas: list[Array] = []  # for intermediate values; those that no run is using
        new_pool = partial(BufferPool, host_bytes, 1, POOLED_BYTES, oversized=_OVERSIZED)
        self.pools = defaultdict[Hashable, BufferPool](new_pool)  # for results


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns an uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    aligned: Array = raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    return aligned
