"""Finishing an epoch on another number of shards than the one that began it.

The shards of a job run in step, so one shard's count of batches tells which records all of them have delivered. The
others are joined, in the order in which they would have come, and dealt out again. That may happen many times.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from blobflow.readers.sampling.order import Epochs, Order, Planned
from blobflow.readers.stores.store import Ids


class Stint(NamedTuple):
    """A part of an epoch: how it was dealt out, and how many batches each shard delivered."""

    num_shards: int
    batch_size: int
    last_batch: str
    strided: bool
    batches: int


class History(NamedTuple):
    """The stints in which the start of an epoch was read. With none, other shards read only the epochs before."""

    epoch: int
    stints: tuple[Stint, ...]


@dataclass(frozen=True)
class Remainder(Epochs):
    """What is left of one epoch, dealt out in consecutive parts. A span is some offsets of one of its first shards."""

    spans: tuple[tuple[Epochs, range], ...] = field(default=(), repr=False)
    ends: tuple[int, ...] = field(default=(0,), repr=False)  # the running total of the spans' lengths, from 0

    @property
    def dealt(self) -> int:
        return self.ends[-1]

    def spans_at(self, offsets: range) -> Iterator[tuple[Epochs, range]]:
        """Yields the parts of the spans that these offsets of this shard stand for."""
        wanted = self.positions[offsets.start : offsets.stop]
        at, number = wanted.start, bisect_right(self.ends, wanted.start) - 1
        while at < wanted.stop:
            shard, span = self.spans[number]
            yield shard, span[at - self.ends[number] : wanted.stop - self.ends[number]]
            number += 1
            at = self.ends[number]

    def placed(self, offsets: range, epoch: int, mixed: bool) -> Ids:
        parts = [shard.placed(span, epoch, True) for shard, span in self.spans_at(offsets)]
        return np.concatenate([np.empty(0, np.int64), *parts])

    needs = Order.needs  # a span may begin inside a window, so only each batch's own records are prefetched


def remainder(order: Epochs, stints: Sequence[Stint]) -> Epochs:
    """Returns `order` for what these stints have left of an epoch."""
    dealt, own = order, {member.name: getattr(order, member.name) for member in fields(Epochs)}
    own["strided"] = False
    for stint in stints:
        layout = {"num_shards": stint.num_shards, "size": max(1, stint.batch_size), "last_batch": stint.last_batch}
        spans: list[tuple[Epochs, range]] = []
        for shard_id in range(stint.num_shards):
            shard = replace(dealt, shard_id=shard_id, strided=stint.strided and dealt is order, **layout)  # type: ignore[arg-type]
            if left := shard.offsets_from(stint.batches):
                spans += shard.spans_at(left) if isinstance(shard, Remainder) else [(shard, left)]
        ends = tuple(accumulate((len(span) for _, span in spans), initial=0))
        dealt = Remainder(**own, spans=tuple(spans), ends=ends)
    return dealt


class Resharded(Planned):
    """An order in which one epoch has only the records that its history has left."""

    def __init__(self, whole: Epochs, history: History) -> None:
        super().__init__(whole)
        self._history = history

    @cached_property
    def _rest(self) -> Epochs:
        return remainder(self._whole, self._history.stints)

    def plan(self, epoch: int) -> Epochs:
        return self._rest if epoch == self._history.epoch else self._whole

    def length(self, epochs: range) -> int:
        return self._whole.length(epochs)

    def step(self, number: int) -> int:
        """Later epochs draw the same random numbers as on a reader that has had these shards all along."""
        plan, inner, _ = self._inner(number)
        return inner if plan is self._whole else -1 - number
