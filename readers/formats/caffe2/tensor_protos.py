"""Records that are a serialized TensorProtos: a tensor per field."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from google.protobuf import unknown_fields

from blobflow.proto import CaffeDatum, TensorProtos
from blobflow.proto.errors import DataError, counted
from blobflow.proto.tensors import DATA_TYPES, STRING, from_array, to_array
from blobflow.readers.formats.caffe2.description import Description
from blobflow.readers.formats.caffe2.open_fields import OpenField, are_open, fitted, spelled_out
from blobflow.readers.formats.parsing.base import (
    PEEKED,
    Allocate,
    Fields,
    Parse,
    Parser,
    RecordFormat,
    check_fields,
    completed,
    parsed_or_empty,
)
from blobflow.readers.stores.store import Ranges, Store, picked
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, TensorList
from blobflow.runtime.transforms.sample_context import BadRecord

_NONE, _NO_OFFSETS, _NO_SHAPES = (np.empty((0,) * rank, np.int64) for rank in (1, 2, 3))
_SMALL_BYTES = 1 << 24


def encode(*arrays: Array) -> bytes:
    return TensorProtos(protos=[from_array(np.asarray(array)) for array in arrays]).SerializeToString()


def decode(record: bytes) -> tuple[Fields, list[Array]]:
    """Decodes a record with the protobuf library, which is the reference for the kernel."""
    tensors = parsed_or_empty(TensorProtos, record).protos
    if not tensors:
        if is_datum(record):
            raise DataError("the record is a Caffe Datum, not a TensorProtos")
        raise DataError(f"the record's {len(record)} bytes are not a TensorProtos")
    arrays = []
    for i, tensor in enumerate(tensors):
        try:
            arrays.append(to_array(tensor))
        except DataError as error:
            raise DataError(f"tensor {i} of the record: {error.message}") from None
    names = [tensor.name for tensor in tensors]
    if not all(name and isinstance(name, str) for name in names) or len(set(names)) < len(names):
        names = [f"field{i}" for i in range(len(names))]
    return tuple(Field(name, array.dtype, array.shape) for name, array in zip(names, arrays, strict=True)), arrays


def is_datum(record: bytes) -> bool:
    datum = parsed_or_empty(CaffeDatum, record)
    return bool(datum.data or datum.float_data) and not len(unknown_fields.UnknownFieldSet(datum))


def holds_messages(store: Store) -> type[TensorProtos | CaffeDatum] | None:
    """The type of the first record that is a sound TensorProtos or a Datum. None if none of the first ones is."""
    for i in range(min(len(store), PEEKED)):
        record = store.value(i)
        try:
            decode(record)
        except DataError:
            if is_datum(record):
                return CaffeDatum
        else:
            return TensorProtos
    return None


class TensorProtosFormat(RecordFormat):
    """A database from `bf.Writer` has a `description`, which stands in for what a declaration leaves out.

    Its fields can be picked by name. A declaration that lists as many fields as a record has, with none of those names
    out of its place, goes by position and may rename them, as for any other database.
    """

    title = "TensorProtos"
    message = TensorProtos

    def __init__(self, description: Description | None = None, has_checksums: bool = False) -> None:
        self.description, self.has_checksums = description, has_checksums
        self.classes = description.classes if description else ()

    @property
    def has_schema(self) -> bool:
        return self.description is not None

    def fields_for(self, declared: Fields | None, record: bytes) -> Fields:
        if are_open(declared):
            return fitted(declared, self.describe(spelled_out(record, declared)))
        if not self.description:
            return super().fields_for(declared, record)
        fields = completed(declared or self.description.fields, self.description.fields)
        found = self.describe(record)
        check_fields(_picked(found, self._positions(fields), len(self.description.fields)), fields)
        return completed(fields, found)

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        self.check_names(store, declared or (), skip)
        return super().fields_in(store, declared, skip, verify)

    def check_names(self, store: Store, fields: Fields, skip: bool) -> None:
        self._positions(fields, store.name)

    def _positions(self, fields: Fields, source: str = "the database") -> list[int] | None:
        """Each field's place among a record's tensors. None if they go by position. Raises NoSuchField."""
        if not (self.description and fields):
            return None
        stored = {field.name: i for i, field in enumerate(self.description.fields)}
        if len(fields) == len(stored) and all(stored.get(field.name, i) == i for i, field in enumerate(fields)):
            return None
        return [stored[name] for name in picked(source, stored, [field.name for field in fields])]

    def is_text(self, field: Field) -> bool:
        return self.description is not None and field.name in self.description.texts

    def describe(self, record: bytes) -> Fields:
        return self.decode(record)[0]

    def decoded(self, record: bytes, wanted: Sequence[str]) -> dict[str, Array]:
        return {field.name: array for field, array in zip(*self.decode(record), strict=True)}

    def decode(self, record: bytes) -> tuple[Fields, list[Array]]:
        fields, arrays = decode(record)
        if self.description and len(fields) == len(stored := self.description.fields):
            fields = tuple(replace(field, name=named.name) for field, named in zip(fields, stored, strict=True))
        return fields, arrays

    def parser(self, fields: Fields) -> Parser[Ranges]:
        return TensorProtosParser(
            fields, self._positions(fields), len(self.description.fields if self.description else ())
        )


def _picked(found: Fields, positions: Sequence[int] | None, tensors: int) -> Fields:
    """Returns a record's fields at `positions`, or all if that is None. The record must have `tensors` fields."""
    if positions is None:
        return found
    if len(found) != tensors:
        raise DataError(f"the record has {counted(len(found), 'field')}, but the database has {tensors}")
    return tuple(found[i] for i in positions)


