"""Softmax, and SoftmaxWithLoss with its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.gpu.launching import Launcher
from blobflow.operators.nn.softmax import Softmax
from blobflow.operators.train.cross_entropy import SoftmaxWithLoss, SoftmaxWithLossGradient
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class RowSoftmax(Kernel):
    """Its result is float32 at every precision, since half cannot hold small probabilities."""

    def __init__(self, gpu: Gpu, op: Softmax, request: KernelRequest) -> None:
        shape: Any = request.inputs[0].shape
        self._launcher = Launcher(gpu, "columns", "softmax")
        self._shape = math.prod(shape[: op.axis]), math.prod(shape[op.axis :]), 1

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.columns(self._shape, *inputs, *outputs)


def choose_loss(gpu: Gpu, op: SoftmaxWithLoss | SoftmaxWithLossGradient, request: KernelRequest) -> Kernel | None:
    """The loss takes two launches and its gradient one, for labels that are already checked, and without weights."""
    x, labels, *others = request.inputs
    rows, classes = elements(labels), elements(x) // elements(labels)
    if isinstance(op, SoftmaxWithLoss):
        return None if others else _Loss(gpu, rows, classes, op.scale / rows)
    return _LossGradient(gpu, classes, op.forward.scale / rows) if len(others) == 2 else None


class _Loss(Kernel):
    def __init__(self, gpu: Gpu, rows: int, classes: int, share: float) -> None:
        self._xp, self._rows, self._classes, self._share = gpu.xp, rows, classes, share
        self._softmax, self._sum = (Launcher(gpu, "columns", name) for name in ("softmax_loss", "sum_columns"))

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        losses = self._xp.empty(self._rows, np.float32)
        self._softmax.columns((self._rows, self._classes, 1), *inputs, outputs[0], losses, self._share)
        self._sum.columns((1, self._rows, 1), losses, outputs[1])


class _LossGradient(Kernel):
    def __init__(self, gpu: Gpu, classes: int, share: float) -> None:
        self._launcher, self._arguments = Launcher(gpu, "columns", "softmax_loss_gradient"), (classes, share)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._launcher.each(outputs[0].size, *inputs[1:], *outputs, outputs[0].size, *self._arguments)
