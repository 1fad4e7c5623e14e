"""From records to columns on a device: parse, then upload, then the staged kernels."""

import threading
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.formats.parsing.base import Parse, Parser
from blobflow.readers.io.store import Ids, Store
from blobflow.readers.loader.cache import RecordCache
from blobflow.readers.loader.sample_context import ReaderSampleContext, lend
from blobflow.readers.loader.workers import Workers, shared
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime import profile
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.devices.cpu import Scattered
from blobflow.runtime.devices.gpu import NO_CHANGE, Event, Written
from blobflow.runtime.ir.values import Array, Ragged, Value
from blobflow.runtime.memory.buffer_pool import POOLED_BYTES, BufferPool, host_bytes
from blobflow.runtime.transforms.routine import Routine
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey
from blobflow.runtime.transforms.stage import BoundChain, BoundStage

Share: TypeAlias = Callable[[Callable[[tuple[int, int]], None]], None]  # does a job for each range of rows

MOST_BATCHES_PER_TRANSFER = 64
_SPARE_PER_TRANSFER = 8  # columns and staged outputs


@dataclass(slots=True)
class CollateOptions:
    """How some records are to be prepared. `helpers` is how many more threads may parse them."""

    stage: BoundStage | None
    draws: Callable[[], RngKey]
    record_bytes: int = 1
    workers: Workers | None = None
    helpers: int = 0

    def stage_for(self, parser: Parser) -> BoundStage | None:
        return self.stage if self.stage and self.stage.fits(parser.fields) else None


class Limits(NamedTuple):
    # Records travel in groups of about this size, which spreads Python's share of the work over several batches.
    transfer_bytes: int
    # For the transfers under way, with what is staged from them, unless the user sets `prefetch`.
    budget_bytes: int


