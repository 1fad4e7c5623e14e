"""Sums, means, extremes, products and norms over axes."""

from typing import Any, ClassVar, TypeVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, derived, shaped
from blobflow.operators.common.arrays import check_range, narrowed, widened
from blobflow.operators.common.summing import divide, sum_to, summed
from blobflow.operators.math.binary import Aligning
from blobflow.operators.math.linear import as_matrix
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import axis_in, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, INT32, Port
from blobflow.runtime.op.registry import register

_SUMMABLE = FLOATS + INDICES


def reduced(x: Spec, axes: tuple[int, ...], keepdims: bool) -> Spec:
    """Returns the spec of `x` reduced over `axes`, which must not be negative."""
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes]
    return Spec(shape, layout=x.layout if keepdims else "", lod_level=0 if 0 in axes else x.lod_level)


class Reduction(Caffe2Operator):
    inputs: ClassVar[tuple[Port, ...]] = (Port("X", _SUMMABLE),)
    outputs = (Port("Y", like="X"),)
    allocates = True


class OverAxes(Reduction):
    fusable = True
    ignored = ("allow_broadcast_fastpath",)
    axes: tuple[int, ...] = arg(default=(), doc="The axes to reduce. By default, all.")
    keepdims: bool = arg(default=True, doc="Keep the reduced axes, with size 1.")

    def infer(self, x: Spec) -> Spec:
        axes = tuple(axis_in(axis, len(x.shape)) for axis in self.axes)
        if len(set(axes)) < len(axes):
            raise ShapeError(f"axes={list(self.axes)} names an axis twice")
        return reduced(x, axes or tuple(range(len(x.shape))), self.keepdims)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", g.dy, g.x, g.y)


def spread(xp: Any, dy: Array, shape: tuple[int, ...], mean: bool) -> Array:
    """The gradient of a sum or mean, from a dY that broadcasts to X's shape."""
    dx: Array = xp.empty(shape, dy.dtype)
    if dx.size:
        dx[...] = narrowed(dy, widened(dy) / (dx.size // dy.size))[0] if mean else dy
    return dx


class OverAxesGradient(Gradient[OverAxes]):
    inputs = (Port("dY", FLOATS), Port("X", anywhere=True), Port("Y", optional=True, anywhere=True))
    outputs = (Port("dX", like="dY"),)
    mean: ClassVar[bool] = False

    def infer(self, dy: Spec, x: Spec, y: Spec | None = None) -> Spec:
        check_gradient(self.forward.infer(x), dY=dy, Y=y or dy)
        return shaped(x)

    def with_axes(self, y: Array, x: Array) -> Array:
        axes = [axis % x.ndim for axis in self.forward.axes] or range(x.ndim)
        return y.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])

    def run(self, dy: Array, x: Array, *y: Array) -> Array:
        return spread(self.xp, self.with_axes(dy, x), x.shape, self.mean)


@register
class ReduceSum(OverAxes):
    """The sum of X over `axes`."""

    def run(self, x: Array) -> Any:
        return summed(x, self.axes or None, self.keepdims)


@register
class ReduceSumGradient(OverAxesGradient):
    """dY, repeated along `axes` to the shape of X."""


@register
class ReduceMean(OverAxes):
    """The mean of X over `axes`, or 0 if they are empty."""

    def run(self, x: Array) -> Any:
        return summed(x, self.axes or None, self.keepdims, mean=True)


@register
class ReduceMeanGradient(OverAxesGradient):
    """dY, shared out along `axes` to the shape of X."""

    mean = True


class Extreme(OverAxes):
    largest: ClassVar[bool]
    infinite: bool = arg(default=False, doc="For floats, empty axes give an infinity instead.")

    def run(self, x: Array) -> Any:
        if x.size:
            return (x.max if self.largest else x.min)(axis=self.axes or None, keepdims=self.keepdims)
        limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        low, high = (-np.inf, np.inf) if self.infinite and x.dtype.kind == "f" else (limits.min, limits.max)
        return self.xp.full(self.infer(Spec(x.shape)).shape, low if self.largest else high, x.dtype)


