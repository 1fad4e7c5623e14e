"""`bytes` objects in bulk: finds their contents where they lie, and makes them with no Python for each."""

import functools
from typing import Any

import numba
import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, copy

SPAN = np.dtype([("address", np.int64), ("size", np.int64)])  # a string that is not yet an object

_LARGE_STRING_BYTES = 16 << 10
_LARGEST_ADAPTIVE_BYTES = 31 << 20  # glibc's thresholds follow freed blocks of under 32 MiB

# CPython's layout, as it reports it: an object's header ends with its type, and a sized one goes on with its size.
_TYPE_AT, _SIZE_AT, _CONTENT_AT = object.__basicsize__ - 8, object.__basicsize__, bytes.__basicsize__ - 1

_take_gil = numba.types.ExternalFunction("PyGILState_Ensure", numba.int32())
_release_gil = numba.types.ExternalFunction("PyGILState_Release", numba.void(numba.int32))
_new_bytes = numba.types.ExternalFunction("PyBytes_FromStringAndSize", numba.int64(numba.int64, numba.int64))
_drop = numba.types.ExternalFunction("Py_DecRef", numba.void(numba.int64))
_clear_error = numba.types.ExternalFunction("PyErr_Clear", numba.void())


@functools.partial(jit, nogil=False)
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


def spans_of(strings: Array) -> Array:
    """Returns the address and size of each `bytes` in an array. They are valid while those objects live."""
    ranges = ranges_in_place(strings.reshape(-1).tolist())
    spans = np.empty(strings.size, SPAN)
    spans["address"], spans["size"] = ranges.addresses, ranges.sizes
    return spans.reshape(strings.shape)


@jit
def _make(spans: Any, items: int) -> bool:
    """Large strings are filled once the GIL is released, or a batch of them would hold up every other thread."""
    objects, gil, made = array_at(items, len(spans), np.int64), _take_gil(), True
    for i in range(len(spans)):
        string = _new_bytes(spans[i, 0] * (spans[i, 1] < _LARGE_STRING_BYTES), spans[i, 1])
        if not string:
            _clear_error()
            made = False
            break
        _drop(objects[i])
        objects[i] = string
    _release_gil(gil)
    for i in range(len(spans) * made):
        if spans[i, 0] and spans[i, 1] >= _LARGE_STRING_BYTES:
            copy(objects[i] + _CONTENT_AT, spans[i, 0], spans[i, 1])
    return made


@functools.cache
def _keep_freed_memory() -> None:
    """Frees one large, untouched block. glibc then keeps up to twice that of freed memory, as after any large array.

    Otherwise it returns each batch's strings to the system, and the next batch's page faults cost more than the copy.
    """
    np.empty(_LARGEST_ADAPTIVE_BYTES, np.uint8)


def strings_at(spans: Array) -> Array:
    """Copies the bytes at each (address, size) span, into an array of strings of the same shape."""
    strings = np.empty(spans.shape, STRING)
    if spans.size and spans.flat[0]["size"] >= _LARGE_STRING_BYTES:
        _keep_freed_memory()
    if not _make(spans.reshape(-1).view(np.int64).reshape(-1, 2), strings.ctypes.data):
        raise MemoryError(f"cannot allocate {spans['size'].sum()} bytes of strings")
    return strings


def blank_strings(sizes: Array) -> tuple[Array, Array]:
    """Allocates uninitialised `bytes` of these sizes. Returns them, and the addresses for the caller to fill."""
    spans = np.zeros(len(sizes), SPAN)
    spans["size"] = sizes
    strings = strings_at(spans)
    return strings, ranges_in_place(strings.tolist()).addresses
