"""The gradients of a depthwise Conv (one filter for each channel), channels-last."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, ceil_div, channels_last_format
from blobflow.operators.kernels.cpu.pool_kernels import COLUMNS, Plan, plan_for
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, load, multiply_add, splat, store
from blobflow.operators.nn.conv import ConvGradient
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest


def _tap_by_tap(plan: Plan, arrays: Addresses, item: int) -> None:
    """Computes WIDTH channels of one sample. Takes X, the taps, dY, dX or None, and per-sample sums for dW and db."""
    blocks, step, taps = (plan.channels + WIDTH - 1) // WIDTH, 4 * plan.channels, plan.kernel_h * plan.kernel_w
    sample, channel = item // blocks, item % blocks * WIDTH
    count, image = plan.channels - channel, sample * plan.height * plan.width * step + 4 * channel
    sums = arrays[4] + sample * (taps + 1) * step + 4 * channel
    for tap in range(taps + 1):
        store(sums + tap * step, count, splat(0))
    for cell in range(plan.height * plan.width if arrays[3] else 0):
        store(arrays[3] + image + cell * step, count, splat(0))
    for line in range(plan.lines):
        dy, part = arrays[2] + (sample * plan.lines + line) * plan.cells * step + 4 * channel, splat(0)
        for cell in range(plan.cells):
            part += load(dy + cell * step, count)
        store(sums + taps * step, count, load(sums + taps * step, count) + part)
        for tap in range(taps):
            row = line * plan.stride_h - plan.top + tap // plan.kernel_w * plan.dilation_h
            left = tap % plan.kernel_w * plan.dilation_w - plan.left
            if not 0 <= row < plan.height:
                continue
            weight, part = load(arrays[1] + tap * step + 4 * channel, count), splat(0)
            first, stop = -(left // plan.stride_w), -((left - plan.width) // plan.stride_w)
            for cell in range(max(first, 0), min(stop, plan.cells)):
                at, value = (
                    image + (row * plan.width + left + cell * plan.stride_w) * step,
                    load(dy + cell * step, count),
                )
                part = multiply_add(load(arrays[0] + at, count), value, part)
                if arrays[3]:
                    store(arrays[3] + at, count, multiply_add(weight, value, load(arrays[3] + at, count)))
            store(sums + tap * step, count, load(sums + tap * step, count) + part)


class DepthwiseGradients(Kernel):
    formed, plain_outputs = (0, 2), (0,)

    def __init__(self, op: ConvGradient, request: KernelRequest, window: Window) -> None:
        self.takes = self.gives = channels_last_format(op.forward)
        self._op, x = op, Images.of(op.forward, request.inputs[0])
        work = 2 * MOVE_WORK * x.batch * x.channels * math.prod(window.output + window.kernel)
        self._job = KernelJob(
            _tap_by_tap, plan_for(x, window, COLUMNS, Epilogue()), x.batch * ceil_div(x.channels, WIDTH), work
        )

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        x, w, dy = inputs
        taps = w.reshape(len(w), -1).T.copy()
        parts = np.empty((len(x), len(taps) + 1, len(w)), np.float32)
        self._job(x, taps, dy, outputs[-1] if self._op.to_input else None, parts)
        sums = parts.sum(axis=0)
        outputs[0].reshape(len(w), -1)[...] = sums[:-1].T
        if not self._op.no_bias:
            outputs[1].reshape(-1)[...] = sums[-1]
