"""Databases, readers, readers that regroup the records of another, and the operators that take batches from them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto import CaffeDatum
from blobflow.proto.errors import DataError, EndOfData, NetError, counted
from blobflow.readers.batch import Batch, Rows, no_rows
from blobflow.readers.database import Database, Dataset
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.objects.queue_entries import EntryFormat
from blobflow.readers.formats.parsing.base import Fields, completed, for_outputs
from blobflow.readers.formats.registry import DATA_SETS, check_db_type
from blobflow.readers.loader.lengths import bucket_field
from blobflow.readers.queues.dequeue_buffer import DequeueBuffer
from blobflow.readers.queues.queue import BlobsQueue
from blobflow.readers.queues.reader import QueueReader, QueueRecords, check_queue_options
from blobflow.readers.reader import Options, Reader
from blobflow.readers.regrouping import Joining, Regrouping, Repeating, Shuffling, joined_fields
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import Gpu, move
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.spec import UNKNOWN, Field, Kind, Spec
from blobflow.runtime.ir.values import Checked, Ragged, Value
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.reading import Pushdown, Reading, ReadResult

MAX_BATCH_SIZE = 1 << 26


class MakesHandle(Operator):
    """The base of operators whose output is a database, a queue or a reader."""

    pure = False
    host_only = True
    makes_handle = True

    def declared(self) -> Fields | None:
        """The fields that a `var` gives this operator's output."""
        spec = self.site.declared.get(self.site.outputs[0])
        return spec.fields if spec else None


def _check_shard(num_shards: int, shard_id: int) -> None:
    if shard_id >= num_shards:
        raise NetError(f"shard_id must be below num_shards, which is {num_shards}, not {shard_id}")


@register
class CreateDB(Caffe2Operator, MakesHandle):
    """Opens a database, a folder of images, a table, or TFRecord, tar, NumPy, HDF5 or raw files."""

    outputs = (Port("db", kinds=(Kind.DB,)),)
    db: str = arg(doc="A path or URL, or a glob whose matches are read in name order. Braces list shards.")
    db_type: str = arg(default="", doc=f"One of {', '.join(DATA_SETS)}. By default it is told from the path.")
    num_shards: int = arg(default=1, ge=1, doc="Deal the records out to this many shards, one at a time.")
    shard_id: int = arg(default=0, ge=0, doc="The shard to read.")
    raw: bool = arg(default=False, doc="Leave the records undecoded, as the string fields `key` and `value`.")

    def check(self) -> None:
        check_db_type(self.db_type, DATA_SETS)
        _check_shard(self.num_shards, self.shard_id)
        self.site.sandbox.check_read(self.db)

    def _location(self) -> Location:
        wanted = tuple(field.name for field in self.declared() or ())
        return Location(self.site.sandbox, self.db, self.db_type, wanted)

    def infer(self) -> Spec:
        source = Dataset(self._location(), self.num_shards, self.shard_id, self.raw)
        return Spec(kind=Kind.DB, fields=self.declared(), source=source)

    def preflight(self) -> None:
        Dataset(self._location(), raw=self.raw).head()

    def run(self) -> Database:
        return Database(self._location(), self.num_shards, self.shard_id, self.declared(), self.raw)


