"""Verifies TFRecords' checksums, and locates the features of their Examples."""

from typing import Any

import numpy as np

from blobflow.readers.records.piece_kernels import (
    ENCODING,
    FLOATS,
    INTEGER_LIST,
    INTEGERS,
    KIND,
    MISSING,
    OCTETS,
    RAW,
    STRING_LIST,
    STRINGS,
    TAGGED_FLOATS,
    clear,
    column_named,
    fill_absent,
    holds,
    note_bytes,
    note_list,
)
from blobflow.readers.records.wire_kernels import BYTES, FIXED32, VARINT, field, varint
from blobflow.readers.stores.tfrecord_kernels import FRAME, HEAD, verify_some
from blobflow.runtime.jit import inlined, jit
from blobflow.runtime.memory_kernels import array_at

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3


@inlined
def _count_integers(data: Any, at: int, end: int, table: Any, column: int) -> int:
    """How many a packed run has, or -1 unless the field can hold them all."""
    count = 0
    while at < end:
        value, at = varint(data, at, end)
        if at < 0 or not holds(table, column, value):
            return -1
        count += 1
    return count


@inlined
def _feature(data: Any, address: int, at: int, end: int, table: Any, pieces: Any, row: int, column: int) -> bool:
    which, wire, start, at = field(data, at, end)
    if at != end or wire != BYTES:
        return False
    kind = table[column, KIND]
    at, count, runs, packed, value = start, 0, 0, 0, 0
    while at < end:
        before = at
        number, wire, value, at = field(data, at, end)
        if at < 0 or number != 1:
            return False
        runs, packed = runs + 1, packed + (wire == BYTES)
        if which == _INT64_LIST and wire == BYTES:
            more = _count_integers(data, value, at, table, column)
            if more < 0:
                return False
            count += more
        elif (
            (which == _INT64_LIST and wire == VARINT and holds(table, column, value))
            or (which == _BYTES_LIST and wire == BYTES)
            or (which == _FLOAT_LIST and (wire == BYTES or wire == FIXED32 and at - before == 5))
        ):
            count += 1
        else:
            return False
    place, size, encoding = address + start, end - start, INTEGER_LIST + 0
    if which == _BYTES_LIST and count == 1:
        return note_bytes(table, pieces, row, column, address + value, end - value)
    if which == _BYTES_LIST and kind == STRINGS:
        encoding = STRING_LIST
    elif which == _FLOAT_LIST and kind == FLOATS and not packed:
        place, encoding = place + 1, TAGGED_FLOATS
    elif which == _FLOAT_LIST and kind == FLOATS and runs == 1 and (end - value) % 4 == 0:
        place, size, encoding, count = address + value, end - value, RAW, (end - value) // 4
    elif which != _INT64_LIST or kind != INTEGERS and kind != OCTETS:
        return False
    return note_list(table, pieces, row, column, place, size, encoding, count)


@inlined
def _entry(data: Any, at: int, end: int) -> tuple[int, int, int, int, int]:
    """Where its key starts and ends, the same for its feature, and the next offset or -1."""
    number, wire, inner, at = field(data, at, end)
    if at < 0 or number != 1 or wire != BYTES:
        return 0, 0, 0, 0, -1
    key = key_end = feature = feature_end = 0
    while inner < at:
        part, wire, start, inner = field(data, inner, at)
        if inner < 0 or wire != BYTES:
            return 0, 0, 0, 0, -1
        if part == 1:
            key, key_end = start, inner
        elif part == 2:
            feature, feature_end = start, inner
    return key, key_end, feature, feature_end, at


@inlined
def _example(address: int, size: int, table: Any, names: Any, slots: Any, pieces: Any, row: int) -> bool:
    data, outer = array_at(address, size, np.uint8), 0
    while outer < size:
        number, wire, at, outer = field(data, outer, size)
        if outer < 0:
            return False
        while number == 1 and wire == BYTES and at < outer:
            key, key_end, feature, feature_end, at = _entry(data, at, outer)
            if at < 0:
                return False
            column = column_named(table, names, slots, data, key, key_end, False)
            if column >= 0 and feature == feature_end:
                pieces[row, column, ENCODING] = MISSING
            elif column >= 0 and not _feature(data, address, feature, feature_end, table, pieces, row, column):
                return False
    return True


@jit
def locate(
    addresses: Any, sizes: Any, table: Any, names: Any, slots: Any, absent: Any, pieces: Any, first: int, stop: int
) -> int:
    verified = first
    for row in range(first, stop):
        if row == verified:
            verified = verify_some(addresses, sizes, row, stop)
        clear(pieces, row)
        if not (
            row < verified
            and _example(addresses[row] + HEAD, sizes[row] - FRAME, table, names, slots, pieces, row)
            and fill_absent(absent, pieces, row)
        ):
            return row
    return stop


@jit
def find_others(addresses: Any, sizes: Any, table: Any, names: Any, slots: Any, first: int, stop: int) -> int:
    """The first row that may have a feature which is no field, or `stop`."""
    for row in range(first, stop):
        size = max(sizes[row] - FRAME, 0)
        data, outer = array_at(addresses[row] + HEAD, size, np.uint8), 0
        while outer < size:
            number, wire, at, outer = field(data, outer, size)
            if outer < 0:
                return row
            while number == 1 and wire == BYTES and at < outer:
                key, key_end, _, _, at = _entry(data, at, outer)
                if at < 0 or column_named(table, names, slots, data, key, key_end, False) < 0:
                    return row
    return stop
