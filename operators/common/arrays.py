"""Checks and conversions of arrays that several families of operators share."""

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import Tensor

_REPAYS_AT_ONCE = 1 << 24  # elements
_UNSIGNED: dict[DType, DType] = {np.dtype(np.int32): np.dtype(np.uint32), np.dtype(np.int64): np.dtype(np.uint64)}


def occurs(fault: Array) -> bool:
    """Whether any element is true. While tracing it is False, and the launch declines where it would be true."""
    if isinstance(fault, Tensor):
        fault.decline_where()
        return False
    return bool(fault.any())


def check_range(values: Array, low: int, high: int, noun: str) -> None:
    """Raises DataError unless low <= value < high for all values. A GPU would silently wrap a bad index around."""
    if isinstance(values, Tensor):
        wide = values.astype(np.int64) if values.dtype.kind == "i" else values
        return ((wide < low) | (wide >= high)).decline_where()
    unsigned = _UNSIGNED.get(values.dtype) if type(values) is np.ndarray and low <= 0 and high < 1 << 31 else None
    if unsigned is not None and int(np.maximum.reduce(values.view(unsigned), None, initial=0)) < high:
        return  # one pass checks both bounds, since a negative value is huge when read as unsigned
    bad = (values < low) | (values >= high)
    if bad.any():
        position = int(bad.reshape(-1).argmax())
        raise DataError(f"{noun} {int(values.reshape(-1)[position])} at position {position} is outside [{low}, {high})")


def widened(x: Array) -> Array:
    """Converts float16 to float32, so that long sums keep their precision. Other arrays are returned as they are."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def narrowed(like: Array, *results: Array) -> tuple[Array, ...]:
    """Casts results back to the dtype of `like`, undoing `widened`."""
    return tuple(result.astype(like.dtype, copy=False) for result in results)


def per_row(values: Array, rank: int) -> Array:
    """Reshapes one value per row so that it broadcasts against an array of this rank."""
    return values.reshape(values.shape[0], *[1] * (rank - 1))


def put_rows(table: Array, positions: Array, rows: Array) -> None:
    """`table[positions] = rows`, for a contiguous table that is not empty."""
    if type(rows) is np.ndarray and rows.flags.c_contiguous and not rows.dtype.hasobject:
        row = np.dtype((np.void, table.nbytes // len(table)))  # as one element, NumPy copies a row at once
        table, rows = table.reshape(-1).view(row), rows.reshape(-1).view(row)
    table[positions] = rows


def is_hot(op: object, elements: int, least: int) -> bool:
    """Whether an operator is to compile a kernel that gives the same bits as NumPy, for a run on so many elements.

    Its first run with at least `least` of them stays in NumPy, unless that alone would take longer than compiling.
    """
    if elements < least:
        return False
    has_run, vars(op)["_has_run"] = "_has_run" in vars(op), True
    return has_run or elements >= _REPAYS_AT_ONCE
