"""Finds rows in the planes of many chunks, and copies them together."""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, copy, prefetch

_AHEAD = 8  # rows


@jit
def locate(planes: Any, slots: Any, rows: Any, spans: Any) -> int:
    """Fills `spans` with the address and size of row `rows[i]` of plane `planes[slots[i]]`. Returns the total size.

    A plane is the address of its bytes, that of its offsets or 0, and without offsets the size of a row.
    """
    total = 0
    for i in range(len(rows)):
        slot = slots[i]
        if planes[slot, 1]:
            ends = array_at(planes[slot, 1] + 8 * rows[i], 2, np.int64)
            start, size = ends[0], ends[1] - ends[0]
        else:
            start, size = rows[i] * planes[slot, 2], planes[slot, 2]
        spans[i, 0], spans[i, 1] = planes[slot, 0] + start, size
        total += size
    return total


@jit
def pack(spans: Any, target: int) -> None:
    """Copies the bytes of each (address, size) span, one after the other."""
    for i in range(len(spans)):
        if i + _AHEAD < len(spans):
            prefetch(spans[i + _AHEAD, 0], min(spans[i + _AHEAD, 1], 512))
        copy(target, spans[i, 0], spans[i, 1])
        target += spans[i, 1]
