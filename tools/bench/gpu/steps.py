"""Runs steps in turn, each in a process group of its own, under its own time limit and an overall deadline.

A step appends its figures to a file with `record`, and its output goes straight to a log, so a step that crashes or
hangs loses only what it had not yet measured.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blobflow.tools.bench.harness import Figure

FIGURES_FILE, LOG_FILE = "figures.jsonl", "log.txt"
_FIGURES_VARIABLE = "BLOBFLOW_BENCH_FIGURES"
_POLL_SECONDS = 0.1
_STOP_SECONDS = 1.0  # for a step's processes to print their stacks, and then again for them to die


@dataclass(frozen=True)
class BenchmarkStep:
    name: str
    command: Sequence[str]
    limit: float  # seconds


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    figures: Sequence[Figure]
    failure: str  # empty if the step succeeded. A missed target is no failure


def record(figure: Figure) -> None:
    """Saves a figure from a step's process. It supersedes an earlier one with the same `target` and `what`."""
    with open(os.environ[_FIGURES_VARIABLE], "a") as file:
        file.write(json.dumps(dataclasses.asdict(figure)) + "\n")


def run_steps(
    steps: Sequence[BenchmarkStep], folder: Path, deadline: float, show: Callable[[Figure], None]
) -> Iterator[Outcome]:
    """Gives each step's outcome as it ends. `deadline` is on the clock of `time.monotonic`.

    The figures and the log in `folder` are appended to. After a KeyboardInterrupt the later steps are not run.
    """
    why_not_run = ""
    for step in steps:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            why_not_run = "not run: the deadline had passed"
        if why_not_run:
            yield Outcome(step.name, 0, [], why_not_run)
            continue
        outcome = _run_step(step, folder, seconds_left, show)
        if outcome.failure == "interrupted":
            why_not_run = "not run: interrupted"
        yield outcome


def _run_step(step: BenchmarkStep, folder: Path, seconds_left: float, show: Callable[[Figure], None]) -> Outcome:
    start, figures = time.monotonic(), list[Figure]()
    path = (folder / FIGURES_FILE).absolute()
    environment = os.environ | {_FIGURES_VARIABLE: str(path), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    with open(folder / LOG_FILE, "ab", buffering=0) as log, open(path, "a+b") as recorded:

        def collect() -> None:
            for figure in _new_figures(recorded):
                figures.append(figure)
                show(figure)

        log.write(f"==== {step.name}\n".encode())
        process = subprocess.Popen(
            step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            while process.poll() is None and time.monotonic() - start < min(step.limit, seconds_left):
                time.sleep(_POLL_SECONDS)
                collect()
            failure = _failure(process.poll(), step.limit, seconds_left)
        except KeyboardInterrupt:
            failure = "interrupted"
        finally:
            _stop_group(process)
        collect()
        if not failure and any(figure.failed for figure in figures):
            failure = "a figure failed"
        log.write(f"==== {step.name}: {failure or 'ok'}\n".encode())
    return Outcome(step.name, time.monotonic() - start, figures, failure)


def _new_figures(file: BinaryIO) -> Iterator[Figure]:
    """The figures from the file's position on. A line that is still being written is left for the next call."""
    while (line := file.readline()).endswith(b"\n"):
        yield Figure(**json.loads(line))
    file.seek(-len(line), os.SEEK_CUR)


def _failure(status: int | None, limit: float, seconds_left: float) -> str:
    """Why a step failed, from its exit status, which is None while it runs. Empty for success."""
    if status is None:
        return f"stopped at its limit of {limit:g} s" if limit <= seconds_left else "stopped at the deadline"
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    return f"exited with status {status}" if status else ""


def _stop_group(process: "subprocess.Popen[bytes]") -> None:
    """Ends a step's process and those that it started, which would otherwise disturb the next step's timings.

    SIGABRT makes Python's fault handler log where each thread is. No wait is endless, since a process that is stuck
    in a driver may not die.
    """
    for number in (signal.SIGABRT, signal.SIGKILL) if process.poll() is None else (signal.SIGKILL,):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(process.pid, number)
        if number == signal.SIGABRT:
            time.sleep(_STOP_SECONDS)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
