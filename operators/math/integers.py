"""Elementwise operators of whole numbers: quotients, remainders and bits."""

from typing import Any

import numpy as np

from blobflow.operators.common.arrays import occurs
from blobflow.operators.math.binary import Binary
from blobflow.proto.errors import DataError, DTypeError, NetError
from blobflow.proto.tensors import dtype_name, dtype_of
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INTEGERS, NUMBERS, Operator, Port
from blobflow.runtime.op.registry import register


class Dividing(Binary):
    """The base of operators for which an integer divisor of zero is an error."""

    def run(self, *inputs: Array) -> Any:
        if len(inputs) > 1 and inputs[1].dtype.kind != "f" and occurs(inputs[1] == 0):
            raise DataError("integer division by zero")
        return super().run(*inputs)


@register
class FloorDiv(Dividing):
    """C = A / B, rounded down."""

    from_caffe2 = False
    gradient = stops

    def expression(self, a: Array, b: Array) -> Any:
        return a // b


@register
class Mod(Dividing):
    """C = the remainder of A over B, or over `divisor` if there is no B. It has the sign of A."""

    inputs = (Port("A", NUMBERS), Port("B", like="A", optional=True))
    gradient = refuses("it is implemented for inference only")
    divisor: int = arg(default=0, doc="The divisor, where there is no B.")
    sign_follow_divisor: bool = arg(default=False, doc="The remainder has the divisor's sign instead.")

    def check(self) -> None:
        super().check()
        if len(self.site.inputs) == 1 and not self.divisor:
            raise NetError("it needs a second input, or a divisor other than 0")

    def infer(self, *inputs: Spec) -> Spec:
        dtype = inputs[0].dtype
        if dtype.kind != "f" and not np.iinfo(dtype).min <= self.divisor <= np.iinfo(dtype).max:
            raise NetError(f"divisor {self.divisor} does not fit in {dtype}")
        return super().infer(*inputs)

    def expression(self, a: Array, b: Array | None = None) -> Any:
        divisor: Any = self.divisor if b is None else b
        return np.remainder(a, divisor) if self.sign_follow_divisor else np.fmod(a, divisor)


class Bitwise(Binary):
    inputs = (Port("A", INTEGERS + BOOL), Port("B", like="A"))
    gradient = stops


@register
class BitwiseAnd(Bitwise):
    """C = the bits that are set in both A and B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a & b


@register
class BitwiseOr(Bitwise):
    """C = the bits that are set in A or B."""

    def expression(self, a: Array, b: Array) -> Any:
        return a | b


@register
class BitwiseXor(Bitwise):
    """C = the bits in which A and B differ."""

    def expression(self, a: Array, b: Array) -> Any:
        return a != b if a.dtype.kind == "b" else a ^ b


@register
class Xor(BitwiseXor):
    """C = A or B, but not both."""

    inputs = (Port("A", BOOL), Port("B", like="A"))


@register
class BitShift(Binary):
    """C = A shifted by B bits. If B is negative or too large, every bit is shifted out."""

    inputs = (Port("A", INTEGERS), Port("B", like="A"))
    from_caffe2 = False
    gradient = stops
    left: bool = arg(default=False, doc="Shift to the left. A shift to the right keeps the sign.")

    def expression(self, a: Array, b: Array) -> Any:
        last = a.dtype.type(8 * a.dtype.itemsize - 1)
        is_within = np.logical_and(b >= 0, b <= last)
        bits = np.where(is_within, b, last)
        if self.left:
            return np.where(is_within, np.left_shift(a, bits), 0)
        y = np.right_shift(a, bits)
        return y if a.dtype.kind == "i" else np.where(is_within, y, 0)


@register
class BitCast(Operator):
    """The bits of X, read as another dtype of the same width."""

    inputs, outputs = (Port("X", NUMBERS + BOOL),), (Port("Y"),)
    host_only = allocates = True
    gradient = stops
    to: int | str = arg(doc="A TensorProto.DataType, by number or name.")

    def var_type(self, x: Spec) -> tuple[Spec]:
        dtype = dtype_of(self.to)
        if dtype.hasobject or (x.dtype is not None and x.dtype.itemsize != dtype.itemsize):
            raise DTypeError(f"X is {dtype_name(x.dtype)}, and {dtype_name(dtype)} has another width")
        return (Spec(dtype=dtype),)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape)

    def run(self, x: Array) -> Array:
        dtype = dtype_of(self.to)
        return np.array(x).view(np.uint8 if dtype.kind == "b" else dtype).astype(dtype, copy=False)
