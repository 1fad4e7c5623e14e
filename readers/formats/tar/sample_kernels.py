"""Kernels that find where each field's values lie in a WebDataset sample, including inside .cls and .npy files.

They fill the table of pieces that `parsing/pieces.py` describes. A sample that they refuse is read in Python.
"""

from typing import Any

import numpy as np

from blobflow.readers.formats.parsing.piece_kernels import (
    ENCODING,
    ITEMSIZE,
    MISSING,
    MODE,
    RANK,
    RAW,
    clear,
    column_named,
    fill_absent,
    letter_at,
    note,
    note_bytes,
    note_dim,
    note_integer,
)
from blobflow.readers.formats.parsing.wire_kernels import byte
from blobflow.readers.formats.tar.member_kernels import BLOCK, LINK, OTHER, digits, dot_of, has, member_at
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, prefetch

BYTES, CLS, TXT, NPY = range(4)  # a field's mode
COLUMN, LENGTH, LETTERS = range(3)  # of a stand-in: a member's extension, and the field that may take that member
# A header as NumPy writes it: its version, and what comes before the dtype, before the shape and after it.
_VERSION, _BEFORE_DTYPE, _BEFORE_SHAPE, _AFTER_SHAPE, _BYTE_ORDER_MARK = (
    np.frombuffer(text, np.uint8)
    for text in (b"\x93NUMPY\1\0", b"{'descr': '", b"', 'fortran_order': False, 'shape': (", b"), }", b"\xef\xbb\xbf")
)
_ZERO, _COMMA, _MINUS = b"0,-"
_PREFETCHED_BYTES = 4096

_NOT_ASCII = 0x8080808080808080 - (1 << 64)  # in any of eight bytes


@inlined
def _after_spaces(data: Any, at: int, end: int) -> int:
    while at < end and (data[at] == 32 or data[at] == 10 or data[at] == 13):
        at += 1
    return at


@inlined
def _is_utf8(data: Any, at: int, end: int) -> bool:
    while at < end:
        if at + 8 <= end and not array_at(data.ctypes.data + at, 1, np.int64)[0] & _NOT_ASCII:
            at += 8
            continue
        first = byte(data, at)
        at += 1
        if first >= 0x80:
            more = 1 if first < 0xE0 else 2 if first < 0xF0 else 3
            if not 0xC2 <= first <= 0xF4 or at + more > end:
                return False
            point = first & 0x3F >> more
            for _ in range(more):
                if byte(data, at) >> 6 != 2:
                    return False
                point, at = point << 6 | byte(data, at) & 0x3F, at + 1
            if (more > 1 and point < 1 << 5 * more + 1) or 0xD800 <= point < 0xE000 or point > 0x10FFFF:
                return False
    return True


@inlined
def _npy(
    data: Any, address: int, at: int, end: int, dtype: Any, table: Any, pieces: Any, row: int, column: int
) -> bool:
    """Locates the array in a .npy member. Returns False unless it fits the field and has NumPy's usual header."""
    if not (has(data, at, end, _VERSION) and has(data, at + 10, end, _BEFORE_DTYPE)):
        return False
    start = at + 10 + byte(data, at + 8) + (byte(data, at + 9) << 8)
    at += 10 + len(_BEFORE_DTYPE)
    if start > min(end, at + 4096) or not (has(data, at, start, dtype) and has(data, at + 3, start, _BEFORE_SHAPE)):
        return False
    at, count, rank = at + 3 + len(_BEFORE_SHAPE), 1, table[column, RANK]
    for axis in range(rank):
        dim, after = digits(data, at, min(start, at + 9), 10)
        if after == at or (data[at] == _ZERO and after > at + 1) or not note_dim(table, pieces, row, column, axis, dim):
            return False
        at, count = after, min(count, 1 << 32) * dim
        if axis + 1 < rank or rank == 1:
            if at + 1 >= start or data[at] != _COMMA or rank > 1 and data[at + 1] != 32:
                return False
            at += 1 + (rank > 1)
    if not has(data, at, start, _AFTER_SHAPE) or data[start - 1] != 10:
        return False
    for i in range(at + len(_AFTER_SHAPE), start - 1):
        if data[i] != 32:
            return False
    note(pieces, row, column, address + start, end - start, RAW, count)
    return bool(count < 1 << 32 and count * table[column, ITEMSIZE] == end - start)


