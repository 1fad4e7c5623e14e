"""Batches of records that have like lengths.

An epoch's order is cut into pools. Each pool is sorted by length and cut into batches, which then come in a random
order. The shards take consecutive parts of the list of all batches, so each of them needs every record's length.
Saved reader states rely on this exact order, so it must never change.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.batch import Bounds
from blobflow.readers.sampling.order import ByEpoch, Epochs, Planned
from blobflow.readers.sampling.resharding import History
from blobflow.readers.sampling.selection import permutation
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.memory.bounded_cache import Memo
from blobflow.runtime.transforms.sample_context import BadRecord

Spans: TypeAlias = Array  # a row for each batch: its first place in the sorted pools, and the place after its last

_LOCAL_BATCHES = 256  # in a pool, where the order keeps neighbouring records together
_MOST_POOLED = 1 << 22  # records, where it does not
_CACHED = 4  # plans, and sorted pools


@cache
def _steps() -> Ids:
    """The lengths at which a new class begins. Records whose lengths differ by under 5% may count as alike."""
    steps = [1]
    while steps[-1] < 1 << 40:
        steps.append(steps[-1] + max(1, steps[-1] // 20))
    return np.array(steps, np.int64)


@dataclass(frozen=True, eq=False)
class Lengths:
    """Puts records in classes of like shapes. The order within a class is left to the shuffle."""

    field: str
    max_tokens: int | None
    classes: Array  # of each record, from the shortest up
    shapes: Array  # for each class, the shape that all its records can be padded to
    too_long: dict[int, int]  # the size of each record that exceeds `max_tokens` by itself

    @classmethod
    def of(cls, field: str, shapes: Array, max_tokens: int | None) -> Self:
        """Takes a row of `shapes` for each record."""
        sizes = shapes.prod(axis=1, dtype=np.int64)
        over = np.flatnonzero(sizes > (max_tokens or np.inf))
        too_long = dict(zip(over.tolist(), sizes[over].tolist(), strict=True))
        del sizes
        if too_long:  # they are left out when they are loaded, so they take no room
            shapes = shapes.copy()
            shapes[over] = 0
        classes = np.zeros(len(shapes), np.uint8)
        for lengths in shapes.T:
            keys = classes * np.int64(len(_steps()) + 1) + _steps().searchsorted(lengths, "right")
            ranks = np.bincount(keys, minlength=1).astype(bool).cumsum() - 1
            classes = ranks.astype(np.min_scalar_type(max(0, ranks[-1])))[keys]
        largest = np.zeros((shapes.shape[1], int(classes.max(initial=0)) + 1), shapes.dtype)
        for out, lengths in zip(largest, shapes.T, strict=True):
            np.maximum.at(out, classes, lengths)
        return cls(field, max_tokens, classes, largest.T.astype(np.int64), too_long)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(hashlib.sha256(self.classes.data).digest() + self.shapes.tobytes()).hexdigest()[:32]

    def refusal(self, record: int) -> DataError:
        return DataError(
            f'field "{self.field}" has {self.too_long[record]:,} elements, but max_tokens is {self.max_tokens:,}',
            'raise max_tokens, shorten the record, or leave it out with on_error="skip" or indices=',
        )

    def batch_sizes(self, classes: Array, most: int) -> list[int]:
        """Cuts records of these classes, once they are sorted, into batches of at most `most` rows."""
        if not (limit := self.max_tokens):
            return [most] * (len(classes) // most) + [len(classes) % most] * bool(len(classes) % most)

        def room(shape: Sequence[int]) -> int:
            return min(most, max(1, limit // max(1, math.prod(shape))))

        counts, sizes, held = np.bincount(classes), [], 0
        padded: list[int] = []
        present = np.flatnonzero(counts)
        for count, shape in zip(counts[present].tolist(), self.shapes[present].tolist(), strict=True):
            if held:  # the records left over from shorter classes begin a batch
                padded = list(map(max, padded, shape))
                joining = min(count, max(0, room(padded) - held))
                held, count = held + joining, count - joining
                if not count:
                    continue
                sizes.append(held)
            sizes += [room(shape)] * (count // room(shape))
            held, padded = count % room(shape), shape
        return sizes + [held] * bool(held)


def spans_of(sizes: Sequence[int], first: int = 0) -> Spans:
    ends = first + offsets_of(sizes)
    return np.column_stack([ends[:-1], ends[1:]])


def split_into(spans: Spans, count: int) -> Spans:
    """Halves the batches with the most records until there are `count`. If none has two, it adds empty ones."""
    while len(spans) < count and (rows := spans[:, 1] - spans[:, 0]).max(initial=0) > 1:
        largest = np.argsort(rows, kind="stable")[::-1][: count - len(spans)]
        chosen = np.sort(largest[rows[largest] > max(1, rows.max() // 2)])
        middles = spans[chosen, 1] - rows[chosen] // 2
        spans = np.insert(spans, chosen, np.column_stack([spans[chosen, 0], middles]), axis=0)
        spans[chosen + np.arange(1, len(chosen) + 1), 0] = middles
    return _with_empty(spans, count)


def _with_empty(spans: Spans, count: int) -> Spans:
    return np.concatenate([spans, np.tile(spans[-1:, :1], (count - len(spans), 2))]) if count > len(spans) else spans


class _Pools:
    """The unsharded order of an epoch, in pools that are each sorted by length when they are first needed."""

    def __init__(self, order: Epochs, lengths: Lengths, typical_rows: int) -> None:
        self._order = replace(order, size=1, last_batch="partial", num_shards=1, shard_id=0, strided=False)
        self._classes, self._sorted = lengths.classes, Memo[tuple[int, int], tuple[Ids, Ids | None]](_CACHED)
        unit = 1 if lengths.max_tokens else order.size  # so that only an epoch's last batch is short
        count = order.count - order.count % unit * (order.last_batch == "drop")
        fits_window = order.blocks and count <= order.blocks.size * order.blocks.window
        pools = -(-count // (_MOST_POOLED if order.scatters or fits_window else _LOCAL_BATCHES * typical_rows))
        self.edges = np.unique([count, *(count // unit * pool // pools * unit for pool in range(pools))])

    def classes(self, epoch: int, first: int, stop: int) -> Array:
        return self._classes[self._order.records(epoch * self._order.count + first, stop - first)[0]]

    def _sort(self, epoch: int, pool: int) -> tuple[Ids, Ids | None]:
        first, stop = self.edges[pool : pool + 2].tolist()
        run = epoch * self._order.count + first, stop - first
        ids, repeats = self._order.records(*run)[0], self._order.repeats(*run)
        order = np.argsort(self._classes[ids], kind="stable")
        return ids[order], None if repeats is None else repeats[order]

    def at(self, epoch: int, places: Ids) -> tuple[Ids, Ids | None]:
        """Returns the records at these places of the sorted pools, and their `repeats`."""
        pools = self.edges.searchsorted(places, "right") - 1
        ids, repeats = np.empty_like(places), None
        for pool in np.unique(pools).tolist():
            own_ids, own_repeats = self._sorted.get((epoch, pool), lambda: self._sort(epoch, pool))  # noqa: B023
            rows = np.flatnonzero(pools == pool)
            ids[rows] = own_ids[within := places[rows] - self.edges[pool]]
            if own_repeats is not None:
                repeats = np.empty_like(places) if repeats is None else repeats
                repeats[rows] = own_repeats[within]
        return ids, repeats


class _Share(ByEpoch):
    """One shard's batches of one epoch. A batch with fewer than `padded_to` records is padded with its last."""

    has_gaps = False

    def __init__(self, pools: _Pools, epoch: int, spans: Spans, padded_to: int) -> None:
        self._pools, self._epoch, self._spans, self._padded_to = pools, epoch, spans, padded_to

    @property
    def stride(self) -> int:
        return len(self._spans)

    def _run(self, first: int, batches: int) -> tuple[Ids, Ids]:
        """Returns the first place of each batch of a run, and its number of records."""
        starts, stops = self._spans[first % self.stride :][:batches].T
        return starts, stops - starts

    def _rows(self, first: int, batches: int) -> tuple[Ids, Ids | None, int]:
        starts, counts = self._run(first, batches)
        places = np.arange(real := int(counts.sum())) + (starts - offsets_of(counts)[:-1]).repeat(counts)
        padding = np.full(max(0, self._padded_to - counts[-1]), starts[-1] + max(0, counts[-1] - 1))
        return *self._pools.at(self._epoch, np.concatenate([places, padding])), real

    def run_length(self, first: int, most: int) -> int:
        counts = self._run(first, most)[1]
        return int(min([len(counts), *np.flatnonzero(counts < self._padded_to)[:1] + 1]))

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        ids, _, real = self._rows(first, batches)
        return ids, real

    def repeats(self, first: int, batches: int) -> Ids | None:
        return self._rows(first, batches)[1]

    def bounds(self, first: int, batches: int, rows: int) -> Bounds:
        return list(pairwise(offsets_of(np.maximum(self._run(first, batches)[1], self._padded_to)).tolist()))


