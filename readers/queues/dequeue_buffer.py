"""Records that have left a queue but are not yet in a batch. They cannot be read again, so they are never dropped."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import attrgetter, iadd, itemgetter
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.queues.packed import PackedRecords, PackedStrings, unpacked
from blobflow.readers.queues.queue import BlobsQueue, Entry
from blobflow.readers.stores.store import show_key
from blobflow.runtime.ir.values import Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.threads.interrupts import Undo

Key: TypeAlias = int | bytes  # a record's key, or else its number


@dataclass
class BufferedRecords:
    """A dequeue buffer's contents. The queue owns them, so a new reader continues with what the last one dequeued."""

    incoming: deque[Entry] = field(default_factory=deque)  # not yet split into records
    records: list[Any] = field(default_factory=list)
    keys: Any = range(0)  # a range while the keys are consecutive numbers, else a list
    start: int = 0  # the records before this index have been delivered
    seen: int = 0  # how many records have ever entered the buffer
    lock: "threading.RLock" = field(default_factory=new_lock)


class DequeueBuffer:
    """Splits a queue's entries into records, and holds those until they are delivered.

    A record is a whole entry or, with `value_index`, one of the strings in that blob of an entry. Each has a key, or
    else its number. A reader holds `lock` for every method but `wait`.
    Records move in steps that no interrupt divides; see `runtime/threads/interrupts.py`.
    """

    def __init__(
        self, queue: BlobsQueue, value_index: int | None = None, key_index: int = -1, timeout: float | None = None
    ) -> None:
        self._value_index, self._key_index, self._timeout = value_index, key_index, timeout
        self.held: BufferedRecords = queue.dequeue_buffers.setdefault(value_index, BufferedRecords())
        self.queue, self.lock = queue, self.held.lock
        self.holds_strings = value_index is not None
        self._per_entry = 0

    @property
    def seen(self) -> int:
        return self.held.seen

    def __len__(self) -> int:
        return len(self.held.records) - self.held.start

    def fill(self, count: int) -> bool:
        """Dequeues just enough entries, without waiting. Returns True if it has `count` records or the queue ended."""
        incoming = self.held.incoming
        self.queue.withdraw_offer()
        while len(self) < count:
            if not incoming:
                ended = self.queue.move(self.entries_for(count), incoming)
                if not incoming:
                    return ended
            self._split(incoming)
        return True

    def wait(self, count: int, give_up: Callable[[], bool]) -> None:
        """Blocks until `fill` is worth another try. Other readers may add to the buffer meanwhile."""

        def served() -> bool:
            return len(self) >= count or bool(self.held.incoming) or give_up()

        self.queue.wait_for(self.entries_for(count), self._timeout, served=served)

    def entries_for(self, count: int) -> int:
        """Estimates how many more entries it takes to hold `count` records."""
        return max(1, -(-(count - len(self)) // self._per_entry)) if self._per_entry else 1

    def _split(self, incoming: deque[Entry]) -> None:
        try:
            records, keys, _ = self.records_of(list(incoming))
        except DataError:
            pass  # the loop below keeps the entries around the bad one
        else:
            self._append(records, keys)
            incoming.clear()
        while incoming:
            try:
                records, keys, _ = self.records_of([incoming[0]])
            except DataError:
                del incoming[0]
                raise
            self._append(records, keys)
            del incoming[0]

    def records_of(
        self, entries: list[Entry], in_place: bool = False
    ) -> tuple[Any, list[bytes] | None, list[int] | None]:
        """The entries' records; their keys, if they have any; and how many each holds, or None if each holds one.

        The records are a list, or with `in_place` they may be PackedRecords.
        """
        if self._value_index is None or not entries:
            self._per_entry = self._per_entry or len(entries[:1])
            return list(map(unpacked, entries)) if self.queue.may_hold_packed else entries, None, None
        records, counts = self._strings(entries, self._value_index, in_place)
        keys = None
        if self._key_index not in (-1, self._value_index):
            keys, key_counts = self._strings(entries, self._key_index)
            ones = [1] * len(entries)
            if (key_counts or ones) != (counts or ones):
                raise DataError(f"an entry of {self.queue.name} has {len(keys)} keys for {len(records)} records")
        self._per_entry = counts[-1] if counts else 1
        return records, keys, counts

    def _strings(self, entries: list[Entry], index: int, in_place: bool = False) -> tuple[Any, list[int] | None]:
        """The strings in one blob of each entry, with no Python for each entry where they are of one type."""
        blobs = list(map(itemgetter(index), entries))
        kinds = set(map(type, blobs))
        if kinds == {bytes}:
            return blobs, None
        if in_place and kinds == {PackedStrings}:
            return PackedRecords.of(blobs), [len(blob.sizes) for blob in blobs]
        if kinds == {np.ndarray} and set(map(attrgetter("dtype"), blobs)) == {STRING}:
            lists = list(map(np.ndarray.tolist, map(np.ndarray.ravel, blobs)))
        else:
            lists = [self._strings_in(blob, index) for blob in blobs]
        return reduce(iadd, lists, []), list(map(len, lists))

    def _strings_in(self, blob: Value, index: int) -> list[bytes]:
        if isinstance(blob, bytes):
            return [blob]
        if isinstance(blob, PackedStrings):
            return blob.tolist()
        if isinstance(blob, np.ndarray) and (blob.dtype == STRING or not blob.size):
            return blob.reshape(-1).tolist()
        raise DataError(
            f"blob {index} of an entry of {self.queue.name} is {spec_of(blob)}, but must hold byte strings",
            "put serialized records, as bytes or a list of bytes; to batch arrays, give CreateReader the queue itself",
        )

    def joined_keys(self, earlier: Sequence[Key], later: list[bytes] | None, count: int) -> Sequence[Key]:
        """`earlier` followed by the keys of `count` new records: `later`, or their numbers if that is None."""
        numbers = range(self.held.seen, self.held.seen + count)
        if not count:
            return earlier
        if later is None and (not earlier or type(earlier) is range):
            return range(numbers.start - len(earlier), numbers.stop)
        return [*earlier, *(numbers if later is None else later)]

    def _append(self, records: Sequence[Any], keys: Sequence[bytes] | None) -> None:
        held = self.held
        numbers = range(held.seen, held.seen + len(records))
        if keys is None and (not held.keys or type(held.keys) is range):
            held.keys = range(numbers.start - len(held.keys), numbers.stop)
        else:
            listed = self._key_list()
            listed += numbers if keys is None else keys
        held.records += records
        held.seen = numbers.stop

    def _key_list(self) -> list[Key]:
        if type(self.held.keys) is range:
            self.held.keys = list(self.held.keys)
        keys: list[Key] = self.held.keys
        return keys

    def shuffle_front(self, count: int, window: int, rng: np.random.Generator) -> None:
        """Brings `count` records, chosen at random from the first `window`, to the front."""
        records, keys, start = self.held.records, self._key_list(), self.held.start
        places = np.arange(start, start + min(count, len(self)))
        for here, there in zip(
            places.tolist(), rng.integers(places, start + min(window, len(self))).tolist(), strict=True
        ):
            records[here], records[there] = records[there], records[here]
            keys[here], keys[there] = keys[there], keys[here]

    def front(self, count: int) -> tuple[list[Any], Sequence[Key]]:
        span = slice(self.held.start, self.held.start + count)
        return self.held.records[span], self.held.keys[span]

    def hand_over(self, records: list[Any], keys: Sequence[Key], undo: Undo) -> None:
        """Removes the records that `front` returned, and appends to `undo` a function that puts them back."""
        held, count = self.held, len(records)
        undo += (partial(self._give_back, [(records, keys)]),)
        held.start += count
        if held.start >= len(self):
            held.records, held.keys, held.start = held.records[held.start :], held.keys[held.start :], 0

    def remove_at(self, row: int) -> None:
        keys = self._key_list()
        del self.held.records[self.held.start + row], keys[self.held.start + row]

    def _give_back(self, taken: list[tuple[list[Any], Sequence[Key]]]) -> None:
        with self.lock:
            self.queue.withdraw_offer()
            if taken:
                held, keys = self.held, self._key_list()
                held.records[held.start : held.start], keys[held.start : held.start] = taken[0]
                del taken[0]

    def source(self, key: Key) -> str:
        return f"{self.queue.name} at {f'key {show_key(key)}' if isinstance(key, bytes) else f'record {key}'}"
