"""The block shuffle: an order that a disk reads almost as fast as it reads in order.

Blocks of consecutive records come in a random order, and the records of a window of blocks are shuffled among
themselves. A table that is larger than its budget is always shuffled so. Saved reader states rely on these exact
orders, so they must never change.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from blobflow.readers.formats.tables.table import Tabular
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.store import Ids, Store
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.bounded_cache import Memo

BLOCK_BYTES = 1 << 20
_KEPT_TABLES = 16  # those of the last few epochs
WINDOW_BLOCKS = 256
# A window draws on so many of a table's row groups: the most, the least if they are huge, and the least that it may
# hold whole.
_MIXED_GROUPS, _HUGE_GROUPS, _WHOLE_GROUPS = 64, 16, 32
_SPAN_BUDGETS = 8  # row groups count as huge if `_MIXED_GROUPS` of them are more than so many budgets
_WINDOW_SHARE = 0.4  # of the budget, which holds two windows and the row groups at their ends
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Blocks:
    size: int  # records in a block
    window: int  # blocks that are shuffled together
    groups: Ids | None = None  # the store's `row_groups`, if those are the blocks. `size` is then their mean.

    @classmethod
    def of(cls, record_bytes: int, size: int | None, window: int, groups: Ids | None = None) -> Self:
        """By default the blocks are the row groups, or else the greatest power of two of records in BLOCK_BYTES."""
        if not size and groups is not None and groups[-1]:
            return cls(-(-int(groups[-1]) // (len(groups) - 1)), window, groups)
        return cls(size or 1 << (BLOCK_BYTES // record_bytes >> 1).bit_length(), window)

    def identity(self) -> dict[str, int]:
        """The entries of a saved state that must match for it to stand for the same order."""
        return {"block_size": self.size, "window_blocks": self.window}

    def window_at(self, shard: range, offset: int) -> range:
        """The offsets in a shard that share a window with this one. Windows have equal sizes, to mix equally well."""
        windows = -(-len(shard) // (self.size * self.window))
        number = ((offset + 1) * windows - 1) // len(shard)
        return range(number * len(shard) // windows, (number + 1) * len(shard) // windows)

    def mixed(self, shard: range, offsets: range, seed: int, epoch: int) -> Ids:
        """Shuffles offsets of a shard within their windows, which never span shards. Returns epoch positions."""
        positions, at = np.arange(offsets.start, offsets.stop, dtype=np.int64), offsets.start
        while at < offsets.stop:
            window = self.window_at(shard, at)
            part = positions[at - offsets.start : window.stop - offsets.start]
            part -= window.start
            _permute(part, len(window), seed + (shard[window.start] + 2) * _GOLDEN, epoch)
            part += shard[window.start]
            at = window.stop
        return positions

    def unmixed(self, shard: range, offsets: range, seed: int, epoch: int) -> Ids:
        """Like `mixed`, but each window's positions come in whole blocks."""
        return np.arange(offsets.start, offsets.stop, dtype=np.int64) + shard.start

    def records(self, positions: Ids, count: int, seed: int, epoch: int) -> Ids:
        """Maps positions to records by permuting whole blocks. Unless they are row groups, they start at new places
        in each epoch.
        """
        if self.groups is not None and self.groups[-1] == count:  # or the positions are in a list of `indices`
            order = _permute(np.arange(len(self.groups) - 1), len(self.groups) - 1, seed, epoch)
            ends = np.diff(self.groups)[order].cumsum()
            return np.asarray(positions + (self.groups[order + 1] - ends)[ends.searchsorted(positions, "right")])
        blocks, rows = np.divmod(positions, self.size)
        whole, turn = blocks < count // self.size, np.zeros(1, np.int64)
        blocks[whole] = _permute(blocks[whole], count // self.size, seed, epoch)
        ids: Ids = (blocks * self.size + rows + _permute(turn, count, seed + _GOLDEN, epoch)) % count
        return ids


@dataclass(frozen=True)
class TableBlocks(Blocks):
    """The shuffle of a table's row groups, in which each is decoded once an epoch.

    Row groups come in an order of which every stretch is spread evenly over the table, so that a window has all the
    labels of a sorted one. If a window holds too few whole row groups for that, each block of a shard then moves by
    up to half of `span` blocks, which mixes the row groups within that distance.
    """

    span: int = 0
    places: Ids | None = None  # with `indices`: their places in that list, by row. `groups` then divides those.
    _tables: Memo[object, Array] = field(default_factory=lambda: Memo(_KEPT_TABLES), compare=False, repr=False)

    def identity(self) -> dict[str, int]:
        return super().identity() | {"span_blocks": self.span}

    def mixed(self, shard: range, offsets: range, seed: int, epoch: int) -> Ids:
        return self._moved(super().mixed(shard, offsets, seed, epoch), shard, seed, epoch)

    def unmixed(self, shard: range, offsets: range, seed: int, epoch: int) -> Ids:
        return self._moved(super().unmixed(shard, offsets, seed, epoch), shard, seed, epoch)

    def _moved(self, positions: Ids, shard: range, seed: int, epoch: int) -> Ids:
        count = len(shard) // self.size  # a short last block stays
        if not (self.span and count):
            return positions

        def shifts() -> Array:
            numbers = np.arange(count)
            reach = min(self.span / 2, count) * (2 * _uniform(numbers + shard.start, seed + _GOLDEN, epoch) - 1)
            places = count - abs(count - abs(numbers + 0.5 + reach))  # reflected at the ends, which so mix as well
            return np.append((places.argsort(kind="stable") - numbers) * self.size, 0)

        table = self._tables.get((shard, seed, epoch), shifts)
        return np.asarray(positions + table[(positions - shard.start) // self.size])

    def records(self, positions: Ids, count: int, seed: int, epoch: int) -> Ids:
        def ends_and_shifts() -> Array:
            assert self.groups is not None
            order = _stratified(len(self.groups) - 1, seed, epoch)
            ends = np.diff(self.groups)[order].cumsum()
            return np.stack([ends, self.groups[order + 1] - ends])

        ends, shifts = self._tables.get((seed, epoch), ends_and_shifts)
        ids: Ids = positions + shifts[ends.searchsorted(positions, "right")]
        return ids if self.places is None else self.places[ids]


def blocks_for(
    store: Store, shuffle: int | str, size: int | None, window: int, selection: Selection | None = None
) -> Blocks | None:
    """Returns the blocks of a reader's order, or None if it has none. A table is told how its rows will be read."""
    groups = store.row_groups() if shuffle else None
    if isinstance(store, Tabular):
        is_drawn = selection is not None and selection.cumulative is not None
        store.is_shuffled, store.working_rows, store.spills = bool(shuffle) or is_drawn, None, False
        if groups is not None and len(store) and not is_drawn and not size:
            return _table_blocks(store, groups, None if window == WINDOW_BLOCKS else window, selection)
    return Blocks.of(store.record_size(), size, window, groups) if shuffle == "blocks" else None


def allow_reordering(store: Store, rows: int) -> None:
    """Tells a table that a later step shuffles stretches of so many rows of its order."""
    if isinstance(store, Tabular):
        store.reordered_rows = rows


def _table_blocks(store: Tabular, groups: Ids, window_groups: int | None, selection: Selection | None) -> Blocks | None:
    """Sizes windows by the table's budget, unless the user has said how many row groups to mix."""
    groups, places = np.unique(groups), None
    sizes = np.diff(groups)
    if selection is not None and selection.indices is not None:
        places = selection.indices.argsort(kind="stable")
        groups = selection.indices[places].searchsorted(groups)
        sizes, groups = sizes[np.diff(groups) > 0], np.unique(groups)
    rows, budget = int(sizes.sum()), max(1, store.budget_bytes // store.record_size())
    is_remote = store.tables[0].is_remote
    if not rows or (rows <= budget and not is_remote and not window_groups):
        return None
    typical = float((sizes / rows) @ sizes)  # the size of the row group that the average row is in
    window, mixed = budget * _WINDOW_SHARE, _MIXED_GROUPS
    if window_groups or is_remote:  # the first batch is not to wait for most of a download
        mixed = window_groups or min(max(len(sizes) // 4, 4), _MIXED_GROUPS)
        window = min(window, mixed * typical)
    span = 0.0
    if window < min(mixed, _WHOLE_GROUPS) * typical or (window_groups and window < mixed * typical):
        span = mixed * typical
        span = span if window_groups else min(span, max(_SPAN_BUDGETS * budget, _HUGE_GROUPS * typical))
    store.working_rows, store.spills = int(2 * (span + window + sizes.max()) + window * bool(span)), bool(span)
    share = int(groups[-1]) / rows  # of the decoded rows, those that the epoch has
    size = max(1, int(window * share / WINDOW_BLOCKS))
    return TableBlocks(size, max(1, int(window * share / size)), groups, -(-int(span * share) // size), places)


def _stratified(count: int, seed: int, epoch: int) -> Ids:
    """A random order in which every stretch is spread evenly: van der Corput's sequence under Owen's scrambling."""
    numbers, keys = np.arange(count), np.zeros(count, np.int64)
    bits = (count - 1).bit_length()
    for level in range(bits):
        flips = _uniform((numbers >> (bits - level)) + (1 << level), seed, epoch) < 0.5
        keys |= ((numbers >> (bits - level - 1) & 1) ^ flips) << level
    return keys.argsort()


def _uniform(numbers: Ids, seed: int, epoch: int) -> Array:
    from blobflow.readers.sampling.order_kernels import uniform

    uniform(numbers, shares := np.empty(len(numbers)), seed % (1 << 63), epoch)
    return shares


def _permute(positions: Ids, count: int, seed: int, epoch: int) -> Ids:
    from blobflow.readers.sampling.order_kernels import permute

    permute(positions, np.empty_like(positions), count, seed % (1 << 63), epoch)
    return positions
