"""The fast parser of TensorProtos. It may refuse a sound record, but accepts none that protobuf reads otherwise."""

from typing import Any

import numpy as np

from blobflow.proto import TensorProto
from blobflow.readers.formats.parsing.wire_kernels import (
    BYTES,
    FIXED32,
    FIXED64,
    VARINT,
    byte,
    field,
    is_flat_message,
    packed_varints,
    store_integer,
    varint,
)
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy, copy_past_cache, fence, load_ends, prefetch

# The columns of the table that describes the fields. SLOT numbers the fields that vary, and is -1 for others.
# OPEN is 1 for an OpenField, and OPTIONAL for one that a record may lack.
TYPE, ITEMSIZE, RANK, SLOT, OPEN, OPTIONAL, FIRST_DIM = range(7)

# TensorProto's field numbers.
DIMS, DATA_TYPE, FLOAT_DATA, INT32_DATA, BYTE_DATA, STRING_DATA, NAME, DEVICE_DETAIL = range(1, 9)
DOUBLE_DATA, INT64_DATA, SEGMENT, STORAGE_TYPE, RAW_DATA, EXTERNAL_DATA, DATA_FORMAT = 9, 10, 11, 12, 13, 14, 15
NUMERIC = 1 << FLOAT_DATA | 1 << INT32_DATA | 1 << DOUBLE_DATA | 1 << INT64_DATA
LISTED = NUMERIC | 1 << STRING_DATA

FLOAT, INT32, BYTE, STRING = TensorProto.FLOAT, TensorProto.INT32, TensorProto.BYTE, TensorProto.STRING
BOOL, UINT8, INT64, DOUBLE = TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT64, TensorProto.DOUBLE
TYPED, RAW = TensorProto.TYPED, TensorProto.RAW

# A shuffled record misses the cache and the TLB, so its loading starts this many records ahead.
COPYING_AHEAD = 3
STREAMED_BYTES = 2 << 20  # a part this large will not stay in the cache
STREAMED_RECORD = 2048  # in a smaller one, the part lines at its ends cost more than streaming saves
RUN = 512


@inlined
def _append_dim(table: Any, column: int, shapes: Any, row: int, rank: int, count: int, dim: int) -> int:
    """The element count with one more dimension, or -1 if the field has no such dimension."""
    if count < 0 or rank >= table[column, RANK] or not 0 <= dim < 1 << 31:
        return -1
    if table[column, FIRST_DIM + rank] >= 0 and table[column, FIRST_DIM + rank] != dim:
        return -1
    if table[column, SLOT] >= 0:
        shapes[table[column, SLOT], row, rank] = dim
    return count * max(dim, 1) if count * max(dim, 1) < 1 << 31 else -1


@inlined
def _header(data: Any, at: int, end: int, table: Any, column: int, shapes: Any, row: int) -> tuple[int, int, int, int]:
    """Checks all but a tensor's values. Returns their count (or -1), the field that holds them, and its bytes.

    The field is DATA_FORMAT for bfloat16. For a repeated one, the bytes are the tensor's from its first run on.
    """
    data_type, storage, data_format = FLOAT + 0, TYPED + 0, 0
    rank, count, empty, seen = 0, 1, False, 0
    byte_start = byte_end = raw_start = raw_end = float_start = float_end = float_runs = 0
    listed = end  # where the first field of listed values starts
    while at < end:
        before = at
        number, wire, value, at = field(data, at, end)
        if at < 0 or number == EXTERNAL_DATA:
            return -1, 0, 0, 0
        if number == NAME:
            continue
        if number <= DATA_FORMAT:
            listed = min(listed, before) if LISTED & 1 << number else listed
            seen |= 1 << number
        if number == DIMS and wire == VARINT:
            count = _append_dim(table, column, shapes, row, rank, count, value)
            rank, empty = rank + 1, empty or value == 0
        elif number == DIMS and wire == BYTES:
            while value < at:
                dim, value = varint(data, value, at)
                if value < 0:
                    return -1, 0, 0, 0
                count = _append_dim(table, column, shapes, row, rank, count, dim)
                rank, empty = rank + 1, empty or dim == 0
        elif number == DATA_TYPE and wire == VARINT:
            data_type = value
        elif number == STORAGE_TYPE and wire == VARINT:
            storage = value
        elif number == DATA_FORMAT and wire == VARINT:
            data_format = value
        elif number == BYTE_DATA:
            if wire != BYTES:
                return -1, 0, 0, 0
            byte_start, byte_end = value, at
        elif number == FLOAT_DATA:
            float_start, float_end, float_runs = value, at, float_runs + (1 if wire == BYTES else 2)
        elif number == RAW_DATA and wire == BYTES:
            raw_start, raw_end = value, at
        elif (number == DEVICE_DETAIL or number == SEGMENT) and wire == BYTES and not is_flat_message(data, value, at):
            return -1, 0, 0, 0

    if rank + 1 == table[column, RANK] and table[column, OPEN]:
        shapes[table[column, SLOT], row, rank] = -1  # for the caller to work out
        rank += 1
    if count < 0 or rank != table[column, RANK] or (UINT8 if data_type == BYTE else data_type) != table[column, TYPE]:
        return -1, 0, 0, 0
    if storage != TYPED and storage != RAW or data_format != 0 and (data_format != 1 or data_type != FLOAT):
        return -1, 0, 0, 0
    if data_format == 1:
        payload = DATA_FORMAT
    elif data_type == STRING:
        payload = STRING_DATA
    elif storage == RAW:
        payload = RAW_DATA
    elif data_type == FLOAT:
        payload = FLOAT_DATA
    elif data_type == DOUBLE:
        payload = DOUBLE_DATA
    elif data_type == INT64:
        payload = INT64_DATA
    elif data_type == BYTE or data_type != INT32 and seen & 1 << BYTE_DATA:
        payload = BYTE_DATA
    else:
        payload = INT32_DATA
    if seen & NUMERIC & ~(1 << payload):  # protobuf would check that one too
        return -1, 0, 0, 0
    if payload == FLOAT_DATA and float_runs == 1:  # one packed run is the array's own bytes
        return 0 if empty else count, RAW_DATA, float_start, float_end
    if payload == BYTE_DATA:
        return 0 if empty else count, payload, byte_start, byte_end
    if LISTED & 1 << payload:
        return 0 if empty else count, payload, listed, end
    return 0 if empty else count, payload, raw_start, raw_end


