"""SoftmaxWithLoss (two launches) and its gradient (one), for labels that are already checked, and without weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.gpu.launching import Launcher, gpu_for
from blobflow.operators.train.cross_entropy import SoftmaxWithLoss, SoftmaxWithLossGradient
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def choose(op: SoftmaxWithLoss | SoftmaxWithLossGradient, request: KernelRequest) -> Kernel | None:
    x, labels, *others = request.inputs
    if (gpu := gpu_for(replace(request, inputs=[x]))) is None:
        return None
    rows, classes = elements(labels), elements(x) // elements(labels)
    if isinstance(op, SoftmaxWithLoss):
        return None if others else _Loss(gpu, rows, classes, op.scale / rows)
    return _Gradient(gpu, classes, op.forward.scale / rows) if len(others) == 2 else None


class _Loss(Kernel):
    def __init__(self, gpu: Gpu, rows: int, classes: int, share: float) -> None:
        self._xp, self._rows, self._classes, self._share = gpu.xp, rows, classes, share
        self._softmax, self._sum = (Launcher(gpu, "columns", name) for name in ("softmax_loss", "sum_columns"))

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        losses = self._xp.empty(self._rows, np.float32)
        self._softmax.columns((self._rows, self._classes, 1), *inputs, outputs[0], losses, self._share)
        self._sum.columns((1, self._rows, 1), losses, outputs[1])


class _Gradient(Kernel):
    def __init__(self, gpu: Gpu, classes: int, share: float) -> None:
        self._launcher, self._arguments = Launcher(gpu, "columns", "softmax_loss_gradient"), (classes, share)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.each(outputs[0].size, *inputs[1:], *outputs, outputs[0].size, *self._arguments)
