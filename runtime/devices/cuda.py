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
from blobflow.runtime.devices.cuda_context import Event, PinnedMemory, PrimaryContext, Scope
from blobflow.runtime.devices.cuda_graphs import CudaGraph, RecordingStream
from blobflow.runtime.devices.cuda_source import ELEMENTS_PER_THREAD, OPTIONS, cuda_source
from blobflow.runtime.devices.gpu import LEAST_FOR_NEW_LIBRARIES, CudaKernel, FusedKernel, Gpu, Loan, Stream
from blobflow.runtime.ir.formula import Formula
from blobflow.runtime.ir.values import Array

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
    context: PrimaryContext


class GpuBatch(cupy.ndarray):  # type: ignore[misc]
    """A CuPy array that notes which streams other libraries read it on."""

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        memory = self.data.mem
        if type(memory) is _LoanedMemory:
            memory.loan.lend_to(_stream(stream))
            if not memory.context.is_current():
                with Scope(memory.context):  # CuPy records an event on the current GPU
                    return super().__dlpack__(stream=stream, **options)
        return super().__dlpack__(stream=stream, **options)

    def __reduce__(self) -> Any:
        return self.view(type=cupy.ndarray).__reduce__()


def _compute_capability(ordinal: int) -> int:
    """Raises DeviceError if there is no such GPU, or if this CUDA cannot compile for it."""
    if ordinal >= (count := runtime.getDeviceCount()):
        raise DeviceError(f"there is no gpu:{ordinal}: this machine has {counted(count, 'GPU')}")
    capability = int(cupy.cuda.Device(ordinal).compute_capability)
    if capability < LEAST_FOR_NEW_LIBRARIES and runtime.runtimeGetVersion() >= 13000:
        raise DeviceError(
            f"cannot use gpu:{ordinal}: CUDA 13 has dropped V100, Pascal and older GPUs, and this one has compute "
            f"capability {capability / 10}",
            'in a new environment, install blobflow with its "gpu-cuda12" extra and "nvidia-cudnn-cu12<9.11"',
        )
    return capability


def _hint_for(error: Exception) -> str:
    if "cudaErrorInsufficientDriver" in str(error):
        return 'check nvidia-smi: a driver for CUDA 12 needs the "gpu-cuda12" extra. Or use device "cpu"'
    return 'check nvidia-smi, or use device "cpu"'


class Cuda(Gpu):
    xp = cupy
    runs_cuda = True

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.name, self._ordinal = f"gpu:{ordinal}", ordinal
        self.is_alive = lambda finalizing=sys.is_finalizing: not finalizing()  # type: ignore[misc]
        try:
            self.compute_capability = _compute_capability(ordinal)
            self._context = PrimaryContext(ordinal, lambda: self.is_alive())  # a fork replaces `is_alive`
            with Scope(self._context, relaxed=True):
                self._streams: dict[Stream, Any] = {}
                self.compute_stream, self.copy_stream = self.new_stream(), self.new_stream()
                self._compute, self._copy = self._streams.values()
                self._recording = RecordingStream(non_blocking=True)
                self.memory_bytes = runtime.memGetInfo()[1]
                self._blocks = 16 * cupy.cuda.Device(ordinal).attributes["MultiProcessorCount"]
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"cannot use {self.name}: {error}", _hint_for(error)) from None

    def new_stream(self) -> Stream:
        with Scope(self._context):
            stream = cupy.cuda.Stream(non_blocking=True)
        self._streams[stream.ptr] = stream
        return int(stream.ptr)

    def using(self, stream: Stream) -> AbstractContextManager[Any]:
        if stream == self.compute_stream:
            return Scope(self._context, self._compute)
        return Scope(self._context, self._streams[stream], relaxed=True)

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self._ordinal

    def record(self, stream: Stream) -> Event:
        with Scope(self._context):  # an event, and the default stream's handle, belong to the GPU that is current
            event = Event(self._context)
            runtime.eventRecord(event.ptr, stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        with Scope(self._context):
            runtime.streamWaitEvent(stream, event.ptr)

    def finish(self, event: Event) -> None:
        with Scope(self._context, relaxed=True):
            event.synchronize()

    def is_capturing(self, stream: Stream) -> bool:
        if stream in (_LEGACY_STREAM, self.compute_stream, self.copy_stream):
            return False
        with Scope(self._context):
            return bool(runtime.streamIsCapturing(stream))

    def free_idle_blocks(self, stream: Stream | None = None) -> None:
        def free() -> None:
            # CuPy's pool keeps each stream's blocks apart, so this leaves the user's own alone.
            for handle in list(self._streams) if stream is None else [stream]:
                cupy.get_default_memory_pool().free_all_blocks(self._streams[handle])

        self._context.run_on_new_thread(free)

    def callers_stream(self) -> tuple[Stream, object]:
        stream = cupy.cuda.get_current_stream(self._ordinal)
        return _stream(stream.ptr), stream

    def pinned(self, size: int) -> Array:
        self.refuse_inherited()
        # Not from CuPy's pinned pool, which rounds up to powers of two and never gives memory back.
        memory = cupy.cuda.PinnedMemoryPointer(PinnedMemory(self._context, size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def start_upload(self, pinned: Array) -> Any:
        array = cupy.empty(pinned.shape, pinned.dtype)
        array.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self._copy)
        return array

    def upload_into(self, target: Any, pinned: Array) -> None:
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, cupy.cuda.get_current_stream())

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
        """A launch makes up to `_MOST_COPIES` copies, and costs the host about as much as two single copies do."""
        for first in range(0, len(pairs), _MOST_COPIES):
            group = pairs[first : first + _MOST_COPIES]
            if len(group) > 2:
                self._copy_in_one_launch(group)
            else:
                super().copy_all(group)

    def _copy_in_one_launch(self, pairs: Sequence[tuple[Any, Any]]) -> None:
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
        with Scope(self._context, self._recording):
            return CudaGraph(work, self._context, self._recording, self._compute)

    def cuda_kernel(self, source: str, name: str) -> CudaKernel:
        return _compile(source, name)

    def under_loan(self, array: Any, loan: Loan) -> Any:
        if not array.size:
            return array
        memory = _LoanedMemory(array.data.ptr, array.nbytes, None, self._ordinal)
        memory.loan, memory.context = loan, self._context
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
