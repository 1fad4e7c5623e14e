"""Operators that give a tensor's shape or its records' origin. The results are on the host and never wait for a GPU."""

import contextlib
import math
from typing import Any, Literal

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import DTYPES, STRING, dtype_name, dtype_of, string_array
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import axis_in, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, TensorList
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, INDICES, INT64, Operator, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register


@register
class Shape(Caffe2Operator):
    """The dimensions of X. For a ragged batch, a row of them for each sample."""

    inputs = (Port("X", anywhere=True, ragged=True),)
    outputs = (Port("shape"),)
    host_only = True
    allocates = True
    describes_input = True
    gradient = stops
    dtype: int | str = arg(default="int64", doc="int32, int64, float or double, as a DataType's number or name.")
    axes: tuple[int, ...] = arg(default=(), doc="The dimensions to give. By default, all.")

    def check(self) -> None:
        with contextlib.suppress(DataError):
            if dtype_of(self.dtype) in (*INDICES, *FLOATS[:2]):
                return
        given = dtype_name(DTYPES[self.dtype]) if isinstance(self.dtype, int) and self.dtype in DTYPES else self.dtype
        unsigned = str(given).lower() in ("uint32", "uint64")
        raise NetError(
            f"dtype must be int32, int64, float or double, not {given}",
            f"a blob cannot hold {given}, so use int64" if unsigned else "",
        )

    def var_type(self, x: Spec) -> tuple[Spec]:
        return (Spec(dtype=dtype_of(self.dtype)),)

    def _chosen(self, rank: int) -> list[int]:
        return [axis_in(axis, rank) for axis in self.axes] or list(range(rank))

    def infer(self, x: Spec) -> Spec:
        if x.ragged:
            return Spec((x.shape[0], len(self._chosen(len(x.shape) - 1))))
        dims: tuple[Any, ...] = tuple(x.shape[axis] for axis in self._chosen(len(x.shape)))
        return Spec((len(dims),), value=dims)

    def run(self, x: Checked) -> Array:
        if isinstance(x, TensorList):
            return x.shapes[:, self._chosen(x.shapes.shape[1])].astype(dtype_of(self.dtype))
        shape = (x.data if isinstance(x, LoDTensor) else x).shape
        return np.array([shape[axis] for axis in self._chosen(len(shape))], dtype_of(self.dtype))


@register
class Size(Caffe2Operator):
    """The number of elements of X, as a 0-d tensor."""

    inputs = (Port("X", anywhere=True),)
    outputs = (Port("size", INT64),)
    host_only = allocates = True
    gradient = stops

    def infer(self, x: Spec) -> Spec:
        return Spec((), value=(product(x.shape),))

    def run(self, x: Array) -> Array:
        return np.array(math.prod(x.shape), np.int64)


@register
class IsEmpty(Caffe2Operator):
    """Whether X has no elements. Detectors use it to skip a head when no box is left."""

    inputs = (Port("X", anywhere=True),)
    outputs = (Port("is_empty", BOOL),)
    host_only = allocates = True
    cost = free
    gradient = stops

    def infer(self, x: Spec) -> Spec:
        return Spec((), value=(0 in x.shape,) if x.is_concrete else None)

    def run(self, x: Array) -> Array:
        return np.array(0 in x.shape)


class Property(Operator):
    inputs = (Port("X", anywhere=True, ragged=True),)
    outputs = (Port("values"),)
    pure = False  # the same array may come from other records
    contextual = True
    host_only = True
    allocates = True
    needs_rows = "always"
    describes_input = True
    gradient = stops

    def asked(self) -> str:
        return "source_info"

    def var_type(self, x: Spec) -> tuple[Spec]:
        return (Spec(dtype={"index": np.int64, "valid": bool}.get(self.asked(), STRING)),)

    def infer(self, x: Spec) -> Spec:
        # Only a symbolic first dimension is sure to be the batch size. X may be a shape, or one unbatched record.
        first = x.shape[0] if x.shape else None
        return Spec((first if isinstance(first, str) else None,))

    def run(self, context: Context, x: Checked) -> Any:
        rows = context.rows(self)
        if self.asked() != "layout":
            return {"source_info": rows.sources, "index": rows.numbers, "valid": rows.valid}[self.asked()]()
        spec: Any = self.site.specs[0]
        # A layout has a letter for each dimension of a sample, so if it covers all of X, then X is a single sample.
        count = len(rows.ids) if rows else 1 if len(spec.layout) == len(spec.shape) else len(x)
        return string_array([spec.layout.encode()] * count)


@register
class GetProperty(Property):
    """A value for each record behind X, which must come from a Read with its rows still in order."""

    key: Literal["source_info", "index", "valid", "layout"] = arg(
        doc="The record's source, its number, whether it is real and not padding, or X's layout."
    )

    def check(self) -> None:
        if self.key == "layout":
            self.set_trait("needs_rows", "if known")

    def asked(self) -> str:
        return self.key


@register
class SourceInfo(Property):
    """The source of each record behind X: short for GetProperty with `source_info`."""
