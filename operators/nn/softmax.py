"""Softmax and its logarithm."""

import numpy as np

from blobflow.operators.base import (
    Caffe2Operator,
    Gradient,
    check_gradient,
    shaped,
)
from blobflow.operators.common.arrays import narrowed, widened
from blobflow.operators.common.summing import summed
from blobflow.operators.math.linear import as_matrix
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import axis_in
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Operator, Port
from blobflow.runtime.op.registry import register


def below_peak(rows: Array) -> Array:
    """Subtracts each row's maximum, which leaves its softmax unchanged and keeps exp from overflowing."""
    lowered: Array = rows - rows.max(axis=1, keepdims=True)
    return lowered


@register
class Softmax(Caffe2Operator):
    """Y = exp(X) / sum(exp(X)), with the sum over all dimensions from `axis` on."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True),)
    outputs = (Port("Y", like="X"),)
    allocates = fusable = True
    axis: int = arg(default=1, doc="First dimension of those that are normalised together.")

    def infer(self, x: Spec) -> Spec:
        axis_in(self.axis, len(x.shape))
        return x

    def run(self, x: Array) -> Array:
        if not x.size:
            return x.copy()
        y = below_peak(as_matrix(x, self.axis))
        np.exp(y, out=y)
        y /= y.sum(axis=1, keepdims=True)
        return y.astype(x.dtype, order="C", copy=False).reshape(x.shape)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SoftmaxGradient", g.y, g.dy)


@register
class SoftmaxGradient(Gradient[Softmax]):
    """dX = Y * (dY - sum(Y * dY)), with the sum over all dimensions from `axis` on."""

    inputs = (Port("Y", FLOATS, rank=1, or_more=True), Port("dY", like="Y"))
    outputs = (Port("dX", like="Y"),)

    def infer(self, y: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(y), dY=dy)
        return shaped(y)

    def run(self, y: Array, dy: Array) -> Array:
        rows = as_matrix(y, self.forward.axis)
        dy = dy.reshape(rows.shape)
        dx: Array = dy - summed(rows * dy, (1,), keepdims=True)
        dx *= rows
        return dx.astype(y.dtype, order="C", copy=False).reshape(y.shape)


@register
class LogSoftmax(Operator):
    """Y = X - log(sum(exp(X))), with the sum along `axis` alone."""

    inputs, outputs = Softmax.inputs, Softmax.outputs
    allocates = fusable = True
    axis: int = arg(default=-1, doc="The axis to normalise along.")

    def infer(self, x: Spec) -> Spec:
        axis_in(self.axis, len(x.shape))
        return x

    def run(self, x: Array) -> Array:
        if not x.size:
            return x.copy()
        wide = widened(x)
        lowered = wide - wide.max(axis=self.axis, keepdims=True)
        # The sum leaves out a largest element's 1, beside which the others' share could be lost.
        is_peak = lowered == 0
        rest = np.where(is_peak, 0, np.exp(lowered)).sum(axis=self.axis, keepdims=True)
        ties = is_peak.astype(wide.dtype).sum(axis=self.axis, keepdims=True) - 1
        return narrowed(x, lowered - np.log1p(rest + ties))[0]

    def gradient(self, g: Backward) -> Gradients:
        return g.add("Sub", g.dy, g.add("Mul", g.add("Exp", g.y), g.add("ReduceSum", g.dy, axes=[self.axis])))
