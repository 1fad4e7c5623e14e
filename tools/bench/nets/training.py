"""N7: a step of LeNet with momentum on the GPU. Ours reads an LMDB; PyTorch's batches are already on the GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench import gpu_access
from blobflow.tools.bench.gpu_access import cuda_torch, require_gpu, torch_graph
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, attempt, isolated, rate
from blobflow.tools.bench.nets.gpu_nets import CAPTURED, EAGER

BATCH, CLASSES = 64, 10
_RECORDS = 256 * BATCH
_RATE, _MOMENTUM = 0.01, 0.9


class _Timing(NamedTuple):
    batch: int
    steps: int  # between waits for the GPU
    most_loss: float  # the highest final loss that passes; guessing gives 2.3
    seconds: float


def n7(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    path = write_records(settings.folder / "patterns.lmdb", settings.sized(_RECORDS, 4 * BATCH))
    timing = settings.sized(_Timing(BATCH, 100, 0.5, settings.seconds), _Timing(4, 1, 5, settings.seconds))
    measure = partial(isolated, _ours, path, timing)
    yield (ours := attempt("N7", f"Workspace.run, batch {timing.batch}, with the reader", "ms", measure))
    for way, times in ((EAGER, 6), (CAPTURED, None)):
        yield (peer := attempt("N7", f"PyTorch, {way}, no reader", "ms", partial(isolated, _pytorch, way, timing)))
        yield against(ours, [peer], times, "  against it")


def _samples(count: int) -> tuple[Array, Array]:
    """Returns images and labels. Each class is its own pattern under noise, so correct steps lower the loss."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(0, 128, (CLASSES, 1, 28, 28), np.uint8), rng.integers(0, CLASSES, count, np.int32)
    return patterns[labels] + rng.integers(0, 128, (count, 1, 28, 28), np.uint8), labels


def write_records(path: Path, count: int = _RECORDS) -> Path:
    pixels, labels = _samples(count)
    bf.write_db({"image": pixels, "label": labels}, path, db_type="lmdb", overwrite=True)
    return path


def lenet(path: Path, batch: int = BATCH) -> tuple[bf.Net, str]:
    """Returns LeNet with its optimizer, and the name of its loss blob."""
    net = bf.Net("lenet")
    pixels, labels = net.read(path, batch_size=batch, shuffle=True, epochs=0)
    x = net.Scale(net.Cast(pixels, to="float"), scale=1 / 256)

    def weights(name: str, *shape: int) -> tuple[str, str]:
        return net.param(f"{name}_w", shape), net.param(f"{name}_b", shape[0])

    x = net.MaxPool(net.Conv(x, *weights("conv1", 20, 1, 5, 5), kernel=5), kernel=2, stride=2)
    x = net.MaxPool(net.Conv(x, *weights("conv2", 50, 20, 5, 5), kernel=5), kernel=2, stride=2)
    x = net.Relu(net.FC(x, *weights("fc1", 500, 800)))
    _, loss = net.SoftmaxWithLoss(net.FC(x, *weights("fc2", CLASSES, 500)), labels)
    bf.add_optimizer(net, loss, "sgd", _RATE, momentum=_MOMENTUM)
    return net, str(loss)


def _measured(steps: Callable[[int], float], timing: _Timing) -> float:
    """Returns the milliseconds per step. `steps(count)` runs that many, waits, and returns the last loss."""
    steps(timing.steps)
    milliseconds = 1e3 / rate(lambda: (steps(timing.steps), timing.steps)[1], timing.seconds)
    if not (loss := steps(1)) < timing.most_loss:
        raise WrongResult(f"the loss is still {loss:.2g}")
    return milliseconds


def _ours(path: Path, timing: _Timing) -> float:
    net, loss = lenet(path, timing.batch)
    with bf.Workspace("gpu") as ws:
        ws.run(net.init)
        return _measured(lambda count: float((ws.run(net, count, fetch=[loss]) or {})[loss]), timing)


def _pytorch(way: str, timing: _Timing) -> float:
    torch, device = cuda_torch(), gpu_access.TORCH_DEVICE
    nn = torch.nn
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()
    network = nn.Sequential(*features, nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, CLASSES)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), _RATE, _MOMENTUM)
    pixels, labels = (torch.from_numpy(array).to(device) for array in _samples(timing.batch))
    labels = labels.long()

    def step() -> Any:
        optimizer.zero_grad()
        loss: Any = nn.functional.cross_entropy(network(pixels / 256), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    call = torch_graph(step) if way == CAPTURED else step
    return _measured(lambda count: float([call() for _ in range(count)][-1]), timing)
