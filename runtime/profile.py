"""Where a run's time goes: each step of a net, each stage of a reader, and each wait."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from blobflow.runtime.devices import Gpu

STEP, READER, WAIT = "step", "reader", "wait"
MOST_EVENTS = 200_000  # in a trace; the totals go on


class Profile:
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])  # calls, sum, longest
        # For each decoder and reason: the number of files, and the seconds until the first of them.
        self.decoded: dict[tuple[str, str], tuple[int, float]] = {}
        self._events: list[tuple[str, str, str, float, float]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def span(self, kind: str, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            with self._lock:
                total = self.totals[kind, name]
                total[:] = total[0] + 1, total[1] + seconds, max(total[2], seconds)
                if len(self._events) < MOST_EVENTS:
                    self._events.append((kind, name, threading.current_thread().name, start, seconds))

    def count_decoded(self, decoder: str, reason: str, files: int) -> None:
        """Counts image files that were decoded for a GPU. `reason` says why its hardware decoder did not take them."""
        with self._lock:
            earlier, first = self.decoded.get((decoder, reason), (0, time.perf_counter() - self.start))
            self.decoded[decoder, reason] = earlier + files, first

    def run(self, net: str, steps: Sequence[Any], env: Any, context: Any) -> None:
        for step in steps:
            with self.span(STEP, f"{net} {step.label}".strip()) if step.label else _NOTHING:
                step.run(env, context)
                if isinstance(step.device, Gpu):  # or its time would be counted for whichever step next waits
                    step.device.synchronize()

    def chrome_trace(self) -> dict[str, Any]:
        with self._lock:
            events = list(self._events)
        threads = {name: number for number, name in enumerate(dict.fromkeys(event[2] for event in events))}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": n, "args": {"name": name}}
            for name, n in threads.items()
        ]
        spans = [
            {
                "ph": "X",
                "cat": kind,
                "name": name,
                "pid": 0,
                "tid": threads[thread],
                "ts": (start - self.start) * 1e6,
                "dur": seconds * 1e6,
            }
            for kind, name, thread, start, seconds in events
        ]
        return {"traceEvents": [*names, *spans]}


active: Profile | None = None
_NOTHING = contextlib.nullcontext()


def span(kind: str, name: str) -> AbstractContextManager[None]:
    return active.span(kind, name) if active else _NOTHING


@contextlib.contextmanager
def profiling() -> Iterator[Profile]:
    """Covers every thread of the process."""
    global active
    active = profile = Profile()
    try:
        yield profile
    finally:
        active = None
