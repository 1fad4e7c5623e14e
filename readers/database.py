"""The handle that CreateDB makes, and the cursor through which Caffe2's operators read it."""

from dataclasses import replace
from functools import cached_property, partial

from blobflow.proto.errors import Closed, DataError, EndOfData, NetError
from blobflow.readers.batch import Batch
from blobflow.readers.file_reader import FileReader
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.opening import open_records
from blobflow.readers.formats.parsing.base import PEEKED, Fields, RecordFormat, is_complete
from blobflow.readers.formats.registry import format_of
from blobflow.readers.loader.loading import Loader
from blobflow.readers.loader.prefetch import Prefetcher
from blobflow.readers.reader import Options, Undo
from blobflow.readers.remote.reader import RemoteReader
from blobflow.readers.remote.shards import RemoteShards
from blobflow.readers.sampling.order import Cycle
from blobflow.readers.stores.store import NoSuchField, Store
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.threads.forks import new_lock


class Dataset:
    """A database during shape analysis. It opens only as many records as it takes to learn the fields."""

    def __init__(self, location: Location, num_shards: int = 1, shard_id: int = 0, raw: bool = False) -> None:
        self.location, self.num_shards, self.shard_id, self.raw = location, num_shards, shard_id, raw
        self._head: Store | None = None
        self._is_whole = False
        self._fields: dict[tuple[Fields | None, bool, bool], Fields] = {}

    def head(self) -> Store:
        """A store with at least the first few records, or with those of the first of some remote shards."""
        if self._head is None:
            self._head = open_records(self.location.first_shard(), PEEKED, self.raw)
        return self._head

    def _open_whole(self) -> Store:
        self._head, self._is_whole = open_records(self.location.first_shard(), None, self.raw), True
        vars(self).pop("format", None)
        return self._head

    @cached_property
    def format(self) -> RecordFormat:
        return format_of(self.head())

    def reader_fields(self, declared: Fields | None, skip: bool = False, verify: bool = False) -> Fields | None:
        """A reader's fields: `declared` if it is complete and not to be verified, else from the first records."""
        if is_complete(declared) and not verify:
            return declared
        key = declared, skip, verify
        if key not in self._fields:
            try:
                self._fields[key] = self.format.fields_in(self.head(), *key)
            except NoSuchField:  # a rare field may be in a later record
                if self._is_whole or not self.format.by_name:
                    raise
                self._open_whole()
                return self.reader_fields(*key)
        return self._fields[key]

    def fields(self, declared: Fields | None) -> Fields | None:
        """The fields for operators that read the database directly, without a reader."""
        fields = self.reader_fields(declared)
        return fields[: self.format.direct_fields] if fields and declared is None else fields

    def check_options(self, options: Options) -> None:
        if options.num_shards > 1 and self.num_shards > 1:
            raise NetError("both the database and its reader are sharded", "give num_shards to one of them only")


