"""Keeps the garbage collector from walking a compiler's many objects again and again while it runs."""

import contextlib
import gc
from collections.abc import Iterator

from blobflow.runtime.threads.forks import call_in_child

_LEAST_OPERATORS = 1000

_pauses: set[object] = set()


def paused_for(operators: int) -> contextlib.AbstractContextManager[None]:
    """Pauses the collector for a net of this many operators. That affects the whole process, so small nets don't."""
    return paused() if operators >= _LEAST_OPERATORS else contextlib.nullcontext()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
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
