"""Optimizers that adapt one rate for a whole tensor, from the norms of its gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import check_one_element
from blobflow.operators.common.summing import summed
from blobflow.operators.sparse.scatter import check_rows
from blobflow.operators.train.learning_rate import ITERATION, iteration_in
from blobflow.operators.train.optimizers.base import (
    INDEX,
    LR,
    NEW_P,
    TABLE,
    G,
    M,
    Optimizer,
    P,
    scalar,
)
from blobflow.proto.errors import DataError, ShapeError, counted
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register

_B, _S = Port("B", like="P"), Port("S", like="P")


class WngradRule(Optimizer):
    epsilon: float = arg(default=1e-5, doc="Added to B.")

    def rule(self, rate: Array, p: Array, g: Array) -> Sequence[Array]:
        step = rate * g
        return p + step, step


@register
class Wngrad(WngradRule):
    """P += lr / (B + epsilon) * G, and then the number B grows by sum(G ** 2) / (B + epsilon). The rate is negative."""

    inputs = (P, _B, G, LR)
    outputs = (NEW_P, _B, Port("effective_lr", like="P", optional=True), Port("update", like="P", optional=True))

    def infer(self, p: Spec, b: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, G=g)
        check_one_element(b, "B")
        return p, b, b, g

    def run(self, p: Array, b: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        rate = scalar(lr, p) / (b + self.epsilon)
        new, step = self.rule(scalar(rate, p), p, g.reshape(p.shape))
        return new, b + summed(g * g) / (b + self.epsilon), rate, step.reshape(g.shape)


@register
class SparseWngrad(WngradRule):
    """Wngrad on the rows at the indices, with a row of G for each. As in Caffe2, B grows without epsilon here."""

    inputs, outputs = (TABLE, _B, INDEX, G, LR), (NEW_P, _B)

    def infer(self, p: Spec, b: Spec, indices: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr)
        check_one_element(b, "B")
        check_rows("G", g, indices, p)
        return p, b

    def run(self, p: Array, b: Array, indices: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        (new,) = self.sparse(self.rule, [scalar(lr, p) / (scalar(b, p) + self.epsilon)], [p], indices, g, extras=0)
        return new, b + summed(g * g) / b if indices.size else b.copy()


class StormRule(Optimizer):
    outputs = (NEW_P, M, _S)
    momentum: float = arg(default=10.0, doc="M moves toward G by this multiple of the adapted rate's square.")
    beta: float = arg(default=0.1, doc="Added to S.")

    def adapted(self, lr: Array, s: Array, g: Array) -> tuple[Array, Array]:
        """Returns the adapted rate and the new S."""
        s = s + summed(g * g)
        return scalar(lr, g) * np.exp(np.log(scalar(s, g) + self.beta) / -3), s

    def rule(self, rate: Array, p: Array, m: Array, g: Array) -> Sequence[Array]:
        m = g + (1 - self.momentum * rate * rate) * (m - g)
        return p + rate * m, m


@register
class Storm(StormRule):
    """Stochastic recursive momentum: P += lr / cbrt(beta + S) * M, where S sums all G ** 2. The rate is negative."""

    inputs = (P, M, _S, G, LR)

    def infer(self, p: Spec, m: Spec, s: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m, G=g)
        check_one_element(s, "S")
        return p, m, s

    def run(self, p: Array, m: Array, s: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        rate, s = self.adapted(lr, s, g)
        return *self.dense(self.rule, [rate], (p, m), g), s


@register
class SparseStorm(StormRule):
    """Storm on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (TABLE, M, _S, G, INDEX, LR)

    def infer(self, p: Spec, m: Spec, s: Spec, g: Spec, indices: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m)
        check_one_element(s, "S")
        check_rows("G", g, indices, p)
        return p, m, s

    def run(self, p: Array, m: Array, s: Array, g: Array, indices: Array, lr: Array) -> tuple[Array, ...]:
        rate, s = self.adapted(lr, s, g)
        return *self.sparse(self.rule, [rate], (p, m), indices, g, extras=0), s