@register
class ReduceMax(Extreme):
    """The largest element of X over `axes`, or the dtype's lowest finite number if they are empty."""

    largest = True


@register
class ReduceMaxGradient(OverAxesGradient):
    """dY at the largest elements of X, and 0 elsewhere. Tied elements all get the whole of it."""

    inputs = (Port("dY", FLOATS), Port("X", like="dY"), Port("Y", like="dY"))

    def run(self, dy: Array, x: Array, *y: Array) -> Array:
        return np.where(x == self.with_axes(y[0], x), self.with_axes(dy, x), 0)


@register
class ReduceMin(Extreme):
    """The smallest element of X over `axes`, or the dtype's highest finite number if they are empty."""

    largest = False


@register
class ReduceMinGradient(ReduceMaxGradient):
    """dY at the smallest elements of X, and 0 elsewhere. Tied elements all get the whole of it."""


@register
class ReduceProd(OverAxes):
    """The product of X over `axes`."""

    from_caffe2 = False
    gradient = derived

    def run(self, x: Array) -> Any:
        return x.prod(self.axes or None, x.dtype, keepdims=self.keepdims)


@register
class ReduceL1(OverAxes):
    """The sum of |X| over `axes`."""

    def run(self, x: Array) -> Any:
        return summed(np.abs(x), self.axes or None, self.keepdims)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("AbsGradient", g.x, *g.gradient_op("ReduceSumGradient", g.dy, g.x))


@register
class ReduceL2(OverAxes):
    """The root of the sum of X * X over `axes`."""

    inputs = (Port("X", FLOATS),)

    def run(self, x: Array) -> Any:
        wide = widened(x)
        return narrowed(x, np.sqrt(summed(wide * wide, self.axes or None, self.keepdims)))[0]


@register
class ReduceL2Gradient(ReduceMaxGradient):
    """dX = dY * X / Y, or 0 where Y is 0."""

    def run(self, dy: Array, x: Array, *y: Array) -> Array:
        norms = self.with_axes(y[0], x)
        dx: Array = x * np.where(norms == 0, 0, self.with_axes(dy, x) / norms)
        return dx


class Running(Reduction):
    """The base of running sums and products."""

    from_caffe2 = False
    function: ClassVar[str]
    neutral: ClassVar[int]
    axis: int = arg(default=-1, doc="The axis to run along.")
    exclusive: bool = arg(default=False, doc="Each result leaves out its own element.")
    reverse: bool = arg(default=False, doc="Run from the end.")

    def infer(self, x: Spec) -> Spec:
        axis_in(self.axis, len(x.shape))
        return x

    def run(self, x: Array) -> Any:
        axis, wide = self.axis % x.ndim, widened(x)
        ordered: Any = (*[slice(None)] * axis, slice(None, None, -1 if self.reverse else 1))
        y = getattr(self.xp, self.function)(wide[ordered], axis, wide.dtype)
        if self.exclusive and x.size:
            first = self.xp.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), self.neutral, wide.dtype)
            y = self.xp.concatenate([first, y[(*ordered[:-1], slice(-1))]], axis)
        return y[ordered].astype(x.dtype, order="C", copy=False)


@register
class CumSum(Running):
    """The running sums of X along `axis`."""

    function, neutral = "cumsum", 0

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("CumSum", g.dy, reverse=not self.reverse)


@register
class CumProd(Running):
    """The running products of X along `axis`."""

    function, neutral = "cumprod", 1
    gradient = refuses("it is implemented for inference only")


class OverEnd(Reduction):
    """The base of reductions over the first or last dimensions. `lengths` limits how many numbers each result takes."""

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
        taken = np.where(self.xp.arange(rows.shape[1], dtype=np.int32) < lengths.reshape(len(rows), 1), rows, 0)
        y = summed(taken, (1,))
        if self.mean:
            y = divide(y, np.maximum(lengths.reshape(-1), 1).astype(x.dtype))
        return y.reshape(x.shape[1:] if self.front else x.shape[:-1])

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", g.dy, *g.inputs)


