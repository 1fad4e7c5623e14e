"""N5 and N6: ResNet-50 on the GPU in TF32, with its input already there."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.devices import get_device
from blobflow.runtime.tuning import Precision
from blobflow.runtime.values import Array
from blobflow.tools.bench.architectures import INPUT, OUTPUTS, images, resnet50
from blobflow.tools.bench.harness import Figure, Settings, Skip, WrongResult, against, at_most, isolated, rate, require
from blobflow.tools.bench.streaming import require_gpu

EAGER, CAPTURED, COMPILED = "eager", "captured by hand", "torch.compile"
_CALLS = 20  # between waits for the GPU
_CHECKED = 2  # samples, against the CPU
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}  # of the largest logit


def n5(settings: Settings) -> Iterator[Figure]:
    return _beside_pytorch("N5", settings, 1, {EAGER: 5, CAPTURED: 1.7, COMPILED: None})


def n6(settings: Settings) -> Iterator[Figure]:
    return _beside_pytorch("N6", settings, 64, {EAGER: 2.2, CAPTURED: None, COMPILED: 1.25})


def _beside_pytorch(target: str, settings: Settings, batch: int, goals: Mapping[str, float | None]) -> Iterator[Figure]:
    require_gpu()
    folder = settings.folder / "resnet50"
    folder = folder if folder.exists() else resnet50(folder)
    want = bf.load(folder, "cpu").run({INPUT: images(batch)[:_CHECKED]})[OUTPUTS[0]]
    milliseconds, ready = isolated(_ours, folder, batch, "tf32", want, settings.seconds)
    yield (ours := Figure(target, f"Model.run, batch {batch}, TF32", milliseconds, "ms"))
    yield at_most(target, "  ready, from a cold kernel cache, in", ready, "s", 3)
    for way, goal in goals.items():
        try:
            milliseconds, ready = isolated(_pytorch, folder, batch, way, want, settings.seconds)
        except Skip as skip:
            yield Figure(target, f"PyTorch, {way}", None, goal=f"skipped: {skip}")
            continue
        yield (peer := Figure(target, f"PyTorch, {way} (ready in {ready:.1f} s)", milliseconds, "ms"))
        yield against(ours, [peer], goal)
    for precision in ("float32", "fp16"):
        milliseconds, _ = isolated(_ours, folder, batch, precision, want, settings.seconds)
        yield Figure(target, f"Model.run, batch {batch}, {precision}", milliseconds, "ms")


def _with_cold_caches(folder: Path) -> None:
    """Before the libraries are imported, which is when they read these."""
    names = "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    os.environ.update(dict.fromkeys(names, tempfile.mkdtemp(dir=folder.parent)))


def _ours(folder: Path, batch: int, precision: Precision, want: Array, seconds: float) -> tuple[float, float]:
    _with_cold_caches(folder)
    # cuDNN's frontend imports PyTorch wherever it is installed. Nobody is charged for imports.
    with contextlib.suppress(ImportError):
        import cudnn  # noqa: F401
    model, cupy = bf.load(folder, "gpu", precision=precision), get_device("gpu:0").xp
    feeds = {INPUT: cupy.asarray(images(batch))}
    wait = cupy.cuda.runtime.deviceSynchronize
    return _measured(lambda: lambda: model.run(feeds)[OUTPUTS[0]], wait, want, precision, seconds)


def _pytorch(folder: Path, batch: int, way: str, want: Array, seconds: float) -> tuple[float, float]:
    _with_cold_caches(folder)
    require("torchvision", "torchvision")
    import torch

    if not torch.cuda.is_available():
        raise Skip("this PyTorch has no CUDA")
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_grad_enabled(False)
    network = _torchvision_resnet50(folder)
    x = torch.from_numpy(images(batch)).cuda().contiguous(memory_format=torch.channels_last)

    def start() -> Callable[[], Any]:
        if way != CAPTURED:
            return partial(network if way == EAGER else torch.compile(network, mode="reduce-overhead"), x)
        network(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = network(x)
        return lambda: (graph.replay(), results)[1]

    return _measured(start, torch.cuda.synchronize, want, "tf32", seconds)


def _torchvision_resnet50(folder: Path) -> Any:
    """With our weights, which the files hold in the order of its layers, and with the logits alone as its result."""
    import torch
    import torchvision

    model, network = bf.load(folder, "cpu"), torchvision.models.resnet50()
    ours = (model.params[name] for name in model.net.external_input if name != INPUT)
    theirs = (tensor for tensor in network.state_dict().values() if tensor.ndim)
    for tensor, array in zip(theirs, ours, strict=True):
        tensor.copy_(torch.tensor(array))
    return network.cuda().eval().to(memory_format=torch.channels_last)


def _measured(
    start: Callable[[], Callable[[], Any]], wait: Callable[[], None], want: Array, precision: str, seconds: float
) -> tuple[float, float]:
    """Milliseconds a call, and seconds until three calls are done, by when everyone has compiled and captured."""
    begun, call = time.perf_counter(), start()

    def calls(count: int = _CALLS) -> int:
        for _ in range(count):
            call()
        wait()
        return count

    calls(3)
    ready = time.perf_counter() - begun
    milliseconds = 1e3 / rate(calls, seconds)
    error = abs(np.array(call()[:_CHECKED].tolist()) - want).max()
    if not error <= _TOLERANCES[precision] * abs(want).max():
        raise WrongResult(f"the logits are off by {error:.2g}")
    return milliseconds, ready
