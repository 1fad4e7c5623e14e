"""Parsed or decoded records, kept in memory for later epochs.

The first records to come are kept until the budget is spent, and none is ever evicted: in a shuffled epoch each
record is as likely to be next as any other, so eviction would cost time and gain nothing.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.stores.store import Ids
from blobflow.readers.transforms.addressed import Addressed, LazySamples
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.ir.values import Array, Checked, TensorList
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.threads.waiting import Condition, wait_until
from blobflow.runtime.transforms.sample_context import BadRecord, SampleContext, runs

_ABSENT, _LOADING, _HELD = range(3)
_OBJECT_BYTES = 48  # the overhead of a Python bytes object
_DOWNLOAD_BYTES = 32 << 20  # decoded at a time on a GPU, for a cache on the host


class _ArrayColumn:
    """A column of arrays, in the memory of `device`. It stores the address of each record.

    Lazy samples, such as image files, are decoded here only if they are kept. The others stay lazy, so that a batch of
    large photos never lies in memory whole.
    """

    def __init__(self, records: int, like: Checked, on_host: bool) -> None:
        first = Addressed.of(like)
        self.device, self._dims, self._dtype = CPU if on_host else first.device, first.dims, first.dtype
        self._addresses = np.zeros(records, np.int64)
        self._shapes = np.zeros((records, first.shapes.shape[1]), np.int64) if first.dims is None else None
        self._blocks: list[object] = []
        self._used_on = first.device
        # If the host caches lazy samples for a GPU, an empty batch of them is kept to upload the cached copies.
        self._uploader: LazySamples | None = None
        if first.lazy and self.device is not first.device:
            self._uploader = first.lazy.placed(np.arange(0), first.shapes[:0])

    def sizes(self, column: Checked) -> Array:
        entry = 8 if self._shapes is None else 8 + 8 * self._shapes.shape[1]
        sizes: Array = Addressed.of(column).sizes + entry
        return sizes

    def copies(self, context: SampleContext, column: Checked, rows: Array) -> list[Addressed]:
        """Copies the column's first `len(rows)` samples. `rows` are their rows in the batch, for a BadRecord."""
        if not isinstance(column, Addressed):
            part = column.part(0, len(rows)) if isinstance(column, TensorList) else column[: len(rows)]
            return [Addressed.of(part.holding(part.data.copy()) if isinstance(part, TensorList) else part.copy())]
        parts = runs(column.sizes[: len(rows)], _DOWNLOAD_BYTES) if self._uploader else [range(len(rows))]
        try:
            return [Addressed.of(context.on(self.device, column.gathered(context, np.array(part)))) for part in parts]
        except BadRecord as bad:
            bad.row = int(rows[bad.row])
            raise

    def put(self, ids: Ids, blocks: list[Addressed]) -> None:
        self._blocks += [block.owners for block in blocks]
        self._addresses[ids] = np.concatenate([block.addresses for block in blocks])
        if self._shapes is not None:
            self._shapes[ids] = np.concatenate([block.shapes for block in blocks])

    def get(self, ids: Ids, missing: Array, fresh: Checked, admitted: int) -> Checked:
        """The column for `ids`. Rows in `missing` come from `fresh`, except the first `admitted`, now cached."""
        addresses, loaded = self._addresses[ids], None
        shapes = np.tile(np.array(self._dims, np.int64), (len(ids), 1)) if self._shapes is None else self._shapes[ids]
        lazy, lazy_rows = self._uploader, missing[:0]
        if admitted < len(missing):
            loaded = Addressed.of(fresh)
            addresses[missing[admitted:]], shapes[missing] = loaded.addresses[admitted:], loaded.shapes
            lazy, lazy_rows = loaded.lazy, missing
        if lazy and self._uploader:
            lazy, addresses = lazy.placed(lazy_rows, shapes, addresses, self), np.zeros_like(addresses)
        elif lazy:
            lazy = lazy.placed(lazy_rows, shapes)
        return Addressed(addresses, shapes, self._dims, self._dtype, self._used_on, (self, loaded), lazy)


