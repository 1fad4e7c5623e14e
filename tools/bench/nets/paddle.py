"""N4: imported Paddle models on the CPU, through `Model.run`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.harness import Figure, Settings, Skip, WrongResult, against, best_of, in_peer, isolated, rate


def n4(settings: Settings) -> Iterator[Figure]:
    cases = sorted(settings.paddle_models.glob("*/case.npz")) if settings.paddle_models else []
    if not cases:
        raise Skip("no folder of Paddle models is given (see --paddle-models)")
    for folder in (case.parent for case in cases):
        plain = _paddle(folder, settings, ("executor",))
        best = _paddle(folder, settings, ("predictor", "oneDNN"))
        ours = Figure("N4", f"{folder.name}: Model.run", isolated(_model, folder, settings.seconds), "ms")
        yield from (plain, best, ours)
        yield replace(against(ours, [plain], None), what="  against Paddle's executor")
        yield against(ours, [plain, best], 2)


def _paddle(folder: Path, settings: Settings, ways: Sequence[str]) -> Figure:
    peer = partial(in_peer, "Paddle", settings.paddle_python, folder)
    trials = [
        (f"{way}, {threads} threads", partial(peer, way, threads, settings.seconds / 2))
        for way in ways
        for threads in sorted({1, default_threads()})
    ]
    return best_of("N4", f"{folder.name}: Paddle", "ms", trials)


def _model(folder: Path, seconds: float) -> float:
    with np.load(folder / "case.npz") as file:
        case = dict(file)
    model, tolerances = bf.load(folder, "cpu"), json.loads(case["meta"].tobytes())
    feeds = {name: case[f"in/{name}"] for name in model.inputs}
    for _ in range(3):  # warm-up: fusion compiles only once a shape has repeated
        for number, result in enumerate(model.run(feeds).values()):
            want = case[f"out/{number}"]
            if result.shape != want.shape or not np.allclose(result, want, tolerances["rtol"], tolerances["atol"]):
                raise WrongResult(f"{folder.name} gave a wrong output {number}")

    def once() -> int:
        model.run(feeds)
        return 1

    return 1000 / rate(once, seconds)
