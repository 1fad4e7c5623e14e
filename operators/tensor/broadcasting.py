"""Operators that repeat a tensor along all its axes."""

from collections.abc import Sequence
from typing import Any

from blobflow.operators.base import Caffe2Operator, Gradient, elements_of, shaped
from blobflow.operators.common.summing import sum_to
from blobflow.proto.errors import ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Shape, broadcast, check_size, conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register


@register
class Expand(Caffe2Operator):
    """X broadcast against `shape`. A size of 1 or -1 there keeps the size of X."""

    inputs = (Port("X"), Port("shape", INDICES, rank=1, host=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free
    ignored = ("allow_broadcast_fastpath",)

    def _expanded(self, shape: Shape, wanted: Sequence[Any]) -> Any:
        if any(isinstance(size, int) and size < -1 for size in wanted):
            raise ShapeError(f"shape {show(tuple(wanted))} has a negative size other than -1")
        expanded = broadcast(shape, tuple(1 if size == -1 else size for size in wanted))
        check_size(expanded)
        return expanded

    def infer(self, x: Spec, shape: Spec) -> Spec:
        wanted = elements_of(shape)
        return Spec() if wanted is None else Spec(self._expanded(x.shape, wanted))

    def run(self, x: Array, shape: Array) -> Any:
        return self.xp.broadcast_to(x, self._expanded(x.shape, shape.tolist())).copy()

    def gradient(self, g: Backward) -> Gradients:
        return g.add("ExpandGradient", g.dy, g.x)


@register
class ExpandGradient(Gradient[Expand]):
    """dY, summed over the axes along which X was broadcast."""

    inputs = (Port("dY", FLOATS), Port("X", anywhere=True))
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec, x: Spec) -> Spec:
        pairs = list(zip(x.shape[::-1], (*dy.shape[::-1], *[1] * len(x.shape)), strict=False))
        if any(ours != 1 and conflict(ours, theirs) for ours, theirs in pairs):
            raise ShapeError(f"X of shape {show(x.shape)} does not broadcast to dY's {show(dy.shape)}")
        return shaped(x)

    def run(self, dy: Array, x: Array) -> Any:
        return sum_to(dy.reshape((1,) * (x.ndim - dy.ndim) + dy.shape), x.shape).copy()


def _interleaved(outer: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size for pair in zip(outer, inner, strict=True) for size in pair)


@register
class NumpyTile(Caffe2Operator):
    """Copies of X, end to end along each axis. `repeats` has their number for each."""

    inputs = (Port("X"), Port("repeats", INDICES, rank=1, host=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free

    def _tiled(self, shape: Shape, repeats: Sequence[Any]) -> Any:
        if len(repeats) != len(shape):
            raise ShapeError(f"there are {len(repeats)} repeats, but X has {counted(len(shape), 'dimension')}")
        if any(isinstance(count, int) and count < 0 for count in repeats):
            raise ShapeError(f"repeats {show(tuple(repeats))} has a negative number")
        tiled = tuple(map(product, zip(shape, repeats, strict=True)))
        check_size(tiled)
        return tiled

    def infer(self, x: Spec, repeats: Spec) -> Spec:
        counts = elements_of(repeats)
        return Spec(self._tiled(x.shape, (None,) * len(x.shape) if counts is None else counts))

    def run(self, x: Array, repeats: Array) -> Any:
        counts = repeats.tolist()
        shape, spaced = self._tiled(x.shape, counts), x.reshape(_interleaved([1] * x.ndim, x.shape))
        return self.xp.broadcast_to(spaced, _interleaved(counts, x.shape)).copy().reshape(shape)

    def gradient(self, g: Backward) -> Gradients:
        shape = g.add("Shape", g.x)
        pairs = g.add("Concat", g.add("Cast", g.inputs[1], to="int64"), shape, axis=1, add_axis=True)
        ones = g.add("Concat", g.add("ConstantFill", shape, value=1), shape, axis=1, add_axis=True)
        copies, single = (g.add("Reshape", x, g.add("FlattenToVec", to)) for x, to in ((g.dy, pairs), (g.x, ones)))
        return g.add("ResizeLike", g.add("ExpandGradient", copies, single), g.x)
