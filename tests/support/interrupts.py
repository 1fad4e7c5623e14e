"""Ctrl-C, at a chosen place or at random moments."""

import contextlib
import dis
import functools
import gc
import os
import signal
import sys
import threading
import time

from blobflow.runtime.threads.waiting import Condition

# How often each random scenario is played. docs/reliability.md has the command for a long run.
ROUNDS = int(os.environ.get("BLOBFLOW_ROUNDS", 6))

_CALLS = {dis.opmap[name] for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") if name in dis.opmap}


@functools.cache
def _instructions(code):
    """For each offset: its operation, and where an exception raised there goes."""
    handlers = dis.Bytecode(code).exception_entries
    return {
        i.offset: (i.opcode, next((h.target for h in handlers if h.start <= i.offset < h.end), None))
        for i in dis.get_instructions(code)
    }


def _is_finalizer(frame):
    """Python prints and drops what is raised there."""
    while frame and frame.f_code.co_name not in _HOOKS and not frame.f_code.co_filename.endswith(_WEAK):
        frame = frame.f_back
    return bool(frame)


_HOOKS = ("__del__", "gc_callback")  # the second is Hypothesis's
_WEAK = ("weakref.py", "_weakrefset.py", "simulated.py")


def interrupted_at(place, call, handler=lambda: None):
    """Raises KeyboardInterrupt at this one of the places in `call` where CPython can. Says if it came to that.

    They are the start of a function, the jump back of a loop, and the return of any call but a direct one to Python.
    `handler` runs there first, as a program's own signal handler would.
    """
    left, me, calling = place, sys._getframe(), {}

    def arrive(frame):
        nonlocal left
        left -= 1
        if left < 0 and not _is_finalizer(frame):
            sys.settrace(None), sys.setprofile(None)
            handler()
            raise KeyboardInterrupt

    def on_builtin(frame, event, _):
        if event == "c_return" and frame is not me:
            calling.pop(id(frame), None)
            arrive(frame)

    def on_call(frame, *_):
        caller = id(frame.f_back)
        if frame.f_code.co_name != "__init__" and calling.get(caller, (None,))[0] != dis.opmap["CALL_FUNCTION_EX"]:
            calling.pop(caller, None)
        calling.pop(id(frame), None)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        arrive(frame)
        return on_instruction

    def on_instruction(frame, event, _):
        earlier = calling.pop(id(frame), None)
        if event == "opcode":
            operation, target = now = _instructions(frame.f_code)[frame.f_lasti]
            if (earlier and earlier[1] == target) or operation in _JUMPS_BACK:
                arrive(frame)
            if operation in _CALLS:
                calling[id(frame)] = now
        return on_instruction

    # No collection may start meanwhile. Numba's dispatcher allocates between finding a profile function and calling it,
    # so it calls a null pointer if code that the collector runs there has come to `arrive`.
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(0)
        sys.setprofile(on_builtin), sys.settrace(on_call)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None), sys.setprofile(None)
        gc.set_threshold(*thresholds)
    return False


_JUMPS_BACK = {number for name, number in dis.opmap.items() if "JUMP_BACKWARD" in name and "NO_INTERRUPT" not in name}


class Storm:
    """Real SIGINTs at random moments. At most one interrupts each `attempt`, and none anything else."""

    def __init__(self, rng):
        self.count, self._armed, self._over = 0, False, False
        self._thread = threading.Thread(target=self._send, args=[rng])

    def _send(self, rng):
        while not self._over:
            time.sleep(rng.uniform(0, 1e-3))
            os.kill(os.getpid(), signal.SIGINT)

    def _handle(self, number, frame):
        if self._armed and time.monotonic() >= self._calm_until and not _is_finalizer(frame):
            self._armed = False
            self.count += 1
            raise KeyboardInterrupt

    def attempt(self, call, calm=0):
        """Whether the call returned. It is left alone for the first `calm` seconds."""
        self._calm_until = time.monotonic() + calm
        try:
            self._armed = True
            call()
            self._armed = False
        except KeyboardInterrupt:
            return False
        finally:
            self._armed = False
        return True

    @contextlib.contextmanager
    def raging(self):
        usual, interval = signal.signal(signal.SIGINT, self._handle), sys.getswitchinterval()
        sys.setswitchinterval(1e-5)  # so that threads, too, meet each other in more places
        self._thread.start()
        try:
            yield self
        finally:
            self._over = True
            self._thread.join()
            signal.signal(signal.SIGINT, usual)
            sys.setswitchinterval(interval)


@contextlib.contextmanager
def once_blocked(action):
    """Calls `action` on another thread once this one waits on a queue or a plan, however long it takes to get there."""
    waiter, over = threading.get_ident(), threading.Event()

    def watch():
        while not over.wait(0.002):
            if sys._current_frames()[waiter].f_code is Condition.wait.__code__:
                return action()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
