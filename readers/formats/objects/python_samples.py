"""Records that are what a Python object's `__getitem__` returns."""

import copy
import itertools
import re
from array import array as typed_array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Self, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, named
from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.objects.queue_entries import column_of, gathered
from blobflow.readers.formats.objects.store import Objects, flattened
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat, narrowed
from blobflow.readers.processes.pool import name_row, results_by_row
from blobflow.readers.processes.worker import WHOLE_REQUEST, JobContext
from blobflow.readers.stores.store import RecordIndices, Store
from blobflow.runtime.ir.dims import shapes_conflict
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, TensorList, Value
from blobflow.runtime.memory.coercion import as_array, blob_array, exact_cast, is_text
from blobflow.runtime.threads.waiting import check_cancelled
from blobflow.runtime.transforms.sample_context import BadRecord

_PEEKED = 16  # each may take as long as a decode
_UNTYPED = (int, float, list, tuple)
# Where a field's rows go, the field, and the Python type that can go there unchecked.
_Slot: TypeAlias = tuple[Any, Field, type | None]
Decode: TypeAlias = Callable[[Any, Field], Array]

SCALARS: dict[Any, type] = {np.dtype(kind): kind for kind in (bool, int, float)}


class PythonSampleFormat(NamedFormat):
    def __init__(self, store: Objects) -> None:
        self._store = store
        self._texts: set[str] = set()
        self._typed: set[str] = set()  # the fields that were seen to hold more than Python's own numbers
        self.parse_job = store.pool.add(self._parse_in_worker) if store.pool else 0

    def reading(self, store: Objects) -> Self:
        """Returns this format, with what it has learnt of the fields, for more samples of the same kind."""
        format = copy.copy(self)
        format._store = store
        return format

    def _parse_in_worker(self, request: tuple[Fields, RecordIndices], context: JobContext) -> list[Value]:
        fields, records = request
        return PythonSampleParser(self, fields, self._store).columns(records, context.allocate, context)

    def decode(self, member: Any, field: Field) -> Array:
        try:
            array = shaped_if_empty(blob_array(member), field)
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

    def alike(self, seen: list[Field]) -> list[Field]:
        """An empty list has the rank of the other samples, as when an image has no boxes."""
        dims = next((field.dims for field in seen if field.dims != (0,)), ())
        return [replace(field, dims=(0, *dims[1:])) if dims and field.dims == (0,) else field for field in seen]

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
        if self._store.pool and len(records):
            return Parse(self._parse_in_pool(records, allocate))
        held = self._store.held(records.ids.tolist())
        keys = self._keys_of(type(held[0])) if held and len(set(map(type, held))) == 1 else None
        columns = collated(held, keys, self.fields, self._format.decode, allocate) if keys else None
        return Parse(columns or self.columns(records, allocate, JobContext()))

    def _keys_of(self, kind: type) -> Sequence[Any] | None:
        """Where a flat sample of this type has each field's value."""
        return self._names if kind is dict else self._positions if kind is tuple else None

    def _parse_in_pool(self, records: RecordIndices, allocate: Allocate) -> list[Value]:
        """Shares the records among the processes. A call of `__getitems__` always gets a whole batch."""
        store, pool = self._store, self._store.pool
        assert pool and records.seeds
        unit = records.batch_size if store.fetches_batches else 1
        step = unit * -(-len(records) // (unit * max(1, pool.count)))
        tasks = {}
        for first in range(0, len(records), step):
            rows = slice(first, first + step)
            part = RecordIndices(records.ids[rows], records.sizes[rows], records.seeds[rows], records.batch_size)
            name_of = partial(name_row, store.name, part.ids)
            tasks[first] = pool.submit(self._format.parse_job, (self.fields, part), name_of)
        parts = results_by_row(tasks)
        return [_joined(pieces, allocate) for pieces in zip(*parts, strict=True)]

    def _samples(self, records: RecordIndices, context: JobContext) -> Iterator[Iterable[Any]]:
        """Yields the samples in runs, each of which fetches a sample only when it is asked for."""
        store, ids = self._store, records.ids.tolist()
        seeds: list[Any] = records.seeds or [None] * len(ids)
        step = records.batch_size if store.fetches_batches else 8
        for first in range(0, len(ids), step):
            check_cancelled()
            if store.fetches_batches:
                context.begin(WHOLE_REQUEST, seeds[first])
                if samples := store.fetch_batch(ids[first : first + step]):
                    yield samples
                    continue
            if not records.seeds:
                yield map(store.fetch, ids[first : first + step])
                continue
            for row in range(first, min(first + step, len(ids))):
                context.begin(row, seeds[row])
                yield [store.fetch(ids[row])]

    def columns(self, records: RecordIndices, allocate: Allocate, context: JobContext) -> list[Value]:
        """Fetches the records in this process, and returns a column for each field. Raises BadRecord."""
        samples, count, row = itertools.chain.from_iterable(self._samples(records, context)), len(records), 0
        slots: list[_Slot] = []
        keyed: dict[type, list[tuple[Any, ...]]] = {}  # for each type of flat sample: the slots, each with its key
        with self._store.lock:
            try:
                for sample in samples:
                    if not (type(sample) in keyed and self._copy(sample, row, keyed[type(sample)])):
                        arrays = self._format.read(flattened(sample), self.fields)
                        if not slots:  # only now has a sample shown the declared sizes to be real
                            slots = [_slot(f, a, count, allocate) for f, a in zip(self.fields, arrays, strict=True)]
                            keyed = self._keyed(slots)
                        for (column, _, _), array in zip(slots, arrays, strict=True):
                            column[row] = array.copy() if type(column) is list else array
                    row += 1
            except DataError as error:
                raise BadRecord(row, error) from None
        slots = slots or [([], field, None) for field in self.fields]
        return [column_of(field, rows, allocate) if type(rows) is list else rows for rows, field, _ in slots]

    def _keyed(self, slots: list[_Slot]) -> dict[type, list[tuple[Any, ...]]]:
        found = {kind: keys for kind in (dict, tuple) if (keys := self._keys_of(kind))}
        return {kind: [(key, *slot) for key, slot in zip(keys, slots, strict=True)] for kind, keys in found.items()}

    def _copy(self, sample: Any, row: int, slots: list[tuple[Any, ...]]) -> bool:
        """Copies a flat dict or tuple whose values fit their fields into one row. Returns False for any other."""
        try:
            for key, column, field, scalar in slots:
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


def shaped_if_empty(array: Array, field: Field) -> Array:
    """Gives an empty list, which has one dimension, the rank of a field whose rows vary in number."""
    if array.shape == (0,) and len(field.dims) > 1 and not field.dims[0]:
        return array.reshape([dim or 0 for dim in field.dims])
    return array


def _joined(pieces: Sequence[Checked], allocate: Allocate) -> Checked:
    """Copies the parts of a column out of shared memory, into memory from `allocate`, which for a GPU is pinned."""
    first = pieces[0]
    if isinstance(first, TensorList):
        shapes = np.concatenate([piece.shapes for piece in pieces])
        return TensorList(_joined([piece.data for piece in pieces], allocate), shapes)
    shape = (sum(map(len, pieces)), *first.shape[1:])
    return np.concatenate(pieces, out=None if first.dtype == STRING else allocate(shape, first.dtype))


def _slot(field: Field, first: Array, count: int, allocate: Allocate) -> _Slot:
    """Allocates a field's column. Strings and ragged rows get a list, which is joined at the end."""
    if field.varies or field.dtype == STRING:
        return [None] * count, field, None
    return allocate((count, *first.shape), field.dtype), field, None if field.dims else SCALARS.get(field.dtype)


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
        numbers = typed_array("q")  # unlike NumPy, it refuses floats and strings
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
