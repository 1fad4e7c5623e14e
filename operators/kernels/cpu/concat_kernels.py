"""Concat along the channels, which keeps channels-last inputs in that memory format."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import CHANNELS_LAST, MOVE_WORK, ceil_div
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, int_at, load, store
from blobflow.operators.tensor.joining import Concat
from blobflow.runtime.op.tuning import Kernel, KernelRequest, memory_shape

_AT_ONCE = 5  # inputs of one job
_ITEM_FLOATS = 1 << 13


class _Plan(NamedTuple):
    rows: int
    item_rows: int
    edges: int  # a table of the column of Y where each input starts, and where the last ends
    inputs: int
    columns: int


def _join(plan: _Plan, arrays: Addresses, item: int) -> None:
    for row in range(item * plan.item_rows, min((item + 1) * plan.item_rows, plan.rows)):
        for number in range(plan.inputs):
            start = int_at(plan.edges + 8 * number)
            floats = int_at(plan.edges + 8 * number + 8) - start
            x, y = arrays[1 + number] + 4 * row * floats, arrays[0] + 4 * (row * plan.columns + start)
            for i in range(0, floats, WIDTH):
                store(y + 4 * i, floats - i, load(x + 4 * i, floats - i))


class _Concat(Kernel):
    takes = gives = CHANNELS_LAST
    formed = None

    def __init__(self, request: KernelRequest) -> None:
        *outer, columns = memory_shape(request.outputs[0].shape, CHANNELS_LAST)
        self._sizes = np.array([x.shape[1] for x in request.inputs], np.int32)
        self._edges = np.cumsum([0, *self._sizes], dtype=np.int64)
        rows, item_rows = math.prod(outer), ceil_div(_ITEM_FLOATS, columns)
        self._jobs = []
        for first in range(0, len(self._sizes), _AT_ONCE):
            part = slice(first, first + _AT_ONCE)
            plan = _Plan(rows, item_rows, self._edges[part].ctypes.data, len(self._sizes[part]), columns)
            work = MOVE_WORK * rows * int(self._sizes[part].sum())
            self._jobs.append((KernelJob(_join, plan, ceil_div(rows, item_rows), work), part))

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Any]) -> None:
        for job, part in self._jobs:
            job(outputs[0], *inputs[part])
        if len(outputs) > 1:
            outputs[1][:] = self._sizes


def choose(op: Concat, request: KernelRequest) -> Kernel | None:
    y = request.outputs[0]
    joins_channels = not op.stacks and op.along % len(y.shape) == 1
    return _Concat(request) if joins_channels and y.dtype == np.float32 and CHANNELS_LAST in request.forms else None
