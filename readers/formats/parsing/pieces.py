"""The parser of the named formats: a format locates each field's values, and one kernel gathers them.

A piece is a row of integers that says where one record has one field: an address, a size, an encoding, a count of
values and a shape (`piece_kernels.py`). Importing this module imports Numba, so a format does it inside `parser`.
"""

import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.parsing import piece_kernels as kernels
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.stores.bytes_kernels import SPAN, spans_of, strings_at
from blobflow.readers.stores.store import Ranges, Records, Store
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Checked, TensorList, offsets_of
from blobflow.runtime.threads.waiting import check_cancelled
from blobflow.runtime.transforms.sample_context import BadRecord

Located = TypeVar("Located", bound=Records)

_SMALL_BYTES = 1 << 24
_SCANNED_AT_ONCE, _SCANNED_BYTES = 4096, 64 << 20  # records, and their bytes
PLAIN_SECONDS = 0.1
_MOST_RECORD_SECONDS = 0.002  # that count for one record, since the first also imports and compiles

_plain_seconds = defaultdict[type, float](float)  # that each format has spent in Python


def stored_as(dtype: DType) -> DType:
    return SPAN if dtype == STRING else dtype


class PieceParser(Parser[Located]):
    """Parses in two phases: a subclass's `locate` fills a table of pieces, and a kernel copies them into columns."""

    def __init__(self, fields: Fields, modes: Sequence[int] = (), names: Sequence[bytes] = ()) -> None:
        """`modes` and `names`, one for each field, are for a format's kernel."""
        super().__init__(fields)
        rank = max(len(field.dims) for field in fields)
        self.width = kernels.SHAPE + rank
        self.table = np.zeros((len(fields), kernels.DIMS + rank), np.int64)
        for row, field in zip(self.table, fields, strict=True):
            _describe(row, field)
        if modes:
            self.table[:, kernels.MODE] = modes
        if names:
            ends = offsets_of(list(map(len, names)))
            self.table[:, kernels.NAME_AT], self.table[:, kernels.NAME_END] = ends[:-1], ends[1:]
        self._varying = [i for i, field in enumerate(fields) if field.varies]
        self._row_bytes = sum(math.prod(filter(None, f.dims)) * stored_as(f.dtype).itemsize for f in fields)

    @abstractmethod
    def locate(self, records: Located, pieces: Array, owners: list[object], first: int, stop: int) -> None:
        """Fills `pieces[first:stop]`, and adds the objects that they point into to `owners`. Raises BadRecord."""

    def read_row(
        self, format: NamedFormat, fetch: Callable[[int], Any], i: int, pieces: Array, owners: list[object], row: int
    ) -> None:
        """Fills one row of `pieces` from the record `fetch(i)`, by the format's plain reading. Raises BadRecord."""
        try:
            arrays = format.read(fetch(i), self.fields)
        except DataError as error:
            raise BadRecord(row, error) from None
        for piece, array in zip(pieces[row], arrays, strict=True):
            point_at(piece, array, owners)

    def begin(self, records: Located, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        rows, fields = len(records), self.fields
        pieces = np.empty((rows, len(fields), self.width), np.int64)
        offsets = np.zeros((len(fields), rows + 1 if self._varying else 0), np.int64)
        owners: list[object] = [records]
        # Nothing large is allocated on a size that is only declared.
        located = self._varying or _SMALL_BYTES < self._row_bytes * rows > records.sizes.sum()
        if located:
            self.locate(records, pieces, owners, 0, rows)
        buffers = []
        for i, field in enumerate(fields):
            shape: Any = (rows, *field.dims)
            if field.varies:
                np.cumsum(pieces[:, i, kernels.COUNT], out=offsets[i, 1:])
                shape = (int(offsets[i, -1]),)
            buffers.append(np.empty(shape, SPAN) if field.dtype == STRING else allocate(shape, field.dtype))
        places = {i: np.empty(rows, np.int64) for i in in_place}
        targets = np.array([buffer.ctypes.data for buffer in buffers], np.int64)
        noted_at = np.array([places[i].ctypes.data if i in places else 0 for i in range(len(fields))], np.int64)
        columns: list[Checked] = list(buffers)

        def fill(first: int, stop: int) -> None:
            if not located:
                self.locate(records, pieces, owners, first, stop)
            has_lists = kernels.gather(self.table, pieces, offsets, targets, noted_at, first, stop)
            if has_lists and (row := kernels.gather_lists(self.table, pieces, offsets, targets, first, stop)) < stop:
                raise BadRecord(row, DataError("the record changed while it was being read"))

        def finish() -> None:
            for i, field in enumerate(fields):
                column: Checked = strings_at(buffers[i]) if field.dtype == STRING else buffers[i]
                if field.varies:
                    column = TensorList(column, pieces[:, i, kernels.SHAPE : kernels.SHAPE + len(field.dims)].copy())
                columns[i] = column

        return Parse(columns, fill, finish, places)


def point_at(piece: Array, array: Array, owners: list[object]) -> None:
    """Makes `piece` describe an array's values, and keeps the array alive in `owners`."""
    held = spans_of(array) if array.dtype == STRING else np.asarray(array, order="C")
    owners += array, held
    piece[: kernels.SHAPE + array.ndim] = held.ctypes.data, held.nbytes, kernels.RAW, array.size, *array.shape


class PlainParser(PieceParser[Ranges]):
    """Parses records that are bytes one at a time, with `NamedFormat.read`. A new format can start with it."""

    def __init__(
        self, format: NamedFormat, fields: Fields, modes: Sequence[int] = (), names: Sequence[bytes] = ()
    ) -> None:
        super().__init__(fields, modes, names)
        self._format = format

    def locate(self, records: Ranges, pieces: Array, owners: list[object], first: int, stop: int) -> None:
        for row in range(first, stop):
            self.read_row(self._format, records.__getitem__, row, pieces, owners, row)


class KernelParser(PlainParser):
    """Parses records that are bytes with a format's Numba kernel, and falls back to `NamedFormat.read`.

    The kernel returns the first row that it refuses, or `stop`. It may refuse a valid record, but for each that it
    accepts it must give the same values as `read`.

    A kernel takes up to a second to compile. So in each process, Python reads a format's records until that has taken
    `PLAIN_SECONDS`: the first batches do not wait, and a small data set never does.
    """

    def __init__(
        self, format: NamedFormat, fields: Fields, kernel: Callable[..., int], *more: object, modes: Sequence[int] = ()
    ) -> None:
        self._names = [key.encode(errors="surrogateescape") for key in format.keys(fields)]
        super().__init__(format, fields, modes, self._names)
        self._kernel, self._more, self._defaults = kernel, more, list[object]()

    @cached_property
    def _tables(self) -> tuple[object, ...]:
        joined, slots = np.frombuffer(b"".join(self._names), np.uint8), np.full(4 << len(self.fields).bit_length(), -1)
        kernels.hash_names(self.table, joined, slots)
        absent = np.full((len(self.fields), self.width), kernels.MISSING)
        for piece, field in zip(absent, self.fields, strict=True):
            if (default := self._format.absent(field)) is not None:
                point_at(piece, default, self._defaults)
        return self.table, joined, slots, absent, *self._more

    def locate(self, records: Ranges, pieces: Array, owners: list[object], first: int, stop: int) -> None:
        while first < stop:
            if _plain_seconds[type(self._format)] >= PLAIN_SECONDS:
                first = self._kernel(records.addresses, records.sizes, *self._tables, pieces, first, stop)
            if first < stop:
                start = time.thread_time()
                super().locate(records, pieces, owners, first, first + 1)
                _plain_seconds[type(self._format)] += min(time.thread_time() - start, _MOST_RECORD_SECONDS)
            first += 1

    def found_by(
        self, kernel: Callable[..., int], store: Store, is_field: bool, stop: int | None = None
    ) -> Iterator[int]:
        """Yields the records before `stop` that may have a member inside `fields` if `is_field`, or else outside."""
        stop = len(store) if stop is None else min(stop, len(store))
        step = min(_SCANNED_AT_ONCE, _SCANNED_BYTES // store.record_size() + 1)
        for start in range(0, stop, step):
            check_cancelled()
            ids = np.arange(start, min(start + step, stop))
            records, row, rows = store.byte_ranges(ids), 0, len(ids)
            while (row := kernel(records.addresses, records.sizes, *self._tables[:3], is_field, row, rows)) < rows:
                yield start + row
                row += 1
            store.check_unchanged(ids)


def _describe(row: Array, field: Field) -> None:
    dtype, dims = field.dtype, [-1 if dim is None else dim for dim in field.dims]
    if dtype.kind in "iub":
        row[kernels.KIND] = kernels.OCTETS if dtype == np.uint8 else kernels.INTEGERS
        row[[kernels.LOW, kernels.HIGH]] = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    else:
        row[kernels.KIND] = {STRING: kernels.STRINGS, np.dtype(np.float32): kernels.FLOATS}.get(dtype, kernels.OTHER)
    row[kernels.ITEMSIZE], row[kernels.VARYING] = stored_as(dtype).itemsize, dims.count(-1)
    row[kernels.UNIT] = min(abs(math.prod(dims)), 1 << 62)
    row[kernels.RANK : kernels.DIMS + len(dims)] = len(dims), *dims
