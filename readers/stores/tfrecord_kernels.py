"""A TFRecord's framing: a length of 8 bytes, its checksum, the payload, and the payload's checksum."""

from typing import Any

import numpy as np

from blobflow.readers.stores.crc_kernels import masked_crc
from blobflow.runtime.jit import inlined, jit
from blobflow.runtime.memory_kernels import array_at

HEAD, FRAME = 12, 16  # the bytes before the payload, and those around it
SOUND, CUT, BAD_LENGTH, BAD_PAYLOAD = range(4)


@inlined
def _is_checked(address: int, size: int) -> bool:
    return bool(masked_crc(address, size) == array_at(address + size, 1, np.uint32)[0])


@inlined
def _length(address: int) -> Any:
    """The payload's, or -1 if it fails its checksum."""
    return max(array_at(address, 1, np.int64)[0], -1) if _is_checked(address, 8) else -1


@inlined
def state_of(address: int, size: int) -> int:
    if size < HEAD:
        return CUT
    length = _length(address)
    if length != size - FRAME or length < 0:
        return BAD_LENGTH if length < 0 or length < size - FRAME else CUT
    return SOUND if _is_checked(address + HEAD, length) else BAD_PAYLOAD


@jit
def state(address: int, size: int) -> int:
    return state_of(address, size)


@jit
def walk(base: int, size: int, at: int, starts: Any, count: int) -> tuple[int, int]:
    """Notes where records start, from offset `at` and number `count` on. Returns those two as it leaves them."""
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
