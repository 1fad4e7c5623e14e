"""The two halves of parsing by name: noting where each field's values lie, and gathering them into columns.

`pieces[row, column]` says where one record has one field, and `table[column]` what the field must be.
"""

from typing import Any

import numpy as np

from blobflow.readers.formats.parsing.wire_kernels import BYTES, byte, field, packed_varints, store_integer
from blobflow.runtime.jit.decorators import inlined, jit, unrolled
from blobflow.runtime.jit.memory_kernels import array_at, copy, prefetch

# Of a piece. Its shape follows from SHAPE on.
ADDRESS, SIZE, ENCODING, COUNT, SHAPE = range(5)
# RAW is the array's own bytes, INTEGER a value in the place of ADDRESS, and STRING one string. The lists are
# messages whose field 1 is repeated, and TAGGED_FLOATS have a byte between one and the next. STEPS are a
# FeatureList whose features have equally many values. `gather_lists` takes those after STRING.
MISSING, RAW, INTEGER, STRING, INTEGER_LIST, STRING_LIST, TAGGED_FLOATS, STEPS = range(8)
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # the kinds of a Feature

# Of a field. MODE is the format's own; LOW and HIGH bound its integers; UNIT is the product of the dims that are fixed.
# NAME_AT and NAME_END are offsets into the names, and its dims follow from DIMS on, with -1 for one that varies.
KIND, MODE, ITEMSIZE, LOW, HIGH, UNIT, VARYING, NAME_AT, NAME_END, RANK, DIMS = range(11)
# Its kinds. Every integer type but uint8 is INTEGERS.
OTHER, FLOATS, INTEGERS, OCTETS, STRINGS = range(5)

_AHEAD = 4  # rows


@inlined
def clear(pieces: Any, row: int) -> None:
    for column in range(pieces.shape[1]):
        pieces[row, column, ENCODING] = MISSING


@inlined
def note(pieces: Any, row: int, column: int, address: int, size: int, encoding: int, count: int) -> None:
    pieces[row, column, ADDRESS], pieces[row, column, SIZE] = address, size
    pieces[row, column, ENCODING], pieces[row, column, COUNT] = encoding, count


@inlined
def note_dim(table: Any, pieces: Any, row: int, column: int, axis: int, dim: int) -> bool:
    """Whether the field can have this dimension."""
    if axis >= table[column, RANK] or table[column, DIMS + axis] != dim and table[column, DIMS + axis] >= 0:
        return False
    pieces[row, column, SHAPE + axis] = dim
    return True


@inlined
def note_list(
    table: Any, pieces: Any, row: int, column: int, address: int, size: int, encoding: int, count: int
) -> bool:
    """Notes a flat list of values. Returns whether it fills the field's dims."""
    unit = table[column, UNIT]
    note(pieces, row, column, address, size, encoding, count)
    if not table[column, VARYING]:
        return bool(count == unit)
    if table[column, VARYING] > 1 or not unit or count % unit:
        return False
    for axis in range(table[column, RANK]):
        dim = table[column, DIMS + axis]
        pieces[row, column, SHAPE + axis] = count // unit if dim < 0 else dim
    return True


@inlined
def holds(table: Any, column: int, value: int) -> bool:
    kind = table[column, KIND]
    return bool((kind == INTEGERS or kind == OCTETS) and table[column, LOW] <= value <= table[column, HIGH])


@inlined
def note_integer(table: Any, pieces: Any, row: int, column: int, value: int) -> bool:
    return holds(table, column, value) and note_list(table, pieces, row, column, value, 0, INTEGER, 1)


@inlined
def note_bytes(table: Any, pieces: Any, row: int, column: int, address: int, size: int) -> bool:
    """A byte string is one string, or an array of uint8."""
    if table[column, KIND] == STRINGS:
        return note_list(table, pieces, row, column, address, size, STRING, 1)
    return table[column, KIND] == OCTETS and note_list(table, pieces, row, column, address, size, RAW, size)


@inlined
def fill_absent(absent: Any, pieces: Any, row: int) -> bool:
    """Whether every field that the record lacks has a piece to stand in for it."""
    for column in range(pieces.shape[1]):
        if pieces[row, column, ENCODING] == MISSING:
            if absent[column, ENCODING] == MISSING:
                return False
            for i in range(pieces.shape[2]):
                pieces[row, column, i] = absent[column, i]
    return True


@inlined
def letter_at(data: Any, at: int, lower: bool) -> Any:
    letter = byte(data, at)
    return letter + 32 if lower and 65 <= letter <= 90 else letter


@inlined
def _slot(slots: Any, data: Any, at: int, end: int, lower: bool) -> int:
    digest = 0
    for i in range(at, end):
        digest = (digest + letter_at(data, i, lower)) * 0x9E3779B1 & 0xFFFFFFF
    return digest >> 8 & len(slots) - 1


