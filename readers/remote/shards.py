"""Remote shards as one store, of which only a few are downloaded and open at a time."""

import hashlib
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from blobflow.proto.errors import Closed, DataError
from blobflow.readers.formats.caffe2.counts import check_counts
from blobflow.readers.formats.location import InMemory
from blobflow.readers.formats.opening import open_records
from blobflow.readers.formats.parsing.base import Allocate, Fields, Parse, Parser, RecordFormat
from blobflow.readers.formats.registry import container_of, format_of, joined
from blobflow.readers.formats.remote.file_set import DOWNLOADS, RemoteSet
from blobflow.readers.io.remote import cache
from blobflow.readers.remote.counts import MOST_RECORDS, Counts
from blobflow.readers.stores.store import Ids, Ranges, RecordIndices, Records, Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import offsets_of
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.threads.forks import new_lock, tell_of_forks
from blobflow.runtime.threads.pool import ThreadPool
from blobflow.runtime.threads.waiting import Condition, check_cancelled, wait_until
from blobflow.runtime.transforms.sample_context import BadRecord

ROW_BITS = 32  # a record's id is its shard's number, and in so many bits its row there
_MOST_AHEAD, _MOST_BYTES_AHEAD = 2 * DOWNLOADS, 4 << 30  # past the shards that are being read
_KEPT_SHARDS = 256  # of those to come, which stay open if a worker has opened them early
_KEPT_VIEWS = 4
_LEAST_LANES = 4  # downloads at once
_COUNTED_AT_ONCE = 4  # of other processes' shards
_PATIENCE_SECONDS = 5.0  # for the job's other processes to count their own shards


class _View:
    """Some open shards, joined, with their records as a reader gives them."""

    def __init__(self, name: str, parts: dict[int, "_Shard"], records_of: Callable[[Store], Store]) -> None:
        self.parts, self.numbers = parts, np.array(list(parts), np.int64)
        stores = [part.base for part in parts.values()]
        self.store = next(iter(parts.values())).records if len(parts) == 1 else records_of(joined(stores, name))
        self.firsts = offsets_of([len(part.records) for part in parts.values()])
        self.parsers: dict[Fields, Parser[Any]] = {}


class _Shard:
    def __init__(self, base: Store, records: Store) -> None:
        self.base, self.records = base, records
        self.checksums: Any = None


@dataclass
class _Located(RecordIndices):
    view: _View = field(kw_only=True)
    records: Records = field(kw_only=True)  # as the view's store gives them


