"""The sample context inside a reader: it uses the reader's threads and buffers, and a GPU's copy stream."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.batch import Bounds
from blobflow.runtime.devices import CPU, Device, Gpu
from blobflow.runtime.devices.gpu import Stream, Written
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, Ragged, Value
from blobflow.runtime.memory.buffer_pool import BufferPool
from blobflow.runtime.threads.pool import ThreadPool, work_through
from blobflow.runtime.transforms.sample_context import PartFunction, RngKey, SampleContext


class ReaderSampleContext(SampleContext):
    def __init__(
        self, rng_key: RngKey, buffers: BufferPool, gpu: Gpu | None, workers: ThreadPool | None, bounds: Bounds = ()
    ) -> None:
        super().__init__(rng_key)
        self.bounds = bounds
        self._buffers, self.gpu, self._workers = buffers, gpu, workers
        self._written: Written | None = None
        self._uploading: list[Array] = []
        self.allocated_bytes = 0  # for results and intermediate values

    def stream_on(self, gpu: Gpu) -> Stream:
        return gpu.copy_stream

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes the copy stream current. On exit it waits for the GPU, so that the work's inputs can be freed."""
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
        """The results, made safe for use on other streams. Call it after `running` has ended."""
        return [lend(self.gpu, self._written, value) for value in values] if self.gpu and self._written else [*values]

    def _share(self, job: PartFunction, parts: list[Any]) -> None:
        # Every thread that is free helps, so that the most urgent batch is not left to a single thread.
        parallel_for(self._workers, job, parts, len(parts))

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


def parallel_for(workers: ThreadPool | None, job: PartFunction, parts: list[Any], helpers: int) -> None:
    """Calls `job` on every part, with up to `helpers` of the workers. With none, it goes in order on this thread."""
    if workers and helpers:
        workers.share(job, parts, helpers)
    else:
        work_through(job, parts)


def lend(gpu: Gpu, written: Written, value: Checked) -> Checked:
    """Wraps a value that the copy stream wrote, so that other streams can use it. A host value is unchanged."""
    if isinstance(value, Ragged):
        return value.holding(lend(gpu, written, value.data)) if value.dtype != STRING else value
    return gpu.lend(value, written) if gpu.owns(value) else value
