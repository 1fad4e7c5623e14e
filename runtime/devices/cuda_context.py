"""Selects a GPU for a thread without disturbing the user's CUDA state. Importing this module imports CuPy.

CUDA keeps a current context, a capture mode and (in CuPy) a current stream for each thread. A runtime call on a thread
that has no context creates one on GPU 0, which takes about 500 MB there. So every call that blobflow makes, those of
finalizers included, is inside a `Scope`.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import cupy
from cuda.bindings import driver as bindings
from cupy.cuda import driver, runtime

from blobflow.proto.errors import DeviceError

_RELAXED = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_WORKER_NAMES = ("blobflow-reader", "blobflow-samples")
_MOST_WAIT_SECONDS = 1.0


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_worker = threading.current_thread().name in _WORKER_NAMES
        self.needs_binding = self.is_worker
        # After blobflow has unbound its context, `getDevice` may still name that GPU.
        self.was_unbound = False


_state = _ThreadState()


def _result(returned: tuple[Any, Any]) -> Any:
    status, value = returned
    if status:
        raise DeviceError(f"cannot use the GPU: its driver reports {status.name}", "check nvidia-smi")
    return value


def _exchange_capture_mode(mode: Any) -> Any:
    return _result(bindings.cuThreadExchangeStreamCaptureMode(mode))


class PrimaryContext:
    """The context of a GPU that CuPy, PyTorch and every other user of the CUDA runtime share."""

    def __init__(self, ordinal: int, is_alive: Callable[[], bool]) -> None:
        self.ordinal, self.is_alive = ordinal, is_alive
        self.handle = int(_result(bindings.cuDevicePrimaryCtxRetain(_result(bindings.cuDeviceGet(ordinal)))))

    def is_current(self) -> bool:
        return not _state.was_unbound and bool(runtime.getDevice() == self.ordinal)

    def bind_thread(self) -> None:
        """Gives one of blobflow's own threads this context and the relaxed capture mode, for the rest of its life."""
        runtime.setDevice(self.ordinal)
        _exchange_capture_mode(_RELAXED)

    def run_on_new_thread(self, work: Callable[[], None]) -> None:
        """Runs `work` with this context, and waits up to a second for it.

        This is for finalizers: the garbage collector may call one on a thread that holds a lock which `work` needs.
        """
        running = threading.Lock()
        running.acquire()

        def run() -> None:
            try:
                self.bind_thread()
                work()
            finally:
                running.release()

        with contextlib.suppress(RuntimeError):  # the system has no more threads, or Python is exiting
            _thread.start_new_thread(run, ())  # `threading` takes locks of its own
            running.acquire(timeout=_MOST_WAIT_SECONDS)


class Scope:
    """Makes a GPU current, with one of its streams if given, and then restores the thread's own.

    With `relaxed`, the thread may allocate, free and wait while the user captures a graph in global mode, as
    `torch.cuda.graph` does. blobflow's worker threads are relaxed, and bound to their GPU, once and for good.
    """

    _earlier_context: int | None = None
    _earlier_mode: Any = None

    def __init__(self, context: PrimaryContext, stream: Any = None, relaxed: bool = False) -> None:
        self._context, self._stream, self._relaxed = context, stream, relaxed

    def __enter__(self) -> None:
        if _state.needs_binding:
            self._context.bind_thread()
            _state.needs_binding = False
        if not self._context.is_current():
            # Not by `setDevice`: going back to GPU 0 that way would create a context there.
            self._earlier_context = driver.ctxGetCurrent()
            driver.ctxSetCurrent(self._context.handle)
        if self._relaxed and not _state.is_worker:
            self._earlier_mode = _exchange_capture_mode(_RELAXED)
        if self._stream is not None:
            self._earlier_stream = cupy.cuda.get_current_stream(self._context.ordinal)
            self._stream.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._stream.__exit__(None, None, None)
            self._earlier_stream.use()  # CuPy goes back to the enclosing `with`, and forgets a `use()` since then
        if self._earlier_mode is not None:
            _exchange_capture_mode(self._earlier_mode)
        if (earlier := self._earlier_context) is not None:
            if earlier or self._context.ordinal:  # a thread without a context is on GPU 0 anyway
                driver.ctxSetCurrent(earlier)
            _state.was_unbound = not earlier and self._context.ordinal != 0


class Event(cupy.cuda.Event):  # type: ignore[misc]
    """An event that any thread may drop. Waiting for it leaves the core free."""

    def __init__(self, context: PrimaryContext) -> None:
        self._context = context
        super().__init__(block=True, disable_timing=True)

    def __del__(self) -> None:
        if self._context.is_alive():
            with Scope(self._context):
                super().__del__()


class PinnedMemory(cupy.cuda.PinnedMemory):  # type: ignore[misc]
    """Page-locked host memory that any thread may drop, also during the user's capture."""

    def __init__(self, context: PrimaryContext, size: int) -> None:
        self._context = context
        with Scope(context, relaxed=True):
            super().__init__(size)

    def __del__(self) -> None:
        if self._context.is_alive():
            with Scope(self._context, relaxed=True):
                super().__del__()
