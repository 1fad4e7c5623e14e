"""Several data sets, each of any format, as one store with one set of fields."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, listed
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser, RecordFormat, common_dims, completed
from blobflow.readers.stores.store import ColumnStore, Ids, RecordIndices, Store, picked
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Checked, TensorList, Value, offsets_of
from blobflow.runtime.transforms.sample_context import BadRecord

_LABEL = "label"  # the field whose numbers stand for `classes`


@dataclass(frozen=True)
class Source:
    """One data set of a mix, with the fields that its parser needs. Those that are `used` go into the mix."""

    store: Store
    format: RecordFormat
    fields: Fields
    used: tuple[str, ...]

    @property
    def classes(self) -> Sequence[str]:
        return self.store.classes or self.format.classes

    def field(self, name: str) -> Field:
        return next(field for field in self.fields if field.name == name)


class Mixture(Store):
    """Numbers the records of `parts` on from one to the next. `shares` weigh the parts in an epoch."""

    has_keys = False

    def __init__(self, parts: Sequence[Store], shares: Array, classes: Sequence[str]) -> None:
        self.parts, self.shares, self.classes = parts, shares, classes
        self.name = f"the mix of {listed([part.name for part in parts])}"
        self._firsts = offsets_of([len(part) for part in parts])
        self.is_live, self.is_seeded = any(part.is_live for part in parts), any(part.is_seeded for part in parts)
        self.is_remote = any(part.is_remote for part in parts)
        self.record_seconds = float(np.average([part.record_seconds for part in parts], weights=shares))
        self._record_bytes = np.array([part.record_size() for part in parts], np.int64)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def ranges(self, ids: Ids) -> RecordIndices:
        return RecordIndices(ids, self._record_bytes[self._firsts.searchsorted(ids, "right") - 1])

    def record_size(self) -> int:
        return int(np.average(self._record_bytes, weights=self.shares)) + 1

    def source(self, i: int) -> str:
        number = int(self._firsts.searchsorted(i, "right")) - 1
        return self.parts[number].source(int(i - self._firsts[number]))

    def check_unchanged(self, ids: Ids | None = None) -> None:
        for part in self.parts if ids is None else ():
            part.check_unchanged()
        for number, _, own in _split(self._firsts, ids) if ids is not None else ():
            self.parts[number].check_unchanged(own)

    def read_ahead(self, ids: Ids) -> None:
        for number, _, own in _split(self._firsts, ids):
            self.parts[number].read_ahead(own)

    def mappings(self) -> list[Array]:
        return [data for part in self.parts for data in part.mappings()]

    def fingerprint(self) -> str:
        return self.digest(part.fingerprint().encode() for part in self.parts)

    def structure(self) -> str:
        return self.digest(repr(part.structure()).encode() for part in self.parts)


class MixedFormat(RecordFormat):
    """The fields that all the sources have. A field is ragged if its shape differs between them.

    If the sources name their classes differently, `label` is renumbered for the sorted list of all the names.
    """

    by_name = True

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        first, *others = sources
        for other in others:
            if set(other.used) != set(first.used):
                common = [name for name in first.used if all(name in source.used for source in others)]
                raise DataError(
                    f"the sources of a mix need the same fields, but {first.store.name} has {listed(first.used)} "
                    f"and {other.store.name} has {listed(other.used)}",
                    f"pick those that all have with fields={common}" if common else "",
                )
        self._fields = tuple(map(self._merged, first.used))
        lists = [list(source.classes) for source in sources]
        self.labels: list[Ids] = []  # for each source, the mix's number for each of its classes
        if all(names == lists[0] for names in lists):
            self.classes = lists[0]
        elif all(lists) and any(f.name == _LABEL and f.dtype.kind in "iu" and not f.dims for f in self._fields):
            self.classes = sorted(set().union(*lists))
            numbers = {name: number for number, name in enumerate(self.classes)}
            self.labels = [np.array([numbers[name] for name in names]) for names in lists]
            self._fields = tuple(
                replace(f, dtype=np.promote_types(f.dtype, np.int32)) if f.name == _LABEL else f for f in self._fields
            )

    def _merged(self, name: str) -> Field:
        fields = [source.field(name) for source in self.sources]
        traits = [(f.dtype.kind.replace("u", "i"), len(f.dims), f.lod_level) for f in fields]
        layouts = {field.layout for field in fields if field.layout}
        for source, field, own in zip(self.sources, fields, traits, strict=True):
            if own != traits[0] or len(layouts) > 1 and field.layout != fields[0].layout:
                ours, theirs = (f"{dtype_name(f.dtype)} {show(f.dims)} {f.layout}".strip() for f in (fields[0], field))
                raise DataError(
                    f'field "{name}" is {ours} in {self.sources[0].store.name}, but {theirs} in {source.store.name}',
                    "the sources of a mix need one rank, and one kind of dtype. Or leave the field out with fields=",
                )
        dtype = np.result_type(*(field.dtype for field in fields))
        return Field(name, dtype, common_dims(fields), "".join(layouts), fields[0].lod_level)

    def describe(self, record: Any) -> Fields:
        return self._fields

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        picked(store.name, [field.name for field in self._fields], [field.name for field in declared or ()])
        return self._fields if declared is None else completed(declared, self._fields)

    def is_text(self, field: Field) -> bool:
        return all(source.format.is_text(source.field(field.name)) for source in self.sources)

    def parser(self, fields: Fields) -> Parser[RecordIndices]:
        return _MixedParser(self, fields)


class _SourceParser:
    """Parses the records of one source into a column for each of the mix's fields."""

    def __init__(self, source: Source, fields: Fields) -> None:
        self._store, wanted = source.store, {field.name: field for field in fields}
        own = [field for field in source.fields if field.name in wanted or not source.format.by_name]
        if not isinstance(source.store.shards()[0], ColumnStore):  # its dims were inferred from a few records only
            own = [replace(f, dims=wanted[f.name].dims) if f.name in wanted else f for f in own]
        self._parser = source.format.parser(tuple(own))
        self._places = [[field.name for field in own].index(name) for name in wanted]
        self._checksums = None
        if source.format.has_checksums:
            from blobflow.readers.formats.caffe2.checksums import Checksums

            self._checksums = Checksums(source.store)

    def columns(self, ids: Ids, seeds: list[int] | None) -> list[Value]:
        if self._checksums:
            self._checksums.verify(ids)
        # With seeds, no record may depend on which others happen to be loaded with it.
        records = self._store.for_batches(ids, 1 if seeds else len(ids), seeds if self._store.is_seeded else None)
        parse = self._parser.begin(records, np.empty)
        parse.fill(0, len(ids))
        parse.finish()
        return [parse.columns[place] for place in self._places]


