"""Loads a run of consecutive batches from a store to a device. Each call is one task of a prefetch worker."""

import functools
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.batch import Bounds, Rows, Transfer, skipped
from blobflow.readers.formats.parsing.base import Fields, Parser, RecordFormat
from blobflow.readers.io import sigbus
from blobflow.readers.loader.cache import RecordCache
from blobflow.readers.loader.collate import Collated, Collator, LoadOptions
from blobflow.readers.loader.page_prefetch import LEAST_BYTES, PagePrefetcher
from blobflow.readers.processes.seeding import record_seeds
from blobflow.readers.reader import Options
from blobflow.readers.sampling.order import Order
from blobflow.readers.stores.store import Ids, Store
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.transforms.per_sample import raise_named
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey

_EPOCH_BITS = 24  # more epochs than any run makes; a resumed run relies on this number


@dataclass(frozen=True)
class _Run:
    """The records of consecutive batches, starting at batch `number`. Rows after the first `real` are padding."""

    number: int
    ids: Ids
    real: int
    repeats: Ids | None  # tells apart the occurrences of a record within an epoch; see `Order.repeats`
    bounds: Bounds

    def only(self, rows: Ids, number: int) -> "_Run":
        """These rows as one batch."""
        repeats = None if self.repeats is None else self.repeats[rows]
        return _Run(number, self.ids[rows], int(np.count_nonzero(rows < self.real)), repeats, [(0, len(rows))])

    def without(self, record: int) -> "_Run":
        """This single batch without a bad record. Its padding then repeats the last good record, if any."""
        good = np.flatnonzero(self.ids[: self.real] != record)
        rows = np.concatenate([good, good[-1:].repeat(len(self.ids) - self.real)])
        return replace(self.only(rows, self.number), real=len(good))

    def rows(self, order: Order, store: Store, first: int, stop: int) -> Rows:
        """Describes the rows from `first` up to `stop`, with the RNG key of the batch in which they begin."""
        seed, epoch = order.seed_and_epoch(self.number + min(bisect_left(self.bounds, (first,)), len(self.bounds) - 1))
        key = seed, self.epochs(epoch, slice(first, stop))
        return Rows(
            self.ids[first:stop], max(0, min(self.real, stop) - first), store.source, key, None, store.record_numbers
        )

    def epochs(self, epoch: int | Ids, rows: slice) -> int | Ids:
        """The epoch for each row's RNG key. A repeated record gets a distant epoch, and so new random numbers."""
        return epoch if self.repeats is None else epoch + (self.repeats[rows] << _EPOCH_BITS)


