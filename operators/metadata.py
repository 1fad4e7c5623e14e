"""What a tensor is, as opposed to what it holds. The answers are on the host and never wait for a GPU."""

from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import axis_in
from blobflow.runtime.operator import INT64, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array, LoDTensor, TensorList, Value


@register
class Shape(Caffe2Operator):
    """The dimensions of X. For a ragged batch, a row of them for each sample."""

    inputs = (Port("X", anywhere=True, ragged=True),)
    outputs = (Port("shape", INT64),)
    host_only = True
    allocates = True
    axes: tuple[int, ...] = arg(default=(), doc="The dimensions to give. By default, all.")

    def _chosen(self, rank: int) -> list[int]:
        return [axis_in(axis, rank) for axis in self.axes] or list(range(rank))

    def infer(self, x: Spec) -> Spec:
        if x.ragged:
            return Spec((x.shape[0], len(self._chosen(len(x.shape) - 1))))
        dims: tuple[Any, ...] = tuple(x.shape[axis] for axis in self._chosen(len(x.shape)))
        return Spec((len(dims),), value=dims)

    def run(self, x: Value) -> Array:
        if isinstance(x, TensorList):
            return x.shapes[:, self._chosen(x.shapes.shape[1])]
        shape = (x.data if isinstance(x, LoDTensor) else x).shape
        return np.array([shape[axis] for axis in self._chosen(len(shape))], np.int64)
