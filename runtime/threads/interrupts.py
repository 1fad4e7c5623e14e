"""The promise under Ctrl-C, and the rules that keep it. Other modules refer here.

The promise: a KeyboardInterrupt at any moment loses no record, repeats none and leaves no lock held. An interrupted
call that takes or puts records has either taken full effect or none, so the program may catch the interrupt and go on.

1. Records change hands atomically. CPython raises KeyboardInterrupt, and switches threads, only where a Python
   function starts, where a loop jumps back and where a call to anything but a Python function returns. Statements
   between two such points take effect together. So a record is moved, and the entry in the `Undo` log that gives it
   back is written, by statements with no call between them. That is why the data path has `a += (x,)`, `del a[0]` and
   `a |= b` where one would expect `append`, `pop` and `update`. Do not tidy those into calls.

2. Locks are C locks, taken by `with`. The standard library's Condition, Event, Semaphore, Queue and Future take and
   release their locks in Python code, where an interrupt can leave one held and so hang every other thread. They
   serve only among threads that get no signals. Where the main thread may wait, use `SimpleQueue`, which is C, the
   `Condition` of waiting.py or the `ThreadPool` of pool.py.

3. No loop under a handler ends in a conditional jump. Python 3.12 and 3.13 leave such a jump out of the table of
   exception handlers, so an interrupt there skips every `with`, `except` and `finally` of its own function. It ends
   `while condition:`, a loop whose last statement is an `if`, and a comprehension with a filter. Under a handler,
   put those in a function or a generator of their own. tests/threads/test_handlers.py checks this rule.
"""

import _thread
import threading
from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

# An undo log: each entry gives back records that a run has taken. Entries must be idempotent, since an interrupted one
# is called again.
Undo: TypeAlias = list[Callable[[], Any]]


def give_back(undo: Undo) -> None:
    """Runs and empties an undo log, the latest entry first."""
    while undo:
        undo[-1]()
        del undo[-1]


def popped(pop: Callable[[], T], count: int) -> Iterator[T]:
    """Yields `count` results of a built-in `pop` without running Python code, so `items += popped(...)` is atomic."""
    return starmap(pop, repeat((), count))


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """Starts a daemon thread. If this is interrupted, the thread may start all the same."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    if threading.get_ident() != threading.main_thread().ident:
        thread.start()
        return thread
    outcome: SimpleQueue[RuntimeError | None] = SimpleQueue()

    def launch() -> None:  # `Thread.start` waits on an Event (rule 2), so a thread without signals calls it
        try:
            thread.start()
            outcome.put(None)
        except RuntimeError as error:
            outcome.put(error)

    _thread.start_new_thread(launch, ())
    if failure := outcome.get():
        raise failure
    return thread
