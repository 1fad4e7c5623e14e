"""Records that are a queue's entries: a blob per field, with nothing to parse."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser, RecordFormat, check_fields
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, Handle, LoDTensor, TensorList
from blobflow.runtime.transforms.sample_context import BadRecord


def _field_of(blob: Checked, name: str) -> Field:
    if isinstance(blob, bytes):
        return Field(name, STRING, ())
    if isinstance(blob, LoDTensor):
        return Field(name, blob.dtype, (None,) * len(blob.lod) + blob.data.shape[1:], lod_level=len(blob.lod))
    if isinstance(blob, Handle | TensorList):
        raise DataError(f'field "{name}" is a {type(blob).__name__}, which a reader cannot batch')
    return Field(name, blob.dtype, blob.shape)


class EntryFormat(RecordFormat):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def describe(self, record: Sequence[Checked]) -> Fields:
        return tuple(map(_field_of, record, self._names))

    def parser(self, fields: Fields) -> Parser[Sequence[Sequence[Checked]]]:
        return EntryParser(fields)


class EntryParser(Parser[Sequence[Sequence[Checked]]]):
    def begin(self, records: Sequence[Sequence[Checked]], allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        checked, blobs = set(), list(zip(*records, strict=True))
        for row, entry in enumerate(records[:1] if all(map(_are_alike, blobs)) else records):
            # Most entries are alike, so only the first of each kind is looked at closely.
            kind = tuple(
                [
                    (blob.shape, blob.dtype) if type(blob) is np.ndarray else type(blob) is bytes or row + 2
                    for blob in entry
                ]
            )
            if kind not in checked:
                checked.add(kind)
                try:
                    self._check(entry)
                except DataError as error:
                    raise BadRecord(row, error) from None
        columns = [self._column(field, column, allocate) for field, column in zip(self.fields, blobs, strict=True)]
        return Parse(columns)

    def _check(self, entry: Sequence[Checked]) -> None:
        found = [_field_of(blob, f"field{i}") for i, blob in enumerate(entry)]
        check_fields(found, self.fields)
        for actual, field in zip(found, self.fields, strict=True):
            if actual.lod_level not in (0, field.lod_level):
                raise DataError(f'field "{field.name}" has lod_level {actual.lod_level}, not {field.lod_level}')

    def _column(self, field: Field, blobs: Sequence[Checked], allocate: Allocate) -> Checked:
        kinds = set(map(type, blobs))
        if kinds == {np.ndarray}:
            return column_of(field, list(blobs), allocate)
        if kinds == {bytes} and not field.dims:
            return string_array(blobs)
        samples = [blob if type(blob) is np.ndarray else _on_host(blob) for blob in blobs]
        if any(isinstance(sample, LoDTensor) for sample in samples):
            parts = [s if isinstance(s, LoDTensor) else TensorList.of([s]).as_lod(field.lod_level) for s in samples]
            joined = LoDTensor.join(parts)
            return joined.holding(gathered([joined.data], joined.data.shape, field, allocate))
        return column_of(field, samples, allocate)


def _are_alike(blobs: Sequence[Checked]) -> bool:
    """Whether a field's blobs all have one type, dtype and shape, so that checking the first is enough."""
    kinds = set(map(type, blobs))
    return kinds == {bytes} or (kinds == {np.ndarray} and len(set(map(attrgetter("shape", "dtype"), blobs))) == 1)


def column_of(field: Field, samples: list[Array], allocate: Allocate) -> Checked:
    """Stacks samples that fit the field into a column, which is ragged if the field varies."""
    if not field.varies:
        return gathered(samples, (len(samples), *field.dims), field, allocate)
    shapes = np.array([sample.shape for sample in samples], np.int64).reshape(len(samples), len(field.dims))
    return TensorList(gathered(samples, (sum(sample.size for sample in samples),), field, allocate), shapes)


def _on_host(blob: Checked) -> Checked:
    return string_array([blob]).reshape(()) if isinstance(blob, bytes) else move(blob, CPU)


def gathered(samples: list[Array], shape: Any, field: Field, allocate: Allocate) -> Array:
    """Copies the elements of arrays of one rank, in order, into a new array of this shape."""
    column = np.empty(shape, STRING) if field.dtype == STRING else allocate(shape, field.dtype)
    if samples:
        np.concatenate(samples, axis=0 if samples[0].ndim == 1 else None, out=column.reshape(-1))
    return column
