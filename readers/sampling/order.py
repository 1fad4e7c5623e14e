"""Which records make up each batch. Batches are numbered on across epochs, and order is a pure function of that."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blobflow.readers.batch import Bounds, batch_bounds
from blobflow.readers.sampling.blocks import Blocks
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.store import Ids

GAPPED_STRIDE = 1 << 40  # more batches than any epoch has


class EndOfEpoch(Exception):
    """Raised in place of a batch by an order that learns where an epoch ends only when it gets there."""


class Order(ABC):
    """A sampler: maps batch numbers to record numbers. A run is consecutive batches that are loaded together."""

    size: int  # rows in a full batch, or in a typical one if `bounds` cuts them unevenly
    has_gaps = False  # batch numbers jump at the end of an epoch, so prefetching stops there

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
        """How many batches from `first`, up to `most`, can form a run. Only the last may have padding."""

    @abstractmethod
    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        """The record numbers of a run, and how many of them are real. The rest are padding."""

    def bounds(self, first: int, batches: int, rows: int) -> Bounds:
        """Cuts the rows of a run into its batches. By default all but the last are full."""
        return batch_bounds(rows, self.size)

    def check(self, ids: Ids) -> None:  # noqa: B027 (most orders can place any record)
        """Raises BadRecord for a record that fits in no batch."""

    def repeats(self, first: int, batches: int) -> Ids | None:
        """For each row of a run, a number that tells its record's occurrences in an epoch apart. None means all 0."""
        return None

    def upcoming(self, first: int, batches: int) -> Ids:
        """The records whose pages to prefetch for a run. See `needs` for which runs cover a batch."""
        return self.records(first, batches)[0]

    def needs(self, number: int) -> range:
        """The batches whose `upcoming` records must be prefetched before batch `number` is loaded."""
        return range(number, number + 1)


class ByEpoch(Order):
    """An order whose batch `b` of epoch `e` has the number `e * stride + b`.

    If epochs can differ in their number of batches, the stride is larger than any, and each ends in a gap.
    """

    seed: int
    has_gaps = True

    @property
    def stride(self) -> int:
        return GAPPED_STRIDE

    def batches_in(self, epoch: int) -> int:
        return self.stride

    def length(self, epochs: range) -> int:
        """The number of batches in these epochs, when each is read from its start."""
        return self.stride * len(epochs)

    def locate(self, number: int) -> tuple[int, int]:
        """The epoch and batch that have this number, or that follow the gap which it is in."""
        epoch, batch = divmod(number, self.stride)
        return (epoch, batch) if batch < self.batches_in(epoch) else (epoch + 1, 0)

    def number_of(self, epoch: int, batch: int) -> int:
        """The number of the batch that comes `batch` batches after the start of this epoch."""
        while self.has_gaps and 0 < self.batches_in(epoch) <= batch:
            epoch, batch = epoch + 1, batch - self.batches_in(epoch)
        return epoch * self.stride + batch

    def step(self, number: int) -> int:
        """The batch's part of the RNG key for the random operators of a net."""
        return number

    def epoch_end(self, number: int) -> int:
        epoch = number // self.stride
        return epoch * self.stride + self.batches_in(epoch)

    def seed_and_epoch(self, number: int) -> tuple[int, int]:
        return self.seed, number // self.stride


