"""Verifies TFRecords' checksums, and locates the features of their Examples and SequenceExamples."""

from typing import Any

import numpy as np

from blobflow.readers.formats.parsing.piece_kernels import (
    BYTES_LIST,
    DIMS,
    ENCODING,
    FLOAT_LIST,
    FLOATS,
    INT64_LIST,
    INTEGER,
    INTEGER_LIST,
    INTEGERS,
    ITEMSIZE,
    KIND,
    MISSING,
    MODE,
    OCTETS,
    RANK,
    RAW,
    STEPS,
    STRING,
    STRING_LIST,
    STRINGS,
    TAGGED_FLOATS,
    clear,
    column_named,
    fill_absent,
    holds,
    note,
    note_dim,
    note_list,
)
from blobflow.readers.formats.parsing.wire_kernels import BYTES, FIXED32, VARINT, field, packed_varint
from blobflow.readers.formats.tfrecord.feature_kernels import FEATURE_LISTS, FEATURES, entry
from blobflow.readers.formats.tfrecord.framing_kernels import FRAME, HEAD, verify_some
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at

# The bits of a field's mode: a string holds its numbers' bytes; its name may stand for a part of a feature list.
RAW_NUMBERS, MAY_BE_PART = 1, 2


@inlined
def _values(data: Any, at: int, end: int, table: Any, column: int) -> tuple[int, int, int]:
    """Checks the serialized Feature from `at` up to `end` against the field in `table[column]`.

    Returns the encoding of its values, their offset (for an INTEGER, its value) and their number. They run on to `end`.
    The encoding is MISSING if the Feature is malformed or the field cannot hold its values.
    """
    which, wire, start, at = field(data, at, end)
    if at != end or wire != BYTES:
        return MISSING, 0, 0
    kind, itemsize = table[column, KIND], table[column, ITEMSIZE]
    at, count, runs, packed, value, integer = start, 0, 0, 0, 0, 0
    while at < end:
        before = at
        number, wire, value, at = field(data, at, end)
        if at < 0 or number != 1:
            return MISSING, 0, 0
        runs, packed = runs + 1, packed + (wire == BYTES)
        if which == INT64_LIST and wire == BYTES:
            inner = value
            while inner < at:
                value, inner = packed_varint(data, inner, at)
                if inner < 0 or not holds(table, column, value):
                    return MISSING, 0, 0
                count, integer = count + 1, value
        elif (
            (which == INT64_LIST and wire == VARINT and holds(table, column, value))
            or (which == BYTES_LIST and wire == BYTES)
            or (which == FLOAT_LIST and (wire == BYTES or wire == FIXED32 and at - before == 5))
        ):
            count, integer = count + 1, value
        else:
            return MISSING, 0, 0
    if which == INT64_LIST and (kind == INTEGERS or kind == OCTETS):
        return (INTEGER, integer, 1) if count == 1 else (INTEGER_LIST, start, count)
    if which == BYTES_LIST and kind == STRINGS:
        return (STRING, value, 1) if count == 1 else (STRING_LIST, start, count)
    if which == FLOAT_LIST and kind == FLOATS and not packed:
        return TAGGED_FLOATS, start + 1, count
    raw = which == FLOAT_LIST and kind == FLOATS or which == BYTES_LIST and table[column, MODE] & RAW_NUMBERS != 0
    if raw and runs == 1 and (end - value) % itemsize == 0:
        return RAW, value, (end - value) // itemsize
    return MISSING, 0, 0


@inlined
def _feature(data: Any, address: int, at: int, end: int, table: Any, pieces: Any, row: int, column: int) -> bool:
    encoding, start, count = _values(data, at, end, table, column)
    place = start if encoding == INTEGER else address + start
    return encoding != MISSING and note_list(table, pieces, row, column, place, end - start, encoding, count)


@inlined
def _feature_list(
    data: Any, address: int, start: int, end: int, table: Any, pieces: Any, row: int, column: int
) -> bool:
    """Locates a FeatureList's values. Returns False unless all its steps have one length that fits the field."""
    at, steps, width = start, 0, 0
    while at < end:
        number, wire, feature, at = field(data, at, end)
        if at < 0 or number != 1 or wire != BYTES:
            return False
        encoding, _, count = _values(data, feature, at, table, column)
        if encoding == MISSING or encoding == TAGGED_FLOATS or not count or steps and count != width:
            return False
        steps, width = steps + 1, count
    note(pieces, row, column, address + start, end - start, STEPS, steps * width)
    left = width  # the values of a step that the dims so far do not account for
    for axis in range(1, table[column, RANK]):
        dim = table[column, DIMS + axis]
        dim = left if dim < 0 and table[column, RANK] == 2 else dim
        if dim <= 0 or left % dim or not note_dim(table, pieces, row, column, axis, dim):
            return False
        left //= dim
    return left == 1 and note_dim(table, pieces, row, column, 0, steps)


