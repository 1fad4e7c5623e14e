"""Accumulates each window's values back onto its pixels: the gradients of pooling, and col2im for Conv's."""

import math
from typing import Any

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, ceil_div, channels_last_format, has_images
from blobflow.operators.kernels.cpu.pool_kernels import COLUMNS, MAX, MEAN, Plan, method_of, plan_for, suits_numpy
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, float_at, load, put_float, splat, store, where_equal
from blobflow.operators.nn.pool import PoolGradient
from blobflow.operators.nn.window import Window
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest

_FEW_CHANNELS = 4  # up to this many leftover channels are faster as scalars than as a masked vector


def _gather_line(plan: Plan, arrays: Addresses, item: int) -> None:
    """Computes one line of dX, so that no two work items add to the same pixel."""
    size, taps = 4 * plan.channels, plan.kernel_h * plan.kernel_w
    rest = plan.channels % WIDTH
    vectored = size - 4 * rest if rest <= _FEW_CHANNELS else size
    x, dx = arrays[0] + item * plan.width * size, arrays[3] + item * plan.width * size
    for i in range(0, plan.width * plan.channels, WIDTH):
        store(dx + 4 * i, plan.width * plan.channels - i, splat(0))
    for i in range(plan.kernel_h):
        start = item % plan.height + plan.top - i * plan.dilation_h
        if start < 0 or start % plan.stride_h or start // plan.stride_h >= plan.lines:
            continue
        first, top = (item // plan.height * plan.lines + start // plan.stride_h) * plan.cells, start - plan.top
        down = min(top + plan.kernel_h, plan.height) - max(top, 0)
        for j in range(plan.kernel_w):
            for cell in range(plan.cells):
                left = cell * plan.stride_w - plan.left
                column = left + j * plan.dilation_w
                if not 0 <= column < plan.width:
                    continue
                window = (first + cell) * size
                source = arrays[2] + (
                    window * taps + (i * plan.kernel_w + j) * size if plan.method == COLUMNS else window
                )
                covered = down * (min(left + plan.kernel_w, plan.width) - max(left, 0)) if plan.method == MEAN else taps
                for channel in range(vectored, size, 4):
                    at, one = column * size + channel, float_at(source + channel)
                    if plan.method == MAX:
                        one = one if float_at(x + at) == float_at(arrays[1] + window + channel) else np.float32(0)
                    elif plan.method != COLUMNS:
                        one /= np.float32(covered)
                    put_float(dx + at, float_at(dx + at) + one)
                for channel in range(0, vectored, 4 * WIDTH):
                    count, at = (size - channel) >> 2, column * size + channel
                    value = load(source + channel, count)
                    if plan.method == MAX:
                        value = where_equal(load(x + at, count), load(arrays[1] + window + channel, count), value)
                    elif plan.method != COLUMNS:
                        value /= splat(covered)
                    store(dx + at, count, load(dx + at, count) + value)


def window_scatter(x: Images, window: Window, method: int) -> KernelJob:
    """Returns a job to call with X, Y, dY and dX.

    With COLUMNS it is col2im: dY holds the channels of each window's taps, and X and Y are not read.
    """
    work = 2 * MOVE_WORK * x.batch * math.prod(window.output + window.kernel) * ceil_div(x.channels, WIDTH) * WIDTH
    return KernelJob(_gather_line, plan_for(x, window, method, Epilogue()), x.batch * x.height, work)


def choose(op: PoolGradient[Any], request: KernelRequest) -> Kernel | None:
    pool, x = op.forward, request.inputs[0]
    if not has_images(request) or suits_numpy(pool, request):
        return None
    kernel = OneJob(
        window_scatter(Images.of(pool, x), pool.window(pool.sizes(x.shape)), method_of(pool)),
        channels_last_format(pool),
    )
    kernel.formed = None
    return kernel
