"""Records that are a serialized TensorProtos: a tensor per field."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from google.protobuf import unknown_fields
from google.protobuf.message import DecodeError

from blobflow.proto import CaffeDatum, TensorProtos
from blobflow.proto.errors import DataError
from blobflow.proto.tensors import DATA_TYPES, STRING, from_array, to_array
from blobflow.readers.records.base import (
    Allocate,
    BadRecord,
    Fields,
    Parse,
    Parser,
    RecordFormat,
    check_fields,
    completed,
)
from blobflow.readers.records.notes import Description
from blobflow.readers.stores.base import Ranges, listed
from blobflow.runtime.spec import Field
from blobflow.runtime.values import Array, TensorList, Value

_NONE, _NO_OFFSETS, _NO_SHAPES = (np.empty((0,) * rank, np.int64) for rank in (1, 2, 3))
_SMALL_BYTES = 1 << 24


def encode(*arrays: Array) -> bytes:
    return TensorProtos(protos=[from_array(np.asarray(array)) for array in arrays]).SerializeToString()


def decode(record: bytes) -> tuple[Fields, list[Array]]:
    """A record by the protobuf library, which is the fast parser's reference."""
    try:
        tensors = TensorProtos.FromString(record).protos
    except DecodeError:
        tensors = None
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
    try:
        datum = CaffeDatum.FromString(record)
    except DecodeError:
        return False
    return bool(datum.data or datum.float_data) and not len(unknown_fields.UnknownFieldSet(datum))


class TensorProtosFormat(RecordFormat):
    """A database from `bf.Writer` has a `description`, which stands in for what a declaration leaves out."""

    def __init__(self, description: Description | None = None, has_checksums: bool = False) -> None:
        self.description, self.has_checksums = description, has_checksums
        self.classes = description.classes if description else ()

    def fields_for(self, declared: Fields | None, record: bytes) -> Fields:
        if self.description:
            declared = completed(declared or self.description.fields, self.description.fields)
        return super().fields_for(declared, record)

    def is_text(self, field: Field) -> bool:
        return self.description is not None and field.name in self.description.texts

    def describe(self, record: bytes) -> Fields:
        return self.decode(record)[0]

    def decode(self, record: bytes) -> tuple[Fields, list[Array]]:
        fields, arrays = decode(record)
        if self.description and len(fields) == len(stored := self.description.fields):
            fields = tuple(replace(field, name=named.name) for field, named in zip(fields, stored, strict=True))
        return fields, arrays

    def parser(self, fields: Fields) -> Parser:
        stored = [field.name for field in self.description.fields] if self.description else []
        if any(field.name in stored and field.name != name for field, name in zip(fields, stored, strict=False)):
            raise DataError(
                f"the fields are declared as {listed([field.name for field in fields])}, "
                f"but the records hold {listed(stored)}, in that order",
                "a declaration lists every tensor of a record, in order",
            )
        return TensorProtosParser(fields)


class TensorProtosParser(Parser):
    def __init__(self, fields: Fields) -> None:
        from blobflow.readers.records import tensor_protos_kernels as kernels
        from blobflow.readers.stores.bytes_kernels import SPAN, strings_at

        super().__init__(fields)
        self._parse, self._strings_at = kernels.parse, strings_at
        self._rank = max(len(field.dims) for field in fields)
        self._stored = [SPAN if field.dtype == STRING else field.dtype for field in fields]
        self._strings = [i for i, field in enumerate(fields) if field.dtype == STRING]
        self._varying = [i for i, field in enumerate(fields) if field.varies]
        self._slots = {column: slot for slot, column in enumerate(self._varying)}
        self._table = np.zeros((len(fields), kernels.FIRST_DIM + self._rank), np.int64)
        for i, field in enumerate(fields):
            head = [DATA_TYPES[field.dtype], self._stored[i].itemsize, len(field.dims), self._slots.get(i, -1)]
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
        columns: list[Value] = list(buffers)

        def finish() -> None:
            for i in self._strings:
                columns[i] = self._strings_at(buffers[i])
            for slot, i in enumerate(self._varying):
                columns[i] = TensorList(columns[i], shapes[slot, :, : len(self.fields[i].dims)])

        return Parse(columns, partial(self._run, records, tables), finish, places)

    def _run(self, records: Ranges, tables: tuple[Array, Array, Array, Array], first: int, stop: int) -> None:
        rewritten = -1
        while (first := self._parse(records.addresses, records.sizes, self._table, *tables, first, stop)) < stop:
            # Protobuf says what is wrong, or reads an unusual form, which is then parsed in its plain one.
            try:
                found, arrays = decode(records[first])
                check_fields(found, self.fields)
                if first == rewritten:
                    raise DataError("the record has a dimension past 2**31, or changed while it was being read")
            except DataError as error:
                raise BadRecord(first, error) from None
            records.replace(first, encode(*arrays))
            rewritten = first
