"""Gradient descent with momentum, and RMSProp."""

from collections.abc import Sequence

import numpy as np

from blobflow.operators.sparse.scatter import check_rows
from blobflow.operators.train.optimizers.base import (
    INDEX,
    LR,
    WIDE_FLOATS,
    Optimizer,
    fused,
    scalar,
)
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class MomentumRule(Optimizer):
    momentum: float = arg(default=0.0, doc="The share of M that is kept.")
    nesterov: bool = arg(default=False, doc="The step is (1 + momentum) * new M - momentum * old M.")

    def advanced(self, rate: Array, m: Array, g: Array) -> tuple[Array, Array]:
        """Returns the new M and the step."""
        kept = self.momentum * m
        m = rate * g + kept
        # * 1 copies, so that the step and M do not share memory
        return m, (1 + self.momentum) * m - kept if self.nesterov else m * 1

    def rule(self, rate: Array, p: Array, m: Array, g: Array) -> Sequence[Array]:
        m, step = self.advanced(rate, m, g)
        return p - step, m, step


@register
class MomentumSGDUpdate(MomentumRule):
    """M = momentum * M + lr * G, and P -= step, where the step is the new M and replaces G. The rate is positive."""

    inputs = (Port("G", WIDE_FLOATS), Port("M", like="G"), LR, Port("P", like="G"))
    outputs = tuple(Port(name, like="G") for name in "GMP")

    def infer(self, g: Spec, m: Spec, lr: Spec, p: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, G=g, M=m)
        return g, m, p

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return fused(request, lambda g, m, rate, p: self.rule(rate, p, m, g)[::-1])

    def run(self, g: Array, m: Array, lr: Array, p: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, [scalar(lr, p)], (p, m), g)[::-1]


@register
class MomentumSGD(MomentumRule):
    """MomentumSGDUpdate that only gives the step, and leaves P to the net."""

    inputs, outputs = MomentumSGDUpdate.inputs[:3], MomentumSGDUpdate.outputs[:2]

    def infer(self, g: Spec, m: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(g, lr, M=m)
        return g, m

    def run(self, g: Array, m: Array, lr: Array) -> tuple[Array, ...]:
        new, step = self.advanced(scalar(lr, g), m.reshape(-1), g.reshape(-1))
        return step.reshape(g.shape), new.reshape(m.shape)


@register
class SparseMomentumSGDUpdate(MomentumRule):
    """MomentumSGDUpdate on the rows at the indices. Repeats of an index apply one after another."""

    inputs = (*MomentumSGDUpdate.inputs[:3], Port("P", like="G", rank=1, or_more=True), INDEX)
    outputs = MomentumSGDUpdate.outputs

    def infer(self, g: Spec, m: Spec, lr: Spec, p: Spec, indices: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m)
        check_rows("G", g, indices, p)
        return g, m, p

    def run(self, g: Array, m: Array, lr: Array, p: Array, indices: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [scalar(lr, p)], (p, m), indices, g)[::-1]


@register
class RmsProp(Optimizer):
    """V is the running mean of G ** 2, and M = momentum * M + lr * G / sqrt(V + epsilon). The new M replaces G."""

    inputs = (Port("G", WIDE_FLOATS), Port("V", like="G"), Port("M", like="G"), LR)
    outputs = tuple(Port(name, like="G") for name in "GVM")
    decay: float = arg(default=0.9, doc="The share of V that is kept.")
    momentum: float = arg(default=0.0, doc="The share of M that is kept.")
    epsilon: float = arg(default=1e-5, doc="Added to V under the root.")

    def infer(self, g: Spec, v: Spec, m: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(g, lr, V=v, M=m)
        return g, v, m

    def rule(self, rate: Array, m: Array, v: Array, g: Array) -> Sequence[Array]:
        v = v + (1 - self.decay) * (g * g - v)
        m = self.momentum * m + rate * g / np.sqrt(v + self.epsilon)
        return m, v, m * 1

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return fused(request, lambda g, v, m, rate: self.rule(rate, m, v, g)[::-1])

    def run(self, g: Array, v: Array, m: Array, lr: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, [scalar(lr, g)], (m, v), g)[::-1]
