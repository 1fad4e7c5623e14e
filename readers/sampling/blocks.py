"""The block shuffle: an order that a disk reads almost as fast as it reads in order.

Blocks of consecutive records come in a random order, and the records of a window of blocks are shuffled among
themselves. Saved reader states rely on this exact order, so it must never change.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from blobflow.readers.stores.store import Ids

BLOCK_BYTES = 1 << 20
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


def _permute(positions: Ids, count: int, seed: int, epoch: int) -> Ids:
    from blobflow.readers.sampling.order_kernels import permute

    permute(positions, np.empty_like(positions), count, seed % (1 << 63), epoch)
    return positions
