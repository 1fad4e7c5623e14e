"""A worker's job: a run of batches, from the store to the device."""

import functools
from dataclasses import dataclass

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.batch import Batch, Rows, cut, named, skipped
from blobflow.readers.delivery import Delivery
from blobflow.readers.order import Order
from blobflow.readers.reader import Options
from blobflow.readers.records.base import BadRecord, Fields, Parser, RecordFormat
from blobflow.readers.stores.base import Ids, Store
from blobflow.readers.workers import Workers
from blobflow.runtime.stage import BoundStage


@dataclass(frozen=True)
class Route:
    """Where batches go, what is computed on the way, and who may help."""

    delivery: Delivery
    stage: BoundStage | None
    workers: Workers | None
    helpers: int


class Loader:
    """`fields` bind every record, unless `loose`: then, as in Caffe2, each batch has those of its first record."""

    def __init__(
        self, store: Store, format: RecordFormat, fields: Fields, order: Order, options: Options, loose: bool
    ) -> None:
        self._store, self._format, self._fields, self._order = store, format, fields, order
        self._batched, self._skip, self._loose = options.batch_size > 0, options.on_error == "skip", loose
        self._parser_for = functools.lru_cache(maxsize=64)(format.parser)
        sampled = store.ranges(store.sample()).sizes
        self.record_bytes = int(sampled.mean()) + 1 if len(sampled) else 1

    def load(self, first: int, batches: int, route: Route) -> list[Batch | Exception]:
        """The batches in order. A failure stands in the place of its batch, after the good ones before it."""
        loaded: list[Batch | Exception] = []
        try:
            ids, real = self._order.records(first, batches)
            try:
                return list(self._assemble(ids, real, self._parser_for(self._fields), route))
            except BadRecord:
                size = self._order.size
                for start in range(0, len(ids), size):
                    loaded.append(self._salvage(ids[start : start + size], max(0, real - start), route))
        except Exception as error:
            loaded.append(error)
        return loaded

    def _assemble(self, ids: Ids, real: int, parser: Parser, route: Route) -> list[Batch]:
        delivery, size, batched = route.delivery, self._order.size, self._batched
        try:
            columns, staged = delivery.assemble(
                parser, self._store.ranges(ids), self.record_bytes, route.stage, route.workers, route.helpers
            )
        finally:
            self._store.check_unchanged()
        batches = []
        for first in range(0, max(1, len(ids)), size):
            stop = min(first + size, len(ids))
            whole = batched or stop == first  # a skipped record leaves an unbatched reader nothing but zero rows
            fields = [
                cut(column, field, first, stop, whole) for column, field in zip(columns, parser.fields, strict=True)
            ]
            outputs = staged and [cut(column, None, first, stop, whole) for column in staged]
            rows = Rows(ids[first:stop], max(0, min(real, stop) - first), self._store.source)
            batches.append(Batch(fields, outputs, route.stage, delivery.device, rows))
        return batches

    def _salvage(self, ids: Ids, real: int, route: Route) -> Batch:
        """One batch, in order and on this thread, so that the first bad record is the one that is named."""
        alone, left_out = Route(route.delivery, route.stage, None, 0), []
        while True:
            try:
                (batch,) = self._assemble(ids, min(real, len(ids)), self._parser_for(self._fields_of(ids)), alone)
            except BadRecord as bad:
                source = self._store.source(int(ids[bad.row]))
                if not self._skip:
                    raise named(bad.error, source) from None
                left_out.append(skipped(bad.error, source))
                good = ids != ids[bad.row]  # padding repeats a record
                ids, real = ids[good], int(np.count_nonzero(good[:real]))
            else:
                batch.skipped = left_out
                return batch

    def _fields_of(self, ids: Ids) -> Fields:
        if not (self._loose and len(ids)):
            return self._fields
        try:
            fields = self._format.describe(self._store.value(int(ids[0])))
        except DataError as error:
            raise BadRecord(0, error) from None
        return fields if len(fields) == len(self._fields) else self._fields
