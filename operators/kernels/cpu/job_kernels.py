"""Jobs: compiled tasks with their plans, shared among the cores.

A task computes one numbered item, and no result depends on which thread takes it. The caller works too, and never
waits for a helper to turn up. Helpers watch a board in memory, without the GIL, so a job reaches them within a
microsecond. After about half a millisecond without one they sleep. One caller has the board at a time, and the
others work alone, since their cores are busy as it is.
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
Task: TypeAlias = Callable[[Any, Addresses, int], None]  # takes its plan, a NamedTuple of numbers, and an item

_WORK_PER_THREAD = 1 << 18  # multiply-adds: a few microseconds, about what it costs to hand them over
_PATIENCE, _SPINS = 400, 64  # a helper looks this many times, and offers its core to others after each round of spins
_MOST_ARRAYS = 6
_DATA = object.__basicsize__  # where NumPy's ABI has an array's address. Asking Python takes a microsecond for each

# The board, in bytes. What different threads write is a pair of cache lines apart.
_OPEN, _JOB, _ARRAYS, _SHARES, _SERIAL = range(0, 40, 8)  # _OPEN holds the job's serial number, or 0
_LINE = 128
_TAKEN, _HELPING, _CURSORS = _LINE, 2 * _LINE, 3 * _LINE

_INT = numba.int64
_addresses = stack_space(8 * _MOST_ARRAYS)


def _atomic(operation: str) -> Callable[..., Any]:
    def write(lanes: Lanes, address: Any, value: Any) -> Any:
        return lanes.builder.atomic_rmw(operation, lanes.builder.inttoptr(address, I64.as_pointer()), value, "seq_cst")

    return instruction(_INT(_INT, _INT))(write)


_add, _exchange = _atomic("add"), _atomic("xchg")


@instruction(_INT(_INT))
def _watch(lanes: Lanes, address: Any) -> Any:
    return lanes.builder.load_atomic(lanes.builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)


@instruction(numba.void(numba.boolean))
def _relax(lanes: Lanes, yields: Any) -> None:
    if IS_X86:
        lanes.call("llvm.x86.sse2.pause", ir.VoidType())
    with lanes.builder.if_then(yields):
        lanes.call("sched_yield", I32)


@instruction(numba.void(_INT, _INT, _INT))
def _compute(lanes: Lanes, job: Any, arrays: Any, item: Any) -> None:
    """A job is its task's address, its number of items, and its plan."""
    builder, kind = lanes.builder, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64.as_pointer(), I64])
    task = builder.inttoptr(builder.load(builder.inttoptr(job, I64.as_pointer())), kind.as_pointer())
    pointers = [builder.inttoptr(address, I64.as_pointer()) for address in (builder.add(job, I64(16)), arrays)]
    builder.call(task, [*pointers, item])


@inlined
def _work(board: int, thread: int) -> None:
    """Its own share first, which keeps one layer's results in the core that reads them next. Then the others'."""
    job, arrays, shares = int_at(board + _JOB), int_at(board + _ARRAYS), int_at(board + _SHARES)
    for turn in range(shares):
        share = (thread + turn) % shares
        cursor, stop = board + _CURSORS + share * _LINE, (share + 1) * int_at(job + 8) // shares
        while _watch(cursor) < stop:
            item = _add(cursor, 1)
            if item < stop:
                _compute(job, arrays, item)


