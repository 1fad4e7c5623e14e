"""N5 and N6: ResNet-50 on the GPU in TF32, with its input already there."""

import contextlib
import os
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
from blobflow.tools.bench.nets.architectures import INPUT, OUTPUTS, RESNET50_STAGES, SAMPLE, Stages, images, resnet50

EAGER, CAPTURED, COMPILED = "eager", "captured by hand", "torch.compile"
_CHECKED = 2  # samples whose logits are compared with the CPU's
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}  # relative to the largest logit


@dataclass(frozen=True)
class _Case:
    """A model and a batch size, with the logits that the CPU gives for the first samples."""

    target: str
    folder: Path
    stages: Stages
    batch: int
    side: int  # of the images
    want: Array
    calls: int  # between waits for the GPU
    seconds: float


def n5(settings: Settings) -> Iterator[Figure]:
    case = _case("N5", settings, 1)
    ours, ready = _our_figures(case, "tf32")
    yield from (ours, *ready)
    yield from _beside_pytorch(case, ours, CAPTURED, 2)


def n6(settings: Settings) -> Iterator[Figure]:
    case = _case("N6", settings, settings.sized(64, 2))
    ours, ready = _our_figures(case, "tf32")
    yield from (ours, *(at_most("N6", figure.what, figure.value or 0, "s", 3) for figure in ready))
    yield from _beside_pytorch(case, ours, CAPTURED, None)
    yield from _beside_pytorch(case, ours, COMPILED, 1.4)


def resnet(settings: Settings) -> Iterator[Figure]:
    """N5 and N6 in each precision, beside eager PyTorch in TF32. These figures have no targets."""
    precisions: tuple[Precision, ...] = "float32", "fp16"
    for target, batch in settings.sized({"N5": 1, "N6": 64}, {"N5": 1}).items():
        case = _case(target, settings, batch)
        yield (ours := _our_figures(case, "tf32")[0])
        yield from _beside_pytorch(case, ours, EAGER, None)
        yield from (_our_figures(case, precision)[0] for precision in precisions)


def _case(target: str, settings: Settings, batch: int) -> _Case:
    require_gpu()
    folder = settings.folder / "resnet50"
    stages, side = settings.sized(RESNET50_STAGES, ((4, 2, 1), (8, 1, 2))), settings.sized(SAMPLE[-1], 16)
    if not (folder / "predict_net.pb").exists():  # the last file to be written
        resnet50(folder, stages)
    want = bf.load(folder, "cpu").run({INPUT: images(min(batch, _CHECKED), side)})[OUTPUTS[0]]
    return _Case(target, folder, stages, batch, side, want, settings.sized(40, 1), settings.seconds)


def _figures(case: _Case, what: str, contender: Callable[..., tuple[float, float]], way: str) -> list[Figure]:
    """Yields a contender's time per call and then, unless that was skipped or failed, its warm-up time."""
    ready = []

    def measure() -> float:
        milliseconds, seconds = isolated(contender, case, way)
        ready.append(Figure(case.target, f"{what}: ready from cold in", seconds, "s"))
        return milliseconds

    return [attempt(case.target, what, "ms", measure), *ready]


def _our_figures(case: _Case, precision: Precision) -> tuple[Figure, list[Figure]]:
    ours, *ready = _figures(case, f"Model.run, batch {case.batch}, {precision}", _ours, precision)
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
    feeds = {INPUT: gpu.upload(images(case.batch, case.side))}
    gpu.synchronize()
    return _measured(case, lambda: lambda: model.run(feeds)[OUTPUTS[0]], wait_for_results, precision)


def _pytorch(case: _Case, way: str) -> tuple[float, float]:
    _with_cold_caches(case.folder)
    torch, device = cuda_torch(), gpu_access.TORCH_DEVICE
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_grad_enabled(False)
    network = _torch_resnet(case).eval().to(device, memory_format=torch.channels_last)
    x = torch.from_numpy(images(case.batch, case.side)).to(device).contiguous(memory_format=torch.channels_last)

    def start() -> Callable[[], Any]:
        call = partial(torch.compile(network, mode="reduce-overhead") if way == COMPILED else network, x)
        return torch_graph(call) if way == CAPTURED else call

    return _measured(case, start, torch.cuda.synchronize, "tf32")


def _torch_resnet(case: _Case) -> Any:
    """Builds torchvision's layers with the case's weights, which are stored in the same order. It returns logits."""
    import torch
    from torch import nn

    def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):  # type: ignore[misc]
        def __init__(self, inputs: int, width: int, stride: int, projects: bool) -> None:
            super().__init__()
            narrow = *conv(inputs, width, 1), nn.ReLU(True), *conv(width, width, 3, stride), nn.ReLU(True)
            self.residual = nn.Sequential(*narrow, *conv(width, 4 * width, 1))
            self.shortcut = nn.Sequential(*conv(inputs, 4 * width, 1, stride)) if projects else nn.Identity()

        def forward(self, x: Any) -> Any:
            return self.residual(x).add_(self.shortcut(x)).relu_()

    layers, channels = [*conv(SAMPLE[0], 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in case.stages:
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 1 if block else stride, projects=not block))
            channels = 4 * width
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    model = bf.load(case.folder, "cpu")
    ours = (model.params[name] for name in model.net.external_input if name != INPUT)
    theirs = (tensor for tensor in network.state_dict().values() if tensor.ndim)
    for tensor, array in zip(theirs, ours, strict=True):
        tensor.copy_(torch.tensor(array))
    return network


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
