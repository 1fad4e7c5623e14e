"""Mul of channels-last images by a factor for each sample and channel: the last step of squeeze-and-excitation."""

from typing import Any, NamedTuple

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import CHANNELS_LAST, MOVE_WORK, ceil_div, has_images
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, load, store
from blobflow.operators.math.binary import Mul
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_ITEM_CELLS = 64


class _Plan(NamedTuple):
    cells: int  # of a sample
    items: int
    channels: int


def _scale(plan: _Plan, arrays: Addresses, item: int) -> None:
    sample, first = item // plan.items, item % plan.items * _ITEM_CELLS
    for cell in range(first, min(first + _ITEM_CELLS, plan.cells)):
        for channel in range(0, plan.channels, WIDTH):
            count, place = plan.channels - channel, 4 * ((sample * plan.cells + cell) * plan.channels + channel)
            factor = load(arrays[1] + 4 * (sample * plan.channels + channel), count)
            store(arrays[2] + place, count, load(arrays[0] + place, count) * factor)


def choose(op: Mul, request: KernelRequest) -> Kernel | None:
    x: Any = request.inputs[0].shape
    factors = request.inputs[1].shape
    # A batch of one is left to elementwise fusion, which can broadcast a single row of factors.
    if not (has_images(request) and len(x) == 4 and x[0] != 1 and factors == (*x[:2], 1, 1)) or op.axis > 0:
        return None
    batch, channels, height, width = x
    plan = _Plan(height * width, ceil_div(height * width, _ITEM_CELLS), channels)
    return OneJob(KernelJob(_scale, plan, batch * plan.items, MOVE_WORK * batch * plan.cells * channels), CHANNELS_LAST)
