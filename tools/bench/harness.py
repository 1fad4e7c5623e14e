"""What a benchmark is made of."""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

ROUNDS = 5


class Skip(Exception):
    """Something that a measurement needs is not there."""


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    folder: Path  # for the data
    scale: float  # of the data's size
    seconds: float  # for each measurement
    caffe2_python: str | None
    cases: Path | None  # a folder of recorded Caffe2 nets
    paddle_python: str | None = None
    paddle_models: Path | None = None  # a folder of Paddle models, each with a recorded case
    minutes: float = 30  # of the soak run


@dataclass(frozen=True)
class Figure:
    """One line of the report."""

    target: str
    what: str
    value: float | None  # None: skipped, and `goal` says why
    unit: str = ""
    goal: str = ""
    met: bool | None = None


def require(module: str, package: str) -> None:
    try:
        found = importlib.util.find_spec(module)
    except ImportError:
        found = None
    if not found:
        raise Skip(f"{package} is not installed")


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """In a new process, so that no contender meets another's threads, memory or warm caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def on_one_thread(
    measure: Callable[[str, Settings], Iterable[Figure]], sizes: Iterable[str], settings: Settings
) -> Iterator[Figure]:
    """Each size in a new process, whose libraries are told to start no threads for arithmetic."""
    for size in sizes:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1"):
            figures = isolated(_listed, measure, size, settings)
        yield from figures


def _listed(measure: Callable[..., Iterable[Figure]], *arguments: Any) -> list[Figure]:
    return list(measure(*arguments))


def in_caffe2(settings: Settings, *arguments: object) -> float:
    return in_peer("Caffe2", settings.caffe2_python, *arguments)


def in_peer(name: str, python: str | None, *arguments: object) -> float:
    """Runs the script of a peer that needs a Python of its own, and gives the number that it prints."""
    if not python:
        raise Skip(f"{name} is not installed (see --{name.lower()}-python)")
    script = Path(__file__).with_name(f"{name.lower()}_peer.py")
    done = subprocess.run([python, "-I", script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise Skip(f"{name} failed: {done.stderr.strip().splitlines()[-1:]}")
    return float(done.stdout.split()[-1])


def rate(work: Callable[[], int], seconds: float) -> float:
    """The median of several rounds, in units a second. `work` does some, finishes it, and says how many."""
    rates = []
    for _ in range(ROUNDS):
        start, done = time.perf_counter(), work()
        while time.perf_counter() - start < seconds / ROUNDS:
            done += work()
        rates.append(done / (time.perf_counter() - start))
    return statistics.median(rates)


def cpu_seconds(work: Callable[[], object], seconds: float) -> float:
    """The processor's time for one call, over all threads: the median of several rounds, once it is warm."""
    for _ in range(3):  # what is compiled only for shapes that come again
        start = time.process_time()
        work()
    calls, times = int(seconds / ROUNDS / (time.process_time() - start + 1e-6)), []
    for _ in range(ROUNDS if calls else 3):
        start = time.process_time()
        for _ in range(calls or 1):
            work()
        times.append((time.process_time() - start) / (calls or 1))
    return statistics.median(times)


def beside(target: str, what: str, seconds: float, peers: Mapping[str, Callable[[], float]], units: int = 1) -> Figure:
    """A time in microseconds for each of `units`, with the fastest peer's on the same line."""
    times = {}
    for name, peer in peers.items():
        with contextlib.suppress(Skip):
            times[name] = peer()
    best = min(times, key=times.__getitem__, default=None)
    goal = f"{best} {1e6 * times[best] / units:,.2f}: {times[best] / seconds:.2f}x" if best else "no peer ran"
    return Figure(target, what, 1e6 * seconds / units, "us", goal)


def best_of(target: str, name: str, unit: str, trials: Sequence[tuple[str, Callable[[], float]]]) -> Figure:
    """A peer at the best of its settings. A unit ending in "/s" is a rate, and any other a time."""
    try:
        results = [(trial(), setting) for setting, trial in trials]
    except Skip as skip:
        return Figure(target, name, None, goal=f"skipped: {skip}")
    value, setting = max(results) if unit.endswith("/s") else min(results)
    return Figure(target, f"{name} ({setting})" if setting else name, value, unit)


def against(ours: Figure, peers: Sequence[Figure], times: float | None) -> Figure:
    """How many times faster than the best peer that ran."""
    values = [peer.value for peer in peers if peer.value]
    what, goal = "  against the best peer", f"at least {times:g}x" if times else ""
    if not values or not ours.value:
        return Figure(ours.target, what, None, goal="skipped: no peer ran")
    ratio = ours.value / max(values) if ours.unit.endswith("/s") else min(values) / ours.value
    return Figure(ours.target, what, ratio, "x", goal, ratio >= times if times else None)


def at_least(figure: Figure, floor: float) -> Figure:
    return Figure(
        figure.target, figure.what, figure.value, figure.unit, f"at least {floor:,.0f}", (figure.value or 0) >= floor
    )


def at_most(target: str, what: str, value: float, unit: str, ceiling: float) -> Figure:
    return Figure(target, what, value, unit, f"at most {ceiling:g}", value <= ceiling)
