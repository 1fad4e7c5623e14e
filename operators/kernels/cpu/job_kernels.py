"""Parallel loops for compiled kernels, and the thread pool that runs them.

A job calls a compiled task once for each work item, as `task(plan, array addresses, item)`. The plan is a NamedTuple
of sizes and strides. No result depends on which thread takes an item.

The calling thread works too, and never waits for a worker to start. Workers spin on a work queue in shared memory,
without the GIL, so a job reaches them within a microsecond. They sleep after about half a millisecond without one. One
caller owns the queue at a time; others run their jobs alone, since the cores are busy anyway.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir

from blobflow.operators.kernels.cpu.layout import aligned_zeros
from blobflow.operators.kernels.cpu.vector_kernels import (
    I32,
    I64,
    IS_X86,
    Lanes,
    instruction,
    int_at,
    put_int,
    stack_space,
)
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import inlined, jit, native
from blobflow.runtime.op.tuning import Kernel, MemoryFormat
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.transforms.sample_context import default_threads

Addresses: TypeAlias = Sequence[int]  # of the arrays that a job was called with
KernelTask: TypeAlias = Callable[[Any, Addresses, int], None]

_WORK_PER_THREAD = 1 << 18  # multiply-adds: a few microseconds, about the cost of handing work to a thread
_SPIN_ROUNDS, _SPINS = 400, 64  # an idle worker spins this many rounds of this length, and yields after each
_MAX_ARRAYS = 6
_DATA = object.__basicsize__  # the offset of an ndarray's data pointer; `.ctypes.data` takes a microsecond

# The work queue's fields, as byte offsets. Those that different threads write are 128 bytes apart, against false
# sharing. The items are cut into one share for each thread, and each share has a cursor.
_OPEN, _JOB, _ARRAYS, _SHARES, _SERIAL = range(0, 40, 8)  # _OPEN holds the job's serial number, or 0
_LINE = 128
_TAKEN, _ACTIVE_WORKERS, _CURSORS = _LINE, 2 * _LINE, 3 * _LINE

_INT = numba.int64
_addresses = stack_space(8 * _MAX_ARRAYS)


def _atomic(operation: str) -> Callable[..., Any]:
    def write(lanes: Lanes, address: Any, value: Any) -> Any:
        return lanes.builder.atomic_rmw(operation, lanes.builder.inttoptr(address, I64.as_pointer()), value, "seq_cst")

    return instruction(_INT(_INT, _INT))(write)


_add, _exchange = _atomic("add"), _atomic("xchg")


@instruction(_INT(_INT))
def _atomic_load(lanes: Lanes, address: Any) -> Any:
    return lanes.builder.load_atomic(lanes.builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)


@instruction(numba.void(numba.boolean))
def _pause(lanes: Lanes, yields: Any) -> None:
    if IS_X86:
        lanes.call("llvm.x86.sse2.pause", ir.VoidType())
    with lanes.builder.if_then(yields):
        lanes.call("sched_yield", I32)


@instruction(numba.void(_INT, _INT, _INT))
def _compute(lanes: Lanes, job: Any, arrays: Any, item: Any) -> None:
    """Calls the job's task for one item. In memory, a job is its task's address, its item count and its plan."""
    builder, kind = lanes.builder, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64.as_pointer(), I64])
    task = builder.inttoptr(builder.load(builder.inttoptr(job, I64.as_pointer())), kind.as_pointer())
    pointers = [builder.inttoptr(address, I64.as_pointer()) for address in (builder.add(job, I64(16)), arrays)]
    builder.call(task, [*pointers, item])


@inlined
def _work(queue: int, thread: int) -> None:
    """Computes this thread's share of the items, then steals from the others' shares.

    Fixed shares keep one layer's results in the cache of the core that reads them next.
    """
    job, arrays, shares = int_at(queue + _JOB), int_at(queue + _ARRAYS), int_at(queue + _SHARES)
    for turn in range(shares):
        share = (thread + turn) % shares
        cursor, stop = queue + _CURSORS + share * _LINE, (share + 1) * int_at(job + 8) // shares
        while _atomic_load(cursor) < stop:
            item = _add(cursor, 1)
            if item < stop:
                _compute(job, arrays, item)


@jit
def _run_job(queue: int, shares: int, job: int, none: int, a: int, b: int, c: int, d: int, e: int, f: int) -> None:
    """Runs a job on the calling thread: publishes it, works on it, and waits for the workers that joined.

    `a` to `f` are the ids of arrays, and `none` is `id(None)`.
    """
    arrays, items = _addresses(), int_at(job + 8)
    for i, array in enumerate((a, b, c, d, e, f)):
        put_int(arrays + 8 * i, 0 if array == none else int_at(array + _DATA))
    if shares == 1 or _exchange(queue + _TAKEN, 1):
        for item in range(items):
            _compute(job, arrays, item)
        return
    for share in range(shares):
        put_int(queue + _CURSORS + share * _LINE, share * items // shares)
    put_int(queue + _JOB, job)
    put_int(queue + _ARRAYS, arrays)
    put_int(queue + _SHARES, shares)
    _exchange(queue + _OPEN, _add(queue + _SERIAL, 1) + 1)
    _work(queue, 0)
    _exchange(queue + _OPEN, 0)
    spins = 0
    while _atomic_load(queue + _ACTIVE_WORKERS):
        spins += 1
        _pause(spins > _SPIN_ROUNDS * _SPINS)  # by then, a worker may be waiting for this core
    _exchange(queue + _TAKEN, 0)


@jit
def _worker_loop(queue: int, thread: int) -> None:
    """A worker's loop: joins each published job, and returns once it has been idle for a while."""
    done = spins = 0
    while spins < _SPIN_ROUNDS * _SPINS:
        serial = _atomic_load(queue + _OPEN)
        if serial and serial != done:
            # The caller closes the job and then counts the workers. This worker registers and then checks that the job
            # is open. So either the caller waits for it, or it sees the job closed.
            _add(queue + _ACTIVE_WORKERS, 1)
            done = _atomic_load(queue + _OPEN)
            if done and thread < int_at(queue + _SHARES):
                _work(queue, thread)
                spins = 0
            _add(queue + _ACTIVE_WORKERS, -1)
        spins += 1
        _pause(spins % _SPINS == 0)


