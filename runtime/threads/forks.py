"""Keeps blobflow usable in a forked child, which has its parent's locks and objects but none of its threads.

Importing this module installs nothing. The fork hooks are installed when the first lock, object or callback is
registered here, which is before any thread of blobflow's starts.
"""

import os
import sys
import threading
import time
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import cached_property
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet


class Inherited(Protocol):
    """An object that must reset itself in a forked child."""

    def after_fork(self) -> None:
        """Runs in the child, before it has other threads."""


_IMPORT_SECONDS = 30  # the longest that a fork waits for another thread's import

_library_locks: list[Any] = []
_held: list[Any] = []  # the library locks that the fork in progress holds
_forking = threading.RLock()
_locks: WeakSet[Any] = WeakSet()
_inherited: WeakSet[Inherited] = WeakSet()
_child_callbacks: set[Callable[[], None]] = set()
_this_thread = threading.local()
_hooks_installed = False
_forks = 0


def install_fork_hooks() -> None:
    """Installs the hooks, once for the process."""
    global _hooks_installed
    if not _hooks_installed:
        _hooks_installed = True
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def new_lock() -> "threading.RLock":
    """A lock that is released in a forked child. It is reentrant, since finalizers and signal handlers close things."""
    install_fork_hooks()
    return module_lock()


def module_lock() -> "threading.RLock":
    """Like `new_lock`, for a lock that is made at import, so it installs no hook.

    Take it only once the hooks are installed, as they are wherever a workspace or a database exists.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def tell_of_forks(inherited: Inherited) -> None:
    """Has `inherited.after_fork()` called in every forked child, for as long as the object lives."""
    install_fork_hooks()
    _inherited.add(inherited)


def call_in_child(callback: Callable[[], None]) -> None:
    """Has a function called in every forked child. Registering it again changes nothing."""
    install_fork_hooks()
    _child_callbacks.add(callback)


def hold_over_forks(*locks: Any, outermost: bool = False) -> None:
    """Makes every fork first acquire these locks, in order. For a library that is inconsistent while they are held.

    `outermost` is for locks whose holder may go on to take those of another library.
    """
    install_fork_hooks()
    _library_locks[:] = [*locks, *_library_locks] if outermost else [*_library_locks, *locks]


def forks_by_this_thread() -> int:
    """How often the calling thread has forked. In a child, that includes the fork that made it."""
    return getattr(_this_thread, "forks", 0)


def fork_count() -> int:
    """How often any thread of this process has forked since the hooks were installed."""
    return _forks


def is_importing(frame: FrameType | None) -> bool:
    """Whether this call stack is importing a module that blobflow has asked for, and so holds its import lock."""
    importing = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if importing and module.partition(".")[0] == "blobflow":
            return True
        importing, frame = importing or frame.f_code.co_name == "_find_and_load", frame.f_back
    return False


def _before_fork() -> None:
    global _forks
    _forking.acquire()
    _forks += 1
    _this_thread.forks = forks_by_this_thread() + 1
    me, deadline = threading.get_ident(), time.monotonic() + _IMPORT_SECONDS
    while True:
        for lock in list(_library_locks):
            lock.acquire()
            _held.append(lock)
        others = [frame for thread, frame in sys._current_frames().items() if thread != me]
        # The child would wait for ever for the lock of a module that another thread is importing.
        if not any(map(is_importing, others)) or time.monotonic() > deadline:
            return
        _release_library_locks()  # the import may need the library locks
        time.sleep(0.01)


def _release_library_locks() -> None:
    while _held:
        _held.pop().release()


def _after_fork() -> None:
    _release_library_locks()
    _forking.release()


def _property_locks() -> Iterator[Any]:
    """The locks of blobflow's cached properties. Up to Python 3.11, each has one that all instances share."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("blobflow.") and module]
    for kind in {kind for module in modules for kind in vars(module).values() if type(kind) in (type, ABCMeta)}:
        yield from (
            held.lock for held in vars(kind).values() if type(held) is cached_property and hasattr(held, "lock")
        )


def _in_child() -> None:
    _after_fork()
    for lock in [*_locks, *_property_locks()]:
        if not lock._is_owned():
            lock._at_fork_reinit()
    for inherited in list(_inherited):
        inherited.after_fork()
    for callback in _child_callbacks:
        callback()
