"""A batch as a reader delivers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, Unsupported
from blobflow.proto.tensors import string_array
from blobflow.runtime.devices import Device
from blobflow.runtime.spec import Field
from blobflow.runtime.stage import BoundStage
from blobflow.runtime.values import Array, LoDTensor, Ragged, TensorList, Value
from blobflow.runtime.work import Draws


class Skipped(str):
    """The source of a record that was left out, with the `reason`."""

    reason: str
    number: int  # two records may have one key


def named(error: DataError, source: str) -> DataError:
    return DataError(f"{source}: {error.message}", error.hint)


def skipped(error: Exception, source: str, number: int) -> Skipped:
    record = Skipped(source)
    record.number = number
    record.reason = error.message if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
    return record


@dataclass(slots=True)
class Rows:
    """Which records a batch holds."""

    ids: Any  # their numbers; from a queue, their keys
    real: int  # the rows after these are padding
    source: Callable[[Any], str]  # names one of `ids`
    draw: tuple[int, Any] = (0, 0)  # the seed and the epoch that per-record random numbers follow from
    first: int | None = None  # from a queue, whose keys may repeat: how many records came before

    def draws(self) -> Draws:
        return Draws(*self.draw, self.ids if self.first is None else self.first + np.arange(len(self.ids)))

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
    fields: Sequence[Value]  # None for one that only `stage` needs
    staged: Sequence[Value] | None  # the outputs of `stage`
    stage: BoundStage | None
    device: Device
    rows: Rows
    skipped: Sequence[Skipped] = ()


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


def cut_all(
    columns: Sequence[Value], fields: Sequence[Field | None], bounds: Sequence[tuple[int, int]], batched: bool
) -> list[Sequence[Value]]:
    """For each of the bounds, `cut` of every column."""
    pieces = [
        [column[first:stop] for first, stop in bounds]
        if batched and column is not None and not isinstance(column, Ragged)
        else [cut(column, field, first, stop, batched) for first, stop in bounds]
        for column, field in zip(columns, fields, strict=True)
    ]
    return list(zip(*pieces, strict=True)) if pieces else [()] * len(bounds)


def no_rows(field: Field, batched: bool) -> Value:
    dims = [dim or 0 for dim in field.dims]
    dtype = np.float32 if field.dtype is None else field.dtype
    if field.lod_level or (field.varies and batched):
        return cut(TensorList(np.empty(0, dtype), np.empty((0, len(dims)), np.int64)), field, 0, 0, True)
    empty: Array = np.empty((0, *(dims if batched else dims[1:])), dtype)
    return empty
