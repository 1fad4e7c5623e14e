"""Decodes a Parquet column of lists of numbers, such as tokens or embeddings, that has no nulls. This imports Numba.

Each number has two levels, which say where lists start and what is null. pyarrow spends most of its time on those, one
by one, though they are stored as long runs. Here they are expanded to bytes, a run at a time.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from blobflow.readers.formats.tables.cells import Cells
from blobflow.readers.formats.tables.sources.arrow_types import arrow_bytes
from blobflow.readers.formats.tables.sources.parquet.pages import (
    CODECS,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    Page,
    pages_of,
    require,
)
from blobflow.readers.formats.tables.sources.parquet.run_kernels import look_up
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

LEAST_PAGE_LEVELS = 8192  # pyarrow is faster on smaller pages, since it runs no Python for each
_MOST_PAGE_LEVELS = 1 << 26
_STORED = {"INT32": "i4", "INT64": "i8", "FLOAT": "f4", "DOUBLE": "f8"}
_STARTS = np.array([1, 0], np.uint8)  # by repetition level
_NUMBER, _EMPTY_LIST, _NULL = range(3)


@dataclass(frozen=True)
class NumberLists:
    """How a column stores its lists."""

    dtype: DType
    stored: DType  # which is wider for small integers, and signed
    dims: tuple[int, ...] | None  # of every row, if the type fixes them
    meanings: Array  # of the definition levels

    @classmethod
    def of(cls, field: Any, column: Any, dims: tuple[int | None, ...]) -> Self | None:
        """Takes a column as Arrow's schema and as Parquet's have it. Returns None if it holds anything else."""
        kind = getattr(field.type, "storage_type", field.type)
        if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            return None
        item, stored = kind.value_type, np.dtype(_STORED.get(column.physical_type, "V"))
        is_integer = pa.types.is_integer(item) and stored.kind == "i"
        if not (is_integer or (pa.types.is_floating(item) and stored.kind == "f")) or column.max_repetition_level != 1:
            return None
        dtype = np.dtype(f"{'u' if pa.types.is_unsigned_integer(item) else stored.kind}{item.byte_width}")
        if dtype.itemsize > stored.itemsize or column.max_definition_level <= field.nullable:
            return None
        meanings = np.full(column.max_definition_level + 1, _NULL, np.uint8)
        meanings[int(field.nullable)], meanings[-1] = _EMPTY_LIST, _NUMBER
        return cls(dtype, stored, None if None in dims else tuple(dim or 0 for dim in dims), meanings)

    @staticmethod
    def suits(chunk: Any) -> bool:
        return bool(chunk.num_values >= LEAST_PAGE_LEVELS and chunk.compression in CODECS and not chunk.file_path)

    def read(self, chunk: Any, read: Callable[[int, int], Array], group_rows: int, rows: int) -> Iterator[Cells]:
        """Yields the cells of a column chunk, `rows` at a time. `read` gives the file's bytes. Raises Irregular."""
        pages, waiting = self._data_pages(chunk, read), deque[_Numbers]()
        starts, total = np.empty(0, np.int64), 0  # where the waiting rows start, and how many numbers have come
        for first in range(0, group_rows, rows):
            count, is_last = min(rows, group_rows - first), first + rows >= group_rows
            found, known = [starts], len(starts)
            # A row may go on in the next page, so its end is known only once another row starts.
            while known <= count and (page := next(pages, None)):
                own_starts, numbers = page
                found.append(own_starts + total)
                waiting.append(numbers)
                known, total = known + len(own_starts), total + numbers.count
            require(known == count if is_last else known > count)
            starts = found[0] if len(found) == 1 and not is_last else np.concatenate([*found, np.full(+is_last, total)])
            offsets, starts = starts[: count + 1] - starts[0], starts[count:]
            yield self._cells(self._taken(waiting, int(offsets[-1])), offsets)

    def _cells(self, values: Array, offsets: Ids) -> Cells:
        lengths = np.diff(offsets)
        if self.dims is None:
            return Cells(len(lengths), values, shape=[lengths], offsets=offsets)
        cells = Cells(len(lengths), values, shape=list(self.dims))
        require((lengths == cells.unit).all())
        return cells

    def _taken(self, waiting: deque["_Numbers"], count: int) -> Array:
        values, done = arrow_bytes(count * self.dtype.itemsize).view(self.dtype), 0
        while done < count:
            done += waiting[0].move_to(values[done:])
            if waiting[0].taken == waiting[0].count:
                waiting.popleft()
        return values

    def _data_pages(self, chunk: Any, read: Callable[[int, int], Array]) -> Iterator[tuple[Ids, "_Numbers"]]:
        """Yields each page's numbers, after the places among them at which rows start."""
        dictionary, levels = None, 0
        for page in pages_of(chunk, read):
            if page.levels is None:
                require(dictionary is None and page.encoding in (PLAIN, PLAIN_DICTIONARY))
                dictionary = self._plain(page, page.entries).astype(self.dtype)
                continue
            require((0 if levels else LEAST_PAGE_LEVELS) <= page.entries <= _MOST_PAGE_LEVELS)
            starts, count = self._row_starts(*page.levels, page.entries)
            require(levels or (len(starts) and starts[0] == 0))
            levels += page.entries
            if page.encoding == PLAIN:
                yield starts, _Numbers(self._plain(page, count), count, None)
            else:
                require(page.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY) and dictionary is not None)
                require(not count or (len(page.values) and page.values[0] <= 32))
                yield starts, _Numbers(page.values, count, dictionary)
        require(levels == chunk.num_values)

    def _plain(self, page: Page, count: int) -> Array:
        require(len(page.values) == count * self.stored.itemsize)
        return page.values.view(self.stored)

    def _row_starts(self, repetitions: Array, definitions: Array, count: int) -> tuple[Ids, int]:
        """Returns where rows start among a page's numbers, and how many numbers it has. An empty list has a level."""
        levels = np.empty(count, np.uint8)
        require(look_up(repetitions, 1, 0, _STARTS, levels))
        starts = np.flatnonzero(levels.view(bool))
        require(look_up(definitions, (len(self.meanings) - 1).bit_length(), 0, self.meanings, levels))
        if not (empty_count := np.count_nonzero(levels)):
            return starts, count
        is_empty = levels[starts] == _EMPTY_LIST
        require(is_empty.sum() == empty_count and (np.diff(starts, append=count)[is_empty] == 1).all())
        return starts - (is_empty.cumsum() - is_empty), count - int(empty_count)


@dataclass
class _Numbers:
    """A page's numbers. With a dictionary, `data` has the width of its indices in one byte, and then their runs."""

    data: Array
    count: int
    dictionary: Array | None
    taken: int = 0

    def move_to(self, out: Array) -> int:
        """Decodes the next numbers, as many as fit, and returns how many."""
        out, bits = out[: self.count - self.taken], f"u{out.itemsize}"  # one kernel serves all dtypes of a size
        if self.dictionary is None:
            out[:] = self.data[self.taken : self.taken + len(out)]
        elif len(out):
            width = min(int(self.data[0]), 32)
            require(look_up(self.data[1:], width, self.taken, self.dictionary.view(bits), out.view(bits)))
        self.taken += len(out)
        return len(out)
