"""A TFRecord's framing: a length of 8 bytes, its checksum, the payload, and the payload's checksum."""

from typing import Any

import numpy as np

from blobflow.readers.io.crc_kernels import START, crc_finalize, crc_interleaved, masked_crc
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, prefetch

HEAD, FRAME = 12, 16  # the bytes before the payload, and those around it
SOUND, CUT, BAD_LENGTH, BAD_PAYLOAD = range(4)


@inlined
def _stored_crc(address: int) -> Any:
    return array_at(address, 1, np.uint32)[0]


@inlined
def _length(address: int) -> Any:
    """Returns the payload length in a record's header, or -1 if the header fails its checksum."""
    return max(array_at(address, 1, np.int64)[0], -1) if masked_crc(address, 8) == _stored_crc(address + 8) else -1


@inlined
def _state(address: int, size: int, crc: int, done: int) -> int:
    """Returns SOUND, CUT, BAD_LENGTH or BAD_PAYLOAD for a record. `crc` covers the payload's first `done` bytes."""
    if size < HEAD:
        return CUT
    length, payload = _length(address), address + HEAD
    if length != size - FRAME or length < 0:
        return BAD_LENGTH if length < 0 or length < size - FRAME else CUT
    return SOUND if crc_finalize(crc, payload + done, length - done) == _stored_crc(payload + length) else BAD_PAYLOAD


@jit
def state(address: int, size: int) -> int:
    """Verifies the framed record of `size` bytes at `address`. Returns SOUND, CUT, BAD_LENGTH or BAD_PAYLOAD."""
    return _state(address, size, START + 0, 0)


@inlined
def verify_some(addresses: Any, sizes: Any, row: int, stop: int) -> int:
    """Verifies up to three records from `row` on, with their CRCs interleaved for speed.

    Returns the row of the first damaged one, or else the row after the last that it verified.
    """
    a, b, c, last = row, min(row + 1, stop - 1), min(row + 2, stop - 1), stop - 1
    later = addresses[min(a + 3, last)], addresses[min(b + 3, last)], addresses[min(c + 3, last)]
    done = max(min(sizes[a], sizes[b], sizes[c]) - FRAME, 0) & -64
    for crc in crc_interleaved(addresses[a] + HEAD, addresses[b] + HEAD, addresses[c] + HEAD, done, later):
        if row == stop or _state(addresses[row], sizes[row], crc, done) != SOUND:
            break
        prefetch(addresses[min(row + 3, last)] + done, 256)
        row += 1
    return row


@jit
def walk(base: int, size: int, at: int, starts: Any, count: int) -> tuple[int, int]:
    """Fills `starts` with record offsets, from offset `at` and record `count` on. Returns the new `at` and `count`."""
    while count < len(starts) and at < size:
        starts[count] = at
        count += 1
        length = _length(base + at) if at + HEAD <= size else -1
        if length >= 0:
            at = at + FRAME + length if length <= size - at - FRAME else size
            continue
        at += 1  # the next record starts where a length has its checksum
        while at + HEAD <= size and not 0 <= _length(base + at) <= size:
            at += 1
        if at + HEAD > size:
            at = size
    return at, count
