"""Asks the system to start reading what will be needed. None of it waits for the data, and any address is harmless."""

import mmap
from typing import Any

import numba

from blobflow.runtime.jit.decorators import inlined, jit

_INT, _LONG = numba.int32, numba.int64
_madvise = numba.types.ExternalFunction("madvise", _INT(_LONG, _LONG, _INT))
_WILL_NEED, _PAGE = mmap.MADV_WILLNEED, mmap.PAGESIZE
MOST_BYTES = 1 << 17  # Linux cuts a request down to the device's own read-ahead, which is seldom less than this
_GAP_BYTES = 1 << 14  # reading so much between two records costs less than a request more


@inlined
def _ask(start: int, stop: int) -> None:
    for at in range(start & -_PAGE, stop, MOST_BYTES):
        _madvise(at, min(stop - at, MOST_BYTES), _WILL_NEED)


@jit
def will_need(addresses: Any, sizes: Any, order: Any) -> None:
    """`order` sorts the addresses, so that neighbours make one request."""
    start = stop = 0
    for row in order:
        if sizes[row]:
            if addresses[row] > stop + _GAP_BYTES:
                _ask(start, stop)
                start = addresses[row]
            stop = max(stop, addresses[row] + sizes[row])
    _ask(start, stop)
