"""Segments: runs of consecutive rows, given by their lengths.

Lengths and indices stay on the host, where they are checked and turned into a plan. Only the rows are on a GPU,
and every sum has a fixed order there too.
"""

import itertools
import math
from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, Caffe2Operator, elements, tuned_kernel
from blobflow.operators.channels import check_size, widened
from blobflow.operators.indexing import check_range
from blobflow.proto.errors import DataError, DTypeError, ShapeError
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.runtime.arguments import arg
from blobflow.runtime.devices import CPU, Device, move
from blobflow.runtime.dims import conflict, unify
from blobflow.runtime.operator import BOOL, FLOATS, INDICES, INT32, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array, offsets_of

_FEW_ELEMENTS = 1 << 12
_LENGTHS = Port("lengths", INT32, rank=1, host=True, by_value=False)
_ANY_LENGTHS = Port("lengths", INDICES, rank=1, host=True, by_value=False)
_INDICES = Port("indices", INDICES, rank=1, host=True, by_value=False)
_TABLE = Port("table", FLOATS, rank=1, or_more=True)


def check_lengths(lengths: Array, count: int | None = None, noun: str = "rows") -> None:
    if lengths.size and lengths.min() < 0:
        raise DataError(f"length {lengths.min()} at position {lengths.argmin()} is negative")
    # In float64, huge lengths cannot wrap around to the right total.
    if count is not None and (total := lengths.sum(dtype=np.float64)) != count:
        raise DataError(f"the lengths add up to {total:.0f}, but there are {count} {noun}")


def ranges(starts: Array | int, lengths: Array) -> Array:
    """The `length` numbers from each start on, joined."""
    offsets = offsets_of(lengths)
    numbers: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return numbers


def per_row(values: Array, rank: int) -> Array:
    return values.reshape(len(values), *[1] * (rank - 1))


def _reduce_few(y: Array, rows: Array, lengths: Array, method: str, weights: Array | None) -> Array:
    """`reduceat` is slow for each element, but it is one call."""
    rows = widened(rows) if weights is None else widened(rows) * per_row(weights, rows.ndim)
    (filled,) = lengths.nonzero()
    sizes = lengths[filled]
    reduced = (np.maximum if method == "max" else np.add).reduceat(rows, np.add.accumulate(sizes) - sizes)
    y[filled] = reduced / per_row(sizes, rows.ndim) if method == "mean" else reduced
    return y


def reduce_segments(
    device: Device,
    x: Array,
    lengths: Array,
    method: Literal["sum", "mean", "max"] = "sum",
    indices: Array | None = None,
    weights: Array | None = None,
) -> Array:
    """Reduces each segment of `x`, or of `x[indices] * weights`, in at least float32. An empty one gives 0.

    Segments of one length go together as a dense block, and n rows have fewer than sqrt(2 n) + 1 distinct lengths.
    """
    y: Array = device.xp.zeros((len(lengths), *x.shape[1:]), widened(x[:0]).dtype)
    count = len(x if indices is None else indices)
    if not (y.size and count):
        return y
    if device is CPU and count * y.size <= _FEW_ELEMENTS * len(y):
        return _reduce_few(y, x if indices is None else x.take(indices, axis=0), lengths, method, weights)
    order = np.argsort(lengths, kind="stable")
    sorted_lengths = lengths[order]
    positions = ranges(offsets_of(lengths)[order], sorted_lengths)
    rows = move(positions if indices is None else indices[positions], device)
    if weights is not None:
        weights = per_row(weights[move(positions, device)], x.ndim)
    targets, offsets = move(order, device), offsets_of(sorted_lengths).tolist()
    firsts = np.flatnonzero(np.diff(sorted_lengths, prepend=0)).tolist()
    for first, stop in itertools.pairwise([*firsts, len(lengths)]):
        span = slice(offsets[first], offsets[stop])
        block = widened(x.take(rows[span], axis=0))
        if weights is not None:
            block *= weights[span]
        y[targets[first:stop]] = getattr(block.reshape(stop - first, -1, *x.shape[1:]), method)(axis=1)
    return y


