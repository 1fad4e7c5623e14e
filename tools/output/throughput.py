"""Summarises a run: its throughput without the time spent compiling, and the records that it skipped."""

import contextlib
import time
from typing import Any

from blobflow.tools.output.terminal import note
from blobflow.workspace.pipeline import Pipeline

_WORTH_SAYING = 0.1  # compile time is reported separately from this share of the total on


class RunTimer(contextlib.ExitStack):
    """Times a run from its construction.

    With `compiles`, it imports Numba before starting the clock, as any reader would import it, and measures how long
    Numba's compiler lock is held.
    """

    def __init__(self, compiles: bool) -> None:
        super().__init__()
        self._compiling = self._since = 0.0
        self._waiting: list[None] = []  # an item for each thread that holds or wants the compiler
        self._first: float | None = None
        self._runs = 0
        if compiles:
            from blobflow.runtime.jit.numba_internals import event

            listener: Any = event.TimingListener()
            listener.on_start, listener.on_end = self._enter, self._leave
            self.enter_context(event.install_listener("numba:compiler_lock", listener))
        self._start = time.perf_counter()

    def _enter(self, event: object) -> None:
        if not self._waiting:
            self._since = time.perf_counter()
        self._waiting.append(None)

    def _leave(self, event: object) -> None:
        if self._waiting:  # empty if the compilation began before this timer
            self._waiting.pop()
            if not self._waiting:
                self._compiling += time.perf_counter() - self._since

    def ran(self) -> None:
        self._runs += 1
        if self._first is None:
            self._first = time.perf_counter() - self._start - self._compiling

    def summary(self, done: str, records: int | None) -> str:
        seconds = time.perf_counter() - self._start
        line = f"{done} in {seconds:.2f} s"
        if records is None:
            return line
        line += "" if done.endswith(("record", "records")) else f", {records:,} records"
        if self._compiling < _WORTH_SAYING * seconds:
            line += f", {records / seconds:,.0f} records/s"
        else:
            seconds -= self._compiling
            line += f", {records / seconds:,.0f} records/s apart from {self._compiling:.2f} s for compiling or loading"
        # As when GPU kernels compile, or the disk cache is cold.
        if self._first and self._runs > 2 and self._first > max(1, seconds / 2):
            line += f"; the first batch alone took {self._first:.2f} s"
        return line


def list_skipped(pipeline: Pipeline) -> int:
    skipped = [record for reader in pipeline.readers.values() for record in reader.skipped]
    for record in skipped:
        note(f"skipped {record}: {record.reason}")
    return len(skipped)
