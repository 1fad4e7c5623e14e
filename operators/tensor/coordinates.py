"""Reading and writing the elements or slices that coordinates name.

Each operator turns its coordinates into row numbers of X as a matrix. A negative coordinate counts from the end.
"""

import math
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient
from blobflow.operators.common.arrays import check_range, per_row
from blobflow.operators.common.summing import put_at
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients, refuses
from blobflow.runtime.ir.dims import Shape, axis_in, conflict, product, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOATS, INDICES, NUMBERS, Operator, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_X = Port("X", NUMBERS + BOOL, rank=1, or_more=True)
_INDICES = Port("indices", INDICES, rank=1, or_more=True)
_ON_HOST: dict[str, np.ufunc] = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _from_front(indices: Array, size: int) -> Array:
    check_range(indices, -size, size, "index")
    wide = indices.astype(np.int64)
    return np.where(wide < 0, wide + size, wide)


class Addressing(Operator):
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free
    counterpart: ClassVar[str]  # the operator that writes what this one reads, or the other way round

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments with which the counterpart addresses the same elements."""
        return {}

    def picked_shape(self, x: Shape, indices: Shape) -> Any:
        """Returns the shape of all that the indices name, or None if only running can tell its rank."""
        raise NotImplementedError

    def rows(self, x: Array, indices: Array) -> tuple[Array, Array]:
        """Returns X as a matrix, and the numbers of the rows that the indices name."""
        raise NotImplementedError


class ByTuples(Addressing):
    def picked_shape(self, x: Shape, indices: Shape) -> Any:
        if not isinstance(depth := indices[-1], int):
            return None
        if depth > len(x):
            raise ShapeError(f"an index has {depth} coordinates, but X has {counted(len(x), 'dimension')}")
        return (*indices[:-1], *x[depth:])

    def rows(self, x: Array, indices: Array) -> tuple[Array, Array]:
        depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
        rows, tuples = self.xp.zeros((count,), np.int64), indices.reshape(count, depth)
        for axis in range(depth):
            rows = rows * x.shape[axis] + _from_front(tuples[:, axis], x.shape[axis])
        return x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:])), rows


class AlongOneAxis(Addressing):
    axis: int = arg(default=0, doc="The axis of X that the indices choose along.")

    def arguments(self) -> dict[str, Any]:
        return {"axis": self.axis}

    def picked_shape(self, x: Shape, indices: Shape) -> Any:
        axis = axis_in(self.axis, len(x))
        pairs = (pair for at, pair in enumerate(zip(indices, x, strict=False)) if at != axis)
        if len(indices) != len(x) or any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in pairs):
            raise ShapeError(f"the indices' shape {show(indices)} must lie within X's {show(x)}, but for axis {axis}")
        return indices

    def rows(self, x: Array, indices: Array) -> tuple[Array, Array]:
        axis = self.axis % x.ndim
        rows = _from_front(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
        for other, count in enumerate(indices.shape):
            if other != axis and count != 1:
                rows = rows + per_row(self.xp.arange(count) * math.prod(x.shape[other + 1 :]), x.ndim - other)
        return x.reshape(x.size, 1), rows.reshape(indices.size)


class Reading(Addressing):
    inputs = (_X, _INDICES)

    def infer(self, x: Spec, indices: Spec) -> Spec:
        return Spec(self.picked_shape(x.shape, indices.shape))

    def run(self, x: Array, indices: Array) -> Array:
        matrix, rows = self.rows(x, indices)
        picked: Array = matrix.take(rows, axis=0)
        return picked.reshape(self.picked_shape(x.shape, indices.shape))

    def gradient(self, g: Backward) -> Gradients:
        return g.add(self.counterpart, g.zeros(g.x), g.inputs[1], g.dy, reduction="add", **self.arguments())


class Writing(Addressing):
    inputs = (_X, _INDICES, Port("updates", like="X"))
    reduction: Literal["none", "add", "mul", "max", "min"] = arg(
        default="none", doc="Replace the values of X, where the last of a repeated index wins, or combine with them."
    )

    def check(self) -> None:
        self.set_trait("host_only", self.reduction in _ON_HOST)

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        needed = self.picked_shape(x.shape, indices.shape)
        if needed is not None and shapes_conflict(needed, updates.shape):
            raise ShapeError(f"updates has shape {show(updates.shape)}, but the indices name {show(needed)}")
        return x

    def run(self, x: Array, indices: Array, updates: Array) -> Array:
        matrix, rows = self.rows(x, indices)
        values = updates.reshape(rows.size, matrix.shape[1])
        if self.reduction in _ON_HOST:
            y = np.array(matrix)
            _ON_HOST[self.reduction].at(y, rows, values)
            return y.reshape(x.shape)
        return put_at(self.xp, matrix, rows, values, self.reduction == "add").reshape(x.shape)

    def gradient(self, g: Backward) -> Gradients:
        if self.reduction == "none":
            dx, d_updates = g.gradient_op(f"{type(self).__name__}Gradient", g.dy, g.inputs[1], outputs=2)
            return dx, None, d_updates
        if self.reduction != "add":
            raise NetError("it has no gradient unless it replaces or adds", "put a StopGradient after it")
        return g.dy, None, g.add(self.counterpart, g.dy, g.inputs[1], **self.arguments())


W = TypeVar("W", bound=Writing)


class _ReplacingGradient(Gradient[W]):
    inputs = (Port("dY", FLOATS, rank=1, or_more=True), _INDICES)
    outputs = (Port("dX", like="dY"), Port("dUpdates", like="dY"))

    def infer(self, dy: Spec, indices: Spec) -> tuple[Spec, Spec]:
        return Spec(dy.shape), Spec(self.forward.picked_shape(dy.shape, indices.shape))

    def run(self, dy: Array, indices: Array) -> tuple[Array, Array]:
        xp, (matrix, rows) = self.xp, self.forward.rows(dy, indices)
        order = xp.arange(rows.size).reshape(-1, 1)
        winners = put_at(xp, xp.zeros((len(matrix), 1), order.dtype), rows, order)
        picked = np.where(winners.take(rows, axis=0) == order, matrix.take(rows, axis=0), 0)
        dx = put_at(xp, matrix, rows, xp.zeros(picked.shape, dy.dtype))
        return dx.reshape(dy.shape), picked.reshape(self.forward.picked_shape(dy.shape, indices.shape))


@register
class GatherND(Reading, ByTuples):
    """The slices of X that the indices name. Their last axis holds coordinates on X's first axes."""

    counterpart = "ScatterND"