class _MixedParser(Parser[RecordIndices]):
    def __init__(self, format: MixedFormat, fields: Fields) -> None:
        super().__init__(fields)
        self._parsers, self._labels = [_SourceParser(source, fields) for source in format.sources], format.labels
        self._firsts = offsets_of([len(source.store) for source in format.sources])

    def begin(self, records: RecordIndices, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        parts: list[tuple[Ids, list[Value]]] = []
        failures = []
        for number, rows, ids in _split(self._firsts, records.ids):
            try:
                columns = self._parsers[number].columns(
                    ids, records.seeds and [records.seeds[i] for i in rows.tolist()]
                )
                parts.append(
                    (rows, [self._relabelled(number, *pair) for pair in zip(self.fields, columns, strict=True)])
                )
            except BadRecord as bad:
                failures.append((int(rows[bad.row]), bad.error))
        if failures:
            raise BadRecord(*min(failures, key=lambda failure: failure[0]))
        pieces = [[(rows, columns[i]) for rows, columns in parts] for i in range(len(self.fields))]
        return Parse(
            [_merged(field, len(records), own, allocate) for field, own in zip(self.fields, pieces, strict=True)]
        )

    def _relabelled(self, number: int, field: Field, column: Checked) -> Checked:
        if not (self._labels and field.name == _LABEL):
            return column
        labels = self._labels[number]
        for row in np.flatnonzero(column >= len(labels))[:1].tolist():
            raise BadRecord(row, DataError(f"its label is {column[row]}, but its source has {len(labels)} classes"))
        return np.where(column < 0, column, labels[column.clip(0)])  # a negative label stands for none


def _split(firsts: Ids, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
    """Yields the number of each source that has some of these records, their rows, and their numbers in it."""
    numbers = firsts.searchsorted(ids, "right") - 1
    for number in np.flatnonzero(np.bincount(numbers)).tolist():
        rows = np.flatnonzero(numbers == number)
        yield number, rows, ids[rows] - firsts[number]


def _merged(field: Field, count: int, pieces: Sequence[tuple[Ids, Checked]], allocate: Allocate) -> Checked:
    """Makes one column from pieces, each of which has some rows and their values."""
    empty: Allocate = np.empty if field.dtype == STRING else allocate
    if not field.varies:
        dims: Any = field.dims
        dense = empty((count, *dims), field.dtype)
        for rows, piece in pieces:
            dense[rows] = piece
        return dense
    shapes = np.empty((count, len(field.dims)), np.int64)
    for rows, piece in pieces:
        shapes[rows] = piece.shapes if isinstance(piece, TensorList) else piece.shape[1:]
    column = TensorList(empty((int(shapes.prod(axis=1).sum()),), field.dtype), shapes)
    for rows, piece in pieces:
        values = (piece.data if isinstance(piece, TensorList) else piece).reshape(-1)
        starts, sizes = column.offsets[rows], np.diff(column.offsets)[rows]
        if field.dtype == STRING:
            column.data[np.arange(len(values)) + (starts - offsets_of(sizes)[:-1]).repeat(sizes)] = values
        else:
            from blobflow.readers.transforms.gather_kernels import gather  # it loads LLVM

            values = np.ascontiguousarray(values, field.dtype)
            runs = np.stack([starts, offsets_of(sizes)[:-1], sizes], 1) * field.dtype.itemsize
            gather(runs + [column.data.ctypes.data, values.ctypes.data, 0])
    return column
