"""Matrix products."""

import math

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import ShapeError
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in, conflict, product, show, unify
from blobflow.runtime.operator import FLOATS, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array


def as_matrix(x: Array, axis: int) -> Array:
    """Flattened to rows before `axis` and columns from it on. Unlike a -1, this works for an empty array."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register
class FC(Caffe2Operator):
    """Y = X @ W.T + b, where X is flattened to a matrix at `axis` and W at `axis_w`."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("W", like="X", rank=1, or_more=True),
        Port("b", like="X", rank=1),
    )
    outputs = (Port("Y", like="X"),)
    allocates = True
    axis: int = arg(default=1, doc="First dimension of X that holds features.")
    axis_w: int = arg(default=1, doc="First dimension of W that holds features.")

    def infer(self, x: Spec, w: Spec, b: Spec) -> Spec:
        axis, axis_w = axis_in(self.axis, len(x.shape)), axis_in(self.axis_w, len(w.shape), "axis_w")
        features, taken, width = product(x.shape[axis:]), product(w.shape[axis_w:]), product(w.shape[:axis_w])
        if conflict(features, taken):
            raise ShapeError(
                f"X has {features} features from axis={self.axis} on, but W takes {taken}",
                hint=f"W is laid out (outputs, features); give it shape {show((b.shape[0], features))}",
            )
        if conflict(width, b.shape[0]):
            raise ShapeError(f"W gives {width} outputs, but b has {b.shape[0]}")
        return Spec((*x.shape[:axis], unify(width, b.shape[0])), lod_level=x.lod_level if axis else 0)

    def run(self, x: Array, w: Array, b: Array) -> Array:
        y: Array = as_matrix(x, self.axis) @ as_matrix(w, self.axis_w).T
        y += b
        return y.reshape(*x.shape[: self.axis], len(b))
