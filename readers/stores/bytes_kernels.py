"""Finds the contents of `bytes` objects where they lie, so that a queue's records are not copied before parsing."""

from typing import Any

import numpy as np

from blobflow.readers.stores.base import Ranges
from blobflow.runtime.jit import jit
from blobflow.runtime.memory_kernels import array_at

# CPython's layout, as it reports it: an object's header ends with its type, and a sized one goes on with its size.
_TYPE_AT, _SIZE_AT, _CONTENT_AT = object.__basicsize__ - 8, object.__basicsize__, bytes.__basicsize__ - 1


@jit
def _locate(
    items: int, bytes_type: int, type_at: int, size_at: int, content_at: int, addresses: Any, sizes: Any
) -> bool:
    for row, item in enumerate(array_at(items, len(sizes), np.int64)):
        if array_at(item + type_at, 1, np.int64)[0] != bytes_type:
            return False
        addresses[row], sizes[row] = item + content_at, array_at(item + size_at, 1, np.int64)[0]
    return True


def ranges_in_place(records: list[bytes]) -> Ranges:
    held = tuple(records)
    addresses, sizes = np.empty(len(held), np.int64), np.empty(len(held), np.int64)
    if _locate(id(held) + tuple.__basicsize__, id(bytes), _TYPE_AT, _SIZE_AT, _CONTENT_AT, addresses, sizes):
        return Ranges(addresses, sizes, [held])
    return Ranges.of(records)  # a subclass of bytes is among them
