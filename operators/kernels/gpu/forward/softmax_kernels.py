"""Softmax as one kernel. Its result is float32 at every precision, since half cannot hold small probabilities."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.kernels.gpu.launching import Launcher, gpu_for
from blobflow.operators.nn.softmax import Softmax
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def choose(op: Softmax, request: KernelRequest) -> Kernel | None:
    gpu = gpu_for(request)
    return _Softmax(gpu, request.inputs[0].shape, op.axis) if gpu else None


class _Softmax(Kernel):
    def __init__(self, gpu: Gpu, shape: Any, axis: int) -> None:
        self._launcher = Launcher(gpu, "columns", "softmax")
        self._shape = math.prod(shape[:axis]), math.prod(shape[axis:]), 1

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.columns(self._shape, *inputs, *outputs)
