"""Cross entropy over classes, from scores or from probabilities."""

from typing import Any, TypeVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import narrowed, occurs, widened
from blobflow.operators.common.summing import summed
from blobflow.operators.math.linear import as_matrix, matrix_dims
from blobflow.operators.nn.softmax import below_peak
from blobflow.operators.train.labels import LABEL_HINT, Labelled, fit_labels
from blobflow.proto.errors import DataError, DTypeError, NetError, ShapeError
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import axis_in, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INT32, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest


def _floored(p: Array) -> Any:
    """Clamps probabilities from below, so that their logarithm is finite. Caffe2's 1e-20 would be 0 in float16."""
    return np.maximum(p, 2.0**-24 if p.dtype == np.float16 else 1e-20)


def _log(p: Array) -> Any:
    return np.log(_floored(p))


def _refuse_rows(bad: Any, rule: str) -> None:
    if occurs(bad):
        raise DataError(f"row {int(bad.argmax())} of the labels must be probabilities {rule}")


@register
class SoftmaxWithLoss(Labelled):
    """The softmax of X, and its cross entropy with the labels as a weighted mean over the rows."""

    inputs = (
        Port("X", FLOATS, rank=1, or_more=True),
        Port("labels", INT32 + FLOATS),
        Port("weights", like="X", optional=True),
    )
    outputs = (Port("P", like="X"), Port("loss", like="X"))
    allocates = True
    ignored = ("only_loss",)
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
        rows, classes = matrix_dims(x.shape, axis)
        if self.label_prob:
            rows = fit_labels(labels, rows, classes, axis)
        else:
            rows = fit_labels(labels, rows, 1, axis, LABEL_HINT)
        if weights is not None and conflict(product(weights.shape), rows):
            raise ShapeError(f"there are {product(weights.shape)} weights for {rows} rows")
        if classes == 0:
            raise ShapeError(f"X has no classes from axis={self.axis} on")
        return x, Spec(())

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return None if self.checks_labels else super().tuned(request)

    def run(self, x: Array, labels: Array, weights: Array | None = None) -> tuple[Array, Any]:
        if not x.size:
            return x.copy(), self.xp.zeros((), x.dtype)
        lowered = below_peak(as_matrix(x, self.axis))
        p = np.exp(lowered)
        sums = p.sum(axis=1, keepdims=True)
        p /= sums
        p = p.astype(x.dtype, order="C", copy=False)
        if self.label_prob:
            labels = labels.reshape(p.shape)
            off = np.abs(labels.sum(axis=1) - 1) > 2e-3  # loose enough for the rounding of float16
            _refuse_rows((labels < 0).any(axis=1) | off, "that add up to 1")
            losses = -(labels * _log(p)).sum(axis=1)
        else:  # from the logits, which stay exact where a probability rounds to 0
            losses = np.log(sums.reshape(-1)) - self.at_labels(lowered, labels)
        if weights is None:
            return p.reshape(x.shape), summed(losses, mean=True) * self.scale
        loss, weight = summed(losses * weights.reshape(-1), mean=True), summed(weights, mean=True)
        loss = loss if self.average_by_batch_size else loss / weight
        return p.reshape(x.shape), np.where(weight != 0, loss * self.scale, 0)

    def gradient(self, g: Backward) -> Gradients:
        parts = g.gradient_op("SoftmaxWithLossGradient", *g.inputs, g.y, g.grad(1)) if g.has_grad(1) else []
        if g.has_grad(0):
            parts.append(g.add("SoftmaxGradient", g.y, g.dy, axis=self.axis))
        return g.summed(parts)


