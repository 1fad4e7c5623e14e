"""What CSV and JSON Lines share. One scan cuts a file into pieces of whole records and learns its columns' types.

The index cache keeps both. A piece is a row group, unless the file is compressed or in UTF-16: that can only be read
from its start, so all of it is one row group.
"""

import codecs
import itertools
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import GZIP_MAGIC, ZSTD
from blobflow.readers.formats.tables.cells import Decoded
from blobflow.readers.formats.tables.scratch import drop_pages
from blobflow.readers.formats.tables.sources.arrow import ARROW_ERRORS, cause_of
from blobflow.readers.formats.tables.sources.arrow_types import arrow_array, leaves_of
from blobflow.readers.formats.tables.sources.text_kernels import END, LINES, USED
from blobflow.readers.formats.tables.table import Damaged, Leaf, Table, digest_of_file
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.io.index_cache import Index
from blobflow.readers.io.mapping import check_unpacked_size
from blobflow.readers.stores.store import Ids, reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.threads.pool import in_parallel
from blobflow.runtime.threads.waiting import check_cancelled
from blobflow.runtime.transforms.sample_context import default_threads

Tally = TypeVar("Tally")

PIECE_BYTES = 1 << 20
MOST_RECORD_BYTES = 256 << 20
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass
class Piece:
    """Whole records of text. `records` has a row for each, as `text_kernels` describes, and `line` is the first's."""

    data: Array
    records: Array
    line: int

    @property
    def rows(self) -> Array:
        """The records that are not blank."""
        return self.records[self.records[:, USED] > 0]

    def lines(self) -> Ids:
        """The line on which each row starts."""
        return (offsets_of(self.records[:, LINES])[:-1] + self.line)[self.records[:, USED] > 0]

    def text_of(self, is_wanted: Array) -> tuple[Array, Ids]:
        """Returns the text of the rows of a mask, and their offsets in it."""
        sizes, kept = np.diff(self.records[:, END], prepend=0), self.records[:, USED] > 0
        kept[kept] = is_wanted
        return self.data if kept.all() else self.data[kept.repeat(sizes)], offsets_of(sizes[kept])


def with_gaps(table: Any, is_present: Array) -> Any:
    """Returns a table's rows as one record batch, with rows of nulls where the mask is False."""
    if not is_present.all():
        table = table.take(arrow_array(is_present.cumsum() - 1, is_present))
    return table.combine_chunks().to_batches()[0]


