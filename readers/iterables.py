"""The reader of a generator function or an IterableDataset. It resumes by going through the records again."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, NetError, Unsupported
from blobflow.readers.batch import Bounds, Skipped
from blobflow.readers.database import Database
from blobflow.readers.file_reader import FileReader
from blobflow.readers.formats.objects.iterables import Drawn, IterableSource, Sample
from blobflow.readers.formats.objects.python_samples import PythonSampleFormat
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.loader.collate import Collator
from blobflow.readers.loader.lengths import bucket_field
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Options
from blobflow.readers.sampling.buckets import Lengths
from blobflow.readers.sampling.order import GAPPED_STRIDE, ByEpoch, EndOfEpoch
from blobflow.readers.sampling.resharding import Stint
from blobflow.readers.sampling.sequential import by_length, in_lists, rounds, shuffled
from blobflow.readers.sampling.states import ONE_STATE_EACH
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.memory.coercion import as_array
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.threads.waiting import Cancelled
from blobflow.runtime.transforms.sample_context import BadRecord

# A sample's number in the iterable's own order. A pair with the sample would be work for the garbage collector.
Record: TypeAlias = int

_KEPT = 4  # delivered batches, which a failed run may give back
_SMALL_BUFFER = 1 << 26  # bytes
_TYPICAL_ROWS = 64  # under `max_tokens`. It only sizes the transfers.
_SAME_ORDER = "it must give the same records each time, so seed what it draws. Or start the epoch again with set_epoch"


def _shapes_of(samples: list[Sample], field: Field) -> Array:
    with contextlib.suppress(LookupError, TypeError):
        if len(field.dims) == 1:
            return np.fromiter(map(len, map(itemgetter(field.name), samples)), np.int64)[:, None]
    return np.array([_shape_of(sample, field) for sample in samples], np.int64)


def _shape_of(sample: Sample, field: Field) -> Sequence[int]:
    """Returns zeros for a bad value, which the parser will name."""
    try:
        value = sample[field.name]
        if len(field.dims) < 2:
            return (len(value) if field.dims or isinstance(value, str | bytes) else min(max(0, int(value)), 1 << 40),)
        if len(shape := as_array(value).shape) == len(field.dims):
            return shape
    except (LookupError, TypeError, ValueError, DataError):
        pass
    return (0,) * max(1, len(field.dims))


class _Pass(ByEpoch):
    """One shard's batches of one epoch, from number `first` on. They are drawn on demand, and kept until delivered.

    Only the source's thread draws. `expected` are the checksums that the source's first records had before.
    """

    def __init__(
        self,
        source: IterableSource,
        options: Options,
        bucket: Field | None,
        stints: Sequence[Stint],
        first: int,
        expected: Mapping[str, int] | None,
    ) -> None:
        self._source, self._options, self._bucket, self._stints = source, options, bucket, stints
        self.size = max(1, min(options.batch_size, _TYPICAL_ROWS) if options.max_tokens else options.batch_size)
        self.seed, self.epoch, self.checksums = options.seed, first // self.stride, expected
        self._samples: dict[int, Sample] = {}
        self.store = Drawn(source.name, self._samples, source.head)
        self.store.record_seconds = source.record_seconds * options.num_shards
        self.store.set_count(first % self.stride * self.size * options.num_shards)  # about what a resumption skips
        self._batches: dict[int, tuple[list[int], int]] = {}  # each one's records, and how many are not padding
        self._too_long: dict[int, DataError] = {}
        self._first = self._next = first
        self._rounds: Iterator[list[list[Record]]] | None = None
        self._end: Exception | None = None  # what comes in place of batch `_next`
        self.is_uneven = self.is_abandoned = False
        self._pid = os.getpid()

    def serves(self, number: int) -> bool:
        """Whether it can give this batch. If so, it forgets those that are well before it."""
        if self.is_abandoned or self._pid != os.getpid() or not self._first <= number <= self._next:
            return False
        while self._first < number - _KEPT:
            self._first += 1
            self._forget(self._batches.pop(self._first - 1)[0])
        return True

    def _forget(self, records: Iterable[Record]) -> None:
        deque(map(self._samples.pop, records, itertools.repeat(None)), maxlen=0)  # no Python for each record

    def _records(self) -> Iterator[Record]:
        iteration = self._source.iteration(self._options.num_shards > 1)
        if not iteration.begins_like(self.checksums or {}):
            raise DataError(f"{self._source.name} begins with other records than when the state was saved", _SAME_ORDER)
        self.checksums = self.checksums or iteration.checksums
        most = self._most_buffered()
        for record, sample in enumerate(iteration):
            if self.is_abandoned:
                raise Cancelled
            if record == most:
                raise DataError(
                    f"a buffer of {self._options.buffer_size:,} records of {self._source.name} does not fit in memory",
                    f"set buffer_size= to at most {max(1, most // 2)}, or yield images and the like still encoded",
                )
            self._samples[record] = sample
            yield record

    def _most_buffered(self) -> int:
        """How many records fit in memory, or -1 if the buffers do. Shrinking those would put shards out of step."""
        buffers = bool(self._options.shuffle) + bool(self._bucket)
        wanted = buffers * self._options.buffer_size * self._source.mean_bytes
        if wanted < _SMALL_BUFFER or wanted <= (free := free_bytes() // local_processes()):
            return -1
        return free // 2 // self._source.mean_bytes

    def _lengths(self, pool: list[Record]) -> Lengths:
        assert self._bucket
        shapes = _shapes_of(list(map(self._samples.__getitem__, pool)), self._bucket)
        lengths = Lengths.of(self._bucket.name, shapes, self._options.max_tokens)
        self._too_long.update({pool[row]: lengths.refusal(row) for row in lengths.too_long})
        return lengths

    def _all_batches(self) -> Iterator[list[Record]]:
        options, records, size = self._options, self._records(), max(1, self._options.batch_size)
        if options.shuffle:
            records = shuffled(records, options.buffer_size, self.seed, self.epoch)
        if options.last_batch == "drop" and not options.max_tokens:
            records = itertools.chain.from_iterable(batch for batch in in_lists(records, size) if len(batch) == size)
        if not self._bucket:
            return in_lists(records, size)
        pools = in_lists(records, options.buffer_size if options.max_tokens else -(-options.buffer_size // size) * size)
        return by_length(pools, self._lengths, size, (self.seed, self.epoch) if options.shuffle else None)

    def _after(
        self, batches: Iterator[list[Record]], shards: int, rule: str, done: int
    ) -> Iterator[list[list[Record]]]:
        """Deals batches out to shards, and skips the rounds that have been delivered."""
        halves = rule == "even" or rule != "drop" and bool(self._options.max_tokens or self._bucket and rule != "pad")
        dealt = rounds(batches, shards, halves)
        for _ in range(done):
            if (delivered := next(dealt, None)) is None:
                raise DataError(f"{self._source.name} ends before the state's position", _SAME_ORDER)
            self._forget(itertools.chain.from_iterable(delivered))
        return dealt

    def _begin(self) -> Iterator[list[list[Record]]]:
        batches, options = self._all_batches(), self._options
        for stint in self._stints:
            left = self._after(batches, stint.num_shards, stint.last_batch, stint.batches)
            batches = filter(None, itertools.chain.from_iterable(left))
        return self._after(batches, options.num_shards, options.last_batch, self._next % self.stride)

    def _deal_until(self, stop: int) -> None:
        options = self._options
        while self._next < stop and not self._end:
            self._rounds = self._rounds or self._begin()
            dealt = next(self._rounds, [])
            self.is_uneven |= options.last_batch == "partial" and 0 < len(dealt) < options.num_shards
            needed = {"drop": options.num_shards, "pad": 1}.get(options.last_batch, options.shard_id + 1)
            if len(dealt) < needed:
                raise EndOfEpoch
            self._keep(dealt[options.shard_id] if options.shard_id < len(dealt) else [], dealt)

    def _draw(self, stop: int) -> None:
        try:
            self._deal_until(stop)
        except Exception as error:
            self._end = error.with_traceback(None)
        except BaseException:  # it has ended the generators, which would then look exhausted
            self.is_abandoned = True
            raise
        if self._end:
            self._rounds = None

    def _keep(self, batch: list[Record], dealt: list[list[Record]]) -> None:
        real, options = len(batch), self._options
        if options.last_batch == "pad":
            filler = batch[-1:] or next(filter(None, dealt))[:1]
            batch = batch + filler * ((1 if options.max_tokens else options.batch_size) - real)
        self.store.set_count(len(self.store) + sum(map(len, dealt)))
        if options.num_shards > 1:
            self._forget(set(itertools.chain.from_iterable(dealt)).difference(batch))
        self._batches[self._next] = batch, real
        self._next += 1

    def _run(self, first: int, batches: int) -> list[tuple[list[int], int]]:
        """Returns the batches of a run. It has fewer if the records end, and raises if it has none."""
        if self._next < first + batches and not self._end:
            self._source.call(partial(self._draw, first + batches))
        if self._end and first >= self._next:
            raise EndOfEpoch if isinstance(self._end, EndOfEpoch) else self._end.with_traceback(None)
        return [self._batches[number] for number in range(first, min(first + batches, self._next))]

    def run_length(self, first: int, most: int) -> int:
        return 1 if self._options.last_batch == "pad" else most  # any batch may turn out to need padding

    def records(self, first: int, batches: int) -> tuple[Ids, int]:
        run = self._run(first, batches)
        ids = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in run), np.int64)
        return ids, sum(real for _, real in run)

    def bounds(self, first: int, batches: int, rows: int) -> Bounds:
        return list(itertools.pairwise(offsets_of([len(ids) for ids, _ in self._run(first, batches)]).tolist()))

    def upcoming(self, first: int, batches: int) -> Ids:
        return np.empty(0, np.int64)

    def check(self, ids: Ids) -> None:
        for row, i in enumerate(ids.tolist()) if self._too_long else ():
            if error := self._too_long.get(i):
                raise BadRecord(row, DataError(error.message, error.hint))


class IterableReader(FileReader):
    """A reader whose epochs end where its source does. Its `store` has only the source's first records."""

    format: PythonSampleFormat
    _pass: _Pass | None
    _host_collator: Collator | None = None  # of the last pass, since fresh buffers cost a page fault every 4 KB

    def __init__(self, database: "IterableDatabase", options: Options, fields: Fields) -> None:
        if options.cache:
            raise NetError(f"{database.source.name} has no numbered records to cache", "leave cache out")
        if options.shuffle == "blocks":
            raise NetError(f"{database.source.name} has no blocks", "use shuffle=True, and buffer_size= to mix further")
        self._source, self._pass = database.source, None
        self._bucket = bucket_field(fields, options.bucket) if options.has_buckets else None
        self._expected: tuple[int, Mapping[str, int]] | None = None  # an epoch, and the checksums of its first records
        self._is_uneven = False  # the shards have had different numbers of batches in an epoch of these passes
        self._most_drawn = 0
        verify = partial(database.reader_fields, skip=options.on_error == "skip", verify=True)
        super().__init__(database.store, database.format, options, fields, False, False, verify)

    def _checked(self, epochs: Any) -> Any:
        return epochs

    def _build_order(self) -> ByEpoch:
        return self._pass_from(0)  # only for its numbering of the batches

    def _pass_from(self, number: int) -> _Pass:
        epoch, history, expected = number // GAPPED_STRIDE, self._history, self._expected
        stints = history.stints if history and history.epoch == epoch else ()
        options = replace(self.options, seed=self._epochs.seed)
        checksums = expected[1] if expected and expected[0] == epoch else None
        return _Pass(self._source, options, self._bucket, stints, number, checksums)

    def _prefetcher_for(self, number: int) -> Prefetcher:
        if not ((current := self._pass) and current.serves(number)):
            self._end_pass()
            current = self._pass = self._pass_from(number)
        if not (prefetcher := self._prefetcher):
            prefetcher = self._start(current.store, self.format.reading(current.store), current)
            prefetcher.host_collator, self._host_collator = self._host_collator, None
        return prefetcher

    def _end_pass(self) -> None:
        if prefetcher := self._prefetcher:
            self._host_collator = prefetcher.host_collator
        self._stop()
        ended, self._pass = self._pass, None
        if ended:
            ended.is_abandoned, self._most_drawn = True, max(self._most_drawn, len(ended.store))

    def _end_epoch(self, number: int) -> None:
        if not (self.options.epochs or number % self._order.stride or self.is_mid_epoch):
            raise self._never_a_batch()
        self._is_uneven |= bool(self._pass and self._pass.is_uneven)
        self._position = self._order.epoch_end(number)
        self._end_pass()

    def _note_skipped(self, records: Sequence[Skipped], epoch: int) -> None:
        self._skipped.add(records, max(self._most_drawn, len(self._pass.store) if self._pass else 0), is_sample=True)

    def _place(self, first_epoch: int, position: int, returned: list[int]) -> None:
        self._end_pass()
        self._expected, self._is_uneven = None, False
        super()._place(first_epoch, position, returned)

    def select(self, indices: Any = None, weights: Any = None, lengths: Lengths | None = None) -> NoReturn:
        raise Unsupported(f"{self.name} has no numbered records for indices= or weights=", "pick them in its own code")

    def __len__(self) -> NoReturn:
        raise Unsupported(f"{self.name} has no length")

    @property
    def _keeps_batches(self) -> bool:
        return True

    def _identity(self) -> dict[str, Any]:
        options, identity = self.options, super()._identity()
        identity |= {"records": None, "last_batch": self._layout().last_batch}
        identity["buffer_size"] = options.buffer_size if options.shuffle or self._bucket else None
        return identity | ({"bucket": self._bucket.name, "max_tokens": options.max_tokens} if self._bucket else {})

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            state, expected = super().state_dict(), self._expected
            if self.is_mid_epoch:
                state["checksums"] = dict((self._pass.checksums if self._pass else expected and expected[1]) or {})
            if self._is_uneven and not self.at_end:
                state["shard_id"] = self.options.shard_id
            return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_uneven = isinstance(state, Mapping) and "shard_id" in state
        shard = self.options.shard_id, self.options.num_shards
        if is_uneven and (state["shard_id"], state.get("num_shards")) != shard:
            raise DataError("the state's shards had different numbers of batches in an earlier epoch", ONE_STATE_EACH)
        with self._lock:
            super().load_state_dict(state)
            self._is_uneven = is_uneven
            if isinstance(checksums := state.get("checksums"), Mapping):
                self._expected = state["epoch"], dict(checksums)

    def close(self) -> None:
        super().close()
        self._end_pass()
        self._host_collator = None


class IterableDatabase(Database):
    """The handle for an iterable. It takes over `head`, the database of the first records that showed the fields."""

    def __init__(self, source: IterableSource, head: Database) -> None:
        super().__init__(head.location, 1, 0, None)
        self.source, self.format = source, head.format

    def reader(self, options: Options, declared: Fields | None) -> IterableReader:
        fields = self.reader_fields(declared, options.on_error == "skip")
        assert fields is not None
        return IterableReader(self, options, fields)

    def close(self) -> None:
        super().close()
        self.source.close()
