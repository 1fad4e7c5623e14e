"""The native call that walks a launch list, and the one pool of threads that helps it.

The calling thread works too, and never waits for a worker to start. Workers spin on a work queue in shared memory,
without the GIL, so a task reaches them within a microsecond. They sleep after about half a millisecond without one.
Each further caller takes the place of a worker, so the threads never outnumber the cores.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from blobflow.runtime.jit.emitter import (
    INT32,
    Value,
    Variable,
    atomic,
    atomic_load,
    branches,
    call,
    call_named,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    stack_space,
    store,
    when,
    while_loop,
)
from blobflow.runtime.jit.llvm import IS_X86
from blobflow.runtime.native.tasks import ARRAY_DATA, ARRAYS, FRAME_BYTES, ITERATION, LOCAL, SAMPLE, STATUS, compiled
from blobflow.runtime.threads.forks import tell_of_forks
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.transforms.sample_context import default_threads

# What `launch` returns.
DONE, DECLINED, MISMATCH, PAUSED = range(4)

_WORK_PER_THREAD = 1 << 18  # a few microseconds, about the cost of handing work to a thread
_WORK_PER_CALL = 1 << 34  # about a tenth of a second, after which Python gets to handle Ctrl-C
_SPIN_ROUNDS, _SPINS = 400, 64  # an idle worker spins this many rounds of this length, and yields after each

# All offsets count bytes. A launch list starts with these fields. Then come the checks of its inputs, each a dtype's
# id, a rank and a shape, and then its entries.
_POOL, _TOTAL_WORK, _LOCAL_START, _LOCAL_BYTES, _CHECKS, _FIRST, _END = range(0, 56, 8)
HEADER_WORDS = 7
# An entry starts with these, and goes on with its kernel's words. The last three are a Job's band.
_FUNCTION, _ITEMS, _WORK, _LENGTH, _BAND_START, _BAND_STEP, _BAND_COUNT, _WORDS = range(0, 64, 8)
_HEADS = _BAND_COUNT  # of a Loop, which has no band
ENTRY_WORDS = 7
# A launch's first argument is its list, and the second its arena, which starts with the state of a paused launch.
LIST_SLOT, ARENA_SLOT, FIRST_SLOT = range(3)
_STATUS, _ENTRY, _ITEM, _LAST = range(0, 32, 8)  # _LAST, unless 0, is where to pause next
STATE_BYTES = 64

# The pool's fields. Those that different threads write are 128 bytes apart, against false sharing. The items are cut
# into one share for each thread, and each thread has a line with its share's cursor, and one to sleep on.
_LINE = 128
_OPEN, _TASK, _FRAME, _SHARES, _FROM, _COUNT, _SERIAL = range(0, 56, 8)  # _OPEN holds a serial number, or 0
_TAKEN, _HELPING, _CALLERS = _LINE, 2 * _LINE, 3 * _LINE
_THREADS, _LEAST_SHARE, _DISPATCH, _ARRAY_TYPE, _PYTHON = range(4 * _LINE, 4 * _LINE + 40, 8)
_CURSORS, _ASLEEP, _ALARM, _PER_THREAD = 5 * _LINE, 6 * _LINE, 6 * _LINE + 8, 2 * _LINE
_PYTHON_FUNCTIONS = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLong"),
    *("PyThread_acquire_lock", "PyThread_release_lock"),
)
# The frame of a launch has these fields after those that kernels read.
_FRAME_POOL, _FRAME_LOCAL_BYTES, _WHOLE_FRAME = range(FRAME_BYTES, FRAME_BYTES + 24, 8)
# An ndarray's fields, which are part of NumPy's stable binary interface.
_TYPE, (_RANK, _SHAPE, _, _, _DTYPE, _FLAGS) = ARRAY_DATA - 8, range(ARRAY_DATA + 8, ARRAY_DATA + 56, 8)


def _python(pool: Value, name: str, *arguments: Value | int) -> Value:
    return call(load(pool + _PYTHON + 8 * _PYTHON_FUNCTIONS.index(name)), *arguments)


def _pause(yields: Value) -> None:
    if IS_X86:
        call_named("llvm.x86.sse2.pause", ir.VoidType())
    with when(yields):
        call_named("sched_yield", ir.IntType(32))


def _copied(frame: Value) -> Value:
    copy = stack_space(_WHOLE_FRAME)
    store(copy, load(frame, lanes=_WHOLE_FRAME // 8))
    return copy


def _usable_threads(pool: Value) -> Value:
    return load(pool + _THREADS) - maximum(atomic_load(pool + _CALLERS) - 1, 0)


def _work(pool: Value, frame: Value, thread: Value | int) -> None:
    """Computes this thread's share of the items, then steals from the others' shares.

    Fixed shares keep one layer's results in the cache of the core that reads them next. Every other step of a recurrent
    layer goes through a share backwards, and so begins with the weights that are still cached.
    """
    entry, shares, first, count = (load(pool + field) for field in (_TASK, _SHARES, _FROM, _COUNT))
    chunk, is_reversed = maximum(count // (8 * shares), 1), load(frame + ITERATION) & 1 != 0
    for turn in loop(0, shares):
        share = (turn + thread) % shares
        cursor, stop = pool + _CURSORS + share * _PER_THREAD, first + (share + 1) * count // shares
        with while_loop(lambda: atomic_load(cursor) < stop):  # noqa: B023 (it is emitted at once)
            item = atomic("add", cursor, chunk)
            with when(item < stop):
                end, mirror = minimum(item + chunk, stop), first + share * count // shares + stop
                items = select(is_reversed, mirror - end, item), select(is_reversed, mirror - item, end)
                call(load(entry + _FUNCTION), entry + _WORDS, frame, *items)


def _dispatch(entry: Value, frame: Value, first: Value, stop: Value) -> None:
    """Runs some items of an entry: publishes them, works on them, and waits for the workers that joined."""
    pool, count = load(frame + _FRAME_POOL), stop - first
    shares = Variable(minimum(count, load(entry + _WORK) // load(pool + _LEAST_SHARE)))
    with when(shares > 1):
        shares.set(minimum(shares, _usable_threads(pool)))
    with when(shares > 1):
        shares.set(select(atomic("xchg", pool + _TAKEN, 1) == 0, shares, 1))
    for is_shared in branches(shares > 1):
        if not is_shared:
            call(load(entry + _FUNCTION), entry + _WORDS, frame, first, stop)
            continue
        for share in loop(0, shares):
            store(pool + _CURSORS + share * _PER_THREAD, first + share * count // shares)
        for field, value in {_TASK: entry, _FRAME: frame, _SHARES: shares, _FROM: first, _COUNT: count}.items():
            store(pool + field, value)
        store(pool + _SERIAL, load(pool + _SERIAL) + 1)
        atomic("xchg", pool + _OPEN, load(pool + _SERIAL))
        for thread in loop(1, shares):
            own = pool + thread * _PER_THREAD
            with when(atomic_load(own + _ASLEEP) != 0), when(atomic("xchg", own + _ASLEEP, 0) != 0):
                _python(pool, "PyThread_release_lock", load(own + _ALARM))
        _work(pool, frame, 0)
        atomic("xchg", pool + _OPEN, 0)
        spins = Variable(0)
        with while_loop(lambda: atomic_load(pool + _HELPING) != 0):
            spins.set(spins + 1)
            _pause(spins > 16 * _SPINS)  # by then, a worker may be waiting for this core
        atomic("xchg", pool + _TAKEN, 0)


def _serve(pool: Value, thread: Value) -> None:
    """A worker's endless loop: joins each published task, and sleeps once it has been idle for a while."""
    done, spins, own = Variable(0), Variable(0), pool + thread * _PER_THREAD
    with while_loop(lambda: thread > 0):
        serial = atomic_load(pool + _OPEN)
        with when((serial != 0) & (serial != done)):
            # The caller closes the task and then counts the workers. This worker registers and then checks that the
            # task is open. So either the caller waits for it, or it sees the task closed.
            prefetch(load(pool + _FRAME))  # so that these cache misses overlap
            prefetch(own + _CURSORS)
            atomic("add", pool + _HELPING, 1)
            done.set(atomic_load(pool + _OPEN))
            with when(done != 0), when(thread < load(pool + _SHARES)):
                frame = _copied(load(pool + _FRAME))
                store(frame + LOCAL, load(frame + LOCAL) + thread * load(frame + _FRAME_LOCAL_BYTES))
                _work(pool, frame, thread)
                spins.set(0)
            atomic("add", pool + _HELPING, -1)
        spins.set(spins + 1)
        _pause(spins % _SPINS == 0)
        with when(spins % _SPINS == 0), when((spins >= _SPIN_ROUNDS * _SPINS) | (thread >= _usable_threads(pool))):
            atomic("xchg", own + _ASLEEP, 1)
            _python(pool, "PyThread_acquire_lock", load(own + _ALARM), 1)
            spins.set(0)


