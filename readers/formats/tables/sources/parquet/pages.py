"""Splits a Parquet column chunk into decompressed pages. Only what usual writers produce is understood here."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from blobflow.runtime.ir.values import Array

CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD")  # with others, pyarrow does not tell that a page has unpacked too short
PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY = 0, 2, 8
_RLE = 3
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_MOST_HEADER_BYTES = 512
_MOST_PAGE_BYTES = 1 << 28
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12  # the types of Thrift's compact protocol


class Irregular(Exception):
    """The column is damaged, or is written in a rarer way. pyarrow then reads it, or says what is wrong."""


class Page(NamedTuple):
    entries: int  # the number of its levels, or of a dictionary's values
    encoding: int
    values: Array
    levels: tuple[Array, Array] | None  # the repetition and the definition levels. A dictionary has none.


def require(condition: object) -> None:
    if not condition:
        raise Irregular


def chunk_range(chunk: Any) -> tuple[int, int]:
    """Where a column chunk starts and ends in its file."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def pages_of(chunk: Any, read: Callable[[int, int], Array]) -> Iterator[Page]:
    """Yields the pages of a column of lists. `read` returns a range of the file's bytes. Raises Irregular."""
    at, stop = chunk_range(chunk)
    codec = None if chunk.compression == "UNCOMPRESSED" else pa.Codec(chunk.compression.lower())
    require(at > 0)
    while at < stop:
        try:
            head = read(at, min(stop, at + _MOST_HEADER_BYTES)).tobytes()
            header, header_bytes = _struct(head, 0)
            start, at = at + header_bytes, at + header_bytes + header[3]
            require(start <= at <= stop and len(stored := read(start, at)) == header[3])
            require(4 not in header or zlib.crc32(stored.data) == header[4] % (1 << 32))
            page = _page(header, stored, codec)
        except (LookupError, TypeError, ValueError, RecursionError):  # from a header that is not as the format says
            raise Irregular from None
        yield page


def _page(header: dict[int, Any], stored: Array, codec: Any) -> Page:
    """A header's keys are the field numbers of `PageHeader` in parquet.thrift."""
    kind, size = header[1], header[2]
    if kind == _DICTIONARY_PAGE:
        return Page(int(header[7][1]), header[7][2], _unpacked(stored, size, codec), None)
    if kind == _DATA_PAGE:
        own, rest, levels = header[5], _unpacked(stored, size, codec), []
        require(own[3] == own[4] == _RLE)
        for _ in range(2):
            end = 4 + int.from_bytes(rest[:4].data, "little")
            levels.append(rest[4:end])
            rest = rest[end:]
        return Page(int(own[1]), own[2], rest, (levels[0], levels[1]))
    require(kind == _DATA_PAGE_V2)
    own = header[8]
    middle, end = own[6], own[6] + own[5]
    require(0 <= middle <= end <= len(stored))
    values = _unpacked(stored[end:], size - end, codec if own.get(7, True) else None)
    return Page(int(own[1]), own[4], values, (stored[:middle], stored[middle:end]))


def _unpacked(stored: Array, size: int, codec: Any) -> Array:
    require(0 <= size <= _MOST_PAGE_BYTES)
    if codec is None or not size:
        require(len(stored) == size or not size)
        return stored[:size]
    require(codec.name != "snappy" or _varint(stored[:5].tobytes(), 0)[0] == size)
    try:
        unpacked = np.frombuffer(codec.decompress(stored, size), np.uint8)
    except (pa.ArrowException, OSError):
        raise Irregular from None
    unpacked.flags.writeable = False  # as the file's bytes are, so that the kernel is compiled once for both
    return unpacked


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Parses a struct in Thrift's compact protocol. Returns its integers, bools and structs by number, and its end."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        number, kind, at = number + (tag >> 4), tag & 15, at + 1
        require(tag >> 4)
        if kind in _INTEGERS:
            zigzag, at = _varint(data, at)
            fields[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind == _BINARY:
            at = sum(_varint(data, at))
        else:
            require(kind in (_TRUE, _FALSE))
            fields[number] = kind == _TRUE
    return fields, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
