"""Stand-ins for CuPy and the CUDA driver, so that the real `runtime/devices/cuda.py` runs on any machine.

They model contexts, each thread's device, stream and capture mode, and memory pools, and they count allocations.
Work runs at once, on NumPy memory: to find a missing wait, use the simulated GPU. Use the `driver` fixture.
"""

import contextlib
import ctypes
import itertools
import math
import operator
import sys
import threading
import types
from collections import Counter, defaultdict

import numpy as np

from blobflow.runtime import devices
from support import emulated

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
GPUS = 2
_CONTEXT = 1000  # the handle of GPU 0's primary context


class CUDARuntimeError(RuntimeError):
    pass


class _ThreadState(threading.local):
    def __init__(self):
        self.bound = None  # the GPU whose context is current
        self.last_set = 0  # what CuPy's runtime falls back on when none is
        self.capture_mode, self.allocator = GLOBAL, None
        self.streams, self.with_stacks = [Stream.null] * GPUS, [[Stream.null] for _ in range(GPUS)]


class Driver:
    """The state of one process. `bytes`, `peak` and `allocations` are counted under "device" and "pinned"."""

    def __init__(self):
        self.thread, self.lock, self.pool = _ThreadState(), threading.RLock(), MemoryPool(self)
        self.memory_bytes, self.compute_capability, self.version = 8 << 30, "90", 13000
        self.contexts = set()  # the GPUs that have one
        self.bytes, self.peak, self.allocations = Counter(), Counter(), Counter()
        self.waits = 0  # of the host, for an event or a stream
        self.launches = []  # the name and grid of each raw kernel
        self.kernels = {"copy_all": _copy_all}  # Python functions to run in the place of raw kernels
        self.capturing = {}  # the mode of each stream that is being captured
        self.violations = []  # the calls that have broken a capture

    def get_device(self):
        return self.thread.last_set if self.thread.bound is None else self.thread.bound

    def set_device(self, ordinal):
        self.thread.bound = self.thread.last_set = ordinal
        self.contexts.add(ordinal)

    def call(self, name, unsafe=False):
        """A runtime call, which gives a thread a context if it has none. Returns the GPU that it acts on."""
        if self.thread.bound is None:
            self.set_device(self.get_device())
        self.waits += name.endswith("Synchronize")
        if unsafe and self.thread.capture_mode == GLOBAL and GLOBAL in self.capturing.values():
            self.violations.append(name)
            raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {name}")
        return self.thread.bound

    def count(self, kind, size):
        with self.lock:
            self.bytes[kind] += size
            self.allocations[kind] += size > 0
            self.peak[kind] = max(self.peak[kind], self.bytes[kind])

    def memory_info(self):
        self.call("cudaMemGetInfo")
        return self.memory_bytes - self.bytes["device"], self.memory_bytes

    def is_capturing(self, stream):
        self.call("cudaStreamIsCapturing")
        return stream in self.capturing

    def current_stream(self, device_id=-1):
        return self.thread.streams[self.get_device() if device_id == -1 else device_id]

    @contextlib.contextmanager
    def global_capture(self, stream=None):
        """What `torch.cuda.graph` does."""
        stream = stream or Stream(non_blocking=True)
        self.capturing[stream.ptr] = GLOBAL
        try:
            yield
        finally:
            del self.capturing[stream.ptr]

    def exchange_capture_mode(self, mode):
        earlier, self.thread.capture_mode = self.thread.capture_mode, mode
        return 0, earlier

    def retain_context(self, ordinal):
        self.contexts.add(ordinal)
        return 0, _CONTEXT + ordinal

    def get_context(self):
        return 0 if self.thread.bound is None else _CONTEXT + self.thread.bound

    def set_context(self, handle):
        self.thread.bound = handle - _CONTEXT if handle else None

    def record_event(self, event, stream):
        self.call("cudaEventRecord")
        if self.capturing.get(stream) == GLOBAL:  # whatever waits for the event would join the user's graph
            self.violations.append("cudaEventRecord")

    @contextlib.contextmanager
    def using_allocator(self, allocator):
        earlier, self.thread.allocator = self.thread.allocator, allocator
        try:
            yield
        finally:
            self.thread.allocator = earlier

    def allocator(self):
        return self.thread.allocator or self.pool.malloc


_driver: Driver
_handles = itertools.count(100)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_handles), _driver.call("cudaStreamCreate"))

    def use(self):
        if self.device_id not in (-1, _driver.get_device()):
            raise RuntimeError("the stream's device is not the current one")
        _driver.thread.streams[_driver.get_device()] = self
        return self

    def __enter__(self):
        _driver.thread.with_stacks[_driver.get_device()].append(self.use())
        return self

    def __exit__(self, *error):
        stack = _driver.thread.with_stacks[_driver.get_device()]
        stack.pop()
        stack[-1].use()

    def synchronize(self):
        _driver.call("cudaStreamSynchronize", unsafe=True)

    def begin_capture(self, mode):
        raise CUDARuntimeError("the stub captures no graphs")


