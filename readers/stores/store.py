"""The interface of a store: the part of a file format that finds each record's bytes by the record's number."""

import contextlib
import ctypes
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blobflow.proto.errors import Closed, DataError, did_you_mean, listed, named
from blobflow.readers.io import sigbus
from blobflow.readers.io.watch import Watch

Ids: TypeAlias = NDArray[np.int64]

_SAMPLED_RECORDS = 64


@dataclass
class Ranges:
    """Records as addresses in memory, which stay valid for as long as this object lives."""

    addresses: NDArray[np.int64]
    sizes: NDArray[np.int64]
    owners: list[object]

    @classmethod
    def of(cls, records: Sequence[bytes]) -> Self:
        joined = np.frombuffer(b"".join(records), np.uint8)
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        return cls(sizes.cumsum() - sizes + joined.ctypes.data, sizes, [joined])

    @classmethod
    def of_rows(cls, arrays: NDArray[np.int64], rows: Ids) -> Self:
        """Returns the ranges of some rows of arrays, which the caller must keep alive.

        The last axis of `arrays` has an array's address, its stride and the size of a row.
        """
        addresses = arrays[..., 0] + rows[:, None] * arrays[..., 1]
        return cls(addresses.reshape(-1), np.broadcast_to(arrays[..., 2], addresses.shape).flatten(), [])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> bytes:
        return ctypes.string_at(int(self.addresses[row]), int(self.sizes[row]))

    def replace(self, row: int, record: bytes) -> None:
        held = np.frombuffer(record, np.uint8)
        self.owners.append(held)
        self.addresses[row], self.sizes[row] = held.ctypes.data, len(held)

    def read_ahead(self) -> None:
        from blobflow.readers.io.page_kernels import prefetch_ranges

        prefetch_ranges(self.addresses, self.sizes, self.addresses.argsort())


@dataclass
class RecordIndices:
    """Records by number, for a parser that fetches them itself. `sizes` say roughly how much work each is."""

    ids: Ids
    sizes: NDArray[np.int64]
    seeds: list[int] | None = None  # for the user's code, if the store `is_seeded`
    batch_size: int = 1  # so many consecutive records make a batch

    def __len__(self) -> int:
        return len(self.ids)


Records: TypeAlias = Ranges | RecordIndices


class Store(ABC):
    """Random access to a data set's records, by number. Any number of threads may read at once."""

    name: str  # the path as the user wrote it, for messages
    classes: Sequence[str] = ()  # the name of each label
    has_file_per_record = False  # as in a folder of images, where a scan of all records is slow
    has_keys = True  # whether messages name a record by its key. Otherwise they give its number.
    is_live = False  # whether it reads the user's own object, which they may change between epochs
    is_seeded = False  # whether the user's code that makes a record gets a seed for it
    is_remote = False  # whether `read_ahead` starts downloads
    record_seconds = 0.0  # how long a record takes to fetch, where its size does not tell
    watch: Watch | None = None  # of its file, if it maps one

    @property
    def links(self) -> int:
        """The number of hard or symbolic links in the records. Only a tar has any."""
        return 0

    @property
    def is_sequential(self) -> bool:
        """Whether the file can only be read from its start, as gzip can, so that its first read decodes all of it.

        Such a shard is left alone until a batch needs it, and may be released once all its records have been read.
        """
        return False

    @property
    def pending_bytes(self) -> int:
        """The scratch space that a sequential file will take when it is next read. It is 0 while it is decoded."""
        return 0

    def row_groups(self) -> Ids | None:
        """For a format that decodes many rows at once: the first record of each such group, and then the length.

        The block shuffle takes the groups as its blocks, and `read_ahead` is told of a whole window of them at once.
        """
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def ranges(self, ids: Ids) -> Records:
        """Locates records for their format's parser: as byte ranges, or as indices if they are not byte strings."""

    def for_batches(self, ids: Ids, batch_size: int, seeds: list[int] | None) -> Records:
        """Like `ranges`, with what the user's own code needs to make consecutive batches of these records."""
        records = self.ranges(ids)
        if isinstance(records, RecordIndices):
            records.batch_size, records.seeds = batch_size, seeds
        return records

    def key(self, i: int) -> bytes:
        """Returns the key of record `i`, which error messages show. By default it is the record's number."""
        return b"%d" % i

    def source(self, i: int) -> str:
        """Returns the name of record `i` for messages, such as "a.lmdb at key 7"."""
        return f"{self.name} at key {show_key(self.key(i))}" if self.has_keys else f"{self.name} at record {i}"

    @property
    def records_at_hand(self) -> int:
        """How many of the first records a trial may read without waiting for the whole data set."""
        return len(self)

    def record_numbers(self, ids: Ids) -> Ids:
        """Returns each record's place in the data set. It is its id, unless the shards are counted as they come."""
        return ids

    def size_of(self, ids: Ids) -> NDArray[Any]:
        return self.ranges(ids).sizes

    def record_size(self) -> int:
        """Estimates the mean size of a record in bytes, from a sample."""
        return int(self.size_of(self.sample()).mean()) + 1 if len(self) else 1

    def check_unchanged(self, ids: Ids | None = None) -> None:
        """Raises DataError if the files of these records (None: of any) changed. Call it after reading `ranges`."""
        if self.watch:
            self.watch.check()

    def read_ahead(self, ids: Ids) -> None:  # noqa: B027 (a store in memory has no pages to prefetch)
        """Asks the operating system to prefetch these records' pages, and does not wait."""

    def release_resources(self) -> None:  # noqa: B027 (most stores hold none)
        """Frees open files and scratch space, which a data set of many shards could not keep for each."""

    def shards(self) -> Sequence["Store"]:
        """The stores that it joins, or the store itself if it is one file."""
        return [self]

    def mappings(self) -> list[NDArray[Any]]:
        """The mapped files that its records are in."""
        return []

    def value(self, i: int) -> bytes:
        """Returns a record's bytes. A store whose `ranges` gives RecordIndices must override this."""
        return self.byte_ranges(np.array([i]))[0]

    def byte_ranges(self, ids: Ids) -> Ranges:
        """`ranges`, for a caller that knows the store's records to be byte strings."""
        records = self.ranges(ids)
        assert isinstance(records, Ranges)
        return records

    def checksum_failures(self) -> Iterator[str]:
        """For `blobflow db verify`: describes each of the file's own checksums that fails and that reading ignores."""
        return iter(())

    def record(self, i: int) -> Any:
        """One record as its format reads it. Raises DataError."""
        return self.value(i)

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        return ((self.key(i), self.value(i)) for i in range(len(self)))

    def sample(self) -> Ids:
        """Returns the numbers of a few evenly spaced records."""
        return np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_RECORDS)).astype(np.int64)

    def fingerprint(self) -> str:
        """Tells data sets apart by content, so a copy has the same one. Saved reader states hold it."""
        return self.digest(self.sample_digest(number, i) for number, i in enumerate(self.sample().tolist()))

    def structure(self) -> str | None:
        """A further digest for saved states, which tells apart two data sets that have one `fingerprint`."""
        return None

    def recount(self) -> None:  # noqa: B027 (only a live store's length can change)
        """Updates the length, after the user has grown or shrunk their data set."""

    def sample_digest(self, number: int, i: int) -> bytes:
        """Returns an eight-byte hash of record `i`, which is at position `number` in `sample()`."""
        return hashlib.sha256(hashlib.sha256(self.key(i)).digest() + self.value(i)).digest()[:8]

    def digest(self, parts: Iterable[bytes]) -> str:
        digest = hashlib.sha256(b"%d" % len(self))
        if self.links:  # the sample may miss them, and a state from a reader that ignored links must not match
            digest.update(b"%d links" % self.links)
        for part in parts:
            digest.update(hashlib.sha256(part).digest())
        return digest.hexdigest()[:32]