@dataclass(frozen=True)
class Epochs(ByEpoch):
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

    has_gaps = False

    @property
    def scatters(self) -> bool:
        return not self.blocks and (self.shuffle or bool(self.selection and self.selection.scatters))

    def covers(self, records: int) -> bool:
        return 2 * self.count >= records

    @property
    def dealt(self) -> int:
        """How many positions the shards share."""
        return self.count

    @cached_property
    def positions(self) -> range:
        if self.strided:
            return range(self.shard_id, self.dealt, self.num_shards)
        return range(self.dealt * self.shard_id // self.num_shards, self.dealt * (self.shard_id + 1) // self.num_shards)

    @cached_property
    def batches(self) -> int:
        """The batches in one epoch. With `drop` the smallest shard sets it, with `pad` or `even` the largest."""
        if self.last_batch == "drop":
            return self.dealt // self.num_shards // self.size
        rows = -(-self.dealt // self.num_shards) if self.last_batch != "partial" else len(self.positions)
        return -(-rows // self.size)

    @cached_property
    def stride(self) -> int:
        return self.batches

    def locate(self, number: int) -> tuple[int, int]:
        return divmod(number, self.batches)

    @property
    def rule(self) -> str:
        """`last_batch`, but "partial" where `even` comes to the same for every shard."""
        even_anyway = self.dealt % self.num_shards == 0 or self.dealt // self.num_shards % self.size
        return "partial" if self.last_batch == "even" and even_anyway else self.last_batch

    @cached_property
    def _halves(self) -> bool:
        """Whether this shard would be one batch short, and so gives its last one in two halves."""
        return self.last_batch == "even" and len(self.positions) <= (self.batches - 1) * self.size

    def _start(self, batch: int) -> int:
        """Where a batch of an epoch starts among `positions`."""
        second_half = batch == self.batches - 1 and batch > 0 and self._halves
        return batch * self.size - (self.size // 2 if second_half else 0)

    def offsets_from(self, batch: int) -> range:
        """The offsets in `positions` that are left after so many batches, those that `drop` leaves out included."""
        return range(len(self.positions))[self._start(min(batch, self.batches)) :]

    def placed(self, offsets: range, epoch: int, mixed: bool) -> Ids:
        """Maps this shard's offsets to positions in the epoch. Unless `mixed`, blocks stay whole."""
        if self.blocks:
            return (self.blocks.mixed if mixed else self.blocks.unmixed)(self.positions, offsets, self.seed, epoch)
        taken = self.positions[offsets.start : offsets.stop]
        return np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)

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
        offsets = range(len(self.positions))[self._start(batch) : self._start(batch + batches)]
        ids = self.placed(offsets, epoch, mixed)
        if self.last_batch == "pad" and len(ids) < batches * self.size:
            last = ids[-1] if len(ids) else self.positions[-1] if self.positions else self.count - 1
            ids = np.concatenate([ids, np.full(batches * self.size - len(ids), last)])
        if self.blocks:
            ids = self.blocks.records(ids, self.count, self.seed, epoch)
        elif self.shuffle:
            from blobflow.readers.sampling.order_kernels import permute

            permute(ids, np.empty_like(ids), self.count, self.seed, epoch)
        return ids, len(offsets)


class Planned(ByEpoch):
    """An order that has a plan for each epoch: another order, of which it uses only that epoch.

    `whole` is the order that the plans are made from. Any thread may call it.
    """

    def __init__(self, whole: Epochs) -> None:
        self._whole, self.size, self.seed = whole, whole.size, whole.seed

    @abstractmethod
    def plan(self, epoch: int) -> ByEpoch:
        """Returns an order without gaps. It is called for every batch, so a slow one must be cached."""

    def _inner(self, number: int) -> tuple[ByEpoch, int, int]:
        """Returns a batch's plan, its number there, and the batches left in its epoch. In a gap there are none."""
        epoch, batch = divmod(number, self.stride)
        plan = self.plan(epoch)
        return plan, epoch * plan.stride + batch, max(0, plan.stride - batch)

    @property
    def scatters(self) -> bool:
        return self._whole.scatters

    def covers(self, records: int) -> bool:
        return self._whole.covers(records)

    def batches_in(self, epoch: int) -> int:
        return self.plan(epoch).stride

    def run_length(self, first: int, most: int) -> int:
        plan, number, left = self._inner(first)
        return plan.run_length(number, most) if left else most

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        plan, number, _ = self._inner(first)
        return plan.records(number, batches)

    def bounds(self, first: int, batches: int, rows: int) -> Bounds:
        plan, number, _ = self._inner(first)
        return plan.bounds(number, batches, rows)

    def repeats(self, first: int, batches: int) -> Ids | None:
        plan, number, _ = self._inner(first)
        return plan.repeats(number, batches)

    def upcoming(self, first: int, batches: int) -> Ids:
        plan, number, left = self._inner(first)
        return plan.upcoming(number, batches) if left else np.empty(0, np.int64)

    def needs(self, number: int) -> range:
        plan, inner, _ = self._inner(number)
        needed = plan.needs(inner)
        return range(needed.start - inner + number, needed.stop - inner + number)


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
