"""Which records make up each batch. Batches are numbered on across epochs, and order is a pure function of that."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blobflow.readers.sampling.blocks import Blocks
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.store import Ids


class Order(ABC):
    """A sampler: maps batch numbers to record numbers. A run is consecutive batches that are loaded together."""

    size: int  # rows in a full batch

    @property
    def scatters(self) -> bool:
        """Whether consecutive rows come from distant places in the data set."""
        return False

    def covers(self, records: int) -> bool:
        """Whether an epoch reads at least half of a data set with this many records."""
        return True

    def epoch_end(self, number: int) -> int:
        """The number of the first batch after this batch's epoch."""
        return sys.maxsize

    @abstractmethod
    def seed_and_epoch(self, number: int) -> tuple[int, int]:
        """The seed and the epoch of the RNG key for batch `number`."""

    @abstractmethod
    def run_length(self, first: int, most: int) -> int:
        """How many batches from `first`, up to `most`, can form a run: all but the last must be full."""

    @abstractmethod
    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        """The record numbers of a run, and how many of them are real. The rest are padding."""

    def repeats(self, first: int, batches: int) -> Ids | None:
        """For each row of a run, a number that tells its record's occurrences in an epoch apart. None means all 0."""
        return None

    def upcoming(self, first: int, batches: int) -> Ids:
        """The records whose pages to prefetch for a run. See `needs` for which runs cover a batch."""
        return self.records(first, batches)[0]

    def needs(self, number: int) -> range:
        """The batches whose `upcoming` records must be prefetched before batch `number` is loaded."""
        return range(number, number + 1)


@dataclass(frozen=True)
class Epochs(Order):
    """Each epoch has one permutation, which the shards cut into consecutive parts.

    With `strided`, shards take its positions round-robin instead, which is how Caffe2 shards a database.
    """

    count: int
    size: int
    shuffle: bool = False
    seed: int = 0
    last_batch: str = "partial"
    num_shards: int = 1
    shard_id: int = 0
    strided: bool = False
    selection: Selection | None = None  # if given, `count` is the selection's
    blocks: Blocks | None = None  # for a block shuffle, which is never `strided`

    @property
    def scatters(self) -> bool:
        return not self.blocks and (self.shuffle or self.selection is not None)

    def covers(self, records: int) -> bool:
        return 2 * self.count >= records

    @cached_property
    def positions(self) -> range:
        if self.strided:
            return range(self.shard_id, self.count, self.num_shards)
        return range(self.count * self.shard_id // self.num_shards, self.count * (self.shard_id + 1) // self.num_shards)

    @cached_property
    def batches(self) -> int:
        """The batches in one epoch. With `drop` the smallest shard sets it, with `pad` or `even` the largest."""
        if self.last_batch == "drop":
            return self.count // self.num_shards // self.size
        rows = -(-self.count // self.num_shards) if self.last_batch != "partial" else len(self.positions)
        return -(-rows // self.size)

    @property
    def rule(self) -> str:
        """`last_batch`, but "partial" where `even` comes to the same for every shard."""
        even_anyway = self.count % self.num_shards == 0 or self.count // self.num_shards % self.size
        return "partial" if self.last_batch == "even" and even_anyway else self.last_batch

    @cached_property
    def _halves(self) -> bool:
        """Whether this shard would be one batch short, and so gives its last one in two halves."""
        return self.last_batch == "even" and len(self.positions) <= (self.batches - 1) * self.size

    def _start(self, batch: int) -> int:
        """Where a batch of an epoch starts among `positions`."""
        second_half = batch == self.batches - 1 and batch > 0 and self._halves
        return batch * self.size - (self.size // 2 if second_half else 0)

    def epoch_end(self, number: int) -> int:
        return (number // self.batches + 1) * self.batches

    def seed_and_epoch(self, number: int) -> tuple[int, int]:
        return self.seed, number // self.batches

    def run_length(self, first: int, most: int) -> int:
        left = self.batches - first % self.batches
        return min(most, left - 1 if left > 1 and self._halves else left)

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        entries, real = self._entries(first, batches)
        return self.selection.records(entries, *self.seed_and_epoch(first)) if self.selection else entries, real

    def repeats(self, first: int, batches: int) -> Ids | None:
        return self.selection.repeats(self._entries(first, batches)[0]) if self.selection else None

    def upcoming(self, first: int, batches: int) -> Ids:
        entries = self._entries(first, batches, mixed=False)[0]
        return self.selection.records(entries, *self.seed_and_epoch(first)) if self.selection else entries

    def needs(self, number: int) -> range:
        """Under a block shuffle, the batches of its windows."""
        batch = number % self.batches
        offsets = range(len(self.positions))[self._start(batch) : self._start(batch + 1)]
        if not (self.blocks and offsets):
            return super().needs(number)
        low, high = (self.blocks.window_at(self.positions, offset) for offset in (offsets[0], offsets[-1]))
        stop = min(max(-(-high.stop // self.size), batch + 1), self.batches)
        return range(number - batch + low.start // self.size, number - batch + stop)

    def _entries(self, first: int, batches: int, mixed: bool = True) -> tuple[Ids, int]:
        """Like `records`, but with a selection these are places in it. Unless `mixed`, blocks stay whole."""
        epoch, batch = divmod(first, self.batches)
        cut = slice(self._start(batch), self._start(batch + batches))
        taken = self.positions[cut]
        if self.blocks and mixed:
            ids = self.blocks.mixed(self.positions, range(len(self.positions))[cut], self.seed, epoch)
        else:
            ids = np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)
        if self.last_batch == "pad" and len(ids) < batches * self.size:
            last = ids[-1] if len(ids) else self.positions[-1] if self.positions else self.count - 1
            ids = np.concatenate([ids, np.full(batches * self.size - len(ids), last)])
        if self.blocks:
            ids = self.blocks.records(ids, self.count, self.seed, epoch)
        elif self.shuffle:
            from blobflow.readers.sampling.order_kernels import permute

            permute(ids, np.empty_like(ids), self.count, self.seed, epoch)
        return ids, len(taken)


@dataclass(frozen=True)
class Cycle(Order):
    """Caffe2's order: a shard's rows from `origin` on, repeated without end, with batches that span the end."""

    rows: range
    size: int
    origin: int

    def seed_and_epoch(self, number: int) -> tuple[int, int]:
        return 0, self.origin + number * self.size  # it has no epochs, so every batch counts as one

    def run_length(self, first: int, most: int) -> int:
        return most

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        start = self.origin + first * self.size
        turns = np.arange(start, start + batches * self.size, dtype=np.int64) % len(self.rows)
        return turns * self.rows.step + self.rows.start, len(turns)
