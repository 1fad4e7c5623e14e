"""Max and average pooling and their gradients, in the input's memory format."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.kernels.gpu.launching import (
    Launcher,
    aligned,
    around_cells,
    input_format,
    lanes,
    window_arguments,
)
from blobflow.operators.nn.windows.pool import AveragePool, MaxPool, Pool, PoolGradient
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest, MemoryFormat


def choose(gpu: Gpu, op: Pool, request: KernelRequest) -> Kernel | None:
    if not isinstance(op, MaxPool | AveragePool):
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


def choose_gradient(gpu: Gpu, op: PoolGradient[Any], request: KernelRequest) -> Kernel | None:
    window = op.forward.window(op.forward.sizes(request.inputs[0].shape))
    if len(window.image) > 2 or window.is_global:
        return None
    return _Unpool(gpu, op.forward, request, window)


class _Unpool(Kernel):
    formatted_inputs = None

    def __init__(self, gpu: Gpu, pool: MaxPool | AveragePool, request: KernelRequest, window: Window) -> None:
        self.takes = self.gives = memory_format = MemoryFormat(input_format(pool, request).channels_last)
        *_, depth = around_cells(pool, request.inputs[0].shape, memory_format)
        divisor = math.prod(window.kernel) if isinstance(pool, AveragePool) and pool.count_include_pad else 0
        self._launcher = Launcher(gpu, "windows", "unpool")
        self._arguments = *window_arguments(window), depth, isinstance(pool, MaxPool), divisor

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.each(outputs[0].size, *inputs, *outputs, outputs[0].size, *self._arguments)
