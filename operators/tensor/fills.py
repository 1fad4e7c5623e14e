"""Tensors made from arguments."""

import math
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element, elements, shaped
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError
from blobflow.proto.tensors import STRING, dtype_name, dtype_of
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import MAX_ELEMENTS, check_rank, check_size, conflict, product, show
from blobflow.runtime.ir.spec import SMALL, DType, Spec
from blobflow.runtime.ir.symbolic import is_symbolic
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, NUMBERS, Operator, Port
from blobflow.runtime.op.registry import register


class Fill(Caffe2Operator):
    """The base of fills. The output's shape is the `shape` argument, an input's shape, or an input's contents."""

    inputs: ClassVar[tuple[Port, ...]] = (Port("X", optional=True, anywhere=True),)
    outputs = (Port("Y"),)
    gradient = stops
    shape: tuple[int, ...] = arg(default=(), ge=0, doc="The shape, where there is no input.")
    extra_shape: tuple[int, ...] = arg(default=(), ge=0, doc="Dimensions to put after those that the input gives.")
    input_as_shape: bool = arg(default=False, doc="The input holds the shape, instead of having it.")

    def check(self) -> None:
        if self.site.inputs and self.shape:
            raise NetError("it has both an input and a shape argument", "use extra_shape to add dimensions")
        if not self.site.inputs and (self.extra_shape or self.input_as_shape):
            raise NetError("extra_shape and input_as_shape need an input")
        check_size(self.shape)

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
        check_rank(x.shape[0])
        return Spec((*(x.value or (None,) * x.shape[0]), *self.extra_shape))

    def filled_shape(self, x: Array | None) -> tuple[int, ...]:
        if x is None:
            return self.shape
        dims = move(x, CPU).tolist() if self.input_as_shape else x.shape
        if any(dim < 0 for dim in dims):
            raise DataError(f"X holds the shape {dims}, which has a negative size")
        shape = (*dims, *self.extra_shape)
        check_size(shape)
        return shape


@register
class ConstantFill(Fill):
    """A tensor of one value, which is the argument or the one element of the second input."""

    inputs = (*Fill.inputs, Port("value", optional=True))
    allocates = True
    unsupported = ("values",)  # Caffe2's RmsProp builder writes values=0.0, which Caffe2 ignores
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

    def infer(self, x: Spec | None = None, value: Spec | None = None) -> Spec:
        if value is not None:
            check_one_element(value, "value")
            if value.dtype != self.filled_dtype():
                raise DTypeError(
                    f"value is {dtype_name(value.dtype)}, but Y is {dtype_name(self.filled_dtype())}",
                    "set the dtype argument",
                )
        y = super().infer(x)
        # Constant propagation leaves an operator alone that reads only an input's shape.
        if x is None or self.filled_dtype().kind not in "iu" or y.shape is None or {*map(type, y.shape)} - {int}:
            return y
        (number,) = (
            (np.array(self.value or 0).astype(self.filled_dtype()).item(),) if value is None else value.value or (None,)
        )
        count = elements(y)
        return y.but(value=(number,) * count) if not is_symbolic(count) and count <= SMALL and number is not None else y

    def run(self, x: Array | None = None, value: Array | None = None) -> Any:
        if value is not None:
            return self.xp.broadcast_to(value.reshape(()), self.filled_shape(x)).copy()
        dtype = self.filled_dtype()
        if dtype == STRING:
            strings = np.empty(self.filled_shape(x), STRING)
            strings.fill(self.value or b"")
            return strings
        return self.xp.full(self.filled_shape(x), np.array(self.value or 0).astype(dtype)[()], dtype)


@register
class ZerosLike(Operator):
    """Zeros in the shape and dtype of X."""

    inputs = (Port("X", NUMBERS, anywhere=True),)
    outputs = (Port("Y", like="X"),)
    allocates = True
    gradient = stops

    def infer(self, x: Spec) -> Spec:
        return shaped(x)

    def run(self, x: Array) -> Any:
        return self.xp.zeros(x.shape, x.dtype)


