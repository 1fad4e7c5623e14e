"""Sums of rows by segment id, where a segment's rows need not be consecutive."""

import math

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.common.arrays import check_range
from blobflow.operators.common.summing import add_at
from blobflow.proto.errors import ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import check_size, conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.registry import register


@register
class UnsortedSegmentSum(Caffe2Operator):
    """Row i of Y is the sum of the rows of X whose id is i. After Unique, it merges a sparse gradient's repeats."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("ids", INDICES, rank=1))
    outputs = (Port("Y", like="X"),)
    allocates = True
    num_segments: int = arg(default=-1, ge=-1, doc="The rows of Y. By default, as many as the ids need.")

    def infer(self, x: Spec, ids: Spec) -> Spec:
        if conflict(x.shape[0], ids.shape[0]):
            raise ShapeError(f"X has {x.shape[0]} rows, but there are {ids.shape[0]} ids")
        return Spec((None if self.num_segments < 0 else self.num_segments, *x.shape[1:]))

    def run(self, x: Array, ids: Array) -> Array:
        count = self.num_segments if self.num_segments >= 0 else max(ids.max().item() + 1, 0) if ids.size else 0
        check_range(ids, 0, count, "id")
        check_size((count, *x.shape[1:]))
        return self.reduced(x.reshape(1, x.shape[0], math.prod(x.shape[1:])), ids, count).reshape(count, *x.shape[1:])

    def reduced(self, rows: Array, ids: Array, count: int) -> Array:
        return add_at(self.xp, rows, ids, count)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Gather", g.dy, g.inputs[1])


@register
class UnsortedSegmentMean(UnsortedSegmentSum):
    """Row i of Y is the mean of the rows of X whose id is i, or 0 if there is none."""

    def reduced(self, rows: Array, ids: Array, count: int) -> Array:
        counts = add_at(self.xp, self.xp.ones((1, rows.shape[1], 1), rows.dtype), ids, count)
        means: Array = super().reduced(rows, ids, count) / np.maximum(counts, 1)
        return means

    def gradient(self, g: Backward) -> Gradients:
        ones = g.add("Exp", g.zeros(g.x))  # in X's dtype, which may be unknown here
        shares = g.add("Div", g.dy, *g.gradient_op("UnsortedSegmentSum", ones, g.inputs[1]))
        return g.add("Gather", shares, g.inputs[1])
