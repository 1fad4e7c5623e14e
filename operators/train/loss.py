"""Accuracy, and the losses that cross_entropy.py does not have."""

from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, Gradient, check_gradient, shaped
from blobflow.operators.common.summing import summed
from blobflow.operators.math.linear import RowWise, RowWiseGradient, as_matrix
from blobflow.operators.math.reduce import SumElementsGradient, spread
from blobflow.operators.math.unary import softplus
from blobflow.operators.math.variadic import one_shape
from blobflow.operators.train.labels import LABEL_HINT, Labelled, fit_labels
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.dims import conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INT32, Operator, Port
from blobflow.runtime.op.registry import register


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

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("SigmoidCrossEntropyWithLogitsGradient", g.dy, *g.inputs)


@register
class SigmoidCrossEntropyWithLogitsGradient(Gradient[SigmoidCrossEntropyWithLogits]):
    """dX = (sigmoid(X) - targets) * dY, shared out along the last axis. The targets have no gradient."""

    inputs = (Port("dY", FLOATS), Port("X", like="dY"), Port("targets", like="dY"))
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec, x: Spec, targets: Spec) -> Spec:
        check_gradient(self.forward.infer(x, targets), dY=dy)
        return shaped(x)

    def run(self, dy: Array, x: Array, targets: Array) -> Any:
        if self.forward.log_D_trick:
            slopes = (1 - 2 * targets) / (1 + np.exp(x))
        else:
            slopes = (1 - targets if self.forward.unjoined_lr_loss else 1) / (1 + np.exp(-x)) - targets
        return slopes * (dy.reshape(*x.shape[:-1], 1) / max(x.shape[-1], 1) if x.ndim else dy.reshape(()))


@register
class SquaredL2Distance(RowWise):
    """Y[i] = half the sum of the squares of A[i] - B[i]."""

    def run(self, a: Array, b: Array) -> Any:
        difference = as_matrix(a - b, 1)
        return summed(difference * difference, (1,)) * 0.5


@register
class SquaredL2DistanceGradient(RowWiseGradient):
    """dA[i] = dY[i] * (A[i] - B[i]), and dB = -dA."""

    def run(self, a: Array, b: Array, dy: Array) -> tuple[Any, Any]:
        da = (a - b) * self.by_row(dy, a)
        return da, -da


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

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("AveragedLossGradient", g.x, g.dy)


@register
class AveragedLossGradient(SumElementsGradient):
    """An equal share of the one number of dY at each element of X."""

    def run(self, x: Array, dy: Array) -> Array:
        return spread(self.xp, dy.reshape(()), x.shape, mean=True)


@register
class Accuracy(Labelled):
    """The share of rows whose label has one of the `top_k` highest scores. Ties go to the lower class."""

    inputs = (Port("X", FLOATS, rank=2), Port("labels", INT32, rank=1, or_more=True))
    outputs = (Port("accuracy", FLOAT32),)
    allocates = True
    gradient = stops
    top_k: int = arg(default=1, ge=1, doc="How many of the highest scores count as right.")

    def infer(self, x: Spec, labels: Spec) -> Spec:
        fit_labels(labels, x.shape[0], 1, hint=LABEL_HINT)
        return Spec(())

    def run(self, x: Array, labels: Array) -> Any:
        column = labels.reshape(-1, 1)
        own = self.at_labels(x, labels).reshape(column.shape)
        ahead = (x > own) | ((x == own) & (self.xp.arange(x.shape[1], dtype=np.int32) < column))
        return summed((ahead.sum(axis=1, dtype=np.int32) < self.top_k).astype(np.float32), mean=True)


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

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("MakeTwoClassGradient", g.dy)


@register
class MakeTwoClassGradient(Gradient[MakeTwoClass]):
    """dX = dY[..., 1] - dY[..., 0]."""

    inputs = (Port("dY", FLOATS, rank=1, or_more=True),)
    outputs = (Port("dX", like="dY"),)

    def infer(self, dy: Spec) -> Spec:
        check_gradient(Spec((*dy.shape[:-1], 2)), dY=dy)
        return Spec(dy.shape[:-1], lod_level=dy.lod_level)

    def run(self, dy: Array) -> Any:
        return dy[..., 1] - dy[..., 0]


@register
class LossGradient(Operator):
    """The 1 from which a backward pass starts, in the shape and dtype of the loss, which must be a single number."""

    inputs = (Port("loss", FLOATS, anywhere=True),)
    outputs = (Port("dloss", like="loss"),)
    allocates = True
    gradient = stops

    def infer(self, loss: Spec) -> Spec:
        if any(conflict(dim, 1) for dim in loss.shape):
            raise ShapeError(
                f"the loss has shape {show(loss.shape)}, but must be a scalar",
                "reduce it with AveragedLoss or SumElements",
            )
        return Spec(loss.shape)

    def run(self, loss: Array) -> Any:
        return self.xp.ones(loss.shape, loss.dtype)