class GivenFill(Fill):
    own_dtype: ClassVar[str]
    ignored = ("dtype",)  # only GivenTensorFill reads it
    values: np.ndarray[Any, Any] = arg(doc="The elements.")

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "values", freeze(self.elements()))

    def elements(self) -> Array:
        dtype, given = self.filled_dtype(), self.values.dtype
        if self.values.size and (given.kind != dtype.kind if given.kind in "fO" else dtype.kind not in "iub"):
            field = {"f": "floats", "O": "strings"}
            raise NetError(
                f"values are given as {field.get(given.kind, 'ints')}, but {dtype_name(dtype)} needs "
                f"{field.get(dtype.kind, 'ints')}"
            )
        elements = self.values.astype(dtype, copy=False)
        if dtype.kind in "iu" and (wrapped := self.values[elements != self.values]).size:
            raise NetError(f"the value {wrapped[0]} does not fit in {dtype.name}")
        return elements

    def filled_dtype(self) -> DType:
        return dtype_of(self.own_dtype)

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


@register
class GivenTensorFill(GivenFill):
    """A tensor of the given values, in C order."""

    dtype: int | str = arg(default="float", doc="A TensorProto.DataType, by number or name.")

    def filled_dtype(self) -> DType:
        return dtype_of(self.dtype)


@register
class GivenTensorDoubleFill(GivenFill):
    """A float64 tensor of the given values, in C order."""

    own_dtype = "float64"


@register
class GivenTensorInt16Fill(GivenFill):
    """An int16 tensor of the given values, in C order."""

    own_dtype = "int16"


@register
class GivenTensorIntFill(GivenFill):
    """An int32 tensor of the given values, in C order."""

    own_dtype = "int32"


@register
class GivenTensorInt64Fill(GivenFill):
    """An int64 tensor of the given values, in C order."""

    own_dtype = "int64"


@register
class GivenTensorBoolFill(GivenFill):
    """A bool tensor of the given values, in C order."""

    own_dtype = "bool"


@register
class GivenTensorStringFill(GivenFill):
    """A string tensor of the given values, in C order."""

    own_dtype = "string"


@register
class GivenTensorByteStringToUInt8Fill(GivenFill):
    """A uint8 tensor of the bytes of the one string in `values`."""

    own_dtype = "uint8"

    def elements(self) -> Array:
        if self.values.dtype != STRING or self.values.size != 1:
            raise NetError("values must be given as strings, with exactly one")
        return np.frombuffer(self.values[0], np.uint8)


@register
class Range(Caffe2Operator):
    """The numbers from `start` up to but not including `stop`, `step` apart. A single input is `stop`."""

    inputs = (
        Port("start", FLOATS[:2] + INDICES, host=True),
        Port("stop", like="start", optional=True, host=True),
        Port("step", like="start", optional=True, host=True),
    )
    outputs = (Port("Y", like="start"),)
    allocates = True
    gradient = stops

    def infer(self, *inputs: Spec) -> Spec:
        for port, spec in zip(self.inputs, inputs, strict=False):
            check_one_element(spec, port.name)
        start, stop, step = _bounds([spec.value[0] if spec.value else None for spec in inputs])
        if all(isinstance(bound, int | float) for bound in (start, stop, step)):
            return Spec((_count(start, stop, step, inputs[0].dtype),))
        return Spec((stop if (start, step) == (0, 1) else None,))  # `stop` may be a symbolic dimension

    def run(self, *inputs: Array) -> Any:
        dtype = inputs[0].dtype
        start, stop, step = _bounds([bound.item() for bound in inputs])
        return self.xp.arange(_count(start, stop, step, dtype), dtype=dtype) * step + start


def _bounds(given: list[Any]) -> list[Any]:
    return [0, *given, 1] if len(given) == 1 else [*given, 1][:3]


def _count(start: Any, stop: Any, step: Any, dtype: DType) -> int:
    if step == 0:
        raise DataError("step is 0")
    if dtype.kind == "f":
        # In the tensors' own precision, as in Caffe2: in double precision, 0 to 0.3 by 0.1 would get a fourth number.
        with np.errstate(all="ignore"):
            steps = np.ceil((dtype.type(stop) - dtype.type(start)) / dtype.type(step))
    else:
        steps = -((start - stop) // step)
    if not steps <= MAX_ELEMENTS:
        raise DataError(f"cannot count from {start} to {stop} in steps of {step}")
    return max(steps, 0) if isinstance(steps, int) else int(max(steps, 0))  # an int may be symbolic
