"""Records that are what a Python object's `__getitem__` returns."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, named
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.objects.queue_entries import column_of
from blobflow.readers.formats.objects.store import Objects, flattened
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat, narrowed
from blobflow.readers.stores.store import RecordIndices, Store
from blobflow.runtime.ir.dims import shapes_conflict
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.coercion import as_array, blob_array, exact_cast, is_text
from blobflow.runtime.threads.waiting import check_cancelled
from blobflow.runtime.transforms.sample_context import BadRecord

_PEEKED = 16  # each may take as long as a decode
_SCALARS: dict[Any, type] = {np.dtype(kind): kind for kind in (bool, int, float)}
_UNTYPED = (int, float, list, tuple)
# Where a field's rows go, the field, and the Python type that can go there unchecked.
_Slot: TypeAlias = tuple[Any, Field, type | None]


class PythonSampleFormat(NamedFormat):
    def __init__(self, store: Objects) -> None:
        self._store = store
        self._texts: set[str] = set()
        self._typed: set[str] = set()  # the fields that were seen to hold more than Python's own numbers

    def decode(self, member: Any, field: Field) -> Array:
        try:
            array = blob_array(member)
            if field.dtype is None or array.dtype == field.dtype:
                return array
            # Python's own numbers, and its empty lists, have no dtype to keep.
            if isinstance(member, _UNTYPED) and not array.size:
                return array.astype(field.dtype)
            if isinstance(member, _UNTYPED) and field.dtype.kind == "f" and array.dtype != STRING:
                # A narrow float that no sample had is a declared one, which asks for rounding.
                rounds = field.dtype != np.float64 and field.name not in self._typed
                return exact_cast(array.astype(np.float64) if rounds else array, field.dtype)
        except DataError as error:
            raise named(error, f'field "{field.name}"') from None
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

    def parser(self, fields: Fields) -> Parser[RecordIndices]:
        return PythonSampleParser(self, fields, self._store)


class PythonSampleParser(Parser[RecordIndices]):
    """Each value is copied before the next sample is fetched, since a data set may fill the same buffer again."""

    def __init__(self, format: PythonSampleFormat, fields: Fields, store: Objects) -> None:
        super().__init__(fields)
        self._format, self._store = format, store
        self._names = [field.name for field in fields]
        numbers = [re.fullmatch(r"field(0|[1-9][0-9]{0,5})", name) for name in self._names]
        self._positions = [int(number[1]) for number in numbers if number] if all(numbers) else None

    def begin(self, records: RecordIndices, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        fetch, count, row = self._store.fetch, len(records), 0
        slots: list[_Slot] = []
        with self._store.lock:
            try:
                for row, i in enumerate(records.ids.tolist()):
                    if not row % 8:
                        check_cancelled()
                    sample = fetch(i)
                    if slots and self._copy(sample, row, slots):
                        continue
                    arrays = self._format.read(flattened(sample), self.fields)
                    # Only now has a sample shown the declared sizes to be real.
                    slots = slots or [_slot(f, a, count, allocate) for f, a in zip(self.fields, arrays, strict=True)]
                    for (column, _, _), array in zip(slots, arrays, strict=True):
                        column[row] = array.copy() if type(column) is list else array
            except DataError as error:
                raise BadRecord(row, error) from None
        slots = slots or [([], field, None) for field in self.fields]
        columns = [column_of(field, rows, allocate) if type(rows) is list else rows for rows, field, _ in slots]
        return Parse(columns, lambda first, stop: None)

    def _copy(self, sample: Any, row: int, slots: list[_Slot]) -> bool:
        """Copies a flat dict or tuple whose values fit their fields into one row. Returns False for any other."""
        keys = self._names if type(sample) is dict else self._positions if type(sample) is tuple else None
        if keys is None:
            return False
        try:
            for key, (column, field, scalar) in zip(keys, slots, strict=True):
                value = sample[key]
                kind = type(value)
                if kind is not scalar:
                    value = value if kind is np.ndarray else as_array(value)
                    if value.dtype != field.dtype or value.dtype.hasobject:
                        value = self._format.decode(sample[key], field)
                        if value.dtype != field.dtype:
                            return False
                    if value.shape != field.dims and shapes_conflict(value.shape, field.dims):
                        return False
                    if type(column) is list:
                        value = value.copy()
                column[row] = value
        except (LookupError, OverflowError, DataError):
            return False
        return True


def _slot(field: Field, first: Array, count: int, allocate: Allocate) -> _Slot:
    """Allocates a field's column. Strings and ragged rows get a list, which is joined at the end."""
    if field.varies or field.dtype == STRING:
        return [None] * count, field, None
    return allocate((count, *first.shape), field.dtype), field, None if field.dims else _SCALARS.get(field.dtype)
