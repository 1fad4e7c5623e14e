"""N3: nets recorded from Caffe2, on the CPU, beside Caffe2 itself."""

import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.registry import registered
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    Skip,
    WrongResult,
    against,
    best_of,
    in_caffe2,
    isolated,
    rate,
)
from blobflow.tools.bench.nets import architectures

MS = "ms"
_THREADS = sorted({1, default_threads()})


@dataclass(frozen=True)
class Case:
    """A net, with the results that it must give after a set number of runs."""

    net: bf.NetDef
    weights: dict[str, Array]
    feeds: dict[str, Array]
    results: dict[str, Array]
    runs: int = 1
    rtol: float = 3e-4
    atol: float = 5e-5

    @classmethod
    def recorded(cls, path: Path) -> "Case":
        """Loads a case recorded from Caffe2, from the tests' data. Most of its blobs are regenerated from a seed."""
        with np.load(path) as file:
            arrays = dict(file)
        meta, net = json.loads(arrays["meta"].tobytes()), bf.load_net(arrays["net"].tobytes())
        if missing := sorted({op.type for op in net.op} - registered().keys()):
            raise Skip(f"there is no {missing[0]} yet")
        feeds, results = ({k[len(p) :]: v for k, v in arrays.items() if k.startswith(p)} for p in ("in/", "out/"))
        rng = np.random.RandomState(meta.get("seed", 0))
        with bf.Workspace() as workspace:
            for name, blob in sorted(meta.get("seeded", {}).items()):
                workspace.feed(name, (rng.standard_normal(blob["shape"]) * blob["std"] + blob["mean"]).astype("f"))
            if "init_net" in arrays:
                workspace.run(bf.load_net(arrays["init_net"].tobytes()))
            made = workspace.blobs.keys() - feeds.keys() - set(_mutexes(net))
            weights = {name: workspace.fetch(name) for name in workspace.blobs if name in made}
        if (first := net.op[0].input[0]) in weights:
            feeds[first] = weights.pop(first)
        return cls(net, weights, feeds, results, meta.get("iterations", 1), meta["rtol"], meta["atol"])

    def check(self, results: dict[str, Array]) -> None:
        for name, want in self.results.items():
            if results[name].shape != want.shape or not np.allclose(results[name], want, self.rtol, self.atol):
                raise WrongResult(f'net "{self.net.name}" gave a wrong "{name}"')


def _mutexes(net: bf.NetDef) -> list[str]:
    """Returns the net's mutex blobs. They cannot be fed, so each contender creates its own."""
    return [op.input[0] for op in net.op if op.type == "AtomicIter"]


def n3(settings: Settings) -> Iterator[Figure]:
    if settings.cases is None:
        raise Skip("no folder of recorded nets is given (see --cases)")
    ratios = []
    for path in sorted(settings.cases.glob("*.npz")):
        try:
            case = Case.recorded(path)
        except Skip as skip:
            yield Figure("N3", path.stem, None, goal=f"skipped: {skip}")
            continue
        seconds = settings.seconds / 3
        peer = _caffe2(f"{path.stem}: Caffe2", case, settings, seconds)
        if case.runs > 1:
            ours = Figure("N3", f"{path.stem}: Workspace.run", isolated(_training, case, seconds), MS)
        else:
            folder = architectures.write_pair(settings.folder / path.stem, case.net, case.weights)
            ours = Figure("N3", f"{path.stem}: Model.run", isolated(_model, folder, case, seconds), MS)
        yield from (peer, ours)
        if peer.value and ours.value:
            ratios.append(peer.value / ours.value)
            yield against(ours, [peer], 1)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield Figure("N3", f"geometric mean of {len(ratios)} nets", mean, "x", "at least 2x", mean >= 2)


def _milliseconds(run: Callable[[], object], seconds: float) -> float:
    def once() -> int:
        run()
        return 1

    for _ in range(3):  # warm-up: fusion compiles only once a shape has repeated
        run()
    return 1000 / rate(once, seconds)


def _model(folder: Path, case: Case, seconds: float) -> float:
    run = partial(bf.load(folder, inputs=list(case.feeds)).run, case.feeds, fetch=tuple(case.results))
    time = _milliseconds(run, seconds)
    case.check(run())
    return time


def _training(case: Case, seconds: float) -> float:
    with bf.Workspace() as workspace:
        for name, value in (case.weights | case.feeds).items():
            workspace.feed(name, value)
        workspace.run(bf.NetDef(op=[bf.OpDef(type="CreateMutex", output=[name]) for name in _mutexes(case.net)]))
        case.check(workspace.run(case.net, case.runs, case.results) or {})
        return _milliseconds(partial(workspace.run, case.net, fetch=()), seconds)


def _caffe2(name: str, case: Case, settings: Settings, seconds: float) -> Figure:
    path = settings.folder / "case.npz"
    arrays: dict[str, Any] = {f"in/{name}": value for name, value in (case.weights | case.feeds).items()}
    arrays |= {f"out/{name}": value for name, value in case.results.items()}
    net = np.frombuffer(case.net.SerializeToString(), np.uint8)
    np.savez(path, net=net, runs=case.runs, rtol=case.rtol, atol=case.atol, **arrays)
    run = partial(in_caffe2, settings, "net", path)
    ways = itertools.product(("default", "dag", "EIGEN", "NNPACK"), _THREADS)
    figures = [best_of("N3", name, MS, [(f"{way}, {n} threads", partial(run, way, n, seconds / 3))]) for way, n in ways]
    # Not every engine takes every net.
    return min(figures, key=lambda figure: figure.value or math.inf)
