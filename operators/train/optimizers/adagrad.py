"""Adagrad and Adadelta."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.common.summing import summed
from blobflow.operators.sparse.scatter import check_rows
from blobflow.operators.train.optimizers.base import (
    INDEX,
    LR,
    NEW_P,
    TABLE,
    G,
    H,
    Optimizer,
    P,
    check_row_state,
    fused,
    scalar,
)
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class AdagradRule(Optimizer):
    epsilon: float = arg(default=1e-5, doc="Added to the root of H.")
    decay: float = arg(default=1.0, doc="The share of H that is kept.")
    weight_decay: float = arg(default=0.0, doc="This multiple of P is first added to G.")

    def rule(self, rate: Array, p: Array, h: Array, g: Array) -> Sequence[Array]:
        if self.weight_decay:
            g = g + self.weight_decay * p
        h = self.squares(g) + (h if self.decay == 1 else self.decay * h)
        rates = rate / (np.sqrt(h) + self.epsilon)
        step = rates * g
        return p + step, h, rates, step

    def squares(self, g: Array) -> Any:
        return g * g


@register
class Adagrad(AdagradRule):
    """H = decay * H + G ** 2, and P += lr / (sqrt(H) + epsilon) * G. The rate is negative."""

    inputs = (P, H, G, LR)
    outputs = (NEW_P, H, Port("effective_lr", like="P", optional=True), Port("update", like="P", optional=True))

    def infer(self, p: Spec, h: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h, G=g)
        return p, h, g, g

    def run(self, p: Array, h: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, [scalar(lr, p)], (p, h), g)

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return fused(request, lambda p, h, g, rate: self.rule(rate, p, h, g))


@register
class SparseAdagrad(AdagradRule):
    """Adagrad on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (TABLE, H, INDEX, G, LR)
    outputs = (NEW_P, H)
    decay: float = arg(default=1.0, ge=1, le=1, doc="Must be 1: rows that no index names could not decay.")

    def infer(self, p: Spec, h: Spec, indices: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h)
        check_rows("G", g, indices, p)
        return p, h

    def run(self, p: Array, h: Array, indices: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [scalar(lr, p)], (p, h), indices, g)


@register
class RowWiseSparseAdagrad(SparseAdagrad):
    """SparseAdagrad where H has one number for each row of P, to which the mean of that row of G ** 2 is added."""

    is_elementwise = False
    counter_halflife: int = arg(
        default=-1, ge=-1, le=-1, doc="Must be -1: weight decay by frequency is not implemented."
    )

    def infer(self, p: Spec, h: Spec, indices: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr)
        check_row_state("H", h, p)
        check_rows("G", g, indices, p)
        return p, h

    def squares(self, g: Array) -> Any:
        return summed(g * g, (1,), keepdims=True, mean=True)


class AdadeltaRule(Optimizer):
    outputs = (NEW_P, H, Port("D", like="P"))
    epsilon: float = arg(default=1e-5, ge=0, doc="Added to H and D under their roots.")
    decay: float = arg(default=0.95, ge=0, le=1, doc="The share of H and D that is kept.")

    def rule(self, rate: Array, p: Array, h: Array, d: Array, g: Array) -> Sequence[Array]:
        h = self.decay * h + (1 - self.decay) * g * g
        step = np.sqrt(d + self.epsilon) / np.sqrt(h + self.epsilon) * g
        return p + rate * step, h, self.decay * d + (1 - self.decay) * step * step


@register
class Adadelta(AdadeltaRule):
    """P += lr * step, where step = sqrt(D + epsilon) / sqrt(H + epsilon) * G. The rate is negative.

    H is the running mean of G ** 2, and D that of the earlier steps' squares.
    """

    inputs = (P, *AdadeltaRule.outputs[1:], G, LR)

    def infer(self, p: Spec, h: Spec, d: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h, D=d, G=g)
        return p, h, d

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return fused(request, lambda p, h, d, g, rate: self.rule(rate, p, h, d, g))

    def run(self, p: Array, h: Array, d: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, [scalar(lr, p)], (p, h, d), g)


@register
class SparseAdadelta(AdadeltaRule):
    """Adadelta on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (TABLE, *AdadeltaRule.outputs[1:], INDEX, G, LR)

    def infer(self, p: Spec, h: Spec, d: Spec, indices: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h, D=d)
        check_rows("G", g, indices, p)
        return p, h, d

    def run(self, p: Array, h: Array, d: Array, indices: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [scalar(lr, p)], (p, h, d), indices, g)
