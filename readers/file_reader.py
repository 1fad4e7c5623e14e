"""The reader of a random-access data set: epochs, shuffling, shards, and a position that can be saved."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from blobflow.proto.errors import DataError, EndOfData, Unsupported, named
from blobflow.readers.batch import Batch, Skipped, Transfer
from blobflow.readers.formats.mixture.sources import Mixture
from blobflow.readers.formats.parsing.base import Fields, RecordFormat
from blobflow.readers.loader.lengths import bucket_field, measure, stored_column
from blobflow.readers.loader.loading import Loader
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Offer, Options, Reader, SkipList, Undo
from blobflow.readers.sampling.blocks import Blocks, allow_reordering, blocks_for
from blobflow.readers.sampling.buckets import Buckets, Lengths
from blobflow.readers.sampling.order import ByEpoch, EndOfEpoch, Epochs
from blobflow.readers.sampling.resharding import History, Resharded, Stint
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.sampling.shares import LOCAL_DRAWS, Shares
from blobflow.readers.sampling.states import STATE_VERSION, Position, check_identity
from blobflow.readers.stores.store import Released, Store
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.threads.forks import new_lock, tell_of_forks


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


def _blocks_for(store: Store, options: Options, selection: Selection | None = None) -> Blocks | None:
    return blocks_for(store, options.shuffle, options.block_size, options.window_blocks, selection)


def _epochs_of(store: Store, options: Options, strided: bool) -> Epochs:
    size, sharding = max(1, options.batch_size), (options.last_batch, options.num_shards, options.shard_id)
    if isinstance(store, Mixture):
        sources = [
            Epochs(len(part), 1, bool(options.shuffle), blocks=_blocks_for(part, options)) for part in store.parts
        ]
        return Epochs(len(store), size, False, options.seed, *sharding, selection=Shares.between(sources, store.shares))
    blocks = _blocks_for(store, options)
    return Epochs(
        len(store), size, bool(options.shuffle), options.seed, *sharding, strided and not blocks, None, blocks
    )


class FileReader(Reader):
    """Reads a store epoch by epoch. Its position is the number of the next batch in its order.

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
        self._epochs = self._checked(_epochs_of(store, options, strided))
        self._history: History | None = None  # of an epoch that other shards began
        self._built: ByEpoch | None = None  # from those two, when it is first needed
        self.lengths: Lengths | None = None  # for buckets. They are read when first needed, unless they are set before.
        self._lock = new_lock()
        self._prefetcher: Prefetcher | None = None
        self.first_epoch = 0  # the epoch at which the current `epochs` passes began
        self.was_rewound = False  # the last state loaded had finished an epoch that others of its shards had not
        self._position = 0  # the number of the next batch, or of the gap before it
        self._placed_at = 0  # the position that was last set explicitly, as by loading a state
        self._returned: list[int] = []  # batches put back after another thread had taken a later one
        self._skipped_in_epoch: tuple[int, SkipList] | None = None
        self._offer: weakref.ref[_FileOffer] | None = None
        tell_of_forks(self)

    def _checked(self, epochs: Epochs) -> Epochs:
        if not (epochs.batches or self.options.epochs or self.options.has_buckets):
            raise self._never_a_batch()
        return epochs

    def _never_a_batch(self) -> DataError:
        return DataError(f"{self.name} has too few records for one batch, so an endless reader would never give one")

    @property
    def _order(self) -> ByEpoch:
        if (order := self._built) is None:
            with self._lock:
                order = self._built = self._built or self._build_order()
        return order

    def _build_order(self) -> ByEpoch:
        if self.options.has_buckets:
            self.lengths = lengths = self.lengths or self._measured()
            for record in lengths.too_long if self.options.on_error == "raise" else ():
                raise named(lengths.refusal(record), self.store.source(record))
            return Buckets(self._epochs, lengths, bool(self.options.shuffle), self._history)
        return Resharded(self._epochs, self._history) if self._history and self._history.stints else self._epochs

    def _measured(self) -> Lengths:
        assert self.fields is not None
        store, field = self.store, bucket_field(self.fields, self.options.bucket)
        read = stored_column(store, self.format, self.fields, field, self.options)
        shapes = measure(read, store, self._epochs.selection, field.name, store.is_live)
        return Lengths.of(field.name, shapes, self.options.max_tokens)

    def _reorder(self, epochs: Epochs, history: History | None) -> None:
        """Changes the order. The caller then sets the position, since batches may be numbered differently."""
        if epochs is not self._epochs or history != self._history:
            self._epochs, self._history, self._built = self._checked(epochs), history, None
            self._stop()

    def open_all(self) -> None:
        """Makes `store` have every record by its number, which that of a reader of remote shards does not."""

    def select(self, indices: Any = None, weights: Any = None, lengths: Lengths | None = None) -> None:
        """Restricts epochs to `indices`, or samples them by `weights`, and restarts from the first epoch.

        `lengths` are for buckets, if those of the selected records are known.
        """
        if weights is not None and self.options.shuffle == "blocks":
            raise Unsupported(
                "weights draw each record on its own, so there are no blocks to shuffle", "use shuffle=True"
            )
        epochs = self._epochs
        if not isinstance(epochs.selection, Shares) or indices is not None or weights is not None:
            selection = Selection.of(len(self.store), indices, weights)
            epochs = replace(epochs, count=selection.count, selection=selection, shuffle=bool(self.options.shuffle))
            epochs = replace(epochs, blocks=_blocks_for(self.store, self.options, selection))
        with self._lock:
            self._reorder(epochs, None)
            self.lengths = lengths
            self.set_epoch(self.first_epoch)

    def __len__(self) -> int:
        """The number of batches from one reset to the next."""
        if not (passes := self.options.epochs):
            raise Unsupported(f"the reader of {self.name} is endless (epochs: 0), so it has no length")
        first = self.first_epoch + passes * self.at_end
        return self._order.length(range(first, first + passes))

    def _locate(self, number: int) -> tuple[int, int]:
        if not (stride := self._order.stride):
            return self.first_epoch, 0
        if self.options.epochs and number == (self.first_epoch + self.options.epochs) * stride:
            return number // stride, 0  # the passes end here, even if the following epoch has no batch
        return self._order.locate(number)

    def _next_number(self) -> int:
        if self._returned:
            return self._returned[-1]
        if not (order := self._built or self._order).has_gaps:
            return self._position
        epoch, batch = order.locate(self._position)
        return epoch * order.stride + batch

    def _is_past_end(self, number: int) -> bool:
        passes, order = self.options.epochs, self._built or self._order
        return bool(passes) and (not order.stride or order.locate(number)[0] >= self.first_epoch + passes)

    def _has_batch(self, number: int) -> bool:
        """Whether these passes have this batch. This runs for every batch, so the usual order costs no calls."""
        passes, order = self.options.epochs, self._built or self._order
        if order.has_gaps:
            return not self._is_past_end(number) and number < order.epoch_end(number)
        return number < (self.first_epoch + passes) * order.stride if passes else order.stride > 0

    @property
    def at_end(self) -> bool:
        return self._is_past_end(self._position)

    @property
    def has_moved(self) -> bool:
        """Whether a batch has been delivered since the position was last set explicitly."""
        return self._position != self._placed_at

    def hold_position(self) -> None:
        """Treats the current position as explicitly set, which makes `has_moved` False."""
        self._placed_at = self._position

    @property
    def is_mid_epoch(self) -> bool:
        """Whether this reader, or the shards whose state it has loaded, have begun the epoch that it is in."""
        epoch, batch = self._locate(self._position)
        return bool(batch or self._history and self._history.stints and self._history.epoch == epoch)

    @property
    def random_key(self) -> tuple[int, ...]:
        """The RNG key of a stream's random operators for the next batch: the seed, the shard and the position."""
        return self._epochs.seed, self._epochs.shard_id, self._order.step(self._next_number())

    def follow_length(self) -> None:
        """Between epochs, adopts the new length of a data set that the user has grown or shrunk."""
        with self._lock:
            if self.is_mid_epoch or self._returned or self._epochs.selection:
                return
            self.store.recount()
            if len(self.store) != self._epochs.count:
                epoch, moved = self._locate(self._position)[0], self.has_moved
                self._reorder(replace(self._epochs, count=len(self.store)), None)
                self.lengths = None
                self._position = epoch * self._order.stride
                self._placed_at = -1 if moved else self._position

    def is_in(self, epoch: int) -> bool:
        """Whether the current passes began with this epoch, or are in it now."""
        return epoch == self.first_epoch or (not self.at_end and epoch == self._locate(self._position)[0])

    def take(self, device: Device, transform: Transform | None, undo: Undo) -> Batch:
        with self._lock:
            self._withdraw_offer()
            while True:
                self._check_open()
                number = self._next_number()
                if not self._has_batch(number):
                    if number != self._next_number():  # another thread has just found where the epoch ends
                        continue
                    if not self.options.epochs:
                        raise self._never_a_batch()
                    raise EndOfData(f"{self.name} has no more records", "reset the reader for another pass")
                try:
                    batch = self._prefetcher_for(number).get(number, device, transform)
                except EndOfEpoch:
                    self._end_epoch(number)
                    continue
                if batch.skipped:
                    self._note_skipped(batch.skipped, number // self._order.stride)
                undo += (partial(self._give_back, [number]),)  # no call between this and the move
                if self._returned:
                    del self._returned[-1]
                else:
                    self._position = number + 1
                if self.options.batch_size or len(batch.rows.ids):
                    return batch

    def _end_epoch(self, number: int) -> None:
        """Moves to the next epoch, once the order has found that this one has no batch `number`."""
        self._position = self._order.epoch_end(number)

    def offer(self, device: Device, transform: Transform | None) -> Offer | None:
        with self._lock:
            self._withdraw_offer()
            number = self._position
            if self._closed or self._returned or not self._has_batch(number):
                return None
            taken = self._prefetcher_for(number).take_transfer(number, device, transform)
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

    def _note_skipped(self, records: Sequence[Skipped], epoch: int) -> None:
        """Applies the skip limit, also to this shard's part of an epoch, as it may never see 1% of all records."""
        self._skipped.add(records, len(self.store))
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

    def _prefetcher_for(self, number: int) -> Prefetcher:
        return self._prefetcher or self._start(self.store, self.format, self._order)

    def _start(self, store: Store, format: RecordFormat, order: ByEpoch) -> Prefetcher:
        assert self.fields is not None
        options = self.options
        loader = Loader(store, format, self.fields, order, options, self._loose)
        pooled = order.pooled_rows if isinstance(order, Buckets) else 0
        for part in store.parts if isinstance(store, Mixture) else [store]:
            allow_reordering(part, pooled + LOCAL_DRAWS * (part is not store))
        self._prefetcher = prefetcher = Prefetcher(loader, order, options.prefetch, options.threads)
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
            self.set_epoch(self._locate(self._position)[0] + self.is_mid_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Restarts at the beginning of this epoch."""
        if not (isinstance(epoch, Integral) and 0 <= int(epoch) < 1 << 40):
            raise DataError(f"there is no epoch {epoch}")
        with self._lock:
            if self._history and epoch <= self._history.epoch:  # otherwise the record cache is worth keeping
                self._reorder(self._epochs, None)
            self._place(int(epoch), int(epoch) * self._order.stride, [])

    def seek(self, batch: int) -> None:
        """Moves to this batch, counted from the start of the current passes."""
        with self._lock:
            self._place(self.first_epoch, self._order.number_of(self.first_epoch, batch), [])

    def _place(self, first_epoch: int, position: int, returned: list[int]) -> None:
        self._withdraw_offer()
        self.first_epoch, self._position, self._placed_at, self._returned = first_epoch, position, position, returned
        if self._prefetcher:
            self._prefetcher.drop_stale()

    @property
    def _keeps_batches(self) -> bool:
        """Whether the shards are dealt whole batches, which are the same for any number of shards."""
        return self.options.has_buckets

    def _identity(self) -> dict[str, Any]:
        options, epochs, blocks = self.options, self._epochs, self._epochs.blocks
        identity = {
            "records": len(self.store),
            "fingerprint": self.store.fingerprint(),
            "structure": self.store.structure(),
            "batch_size": options.batch_size,
            "num_shards": options.num_shards,
            "shuffle": "blocks" if blocks else bool(options.shuffle),
            **(blocks.identity() if blocks else {}),
            "last_batch": epochs.rule,
            "strided": epochs.strided and options.num_shards > 1,
            "selection": epochs.selection and epochs.selection.fingerprint,
        }
        if isinstance(self._order, Buckets) and (lengths := self.lengths):
            identity |= {"bucket": lengths.field, "max_tokens": lengths.max_tokens, "lengths": lengths.fingerprint}
            identity |= {"last_batch": self._layout().last_batch, "strided": False}
        return identity

    def _layout(self) -> Stint:
        options = self.options
        if options.has_buckets:
            last_batch = "even" if options.last_batch == "partial" else options.last_batch
            return Stint(options.num_shards, options.batch_size, last_batch, False, 0)
        strided = self._epochs.strided and options.num_shards > 1
        return Stint(options.num_shards, options.batch_size, options.last_batch, strided, 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, in plain JSON types."""
        with self._lock:
            (epoch, batch), history = self._locate(self._position), self._history
            state = {
                "version": STATE_VERSION,
                **self._identity(),
                "seed": self._epochs.seed,
                "first_epoch": self.first_epoch,
                "epoch": epoch,
                "batch": batch,
                "batches": None if self._keeps_batches else self._epochs.batches,
                "returned": [list(divmod(number, self._order.stride)) for number in self._returned],
            }
            if history and history.epoch >= self.first_epoch:
                state["resharded"] = {
                    "epoch": history.epoch,
                    "stints": list(map(list, history.stints)),
                    "last_batch": self._layout().last_batch,
                    "batches": None if self._keeps_batches else self._order.batches_in(history.epoch),
                }
            return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at a saved position, with the saved seed. Raises DataError if the state is for other data.

        If the state is from another number of shards, the records that they had left are dealt out anew.
        """
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise DataError(f"this is not a reader's state of version {STATE_VERSION}")
        self.follow_length()
        ours, layout = self._identity(), self._layout()
        check_identity(state, ours, self.name, self._keeps_batches)
        found = saved = Position.of(state)
        epochs = self._epochs if saved.seed == self._epochs.seed else replace(self._epochs, seed=saved.seed)
        if saved.stint.num_shards != layout.num_shards or saved.history and saved.stint[:-1] != layout[:-1]:
            found = saved if self._keeps_batches else saved.of_all_shards(epochs, self.options.epochs)
            found = found.dealt_as(layout, ours["last_batch"])
        elif not self._keeps_batches:
            saved.check_in_step(epochs)
        self._resume(epochs, saved, found)

    def _resume(self, epochs: Epochs, saved: Position, found: Position) -> None:
        """Takes on a state's order, and moves to `found`, which is what its `saved` position means for this shard."""
        with self._lock:
            self._reorder(epochs, found.history)
            order, places = self._order, [(found.epoch, found.stint.batches), *found.returned]
            position, *returned = [e * order.stride + min(batch, order.batches_in(e)) for e, batch in places]
            self._place(found.first_epoch, position, returned)
            self.was_rewound = found.epoch < saved.epoch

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