def _iterate(words: Value, frame: Value, first: Value, stop: Value, is_parallel: bool) -> None:
    """The kernel of a Loop. Its words are the entries of its jobs. A sequential loop shares each among the threads."""
    inner, end = _copied(frame), words - _WORDS + load(words - _WORDS + _LENGTH)
    for iteration in loop(first, stop):
        store(inner + ITERATION, iteration)
        store(inner + SAMPLE, iteration // load(words - _WORDS + _HEADS))
        entry = Variable(words)
        with while_loop(lambda: entry < end):  # noqa: B023
            if is_parallel:
                start = load(entry + _BAND_START) + iteration * load(entry + _BAND_STEP)
                items = maximum(start, 0), minimum(start + load(entry + _BAND_COUNT), load(entry + _ITEMS))
                call(load(entry + _FUNCTION), entry + _WORDS, inner, *items)
            else:
                call(load(load(frame + _FRAME_POOL) + _DISPATCH), entry, inner, 0, load(entry + _ITEMS))
            entry.set(entry + load(entry + _LENGTH))


@functools.cache
def loop_address(is_parallel: bool) -> int:
    return compiled(_iterate, 4, functools.partial(_iterate, is_parallel=is_parallel), is_parallel)


def _inputs_match(pool: Value, words: Value, arrays: Value) -> Value:
    """Whether each input is a contiguous ndarray of the dtype and shape that the list was made for."""
    matches, check = Variable(pool == pool), Variable(words + 8 * HEADER_WORDS)
    for slot in loop(FIRST_SLOT, load(words + _CHECKS) + FIRST_SLOT):
        array, rank = load(arrays + 8 * slot), load(check + 8)
        matches.set(matches & (load(array + _TYPE) == load(pool + _ARRAY_TYPE)))
        with when(matches):
            is_contiguous = load(array + _FLAGS, INT32) & 1 != 0
            has_rank = load(array + _RANK, INT32).astype(np.int64) == rank
            matches.set(is_contiguous & has_rank & (load(array + _DTYPE) == load(check)))
        for axis in loop(0, select(matches, rank, 0)):
            matches.set(matches & (load(load(array + _SHAPE) + 8 * axis) == load(check + 16 + 8 * axis)))
        check.set(check + 16 + 8 * rank)
    return matches


def _walk(pool: Value, words: Value, state: Value, frame: Value) -> Value:
    """Runs entries from where `state` says, until the end, a kernel declines, or it is time to pause."""
    position, item = Variable(maximum(load(state + _ENTRY), load(words + _FIRST))), Variable(load(state + _ITEM))
    end = select(load(state + _LAST) != 0, load(state + _LAST), load(words + _END))
    budget = Variable(_WORK_PER_CALL)
    with while_loop(lambda: (position < end) & (budget > 0) & (load(state + _STATUS) == 0)):
        entry = words + position
        items, work = load(entry + _ITEMS), load(entry + _WORK)  # the work of a sequential loop is negative
        cost, stop = maximum(work, -work), Variable(items)
        with when(cost > _WORK_PER_CALL):
            cost_of_item = cost // items + 1
            stop.set(minimum(item + _WORK_PER_CALL // cost_of_item + load(pool + _THREADS), items))
        for is_sequential in branches(work < 0):
            function = load(entry + _FUNCTION) if is_sequential else load(pool + _DISPATCH)
            call(function, entry + _WORDS if is_sequential else entry, frame, item, stop)
        budget.set(budget - cost)
        position.set(position + select(stop == items, load(entry + _LENGTH), 0))
        item.set(select(stop == items, 0, stop))
    outcome = select(load(state + _STATUS) != 0, DECLINED, select(position < load(words + _END), PAUSED, DONE))
    store(state + _STATUS, 0)
    store(state + _ENTRY, select(outcome == PAUSED, position, 0))
    store(state + _ITEM, select(outcome == PAUSED, item, 0))
    return outcome


def _launch(module: Value, arrays: Value, count: Value) -> Value:
    """The Python function `launch(list, arena, *inputs, *others)`, in CPython's METH_FASTCALL convention."""
    words, state = (load(load(arrays + 8 * slot) + ARRAY_DATA) for slot in (LIST_SLOT, ARENA_SLOT))
    pool, frame, outcome = load(words + _POOL), stack_space(_WHOLE_FRAME), Variable(MISMATCH)
    fields = {ARRAYS: arrays, LOCAL: state + load(words + _LOCAL_START), STATUS: state + _STATUS}
    for field, value in (
        fields | {ITERATION: 0, SAMPLE: 0, _FRAME_POOL: pool, _FRAME_LOCAL_BYTES: load(words + _LOCAL_BYTES)}
    ).items():
        store(frame + field, value)  # type: ignore[arg-type]
    with when(_inputs_match(pool, words, arrays)):
        # Getting the GIL back from another thread would take longer than a short list.
        is_long, thread_state = load(words + _TOTAL_WORK) >= load(pool + _LEAST_SHARE), Variable(0)
        with when(is_long):
            thread_state.set(_python(pool, "PyEval_SaveThread"))
            atomic("add", pool + _CALLERS, 1)
        outcome.set(_walk(pool, words, state, frame))
        with when(is_long):
            atomic("add", pool + _CALLERS, -1)
            _python(pool, "PyEval_RestoreThread", thread_state)
    return _python(pool, "PyLong_FromLong", outcome)


def pause_at(arena: Any, position: int) -> int:
    """Has launches on this arena pause before the entry at this word of their list; 0 lets them run to the end.

    Returns the word at which the paused launch will go on.
    """
    state = arena[:STATE_BYTES].view(np.int64)
    state[_LAST // 8] = 8 * position
    return int(state[_ENTRY // 8]) // 8


def thread_count() -> int:
    """Returns the number of usable cores, capped by OMP_NUM_THREADS."""
    cores = default_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _immortal(size: int) -> Any:
    """Zeroed int64 words that are never freed, since workers still read them while the interpreter exits."""
    address = _c_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(1, size + _LINE)
    return np.ctypeslib.as_array((ctypes.c_int64 * (size // 8)).from_address(address + -address % _LINE))


class KernelThreadPool:
    """The workers, their work queue, and `launch`. A worker starts when a list first has a share for it."""

    def __init__(self, threads: int, work_per_thread: int = _WORK_PER_THREAD) -> None:
        self.threads, self.work_per_thread, self.started = threads, work_per_thread, 1
        self._words = words = _immortal(_CURSORS + threads * _PER_THREAD)
        self.address: int = words.ctypes.data
        functions = (ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _PYTHON_FUNCTIONS)
        constants = threads, work_per_thread, compiled(_dispatch, 4, _dispatch), id(np.ndarray), *functions
        words[_THREADS // 8 :][: len(constants)] = constants
        definition, name = _immortal(48), b"launch"  # a PyMethodDef, and then its name
        definition[:5] = definition.ctypes.data + 32, compiled(_launch, 3, _launch), 0x80, 0, 0
        definition[4:].view(np.uint8)[: len(name)] = list(name)
        new_function = _c_function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_size_t] * 3)
        self.launch: Callable[..., int] = new_function(definition.ctypes.data, 0, 0)
        self._claims: dict[int, object] = {}
        tell_of_forks(self)

    def start(self, threads: int) -> None:
        """Starts workers until there are this many threads, the caller included."""
        serve = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compiled(_serve, 2, _serve))
        for thread in range(self.started, threads):
            with contextlib.suppress(RuntimeError):  # no thread can be started, so the others take its share
                start_thread(functools.partial(self._serve, serve, thread), "blobflow-compute")
            self.started = thread + 1

    def _serve(self, serve: Callable[[int, int], None], thread: int) -> None:
        me = threading.current_thread()
        if self._claims.setdefault(thread, me) is me:  # two callers may have started this worker
            alarm = _c_function("PyThread_allocate_lock", ctypes.c_size_t)()
            _c_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(alarm, 0)
            self._words[(_ALARM + thread * _PER_THREAD) // 8] = alarm
            serve(self.address, thread)

    def after_fork(self) -> None:
        self._words[: _THREADS // 8] = self._words[_CURSORS // 8 :] = 0
        self.started, self._claims = 1, {}


_pools: dict[None, KernelThreadPool] = {}


def thread_pool() -> KernelThreadPool:
    return _pools.get(None) or _pools.setdefault(None, KernelThreadPool(thread_count()))
