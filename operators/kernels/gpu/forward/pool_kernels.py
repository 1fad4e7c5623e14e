"""Max and average pooling, in the input's memory format."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.kernels.gpu.launching import (
    Launcher,
    aligned,
    around_cells,
    gpu_for,
    input_format,
    lanes,
    window_arguments,
)
from blobflow.operators.nn.windows.pool import AveragePool, MaxPool, Pool
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def choose(op: Pool, request: KernelRequest) -> Kernel | None:
    if (gpu := gpu_for(request)) is None or not isinstance(op, MaxPool | AveragePool):
        return None
    window = op.window(op.sizes(request.inputs[0].shape))
    if window.kernel == window.image and not any(window.before + window.after):
        return _GlobalPool(gpu, op, request)
    return _WindowPool(gpu, op, request, window) if len(window.image) <= 2 else None


class _GlobalPool(Kernel):
    def __init__(self, gpu: Gpu, op: Pool, request: KernelRequest) -> None:
        self.takes = self.gives = memory_format = input_format(op, request)
        self._launcher, self._is_max = Launcher(gpu, "columns", "pool_all", memory_format), isinstance(op, MaxPool)
        self._shape = around_cells(op, request.inputs[0].shape, memory_format)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.columns(self._shape, *inputs, *outputs, self._is_max)


class _WindowPool(Kernel):
    def __init__(self, gpu: Gpu, op: Pool, request: KernelRequest, window: Window) -> None:
        self.takes = self.gives = memory_format = input_format(op, request)
        *_, depth = around_cells(op, request.inputs[0].shape, memory_format)
        self._launcher = Launcher(gpu, "windows", "pool", memory_format, lanes(memory_format, depth))
        is_whole = isinstance(op, AveragePool) and (op.count_include_pad or not any(window.before + window.after))
        divisor = math.prod(window.kernel) if is_whole else 0
        self._arguments = *window_arguments(window), depth // self._launcher.lanes, isinstance(op, MaxPool), divisor

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        size = outputs[0].size // self._launcher.lanes
        self._launcher.each(size, aligned(inputs[0]), *outputs, size, *self._arguments)
