"""Finds the integers behind dequantized tensors, so that products and windows can work on those.

The GEMM multiplies unsigned bytes by signed ones, and sums exactly in int32. Zero points are taken out afterwards:
sum((a - za) (b - zb)) = sum(a b) - za sum(b) - zb sum(a - za). For weights, the middle term is computed once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.microkernel import BYTE_STORAGE
from blobflow.operators.quantized.linear import BYTES, dequantized, rounded_to, rounder
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.jit.emitter import FLOAT32, INT32
from blobflow.runtime.native.nodes import FILL, VIEWS, Node
from blobflow.runtime.native.tracing import Tensor, implements
from blobflow.runtime.native.views import View

QUAD = 4  # bytes that one lane of the GEMM multiplies at a time
_MOST_TERMS = (1 << 31) // 255**2  # a longer sum of products of bytes could overflow int32


class Quantized(NamedTuple):
    """A tensor as (values - zero) * scale. The values are bytes, the scale is float32 and the zero point int32."""

    values: Any
    scale: Any
    zero: Any  # None if it is known to be 0


@implements(rounded_to)
def _rounded_to(x: Any, zero_point: Any, dtype: DType) -> Any:
    if x.dtype != FLOAT32:
        return rounded_to.__wrapped__(x, zero_point, dtype)  # type: ignore[attr-defined]
    return (x.tracer.add("bits", INT32, (x + rounder(FLOAT32)).step) + zero_point).astype(dtype)


@implements(dequantized)
def _dequantized(x: Any, scale: Any, zero_point: Any) -> Any:
    trace = next(item for item in (x, scale, zero_point) if isinstance(item, Tensor)).tracer
    x, scale = trace.tensor(x), trace.tensor(scale)
    zero = without_zero(None if zero_point is None else trace.tensor(zero_point))
    inner = None if zero is not None else _found(x)
    if inner and inner.zero is None and np.all(trace.value_of(_base(inner.scale)) == 1):  # whole numbers, as floats
        x = inner.values
    y = dequantized.__wrapped__(x, scale, zero)  # type: ignore[attr-defined]
    if x.dtype in BYTES and scale.dtype == FLOAT32:
        zero = None if zero is None else zero.astype(INT32).broadcast_to(y.shape)
        trace.notes[y.node] = Quantized(x.broadcast_to(y.shape), scale.broadcast_to(y.shape), zero)
    return y


def without_zero(x: Tensor | None) -> Tensor | None:
    """Returns None for a tensor that is known to be all zeros."""
    value = None if x is None else x.tracer.value_of(_base(x))
    return None if value is not None and not value.any() else x


def _views(x: Tensor) -> list[Node]:
    """Returns the views that lead from X's base to X, in that order."""
    views, node = [], x.node
    while node.kind in VIEWS:
        views.append(node)
        node = node.inputs[0]
    return views[::-1]


def _base(x: Tensor) -> Tensor:
    """What the tensor is a view of."""
    return Tensor(x.tracer, views[0].inputs[0] if (views := _views(x)) else x.node)


def _found(x: Tensor) -> Quantized | None:
    """Returns three tensors of X's shape. Paddle stores quantized weights as floats, so whole constants count too."""
    trace, base = x.tracer, _base(x)
    if (found := trace.notes.get(base.node)) is None:
        value = trace.value_of(base) if x.dtype == FLOAT32 else None
        if value is None or not np.array_equal(value.astype(np.int8), value):
            return None
        found = Quantized(base.astype(np.int8), trace.tensor(1, FLOAT32).broadcast_to(base.shape), None)
    return Quantized(*(part if part is None else functools.reduce(Tensor.viewed_as, _views(x), part) for part in found))


def _layout(x: Tensor) -> View | None:
    """X as a view of its base, which shows along which axes it is constant. Returns None if a reshape copies."""
    base = _base(x)
    layout: View | None = View.dense(base.shape, base.dtype)
    for view in _views(x):
        layout = layout and getattr(layout, view.kind)(view.attribute)
    return layout


def _along(x: Tensor, axis: int | None) -> Tensor | None:
    """Returns a scalar or a vector, or None if the tensor varies along another axis than this one."""
    base, layout = _base(x), _layout(x)
    if base.node.kind == FILL:
        return x.tracer.node(FILL, (), base.node.attribute, (), x.dtype)
    if base.size == 1:
        return base.reshape(())
    if layout is None or any(stride != 0 for at, stride in enumerate(layout.strides) if at != axis):
        return None
    return x[tuple(slice(None) if at == axis else 0 for at in range(x.ndim))]


def quantized_form(x: Tensor, axis: int | None = None) -> Quantized | None:
    """Returns X's integers, if it has one scale and zero point, or a vector of each along `axis`.

    Weights give that axis. A product sums over their others, which must be short enough for int32.
    """
    if (found := _found(x)) is None or (axis is not None and x.size // x.shape[axis] > _MOST_TERMS):
        return None
    scale, zero = _along(found.scale, axis), None if found.zero is None else _along(found.zero, axis)
    return None if scale is None or (zero is None) != (found.zero is None) else Quantized(found.values, scale, zero)


def _shifted(x: Quantized, dtype: Any) -> Quantized:
    """The same numbers with values of the other signedness."""
    if x.values.dtype == dtype:
        return x
    offset, trace = 128 if dtype == np.uint8 else -128, x.values.tracer
    zero = trace.tensor(offset, INT32) if x.zero is None else x.zero + offset
    return Quantized((x.values.astype(np.uint8) + 128).astype(dtype), x.scale, without_zero(zero))


def integer_sums(
    a: Quantized,
    b: Quantized,
    depth_axes: tuple[int, ...],
    multiply: Callable[[Tensor, Any, Tensor], Tensor],
    row_sums: Callable[[Tensor, Any], Tensor],
) -> Tensor:
    """Returns the exact int32 sums of a product without its scales. The result has B's channels last.

    `multiply(a, a_zero, b)` takes unsigned bytes as BYTE_STORAGE, their padding, and signed bytes as floats.
    `row_sums(a, a_zero)` sums a - a_zero over each result's terms. B is summed over its `depth_axes`.
    """
    a, b = _shifted(a, np.uint8), _shifted(b, np.int8)
    a_zero = 0 if a.zero is None else a.zero
    sums: Any = multiply(a.values.astype(BYTE_STORAGE, copy=False), a_zero, b.values.astype(FLOAT32))
    if a.zero is not None:
        totals = b.values.astype(INT32).sum(depth_axes, INT32, keepdims=True)
        if totals.tracer.is_invariant(b.values):
            totals.tracer.invariant.add(totals.node)
        sums = sums - a.zero * totals.reshape(-1)
    return sums if b.zero is None else sums - b.zero * row_sums(a.values, a_zero)  # type: ignore[no-any-return]