class Loader:
    """Turns batch numbers into transfers. Workers share it.

    Every record must match `fields`. With `loose`, as in Caffe2, a batch may instead have those of its first record.
    """

    def __init__(
        self, store: Store, format: RecordFormat, fields: Fields, order: Order, options: Options, loose: bool
    ) -> None:
        self._store, self._format, self._fields, self._order = store, format, fields, order
        self._batched, self._skip, self._loose = options.batch_size > 0, options.on_error == "skip", loose
        self._parser_for = functools.lru_cache(maxsize=64)(format.parser)
        self._options, self._cache_lock = options, new_lock()
        self._cache: tuple[object, RecordCache] | None = None
        self.record_bytes, self.is_live = store.record_size(), store.is_live
        self.record_seconds, self.is_seeded = store.record_seconds, store.is_seeded
        large = self.record_bytes * len(store) >= LEAST_BYTES
        self._page_prefetcher = PagePrefetcher(store, order, self.record_bytes) if large else None
        self._checksums = None
        if format.has_checksums:
            from blobflow.readers.formats.caffe2.checksums import Checksums

            self._checksums = Checksums(store)

    def load(self, first: int, batches: int, collator: Collator, options: LoadOptions) -> list[Transfer | Exception]:
        """Loads `batches` batches from number `first`. An exception ends the list, in place of a failed batch."""
        sigbus.arm()
        if not self._page_prefetcher:
            return self._load(first, batches, collator, options)
        reads = self._page_prefetcher.before(first, batches, self._cache[1] if self._cache else None)
        loaded = self._load(first, batches, collator, options)
        self._page_prefetcher.after(reads)
        return loaded

    def _load(self, first: int, batches: int, collator: Collator, options: LoadOptions) -> list[Transfer | Exception]:
        loaded: list[Transfer | Exception] = []
        try:
            ids, real = self._order.records(first, batches)
            run = _Run(
                first, ids, real, self._order.repeats(first, batches), self._order.bounds(first, batches, len(ids))
            )
            try:
                return [self._assemble(run, self._parser_for(self._fields), collator, options)]
            except BadRecord:
                for number, (start, stop) in enumerate(run.bounds, first):
                    batch = run.only(np.arange(start, stop), number)
                    loaded.append(self._load_with_bad_records(batch, collator, options))
        except Exception as error:
            loaded.append(error)
        return loaded

    def _columns(self, run: _Run, parser: Parser[Any], collator: Collator, options: LoadOptions) -> Collated:
        ids, rng_key = run.ids, functools.partial(self._rng_key, run)
        self._order.check(ids)
        if self._checksums:
            self._checksums.verify(ids)
        if self._options.cache and parser.fields == self._fields:
            cache, on_host = self._cache_for(collator, options.transform_for(parser)), self._options.cache == "cpu"
            return collator.collate_cached(parser, self._store, ids, cache, on_host, options, rng_key())
        seeds = record_seeds(rng_key()) if self._store.is_seeded else None
        size = self._order.size if len(run.bounds) > 1 else max(1, len(ids))
        try:
            return collator.collate(parser, self._store.for_batches(ids, size, seeds), options, rng_key)
        finally:
            self._store.check_unchanged(ids)

    def _rng_key(self, run: _Run) -> RngKey:
        order, number, ids = self._order, run.number, run.ids
        epochs = [order.seed_and_epoch(number + batch)[1] for batch in range(len(run.bounds))]
        by_row = np.array(epochs, np.int64).repeat([stop - first for first, stop in run.bounds])
        return RngKey(order.seed_and_epoch(number)[0], run.epochs(by_row, slice(None)), ids)

    def _cache_for(self, collator: Collator, transform: Transform) -> RecordCache:
        """The record cache. Another device or decoder replaces it, since a second cache would exceed the budget."""
        key, megabytes = (collator, transform.cache_key), self._options.cache_mb
        with self._cache_lock:
            if self._cache is None or self._cache[0] != key:
                self._cache = key, RecordCache(len(self._store), None if megabytes is None else megabytes << 20)
            return self._cache[1]

    def _assemble(self, run: _Run, parser: Parser[Any], collator: Collator, options: LoadOptions) -> Transfer:
        columns, transformed = self._columns(run, parser, collator, replace(options, bounds=run.bounds))
        is_batched = self._batched or not len(run.ids)  # a skipped record leaves an unbatched reader zero rows
        rows = functools.partial(run.rows, self._order, self._store)
        return Transfer(
            columns, parser.fields, transformed, options.transform, collator.device, run.bounds, is_batched, rows
        )

    def _load_with_bad_records(self, run: _Run, collator: Collator, options: LoadOptions) -> Transfer:
        """Loads one batch that may have bad records. It parses in order on this thread, so errors name the first."""
        alone, left_out = replace(options, helpers=0), []
        while True:
            try:
                transfer = self._assemble(run, self._parser_for(self._fields_of(run.ids)), collator, alone)
            except BadRecord as bad:
                record = int(run.ids[bad.row])
                source = self._store.source(record)
                if not self._skip:
                    raise_named(bad.error, source)
                if record in run.ids[: run.real]:  # or it is only padding, and another batch lists it
                    left_out.append(skipped(bad, source, record))
                run = run.without(record)
            else:
                transfer.skipped = left_out
                return transfer

    def _fields_of(self, ids: Ids) -> Fields:
        if not (self._loose and len(ids)):
            return self._fields
        try:
            fields = self._format.describe(self._store.value(int(ids[0])))
        except DataError as error:
            raise BadRecord(0, error) from None
        return fields if len(fields) == len(self._fields) else self._fields
