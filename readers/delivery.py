"""From records to columns on a device: parse, then upload, then the staged kernels."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from blobflow.proto.tensors import STRING
from blobflow.readers.buffers import BufferPool, host_bytes
from blobflow.readers.records.base import Parse, Parser
from blobflow.readers.workers import Workers
from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.devices.cpu import Scattered
from blobflow.runtime.devices.gpu import Event, Written
from blobflow.runtime.stage import BoundChain, BoundStage
from blobflow.runtime.values import Ragged, Value

_POOLED_BYTES = 1 << 18  # malloc reuses smaller blocks by itself
_SPARE_PER_TRANSFER = 8  # columns and staged outputs


class Delivery:
    """To the host. `depth` is how many transfers may be under way at once."""

    # Records travel in groups of about this size, which spreads Python's share of the work over several batches.
    transfer_bytes = 6 << 20
    # A thread parses this much at a time. If it copies the records, less, so that staged kernels find them cached.
    part_bytes, cached_part_bytes = 3 << 20, 768 << 10
    # For the transfers under way, with what is staged from them, unless the user sets `prefetch`.
    budget_bytes = 128 << 20

    def __init__(self, device: Device, depth: int) -> None:
        self.device = device
        self._buffers = BufferPool(host_bytes, _SPARE_PER_TRANSFER * (depth + 2), _POOLED_BYTES)

    def assemble(
        self,
        parser: Parser,
        records: Any,
        record_bytes: int,
        stage: BoundStage | None,
        workers: Workers | None,
        helpers: int = 0,
    ) -> tuple[list[Value], list[Value] | None]:
        """A column for each field, and the stage's outputs if it fits these fields. Raises BadRecord.

        A column that only the stage needs may be None.
        """
        chains = stage.chains if stage and all(_fits(chain, parser) for chain in stage.chains) else []
        in_place = self._in_place(chains)
        parse = parser.begin(records, self._buffers.take, in_place)
        step = max(1, (self.cached_part_bytes if len(in_place) < len(chains) else self.part_bytes) // record_bytes)
        parts = [(first, min(first + step, len(records))) for first in range(0, len(records), step)]

        def share(job: Any) -> None:
            if workers and helpers:
                workers.share(job, parts, helpers)
            else:
                for part in parts:
                    job(part)

        columns, staged = self._complete(parse, chains, share)
        return columns, staged if chains else None

    def _in_place(self, chains: Sequence[BoundChain]) -> list[int]:
        return [chain.field for chain in chains if not chain.keeps_input]

    def _complete(self, parse: Parse, chains: Sequence[BoundChain], share: Any) -> tuple[list[Value], list[Value]]:
        columns = parse.columns
        outputs = [[self._buffers.take(columns[c.field].shape, dtype) for dtype in c.output_dtypes] for c in chains]

        def job(part: tuple[int, int]) -> None:
            rows = slice(*part)
            parse.fill(*part)
            for chain, results in zip(chains, outputs, strict=True):
                places = parse.places.get(chain.field)
                values = columns[chain.field][rows] if places is None else Scattered(places[rows])
                chain.apply(values, [result[rows] for result in results])

        share(job)
        parse.finish()
        copied = [None if i in parse.places else column for i, column in enumerate(columns)]
        return copied, [result for results in outputs for result in results]


class GpuDelivery(Delivery):
    """Records are parsed straight into a ring of pinned buffers, cross the link as they are, and are widened there."""

    transfer_bytes = 16 << 20
    part_bytes = cached_part_bytes = 8 << 20
    ring = 3  # pinned transfers whose copies may still be running; more would only wait for the link
    budget_bytes = 800 << 20

    def __init__(self, device: Gpu, depth: int) -> None:
        self.device = self._gpu = device
        self._buffers = BufferPool(device.pinned, _SPARE_PER_TRANSFER * (depth + self.ring + 1))
        self._in_flight: deque[tuple[Event, list[Value]]] = deque()
        self._lock = threading.Lock()

    def _in_place(self, chains: Sequence[BoundChain]) -> list[int]:
        return []

    def _complete(self, parse: Parse, chains: Sequence[BoundChain], share: Any) -> tuple[list[Value], list[Value]]:
        share(lambda part: parse.fill(*part))
        parse.finish()
        gpu, pinned = self._gpu, parse.columns
        with gpu.copying():
            try:
                columns = [_mapped(gpu.start_upload, column) for column in pinned]
                staged = []
                for chain in chains:
                    outputs = [gpu.xp.empty(columns[chain.field].shape, dtype) for dtype in chain.output_dtypes]
                    chain.apply(columns[chain.field], outputs)
                    staged += outputs
            finally:
                written = Written(gpu, gpu.copy_stream)
                self._hold(written.event, [pinned, chains])
        for chain in chains:
            columns[chain.field] = columns[chain.field] if chain.keeps_input else None
        lent = [_mapped(lambda array: gpu.lend(array, written), value) for value in columns + staged]
        return lent[: len(columns)], lent[len(columns) :]

    def _hold(self, done: Event, sources: list[Value]) -> None:
        """Keeps what the copy stream reads from being reused until it has. Past the ring's depth, this waits."""
        with self._lock:
            self._in_flight.append((done, sources))
            while len(self._in_flight) > self.ring:
                self._gpu.finish(self._in_flight[0][0])
                self._in_flight.popleft()

    def __del__(self) -> None:
        if self._gpu.is_alive():
            for done, _ in self._in_flight:
                self._gpu.finish(done)


def delivery_for(device: Device) -> type[Delivery]:
    return GpuDelivery if isinstance(device, Gpu) else Delivery


def _fits(chain: BoundChain, parser: Parser) -> bool:
    if chain.field >= len(parser.fields):
        return False
    field = parser.fields[chain.field]
    return bool(field.dtype == chain.dtype) and field.dims == chain.dims and not field.varies


def _mapped(function: Any, column: Value) -> Value:
    """Strings stay on the host."""
    if column is None or column.dtype == STRING:
        return column
    return column.holding(function(column.data)) if isinstance(column, Ragged) else function(column)
