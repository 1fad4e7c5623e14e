"""The reader of a random-access data set: epochs, shuffling, shards, and a position that can be saved."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from blobflow.proto.errors import DataError, EndOfData, Unsupported
from blobflow.readers.batch import Batch, Skipped, Transfer
from blobflow.readers.formats.parsing.base import Fields, RecordFormat
from blobflow.readers.loader.loading import Loader
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Offer, Options, Reader, SkipList, Undo
from blobflow.readers.sampling.blocks import Blocks
from blobflow.readers.sampling.order import Epochs
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.released import Released
from blobflow.readers.stores.store import Store
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.threads.forks import new_lock, tell_of_forks

STATE_VERSION = 1
# The entries of a saved state that decide which records a batch number stands for, and so must match on loading.
# `shard_id` is not among them, so that all shards can resume from one state.
_OF_THE_DATA = ("records", "fingerprint", "structure")  # states from release 0.1.0 have no structure
_OF_THE_ORDER = ("batch_size", "num_shards", "shuffle", "last_batch", "strided")
_OF_BLOCKS = ("block_size", "window_blocks")
_OLDER_LISTING = (
    "blobflow 0.1.0 saved it. If the files are the same, their records now differ: class folders are read to any "
    "depth, with more image types and without system folders, and a tar's links are samples. "
    "Start the epoch again with set_epoch"
)


class _FileOffer(Offer):
    def __init__(self, reader: "FileReader", transfer: Transfer, first: int) -> None:
        super().__init__()
        self._reader, self.transfer, self.first = reader, transfer, first
        self.accepted = 0

    def accept(self, batch: Any) -> bool:
        batches = self.batches
        if not (self.is_open and batches and batches[0] is batch):
            return False
        self._reader._position += 1
        self.accepted += 1
        del batches[0]
        if not batches:
            self.transfer = None
        return True


class FileReader(Reader):
    """Reads a store in the order of an `Epochs` sampler. Its position is the number of the next batch.

    `strided` shards round-robin, as Caffe2 does. With `loose`, each batch takes its fields from its first record.
    `verify` raises if newly declared fields do not fit the data. Any thread may call a reader.
    """

    def __init__(
        self,
        store: Store,
        format: RecordFormat,
        options: Options,
        fields: Fields,
        strided: bool,
        loose: bool,
        verify: Callable[[Fields], object],
    ) -> None:
        super().__init__(store.name, options, fields)
        self.store, self.format, self._loose = store, format, loose
        self._verify = verify
        blocks = None
        if options.shuffle == "blocks":
            blocks = Blocks.of(store.record_size(), options.block_size, options.window_blocks, store.row_groups())
        self._order = Epochs(
            len(store),
            max(1, options.batch_size),
            bool(options.shuffle),
            options.seed,
            options.last_batch,
            options.num_shards,
            options.shard_id,
            strided and not blocks,
            blocks=blocks,
        )
        self._per_epoch = self._batches_of(self._order)
        self._lock = new_lock()
        self._prefetcher: Prefetcher | None = None
        self.first_epoch = 0  # the epoch at which the current `epochs` passes began
        self._position = 0  # the number of the next batch
        self._placed_at = 0  # the position that was last set explicitly, as by loading a state
        self._returned: list[int] = []  # batches put back after another thread had taken a later one
        self._skipped_in_epoch: tuple[int, SkipList] | None = None
        self._offer: weakref.ref[_FileOffer] | None = None
        tell_of_forks(self)

    def _batches_of(self, order: Epochs) -> int:
        if not (order.batches or self.options.epochs):
            raise DataError(f"{self.name} has too few records for one batch, so an endless reader would never give one")
        return order.batches

    def select(self, indices: Any = None, weights: Any = None) -> None:
        """Restricts epochs to `indices`, or samples them by `weights`, and restarts from the first epoch."""
        if weights is not None and self._order.blocks:
            raise Unsupported(
                "weights draw each record on its own, so there are no blocks to shuffle", "use shuffle=True"
            )
        selection = Selection.of(len(self.store), indices, weights)
        with self._lock:
            order = replace(self._order, count=selection.count, selection=selection)
            self._per_epoch, self._order = self._batches_of(order), order
            self._stop()
            self.set_epoch(self.first_epoch)

    def __len__(self) -> int:
        """The number of batches from one reset to the next."""
        if not self.options.epochs:
            raise Unsupported(f"the reader of {self.name} is endless (epochs: 0), so it has no length")
        return self._per_epoch * self.options.epochs

    @property
    def at_end(self) -> bool:
        return bool(self.options.epochs) and self._position >= self.first_epoch * self._per_epoch + len(self)

    @property
    def has_moved(self) -> bool:
        """Whether a batch has been delivered since the position was last set explicitly."""
        return self._position != self._placed_at

    def hold_position(self) -> None:
        """Treats the current position as explicitly set, which makes `has_moved` False."""
        self._placed_at = self._position

    @property
    def random_key(self) -> tuple[int, ...]:
        """The RNG key of a stream's random operators for the next batch: the seed, the shard and the position."""
        return self._order.seed, self._order.shard_id, self._returned[-1] if self._returned else self._position

    def follow_length(self) -> None:
        """Between epochs, adopts the new length of a data set that the user has grown or shrunk."""
        with self._lock:
            epoch, batch = self._epoch_and_batch()
            if batch or self._returned or self._order.selection:
                return
            self.store.recount()
            if len(self.store) != self._order.count:
                order, moved = replace(self._order, count=len(self.store)), self.has_moved
                self._per_epoch, self._order = self._batches_of(order), order
                self._position = epoch * self._per_epoch
                self._placed_at = -1 if moved else self._position
                self._stop()

    def _epoch_and_batch(self) -> tuple[int, int]:
        return divmod(self._position, self._per_epoch) if self._per_epoch else (self.first_epoch, 0)

    def is_in(self, epoch: int) -> bool:
        """Whether the current passes began with this epoch, or are in it now."""
        return epoch == self.first_epoch or (not self.at_end and epoch == self._position // self._per_epoch)

    def take(self, device: Device, transform: Transform | None, undo: Undo) -> Batch:
        with self._lock:
            self._withdraw_offer()
            while True:
                self._check_open()
                number = self._returned[-1] if self._returned else self._position
                epochs = self.options.epochs
                if epochs and number >= (self.first_epoch + epochs) * self._per_epoch:
                    raise EndOfData(f"{self.name} has no more records", "reset the reader for another pass")
                batch = (self._prefetcher or self._start()).get(number, device, transform)
                if batch.skipped:
                    self._skipped.add(batch.skipped, len(self.store))
                    self._check_share(batch.skipped, number // self._per_epoch)
                undo += (partial(self._give_back, [number]),)  # no call between this and the move
                if self._returned:
                    del self._returned[-1]
                else:
                    self._position += 1
                if self.options.batch_size or len(batch.rows.ids):
                    return batch

    def offer(self, device: Device, transform: Transform | None) -> Offer | None:
        with self._lock:
            self._withdraw_offer()
            if self._closed or self._returned or self.at_end:
                return None
            taken = (self._prefetcher or self._start()).take_transfer(self._position, device, transform)
            if taken is None or not (self.options.batch_size or taken[0].bounds[0][1]):  # unbatched, and no record
                return None
            offer = _FileOffer(self, *taken)
            self._offer = weakref.ref(offer)
            return None if self._closed else offer  # closed by another thread during this call

    def _withdraw_offer(self) -> None:
        """Returns unaccepted batches to the prefetcher. Call it before reading or moving the position."""
        if offer := self._offer and self._offer():
            transfer, prefetcher = offer.transfer, self._prefetcher
            offer.withdraw()
            if transfer and prefetcher:
                prefetcher.put_back(self._position, transfer, offer.first + offer.accepted)
        self._offer = None

    def after_fork(self) -> None:
        if offer := self._offer and self._offer():
            offer.is_open, self._abandoned = False, (offer.transfer, offer.batches)  # these may be on the parent's GPU
        self._offer = None

    def _check_share(self, records: Sequence[Skipped], epoch: int) -> None:
        """Applies the skip limit to this shard's part of an epoch, as one shard may never see 1% of all records."""
        if self._skipped_in_epoch is None or self._skipped_in_epoch[0] != epoch:
            self._skipped_in_epoch = epoch, SkipList(f"shard {self.options.shard_id} of {self.name}")
        self._skipped_in_epoch[1].add(records, len(self.store) // self.options.num_shards, is_sample=True)

    def _give_back(self, taken: list[int]) -> None:
        with self._lock:
            self._withdraw_offer()
            if taken:
                number = taken[0]
                del taken[0]
                if number == self._position - 1:
                    self._position = number
                elif number < self._position and number not in self._returned:
                    self._returned.append(number)

    def _start(self) -> Prefetcher:
        assert self.fields is not None
        options = self.options
        loader = Loader(self.store, self.format, self.fields, self._order, options, self._loose)
        self._prefetcher = prefetcher = Prefetcher(loader, self._order, options.prefetch, options.threads)
        if self._closed:  # closed by another thread during this call
            self._stop()
        return prefetcher

    def _stop(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        self._withdraw_offer()
        if prefetcher:
            prefetcher.close()

    def set_fields(self, fields: Fields) -> None:
        with self._lock:
            self._verify(fields)  # or one net's wrong declaration would break the reader for all
            super().set_fields(fields)
            self._loose = False
            self._stop()

    def reset(self) -> None:
        """Abandons the rest of the current epoch, and makes `epochs` more passes, each with a new shuffle."""
        with self._lock:
            self._withdraw_offer()
            self.set_epoch(-(-self._position // self._per_epoch) if self._per_epoch else self.first_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Restarts at the beginning of this epoch."""
        if not (isinstance(epoch, Integral) and 0 <= int(epoch) < 1 << 40):
            raise DataError(f"there is no epoch {epoch}")
        with self._lock:
            self._place(int(epoch), int(epoch) * self._per_epoch, [])

    def seek(self, batch: int) -> None:
        """Moves to this batch, counted from the start of the current passes."""
        with self._lock:
            self._place(self.first_epoch, self.first_epoch * self._per_epoch + batch, [])

    def _place(self, first_epoch: int, position: int, returned: list[int]) -> None:
        self._withdraw_offer()
        self.first_epoch, self._position, self._placed_at, self._returned = first_epoch, position, position, returned
        if self._prefetcher:
            self._prefetcher.drop_stale()

    def _identity(self) -> dict[str, Any]:
        options, blocks = self.options, self._order.blocks
        return {
            "records": len(self.store),
            "fingerprint": self.store.fingerprint(),
            "structure": self.store.structure(),
            "batch_size": options.batch_size,
            "num_shards": options.num_shards,
            "shuffle": "blocks" if blocks else self._order.shuffle,
            **({"block_size": blocks.size, "window_blocks": blocks.window} if blocks else {}),
            "last_batch": self._order.rule,
            "strided": self._order.strided and options.num_shards > 1,
            "selection": self._order.selection and self._order.selection.fingerprint,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, in plain JSON types."""
        with self._lock:
            epoch, batch = self._epoch_and_batch()
            position = {"first_epoch": self.first_epoch, "epoch": epoch, "batch": batch, "batches": self._per_epoch}
            returned = [list(divmod(number, self._per_epoch)) for number in self._returned]
            return {
                "version": STATE_VERSION,
                **self._identity(),
                "seed": self._order.seed,
                **position,
                "returned": returned,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at a saved position, with the saved seed. Raises DataError if the state is for other data."""
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise DataError(f"this is not a reader's state of version {STATE_VERSION}")
        self.follow_length()
        ours = self._identity()
        for name in _OF_THE_DATA if "structure" in state else _OF_THE_DATA[:-1]:
            if state.get(name) != ours[name]:
                raise DataError(
                    f"the state is for another data set: its {name} is {state.get(name)}, "
                    f"and that of {self.name} is {ours[name]}",
                    "" if "structure" in state else _OLDER_LISTING,
                )
        for name in _OF_THE_ORDER + _OF_BLOCKS * bool(self._order.blocks):
            if state.get(name) != ours[name]:
                raise DataError(
                    f"the state is for another {name}: its {name} is {state.get(name)}, "
                    f"and that of {self.name} is {ours[name]}"
                )
        if state.get("selection") != ours["selection"]:
            raise DataError(f"the state is for other indices or weights than those of this reader of {self.name}")
        try:
            seed, first_epoch = state["seed"], state["first_epoch"]
            places = [(state["epoch"], state["batch"]), *map(tuple, state["returned"])]
            sound = type(seed) is int and -(1 << 63) <= seed < 1 << 63
            sound &= all(type(n) is int and 0 <= n < 1 << 40 for place in [*places, (first_epoch,)] for n in place)
            position, *returned = [epoch * self._per_epoch + min(batch, self._per_epoch) for epoch, batch in places]
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise DataError("the reader's state is damaged: its seed, epochs and batch must be whole numbers")
        if places[0][0] < first_epoch or len(set(places)) < len(places) or max(places) != places[0]:
            raise DataError("the reader's state is damaged: no reader can be at its position")
        if state.get("batches") != self._per_epoch and state["epoch"] != first_epoch:
            raise DataError(
                f"the state is from a shard with {state.get('batches')} batches an epoch, and this one has "
                f"{self._per_epoch}, so past the end of an epoch it does not say where this one was",
                'save a state for each shard, or use last_batch "even", "pad" or "drop"',
            )
        with self._lock:
            if seed != self._order.seed:
                self._order = replace(self._order, seed=seed)
                self._stop()
            self._place(first_epoch, position, returned)

    def close(self) -> None:
        super().close()
        self._stop()

    def release(self) -> None:
        """Closes the reader and drops its files. Its length and `state_dict` still work."""
        self.close()
        with self._lock:
            if not isinstance(self.store, Released):
                self.store = Released(self.store)
                del self.format, self._verify
