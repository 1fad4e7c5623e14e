"""Parquet files. Opening one reads its footer, and a row group's other columns are never touched."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.tables.cells import Decoded
from blobflow.readers.formats.tables.partitions import partitions_of
from blobflow.readers.formats.tables.scratch import drop_pages
from blobflow.readers.formats.tables.sources.arrow import ARROW_ERRORS, cause_of
from blobflow.readers.formats.tables.sources.arrow_types import (
    cells_of,
    classes_in,
    decoded_bytes,
    leaves_of,
    paths_of,
    stored_leaves,
)
from blobflow.readers.formats.tables.table import Damaged, Leaf, RangedTable
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.store import reading
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import offsets_of

_TAIL_BYTES = 8  # the footer's size, and the magic number
_MOST_ROWS_A_BYTE = 1 << 20  # even a constant column takes more room
_SAMPLED_GROUPS, _SAMPLED_ROWS = 4, 64
_REMOTE_BUFFER_BYTES = 1 << 20  # for each column


@lru_cache(16)
def _column_numbers(columns: Any) -> dict[tuple[str, ...], int]:
    """The number of each stored column, by its path. Shards with one schema share the result."""
    return {leaf.path: number for number, leaf in enumerate(stored_leaves(columns))}


class ParquetFile(RangedTable):
    def __init__(self, file: ByteSource) -> None:
        self.name, self.file, self.is_remote = file.name, file, file.is_remote
        if not file.is_remote:
            with file.open() as (_, self.watch):
                pass
        size = len(self.watch.data) if self.watch else file.size
        tail = self._bytes(max(0, size - _TAIL_BYTES), size)
        if tail.endswith(b"PARE"):
            raise DataError(f"cannot read {self.name}: it is encrypted")
        footer_size = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
        if not tail.endswith(b"PAR1") or footer_size > size - 4:
            raise DataError(
                f"cannot read {self.name}: it is cut short, or is not a Parquet table: its footer is missing"
            )
        footer = self._bytes(size - footer_size, size)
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

    def _bytes(self, start: int, stop: int) -> bytes:
        assert self.file
        return self.watch.data[start:stop].tobytes() if self.watch else self.file.read_range(start, stop)

    def _columns(self, leaves: Sequence[Leaf | None]) -> list[int]:
        paths = {path for leaf in leaves if leaf for path in paths_of(leaf)} & self._numbers.keys()
        # A map is decoded only with both its keys and its values.
        paths |= {(*p[:i], "key") for p in paths for i, name in enumerate(p) if name == "value"} & self._numbers.keys()
        return sorted(map(self._numbers.__getitem__, paths))

    def prefetch(self, groups: Sequence[int], leaves: Sequence[Leaf]) -> None:
        assert self.file
        numbers, ranges = self._columns(leaves), []
        for group in map(self._metadata.row_group, groups):
            for chunk in map(group.column, numbers):
                start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
                ranges.append((start, start + chunk.total_compressed_size))
        self.file.prefetch(ranges)

    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        assert self.file
        leaves = [self.leaves.get(field.name) for field in fields]
        try:
            opened = pq.ParquetFile(
                pa.BufferReader(pa.py_buffer(self.watch.data)) if self.watch else self.file.random_access(),
                metadata=self._metadata,
                buffer_size=0 if self.watch else _REMOTE_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # The reader's own threads decode row groups side by side, so Arrow's would only compete with them.
            yield from self._converted(opened.reader.iter_batches(rows, [group], self._columns(leaves), False), leaves)
        except ARROW_ERRORS as error:
            raise Damaged(f"row group {group} cannot be decoded: {cause_of(error)}") from None

    def _converted(self, batches: Iterator[Any], leaves: Sequence[Leaf | None]) -> Iterator[Decoded]:
        for batch in batches:
            if self.watch:
                drop_pages(self.watch.data)
            for key, value in self._constants.items():
                batch = batch.append_column(key, pa.repeat(value, len(batch)))
            yield Decoded([cells_of(batch, leaf) for leaf in leaves])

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
                (cells,) = next(
                    self.read(int(self.groups.searchsorted(0, "right")) - 1, [leaf.field], _SAMPLED_ROWS)
                ).columns
                size = decoded_bytes(cells) // cells.rows
            self._sampled[name] = size
        return self._sampled[name]
