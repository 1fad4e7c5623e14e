"""A batch as a reader delivers it, and the transfers in which several travel together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, Unsupported
from blobflow.proto.tensors import string_array
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, LoDTensor, Ragged, TensorList, Value
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey


class Skipped(str):
    """The source of a record that was left out, with the `reason`."""

    reason: str
    number: int  # two records may have one key


def named(error: DataError, source: str) -> DataError:
    return DataError(f"{source}: {error.message}", error.hint)


def skipped(bad: BadRecord, source: str, number: int) -> Skipped:
    record = Skipped(source)
    record.number = number
    record.reason = bad.reason
    return record


@dataclass(slots=True)
class Rows:
    """Which records a batch holds."""

    ids: Any  # their numbers; from a queue, their keys
    real: int  # the rows after these are padding
    source: Callable[[Any], str]  # names one of `ids`
    draw: tuple[int, Any] = (0, 0)  # the seed and the epoch that per-record random numbers follow from
    first: int | None = None  # from a queue, whose keys may repeat: how many records came before

    def part(self, first: int, stop: int) -> "Rows":
        """Some of the rows, if they all have one epoch."""
        real, before = max(0, min(self.real, stop) - first), None if self.first is None else self.first + first
        return Rows(self.ids[first:stop], real, self.source, self.draw, before)

    def draws(self) -> RngKey:
        return RngKey(*self.draw, self.ids if self.first is None else self.first + np.arange(len(self.ids)))

    def sources(self) -> Array:
        return string_array([self.source(i).encode(errors="surrogateescape") for i in self.ids])

    def numbers(self) -> Array:
        if len(self.ids) and isinstance(self.ids[0], bytes):
            raise Unsupported("the records of a queue with keys have no index", "use their source, which holds the key")
        return np.array(self.ids, np.int64)

    def valid(self) -> Array:
        return np.arange(len(self.ids)) < self.real


@dataclass(slots=True)
class Batch:
    fields: Sequence[Value]  # None for one that only `transform` needs
    transformed: Sequence[Value] | None  # the outputs of `transform`
    transform: Transform | None
    device: Device
    rows: Rows
    skipped: Sequence[Skipped] = ()


@dataclass(slots=True)
class Transfer:
    """Consecutive batches in whole columns, as one job has parsed them and sent them to the device."""

    columns: Sequence[Value]  # None for one that only `transform` needs
    fields: Sequence[Field]
    transformed: Sequence[Value] | None  # the outputs of `transform`
    transform: Transform | None
    device: Device
    bounds: Sequence[tuple[int, int]]  # the rows of each batch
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


def batch_bounds(rows: int, size: int) -> list[tuple[int, int]]:
    """The first row of each batch and the one after its last. No rows are one empty batch."""
    return [(first, first + size if first + size < rows else rows) for first in range(0, max(1, rows), size)]


def cut(column: Value, field: Field | None, first: int, stop: int, batched: bool) -> Value:
    """Some records of a column, without a copy. Unbatched, it is one record in its own shape."""
    if column is None or isinstance(column, LoDTensor):  # the latter is only ever a whole batch
        return column
    if not isinstance(column, TensorList):
        return column[first:stop] if batched else column[first:stop].reshape(column.shape[1:])
    samples = column.part(first, stop)
    if field is not None and field.lod_level:
        return samples.as_lod(field.lod_level, field.dims[field.lod_level :])
    return samples if batched else samples[0]


def cut_each(column: Value, field: Field | None, bounds: Sequence[tuple[int, int]], batched: bool) -> list[Value]:
    """`cut`, for each of the bounds."""
    if isinstance(column, TensorList) and batched and not (field and field.lod_level):
        return [column.part(first, stop) for first, stop in bounds]
    if isinstance(column, Ragged):
        return [cut(column, field, first, stop, batched) for first, stop in bounds]
    if batched:
        return list(map(column.__getitem__, starmap(slice, bounds)))
    return [column[first:stop].reshape(column.shape[1:]) for first, stop in bounds]


def no_rows(field: Field, batched: bool) -> Value:
    dims = [dim or 0 for dim in field.dims]
    dtype = np.float32 if field.dtype is None else field.dtype
    if field.lod_level or (field.varies and batched):
        return cut(TensorList(np.empty(0, dtype), np.empty((0, len(dims)), np.int64)), field, 0, 0, True)
    empty: Array = np.empty((0, *(dims if batched else dims[1:])), dtype)
    return empty
