"""CUDA graphs and their memory. Importing this module imports CuPy."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from blobflow.runtime.devices.cuda_context import PrimaryContext, Scope
from blobflow.runtime.devices.gpu import Uncapturable

_SMALLEST_BLOCK = 512


class RecordingStream(cupy.cuda.Stream):  # type: ignore[misc]
    """CuPy ends a download with `synchronize` and an upload with `record`, also inside its own functions.

    CUDA would accept the upload, and the graph would read a staging buffer that has long been reused.
    """

    def record(self, event: Any = None) -> Any:
        raise Uncapturable

    def synchronize(self) -> None:
        raise Uncapturable


class _Lease:
    def __init__(self, block: Any, free: list[Any]) -> None:
        self._block, self._free = block, free

    def __del__(self) -> None:
        self._free.append(self._block)


class _Pool:
    """Reuses blocks within one capture, and gives none back while it lives.

    CuPy's own pool would free them when memory runs short, though the graph still writes there. The blocks come
    from the stream that the graph runs on, so whoever gets them next is queued behind its last launch.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._allocate = stream, cupy.cuda.get_allocator()
        self._free: dict[int, list[Any]] = defaultdict(list)  # by the number of bits in the size
        self.nbytes = 0

    def allocate(self, size: int) -> Any:
        size = max(size, _SMALLEST_BLOCK)
        bits = size.bit_length()
        for free in (self._free[bits], self._free[bits + 1], self._free[bits + 2]):
            if (found := next((i for i in reversed(range(len(free))) if free[i][0] >= size), None)) is not None:
                block = free.pop(found)
                break
        else:
            with self._stream:
                block, free = (size, self._allocate(size)), self._free[bits]
            self.nbytes += size
        pointer = block[1]
        memory = cupy.cuda.UnownedMemory(pointer.ptr, size, _Lease(block, free), pointer.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)


class CudaGraph:
    def __init__(
        self, work: Callable[[], None], context: PrimaryContext, recording: RecordingStream, running: Any
    ) -> None:
        self._context = context
        self._graph: Any = None
        self._stream, self._pool = running, _Pool(running)
        with cupy.cuda.using_allocator(self._pool.allocate):
            # The stricter modes forbid cudaMalloc to this thread, or to the readers' threads as well.
            recording.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                work()
            except BaseException:
                with contextlib.suppress(runtime.CUDARuntimeError):
                    recording.end_capture()
                raise
            self._graph = recording.end_capture()
        self.nbytes = self._pool.nbytes

    def launch(self) -> None:
        self._graph.launch(self._stream)

    def __del__(self) -> None:
        if self._context.is_alive():
            with Scope(self._context, relaxed=True):  # destroying a graph is a CUDA call too
                self._graph = None
