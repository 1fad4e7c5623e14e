"""Adam and its variants."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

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
    V,
    check_row_state,
    fused,
    scalar,
)
from blobflow.proto.errors import NetError
from blobflow.runtime.devices import CPU
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Part, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class AdamRule(Optimizer):
    outputs: ClassVar[tuple[Port, ...]] = (NEW_P, M, V, Port("step", like="P", optional=True))
    # The defaults are rounded to float32 like any given value, since 1 - beta2 magnifies the difference.
    beta1: float = arg(default=float(np.float32(0.9)), ge=0, doc="The share of M that is kept.")
    beta2: float = arg(default=float(np.float32(0.999)), ge=0, doc="The share of V that is kept.")
    epsilon: float = arg(default=1e-5, doc="Added to the root of V.")

    def check(self) -> None:
        if max(self.beta1, self.beta2) >= 1:
            raise NetError(f"beta1 and beta2 must be below 1, not {max(self.beta1, self.beta2)}")

    def correction(self, iteration: Array, rectified: bool = False) -> tuple[float, bool]:
        """Returns the bias correction that multiplies M, and whether the step is divided by the root of V."""
        t = iteration_in(iteration) + 1
        correction, adaptive = 1 / (1 - self.beta1**t), True
        if rectified:
            limit = 2 / (1 - self.beta2) - 1
            rho = limit - 2 * t * self.beta2**t / (1 - self.beta2**t)
            adaptive = rho >= 5
            if adaptive:
                correction *= math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        if adaptive:
            correction *= math.sqrt(1 - self.beta2**t)
        return correction, adaptive

    def rule(self, rate: Array, correction: Any, p: Array, m: Array, v: Array, g: Array) -> Sequence[Array]:
        m, v = self._moments(m, v, g)
        step = correction * m / (np.sqrt(v) + self.epsilon)
        return p + rate * step, m, v, step

    def early_rule(self, rate: Array, correction: Any, p: Array, m: Array, v: Array, g: Array) -> Sequence[Array]:
        """Rectified Adam's first steps, which do without V."""
        m, v = self._moments(m, v, g)
        step = correction * m
        return p + rate * step, m, v, step

    def _moments(self, m: Array, v: Array, g: Array) -> tuple[Array, Array]:
        return self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * self.squares(g)

    def squares(self, g: Array) -> Any:
        return g * g

    def corrected_parts(self, kind: type["AdamRule"]) -> Sequence[Part]:
        """Splits off the bias correction, which needs the iteration, the last input, on the host."""
        arguments: dict[str, Any] = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        count = len(self.inputs)
        return (
            Part(AdamCorrection(**arguments), [count - 1], ["correction"]),
            Part(kind(**arguments), [*range(count - 1), "correction"], range(count, count + len(self.site.outputs))),
        )


@register
class Adam(AdamRule):
    """P += lr * step, where step = sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * M / (sqrt(V) + epsilon), t = iter + 1.

    M and V are first updated as the running means of G and G ** 2. The rate is negative.
    """

    inputs = (P, M, V, G, LR, ITERATION)

    def infer(self, p: Spec, m: Spec, v: Spec, g: Spec, lr: Spec, iteration: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m, V=v, G=g)
        check_one_element(iteration, "iter")
        return p, m, v, g

    def run(self, p: Array, m: Array, v: Array, g: Array, lr: Array, iteration: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, (scalar(lr, p), self.correction(iteration)[0]), (p, m, v), g)

    def parts(self, *inputs: Spec) -> Sequence[Part]:
        return self.corrected_parts(CorrectedAdam)


class AdamCorrection(AdamRule):
    """The part of Adam that computes the bias correction from the iteration, on the host."""

    inputs = (ITERATION,)
    outputs = (Port("correction", (np.dtype(np.float64),)),)

    def infer(self, iteration: Spec) -> Spec:
        return Spec(())

    def run(self, iteration: Array) -> Any:
        return self.xp.asarray(self.correction(iteration)[0], np.float64)