class Database(Dataset, Handle):
    """An open database. `position` counts the rows of its shard that operators have taken from it directly."""

    def __init__(
        self, location: Location, num_shards: int, shard_id: int, declared: Fields | None, raw: bool = False
    ) -> None:
        Dataset.__init__(self, location, num_shards, shard_id, raw)
        Handle.__init__(self)
        head, remote = self._open_whole(), location.remote
        self._streamed = (remote, head, self.format) if remote and remote.is_streamed else None
        self._store = None if self._streamed else head
        self.declared = declared
        self.position = 0
        self.returned: list[tuple[int, int]] = []  # (start, rows) put back after another thread took later rows
        self._lock = new_lock()
        self._cursor: tuple[tuple[object, ...], Cycle, Prefetcher] | None = None
        self._closed = False

    @property
    def store(self) -> Store:
        """All of the records. For remote shards that state no counts this downloads everything, so prefer `head`."""
        if self._store is None:
            whole = open_records(self.location, None, self.raw)
            if self.location.is_columnar():  # such a format is bound to its store
                self._head, self.format = whole, format_of(whole)
            self._store = whole
        return self._store

    @property
    def rows(self) -> range:
        return range(self.shard_id, len(self.store), self.num_shards)

    def fingerprint(self) -> str:
        return self._streamed[0].fingerprint() if self._streamed else self.store.fingerprint()

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.DB, fields=self.declared, source=self.proxy)

    def for_reader(self, fields: Fields, budget_bytes: int) -> tuple[Store, RecordFormat]:
        """Returns all of the records, and their format, for one reader of these fields."""
        whole = self.store  # which may replace the format
        return self.format.for_reader(whole, fields, budget_bytes)

    def reader(self, options: Options, declared: Fields | None) -> FileReader:
        fields = self.reader_fields(declared, options.on_error == "skip")
        assert fields is not None
        streamed = None if options.cache or options.has_buckets else self._streamed  # those need records by number
        store = self.head() if streamed else self.store
        self.format.check_names(store, fields, options.on_error == "skip")
        if options.last_batch == "drop" and options.on_error != "skip":  # it might never get there
            self.format.check_end(store)
        if self.num_shards > 1:
            options = replace(options, num_shards=self.num_shards, shard_id=self.shard_id)
        loose = declared is None and not options.batch_size and not self.format.by_name
        verify = partial(self.reader_fields, skip=options.on_error == "skip", verify=True)
        budget = options.buffer_mb << 20
        open_whole = partial(self.for_reader, fields, budget)
        if streamed:
            files, head, format = streamed
            shards = RemoteShards(files, self.raw, head, format, fields, budget)
            return RemoteReader(shards, options, fields, loose, verify, open_whole)
        return FileReader(*open_whole(), options, fields, self.num_shards > 1, loose, verify)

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
        """Takes the next batch in file order. With `wrap`, the first record follows the last, without end."""
        with self._lock:
            if self._closed:
                raise Closed(f"{self.head().name} is closed")
            size = max(1, batch_size)
            start = next((start for start, rows in self.returned if rows == size), self.position)
            if not wrap and start >= len(self.rows):
                raise EndOfData(f"{self.store.name} has no more records")
            if not self.rows:
                shard = f" for shard {self.shard_id} of {self.num_shards}" * (self.num_shards > 1)
                raise DataError(f"{self.store.name} holds no records{shard}")
            order, prefetcher = self._cursor_for(start, batch_size, prefetch, declared)
            batch = prefetcher.get((start - order.origin) // size, device, transform)
            undo += (partial(self._give_back, [(start, size)]),)  # no call between this and the move
            if start == self.position:
                self.position += size
            else:
                self.returned.remove((start, size))
            return batch

    def _cursor_for(
        self, start: int, batch_size: int, prefetch: bool, declared: Fields | None
    ) -> tuple[Cycle, Prefetcher]:
        key = batch_size, prefetch, declared
        if self._cursor:
            earlier, order, prefetcher = self._cursor
            if earlier == key and start >= order.origin and (start - order.origin) % order.size == 0:
                return order, prefetcher
            self._cursor = None
            prefetcher.close()
        fields, order = self.fields(declared), Cycle(self.rows, max(1, batch_size), start)
        assert fields is not None
        self.format.check_names(self.store, fields, False)
        loose = declared is None and not self.format.by_name
        loader = Loader(self.store, self.format, fields, order, Options(batch_size), loose=loose)
        prefetcher = Prefetcher(loader, order, None if prefetch else 0, None)
        self._cursor = key, order, prefetcher
        if self._closed:  # closed by another thread during this call
            self.close()
        return order, prefetcher

    def _give_back(self, taken: list[tuple[int, int]]) -> None:
        with self._lock:
            if taken:
                position, rows = taken[0]
                del taken[0]
                if self.position == position + rows:
                    self.position = position
                elif position < self.position and (position, rows) not in self.returned:
                    self.returned.append((position, rows))

    def close(self) -> None:
        self._closed = True
        cursor, self._cursor = self._cursor, None
        if cursor:
            cursor[2].close()
