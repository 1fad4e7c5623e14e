"""Operators that reduce segments of rows, or of a table's rows. See lengths.py for the arithmetic."""

from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.base import (
    Caffe2Operator,
    F,
    Gradient,
    check_gradient,
    shaped,
)
from blobflow.operators.common.arrays import check_range, is_hot, per_row
from blobflow.operators.common.summing import summed
from blobflow.operators.sparse.lengths import (
    MANY_SEGMENTS,
    check_lengths,
    ranges,
    reduce_segments,
    run_kernels,
    segment_ids,
)
from blobflow.proto.errors import DTypeError, ShapeError
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.devices import Device, move
from blobflow.runtime.gradient import Backward, Gradients, Sparse, stops
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, INT32, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register

_LENGTHS = Port("lengths", INT32, rank=1, host=True, by_value=False)
_INDICES = Port("indices", INDICES, rank=1, host=True, by_value=False)
_DY = Port("dY", FLOATS, rank=1, or_more=True)
_TABLE = Port("table", FLOATS, rank=1, or_more=True)


def _segment_ids(device: Device, lengths: Array, count: int) -> Any:
    check_lengths(lengths, count)
    return segment_ids(device, lengths, count)


def _per_element(dy: Spec, lengths: Spec, elements: Spec) -> Spec:
    check_gradient(Spec((lengths.shape[0], *dy.shape[1:])), dY=dy)
    return Spec((elements.shape[0], *dy.shape[1:]), layout=dy.layout)


class SegmentGradient(Gradient[F]):
    """The base of segment reductions' gradients, which give each row its segment's row of dY."""

    outputs = (Port("dX", like="dY"),)
    mean: ClassVar[bool] = False

    def infer(self, dy: Spec, lengths: Spec, rows: Spec) -> Spec:
        return _per_element(dy, lengths, rows)

    def run(self, dy: Array, lengths: Array, rows: Array) -> Any:
        device = self.site.device
        if self.mean:
            dy = dy / per_row(move(np.maximum(lengths, 1).astype(dy.dtype), device), dy.ndim)
        return dy.take(_segment_ids(device, lengths, rows.shape[0]), axis=0)


class LengthsReduction(Caffe2Operator):
    inputs = (Port("X", FLOATS, rank=1, or_more=True), _LENGTHS)
    outputs = (Port("Y", like="X"),)
    allocates = True
    method: ClassVar[Literal["sum", "mean", "max"]]

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        return Spec((lengths.shape[0], *x.shape[1:]), layout=x.layout)

    def check_values(self, x: Array, lengths: Array) -> None:
        check_lengths(lengths, x.shape[0])

    def run(self, x: Array, lengths: Array) -> Array:
        self.check_values(x, lengths)
        return reduce_segments(self.site.device, x, lengths, self.method).astype(x.dtype, copy=False)


@register
class LengthsSum(LengthsReduction):
    """The sum of each segment of the rows of X."""

    method = "sum"

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("LengthsIndicesInGradientSumGradient", g.dy, g.inputs[1], g.x)


@register
class LengthsIndicesInGradientSumGradient(SegmentGradient[LengthsSum]):
    """The gradient of LengthsSum: each row of X gets its segment's row of dY."""

    inputs = (_DY, _LENGTHS, Port("X", rank=1, or_more=True, anywhere=True))


@register
class LengthsMean(LengthsReduction):
    """The mean of each segment of the rows of X. An empty segment gives 0."""

    method = "mean"

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("LengthsIndicesInGradientMeanGradient", g.dy, g.inputs[1], g.x)


@register
class LengthsIndicesInGradientMeanGradient(LengthsIndicesInGradientSumGradient):
    """The gradient of LengthsMean: each row of X gets its share of its segment's row of dY."""

    mean = True


@register
class LengthsMax(LengthsReduction):
    """The elementwise maximum of each segment of the rows of X. An empty segment gives 0."""

    method = "max"

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("LengthsMaxWithMainInputAndForwardOutputGradient", g.y, g.dy, g.inputs[1], g.x)


