"""Turns a user's value into an array of a dtype that blobs have. Every interface that takes values calls this.

No number changes on the way: what an array would alter or hide, such as a masked element, raises DataError.
"""

import sys
from collections import UserList, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import DATA_TYPES, STRING, string_array
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_INTEGERS = (int, np.integer)
_NUMBERS = (int, float, np.number, np.bool_)
_SEQUENCES = (list, tuple, range, deque, UserList)
_NEVER_MASKED = frozenset({bool, int, float, bytes, str, np.ndarray})
_EXACT_IN_FLOAT64 = 2**53
_INT64 = range(-(2**63), 2**63)


def blob_dtype(dtype: DType) -> DType:
    """The dtype in which a blob holds such values: `bytes` for all strings, and int64 for uint32 and uint64."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return np.dtype(np.int64)
    if dtype.newbyteorder("=") not in DATA_TYPES:
        raise DataError(f"a blob cannot hold {dtype}", "convert it with astype, for instance to int64 or float32")
    return np.dtype(dtype.newbyteorder("=").str)  # NumPy and Numba take their fast paths only for the built-in object


def as_array(value: Any) -> Array:
    """An array, a tensor, a PIL image, a number, a string or lists of those, as a host array of any dtype.

    It copies only where it must.
    """
    if type(value) is np.ndarray:
        return value
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which may track gradients or be on a GPU
            return value.numpy(force=value.requires_grad or not value.is_cpu)  # type: ignore[no-any-return]
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        refuse_missing(value)
        first = value
        while isinstance(first, _SEQUENCES) and first:
            first = first[0]
        if isinstance(first, bytes | str):  # NumPy's own strings drop trailing zeros
            return np.asarray(value, STRING)
        array = np.asarray(value)
        return _from_python(value, array, first) if isinstance(value, (int, *_SEQUENCES)) else array
    except (ValueError, TypeError, RuntimeError, OverflowError, OSError) as error:
        raise DataError(f"cannot make an array of this {type(value).__name__}: {error}") from None


def refuse_missing(value: Any) -> None:
    """Raises for masked or null elements. NumPy would give what lies under a mask, and make floats of null integers."""
    if isinstance(value, _SEQUENCES):
        if not _NEVER_MASKED.issuperset(map(type, value)):
            for item in value:
                refuse_missing(item)
    elif isinstance(value, np.ndarray):
        if hasattr(value, "mask") and any(np.asarray(value.mask).tobytes()):  # a record array's mask has fields too
            raise DataError("it has masked values, and a blob has no mask", "choose their value with filled()")
    elif not isinstance(value, np.generic):
        nulls = getattr(value, "null_count", 0)  # Arrow's property, or Polars' method
        is_nullable = hasattr(getattr(value, "dtype", None), "na_value") and hasattr(value, "isna")  # pandas
        if np.any(value.isna() if is_nullable else nulls() if callable(nulls) else nulls):
            raise DataError("it has missing values, and a blob has no mask", "fill them, or drop their rows")


def _from_python(value: Any, array: Array, first: Any) -> Array:
    """Corrects NumPy's `array` of a Python value, for which it has picked one dtype whatever that does to the items."""
    kind = array.dtype.kind
    if kind in "SU":  # numbers among strings would become their digits
        return np.asarray(value, STRING)
    if not (kind == "O" or array.dtype == np.float64 and (isinstance(first, _INTEGERS) or _is_large(array))):
        return array
    items = np.asarray(value, object)
    integers = [int(item) for item in items.flat if isinstance(item, _INTEGERS)]
    for number in integers:
        if number not in _INT64:
            raise DataError(f"{number} does not fit int64" if number.bit_length() < 256 else "a number is past int64")
    if len(integers) == items.size:  # signed and unsigned ones, for which NumPy's common type is float64
        return np.array(integers, np.int64).reshape(items.shape)
    if kind == "f":
        exact_cast(np.array(integers, np.int64), array.dtype)
    return array


def _is_large(array: Array) -> bool:
    sizes = np.abs(array)
    return bool(((sizes >= _EXACT_IN_FLOAT64) & (sizes < np.inf)).any())


def exact_cast(array: Array, dtype: DType) -> Array:
    """The array as `dtype`. Floats may round to narrower ones, but an integer or bool must keep its value."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
        if array.dtype.kind == dtype.kind == "f":
            changed = np.isinf(cast) & np.isfinite(array)
        else:  # a comparison alone would go through float64, and the way back alone would miss a change of sign
            changed = (cast != array) | (cast.astype(array.dtype) != array)
    if changed.any():
        raise DataError(f"{array[changed].flat[0]} does not fit {dtype} exactly", "give all the values one dtype")
    return cast


def in_one_dtype(arrays: Sequence[Array]) -> Sequence[Array]:
    """Arrays of numbers, or of strings, in the dtype that holds them all."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) < 2:
        return arrays
    common = np.result_type(*dtypes)
    return [exact_cast(array, common) for array in arrays]


def blob_array(value: Any, errors: str = "surrogateescape") -> Array:
    """`as_array`, in the dtype of a blob. Text is encoded as UTF-8.

    By default the escapes in a file name that is not UTF-8 become its bytes again, which suits a field that is decoded
    on its way out. Where the user gets the bytes, pass "strict".
    """
    array = as_array(value)
    if array.dtype == STRING and array.size and isinstance(array.flat[0], _NUMBERS):  # as in a column of pandas
        array = as_array(array.tolist())
    dtype = blob_dtype(array.dtype)
    if array.dtype.kind == "U":  # from a damaged file, NumPy would make a str that is none
        points = np.frombuffer(array.tobytes(), np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if points.max(initial=0) > sys.maxunicode:
            raise DataError(f"a string holds {points.max():#x}, which is no Unicode character")
    if dtype == STRING:
        items = array.reshape(-1).tolist()
        if items and isinstance(items[0], _NUMBERS):  # the error is to name what keeps them from being numbers
            items.sort(key=lambda item: isinstance(item, (*_NUMBERS, bytes, str)))
        strings = [item if type(item) is bytes else as_bytes(item, errors) for item in items]
        return string_array(strings).reshape(array.shape)
    if array.dtype.kind == "u" and array.dtype.itemsize == 8 and array.size and array.max() >> 63:
        raise DataError(f"{array.max()} does not fit int64")
    return array.astype(dtype, copy=not array.dtype.isbuiltin)


def as_bytes(item: Any, errors: str) -> bytes:
    if isinstance(item, str):
        try:
            return item.encode(errors=errors)
        except UnicodeEncodeError as error:
            raise DataError(f"a string cannot be written as UTF-8: {error.reason}", "give bytes instead") from None
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    found = "both" if isinstance(item, _NUMBERS) else type(item).__name__
    raise DataError(f"it must hold numbers or strings, not {found}")


def is_text(array: Array) -> bool:
    """Whether the array holds `str` and not `bytes`."""
    return array.dtype.kind in "UT" or bool(array.dtype == STRING and array.size and isinstance(array.flat[0], str))
