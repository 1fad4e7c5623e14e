"""Lanes: CUDA streams with their own device and pinned buffers, through which images pass a chunk at a time.

A lane's buffers grow to a sixth of the GPU's memory budget, or to one image if that is larger, and are then reused. So
the memory for decoding depends neither on the batch size nor on how many batches are in flight.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from blobflow.operators.images.warp import warp_table
from blobflow.readers.transforms.launch import address_of
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.gpu import Event, Stream
from blobflow.runtime.ir.values import Array, offsets_of

_BUFFERS = 6  # device buffers in all: two for the host's lanes, two for the hardware's, and two inside nvJPEG
_LEAST_BYTES = 16 << 20  # a buffer's first size, which ordinary chunks never outgrow
_ALIGNMENT = 256
_TABLE_ROW_BYTES = 8 * warp_table.COLUMNS  # the widest table row of any PixelKernel


def chunk_bytes(gpu: Gpu) -> int:
    """Returns the most decoded bytes that a chunk of several images may have."""
    return gpu.budget_bytes // _BUFFERS


def capped_chunks(sizes: Array, most_bytes: int, multiple: int = 1) -> list[slice]:
    """Splits images into consecutive chunks whose count times largest size is at most `most_bytes`.

    A larger image is a chunk by itself. Every chunk but the last has a count that is a multiple of `multiple`, where
    that many images fit.
    """
    found, start = [], 0
    while start < len(sizes):
        ahead = sizes[start : start + most_bytes // max(1, sizes[start]) + 1]
        costs = np.maximum.accumulate(ahead) * np.arange(1, len(ahead) + 1)
        count = max(1, int(np.searchsorted(costs, most_bytes, "right")))
        if multiple <= count < len(sizes) - start:
            count -= count % multiple
        found.append(slice(start, start + count))
        start += count
    return found


def buffer_offsets(sizes: Array) -> Array:
    """Returns each image's offset in a lane's buffer, and the end of the last. The kernel's table comes first."""
    padded = -(-np.append(len(sizes) * _TABLE_ROW_BYTES, sizes) // _ALIGNMENT) * _ALIGNMENT
    return offsets_of(padded)[1:]


@dataclass(frozen=True)
class PixelKernel:
    """A GPU kernel that reads decoded images. It is driven by a table of int64 with a row for each image."""

    boxes: Array  # for each image of the batch, the top, left, height and width of the part that is read
    # Builds the table from row numbers in the batch, the address that each image's top left pixel would have on the
    # GPU, and each image's pitch in pixels.
    table_for: Callable[[Array, Array, Array], Array]
    launch: Callable[[Array, Array], None]  # takes the table, and device memory that starts with its copy
    output: object  # keeps the kernel's output memory alive


class KernelLaunches:
    """Tracks one batch's kernel launches on any lanes. They wait for the work already queued on `stream`."""

    def __init__(self, gpu: Gpu, stream: Stream, kernel: PixelKernel) -> None:
        self.kernel, self._gpu = kernel, gpu
        self.latest: dict[Stream, Event] = {}
        self.ready = gpu.record(stream)

    def finish(self) -> None:
        """Blocks until all launches are done. The reader's stream must not wait, since it serves other batches too."""
        while self.latest:
            self._gpu.finish(self.latest.popitem()[1])

    def __del__(self) -> None:
        if self._gpu.is_alive():  # after Ctrl-C, other threads may have queued more writes to the output
            self.finish()


class Lane:
    """A CUDA stream and its buffers. While a thread uses them, it holds `lock` and makes the stream current."""

    least_pinned_bytes = _LEAST_BYTES

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, gpu.new_stream()
        self.lock = threading.Lock()  # not reentrant, so that a finalizer cannot release a lane that is in use
        self.memory: Array | None = None
        self._pinned: Array | None = None
        self._done: Event | None = None

    def wait(self) -> None:
        """Waits for the previous chunk, after which the buffers are free."""
        if self._done is not None:
            self.gpu.finish(self._done)
            self._done = None

    def reserve(self, device_bytes: int, pinned_bytes: int) -> tuple[int, Array]:
        """Waits for the previous chunk. Returns the device buffer's address, and `pinned_bytes` of pinned memory."""
        self.wait()
        if self.memory is None or len(self.memory) < device_bytes:
            if self.memory is not None:
                self.memory = None
                self.gpu.free_idle_blocks(self.stream)  # the pool would keep the smaller block for this stream
            self.memory = self.gpu.xp.empty(self._with_headroom(device_bytes, _LEAST_BYTES), np.uint8)
        if self._pinned is None or len(self._pinned) < pinned_bytes:
            self._pinned = None
            self._pinned = self.gpu.pinned(self._with_headroom(pinned_bytes, self.least_pinned_bytes))
        return address_of(self.memory), self._pinned[:pinned_bytes]

    def _with_headroom(self, size: int, least: int) -> int:
        return max(size + size // 64, min(max(2 * size, least), chunk_bytes(self.gpu)))

    def launch(self, launches: KernelLaunches, table: Array, pinned: Array) -> None:
        """Queues the upload of `pinned`, with the table written to its start, and then the kernel."""
        assert self.memory is not None
        pinned[: table.nbytes].view(np.int64)[:] = table.reshape(-1)
        try:
            self.gpu.upload_into(self.memory, pinned)
            self.gpu.wait(self.stream, launches.ready)
            launches.kernel.launch(table, self.memory)
        finally:
            launches.latest[self.stream] = self.record()

    def record(self) -> Event:
        """Records an event after the work queued so far, which `wait` will wait for."""
        self._done = self.gpu.record(self.stream)
        return self._done

    def release(self) -> None:
        """Frees the buffers. The next chunk allocates them again."""
        self.wait()
        self.memory = self._pinned = None


L = TypeVar("L", bound=Lane)


class Lanes(Generic[L]):
    """Lanes that threads share. The idle ones drop their buffers when the GPU releases its memory."""

    def __init__(self, gpu: Gpu, lanes: Sequence[L]) -> None:
        self._gpu, self._lanes, self._turns = gpu, list(lanes), itertools.count()
        gpu.on_release.append(self.release_idle)

    def next(self) -> L:
        """Returns the next lane in round-robin order, skipping busy ones if any is free, so that chunks overlap."""
        first = next(self._turns) % len(self._lanes)
        return min(self._lanes[first:] + self._lanes[:first], key=lambda lane: lane.lock.locked())

    def release_idle(self) -> None:
        for lane in self._lanes:
            if lane.lock.acquire(blocking=False):
                try:
                    lane.release()
                finally:
                    lane.lock.release()
