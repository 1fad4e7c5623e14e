"""Decodes Parquet's hybrid of run-length encoding and bit packing, which holds levels and dictionary indices."""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at

_WORD = 8  # bytes
_PAIRED_BITS = 28  # a word holds two numbers of this width, at any bit of its first byte


@inlined
def _word(start: int, at: int, size: int) -> Any:
    """The bytes from `at` on as a little-endian number, with zeros past `size`."""
    if at + _WORD <= size:
        return array_at(start + at, 1, np.uint64)[0]
    word = np.uint64(0)
    for i in range(size - at):
        word |= np.uint64(array_at(start + at + i, 1, np.uint8)[0]) << np.uint64(8 * i)
    return word


@inlined
def _look_up_packed(start: int, size: int, width: int, skipped: int, table: Any, out: Any) -> bool:
    """Does for the bit-packed numbers in the `size` bytes at `start` what `look_up` does."""
    mask, entries, bit = np.uint64((1 << width) - 1), np.uint64(len(table)), skipped * width
    end = bit + len(out) * width
    if end > 8 * size:
        return False
    pairs = len(out) >> 1 if width <= _PAIRED_BITS and (end >> 3) + _WORD <= size else 0
    for i in range(pairs):
        word = array_at(start + (bit >> 3), 1, np.uint64)[0] >> np.uint64(bit & 7)
        index, other = word & mask, word >> np.uint64(width) & mask
        if max(index, other) >= entries:
            return False
        out[2 * i], out[2 * i + 1] = table[index], table[other]
        bit += 2 * width
    for i in range(2 * pairs, len(out)):
        index = _word(start, bit >> 3, size) >> np.uint64(bit & 7) & mask
        if index >= entries:
            return False
        out[i] = table[index]
        bit += width
    return True


@jit
def look_up(data: Any, width: int, skipped: int, table: Any, out: Any) -> bool:
    """Fills `out` with the entries of `table` that the numbers in `data` choose, from number `skipped` on.

    The numbers have `width` bits, at most 32. Returns False if they end early, or if one is past the table's end.
    """
    start, size, at, done = int(np.int64(data.ctypes.data)), len(data), 0, -skipped
    while done < len(out):
        header, shift, byte = 0, 0, 128
        while byte & 128:
            if at >= size or shift > 28:
                return False
            byte = int(np.int64(data[at]))
            header, shift, at = header | (byte & 127) << shift, shift + 7, at + 1
        is_packed, count = header & 1, header >> 1
        count, run_bytes = (8 * count, count * width) if is_packed else (count, width + 7 >> 3)
        run = out[max(done, 0) : max(done + count, 0)]
        if is_packed:
            if len(run) and not _look_up_packed(start + at, size - at, width, max(-done, 0), table, run):
                return False
        else:
            index = _word(start, at, min(at + run_bytes, size))
            if at + run_bytes > size or index >= len(table):
                return False
            entry = table[index]
            for i in range(len(run)):
                run[i] = entry
        at, done = at + run_bytes, done + count
    return True