@inlined
def _count_values(data: Any, at: int, end: int, payload: int, itemsize: int) -> int:
    """In the bytes that `_header` found. They are checked when they are copied."""
    if not LISTED & 1 << payload:
        return (end - at) // (2 if payload == DATA_FORMAT else itemsize)
    count = 0
    while 0 <= at < end:
        number, wire, start, at = field(data, at, end)
        if at < 0 or number != payload:
            continue
        if wire != BYTES or payload == STRING_DATA:
            count += 1
        elif payload == FLOAT_DATA or payload == DOUBLE_DATA:
            count += (at - start) // itemsize
        else:  # packed varints, of which each ends in a byte below 128
            for i in range(start, at):
                count += byte(data, i) < 128
    return count


@inlined
def _repeated(
    data: Any, address: int, at: int, end: int, payload: int, target: int, count: int, itemsize: int, is_bool: bool
) -> bool:
    """Gathers a repeated field, which may come packed, unpacked or in several runs."""
    filled = 0
    while at < end:
        number, wire, value, at = field(data, at, end)
        if at < 0:
            return False
        if number != payload:
            continue
        if payload == STRING_DATA:  # each string's address and size
            if wire != BYTES or filled == count:
                return False
            store_integer(target, 2 * filled, 8, address + value)
            store_integer(target, 2 * filled + 1, 8, at - value)
            filled += 1
        elif payload == FLOAT_DATA or payload == DOUBLE_DATA:
            if wire != BYTES and wire != (FIXED32 if payload == FLOAT_DATA else FIXED64):
                return False
            if (at - value) % itemsize or at - value > (count - filled) * itemsize:
                return False
            copy(target + filled * itemsize, address + value, at - value)
            filled += (at - value) // itemsize
        elif wire == BYTES:
            filled = packed_varints(data, value, at, target, filled, count, itemsize, is_bool)
            if filled < 0:
                return False
        elif wire == VARINT and filled < count:
            store_integer(target, filled, itemsize, int(value & 0xFFFFFFFF != 0) if is_bool else value)
            filled += 1
        else:
            return False
    return filled == count


@inlined
def _contiguous(
    data: Any, address: int, start: int, end: int, payload: int, target: int, count: int, itemsize: int, is_bool: bool
) -> bool:
    if end - start != count * (2 if payload == DATA_FORMAT else itemsize):
        return False
    if payload == DATA_FORMAT:
        for i in range(count):
            store_integer(target, i, 4, byte(data, start + 2 * i) << 16 | byte(data, start + 2 * i + 1) << 24)
    elif is_bool:
        for i in range(count):
            store_integer(target, i, 1, int(byte(data, start + i) != 0))
    else:
        copy(target, address + start, end - start)
    return True


@inlined
def _stream(target: int, source: int, size: int, later: int) -> None:
    """Copies past the cache, and meanwhile starts loading what comes later: in this record if it is long."""
    ahead = source + 8192 if size > 16384 else later
    at = 0
    while at < size:
        run = min(RUN - (target + at & 63), size - at)
        prefetch(ahead + at, run)
        copy_past_cache(target + at, source + at, run)
        at += run


