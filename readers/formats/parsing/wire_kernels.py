"""Protobuf's wire format, for the parsers that Numba compiles.

Each reader takes an offset and returns the next one, or -1 for anything but the plain, well-formed case.
"""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.jit.memory_kernels import store, trailing_zeros, word_at

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_LOW_SEVENS = 0x7F7F7F7F7F7F7F7F


@inlined
def byte(data: Any, at: int) -> Any:
    return np.int64(data[np.uint64(at)])  # an unsigned index skips the test for counting from the end


@inlined
def varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """The value, as int64, and the next offset."""
    if at < end and byte(data, at) < 0x80:
        return byte(data, at), at + 1
    value, shift = 0, 0
    while at < end:
        part = byte(data, at)
        at += 1
        if shift == 63 and part > 1:
            break
        value |= (part & 0x7F) << shift
        if part < 0x80:
            return value, at
        shift += 7
    return 0, -1


@inlined
def packed_varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """Like `varint`, but with no branch on the length, which in a list of values no predictor could guess."""
    word = word_at(data, at) if at + 8 <= end else -1
    ends = ~(word | _LOW_SEVENS)  # a bit for each byte that ends a varint
    if not ends:
        return varint(data, at, end)
    value = word & (ends ^ ends - 1) & _LOW_SEVENS
    value -= value >> 1 & 0x3F803F803F803F80  # the groups of seven bits close up in three steps
    value = value & 0x00003FFF00003FFF | value >> 2 & 0x0FFFC0000FFFC000
    return value & 0xFFFFFFF | value >> 4 & 0xFFFFFFF0000000, at + (trailing_zeros(ends) >> 3) + 1


@inlined
def field(data: Any, at: int, end: int) -> tuple[int, int, int, int]:
    """A field's number, its wire type, its value (a varint) or else the offset of its bytes, and the next offset."""
    tag, after = varint(data, at, end)
    if after < 0 or after - at > 4 or tag < 8:
        return 0, 0, 0, -1
    number, wire = tag >> 3, tag & 7
    if wire == VARINT:
        value, after = varint(data, after, end)
        return number, wire, value, after
    start, size = after, 4 if wire == FIXED32 else 8
    if wire == BYTES:
        size, start = varint(data, after, end)
        if start < 0 or start - after > 5:
            return 0, 0, 0, -1
    elif wire != FIXED32 and wire != FIXED64:
        return 0, 0, 0, -1
    return number, wire, start, start + size if size <= end - start else -1


@inlined
def is_flat_message(data: Any, at: int, end: int) -> bool:
    while 0 <= at < end:
        at = field(data, at, end)[3]
    return at == end


@inlined
def store_integer(target: int, index: int, itemsize: int, value: int) -> None:
    """Writes the low bytes of a value to an element of the array at an address."""
    address = target + index * itemsize
    if itemsize == 1:
        store(address, np.uint8(value))
    elif itemsize == 4:
        store(address, np.int32(value))
    elif itemsize == 8:
        store(address, np.int64(value))
    else:
        store(address, np.uint16(value))


@inlined
def packed_varints(
    data: Any, at: int, end: int, target: int, filled: int, count: int, itemsize: int, is_bool: bool
) -> int:
    """Appends to an array of `count` elements. Returns how many it then holds."""
    while at < end:
        if itemsize == 1 and at + 1 < end and byte(data, at) & byte(data, at + 1) < 0x80:
            # A pixel has one byte or two, and its successor is found a little sooner than `packed_varint` finds it.
            first = byte(data, at)
            more = first >> 7
            value = first & 0x7F | (byte(data, at + 1) << 7) & -more
            at += 1 + more
        else:
            value, at = packed_varint(data, at, end)
        if at < 0 or filled == count:
            return -1
        store_integer(target, filled, itemsize, int(value & 0xFFFFFFFF != 0) if is_bool else value)
        filled += 1
    return filled
