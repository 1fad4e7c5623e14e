"""Gathers a batch's rows from a table's decoded chunks. Importing this module imports Numba."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blobflow.proto.errors import DataError, named
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser
from blobflow.readers.formats.tables.cells import NullValue
from blobflow.readers.formats.tables.chunks import Chunk, ChunkCache
from blobflow.readers.formats.tables.files import contents_of
from blobflow.readers.formats.tables.plane_kernels import gather, locate, pack
from blobflow.readers.formats.tables.planes import SMALL_ROW_BYTES, Plane, fixed_size, has_lengths, has_shapes
from blobflow.readers.formats.tables.table import Tabular
from blobflow.readers.stores.bytes_kernels import SPAN, strings_at
from blobflow.readers.stores.shard_kernels import find
from blobflow.readers.stores.store import Ids, RecordIndices
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime.devices import CPU
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, TensorList, Value, offsets_of
from blobflow.runtime.transforms.sample_context import BadRecord


@dataclass
class _Located:
    """Some rows, each as a chunk's position in `chunks` and a row in that chunk. It keeps the chunks alive."""

    chunks: list[Chunk]
    slots: Ids
    rows: Ids

    @cached_property
    def _places(self) -> Array:
        places = np.frombuffer(b"".join([chunk.places for chunk in self.chunks]), np.int64)
        return places.reshape(len(self.chunks), -1, 4).swapaxes(0, 1).copy()

    def spans(self, plane: int) -> Array:
        """Returns the address and size of each row in a plane."""
        spans = np.empty((len(self.rows), 2), np.int64)
        if len(spans):
            locate(self._places[plane], self.slots, self.rows, spans)
        return spans

    def gather(self, columns: Mapping[int, Array]) -> None:
        """Fills a dense column from each of these planes."""
        if columns and len(self.rows):
            jobs = [(plane, column.nbytes // len(column), column.ctypes.data) for plane, column in columns.items()]
            gather(self._places, self.slots, self.rows, np.array(jobs, np.int64))

    def errors(self) -> Iterator[tuple[int, DataError]]:
        """Yields the first of these rows that has each fault, with its error."""
        for slot, chunk in enumerate(self.chunks):
            for fault in chunk.faults:
                positions = np.flatnonzero(self.slots == slot)
                rows = self.rows[positions]
                for at in np.flatnonzero(fault.rows.take(fault.rows.searchsorted(rows), mode="clip") == rows)[:1]:
                    line = "" if chunk.lines is None else f"line {chunk.lines[rows[at]]}: "
                    kind = NullValue if fault.is_null else DataError
                    yield int(positions[at]), kind(line + fault.text(rows[at]), fault.hint)


class TableParser(Parser[RecordIndices]):
    """`reads_files` says of each field whether its rows may be in files. `most_rows` limits the rows of a chunk."""

    leaves_ragged_in_place = True

    def __init__(
        self, store: Tabular, fields: Fields, reads_files: Sequence[bool], most_rows: int | None = None
    ) -> None:
        super().__init__(fields)
        self._reads_files, self._tables = reads_files, store.tables
        self._firsts = offsets_of(list(map(len, self._tables)))
        self._is_small = list(map(_is_small, fields))
        self._cache = ChunkCache(store, fields, reads_files, most_rows)

    def begin(self, records: RecordIndices, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        ids, row_map = records.ids, self._tables[0].row_map
        located = self._locate(np.ascontiguousarray(ids if row_map is None else row_map[ids], np.int64))
        planes, small = itertools.count(), {}
        spans = map(located.spans, planes)
        parse = Parse([], finish=located.chunks.clear)  # which holds the chunks until their addresses have been read
        for i, (field, reads_files) in enumerate(zip(self.fields, self._reads_files, strict=True)):
            if self._is_small[i] and i not in in_place:
                small[next(planes)] = column = allocate((len(ids), *field.dims), field.dtype)  # type: ignore[arg-type]
                parse.columns.append(column)
                continue
            values = next(spans)
            if reads_files:
                parse.columns.append(self._with_files(_strings(values), _strings(next(spans)), ids, field))
            elif i in in_place and not field.varies:
                parse.columns.append(allocate((len(ids), *filter(None, field.dims)), field.dtype))
                parse.addresses[i] = values[:, 0].copy()
            elif i in in_place and field.dtype != STRING:
                shapes = _shapes(field, values[:, 1] // field.dtype.itemsize, spans)
                parse.columns.append(Addressed(values[:, 0].copy(), shapes, None, field.dtype, CPU, [*located.chunks]))
            else:
                parse.columns.append(_column(field, values, spans, allocate))
        located.gather(small)
        return parse

    def _locate(self, ids: Ids) -> _Located:
        """Raises BadRecord for the first bad row."""
        most, bounds = self._cache.note_request(ids), self._cache.bounds
        numbers, touched = np.empty(len(ids), np.int64), np.empty(min(len(ids), len(bounds)) + 1, np.int64)
        touched = np.sort(touched[: find(ids, bounds, numbers, np.zeros(len(bounds), bool), touched)])
        slot_of = np.empty(len(bounds), np.int64)
        slot_of[touched] = np.arange(len(touched))
        slots, rows = slot_of[numbers], ids - bounds[numbers]
        passes = offsets_of(bounds[touched + 1] - bounds[touched])[:-1] // most if most else None
        if passes is None or not passes.any():
            located = _Located(self._cache.fetch(touched.tolist()), slots, rows)
            errors = list(located.errors())
        else:
            located, errors = self._in_passes(touched, slots, rows, passes)
        if errors:
            raise BadRecord(*min(errors, key=lambda error: error[0]))
        return located

    def _in_passes(
        self, touched: Ids, slots: Ids, rows: Ids, passes: Ids
    ) -> tuple[_Located, list[tuple[int, DataError]]]:
        """For a few rows of each of many chunks: copies the rows out, so that those need not all be held at once."""
        copied, errors = _Located([], np.empty_like(slots), np.empty_like(rows)), []
        starts = np.flatnonzero(np.diff(passes, prepend=-1)).tolist()
        for first, stop in zip(starts, [*starts[1:], len(touched)], strict=True):
            positions = np.flatnonzero((slots >= first) & (slots < stop))
            part = _Located(self._cache.fetch(touched[first:stop].tolist()), slots[positions] - first, rows[positions])
            errors += [(int(positions[at]), error) for at, error in part.errors()]
            copied.slots[positions], copied.rows[positions] = len(copied.chunks), np.arange(len(positions))
            spans = map(part.spans, range(len(part.chunks[0].planes)))
            copied.chunks.append(Chunk(len(positions), list(map(Plane.packed, spans))))
        return copied, errors

    def _with_files(self, contents: Array, paths: Array, ids: Ids, field: Field) -> Array:
        rows = np.flatnonzero(paths != b"")
        numbers = self._firsts.searchsorted(ids[rows], "right") - 1
        errors: dict[int, DataError] = {}
        for number in np.unique(numbers).tolist():
            own = rows[numbers == number]
            contents[own], failed = contents_of(self._tables[number], paths[own])
            errors |= {int(own[i]): error for i, error in failed.items()}
        if errors:
            raise BadRecord(min(errors), named(errors[min(errors)], f'field "{field.name}"'))
        return contents


def _is_small(field: Field) -> bool:
    return not (field.dtype == STRING or field.varies) and fixed_size(field) * field.dtype.itemsize <= SMALL_ROW_BYTES


def _strings(spans: Array) -> Array:
    return strings_at(spans.view(SPAN).reshape(-1))


def _integers(spans: Array) -> Ids:
    return Plane.packed(spans).data.view(np.int64)


def _column(field: Field, values: Array, planes: Iterator[Array], allocate: Allocate) -> Value:
    """Copies a field's rows, which `values` locates. It takes the field's further planes from `planes`."""
    rows, sizes = len(values), values[:, 1]
    if has_lengths(field):
        spans = next(planes)
        lengths, counts = _integers(spans), spans[:, 1] // 8
        starts = offsets_of(lengths)[:-1] + (values[:, 0] - offsets_of(sizes)[:-1]).repeat(counts)
        flat = _strings(np.stack([starts, lengths], 1))
    elif field.dtype == STRING:
        return _strings(values)
    else:
        counts = sizes // field.dtype.itemsize if field.varies else sizes
        shape = (int(counts.sum()),) if field.varies else (rows, *(dim or 0 for dim in field.dims))
        pack(values, (flat := allocate(shape, field.dtype)).ctypes.data)
    if not field.varies:
        return flat.reshape(rows, *(dim or 0 for dim in field.dims)) if field.dtype == STRING else flat
    return TensorList(flat, _shapes(field, counts, planes))


def _shapes(field: Field, counts: Ids, planes: Iterator[Array]) -> Array:
    """Returns the shapes of a ragged field's rows, which have these numbers of elements."""
    if has_shapes(field):
        return _integers(next(planes)).reshape(len(counts), len(field.dims))
    shapes = np.empty((len(counts), len(field.dims)), np.int64)
    for axis, dim in enumerate(field.dims):
        shapes[:, axis] = counts // fixed_size(field) if dim is None else dim
    return shapes
