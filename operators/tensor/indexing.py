"""Picking elements by index."""

import math

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import check_range
from blobflow.operators.common.summing import add_at
from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import Backward, Gradients, Sparse
from blobflow.runtime.ir.dims import axis_in, shapes_conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.registry import register


class Gathering(Caffe2Operator):
    inputs = (Port("X", rank=1, or_more=True), Port("indices", INDICES))
    outputs = (Port("Y", like="X"),)
    allocates = True
    rearranges = True
    match_outer: bool = arg(
        default=False, doc="The indices start with X's dimensions before the axis, and each row of X has its own."
    )

    def check(self) -> None:
        self.set_trait("picks_rows", self.indexed_axis() == 0)

    def indexed_axis(self) -> int:
        raise NotImplementedError

    def counts_from_end(self) -> bool:
        return False

    def infer(self, x: Spec, indices: Spec) -> Spec:
        axis = axis_in(self.indexed_axis(), len(x.shape))
        outer, picked = x.shape[:axis], indices.shape
        if self.match_outer:
            if not axis:
                raise ShapeError("match_outer needs an axis after the first")
            if shapes_conflict(outer, picked[:axis]):
                raise ShapeError(f"with match_outer, the indices' shape {show(picked)} must start with {show(outer)}")
            outer, picked = tuple(map(unify, outer, picked)), picked[axis:]
        return Spec(
            (*outer, *picked, *x.shape[axis + 1 :]),
            layout=x.layout if len(picked) == 1 else "",
            # On the first axis, the rows of Y are those of the indices.
            lod_level=x.lod_level if axis else 0 if x.lod_level else indices.lod_level,
        )

    def run(self, x: Array, indices: Array) -> Array:
        axis = self.indexed_axis() % x.ndim
        outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        check_range(indices, -size if self.counts_from_end() else 0, size, "index")
        if not self.match_outer:
            # A 0-d index would take a bare string out of an array of them.
            return x.take(indices.reshape(-1), axis).reshape(outer + indices.shape + inner)
        rows, picked = math.prod(outer), indices.shape[axis:]
        index = self.xp.arange(rows).reshape(rows, 1), indices.reshape(rows, math.prod(picked))
        y: Array = x.reshape(rows, size, math.prod(inner))[index]
        return y.reshape(outer + picked + inner)


@register
class Gather(Gathering):
    """The slices of X along `axis` that the indices name. The indices' dimensions take the place of that axis."""

    axis: int = arg(default=0, doc="The axis of X to index.")
    wrap_indices: bool | None = arg(default=None, doc="Negative indices count from the end. By default, on axis 0.")

    def indexed_axis(self) -> int:
        return self.axis

    def counts_from_end(self) -> bool:
        return self.axis == 0 if self.wrap_indices is None else self.wrap_indices

    def gradient(self, g: Backward) -> Gradients:
        if self.axis == 0:
            return [Sparse(g.inputs[1], g.dy)]
        return g.gradient_op("BatchGatherGradient", *g.inputs, g.dy)


@register
class BatchGather(Gathering):
    """Gather on axis 1. A negative index is an error."""

    def indexed_axis(self) -> int:
        return 1

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("BatchGatherGradient", *g.inputs, g.dy)


@register
class BatchGatherGradient(Gradient[Gather]):
    """Zeros in the shape of X, to which each slice of dY is added at its index. It serves Gather too."""

    inputs = (Port("X", rank=1, or_more=True, anywhere=True), Port("indices", INDICES), Port("dY", FLOATS))
    outputs = (Port("dX", like="dY"),)
    axis: int = arg(default=1, doc="The axis of X that was indexed.")

    def infer(self, x: Spec, indices: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(x, indices), dY=dy)
        return shaped(x)

    def run(self, x: Array, indices: Array, dy: Array) -> Array:
        axis = self.axis % x.ndim
        outer, size, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
        check_range(indices, -size if self.forward.counts_from_end() else 0, size, "index")
        count = math.prod(indices.shape[axis if self.forward.match_outer else 0 :])
        places = np.where(indices < 0, indices + size, indices)
        return add_at(self.xp, dy.reshape(outer, count, inner), places, size).reshape(x.shape)