class LengthsReduction(Caffe2Operator):
    inputs = (Port("X", FLOATS, rank=1, or_more=True), _LENGTHS)
    outputs = (Port("Y", like="X"),)
    allocates = True
    method: ClassVar[Literal["sum", "mean", "max"]]

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        return Spec((lengths.shape[0], *x.shape[1:]), layout=x.layout)

    def tuned(self, request: Request) -> Kernel | None:
        return tuned_kernel("segments", self, request, 2 * ELEMENT_WORK * elements(request.inputs[0]))

    def check_values(self, x: Array, lengths: Array) -> None:
        check_lengths(lengths, len(x))

    def run(self, x: Array, lengths: Array) -> Array:
        self.check_values(x, lengths)
        return reduce_segments(self.site.device, x, lengths, self.method).astype(x.dtype, copy=False)


@register
class LengthsSum(LengthsReduction):
    """The sum of each segment of the rows of X."""

    method = "sum"


@register
class LengthsMean(LengthsReduction):
    """The mean of each segment of the rows of X. An empty segment gives 0."""

    method = "mean"


@register
class LengthsMax(LengthsReduction):
    """The elementwise maximum of each segment of the rows of X. An empty segment gives 0."""

    method = "max"


class SparseLengthsReduction(Caffe2Operator):
    inputs: ClassVar[tuple[Port, ...]] = (_TABLE, _INDICES, _LENGTHS)
    outputs = (Port("Y"),)
    allocates = True
    method: ClassVar[Literal["sum", "mean"]] = "sum"

    def var_type(self, table: Spec, *others: Spec) -> tuple[Spec]:
        return (Spec(dtype=None if table.dtype is None else np.promote_types(table.dtype, np.float32)),)

    def infer(self, table: Spec, *others: Spec) -> Spec:
        *weights, indices, lengths = others
        if weights and conflict(weights[0].shape[0], indices.shape[0]):
            raise ShapeError(f"there are {indices.shape[0]} indices, but {weights[0].shape[0]} weights")
        return Spec((lengths.shape[0], *table.shape[1:]))

    def tuned(self, request: Request) -> Kernel | None:
        indices, lengths = request.inputs[-2:]
        read = elements(indices) * elements(request.outputs[0]) // elements(lengths)
        return tuned_kernel("segments", self, request, 2 * ELEMENT_WORK * read)

    def check_values(self, table: Array, *others: Array) -> None:
        indices, lengths = others[-2:]
        check_lengths(lengths, len(indices), "indices")
        check_range(indices, 0, len(table), "index")

    def run(self, table: Array, *others: Array) -> Array:
        self.check_values(table, *others)
        *weights, indices, lengths = others
        return reduce_segments(self.site.device, table, lengths, self.method, indices, *weights)


@register
class SparseLengthsSum(SparseLengthsReduction):
    """The sum of the table's rows for each segment of the indices. A float16 table gives float32."""


@register
class SparseLengthsMean(SparseLengthsReduction):
    """The mean of the table's rows for each segment of the indices. An empty segment gives 0."""

    method = "mean"


@register
class SparseLengthsWeightedSum(SparseLengthsReduction):
    """The sum of the table's rows for each segment of the indices, with a weight for each index."""

    inputs = (_TABLE, Port("weights", FLOATS, rank=1), _INDICES, _LENGTHS)
    grad_on_weights: bool = arg(default=False, doc="Whether the weights have a gradient.")

    def var_type(self, table: Spec, *others: Spec) -> tuple[Spec]:
        (y,), weights = super().var_type(table), others[0]
        if y.dtype is not None and weights.dtype is not None and weights.dtype != y.dtype:
            raise DTypeError(
                f"weights is {dtype_name(weights.dtype)}, but this table needs {dtype_name(y.dtype)}",
                "convert it with Cast",
            )
        return (y,)


class PerElement(Caffe2Operator):
    """Gives a number for each element of each segment."""

    inputs = (_LENGTHS,)
    outputs = (Port("Y", INT32),)
    host_only = True
    allocates = True

    def infer(self, lengths: Spec) -> Spec:
        return Spec((None,))


