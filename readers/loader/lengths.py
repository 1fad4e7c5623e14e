"""Reads the shape of one field of every record, for a reader that puts them in buckets."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, NetError, did_you_mean
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.parsing.base import Fields, RecordFormat
from blobflow.readers.loader.loading import Loader
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Options, SkipList
from blobflow.readers.sampling.order import Epochs
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.store import Ids, Store
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, TensorList, Value

# Yields record numbers with their column, for the records given, or for all.
ReadColumn: TypeAlias = Callable[[Ids | None], Iterator[tuple[Ids, Value]]]

_BATCH_BYTES, _MOST_ROWS = 1 << 20, 4096
_READ_TWICE = 64  # records
_LONGEST = np.iinfo(np.int32).max


def bucket_field(fields: Fields, name: str) -> Field:
    """Returns the field that `bucket` names, or without a name the only ragged one."""
    known = {field.name: field for field in fields}
    if not name:
        if len(ragged := [field for field in fields if field.varies]) == 1:
            return ragged[0]
        listed = ", ".join(field.name for field in ragged or fields)
        raise NetError("max_tokens needs to know which field's elements to count", f"set bucket to one of {listed}")
    if name not in known:
        raise NetError(
            f'bucket names "{name}", which is no field of the reader',
            did_you_mean(name, known, f"the fields are {', '.join(known)}"),
        )
    field = known[name]
    if not field.dims and field.dtype is not None and field.dtype.kind not in "iuO":
        raise NetError(f'bucket names "{name}", which has no length', "name a sequence, a string, or a whole number")
    return field


def shapes_in(column: Checked) -> Array:
    """Returns the shape of each record of a batch. A string counts its bytes, and a whole number is a length."""
    if isinstance(column, TensorList):
        return column.shapes
    if isinstance(column, LoDTensor):
        ends = column.lod[0]
        for level in column.lod[1:]:
            ends = level[ends]
        return np.column_stack([np.diff(ends), np.tile(np.array(column.data.shape[1:], np.int64), (len(column), 1))])
    if column.ndim > 1:
        return np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
    lengths: Any = np.fromiter(map(len, column), np.int64) if column.dtype == STRING else move(column, CPU)
    return lengths.astype(np.int64).clip(0, _LONGEST)[:, None]  # type: ignore[no-any-return]


def measure(read: ReadColumn, store: Store, selection: Selection | None, name: str, runs_user_code: bool) -> Array:
    """Returns a row for each record: the shape of its field, or zeros if it is skipped or not selected."""
    wanted = None if selection is None or selection.indices is None else np.unique(selection.indices)
    shapes = np.zeros((len(store), 1), np.int32)
    for ids, column in read(wanted):
        found = shapes_in(column)
        if len(ids) and found.shape[1] != shapes.shape[1]:
            shapes = np.zeros((len(store), found.shape[1]), np.int32)
        if len(ids):
            shapes[ids] = found
    # Shards that measured different lengths would cut the epoch differently, and so lose and repeat records.
    again = (np.arange(min(len(store), _READ_TWICE)) if wanted is None else wanted)[:_READ_TWICE]
    for ids, column in read(again) if runs_user_code else ():
        for record in ids[(shapes[ids] != shapes_in(column)).any(axis=1)][:1].tolist() if len(ids) else ():
            raise DataError(
                f'{store.source(record)}: the length of "{name}" changes from one call to the next, so it cannot be '
                "put in a bucket",
                "bucket by a field that holds the record's greatest length, as a whole number",
            )
    return shapes


def stored_column(store: Store, format: RecordFormat, fields: Fields, field: Field, options: Options) -> ReadColumn:
    """Returns a function that reads one field of a reader's records, in their stored order."""
    parsed = (field,) if format.by_name else fields
    store, format = format.for_reader(store, parsed, options.buffer_mb << 20)  # the reader's own may be shuffled
    rows = max(1, min(_BATCH_BYTES // store.record_size(), _MOST_ROWS))

    def read(ids: Ids | None) -> Iterator[tuple[Ids, Value]]:
        selection = None if ids is None else Selection(len(ids), ids, None)
        order = Epochs(selection.count if selection else len(store), rows, selection=selection)
        loader = Loader(store, format, parsed, order, Options(rows, on_error=options.on_error), False)
        prefetcher = Prefetcher(loader, order, 0 if options.prefetch == 0 else None, options.threads)
        skipped = SkipList(store.name)
        try:
            for number in range(order.batches):
                batch = prefetcher.get(number, CPU, None)
                if batch.skipped:
                    skipped.add(batch.skipped, len(store))
                yield batch.rows.ids, batch.fields[parsed.index(field)]
        finally:
            prefetcher.close()

    return read
