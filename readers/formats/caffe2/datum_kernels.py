"""Locates the fields of Caffe Datums."""

from typing import Any

import numpy as np

from blobflow.readers.formats.parsing.piece_kernels import (
    FLOATS,
    KIND,
    MODE,
    OCTETS,
    RANK,
    RAW,
    STRING,
    STRINGS,
    TAGGED_FLOATS,
    clear,
    fill_absent,
    note,
    note_dim,
    note_integer,
    note_list,
)
from blobflow.readers.formats.parsing.wire_kernels import BYTES, FIXED32, VARINT, byte, field
from blobflow.runtime.jit.decorators import inlined, unrolled
from blobflow.runtime.jit.memory_kernels import array_at, load_ends

IMAGE, LABEL, SECOND_ARRAY = range(3)  # a field's mode
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOAT_DATA, _ENCODED = range(1, 8)


@inlined
def _locate(address: int, size: int, table: Any, pieces: Any, row: int) -> bool:
    data = array_at(address, size, np.uint8)
    channels = height = width = label = encoded = start = length = floats_at = floats = at = 0
    floats_encoding = RAW + 0
    while at < size:
        number, wire, value, at = field(data, at, size)
        if at < 0:
            return False
        if number == _DATA and wire == BYTES:
            start, length = value, at - value
        elif number == _FLOAT_DATA:
            if floats or wire != BYTES and wire != FIXED32 or (at - value) % 4:
                return False
            floats_at, floats = value, (at - value) // 4
            if wire == FIXED32:  # as Caffe writes them: each after a tag of its own
                floats_encoding = TAGGED_FLOATS
                while at + 5 <= size and byte(data, at) == _FLOAT_DATA << 3 | FIXED32:
                    floats, at = floats + 1, at + 5
        elif wire != VARINT:
            continue
        elif number == _CHANNELS:
            channels = value
        elif number == _HEIGHT:
            height = value
        elif number == _WIDTH:
            width = value
        elif number == _LABEL:
            label = (value + (1 << 31) & 0xFFFFFFFF) - (1 << 31)
        elif number == _ENCODED:
            encoded = value
    if not length and (encoded or not floats) or not 0 <= encoded <= 1:
        return False
    for column in range(len(table)):
        if table[column, MODE] == LABEL:
            if not note_integer(table, pieces, row, column, label):
                return False
        elif table[column, MODE] == SECOND_ARRAY and length and floats:
            if table[column, KIND] != FLOATS or not note_list(
                table, pieces, row, column, address + floats_at, 4 * floats, floats_encoding, floats
            ):
                return False
        elif table[column, MODE] == IMAGE and encoded:
            if table[column, KIND] != STRINGS or table[column, RANK]:
                return False
            note(pieces, row, column, address + start, length, STRING, 1)
        elif table[column, MODE] == IMAGE:
            if not (
                table[column, KIND] == (OCTETS if length else FLOATS)
                and table[column, RANK] == 3
                and 0 < min(channels, height, width) <= max(channels, height, width) < 1 << 20
                and channels * height * width == (length or floats)
                and note_dim(table, pieces, row, column, 0, channels)
                and note_dim(table, pieces, row, column, 1, height)
                and note_dim(table, pieces, row, column, 2, width)
            ):
                return False
            if length:
                note(pieces, row, column, address + start, length, RAW, length)
            else:
                note(pieces, row, column, address + floats_at, 4 * floats, floats_encoding, floats)
    return True


@unrolled
def locate(
    addresses: Any, sizes: Any, table: Any, names: Any, slots: Any, absent: Any, pieces: Any, first: int, stop: int
) -> int:
    for row in range(first, stop):
        load_ends(addresses, sizes, row, first, stop)  # the label comes after the pixels
        clear(pieces, row)
        if not (_locate(addresses[row], sizes[row], table, pieces, row) and fill_absent(absent, pieces, row)):
            return row
    return stop
