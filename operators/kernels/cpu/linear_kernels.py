"""FC with a fused epilogue. Avoiding BLAS also keeps its threads asleep, which would spin on the cores after a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.cpu.gemm_kernels import Gemm, Grid, pack_weights
from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, bounds, ceil_div, folded_bias
from blobflow.operators.kernels.cpu.vector_kernels import WIDTH, float_at, load, multiply_add, put_float, splat, total
from blobflow.operators.math.linear import FC
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_FEW_ROWS = 8  # up to this many, reading the weights dominates, so packing them gains nothing
_ITEM_COLUMNS = 16


class _Plan(NamedTuple):
    rows: int
    features: int
    columns: int
    low: float
    high: float


def _dot(plan: _Plan, arrays: Addresses, item: int) -> None:
    """Dot products with four rows of the unpacked weights at once: more memory streams, and fewer loads of X."""
    x, weights, factors, residual, y = arrays[0], arrays[1], arrays[2], arrays[3], arrays[4]
    size, stop = 4 * plan.features, min((item + 1) * _ITEM_COLUMNS, plan.columns)
    for first in range(item * _ITEM_COLUMNS, stop, 4):
        w0, last = weights + first * size, weights + (stop - 1) * size
        w1, w2, w3 = min(w0 + size, last), min(w0 + 2 * size, last), min(w0 + 3 * size, last)
        for row in range(plan.rows):
            a = b = c = d = splat(0)
            for i in range(0, plan.features, WIDTH):
                count = plan.features - i
                values = load(x + row * size + 4 * i, count)
                a = multiply_add(values, load(w0 + 4 * i, count), a)
                b = multiply_add(values, load(w1 + 4 * i, count), b)
                c = multiply_add(values, load(w2 + 4 * i, count), c)
                d = multiply_add(values, load(w3 + 4 * i, count), d)
            sums = total(a), total(b), total(c), total(d)
            for column in range(first, min(first + 4, stop)):
                place = 4 * (row * plan.columns + column)
                result = sums[column - first] * float_at(factors + 8 * column) + float_at(factors + 8 * column + 4)
                if residual:
                    result += float_at(residual + place)
                result = plan.low if result < plan.low else result
                put_float(y + place, plan.high if result > plan.high else result)


class _FewRows(Kernel):
    weights = (2,)

    def __init__(self, rows: int, features: int, columns: int, request: KernelRequest) -> None:
        plan = _Plan(rows, features, columns, *bounds(request.epilogue))
        self._job = KernelJob(_dot, plan, ceil_div(columns, _ITEM_COLUMNS), (MOVE_WORK + rows) * features * columns)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        bias = folded_bias(len(weights[0]), weights, scale, shift)
        return (np.stack([np.ones_like(bias) if scale is None else scale, bias], axis=1),)

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        self._job(inputs[0], inputs[1], prepared[0], residual, outputs[0])


class _ManyRows(Kernel):
    weights = (1, 2)

    def __init__(self, rows: int, features: int, columns: int, request: KernelRequest) -> None:
        grids = Grid(0, 0, 0, features), Grid(0, 0, 0, columns)
        self._gemm = Gemm((1, 1, rows), *grids, np.arange(features)[None], columns, request.epilogue)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Array, ...]:
        w, b = weights
        return (pack_weights(w.reshape(1, len(b), -1), folded_bias(len(b), [b], scale, shift), scale),)

    def run(self, inputs: Sequence[Any], prepared: Sequence[Array], residual: Any, outputs: Sequence[Any]) -> None:
        self._gemm(inputs[0], prepared[0], residual, outputs[0])


def choose(op: Operator, request: KernelRequest) -> Kernel | None:
    if not isinstance(op, FC) or request.inputs[0].dtype != np.float32:
        return None
    x, w, columns = map(elements, request.inputs)
    features = w // columns
    return (_FewRows if x <= _FEW_ROWS * features else _ManyRows)(x // features, features, columns, request)