class CorrectedAdam(AdamRule):
    """The part of Adam that updates the tensors. It is the same at every iteration, so a CUDA graph can replay it."""

    inputs = (P, M, V, G, LR, *AdamCorrection.outputs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs[:4]

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return fused(request, lambda p, m, v, g, rate, correction: self.rule(rate, correction, p, m, v, g))

    def run(self, p: Array, m: Array, v: Array, g: Array, lr: Array, correction: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, (scalar(lr, p), scalar(correction, p)), (p, m, v), g)


@register
class SparseAdam(AdamRule):
    """Adam on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (TABLE, M, V, INDEX, G, LR, ITERATION)
    enableRAdam: bool = arg(default=False, doc="Rectified Adam, which does without V while it has seen few steps.")

    def infer(self, p: Spec, m: Spec, v: Spec, indices: Spec, g: Spec, lr: Spec, iteration: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m, V=v)
        check_rows("G", g, indices, p)
        check_one_element(iteration, "iter")
        return p, m, v, g

    def run(
        self, p: Array, m: Array, v: Array, indices: Array, g: Array, lr: Array, iteration: Array
    ) -> tuple[Array, ...]:
        correction, adaptive = self.correction(iteration, self.enableRAdam)
        return self.sparse(
            self.rule if adaptive else self.early_rule, (scalar(lr, p), correction), (p, m, v), indices, g
        )

    def parts(self, *inputs: Spec) -> Sequence[Part] | None:
        is_usual = self.site.device is CPU and not self.enableRAdam and len(self.site.outputs) == 3
        return self.corrected_parts(CorrectedSparseAdam) if is_usual else None


class CorrectedSparseAdam(AdamRule):
    """The part of SparseAdam that updates the rows, and so can be part of a native launch."""

    inputs, outputs = (*SparseAdam.inputs[:-1], *AdamCorrection.outputs), (NEW_P, M, V)

    def infer(self, p: Spec, m: Spec, v: Spec, indices: Spec, g: Spec, *scalars: Spec) -> tuple[Spec, ...]:
        return p, m, v

    def run(self, p: Array, m: Array, v: Array, indices: Array, g: Array, *scalars: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [scalar(number, p) for number in scalars], (p, m, v), indices, g)


@register
class RowWiseSparseAdam(AdamRule):
    """SparseAdam where V has one number for each row of P, which follows the mean of that row of G ** 2."""

    inputs = SparseAdam.inputs
    is_elementwise = False

    def infer(self, p: Spec, m: Spec, v: Spec, indices: Spec, g: Spec, lr: Spec, iteration: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m)
        check_row_state("V", v, p)
        check_rows("G", g, indices, p)
        check_one_element(iteration, "iter")
        return p, m, v, g

    def squares(self, g: Array) -> Any:
        return summed(g * g, (1,), keepdims=True, mean=True)

    def run(
        self, p: Array, m: Array, v: Array, indices: Array, g: Array, lr: Array, iteration: Array
    ) -> tuple[Array, ...]:
        return self.sparse(self.rule, (scalar(lr, p), self.correction(iteration)[0]), (p, m, v), indices, g)


@register
class DecayAdagrad(AdamRule):
    """P += lr * (M / (1 - beta1 ** t) / (sqrt(V) + epsilon) + weight_decay * P), with t = iter + 1.

    M is first updated as in Adam, and V as the sum of G ** 2. The rate is negative.
    """

    inputs, outputs = Adam.inputs, Adam.outputs[:3]
    weight_decay: float = arg(default=0.0, doc="The multiple of P that is added to the step.")
    bias_correction_first: bool = arg(default=True, doc="Divide M by 1 - beta1 ** t.")
    infer = Adam.infer

    def decaying_rule(self, rate: Array, bias: float, p: Array, m: Array, v: Array, g: Array) -> Sequence[Array]:
        m, v = self.beta1 * m + (1 - self.beta1) * g, v + g * g
        return p + rate * (m / bias / (np.sqrt(v) + self.epsilon) + self.weight_decay * p), m, v

    def run(self, p: Array, m: Array, v: Array, g: Array, lr: Array, iteration: Array) -> tuple[Array, ...]:
        bias = 1 - self.beta1 ** (iteration_in(iteration) + 1) if self.bias_correction_first else 1.0
        return self.dense(self.decaying_rule, (scalar(lr, p), bias), (p, m, v), g)
