"""A batch as a reader delivers it, and a transfer: several batches that are loaded and copied together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Self, TypeAlias

import numpy as np

from blobflow.proto.errors import Unsupported
from blobflow.proto.tensors import string_array
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Ragged, TensorList, offsets_of
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey

Bounds: TypeAlias = Sequence[tuple[int, int]]  # each batch's first row, and the row after its last


class Skipped(str):
    """The name of a record that `on_error: skip` left out. `reason` says what was wrong with it."""

    reason: str
    number: int  # identifies the record, since two records may have the same key


def skipped(bad: BadRecord, source: str, number: int) -> Skipped:
    record = Skipped(source)
    record.number = number
    record.reason = bad.reason
    return record


@dataclass(slots=True)
class Rows:
    """Identifies the record behind each row of a batch."""

    ids: Any  # the record numbers, or from a queue the keys
    real: int  # how many rows are records; the rest are padding
    source: Callable[[Any], str]  # the name, for messages, of one of `ids`
    seed_and_epoch: tuple[int, Any] = (0, 0)  # of the rows' RNG key
    first: int | None = None  # for a queue, whose keys may repeat: how many records it delivered before these
    numbered: Callable[[Any], Array] | None = None  # the store's `record_numbers`

    def part(self, first: int, stop: int) -> "Rows":
        """The rows from `first` up to `stop`. Valid only if all rows share one epoch."""
        real, before = max(0, min(self.real, stop) - first), None if self.first is None else self.first + first
        return Rows(self.ids[first:stop], real, self.source, self.seed_and_epoch, before, self.numbered)

    def rng_key(self) -> RngKey:
        return RngKey(*self.seed_and_epoch, self.ids if self.first is None else self.first + np.arange(len(self.ids)))

    def sources(self) -> Array:
        return string_array([self.source(i).encode(errors="surrogateescape") for i in self.ids])

    def numbers(self) -> Array:
        if len(self.ids) and isinstance(self.ids[0], bytes):
            raise Unsupported("the records of a queue with keys have no index", "use their source, which holds the key")
        return np.array(self.numbered(self.ids) if self.numbered else self.ids, np.int64)

    def valid(self) -> Array:
        return np.arange(len(self.ids)) < self.real


@dataclass(slots=True)
class Batch:
    """One batch: a value for each field, and the outputs of the transform that it was loaded with."""

    fields: Sequence[Checked]  # None for a field that only `transform` reads
    transformed: Sequence[Checked] | None  # the outputs of `transform`, or None if it was not applied
    transform: Transform | None
    device: Device
    rows: Rows
    skipped: Sequence[Skipped] = ()


@dataclass(slots=True)
class Transfer:
    """Consecutive batches that one worker parsed and sent to the device together. Each batch is a view of its rows."""

    columns: Sequence[Checked]  # None for a field that only `transform` reads
    fields: Sequence[Field]
    transformed: Sequence[Checked] | None  # the outputs of `transform`, or None if it was not applied
    transform: Transform | None
    device: Device
    bounds: Bounds
    is_batched: bool
    rows: Callable[[int, int], Rows]  # describes a range of rows
    skipped: Sequence[Skipped] = ()  # only a transfer of one batch has any

    def batch(self, index: int) -> Batch:
        (first, stop), batched = self.bounds[index], self.is_batched
        fields = [cut(c, field, first, stop, batched) for c, field in zip(self.columns, self.fields, strict=True)]
        transformed = self.transformed and [cut(column, None, first, stop, batched) for column in self.transformed]
        return Batch(fields, transformed, self.transform, self.device, self.rows(first, stop), self.skipped)

    def is_for(self, device: Device, transform: Transform | None) -> bool:
        """Whether it holds this transform's outputs, on this device."""
        return (
            self.device is device
            and self.transform is transform
            and (transform is None or self.transformed is not None)
        )


class DenseBatches(Ragged):
    """A transfer's column of dense batches that each have their own shape. Only `cut` and `cut_each` look inside."""

    def __init__(self, data: Array, places: dict[tuple[int, int], tuple[slice, list[int]]]) -> None:
        self.data, self._places = data, places

    @classmethod
    def of(cls, data: Array, bounds: Bounds, shapes: Array) -> Checked:
        """Takes the batches' elements in one flat array, and a row of `shapes` for each. One batch stays an array."""
        if len(bounds) == 1:
            return data.reshape(shapes[0].tolist())
        ends = offsets_of(shapes.prod(axis=1)).tolist()
        return cls(data, dict(zip(bounds, zip(map(slice, ends, ends[1:]), shapes.tolist(), strict=True), strict=True)))

    def holding(self, data: Array) -> Self:
        return type(self)(data, self._places)

    def part(self, first: int, stop: int) -> Array:
        elements, shape = self._places[first, stop]
        return self.data[elements].reshape(shape)

    def __len__(self) -> int:
        return max(self._places)[1]

    def _sample(self, i: int) -> Any:
        first, stop = next(bounds for bounds in self._places if i < bounds[1])
        return self.part(first, stop)[i - first]


def batch_bounds(rows: int, size: int) -> list[tuple[int, int]]:
    """The first row of each batch and the row after its last. Zero rows give one empty batch."""
    return [(first, first + size if first + size < rows else rows) for first in range(0, max(1, rows), size)]


def cut(column: Checked, field: Field | None, first: int, stop: int, batched: bool) -> Checked:
    """A view of a column's rows from `first` up to `stop`. Unless `batched`, one record without a batch dimension."""
    if column is None or isinstance(column, LoDTensor):  # a LoDTensor column always holds exactly one batch
        return column
    if isinstance(column, DenseBatches):
        return column.part(first, stop)
    if not isinstance(column, TensorList):
        return column[first:stop] if batched else column[first:stop].reshape(column.shape[1:])
    samples = column.part(first, stop)
    if field is not None and field.lod_level:
        return samples.as_lod(field.lod_level, field.dims[field.lod_level :])
    return samples if batched else samples[0]


def cut_each(column: Checked, field: Field | None, bounds: Bounds, batched: bool) -> list[Checked]:
    """Applies `cut` for each pair of bounds, with no Python call per batch for a dense column."""
    if isinstance(column, TensorList | DenseBatches) and batched and not (field and field.lod_level):
        return list(starmap(column.part, bounds))
    if isinstance(column, Ragged):
        return [cut(column, field, first, stop, batched) for first, stop in bounds]
    if batched:
        return list(map(column.__getitem__, starmap(slice, bounds)))
    return [column[first:stop].reshape(column.shape[1:]) for first, stop in bounds]


def no_rows(field: Field, batched: bool) -> Checked:
    """An empty batch of a field."""
    dims = [dim or 0 for dim in field.dims]
    dtype = np.float32 if field.dtype is None else field.dtype
    if field.lod_level or (field.varies and batched):
        return cut(TensorList(np.empty(0, dtype), np.empty((0, len(dims)), np.int64)), field, 0, 0, True)
    empty: Array = np.empty((0, *(dims if batched else dims[1:])), dtype)
    return empty