@register
class LengthsMaxWithMainInputAndForwardOutputGradient(Gradient[LengthsMax]):
    """The gradient of LengthsMax: dY at each segment's largest elements. Tied ones all get the whole of it."""

    inputs = (Port("Y", like="X"), Port("dY", like="X"), _LENGTHS, LengthsMax.inputs[0])
    outputs = (Port("dX", like="X"),)

    def infer(self, y: Spec, dy: Spec, lengths: Spec, x: Spec) -> Spec:
        check_gradient(self.forward.infer(x, lengths), Y=y, dY=dy)
        return shaped(x)

    def run(self, y: Array, dy: Array, lengths: Array, x: Array) -> Array:
        segments = _segment_ids(self.site.device, lengths, len(x))
        return np.where(x == y.take(segments, axis=0), dy.take(segments, axis=0), 0)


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

    def check_values(self, table: Array, *others: Array) -> None:
        indices, lengths = others[-2:]
        check_lengths(lengths, indices.shape[0], "indices")
        check_range(indices, 0, table.shape[0], "index")

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        table, *weights, indices, _ = inputs
        return Cost(others=product((1 + len(weights), size_of(indices), *table.shape[1:])))

    def run(self, table: Array, *others: Array) -> Array:
        self.check_values(table, *others)
        *weights, indices, lengths = others
        return reduce_segments(self.site.device, table, lengths, self.method, indices, *weights)

    def gradient(self, g: Backward) -> Gradients:
        _, indices, lengths = g.inputs
        (values,) = g.gradient_op(
            f"SparseLengthsIndicesInGradient{self.method.title()}Gradient", g.dy, lengths, indices
        )
        return [_table_gradient(g, indices, values)]


def _table_gradient(g: Backward, indices: str, values: str) -> Sparse:
    narrow = g.specs[0].dtype == np.float16  # a float16 table's sums, and so their gradients, are float32
    return Sparse(indices, g.add("Cast", values, to=np.float16) if narrow else values)


@register
class SparseLengthsSum(SparseLengthsReduction):
    """The sum of the table's rows for each segment of the indices. A float16 table gives float32."""


@register
class SparseLengthsIndicesInGradientSumGradient(SegmentGradient[SparseLengthsSum]):
    """The values of the table's sparse gradient in SparseLengthsSum: each index gets its segment's row of dY."""

    inputs = (_DY, _LENGTHS, _INDICES)


@register
class SparseLengthsMean(SparseLengthsReduction):
    """The mean of the table's rows for each segment of the indices. An empty segment gives 0."""

    method = "mean"


@register
class SparseLengthsIndicesInGradientMeanGradient(SparseLengthsIndicesInGradientSumGradient):
    """The values of the table's sparse gradient in SparseLengthsMean: each index gets its share of a row of dY."""

    mean = True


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

    def gradient(self, g: Backward) -> Gradients:
        table, weights, indices, lengths = g.inputs
        stem, given = "SparseLengthsIndicesInGradientWeightedSum", (weights, g.dy, lengths)
        if self.grad_on_weights:
            values, *others = g.gradient_op(f"{stem}WithMainInputGradient", *given, table, indices, outputs=2)
        else:
            values, *others = g.gradient_op(f"{stem}Gradient", *given, indices)
        return _table_gradient(g, indices, values), *others


@register
class SparseLengthsIndicesInGradientWeightedSumGradient(Gradient[SparseLengthsWeightedSum]):
    """The values of the table's sparse gradient in SparseLengthsWeightedSum: rows of dY, times the weights."""

    inputs: ClassVar[tuple[Port, ...]] = (Port("weights", like="dY", rank=1), _DY, _LENGTHS, _INDICES)
    outputs: ClassVar[tuple[Port, ...]] = (Port("values", like="dY"),)

    def infer(self, weights: Spec, dy: Spec, lengths: Spec, *others: Spec) -> tuple[Spec, Spec]:
        *table, indices = others
        check_gradient(self.forward.infer(table[0] if table else dy, weights, indices, lengths), dY=dy)
        return _per_element(dy, lengths, indices), shaped(weights)

    def run(self, weights: Array, dy: Array, lengths: Array, *others: Array) -> tuple[Array, ...]:
        device, (*table, indices) = self.site.device, others
        rows = dy.take(_segment_ids(device, lengths, len(indices)), axis=0)
        values = rows * per_row(weights, dy.ndim)
        if not table:
            return (values,)
        check_range(indices, 0, len(table[0]), "index")
        rows *= table[0].take(move(indices, device), axis=0)
        return values, summed(rows, tuple(range(1, dy.ndim)))


@register
class SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient(SparseLengthsIndicesInGradientWeightedSumGradient):
    """The values of the table's sparse gradient in SparseLengthsWeightedSum, and the gradient of the weights."""

    inputs = (Port("weights", like="dY", rank=1), _DY, _LENGTHS, _TABLE, _INDICES)
    outputs = (Port("values", like="dY"), Port("dweights", like="dY"))


class PerElement(Caffe2Operator):
    """The base of operators that turn segment lengths into one number for each element."""

    inputs = (_LENGTHS,)
    outputs = (Port("Y", INT32),)
    host_only = True
    allocates = True
    gradient = stops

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
        if is_hot(self, len(lengths), MANY_SEGMENTS):
            kernels, lengths = run_kernels(), np.ascontiguousarray(lengths)
            if (total := kernels.total_length(lengths)) >= 0:
                kernels.fill_positions(lengths, y := np.empty(total, np.int32))
                return y
        check_lengths(lengths)
        return ranges(0, lengths).astype(np.int32)
