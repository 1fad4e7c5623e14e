"""What a forked child must put right: it has none of its parent's threads, and so nobody to finish their work."""

import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Iterator
from functools import cached_property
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


def _property_locks() -> Iterator[Any]:
    """Up to Python 3.11, all objects of a class share one lock for each cached_property."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("blobflow.") and module]
    for kind in {kind for module in modules for kind in vars(module).values() if type(kind) in (type, ABCMeta)}:
        yield from (
            held.lock for held in vars(kind).values() if type(held) is cached_property and hasattr(held, "lock")
        )


def _in_child() -> None:
    for lock in [*_locks, *_property_locks()]:
        if not lock._is_owned():
            lock._at_fork_reinit()
    for inherited in list(_inherited):
        inherited.after_fork()


os.register_at_fork(after_in_child=_in_child)
