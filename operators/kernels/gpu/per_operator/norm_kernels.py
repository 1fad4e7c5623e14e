"""LRN and InstanceNorm, in their input's memory format."""

from collections.abc import Sequence
from typing import Any

from blobflow.operators.kernels.gpu.launching import Launcher, around_cells, around_channels, input_format
from blobflow.operators.nn.norms.local_norm import LRN
from blobflow.operators.nn.norms.norm import InstanceNorm
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def choose(gpu: Gpu, op: Operator, request: KernelRequest) -> Kernel | None:
    if isinstance(op, LRN):
        return _Lrn(gpu, op, request)
    return _InstanceNorm(gpu, op, request) if isinstance(op, InstanceNorm) and len(request.outputs) == 1 else None


class _Lrn(Kernel):
    def __init__(self, gpu: Gpu, op: LRN, request: KernelRequest) -> None:
        self.takes = self.gives = memory_format = input_format(op, request)
        self._launcher = Launcher(gpu, "lrn", "lrn", memory_format)
        _, channels, inner = around_channels(op, request.inputs[0].shape, memory_format)
        span = min(op.size, 2 * channels + 1)  # a longer window covers no more channels
        self._arguments = channels, inner, span, op.alpha / op.size, float(op.bias), float(op.beta)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        y, scales = (*outputs, None)[:2]
        self._launcher.each(inputs[0].size, inputs[0], y, scales, inputs[0].size, *self._arguments)


class _InstanceNorm(Kernel):
    def __init__(self, gpu: Gpu, op: InstanceNorm, request: KernelRequest) -> None:
        self.takes = self.gives = memory_format = input_format(op, request)
        self._launcher, self._epsilon = Launcher(gpu, "columns", "instance_norm", memory_format), float(op.epsilon)
        self._shape = around_cells(op, request.inputs[0].shape, memory_format)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.columns(self._shape, *inputs, *outputs, inputs[1].size, self._epsilon)
