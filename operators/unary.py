"""Elementwise operators of one tensor."""

from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import STRING, dtype_of
from blobflow.runtime.arguments import arg
from blobflow.runtime.operator import BOOL, FLOATS, NUMBERS, Elementwise, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array


class Unary(Caffe2Operator, Elementwise):
    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True


@register
class Relu(Unary):
    """Y = max(X, 0)."""

    def expression(self, x: Array) -> Any:
        return np.maximum(x, 0)


@register
class Scale(Unary):
    """Y = X * scale."""

    scale: float = arg(default=1.0, doc="The factor.")

    def expression(self, x: Array) -> Any:
        return x * self.scale


@register
class Cast(Unary):
    """Y = X in another dtype. Floats are truncated toward zero, and integers that do not fit wrap around."""

    inputs = (Port("X", NUMBERS + BOOL),)
    outputs = (Port("Y"),)
    ignored = ("from_type",)
    to: int | str = arg(default="float", doc="A TensorProto.DataType, by number or name.")

    def check(self) -> None:
        try:
            if dtype_of(self.to) == STRING:
                raise NetError("casting to strings is not implemented")
        except DataError as error:
            raise NetError(f"to: {error.message}", error.hint) from None

    def var_type(self, x: Spec) -> tuple[Spec]:
        return (Spec(dtype=dtype_of(self.to)),)

    def expression(self, x: Array) -> Any:
        dtype = dtype_of(self.to)
        if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
            x = x.astype(np.int32)  # straight to a narrow type, a GPU saturates where a CPU wraps
        return x.astype(dtype)