@inlined
def _feature_lists(address: int, size: int, table: Any, names: Any, slots: Any, pieces: Any, row: int) -> bool:
    """Locates a SequenceExample's feature lists, after `_example` has located its features.

    Returns False to leave the record to Python: if it is malformed, if a feature has a list's name, or if a field may
    stand for only the values or the lengths of a list.
    """
    for column in range(len(table)):
        if table[column, MODE] & MAY_BE_PART:
            return False
    data, outer = array_at(address, size, np.uint8), 0
    while 0 <= outer < size:
        number, wire, at, outer = field(data, outer, size)
        while number == FEATURE_LISTS and wire == BYTES and at < outer:
            key, key_end, steps, steps_end, at = entry(data, at, outer)
            if at < 0:
                return False
            column = column_named(table, names, slots, data, key, key_end, False)
            if column < 0:
                continue
            if pieces[row, column, ENCODING] != MISSING:
                return False
            if steps < steps_end and not _feature_list(data, address, steps, steps_end, table, pieces, row, column):
                return False
    return outer == size


@inlined
def _example(
    address: int, size: int, table: Any, names: Any, slots: Any, reads_lists: Any, pieces: Any, row: int
) -> bool:
    """Fills `pieces[row]` from one serialized Example. Returns False if it is malformed or a feature does not fit."""
    data, outer, has_lists = array_at(address, size, np.uint8), 0, False
    while outer < size:
        number, wire, at, outer = field(data, outer, size)
        if outer < 0:
            return False
        has_lists = has_lists or number == FEATURE_LISTS
        while number == FEATURES and wire == BYTES and at < outer:
            key, key_end, feature, feature_end, at = entry(data, at, outer)
            if at < 0:
                return False
            column = column_named(table, names, slots, data, key, key_end, False)
            if column >= 0 and feature == feature_end:
                pieces[row, column, ENCODING] = MISSING
            elif column >= 0 and not _feature(data, address, feature, feature_end, table, pieces, row, column):
                return False
    if reads_lists is not None and has_lists:
        return _feature_lists(address, size, table, names, slots, pieces, row)
    return not has_lists


@jit
def locate(
    reads_lists: Any,
    addresses: Any,
    sizes: Any,
    table: Any,
    names: Any,
    slots: Any,
    absent: Any,
    pieces: Any,
    first: int,
    stop: int,
) -> int:
    """Verifies the records from `first` up to `stop`, and fills their `pieces` (see `parsing/pieces.py`).

    Returns the first row that it refuses, which Python then reads or reports, or `stop`. If `reads_lists` is None, it
    refuses records with feature lists, and Numba compiles no code for those.
    """
    verified = first
    for row in range(first, stop):
        if row == verified:
            verified = verify_some(addresses, sizes, row, stop)
        clear(pieces, row)
        if not (
            row < verified
            and _example(addresses[row] + HEAD, sizes[row] - FRAME, table, names, slots, reads_lists, pieces, row)
            and fill_absent(absent, pieces, row)
        ):
            return row
    return stop


@jit
def find_named(
    addresses: Any, sizes: Any, table: Any, names: Any, slots: Any, is_field: bool, first: int, stop: int
) -> int:
    """Returns the first record with a feature that is among the fields, if `is_field`, or else not among them.

    Feature lists count as features, and a malformed record may have any. Returns `stop` if no record from `first` on
    does.
    """
    for row in range(first, stop):
        size = max(sizes[row] - FRAME, 0)
        data, outer = array_at(addresses[row] + HEAD, size, np.uint8), 0
        while outer < size:
            number, wire, at, outer = field(data, outer, size)
            if outer < 0:
                return row
            while number <= FEATURE_LISTS and wire == BYTES and at < outer:
                key, key_end, _, _, at = entry(data, at, outer)
                if at < 0 or (column_named(table, names, slots, data, key, key_end, False) >= 0) == is_field:
                    return row
    return stop
