"""Sums, means and maxima over axes."""

from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.binary import Aligning, divide
from blobflow.operators.indexing import check_range
from blobflow.operators.linear import as_matrix
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in, conflict, product
from blobflow.runtime.operator import FLOATS, INDICES, INT32, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array

_SUMMABLE = FLOATS + INDICES


def summed(x: Array, axes: tuple[int, ...] | None = None, keepdims: bool = False, mean: bool = False) -> Any:
    """The sum or mean over `axes`, by default all, in x's dtype. The mean of nothing is 0."""
    if axes == ():
        return x.copy()
    if x.dtype == np.float16:  # too narrow to hold a running sum
        return summed(x.astype(np.float32), axes, keepdims, mean).astype(np.float16)
    y = x.sum(axis=axes, dtype=x.dtype, keepdims=keepdims)
    return divide(y, x.size // y.size) if mean and x.size else y


def reduced(x: Spec, axes: tuple[int, ...], keepdims: bool) -> Spec:
    """What is left of x without `axes`, which count from the front."""
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes]
    return Spec(shape, layout=x.layout if keepdims else "", lod_level=0 if 0 in axes else x.lod_level)


class Reduction(Caffe2Operator):
    inputs: ClassVar[tuple[Port, ...]] = (Port("X", _SUMMABLE),)
    outputs = (Port("Y", like="X"),)
    allocates = True


class OverAxes(Reduction):
    ignored = ("allow_broadcast_fastpath",)
    axes: tuple[int, ...] = arg(default=(), doc="The axes to reduce. By default, all.")
    keepdims: bool = arg(default=True, doc="Keep the reduced axes, with size 1.")

    def infer(self, x: Spec) -> Spec:
        axes = tuple(axis_in(axis, len(x.shape)) for axis in self.axes)
        if len(set(axes)) < len(axes):
            raise ShapeError(f"axes={list(self.axes)} names an axis twice")
        return reduced(x, axes or tuple(range(len(x.shape))), self.keepdims)


@register
class ReduceSum(OverAxes):
    """The sum of X over `axes`."""

    def run(self, x: Array) -> Any:
        return summed(x, self.axes or None, self.keepdims)


@register
class ReduceMean(OverAxes):
    """The mean of X over `axes`, or 0 if they are empty."""

    def run(self, x: Array) -> Any:
        return summed(x, self.axes or None, self.keepdims, mean=True)


@register
class ReduceMax(OverAxes):
    """The largest element of X over `axes`, or the dtype's lowest finite number if they are empty."""

    def run(self, x: Array) -> Any:
        if x.size:
            return x.max(axis=self.axes or None, keepdims=self.keepdims)
        limits: Any = np.finfo if x.dtype.kind == "f" else np.iinfo
        return self.xp.full(self.infer(Spec(x.shape)).shape, limits(x.dtype).min, x.dtype)


class OverEnd(Reduction):
    """Reduces the first or the last dimensions. Each element of Y may take only the first few of its numbers."""

    inputs = (*Reduction.inputs, Port("lengths", INT32, optional=True))
    front: ClassVar[bool]
    mean: ClassVar[bool]
    num_reduce_dim: int = arg(default=1, ge=0, doc="How many dimensions to reduce.")

    def check(self) -> None:
        if len(self.site.inputs) == 2 and self.num_reduce_dim != 1:
            raise NetError(f"with lengths, num_reduce_dim must be 1, not {self.num_reduce_dim}")

    def _axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(self.num_reduce_dim) if self.front else range(rank - self.num_reduce_dim, rank))

    def infer(self, x: Spec, lengths: Spec | None = None) -> Spec:
        if self.num_reduce_dim > len(x.shape):
            raise ShapeError(f"num_reduce_dim={self.num_reduce_dim}, but X has only {len(x.shape)}")
        y = reduced(x, self._axes(len(x.shape)), keepdims=False)
        if lengths is not None and conflict(product(lengths.shape), product(y.shape)):
            raise ShapeError(f"there are {product(lengths.shape)} lengths for {product(y.shape)} results")
        return y

    def run(self, x: Array, lengths: Array | None = None) -> Any:
        if lengths is None:
            return summed(x, self._axes(x.ndim), mean=self.mean)
        rows = as_matrix(x, 1).T if self.front else as_matrix(x, -1)
        check_range(lengths, 0, rows.shape[1] + 1, "length")
        taken = np.where(self.xp.arange(rows.shape[1]) < lengths.reshape(len(rows), 1), rows, 0)
        y = summed(taken, (1,))
        if self.mean:
            y = divide(y, np.maximum(lengths.reshape(-1), 1).astype(x.dtype))
        return y.reshape(x.shape[1:] if self.front else x.shape[:-1])


@register
class ReduceFrontSum(OverEnd):
    """The sum over X's first dimensions. With `lengths`, each sum stops after that many numbers."""

    front, mean = True, False


@register
class ReduceFrontMean(OverEnd):
    """The mean over X's first dimensions. With `lengths`, each mean stops after that many numbers."""

    front, mean = True, True


@register
class ReduceBackSum(OverEnd):
    """The sum over X's last dimensions. With `lengths`, each sum stops after that many numbers."""

    front, mean = False, False


@register
class ReduceBackMean(OverEnd):
    """The mean over X's last dimensions. With `lengths`, each mean stops after that many numbers."""

    front, mean = False, True


@register
class SumElements(Reduction):
    """The sum of all of X, as a 0-d tensor."""

    average: bool = arg(default=False, doc="Give the mean instead, or 0 if X is empty.")

    def infer(self, x: Spec) -> Spec:
        return Spec(())

    def run(self, x: Array) -> Any:
        return summed(x, mean=self.average)


def sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    """Undoes NumPy's broadcasting of `shape` to x's, by summing over the axes that it stretched."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return summed(x, tuple(axis for axis in range(x.ndim) if padded[axis] != x.shape[axis])).reshape(shape)


@register
class SumReduceLike(Aligning):
    """Sums A down to the shape of B, which undoes a broadcast of B with `broadcast=1`."""

    inputs = (Port("A", _SUMMABLE), Port("B", anywhere=True))
    outputs = (Port("C", like="A"),)
    allocates = True
    ignored = ("broadcast", "allow_broadcast_fastpath")

    def infer(self, a: Spec, b: Spec) -> Spec:
        self.aligned(a.shape, b.shape)
        return Spec(b.shape)

    def run(self, a: Array, b: Array) -> Any:
        aligned: Any = self.aligned(a.shape, b.shape)
        return sum_to(a, aligned).reshape(b.shape)
