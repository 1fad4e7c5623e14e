"""Pooling and depthwise convolution, channels-last: windows that slide over each channel separately."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import (
    MOVE_WORK,
    Images,
    aligned_zeros,
    bounds,
    ceil_div,
    channels_last_format,
    folded_bias,
    has_images,
    in_two_dimensions,
    is_planar,
)
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, clamp, load, maximum, multiply_add, splat, store
from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.pool import AveragePool, Pool
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest, scaled

MAX, MEAN, _MEAN_WITH_PADDING, _WEIGHTED, COLUMNS = range(5)  # COLUMNS is col2im, for gradients
_FEW_CHANNELS, _LARGE = 4, 1 << 16


class Plan(NamedTuple):
    height: int
    width: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    top: int
    left: int
    lines: int
    cells: int
    channels: int
    method: int
    low: float
    high: float


def plan_for(x: Images, window: Window, method: int, epilogue: Epilogue) -> Plan:
    window = in_two_dimensions(window)
    sizes = (*window.image, *window.kernel, *window.strides, *window.dilations, *window.before, *window.output)
    return Plan._make((*sizes, x.channels, method, *bounds(epilogue)))


def method_of(pool: Pool) -> int:
    return MAX if not isinstance(pool, AveragePool) else _MEAN_WITH_PADDING if pool.count_include_pad else MEAN


@inlined
def _inside(start: int, kernel: int, dilation: int, size: int) -> tuple[int, int]:
    """Returns the range of taps that fall inside the image, for a window that begins at `start`."""
    first = 0 if start >= 0 else (dilation - 1 - start) // dilation
    stop = kernel if start + (kernel - 1) * dilation < size else (size - start + dilation - 1) // dilation
    return first, max(first, stop)


@inlined
def _finish(plan: Plan, arrays: Addresses, y: int, count: int, result: Any) -> None:
    if arrays[3]:
        result += load(arrays[3] + y, count)
    store(arrays[1] + y, count, clamp(result, plan.low, plan.high))


def _depthwise_line(plan: Plan, arrays: Addresses, item: int) -> None:
    """Depthwise convolution of one output line.

    Away from the edges it computes four windows at once, to hide the latency of the multiply-adds.
    """
    channels, step = plan.channels, 4 * plan.channels
    down, across, hop = step * plan.width * plan.dilation_h, step * plan.dilation_w, step * plan.stride_w
    top = item % plan.lines * plan.stride_h - plan.top
    first_i, stop_i = _inside(top, plan.kernel_h, plan.dilation_h, plan.height)
    span, cell = 3 * plan.stride_w + (plan.kernel_w - 1) * plan.dilation_w, 0
    while cell < plan.cells:
        left = cell * plan.stride_w - plan.left
        has_four = cell + 3 < plan.cells and 0 <= left < plan.width - span
        first_j, stop_j = _inside(left, plan.kernel_w, plan.dilation_w, plan.width)
        corner = arrays[0] + step * ((item // plan.lines * plan.height + top) * plan.width + left)
        for channel in range(0, channels, WIDTH):
            count, y = channels - channel, (item * plan.cells + cell) * step + 4 * channel
            bias = arrays[2] + 4 * channel * (plan.kernel_h * plan.kernel_w + 1)
            a = b = c = d = load(bias, WIDTH)
            for i in range(first_i, stop_i):
                x = corner + 4 * channel + i * down + first_j * across
                for j in range(first_j, stop_j):
                    weight = load(bias + 4 * WIDTH * (1 + i * plan.kernel_w + j), WIDTH)
                    a = multiply_add(load(x, count), weight, a)
                    if has_four:
                        b = multiply_add(load(x + hop, count), weight, b)
                        c = multiply_add(load(x + 2 * hop, count), weight, c)
                        d = multiply_add(load(x + 3 * hop, count), weight, d)
                    x += across
            _finish(plan, arrays, y, count, a)
            if has_four:
                _finish(plan, arrays, y + step, count, b)
                _finish(plan, arrays, y + 2 * step, count, c)
                _finish(plan, arrays, y + 3 * step, count, d)
        cell += 4 if has_four else 1


def _pool_line(plan: Plan, arrays: Addresses, item: int) -> None:
    """Max or average pooling of one output line."""
    channels = plan.channels
    down, across = 4 * channels * plan.width * plan.dilation_h, 4 * channels * plan.dilation_w
    top = item % plan.lines * plan.stride_h - plan.top
    first_i, stop_i = _inside(top, plan.kernel_h, plan.dilation_h, plan.height)
    for cell in range(plan.cells):
        left = cell * plan.stride_w - plan.left
        first_j, stop_j = _inside(left, plan.kernel_w, plan.dilation_w, plan.width)
        corner = arrays[0] + 4 * channels * ((item // plan.lines * plan.height + top) * plan.width + left)
        for channel in range(0, channels, WIDTH):
            x, count, y = (
                corner + 4 * channel,
                channels - channel,
                4 * ((item * plan.cells + cell) * channels + channel),
            )
            if plan.method == MAX:
                result = splat(-math.inf)
                for i in range(first_i, stop_i):
                    for j in range(first_j, stop_j):
                        result = maximum(result, load(x + i * down + j * across, count))
            else:
                result = splat(0)
                for i in range(first_i, stop_i):
                    line = splat(0)  # summed by itself, or a large window would lose precision
                    for j in range(first_j, stop_j):
                        line += load(x + i * down + j * across, count)
                    result += line
                covered = max(1, (stop_i - first_i) * (stop_j - first_j))
                result /= splat(covered if plan.method == MEAN else plan.kernel_h * plan.kernel_w)
            store(arrays[1] + y, count, result)


def _sliding(x: Images, window: Window, method: int, epilogue: Epilogue) -> KernelJob:
    """Returns a job to call with X, Y, the weights and the residual.

    The weights hold, for each WIDTH channels, a vector of biases and then a vector for each tap.
    """
    plan = plan_for(x, window, method, epilogue)
    work = MOVE_WORK // 2 * x.batch * math.prod(window.output + window.kernel) * ceil_div(x.channels, WIDTH) * WIDTH
    return KernelJob(_depthwise_line if method == _WEIGHTED else _pool_line, plan, x.batch * plan.lines, work)


class Depthwise(Kernel):
    """Depthwise convolution. The weights are each channel's taps, and optionally a bias."""

    def __init__(self, op: Ordered, request: KernelRequest, window: Window) -> None:
        self.takes = self.gives = channels_last_format(op)
        self.weights = range(1, len(request.inputs))
        self._x = Images.of(op, request.inputs[0])
        self._job = _sliding(self._x, window, _WEIGHTED, request.epilogue)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        channels = self._x.channels
        taps, blocks = weights[0].reshape(channels, -1), ceil_div(channels, WIDTH)
        rows = np.zeros((blocks * WIDTH, 1 + taps.shape[1]), np.float32)
        rows[:channels, 0] = folded_bias(channels, weights[1:], scale, shift)
        rows[:channels, 1:] = taps if scale is None else scaled(taps, scale[:, None])
        result = aligned_zeros((blocks, rows.shape[1], WIDTH))
        result[...] = rows.reshape(blocks, WIDTH, -1).swapaxes(1, 2)
        return (result,)

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        self._job(inputs[0], outputs[0], prepared[0], residual)


def suits_numpy(pool: Pool, request: KernelRequest) -> bool:
    """Whether the plain NumPy kernel is faster for this channels-first input.

    It reduces whole planes faster than they can be transposed, and a few channels would leave most SIMD lanes idle.
    """
    x = Images.of(pool, request.inputs[0])
    return is_planar(pool, request) and (pool.global_pooling or (x.channels <= _FEW_CHANNELS and x.size >= _LARGE))


def choose(op: Pool, request: KernelRequest) -> Kernel | None:
    if not has_images(request) or suits_numpy(op, request):
        return None
    x = request.inputs[0]
    return OneJob(
        _sliding(Images.of(op, x), op.window(op.sizes(x.shape)), method_of(op), request.epilogue),
        channels_last_format(op),
    )