class Collator:
    """To the host. `depth` is how many transfers may be under way at once."""

    # A thread parses this much at a time. If it copies the records, less, so that staged kernels find them cached.
    part_bytes, cached_part_bytes = 3 << 20, 768 << 10

    @staticmethod
    def limits(device: Any) -> Limits:
        return Limits(6 << 20, 128 << 20)

    def __init__(self, device: Device, depth: int) -> None:
        self.device = device
        self.routine_bytes = 0  # what per-sample operators have lately allocated for a transfer; 0 before the first
        self._buffers = self._pool_for(depth)
        self._describing = threading.Lock()  # many small NumPy calls are quicker in turn than fighting for the GIL

    def _pool_for(self, depth: int) -> BufferPool:
        return BufferPool(host_bytes, _SPARE_PER_TRANSFER * (depth + 2), POOLED_BYTES, self.limits(CPU).budget_bytes)

    def assemble(self, parser: Parser, records: Any, request: CollateOptions) -> tuple[list[Value], list[Value] | None]:
        """A column for each field, and the stage's outputs if it fits these fields. Raises BadRecord.

        A column that only the stage needs may be None.
        """
        stage = request.stage_for(parser)
        chains, routine = (stage.chains, stage.routine) if stage else ([], None)
        in_place = self._in_place(chains)
        with profile.span(profile.READER, "read, parse and convert"):
            parse = parser.begin(records, self._buffers.take, in_place)
            share = self._sharing(len(records), request, copies=len(in_place) < len(chains))
            columns, staged = self._complete(parse, chains, share, routine.withheld if routine else ())
        if stage and routine:
            work = self._work(routine, request)
            with profile.span(profile.READER, "per-sample operators"), work.running():
                results = routine.run(work, parse.columns, stage.host_inputs)
            self._note_size(work)
            staged += work.lent(results)
        return columns, staged if stage else None

    def recall(
        self, parser: Parser, store: Store, ids: Ids, cache: RecordCache, on_host: bool, request: CollateOptions
    ) -> tuple[list[Value], list[Value] | None]:
        """Like `assemble`, but it reads and decodes only what the cache lacks. Unless `on_host`, a column is kept
        on the device that it is used on.
        """
        stage = request.stage_for(parser)
        chains, routine = (stage.chains, stage.routine) if stage else ([], None)
        work, withheld = self._work(routine, request), routine.withheld if routine else ()

        def load(rows: Array) -> list[Value]:
            try:
                parse = parser.begin(store.ranges(ids[rows]), self._buffers.take)
                self._sharing(len(rows), request)(lambda part: parse.fill(*part))
                parse.finish()
                fields, decoded = routine.decode(work, parse.columns) if routine else (parse.columns, [])
            except BadRecord as bad:
                bad.row = int(rows[bad.row])
                raise
            finally:
                store.check_unchanged(ids[rows])
            fields = [field if field is None or on_host else work.on(self.device, field) for field in fields]
            return fields + decoded

        with profile.span(profile.READER, "cache and per-sample operators"), work.running():
            kept = cache.fetch(work, ids, load, on_host)
            fields, decoded = kept[: len(parser.fields)], kept[len(parser.fields) :]
            results = []
            if stage and routine:
                is_quick = routine.only_launches and not any(getattr(column, "lazy", None) for column in decoded)
                with self._describing if is_quick else NO_CHANGE:
                    results = routine.run(work, fields, stage.host_inputs, decoded)
                self._note_size(work)
            addressed = (i for i in self._in_place(chains) if isinstance(fields[i], Addressed))
            places = {i: fields[i].addresses for i in addressed}
            parse = Parse(
                [None if i in withheld or i in places else work.finished(f) for i, f in enumerate(fields)],
                _nothing,
                places=places,
            )
        columns, staged = self._complete(parse, chains, self._sharing(len(ids), request), withheld)
        return columns, staged + work.lent(results) if stage else None

    def _note_size(self, work: ReaderSampleContext) -> None:
        """A large transfer is forgotten only slowly, since more like it may follow."""
        self.routine_bytes = max(1, work.allocated_bytes, self.routine_bytes * 7 // 8)

    def _work(self, routine: Routine | None, request: CollateOptions) -> ReaderSampleContext:
        gpu = self.device if isinstance(self.device, Gpu) else routine and routine.gpu
        return ReaderSampleContext(request.draws(), self._buffers, gpu or None, request.workers)

    def _sharing(self, rows: int, request: CollateOptions, copies: bool = False) -> Share:
        step = max(1, (self.cached_part_bytes if copies else self.part_bytes) // request.record_bytes)
        step = step if copies or request.helpers else max(1, rows)
        parts = [(first, min(first + step, rows)) for first in range(0, rows, step)]
        return lambda job: shared(request.workers, job, parts, request.helpers)

    def _in_place(self, chains: Sequence[BoundChain]) -> list[int]:
        return [chain.field for chain in chains if not chain.keeps_input]

    def _complete(
        self, parse: Parse, chains: Sequence[BoundChain], share: Share, withheld: Container[int]
    ) -> tuple[list[Value], list[Value]]:
        columns = parse.columns
        counts = [len(parse.places[c.field] if c.field in parse.places else columns[c.field]) for c in chains]
        outputs = [
            [self._buffers.take((n, *c.dims), dtype) for dtype in c.output_dtypes]
            for n, c in zip(counts, chains, strict=True)
        ]

        def job(part: tuple[int, int]) -> None:
            rows = slice(*part)
            parse.fill(*part)
            for chain, results in zip(chains, outputs, strict=True):
                places = parse.places.get(chain.field)
                values = columns[chain.field][rows] if places is None else Scattered(places[rows])
                chain.apply(values, [result[rows] for result in results])

        share(job)
        parse.finish()
        copied = [None if i in parse.places or i in withheld else column for i, column in enumerate(columns)]
        return copied, [result for results in outputs for result in results]


class GpuCollator(Collator):
    """Records are parsed straight into a ring of pinned buffers, cross the link as they are, and are widened there."""

    part_bytes = cached_part_bytes = 64 << 20  # sharing less among threads costs more waits for the GIL than it saves
    ring = 3  # pinned transfers whose copies may still be running; more would only wait for the link

    @staticmethod
    def limits(device: Gpu) -> Limits:
        return Limits(device.budget_bytes // 32, device.budget_bytes)

    def __init__(self, device: Gpu, depth: int) -> None:
        self._gpu = device
        super().__init__(device, depth)
        self._in_flight: deque[tuple[Event, list[Value]]] = deque()
        self._lock = threading.Lock()

    def _pool_for(self, depth: int) -> BufferPool:
        spare = _SPARE_PER_TRANSFER * (depth + self.ring + 1)
        return BufferPool(self._gpu.pinned, spare, max_idle_bytes=self.limits(self._gpu).budget_bytes)

    def _in_place(self, chains: Sequence[BoundChain]) -> list[int]:
        return []

    def _complete(
        self, parse: Parse, chains: Sequence[BoundChain], share: Share, withheld: Container[int]
    ) -> tuple[list[Value], list[Value]]:
        share(lambda part: parse.fill(*part))
        parse.finish()
        gpu, pinned = self._gpu, parse.columns
        with gpu.copying():
            try:
                columns: list[Value] = [
                    None if i in withheld else _uploaded(gpu, column) for i, column in enumerate(pinned)
                ]
                staged = []
                for chain in chains:
                    outputs = [gpu.xp.empty(columns[chain.field].shape, dtype) for dtype in chain.output_dtypes]
                    chain.apply(columns[chain.field], outputs)
                    staged += outputs
            finally:
                written = Written(gpu, gpu.copy_stream)
                self._hold(written.event, [[*filterfalse(_is_strings, pinned)], chains])
        for chain in chains:
            columns[chain.field] = columns[chain.field] if chain.keeps_input else None
        lent = [lend(gpu, written, value) for value in columns + staged]
        for source, column in zip(pinned, lent, strict=False):
            if _may_be_labels(source) and column is not None and (loan := gpu.loan_of(column)):
                loan.on_host = source.flatten()  # a loss checks them there
        return lent[: len(columns)], lent[len(columns) :]

    def _hold(self, done: Event, sources: list[Value]) -> None:
        """Keeps what the copy stream reads from being reused until it has. Past the ring's depth, this waits."""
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


def _is_strings(column: Value) -> bool:
    return column is not None and bool(column.dtype == STRING)


def _may_be_labels(column: Value) -> bool:
    return type(column) is np.ndarray and column.dtype == np.int32 and column.size == len(column)


def _nothing(first: int, stop: int) -> None:
    pass


def _uploaded(gpu: Gpu, column: Value) -> Value:
    """Strings stay on the host, and what a cache gives may be there already."""
    if isinstance(column, Ragged):
        return column.holding(_uploaded(gpu, column.data))
    return gpu.start_upload(column) if isinstance(column, np.ndarray) and column.dtype != STRING else column
