"""The gradients of max and average pooling, in X's memory format."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.kernels.gpu.launching import Launcher, around_cells, gpu_for, input_format, window_arguments
from blobflow.operators.nn.windows.pool import AveragePool, MaxPool, PoolGradient
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest, MemoryFormat


def choose(op: PoolGradient[Any], request: KernelRequest) -> Kernel | None:
    window = op.forward.window(op.forward.sizes(request.inputs[0].shape))
    if (gpu := gpu_for(request)) is None or len(window.image) > 2 or window.is_global:
        return None
    return _Unpool(gpu, op.forward, request, window)


class _Unpool(Kernel):
    formed = None

    def __init__(self, gpu: Gpu, pool: MaxPool | AveragePool, request: KernelRequest, window: Window) -> None:
        self.takes = self.gives = memory_format = MemoryFormat(input_format(pool, request).channels_last)
        *_, depth = around_cells(pool, request.inputs[0].shape, memory_format)
        divisor = math.prod(window.kernel) if isinstance(pool, AveragePool) and pool.count_include_pad else 0
        self._launcher = Launcher(gpu, "windows", "unpool")
        self._arguments = *window_arguments(window), depth, isinstance(pool, MaxPool), divisor

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.each(outputs[0].size, *inputs, *outputs, outputs[0].size, *self._arguments)
