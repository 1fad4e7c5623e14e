"""Finds the fields of a serialized message without parsing them, for files too large to parse at once."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Span(NamedTuple):
    number: int
    sized: bool  # a string or a message
    start: int  # of its tag
    payload: int
    stop: int


def spans(data: memoryview | mmap.mmap, start: int, stop: int) -> Iterator[Span]:
    """Yields the Span of each field between two offsets. Raises DecodeError at a field that is cut short."""
    while start < stop:
        tag, payload = _varint(data, start, stop)
        kind = tag & 7
        if kind == _VARINT:
            end = _varint(data, payload, stop)[1]
        elif kind == _SIZED:
            size, payload = _varint(data, payload, stop)
            end = payload + size
        elif kind in _FIXED_SIZES:
            end = payload + _FIXED_SIZES[kind]
        else:
            raise DecodeError(f"no field starts at byte {start}")
        if end > stop:
            raise DecodeError(f"the field at byte {start} needs {end - payload} bytes, and {stop - payload} are left")
        yield Span(tag >> 3, kind == _SIZED, start, payload, end)
        start = end


def sized_field(number: int, payload: bytes) -> bytes:
    """Serializes a string or message field."""
    header = bytearray()
    for value in (number << 3 | _SIZED, len(payload)):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header) + payload


def _varint(data: memoryview | mmap.mmap, start: int, stop: int) -> tuple[int, int]:
    if start < stop and (value := data[start]) < 0x80:
        return value, start + 1
    value = 0
    for at in range(start, min(stop, start + 10)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise DecodeError(f"the number at byte {start} has no end")


def leading_fields(head: bytes) -> dict[int, bytes | None]:
    """The first value of each field in the start of a message, as far as it is there. A number's value is None."""
    fields: dict[int, bytes | None] = {}
    with contextlib.suppress(DecodeError, IndexError):
        for span in spans(memoryview(head), 0, sys.maxsize):
            fields.setdefault(span.number, head[span.payload : span.stop] if span.sized else None)
    return fields
