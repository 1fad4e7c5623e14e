"""The positions of extremes, and sorting. Ties go to the lower index."""

import math
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, check_one_element, shaped
from blobflow.operators.common.arrays import check_range, is_hot
from blobflow.operators.common.summing import add_at
from blobflow.operators.math.reduce import reduced
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.dims import axis_in, check_size, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, INT64, NUMBERS, Operator, Port
from blobflow.runtime.op.registry import register

_WORTH_PARTITIONING = 1 << 12
_MOST_INSERTED = 32  # results in a row, for the compiled kernel


@register
class ArgMax(Caffe2Operator):
    """The index of the first largest element along `axis`."""

    inputs = (Port("X", NUMBERS, rank=1, or_more=True),)
    outputs = (Port("indices", INT64),)
    allocates = True
    gradient = stops
    extreme: ClassVar[str] = "largest"
    axis: int = arg(default=-1, doc="The axis to search.")
    keepdims: bool = arg(default=True, doc="Keep that axis, with size 1.")

    def infer(self, x: Spec) -> Spec:
        axis = axis_in(self.axis, len(x.shape))
        if x.shape[axis] == 0:
            raise ShapeError(f"X is empty along axis={self.axis}, so it has no {self.extreme} element")
        return reduced(x, (axis,), self.keepdims)

    def run(self, x: Array) -> Any:
        return x.argmax(axis=self.axis, keepdims=self.keepdims).astype(np.int64, copy=False)


def _reversed_order(x: Array) -> Array:
    """Returns keys that sort the other way. Unlike -x, ~x does so for all integers, the lowest included."""
    return -x if x.dtype.kind == "f" else ~x


def _descending(x: Array) -> Array:
    """Returns the positions that sort the last axis in falling order, with NaN first and ties in their own order."""
    order: Array = x.shape[-1] - 1 - x[..., ::-1].argsort(axis=-1, kind="stable")[..., ::-1]
    return order


@register
class ArgMin(ArgMax):
    """The index of the first smallest element along `axis`."""

    extreme = "smallest"

    def run(self, x: Array) -> Any:
        return super().run(_reversed_order(x))


@register
class Sort(Operator):
    """X sorted along `axis`, and the indices that sort it. NaN counts as the largest."""

    inputs = (Port("X", NUMBERS, rank=1, or_more=True),)
    outputs = (Port("values", like="X"), Port("indices", INT64, optional=True))
    allocates = True
    axis: int = arg(default=-1, doc="The axis to sort along.")
    descending: bool = arg(default=False, doc="Put the largest first.")

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        y = x.but(lod_level=x.lod_level if axis_in(self.axis, len(x.shape)) else 0)
        return y, y

    def run(self, x: Array) -> tuple[Array, Array]:
        keys = x.swapaxes(self.axis, -1)
        order = _descending(keys) if self.descending else keys.argsort(axis=-1, kind="stable")
        indices = order.swapaxes(self.axis, -1).astype(np.int64, order="C")
        return self.xp.take_along_axis(x, indices, self.axis), indices

    def gradient(self, g: Backward) -> Gradients:
        return g.add("TopKGradient", g.dy, g.output(1), g.x, axis=self.axis)


def _least(keys: Array, count: int) -> Array:
    """Returns the positions of the `count` smallest keys along the last axis, in order. NaN sorts last."""
    size = keys.shape[-1]
    if type(keys) is not np.ndarray or keys.size < _WORTH_PARTITIONING or 8 * count > size:
        return keys.argsort(axis=-1, kind="stable")[..., :count]
    rows = keys.reshape(-1, size)
    # The least keys of disjoint sets give a bound that `count` keys are within, and few more.
    leaders = np.minimum.reduce(rows[:, : size - size % (8 * count)].reshape(len(rows), -1, 8 * count), axis=1)
    candidates = np.flatnonzero(~(rows > np.sort(leaders)[:, count - 1 : count]))
    row, position = np.divmod(candidates, size)
    order = np.lexsort((rows[row, position], row))
    firsts = row.searchsorted(np.arange(len(rows)))
    least: Array = position[order[firsts[:, None] + np.arange(count)]]
    return least.reshape(*keys.shape[:-1], count)


