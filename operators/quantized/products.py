"""Exact products of 8-bit integers, for models that scale the sums themselves."""

from typing import Any

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.math.linear import BatchMatMul
from blobflow.operators.quantized.linear import BYTES
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.base import INT32, Port
from blobflow.runtime.op.cost import Cost, Specs
from blobflow.runtime.op.registry import register


@primitive
def integer_matmul(a: Array, a_zero: Array | None, b: Array, b_zero: Array | None) -> Any:
    """The sums are exact in float64, which unlike integers has a BLAS."""
    left, right = (x.astype(np.float64) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero)))
    return (left @ right).astype(np.int64).astype(np.int32)


@register
class MatMulInteger(ExtensionOperator):
    """Y = (A - a_zero_point) @ (B - b_zero_point), over the last two dimensions, in int32.

    A zero point is one number, or one for each row of A or each column of B.
    """

    inputs = (
        *(Port(name, BYTES, rank=2, or_more=True) for name in "AB"),
        Port("a_zero_point", like="A", optional=True),
        Port("b_zero_point", like="B", optional=True),
    )
    outputs = (Port("Y", INT32),)
    allocates = True

    def infer(self, a: Spec, b: Spec, *zero_points: Spec) -> Spec:
        for port, zero, size in zip(self.inputs[2:], zero_points, (a.shape[-2], b.shape[-1]), strict=False):
            if product(zero.shape) != 1 and (len(zero.shape) != 1 or conflict(zero.shape[0], size)):
                raise ShapeError(f"{port.name} has shape {show(zero.shape)}, but needs one value or {size}")
        return BatchMatMul(broadcast=True).infer(a, b)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(product((*outputs[0].shape, inputs[0].shape[-1])))

    def run(self, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Any:
        rows, columns = (None if z is None else z.reshape(shape) for z, shape in ((a_zero, (-1, 1)), (b_zero, (1, -1))))
        return integer_matmul(a, rows, b, columns)