@register
class CreateReader(MakesHandle):
    """Makes typed batches of a database's records, or of a queue's entries."""

    inputs = (Port("source", kinds=(Kind.DB, Kind.QUEUE)),)
    outputs = (Port("reader", kinds=(Kind.READER,)),)
    batch_size: int | None = arg(
        default=None,
        ge=0,
        le=MAX_BATCH_SIZE,
        doc="Records in a batch: by default 64, or as many as `max_tokens` allows. 0 gives one, unbatched.",
    )
    shuffle: Literal[0, 1, "blocks"] = arg(
        default=0, doc="A new order in every epoch. Blocks suit data larger than memory."
    )
    seed: int = arg(default=0, doc="Decides the order. All shards need the same one.")
    epochs: int = arg(default=1, ge=0, le=1 << 31, doc="Passes over the data until the end. 0 is endless.")
    last_batch: Literal["partial", "even", "drop", "pad"] = arg(
        default="partial", doc="What becomes of a short last batch."
    )
    num_shards: int = arg(default=1, ge=1, doc="Split each epoch between this many readers.")
    shard_id: int = arg(default=0, ge=0, doc="The shard to read.")
    on_error: Literal["raise", "skip"] = arg(default="raise", doc="What a bad record does.")
    prefetch: int | None = arg(
        default=None, ge=0, le=1 << 16, doc="The most batches to read ahead. By default, set by their size."
    )
    threads: int | None = arg(default=None, ge=1, le=1024, doc="Worker threads. By default one a core, up to 16.")
    buffer_size: int = arg(
        default=Options.buffer_size, ge=1, doc="For a queue or a generator: how many records a shuffle draws from."
    )
    block_size: int | None = arg(
        default=None, ge=1, le=1 << 40, doc="Records in a shuffle's block. By default, up to 1 MiB of them."
    )
    window_blocks: int = arg(
        default=Options.window_blocks, ge=1, le=1 << 40, doc="How many blocks are shuffled together."
    )
    buffer_mb: int = arg(
        default=Options.buffer_mb, ge=1, le=1 << 30, doc="For a table: the MiB of decoded rows to keep in memory."
    )
    cache: Literal[0, 1, "cpu", "gpu"] = arg(default=0, doc="Keep parsed or decoded records: 1 where they are used.")
    cache_mb: int | None = arg(
        default=None, ge=0, doc="The cache's budget in MiB. By default, half of the free memory."
    )
    bucket: str = arg(default="", doc="A field. Each batch then has records in which it is of like length.")
    max_tokens: int | None = arg(
        default=None, ge=1, le=1 << 40, doc="The most elements of that field in a batch, once it is padded."
    )

    def check(self) -> None:
        if self.batch_size is None:
            self.set_trait("batch_size", min(self.max_tokens or Options.batch_size, MAX_BATCH_SIZE))
        if not self.batch_size and (self.bucket or self.max_tokens):
            raise NetError("bucket and max_tokens make batches, so they need a batch_size above 0")
        _check_shard(self.num_shards, self.shard_id)
        if self.shuffle == 1 and (self.block_size or self.window_blocks != Options.window_blocks):
            raise NetError("block_size and window_blocks belong to a block shuffle", 'set shuffle to "blocks"')
        if not self.batch_size and self.last_batch != "partial":
            raise NetError(f"last_batch: {self.last_batch} needs a batch_size above 0")

    def _options(self) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Options)})

    def _fields(self, source: Spec, verify: bool = False) -> Fields | None:
        fields = self.declared() or source.fields
        if (self.bucket or self.max_tokens) and (source.kind is Kind.QUEUE or isinstance(source.source, QueueRecords)):
            raise NetError("a queue's records cannot be put in buckets", "group them by length before they are put")
        if source.kind is Kind.QUEUE:
            check_queue_options(self._options())
            if fields and source.source and len(fields) != source.source.num_blobs:
                width = source.source.num_blobs
                raise NetError(f"the reader has {counted(len(fields), 'field')}, but the queue has num_blobs {width}")
        elif source.source:
            source.source.check_options(self._options())
            fields = source.source.reader_fields(fields, self.on_error == "skip", verify)
        return fields

    def infer(self, source: Spec) -> Spec:
        return Spec(kind=Kind.READER, fields=self._fields(source), batch=self._options().batch_dim)

    def preflight(self, source: Spec) -> None:
        if (fields := self._fields(source, verify=True)) and (self.bucket or self.max_tokens):
            bucket_field(fields, self.bucket)

    def run(self, source: Any) -> Any:
        declared = self.declared() or source.declared
        if isinstance(source, BlobsQueue):
            loose = declared is None and not self.batch_size
            return QueueReader(DequeueBuffer(source), EntryFormat(source.field_names), self._options(), declared, loose)
        return source.reader(self._options(), declared)


