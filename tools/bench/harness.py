"""The shared parts of the benchmarks: settings, figures, timing loops, process isolation and comparison with peers."""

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
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

ROUNDS = 5
PEERS = Path(__file__).with_name("peers")
_MOST_CAUSE_CHARACTERS = 100  # of an error quoted in a figure; the logged traceback has the rest


class Skip(Exception):
    """Raised when a measurement cannot run, because a package, device or input is missing."""


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    folder: Path  # where the benchmarks write their data
    scale: float  # multiplies the size of the data sets
    seconds: float  # the time to spend on each measurement
    caffe2_python: str | None
    cases: Path | None  # a folder of recorded Caffe2 nets
    paddle_python: str | None = None
    paddle_models: Path | None = None  # a folder of Paddle models, each with a `spec.json`
    models: Sequence[str] = ()  # the names of the models to time; all of them if empty
    batch_sizes: Sequence[int] = (1, 16)
    minutes: float = 30  # the length of the soak run
    rehearsal: bool = False  # the GPU benchmarks only try their code, on tiny sizes

    def sized(self, full: T, tiny: T) -> T:
        return tiny if self.rehearsal else full


@dataclass(frozen=True)
class Figure:
    """One line of the report: a measurement, or the ratio of two. `target` names its benchmark, such as "S1"."""

    target: str
    what: str
    value: float | None  # None: skipped or failed, and `goal` says why
    unit: str = ""
    goal: str = ""
    met: bool | None = None
    failed: bool = False
    subject: str = ""  # for a ratio: the `what` of blobflow's figure
    peer: str = ""  # for a ratio: the `what` of the peer's figure


def failure(target: str, what: str, cause: str) -> Figure:
    return Figure(target, what, None, goal=f"FAILED: {cause}", failed=True)


def require(module: str, package: str) -> None:
    try:
        found = importlib.util.find_spec(module)
    except ImportError:
        found = None
    if not found:
        raise Skip(f"{package} is not installed")


def imported(module: str, package: str) -> Any:
    require(module, package)
    return importlib.import_module(module)


def require_proc() -> None:
    if not Path("/proc/self/status").exists():
        raise Skip("it needs Linux's /proc")


def process_status(key: str) -> int:
    """Returns a number from Linux's status of this process. Sizes are in KiB."""
    return int(Path("/proc/self/status").read_text().split(f"\n{key}:")[1].split()[0])


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a new process, so that no contender meets another's threads, memory or warm caches."""
    with contextlib.closing(Worker()) as worker:
        return worker.call(function, *arguments)


class Worker:
    """A process for one contender's calls, which spares it a start-up for each. A call after a crash restarts it."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def on_one_thread(
    measure: Callable[[str, Settings], Iterable[Figure]], sizes: Iterable[str], settings: Settings
) -> Iterator[Figure]:
    """Calls `measure` for each size in a new process, with OpenMP and BLAS limited to one thread."""
    for size in sizes:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1"):
            figures = isolated(_listed, measure, size, settings)
        yield from figures


def _listed(measure: Callable[..., Iterable[Figure]], *arguments: Any) -> list[Figure]:
    return list(measure(*arguments))


def in_caffe2(settings: Settings, *arguments: object) -> float:
    """Runs Caffe2's script in its own Python, and returns the number that it prints."""
    if not settings.caffe2_python:
        raise Skip("Caffe2 is not installed (see --caffe2-python)")
    command = [settings.caffe2_python, "-I", str(PEERS / "caffe2_peer.py"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Skip(f"Caffe2 failed: {done.stderr.strip().splitlines()[-1:]}")
    return float(done.stdout.split()[-1])


def rate(work: Callable[[], int], seconds: float) -> float:
    """Returns units a second, as the median of several rounds. Each call of `work` returns the units it completed."""
    rates = []
    for _ in range(ROUNDS):
        start, done = time.perf_counter(), work()
        while time.perf_counter() - start < seconds / ROUNDS:
            done += work()
        rates.append(done / (time.perf_counter() - start))
    return statistics.median(rates)


def warm_rate(
    batches: Callable[[], Iterable[tuple[Any, Any]]], seconds: float, wait: Callable[[], object] | None = None
) -> float:
    """Returns the records/s of passes over batches of (images, labels). `wait` ends each pass on a GPU."""

    def one_pass() -> int:
        count = sum(len(labels) for _, labels in batches())
        if wait:
            wait()
        return count

    one_pass()  # untimed: it drains the batches that were prefetched during the caller's check
    return rate(one_pass, seconds)


def wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cpu_seconds(work: Callable[[], object], seconds: float) -> float:
    """Returns the CPU time of one warm call of `work`, over all threads, as the median of several rounds."""
    for _ in range(3):  # warm-up: fusion compiles only once a shape has repeated
        start = time.process_time()
        work()
    calls, times = int(seconds / ROUNDS / (time.process_time() - start + 1e-6)), []
    for _ in range(ROUNDS if calls else 3):
        start = time.process_time()
        for _ in range(calls or 1):
            work()
        times.append((time.process_time() - start) / (calls or 1))
    return statistics.median(times)


def times_of(peers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Times each peer that can run."""
    times = {}
    for name, peer in peers.items():
        with contextlib.suppress(Skip):
            times[name] = peer()
    return times


def beside(target: str, what: str, seconds: float, times: Mapping[str, float], units: int = 1) -> Figure:
    """Returns a figure of `seconds / units` in microseconds, with the fastest peer's time and ratio in its `goal`."""
    best = min(times, key=times.__getitem__, default=None)
    goal = f"{best} {1e6 * times[best] / units:,.2f}: {times[best] / seconds:.2f}x" if best else "no peer ran"
    return Figure(target, what, 1e6 * seconds / units, "us", goal)


def attempt(target: str, what: str, unit: str, measure: Callable[[], float]) -> Figure:
    """Measures one contender. If it raises or its process dies, the figure says so, and the others can still run."""
    try:
        return Figure(target, what, measure(), unit)
    except Skip as skip:
        return Figure(target, what, None, goal=f"skipped: {skip}")
    except Exception as error:
        traceback.print_exc()
        return failure(target, what, f"{type(error).__name__}: {error}".splitlines()[0][:_MOST_CAUSE_CHARACTERS])


def best_of(target: str, name: str, unit: str, trials: Sequence[tuple[str, Callable[[], float]]]) -> Figure:
    """Returns the figure of a contender's fastest setting. A unit ending in "/s" is a rate, and any other a time."""
    figures = []
    for setting, trial in trials:
        figures.append(attempt(target, f"{name} ({setting})" if setting else name, unit, trial))
        if figures[-1].value is None:
            return figures[-1] if figures[-1].failed else replace(figures[-1], what=name)
    return max(figures, key=_speed)


def trials_of(
    contender: Callable[..., float], data: object, counts: Iterable[int], noun: str, seconds: float
) -> list[tuple[str, Callable[[], float]]]:
    """For `best_of`: `contender(data, n, seconds)` in a new process, for each number of threads or workers."""
    return [(f"{n} {noun}", partial(isolated, contender, data, n, seconds)) for n in sorted(set(counts))]


def _speed(figure: Figure) -> float:
    """Returns a sort key that is larger for a faster figure, whether a rate or a time, and 0 if it has no value."""
    return 0 if not figure.value else figure.value if figure.unit.endswith("/s") else 1 / figure.value


def against(
    ours: Figure, peers: Sequence[Figure], times: float | None, what: str = "  against the best peer"
) -> Figure:
    """Returns the ratio of blobflow's speed to the fastest peer's. `times` is the target ratio, if there is one."""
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
