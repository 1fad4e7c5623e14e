"""Parts of a tensor, chosen by position or by id."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import ForInference
from blobflow.operators.common.arrays import check_range
from blobflow.operators.tensor.slicing import packed
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.dims import Dim, axis_in, conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import span_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INDICES, NUMBERS, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register


@register
class SliceAxes(ForInference):
    """X[start:end] on each of `axes`, as in Python: a negative position counts from the end, and both are clamped."""

    inputs = (
        Port("X", rank=1, or_more=True),
        Port("starts", INDICES, rank=1, optional=True, host=True),
        Port("ends", INDICES, rank=1, optional=True, host=True),
    )
    outputs = (Port("Y", like="X"),)
    rearranges = True
    axes: tuple[int, ...] = arg(doc="The axes to cut.")
    starts: tuple[int, ...] = arg(default=(), doc="Where each starts, unless that is an input.")
    ends: tuple[int, ...] = arg(default=(), doc="Where each ends, unless that is an input.")
    drop: tuple[int, ...] = arg(default=(), doc="Axes that Y lacks, being cut to one cell. On these, -1:0 is the last.")

    def check(self) -> None:
        if len(self.site.inputs) == 2:
            raise NetError("it has starts as an input, but not ends")

    def _cuts(self, rank: int, starts: Sequence[Any], ends: Sequence[Any]) -> tuple[list[slice], set[int]]:
        cuts, dropped = [slice(None)] * rank, {axis_in(axis, rank, "drop") for axis in self.drop}
        for axis, start, end in zip((axis_in(axis, rank, "axes") for axis in self.axes), starts, ends, strict=True):
            cuts[axis] = slice(start, None if axis in dropped and (start, end) == (-1, 0) else end)
        return cuts, dropped

    def infer(self, x: Spec, *bounds: Spec) -> Spec:
        count = len(self.axes)
        given = [bound.shape[0] for bound in bounds] or [len(self.starts), len(self.ends)]
        if any(conflict(count, other) for other in given):
            raise ShapeError(f"there are {count} axes, but {given[0]} starts and {given[1]} ends")
        values = [["?" if at is None else at for at in bound.value or "?" * count] for bound in bounds]
        cuts, dropped = self._cuts(len(x.shape), *(values or (self.starts, self.ends)))
        sizes = list(map(_cut_size, x.shape, cuts))
        for axis in dropped:
            if conflict(sizes[axis], 1):
                raise ShapeError(f"axis {axis} is cut to {sizes[axis]} cells, but needs 1 to be dropped")
        shape = [size for axis, size in enumerate(sizes) if axis not in dropped]
        same_rows = cuts[0] == slice(None) and 0 not in dropped
        return Spec(shape, layout="" if dropped else x.layout, lod_level=x.lod_level if same_rows else 0)

    def run(self, x: Array, *bounds: Array) -> Array:
        cuts, dropped = self._cuts(x.ndim, *([bound.tolist() for bound in bounds] or (self.starts, self.ends)))
        y = packed(x[tuple(cuts)])
        return y.reshape([size for axis, size in enumerate(y.shape) if axis not in dropped])


def _cut_size(size: Dim, cut: slice) -> Dim:
    if cut == slice(None):
        return size
    if isinstance(size, int) and not any(isinstance(at, str) for at in (cut.start, cut.stop)):
        return span_of(cut, size)[1]
    return None


@register
class SqueezeOnes(ForInference):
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


@register
class Embedding(ForInference):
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
        check_range(rows, 0, len(table), "id")
        y: Array = table.take(rows, axis=0)
        y = np.where(real.reshape(-1, 1), y, 0) if self.padding else y
        return y.reshape(*ids.shape, table.shape[1])
