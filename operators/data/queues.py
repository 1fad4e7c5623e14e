"""Queues of blobs, between nets and between Python and a net."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.data.reading import MakesHandle
from blobflow.proto.errors import Closed, DataError, NetError, counted
from blobflow.readers.queues.dequeue_buffer import DequeueBuffer
from blobflow.readers.queues.queue import BlobsQueue, Entry
from blobflow.readers.queues.reader import QueueDatabase, QueueRecords
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle, Ragged, Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, Port, Scoped
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.op.registry import register

QUEUE = Port("queue", kinds=(Kind.QUEUE,))
BLOBS = Port("blobs", kinds=(), variadic=True, anywhere=True, ragged=True)
STATUS = Port("status", BOOL, host=True)
_TIMEOUT = "Raise Timeout after waiting this long for an entry. 0 waits for ever."


def _check_width(queue: Spec, count: int) -> None:
    if queue.source and count != queue.source.num_blobs:
        raise NetError(f"it has {counted(count, 'blob')}, but the queue has num_blobs {queue.source.num_blobs}")


@register
class CreateBlobsQueue(Caffe2Operator, MakesHandle):
    """A bounded first-in, first-out queue whose entries are tuples of blobs."""

    outputs = (QUEUE,)
    ignored = ("enforce_unique_name",)
    capacity: int = arg(default=1, ge=1, doc="Entries that it holds before a writer has to wait.")
    num_blobs: int = arg(default=1, ge=1, le=1 << 16, doc="Blobs in an entry.")
    field_names: tuple[str, ...] = arg(default=(), doc="A name for each blob of an entry.")

    def check(self) -> None:
        if self.field_names and len(self.field_names) != self.num_blobs:
            raise NetError(f"there are {len(self.field_names)} field_names, but num_blobs is {self.num_blobs}")

    def infer(self) -> Spec:
        return Spec(kind=Kind.QUEUE, fields=self.declared(), source=self)

    def run(self) -> BlobsQueue:
        names = self.field_names or [f"field{i}" for i in range(self.num_blobs)]
        return BlobsQueue(self.site.outputs[0], self.capacity, names, self.declared())


@register
class CreateBlobsQueueDB(Caffe2Operator, MakesHandle):
    """A database of the serialized records in a queue. An entry may hold one record or many."""

    inputs = (QUEUE,)
    outputs = (Port("db", kinds=(Kind.DB,)),)
    key_blob_index: int = arg(
        default=-1, ge=-1, doc="The blob of an entry that holds the keys. -1: records are numbered."
    )
    value_blob_index: int = arg(default=0, ge=0, doc="The blob of an entry that holds the records.")
    timeout_secs: float = arg(default=0.0, ge=0, doc=_TIMEOUT)

    def infer(self, queue: Spec) -> Spec:
        for name in ("key_blob_index", "value_blob_index"):
            if queue.source and getattr(self, name) >= queue.source.num_blobs:
                raise NetError(f"{name} is {getattr(self, name)}, but the queue has num_blobs {queue.source.num_blobs}")
        return Spec(kind=Kind.DB, fields=self.declared(), source=QueueRecords())

    def run(self, queue: BlobsQueue) -> QueueDatabase:
        buffer = DequeueBuffer(queue, self.value_blob_index, self.key_blob_index, self.timeout_secs or None)
        return QueueDatabase(buffer, self.declared())


class OnQueue(Caffe2Operator):
    pure = False
    contextual = True
    host_only = True
    gradient = refuses("it works on a handle")


@register
class EnqueueBlobs(OnQueue):
    """Adds its blobs to a queue as one entry, waiting for room. They keep their values. A closed queue is an error."""

    inputs = (QUEUE, BLOBS)
    outputs = (BLOBS,)
    gives_entries = True

    def check(self) -> None:
        blobs, outputs = len(self.site.inputs) - 1, len(self.site.outputs) - len(self.outputs) + 1
        if blobs != outputs:
            raise NetError(
                f"it enqueues {counted(blobs, 'blob')}, but has outputs for {outputs}", "list the same blobs as outputs"
            )

    def infer(self, queue: Spec, *blobs: Spec) -> tuple[Spec, ...]:
        _check_width(queue, len(blobs))
        return (*blobs, Spec(()))

    def run(self, context: Context, queue: BlobsQueue, *blobs: Value) -> tuple[Value, ...]:
        queue.enqueue(blobs, may_hold_many=any(np.ndim(blob) for blob in blobs if isinstance(blob, np.ndarray)))
        # `context.settle()` inlined, so that Ctrl-C cannot come between the enqueue and its commit
        context.undo, context.settled = [], True
        return blobs


@register
class SafeEnqueueBlobs(EnqueueBlobs):
    """Like EnqueueBlobs, but a closed queue sets the last output to true instead."""

    outputs = (BLOBS, STATUS)  # type: ignore[assignment]

    def run(self, context: Context, queue: BlobsQueue, *blobs: Value) -> tuple[Value, ...]:
        try:
            return (*super().run(context, queue, *blobs), np.array(False))
        except Closed:
            return (*blobs, np.array(True))


@register
class DequeueBlobs(OnQueue):
    """The next entry of a queue. Raises EndOfData once it is closed and empty."""

    inputs = (QUEUE,)
    outputs = (BLOBS,)
    takes_batches = True
    gradient = stops
    timeout_secs: float = arg(default=0.0, ge=0, doc=_TIMEOUT)

    def infer(self, queue: Spec) -> list[Spec]:
        _check_width(queue, len(self.site.outputs))
        return [UNKNOWN] * len(self.site.outputs)

    def run(self, context: Context, queue: BlobsQueue) -> Entry:
        entries = queue.dequeue(1, context.undo, self.timeout_secs or None)
        if not entries:
            raise queue.ended()
        return entries[0]


@register
class SafeDequeueBlobs(Caffe2Operator, Scoped):
    """Like DequeueBlobs, but at the end the last output is true, and the others keep their values."""

    inputs = (QUEUE,)
    outputs = (BLOBS, STATUS)
    takes_batches = True
    ignored = ("timeout_secs",)
    gradient = stops
    num_records: int = arg(
        default=1, ge=1, doc="Join this many entries along their first dimension. The last may be fewer."
    )

    def infer(self, blobs: dict[str, Spec], queue: Spec) -> None:
        _check_width(queue, len(self.site.outputs) - 1)
        blobs.clear()
        blobs[self.site.outputs[-1]] = Spec((), bool)

    def run(self, context: Context, blobs: Blobs, queue: BlobsQueue) -> None:
        *names, status = self.site.outputs
        entries = queue.dequeue(self.num_records, context.undo)
        if entries:
            entry = entries[0] if self.num_records == 1 else map(_joined, zip(*entries, strict=True), names)
            blobs.update(list(zip(names, entry, strict=True)))
        blobs[status] = np.array(not entries)
        context.ended |= not entries


def _joined(parts: Sequence[Checked], name: str) -> Any:
    for part in parts:
        if isinstance(part, bytes | Handle | Ragged) or not part.ndim:
            raise DataError(f'num_records joins tensors along their first dimension, but "{name}" is {spec_of(part)}')
        if (part.dtype, part.shape[1:]) != (parts[0].dtype, parts[0].shape[1:]):
            raise DataError(f'the entries of "{name}" cannot be joined: {spec_of(parts[0])} and {spec_of(part)}')
    return np.concatenate([move(part, CPU) for part in parts])


@register
class CloseBlobsQueue(OnQueue):
    """Ends a queue's data and wakes whoever waits on it. Its entries can still be read."""

    inputs = (QUEUE,)

    def infer(self, queue: Spec) -> None:
        pass

    def run(self, context: Context, queue: BlobsQueue) -> None:
        queue.close()