class _StringColumn:
    """A column of byte strings, always on the host. Its methods mirror those of `_ArrayColumn`."""

    device = CPU

    def __init__(self, records: int, like: Checked, on_host: bool) -> None:
        self._ragged = isinstance(like, TensorList)
        self._rows = np.empty(records if self._ragged else (records, *like.shape[1:]), STRING)

    def sizes(self, column: Checked) -> Array:
        rows = column if self._ragged else column.reshape(len(column), -1)
        return np.array([sum(map(len, row.flat)) + row.size * _OBJECT_BYTES for row in rows], np.int64)

    def copies(self, context: SampleContext, column: Checked, rows: Array) -> Array:
        return self._as_rows(column)[: len(rows)]

    def put(self, ids: Ids, rows: Array) -> None:
        self._rows[ids] = rows

    def get(self, ids: Ids, missing: Array, fresh: Checked, admitted: int) -> Checked:
        rows = self._rows[ids]
        if len(missing):
            rows[missing] = self._as_rows(fresh)
        return TensorList.of(list(rows)) if self._ragged else rows

    def _as_rows(self, column: Checked) -> Array:
        rows: Array = np.fromiter((row.copy() for row in column), STRING, len(column)) if self._ragged else column
        return rows


class RecordCache:
    """Keeps columns by record number. Workers share it.

    `budget` is in bytes. None means half of the memory that is free when the first record arrives.
    """

    def __init__(self, records: int, budget: int | None) -> None:
        self._states = np.zeros(records, np.uint8)
        self._columns: list[_ArrayColumn | _StringColumn | None] = []
        self._bytes_left, self._full = budget, False
        self._lock, self._changed = new_lock(), Condition()

    def lacking(self, ids: Ids) -> Ids:
        lacking: Ids = ids[self._states[ids] != _HELD]
        return lacking

    def fetch(
        self, context: SampleContext, ids: Ids, load: Callable[[Array], Sequence[Checked]], on_host: bool
    ) -> list[Checked]:
        """Returns the columns of these records, possibly deferred. Calls `load(rows)` for the rows not cached.

        With `on_host`, lazy samples are kept on the host whichever device decodes them. Raises BadRecord.
        """
        states, claimed, missing = self._states, ids[:0], ids[:0]

        def claim() -> bool:
            nonlocal claimed, missing
            with self._lock:
                if not self._full and (states[ids] == _LOADING).any():
                    return False
                missing = np.flatnonzero(states[ids] != _HELD)
                claimed = ids[missing[:0] if self._full else missing]
                states[claimed] = _LOADING
                return True

        held = 0
        try:
            # Prefetching runs into the next epoch, so another worker may be loading the same records. A worker that
            # waits here has claimed nothing, so there is no deadlock.
            if not claim():
                wait_until(lambda seconds: self._changed.wait(claim, seconds))
            fresh = load(missing) if len(missing) or not len(ids) else [None] * len(self._columns)
            held = self._admit(context, claimed, missing, fresh, on_host) if len(claimed) else 0
        finally:
            with self._lock:
                states[claimed] = _ABSENT
                states[claimed[:held]] = _HELD
            self._changed.notify_all()
        if len(missing) == len(ids) and not held:
            return list(fresh)
        return [
            column
            if len(missing) == len(ids) and not isinstance(column, Addressed)
            else kept and kept.get(ids, missing, column, held)
            for kept, column in zip(self._columns, fresh, strict=True)
        ]

    def _admit(self, context: SampleContext, ids: Ids, rows: Array, fresh: Sequence[Checked], on_host: bool) -> int:
        """Caches as many of `ids` as the budget allows, and returns that count. `rows` are their rows in the batch."""
        with self._lock:
            self._columns = self._columns or [
                None
                if column is None
                else (_StringColumn if column.dtype == STRING else _ArrayColumn)(len(self._states), column, on_host)
                for column in fresh
            ]
            pairs: list[Any] = list(filter(itemgetter(0), zip(self._columns, fresh, strict=True)))
            if self._bytes_left is None:
                self._bytes_left = min(map(_default_budget, {kept.device for kept, _ in pairs}))
            spent = np.cumsum(sum(kept.sizes(column) for kept, column in pairs))
            count = int(np.searchsorted(spent, self._bytes_left, "right"))
            self._full |= count < len(ids)
            if not count:
                return 0
            self._bytes_left -= (taken := int(spent[count - 1]))
        try:
            copies: list[Any] = [kept.copies(context, column, rows[:count]) for kept, column in pairs]
        except MemoryError:  # something else has taken the memory since, and a cache is only for speed
            self._full = True
            return 0
        except BadRecord:  # the batch's good records will come again
            with self._lock:
                self._bytes_left += taken
                self._full = False
            raise
        for (kept, _), copy in zip(pairs, copies, strict=True):
            kept.put(ids[:count], copy)
        return count


def _default_budget(device: Device) -> int:
    if isinstance(device, Gpu):
        cuda = getattr(device.xp, "cuda", None)
        return int(cuda.runtime.memGetInfo()[0] if cuda else device.memory_bytes) // 2
    return free_bytes() // 2 // local_processes()
