"""Offers several batches of a queue's records, which are parsed together but stay in the queue until accepted."""

import contextlib
import itertools
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.proto.errors import DataError
from blobflow.readers.queues.dequeue_buffer import DequeueBuffer
from blobflow.readers.queues.queue import Entry
from blobflow.readers.reader import Offer
from blobflow.runtime.threads.interrupts import popped

_FEW_BATCHES = 8  # enough to amortise the Python overhead of one offer


@dataclass
class Progress:
    """What a queue's reader shares with its offers."""

    delivered: int = 0  # records
    batches_ahead: int = _FEW_BATCHES  # the next offer's limit; it drops to 1 when an offer is withdrawn unused


class QueueOffer(Offer):
    """An offer of up to `most` full batches of `size` records. The caller holds the buffer's lock."""

    def __init__(self, buffer: DequeueBuffer, size: int, most: int, progress: Progress) -> None:
        super().__init__()
        self._queue, self._held, self._size, self._progress = buffer.queue, buffer.held, size, progress
        # For each batch: how many entries leave the queue, an iterator that pops them, and the buffer afterwards.
        self._moves: deque[tuple[int, Iterator[Entry], list[Any], Any, int]] = deque()
        self.records: Any = []  # a list, or PackedRecords
        self.keys: Sequence[int | bytes] = ()
        # With half of the queue, writers can refill the other half while these are parsed.
        count = max(self._queue.capacity // 2, buffer.entries_for(size * _FEW_BATCHES))
        entries = self._queue.peek(self, min(count, buffer.entries_for(size * most)))
        if not self._held.incoming:
            with contextlib.suppress(DataError):  # an entry that holds no records, which the reader's `take` reports
                self._plan(buffer, entries, most)

    def _plan(self, buffer: DequeueBuffer, entries: list[Any], most: int) -> None:
        """Works out what accepting each batch does to the queue and to the buffer."""
        size, popleft, seen = self._size, self._queue.entries.popleft, self._held.seen
        earlier, earlier_keys = buffer.front(size * most)
        later, later_keys, counts = buffer.records_of(entries if len(earlier) < size * most else [], in_place=True)
        records, keys = earlier + later if earlier else later, buffer.joined_keys(earlier_keys, later_keys, len(later))
        ends: Sequence[int] = (  # how many records there are after none, one, two... of the entries
            range(len(earlier), len(records) + 1)
            if counts is None
            else [*itertools.accumulate([len(earlier), *counts])]
        )
        stop, used = min(most, len(records) // size) * size, 0
        for first in range(0, stop, size):
            needed = bisect_left(ends, first + size)
            rest = slice(first + size, ends[needed]) if needed > used else slice(0)
            taken = popped(popleft, needed - used)
            self._moves.append((needed - used, taken, list(records[rest]), keys[rest], seen + ends[needed] - ends[0]))
            used = needed
        self.records, self.keys = records[:stop] if stop < len(records) else records, keys[:stop]

    def accept(self, batch: Any) -> bool:
        batches, moves, held = self.batches, self._moves, self._held
        if moves and self._queue.blocked_writers:
            self._queue.announce_room(moves[0][0])
        if not (self.is_open and batches and batches[0] is batch):
            return False
        count, taken, records, keys, seen = moves[0]
        if count:
            removed: list[Entry] = []
            removed += taken
            held.records, held.keys, held.start, held.seen = records, keys, 0, seen
        else:
            held.start += self._size
        self._progress.delivered += self._size
        del batches[0], moves[0]
        if not batches:
            self.transfer = None
        return True

    def withdraw(self) -> None:
        if self._moves:
            self._progress.batches_ahead = 1
        super().withdraw()
