"""What a forked child must put right: it has none of its parent's threads, and so nobody to finish their work."""

import os
import threading
from typing import Any, Protocol
from weakref import WeakSet


class Inherited(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before it has other threads."""


_locks: WeakSet[Any] = WeakSet()
_inherited: WeakSet[Inherited] = WeakSet()


def new_lock() -> "threading.RLock":
    """A lock that is free in a child. It is reentrant, since finalizers and signal handlers close things."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def tell_of_forks(inherited: Inherited) -> None:
    _inherited.add(inherited)


def _in_child() -> None:
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()
    for inherited in list(_inherited):
        inherited.after_fork()


os.register_at_fork(after_in_child=_in_child)