@register
class SoftmaxWithLossGradient(Gradient[SoftmaxWithLoss], Labelled):
    """dX = (P - the labels as probabilities) * each row's share of dloss. The labels and weights have no gradient."""

    inputs = (*SoftmaxWithLoss.inputs[:2], Port("weights?, P", like="X", variadic=True), Port("dloss", like="X"))
    outputs = (Port("dX", like="X"),)

    def var_type(self, x: Spec, labels: Spec, *others: Spec) -> tuple[Spec, ...]:
        return self.forward.var_type(x, labels)

    def infer(self, x: Spec, labels: Spec, *others: Spec) -> Spec:
        *weights, p, dloss = others
        if len(weights) > 1:
            raise NetError(f"it has {len(others) + 2} inputs, but needs 4 to 5")
        check_gradient(self.forward.infer(x, labels, *weights)[1], dloss=dloss)
        check_gradient(x, P=p)
        return shaped(x)

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return None if self.checks_labels else super().tuned(request)

    def run(self, x: Array, labels: Array, *others: Array) -> Array:
        if not x.size:
            return x.copy()
        forward, (*weights, p, dloss) = self.forward, others
        p = as_matrix(p.reshape(x.shape), forward.axis)
        share = narrowed(p, widened(dloss).reshape(1, 1) * forward.scale / p.shape[0])[0]
        if weights:
            weight = summed(weights[0], mean=True)
            share = share if forward.average_by_batch_size else np.where(weight != 0, share / weight, 0)
            share = share * weights[0].reshape(-1, 1)
        if forward.label_prob:
            dx: Array = p - labels.reshape(p.shape)
        else:
            dx = self.plus_at_labels(p.copy(), labels, self.xp.full(1, -1, p.dtype))
        dx *= share
        return dx.reshape(x.shape)


class OnProbabilities(Caffe2Operator):
    """The base of losses whose X has a row of probabilities for each label. A vector is a single row."""

    outputs = (Port("Y", like="X"),)
    allocates = True

    def class_axis(self, rank: int) -> int:
        return min(rank - 1, 1)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op(f"{type(self).__name__}Gradient", *g.inputs, g.dy)


P = TypeVar("P", bound=OnProbabilities)


class ProbabilitiesGradient(Gradient[P]):
    outputs = (Port("dX", like="X"),)

    def infer(self, x: Spec, labels: Spec, dy: Spec) -> Spec:
        check_gradient(self.forward.infer(x, labels), dY=dy)
        return shaped(x)


@register
class LabelCrossEntropy(OnProbabilities, Labelled):
    """Y[i] = -log(X[i, labels[i]]), where a probability counts as at least 1e-20."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("labels", INT32, rank=1, or_more=True))

    def infer(self, x: Spec, labels: Spec) -> Spec:
        rows, _ = matrix_dims(x.shape, self.class_axis(len(x.shape)))
        return Spec((fit_labels(labels, rows, 1, hint=LABEL_HINT),), lod_level=x.lod_level)

    def run(self, x: Array, labels: Array) -> Any:
        return -_log(self.at_labels(as_matrix(x, self.class_axis(x.ndim)), labels))


@register
class LabelCrossEntropyGradient(ProbabilitiesGradient[LabelCrossEntropy], Labelled):
    """dX[i, labels[i]] = -dY[i] / X[i, labels[i]], and 0 elsewhere."""

    inputs = (*LabelCrossEntropy.inputs, Port("dY", like="X"))

    def run(self, x: Array, labels: Array, dy: Array) -> Array:
        rows = as_matrix(x, self.forward.class_axis(x.ndim))
        quotients = -dy.reshape(-1) / _floored(self.at_labels(rows, labels))
        return self.only_at_labels(rows, labels, quotients).reshape(x.shape)


@register
class CrossEntropy(OnProbabilities):
    """Y[i] = -sum(labels[i] * log(X[i])), where a probability counts as at least 1e-20."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("labels", like="X", rank=1, or_more=True))

    def infer(self, x: Spec, labels: Spec) -> Spec:
        return Spec((fit_labels(labels, *matrix_dims(x.shape, self.class_axis(len(x.shape)))),), lod_level=x.lod_level)

    def run(self, x: Array, labels: Array) -> Any:
        labels = as_matrix(labels, 1)
        _refuse_rows(((labels < 0) | (labels > 1)).any(axis=1), "from 0 to 1")
        return -(labels * _log(as_matrix(x, self.class_axis(x.ndim)))).sum(axis=1)


@register
class CrossEntropyGradient(ProbabilitiesGradient[CrossEntropy]):
    """dX[i] = -dY[i] * labels[i] / X[i]. The labels have no gradient."""

    inputs = (*CrossEntropy.inputs, Port("dY", like="X"))

    def run(self, x: Array, labels: Array, dy: Array) -> Array:
        labels = labels.reshape(x.shape)
        quotients = -dy.reshape(-1, 1) / _floored(as_matrix(x, self.forward.class_axis(x.ndim)))
        return np.where(labels != 0, quotients.reshape(x.shape) * labels, 0)
