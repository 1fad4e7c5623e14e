"""The gradients of convolutions: by cuDNN, or for a small layer by im2col and cuBLAS."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.operators.kernels.gpu.cudnn_plans import Plan, Problem, plan_for
from blobflow.operators.kernels.gpu.launching import (
    Launcher,
    aligned,
    around_cells,
    has_channels_last,
    window_arguments,
)
from blobflow.operators.kernels.gpu.per_operator import linear_kernels
from blobflow.operators.kernels.gpu.per_operator.conv_kernels import symmetrically_padded
from blobflow.operators.kernels.gpu.per_operator.linear_kernels import Matrices
from blobflow.operators.nn.windows.conv import ConvolutionGradient, ConvTransposeGradient
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest, MemoryFormat

_MAX_COLUMN_FLOATS = 1 << 23  # an im2col matrix of this size stays in the GPU's cache


def choose(gpu: Gpu, op: ConvolutionGradient[Any], request: KernelRequest) -> Kernel | None:
    conv, transposed = op.forward, isinstance(op, ConvTransposeGradient)
    x: Any = request.inputs[0].shape
    window, y = conv.window(conv.sizes(x)), request.inputs[2].shape
    channels, filters = map(conv.channels, (y, x) if transposed else (x, y))
    floats = x[0] * channels * math.prod(window.kernel) * (math.prod(window.output) + filters)
    is_simple = not (transposed or conv.channels_last) and conv.group == 1 and len(window.image) <= 2
    if is_simple and floats <= _MAX_COLUMN_FLOATS and (multiply := linear_kernels.multiplier(gpu, request.precision)):
        return _Im2col(gpu, op, request, window, multiply)
    if min(window.before) < 0 or len(window.image) > 3:
        return None
    # Gradients stay in float32, since small ones vanish in half precision.
    exact = request.precision == "float32"
    memory_format = MemoryFormat(not (exact or conv.channels_last))
    sizes = x[0], channels, filters, conv.group, symmetrically_padded(window)
    problem = Problem(*sizes, False, has_channels_last(conv, memory_format), "float32" if exact else "tf32")
    to_filters = plan_for(gpu, problem._replace(to_filters=True))
    to_input = plan_for(gpu, problem._replace(transposed=not transposed)) if op.to_input else None
    return (
        _Cudnn(gpu, op, request, memory_format, to_filters, to_input)
        if to_filters and (to_input or not op.to_input)
        else None
    )


class _Gradients(Kernel):
    formatted_inputs = None

    def __init__(
        self, gpu: Gpu, op: ConvolutionGradient[Any], request: KernelRequest, memory_format: MemoryFormat
    ) -> None:
        self.takes = self.gives = memory_format
        self._xp, self._op, self._sum = gpu.xp, op, Launcher(gpu, "columns", "sum_columns")
        self._planes = around_cells(op.forward, request.inputs[2].shape, memory_format)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        x, w, dy = map(aligned, inputs)
        self._compute(x, w, dy, outputs[0], outputs[-1] if self._op.to_input else None)
        if not self._op.no_bias:  # summed per sample first, to occupy the whole GPU
            sums = self._xp.empty((len(dy), outputs[1].size), np.float32)
            self._sum.columns(self._planes, dy, sums)
            self._sum.columns((1, len(dy), outputs[1].size), sums, outputs[1])

    def _compute(self, x: Array, w: Array, dy: Array, dw: Array, dx: Array | None) -> None:
        raise NotImplementedError


class _Cudnn(_Gradients):
    def __init__(
        self,
        gpu: Gpu,
        op: ConvolutionGradient[Any],
        request: KernelRequest,
        memory_format: MemoryFormat,
        to_filters: Plan,
        to_input: Plan | None,
    ) -> None:
        super().__init__(gpu, op, request, memory_format)
        self._weight_gradient, self._data_gradient = to_filters, to_input

    def _compute(self, x: Array, w: Array, dy: Array, dw: Array, dx: Array | None) -> None:
        if self._data_gradient:
            self._data_gradient.run([dy, w, dx])
        self._weight_gradient.run([dy, x, dw] if isinstance(self._op, ConvTransposeGradient) else [x, dy, dw])


class _Im2col(_Gradients):
    """im2col, then one GEMM for each sample.

    With few filters, a single GEMM that reduces over the whole batch would leave most of the GPU idle.
    """

    def __init__(
        self,
        gpu: Gpu,
        op: ConvolutionGradient[Any],
        request: KernelRequest,
        window: Window,
        multiply: Callable[..., None],
    ) -> None:
        super().__init__(gpu, op, request, PLAIN)
        self._unfold, self._fold = (Launcher(gpu, "windows", name) for name in ("unfold", "fold"))
        self._multiply, self._window = multiply, (*window_arguments(window), 1)
        self._positions = math.prod(window.output)

    def _compute(self, x: Array, w: Array, dy: Array, dw: Array, dx: Array | None) -> None:
        batch, filters, cells, positions = len(x), len(w), w.size // len(w), self._positions
        columns, each = (self._xp.empty((batch, cells, count), np.float32) for count in (positions, filters))
        rows = Matrices(batch, filters, positions, False)
        self._unfold.each(columns.size, x, columns, columns.size, *self._window)
        self._multiply(dy, columns, each, rows, Matrices(batch, cells, positions, True))
        self._sum.columns((1, batch, w.size), each, dw)
        if dx is not None:
            self._multiply(w, dy, columns, Matrices(1, filters, cells, True), rows)
            self._fold.each(dx.size, columns, dx, dx.size, *self._window)
