"""Collates samples that are all in memory one field at a time, with no Python call for each usual value."""

import array
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.objects.queue_entries import gathered
from blobflow.readers.formats.parsing.base import Allocate, Fields
from blobflow.readers.formats.parsing.named import narrowed
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, TensorList, Value
from blobflow.runtime.memory.coercion import as_array

Decode: TypeAlias = Callable[[Any, Field], Array]

SCALARS: dict[Any, type] = {np.dtype(kind): kind for kind in (bool, int, float)}


def collated(
    samples: Sequence[Any], keys: Sequence[Any], fields: Fields, decode: Decode, allocate: Allocate
) -> list[Value] | None:
    """Returns a column for each field, or None if a sample lacks a key or has a value that does not fit."""
    try:
        found = [_parts(list(map(itemgetter(key), samples)), f, decode) for key, f in zip(keys, fields, strict=True)]
    except (LookupError, OverflowError, TypeError, ValueError, DataError):
        return None
    columns: list[Value] = []
    for field, (parts, shapes) in zip(fields, found, strict=True):
        if field.varies:
            columns.append(TensorList(gathered(parts, (int(shapes.prod(axis=1).sum()),), field, allocate), shapes))
        else:
            columns.append(gathered(parts, (len(samples), *field.dims), field, allocate))
    return columns


def _parts(values: list[Any], field: Field, decode: Decode) -> tuple[list[Array], Array]:
    """Returns arrays that hold the values' elements in order, and each value's shape. Raises if one does not fit."""
    kinds, rank = set(map(type, values)), len(field.dims)
    if not rank and (scalars := _scalars(values, kinds, field)) is not None:
        return [scalars], np.empty((len(values), 0), np.int64)
    if kinds == {list} and rank == 1 and field.dtype.kind == "i" and _begin_with_integers(values):
        numbers = array.array("q")  # unlike NumPy, it refuses floats and strings
        for value in values:
            numbers.fromlist(value)
        parts = [np.frombuffer(numbers, np.int64)]
        parts = parts if field.dtype == np.int64 else [narrowed(parts[0], field)]
    else:
        values = parts = _arrays(values, kinds, field, decode)
    if rank == 1:
        shapes = np.fromiter(map(len, values), np.int64, len(values))[:, None]
    else:
        shapes = np.array(list(map(attrgetter("shape"), values)), np.int64)
    if any(dim is not None and (sizes != dim).any() for dim, sizes in zip(field.dims, shapes.T, strict=True)):
        raise ValueError("a value has another shape")
    return parts, shapes


def _scalars(values: list[Any], kinds: set[type], field: Field) -> Array | None:
    if field.dtype != STRING:
        return np.array(values, field.dtype) if kinds <= {SCALARS.get(field.dtype), field.dtype.type} else None
    if kinds == {str}:
        return string_array([value.encode(errors="surrogateescape") for value in values])
    return string_array(values) if kinds == {bytes} else None


def _begin_with_integers(lists: list[list[Any]]) -> bool:
    """A list of bools is not one of integers, though `array` would take it."""
    return set(map(type, map(itemgetter(0), filter(None, lists)))) <= {int}


def _arrays(values: list[Any], kinds: set[type], field: Field, decode: Decode) -> list[Array]:
    kind, wanted = attrgetter("dtype", "ndim"), {(field.dtype, len(field.dims))}
    if field.dtype != STRING:
        arrays = values if kinds == {np.ndarray} else list(map(as_array, values))
        if set(map(kind, arrays)) == wanted:
            return arrays
    arrays = [decode(value, field) for value in values]
    if set(map(kind, arrays)) != wanted:
        raise ValueError("a value has another dtype or rank")
    return arrays
