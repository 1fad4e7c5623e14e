"""How the GPU benchmarks reach the GPU, through blobflow and through PyTorch.

A rehearsal replaces `TORCH_DEVICE` and the helpers for CuPy and PyTorch, so CUDA-only calls belong here.
"""

from collections.abc import Callable
from typing import Any, cast

import blobflow as bf
from blobflow.runtime.devices import Gpu, get_device
from blobflow.tools.bench.harness import Skip, imported

TORCH_DEVICE = "cuda"
_WARM_UP_CALLS = 3


def require_gpu() -> Gpu:
    try:
        return cast(Gpu, get_device("gpu:0"))
    except bf.DeviceError as error:
        raise Skip(error.message) from None


def wait_for_results() -> None:
    """Blocks until every array that blobflow has handed out is written. Batches that are read ahead go on loading."""
    gpu = require_gpu()
    gpu.finish(gpu.record(gpu.callers_stream()[0]))


def cupy_cuda() -> Any:
    """CuPy's module of streams and events, for a peer that is given a stream."""
    return require_gpu().xp.cuda


def cuda_torch() -> Any:
    """The `torch` module, if it is installed and can use the GPU."""
    torch = imported("torch", "PyTorch")
    if not torch.cuda.is_available():
        raise Skip("this PyTorch has no CUDA")
    return torch


def torch_graph(work: Callable[[], Any]) -> Callable[[], Any]:
    """Captures PyTorch's `work` as a CUDA graph. The function returned replays it, and gives its result."""
    import torch

    side_stream = torch.cuda.Stream()  # PyTorch asks for a warm-up on a side stream
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(_WARM_UP_CALLS):
            work()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Any:
        graph.replay()
        return result

    return replay
