"""Losses, and accuracy."""

from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.indexing import check_range
from blobflow.operators.linear import RowWise, as_matrix
from blobflow.operators.reduce import summed
from blobflow.operators.softmax import below_peak
from blobflow.operators.unary import softplus
from blobflow.operators.variadic import one_shape
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Dim, Shape, axis_in, conflict, product, show, unify
from blobflow.runtime.operator import FLOAT32, FLOATS, INT32, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Array

_LABEL_HINT = "give each row its class as one int32"


def _log(p: Array) -> Any:
    """The logarithm of probabilities, kept finite. Caffe2's floor of 1e-20 would be 0 in float16."""
    return np.log(np.maximum(p, 2.0**-24 if p.dtype == np.float16 else 1e-20))


def _as_rows(shape: Shape, axis: int) -> tuple[Dim, Dim]:
    return product(shape[:axis]), product(shape[axis:])


def _fit_labels(labels: Spec, rows: Dim, width: Dim, axis: int = 1, hint: str = "") -> Dim:
    """The number of rows, after checking that the labels have `width` numbers for each."""
    given = _as_rows(labels.shape, axis)
    if conflict(given[0], rows) or conflict(given[1], width):
        wanted = (rows,) if width == 1 else (rows, width)
        raise ShapeError(f"the labels have shape {show(labels.shape)}, but X calls for {show(wanted)}", hint)
    return unify(rows, given[0])


def _refuse_rows(bad: Any, rule: str) -> None:
    if bad.any():
        raise DataError(f"row {int(bad.argmax())} of the labels must be probabilities {rule}")


def _at_labels(rows: Array, labels: Array, xp: Any) -> Any:
    """Each row's element at its label."""
    check_range(labels, 0, rows.shape[1], "label")
    return rows[xp.arange(len(rows)), labels.reshape(-1)]


@register
class SoftmaxWithLoss(Caffe2Operator):
    """The softmax of X, and its cross entropy with the labels as a weighted mean over the rows."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("labels", INT32 + FLOATS),
        Port("weights", like="X", optional=True),
    )
    outputs = (Port("P", like="X"), Port("loss", like="X"))
    allocates = True
    axis: int = arg(default=1, doc="First dimension of those that hold the classes.")
    scale: float = arg(default=1.0, ge=0, doc="A factor on the loss.")
    label_prob: bool = arg(default=False, doc="The labels are a probability for each class, instead of one class.")
    average_by_batch_size: bool = arg(default=False, doc="Divide by the number of rows, not by the sum of weights.")

    def var_type(self, x: Spec, labels: Spec, weights: Spec | None = None) -> tuple[Spec, Spec]:
        wanted = x.dtype if self.label_prob else INT32[0]
        if wanted is not None and labels.dtype is not None and labels.dtype != wanted:
            raise DTypeError(
                f"labels is {dtype_name(labels.dtype)}, but must be {dtype_name(wanted)}",
                "labels are classes, or with label_prob=1 probabilities of X's type",
            )
        return Spec(dtype=x.dtype), Spec(dtype=x.dtype)

    def infer(self, x: Spec, labels: Spec, weights: Spec | None = None) -> tuple[Spec, Spec]:
        axis = axis_in(self.axis, len(x.shape))
        rows, classes = _as_rows(x.shape, axis)
        if self.label_prob:
            rows = _fit_labels(labels, rows, classes, axis)
        else:
            rows = _fit_labels(labels, rows, 1, axis, _LABEL_HINT)
        if weights is not None and conflict(product(weights.shape), rows):
            raise ShapeError(f"there are {product(weights.shape)} weights for {rows} rows")
        if classes == 0:
            raise ShapeError(f"X has no classes from axis={self.axis} on")
        return x, Spec(())

    def run(self, x: Array, labels: Array, weights: Array | None = None) -> tuple[Array, Any]:
        if not x.size:
            return x.copy(), self.xp.zeros((), x.dtype)
        lowered = below_peak(as_matrix(x, self.axis))
        p = np.exp(lowered)
        sums = p.sum(axis=1, keepdims=True)
        p /= sums
        if self.label_prob:
            labels = labels.reshape(p.shape)
            off = np.abs(labels.sum(axis=1) - 1) > 2e-3  # loose enough for the rounding of float16
            _refuse_rows((labels < 0).any(axis=1) | off, "that add up to 1")
            losses = -(labels * _log(p)).sum(axis=1)
        else:  # from the scores, which stay exact where a probability rounds to 0
            losses = np.log(sums.reshape(-1)) - _at_labels(lowered, labels, self.xp)
        if weights is None:
            return p.reshape(x.shape), summed(losses, mean=True) * self.scale
        loss, weight = summed(losses * weights.reshape(-1), mean=True), summed(weights, mean=True)
        loss = loss if self.average_by_batch_size else loss / weight
        return p.reshape(x.shape), np.where(weight != 0, loss * self.scale, 0)


class OnProbabilities(Caffe2Operator):
    """X has a row of probabilities for each label. A vector is a single row."""

    outputs = (Port("Y", like="X"),)
    allocates = True

    def class_axis(self, rank: int) -> int:
        return min(rank - 1, 1)


@register
class LabelCrossEntropy(OnProbabilities):
    """Y[i] = -log(X[i, labels[i]]), where a probability counts as at least 1e-20."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("labels", INT32, rank=1, or_more=True))

    def infer(self, x: Spec, labels: Spec) -> Spec:
        rows, _ = _as_rows(x.shape, self.class_axis(len(x.shape)))
        return Spec((_fit_labels(labels, rows, 1, hint=_LABEL_HINT),), lod_level=x.lod_level)

    def run(self, x: Array, labels: Array) -> Any:
        return -_log(_at_labels(as_matrix(x, self.class_axis(x.ndim)), labels, self.xp))