class TakesFields(Reading[Transform]):
    """The base of reading operators whose outputs are the fields of a batch."""

    outputs = (Port("fields", variadic=True),)

    def make_transform(self, pushdown: Pushdown, operands: Sequence[Value]) -> Transform:
        return Transform(pushdown, operands, self.site.device)

    def _declared(self) -> Fields | None:
        spec = self.site.declared.get(self.site.inputs[0])
        return spec.fields if spec else None

    def _fields(self, source: Spec) -> Fields | None:
        fields = self._declared() or source.fields
        if source.kind is Kind.DB and source.source:
            fields = source.source.fields(fields)
        elif fields:
            fields = completed(fields, source.fields)
        if fields is not None:
            known, fields = {field.name for field in fields}, for_outputs(fields, len(self.site.outputs))
            self._check_count(len(fields), ", ".join(map(str, fields[:20])))
            names = tuple(field.name for field in fields)
            if names != self.site.outputs:
                self._check_order(names, known)
        return fields

    def _take_from_db(self, context: Context, db: Any, size: int, prefetch: bool, transform: Transform | None) -> Batch:
        declared = self._declared() or db.declared
        if declared is None and isinstance(db, Dataset) and db.format.by_name:
            declared = for_outputs(db.fields(None) or (), len(self.site.outputs))
        batch: Batch = db.take(size, self.wraps, prefetch, declared, self.site.device, transform, context.undo)
        return batch

    def _check_order(self, names: tuple[str, ...], known: set[str]) -> None:
        for name, output in zip(names, self.site.outputs, strict=True):
            if output != name and output in known:
                raise NetError(
                    f'the output "{output}" would get the field "{name}": the fields come in another order, '
                    f"which is {', '.join(names[:20])}",
                    "list the outputs in that order, or declare the fields in this one",
                )

    def _check_count(self, count: int, listed: str = "") -> None:
        if count != len(self.site.outputs):
            raise NetError(
                f"it has {counted(len(self.site.outputs), 'output')}, but the records have {counted(count, 'field')}",
                f"give it an output for each field, or pick fields that have names in the reader's var: {listed}"
                if listed
                else "give it an output for each field",
            )

    def var_type(self, source: Spec) -> list[Spec]:
        fields = self._fields(source)
        return [Spec(dtype=field.dtype) for field in fields] if fields else [UNKNOWN] * len(self.site.outputs)

    def infer(self, source: Spec) -> list[Spec]:
        fields = self._fields(source)
        return [field.batched(self.batch(source)) for field in fields] if fields else [Spec()] * len(self.site.outputs)

    def _delivered(self, context: Context, batch: Batch, transform: Transform | None) -> ReadResult:
        """Hands a batch to the net: records its rows, and makes its arrays safe to use on this operator's device."""
        if len(batch.fields) != len(self.site.outputs):  # an undeclared queue's first batch
            context.undo.pop()()
            self._check_count(len(batch.fields))
        context.taken[self.site.key] = batch.rows
        device = self.site.device
        transformed = batch.transformed if batch.transform is transform and batch.device is device else None
        if isinstance(batch.device, Gpu):
            for value in (*batch.fields, *(transformed or ())):
                array = value.data if isinstance(value, Ragged) else value
                if array is not None and type(array) is not np.ndarray:
                    batch.device.accept(array)
        # A reader on the host may run per-sample operators, such as a decoder, on a GPU.
        if transformed and transform and (gpu := transform.gpu) and gpu is not device:
            for value in transformed:
                if gpu.owns(array := value.data if isinstance(value, Ragged) else value):
                    gpu.accept(array)
        return batch.fields if batch.device is device else [move(value, device) for value in batch.fields], transformed


