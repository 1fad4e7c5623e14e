"""N7: a step of LeNet with momentum on the GPU. Ours reads an LMDB; PyTorch's batches are already on the GPU."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.values import Array
from blobflow.tools.bench.gpu_nets import CAPTURED, EAGER
from blobflow.tools.bench.harness import Figure, Settings, Skip, WrongResult, against, isolated, rate, require
from blobflow.tools.bench.streaming import require_gpu

BATCH, CLASSES = 64, 10
_RECORDS, _STEPS = 256 * BATCH, 100  # steps between waits for the GPU
_RATE, _MOMENTUM = 0.01, 0.9
_LEARNT = 0.5  # a loss; guessing gives 2.3


def n7(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    path = write_records(settings.folder / "patterns.lmdb")
    yield (
        ours := Figure(
            "N7", f"Workspace.run, batch {BATCH}, with the reader", isolated(_ours, path, settings.seconds), "ms"
        )
    )
    for way, goal in ((EAGER, 5), (CAPTURED, None)):
        try:
            peer = Figure("N7", f"PyTorch, {way}, without a reader", isolated(_pytorch, way, settings.seconds), "ms")
        except Skip as skip:
            yield Figure("N7", f"PyTorch, {way}", None, goal=f"skipped: {skip}")
            continue
        yield from (peer, against(ours, [peer], goal))


def _samples(count: int) -> tuple[Array, Array]:
    """Each class is a pattern of its own under noise, so that a falling loss shows the steps to be right."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(0, 128, (CLASSES, 1, 28, 28), np.uint8), rng.integers(0, CLASSES, count, np.int32)
    return patterns[labels] + rng.integers(0, 128, (count, 1, 28, 28), np.uint8), labels


def write_records(path: Path, count: int = _RECORDS) -> Path:
    pixels, labels = _samples(count)
    bf.write_db({"image": pixels, "label": labels}, path, db_type="lmdb", overwrite=True)
    return path


def lenet(path: Path) -> tuple[bf.Net, str]:
    """The net with its optimizer, and its loss."""
    net = bf.Net("lenet")
    pixels, labels = net.read(path, batch_size=BATCH, shuffle=True, epochs=0)
    x = net.Scale(net.Cast(pixels, to="float"), scale=1 / 256)

    def weights(name: str, *shape: int) -> tuple[str, str]:
        return net.param(f"{name}_w", shape), net.param(f"{name}_b", shape[0])

    x = net.MaxPool(net.Conv(x, *weights("conv1", 20, 1, 5, 5), kernel=5), kernel=2, stride=2)
    x = net.MaxPool(net.Conv(x, *weights("conv2", 50, 20, 5, 5), kernel=5), kernel=2, stride=2)
    x = net.Relu(net.FC(x, *weights("fc1", 500, 800)))
    _, loss = net.SoftmaxWithLoss(net.FC(x, *weights("fc2", CLASSES, 500)), labels)
    bf.add_optimizer(net, loss, "sgd", _RATE, momentum=_MOMENTUM)
    return net, str(loss)


def _measured(steps: Callable[[int], float], seconds: float) -> float:
    """Milliseconds a step. `steps` makes that many, and gives the last loss, for which it waits."""
    steps(_STEPS)
    milliseconds = 1e3 / rate(lambda: (steps(_STEPS), _STEPS)[1], seconds)
    if not (loss := steps(1)) < _LEARNT:
        raise WrongResult(f"the loss is still {loss:.2g}")
    return milliseconds


def _ours(path: Path, seconds: float) -> float:
    net, loss = lenet(path)
    with bf.Workspace("gpu") as ws:
        ws.run(net.init)
        return _measured(lambda count: float((ws.run(net, count, fetch=[loss]) or {})[loss]), seconds)


def _pytorch(way: str, seconds: float) -> float:
    require("torch", "PyTorch")
    import torch
    from torch import nn

    if not torch.cuda.is_available():
        raise Skip("this PyTorch has no CUDA")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()
    network = nn.Sequential(*features, nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, CLASSES)).cuda()
    optimizer = torch.optim.SGD(network.parameters(), _RATE, _MOMENTUM)
    pixels, labels = (torch.from_numpy(array).cuda() for array in _samples(BATCH))
    labels = labels.long()

    def step() -> Any:
        optimizer.zero_grad()
        loss: Any = nn.functional.cross_entropy(network(pixels / 256), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    call: Callable[[], Any] = step
    if way == CAPTURED:
        stream: Any = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # PyTorch asks for a warm-up on a side stream
            for _ in range(3):
                step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()

        def call() -> Any:
            graph.replay()
            return result

    return _measured(lambda count: float([call() for _ in range(count)][-1]), seconds)
