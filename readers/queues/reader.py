"""Reading from a queue, and the handle that CreateBlobsQueueDB makes.

These readers do not prefetch: the producer's threads already work ahead, and a record stays in the queue until its
batch is delivered.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from blobflow.proto.errors import DataError, NetError, Unsupported
from blobflow.readers.batch import Batch, Rows, Skipped, Transfer, batch_bounds, skipped
from blobflow.readers.formats.caffe2.tensor_protos import TensorProtosFormat
from blobflow.readers.formats.parsing.base import Fields, Parser, RecordFormat, is_complete
from blobflow.readers.loader.collate import MOST_BATCHES_PER_TRANSFER, Collator, LoadOptions, collator_for
from blobflow.readers.queues.dequeue_buffer import DequeueBuffer
from blobflow.readers.queues.offers import Progress, QueueOffer
from blobflow.readers.queues.packed import PackedRecords
from blobflow.readers.reader import Offer, Options, Reader, Undo
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Handle, Value
from blobflow.runtime.transforms.per_sample import raise_named
from blobflow.runtime.transforms.sample_context import BadRecord

_TRANSFERS = 4


def check_queue_options(options: Options) -> None:
    if options.epochs > 1:
        raise NetError("a queue has no second epoch", "leave epochs out, and put the records again")
    if options.cache:
        raise NetError("a queue's records come only once, so there is nothing to cache", "leave cache out")
    if options.num_shards > 1:
        raise NetError("a queue cannot be sharded", "give each shard its own queue, or let them share this one")


class QueueReader(Reader):
    """Batches the records of a queue.

    A bad record is consumed when its error is raised, and the good records around it go into the next batch. With
    `loose`, the fields are learnt again whenever a batch's first record does not fit them.
    """

    def __init__(
        self, buffer: DequeueBuffer, format: RecordFormat, options: Options, fields: Fields | None, loose: bool
    ) -> None:
        super().__init__(buffer.queue.name, options, fields)
        self._buffer, self._format, self._loose = buffer, format, loose
        self._size = max(1, options.batch_size)
        self._window = max(self._size, options.buffer_size) if options.shuffle else self._size
        self._rng = np.random.default_rng(options.seed % (1 << 64))
        self._progress = Progress()
        self._record_bytes = 1  # the size of a recently parsed record
        self._parser: Parser[Any] | None = None
        self._collator: Collator | None = None
        self._pack: Callable[[list[Any]], Any] = list
        if buffer.holds_strings:
            from blobflow.readers.stores.bytes_kernels import ranges_in_place

            self._pack = ranges_in_place

    def take(self, device: Device, transform: Transform | None, undo: Undo) -> Batch:
        while True:
            with self._buffer.lock:
                if batch := self._take_if_ready(device, transform, undo):
                    return batch
            self._buffer.wait(self._window, lambda: self._closed)

    def _take_if_ready(self, device: Device, transform: Transform | None, undo: Undo) -> Batch | None:
        """The next batch, or None if too few records have arrived. The caller holds the buffer's lock."""
        buffer = self._buffer
        self._check_open()
        while buffer.fill(self._window):
            self._check_open()
            if not len(buffer) or (len(buffer) < self._size and self.options.last_batch == "drop"):
                raise buffer.queue.ended()
            if self.options.shuffle:
                buffer.shuffle_front(self._size, self._window, self._rng)
            if batch := self._next(device, transform, undo):
                return batch
        return None

    def offer(self, device: Device, transform: Transform | None) -> Offer | None:
        """Parses all waiting full batches as one transfer. If there is none, it first waits for one."""
        if (
            self.options.shuffle
            or (transform and transform.has_per_sample)
            or any(field.lod_level for field in self.fields or ())
        ):
            return None
        buffer, size, progress = self._buffer, self._size, self._progress
        batch_bytes = size * (self._record_bytes + (transform.record_bytes if transform else 0))
        most = max(1, min(progress.batches_ahead, collator_for(device).limits(device).transfer_bytes // batch_bytes))
        for may_wait in (True, False):
            with buffer.lock:
                self._check_open()
                offer = QueueOffer(buffer, size, most, progress)
                if offer.records:
                    try:
                        transfer = self._transfer(offer.records, device, transform, self._rows(offer.keys))
                    except BadRecord:
                        offer.withdraw()
                        return None
                    progress.batches_ahead = min(2 * progress.batches_ahead, MOST_BATCHES_PER_TRANSFER)
                    offer.transfer = transfer
                    return offer if transfer.is_for(device, transform) else None
            if may_wait:
                buffer.wait(size, lambda: self._closed)
        return None

    def _check_open(self) -> None:
        super()._check_open()
        self._buffer.queue.check_process()

    def _next(self, device: Device, transform: Transform | None, undo: Undo) -> Batch | None:
        """The batch at the front of the buffer, or None if every record of it was skipped."""
        buffer, size = self._buffer, self._size
        left_out: list[Skipped] = []
        records, keys = buffer.front(size)
        while records:
            rows, padded = self._rows(keys), records
            if self.options.last_batch == "pad":
                padding = size - len(left_out) - len(records)
                rows.ids, padded = [*keys, *[keys[-1]] * padding], records + records[-1:] * padding
            try:
                batch = self._transfer(padded, device, transform, rows).batch(0)
            except BadRecord as bad:
                row = min(bad.row, len(keys) - 1)  # padding repeats the last
                source = buffer.source(keys[row])
                left_out.append(record := skipped(bad, source, len(self._skipped.records)))
                buffer.remove_at(row)
                if self.options.on_error != "skip":
                    raise_named(bad.error, source)
                self._skipped.records[record.number] = record  # before any call, which an interrupt could end
                self._skipped.add([record], buffer.seen)
                records, keys = buffer.front(len(records) - 1)
            else:
                buffer.hand_over(records, keys, undo)
                self._progress.delivered += len(records)
                return batch
        return None

    def _transfer(
        self, records: list[Any] | PackedRecords, device: Device, transform: Transform | None, rows: Rows
    ) -> Transfer:
        if self._collator is None or self._collator.device is not device:
            self._collator = collator_for(device)(device, _TRANSFERS)
        if not is_complete(self.fields):
            super().set_fields(self._described(self.fields, records[0]))
        packed = records.ranges() if isinstance(records, PackedRecords) else self._pack(records)
        options = LoadOptions(transform)
        try:
            parser = self._current_parser()
            columns, transformed = self._collator.collate(parser, packed, options, rows.rng_key)
        except BadRecord as bad:
            if not (self._loose and bad.row == 0):
                raise
            parser = self._parser = self._format.parser(self._described(None, records[0]))
            columns, transformed = self._collator.collate(parser, packed, options, rows.rng_key)
        first = records[0]
        self._record_bytes = 1 + (len(first) if self._buffer.holds_strings else sum(map(_bytes_in, first)))
        bounds, is_batched = batch_bounds(len(records), self._size), self.options.batch_size > 0
        return Transfer(columns, parser.fields, transformed, transform, device, bounds, is_batched, rows.part)

    def _described(self, declared: Fields | None, record: Any) -> Fields:
        try:
            fields = self._format.fields_for(declared, record)
            if self.fields and len(fields) != len(self.fields):
                self._format.fields_for(self.fields, record)  # raises, with both counts
        except DataError as error:
            raise BadRecord(0, error) from None
        return fields

    def _rows(self, keys: Sequence[int | bytes]) -> Rows:
        return Rows(keys, len(keys), self._buffer.source, (self.options.seed, 0), self._progress.delivered)

    def _current_parser(self) -> Parser[Any]:
        assert self.fields is not None
        self._parser = self._parser or self._format.parser(self.fields)
        return self._parser

    def set_fields(self, fields: Fields) -> None:
        super().set_fields(fields)
        self._parser, self._loose = None, False
        self._buffer.queue.withdraw_offer()

    def close(self) -> None:
        super().close()
        self._collator = None
        self._buffer.queue.withdraw_offer()

    def _cannot(self, what: str) -> NoReturn:
        raise Unsupported(f"a reader on {self.name} has no {what}: a queue's records can be read only once")

    def __len__(self) -> int:
        self._cannot("length")

    def state_dict(self) -> NoReturn:
        self._cannot("state")

    def load_state_dict(self, state: object) -> NoReturn:
        self._cannot("state")

    def reset(self) -> NoReturn:
        self._cannot("second epoch")

    def set_epoch(self, epoch: int) -> NoReturn:
        self._cannot("second epoch")


def _bytes_in(blob: Value) -> int:
    return len(blob) if isinstance(blob, bytes) else getattr(blob, "nbytes", 0)


class QueueRecords:
    """A queue's database during shape analysis. Only a declaration can tell its fields."""

    def fields(self, declared: Fields | None, skip: bool = False, verify: bool = False) -> Fields | None:
        return declared

    reader_fields = fields

    def check_options(self, options: Options) -> None:
        check_queue_options(options)


class QueueDatabase(QueueRecords, Handle):
    """A database whose serialized records come from a queue. All its readers share one dequeue buffer."""

    def __init__(self, buffer: DequeueBuffer, declared: Fields | None) -> None:
        super().__init__()
        self._buffer, self.declared = buffer, declared
        self._readers: dict[tuple[int, Fields | None], QueueReader] = {}

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.DB, fields=self.declared, source=self.proxy)

    def reader(self, options: Options, declared: Fields | None, loose: bool = False) -> QueueReader:
        loose = declared is None and (loose or not options.batch_size)
        return QueueReader(self._buffer, TensorProtosFormat(), options, declared, loose)

    def take(
        self,
        batch_size: int,
        wrap: bool,
        prefetch: bool,
        declared: Fields | None,
        device: Device,
        transform: Transform | None,
        undo: Undo,
    ) -> Batch:
        """Takes a batch for an operator that reads a database directly. `wrap` and `prefetch` have no effect."""
        key = batch_size, declared
        if key not in self._readers:
            self._readers[key] = self.reader(Options(batch_size), declared, loose=True)
        return self._readers[key].take(device, transform, undo)

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()
