"""Collation: parses records into one column for each field, moves the columns to a device, and applies a transform."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.batch import Bounds
from blobflow.readers.formats.parsing.base import Parse, Parser, R
from blobflow.readers.loader.cache import RecordCache
from blobflow.readers.loader.sample_context import ReaderSampleContext, lend, parallel_for
from blobflow.readers.processes.seeding import record_seeds
from blobflow.readers.stores.store import Ids, Store
from blobflow.readers.transforms.addressed import Addressed
from blobflow.readers.transforms.transform import IDENTITY, Transform
from blobflow.runtime import profile
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.devices.gpu import NO_CHANGE, Event, Written
from blobflow.runtime.ir.values import Array, Checked, Ragged
from blobflow.runtime.memory.buffer_pool import POOLED_BYTES, BufferPool, host_bytes
from blobflow.runtime.threads.pool import ThreadPool
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey

# Calls a function for each range of rows, possibly on several threads.
ForEachPart: TypeAlias = Callable[[Callable[[tuple[int, int]], None]], None]
# A column for each field, or None where only the transform reads it; and the transform's outputs, if it was applied.
Collated: TypeAlias = tuple[list[Checked], list[Checked] | None]

MOST_BATCHES_PER_TRANSFER = 64
_SPARE_PER_TRANSFER = 8  # idle buffers kept for a transfer's columns and transform outputs


@dataclass(slots=True)
class LoadOptions:
    """What to compute from a transfer's records, and with which threads."""

    transform: Transform | None
    workers: ThreadPool | None = None
    helpers: int = 0  # how many workers may help the loading thread to parse
    record_bytes: int = 1  # the typical size of a stored record
    bounds: Bounds = ()  # of the records' batches, if there are several

    def transform_for(self, parser: Parser[Any]) -> Transform:
        """The transform, or IDENTITY if there is none or it does not fit the parser's fields."""
        return self.transform if self.transform and self.transform.fits(parser.fields) else IDENTITY


class Limits(NamedTuple):
    # A transfer groups batches up to about this size, which amortises the time spent in Python over them.
    transfer_bytes: int
    # The most for all transfers in flight, with their transform outputs, unless the user sets `prefetch`.
    budget_bytes: int


