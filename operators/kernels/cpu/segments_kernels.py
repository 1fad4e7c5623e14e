"""Segment sums, means and maxima, over consecutive rows or over rows gathered from an embedding table."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, ceil_div
from blobflow.operators.kernels.cpu.vector_kernels import (
    WIDENS_HALVES,
    WIDTH,
    float_at,
    int32_at,
    int_at,
    load,
    load_halves,
    maximum,
    splat,
    stack_space,
    store,
)
from blobflow.operators.sparse.segments import LengthsReduction, SparseLengthsReduction
from blobflow.runtime.ir.values import offsets_of
from blobflow.runtime.jit.decorators import inlined
from blobflow.runtime.jit.memory_kernels import array_at, prefetch
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_METHODS = ("sum", "mean", "max")
_MEAN, _MAX = 1, 2
_ITEM_SEGMENTS = 16
_AHEAD = 16  # the prefetch distance, in rows
_SUMMED_ROWS = 256  # per partial sum; one long sum would lose precision


_vector_space = stack_space(2 * WIDTH)


class _Plan(NamedTuple):
    segments: int
    rows: int  # of all segments together
    columns: int
    index_bytes: int  # 0 without indices
    method: int
    half_bytes: int  # the table's size if it is float16, else 0


@inlined
def _row(indices: int, index_bytes: int, position: int) -> int:
    if index_bytes == 0:
        return position
    return int_at(indices + 8 * position) if index_bytes == 8 else int32_at(indices + 4 * position)  # type: ignore[no-any-return]


@inlined
def _halves(address: int, end: int, space: int) -> Any:
    """Loads WIDTH float16 values without reading past the table's `end`. Lanes past a row's end are never stored."""
    if address + 2 * WIDTH > end:
        for i in range(end - address):
            array_at(space, 2 * WIDTH, np.uint8)[i] = array_at(address, end - address, np.uint8)[i]
        address = space
    return load_halves(address)


def _sum(plan: _Plan, arrays: Addresses, item: int) -> None:
    table, weights, indices, offsets, space = arrays[0], arrays[1], arrays[2], arrays[3], _vector_space()
    itemsize = 2 if plan.half_bytes else 4
    size = itemsize * plan.columns
    for segment in range(item * _ITEM_SEGMENTS, min((item + 1) * _ITEM_SEGMENTS, plan.segments)):
        start, stop = int_at(offsets + 8 * segment), int_at(offsets + 8 * segment + 8)
        for column in range(0, plan.columns, WIDTH):
            x, count = table + itemsize * column, plan.columns - column
            result = splat(-math.inf if plan.method == _MAX and start < stop else 0)
            for first in range(start, stop, _SUMMED_ROWS):
                part = splat(0)
                for position in range(first, min(first + _SUMMED_ROWS, stop)):
                    later = _row(indices, plan.index_bytes, min(position + _AHEAD, plan.rows - 1))
                    prefetch(x + later * size, 4 * WIDTH)
                    row = x + _row(indices, plan.index_bytes, position) * size
                    values = _halves(row, table + plan.half_bytes, space) if plan.half_bytes else load(row, count)
                    if plan.method == _MAX:
                        result = maximum(result, values)
                    else:
                        part += values * splat(float_at(weights + 4 * position)) if weights else values
                result += part
            if plan.method == _MEAN:
                result /= splat(max(1, stop - start))
            store(arrays[4] + 4 * (segment * plan.columns + column), count, result)


class _Sums(Kernel):
    def __init__(self, op: LengthsReduction | SparseLengthsReduction, request: KernelRequest) -> None:
        self._check = op.check_values
        listed, segments = request.inputs[-2], elements(request.inputs[-1])
        index_bytes = listed.dtype.itemsize if isinstance(op, SparseLengthsReduction) else 0
        rows: Any = listed.shape[0]
        half_bytes = 2 * elements(request.inputs[0]) * (request.inputs[0].dtype == np.float16)
        columns = elements(request.outputs[0]) // segments
        plan = _Plan(segments, rows, columns, index_bytes, _METHODS.index(op.method), half_bytes)
        self._job = KernelJob(_sum, plan, ceil_div(segments, _ITEM_SEGMENTS), 2 * MOVE_WORK * rows * plan.columns)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Any]) -> None:
        # The kernel trusts the indices and lengths, so it checks copies that no other thread can change.
        table, *others = inputs[0], *map(np.copy, inputs[1:])
        self._check(table, *others)
        weights, indices = (None, None, *others[:-1])[-2:]
        self._job(table, weights, indices, offsets_of(others[-1]), outputs[0])


def choose(op: LengthsReduction | SparseLengthsReduction, request: KernelRequest) -> Kernel | None:
    table, *others = (spec.dtype for spec in (*request.inputs, *request.outputs) if spec.dtype.kind == "f")
    fits = table == np.float32 or (table == np.float16 and WIDENS_HALVES)
    return _Sums(op, request) if fits and all(dtype == np.float32 for dtype in others) else None