class TensorProtosParser(Parser[Ranges]):
    """The fields are a record's tensors in order, or else those at `positions` among its `tensors` tensors."""

    def __init__(self, fields: Fields, positions: Sequence[int] | None = None, tensors: int = 0) -> None:
        from blobflow.readers.formats.caffe2 import tensor_protos_kernels as kernels
        from blobflow.readers.stores.bytes_kernels import SPAN, strings_at

        super().__init__(fields)
        self._parse, self._strings_at = kernels.parse, strings_at
        self._positions, self._columns = positions, np.full(tensors or len(fields), -1)
        self._columns[slice(None) if positions is None else positions] = np.arange(len(fields))
        self._rank = max(len(field.dims) for field in fields)
        self._stored = [SPAN if field.dtype == STRING else field.dtype for field in fields]
        self._strings = [i for i, field in enumerate(fields) if field.dtype == STRING]
        self._varying = [i for i, field in enumerate(fields) if field.varies]
        self._slots = {column: slot for slot, column in enumerate(self._varying)}
        self._table = np.zeros((len(fields), kernels.FIRST_DIM + self._rank), np.int64)
        for i, field in enumerate(fields):
            head = [DATA_TYPES[field.dtype], self._stored[i].itemsize, len(field.dims), self._slots.get(i, -1)]
            head += [1, field.optional] if isinstance(field, OpenField) else [0, 0]
            self._table[i, : len(head) + len(field.dims)] = head + [-1 if dim is None else dim for dim in field.dims]
        self._least_bytes = sum(math.prod(filter(None, f.dims)) for f in fields if not f.varies and 0 not in f.dims)

    def begin(self, records: Ranges, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        rows = len(records)
        shapes, offsets = _NO_SHAPES, _NO_OFFSETS
        # Nothing large is allocated on a size that is only claimed.
        if self._varying or _SMALL_BYTES < self._least_bytes * rows > records.sizes.sum():
            shapes = np.ones((len(self._varying), rows, self._rank), np.int64)
            offsets = np.zeros((len(self._varying), rows + 1), np.int64)
            self._run(records, (shapes, offsets, _NONE, _NONE), 0, rows)
            np.cumsum(shapes.prod(axis=2), axis=1, out=offsets[:, 1:])
        buffers = []
        for i, (field, dtype) in enumerate(zip(self.fields, self._stored, strict=True)):
            shape: Any = (int(offsets[self._slots[i], -1]),) if i in self._slots else (rows, *field.dims)
            buffers.append(np.empty(shape, dtype) if field.dtype == STRING else allocate(shape, dtype))
        places = {i: np.empty(rows, np.int64) for i in in_place}
        tables = (
            shapes,
            offsets,
            np.array([buffer.ctypes.data for buffer in buffers], np.int64),
            np.array([places[i].ctypes.data if i in places else 0 for i in range(len(buffers))], np.int64),
        )
        columns: list[Checked] = list(buffers)

        def finish() -> None:
            for i in self._strings:
                columns[i] = self._strings_at(buffers[i])
            for slot, i in enumerate(self._varying):
                columns[i] = TensorList(columns[i], shapes[slot, :, : len(self.fields[i].dims)])

        return Parse(columns, partial(self._run, records, tables), finish, places)

    def _run(self, records: Ranges, tables: tuple[Array, Array, Array, Array], first: int, stop: int) -> None:
        rewritten = -1
        while (
            first := self._parse(records.addresses, records.sizes, self._columns, self._table, *tables, first, stop)
        ) < stop:
            # Protobuf says what is wrong, or reads an unusual form, which is then parsed in its plain one.
            try:
                found, arrays = decode(spelled_out(records[first], self.fields))
                check_fields(_picked(found, self._positions, len(self._columns)), self.fields)
                if first == rewritten:
                    raise DataError("the record has a dimension past 2**31, or changed while it was being read")
            except DataError as error:
                raise BadRecord(first, error) from None
            records.replace(first, encode(*arrays))
            rewritten = first