@jit
def hash_names(table: Any, names: Any, slots: Any) -> None:
    """Fills `slots`, which start as -1. Their number is a power of two, and above that of the fields."""
    for column in range(len(table)):
        slot = _slot(slots, names, table[column, NAME_AT], table[column, NAME_END], False)
        while slots[slot] >= 0:
            slot = slot + 1 & len(slots) - 1
        slots[slot] = column


@inlined
def column_named(table: Any, names: Any, slots: Any, data: Any, at: int, end: int, lower: bool) -> Any:
    """The column whose name some bytes are, perhaps once in lower case, or -1."""
    slot = _slot(slots, data, at, end, lower)
    while slots[slot] >= 0:
        start = table[slots[slot], NAME_AT]
        if table[slots[slot], NAME_END] - start == end - at:
            same = 0
            while same < end - at and byte(names, start + same) == letter_at(data, at + same, lower):
                same += 1
            if same == end - at:
                break
        slot = slot + 1 & len(slots) - 1
    return slots[slot]


@inlined
def _gather_list(address: int, size: int, strings: bool, target: int, count: int, itemsize: int) -> bool:
    data, at, filled = array_at(address, size, np.uint8), 0, 0
    while 0 <= at < size and 0 <= filled < count:
        _, wire, value, at = field(data, at, size)
        if at < 0:
            return False
        if strings:
            if wire != BYTES:
                return False
            store_integer(target, 2 * filled, 8, address + value)
            store_integer(target, 2 * filled + 1, 8, at - value)
            filled += 1
        elif wire == BYTES:
            filled = packed_varints(data, value, at, target, filled, count, itemsize, False)
        else:
            store_integer(target, filled, itemsize, value)
            filled += 1
    return filled == count


@inlined
def _gather_steps(address: int, size: int, strings: bool, target: int, steps: int, width: int, itemsize: int) -> bool:
    data, at = array_at(address, size, np.uint8), 0
    for step in range(steps):
        _, wire, feature, at = field(data, at, size)
        if at < 0 or wire != BYTES:
            return False
        which, wire, start, end = field(data, feature, at)
        if end < 0 or wire != BYTES:
            return False
        row = target + step * width * itemsize
        if strings or which == INT64_LIST:
            if not _gather_list(address + start, end - start, strings, row, width, itemsize):
                return False
        else:  # one run of packed floats, or one string of raw numbers
            _, wire, start, end = field(data, start, end)
            if wire != BYTES or end - start != width * itemsize:
                return False
            copy(row, address + start, width * itemsize)
    return True


@inlined
def _target(table: Any, offsets: Any, targets: Any, row: int, column: int, count: int) -> Any:
    return targets[column] + (offsets[column, row] if table[column, VARYING] else row * count) * table[column, ITEMSIZE]


@jit
def gather(table: Any, pieces: Any, offsets: Any, targets: Any, places: Any, first: int, stop: int) -> bool:
    """Writes rows into the columns at `targets`, a string as its address and size. Returns whether there are lists,
    which are left to `gather_lists`: it is slow to compile, and most formats have none.

    `offsets[column]` says where the rows of a field that varies go. For a column with an address in `places`,
    it notes there where each row's values are, and leaves them in the record if they have the right mode.
    """
    has_lists = False
    for row in range(first, stop):
        for column in range(len(table)):
            address, size = pieces[row, column, ADDRESS], pieces[row, column, SIZE]
            encoding, count = pieces[row, column, ENCODING], pieces[row, column, COUNT]
            itemsize, target = table[column, ITEMSIZE], _target(table, offsets, targets, row, column, count)
            if encoding == RAW and places[column]:
                target = address
            elif encoding == RAW:
                if row + _AHEAD < stop:
                    prefetch(pieces[row + _AHEAD, column, ADDRESS], min(size, 1024))
                copy(target, address, count * itemsize)
            elif encoding == INTEGER:
                store_integer(target, 0, itemsize, address)
            elif encoding == STRING:
                store_integer(target, 0, 8, address)
                store_integer(target, 1, 8, size)
            else:
                has_lists = True
            if places[column]:
                store_integer(places[column], row, 8, target)
    return has_lists


@unrolled
def gather_lists(table: Any, pieces: Any, offsets: Any, targets: Any, first: int, stop: int) -> int:
    """Decodes the pieces that `gather` left. Returns `stop`, or a row whose bytes are no longer what was noted."""
    for row in range(first, stop):
        for column in range(len(table)):
            address, size = pieces[row, column, ADDRESS], pieces[row, column, SIZE]
            encoding, count = pieces[row, column, ENCODING], pieces[row, column, COUNT]
            itemsize, target = table[column, ITEMSIZE], _target(table, offsets, targets, row, column, count)
            if encoding == TAGGED_FLOATS:
                for i in range(count):
                    copy(target + 4 * i, address + 5 * i, 4)
            elif encoding == STEPS:
                steps, strings = pieces[row, column, SHAPE], table[column, KIND] == STRINGS
                if not _gather_steps(address, size, strings, target, steps, count // steps, itemsize):
                    return row
            elif encoding > STRING and not _gather_list(
                address, size, encoding == STRING_LIST, target, count, itemsize
            ):
                return row
    return stop
