"""Linear quantization: real = (integer - zero point) * scale.

Every quantized model is imported as these operators around ordinary float ones. Where both operands of a product are
dequantized 8-bit integers, the CPU multiplies the integers instead (operators/kernels/cpu/quantized.py).
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.common.arrays import widened
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.proto.tensors import dtype_of
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import Shape, axis_in, conflict, product, show
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.op.registry import register

BYTES = np.dtype(np.uint8), np.dtype(np.int8)
_NARROW = (*BYTES, np.dtype(np.uint16), np.dtype(np.int16))


def rounder(dtype: DType) -> float:
    """Adding this to a small float rounds it to a whole number, with ties to even, which lands in the low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant


@primitive
def rounded_to(x: Array, zero_point: Any, dtype: DType) -> Any:
    """Returns round(x) + zero_point, which must fit the dtype."""
    return ((x + rounder(x.dtype) - rounder(x.dtype)).astype(np.int32) + zero_point).astype(dtype)


@primitive
def dequantized(x: Array, scale: Array, zero_point: Array | None) -> Any:
    values = x.astype(scale.dtype)
    return (values if zero_point is None else values - zero_point.astype(scale.dtype)) * scale


class Quantization(ExtensionOperator, Elementwise):
    """The scale and the zero point are each one number, a vector along `axis`, or a tensor of X's rank."""

    allocates = True
    gradient = refuses("a quantized model cannot be trained")
    axis: int = arg(default=1, doc="The axis of X along which a vector of scales or zero points lies.")

    def align(self, x: Shape, *parameters: Shape) -> Sequence[Shape]:  # type: ignore[override]
        aligned = [x]
        for port, shape in zip(self.inputs[1:], parameters, strict=False):
            if product(shape) == 1:
                shape = ()
            elif len(shape) == 1:
                shape = (*shape, *[1] * (len(x) - 1 - axis_in(self.axis, len(x))))
            if len(shape) > len(x) or any(
                a != 1 and conflict(a, b) for a, b in zip(shape[::-1], x[::-1], strict=False)
            ):
                raise ShapeError(f"X has shape {show(x)}, which the {port.name} does not fit along axis={self.axis}")
            aligned.append(shape)
        return aligned


@register
class QuantizeLinear(Quantization):
    """Y = round(X / scale) + zero_point, kept between `min` and `max`. NaN gives the least value."""

    inputs = (Port("X", FLOATS), Port("scale", FLOATS), Port("zero_point", _NARROW, optional=True))
    outputs = (Port("Y"),)
    to: int | str = arg(default="uint8", doc="Y's dtype, of 8 or 16 bits. The zero point's dtype takes its place.")
    min: int | None = arg(default=None, doc="The least value. By default, that of the dtype.")
    max: int | None = arg(default=None, doc="The largest value. By default, that of the dtype.")
    ties: Literal["even", "away"] = arg(default="even", doc="Halves are rounded to even numbers, or away from zero.")

    def check(self) -> None:
        try:
            is_narrow = dtype_of(self.to) in _NARROW
        except DataError:
            is_narrow = False
        if not is_narrow:
            raise NetError(f"to must be uint8, int8, uint16 or int16, not {self.to!r:.40}")

    def var_type(self, x: Spec, scale: Spec, zero_point: Spec | None = None) -> tuple[Spec]:
        return (Spec(dtype=zero_point.dtype if zero_point else dtype_of(self.to)),)

    def expression(self, x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        dtype = dtype_of(self.to) if zero_point is None else zero_point.dtype
        limits, steps = np.iinfo(dtype), widened(x / scale.astype(x.dtype))
        zero: Any = 0 if zero_point is None else zero_point.astype(np.int32)
        shift: Any = 0 if zero_point is None else zero_point.astype(steps.dtype)
        low = (limits.min if self.min is None else np.clip(self.min, limits.min, limits.max).item()) - shift
        high = (limits.max if self.max is None else np.clip(self.max, limits.min, limits.max).item()) - shift
        steps = np.where(steps > low, steps, low)
        steps = np.where(steps < high, steps, high)
        if self.ties == "away":
            nearest = steps + rounder(steps.dtype) - rounder(steps.dtype)
            steps = np.where(np.abs(steps - nearest) == 0.5, np.where(steps < 0, steps - 0.5, steps + 0.5), steps)
        return rounded_to(steps, zero, dtype)


@register
class DequantizeLinear(Quantization):
    """Y = (X - zero_point) * scale."""

    inputs = (Port("X", NUMBERS), Port("scale", FLOATS), Port("zero_point", like="X", optional=True))
    outputs = (Port("Y", like="scale"),)

    def expression(self, x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        return dequantized(x, widened(scale), zero_point).astype(scale.dtype, copy=False)
