"""The order of a mix: which source each position of an epoch takes a record from, and which record.

Saved reader states rely on this exact order, so it must never change.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from blobflow.readers.sampling.order import Epochs
from blobflow.readers.sampling.selection import Selection, derived_seed, permutation
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Array, offsets_of

_CHUNK = 1024  # positions, among which each source has its exact share
LOCAL_DRAWS = 4096  # of a source that is read by blocks, so many consecutive draws are shuffled together


@dataclass(frozen=True, eq=False)
class Shares(Selection):
    """Takes `quotas[i]` records an epoch from source `i`. Records are numbered on from one source to the next.

    Each source has one cyclic order, which every epoch continues. So any stretch of as many draws as the source has
    records holds each once. Draws are shuffled only between the points at which the source has been gone through,
    counted from the first epoch or from the present one. Either way, no record repeats before all have come.
    """

    sources: tuple[Epochs, ...]  # each source's own order, unsharded and one record at a time
    quotas: tuple[int, ...]

    @classmethod
    def between(cls, sources: Sequence[Epochs], weights: Array) -> Self:
        count = sum(source.count for source in sources)
        exact = weights / weights.sum() * count
        quotas = np.floor(exact).astype(np.int64)
        quotas[np.argsort(quotas - exact, kind="stable")[: count - quotas.sum()]] += 1  # the largest remainders
        for source in np.flatnonzero((quotas == 0) & (weights > 0)):  # or no epoch would ever have a record of it
            quotas[quotas.argmax()] -= 1
            quotas[source] = 1
        return cls(count, None, None, tuple(sources), tuple(quotas.tolist()))

    @property
    def scatters(self) -> bool:
        return all(source.scatters for source in self.sources)

    @property
    def is_fixed(self) -> bool:
        return all(quota % source.count == 0 for source, quota in zip(self.sources, self.quotas, strict=True) if quota)

    @cached_property
    def fingerprint(self) -> str:
        blocks = [source.blocks and (source.blocks.size, source.blocks.window) for source in self.sources]
        return hashlib.sha256(repr((self.quotas, blocks)).encode()).hexdigest()[:32]

    def repeats(self, positions: Ids) -> Ids | None:
        pairs = zip(self.sources, self.quotas, strict=True)
        return positions if any(quota > source.count for source, quota in pairs) else None

    def records(self, positions: Ids, seed: int, epoch: int) -> Ids:
        chunks, rows = np.unique(positions // _CHUNK, return_inverse=True)
        table = np.empty((2, len(chunks), _CHUNK), np.int64)
        for row, chunk in enumerate(chunks.tolist()):
            self._interleave(chunk, seed, epoch, table[:, row])
        sources, ids = table[:, rows, positions % _CHUNK]
        firsts = offsets_of([source.count for source in self.sources])
        for number in np.unique(sources).tolist():
            own = sources == number
            ids[own] = firsts[number] + self._drawn(number, ids[own], derived_seed(seed, -2 - number), epoch)
        return ids  # type: ignore[no-any-return]

    def _taken_before(self, position: int) -> Ids:
        """How many of an epoch's first positions each source has."""
        taken, left = [], self.count
        for quota in self.quotas:
            taken.append((2 * position * quota + left) // (2 * left) if quota else 0)
            position, left = position - taken[-1], left - quota
        return np.array(taken, np.int64)

    def _interleave(self, chunk: int, seed: int, epoch: int, out: Array) -> None:
        """Fills a row of `out` with the source of each position of a chunk, and one with the number of its draw."""
        before = self._taken_before(chunk * _CHUNK)
        counts = self._taken_before(min((chunk + 1) * _CHUNK, self.count)) - before
        sources = np.arange(len(counts)).repeat(counts)
        ranks = np.arange(len(sources)) - offsets_of(counts)[sources]
        if self.sources[0].shuffle:
            order = permutation(len(sources), seed, epoch, chunk)
        else:  # each source's turns are evenly spaced
            order = np.argsort((ranks + 0.5) / counts[sources], kind="stable")
        out[0, : len(sources)] = placed = sources[order]
        out[1, np.argsort(placed, kind="stable")] = before[sources] + ranks

    def _drawn(self, number: int, draws: Ids, seed: int, epoch: int) -> Ids:
        """Maps the numbers of a source's draws in an epoch to its records."""
        from blobflow.readers.sampling.order_kernels import permute, permute_each

        source, quota = self.sources[number], self.quotas[number]
        count, origin = source.count, epoch * quota % source.count
        turns, places = np.divmod(draws, count)
        if not source.shuffle:
            return (places + origin) % count  # type: ignore[no-any-return]
        wrap, ends = count - origin, np.minimum(count, quota - turns * count)
        starts, stops = np.where(places < wrap, 0, wrap), np.where(places < wrap, np.minimum(wrap, ends), ends)
        if source.blocks:
            local = places - places % LOCAL_DRAWS
            starts, stops = np.maximum(starts, local), np.minimum(stops, local + LOCAL_DRAWS)
        places -= starts
        permute_each(places, np.empty(1, np.int64), stops - starts, derived_seed(seed, epoch), turns * count + starts)
        ids: Ids = (places + starts + origin) % count
        if not source.blocks:
            permute(ids, np.empty_like(ids), count, seed, 0)
            return ids
        # A source that is gone through a whole number of times needs no fixed cycle, so its blocks move too.
        cycles = turns + epoch * (quota // count) if quota % count == 0 else np.zeros_like(turns)
        order = Epochs(count, 1, True, seed, blocks=source.blocks)
        stretches = cycles * count + ids - ids % LOCAL_DRAWS
        for first in np.unique(stretches).tolist():
            own = stretches == first
            ids[own] = order.records(first, order.run_length(first, LOCAL_DRAWS))[0][ids[own] % LOCAL_DRAWS]
        return ids
