"""Tables whose columns are Arrow's own: its files and streams, and record batches in memory."""

import contextlib
import hashlib
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from blobflow.proto.errors import DataError
from blobflow.readers.formats.tables.cells import Decoded
from blobflow.readers.formats.tables.scratch import drop_pages
from blobflow.readers.formats.tables.sources.arrow_types import arrow_bytes, cells_of, classes_in, leaves_of
from blobflow.readers.formats.tables.table import Damaged, Leaf, Table, cut, digest_of_file
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.store import Ids, reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of

ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)  # what Arrow raises for damage
_GROUP_ROWS = 1 << 16  # of a table in place, which are converted together
_SAMPLED_ROWS = 64
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


def cause_of(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "it takes more memory than there is"
    return str(error).strip().partition("\n")[0]


def _sliced(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    return (batch.slice(start, rows) for batch in batches for start in range(0, len(batch), rows))


class ArrowTable(Table):
    """A table that can give a row group as record batches. A subclass defines `batches`."""

    allocate = staticmethod(arrow_bytes)

    def set_schema(self, schema: Any) -> None:
        with reading(self.name):
            self.leaves, self.classes = leaves_of(schema), classes_in(schema)

    @abstractmethod
    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        """Yields a row group's record batches, which have at least these columns."""

    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        leaves = [self.leaves.get(field.name) for field in fields]
        try:
            batches = _sliced(self.batches(group, [leaf.path[0] for leaf in leaves if leaf]), rows)
            yield from (Decoded([cells_of(batch, leaf) for leaf in leaves]) for batch in batches)
        except ARROW_ERRORS as error:
            raise Damaged(f"its record batch cannot be decoded: {cause_of(error)}") from None

    def row_bytes(self, leaves: Sequence[Leaf]) -> int:
        if not any(leaf.field.varies or leaf.field.dtype == object for leaf in leaves):
            return sum(leaf.least_bytes for leaf in leaves)
        with contextlib.suppress(Damaged, StopIteration):
            return self.first_row_bytes([leaf.field for leaf in leaves], _SAMPLED_ROWS)
        return 1


class Batches(ArrowTable):
    """Record batches that lie decoded in memory or in a mapped file. Their values are not copied."""

    is_in_place = True
    is_mapped = False  # the batches lie in the file of its `watch`

    def __init__(self, name: str, schema: Any, batches: Iterable[Any], file: ByteSource | None) -> None:
        self.name, self.file = name, file
        self.set_schema(schema)
        self._batches = list(_sliced(batches, _GROUP_ROWS))
        self.groups = offsets_of(list(map(len, self._batches)))

    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        yield self._batches[group]

    def is_borrowed(self, array: Array) -> bool:
        starts, stops = self._extents
        at = starts.searchsorted(array.ctypes.data, "right") - 1
        return bool(at >= 0 and array.ctypes.data < stops[at])

    @cached_property
    def _extents(self) -> tuple[Ids, Ids]:
        """Where its buffers start, in rising order, and how far the buffers up to each reach."""
        if self.is_mapped and self.watch:
            found = {(self.watch.data.ctypes.data, len(self.watch.data))}
        else:
            buffers = (buffer for batch in self._batches for column in batch.columns for buffer in column.buffers())
            found = {(buffer.address, buffer.size) for buffer in buffers if buffer is not None}
        starts, sizes = np.array(sorted(found), np.int64).reshape(-1, 2).T
        return starts, np.maximum.accumulate(starts + sizes)

    @cached_property
    def digest_of_rows(self) -> bytes:  # type: ignore[override]
        if self.watch:
            return digest_of_file(self.watch.data)
        digest, rows = hashlib.sha256(), self.sample() if self.row_map is None else self.row_map[self.sample()]
        groups = self.groups.searchsorted(rows, "right") - 1
        picked = [
            self._batches[g].slice(row, 1)
            for g, row in zip(groups.tolist(), (rows - self.groups[groups]).tolist(), strict=True)
        ]
        for batch in pa.Table.from_batches(picked).combine_chunks().to_batches() if picked else ():
            for leaf in self.leaves_for(()):
                cells = cells_of(batch, leaf)
                for part in filter(None, [cells, cells.paths]):
                    values = part.values
                    if values is not None and part.holes is not None and part.ends is None:
                        values = values[~part.holes]  # what lies under a null is undefined
                    digest.update(b"".join(array.tobytes() for array in (values, part.offsets) if array is not None))
        return digest.digest()


class CompressedBatches(ArrowTable):
    """An Arrow file with compression, as Feather has by default. A stream can only be read from its start."""

    def __init__(self, file: ByteSource, source: Any, schema: Any, is_stream: bool) -> None:
        self.name, self.file, self._source, self._is_stream = file.name, file, source, is_stream
        self.set_schema(schema)
        self._names = schema.names
        narrow = min(
            self.leaves.values(), key=lambda leaf: (leaf.field.varies or leaf.field.dtype == object, leaf.least_bytes)
        )
        self._bounds = offsets_of(list(map(len, _batches_in(self._opened([narrow.path[0]])))))
        self.groups = self._bounds[[0, -1]] if is_stream else self._bounds

    def _opened(self, columns: Sequence[str]) -> Any:
        numbers = [number for number, name in enumerate(self._names) if name in columns] or [0]
        options = pa.ipc.IpcReadOptions(included_fields=numbers, use_threads=False)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(self._source, options=options)

    def cuts(self, rows: int) -> Ids:
        return cut(self._bounds, rows)

    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        reader = self._opened(columns)
        for batch in reader if self._is_stream else [reader.get_batch(group)]:
            if self.watch:
                drop_pages(self.watch.data)
            yield batch


def _batches_in(reader: Any) -> Iterator[Any]:
    is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    return map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)


def open_arrow(file: ByteSource) -> Table:
    with file.open() as (_, watch):
        data = watch.data
    if data[:4].tobytes() == b"FEA1":
        raise DataError(f"cannot read {file.name}: it is of Feather's first version", "save it again with pyarrow")
    source, is_stream = pa.py_buffer(data), data[:6].tobytes() != b"ARROW1"
    try:
        stream = pa.BufferReader(source)
        reader = pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(source)
        batches = _batches_in(reader)
        first = list(itertools.islice(filter(len, batches), 1))
        buffers = (buffer for batch in first for column in batch.columns for buffer in column.buffers() if buffer)
        table: Table
        if all(0 <= buffer.address - source.address < len(data) for buffer in buffers):
            table = Batches(file.name, reader.schema, itertools.chain(first, batches), file)
            table.is_mapped = True
            if is_stream and stream.tell() < len(data):
                raise DataError(
                    f"cannot read {file.name}: it has more data after its stream's end",
                    "give each stream a file of its own",
                )
        else:
            table = CompressedBatches(file, source, reader.schema, is_stream)
            table.digest_of_rows = digest_of_file(data)
        if is_stream and data[-8:].tobytes() != _END_OF_STREAM:
            raise DataError(f"cannot read {file.name}: it is cut short, or its writer was not closed")
    except ARROW_ERRORS as error:
        raise DataError(f"cannot read {file.name}: it is damaged or cut short: {cause_of(error)}") from None
    finally:
        watch.check()
    table.watch = watch
    return table
