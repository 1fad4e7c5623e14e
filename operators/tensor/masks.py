"""Operators that make masks, or select elements by their values."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element
from blobflow.operators.common.arrays import check_range
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients, refuses, stops
from blobflow.runtime.ir.dims import broadcast, check_size, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOAT32, INDICES, INT32, INT64, NUMBERS, Operator, Port
from blobflow.runtime.op.registry import register


@register
class Trilu(Operator):
    """The upper or lower triangle of each matrix in X, with zeros elsewhere."""

    inputs = (Port("X", NUMBERS + BOOL, rank=2, or_more=True),)
    outputs = (Port("Y", like="X"),)
    allocates = True
    upper: bool = arg(default=True, doc="Keep the diagonal and what lies above it. Otherwise, what lies below.")
    k: int = arg(default=0, doc="How far the diagonal lies above the main one.")

    def infer(self, x: Spec) -> Spec:
        return x

    def run(self, x: Array) -> Array:
        above = self.xp.arange(x.shape[-1]) - self.xp.arange(x.shape[-2]).reshape(x.shape[-2], 1)
        return np.where(above >= self.k if self.upper else above <= self.k, x, x.dtype.type(0))

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Trilu", g.dy)


@register
class OneHot(Caffe2Operator):
    """For each index, a row of `depth` floats that is 1 at the index and 0 elsewhere."""

    inputs = (Port("indices", INDICES), Port("depth", INDICES, host=True))
    outputs = (Port("Y", FLOAT32),)
    allocates = True
    gradient = stops
    allow_out_of_range: bool = arg(default=False, doc="An index outside the row gives zeros, and is no error.")

    def infer(self, indices: Spec, depth: Spec) -> Spec:
        check_one_element(depth, "depth")
        (size,) = depth.value or (None,)
        if isinstance(size, int) and size < 0:
            raise ShapeError(f"depth must be at least 0, not {size}")
        return Spec((*indices.shape, size), lod_level=indices.lod_level)

    def run(self, indices: Array, depth: Array) -> Any:
        size = depth.item()
        check_size((*indices.shape, size))
        if not self.allow_out_of_range:
            check_range(indices, 0, size, "index")
        return (indices.reshape(*indices.shape, 1) == self.xp.arange(size, dtype=np.int64)).astype(np.float32)


@register
class NonZero(Operator):
    """The coordinates of the elements that are not zero, in C order. Y has a row for each axis of X."""

    inputs = (Port("X", NUMBERS + BOOL),)
    outputs = (Port("Y", INT64),)
    host_only = allocates = True
    gradient = stops

    def infer(self, x: Spec) -> Spec:
        return Spec((len(x.shape), None))

    def run(self, x: Array) -> Array:
        return np.argwhere(x).T.astype(np.int64, order="C")


@register
class ATen(Caffe2Operator):
    """The functions of PyTorch that Caffe2's ONNX backend calls: a broadcasting Where, and NonZero transposed."""

    inputs = (Port("X", NUMBERS + BOOL), Port("A", optional=True), Port("B", like="A", optional=True))
    outputs = (Port("Y"),)
    allocates = True
    gradient = refuses("it is implemented for inference only")
    operator: Literal["where", "nonzero"] = arg(doc="The function.")

    def check(self) -> None:
        if len(self.site.inputs) not in (0, count := 3 if self.operator == "where" else 1):
            raise NetError(f"{self.operator} takes {counted(count, 'input')}, not {len(self.site.inputs)}")
        self.set_trait("host_only", self.operator == "nonzero")

    def var_type(self, x: Spec, *options: Spec) -> tuple[Spec]:
        return (Spec(dtype=options[0].dtype if options else np.int64),)

    def infer(self, x: Spec, *options: Spec) -> Spec:
        return Spec(broadcast(x.shape, *(option.shape for option in options)) if options else (None, len(x.shape)))

    def run(self, x: Array, *options: Array) -> Any:
        return np.where(x.astype(bool), *options) if options else NonZero().run(x).T.copy()


@register
class BooleanMask(Caffe2Operator):
    """The rows of X for which the mask is true, and their numbers."""

    inputs = (Port("X", rank=1, or_more=True), Port("mask", BOOL, rank=1))
    outputs = (Port("Y", like="X"), Port("indices", INT64, optional=True))
    host_only = allocates = True

    def infer(self, x: Spec, mask: Spec) -> tuple[Spec, Spec]:
        if conflict(x.shape[0], mask.shape[0]):
            raise ShapeError(f"X has {x.shape[0]} rows, but the mask has {mask.shape[0]}")
        return Spec((None, *x.shape[1:])), Spec((None,))

    def run(self, x: Array, mask: Array) -> tuple[Array, Array]:
        indices = np.flatnonzero(mask).astype(np.int64, copy=False)
        return x.take(indices, axis=0), indices

    def gradient(self, g: Backward) -> Gradients:
        return g.add("BatchGatherGradient", g.x, g.output(1), g.dy, axis=0)


@register
class Unique(Caffe2Operator):
    """The distinct elements of X in rising order, and each element's place among them.
    Further outputs give where each distinct element first comes in X flattened, and how often it comes."""

    inputs = (Port("X", NUMBERS),)
    outputs = (Port("Y", like="X"), *(Port(name, INT32, optional=True) for name in ("places", "firsts", "counts")))
    host_only = allocates = True
    gradient = stops

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return Spec((None,)), Spec((product(x.shape),)), Spec((None,)), Spec((None,))

    def run(self, x: Array) -> tuple[Array, ...]:
        y, firsts, places, counts = np.unique(x.reshape(-1), True, True, True)
        return y, *(numbers.astype(np.int32) for numbers in (places, firsts, counts))
