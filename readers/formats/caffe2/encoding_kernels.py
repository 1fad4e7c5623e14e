"""Writes columns as serialized TensorProtos, each with a checksum, and checks those."""

from typing import Any

import numpy as np

from blobflow.readers.io.crc_kernels import crc_finalize, crc_interleaved, masked_crc
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy, store

# The columns of the table that describes the fields. HEAD is what every record's tensor says: its type and name.
# VALUES, OFFSETS and SHAPES are addresses. The last two have a row for each record only if VARIES.
ENCODING, TAG, ITEMSIZE, RANK, VARIES, HEAD, HEAD_SIZE, VALUES, OFFSETS, SHAPES = range(10)
RAW, VARINTS, STRINGS = range(3)  # the forms. A string is an address and a size.

DIMS_TAG, TENSOR_TAG = 0x08, 0x0A
CHECKSUM_TAG, CHECKSUM_BYTES = 0x06BD, 6  # RecordNotes.checksum: the tag's two bytes, and those with the value's


@inlined
def _varint_size(value: int) -> int:
    size = 10 if value < 0 else 1
    while value >= 0x80:
        size, value = size + 1, value >> 7
    return size


@inlined
def _put_varint(at: int, value: int) -> int:
    while not 0 <= value < 0x80:
        store(at, np.uint8(value & 0x7F | 0x80))
        at, value = at + 1, value >> 7 & (1 << 57) - 1
    store(at, np.uint8(value))
    return at + 1


@inlined
def _put_tagged(at: int, tag: int, value: int) -> int:
    store(at, np.uint8(tag))
    return _put_varint(at + 1, value)


@inlined
def _integer(address: int, itemsize: int) -> int:
    value: int = array_at(address, 1, np.int32)[0] if itemsize == 4 else array_at(address, 1, np.int64)[0]
    return value


@inlined
def _tensor(field: Any, row: int) -> tuple[Any, int, int]:
    """Returns the dims of one row of a field, and the addresses at which its values start and end."""
    dims = array_at(field[SHAPES] + 8 * field[RANK] * row * field[VARIES], field[RANK], np.int64)
    offsets = array_at(field[OFFSETS] + 8 * row * field[VARIES], 2, np.int64)
    size = (offsets[1] - offsets[0]) * field[ITEMSIZE]
    start = field[VALUES] + (offsets[0] * field[ITEMSIZE] if field[VARIES] else row * size)
    return dims, start, start + size


@inlined
def _sizes(field: Any, row: int) -> tuple[int, int]:
    """Returns the serialized size of one tensor, and that of its values alone."""
    dims, start, end = _tensor(field, row)
    payload = end - start if field[ENCODING] == RAW else 0
    if field[ENCODING] != RAW:
        for item in range(start, end, field[ITEMSIZE]):
            if field[ENCODING] == VARINTS:
                payload += _varint_size(_integer(item, field[ITEMSIZE]))
            else:
                payload += 1 + _varint_size(_integer(item + 8, 8)) + _integer(item + 8, 8)
    size = field[HEAD_SIZE] + payload + (0 if field[ENCODING] == STRINGS else 1 + _varint_size(payload))
    for dim in dims:
        size += 1 + _varint_size(dim)
    return size, payload


@jit
def measure(table: Any, sizes: Any) -> None:
    for row in range(len(sizes)):
        sizes[row] = CHECKSUM_BYTES
        for column in range(len(table)):
            size = _sizes(table[column], row)[0]
            sizes[row] += 1 + _varint_size(size) + size


@jit
def write(table: Any, addresses: Any) -> None:
    """Serializes each record at its address, which must have the room that `measure` computed."""
    for row, record in enumerate(addresses):
        at = record
        for column in range(len(table)):
            field = table[column]
            size, payload = _sizes(field, row)
            dims, start, end = _tensor(field, row)
            at = _put_tagged(at, TENSOR_TAG, size)
            for dim in dims:
                at = _put_tagged(at, DIMS_TAG, dim)
            copy(at, field[HEAD], field[HEAD_SIZE])
            at += field[HEAD_SIZE]
            if field[ENCODING] != STRINGS:
                at = _put_tagged(at, field[TAG], payload)
            if field[ENCODING] == RAW:
                copy(at, start, payload)
                at += payload
                continue
            for item in range(start, end, field[ITEMSIZE]):
                if field[ENCODING] == VARINTS:
                    at = _put_varint(at, _integer(item, field[ITEMSIZE]))
                else:
                    at = _put_tagged(at, field[TAG], _integer(item + 8, 8))
                    copy(at, _integer(item, 8), _integer(item + 8, 8))
                    at += _integer(item + 8, 8)
        store(at, np.uint16(CHECKSUM_TAG))
        store(at + 2, np.uint32(masked_crc(record, at - record)))


@jit
def checksums(addresses: Any, sizes: Any, stored: Any, computed: Any) -> None:
    """Fills `stored` with each record's trailing checksum, or -1 if it has none, and `computed` with the right one."""
    last = len(sizes) - 1
    for a in range(0, len(sizes), 3):
        b, c = min(a + 1, last), min(a + 2, last)
        later = addresses[min(a + 3, last)], addresses[min(b + 3, last)], addresses[min(c + 3, last)]
        done = max(min(sizes[a], sizes[b], sizes[c]) - CHECKSUM_BYTES, 0) & -64
        crcs = crc_interleaved(addresses[a], addresses[b], addresses[c], done, later)
        for row in range(a, c + 1):
            body = max(sizes[row] - CHECKSUM_BYTES, 0)
            end = addresses[row] + body
            marked = sizes[row] >= CHECKSUM_BYTES and array_at(end, 1, np.uint16)[0] == CHECKSUM_TAG
            stored[row] = array_at(end + 2, 1, np.uint32)[0] if marked else -1
            computed[row] = crc_finalize(crcs[row - a], addresses[row] + done, body - done)


@jit
def unmarked(bits: Any, ids: Any, rows: Any) -> int:
    """Lists the rows of `ids` whose bit is clear, and returns how many they are."""
    count = 0
    for row, i in enumerate(ids):
        if not bits[i >> 3] >> (i & 7) & 1:
            rows[count] = row
            count += 1
    return count


@jit
def mark(bits: Any, ids: Any) -> None:
    for i in ids:
        bits[i >> 3] |= 1 << (i & 7)
