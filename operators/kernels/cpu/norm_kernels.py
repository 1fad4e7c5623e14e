"""Local response normalisation (LRN), channels-last."""

from typing import NamedTuple

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, Images, ceil_div, channels_last_format, has_images
from blobflow.operators.kernels.cpu.vector_kernels import (
    WIDTH,
    float_at,
    load,
    multiply_add,
    put_float,
    splat,
    square_root,
    stack_space,
    store,
)
from blobflow.operators.nn.local_norm import LRN
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_MAX_CHANNELS = 1 << 12  # including the window's size
_ITEM_CELLS = 32

_squares = stack_space(4 * (_MAX_CHANNELS + WIDTH))


class _Local(NamedTuple):
    cells: int
    channels: int
    size: int
    weight: float
    bias: float
    beta: float


def _normalise_locally(plan: _Local, arrays: Addresses, item: int) -> None:
    squares, channels = _squares(), plan.channels
    for i in range(0, channels + plan.size, WIDTH):
        store(squares + 4 * i, WIDTH, splat(0))
    for cell in range(item * _ITEM_CELLS, min((item + 1) * _ITEM_CELLS, plan.cells)):
        x, y = arrays[0] + 4 * cell * channels, arrays[1] + 4 * cell * channels
        for i in range(0, channels, WIDTH):
            values = load(x + 4 * i, channels - i)
            store(squares + 4 * (i + (plan.size - 1) // 2), WIDTH, values * values)
        for i in range(0, channels, WIDTH):
            scale, count = splat(0), channels - i
            for neighbour in range(i, i + plan.size):
                scale += load(squares + 4 * neighbour, WIDTH)
            scale = multiply_add(scale, splat(plan.weight), splat(plan.bias))
            if arrays[2]:
                store(arrays[2] + 4 * (cell * channels + i), count, scale)
            if plan.beta == 0.75:  # as in nearly every net
                root = square_root(scale)
                store(y + 4 * i, count, load(x + 4 * i, count) / (root * square_root(root)))
            else:
                store(y + 4 * i, count, scale)
                for k in range(i, min(i + WIDTH, channels)):
                    put_float(y + 4 * k, float_at(x + 4 * k) * float_at(y + 4 * k) ** -plan.beta)


def choose(op: LRN, request: KernelRequest) -> Kernel | None:
    if not has_images(request) or (x := Images.of(op, request.inputs[0])).channels + op.size > _MAX_CHANNELS:
        return None
    local = _Local(x.size // x.channels, x.channels, op.size, op.alpha / op.size, op.bias, op.beta)
    job = KernelJob(_normalise_locally, local, ceil_div(local.cells, _ITEM_CELLS), 4 * MOVE_WORK * x.size)
    return OneJob(job, channels_last_format(op))
