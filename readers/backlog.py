"""Records that have left a queue but are not yet in a batch. They cannot be read again, so they are never dropped."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.queue import BlobsQueue, Entry
from blobflow.readers.stores.base import show_key
from blobflow.runtime.blobs import spec_of
from blobflow.runtime.forks import new_lock
from blobflow.runtime.interrupts import Undo
from blobflow.runtime.values import Value


@dataclass
class _Held:
    """It belongs to the queue, so a reader that is made again goes on with what the last one had taken out."""

    incoming: deque[Entry] = field(default_factory=deque)  # not yet split into records
    records: list[Any] = field(default_factory=list)
    keys: Any = range(0)  # a list only once a range cannot say it
    start: int = 0  # those before it are gone
    seen: int = 0
    lock: "threading.RLock" = field(default_factory=new_lock)


class Backlog:
    """Each record is a whole entry, or with a `value_index`, one of the strings in that blob of an entry.

    Beside each record is its key, or else its number. A reader holds `lock` while it uses any of this, but
    not to `wait`. Records move in steps that no interrupt divides; see `runtime/interrupts.py`.
    """

    def __init__(
        self, queue: BlobsQueue, value_index: int | None = None, key_index: int = -1, timeout: float | None = None
    ) -> None:
        self._value_index, self._key_index, self._timeout = value_index, key_index, timeout
        self._held: _Held = queue.backlogs.setdefault(value_index, _Held())
        self.queue, self.lock = queue, self._held.lock
        self.holds_strings = value_index is not None
        self._per_entry = 0

    @property
    def seen(self) -> int:
        return self._held.seen

    def __len__(self) -> int:
        return len(self._held.records) - self._held.start

    def fill(self, count: int) -> bool:
        """Whether it now holds `count` records or the queue has ended. It takes no more entries than that needs."""
        incoming = self._held.incoming
        while len(self) < count:
            if not incoming:
                ended = self.queue.move(self._entries_for(count), incoming)
                if not incoming:
                    return ended
            self._split(incoming)
        return True

    def wait(self, count: int, give_up: Callable[[], bool]) -> None:
        """Until `fill` is worth another try. Other readers may add to the backlog meanwhile."""

        def served() -> bool:
            return len(self) >= count or bool(self._held.incoming) or give_up()

        self.queue.wait_for(self._entries_for(count), self._timeout, served=served)

    def _entries_for(self, count: int) -> int:
        return max(1, -(-(count - len(self)) // self._per_entry)) if self._per_entry else 1

    def _split(self, incoming: deque[Entry]) -> None:
        index = self._value_index
        records: list[Any] = list(incoming) if index is None else [entry[index] for entry in incoming]
        if index is None or (self._key_index < 0 and set(map(type, records)) == {bytes}):
            self._per_entry = 1
            self._append(records, None)
            incoming.clear()
        while incoming and index is not None:
            entry = incoming[0]
            try:
                records = self._strings(entry, index)
                keys = self._strings(entry, self._key_index) if self._key_index not in (-1, index) else None
                if keys is not None and len(keys) != len(records):
                    raise DataError(f"an entry of {self.queue.name} has {len(keys)} keys for {len(records)} records")
            except DataError:
                del incoming[0]
                raise
            self._per_entry = len(records)
            self._append(records, keys)
            del incoming[0]

    def _strings(self, entry: Entry, index: int) -> list[bytes]:
        blob: Value = entry[index]
        if isinstance(blob, bytes):
            return [blob]
        if isinstance(blob, np.ndarray) and (blob.dtype == STRING or not blob.size):
            return blob.reshape(-1).tolist()
        raise DataError(
            f"blob {index} of an entry of {self.queue.name} is {spec_of(blob)}, but must hold byte strings",
            "put serialized records, as bytes or a list of bytes; to batch arrays, give CreateReader the queue itself",
        )

    def _append(self, records: Sequence[Any], keys: Sequence[bytes] | None) -> None:
        held = self._held
        numbers = range(held.seen, held.seen + len(records))
        if keys is None and (not held.keys or type(held.keys) is range):
            held.keys = range(numbers.start - len(held.keys), numbers.stop)
        else:
            listed = self._key_list()
            listed += numbers if keys is None else keys
        held.records += records
        held.seen = numbers.stop

    def _key_list(self) -> list[int | bytes]:
        if type(self._held.keys) is range:
            self._held.keys = list(self._held.keys)
        keys: list[int | bytes] = self._held.keys
        return keys

    def draw(self, count: int, window: int, rng: np.random.Generator) -> None:
        """Brings `count` records, chosen at random from the first `window`, to the front."""
        records, keys, start = self._held.records, self._key_list(), self._held.start
        places = np.arange(start, start + min(count, len(self)))
        for here, there in zip(
            places.tolist(), rng.integers(places, start + min(window, len(self))).tolist(), strict=True
        ):
            records[here], records[there] = records[there], records[here]
            keys[here], keys[there] = keys[there], keys[here]

    def front(self, count: int) -> tuple[list[Any], Sequence[int | bytes]]:
        span = slice(self._held.start, self._held.start + count)
        return self._held.records[span], self._held.keys[span]

    def hand_over(self, records: list[Any], keys: Sequence[int | bytes], undo: Undo) -> None:
        """Removes what `front` gave, and adds to `undo` what gives it back."""
        held, count = self._held, len(records)
        undo += (partial(self._give_back, [(records, keys)]),)
        held.start += count
        if held.start >= len(self):
            held.records, held.keys, held.start = held.records[held.start :], held.keys[held.start :], 0

    def remove_at(self, row: int) -> None:
        keys = self._key_list()
        del self._held.records[self._held.start + row], keys[self._held.start + row]

    def _give_back(self, taken: list[tuple[list[Any], Sequence[int | bytes]]]) -> None:
        with self.lock:
            if taken:
                held, keys = self._held, self._key_list()
                held.records[held.start : held.start], keys[held.start : held.start] = taken[0]
                del taken[0]

    def source(self, key: int | bytes) -> str:
        return f"{self.queue.name} at {f'key {show_key(key)}' if isinstance(key, bytes) else f'record {key}'}"