@inlined
def _alike(one: int, other: int, size: int, head: int, tail: int) -> bool:
    """Whether two stretches of `size` bytes, at these addresses, have the same first `head` and last `tail` bytes."""
    a, b, differences = array_at(one, size, np.uint8), array_at(other, size, np.uint8), 0
    if 8 <= head <= 16 and not tail:  # the usual header, as two words that may overlap
        same = array_at(one, 1, np.int64)[0] == array_at(other, 1, np.int64)[0]
        return bool(same and array_at(one + head - 8, 1, np.int64)[0] == array_at(other + head - 8, 1, np.int64)[0])
    for i in range(head):
        differences |= byte(a, i) ^ byte(b, i)
    for i in range(size - tail, size):
        differences |= byte(a, i) ^ byte(b, i)
    return not differences


@jit
def parse(
    addresses: Any,
    sizes: Any,
    columns: Any,
    table: Any,
    shapes: Any,
    offsets: Any,
    targets: Any,
    places: Any,
    first: int,
    stop: int,
) -> int:
    """Writes rows `first` to `stop` into the columns at `targets`. Returns the first row that it refuses, or `stop`.

    `columns` has for each tensor of a record its row of `table`, or -1 to pass over it.
    With no targets, it only notes the `shapes` of the fields that vary. `offsets` says where their rows go.
    For a column with an address in `places`, it notes there where each row's values are, and leaves them in the
    record if they have the right form.
    """
    streams = first < stop and sizes[first] >= STREAMED_RECORD and (stop - first) * sizes[first] >= STREAMED_BYTES
    skimming = not len(targets) or streams
    for place in places:  # `places.any()` would take Numba a tenth of a second more to compile
        skimming |= place != 0
    # The first tensor mostly differs from record to record in its values alone. So the last one whose header was
    # parsed is remembered: its address and size, the bytes before and after its values, and what the header says.
    seen, seen_size, seen_head, seen_tail, seen_count, seen_payload = 0, -1, 0, 0, 0, 0
    for row in range(first, stop):
        if skimming:
            load_ends(addresses, sizes, row, first, stop)
        elif row + COPYING_AHEAD < stop:
            prefetch(addresses[row + COPYING_AHEAD], min(sizes[row + COPYING_AHEAD], 1024))
        address, size = addresses[row], sizes[row]
        data = array_at(address, size, np.uint8)
        at, tensor = 0, 0
        while at < size:
            number, wire, start, at = field(data, at, size)
            if at < 0:
                return row
            if number != 1 or wire != BYTES:
                continue
            if tensor == len(columns):
                return row
            column, tensor = columns[tensor], tensor + 1
            if column < 0:
                continue
            if (
                tensor == 1
                and at - start == seen_size
                and _alike(address + start, seen, seen_size, seen_head, seen_tail)
            ):
                count, payload, begin, end = seen_count, seen_payload, start + seen_head, at - seen_tail
            else:
                count, payload, begin, end = _header(data, start, at, table, column, shapes, row)
                is_one_run = (payload == BYTE_DATA or payload == RAW_DATA) and start < begin < end
                if tensor == 1 and count > 0 and is_one_run and table[column, SLOT] < 0:
                    seen, seen_size, seen_head, seen_tail = address + start, at - start, begin - start, at - end
                    seen_count, seen_payload = count, payload
            if table[column, OPEN] and count >= 0 and shapes[table[column, SLOT], row, table[column, RANK] - 1] < 0:
                last = _count_values(data, begin, end, payload, table[column, ITEMSIZE]) // max(count, 1)
                shapes[table[column, SLOT], row, table[column, RANK] - 1] = last
                count *= last
            if not 0 <= count <= at - start:  # every value takes a byte, which bounds what is allocated
                return row
            if len(targets):
                slot, itemsize, is_bool = table[column, SLOT], table[column, ITEMSIZE], table[column, TYPE] == BOOL
                if slot >= 0 and offsets[slot, row + 1] - offsets[slot, row] != count:
                    return row
                target = targets[column] + (row * count if slot < 0 else offsets[slot, row]) * itemsize
                as_they_are = (payload == BYTE_DATA or payload == RAW_DATA) and not is_bool
                if places[column] and as_they_are and end - begin == count * itemsize:
                    target = address + begin
                elif streams and as_they_are and end - begin == count * itemsize >= RUN:
                    _stream(target, address + begin, end - begin, addresses[min(row + 2, stop - 1)] + begin)
                elif payload == BYTE_DATA or payload == RAW_DATA or payload == DATA_FORMAT:
                    if not _contiguous(data, address, begin, end, payload, target, count, itemsize, is_bool):
                        return row
                elif not _repeated(data, address, begin, end, payload, target, count, itemsize, is_bool):
                    return row
                if places[column]:
                    store_integer(places[column], row, 8, target)
        if tensor + 1 == len(columns) and table[-1, OPTIONAL]:
            shapes[table[-1, SLOT], row, 0] = 0
        elif tensor != len(columns):
            return row
    fence()
    return stop
