"""Operators on the sequences of a LoD tensor's last level. The offsets stay on the host."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.base import ExtensionOperator
from blobflow.operators.common.arrays import per_row, widened
from blobflow.operators.sparse.lengths import reduce_segments
from blobflow.proto.errors import DataError, ShapeError
from blobflow.runtime.devices import move
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Value, appended_lod
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register


class OnSequences(ExtensionOperator):
    inputs = (Port("X", FLOATS, rank=1, or_more=True, ragged=True),)
    outputs = (Port("Y", like="X"),)
    allocates = True

    def check_lod(self, x: Spec) -> None:
        if not x.lod_level:
            raise ShapeError("X has no LoD, and so no sequences", "declare its lod_level, and feed offsets with lod=")

    def offsets(self, x: LoDTensor) -> Array:
        if x.lod[-1][-1] != len(x.data):  # possible after a reshape that kept the LoD
            raise DataError(f"the sequences of X end at row {x.lod[-1][-1]}, but it has {len(x.data)} rows")
        return x.lod[-1]

    def here(self, array: Array) -> Any:
        return move(array, self.site.device)


@register
class SequencePool(OnSequences):
    """One row for each sequence. Y has X's LoD without its last level."""

    method: Literal["sum", "mean", "sqrt", "max", "first", "last"] = arg(
        default="mean", doc="What to make of a sequence's rows. sqrt is their sum over the root of their number."
    )
    pad_value: float = arg(default=0.0, doc="What an empty sequence gives.")

    def infer(self, x: Spec) -> Spec:
        self.check_lod(x)
        return Spec((None, *x.shape[1:]), lod_level=x.lod_level - 1)

    def run(self, x: LoDTensor) -> Value:
        offsets, rows = self.offsets(x), x.data
        lengths = np.diff(offsets)
        if self.method in ("first", "last") and len(rows):
            picked = offsets[:-1] if self.method == "first" else offsets[1:] - 1
            y = rows.take(self.here(picked.clip(0, len(rows) - 1)), axis=0)
        else:
            method: Any = self.method if self.method in ("mean", "max") else "sum"
            y = reduce_segments(self.site.device, rows, lengths, method)
            if self.method == "sqrt":
                y /= self.here(per_row(np.sqrt(lengths, dtype=y.dtype), y.ndim))
        if not lengths.all():
            y = np.where(self.here(per_row(lengths > 0, y.ndim)), y, self.pad_value)
        y = y.astype(rows.dtype, copy=False)
        return LoDTensor(y, x.lod[:-1]) if len(x.lod) > 1 else y


@register
class SequenceSoftmax(OnSequences):
    """Softmax over the rows of each sequence. X has one number in a row."""

    def infer(self, x: Spec) -> Spec:
        self.check_lod(x)
        if conflict(product(x.shape[1:]), 1):
            raise ShapeError(f"a row of X has {product(x.shape[1:])} numbers, but needs 1")
        return x

    def run(self, x: LoDTensor) -> LoDTensor:
        lengths, rows, device = np.diff(self.offsets(x)), widened(x.data), self.site.device
        sequence = self.here(np.arange(len(lengths)).repeat(lengths))
        y = np.exp(rows - reduce_segments(device, rows, lengths, "max").take(sequence, axis=0))
        y /= reduce_segments(device, y, lengths).take(sequence, axis=0)
        return x.holding(y.astype(x.dtype, copy=False))


@register
class SequenceWindows(OnSequences):
    """Each row of Y joins `length` neighbouring rows of X, with zeros for those outside its sequence.

    A MatMul with a filter makes this a convolution over each sequence.
    """

    inputs = (Port("X", FLOATS, rank=2, ragged=True),)
    cost = free
    length: int = arg(ge=1, le=1 << 31, doc="Rows in a window.")
    start: int = arg(default=0, ge=-(1 << 31), le=1 << 31, doc="Where the window starts, counted from its own row.")

    def infer(self, x: Spec) -> Spec:
        self.check_lod(x)
        shape = x.shape[0], product((x.shape[1], self.length))
        return Spec(shape, lod_level=x.lod_level)

    def run(self, x: LoDTensor) -> LoDTensor:
        offsets, (count, width) = self.offsets(x), x.data.shape
        first, stop = (edge.repeat(np.diff(offsets)).reshape(count, 1) for edge in (offsets[:-1], offsets[1:]))
        rows = np.add.outer(np.arange(count), np.arange(self.start, self.start + self.length))
        rows[(rows < first) | (rows >= stop)] = count
        padded = self.xp.concatenate([x.data, self.xp.zeros((1, width), x.dtype)])
        return x.holding(padded.take(self.here(rows.reshape(-1)), axis=0).reshape(count, self.length * width))


@register
class CopyLoD(ExtensionOperator):
    """X with the LoD of `like`, or with their LoDs appended. The offsets need not end at X's last row."""

    inputs = (Port("X", ragged=True), Port("like", anywhere=True, ragged=True, variadic=True))
    outputs = (Port("Y", like="X"),)
    cost = free

    def infer(self, x: Spec, *like: Spec) -> Spec:
        if x.ragged:
            raise ShapeError("X is a list of samples, and has no rows to group")
        if len({spec.lod_level for spec in like}) > 1:
            raise ShapeError("LoDs of different depths cannot be appended")
        return x.but(lod_level=like[0].lod_level if x.shape else 0)

    def run(self, x: Checked, *like: Checked) -> Checked:
        rows = x.data if isinstance(x, LoDTensor) else x
        return LoDTensor(rows, appended_lod(like)) if isinstance(like[0], LoDTensor) and rows.ndim else rows
