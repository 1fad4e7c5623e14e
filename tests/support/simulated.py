"""A GPU made of NumPy, for finding a missing copy or wait on any machine.

Its arrays refuse to mix with host arrays. Its streams run their work as late as the waits allow, new memory is
filled with garbage, and a freed block goes straight to the next allocation on its stream, as in CuPy's pool.
A captured graph repeats its kernels on the same addresses, and keeps alive only the memory of its own pool.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import operator
import threading
import types
import weakref
from collections import defaultdict, deque

import numpy as np

from blobflow.operators.autodiff.variables import Variable
from blobflow.runtime.devices.gpu import Gpu

DEFAULT_STREAM, COMPUTE_STREAM, COPY_STREAM = 1, 100, 101
GARBAGE = 0x7B


class Block:
    """Owns memory. Arrays refer to it; queued work does not, just as a launched kernel holds no reference."""

    loan = None


class SimulatedArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, gpu, memory, block, exported=False):
        self._gpu, self.memory, self.block, self._exported = gpu, memory, block, exported

    shape = property(lambda self: self.memory.shape)
    dtype = property(lambda self: self.memory.dtype)
    ndim = property(lambda self: self.memory.ndim)
    size = property(lambda self: self.memory.size)
    nbytes = property(lambda self: self.memory.nbytes)
    itemsize = property(lambda self: self.memory.itemsize)
    strides = property(lambda self: self.memory.strides)
    flags = property(lambda self: self.memory.flags)
    data = property(lambda self: types.SimpleNamespace(ptr=self.memory.ctypes.data))
    T = property(lambda self: self.transpose())

    def __array__(self, *args, **options):
        raise TypeError("a GPU array was used as a host array")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if any(isinstance(x, Variable) for x in inputs):  # CuPy leaves a call to any type that it does not know
            return NotImplemented
        return self._gpu.launch(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function, types, inputs, options):
        return NotImplemented if Variable in types else self._gpu.launch(function, inputs, options)

    def __getattr__(self, name):
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        return lambda *inputs, **options: self._gpu.launch(getattr(np.ndarray, name), (self, *inputs), options)

    def reshape(self, *shape):
        if not self.flags.c_contiguous:
            return self._gpu.launch(np.ndarray.reshape, (self, *shape), {})
        return SimulatedArray(self._gpu, self.memory.reshape(*shape), self.block)

    def __getitem__(self, index):
        if isinstance(index, slice):  # a view: no kernel, and no stream
            return SimulatedArray(self._gpu, self.memory[index], self.block, self._exported)
        return self._gpu.launch(operator.getitem, (self, index), {})

    def __setitem__(self, index, value):
        self._gpu.launch(operator.setitem, (self, index, value), {})

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def get(self):
        """Like CuPy's: a copy on the calling thread's stream."""
        self._gpu.refuse_capture()
        self._gpu.drain(self._gpu.current)
        return self.memory.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        if self._exported and self.block.loan:
            self.block.loan.lend_to(stream or DEFAULT_STREAM)
        return self


class Namespace:
    """Stands in for the cupy module."""

    def __init__(self, gpu, module=np):
        self._gpu, self._module = gpu, module

    def __getattr__(self, name):
        member = getattr(self._module, name)
        if isinstance(member, type(np)):
            return Namespace(self._gpu, member)
        if isinstance(member, type | np.ufunc) or not callable(member):
            return member
        if name in ("asarray", "array"):  # the explicit upload
            return lambda x, *more, **options: self._gpu.launch(
                member, (x if isinstance(x, SimulatedArray) else self._gpu.upload(np.asarray(x)), *more), options
            )
        return lambda *inputs, **options: self._gpu.launch(member, inputs, options)


class SimulatedGraph:
    """While it is being captured, it is the current stream."""

    def __init__(self, gpu):
        self._gpu, self.kernels, self.pool, self.free = gpu, [], [], defaultdict(list)

    nbytes = property(lambda self: sum(map(len, self.pool)))

    def launch(self):
        assert self._gpu.current == COMPUTE_STREAM
        self._gpu.replays += 1
        for kernel in self.kernels:
            self._gpu.enqueue(COMPUTE_STREAM, kernel)


class SimulatedGpu(Gpu):
    compute_stream, copy_stream = COMPUTE_STREAM, COPY_STREAM
    memory_bytes = 1 << 32

    def __init__(self, ordinal=0):
        super().__init__()
        self.name, self.xp = f"gpu:{ordinal}", Namespace(self)
        self.is_alive = lambda: True
        self.downloads = self.uploads = self.fused_launches = self.replays = 0
        self._lock = threading.RLock()
        self._local = threading.local()
        self._queues = defaultdict(deque)
        self._queued, self._done = defaultdict(int), defaultdict(int)
        self._free = defaultdict(list)
        self._new_streams = itertools.count(1000)

    def new_stream(self):
        return next(self._new_streams)

    @property
    def current(self):
        return getattr(self._local, "stream", DEFAULT_STREAM)

    @contextlib.contextmanager
    def using(self, stream):
        earlier, self._local.stream = self.current, stream
        try:
            yield
        finally:
            self._local.stream = earlier

    def enqueue(self, stream, work):
        if isinstance(stream, SimulatedGraph):
            return stream.kernels.append(work)
        with self._lock:
            self._queues[stream].append(work)
            self._queued[stream] += 1

    def drain(self, stream, count=None):
        # Finalizers come here. In Python 3.11 one may run while a context variable is being set, and if it then
        # sets one in the same context, as `errstate` does, it frees what the first is still using.
        contextvars.copy_context().run(self._drain, stream, count)

    def _drain(self, stream, count):
        with self._lock, np.errstate(all="ignore"):
            count = self._queued[stream] if count is None else count
            while self._done[stream] < count:
                self._done[stream] += 1
                self._queues[stream].popleft()()

    def record(self, stream):
        with self._lock:
            return stream, self._queued[stream]

    def wait(self, stream, event):
        self.enqueue(stream, lambda: self.drain(*event))

    def finish(self, event):
        self.drain(*event)

    def free_idle_blocks(self, stream=None):
        """Keeps them, so that a missing wait still shows."""

    def callers_stream(self):
        return self.current, None

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            graph = self.current if isinstance(self.current, SimulatedGraph) else None
            free = graph.free[size] if graph else self._free[self.current, size]
            if not free:
                free.append(np.full(size, GARBAGE, np.uint8))
                if graph:
                    graph.pool.append(free[-1])
            raw = free.pop()
        block = Block()
        weakref.finalize(block, free.append, raw)
        return SimulatedArray(self, raw.view(dtype).reshape(shape), block)

    def launch(self, function, inputs, options):
        """Any NumPy function as a kernel. Its result is known at once, but reaches memory late."""
        if self.current == DEFAULT_STREAM:
            raise RuntimeError("a kernel was launched outside the device's streams")
        if function is np.empty:
            return self.empty(np.empty(*inputs, **options).shape, np.empty(*inputs, **options).dtype)
        arrays = []

        def unwrap(item):
            if isinstance(item, SimulatedArray):
                arrays.append(item)
                return item.memory
            if isinstance(item, np.ndarray):
                raise TypeError("a host array was used on the GPU")
            return type(item)(map(unwrap, item)) if isinstance(item, list | tuple) else item

        def wrap(result):
            if isinstance(result, list | tuple):
                return (list if isinstance(result, list) else tuple)(map(wrap, result))
            if not isinstance(result, np.ndarray | np.generic):
                return result
            for array in arrays:
                if result is array.memory or np.may_share_memory(result, array.memory):
                    targets.append(None)
                    return SimulatedArray(self, result, array.block)
            output = self.empty(result.shape, result.dtype)
            targets.append(output.memory)
            return output

        targets = []
        kernel = functools.partial(function, *unwrap(inputs), **{name: unwrap(item) for name, item in options.items()})
        with self._lock:
            if isinstance(self.current, SimulatedGraph):
                # Only for the shapes, which do not depend on the garbage that it reads.
                with np.errstate(all="ignore"):
                    outputs = wrap(kernel())
                self.enqueue(self.current, lambda: _store(kernel(), targets))
            else:
                self.drain(self.current)
                outputs = wrap(results := kernel())
                if any(target is not None for target in targets):
                    self.enqueue(self.current, lambda: _store(results, targets))
        arrays.clear()  # `unwrap` refers to itself, and would keep them until the next garbage collection
        return outputs

    def graph_of(self, work):
        graph = SimulatedGraph(self)
        with self.using(graph):
            work()
        for raw in graph.pool:  # nothing has run
            raw.fill(GARBAGE)
        return graph

    def copy_into(self, target, source):
        self.enqueue(self.current, functools.partial(np.copyto, target.memory, source.memory))

    def owns(self, value):
        return isinstance(value, SimulatedArray) and value._gpu is self

    def pinned(self, size):
        return np.full(size, GARBAGE, np.uint8)

    def start_upload(self, pinned):
        array = self.empty(pinned.shape, pinned.dtype)
        self.upload_into(array, pinned)
        return array

    def upload_into(self, array, pinned):
        # A bare address, so that queued work does not keep the buffer from being reused.
        source = np.ctypeslib.as_array(
            (np.ctypeslib.as_ctypes_type(np.uint8) * pinned.nbytes).from_address(pinned.ctypes.data)
        )
        owner = _allocation(pinned)
        target = array.memory.reshape(-1).view(np.uint8)[: pinned.nbytes]
        self.enqueue(self.current, lambda: (np.copyto(target, source), owner))

    def upload(self, array):
        self.refuse_capture()
        self.uploads += 1
        with self.computing():
            return self.launch(array.copy, (), {})

    def download(self, array):
        self.refuse_capture()
        self.downloads += 1
        with self.computing():
            return array.get()

    def stream_of(self, foreign):
        return self.current

    def imported(self, foreign):
        return foreign

    def under_loan(self, array, loan):
        block = Block()
        block.loan = loan
        return SimulatedArray(self, array.memory, block)

    def loan_of(self, array):
        return array.block.loan

    def exported(self, array):
        return SimulatedArray(self, array.memory, array.block, exported=True)

    def fuse(self, formula):
        def kernel(x, operands, outputs):
            values = []
            for name, dtype, arguments in formula.steps:
                if name == "input":
                    value = x.reshape(outputs[0].shape)
                elif name == "operand":
                    value = (matrix := operands[arguments[0]])[np.arange(len(outputs[0])) % len(matrix)]
                else:
                    function = np.asarray if name == "cast" else getattr(np, name)
                    value = function(*(values[at] for at in arguments))
                values.append(value.astype(dtype))
            for output, step in zip(outputs, formula.outputs, strict=True):
                output[...] = values[step]

        def launch(x, operands, outputs):
            self.fused_launches += 1
            arguments = x.memory, [a.memory for a in operands], [a.memory for a in outputs]
            self.enqueue(self.current, lambda: np.errstate(all="ignore")(kernel)(*arguments))

        return launch


def _arrays_in(result):
    if isinstance(result, list | tuple):
        return [array for item in result for array in _arrays_in(item)]
    return [result] if isinstance(result, np.ndarray | np.generic) else []


def _store(results, targets):
    for result, target in zip(_arrays_in(results), targets, strict=True):
        if target is not None:
            np.copyto(target, result)


def _allocation(array):
    """The array that owns the memory, found through views and memoryviews."""
    while (base := array.obj if isinstance(array, memoryview) else array.base) is not None:
        array = base
    return array
