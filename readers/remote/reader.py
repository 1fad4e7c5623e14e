"""The reader of remote shards, which has only a few of them at a time."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from blobflow.proto.errors import DataError
from blobflow.readers.file_reader import FileReader
from blobflow.readers.formats.parsing.base import Fields, RecordFormat
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Options
from blobflow.readers.remote.counts import MOST_RECORDS
from blobflow.readers.remote.dealing import Files
from blobflow.readers.remote.order import FileWindows
from blobflow.readers.remote.shards import RemoteShards, ShardsFormat
from blobflow.readers.sampling.buckets import Lengths
from blobflow.readers.sampling.order import ByEpoch, Epochs
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.sampling.states import ONE_STATE_EACH, STATE_VERSION, Position, check_identity
from blobflow.readers.stores.store import Store
from blobflow.runtime.memory.coercion import as_array

_MOST_EMPTY_EPOCHS = 1000  # in a row, after which an endless reader is taken never to have a batch


class RemoteReader(FileReader):
    """Reads in the order of `FileWindows`.

    Indices and weights need records by number, so with those it reads like any FileReader: from the first shard if
    that is enough, and otherwise from what `open_whole` gives.
    """

    def __init__(
        self,
        shards: RemoteShards,
        options: Options,
        fields: Fields,
        loose: bool,
        verify: Callable[[Fields], object],
        open_whole: Callable[[], tuple[Store, RecordFormat]],
    ) -> None:
        self._shards, self._is_streaming = shards, True
        self._open_whole = open_whole
        super().__init__(shards, ShardsFormat(shards.format), options, fields, False, loose, verify)
        self._epochs = replace(self._epochs, count=0, blocks=None)  # it only holds the seed and the rank
        is_chosen = options.window_blocks != Options.window_blocks
        self._window = options.window_blocks if is_chosen and options.shuffle else 0

    def _checked(self, epochs: Epochs) -> Epochs:
        return epochs if self._is_streaming else super()._checked(epochs)

    def _build_order(self) -> ByEpoch:
        if not self._is_streaming:
            return super()._build_order()
        files = Files(
            self._shards.sizes, self._shards.counts, bool(self.options.shuffle), self._epochs.seed, self._window
        )
        return FileWindows(self._shards, files, self._layout(), self.options.shard_id, self._history)

    def select(self, indices: Any = None, weights: Any = None, lengths: Lengths | None = None) -> None:
        if indices is None and weights is None and self._is_streaming:
            return self.set_epoch(self.first_epoch)
        head = self._shards.head
        is_enough = weights is None and indices is not None and _are_within(indices, len(head))
        store, format = (head, self._shards.format) if is_enough else self._open_whole()
        Selection.of(len(store), indices, weights)  # a refusal must leave the reader as it was
        with self._lock:
            self.store, self.format, self._is_streaming = store, format, False
            super().select(indices, weights, lengths)

    def open_all(self) -> None:
        self.select(range(len(self._open_whole()[0])))

    def follow_length(self) -> None:
        """Remote files stay as they were first seen."""

    def _next_number(self) -> int:
        """Also passes over epochs in which this rank has no record, as it may where there are very few."""
        number, order = super()._next_number(), self._order
        last = self.first_epoch + self.options.epochs if self.options.epochs else None
        for _ in range(_MOST_EMPTY_EPOCHS if order.has_gaps else 0):
            if number < order.epoch_end(number) or last is not None and number // order.stride + 1 >= last:
                break
            self._position, number = number, number + order.stride
        return number

    def _prefetcher_for(self, number: int) -> Prefetcher:
        if isinstance(self._order, FileWindows):
            self._order.read_ahead(number)
        return super()._prefetcher_for(number)

    def _identity(self) -> dict[str, Any]:
        identity = super()._identity()
        if not self._is_streaming:
            return identity
        rule = self.options.last_batch
        rule = "partial" if rule == "even" and self.options.num_shards == 1 else rule
        return identity | {"records": None, "last_batch": rule, "window_blocks": self._window}

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            state, order = super().state_dict(), self._order
            if not isinstance(order, FileWindows):
                return state
            has_just_ended = (state["epoch"], state["batch"]) == (self.first_epoch + 1, 0)
            if "resharded" in state:
                state["resharded"]["batches"] = None
            return state | {
                "batches": order.batches_in(self.first_epoch) % order.stride if has_just_ended else None,
                "shard_id": self.options.shard_id,
                "counts": self._shards.counts.pairs(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._is_streaming or not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            return super().load_state_dict(state)
        ours, layout = self._identity(), self._layout()
        check_identity(state, ours, self.name, False)
        found = saved = Position.of(state)
        counts, theirs = _counts_in(state, len(self._shards.sizes)), saved.stint
        is_own = (theirs.num_shards, state.get("shard_id")) == (layout.num_shards, self.options.shard_id)
        if not is_own and theirs.num_shards > 1 and theirs.last_batch == "partial" and saved.epoch > saved.first_epoch:
            if type(saved.batches) is not int or saved.batches <= 0:
                raise DataError(
                    "the state's shards differ in their batches, so past the end of an epoch it does not say where "
                    "the others were",
                    ONE_STATE_EACH,
                )
            found = replace(saved, epoch=saved.first_epoch, stint=theirs._replace(batches=saved.batches))
        if theirs.num_shards != layout.num_shards or saved.history and theirs[:-1] != layout[:-1]:
            found = found.dealt_as(layout, ours["last_batch"])
        with self._lock:
            self._shards.counts.assume(counts)
            is_same = saved.seed == self._epochs.seed
            self._resume(self._epochs if is_same else replace(self._epochs, seed=saved.seed), saved, found)

    def close(self) -> None:
        super().close()
        self._shards.close()

    def release(self) -> None:
        super().release()
        vars(self).update(_open_whole=None)
        self._shards.release_resources()


def _are_within(indices: Any, records: int) -> bool:
    """Whether indices are numbers, and all below `records`."""
    with contextlib.suppress(DataError):
        Selection.of(records, indices, None)
        return isinstance(indices, range) or as_array(indices).dtype != bool
    return False


def _counts_in(state: Mapping[str, Any], files: int) -> dict[int, int]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        counts = dict(state["counts"])
        numbers = (number for pair in counts.items() for number in pair)
        if all(type(n) is int and 0 <= n <= MOST_RECORDS for n in numbers) and max(counts, default=0) < files:
            return counts
    raise DataError("the reader's state is damaged: its counts must be pairs of whole numbers")