class TextTable(Table, Generic[Tally]):
    """`about` is what a subclass has learnt of the file, in JSON's types."""

    about: dict[str, Any]
    piece_bytes = PIECE_BYTES  # `skip_header` may raise it

    def __init__(self, file: ByteSource) -> None:
        self.name, self.file = file.name, file
        with file.open() as (_, self.watch):
            self._data = self.watch.data
        head = self._data[:4].tobytes()
        self._codec = "gzip" if head.startswith(GZIP_MAGIC) else "zstd" if ZSTD.starts(head) else None
        self.digest_of_rows, self._is_utf16 = digest_of_file(self._data), False
        try:
            start = self._stream().read(3)
            self._is_utf16 = start.startswith(_UTF16_MARKS)
            stamp = index_cache.stamp_of(type(self).__name__, [self.watch.status], self.digest_of_rows)
            first = len(codecs.BOM_UTF8) if start == codecs.BOM_UTF8 else 0
            index = index_cache.cached(file.identity, stamp, lambda: self.scan(first), _is_long, _is_valid)
        except ARROW_ERRORS as error:
            raise DataError(f"cannot read {self.name}: it is damaged or cut short: {cause_of(error)}") from None
        finally:
            self.check_unchanged()
        self._starts, self._firsts, self._lines = (np.array(array) for array in index[:3])
        self.about = json.loads(index[3].tobytes())
        self._is_seekable = not (self._codec or self._is_utf16)
        self.groups = self._firsts if self._is_seekable else self._firsts[[0, -1]]
        with reading(self.name):
            self.leaves = leaves_of(self.schema())

    @abstractmethod
    def records_in(self, data: Array, is_last: bool) -> Array:
        """Returns a row for each whole record at the start of `data`."""

    @abstractmethod
    def tally(self, piece: Piece) -> Tally:
        """Counts the types of a piece's values. Threads call it at once."""

    @abstractmethod
    def conclude(self, tallies: Iterator[Tally]) -> None:
        """Adds the columns' types to `about`."""

    @abstractmethod
    def schema(self) -> Any: ...

    @abstractmethod
    def parsed(self, piece: Piece, fields: Sequence[Field]) -> Decoded: ...

    def skip_header(self, data: Array, is_last: bool) -> tuple[int, int]:
        """Starts `about` from the file's first bytes. Returns the bytes and the lines before the first row."""
        self.about = {}
        return 0, 0

    def _stream(self) -> Any:
        stream = pa.BufferReader(pa.py_buffer(self._data))
        stream = pa.CompressedInputStream(stream, self._codec) if self._codec else stream
        return pa.transcoding_input_stream(stream, "utf-16", "utf-8") if self._is_utf16 else stream

    def scan(self, start: int) -> Index:
        """Returns, for each piece and the end, its offset, first row and line; and then `about`."""
        stream = self._stream()
        stream.read(start)
        head = _filled(stream, 4 * PIECE_BYTES)
        skipped, lines = self.skip_header(head, len(head) < 4 * PIECE_BYTES)
        places, threads = [(start + skipped, 0, lines + 1)], default_threads()

        def tallies() -> Iterator[Tally]:
            pieces = self._pieces(stream, head[skipped:], lines + 1)
            while some := list(itertools.islice(pieces, max(2, 4 * threads * PIECE_BYTES // self.piece_bytes))):
                for piece in some:
                    offset, row, line = places[-1]
                    places.append(
                        (offset + len(piece.data), row + len(piece.rows), line + int(piece.records[:, LINES].sum()))
                    )
                check_unpacked_size(self.name, len(self._data), places[-1][0])
                yield from in_parallel(self.tally, some, threads)
                drop_pages(self._data)

        self.conclude(tallies())
        return [*np.array(places, np.int64).T.copy(), np.frombuffer(json.dumps(self.about).encode(), np.uint8)]

    def _pieces(self, stream: Any, pending: Array, line: int) -> Iterator[Piece]:
        size = self.piece_bytes
        while True:
            check_cancelled()
            if len(pending) <= size:
                pending = np.concatenate([pending, _filled(stream, size + 1 - len(pending))])
            if not len(pending):
                return
            records = self.records_in(pending[:size], len(pending) <= size)
            if not len(records):
                if size >= MOST_RECORD_BYTES:
                    raise DataError(
                        f"cannot read {self.name}: the record on line {line} "
                        f"is longer than the limit of {MOST_RECORD_BYTES >> 20} MiB",
                        "perhaps a quote is not closed there",
                    )
                size *= 2
                continue
            yield Piece(pending[: records[-1, END]], records, line)
            pending, line, size = pending[records[-1, END] :], line + int(records[:, LINES].sum()), self.piece_bytes

    def cuts(self, rows: int) -> Ids:
        return self._firsts[:-1][np.diff(self._firsts) > 0]

    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        try:
            yield from self._parsed_pieces(group, fields)
        except ARROW_ERRORS as error:
            raise Damaged(f"its lines cannot be parsed: {cause_of(error)}") from None

    def _parsed_pieces(self, group: int, fields: Sequence[Field]) -> Iterator[Decoded]:
        stream, numbers = self._stream(), [group] if self._is_seekable else range(len(self._starts) - 1)
        (stream.seek if self._is_seekable else stream.read)(int(self._starts[numbers[0]]))
        for number in numbers:
            data = _filled(stream, int(self._starts[number + 1] - self._starts[number]))
            drop_pages(self._data)
            piece = Piece(data, self.records_in(data, True), int(self._lines[number]))
            if len(piece.rows):
                yield self.parsed(piece, fields)

    def row_bytes(self, leaves: Sequence[Leaf]) -> int:
        if not any(leaf.field.varies or leaf.field.dtype == object for leaf in leaves):
            return sum(leaf.least_bytes for leaf in leaves)
        fields = [
            Field(leaf.field.name, np.dtype(object) if leaf.field.dtype is None else leaf.field.dtype, leaf.field.dims)
            for leaf in leaves
        ]
        try:
            return self.first_row_bytes(fields, 0)
        except Damaged:
            return int(self._starts[-1]) // len(self)


def record_table(data: Array) -> Array:
    """Allocates room for as many records as some text can have."""
    return np.empty((np.count_nonzero(data == ord("\n")) + np.count_nonzero(data == ord("\r")) + 1, 4), np.int64)


def _filled(stream: Any, size: int) -> Array:
    """Reads `size` bytes, or fewer at the end of the stream."""
    data, filled = np.empty(size, np.uint8), 0
    while filled < size and (count := stream.readinto(data[filled:])):
        filled += count
    return data[:filled]


def _is_long(index: Index) -> bool:
    return len(index[0]) > 2


def _is_valid(index: Index) -> bool:
    return len(index) == 4 and 0 < len(index[0]) == len(index[1]) == len(index[2])