@register
class LengthsToSegmentIds(PerElement):
    """The segment of each element: lengths [2, 0, 1] give [0, 0, 2]."""

    def run(self, lengths: Array) -> Array:
        check_lengths(lengths)
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


@register
class LengthsRangeFill(PerElement):
    """The position of each element in its segment: lengths [2, 0, 1] give [0, 1, 0]."""

    def run(self, lengths: Array) -> Array:
        check_lengths(lengths)
        return ranges(0, lengths).astype(np.int32)


@register
class PackSegments(Caffe2Operator):
    """Pads the segments of the rows of X to one length, and stacks them. `mask` marks what is not padding."""

    inputs = (_ANY_LENGTHS, Port("X", rank=1, or_more=True))
    outputs = (Port("Y", like="X"), Port("mask", BOOL, optional=True))
    allocates = True
    ignored = ("return_presence_mask",)  # the second output says as much
    max_length: int = arg(default=-1, ge=-1, doc="The length to pad or cut to. -1 means that of the longest segment.")
    pad_minf: bool = arg(default=False, doc="Pad floats with minus infinity, instead of 0.")

    def infer(self, lengths: Spec, x: Spec) -> tuple[Spec, Spec]:
        grid = (lengths.shape[0], None if self.max_length < 0 else self.max_length)
        check_size((*grid, *x.shape[1:]))
        return Spec((*grid, *x.shape[1:])), Spec(grid)

    def run(self, lengths: Array, x: Array) -> tuple[Array, ...]:
        check_lengths(lengths, len(x))
        width = int(lengths.max(initial=0)) if self.max_length < 0 else self.max_length
        kept, device = np.minimum(lengths.astype(np.int64), width), self.site.device
        padding: Any = b"" if x.dtype == STRING else -math.inf if self.pad_minf and x.dtype.kind == "f" else 0
        y = self.xp.empty((len(lengths) * width, *x.shape[1:]), x.dtype)
        y.fill(padding)
        if y.size and x.size:
            rows = x if kept.sum() == len(x) else x.take(move(ranges(offsets_of(lengths)[:-1], kept), device), axis=0)
            y[move(ranges(np.arange(len(lengths)) * width, kept), device)] = rows
        y = y.reshape(len(lengths), width, *x.shape[1:])
        return (y, move(np.arange(width) < kept[:, None], device)) if len(self.site.outputs) > 1 else (y,)


@register
class UnpackSegments(Caffe2Operator):
    """Undoes PackSegments: joins the first `length` rows of each X[i]."""

    inputs = (_ANY_LENGTHS, Port("X", rank=2, or_more=True))
    outputs = (Port("Y", like="X"),)
    allocates = True
    max_length: int = arg(default=-1, ge=-1, doc="The length that X was packed to, to which longer segments were cut.")

    def infer(self, lengths: Spec, x: Spec) -> Spec:
        if conflict(lengths.shape[0], x.shape[0]):
            raise ShapeError(f"there are {lengths.shape[0]} lengths, but X has {x.shape[0]} segments")
        if self.max_length >= 0 and conflict(x.shape[1], self.max_length):
            raise ShapeError(f"max_length is {self.max_length}, but X is packed to {x.shape[1]}")
        return Spec((0 if unify(lengths.shape[0], x.shape[0]) == 0 else None, *x.shape[2:]))

    def run(self, lengths: Array, x: Array) -> Array:
        check_lengths(lengths)
        count, width = x.shape[:2]
        if self.max_length < 0 and (longest := int(lengths.max(initial=0))) > width:
            raise DataError(
                f"length {longest} at position {lengths.argmax()} is more than the {width} that X is packed to",
                "if PackSegments cut the segments, give the same max_length here",
            )
        rows = ranges(np.arange(count) * width, np.minimum(lengths.astype(np.int64), width))
        y: Array = x.reshape(count * width, *x.shape[2:]).take(move(rows, self.site.device), axis=0)
        return y