E = TypeVar("E", bound=OverEnd)


class OverEndGradient(Gradient[E]):
    inputs = (Port("dY", FLOATS), Port("X", anywhere=True), Port("lengths", INT32, optional=True))
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec, x: Spec, lengths: Spec | None = None) -> Spec:
        if lengths is not None and self.forward.num_reduce_dim != 1:
            raise NetError(f"with lengths, num_reduce_dim must be 1, not {self.forward.num_reduce_dim}")
        check_gradient(self.forward.infer(x, lengths), dY=dy)
        return shaped(x)

    def run(self, dy: Array, x: Array, lengths: Array | None = None) -> Array:
        front, count = self.forward.front, self.forward.num_reduce_dim
        dy = dy.reshape(x.shape[count:] if front else x.shape[: x.ndim - count] + (1,) * count)
        if lengths is None:
            return spread(self.xp, dy, x.shape, self.forward.mean)
        size = x.shape[0 if front else -1]
        check_range(lengths, 0, size + 1, "length")
        lengths = lengths.reshape(dy.shape)
        positions = self.xp.arange(size, dtype=np.int32).reshape(size, *[1] * (dy.ndim if front else 0))
        shares = dy / np.maximum(lengths, 1).astype(dy.dtype) if self.forward.mean else dy
        return np.where(positions < lengths, shares, 0)


@register
class ReduceFrontSum(OverEnd):
    """The sum over X's first dimensions. With `lengths`, each sum stops after that many numbers."""

    front, mean = True, False


@register
class ReduceFrontSumGradient(OverEndGradient[ReduceFrontSum]):
    """dY, repeated along X's first dimensions, and 0 past the lengths."""


@register
class ReduceFrontMean(OverEnd):
    """The mean over X's first dimensions. With `lengths`, each mean stops after that many numbers."""

    front, mean = True, True


@register
class ReduceFrontMeanGradient(OverEndGradient[ReduceFrontMean]):
    """dY, shared out along X's first dimensions, and 0 past the lengths."""


@register
class ReduceBackSum(OverEnd):
    """The sum over X's last dimensions. With `lengths`, each sum stops after that many numbers."""

    front, mean = False, False


@register
class ReduceBackSumGradient(OverEndGradient[ReduceBackSum]):
    """dY, repeated along X's last dimensions, and 0 past the lengths."""


@register
class ReduceBackMean(OverEnd):
    """The mean over X's last dimensions. With `lengths`, each mean stops after that many numbers."""

    front, mean = False, True


@register
class ReduceBackMeanGradient(OverEndGradient[ReduceBackMean]):
    """dY, shared out along X's last dimensions, and 0 past the lengths."""


@register
class SumElements(Reduction):
    """The sum of all of X, as a 0-d tensor."""

    average: bool = arg(default=False, doc="Give the mean instead, or 0 if X is empty.")

    def infer(self, x: Spec) -> Spec:
        return Spec(())

    def run(self, x: Array) -> Any:
        return summed(x, mean=self.average)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SumElementsGradient", g.x, g.dy)


@register
class SumElementsGradient(Gradient[SumElements]):
    """The one number of dY at each element of X, or with `average` a share of it."""

    inputs = (Port("X", anywhere=True), Port("dY", FLOATS))
    outputs = (Port("dX", like="dY"),)

    def infer(self, x: Spec, dy: Spec) -> Spec:
        check_gradient(Spec(()), dY=dy)
        return shaped(x)

    def run(self, x: Array, dy: Array) -> Array:
        return spread(self.xp, dy.reshape(()), x.shape, self.forward.average)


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
        return sum_to(a, aligned).reshape(b.shape).copy()

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Add", g.zeros(g.x), g.dy, broadcast=True)
