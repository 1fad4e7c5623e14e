"""CUDA streams with buffers of their own, through which images pass a run at a time.

A lane's buffers grow to a sixth of the GPU's budget, or to one image if that is larger, and are then reused. So the
memory for decoding depends neither on the batch size nor on how many batches are under way.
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

_BUFFERS = 6  # on the device: two for the host's lanes, two for the hardware's, and two inside nvJPEG
_LEAST_BYTES = 16 << 20  # of a buffer, so that ordinary runs never outgrow the first
_ALIGNMENT = 256
_TABLE_ROW_BYTES = 8 * warp_table.COLUMNS  # the widest that any kernel has


def run_bytes(gpu: Gpu) -> int:
    """The most decoded bytes in a run of several images."""
    return gpu.budget_bytes // _BUFFERS


def capped_runs(sizes: Array, most_bytes: int, multiple: int = 1) -> list[slice]:
    """Cuts images into consecutive runs whose count times largest size is at most `most_bytes`, or of one image.

    Every run but the last has a count that is a multiple of `multiple`, where that many images fit.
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
    """Where each image of a run starts in a lane's buffer, and where the last ends. The kernel's table comes first."""
    padded = -(-np.append(len(sizes) * _TABLE_ROW_BYTES, sizes) // _ALIGNMENT) * _ALIGNMENT
    return offsets_of(padded)[1:]


@dataclass(frozen=True)
class PixelKernel:
    """A kernel that reads decoded images through a table of int64, with a row for each image."""

    boxes: Array  # for each image of the batch, the top, left, height and width of the part that is read
    # Takes rows of the batch, the address that each image's top left pixel would have, and the pixels in its lines.
    table_for: Callable[[Array, Array, Array], Array]
    launch: Callable[[Array, Array], None]  # takes a table, and device memory that starts with a copy of it
    output: object  # keeps alive the memory that it writes


class KernelRuns:
    """One batch's launches of a kernel, on any lanes. They follow the work that is queued on `stream` by now."""

    def __init__(self, gpu: Gpu, stream: Stream, kernel: PixelKernel) -> None:
        self.kernel, self._gpu = kernel, gpu
        self.latest: dict[Stream, Event] = {}
        self.ready = gpu.record(stream)

    def finish(self) -> None:
        """The host waits, since a reader's stream serves other batches too and must not wait for the decoder."""
        while self.latest:
            self._gpu.finish(self.latest.popitem()[1])

    def __del__(self) -> None:
        if self._gpu.is_alive():  # after Ctrl-C, other threads may have queued more writes to the output
            self.finish()


class Lane:
    """A stream and its buffers. A thread holds `lock`, and makes the stream current, for as long as it uses them."""

    least_pinned_bytes = _LEAST_BYTES

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, gpu.new_stream()
        self.lock = threading.Lock()  # not reentrant, so that a finalizer cannot release a lane that is in use
        self.memory: Array | None = None
        self._pinned: Array | None = None
        self._done: Event | None = None

    def wait(self) -> None:
        """Waits for the previous run, after which the buffers are free."""
        if self._done is not None:
            self.gpu.finish(self._done)
            self._done = None

    def reserve(self, device_bytes: int, pinned_bytes: int) -> tuple[int, Array]:
        """Waits for the previous run. Returns the address of the device buffer, and the start of the pinned one."""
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
        return max(size + size // 64, min(max(2 * size, least), run_bytes(self.gpu)))

    def launch(self, runs: KernelRuns, table: Array, pinned: Array) -> None:
        """Queues the upload of `pinned`, with the table written to its start, and then the kernel."""
        assert self.memory is not None
        pinned[: table.nbytes].view(np.int64)[:] = table.reshape(-1)
        try:
            self.gpu.upload_into(self.memory, pinned)
            self.gpu.wait(self.stream, runs.ready)
            runs.kernel.launch(table, self.memory)
        finally:
            runs.latest[self.stream] = self.record()

    def record(self) -> Event:
        """Makes the work that is queued so far part of the run that `wait` waits for."""
        self._done = self.gpu.record(self.stream)
        return self._done

    def release(self) -> None:
        """Drops the buffers. The next run allocates them again."""
        self.wait()
        self.memory = self._pinned = None


L = TypeVar("L", bound=Lane)


class Lanes(Generic[L]):
    """Lanes that threads share. The idle ones drop their buffers when the GPU releases its memory."""

    def __init__(self, gpu: Gpu, lanes: Sequence[L]) -> None:
        self._gpu, self._lanes, self._turns = gpu, list(lanes), itertools.count()
        gpu.on_release.append(self.release_idle)

    def next(self) -> L:
        """The lane whose turn it is, unless only another is free. Taking turns lets their runs overlap."""
        first = next(self._turns) % len(self._lanes)
        return min(self._lanes[first:] + self._lanes[:first], key=lambda lane: lane.lock.locked())

    def release_idle(self) -> None:
        for lane in self._lanes:
            if lane.lock.acquire(blocking=False):
                try:
                    lane.release()
                finally:
                    lane.lock.release()
