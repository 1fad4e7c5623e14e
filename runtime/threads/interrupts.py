"""How records survive Ctrl-C.

CPython raises KeyboardInterrupt, and switches threads, only where a Python function starts, where a loop goes round
and where a call to anything but a Python function returns. Statements between two such places take effect together.
So a record changes hands, with the note of how to give it back, in statements with no call between them: `a += (x,)`
and `del a[0]` stand where `append` and `pop` would. Locks are C locks, taken by `with`. The Condition, Event,
Semaphore and Future of the standard library are Python code, which an interrupt can leave locked.

Python 3.12 and 3.13 leave a loop's conditional jump back out of the table of exception handlers, so an interrupt there
skips every `with`, `except` and `finally` of its own function. Such a jump ends `while condition:`, a loop whose last
statement is an `if`, and a comprehension with a filter. Under a handler, those go in a function or a generator.
"""

import _thread
import threading
from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

# Each gives back what a run has taken. It may be interrupted and called again, so it must act only once.
Undo: TypeAlias = list[Callable[[], Any]]


def give_back(undo: Undo) -> None:
    while undo:
        undo[-1]()
        del undo[-1]


def popped(pop: Callable[[], T], count: int) -> Iterator[T]:
    """`count` results of a built-in `pop`. Extending a list or deque by them moves them all in one step."""
    return starmap(pop, repeat((), count))


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """Starts a daemon thread. If this is interrupted, the thread may start all the same."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    if threading.get_ident() != threading.main_thread().ident:
        thread.start()
        return thread
    outcome: SimpleQueue[RuntimeError | None] = SimpleQueue()

    def launch() -> None:  # `start` waits on an Event, so it is left to a thread that gets no signals
        try:
            thread.start()
            outcome.put(None)
        except RuntimeError as error:
            outcome.put(error)

    _thread.start_new_thread(launch, ())
    if failure := outcome.get():
        raise failure
    return thread
