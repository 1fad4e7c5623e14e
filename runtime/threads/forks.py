"""What a forked child must put right: it has none of its parent's threads, and so nobody to finish their work."""

import os
import sys
import threading
import time
from abc import ABCMeta
from collections.abc import Iterator
from functools import cached_property
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet


class Inherited(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before it has other threads."""


_IMPORT_SECONDS = 30

_libraries_locks: list[Any] = []
_held: list[Any] = []  # of those, during a fork
_forking = threading.RLock()
_locks: WeakSet[Any] = WeakSet()
_inherited: WeakSet[Inherited] = WeakSet()
_this_thread = threading.local()


def new_lock() -> "threading.RLock":
    """A lock that is free in a child. It is reentrant, since finalizers and signal handlers close things."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def tell_of_forks(inherited: Inherited) -> None:
    _inherited.add(inherited)


def hold_over_forks(*locks: Any) -> None:
    """For a library's locks, whose holders leave things half done: a fork waits for them, in this order."""
    _libraries_locks.extend(locks)


def forks_by_this_thread() -> int:
    """How often the calling thread has forked. In a child, that includes the fork that made it."""
    return getattr(_this_thread, "forks", 0)


def is_importing(frame: FrameType | None) -> bool:
    """Whether this stack is loading a module that blobflow has asked for, and so holds that module's lock."""
    importing = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if importing and module.startswith("blobflow."):
            return True
        importing, frame = importing or frame.f_code.co_name == "_find_and_load", frame.f_back
    return False


def _before() -> None:
    _forking.acquire()
    _this_thread.forks = forks_by_this_thread() + 1
    me, deadline = threading.get_ident(), time.monotonic() + _IMPORT_SECONDS
    while True:
        for lock in list(_libraries_locks):
            lock.acquire()
            _held.append(lock)
        others = [frame for thread, frame in sys._current_frames().items() if thread != me]
        # The child would wait for such a module for ever.
        if not any(map(is_importing, others)) or time.monotonic() > deadline:
            return
        _release()  # the import may need them
        time.sleep(0.01)


def _release() -> None:
    while _held:
        _held.pop().release()


def _after() -> None:
    _release()
    _forking.release()


def _property_locks() -> Iterator[Any]:
    """Up to Python 3.11, all objects of a class share one lock for each cached_property."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("blobflow.") and module]
    for kind in {kind for module in modules for kind in vars(module).values() if type(kind) in (type, ABCMeta)}:
        yield from (
            held.lock for held in vars(kind).values() if type(held) is cached_property and hasattr(held, "lock")
        )


def _in_child() -> None:
    _after()
    for lock in [*_locks, *_property_locks()]:
        if not lock._is_owned():
            lock._at_fork_reinit()
    for inherited in list(_inherited):
        inherited.after_fork()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
