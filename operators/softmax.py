"""Softmax."""

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, Caffe2Operator, elements, tuned_kernel
from blobflow.operators.linear import as_matrix
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in
from blobflow.runtime.operator import FLOATS, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array


def below_peak(rows: Array) -> Array:
    """Each row less its largest element, which leaves its softmax as it is and keeps exp from overflowing."""
    lowered: Array = rows - rows.max(axis=1, keepdims=True)
    return lowered


@register
class Softmax(Caffe2Operator):
    """Y = exp(X) / sum(exp(X)), with the sum over all dimensions from `axis` on."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True),)
    outputs = (Port("Y", like="X"),)
    allocates = True
    axis: int = arg(default=1, doc="First dimension of those that are normalised together.")

    def infer(self, x: Spec) -> Spec:
        axis_in(self.axis, len(x.shape))
        return x

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("softmax", self, request, 4 * ELEMENT_WORK * elements(request.inputs[0]))

    def run(self, x: Array) -> Array:
        if not x.size:
            return x.copy()
        y: Array = np.exp(below_peak(as_matrix(x, self.axis)))
        y /= y.sum(axis=1, keepdims=True)
        return y.reshape(x.shape)
