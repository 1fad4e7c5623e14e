"""An NVIDIA GPU through CuPy. Importing this module imports CuPy."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from blobflow.proto.errors import DeviceError, counted
from blobflow.runtime.devices.base import FusedKernel
from blobflow.runtime.devices.cuda_graphs import CudaGraph, RecordingStream
from blobflow.runtime.devices.cuda_source import ELEMENTS_PER_THREAD, OPTIONS, cuda_source
from blobflow.runtime.devices.gpu import NO_CHANGE, CudaKernel, Event, Gpu, Loan, Stream
from blobflow.runtime.formula import Formula
from blobflow.runtime.values import Array

# Streams 0 and 2 are the null and per-thread defaults. The legacy one, 1, is ordered with both, from any thread.
_LEGACY_STREAM = 1
_THREADS_PER_BLOCK = 256

_MOST_COPIES = 64  # of one launch, whose arguments may take 4 KiB
_COPIES = np.dtype(f"V{3 * 8 * _MOST_COPIES}")
_COPY_SOURCE = f"""
struct Copies {{ struct {{ char* target; const char* source; long long size; }} at[{_MOST_COPIES}]; }};

extern "C" __global__ void copy_all(const Copies copies) {{
  char* target = copies.at[blockIdx.y].target;
  const char* source = copies.at[blockIdx.y].source;
  const long long size = copies.at[blockIdx.y].size, first = blockIdx.x * blockDim.x + threadIdx.x;
  const long long wide = ((long long)target | (long long)source) % 16 ? 0 : size / 16, step = gridDim.x * blockDim.x;
  for (long long i = first; i < wide; i += step) ((int4*)target)[i] = ((const int4*)source)[i];
  for (long long i = 16 * wide + first; i < size; i += step) target[i] = source[i];
}}
"""


def device_count() -> int:
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError:  # opening a GPU says why
        return 0


def _stream(handle: int | None) -> Stream:
    return handle if handle is not None and handle > 2 else _LEGACY_STREAM


class _LoanedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    loan: Loan


class GpuBatch(cupy.ndarray):  # type: ignore[misc]
    """A CuPy array that notes which streams other libraries read it on."""

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        memory = self.data.mem
        if type(memory) is _LoanedMemory:
            memory.loan.lend_to(_stream(stream))
        return super().__dlpack__(stream=stream, **options)

    def __reduce__(self) -> Any:
        return self.view(type=cupy.ndarray).__reduce__()


class _Using:
    """Selects a GPU and a stream, and puts back the caller's."""

    def __init__(self, ordinal: int, stream: Any) -> None:
        self._ordinal, self._stream = ordinal, stream

    def __enter__(self) -> None:
        self._earlier = runtime.getDevice()
        if self._earlier != self._ordinal:
            runtime.setDevice(self._ordinal)
        self._stream.__enter__()

    def __exit__(self, *error: object) -> None:
        self._stream.__exit__(None, None, None)
        if self._earlier != self._ordinal:
            runtime.setDevice(self._earlier)


