"""Locates rows of arrays, many at a time. Importing this module imports Numba."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.numpy.arrays import Arrays
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.formats.parsing.piece_kernels import ADDRESS, COUNT, ENCODING, RAW, SHAPE, SIZE
from blobflow.readers.formats.parsing.pieces import PieceParser
from blobflow.readers.stores.bytes_kernels import spans_of
from blobflow.readers.stores.store import Ids, RecordIndices
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, TensorList, offsets_of


def _places(parts: Sequence[Arrays], fields: Fields) -> Array | None:
    """The address and stride of each field in each part, if all can be read in place and have rows of one shape."""
    places = np.empty((len(parts), len(fields), 2), np.int64)
    for i, field in enumerate(fields):
        shapes = set()
        for number, part in enumerate(parts):
            values = part.columns[field.name].values if field.name in part.columns else None
            if not isinstance(values, np.ndarray) or values.dtype != field.dtype or values.dtype == STRING:
                return None
            shapes.add(values.shape[1:])
            if len(shapes) > 1 or not values[:1].flags.c_contiguous:
                return None
            places[number, i] = values.ctypes.data, values.strides[0]
    return places


class RowParser(PieceParser[RecordIndices]):
    def __init__(self, format: NamedFormat, fields: Fields, parts: Sequence[Arrays]) -> None:
        super().__init__(fields)
        self._format, self._parts = format, parts
        self._firsts = offsets_of([len(part) for part in parts])
        self._spans: dict[int, Array] = {}  # of the arrays of strings, by their id
        self._places = _places(parts, fields) if len(parts) > 1 else None

    def locate(self, records: RecordIndices, pieces: Array, owners: list[object], first: int, stop: int) -> None:
        ids = records.ids[first:stop]
        if not self._at_once(ids, pieces[first:stop], owners):
            self._one_by_one(ids, pieces, owners, first)

    def _at_once(self, ids: Ids, pieces: Array, owners: list[object]) -> bool:
        if len(self._parts) == 1:
            return self._locate_in(self._parts[0], ids, pieces, owners)
        numbers = self._firsts.searchsorted(ids, "right") - 1
        if self._places is not None:  # the parts differ only in where they are
            fits, places = self._locate_in(self._parts[0], ids, pieces, owners), self._places[numbers]
            pieces[:, :, ADDRESS] = places[..., 0] + (ids - self._firsts[numbers])[:, None] * places[..., 1]
            return fits
        order = numbers.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(ids) else ():
            number, found = numbers[rows[0]], np.empty((len(rows), *pieces.shape[1:]), np.int64)
            if not self._locate_in(self._parts[number], ids[rows] - self._firsts[number], found, owners):
                return False
            pieces[rows] = found
        return True

    def _one_by_one(self, ids: Ids, pieces: Array, owners: list[object], first: int) -> None:
        for row, i in enumerate(ids.tolist(), first):
            number = self._firsts.searchsorted(i, "right") - 1
            self.read_row(self._format, self._parts[number].record, i - self._firsts[number], pieces, owners, row)

    def _locate_in(self, part: Arrays, ids: Ids, pieces: Array, owners: list[object]) -> bool:
        """Fills `pieces` for some rows of one shard. Returns False if a column does not fit its field."""
        return all(
            field.name in part.columns
            and self._column(part.columns[field.name].values, ids, field, pieces[:, i], owners)
            for i, field in enumerate(self.fields)
        )

    def _column(self, values: Array | TensorList, ids: Ids, field: Field, pieces: Array, owners: list[object]) -> bool:
        counts: Any
        if isinstance(values, TensorList):
            data, shapes, starts = values.data, values.shapes[ids], values.offsets[ids]
            counts, converted = values.offsets[ids + 1] - starts, False
        else:
            data, shapes, starts, counts = values, np.array([values.shape[1:]]), ids, math.prod(values.shape[1:])
            if converted := data.dtype != field.dtype or not data[:1].flags.c_contiguous:
                try:
                    data = np.ascontiguousarray(self._format.decode(data[ids], field))
                except DataError:
                    return False
                starts = np.arange(len(ids))
                owners.append(data)
        if data.dtype != field.dtype or shapes.shape[1] != len(field.dims):
            return False
        if any(dim is not None and (shapes[:, axis] != dim).any() for axis, dim in enumerate(field.dims)):
            return False
        if data.dtype == STRING:
            data = spans_of(data) if converted else self._spans_of(data)
            owners.append(data)
        pieces[:, ADDRESS] = starts * data.strides[0] + data.ctypes.data
        pieces[:, SIZE], pieces[:, ENCODING], pieces[:, COUNT] = counts * data.itemsize, RAW, counts
        if field.varies:
            pieces[:, SHAPE : SHAPE + len(field.dims)] = shapes
        return True

    def _spans_of(self, strings: Array) -> Array:
        """Caches `spans_of` for a column of strings. The store owns the array, so it never changes."""
        if id(strings) not in self._spans:
            self._spans.setdefault(id(strings), spans_of(strings))
        return self._spans[id(strings)]
