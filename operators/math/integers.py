"""Elementwise operators of whole numbers: quotients, remainders and bits."""

from typing import Any

import numpy as np

from blobflow.operators.common.arrays import occurs
from blobflow.operators.math.binary import Binary
from blobflow.proto.errors import DataError, NetError
from blobflow.runtime.gradient import refuses, stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, INTEGERS, NUMBERS, Port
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
