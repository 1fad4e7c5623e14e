"""Deals one epoch of remote files out to the ranks, before anybody knows how many records each file has.

The files, shuffled or not, are laid end to end and cut into shares of equal bytes. A rank reads its share in windows
of a few files, whose records are shuffled together. If the ranks must have equally many batches, those with more than
their part of the records leave their last ones to those with fewer. Only the end of an epoch depends on that, so the
counts of other shares are needed late. Saved reader states rely on this exact order, so it must never change.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from blobflow.readers.remote.counts import Counts
from blobflow.readers.remote.shards import ROW_BITS
from blobflow.readers.sampling.order import Epochs
from blobflow.readers.sampling.resharding import Stint
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import offsets_of
from blobflow.runtime.threads.forks import new_lock

_WINDOW_FILES, _WINDOW_BYTES = 8, 2 << 30  # the most by default, though a window may always have two files
_LEAST_WINDOWS = 4  # in a share, by default, so that its first batch waits for a small part of it
_SNAP = 8  # a cut this near to a file's edge, as a fraction of the file or the share, moves there and spares a download
_GOLDEN = 0x9E3779B97F4A7C15

_Cut: TypeAlias = tuple[int, int, int]  # a place in the order of the files, and a fraction of that file


def _permuted(positions: Ids, count: int, key: int, epoch: int) -> Ids:
    from blobflow.readers.sampling.order_kernels import permute

    permute(positions, np.empty_like(positions), count, key % (1 << 63), epoch)
    return positions


class Files(NamedTuple):
    """What all deals of a reader have in common. `window` is the files in one, or 0 to go by their number and size."""

    sizes: Ids
    counts: Counts
    shuffle: bool
    seed: int
    window: int


class Share:
    """One rank's own records, in its order. It has part of its first file and of its last. Threads share it."""

    def __init__(self, files: Files, order: Ids, start: _Cut, stop: _Cut, epoch: int) -> None:
        self._files, self._start, self._stop, self._epoch = files, start, stop, epoch
        self._own = own = order[start[0] : stop[0] + bool(stop[1])]
        size = 1
        if files.shuffle and len(own):
            fitting = _WINDOW_BYTES * len(own) // max(1, int(files.sizes[own].sum()))
            size = files.window or max(2, min(_WINDOW_FILES, len(own) // _LEAST_WINDOWS, fitting))
        windows = -(-len(own) // size)
        self._edges = [number * len(own) // max(1, windows) for number in range(windows + 1)]
        self._ends = [0]  # the running total of the leading windows that are counted
        self._lock = new_lock()

    def window(self, number: int) -> Ids:
        return self._own[self._edges[number] : self._edges[number + 1]]

    def _rows(self, number: int) -> tuple[Ids, Ids]:
        """Returns this share's first row of each file in a counted window, and the row after its last."""
        stops = self._files.counts.known[self.window(number)]
        firsts = np.zeros_like(stops)
        if number == 0:
            firsts[0] = int(stops[0]) * self._start[1] // self._start[2]
        if self._edges[number + 1] == len(self._own) and self._stop[1]:
            stops[-1] = int(stops[-1]) * self._stop[1] // self._stop[2]
        return firsts, stops

    def _count_next(self) -> bool:
        number = len(self._ends) - 1
        if number == len(self._edges) - 1 or (self._files.counts.known[self.window(number)] < 0).any():
            return False
        firsts, stops = self._rows(number)
        self._ends.append(self._ends[-1] + int((stops - firsts).sum()))
        return True

    def known_rows(self) -> int:
        """The records in its leading windows whose files are all counted."""
        with self._lock:
            for _ in iter(self._count_next, False):
                pass
            return self._ends[-1]

    def uncounted(self, windows: int | None = None) -> list[int]:
        """The files from its first window that is not counted on, in order, for so many windows."""
        self.known_rows()
        first, last = len(self._ends) - 1, len(self._edges) - 1
        files: list[int] = self._own[self._edges[first] : self._edges[min(last, first + (windows or last))]].tolist()
        return files

    @property
    def is_counted(self) -> bool:
        self.known_rows()
        return len(self._ends) == len(self._edges)

    def windows_until(self, rows: int) -> int:
        """Estimates how many more windows must be counted to have this many rows."""
        known = self.known_rows()
        return max(1, (rows - known) * (len(self._ends) - 1) // max(1, known)) if known else 1

    def windows_of(self, start: int, stop: int | None) -> Iterator[list[int]]:
        """Yields the files of each window with these offsets. Past the known rows, it yields all that might be."""
        self.known_rows()
        for number in range(bisect_right(self._ends, start) - 1, len(self._edges) - 1):
            if stop is not None and self._ends[min(number, len(self._ends) - 1)] >= stop:
                return
            yield self.window(number).tolist()

    def ids(self, start: int, stop: int) -> Iterator[Ids]:
        """Yields the ids at these offsets, which must be among the known rows, window by window."""
        while start < stop:
            number = bisect_right(self._ends, start) - 1
            low, high = self._ends[number : number + 2]
            places = np.arange(start - low, min(stop, high) - low, dtype=np.int64)
            files, (firsts, stops) = self.window(number), self._rows(number)
            if self._files.shuffle:
                key = self._files.seed + (int(files[0]) + 1 + (int(firsts[0]) << ROW_BITS)) * _GOLDEN
                _permuted(places, high - low, key, self._epoch)
            bounds = offsets_of(stops - firsts)
            yield places + ((files << ROW_BITS) + firsts - bounds[:-1])[bounds.searchsorted(places, "right") - 1]
            start = high


class Span(NamedTuple):
    share: Share
    start: int
    stop: int


def sliced(spans: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    """Takes the spans as one sequence, and yields the parts of them from offset `start` up to `stop`."""
    for span in spans:
        if start >= stop or stop <= 0:
            return
        length = span.stop - span.start
        if length and start < length:
            yield Span(span.share, span.start + max(start, 0), span.start + min(stop, length))
        start, stop = start - length, stop - length


class Deal:
    """One epoch for ranks that deal as `layout`, after the `earlier` stints have read the start of it."""

    def __init__(self, files: Files, epoch: int, layout: Stint, earlier: Sequence[Stint] = ()) -> None:
        self._files, self._epoch, self.layout, self.earlier = files, epoch, layout, earlier
        self._shares: dict[int, Share] = {}
        self._spans: dict[int, list[Span]] = {}
        self._rest: tuple[list[Span], int] | None = None

    @property
    def is_pooled(self) -> bool:
        """Whether the ranks get equal parts of all the records, and so depend on the counts of each other's files."""
        return bool(self.earlier) or self.layout.num_shards > 1 and self.layout.last_batch != "partial"

    @cached_property
    def _laid_out(self) -> tuple[Ids, Ids]:
        """The files in this epoch's order, and the running total of their sizes."""
        sizes = self._files.sizes
        order = np.arange(len(sizes))
        if self._files.shuffle:
            _permuted(order, len(order), self._files.seed, self._epoch)
        return order, offsets_of(np.maximum(sizes[order], 1))

    def _cut(self, rank: int) -> _Cut:
        bounds, ranks = self._laid_out[1], self.layout.num_shards
        if rank == ranks:
            return len(bounds) - 1, 0, 1
        at = int(bounds[-1]) * rank // ranks
        place = int(bounds.searchsorted(at, "right")) - 1
        into, size = at - int(bounds[place]), int(bounds[place + 1] - bounds[place])
        near = min(size, int(bounds[-1]) // ranks) // _SNAP
        return (place, 0, 1) if into <= near else (place + 1, 0, 1) if size - into <= near else (place, into, size)

    def share(self, rank: int) -> Share:
        if rank not in self._shares:
            share = Share(self._files, self._laid_out[0], self._cut(rank), self._cut(rank + 1), self._epoch)
            self._shares.setdefault(rank, share)
        return self._shares[rank]

    def in_turn(self) -> Iterator[int]:
        """Yields the files that may be uncounted, in about the order in which the ranks come to them."""
        lists = [self.share(rank).uncounted() for rank in range(self.layout.num_shards)]
        return (file for files in itertools.zip_longest(*lists) for file in files if file is not None)

    def batching(self, rank: int) -> Epochs | None:
        """Returns the order that cuts a rank's records into batches, or None if their number is not known yet."""
        size, rule, counts = max(1, self.layout.batch_size), self.layout.last_batch, self._files.counts
        if not self.is_pooled:
            own = self.share(rank)
            return Epochs(own.known_rows(), size, last_batch=rule) if own.is_counted else None
        if counts.missing:
            return None
        total = self._left[1] if self.earlier else counts.total
        return Epochs(total, size, last_batch=rule, num_shards=self.layout.num_shards, shard_id=rank)

    @property
    def margin(self) -> int:
        """How many more rows must be known after a batch, to be sure that it is full and that another follows."""
        return 2 * self.layout.batch_size + 1 if self.is_pooled or self.layout.last_batch == "drop" else 1

    def sure_rows(self, rank: int) -> int:
        """How many of its own records a rank is sure to read, whatever the counts that are missing."""
        if self.earlier:
            return 0
        own = self.share(rank).known_rows()
        return min(own, self._files.counts.total // self.layout.num_shards) if self.is_pooled else own

    def spans(self, rank: int) -> list[Span]:
        """Returns all of a rank's records, once `batching` is known."""
        if rank not in self._spans:
            batching = self.batching(rank)
            assert batching
            part = batching.positions
            if self.earlier:
                spans = list(sliced(self._left[0], part.start, part.stop))
            else:
                own = self.share(rank)
                spans = [Span(own, 0, min(own.known_rows(), len(part)))]
                if len(part) > own.known_rows():
                    surplus, borrowed = self._imbalance
                    spans += sliced(surplus, borrowed[rank], borrowed[rank + 1])
            self._spans[rank] = spans
        return self._spans[rank]

    @cached_property
    def _imbalance(self) -> tuple[list[Span], list[int]]:
        """The records that shares have past their part, and the running total of what the shares lack."""
        total, ranks = self._files.counts.total, self.layout.num_shards
        parts = [(self.share(rank), total * (rank + 1) // ranks - total * rank // ranks) for rank in range(ranks)]
        surplus = [Span(share, part, share.known_rows()) for share, part in parts if share.known_rows() > part]
        lacking = (max(0, part - share.known_rows()) for share, part in parts)
        return surplus, list(itertools.accumulate(lacking, initial=0))

    @property
    def _left(self) -> tuple[list[Span], int]:
        """The records that the earlier stints have not delivered, and their number."""
        if self._rest is None:
            rest: tuple[list[Span], int] = [], 0
            for number, stint in enumerate(self.earlier):
                before = Deal(self._files, self._epoch, stint, self.earlier[:number])
                before._rest, spans = rest, list[Span]()
                for rank in range(stint.num_shards):
                    batching = before.batching(rank)
                    assert batching
                    offsets = batching.offsets_from(stint.batches)
                    spans += sliced(before.spans(rank), offsets.start, offsets.stop)
                rest = spans, sum(span.stop - span.start for span in spans)
            self._rest = rest
        return self._rest
