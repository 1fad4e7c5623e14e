"""Records that have left a queue but are not yet in a batch. They cannot be read again, so they are never dropped."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.queue import BlobsQueue, Entry
from blobflow.readers.stores.base import show_key
from blobflow.runtime.blobs import spec_of
from blobflow.runtime.values import Value


@dataclass
class _Held:
    """It belongs to the queue, so a reader that is made again goes on with what the last one had taken out."""

    records: list[Any] = field(default_factory=list)
    keys: Any = range(0)  # a list only once a range cannot say it
    start: int = 0  # those before it are gone
    seen: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Backlog:
    """Each record is a whole entry, or with a `value_index`, one of the strings in that blob of an entry.

    Beside each record is its key, or else its number. A reader holds `lock` while it uses any of this.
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

    def fill(self, count: int) -> None:
        """Waits until it holds `count` records or the queue has ended. It takes no more entries than that needs."""
        while len(self) < count:
            wanted = -(-(count - len(self)) // self._per_entry) if self._per_entry else 1
            entries = self.queue.dequeue(wanted, self._timeout, any_number=True)
            if not entries:
                return
            self._add(entries)

    def _add(self, entries: list[Entry]) -> None:
        index = self._value_index
        records: list[Any] = entries if index is None else [entry[index] for entry in entries]
        if index is None or (self._key_index < 0 and set(map(type, records)) == {bytes}):
            self._append(records, None)
            self._per_entry = 1
            return
        for done, entry in enumerate(entries, 1):
            try:
                records = self._strings(entry, index)
                keys = self._strings(entry, self._key_index) if self._key_index not in (-1, index) else None
                if keys is not None and len(keys) != len(records):
                    raise DataError(f"an entry of {self.queue.name} has {len(keys)} keys for {len(records)} records")
            except DataError:
                self.queue.give_back(entries[done:])
                raise
            self._append(records, keys)
            self._per_entry = len(records)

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
        numbers = range(self._held.seen, self._held.seen + len(records))
        if keys is None and (not self._held.keys or type(self._held.keys) is range):
            self._held.keys = range(numbers.start - len(self._held.keys), numbers.stop)
        else:
            self._key_list().extend(numbers if keys is None else keys)
        self._held.records += records
        self._held.seen += len(records)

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

    def remove(self, count: int) -> None:
        """Removes records from the front."""
        self._held.start = min(self._held.start + count, len(self._held.records))
        if self._held.start >= len(self):
            self._held.records, self._held.keys, self._held.start = (
                self._held.records[self._held.start :],
                self._held.keys[self._held.start :],
                0,
            )

    def remove_at(self, row: int) -> None:
        del self._held.records[self._held.start + row], self._key_list()[self._held.start + row]

    def give_back(self, records: Sequence[Any], keys: Sequence[int | bytes]) -> None:
        with self.lock:
            self._held.records[self._held.start : self._held.start] = records
            self._key_list()[self._held.start : self._held.start] = keys

    def source(self, key: int | bytes) -> str:
        return f"{self.queue.name} at {f'key {show_key(key)}' if isinstance(key, bytes) else f'record {key}'}"
