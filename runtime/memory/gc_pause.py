"""Keeps the garbage collector from walking a large net again and again while it is compiled."""

import contextlib
import gc
import os
from collections.abc import Iterator

_LEAST_OPERATORS = 1000

_pauses: set[object] = set()


@contextlib.contextmanager
def paused_for(operators: int) -> Iterator[None]:
    """The collector is the whole process's, so a smaller net leaves it alone, as does any while it is off."""
    if operators < _LEAST_OPERATORS or not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _in_child() -> None:
    if _pauses:  # of a thread that is not here to end it
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_in_child)