@register
class Read(TakesFields):
    """The next batch of a reader, as an output for each field. From a database it gives one unbatched record."""

    inputs = (Port("reader", kinds=(Kind.READER, Kind.DB)),)
    throw_eof_exp: bool = arg(default=True, doc="At the end, raise EndOfData. With 0, give tensors of no rows instead.")

    def batch(self, source: Spec) -> Dim:
        if source.kind is Kind.DB or source.batch == 0:
            return 0
        return source.batch if self.throw_eof_exp else "N"

    def take(self, context: Context, source: Checked, transform: Transform | None) -> ReadResult:
        device = self.site.device
        try:
            if not isinstance(source, Reader):
                batch = self._take_from_db(context, source, 0, True, transform)
            else:
                if self.site.declared:
                    source.declare(self._declared())
                if source.fields and len(source.fields) > len(self.site.outputs):
                    source.declare(for_outputs(source.fields, len(self.site.outputs)))
                batch = source.take(device, transform, context.undo)
        except EndOfData:
            if self.throw_eof_exp:
                raise
            spec, context.taken[self.site.key] = source.spec, Rows([], 0, str)
            fields = self._fields(spec) or [Field("", np.dtype(np.float32), ())] * len(self.site.outputs)
            return [move(no_rows(field, self.batch(spec) != 0), device) for field in fields], None
        return self._delivered(context, batch, transform)


@register
class TensorProtosDBInput(Caffe2Operator, TakesFields):
    """The next records of a database, in order. On a file it wraps around, within a batch too, and never ends."""

    inputs = (Port("db", kinds=(Kind.DB,)),)
    wraps = True
    batch_size: int = arg(default=0, ge=0, le=MAX_BATCH_SIZE, doc="Records in a batch. 0 gives one, unbatched.")
    no_prefetch: bool = arg(default=False, doc="Read in the calling thread, and not ahead.")

    def batch(self, source: Spec) -> Dim:
        return self.batch_size if not self.batch_size or isinstance(source.source, Dataset) else "N"

    def take(self, context: Context, source: Value, transform: Transform | None) -> ReadResult:
        if isinstance(source, Dataset) and source.format.message is CaffeDatum:
            raise DataError(
                f"{source.head().source(0)}: the record is a Caffe Datum, not a TensorProtos",
                "read Datums with ImageInput and use_caffe_datum, or with CreateReader and Read",
            )
        batch = self._take_from_db(context, source, self.batch_size, not self.no_prefetch, transform)
        return self._delivered(context, batch, transform)


class Regroups(MakesHandle):
    inputs: ClassVar[tuple[Port, ...]] = (Port("source", kinds=(Kind.READER,)),)
    outputs = (Port("reader", kinds=(Kind.READER,)),)
    gradient = stops

    def fields(self, given: Fields | None) -> Fields | None:
        return given

    def infer(self, source: Spec) -> Spec:
        if source.batch != 0:
            raise NetError("the source gives batches, but must give single records", "make it with batch_size 0")
        return Spec(kind=Kind.READER, fields=self.fields(source.fields), batch=0)


@register
class CreateJoiningReader(Regroups):
    """Joins records along their first dimension, adding none, and appends their LoDs. The last may hold fewer."""

    batch_size: int = arg(ge=1, le=MAX_BATCH_SIZE, doc="Records to join into one.")

    def fields(self, given: Fields | None) -> Fields | None:
        return joined_fields(given)

    def run(self, source: Reader) -> Regrouping:
        return Joining(source, self.batch_size)


@register
class CreateShufflingReader(Regroups):
    """Takes a chunk of records, and gives them all in a new order before it takes the next."""

    buffer_size: int = arg(ge=1, doc="Records in a chunk.")
    seed: int = arg(default=0, ge=0, doc="Decides the orders.")

    def run(self, source: Reader) -> Regrouping:
        return Shuffling(source, self.buffer_size, self.seed)


@register
class CreateRepeatingReader(Regroups):
    """Goes over its source several times. A queue gives its records once, so those of the first pass are kept."""

    passes: int = arg(ge=1, doc="Passes until the end.")

    def run(self, source: Reader) -> Regrouping:
        return Repeating(source, self.passes)
