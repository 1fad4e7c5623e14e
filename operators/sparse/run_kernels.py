"""Kernels for segments whose results have a size that depends on the lengths, so that no launch can hold them.

The lengths are contiguous. Each is clamped to the room that is left, since another thread may change it.
"""

import operator

from blobflow.runtime.jit.emitter import (
    INT32,
    INT64,
    Value,
    Variable,
    branches,
    constant,
    lane_numbers,
    load,
    loop,
    minimum,
    select,
    store,
    vectors,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.host_kernel import HostKernel
from blobflow.runtime.native.loop_nests import move_bytes
from blobflow.runtime.native.tasks import Pointer


def _length(lengths: Pointer, segment: Value, room: Value) -> Value:
    length = load(lengths.address + segment * lengths.dtype.itemsize, lengths.dtype).astype(INT64)
    return minimum(length.view("u8"), room.view("u8")).view(INT64)


@HostKernel
def total_length(lengths: Pointer) -> Value:
    """Returns their sum, or -1 if one is negative or past int32."""
    total, bits = (Variable(constant(0, INT64, LANES)) for _ in range(2))
    for segment, mask in vectors(0, lengths.shape[0], LANES):
        some = load(lengths.address + segment * lengths.dtype.itemsize, lengths.dtype, LANES, mask).astype(INT64)
        total.set(total + some)
        bits.set(bits | some)
    return select(bits.reduced(operator.or_) >> 31 == 0, total.reduced(operator.add), -1)


@HostKernel
def fill_positions(lengths: Pointer, y: Pointer) -> None:
    """Numbers each segment's int32 elements from 0. Whole vectors spill into later segments, which overwrite them."""
    start, size = Variable(0), y.shape[0]
    for segment in loop(0, lengths.shape[0]):
        length = _length(lengths, segment, size - start)
        for has_room in branches(start + length + 2 * LANES <= size):
            for at in loop(0, length, 2 * LANES if has_room else 1):
                numbers = lane_numbers(2 * LANES) + at.astype(INT32) if has_room else at.astype(INT32)
                store(y.address + (start + at) * 4, numbers)
        start.set(start + length)


def _move_segments(packs: bool, lengths: Pointer, rows: Pointer, block: Pointer) -> None:
    """Between contiguous arrays of rows and of their padded segments. Packing pads with zeros."""
    start, size = Variable(0), constant(block.dtype.itemsize) * block.shape[2]
    for segment in loop(0, block.shape[0]):
        length, padded = _length(lengths, segment, minimum(rows.shape[0] - start, block.shape[1])), block.at(segment)
        if packs:
            move_bytes(padded, rows.address + start * size, length * size)
            move_bytes(padded + length * size, None, (block.shape[1] - length) * size)
        else:
            move_bytes(rows.address + start * size, padded, length * size)
        start.set(start + length)


pack, unpack = HostKernel(_move_segments, True), HostKernel(_move_segments, False)
