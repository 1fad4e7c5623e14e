"""Norms of tensors, and the rescaling of gradients and rates by them."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element, derived
from blobflow.operators.common.summing import summed
from blobflow.operators.train.optimizers.base import (
    LR,
    WIDE_FLOATS,
    G,
    Optimizer,
    P,
    scalar,
)
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.registry import register


class Norm(Caffe2Operator):
    inputs, outputs = (Port("X", FLOATS),), (Port("Y", like="X"),)
    allocates = True
    gradient = derived
    average: bool = arg(default=False, doc="Divide by the number of elements.")


@register
class SumSqrElements(Norm):
    """The sum of X ** 2, as a scalar."""

    def infer(self, x: Spec) -> Spec:
        return Spec(())

    def run(self, x: Array) -> Any:
        return summed(x * x, mean=self.average)


@register
class LpNorm(Norm):
    """The sum of |X| ** p, of shape (1,). As in Caffe2, no root is taken."""

    p: Literal[1, 2] = arg(default=2, doc="The exponent.")

    def infer(self, x: Spec) -> Spec:
        return Spec((1,))

    def run(self, x: Array) -> Any:
        return summed(np.abs(x) if self.p == 1 else x * x, mean=self.average).reshape(1)


@register
class ClipTensorByScaling(Optimizer):
    """G * threshold / norm if the norm exceeds the threshold, else G. A third input multiplies the threshold."""

    inputs = (Port("G", FLOATS), Port("norm", FLOATS), Port("factor", FLOATS, optional=True))
    outputs = (Port("G", like="G"),)
    threshold: float = arg(doc="The largest norm that is left as it is.")

    def check(self) -> None:
        if not self.threshold > 0:
            raise NetError(f"threshold must be above 0, not {self.threshold}")

    def infer(self, g: Spec, *numbers: Spec) -> Spec:
        for port, spec in zip(self.inputs[1:], numbers, strict=False):
            check_one_element(spec, port.name)
        return g

    def run(self, g: Array, norm: Array, *factor: Array) -> Any:
        norm, threshold = scalar(norm, g), self.threshold * scalar(factor[0], g) if factor else self.threshold
        return g * np.where(norm > threshold, threshold / norm, 1)


@register
class Lars(Optimizer):
    """A layer's factor on the rate: trust / (|G| / |P| + weight_decay + offset), or 1 if P is 0, within bounds."""

    inputs = (P, G, *(Port(name, FLOATS) for name in ("weight_decay", "trust", "lr_max")))
    outputs = (Port("factor", like="P"),)
    offset: float = arg(default=0.5, doc="Added to the ratio of the norms.")
    lr_min: float = arg(default=0.02, doc="The least factor.")

    def infer(self, p: Spec, g: Spec, *numbers: Spec) -> Spec:
        self.check_sizes(p, G=g)
        for port, spec in zip(self.inputs[2:], numbers, strict=True):
            check_one_element(spec, port.name)
        return Spec((1,))

    def run(self, p: Array, g: Array, *numbers: Array) -> Any:
        (decay, trust, most), norm = (scalar(number, p) for number in numbers), _norm(p)
        factor = np.where(norm > 0, trust / (_norm(g) / norm + decay + self.offset), 1)
        return np.maximum(np.minimum(factor, most), self.lr_min)


@register
class LearningRateAdaption(Optimizer):
    """Hypergradient descent: the rate less lr_alpha times the dot product of G and the last step."""

    inputs = (LR, Port("G", WIDE_FLOATS), Port("step", like="G"))
    outputs = (Port("lr", like="lr"),)
    lr_alpha: float = arg(default=0.01, doc="The rate at which the rate changes.")
    normalized_lr_adaption: bool = arg(default=True, doc="Take the rate times the cosine for the dot product.")

    def infer(self, lr: Spec, g: Spec, step: Spec) -> Spec:
        self.check_inputs(g, lr, step=step)
        return lr

    def run(self, lr: Array, g: Array, step: Array) -> Any:
        change = summed(g.reshape(-1) * step.reshape(-1), keepdims=True)
        if self.normalized_lr_adaption:
            change = scalar(lr, g) * change / (np.maximum(_norm(g), 1e-12) * np.maximum(_norm(step), 1e-12))
        return lr - self.lr_alpha * scalar(change, lr)


def _norm(x: Array) -> Any:
    return np.sqrt(summed(x * x).reshape(1))
