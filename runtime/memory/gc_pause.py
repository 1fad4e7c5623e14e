"""Keeps the garbage collector from walking a large net again and again while it is compiled."""

import contextlib
import gc
from collections.abc import Iterator

from blobflow.runtime.threads.forks import call_in_child

_LEAST_OPERATORS = 1000

_pauses: set[object] = set()


@contextlib.contextmanager
def paused_for(operators: int) -> Iterator[None]:
    """Disables the collector for a net of this many operators. That affects the whole process, so small nets don't."""
    if operators < _LEAST_OPERATORS or not gc.isenabled():
        yield
        return
    call_in_child(_in_child)
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _in_child() -> None:
    if _pauses:  # the thread that would enable the collector again does not exist in the child
        gc.enable()
        _pauses.clear()
