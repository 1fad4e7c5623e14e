"""The `Reader` interface, with what all readers share: options, fields, skipped records and offers."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.proto.errors import Closed, DataError
from blobflow.readers.batch import Batch, Skipped, Transfer
from blobflow.readers.formats.parsing.base import Fields, completed
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.threads.interrupts import Undo as Undo

ALWAYS_SKIPPABLE = 10  # records; the limit is this or 1% of the data set, whichever is more


@dataclass(frozen=True)
class Options:
    """CreateReader's arguments."""

    batch_size: int = 64
    shuffle: int | str = 0
    seed: int = 0
    epochs: int = 1
    last_batch: str = "partial"
    num_shards: int = 1
    shard_id: int = 0
    on_error: str = "raise"
    prefetch: int | None = None
    threads: int | None = None
    buffer_size: int = 4096
    block_size: int | None = None
    window_blocks: int = 256
    buffer_mb: int = 256
    cache: int | str = 0
    cache_mb: int | None = None
    bucket: str = ""
    max_tokens: int | None = None

    @property
    def has_buckets(self) -> bool:
        return bool(self.bucket or self.max_tokens)

    @property
    def batch_dim(self) -> Dim:
        """The batch size if every batch has it, "N" if batches may be shorter, or 0 for unbatched records."""
        is_full = self.last_batch in ("drop", "pad") and self.on_error == "raise" and not self.max_tokens
        return self.batch_size if is_full or not self.batch_size else "N"


class SkipList:
    """The skipped records of one reader. Each counts once, however many epochs meet it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.records: dict[int, Skipped] = {}

    def add(self, records: Sequence[Skipped], out_of: int, is_sample: bool = False) -> None:
        """Adds records, and raises DataError if too many of `out_of` are now skipped.

        If `out_of` is only a sample of the data set, the limit is six standard deviations higher, so that chance alone
        stops no job.
        """
        self.records.update((record.number, record) for record in records)
        margin = 6 * math.sqrt(out_of / 100) if is_sample else 0
        if len(self.records) > max(ALWAYS_SKIPPABLE, out_of // 100 + margin):
            raise DataError(
                f"{self._name} has too many bad records to skip: {len(self.records)} of {out_of} so far. "
                f"The last is {records[-1]}: {records[-1].reason}",
                f"on_error: skip allows 1% of the records, or {ALWAYS_SKIPPABLE} if that is more",
            )


class Offer:
    """The fast path out of a reader: the batches of `transfer`, from index `first`, for one consumer to accept in turn.

    The reader's position moves only when a batch is accepted. Any other use of the reader withdraws the offer, and the
    batches that were not accepted are still the next to come.

    A subclass's `accept` takes no lock. It checks the offer and moves the position in statements with no call between
    them, which neither Ctrl-C nor another thread can divide (`runtime/threads/interrupts.py`).
    """

    def __init__(self) -> None:
        self.transfer: Transfer | None = None
        self.first = 0
        self.is_open = True
        self.batches: deque[Any] = deque()  # as the consumer has prepared them

    def fill(self, batches: list[Any]) -> None:
        """Called by the consumer with the object that it will return for each offered batch."""
        if self.is_open:
            self.batches += batches

    def accept(self, batch: Any) -> bool:
        """Moves the reader past this batch. Returns False if the batch is no longer on offer as the next one."""
        raise NotImplementedError

    def withdraw(self) -> None:
        self.is_open = False
        self.batches.clear()
        self.transfer = None


class Reader(Handle):
    """A source of typed batches. The position and the prefetched batches belong to it, whichever nets read from it."""

    def __init__(self, name: str, options: Options, fields: Fields | None) -> None:
        super().__init__()
        self.name, self.options, self.fields = name, options, fields
        self._skipped = SkipList(name)
        self._version = 0
        self._declared: Fields | None = None
        self._closed = False

    @property
    def spec(self) -> Spec:
        return Spec(kind=Kind.READER, fields=self.fields, batch=self.options.batch_dim, source=self.proxy)

    @property
    def signature(self) -> Any:
        return self.number, self._version

    @property
    def skipped(self) -> list[Skipped]:
        """The records left out so far under `on_error: skip`, each once."""
        return list(self._skipped.records.values())

    def declare(self, declared: Fields | None) -> None:
        """Adopts the fields that a reading net declares. That net need not be the one that made the reader."""
        if declared is None or declared is self._declared:
            return
        fields = completed(declared, self.fields)
        if fields != self.fields:
            self.set_fields(fields)
        self._declared = declared

    def set_fields(self, fields: Fields) -> None:
        self.fields = fields
        self._version += 1

    @abstractmethod
    def take(self, device: Device, transform: Transform | None, undo: Undo) -> Batch:
        """Returns the next batch or raises EndOfData. Appends to `undo` a function that puts the batch back."""

    def offer(self, device: Device, transform: Transform | None) -> Offer | None:
        """Waits for the next transfer and offers its batches. Returns None if the next batch must go through `take`."""
        return None

    def __bool__(self) -> bool:
        return True  # or Python would call `__len__`, which may raise or be 0

    def close(self) -> None:
        self._closed = True

    def release(self) -> None:
        """Closes the reader and drops its files, even if references to the reader remain."""
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed(f"the reader of {self.name} is closed")
