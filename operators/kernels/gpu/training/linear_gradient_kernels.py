"""The gradients of FC, through cuBLAS."""

from collections.abc import Callable, Sequence
from typing import Any

from blobflow.operators.base import elements
from blobflow.operators.kernels.gpu.forward import linear_kernels
from blobflow.operators.kernels.gpu.forward.linear_kernels import Matrices
from blobflow.operators.kernels.gpu.launching import Launcher, gpu_for
from blobflow.operators.math.linear import FCGradient
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def choose(op: FCGradient, request: KernelRequest) -> Kernel | None:
    if (gpu := gpu_for(request)) is None or (multiply := linear_kernels.multiplier(gpu, request.precision)) is None:
        return None
    return _Gradients(gpu, multiply, request)


class _Gradients(Kernel):
    def __init__(self, gpu: Gpu, multiply: Callable[..., None], request: KernelRequest) -> None:
        (_, w, dy), width = map(elements, request.inputs), elements(request.outputs[1])
        self._multiply, self._sum = multiply, Launcher(gpu, "columns", "sum_columns")
        self._sizes = dy // width, w // width, width

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        (x, w, dy), (dw, db, *dx), (rows, features, width) = inputs, outputs, self._sizes
        if dx:
            self._multiply(dy, w, *dx, Matrices(1, rows, width, False), Matrices(1, width, features, False))
        self._multiply(dy, x, dw, Matrices(1, rows, width, True), Matrices(1, rows, features, False))
        self._sum.columns((1, rows, width), dy, db)
