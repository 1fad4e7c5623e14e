"""Kernels that locate a batch's records among many shards, and check those files, with no Python for each."""

from typing import Any

import numba
import numpy as np

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, scratch

_INT, _LONG = numba.int32, numba.int64
_statx = numba.types.ExternalFunction("statx", _INT(_INT, _LONG, _INT, _INT, _LONG))
_AT_FDCWD, _WANTED = -100, 0x3C0  # the inode, the size and the two times
_INODE, _SIZE, _CTIME, _MTIME = 4, 5, 12, 14  # in a struct statx, as words of 8 bytes


@jit
def find(ids: Any, firsts: Any, numbers: Any, seen: Any, touched: Any) -> int:
    """Fills `numbers` with each record's shard, and `touched` with the distinct shards. Returns how many those are."""
    count = number = 0
    for row in range(len(ids)):
        i = ids[row]
        if not firsts[number] <= i < firsts[number + 1]:
            number, left = 0, len(firsts) - 1
            while left > 1:
                half = left >> 1
                number += half * (firsts[number + half] <= i)
                left -= half
        numbers[row] = number
        if not seen[number]:
            seen[number], touched[count] = True, number
            count += 1
    return count


@jit
def locate(ids: Any, numbers: Any, firsts: Any, indexes: Any, bases: Any, addresses: Any, sizes: Any) -> None:
    """Fills in each record's address and size.

    A row of `indexes` has the addresses of a shard's offsets and sizes, and the width of a size.
    """
    for row in range(len(ids)):
        number = numbers[row]
        i, count = ids[row] - firsts[number], firsts[number + 1] - firsts[number]
        addresses[row] = bases[number] + array_at(indexes[number, 0], count, np.int64)[i]
        if indexes[number, 2] == 4:
            sizes[row] = array_at(indexes[number, 1], count, np.uint32)[i]
        else:
            sizes[row] = array_at(indexes[number, 1], count, np.int64)[i]


@jit
def first_doubtful(table: Any, numbers: Any, first: int) -> int:
    """Returns the first position in `numbers`, from `first`, whose file differs from its `Watch.row`, or the end."""
    buffer = scratch()
    now = array_at(buffer, 32, np.int64)
    for at in range(first, len(numbers)):
        then = table[numbers[at]]
        for mark in (5, 7):
            if then[mark] and array_at(then[mark], 1, np.int64)[0] != then[mark + 1]:
                return at
        if then[0] and (
            _statx(_AT_FDCWD, then[0], 0, _WANTED, buffer)
            or now[_INODE] != then[1]
            or now[_SIZE] != then[2]
            or now[_MTIME] * 1_000_000_000 + (now[_MTIME + 1] & 0xFFFFFFFF) != then[3]
            or now[_CTIME] * 1_000_000_000 + (now[_CTIME + 1] & 0xFFFFFFFF) != then[4]
        ):
            return at
    return len(numbers)