Stream.null = Stream(null=True)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._driver, self.ptr = _driver, next(_handles)
        _driver.call("cudaEventCreate")

    def record(self, stream=None):
        self._driver.record_event(self.ptr, (stream or self._driver.current_stream()).ptr)

    def synchronize(self):
        self._driver.call("cudaEventSynchronize", unsafe=True)

    def __del__(self):
        self._driver.call("cudaEventDestroy")


class Memory:
    """From cudaMalloc. Pages that are never written cost the test nothing."""

    kind, size = "device", 0

    def __init__(self, size, flags=0):
        self._driver, self.device_id = _driver, _driver.call(f"allocating {self.kind} memory", unsafe=True)
        self.raw = np.empty(size + 256, np.uint8)
        self.ptr, self.size = self.raw.ctypes.data + -self.raw.ctypes.data % 256, size
        _driver.count(self.kind, size)

    def __del__(self):
        if self.size:
            self._driver.count(self.kind, -self.size)
            self._driver.call(f"freeing {self.kind} memory", unsafe=True)


class PinnedMemory(Memory):
    kind = "pinned"


def PinnedMemoryPointer(memory, offset):
    buffer = (ctypes.c_char * (memory.size - offset)).from_address(memory.ptr + offset)
    buffer.mem = memory
    return buffer


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class _PooledMemory(UnownedMemory):
    def __del__(self):
        block, idle = self._owner
        idle.append(block)


class MemoryPool:
    """Keeps freed blocks for the stream that allocated them, and takes the smallest that fits. It splits none."""

    def __init__(self, driver):
        self._driver, self._idle = driver, defaultdict(list)

    def malloc(self, size):
        driver, size = self._driver, -(-size // 512) * 512
        with driver.lock:
            idle = self._idle[driver.get_device(), driver.current_stream().ptr]
            fitting = [block for block in idle.copy() if size <= block.size]
            if block := min(fitting, key=operator.attrgetter("size"), default=None):
                idle.remove(block)
        block = block or Memory(size)
        return MemoryPointer(_PooledMemory(block.ptr, size, (block, idle), block.device_id), 0)

    def free_all_blocks(self, stream=None):
        with self._driver.lock:
            for (device, handle), idle in list(self._idle.items()):
                if device == self._driver.get_device() and (stream is None or stream.ptr == handle):
                    idle.clear()

    def free_bytes(self):
        return sum(block.size for idle in list(self._idle.values()) for block in idle.copy())

    def used_bytes(self):
        return self._driver.bytes["device"] - self.free_bytes()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def copy_from_host_async(self, address, size, stream=None):
        _driver.call("cudaMemcpyAsync")
        ctypes.memmove(self.ptr, address, size)

    def copy_from_device_async(self, source, size, stream=None):
        self.copy_from_host_async(source.ptr, size)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    """`host` is a NumPy view of its memory."""

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        self.data = memptr or _driver.allocator()(math.prod(shape) * np.dtype(dtype).itemsize)
        memory = self.data.mem
        raw = (ctypes.c_char * memory.size).from_address(memory.ptr)
        self.host = np.ndarray(shape, dtype, raw, self.data.ptr - memory.ptr, strides)

    def __getattr__(self, name):
        if name.startswith("_") or name == "host":
            raise AttributeError(name)
        if callable(member := getattr(np.ndarray, name)):
            return lambda *inputs, **options: _run(member, (self, *inputs), options)
        return _run(getattr, (self, name), {})

    def __array__(self, *arguments, **options):
        raise TypeError("a GPU array was used as a host array")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _run(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function, types, inputs, options):
        return _run(function, inputs, options)

    def __getitem__(self, index):
        return _run(operator.getitem, (self, index), {})

    def __setitem__(self, index, value):
        _run(operator.setitem, (self, index, value), {})

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.get())

    def view(self, dtype=None, type=None):
        host = self.host.view(dtype or self.host.dtype)
        return (type or ndarray)(host.shape, host.dtype, self.data, host.strides)

    def get(self, stream=None):
        _driver.set_device(_driver.get_device())  # CuPy selects the array's GPU, and then the earlier one again
        (stream or _driver.current_stream()).synchronize()
        return self.host.copy()

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, **options):
        Event().record()  # CuPy makes the consumer's stream wait for the current one
        return self


def _run(function, inputs, options):
    """Any NumPy function as a kernel or a view."""
    arrays = []

    def unwrap(item):
        if isinstance(item, ndarray):
            arrays.append(item)
            return item.host
        return type(item)(map(unwrap, item)) if type(item) in (list, tuple) else item

    try:
        return _wrap(function(*unwrap(inputs), **{name: unwrap(item) for name, item in options.items()}), arrays)
    finally:
        arrays.clear()  # `unwrap` refers to itself, and would keep them until the next garbage collection


