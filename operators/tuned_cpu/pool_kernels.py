"""Windows over each channel by itself: pooling, and depthwise convolution."""

import math
from typing import NamedTuple

from blobflow.operators.pool import AveragePool, Pool
from blobflow.operators.tuned_cpu.job_kernels import Addresses, Job, OneJob
from blobflow.operators.tuned_cpu.layout import (
    MOVE_WORK,
    Images,
    bounds,
    form_for,
    has_images,
    in_two_dimensions,
    is_planar,
    pieces,
)
from blobflow.operators.tuned_cpu.vector_kernels import WIDTH, clamp, load, maximum, multiply_add, splat, store
from blobflow.operators.window import Window
from blobflow.runtime.jit import inlined
from blobflow.runtime.tuning import Epilogue, Kernel, Request

LARGEST, MEAN, MEAN_WITH_PADDING, WEIGHTED = range(4)


class _Plan(NamedTuple):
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


@inlined
def _inside(start: int, kernel: int, dilation: int, size: int) -> tuple[int, int]:
    """The taps that lie on the image."""
    first = 0 if start >= 0 else (dilation - 1 - start) // dilation
    stop = kernel if start + (kernel - 1) * dilation < size else (size - start + dilation - 1) // dilation
    return first, max(first, stop)


def _slide(plan: _Plan, arrays: Addresses, item: int) -> None:
    weights, residual, channels = arrays[2], arrays[3], plan.channels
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
            if plan.method == WEIGHTED:
                bias = weights + 4 * channel * (plan.kernel_h * plan.kernel_w + 1)
                result = load(bias, WIDTH)
                for i in range(first_i, stop_i):
                    for j in range(first_j, stop_j):
                        weight = load(bias + 4 * WIDTH * (1 + i * plan.kernel_w + j), WIDTH)
                        result = multiply_add(load(x + i * down + j * across, count), weight, result)
                if residual:
                    result += load(residual + y, count)
                result = clamp(result, plan.low, plan.high)
            elif plan.method == LARGEST:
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


def sliding(x: Images, window: Window, method: int, epilogue: Epilogue) -> Job:
    """Called with X, Y, the weights and the residual. For each WIDTH channels, the weights are a bias and the taps."""
    window = in_two_dimensions(window)
    sizes = (*window.image, *window.kernel, *window.strides, *window.dilations, *window.before, *window.output)
    work = MOVE_WORK // 2 * x.batch * math.prod(window.output + window.kernel) * pieces(x.channels, WIDTH) * WIDTH
    return Job(_slide, _Plan._make((*sizes, x.channels, method, *bounds(epilogue))), x.batch * window.output[0], work)


def choose(op: Pool, request: Request) -> Kernel | None:
    # NumPy reduces whole planes faster than it transposes them.
    if not has_images(request) or (is_planar(op, request) and op.global_pooling):
        return None
    x = request.inputs[0]
    method = LARGEST if not isinstance(op, AveragePool) else MEAN_WITH_PADDING if op.count_include_pad else MEAN
    return OneJob(sliding(Images.of(op, x), op.window(op.sizes(x.shape)), method, request.epilogue), form_for(op))
