"""A user's values as arrays of the dtypes that blobs have."""

import sys
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import DATA_TYPES, STRING, string_array
from blobflow.runtime.spec import DType
from blobflow.runtime.values import Array


def plain_dtype(dtype: DType) -> DType:
    """Strings of any kind are `bytes`, and the wide unsigned integers are int64."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return np.dtype(np.int64)
    if dtype.newbyteorder("=") not in DATA_TYPES:
        raise DataError(f"a blob cannot hold {dtype}", "convert it with astype, for instance to int64 or float32")
    return dtype.newbyteorder("=")


def as_array(value: Any) -> Array:
    """An array, a tensor, a PIL image, a number, a string or lists of those, with no copy where it needs none."""
    if type(value) is np.ndarray:
        return value
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which may track gradients or be on a GPU
            return value.numpy(force=value.requires_grad or not value.is_cpu)  # type: ignore[no-any-return]
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        # NumPy's own strings drop trailing zeros, and are all as long as the longest.
        return np.asarray(value, STRING if isinstance(first, bytes | str) else None)
    except (ValueError, TypeError, RuntimeError, OverflowError, OSError) as error:
        raise DataError(f"cannot make an array of this {type(value).__name__}: {error}") from None


def plain_array(value: Any) -> Array:
    array = as_array(value)
    dtype = plain_dtype(array.dtype)
    if array.dtype.kind == "U":  # from a damaged file, NumPy would make a str that is none
        points = np.frombuffer(array.tobytes(), np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if points.max(initial=0) > sys.maxunicode:
            raise DataError(f"a string holds {points.max():#x}, which is no Unicode character")
    if dtype == STRING:
        items = array.reshape(-1).tolist()
        return string_array([item if type(item) is bytes else _as_bytes(item) for item in items]).reshape(array.shape)
    if array.dtype.kind == "u" and array.dtype.itemsize == 8 and array.size and array.max() >> 63:
        raise DataError(f"{array.max()} does not fit int64")
    return array.astype(dtype, copy=False)


def is_text(array: Array) -> bool:
    return array.dtype.kind in "UT" or bool(array.dtype == STRING and array.size and isinstance(array.flat[0], str))


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        try:
            return item.encode(errors="surrogateescape")  # a file's name need not be UTF-8
        except UnicodeEncodeError as error:
            raise DataError(f"a string cannot be written as UTF-8: {error.reason}") from None
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    raise DataError(f"a field holds numbers or strings, not {type(item).__name__}")
