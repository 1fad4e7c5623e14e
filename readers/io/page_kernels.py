"""Prefetches the pages of many records without the GIL. Every first batch needs it, so it skips Numba's front end."""

import mmap

from blobflow.runtime.jit.emitter import (
    INT32,
    INT64,
    Value,
    Variable,
    call_named,
    constant,
    load,
    loop,
    maximum,
    minimum,
    when,
)
from blobflow.runtime.native.host_kernel import HostKernel
from blobflow.runtime.native.tasks import Pointer

REQUEST_BYTES = 1 << 17  # Linux cuts a request down to the device's own read-ahead, which is seldom less than this
_GAP_BYTES = 1 << 14  # reading so much between two records costs less than a request more


def _prefetch_pages(start: Value, stop: Value) -> None:
    advice = constant(mmap.MADV_WILLNEED, INT32).ir
    for at in loop(start & -mmap.PAGESIZE, stop, REQUEST_BYTES):
        call_named("madvise", advice.type, at.ir, minimum(stop - at, REQUEST_BYTES).ir, advice)


@HostKernel
def prefetch_ranges(addresses: Pointer, sizes: Pointer, order: Pointer) -> None:
    """`order` sorts the byte ranges by address, so that neighbours make one request."""
    start, stop = Variable(0), Variable(0)
    for position in loop(0, order.shape[0]):
        address, size = (
            load(array.at(load(order.at(position))), array.dtype).astype(INT64) for array in (addresses, sizes)
        )
        with when(size != 0):
            with when(address > stop + _GAP_BYTES):
                _prefetch_pages(start, stop)
                start.set(address)
            stop.set(maximum(stop, address + size))
    _prefetch_pages(start, stop)
