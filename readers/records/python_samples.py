"""Records that are what a Python object's `__getitem__` returns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.records.base import Allocate, BadRecord, Fields, Parse, Parser
from blobflow.readers.records.entries import column_of
from blobflow.readers.records.named import NamedFormat, narrowed
from blobflow.readers.stores.base import Picks, Store
from blobflow.readers.stores.objects import Objects
from blobflow.readers.stores.plain import as_array, is_text, plain_array
from blobflow.runtime.dims import shapes_conflict
from blobflow.runtime.spec import Field
from blobflow.runtime.values import Array

_PEEKED = 16  # each may take as long as a decode
_UNTYPED = int | float | list | tuple


class PythonSampleFormat(NamedFormat):
    def __init__(self, store: Objects) -> None:
        self._store = store
        self._texts: set[str] = set()
        self._typed: set[str] = set()  # the fields that were seen to hold more than Python's own numbers

    def members(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        return record

    def decode(self, member: Any, field: Field) -> Array:
        try:
            array = plain_array(member)
        except DataError as error:
            raise DataError(f'field "{field.name}": {error.message}', error.hint) from None
        if field.dtype is None or array.dtype == field.dtype:
            return array
        # Python's own numbers, and its empty lists, have no dtype to keep.
        if isinstance(member, _UNTYPED) and (not array.size or field.dtype.kind == "f" and array.dtype != STRING):
            return array.astype(field.dtype)
        return narrowed(array, field)

    def peeked(self, store: Store) -> Iterable[int]:
        spread: list[int] = np.linspace(0, len(store) - 1, min(len(store), _PEEKED)).astype(int).tolist()
        return sorted({*range(min(len(store), _PEEKED // 2)), *spread})

    def described(self, key: str, member: Any) -> Field:
        field = super().described(key, member)
        if field.dtype == STRING and is_text(as_array(member)):
            self._texts.add(key)
        if not isinstance(member, _UNTYPED):
            self._typed.add(key)
        size = len(member) if isinstance(member, bytes | str) else as_array(member).nbytes
        self._store.record_bytes = max(self._store.record_bytes, size)
        is_picture = hasattr(member, "getbands")  # a PIL image
        return replace(field, layout="HWC"[: len(field.dims)]) if is_picture else field

    def merged(self, seen: list[Field]) -> Field:
        field = super().merged(seen)
        fractions = any(other.dtype == np.float64 and 0 not in other.dims for other in seen)
        if fractions and field.dtype.kind in "if" and field.name not in self._typed:  # as in [1, 2.5]
            return super().merged([replace(other, dtype=np.dtype(np.float64)) for other in seen])
        return field

    def is_text(self, field: Field) -> bool:
        return field.name in self._texts

    def parser(self, fields: Fields) -> Parser:
        return PythonSampleParser(self, fields, self._store)


class PythonSampleParser(Parser):
    def __init__(self, format: PythonSampleFormat, fields: Fields, store: Objects) -> None:
        super().__init__(fields)
        self._format, self._store = format, store

    def begin(self, records: Picks, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        rows: list[list[Array]] = []
        with self._store.turn:
            try:
                for i in records.ids.tolist():
                    rows.append(self._read(self._store.fetch(i)))
            except DataError as error:
                raise BadRecord(len(rows), error) from None
        columns = [column_of(field, [row[i] for row in rows], allocate) for i, field in enumerate(self.fields)]
        return Parse(columns, lambda first, stop: None)

    def _read(self, sample: Mapping[str, Any]) -> list[Array]:
        """Copies, since a data set may fill the same buffer for its next sample."""
        arrays = []
        for field in self.fields:
            value = sample.get(field.name)
            kind = type(value)
            if kind is np.ndarray or kind is int or isinstance(value, np.number):
                array = np.array(value)
            elif field.name in sample:
                array = self._format.decode(value, field).copy()
            else:
                break
            if array.dtype != field.dtype or kind in (np.ndarray, int) and array.dtype == STRING:
                break
            if array.shape != field.dims and shapes_conflict(array.shape, field.dims):
                break
            arrays.append(array)
        else:
            return arrays
        return [array.copy() for array in self._format.read(sample, self.fields)]