class Buckets(Planned):
    """Regroups the epochs of `whole` by length. Every shard gets equally many batches.

    Trainers take a loader's length once and stop each epoch there, so epochs have equally many batches too: where the
    number depends on chance, a few batches are halved to reach one that an epoch is very unlikely to exceed.
    """

    def __init__(self, whole: Epochs, lengths: Lengths, shuffle: bool, history: History | None) -> None:
        super().__init__(whole)
        self._lengths, self._shuffle, self._history = lengths, shuffle, history
        if lengths.max_tokens:
            counts = np.bincount(lengths.classes, minlength=len(lengths.shapes))
            mean = int(counts @ lengths.shapes.prod(axis=1)) // max(1, int(counts[lengths.shapes.all(axis=1)].sum()))
            self.size = min(whole.size, max(1, lengths.max_tokens // max(1, mean)))
        self._pools, self._plans = _Pools(whole, lengths, self.size), Memo[int, _Share](_CACHED)
        self._counts: dict[int, int] = {}  # the batches that each epoch needs, over all shards
        is_fixed = whole.selection is None or whole.selection.is_fixed
        self._is_steady = not lengths.max_tokens or is_fixed and (len(self._pools.edges) <= 2 or not shuffle)

    @property
    def pooled_rows(self) -> int:
        return int(np.diff(self._pools.edges).max(initial=0))

    def _cut(self, epoch: int) -> Spans:
        """Returns the batches of all shards."""
        pools = [spans_of([])]
        for pool, (first, stop) in enumerate(pairwise(self._pools.edges.tolist())):
            classes = self._pools.classes(epoch, first, stop)
            spans = spans_of(self._lengths.batch_sizes(classes, self._whole.size), first)
            pools.append(spans[permutation(len(spans), self.seed, epoch, -2 - pool)] if self._shuffle else spans)
        spans = np.concatenate(pools)
        self._counts[0 if self._is_steady else epoch] = len(spans)
        return spans

    def _count(self, epoch: int) -> int:
        """The batches of all shards in an epoch, after any are halved to make the epochs alike."""
        first, own = (
            self._counts.get(number) or len(self._cut(number)) for number in (0, epoch * (not self._is_steady))
        )
        return first if self._is_steady else max(own, min(first + math.isqrt(first) + 1, self._whole.count))

    def _deal(self, spans: Spans, shards: int, last_batch: str) -> tuple[Array, Spans]:
        """Returns the spans by shard, and those that `drop` leaves out."""
        each = self._each(len(spans), shards)
        if last_batch != "drop":
            is_full = last_batch == "pad" and not self._lengths.max_tokens
            spans = (_with_empty if is_full else split_into)(spans, each * shards)
        return spans[: each * shards].reshape(shards, each, 2), spans[each * shards :]

    def _each(self, batches: int, shards: int) -> int:
        return batches // shards if self._whole.last_batch == "drop" else -(-batches // shards)

    def _share(self, epoch: int) -> _Share:
        whole, spans = self._whole, self._cut(epoch)
        spans = split_into(spans, self._count(epoch))
        for stint in self._history.stints if self._history and self._history.epoch == epoch else ():
            dealt, dropped = self._deal(spans, stint.num_shards, stint.last_batch)
            spans = np.concatenate([dealt[:, stint.batches :].reshape(-1, 2), dropped])
            spans = spans[spans[:, 1] > spans[:, 0]]
        own = self._deal(spans, whole.num_shards, whole.last_batch)[0][whole.shard_id].copy()
        padded_to = 0 if whole.last_batch != "pad" else 1 if self._lengths.max_tokens else whole.size
        return _Share(self._pools, epoch, own, padded_to)

    def plan(self, epoch: int) -> _Share:
        return self._plans.get(epoch, lambda: self._share(epoch))

    def length(self, epochs: range) -> int:
        if self._is_steady:
            return self._each(self._count(0), self._whole.num_shards) * len(epochs)
        return sum(self._each(self._count(epoch), self._whole.num_shards) for epoch in epochs)

    def check(self, ids: Ids) -> None:
        if self._lengths.too_long:
            for row in np.flatnonzero(np.isin(ids, self._too_long))[:1].tolist():
                raise BadRecord(row, self._lengths.refusal(int(ids[row])))

    @cached_property
    def _too_long(self) -> Ids:
        return np.fromiter(self._lengths.too_long, np.int64)