@register
class TopK(Caffe2Operator):
    """The k largest elements along `axis` in falling order, their indices, and their indices in X flattened.
    If there are fewer than k, the rest are 0 with index -1."""

    inputs = (Port("X", NUMBERS, rank=1, or_more=True), Port("k", INDICES, optional=True, host=True))
    outputs = (
        Port("values", like="X"),
        Port("indices", INT64, optional=True),
        Port("flat_indices", INT64, optional=True),
    )
    allocates = True
    k: int | None = arg(default=None, ge=1, doc="How many to take. Without it, the second input says.")
    axis: int = arg(default=-1, doc="The axis to search.")
    largest: bool = arg(default=True, doc="If false, the k smallest in rising order.")
    nan_largest: bool = arg(default=False, doc="NaN counts as the largest, instead of coming last in either order.")

    def check(self) -> None:
        if self.k is None and len(self.site.inputs) == 1:
            raise NetError("it needs k, as an argument or as a second input")

    def infer(self, x: Spec, k: Spec | None = None) -> tuple[Spec, Spec, Spec]:
        axis, count = axis_in(self.axis, len(x.shape)), self.k
        if k is not None:
            check_one_element(k, "k")
            count = count or (k.value[0] if k.value else None)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        y = Spec(shape, layout=x.layout, lod_level=x.lod_level if axis else 0)
        return y, y, Spec((product(y.shape),))

    def run(self, x: Array, k: Any = None) -> tuple[Array, ...]:
        axis, count = self.axis % x.ndim, self.k or k.item()
        if count < 1:
            raise DataError(f"k must be at least 1, not {count}")
        keys = x.swapaxes(axis, -1)
        if self.largest and self.nan_largest and (type(x) is not np.ndarray or np.isnan(x).any()):
            order = _descending(keys)[..., :count]
        elif self._is_compiled(keys, count):
            from blobflow.operators.math.ranking_kernels import top_positions  # it loads LLVM

            rows = np.ascontiguousarray(keys).reshape(-1, keys.shape[-1])
            order = top_positions(rows, count, self.largest).reshape(*keys.shape[:-1], count)
        else:
            order = _least(_reversed_order(keys) if self.largest else keys, count)
        indices = order.swapaxes(axis, -1).astype(np.int64, order="C")
        results = [self.xp.take_along_axis(x, indices, axis), indices]
        if len(self.site.outputs) > 2:
            results.append(self.xp.take_along_axis(self.xp.arange(x.size).reshape(x.shape), indices, axis))
        if count > x.shape[axis]:
            missing = (*x.shape[:axis], count - x.shape[axis], *x.shape[axis + 1 :])
            check_size(missing)
            results = [
                self.xp.concatenate([y, self.xp.full(missing, filler, y.dtype)], axis)
                for y, filler in zip(results, (0, -1, -1), strict=False)
            ]
        return (*results[:2], *(y.reshape(-1) for y in results[2:]))

    def _is_compiled(self, keys: Array, count: int) -> bool:
        is_plain = type(keys) is np.ndarray and keys.dtype == np.float32
        return (
            is_plain and count <= min(_MOST_INSERTED, keys.shape[-1]) and is_hot(self, keys.size, _WORTH_PARTITIONING)
        )

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("TopKGradient", g.dy, g.output(1), g.x)


@register
class TopKGradient(Gradient[TopK]):
    """Zeros in the shape of X, with the values' gradient at the indices. An index of -1 is left out."""

    inputs = (Port("dvalues", FLOATS), Port("indices", INT64), Port("X", rank=1, or_more=True, anywhere=True))
    outputs = (Port("dX", like="dvalues"),)

    def infer(self, dy: Spec, indices: Spec, x: Spec) -> Spec:
        axis = axis_in(self.forward.axis, len(x.shape))
        check_gradient(Spec((*x.shape[:axis], None, *x.shape[axis + 1 :])), indices=indices)
        check_gradient(indices, dvalues=dy)
        return shaped(x)

    def run(self, dy: Array, indices: Array, x: Array) -> Array:
        axis = self.forward.axis % x.ndim
        check_range(indices, -1, x.shape[axis], "index")
        rows, picked = (array.reshape(indices.shape).swapaxes(axis, -1) for array in (dy, indices))
        shape: tuple[int, ...] = rows.shape
        outer, count, size = shape[:-1], shape[-1], x.shape[axis]
        if not size:
            return self.xp.zeros(x.shape, dy.dtype)  # type: ignore[no-any-return]
        given = np.where(picked >= 0, rows, 0).reshape(math.prod(outer), count, 1)
        sums = add_at(self.xp, given, np.maximum(picked, 0), size).reshape(*outer, size)
        return sums.swapaxes(axis, -1).astype(dy.dtype, order="C", copy=False)
