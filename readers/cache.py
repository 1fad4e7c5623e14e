"""Parsed or decoded records, kept in memory for later epochs.

The first records to come are kept until the budget is spent, and none is ever evicted: in a shuffled epoch each
record is as likely to be next as any other, so replacing one would only cost.
"""

from collections.abc import Callable, Sequence

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.memory import free_bytes
from blobflow.readers.stores.base import Ids
from blobflow.runtime.addressed import Addressed
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.forks import new_lock
from blobflow.runtime.launchers import local_processes
from blobflow.runtime.values import Array, TensorList, Value
from blobflow.runtime.waiting import Bell, wait_until

_ABSENT, _LOADING, _HELD = range(3)
_OBJECT_BYTES = 48  # of a Python string, besides its own


class _Numbers:
    """A column of arrays, on the device that it came on. A record is known by its address."""

    def __init__(self, records: int, like: Value) -> None:
        first = Addressed.of(like)
        self.device, self._dims, self._dtype = first.device, first.dims, first.dtype
        self._addresses = np.zeros(records, np.int64)
        self._shapes = np.zeros((records, first.shapes.shape[1]), np.int64) if first.dims is None else None
        self._blocks: list[object] = []

    def sizes(self, column: Value) -> Array:
        entry = 8 if self._shapes is None else 8 + 8 * self._shapes.shape[1]
        sizes: Array = Addressed.of(column).sizes + entry
        return sizes

    def put(self, ids: Ids, column: Value) -> None:
        """Keeps a copy of the first rows: one for each of `ids`."""
        rows = column.part(0, len(ids)) if isinstance(column, TensorList) else column[: len(ids)]
        block = Addressed.of(rows.holding(rows.data.copy()) if isinstance(rows, TensorList) else rows.copy())
        self._blocks.append(block.owners)
        self._addresses[ids] = block.addresses
        if self._shapes is not None:
            self._shapes[ids] = block.shapes

    def get(self, ids: Ids, missing: Array, fresh: Value) -> Value:
        """The rows `missing` come from `fresh`."""
        addresses, loaded = self._addresses[ids], None
        shapes = np.tile(np.array(self._dims, np.int64), (len(ids), 1)) if self._shapes is None else self._shapes[ids]
        if len(missing):
            loaded = Addressed.of(fresh)
            addresses[missing], shapes[missing] = loaded.addresses, loaded.shapes
        return Addressed(addresses, shapes, self._dims, self._dtype, self.device, (self, loaded))


class _Strings:
    device = CPU

    def __init__(self, records: int, like: Value) -> None:
        self._ragged = isinstance(like, TensorList)
        self._rows = np.empty(records if self._ragged else (records, *like.shape[1:]), STRING)

    def sizes(self, column: Value) -> Array:
        rows = column if self._ragged else column.reshape(len(column), -1)
        return np.array([sum(map(len, row.flat)) + row.size * _OBJECT_BYTES for row in rows], np.int64)

    def put(self, ids: Ids, column: Value) -> None:
        self._rows[ids] = self._as_rows(column)[: len(ids)]

    def get(self, ids: Ids, missing: Array, fresh: Value) -> Value:
        rows = self._rows[ids]
        if len(missing):
            rows[missing] = self._as_rows(fresh)
        return TensorList.of(list(rows)) if self._ragged else rows

    def _as_rows(self, column: Value) -> Array:
        rows: Array = np.fromiter((row.copy() for row in column), STRING, len(column)) if self._ragged else column
        return rows


class RecordCache:
    """Threads share it. `budget` is in bytes; None is half of the memory that is free when the first record comes."""

    def __init__(self, records: int, budget: int | None) -> None:
        self._states = np.zeros(records, np.uint8)
        self._columns: list[_Numbers | _Strings | None] = []
        self._room, self._full = budget, False
        self._lock, self._changed = new_lock(), Bell()

    def lacking(self, ids: Ids) -> Ids:
        lacking: Ids = ids[self._states[ids] != _HELD]
        return lacking

    def fetch(self, ids: Ids, load: Callable[[Array], Sequence[Value]]) -> list[Value]:
        """The columns of these records, some deferred. `load(rows)` gives those of the rows that are not here."""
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
            # Read-ahead runs into the next epoch. Whoever waits here has claimed nothing, so none waits for it.
            if not claim():
                wait_until(lambda seconds: self._changed.wait(claim, seconds))
            fresh = load(missing) if len(missing) or not len(ids) else [None] * len(self._columns)
            held = self._admit(claimed, fresh) if len(claimed) else 0
        finally:
            with self._lock:
                states[claimed] = _ABSENT
                states[claimed[:held]] = _HELD
            self._changed.ring()
        if len(missing) == len(ids):
            return list(fresh)
        return [kept and kept.get(ids, missing, column) for kept, column in zip(self._columns, fresh, strict=True)]

    def _admit(self, ids: Ids, fresh: Sequence[Value]) -> int:
        """Keeps as many of the records as there is room for, and says how many."""
        with self._lock:
            self._columns = self._columns or [
                None
                if column is None
                else (_Strings if column.dtype == STRING else _Numbers)(len(self._states), column)
                for column in fresh
            ]
            pairs = _kept_columns(self._columns, fresh)
            if self._room is None:
                self._room = min(map(_default_budget, {kept.device for kept, _ in pairs}))
            spent = np.cumsum(sum(kept.sizes(column) for kept, column in pairs))
            count = int(np.searchsorted(spent, self._room, "right"))
            self._room -= int(spent[count - 1]) if count else 0
            self._full |= count < len(ids)
        try:
            for kept, column in pairs if count else ():
                kept.put(ids[:count], column)
        except MemoryError:  # something else has taken the memory since, and a cache is only for speed
            self._full, count = True, 0
        return count


def _kept_columns(
    columns: Sequence[_Numbers | _Strings | None], fresh: Sequence[Value]
) -> list[tuple[_Numbers | _Strings, Value]]:
    return [(kept, column) for kept, column in zip(columns, fresh, strict=True) if kept]


def _default_budget(device: Device) -> int:
    if isinstance(device, Gpu):
        cuda = getattr(device.xp, "cuda", None)
        return int(cuda.runtime.memGetInfo()[0] if cuda else device.memory_bytes) // 2
    return free_bytes() // 2 // local_processes()