@jit
def _lead(board: int, shares: int, job: int, none: int, a: int, b: int, c: int, d: int, e: int, f: int) -> None:
    arrays, items = _addresses(), int_at(job + 8)
    for i, array in enumerate((a, b, c, d, e, f)):
        put_int(arrays + 8 * i, 0 if array == none else int_at(array + _DATA))
    if shares == 1 or _exchange(board + _TAKEN, 1):
        for item in range(items):
            _compute(job, arrays, item)
        return
    for share in range(shares):
        put_int(board + _CURSORS + share * _LINE, share * items // shares)
    put_int(board + _JOB, job)
    put_int(board + _ARRAYS, arrays)
    put_int(board + _SHARES, shares)
    _exchange(board + _OPEN, _add(board + _SERIAL, 1) + 1)
    _work(board, 0)
    _exchange(board + _OPEN, 0)
    spins = 0
    while _watch(board + _HELPING):
        spins += 1
        _relax(spins > _PATIENCE * _SPINS)  # by then, a helper may be waiting for this core
    _exchange(board + _TAKEN, 0)


@jit
def _help(board: int, thread: int) -> None:
    done = spins = 0
    while spins < _PATIENCE * _SPINS:
        serial = _watch(board + _OPEN)
        if serial and serial != done:
            # The leader closes the job and then counts the helpers, so either it sees this one or this one sees that.
            _add(board + _HELPING, 1)
            done = _watch(board + _OPEN)
            if done and thread < int_at(board + _SHARES):
                _work(board, thread)
                spins = 0
            _add(board + _HELPING, -1)
        spins += 1
        _relax(spins % _SPINS == 0)


def thread_count() -> int:
    cores = default_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


class KernelThreadPool:
    """The helpers. Each is started when a job first has a share for it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._memory = aligned_zeros((_CURSORS + threads * _LINE,), np.uint8)
        self.board = self._memory.ctypes.data
        self.resting: dict[int, threading.Lock | None] = dict.fromkeys(range(1, threads))  # None: not yet started

    def wake(self, shares: int) -> None:
        for thread in range(1, shares):
            with contextlib.suppress(KeyError):  # it is awake
                if alarm := self.resting.pop(thread):
                    alarm.release()
                else:
                    self._start(thread)

    def _start(self, thread: int) -> None:
        # Compiled here, since a fork while another thread holds Numba's lock would leave the child stuck.
        _help.compile((_INT, _INT))  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # no more threads: the others take its share
            start_thread(functools.partial(self._serve, thread), "blobflow-compute")

    def _serve(self, thread: int) -> None:
        alarm = threading.Lock()
        while alarm.acquire():
            _help(self.board, thread)
            self.resting[thread] = alarm


@functools.cache
def team() -> KernelThreadPool:
    return KernelThreadPool(thread_count())


os.register_at_fork(after_in_child=team.cache_clear)


@functools.cache
def _compiled(task: Task, plan: type) -> tuple[Any, np.dtype[Any]]:
    fields = [(name, np.float32 if kind is float else np.int64) for name, kind in plan.__annotations__.items()]
    record = np.dtype(fields, align=True)
    function = native(task, numba.void(numba.from_dtype(record), numba.types.CPointer(_INT), _INT))
    return function, np.dtype([("task", np.int64), ("items", np.int64), ("plan", record)], align=True)


class KernelJob:
    """Threads share it. `work` is in multiply-adds of a matrix product, or what takes as long."""

    def __init__(self, task: Task, plan: tuple[Any, ...], items: int, work: int) -> None:
        self._function, layout = _compiled(task, type(plan))
        self._memory = np.array((self._function.address, items, tuple(plan)), layout)
        self._address = self._memory.ctypes.data
        self._shares = max(1, min(items, work // _WORK_PER_THREAD))

    def __call__(self, a: Array, b: Any = None, c: Any = None, d: Any = None, e: Any = None, f: Any = None) -> None:
        """Takes contiguous arrays. The task gets their addresses, and 0 for None."""
        helpers = team()
        shares = min(self._shares, helpers.threads)
        if helpers.resting:
            helpers.wake(shares)
        _lead(helpers.board, shares, self._address, id(None), id(a), id(b), id(c), id(d), id(e), id(f))


class OneJob(Kernel):
    """A kernel whose job takes the inputs and then the outputs."""

    def __init__(self, job: KernelJob, gives: MemoryFormat, takes: MemoryFormat | None = None) -> None:
        self._job, self.gives, self.takes = job, gives, takes or gives

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._job(*inputs, *outputs)
