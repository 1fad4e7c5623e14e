"""Parquet files. Opening one reads its footer, and a row group's other columns are never touched."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.tables.cells import Cells, Decoded
from blobflow.readers.formats.tables.partitions import partitions_of
from blobflow.readers.formats.tables.scratch import drop_pages
from blobflow.readers.formats.tables.sources.arrow import ARROW_ERRORS, cause_of
from blobflow.readers.formats.tables.sources.arrow_types import (
    arrow_bytes,
    cells_of,
    classes_in,
    leaves_of,
    paths_of,
    stored_leaves,
)
from blobflow.readers.formats.tables.sources.parquet.pages import Irregular, chunk_range
from blobflow.readers.formats.tables.table import Damaged, Leaf, Table
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.store import reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of

_TAIL_BYTES = 8  # the footer's size, and the magic number
_MOST_ROWS_A_BYTE = 1 << 20  # even a constant column takes more room
_SAMPLED_GROUPS, _SAMPLED_ROWS = 4, 64
_REMOTE_BUFFER_BYTES = 1 << 20  # for each column


@lru_cache(16)
def _column_numbers(columns: Any) -> dict[tuple[str, ...], int]:
    """The number of each stored column, by its path. Shards with one schema share the result."""
    return {leaf.path: number for number, leaf in enumerate(stored_leaves(columns))}


class ParquetFile(Table):
    allocate = staticmethod(arrow_bytes)

    def __init__(self, file: ByteSource) -> None:
        self.name, self.file, self.is_remote = file.name, file, file.is_remote
        if not file.is_remote:
            with file.open() as (_, self.watch):
                pass
        size = len(self.watch.data) if self.watch else file.size
        tail = self._range(max(0, size - _TAIL_BYTES), size).tobytes()
        if tail.endswith(b"PARE"):
            raise DataError(f"cannot read {self.name}: it is encrypted")
        footer_size = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
        if not tail.endswith(b"PAR1") or footer_size > size - 4:
            raise DataError(
                f"cannot read {self.name}: it is cut short, or is not a Parquet table: its footer is missing"
            )
        footer = self._range(size - footer_size, size).tobytes()
        self.check_unchanged()
        try:
            opened = pq.ParquetFile(pa.BufferReader(b"PAR1" + footer))
            self._metadata, self._schema = opened.metadata, opened.schema_arrow
            sizes = [self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)]
            self._constants = {
                key: pa.scalar(value)
                for key, value in partitions_of(self.name).items()
                if key not in self._schema.names
            }
            columns = [*self._schema, *(pa.field(key, value.type) for key, value in self._constants.items())]
            with reading(self.name):
                self.leaves, self.classes = leaves_of(columns), classes_in(self._schema)
                self._numbers = _column_numbers(pa.struct(self._schema))
        except ARROW_ERRORS as error:
            raise DataError(f"cannot read {self.name}: its footer is damaged: {cause_of(error)}") from None
        if min(sizes, default=0) < 0 or not sum(sizes) == self._metadata.num_rows <= size * _MOST_ROWS_A_BYTE:
            raise DataError(f"cannot read {self.name}: its footer is damaged: its numbers of rows do not add up")
        self.groups = offsets_of(sizes)
        self.digest_of_rows = hashlib.sha256(
            file.head() + footer + str(list(map(str, self._constants.values()))).encode()
        ).digest()
        self._sampled: dict[str, int] = {}
        self._is_regular = True  # `NumberLists` has refused none of its columns

    def _range(self, start: int, stop: int) -> Array:
        assert self.file
        return self.watch.data[start:stop] if self.watch else np.frombuffer(self.file.read_range(start, stop), np.uint8)

    def _columns(self, leaves: Sequence[Leaf | None]) -> list[int]:
        paths = {path for leaf in leaves if leaf for path in paths_of(leaf)} & self._numbers.keys()
        # A map is decoded only with both its keys and its values.
        paths |= {(*p[:i], "key") for p in paths for i, name in enumerate(p) if name == "value"} & self._numbers.keys()
        return sorted(map(self._numbers.__getitem__, paths))

    def prefetch(self, groups: Sequence[int], leaves: Sequence[Leaf]) -> None:
        assert self.file
        numbers, ranges = self._columns(leaves), list[tuple[int, int]]()
        for group in map(self._metadata.row_group, groups):
            ranges += map(chunk_range, map(group.column, numbers))
        self.file.prefetch(ranges)

    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        leaves, done = [self.leaves.get(field.name) for field in fields], 0
        try:
            try:
                for decoded in self._decoded(group, leaves, rows):
                    yield decoded
                    done += 1
            except Irregular:
                self._is_regular = False
                yield from itertools.islice(self._decoded(group, leaves, rows), done, None)
        except ARROW_ERRORS as error:
            raise Damaged(f"row group {group} cannot be decoded: {cause_of(error)}") from None

    def _decoded(self, group: int, leaves: Sequence[Leaf | None], rows: int) -> Iterator[Decoded]:
        own = [self._lists(group, leaf, rows) if self._is_regular and leaf else None for leaf in leaves]
        others = [leaf for leaf, lists in zip(leaves, own, strict=True) if lists is None]
        sizes = range(0, self.groups[group + 1] - self.groups[group], rows)
        for batch in self._batches(group, others, rows) if others else sizes:
            columns = [next(lists) if lists else cells_of(batch, leaf) for leaf, lists in zip(leaves, own, strict=True)]
            if self.watch:
                drop_pages(self.watch.data)
            yield Decoded(columns)

    def _lists(self, group: int, leaf: Leaf, rows: int) -> Iterator[Cells] | None:
        """Returns the cells of a column of lists of numbers, or None for a leaf that pyarrow is to decode."""
        if leaf.role or len(leaf.path) > 1 or not leaf.field.dims or leaf.field.dtype == STRING:
            return None
        from blobflow.readers.formats.tables.sources.parquet.lists import NumberLists

        number, metadata = self._numbers[leaf.path], self._metadata.row_group(group)
        lists = NumberLists.of(self._schema.field(leaf.path[0]), self._metadata.schema.column(number), leaf.field.dims)
        if lists is None or not lists.suits(chunk := metadata.column(number)):
            return None
        return lists.read(chunk, self._range, metadata.num_rows, rows)

    def _batches(self, group: int, leaves: Sequence[Leaf | None], rows: int) -> Iterator[Any]:
        assert self.file
        opened = pq.ParquetFile(
            pa.BufferReader(pa.py_buffer(self.watch.data)) if self.watch else self.file.random_access(),
            metadata=self._metadata,
            buffer_size=0 if self.watch else _REMOTE_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        # The reader's own threads decode row groups side by side, so Arrow's would only compete with them.
        for batch in opened.reader.iter_batches(rows, [group], self._columns(leaves), False):
            for key, value in self._constants.items():
                batch = batch.append_column(key, pa.repeat(value, len(batch)))
            yield batch

    def row_bytes(self, leaves: Sequence[Leaf]) -> int:
        filled = np.flatnonzero(np.diff(self.groups))
        groups = [self._metadata.row_group(i) for i in filled[:: -(-len(filled) // _SAMPLED_GROUPS) or 1].tolist()]
        rows = max(1, sum(group.num_rows for group in groups))
        return sum(self._leaf_bytes(leaf, groups, rows) for leaf in leaves)

    def _leaf_bytes(self, leaf: Leaf, groups: Sequence[Any], rows: int) -> int:
        chunks = [group.column(number) for group in groups for number in self._columns([leaf])]
        dtype = leaf.field.dtype
        if dtype is None or dtype != STRING:
            varies = dtype is not None and leaf.field.varies
            return leaf.least_bytes + (
                sum(chunk.num_values for chunk in chunks) * dtype.itemsize // rows if varies else 0
            )
        stated: int = sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks) // rows
        # A dictionary hides how long the strings are that it repeats.
        hides = not self.is_remote and any(chunk.has_dictionary_page for chunk in chunks)
        return max(stated, self._sampled_bytes(leaf) if hides else 0)

    def _sampled_bytes(self, leaf: Leaf) -> int:
        if (name := leaf.field.name) not in self._sampled:
            size = 0
            with contextlib.suppress(Damaged, StopIteration):
                size = self.first_row_bytes([leaf.field], _SAMPLED_ROWS)
            self._sampled[name] = size
        return self._sampled[name]