def _wrap(result, inputs):
    if type(result) in (list, tuple):
        return type(result)(_wrap(item, inputs) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for array in inputs:
        if np.may_share_memory(result, array.host):
            pointer = MemoryPointer(array.data.mem, result.ctypes.data - array.data.mem.ptr)
            return type(array)(result.shape, result.dtype, pointer, result.strides)
    output = ndarray(result.shape, result.dtype)
    output.host[...] = result
    return output


def RawKernel(source, name, options=()):
    def launch(grid, block, arguments):
        if _driver.thread.bound is None:  # a driver call, which binds no context by itself
            raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT")
        _driver.launches.append((name, grid))
        if name in _driver.kernels:
            return _driver.kernels[name](*arguments)
        getattr(emulated._compiled(source), name)(*map(_argument, arguments))

    return launch


def _argument(value):
    if isinstance(value, ndarray):
        return ctypes.c_void_p(value.data.ptr)
    return ctypes.c_longlong(value) if isinstance(value, int) else emulated._argument(value)


def _copy_all(table):
    for target, source, size in table.view(np.int64).reshape(-1, 3).tolist():
        ctypes.memmove(target, source, size)


def _numpy_member(name):
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(np, name)
    if isinstance(member, type | np.ufunc) or not callable(member):
        return member
    return lambda *inputs, **options: _run(member, inputs, options)


def module(monkeypatch, name, **members):
    """Makes `import name` give a module with these members."""
    made = types.ModuleType(name)
    vars(made).update(members)
    monkeypatch.setitem(sys.modules, name, made)
    return made


def _install_libraries(monkeypatch, driver):
    runtime = module(
        monkeypatch,
        "cupy.cuda.runtime",
        CUDARuntimeError=CUDARuntimeError,
        streamCaptureModeRelaxed=RELAXED,
        getDeviceCount=lambda: GPUS,
        runtimeGetVersion=lambda: driver.version,
        getDevice=driver.get_device,
        setDevice=driver.set_device,
        memGetInfo=driver.memory_info,
        eventRecord=driver.record_event,
        streamWaitEvent=lambda stream, event: driver.call("cudaStreamWaitEvent"),
        streamIsCapturing=driver.is_capturing,
    )
    classes = Stream, Event, Memory, PinnedMemory, PinnedMemoryPointer, UnownedMemory, MemoryPointer
    cuda = module(
        monkeypatch,
        "cupy.cuda",
        **{each.__name__: each for each in classes},
        runtime=runtime,
        driver=types.SimpleNamespace(ctxGetCurrent=driver.get_context, ctxSetCurrent=driver.set_context),
        Device=lambda ordinal: types.SimpleNamespace(
            attributes={"MultiProcessorCount": 132}, compute_capability=driver.compute_capability
        ),
        get_current_stream=driver.current_stream,
        get_allocator=driver.allocator,
        using_allocator=driver.using_allocator,
    )
    module(
        monkeypatch,
        "cupy",
        cuda=cuda,
        ndarray=ndarray,
        empty=ndarray,
        RawKernel=RawKernel,
        get_default_memory_pool=lambda: driver.pool,
        __getattr__=_numpy_member,
    )
    bindings = module(
        monkeypatch,
        "cuda.bindings.driver",
        CUstreamCaptureMode=types.SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=RELAXED),
        cuThreadExchangeStreamCaptureMode=driver.exchange_capture_mode,
        cuDeviceGet=lambda ordinal: (0, ordinal),
        cuDevicePrimaryCtxRetain=driver.retain_context,
    )
    module(monkeypatch, "cuda.bindings", driver=bindings)
    for absent in ("cudnn", "nvmath.bindings.cublas", "cuda.pathfinder"):  # real ones would be given host addresses
        monkeypatch.setitem(sys.modules, absent, None)


def _unload_users_of_cupy():
    """Takes blobflow's modules that have imported CuPy out of `sys.modules`, and returns them."""
    ours = {name: loaded for name, loaded in list(sys.modules.items()) if name.startswith("blobflow.") and loaded}
    return {name: sys.modules.pop(name) for name, loaded in ours.items() if "cupy" in vars(loaded)}


@contextlib.contextmanager
def installed(monkeypatch):
    """Gives the `Driver` of a process that has two GPUs and has not used them."""
    global _driver
    _driver = Driver()
    _install_libraries(monkeypatch, _driver)
    monkeypatch.setattr(devices, "_gpus", {})
    real = _unload_users_of_cupy()
    try:
        yield _driver
    finally:
        for gpu in devices._gpus.values():  # what is collected later must not reach another test's driver
            gpu.is_alive = lambda: False
        _unload_users_of_cupy()
        sys.modules.update(real)
