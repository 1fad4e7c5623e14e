"""Convolutions with their epilogues: a cuDNN plan, or the depthwise kernel in windows.cu."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blobflow.operators.kernels.gpu.cudnn_plans import FUSED_BOUNDS, Plan, Problem, plan_for
from blobflow.operators.kernels.gpu.launching import (
    Launcher,
    aligned,
    around_cells,
    around_channels,
    has_channels_last,
    lanes,
    window_arguments,
)
from blobflow.operators.kernels.gpu.per_operator.weights import EpiloguePass, bounds, folded_bias, repacked
from blobflow.operators.nn.windows.conv import Conv, ConvTranspose
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel, KernelRequest, MemoryFormat, storage_for


def choose(gpu: Gpu, op: Conv | ConvTranspose, request: KernelRequest) -> Kernel | None:
    x: Any = request.inputs[0].shape
    y = request.outputs[0].shape
    window, transposed = op.window(op.sizes(x)), isinstance(op, ConvTranspose)
    # Tensor cores need channels-last. In float32, which does not use them, cuDNN is faster channels-first.
    memory_format = MemoryFormat(
        request.precision != "float32" and not op.channels_last, storage_for(request.precision)
    )
    channels, filters = (op.channels(y), op.channels(x)) if transposed else (op.channels(x), op.channels(y))
    if not transposed and op.group == channels == filters > 1 and len(window.image) <= 2:
        return _Depthwise(gpu, op, request, memory_format, window)
    if min(window.before) < 0 or len(window.image) > 3:
        return None
    if not transposed and op.group == 1 and request.precision != "float32":
        channels += -channels % lanes(
            memory_format, 0
        )  # pad, since tensor cores cannot load, say, an image's 3 channels
    problem = Problem(
        x[0],
        channels,
        filters,
        op.group,
        symmetrically_padded(window),
        transposed,
        has_channels_last(op, memory_format),
        request.precision,
    )
    fused = problem._replace(fused=True, residual=request.epilogue.residual, bounds=bounds(request.epilogue))
    # cuDNN accepts other epilogues too, but runs them by a general kernel that is tens of times slower.
    fuses = not transposed and op.group == 1 and fused.bounds in FUSED_BOUNDS
    for attempt in (fused, problem) if fuses else (problem,):
        if plan := plan_for(gpu, attempt):
            return _Cudnn(gpu, op, request, memory_format, attempt, plan)
    return None


def symmetrically_padded(window: Window) -> Window:
    """Returns the window with symmetric padding wherever that gives the same output, since few plans take other."""
    after = list(window.after)
    for dim, (size, before, stride) in enumerate(zip(window.image, window.before, window.strides, strict=True)):
        span = (window.kernel[dim] - 1) * window.dilations[dim] + 1
        if (size + 2 * before - span) // stride + 1 == window.output[dim]:
            after[dim] = before
    return replace(window, after=tuple(after))


class _Convolution(Kernel):
    def __init__(self, gpu: Gpu, op: Conv | ConvTranspose, request: KernelRequest, memory_format: MemoryFormat) -> None:
        self._gpu, self._op, self._outputs = gpu, op, op.channels(request.outputs[0].shape)
        self.takes = self.gives = memory_format
        self.weights = range(1, len(request.inputs))

    def _by_cell(self, array: Array, channels_last: bool) -> Array:
        """Returns a view of a batch or of filters as (n, pixels, channels)."""
        if channels_last:
            return array.reshape(len(array), -1, array.shape[-1])
        return array.reshape(*array.shape[:2], -1).transpose(0, 2, 1)


class _Cudnn(_Convolution):
    """Runs a cuDNN plan, and then the epilogue as a separate pass unless the plan has fused it."""

    def __init__(
        self,
        gpu: Gpu,
        op: Conv | ConvTranspose,
        request: KernelRequest,
        memory_format: MemoryFormat,
        problem: Problem,
        plan: Plan,
    ) -> None:
        super().__init__(gpu, op, request, memory_format)
        self._problem, self._plan = problem, plan
        _, channels, inner = around_channels(op, request.outputs[0].shape, memory_format)
        self._epilogue = None if problem.fused else EpiloguePass(gpu, memory_format, channels, inner, request.epilogue)
        pads = not problem.transposed and problem.channels != op.channels(request.inputs[0].shape)
        self._padded = problem.channels if pads else 0
        if pads and not request.epilogue.residual:  # the copy that pads X also converts its memory format
            self.takes = MemoryFormat(
                memory_format.channels_last and request.formats[0].channels_last, request.formats[0].storage
            )

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Any, ...]:
        # A transposed convolution's filters have the input channels on axis 0, so its scale is applied by the epilogue
        # pass and not folded into them.
        early, late = (None, scale) if self._problem.transposed else (scale, None)
        w = self._by_cell(weights[0], self._op.channels_last)
        filters = repacked(
            self._gpu, w if self._problem.channels_last else w.transpose(0, 2, 1), self.gives, self._padded, early
        )
        return filters, late, folded_bias(self._gpu, weights[1:], scale, shift, self._outputs, self.gives)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Array | None, outputs: Sequence[Array]) -> None:
        (x,), (filters, scale, bias), (y,) = inputs, prepared, outputs
        if self._padded:
            x = repacked(self._gpu, self._by_cell(x, has_channels_last(self._op, self.takes)), self.gives, self._padded)
        if self._epilogue:
            self._plan.run([aligned(x), filters, y])
            self._epilogue(y, scale, bias, residual)
        else:
            self._plan.run([aligned(x), filters, *([] if residual is None else [aligned(residual)]), bias, y])


class _Depthwise(_Convolution):
    def __init__(
        self, gpu: Gpu, op: Conv | ConvTranspose, request: KernelRequest, memory_format: MemoryFormat, window: Window
    ) -> None:
        super().__init__(gpu, op, request, memory_format)
        *_, depth = around_cells(op, request.inputs[0].shape, memory_format)
        self._launcher = Launcher(gpu, "windows", "depthwise", memory_format, lanes(memory_format, depth))
        shape = *window_arguments(window), depth // self._launcher.lanes, self._outputs // depth
        self._arguments, self._taps = (*shape, *bounds(request.epilogue)), math.prod(window.kernel)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        scaled = repacked(self._gpu, weights[0].reshape(-1, 1, self._taps), MemoryFormat(), scale=scale)
        filters = repacked(self._gpu, scaled.transpose(1, 2, 0), self.gives)
        return filters, folded_bias(self._gpu, weights[1:], scale, shift, self._outputs, self.gives)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Array | None, outputs: Sequence[Array]) -> None:
        size = outputs[0].size // self._launcher.lanes
        self._launcher.each(size, aligned(inputs[0]), *prepared, aligned(residual), *outputs, size, *self._arguments)
