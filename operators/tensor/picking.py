"""Parts of a tensor, chosen by position or by id."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import elements_of
from blobflow.operators.common.arrays import check_range
from blobflow.operators.tensor.slicing import packed
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, Sparse
from blobflow.runtime.ir.dims import Dim, axis_in, conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import span_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INDICES, NUMBERS, Operator, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_BOUNDS = tuple(Port(name, INDICES, rank=1, optional=True, host=True) for name in ("starts", "ends", "steps"))


class Slicing(Operator):
    """The base of operators on X[start:end:step] along each of `axes`."""

    outputs = (Port("Y", like="X"),)
    axes: tuple[int, ...] = arg(doc="The axes to cut.")
    starts: tuple[int, ...] = arg(default=(), doc="Where each starts, unless that is an input.")
    ends: tuple[int, ...] = arg(default=(), doc="Where each ends, unless that is an input.")
    steps: tuple[int, ...] = arg(default=(), doc="The step along each, unless that is an input. By default, 1.")
    drop: tuple[int, ...] = arg(
        default=(), doc="Axes that the slice lacks, being cut to one cell. On these, -1:0 is the last."
    )

    def check(self) -> None:
        if len(self.site.inputs) == len(self.inputs) - 2:
            raise NetError("it has starts as an input, but not ends")

    def cuts(self, rank: int, given: Sequence[Sequence[Any]]) -> tuple[tuple[slice, ...], set[int]]:
        """Returns the slice of each axis, and the axes to drop. `given` holds the bounds that are inputs."""
        cuts, dropped = [slice(None)] * rank, {axis_in(axis, rank, "drop") for axis in self.drop}
        bounds = [*given, *(self.starts, self.ends, self.steps or [1] * len(self.axes))[len(given) :]]
        if any(len(bound) != len(self.axes) for bound in bounds):
            raise ShapeError(
                "there are {} axes, but {} starts, {} ends and {} steps".format(*map(len, (self.axes, *bounds)))
            )
        for axis, start, end, step in zip((axis_in(axis, rank, "axes") for axis in self.axes), *bounds, strict=True):
            if step == 0:
                raise ShapeError(f"the step along axis {axis} is 0")
            cuts[axis] = slice(
                start, None if axis in dropped and (start, end) == (-1, 0) else end, None if step == 1 else step
            )
        return tuple(cuts), dropped

    def cuts_of(self, x: Array, bounds: Sequence[Array]) -> tuple[tuple[slice, ...], set[int]]:
        """As `cuts`, when the net runs. Only then may it show that an index is out of range."""
        cuts, dropped = self.cuts(x.ndim, [bound.tolist() for bound in bounds])
        for axis in dropped:
            if (cells := span_of(cut := cuts[axis], x.shape[axis])[1]) != 1:
                raise DataError(
                    f"{cut.start}:{cut.stop} takes {cells} of the {x.shape[axis]} cells of axis {axis}, but needs 1"
                )
        return cuts, dropped

    def sliced(self, x: Spec, bounds: Sequence[Spec]) -> Spec:
        values = [elements_of(bound) or [None] * len(self.axes) * (bound.shape[0] != 0) for bound in bounds]
        cuts, dropped = self.cuts(len(x.shape), [["?" if at is None else at for at in value] for value in values])
        sizes = list(map(_cut_size, x.shape, cuts))
        for axis in dropped:
            if conflict(sizes[axis], 1):
                raise ShapeError(f"axis {axis} is cut to {sizes[axis]} cells, but needs 1 to be dropped")
        shape = [size for axis, size in enumerate(sizes) if axis not in dropped]
        same_rows = cuts[:1] == (slice(None),) and 0 not in dropped
        return Spec(shape, layout="" if dropped else x.layout, lod_level=x.lod_level if same_rows else 0)


def _cut_size(size: Dim, cut: slice) -> Dim:
    if cut == slice(None):
        return size
    if isinstance(size, int) and not any(isinstance(at, str) for at in (cut.start, cut.stop, cut.step)):
        return span_of(cut, size)[1]
    return None


@register
class SliceAxes(Slicing):
    """X[start:end:step] on each of `axes`, as in Python: a negative position counts from the end, and both are
    clamped."""

    inputs = (Port("X", rank=1, or_more=True), *_BOUNDS)
    rearranges = True

    def infer(self, x: Spec, *bounds: Spec) -> Spec:
        return self.sliced(x, bounds)

    def run(self, x: Array, *bounds: Array) -> Array:
        cuts, dropped = self.cuts_of(x, bounds)
        y = packed(x[cuts])
        return y.reshape([size for axis, size in enumerate(y.shape) if axis not in dropped])

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SliceAssign", g.zeros(g.x), g.dy, *g.inputs[1:])


@register
class SliceAssign(Slicing):
    """X with the slice that SliceAxes would give replaced by `value`, which is broadcast to the slice's shape."""

    inputs = (Port("X"), Port("value", like="X"), *_BOUNDS)
    allocates = True
    cost = free

    def infer(self, x: Spec, value: Spec, *bounds: Spec) -> Spec:
        shape = self.sliced(x, bounds).shape
        pairs = zip(value.shape[::-1], (*shape[::-1], *[1] * len(value.shape)), strict=False)
        if any(ours != 1 and conflict(ours, theirs) for ours, theirs in pairs):
            raise ShapeError(
                f"value has shape {show(value.shape)}, which does not broadcast to the slice's {show(shape)}"
            )
        return x

    def run(self, x: Array, value: Array, *bounds: Array) -> Any:
        cuts, dropped = self.cuts_of(x, bounds)
        sizes = list(value.shape)
        shape = [1 if axis in dropped or not sizes else sizes.pop() for axis in reversed(range(x.ndim))]
        part = [span_of(cut, size)[1] for cut, size in zip(cuts, x.shape, strict=True)]
        if any(ours != theirs and ours != 1 for ours, theirs in zip(shape[::-1], part, strict=True)):
            raise DataError(f"value has shape {value.shape}, which does not broadcast to the slice's {tuple(part)}")
        y: Any = x.copy()
        y[*cuts, ...] = value.reshape(shape[::-1])
        return y

    def gradient(self, g: Backward) -> Gradients:
        value, bounds = g.inputs[1], g.inputs[2:]
        (dx,), (inside,) = (
            g.gradient_op("SliceAssign", g.dy, g.zeros(value), *bounds),
            g.gradient_op("SliceAxes", g.dy, *bounds),
        )
        return dx, g.add("ExpandGradient", inside, value)