class Cuda(Gpu):
    xp = cupy
    runs_cuda = True

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.name, self._ordinal = f"gpu:{ordinal}", ordinal
        self.is_alive = lambda finalizing=sys.is_finalizing: not finalizing()  # type: ignore[misc]
        try:
            count = runtime.getDeviceCount()
            if ordinal >= count:
                raise DeviceError(f"there is no {self.name}: this machine has {counted(count, 'GPU')}")
            with cupy.cuda.Device(ordinal) as device:
                self._compute, self._copy = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
                self._recording = RecordingStream(non_blocking=True)
                self.memory_bytes = device.mem_info[1]
                self._blocks = 16 * device.attributes["MultiProcessorCount"]
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"cannot use {self.name}: {error}", 'check nvidia-smi, or use device "cpu"') from None
        self.compute_stream, self.copy_stream = self._compute.ptr, self._copy.ptr

    def using(self, stream: Stream) -> AbstractContextManager[Any]:
        return _Using(self._ordinal, self._compute if stream == self.compute_stream else self._copy)

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self._ordinal

    def _here(self) -> AbstractContextManager[Any]:
        """An event, and the default stream's handle, belong to the GPU that is current."""
        return NO_CHANGE if runtime.getDevice() == self._ordinal else self.copying()

    def record(self, stream: Stream) -> Event:
        with self._here():
            event = cupy.cuda.Event(block=True, disable_timing=True)
            runtime.eventRecord(event.ptr, stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        with self._here():
            runtime.streamWaitEvent(stream, event.ptr)

    def finish(self, event: Event) -> None:
        event.synchronize()

    def callers_stream(self) -> tuple[Stream, object]:
        stream = cupy.cuda.get_current_stream(self._ordinal)
        return _stream(stream.ptr), stream

    def pinned(self, size: int) -> Array:
        with self.copying():
            # Not from CuPy's pinned pool, which rounds up to powers of two and never gives memory back.
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def start_upload(self, pinned: Array) -> Any:
        array = cupy.empty(pinned.shape, pinned.dtype)
        array.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self._copy)
        return array

    def upload(self, array: Array) -> Any:
        self.refuse_capture()
        with self.computing():
            uploaded = cupy.empty(array.shape, array.dtype)
            # A copy from pageable memory has read its source by the time the call returns.
            source = np.asarray(array, order="C")
            uploaded.data.copy_from_host_async(source.ctypes.data, source.nbytes, self._compute)
            return uploaded

    def download(self, array: Any) -> Any:
        self.refuse_capture()
        with self.computing():
            return array.get(stream=self._compute)

    def stream_of(self, foreign: Any) -> Stream | None:
        if isinstance(foreign, cupy.ndarray):
            return self.callers_stream()[0]
        torch = sys.modules.get("torch")
        if torch and isinstance(foreign, torch.Tensor):
            return _stream(torch.cuda.current_stream(self._ordinal).cuda_stream)
        return None

    def imported(self, foreign: Any) -> Any:
        if isinstance(foreign, cupy.ndarray):
            return foreign
        return cupy.from_dlpack(foreign.detach() if hasattr(foreign, "detach") else foreign)

    def copy_into(self, target: Any, source: Any) -> None:
        if source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            cupy.copyto(target, source)

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """In one launch, which costs the host about as much as two copies do."""
        if not 2 < len(pairs) <= _MOST_COPIES:
            for first in range(0, len(pairs), _MOST_COPIES):
                copy = self.copy_all if len(pairs) > _MOST_COPIES else super().copy_all
                copy(pairs[first : first + _MOST_COPIES])
            return
        words: list[int] = []
        for target, source in pairs:
            if source.flags.c_contiguous:
                words += target.data.ptr, source.data.ptr, source.nbytes
            else:
                self.copy_into(target, source)
        if words:
            table = np.zeros(3 * _MOST_COPIES, np.int64)
            table[: len(words)] = words
            grid = min(self._blocks // 4, max(words[2::3]) // (64 * _THREADS_PER_BLOCK) + 1), len(words) // 3
            _compile(_COPY_SOURCE, "copy_all")(grid, (_THREADS_PER_BLOCK,), (table.view(_COPIES),))

    def graph_of(self, work: Callable[[], None]) -> CudaGraph:
        with _Using(self._ordinal, self._recording):
            return CudaGraph(work, self._recording, self._compute)

    def cuda_kernel(self, source: str, name: str) -> CudaKernel:
        return _compile(source, name)

    def under_loan(self, array: Any, loan: Loan) -> Any:
        if not array.size:
            return array
        memory = _LoanedMemory(array.data.ptr, array.nbytes, None, self._ordinal)
        memory.loan = loan
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def loan_of(self, array: Any) -> Loan | None:
        memory = array.data.mem
        return memory.loan if type(memory) is _LoanedMemory else None

    def exported(self, array: Any) -> Any:
        return array.view(type=GpuBatch)

    def fuse(self, formula: Formula) -> FusedKernel:
        kernel = _compile(cuda_source(formula), "fused", OPTIONS)

        def launch(x: Array, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
            if x.size:
                blocks = min(self._blocks, -(-x.size // (_THREADS_PER_BLOCK * ELEMENTS_PER_THREAD)))
                with_rows = [item for operand in operands for item in (operand, len(operand))]
                kernel((blocks,), (_THREADS_PER_BLOCK,), (x, x.size, outputs[0].shape[1], *with_rows, *outputs))

        return launch


@functools.lru_cache(maxsize=256)
def _compile(source: str, name: str, options: tuple[str, ...] = ()) -> CudaKernel:
    kernel: CudaKernel = cupy.RawKernel(source, name, options=options)
    return kernel