class ColumnStore(Store):
    """A column-oriented store. A record is not one byte string, so the parser fetches each column's rows by index."""

    has_keys = False
    record_bytes: int  # about the size of one record

    def ranges(self, ids: Ids) -> RecordIndices:
        if not sigbus.CAUGHT:
            self.check_unchanged()
        return RecordIndices(ids, np.full(len(ids), self.record_bytes))

    def read_ahead(self, ids: Ids) -> None:
        Ranges.of_rows(self.rows(), ids).read_ahead()

    def rows(self) -> NDArray[np.int64]:
        """Returns the table that `Ranges.of_rows` takes, for the columns whose pages `read_ahead` can prefetch."""
        return np.empty((0, 3), np.int64)


def show_key(key: bytes) -> str:
    text = key.decode(errors="backslashreplace")
    return text if text.isprintable() else repr(text)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Prefixes "cannot read `what`" to a DataError from code that does not know the file's name."""
    try:
        yield
    except DataError as error:
        raise named(error, f"cannot read {what}") from None


class NoSuchField(DataError):
    """A field was asked for by a name that the data set does not have."""


def picked(source: str, known: Collection[str], wanted: Sequence[str], noun: str = "field") -> list[str]:
    """Returns the `wanted` names, or all `known` ones if it is empty. Raises NoSuchField for an unknown name."""
    for name in wanted:
        if name not in known:
            raise NoSuchField(f'{source} has no {noun} "{name}"', did_you_mean(name, known, f"it has {listed(known)}"))
    return list(wanted or known)


class Released(Store):
    """Replaces the store of a closed stream. It keeps only the length, the classes and what a saved state needs."""

    def __init__(self, store: Store) -> None:
        self.name, self.classes, self._count = store.name, store.classes, len(store)
        self._fingerprint: str | None = None
        self._structure = store.structure()
        with contextlib.suppress(DataError):
            store.check_unchanged()
            self._fingerprint = store.fingerprint()

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            raise self._closed()
        return self._fingerprint

    def structure(self) -> str | None:
        return self._structure

    def ranges(self, ids: Ids) -> NoReturn:
        raise self._closed()

    def key(self, i: int) -> NoReturn:
        raise self._closed()

    def _closed(self) -> Closed:
        return Closed(f"{self.name} is closed")