@register
class Roll(Operator):
    """X with its elements moved along each of `axes`. Those that pass the end come back at the start."""

    inputs = (Port("X", rank=1, or_more=True), Port("shifts", INDICES, rank=1, host=True))
    outputs = (Port("Y", like="X"),)
    allocates = rearranges = True
    axes: tuple[int, ...] = arg(doc="The axis of each shift.")

    def infer(self, x: Spec, shifts: Spec) -> Spec:
        if conflict(shifts.shape[0], len(self.axes)):
            raise ShapeError(f"there are {len(self.axes)} axes, but {shifts.shape[0]} shifts")
        moved = [axis_in(axis, len(x.shape), "axes") for axis in self.axes]
        return x.but(lod_level=0 if 0 in moved else x.lod_level)

    def run(self, x: Array, shifts: Array) -> Array:
        y = x
        for axis, shift in zip(self.axes, shifts.tolist(), strict=True):
            if x.size and (cut := -shift % x.shape[axis]):
                outer: Any = (slice(None),) * (axis % x.ndim)
                y = self.xp.concatenate([y[*outer, cut:], y[*outer, :cut]], axis)
        return x.copy() if y is x else y

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Roll", g.dy, g.add("Negative", g.inputs[1]))


@register
class SqueezeOnes(Operator):
    """X without those of `axes` that have size 1. While one of their sizes is unknown, so may be the rank of Y."""

    inputs = (Port("X"),)
    outputs = (Port("Y", like="X"),)
    rearranges = True
    axes: tuple[int, ...] = arg(default=(), doc="The axes that may go. By default, all.")
    expected: tuple[int, ...] = arg(default=(), doc="Those that inference takes to be 1 until their sizes are known.")

    def infer(self, x: Spec) -> Spec:
        rank = len(x.shape)
        sizes = [1 if axis in self.expected and not isinstance(n, int) else n for axis, n in enumerate(x.shape)]
        axes = {axis_in(axis, rank, "axes") for axis in self.axes} if self.axes and rank else range(rank)
        if not all(isinstance(sizes[axis], int) for axis in axes):
            return Spec()
        kept = [axis for axis in range(rank) if axis not in axes or sizes[axis] != 1]
        return Spec([x.shape[axis] for axis in kept], lod_level=x.lod_level if 0 in kept else 0)

    def run(self, x: Array) -> Array:
        shape: Any = self.infer(Spec(x.shape)).shape
        return x.reshape(shape)

    def gradient(self, g: Backward) -> Gradients:
        return g.add("ResizeLike", g.dy, g.x)


@register
class Embedding(Operator):
    """The rows of the table that the ids name. An id that is neither a row nor padding is an error."""

    inputs = (Port("table", NUMBERS, rank=2), Port("ids", INDICES))
    outputs = (Port("Y", like="table"),)
    allocates = True
    cost = free
    padding: tuple[int, ...] = arg(default=(), doc="Ids that give zeros, whatever the table holds.")

    def infer(self, table: Spec, ids: Spec) -> Spec:
        return Spec((*ids.shape, table.shape[1]), lod_level=ids.lod_level)

    def run(self, table: Array, ids: Array) -> Array:
        rows = ids.reshape(-1).astype(np.int64, copy=False)
        real = self.xp.ones(rows.shape, bool)
        for padding in self.padding:
            real &= rows != padding
        rows = rows * real
        check_range(rows, 0, table.shape[0], "id")
        y: Array = table.take(rows, axis=0)
        y = np.where(real.reshape(-1, 1), y, 0) if self.padding else y
        return y.reshape(*ids.shape, table.shape[1])

    def gradient(self, g: Backward) -> Gradients:
        if not self.padding:
            return [Sparse(g.inputs[1], g.dy)]
        ids = g.add("Cast", g.add("FlattenToVec", g.inputs[1]), to="int64")
        rows = g.add("Reshape", g.dy, g.add("Concat", g.add("Shape", ids), g.add("Shape", g.x, axes=[1]), axis=0))
        for padding in self.padding:  # it adds zeros to row 0
            real = g.add("NE", ids, g.add("ConstantFill", value=padding))
            ids, rows = (g.add("Conditional", real, x, g.zeros(x)) for x in (ids, rows))
        return [Sparse(ids, rows)]
