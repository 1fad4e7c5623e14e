"""The cache of a table's decoded rows. Its unit is the chunk: a few megabytes of one row group, as planes.

Rows that are read in order are decoded a chunk at a time, and few chunks are kept. In any other order a row group is
decoded whole, and kept until the order is done with it: in memory up to the budget, and beyond that in scratch files.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.tables.cells import Cells, Decoded, Fault
from blobflow.readers.formats.tables.planes import Plane, interleaved, planes_of
from blobflow.readers.formats.tables.scratch import Scratch
from blobflow.readers.formats.tables.table import Damaged, Table, Tabular
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.threads.waiting import check_cancelled

_CHUNK_BYTES = 4 << 20
_CHUNKS_IN_BUDGET, _SPILLED_IN_BUDGET = 16, 4  # about the least. A chunk that spills is in memory only briefly.
_REQUESTS_IN_FLIGHT = 8  # by the workers of one reader, which may overtake each other
_MINOR_SHARE = 32  # an array is minor if its chunk is more than so many times as large
_MOST_CURSORS = 8  # row groups that are left half decoded, each with buffers for its columns' pages


@dataclass
class Chunk:
    rows: int
    planes: list[Plane]
    faults: list[Fault] = field(default_factory=list)
    lines: Ids | None = None
    memory_bytes: int = 0
    # For each plane, its `place`. As bytes, those of many chunks are joined quickly.
    places: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.places = np.array(list(map(Plane.place, self.planes)), np.int64).tobytes()


class _Cursor:
    """How far a row group has been decoded. The thread that holds `lock` decodes it."""

    def __init__(self) -> None:
        self.lock, self.is_busy = new_lock(), False
        self.paused: tuple[int, Iterator[Decoded]] | None = None  # the next chunk's number, and the rest


class ChunkCache:
    """Decodes some fields of a table, for any number of threads. `reads_files` is for each field."""

    def __init__(self, store: Tabular, fields: Fields, reads_files: Sequence[bool], most_rows: int | None) -> None:
        self._store, self._fields, self._reads_files = store, fields, reads_files
        self._tables = store.tables
        self._row_bytes = store.bytes_for([field.name for field in fields])
        self._chunk_rows = most_rows or _chunk_rows(store, self._row_bytes)
        firsts = offsets_of([int(table.groups[-1]) for table in self._tables])
        cuts = [table.cuts(self._chunk_rows) + first for table, first in zip(self._tables, firsts, strict=False)]
        self.bounds: Ids = np.concatenate([*cuts, firsts[-1:]])  # of the chunks
        groups = [table.groups[:-1] + first for table, first in zip(self._tables, firsts, strict=False)]
        self._first_chunks = self.bounds.searchsorted(np.concatenate([*groups, firsts[-1:]]))  # of each row group
        self._first_groups = offsets_of(list(map(len, groups)))  # of each table

        self._lock = new_lock()
        self._chunks: OrderedDict[int, Chunk] = OrderedDict()  # the least recently used first
        self._cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self._rows = self._memory_bytes = 0  # of `_chunks`
        self._scratch = Scratch(store.name, store.budget_bytes)
        self._is_scattered = store.is_shuffled
        self._largest_request = self._rows_since_drop = 0

    def note_request(self, ids: Ids) -> int | None:
        """Learns how the rows are being read. Returns how many rows' chunks a request may hold at once, if not all."""
        store = self._store
        self._largest_request = max(self._largest_request, len(ids))
        if not self._is_scattered:
            is_pooled = store.reordered_rows > 0 and len(ids) > 1 and np.ptp(ids) >= 2 * len(ids)
            self._is_scattered = bool(is_pooled or np.count_nonzero(ids[1:] < ids[:-1]) > 1 + len(ids) // 8)
        self._rows_since_drop += len(ids)
        # A few rows of a window already map most of its pages, so dropping them more often would save no memory.
        if self._rows_since_drop * self._row_bytes > store.budget_bytes // (3 if store.spills else 8):
            self._rows_since_drop = 0
            self._scratch.drop_pages()
        return store.kept_rows if self._is_scattered else 2 * (len(ids) + self._chunk_rows)

    def fetch(self, numbers: list[int]) -> list[Chunk]:
        """Returns chunks by number. They stay valid while the caller holds them, even if the cache drops them."""
        found = self._cached(numbers)
        if len(found) < len(numbers):
            lacking = np.sort([number for number in numbers if number not in found])
            groups = self._first_chunks.searchsorted(lacking, "right") - 1
            needs: dict[int, list[int]] = defaultdict(list)  # the lacking chunks of each row group
            for group, number in zip(groups.tolist(), lacking.tolist(), strict=True):
                needs[group].append(number)
            for group in needs if self._tables[0].is_remote else ():
                table, own = self._table_of(group)
                table.prefetch([own], table.leaves_for(field.name for field in self._fields))
            # Workers need the same row groups at the same time, so each first takes those that no other has.
            for waits in (False, True):
                for group in list(needs):
                    cursor = self._cursor(group)
                    if waits or not cursor.is_busy:
                        found |= self._decoded(group, cursor, needs.pop(group))
        return list(map(found.__getitem__, numbers))

    def _cached(self, numbers: list[int]) -> dict[int, Chunk]:
        with self._lock:
            present = list(filter(self._chunks.__contains__, numbers))
            list(map(self._chunks.move_to_end, present))
            return dict(zip(present, map(self._chunks.__getitem__, present), strict=True))

    def _table_of(self, group: int) -> tuple[Table, int]:
        number = int(self._first_groups.searchsorted(group, "right")) - 1
        return self._tables[number], group - int(self._first_groups[number])

    def _cursor(self, group: int) -> _Cursor:
        with self._lock:
            cursor = self._cursors[group] = self._cursors.get(group) or _Cursor()
            self._cursors.move_to_end(group)
            self._close_idle_cursors()
            return cursor

    def _close_idle_cursors(self) -> None:
        for group in list(self._cursors)[:-_MOST_CURSORS]:
            if not self._cursors[group].is_busy:
                del self._cursors[group]

    def _decoded(self, group: int, cursor: _Cursor, needed: list[int]) -> dict[int, Chunk]:
        with cursor.lock:
            found = self._cached(needed)  # which another thread may have decoded meanwhile
            try:
                cursor.is_busy = True
                if len(found) < len(needed):
                    self._advance(group, cursor, set(needed) - found.keys(), found)
            finally:
                cursor.is_busy = False
        return found

    def _advance(self, group: int, cursor: _Cursor, needed: set[int], found: dict[int, Chunk]) -> None:
        table, own = self._table_of(group)
        first, stop = self._first_chunks[group : group + 2].tolist()
        paused, cursor.paused = cursor.paused, None  # an interrupt ends the iterator, so it is put back only after
        start, rest = paused if paused and paused[0] <= min(needed) else (first, self._reading(table, own, first, stop))
        end = stop if self._is_scattered else max(needed) + 1
        for number, decoded in zip(range(start, end), rest, strict=False):
            check_cancelled()
            if number in needed or number not in self._chunks:
                chunk = self._kept(number, table, decoded)
                found.update({number: chunk} if number in needed else {})
        if end < stop:
            cursor.paused = end, rest

    def _reading(self, table: Table, group: int, first: int, stop: int) -> Iterator[Decoded]:
        return _checked(table, group, self._fields, self._chunk_rows, np.diff(self.bounds[first : stop + 1]).tolist())

    def _kept(self, number: int, table: Table, decoded: Decoded) -> Chunk:
        """Converts decoded rows to a chunk, and adds it to the cache."""
        planes, faults, rows = list[Plane](), list(decoded.faults), decoded.columns[0].rows
        for cells, wanted, reads_files in zip(decoded.columns, self._fields, self._reads_files, strict=True):
            own_planes, own_faults = planes_of(cells, wanted, reads_files)
            planes, faults = planes + own_planes, faults + own_faults
        if self._is_scattered and not table.is_in_place:
            planes = interleaved(planes, rows, table.allocate)
        arrays = {id(array): array for plane in planes for array in plane[:2] if isinstance(array, np.ndarray)}
        owned = [array for array in arrays.values() if not table.is_borrowed(array)]
        size = sum(array.nbytes for array in owned)
        with self._lock:
            self._evict(rows, size)
            spilled = self._to_spill(owned, size)
        if spilled:
            arrays.update(zip(map(id, spilled), self._scratch.copies(spilled), strict=True))
            planes = [Plane(arrays[id(plane.data)], arrays.get(id(plane.offsets)), *plane[2:]) for plane in planes]
            size -= sum(array.nbytes for array in spilled)
        chunk = Chunk(rows, planes, faults, decoded.lines if faults else None, size)
        with self._lock:
            if number not in self._chunks:
                self._chunks[number] = chunk
                self._rows += chunk.rows
                self._memory_bytes += chunk.memory_bytes
        return chunk

    def _to_spill(self, arrays: list[Array], size: int) -> list[Array]:
        """Returns those of a chunk's arrays that go to a scratch file. `size` is that of all."""
        budget = self._store.budget_bytes
        if not (self._is_scattered and (self._store.spills or self._memory_bytes + size > budget)):
            return []
        # Reading a few bytes of a file costs as much as reading many, so offsets and labels stay while there is room.
        major = [array for array in arrays if array.nbytes * _MINOR_SHARE >= size]
        left = size - sum(array.nbytes for array in major)
        return major if self._memory_bytes + left <= budget // 2 else arrays

    def _evict(self, rows: int, size: int) -> None:
        """Makes room for a chunk, by dropping those that the order is done with."""
        store, in_flight = self._store, _REQUESTS_IN_FLIGHT * self._largest_request
        most_rows = most_bytes = float("inf")
        if self._is_scattered:
            most_rows = most_rows if (kept := store.kept_rows) is None else kept + in_flight
        elif self.bounds[-1] * self._row_bytes <= store.budget_bytes:
            most_bytes = store.budget_bytes  # all of it is kept for the next epoch
        else:
            most_bytes = max(store.budget_bytes // 8, in_flight * self._row_bytes) + 2 * size
        while self._chunks and (self._rows + rows > most_rows or self._memory_bytes + size > most_bytes):
            chunk = self._chunks.popitem(last=False)[1]
            self._rows -= chunk.rows
            self._memory_bytes -= chunk.memory_bytes


def _chunk_rows(store: Tabular, row_bytes: int) -> int:
    """Divides the largest row group evenly, since a short last chunk costs as much Python as a full one."""
    chunk_bytes = min(_CHUNK_BYTES, store.budget_bytes // (_SPILLED_IN_BUDGET if store.spills else _CHUNKS_IN_BUDGET))
    rows = max(1, chunk_bytes // row_bytes)
    largest = max(int(np.diff(table.groups).max(initial=0)) for table in store.tables)
    return -(-largest // round(largest / rows)) if largest > rows else rows


def _checked(table: Table, group: int, fields: Fields, rows: int, sizes: list[int]) -> Iterator[Decoded]:
    """Yields a chunk of each of these sizes. From where the row group is damaged, they have only bad rows."""
    chunks, damage = table.read(group, fields, rows), ""
    for size in sizes:
        decoded = None
        try:
            decoded = None if damage else next(chunks, None)
        except Damaged as error:
            damage = error.message
        table.check_unchanged()  # or rows of a file that is being written would be kept, or be called damaged
        if decoded is None or any(cells.rows != size for cells in decoded.columns):
            damage = damage or "its row group is damaged: it has another number of rows than the file states"
            decoded = Decoded([Cells.missing(size) for _ in fields], [Fault(np.arange(size), damage)])
        yield decoded