def thread_count() -> int:
    """Returns the number of usable cores, capped by OMP_NUM_THREADS."""
    cores = default_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


class KernelThreadPool:
    """The workers and their work queue. A worker's thread starts when a job first has a share for it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._memory = aligned_zeros((_CURSORS + threads * _LINE,), np.uint8)
        self.queue = self._memory.ctypes.data
        # The sleeping workers, each with the lock that wakes it, or None if its thread has not started.
        self.sleeping: dict[int, threading.Lock | None] = dict.fromkeys(range(1, threads))

    def wake(self, shares: int) -> None:
        for thread in range(1, shares):
            with contextlib.suppress(KeyError):  # it is awake
                if alarm := self.sleeping.pop(thread):
                    alarm.release()
                else:
                    self._start(thread)

    def _start(self, thread: int) -> None:
        # Compiled here, since a fork while another thread holds Numba's lock would leave the child stuck.
        _worker_loop.compile((_INT, _INT))  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # no thread can be started, so the others take its share
            start_thread(functools.partial(self._serve, thread), "blobflow-compute")

    def _serve(self, thread: int) -> None:
        alarm = threading.Lock()
        while alarm.acquire():
            _worker_loop(self.queue, thread)
            self.sleeping[thread] = alarm


@functools.cache
def thread_pool() -> KernelThreadPool:
    return KernelThreadPool(thread_count())


os.register_at_fork(after_in_child=thread_pool.cache_clear)


@functools.cache
def _compiled(task: KernelTask, plan: type) -> tuple[Any, np.dtype[Any]]:
    fields = [(name, np.float32 if kind is float else np.int64) for name, kind in plan.__annotations__.items()]
    record = np.dtype(fields, align=True)
    function = native(task, numba.void(numba.from_dtype(record), numba.types.CPointer(_INT), _INT))
    return function, np.dtype([("task", np.int64), ("items", np.int64), ("plan", record)], align=True)


class KernelJob:
    """A task with its plan and item count, which threads may share.

    `work` estimates its cost in GEMM multiply-adds, and decides how many threads it gets.
    """

    def __init__(self, task: KernelTask, plan: tuple[Any, ...], items: int, work: int) -> None:
        self._function, layout = _compiled(task, type(plan))
        self._memory = np.array((self._function.address, items, tuple(plan)), layout)
        self._address = self._memory.ctypes.data
        self._shares = max(1, min(items, work // _WORK_PER_THREAD))

    def __call__(self, a: Array, b: Any = None, c: Any = None, d: Any = None, e: Any = None, f: Any = None) -> None:
        """Runs the job on contiguous arrays. The task gets their addresses, and 0 for None."""
        pool = thread_pool()
        shares = min(self._shares, pool.threads)
        if pool.sleeping:
            pool.wake(shares)
        _run_job(pool.queue, shares, self._address, id(None), id(a), id(b), id(c), id(d), id(e), id(f))


class OneJob(Kernel):
    """A kernel that is a single job, which is called with the inputs and then the outputs."""

    def __init__(self, job: KernelJob, gives: MemoryFormat, takes: MemoryFormat | None = None) -> None:
        self._job, self.gives, self.takes = job, gives, takes or gives

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._job(*inputs, *outputs)
