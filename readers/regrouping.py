"""Readers that join, shuffle or repeat the whole records of another. They work on the host, and do not prefetch.

A `next` that is interrupted consumes no record; see `runtime/threads/interrupts.py`.
"""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, EndOfData, NetError, Timeout, Unsupported
from blobflow.readers.batch import Batch, Rows
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.reader import Options, Reader, Undo
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import CPU, Device
from blobflow.runtime.ir.values import Checked, LoDTensor, Value
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.threads.interrupts import give_back, popped
from blobflow.runtime.threads.waiting import wait_until

Record: TypeAlias = Sequence[Value]


class _Origin:
    """The reader at the start of a chain of regrouping readers. With `keeps`, it stores its records for replay."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.keeps = reader, False
        self._kept: list[Record] = []
        self._position = 0

    def next(self) -> Record:
        if self._position == len(self._kept):
            undo: Undo = []
            try:
                record = self.reader.take(CPU, None, undo).fields
            except BaseException:
                give_back(undo)
                raise
            if not self.keeps:
                return record
            self._kept.append(record)
        record = list(map(host_copy, self._kept[self._position]))  # whoever gets a record may change it
        self._position += 1
        return record

    def restart(self) -> None:
        self._position = 0


class Regrouping(Reader):
    """The base of these readers. If the source fails, the buffered records are delivered before the error."""

    def __init__(self, source: Reader, fields: Fields | None) -> None:
        super().__init__(source.name, Options(batch_size=0), fields)
        self._source: Regrouping | _Origin = source if isinstance(source, Regrouping) else _Origin(source)
        self._origin: _Origin = self._source._origin if isinstance(self._source, Regrouping) else self._source
        self._lock: threading.RLock = source._lock if isinstance(source, Regrouping) else new_lock()
        self._ready: deque[Record] = deque()
        self._gathered: list[Record] = []  # kept here so that an interrupted wait loses none
        self._failure: Exception | None = None
        self._delivered = 0

    @abstractmethod
    def _more(self) -> Sequence[Record]:
        """Produces at least one more record, or raises EndOfData."""

    def next(self) -> Record:
        if not self._ready:
            self._ready += self._more()
            self._gathered = []
        record = self._ready[0]
        del self._ready[0]
        return record

    def restart(self) -> None:
        self._source.restart()

    def _gather(self, count: int) -> list[Record]:
        """Reads `count` records, fewer if the source ends or fails. They stay in `_gathered` for `next` to drop."""
        if self._failure is not None:
            if self._gathered:
                return self._gathered
            failure, self._failure = self._failure, None
            raise failure
        try:
            for _ in range(count - len(self._gathered)):
                self._gathered.append(self._source.next())
        except Exception as error:
            if isinstance(error, Timeout) or not self._gathered:
                raise
            self._failure = error
        return self._gathered

    def take(self, device: Device, transform: Transform | None, undo: Undo) -> Batch:
        taken: list[Record] = []
        try:
            if not self._lock.acquire(blocking=False):  # its holder may be waiting for the producer
                wait_until(lambda seconds: self._lock.acquire(timeout=seconds), None, self.name, lambda: True)
            self._check_open()
            self._origin.reader._check_open()
            step = partial(self._give_back, taken)
            record, number = self.next(), self._delivered
            taken += (record,)
            undo += (step,)
            self._delivered += 1
        finally:
            try:  # noqa: SIM105  # an interrupt could come between `suppress` and the release
                self._lock.release()
            except RuntimeError:  # the wait was interrupted, so this thread never held the lock
                pass
        return Batch(record, None, None, CPU, Rows([number], 1, lambda i: f"{self.name} at regrouped record {i}"))

    def _give_back(self, taken: list[Record]) -> None:
        self._ready.extendleft(popped(taken.pop, len(taken)))

    def _cannot(self, *arguments: Any) -> NoReturn:
        raise Unsupported(f"a reader that regroups {self.name} has no length, state or second epoch")

    __len__ = state_dict = load_state_dict = reset = set_epoch = _cannot


def joined_fields(fields: Fields | None) -> Fields | None:
    for field in fields or ():
        if not field.dims:
            raise NetError(f'field "{field.name}" has no first dimension to join its records along')
    return fields and tuple(replace(field, dims=(None, *field.dims[1:])) for field in fields)


class Joining(Regrouping):
    def __init__(self, source: Reader, batch_size: int) -> None:
        super().__init__(source, joined_fields(source.fields))
        self._batch_size = batch_size

    def _more(self) -> Sequence[Record]:
        columns = zip(*self._gather(self._batch_size), strict=True)
        try:
            return [[self._joined(number, parts) for number, parts in enumerate(columns)]]
        except DataError:  # the error consumes the records
            self._gathered = []
            raise

    def _joined(self, number: int, parts: Sequence[Checked]) -> Checked:
        first, *others = map(spec_of, parts)
        for other in others or [first]:
            if not other.shape or other.but(shape=other.shape[1:]) != first.but(shape=first.shape[1:]):
                raise DataError(f"field {number} of the records of {self.name} cannot be joined: {first} and {other}")
        return LoDTensor.join(parts) if first.lod_level else np.concatenate(parts)


class Shuffling(Regrouping):
    def __init__(self, source: Reader, buffer_size: int, seed: int) -> None:
        super().__init__(source, source.fields)
        self._buffer_size, self._rng = buffer_size, np.random.default_rng(seed)

    def _more(self) -> Sequence[Record]:
        chunk = self._gather(self._buffer_size)
        return [chunk[i] for i in self._rng.permutation(len(chunk)).tolist()]


class Repeating(Regrouping):
    def __init__(self, source: Reader, passes: int) -> None:
        super().__init__(source, source.fields)
        self._passes, self._pass = passes, 1
        self._origin.keeps |= passes > 1

    def _more(self) -> Sequence[Record]:
        try:
            return [self._source.next()]
        except EndOfData:
            if self._pass == self._passes:
                raise
        self._source.restart()
        self._pass += 1
        return [self._source.next()]

    def restart(self) -> None:
        super().restart()
        self._pass = 1
