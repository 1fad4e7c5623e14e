"""Per-channel operators: PRelu in either memory format, and ScaleShift as a 1x1 depthwise convolution."""

import math
from typing import Any, NamedTuple

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, OneJob
from blobflow.operators.kernels.cpu.layout import (
    MIN_RUN,
    MOVE_WORK,
    Images,
    ceil_div,
    channels_last_format,
    has_images,
    is_planar,
)
from blobflow.operators.kernels.cpu.pool_kernels import Depthwise
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, clamp, float_at, load, splat, store
from blobflow.operators.nn.channels import PRelu, ScaleShift
from blobflow.operators.nn.window import Window
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest

_ITEM_CELLS = 256


class _Plan(NamedTuple):
    cells: int
    channels: int
    shared: int  # whether all channels share one slope


@inlined
def _rectified(x: Any, slope: Any) -> Any:
    return clamp(x, -math.inf, 0) * slope + clamp(x, 0, math.inf)


def _rectify(plan: _Plan, arrays: Addresses, item: int) -> None:
    for cell in range(item * _ITEM_CELLS, min((item + 1) * _ITEM_CELLS, plan.cells)):
        for channel in range(0, plan.channels, WIDTH):
            count, place = plan.channels - channel, 4 * (cell * plan.channels + channel)
            x = load(arrays[0] + place, count)
            slope = splat(float_at(arrays[1])) if plan.shared else load(arrays[1] + 4 * channel, count)
            store(arrays[2] + place, count, _rectified(x, slope))


def _rectify_plane(plan: _Plan, arrays: Addresses, item: int) -> None:
    slope = splat(float_at(arrays[1] + (0 if plan.shared else 4 * (item % plan.channels))))
    for cell in range(0, plan.cells, WIDTH):
        count, place = plan.cells - cell, 4 * (item * plan.cells + cell)
        store(arrays[2] + place, count, _rectified(load(arrays[0] + place, count), slope))


def choose(op: PRelu | ScaleShift, request: KernelRequest) -> Kernel | None:
    if not has_images(request) or (is_planar(op, request) and isinstance(op, ScaleShift)):
        return None
    x = Images.of(op, request.inputs[0])
    if isinstance(op, ScaleShift):
        image = x.height, x.width
        return Depthwise(op, request, Window(image, (1, 1), (1, 1), (1, 1), (0, 0), (0, 0), image))
    plan = _Plan(x.size // x.channels, x.channels, elements(request.inputs[1]) == 1)
    if is_planar(op, request) and x.height * x.width >= MIN_RUN:
        plane = plan._replace(cells=x.height * x.width)
        return OneJob(KernelJob(_rectify_plane, plane, x.batch * x.channels, MOVE_WORK * x.size), PLAIN)
    return OneJob(
        KernelJob(_rectify, plan, ceil_div(plan.cells, _ITEM_CELLS), MOVE_WORK * x.size), channels_last_format(op)
    )