@register
class ScatterND(Writing, ByTuples):
    """X with the updates in the slices that GatherND would read."""

    counterpart = "GatherND"


@register
class ScatterNDGradient(_ReplacingGradient[ScatterND]):
    """The gradients of a ScatterND that replaces. Of the updates at a repeated index, only the last has one."""


@register
class GatherElements(Reading, AlongOneAxis):
    """For each index, the element of X that has its position on the other axes. Y has the shape of the indices."""

    counterpart = "Scatter"


@register
class Scatter(Writing, AlongOneAxis, Caffe2Operator):
    """X with the updates in the elements that GatherElements would read."""

    counterpart = "GatherElements"
    axis: int = arg(default=1, doc="The axis of X that the indices choose along.")


@register
class ScatterGradient(_ReplacingGradient[Scatter]):
    """The gradients of a Scatter that replaces. Of the updates at a repeated index, only the last has one."""


@register
class ScatterAssign(Caffe2Operator):
    """X with its rows at the indices replaced. The last of a repeated index wins."""

    inputs = (_X, Port("indices", INDICES), Port("rows", like="X"))
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free
    gradient = refuses("it is implemented for inference only")

    def infer(self, x: Spec, indices: Spec, rows: Spec) -> Spec:
        if conflict(product(rows.shape), product(needed := (*indices.shape, *x.shape[1:]))):
            raise ShapeError(f"rows has shape {show(rows.shape)}, but the indices name {show(needed)}")
        return x

    def run(self, x: Array, indices: Array, rows: Array) -> Array:
        check_range(indices, 0, x.shape[0], "index")
        width = math.prod(x.shape[1:])
        y = put_at(
            self.xp, x.reshape(x.shape[0], width), indices.reshape(indices.size), rows.reshape(indices.size, width)
        )
        return y.reshape(x.shape)