class Collator:
    """Collates records into host arrays. Workers share it. `depth` is how many transfers may be in flight at once."""

    # A thread parses `part_bytes` at a time. If a fused kernel reads the parsed copy, it parses `cached_part_bytes`,
    # so that the copy is still in the processor's cache.
    part_bytes, cached_part_bytes = 3 << 20, 768 << 10
    reads_in_place = True  # a fused kernel can read a field straight from the stored records

    @staticmethod
    def limits(device: Any) -> Limits:
        return Limits(6 << 20, 128 << 20)

    def __init__(self, device: Device, depth: int) -> None:
        self.device = device
        self.allocated_bytes = 0  # by per-sample operators for a recent transfer; 0 before the first
        self._buffers = self._pool_for(depth)
        # Launching kernels takes many small NumPy calls, which are faster in turn than contending for the GIL.
        self._launching = threading.Lock()

    def _pool_for(self, depth: int) -> BufferPool:
        return BufferPool(host_bytes, _SPARE_PER_TRANSFER * (depth + 2), POOLED_BYTES, self.limits(CPU).budget_bytes)

    def collate(self, parser: Parser[R], records: R, options: LoadOptions, rng_key: Callable[[], RngKey]) -> Collated:
        """Parses and transforms records. `rng_key` is called only for per-sample operators. Raises BadRecord."""
        transform = options.transform_for(parser)
        with profile.span(profile.READER, "read, parse and convert"):
            parse = parser.begin(records, self._buffers.take, self._in_place(parser, transform))
            for_each_part = self._split_rows(len(records), options, copies=transform.keeps_fused_input)
            columns, transformed = self._complete(parse, len(records), transform, for_each_part)
        if transform.has_per_sample:
            context = self._context(transform, options, rng_key())
            with profile.span(profile.READER, "per-sample operators"), context.running():
                results = transform.run_per_sample(context, parse.columns)
            self._note_size(context)
            transformed += context.lent(results)
        return columns, None if transform is IDENTITY else transformed

    def _in_place(self, parser: Parser[Any], transform: Transform) -> list[int]:
        """Returns the fields that need no copy, since the transform alone reads them, and can do so by address."""
        ragged = transform.per_sample_only if parser.leaves_ragged_in_place else ()
        return [*(transform.fused_only if self.reads_in_place else ()), *(i for i in ragged if parser.fields[i].varies)]

    def collate_cached(
        self,
        parser: Parser[Any],
        store: Store,
        ids: Ids,
        cache: RecordCache,
        on_host: bool,
        options: LoadOptions,
        rng_key: RngKey,
    ) -> Collated:
        """Like `collate`, but reads and decodes only the records that `cache` lacks.

        The cache keeps each column on the device that uses it, or on the host if `on_host`.
        """
        transform = options.transform_for(parser)
        context = self._context(transform, options, rng_key)

        def load(rows: Array) -> list[Checked]:
            seeds = np.array(record_seeds(rng_key), np.uint64)[rows].tolist() if store.is_seeded else None
            try:
                parse = parser.begin(store.for_batches(ids[rows], 1, seeds), self._buffers.take)
                self._split_rows(len(rows), options)(lambda part: parse.fill(*part))
                parse.finish()
                fields, decoded = transform.decode(context, parse.columns)
            except BadRecord as bad:
                bad.row = int(rows[bad.row])
                raise
            finally:
                store.check_unchanged(ids[rows])
            fields = [field if field is None or on_host else context.on(self.device, field) for field in fields]
            return fields + decoded

        with profile.span(profile.READER, "cache and per-sample operators"), context.running():
            kept = cache.fetch(context, ids, load, on_host)
            fields, decoded = kept[: len(parser.fields)], kept[len(parser.fields) :]
            results = []
            if transform.has_per_sample:
                is_lazy = any(getattr(column, "lazy", None) for column in decoded)
                is_quick = transform.only_launches and not (is_lazy or transform.runs_user_code)
                with self._launching if is_quick else NO_CHANGE:
                    results = transform.run_per_sample(context, fields, decoded)
                self._note_size(context)
            addresses = _addresses(fields, transform.fused_only if self.reads_in_place else ())
            unneeded = transform.per_sample_only.union(addresses)
            finished = [None if i in unneeded else context.finished(field) for i, field in enumerate(fields)]
        parse = Parse(finished, addresses=addresses)
        columns, transformed = self._complete(parse, len(ids), transform, self._split_rows(len(ids), options))
        return columns, None if transform is IDENTITY else transformed + context.lent(results)

    def _note_size(self, context: ReaderSampleContext) -> None:
        """Updates `allocated_bytes`. It decays slowly after a large transfer, since more like it may follow."""
        self.allocated_bytes = max(1, context.allocated_bytes, self.allocated_bytes * 7 // 8)

    def _context(self, transform: Transform, options: LoadOptions, rng_key: RngKey) -> ReaderSampleContext:
        gpu = self.device if isinstance(self.device, Gpu) else transform.gpu
        return ReaderSampleContext(rng_key, self._buffers, gpu, options.workers, options.bounds)

    def _split_rows(self, rows: int, options: LoadOptions, copies: bool = False) -> ForEachPart:
        """Splits `rows` into ranges, and returns a function that runs a job on each range."""
        step = max(1, (self.cached_part_bytes if copies else self.part_bytes) // options.record_bytes)
        step = step if copies or options.helpers else max(1, rows)
        parts = [(first, min(first + step, rows)) for first in range(0, rows, step)]
        return lambda job: parallel_for(options.workers, job, parts, options.helpers)

    def _complete(
        self, parse: Parse, rows: int, transform: Transform, for_each_part: ForEachPart
    ) -> tuple[list[Checked], list[Checked]]:
        """Finishes parsing and runs the fused kernels. Returns the columns and the kernels' outputs, on the device."""
        outputs = transform.allocate_fused(rows, self._buffers.take)

        def job(part: tuple[int, int]) -> None:
            parse.fill(*part)
            if outputs:
                transform.run_fused(parse.columns, parse.addresses, outputs, slice(*part))

        for_each_part(job)
        parse.finish()
        unneeded = transform.per_sample_only.union(parse.addresses)
        return [None if i in unneeded else column for i, column in enumerate(parse.columns)], outputs


class GpuCollator(Collator):
    """Parses records into a ring of pinned buffers, uploads them in their stored dtype, and transforms them there."""

    part_bytes = cached_part_bytes = 64 << 20  # smaller parts cost more in waits for the GIL than threads save
    reads_in_place = False
    ring = 3  # pinned transfers whose copies may still be running; more would only wait for the link

    @staticmethod
    def limits(device: Gpu) -> Limits:
        return Limits(device.budget_bytes // 32, device.budget_bytes)

    def __init__(self, device: Gpu, depth: int) -> None:
        self._gpu = device
        super().__init__(device, depth)
        self._in_flight: deque[tuple[Event, list[Checked]]] = deque()
        self._lock = threading.Lock()

    def _pool_for(self, depth: int) -> BufferPool:
        spare = _SPARE_PER_TRANSFER * (depth + self.ring + 1)
        return BufferPool(self._gpu.pinned, spare, max_idle_bytes=self.limits(self._gpu).budget_bytes)

    def _complete(
        self, parse: Parse, rows: int, transform: Transform, for_each_part: ForEachPart
    ) -> tuple[list[Checked], list[Checked]]:
        for_each_part(lambda part: parse.fill(*part))
        parse.finish()
        gpu, pinned = self._gpu, parse.columns
        with gpu.copying():
            try:
                columns: list[Checked] = [
                    None if i in transform.per_sample_only else _uploaded(gpu, column)
                    for i, column in enumerate(pinned)
                ]
                transformed = transform.allocate_fused(rows, gpu.xp.empty)
                transform.run_fused(columns, {}, transformed, None)
            finally:
                written = Written(gpu, gpu.copy_stream)
                self._hold(written.event, [[*filterfalse(_is_strings, pinned)], transform])
        for field in transform.fused_only:
            columns[field] = None
        lent = [lend(gpu, written, value) for value in columns + transformed]
        for source, column in zip(pinned, lent, strict=False):
            if _may_be_labels(source) and column is not None and (loan := gpu.loan_of(column)):
                loan.on_host = source.flatten()  # lets a loss check the labels' range without a download
        return lent[: len(columns)], lent[len(columns) :]

    def _hold(self, done: Event, sources: list[Checked]) -> None:
        """Keeps `sources` alive until the copy stream has read them. Blocks while more than `ring` are in flight."""
        with self._lock:
            self._in_flight.append((done, sources))
            self._finish_all_but(self.ring)

    def _finish_all_but(self, transfers: int) -> None:
        while len(self._in_flight) > transfers:
            self._gpu.finish(self._in_flight[0][0])
            self._in_flight.popleft()

    def __del__(self) -> None:
        if self._gpu.is_alive():
            self._finish_all_but(0)
            self._gpu.release_memory()


def collator_for(device: Device) -> type[Collator]:
    return GpuCollator if isinstance(device, Gpu) else Collator


def _is_strings(column: Checked) -> bool:
    return column is not None and bool(column.dtype == STRING)


def _may_be_labels(column: Checked) -> bool:
    return type(column) is np.ndarray and column.dtype == np.int32 and column.size == len(column)


def _uploaded(gpu: Gpu, column: Checked) -> Checked:
    """Starts a column's upload. Strings stay on the host, and a cached column may be on the GPU already."""
    if isinstance(column, Ragged):
        return column.holding(_uploaded(gpu, column.data))
    return gpu.start_upload(column) if isinstance(column, np.ndarray) and column.dtype != STRING else column


def _addresses(fields: Sequence[Checked], positions: Iterable[int]) -> dict[int, Any]:
    return {i: fields[i].addresses for i in positions if isinstance(fields[i], Addressed)}
