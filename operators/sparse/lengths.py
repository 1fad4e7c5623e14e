"""Segments: runs of consecutive rows, given by their lengths.

Lengths and indices stay on the host, where they are checked and turned into a plan. Only the rows are on a GPU,
and every sum has a fixed order there too.
"""

import functools
import itertools
from typing import Any, Literal

import numpy as np

from blobflow.operators.common.arrays import per_row, widened
from blobflow.proto.errors import DataError
from blobflow.runtime.devices import Device, move
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.native.tracing import Tensor, primitive

MANY_SEGMENTS = 64  # for fewer, NumPy is as fast as a compiled kernel


@functools.cache
def run_kernels() -> Any:
    from blobflow.operators.sparse import run_kernels  # it loads LLVM

    return run_kernels


def check_lengths(lengths: Array, count: int | None = None, noun: str = "rows") -> None:
    if isinstance(lengths, Tensor):
        (lengths < 0).decline_where()
        return (lengths.sum() != count).decline_where() if count is not None else None
    if np.minimum.reduce(lengths, None, initial=0) < 0:
        raise DataError(f"length {lengths.min()} at position {lengths.argmin()} is negative")
    # In float64, huge lengths cannot wrap around to the right total.
    if count is not None and (total := np.add.reduce(lengths, None, np.float64)) != count:
        raise DataError(f"the lengths add up to {total:.0f}, but there are {count} {noun}")


def ranges(starts: Array | int, lengths: Array) -> Array:
    """Returns the concatenation of range(start, start + length) for each start and length."""
    offsets = offsets_of(lengths)
    numbers: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return numbers


@primitive
def segment_ids(device: Device, lengths: Array, count: int) -> Any:
    """The segment of each of `count` rows."""
    return move(np.arange(len(lengths)).repeat(lengths), device)


@primitive
def reduce_segments(
    device: Device,
    x: Array,
    lengths: Array,
    method: Literal["sum", "mean", "max"] = "sum",
    indices: Array | None = None,
    weights: Array | None = None,
) -> Array:
    """Reduces each segment of `x`, or of `x[indices] * weights`, in at least float32. An empty segment gives 0.

    Segments of equal length are reduced together as a dense block. n rows have fewer than sqrt(2 n) + 1 distinct
    lengths, which bounds the number of calls.
    """
    y: Array = device.xp.zeros((len(lengths), *x.shape[1:]), widened(x[:0]).dtype)
    count = len(x if indices is None else indices)
    if not (y.size and count):
        return y
    order = np.argsort(lengths, kind="stable")
    sorted_lengths = lengths[order]
    positions = ranges(offsets_of(lengths)[order], sorted_lengths)
    rows = move(positions if indices is None else indices[positions], device)
    if weights is not None:
        weights = per_row(weights[move(positions, device)], x.ndim)
    targets, offsets = move(order, device), offsets_of(sorted_lengths).tolist()
    firsts = np.flatnonzero(np.diff(sorted_lengths, prepend=0)).tolist()
    for first, stop in itertools.pairwise([*firsts, len(lengths)]):
        span = slice(offsets[first], offsets[stop])
        block = widened(x.take(rows[span], axis=0))
        if weights is not None:
            block *= weights[span]
        y[targets[first:stop]] = getattr(block.reshape(stop - first, -1, *x.shape[1:]), method)(axis=1)
    return y
