"""Finds rows in the planes of many chunks, and copies them together.

`places` has, for each plane of each chunk, what `Plane.place` gives. Row i is row `rows[i]` of chunk `slots[i]`.
"""

from typing import Any

import numba
import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy, prefetch

_pwrite = numba.types.ExternalFunction("pwrite", numba.int64(numba.int32, numba.int64, numba.int64, numba.int64))
_AHEAD = 8  # rows
_TILE = 256  # rows, whose interleaved planes stay in the processor's cache


@inlined
def _span(places: Any, slot: Any, row: int) -> tuple[int, int]:
    if places[slot, 1]:
        ends = array_at(places[slot, 1] + 8 * row, 2, np.int64)
        return places[slot, 0] + ends[0], ends[1] - ends[0]
    return places[slot, 0] + row * places[slot, 2], places[slot, 3]


@inlined
def _copy_small(target: int, source: int, size: int) -> None:
    if size == 4:  # a copy of a constant size is one load and no call, so many cache misses overlap
        copy(target, source, 4)
    elif size == 8:
        copy(target, source, 8)
    else:
        copy(target, source, size)


@jit
def locate(places: Any, slots: Any, rows: Any, spans: Any) -> None:
    """Fills `spans` with the address and size of each row in one plane."""
    for i in range(len(rows)):
        spans[i, 0], spans[i, 1] = _span(places, slots[i], rows[i])


@jit
def pack(spans: Any, target: int) -> None:
    """Copies the bytes of each (address, size) span, one after the other."""
    for i in range(len(spans)):
        if i + _AHEAD < len(spans):
            prefetch(spans[i + _AHEAD, 0], min(spans[i + _AHEAD, 1], 512))
        copy(target, spans[i, 0], spans[i, 1])
        target += spans[i, 1]


@jit
def gather(places: Any, slots: Any, rows: Any, jobs: Any) -> None:
    """Copies the rows of planes whose rows have one small size. A job is a plane's number, that size, and a target."""
    for first in range(0, len(rows), _TILE):
        for i in range(first, min(first + _TILE, len(rows))):
            prefetch(_span(places[jobs[0, 0]], slots[i], rows[i])[0], min(places[jobs[0, 0], slots[i], 2], 1024))
        for job in range(len(jobs)):
            plane, size, target = places[jobs[job, 0]], jobs[job, 1], jobs[job, 2]
            for i in range(first, min(first + _TILE, len(rows))):
                slot, row = np.uint64(slots[np.uint64(i)]), rows[np.uint64(i)]  # unsigned, to skip the test for a sign
                _copy_small(target + size * i, _span(plane, slot, row)[0], size)


@jit
def write(file: int, source: int, size: int, at: int, step: int) -> int:
    """Writes bytes to a file, up to each multiple of `step` at a time. Returns how many, which an error cuts short."""
    done = 0
    while done < size:
        count = _pwrite(file, source + done, min(size - done, step - (at + done) % step), at + done)
        if count <= 0:
            break
        done += count
    return done


@jit
def interleave(jobs: Any, matrix: Any) -> None:
    """Copies planes into columns of a matrix of bytes. A job is a plane's address, its rows' size, and a column."""
    rows, stride = matrix.shape
    for first in range(0, rows, _TILE):
        for job in range(len(jobs)):
            source, size, target = jobs[job, 0], jobs[job, 1], np.int64(matrix.ctypes.data) + jobs[job, 2]
            for row in range(first, min(first + _TILE, rows)):
                _copy_small(target + stride * row, source + size * row, size)
