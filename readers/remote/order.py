"""The order of remote shards. It is a pure function of seed, epoch and rank, but finds it out as counts arrive."""

import itertools
from collections.abc import Iterator

import numpy as np

from blobflow.proto.errors import Unsupported
from blobflow.readers.formats.remote.file_set import COUNTED_BYTES, DOWNLOADS
from blobflow.readers.remote.dealing import Deal, Files, Span, sliced
from blobflow.readers.remote.shards import ROW_BITS, RemoteShards
from blobflow.readers.sampling.order import ByEpoch, EndOfEpoch, Epochs
from blobflow.readers.sampling.resharding import History, Stint
from blobflow.readers.stores.store import Ids
from blobflow.runtime.memory.bounded_cache import Memo

_KEPT_DEALS = 4
_FIRST_BATCHES = 2  # a loop that goes past these is taken for more than a look at the data


class FileWindows(ByEpoch):
    """Only `records` and `length` wait for counts. An epoch's end is known once its last batch is loaded."""

    def __init__(self, shards: RemoteShards, files: Files, layout: Stint, rank: int, history: History | None) -> None:
        self._shards, self._files, self._layout, self._rank, self._history = shards, files, layout, rank, history
        self.size, self.seed = max(1, layout.batch_size), files.seed
        self._deals = Memo[int, Deal](_KEPT_DEALS)
        self._announced: object = None  # the place from which the shards were last told what is to come

    def deal(self, epoch: int) -> Deal:
        earlier = self._history.stints if self._history and self._history.epoch == epoch else ()
        return self._deals.get(epoch, lambda: Deal(self._files, epoch, self._layout, earlier))

    def batches_in(self, epoch: int) -> int:
        batching = self.deal(epoch).batching(self._rank)
        return batching.batches if batching else self.stride

    def _sure_batches(self, deal: Deal) -> int:
        return (deal.sure_rows(self._rank) - deal.margin) // self.size

    def run_length(self, first: int, most: int) -> int:
        epoch, batch = divmod(first, self.stride)
        if batching := (deal := self.deal(epoch)).batching(self._rank):
            return batching.run_length(batch, most) if batch < batching.batches else 1
        return max(1, min(most, self._sure_batches(deal) - batch))

    def _batching_for(self, deal: Deal, batches: int) -> Epochs | None:
        """Counts until the epoch's length is known, or until it is sure to have more than so many batches."""
        while not (batching := deal.batching(self._rank)) and self._sure_batches(deal) < batches:
            own, needed = deal.share(self._rank), batches * self.size + deal.margin
            if deal.earlier:  # each rank starts with its own share, and hears of the others'
                self._shards.count_another(itertools.chain(own.uncounted(), deal.in_turn()), is_patient=False)
            elif own.known_rows() < needed and not own.is_counted:
                self._shards.count(own.uncounted(min(own.windows_until(needed), DOWNLOADS)))
            else:
                self._shards.count_another(deal.in_turn(), is_patient=True)
        return batching

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        epoch, batch = divmod(first, self.stride)
        deal = self.deal(epoch)
        if not (batching := self._batching_for(deal, batch + batches)):
            ids = np.concatenate([*deal.share(self._rank).ids(batch * self.size, (batch + batches) * self.size)])
            return ids, len(ids)
        if batch >= batching.batches:
            raise EndOfEpoch
        places, real = batching.records(batch, batches)
        start = int(places[0]) - batching.positions.start if len(places) else 0
        # Padding repeats the last record, or for a rank that has none the first of all.
        spans = sliced(deal.spans(self._rank), start, start + max(real, min(1, len(places))))
        found = np.concatenate([places[:0], *(ids for span in spans for ids in span.share.ids(span.start, span.stop))])
        padding = np.full(len(places) - real, found[-1] if len(found) else self._shards.first << ROW_BITS)
        return np.concatenate([found[:real], padding]), real

    def upcoming(self, first: int, batches: int) -> Ids:
        return np.empty(0, np.int64)  # `read_ahead` fetches whole files

    def _windows_from(self, deal: Deal, offset: int) -> Iterator[list[int]]:
        if deal.batching(self._rank):
            spans: Iterator[Span] = sliced(deal.spans(self._rank), offset, self.stride * self.size)
            return (window for share, start, stop in spans for window in share.windows_of(start, stop))
        return iter(()) if deal.earlier else deal.share(self._rank).windows_of(offset, None)

    def _join_job(self, deal: Deal) -> None:
        if deal.is_pooled and not (counts := self._files.counts).uses_job:
            counts.uses_job = True
            counts.refresh()  # the other ranks may need what this machine has counted in earlier runs

    def read_ahead(self, number: int) -> None:
        """Tells the shards which files come from this batch on. The reader calls it as its position moves."""
        epoch, batch = divmod(number, self.stride)
        deal, counts = self.deal(epoch), self._files.counts
        self._join_job(deal)
        windows = self._windows_from(deal, batch * self.size)
        current, is_under_way = next(windows, None), batch >= _FIRST_BATCHES
        if current and (place := (epoch, current, not counts.missing, is_under_way)) != self._announced:
            self._shards.expect(itertools.chain([current], windows), is_under_way)
            self._announced = place

    def length(self, epochs: range) -> int:
        """Counts the files on which it depends, if they are small. Otherwise raises Unsupported."""
        is_constant = self._layout.num_shards == 1 or self._layout.last_batch != "partial"
        deals = [Deal(self._files, epoch, self._layout) for epoch in epochs[: 1 if is_constant else None]]
        self._join_job(deals[0])
        self._files.counts.refresh()
        lists = (deal.in_turn() if deal.is_pooled else deal.share(self._rank).uncounted() for deal in deals)
        lacking = [file for file in dict.fromkeys(itertools.chain(*lists)) if self._files.counts.known[file] < 0]
        if (size := int(self._files.sizes[lacking].sum())) > COUNTED_BYTES:
            raise Unsupported(
                f"the length of {self._shards.name} is not known until {size >> 20:,} MiB more of it have been read",
                "its shards do not say how many records they have. The counts are kept, so later runs know it",
            )
        if lacking and self._files.counts.job is not None:  # the other ranks probably ask too, and count their own
            self._shards.count(deals[0].share(self._rank).uncounted())
            while (self._files.counts.known[lacking] < 0).any():
                self._shards.count_another(lacking, is_patient=True)
        elif lacking:
            self._shards.count(lacking)
        batches = sum(batching.batches for deal in deals if (batching := deal.batching(self._rank)))
        return batches * len(epochs) if is_constant else batches
