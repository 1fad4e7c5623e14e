"""Matrix products: chooses the storage type, and how the GEMM is used."""

import math
from typing import Any, cast

import numpy as np

from blobflow.operators.kernels.cpu.attention import unnormalized
from blobflow.operators.kernels.cpu.gemm import contract
from blobflow.operators.kernels.cpu.quantized import QUAD, Quantized, integer_sums, quantized_form, without_zero
from blobflow.operators.quantized.products import integer_matmul
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.jit.emitter import FLOAT32, INT32
from blobflow.runtime.jit.llvm import HAS_BFLOAT16, LANES
from blobflow.runtime.jit.vector_math import BFLOAT16
from blobflow.runtime.native.composites import pad
from blobflow.runtime.native.nodes import PLACEHOLDER
from blobflow.runtime.native.tracing import Tensor, broadcast_shape, implements

# At bfloat16, these products stay in float32. They would gain little speed, and add as much error as any other.
_LONGEST_SHALLOW, _MOST_FEW_ROWS, _MOST_FEW_WEIGHTS = 16, 4, 1 << 18


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Tensor:
    trace = (a if isinstance(a, Tensor) else b).tracer
    a, b = trace.tensor(a), trace.tensor(b)
    if a.ndim == 1 or b.ndim == 1:
        y = matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        return y.squeeze([-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))
    if b.ndim == 2 and (left := quantized_form(a)) and (right := quantized_form(b, 1)):
        return cast(Tensor, _sums(left, right).astype(FLOAT32) * (left.scale * right.scale))
    rows = math.prod(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
    # For few rows, as in attention to a cache of keys, packing a B that changes would take longer than the product.
    if not trace.is_invariant(b) and rows == 1 and a.dtype == b.dtype == FLOAT32:
        return cast(Tensor, (a.swapaxes(-1, -2) * b).sum(-2, keepdims=True))
    if b.ndim == 2:
        if not trace.is_invariant(b) and rows <= LANES // 2 and b.shape[1] >= 4 * LANES:  # the two change places
            return contract(b.T, a.reshape(rows, -1).T, 1).T.reshape(*a.shape[:-1], -1)  # type: ignore[no-any-return]
        rounds = is_worth_rounding(a, rows, *b.shape)
        return contract(in_pairs(a) if rounds else a, b, a.ndim - 1).reshape(*a.shape[:-1], -1)
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    b = b.reshape(*[1] * (len(batch) + 2 - b.ndim), *b.shape)
    rounds = is_worth_rounding(a, rows, *b.shape[-2:])
    a, sums = unnormalized(a, rounds)
    a = in_pairs(a) if rounds else a
    y = contract(a.broadcast_to((*batch, *a.shape[-2:])), b, 1)
    return y if sums is None else y / sums


def is_worth_rounding(a: Tensor, rows: int, depth: int, columns: int) -> bool:
    """Whether the precision allows a product in bfloat16, and that pays."""
    if not (a.tracer.bfloat16 and HAS_BFLOAT16 and a.dtype == FLOAT32) or depth <= _LONGEST_SHALLOW or columns == 1:
        return False
    return depth * columns > _MOST_FEW_WEIGHTS or a.node.kind == PLACEHOLDER or rows > _MOST_FEW_ROWS


def in_bfloat16(a: Tensor) -> Tensor:
    return a.tracer.add("to_bfloat16", BFLOAT16, a.step).contiguous(1)


@implements(integer_matmul)
def _integer_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Tensor:
    trace = next(x for x in (a, a_zero, b, b_zero) if isinstance(x, Tensor)).tracer
    if b.ndim != 2:
        raise Untraceable
    zeros = (None if zero is None else without_zero(trace.tensor(zero)) for zero in (a_zero, b_zero))
    left, right = (
        Quantized(trace.tensor(x), None, None if zero is None else zero.astype(INT32))
        for x, zero in zip((a, b), zeros, strict=True)
    )
    return _sums(left, right)


def _sums(a: Quantized, b: Quantized) -> Tensor:
    def multiply(rows: Tensor, zero: Any, columns: Tensor) -> Tensor:
        sums = contract(in_quads(rows.contiguous(1)).contiguous(1), in_quads(columns.T).T, rows.ndim - 1)
        return sums.reshape(*rows.shape[:-1], -1)

    def row_sums(rows: Tensor, zero: Any) -> Any:
        return rows.sum(-1, INT32, keepdims=True) - zero * rows.shape[-1]

    return integer_sums(a, b, (0,), multiply, row_sums)


def in_pairs(a: Tensor) -> Tensor:
    """Rounds to bfloat16, and fills the last axis up with a zero to whole elements of the GEMM."""
    spare = 1 if is_symbolic(a.shape[-1]) else a.shape[-1] % 2  # so that odd and even lengths share their code
    return pad(in_bfloat16(a), [*[(0, 0)] * (a.ndim - 1), (0, spare)]).contiguous(1)


def in_quads(x: Tensor) -> Tensor:
    """Fills the last axis up with zeros to whole elements of the GEMM."""
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % QUAD)])
