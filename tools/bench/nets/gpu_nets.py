"""N5, N6 and N11: models on the GPU, with their input already there."""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Precision
from blobflow.tools.bench import gpu_access
from blobflow.tools.bench.gpu_access import cuda_torch, require_gpu, torch_graph, wait_for_results
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, at_most, attempt, isolated, rate
from blobflow.tools.bench.nets import architectures, torch_architectures
from blobflow.tools.bench.nets.architectures import INPUT, MOBILENET_STAGES, OUTPUTS, RESNET50_STAGES, SAMPLE

EAGER, CAPTURED, COMPILED = "eager", "captured by hand", "torch.compile"
_CHECKED = 2  # samples whose logits are compared with the CPU's
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}  # relative to the largest logit


@dataclass(frozen=True)
class _Case:
    """A model and an input shape, with the logits that the CPU gives for the first samples."""

    target: str
    folder: Path
    torch_network: Callable[[], Any]
    shape: tuple[int, ...]
    want: Array
    calls: int  # between waits for the GPU
    seconds: float


def n5(settings: Settings) -> Iterator[Figure]:
    case = _resnet_case("N5", settings, 1)
    ours, ready = _our_figures(case, "tf32")
    yield from (ours, *ready)
    yield from _beside_pytorch(case, ours, CAPTURED, 2)


def n6(settings: Settings) -> Iterator[Figure]:
    case = _resnet_case("N6", settings, settings.sized(64, 2))
    ours, ready = _our_figures(case, "tf32")
    yield from (ours, *(at_most("N6", figure.what, figure.value or 0, "s", 3) for figure in ready))
    yield from _beside_pytorch(case, ours, CAPTURED, None)
    yield from _beside_pytorch(case, ours, COMPILED, 1.4)


def resnet(settings: Settings) -> Iterator[Figure]:
    """N5 and N6 in each precision, beside eager PyTorch in TF32. These figures have no targets."""
    precisions: tuple[Precision, ...] = "float32", "fp16"
    for target, batch in settings.sized({"N5": 1, "N6": 64}, {"N5": 1}).items():
        case = _resnet_case(target, settings, batch)
        yield (ours := _our_figures(case, "tf32")[0])
        yield from _beside_pytorch(case, ours, EAGER, None)
        yield from (_our_figures(case, precision)[0] for precision in precisions)


def n11(settings: Settings) -> Iterator[Figure]:
    """A MobileNetV2 and a transformer encoder at batch 16, beside the faster of PyTorch's two ways."""
    stages = settings.sized(MOBILENET_STAGES, ((4, 1, 1), (8, 2, 2)))
    (layers, length, width), side = settings.sized((4, 128, 512), (1, 8, 64)), settings.sized(SAMPLE[-1], 16)
    batch, ratios = settings.sized(16, 2), list[float | None]()
    precisions: tuple[Precision, ...] = "fp16", "tf32"
    cases = [
        _case("N11", settings, "encoder", (layers, width), (batch, length, width)),
        _case("N11", settings, "mobilenet", (stages,), (batch, SAMPLE[0], side, side)),
    ]
    for case, precision in itertools.product(cases, precisions):
        what = f"{case.folder.name}, batch {batch}, {precision}"
        yield (ours := _figures(case, f"Model.run, {what}", _ours, precision)[0])
        peer = partial(_pytorch, precision=precision)
        yield from (peers := [_figures(case, f"PyTorch, {way}, {what}", peer, way)[0] for way in (CAPTURED, COMPILED)])
        yield (ratio := against(ours, peers, None, f"  against the faster, {what}"))
        ratios.append(ratio.value)
    if all(ratios):
        mean = statistics.geometric_mean(filter(None, ratios))
        yield Figure("N11", "geometric mean against the faster", mean, "x", "at least 1.2x", mean >= 1.2)


def _resnet_case(target: str, settings: Settings, batch: int) -> _Case:
    stages, side = settings.sized(RESNET50_STAGES, ((4, 2, 1), (8, 1, 2))), settings.sized(SAMPLE[-1], 16)
    return _case(target, settings, "resnet50", (stages,), (batch, SAMPLE[0], side, side))