@inlined
def _stands_in_for(stand_ins: Any, data: Any, at: int, end: int) -> Any:
    """The column that may take the member whose extension, in any case, is from `at` up to `end`. Else -1."""
    for i in range(len(stand_ins)):
        if stand_ins[i, LENGTH] == end - at:
            same = 0
            while at + same < end and stand_ins[i, LETTERS + same] == letter_at(data, at + same, True):
                same += 1
            if at + same == end:
                return stand_ins[i, COLUMN]
    return -1


@inlined
def _sample(
    address: int,
    size: int,
    table: Any,
    names: Any,
    slots: Any,
    dtypes: Any,
    has_texts: Any,
    stand_ins: Any,
    pieces: Any,
    row: int,
) -> bool:
    """Fills `pieces[row]` from one sample's members. Returns False if the sample is damaged, if a member does not
    fit, or if a field has two members to choose from, such as `jpg` and the `png` that may stand in for it.
    """
    data, at, found = array_at(address, size, np.uint8), 0, False
    while at < size:
        what, at, start, length, name, name_end, _ = member_at(data, at)
        if what > OTHER:
            return False
        dot = dot_of(data, name, name_end) if what != OTHER else -1
        if dot < 0:
            continue
        found, column = True, column_named(table, names, slots, data, dot + 1, name_end, True)
        if column < 0:
            column = _stands_in_for(stand_ins, data, dot + 1, name_end)
        if column < 0:
            continue
        mode, end = table[column, MODE], start + length
        if what == LINK or pieces[row, column, ENCODING] != MISSING:
            return False
        if mode != BYTES and mode != NPY and has(data, start, end, _BYTE_ORDER_MARK):
            start += len(_BYTE_ORDER_MARK)
        if mode == CLS:
            start = _after_spaces(data, start, end)
            negative = start < end and data[start] == _MINUS
            value, after = digits(data, start + negative, end, 10)
            fits = after > start + negative and _after_spaces(data, after, end) == end
            fits = fits and note_integer(table, pieces, row, column, -value if negative else value)
        elif dtypes is not None and mode == NPY:
            fits = _npy(data, address, start, end, dtypes[column], table, pieces, row, column)
        else:
            fits = mode == BYTES or has_texts is not None and _is_utf8(data, start, end)
            fits = fits and note_bytes(table, pieces, row, column, address + start, end - start)
        if not fits:
            return False
    return found and size % BLOCK == 0


@jit
def locate(
    addresses: Any,
    sizes: Any,
    table: Any,
    names: Any,
    slots: Any,
    absent: Any,
    dtypes: Any,
    has_texts: Any,
    stand_ins: Any,
    pieces: Any,
    first: int,
    stop: int,
) -> int:
    """Fills `pieces` for the samples from `first` up to `stop`. Returns the first row that it refuses, or `stop`.

    `dtypes` has each field's dtype as a .npy header spells it, such as `<f4`. It is None if no field is a .npy
    member, and `has_texts` is None if none is a text. Numba then compiles no code for those.
    """
    for row in range(first, stop):
        if row + 1 < stop:
            prefetch(addresses[row + 1], min(sizes[row + 1], _PREFETCHED_BYTES))
        clear(pieces, row)
        fits = _sample(addresses[row], sizes[row], table, names, slots, dtypes, has_texts, stand_ins, pieces, row)
        if not (fits and fill_absent(absent, pieces, row)):
            return row
    return stop


@jit
def find_named(
    addresses: Any, sizes: Any, table: Any, names: Any, slots: Any, is_field: bool, first: int, stop: int
) -> int:
    """Returns the first sample with a member that is among the fields, if `is_field`, or else that is not among them.

    A damaged sample also counts, since it may have one. Returns `stop` if no sample from `first` on does.
    """
    for row in range(first, stop):
        data, at = array_at(addresses[row], sizes[row], np.uint8), 0
        while at < len(data):
            what, at, _, _, name, name_end, _ = member_at(data, at)
            if what > OTHER:
                return row
            dot = dot_of(data, name, name_end) if what != OTHER else -1
            if dot >= 0 and (column_named(table, names, slots, data, dot + 1, name_end, True) >= 0) == is_field:
                return row
    return stop
