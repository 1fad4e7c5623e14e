"""LRN and InstanceNorm, with the channels innermost."""

from typing import NamedTuple

from blobflow.operators.local_norm import LRN
from blobflow.operators.norm import InstanceNorm
from blobflow.operators.tuned_cpu.job_kernels import Addresses, Job, OneJob
from blobflow.operators.tuned_cpu.layout import MOVE_WORK, Images, form_for, has_images, is_planar, pieces
from blobflow.operators.tuned_cpu.vector_kernels import (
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
from blobflow.runtime.tuning import Kernel, Request

_MOST_CHANNELS = 1 << 12  # with the window's size
_ITEM_CELLS = 32
_SUMMED_CELLS = 128  # at a time, or a large image would lose precision

_squares = stack_space(4 * (_MOST_CHANNELS + WIDTH))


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


class _Instance(NamedTuple):
    cells: int
    channels: int
    blocks: int
    epsilon: float


def _normalise_instance(plan: _Instance, arrays: Addresses, item: int) -> None:
    sample, channel, step = item // plan.blocks, item % plan.blocks * WIDTH, 4 * plan.channels
    start, count = sample * plan.cells * step + 4 * channel, plan.channels - channel
    x, y = arrays[0] + start, arrays[3] + start
    mean = moment = splat(0)
    for squared in (False, True):
        moment = splat(0)
        for first in range(0, plan.cells, _SUMMED_CELLS):
            part = splat(0)
            for cell in range(first, min(first + _SUMMED_CELLS, plan.cells)):
                centred = load(x + cell * step, count) - mean
                part += centred * centred if squared else centred
            moment += part
        moment /= splat(plan.cells)
        mean = mean if squared else moment
    inverse = splat(1) / square_root(moment + splat(plan.epsilon))
    factor, bias = inverse * load(arrays[1] + 4 * channel, count), load(arrays[2] + 4 * channel, count)
    for cell in range(plan.cells):
        store(y + cell * step, count, multiply_add(load(x + cell * step, count) - mean, factor, bias))
    if arrays[4]:
        store(arrays[4] + sample * step + 4 * channel, count, mean)
    if arrays[5]:
        store(arrays[5] + sample * step + 4 * channel, count, inverse)


def choose(op: LRN | InstanceNorm, request: Request) -> Kernel | None:
    if not has_images(request):
        return None
    x = Images.of(op, request.inputs[0])
    cells, blocks, work = x.height * x.width, pieces(x.channels, WIDTH), 4 * MOVE_WORK * x.size
    if isinstance(op, LRN):
        if x.channels + op.size > _MOST_CHANNELS:
            return None
        local = _Local(x.batch * cells, x.channels, op.size, op.alpha / op.size, op.bias, op.beta)
        return OneJob(Job(_normalise_locally, local, pieces(local.cells, _ITEM_CELLS), work), form_for(op))
    if is_planar(op, request):  # which suits NumPy
        return None
    return OneJob(
        Job(_normalise_instance, _Instance(cells, x.channels, blocks, op.epsilon), x.batch * blocks, work), form_for(op)
    )