def _case(target: str, settings: Settings, name: str, sizes: tuple[Any, ...], shape: tuple[int, ...]) -> _Case:
    """`name` is that of the model's function in both `architectures` and `torch_architectures`."""
    require_gpu()
    folder, network = settings.folder / name, getattr(torch_architectures, name)
    if not (folder / "predict_net.pb").exists():  # the last file to be written
        getattr(architectures, name)(folder, *sizes)
    want = bf.load(folder, "cpu").run({INPUT: _data(shape)[:_CHECKED]})[OUTPUTS[0]]
    return _Case(target, folder, partial(network, *sizes), shape, want, settings.sized(40, 1), settings.seconds)


def _data(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _figures(case: _Case, what: str, contender: Callable[..., tuple[float, float]], way: str) -> list[Figure]:
    """Yields a contender's time per call and then, unless that was skipped or failed, its warm-up time."""
    ready = []

    def measure() -> float:
        milliseconds, seconds = isolated(contender, case, way)
        ready.append(Figure(case.target, f"{what}: ready from cold in", seconds, "s"))
        return milliseconds

    return [attempt(case.target, what, "ms", measure), *ready]


def _our_figures(case: _Case, precision: Precision) -> tuple[Figure, list[Figure]]:
    ours, *ready = _figures(case, f"Model.run, batch {case.shape[0]}, {precision}", _ours, precision)
    return ours, ready


def _beside_pytorch(case: _Case, ours: Figure, way: str, times: float | None) -> Iterator[Figure]:
    peer, *ready = _figures(case, f"PyTorch, {way}", _pytorch, way)
    yield from (peer, against(ours, [peer], times, "  against it"), *ready)


def _with_cold_caches(folder: Path) -> None:
    """Gives every library an empty kernel cache. Call it before they are imported, which is when they read these."""
    names = "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    os.environ.update(dict.fromkeys(names, tempfile.mkdtemp(dir=folder.parent)))


def _ours(case: _Case, precision: Precision) -> tuple[float, float]:
    _with_cold_caches(case.folder)
    # cuDNN's frontend imports PyTorch wherever it is installed, so no contender's time includes imports.
    with contextlib.suppress(ImportError):
        import cudnn  # noqa: F401
    model, gpu = bf.load(case.folder, "gpu", precision=precision), require_gpu()
    feeds = {INPUT: gpu.upload(_data(case.shape))}
    gpu.synchronize()
    return _measured(case, lambda: lambda: model.run(feeds)[OUTPUTS[0]], wait_for_results, precision)


def _pytorch(case: _Case, way: str, precision: Precision = "tf32") -> tuple[float, float]:
    _with_cold_caches(case.folder)
    torch, device = cuda_torch(), gpu_access.TORCH_DEVICE
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_grad_enabled(False)
    dtype = torch.float16 if precision == "fp16" else torch.float32
    memory_format = torch.channels_last if len(case.shape) == 4 else torch.preserve_format
    network = torch_architectures.with_weights(case.torch_network(), case.folder).eval()
    network = network.to(device, dtype, memory_format=memory_format)
    x = torch.from_numpy(_data(case.shape)).to(device, dtype, memory_format=memory_format)

    def start() -> Callable[[], Any]:
        call = partial(torch.compile(network, mode="reduce-overhead") if way == COMPILED else network, x)
        return torch_graph(call) if way == CAPTURED else call

    return _measured(case, start, torch.cuda.synchronize, precision)


def _measured(
    case: _Case, start: Callable[[], Callable[[], Any]], wait: Callable[[], None], precision: str
) -> tuple[float, float]:
    """Returns the milliseconds per call, and the seconds of the first three calls, which compile and capture."""
    begun, call = time.perf_counter(), start()

    def calls(count: int = case.calls) -> int:
        for _ in range(count):
            call()
        wait()
        return count

    calls(3)
    ready = time.perf_counter() - begun
    milliseconds = 1e3 / rate(calls, case.seconds)
    error = abs(np.array(call()[:_CHECKED].tolist()) - case.want).max()
    if not error <= _TOLERANCES[precision] * abs(case.want).max():
        raise WrongResult(f"the logits are off by {error:.2g}")
    return milliseconds, ready