@register
class YellowFin(Optimizer):
    """Momentum SGD that tunes its own rate and momentum, from the curvature, the variance and the distance left.

    `averages` holds the running means of |G|, |G| ** 2, the least and greatest of `window`, and the distance.
    """

    outputs = (NEW_P, M, *(Port(name, like="P") for name in ("lr", "mu", "window", "mean", "mean_square", "averages")))
    inputs = (P, *outputs[1:], G, ITERATION)
    curv_win_width: int = arg(default=20, ge=1, doc="The number of steps whose log |G| ** 2 the window holds.")
    nesterov: bool = arg(default=False, doc="Use Nesterov's momentum.")
    zero_debias: bool = arg(default=True, doc="Correct the running means for their start at 0.")
    epsilon: float = arg(default=1e-6, doc="The least value of a norm or a variance.")
    beta: float = arg(default=0.999, ge=0, le=1, doc="The share of each running mean that is kept.")

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        p, m, lr, mu, window, mean, square, averages, g, iteration = inputs
        self.check_inputs(p, lr, M=m, mean=mean, mean_square=square, G=g)
        for name, spec, count in (
            ("mu", mu, 1),
            ("iter", iteration, 1),
            ("window", window, self.curv_win_width),
            ("averages", averages, 5),
        ):
            if conflict(product(spec.shape), count):
                raise ShapeError(f"{name} has shape {show(spec.shape)}, but must hold {counted(count, 'element')}")
        return inputs[:8]

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        p, m, lr, mu, window, mean, square, averages, g = (x.reshape(-1) for x in inputs[:-1])
        if not (t := iteration_in(inputs[-1])):
            raise DataError("iter must be at least 1", "count the step before the update")
        new_m = mu * m + lr * g
        p = p - ((1 + mu) * new_m - mu * m if self.nesterov else new_m)

        debias = 1 / (1 - np.asarray(self.beta, p.dtype) ** t).item() if self.zero_debias and self.beta < 1 else 1.0
        norm2 = np.maximum((g * g).sum(keepdims=True), self.epsilon)
        window = np.where(self.xp.arange(len(window)) == (t - 1) % len(window), np.log(norm2), window)
        seen = [np.sqrt(norm2), norm2, window[:t].min(keepdims=True), window[:t].max(keepdims=True)]
        mean, first = self._moved(mean, g), self._moved(averages[:4], self.xp.concatenate(seen))
        distance = self._moved(averages[4:], first[:1] / first[1:2])
        if t > 1:
            least, most = (np.maximum(np.exp(debias * first[i : i + 1]), self.epsilon) for i in (2, 3))
            variance = np.maximum(debias * first[1:2] - ((debias * mean) ** 2).sum(), self.epsilon)
            best = _best_momentum(np.sqrt(most / least), (debias * distance * least) ** 2 / (2 * variance))
            mu, lr = self._moved(mu, best), self._moved(lr, (1 - np.sqrt(best)) ** 2 / least)
        results = (
            p,
            new_m,
            lr * 1,
            mu * 1,
            window,
            mean,
            self._moved(square, g * g),
            self.xp.concatenate([first, distance]),
        )
        return tuple(result.reshape(x.shape) for result, x in zip(results, inputs, strict=False))

    def _moved(self, average: Array, value: Array) -> Any:
        return self.beta * average + (1 - self.beta) * value


def _best_momentum(ratio: Array, p: Array) -> Any:
    """The square of the real root of p x = (1 - x) ** 3, or the least momentum that the curvatures' ratio needs."""
    w = -(((np.sqrt(p * p + 4 / 27 * p * p * p) + p) / 2) ** (1 / 3))
    return np.maximum((w - p / 3 / w + 1) ** 2, ((ratio - 1) / (ratio + 1)) ** 2)