@register
class CrossEntropy(OnProbabilities):
    """Y[i] = -sum(labels[i] * log(X[i])), where a probability counts as at least 1e-20."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("labels", like="X", rank=1, or_more=True))

    def infer(self, x: Spec, labels: Spec) -> Spec:
        return Spec((_fit_labels(labels, *_as_rows(x.shape, self.class_axis(len(x.shape)))),), lod_level=x.lod_level)

    def run(self, x: Array, labels: Array) -> Any:
        labels = as_matrix(labels, 1)
        _refuse_rows(((labels < 0) | (labels > 1)).any(axis=1), "from 0 to 1")
        return -(labels * _log(as_matrix(x, self.class_axis(x.ndim)))).sum(axis=1)


@register
class SigmoidCrossEntropyWithLogits(Caffe2Operator):
    """The cross entropy of sigmoid(X) with the targets, as a mean over the last axis."""

    inputs = (Port("X", FLOATS), Port("targets", like="X"))
    outputs = (Port("Y", like="X"),)
    allocates = True
    log_D_trick: bool = arg(default=False, doc="Use (1 - 2 * target) * log(sigmoid(X)), for a GAN's generator.")
    unjoined_lr_loss: bool = arg(default=False, doc="Use (1 - target) * softplus(X) - target * X.")

    def check(self) -> None:
        if self.log_D_trick and self.unjoined_lr_loss:
            raise NetError("log_D_trick and unjoined_lr_loss cannot be used together")

    def infer(self, x: Spec, targets: Spec) -> Spec:
        shape = one_shape(x, targets)[:-1]
        return Spec(shape, lod_level=x.lod_level if shape else 0)

    def run(self, x: Array, targets: Array) -> Any:
        if self.log_D_trick:
            losses = (2 * targets - 1) * softplus(-x)
        elif self.unjoined_lr_loss:
            losses = (1 - targets) * softplus(x) - x * targets
        else:  # softplus(x) - x * targets, without the cancellation where x is large
            losses = np.maximum(x, 0) - x * targets + np.log1p(np.exp(-np.abs(x)))
        return summed(losses, (-1,), mean=True) if x.ndim else losses


@register
class SquaredL2Distance(RowWise):
    """Y[i] = half the sum of the squares of A[i] - B[i]."""

    def run(self, a: Array, b: Array) -> Any:
        difference = as_matrix(a - b, 1)
        return (difference * difference).sum(axis=1) * 0.5


@register
class AveragedLoss(Caffe2Operator):
    """The mean of all of X, as a 0-d tensor. It is 0 if X is empty."""

    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True

    def infer(self, x: Spec) -> Spec:
        return Spec(())

    def run(self, x: Array) -> Any:
        return summed(x, mean=True)


@register
class Accuracy(Caffe2Operator):
    """The share of rows whose label has one of the `top_k` highest scores. Ties go to the lower class."""

    inputs = (Port("X", FLOATS, rank=2), Port("labels", INT32, rank=1, or_more=True))
    outputs = (Port("accuracy", FLOAT32),)
    allocates = True
    top_k: int = arg(default=1, ge=1, doc="How many of the highest scores count as right.")

    def infer(self, x: Spec, labels: Spec) -> Spec:
        _fit_labels(labels, x.shape[0], 1, hint=_LABEL_HINT)
        return Spec(())

    def run(self, x: Array, labels: Array) -> Any:
        column = labels.reshape(len(x), 1)
        own = _at_labels(x, labels, self.xp).reshape(column.shape)
        ahead = (x > own) | ((x == own) & (self.xp.arange(x.shape[1]) < column))
        return summed((ahead.sum(axis=1) < self.top_k).astype(np.float32), mean=True)


@register
class MakeTwoClass(Caffe2Operator):
    """Probabilities of one class as those of two: a new last axis holds 1 - X and X."""

    inputs = (Port("X", FLOATS),)
    outputs = (Port("Y", like="X"),)
    allocates = True

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape, 2), lod_level=x.lod_level)

    def run(self, x: Array) -> Any:
        return self.xp.stack([1 - x, x], -1)
