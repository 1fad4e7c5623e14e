"""The host memory of launches. Fresh memory costs a page fault every 4 KB, so it is used again."""

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.buffer_pool import ResultPool


class Memory:
    """What the launches of one program share."""

    def __init__(self) -> None:
        self.arenas: list[Array] = []  # for intermediate values; those that no run is using
        self.pools = defaultdict[Hashable, ResultPool](ResultPool)


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns an uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    aligned: Array = raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    return aligned