class RemoteShards(Store):
    """Its own threads download, open and count the shards. `head` and `format` are those of the first that has records.

    Its length is an estimate until every shard is counted, and so serves only for limits and budgets.
    """

    is_remote = True

    def __init__(
        self, files: RemoteSet, raw: bool, head: Store, format: RecordFormat, fields: Fields, budget_bytes: int
    ) -> None:
        self.name, self.files, self._raw = files.name, files, raw
        self.head, self.format = format.for_reader(head, fields, budget_bytes)
        self._for_reader = None if self.head is head else (fields, budget_bytes // 2)  # two windows may be open
        self.classes, self.has_keys = head.classes, head.has_keys
        self.sizes = np.array(files.sizes, np.int64)
        # The first shard's count is in the key, since that of raw records depends on the fields.
        versions = [files.db_type, raw, len(self.head), *(file.identity for file in files.files)]
        self.counts = Counts(len(self.sizes), hashlib.sha256(repr(versions).encode()).hexdigest()[:32])
        self.counts.refresh()
        self.first = files.first_with_records()
        self.counts.add(self.first, len(self.head))
        self._fingerprint = files.fingerprint()
        self._open: dict[int, _Shard] = {}
        self._opening: set[int] = set()
        self._errors: dict[int, Exception] = {}
        self._wanted: set[int] = set()  # the shards that are kept once they are open
        self._views: list[_View] = []
        self._passed = 0  # shards that have been read and let go
        self._peers_are_silent = False
        self._lock, self._changed = new_lock(), Condition()
        self._pool = ThreadPool(DOWNLOADS, "blobflow-fetch")
        weakref.finalize(self, self._pool.close)
        tell_of_forks(self)

    def after_fork(self) -> None:
        self._opening = set()

    def close(self) -> None:
        self._pool.close()
        self._open, self._views, self._wanted = {}, [], set()

    def release_resources(self) -> None:
        """Lets go of the first shard too, once it is closed. Its counts stay, for a reader's length and state."""
        vars(self).update(head=None, format=None)

    def expect(self, windows: Iterable[Sequence[int]], is_under_way: bool) -> None:
        """Is told the shards to come, in the groups that are read together. Starts downloads, and lets the others go.

        It looks further ahead after the first batches and as shards go by, so that a short look downloads little.
        """
        groups = iter(windows)
        current = list(next(groups, ()))
        later = list(itertools.islice(itertools.chain.from_iterable(groups), _KEPT_SHARDS))
        with self._lock:
            self._wanted = wanted = {*current, *later}
            self._passed += len(self._open.keys() - wanted)
            self._open = _kept(self._open, wanted)
            self._views = list(filter(lambda view: wanted.issuperset(view.parts), self._views))
        room = min(cache.limit_bytes() // 2 // local_processes() - self.sizes[current].sum(), _MOST_BYTES_AHEAD)
        fitting = int(self.sizes[later].cumsum().searchsorted(room, "right"))
        ahead = min(max(1, fitting), (4 if is_under_way else 2) * len(current) + 4 * self._passed, _MOST_AHEAD)
        numbers = [*current, *later[:ahead]]
        # The first batch waits for the current shards, so at the start each later one follows one of those.
        lanes = len(numbers) if is_under_way else max(len(current), _LEAST_LANES)
        for lane in range(lanes):
            if lacking := [n for n in numbers[lane::lanes] if n not in self._open and n not in self._opening]:
                self._pool.submit(partial(self._open_in_turn, lacking))

    def _open_in_turn(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._open_shard(number, only_to_count=False)

    def _open_shard(self, number: int, only_to_count: bool) -> None:
        with self._lock:
            is_needed = self.counts.known[number] < 0 if only_to_count else number in self._wanted
            if not is_needed or number in self._open or number in self._opening or number in self._errors:
                return
            self._opening.add(number)
        try:
            shard = self._opened(number)
            with self._lock:
                if number in self._wanted:
                    self._open[number] = shard
        except Exception as error:
            self._errors[number] = error
        finally:
            self._opening.discard(number)
            self._changed.notify_all()

    def _records_of(self, base: Store) -> Store:
        records = open_records(InMemory(PathSandbox(), base.name, store=base), raw=self._raw)
        return format_of(records).for_reader(records, *self._for_reader)[0] if self._for_reader else records

    def _opened(self, number: int) -> _Shard:
        shard = _Shard(base := self.files.open_file(number), self._records_of(base))
        if self.format.has_checksums:
            from blobflow.readers.formats.caffe2.checksums import Checksums

            check_counts([self.head, shard.base])  # refuses an empty shard among written ones
            shard.checksums = Checksums(shard.records)
        name, count = shard.base.name, len(shard.records)
        if count and container_of(shard.records) is not container_of(self.head):
            raise DataError(f"{name} does not hold the same kind of records as {self.head.name}")
        if count > MOST_RECORDS:
            raise DataError(f"{name} has {count:,} records, and the limit for a remote shard is {MOST_RECORDS:,}")
        if not self.counts.add(number, count):
            raise DataError(
                f"{name} has {count:,} records, which is not what a saved state or an earlier run has counted",
                "start the epoch again",
            )
        return shard

    def _wait(self, numbers: Collection[int], is_done: Callable[[int], bool], only_to_count: bool) -> None:
        """Has shards opened until `is_done` holds for each. One that has failed while it was ahead is tried again."""

        def all_done() -> bool:
            return all(map(is_done, numbers)) or not self._errors.keys().isdisjoint(numbers)

        def attempt(seconds: float) -> bool:
            if self._pool.closed.is_set:
                raise Closed(f"{self.name} is closed")
            lacking = list(itertools.filterfalse(is_done, numbers))
            for number in lacking:
                if error := self._errors.get(number):
                    raise error.with_traceback(None)
                if not only_to_count:
                    self._wanted.add(number)
                if number not in self._open and number not in self._opening:
                    self._pool.submit(partial(self._open_shard, number, only_to_count))
            return not lacking or self._changed.wait(all_done, seconds) and all(map(is_done, numbers))

        for number in numbers:
            self._errors.pop(number, None)
        wait_until(attempt)

    def count(self, numbers: Collection[int]) -> None:
        """Waits until these shards are counted."""
        self._wait(numbers, lambda number: bool(self.counts.known[number] >= 0), only_to_count=True)

    def count_another(self, candidates: Iterable[int], is_patient: bool) -> None:
        """Learns some missing count: from another process if it can, or else by downloading the first candidates."""
        counts, missing = self.counts, self.counts.missing
        deadline = time.monotonic() + _PATIENCE_SECONDS * (is_patient and not self._peers_are_silent)
        while True:
            counts.refresh()
            if counts.missing < missing or not counts.missing:
                self._peers_are_silent = False
                return
            if counts.job is None or time.monotonic() >= deadline or self._pool.closed.is_set:
                break
            check_cancelled()
            time.sleep(0.02)
        self._peers_are_silent = is_patient
        uncounted = (number for number in candidates if counts.known[number] < 0)
        self.count(list(itertools.islice(uncounted, _COUNTED_AT_ONCE if is_patient else DOWNLOADS)))

    def _view_of(self, numbers: list[int]) -> _View:
        for view in self._views:
            if all(number in view.parts for number in numbers):
                return view
        held: dict[int, _Shard] = {}

        def is_held(number: int) -> bool:
            if shard := self._open.get(number):
                held.setdefault(number, shard)
            return number in held

        self._wait(numbers, is_held, only_to_count=False)
        view = _View(self.name, {number: held[number] for number in numbers}, self._records_of)
        self._views = [view, *self._views[: _KEPT_VIEWS - 1]]
        return view

    def ranges(self, ids: Ids) -> _Located:
        numbers, rows = ids >> ROW_BITS, ids & MOST_RECORDS
        low = int(numbers.min()) if len(ids) else self.first
        touched: list[int] = (np.flatnonzero(np.bincount(numbers - low, minlength=1)) + low).tolist() or [low]
        view = self._view_of(touched)
        for number in touched if self.format.has_checksums else ():
            own = np.flatnonzero(numbers == number)
            try:
                view.parts[number].checksums.verify(rows[own])
            except BadRecord as bad:
                bad.row = int(own[bad.row])
                raise
        records = view.store.ranges(view.firsts[view.numbers.searchsorted(numbers)] + rows)
        return _Located(ids, records.sizes, view=view, records=records)

    def _find(self, i: int) -> tuple[Store, int]:
        number = int(i) >> ROW_BITS
        shard = self._open.get(number) or self._view_of([number]).parts[number]
        return shard.records, int(i) & MOST_RECORDS

    def source(self, i: int) -> str:
        store, row = self._find(i)
        return store.source(row)

    def value(self, i: int) -> bytes:
        store, row = self._find(i)
        return store.value(row)

    def record_numbers(self, ids: Ids) -> Ids:
        numbers = ids >> ROW_BITS
        before = self.counts.known[: numbers.max(initial=0)]
        while (before < 0).any():
            self.count_another(range(len(before)), is_patient=False)
        places: Ids = offsets_of(before)[numbers] + (ids & MOST_RECORDS)
        return places

    def check_unchanged(self, ids: Ids | None = None) -> None:
        touched = set() if ids is None or not len(ids) else range(ids.min() >> ROW_BITS, (ids.max() >> ROW_BITS) + 1)
        for view in self._views:
            if any(number in touched for number in view.parts):
                view.store.check_unchanged()

    def __len__(self) -> int:
        counted_bytes = int(self.sizes[self.counts.known >= 0].sum())
        return self.counts.total * int(self.sizes.sum()) // max(1, counted_bytes)

    @property
    def records_at_hand(self) -> int:
        return len(self.head)

    def record_size(self) -> int:
        return self.head.record_size()

    def fingerprint(self) -> str:
        return self._fingerprint


def _kept(shards: dict[int, _Shard], wanted: set[int]) -> dict[int, _Shard]:
    return {number: shard for number, shard in shards.items() if number in wanted}


class ShardsFormat(RecordFormat):
    """The format of `RemoteShards`: that of the first shard, applied to whichever shards a batch's records are in."""

    def __init__(self, format: RecordFormat) -> None:
        self._format, self.by_name, self.classes = format, format.by_name, format.classes

    def describe(self, record: Any) -> Fields:
        return self._format.describe(record)

    def is_text(self, field: Field) -> bool:
        return self._format.is_text(field)

    def parser(self, fields: Fields) -> Parser[_Located]:
        return _ShardsParser(self._format.parser(fields))


class _ShardsParser(Parser[_Located]):
    def __init__(self, parser: Parser[Any]) -> None:
        super().__init__(parser.fields)
        self._parser = parser

    def begin(self, records: _Located, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        parser, view = self._parser, records.view
        if not isinstance(records.records, Ranges):  # a parser that fetches its records is bound to their store
            if self.fields not in view.parsers:
                view.parsers[self.fields] = format_of(view.store).parser(self.fields)
            parser = view.parsers[self.fields]
        return parser.begin(records.records, allocate, in_place)
