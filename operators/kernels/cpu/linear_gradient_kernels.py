"""The weight, bias and data gradients of FC."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, Packing
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, borrow_scratch, ceil_div, release_scratch
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, float_at, load, multiply_add, splat, store
from blobflow.operators.math.linear import FCGradient
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest

_FEW = 16  # up to this many rows of X, moving the weights dominates, so packing gains nothing
_ROWS, _ITEM_COLUMNS, _STEPS = 4, 512, 16


class _Plan(NamedTuple):
    rows: int
    steps: int
    columns: int
    row_stride: int  # in A
    step_stride: int
    blocks: int  # of columns
    block_columns: int


def _combine(plan: _Plan, arrays: Addresses, item: int) -> None:
    """Computes four rows of Y = A @ B unpacked. It reads few rows of B at a time, so the prefetcher can follow."""
    row, first = item // plan.blocks * _ROWS, item % plan.blocks * plan.block_columns
    r0, r1, r2, r3 = row, min(row + 1, plan.rows - 1), min(row + 2, plan.rows - 1), min(row + 3, plan.rows - 1)
    down, size = 4 * plan.row_stride, 4 * plan.columns
    for start in range(0, plan.steps, _STEPS):
        for column in range(first, min(first + plan.block_columns, plan.columns), WIDTH):
            count, y = plan.columns - column, arrays[2] + 4 * column
            a = b = c = d = splat(0)
            if start:
                a, b = load(y + r0 * size, count), load(y + r1 * size, count)
                c, d = load(y + r2 * size, count), load(y + r3 * size, count)
            for step in range(start, min(start + _STEPS, plan.steps)):
                values, factors = (
                    load(arrays[1] + step * size + 4 * column, count),
                    arrays[0] + 4 * step * plan.step_stride,
                )
                a = multiply_add(splat(float_at(factors + r0 * down)), values, a)
                b = multiply_add(splat(float_at(factors + r1 * down)), values, b)
                c = multiply_add(splat(float_at(factors + r2 * down)), values, c)
                d = multiply_add(splat(float_at(factors + r3 * down)), values, d)
            store(y + r0 * size, count, a)
            store(y + r1 * size, count, b)
            store(y + r2 * size, count, c)
            store(y + r3 * size, count, d)


def _matmul(rows: int, steps: int, columns: int, strides: tuple[int, int]) -> Callable[..., None]:
    """Returns a function of (A, B, Y) that computes Y = A @ B, where A has these strides in floats."""
    if min(rows, steps) <= _FEW:
        block = ceil_div(ceil_div(columns, ceil_div(columns, _ITEM_COLUMNS)), WIDTH) * WIDTH
        plan = _Plan._make((rows, steps, columns, *strides, ceil_div(columns, block), block))
        work = columns * (rows * steps + MOVE_WORK * (rows + steps))
        return KernelJob(_combine, plan, ceil_div(rows, _ROWS) * plan.blocks, work)
    pack = Packing(np.arange(steps) * columns, np.arange(columns)[None])
    grids = Grid(0, 0, 0, strides[0]), Grid(0, 0, 0, columns)
    multiply = Gemm((1, 1, rows), *grids, np.arange(steps)[None] * strides[1], columns, Epilogue())

    def run(a: Array, b: Array, y: Array) -> None:
        panels = borrow_scratch(pack.floats)
        pack(b, panels)
        multiply(a, panels, None, y)
        release_scratch(panels)

    return run


class _Gradients(Kernel):
    def __init__(self, rows: int, features: int, width: int, to_input: bool) -> None:
        self._rows, self._weight_gradient = rows, _matmul(width, rows, features, (1, width))
        self._data_gradient = _matmul(rows, width, features, (width, 1)) if to_input else None

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        x, w, dy = inputs
        if self._data_gradient:
            self._data_gradient(dy, w, outputs[2])
        self._weight_gradient(dy, x, outputs[0])
        np.add.reduce(dy.reshape(self._rows, -1), axis=0, out=outputs[1])


def choose(op: FCGradient, request: KernelRequest) -> Kernel | None:
    if request.inputs[0].dtype != np.float32:
        return None
    (_, w, dy), width = map(elements, request.inputs), elements(request.outputs[1])
    return _Gradients(dy // width, w // width, width, len(request.outputs) == 3)
