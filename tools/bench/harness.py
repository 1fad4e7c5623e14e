"""What a benchmark is made of."""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

ROUNDS = 5
PEERS = Path(__file__).with_name("peers")
_MOST_CAUSE_CHARACTERS = 100  # of an error in a figure. Its traceback has the rest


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
    rehearsal: bool = False  # the GPU benchmarks only try their code, on tiny sizes

    def sized(self, full: T, tiny: T) -> T:
        return tiny if self.rehearsal else full


@dataclass(frozen=True)
class Figure:
    """One line of the report."""

    target: str
    what: str
    value: float | None  # None: skipped or failed, and `goal` says why
    unit: str = ""
    goal: str = ""
    met: bool | None = None
    failed: bool = False
    subject: str = ""  # of a ratio: the `what` of the figure that is compared
    peer: str = ""  # and of the figure that it is compared with


def failure(target: str, what: str, cause: str) -> Figure:
    return Figure(target, what, None, goal=f"FAILED: {cause}", failed=True)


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
    script = PEERS / f"{name.lower()}_peer.py"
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


def attempt(target: str, what: str, unit: str, measure: Callable[[], float]) -> Figure:
    """One contender's figure. If it raises or its process dies, the figure says so, and the others can still run."""
    try:
        return Figure(target, what, measure(), unit)
    except Skip as skip:
        return Figure(target, what, None, goal=f"skipped: {skip}")
    except Exception as error:
        traceback.print_exc()
        return failure(target, what, f"{type(error).__name__}: {error}".splitlines()[0][:_MOST_CAUSE_CHARACTERS])


def best_of(target: str, name: str, unit: str, trials: Sequence[tuple[str, Callable[[], float]]]) -> Figure:
    """A peer at the best of its settings. A unit ending in "/s" is a rate, and any other a time."""
    figures = []
    for setting, trial in trials:
        figures.append(attempt(target, f"{name} ({setting})" if setting else name, unit, trial))
        if figures[-1].value is None:
            return figures[-1] if figures[-1].failed else replace(figures[-1], what=name)
    return max(figures, key=_speed)


def _speed(figure: Figure) -> float:
    """Larger for a faster figure, whether it is a rate or a time, and 0 for a figure with no value."""
    return 0 if not figure.value else figure.value if figure.unit.endswith("/s") else 1 / figure.value


def against(
    ours: Figure, peers: Sequence[Figure], times: float | None, what: str = "  against the best peer"
) -> Figure:
    """How many times faster than the best peer that ran."""
    best = max(peers, key=_speed)
    if not (ours.value and best.value):
        why = "no peer ran" if ours.value else "there is no figure to compare"
        return Figure(ours.target, what, None, goal=f"skipped: {why}", subject=ours.what)
    ratio = _speed(ours) / _speed(best)
    goal, met = (f"at least {times:g}x", ratio >= times) if times else ("", None)
    return Figure(ours.target, what, ratio, "x", goal, met, subject=ours.what, peer=best.what)


def at_least(figure: Figure, floor: float) -> Figure:
    if figure.value is None:
        return figure
    return replace(figure, goal=f"at least {floor:,.0f}", met=figure.value >= floor)


def at_most(target: str, what: str, value: float, unit: str, ceiling: float) -> Figure:
    return Figure(target, what, value, unit, f"at most {ceiling:g}", value <= ceiling)
