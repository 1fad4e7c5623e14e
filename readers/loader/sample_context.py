"""Per-sample operators inside a reader: on its threads, in its buffers, and on a GPU's copy stream."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.devices.gpu import Stream, Written
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Ragged, Value
from blobflow.runtime.memory.buffer_pool import BufferPool
from blobflow.runtime.threads.pool import ThreadPool, work_through
from blobflow.runtime.transforms.sample_context import PartFunction, RngKey, SampleContext


class ReaderSampleContext(SampleContext):
    def __init__(self, draws: RngKey, buffers: BufferPool, gpu: Gpu | None, workers: ThreadPool | None) -> None:
        super().__init__(draws)
        self._buffers, self.gpu, self._workers = buffers, gpu, workers
        self._written: Written | None = None
        self._uploading: list[Array] = []
        self.allocated_bytes = 0  # for results and for what lies between the operators

    def stream_on(self, gpu: Gpu) -> Stream:
        return gpu.copy_stream

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """It ends once the GPU has done the work, and so has no more use for what that read."""
        if self.gpu is None:
            yield
            return
        with self.gpu.copying():
            try:
                yield
            finally:
                self._written = Written(self.gpu, self.gpu.copy_stream)
                self.gpu.finish(self._written.event)
                self._uploading.clear()

    def lent(self, values: Sequence[Value]) -> list[Value]:
        """After `running`: the results, safe for other streams."""
        return [lend(self.gpu, self._written, value) for value in values] if self.gpu and self._written else [*values]

    def _share(self, job: PartFunction, parts: list[Any]) -> None:
        # Every thread that is free helps, so that the batch that is wanted first is not left to one.
        shared(self._workers, job, parts, len(parts))

    def empty(self, device: Device, shape: tuple[int, ...], dtype: DType) -> Array:
        self.allocated_bytes += math.prod(shape) * dtype.itemsize
        return self._buffers.take(shape, dtype) if device is CPU else super().empty(device, shape, dtype)

    def _copy(self, array: Array, device: Device) -> Array:
        assert self.gpu is not None
        if device is CPU:
            self.gpu.finish(self.gpu.record(self.gpu.copy_stream))
            return self.gpu.download(array)
        array = np.asarray(array, order="C")
        self._uploading.append(array)
        return self.gpu.start_upload(array)


def shared(workers: ThreadPool | None, job: PartFunction, parts: list[Any], helpers: int) -> None:
    """Calls `job` on every part, with up to `helpers` of the workers. With none, it goes in order on this thread."""
    if workers and helpers:
        workers.share(job, parts, helpers)
    else:
        work_through(job, parts)


def lend(gpu: Gpu, written: Written, value: Value) -> Value:
    """What the copy stream has written. A value on the host stays as it is."""
    if isinstance(value, Ragged):
        return value.holding(lend(gpu, written, value.data)) if value.dtype != STRING else value
    return gpu.lend(value, written) if gpu.owns(value) else value
