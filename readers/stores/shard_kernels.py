"""Kernels that locate a batch's records among many shards, with no Python for each."""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at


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
