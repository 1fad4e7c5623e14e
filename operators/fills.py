"""Tensors made from arguments."""

import math
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError
from blobflow.proto.tensors import STRING, dtype_name, dtype_of
from blobflow.runtime.arguments import arg
from blobflow.runtime.blobs import freeze
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.dims import conflict, product, show
from blobflow.runtime.operator import INDICES, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import DType, Spec
from blobflow.runtime.values import Array


class Fill(Caffe2Operator):
    """Takes its shape from the argument, from an input's shape, or from an input's contents."""

    inputs = (Port("X", optional=True, anywhere=True),)
    outputs = (Port("Y"),)
    shape: tuple[int, ...] = arg(default=(), ge=0, doc="The shape, where there is no input.")
    extra_shape: tuple[int, ...] = arg(default=(), ge=0, doc="Dimensions to put after those that the input gives.")
    input_as_shape: bool = arg(default=False, doc="The input holds the shape, instead of having it.")

    def check(self) -> None:
        if self.site.inputs and self.shape:
            raise NetError("it has both an input and a shape argument", "use extra_shape to add dimensions")
        if not self.site.inputs and (self.extra_shape or self.input_as_shape):
            raise NetError("extra_shape and input_as_shape need an input")

    def filled_dtype(self) -> DType:
        return np.dtype(np.float32)

    def var_type(self, *inputs: Spec) -> tuple[Spec]:
        return (Spec(dtype=self.filled_dtype()),)

    def infer(self, x: Spec | None = None) -> Spec:
        if x is None:
            return Spec(self.shape)
        if not self.input_as_shape:
            return Spec((*x.shape, *self.extra_shape))
        if len(x.shape) != 1 or x.dtype not in INDICES:
            raise DTypeError("with input_as_shape, X must be a vector of int32 or int64")
        if not isinstance(x.shape[0], int):
            return Spec()
        return Spec((*(x.value or (None,) * x.shape[0]), *self.extra_shape))

    def filled_shape(self, x: Array | None) -> tuple[int, ...]:
        if x is None:
            return self.shape
        dims = move(x, CPU).tolist() if self.input_as_shape else x.shape
        if any(dim < 0 for dim in dims):
            raise DataError(f"X holds the shape {dims}, which has a negative size")
        return (*dims, *self.extra_shape)


@register
class ConstantFill(Fill):
    """A tensor of one value."""

    allocates = True
    value: float | int | bytes = arg(default=0.0, doc="The value.")
    dtype: int | None = arg(
        default=None, doc="A TensorProto.DataType. By default float, or int64 for an integer value."
    )

    def check(self) -> None:
        super().check()
        dtype = self.filled_dtype()
        if self.value and (dtype == STRING) != isinstance(self.value, bytes):
            raise NetError(f"value {self.value!r} is no {dtype_name(dtype)}")
        if dtype.kind in "iu" and not (isinstance(self.value, int) or not self.value):
            raise NetError(f"value is given as f, but dtype is {dtype.name}", "give it as i")

    def filled_dtype(self) -> DType:
        return dtype_of(self.dtype or {int: "int64", bytes: "string"}.get(type(self.value), "float"))

    def run(self, x: Array | None = None) -> Any:
        dtype = self.filled_dtype()
        if dtype == STRING:
            strings = np.empty(self.filled_shape(x), STRING)
            strings.fill(self.value or b"")
            return strings
        return self.xp.full(self.filled_shape(x), np.array(self.value or 0).astype(dtype)[()], dtype)


@register
class GivenTensorFill(Fill):
    """A tensor of the given values, in C order."""

    default_dtype: ClassVar[str] = "float"
    values: np.ndarray[Any, Any] = arg(doc="The elements.")
    dtype: int | None = arg(default=None, doc="A TensorProto.DataType, in place of the operator's own.")

    def check(self) -> None:
        super().check()
        dtype, given = self.filled_dtype(), self.values.dtype
        if self.values.size and (given.kind != dtype.kind if given.kind in "fO" else dtype.kind not in "iub"):
            field = {"f": "floats", "O": "strings"}
            raise NetError(
                f"values are given as {field.get(given.kind, 'ints')}, but {dtype_name(dtype)} needs "
                f"{field.get(dtype.kind, 'ints')}"
            )
        object.__setattr__(self, "values", freeze(self.values.astype(dtype, copy=False)))

    def filled_dtype(self) -> DType:
        return dtype_of(self.dtype or self.default_dtype)

    def infer(self, x: Spec | None = None) -> Spec:
        spec = super().infer(x)
        if spec.shape is not None and conflict(product(spec.shape), self.values.size):
            raise ShapeError(
                f"shape {show(spec.shape)} calls for {product(spec.shape)} values, but there are {self.values.size}"
            )
        return spec

    def run(self, x: Array | None = None) -> Any:
        shape = self.filled_shape(x)
        if math.prod(shape) != self.values.size:
            raise DataError(f"shape {shape} calls for {math.prod(shape)} values, but there are {self.values.size}")
        return move(self.values, self.site.device).reshape(shape)
