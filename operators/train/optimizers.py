"""Optimizers. They return new tensors, and a net updates a parameter by giving the output the input's name."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element, elements
from blobflow.operators.common.arrays import check_range
from blobflow.operators.sparse.scatter import check_rows
from blobflow.operators.sparse.tables import next_version
from blobflow.operators.train.learning_rate import ITERATION, iteration_in
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.compile.rewrites.elementwise import FusedElementwise
from blobflow.runtime.devices import CPU, Device, move
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.formula import Formula, Tracer
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, Part, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_WIDE_FLOATS = tuple(dtype for dtype in FLOATS if dtype != np.float16)  # in float16, epsilon and G ** 2 underflow
_WORTH_COMPILING = 1 << 14  # elements of a sparse update
_ROUND_ELEMENTS = 64  # the cost of an index in elements, since NumPy needs a pass for each repeat of one
_P, _TABLE = Port("P", _WIDE_FLOATS), Port("P", _WIDE_FLOATS, rank=1, or_more=True)
_G, _M, _V, _H = (Port(name, like="P") for name in "GMVH")
_NEW_P = Port("P", like="P")
_LR = Port("lr", FLOATS)
_INDICES = Port("indices", INDICES, host=True, by_value=False)

# An update rule takes some scalars, such as the rate, and then the state tensors and the gradient, all of one shape. It
# returns the new state, and then any further outputs.
Rule = Callable[..., Sequence[Array]]


class Optimizer(Caffe2Operator):
    """Applies an update rule to whole tensors or to some of their rows. As in Caffe2, only their sizes must agree."""

    allocates = True
    gradient = refuses("it updates parameters")

    def check_inputs(self, p: Spec, lr: Spec, **others: Spec) -> None:
        check_one_element(lr, "lr")
        for name, other in others.items():
            if conflict(product(other.shape), product(p.shape)):
                raise ShapeError(f"P has shape {show(p.shape)}, but {name} has {show(other.shape)}")

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        """Counts one operation for each element of G, which in a sparse update is far smaller than P."""
        return Cost(others=size_of(inputs[[port.name for port in self.inputs].index("G")]))

    def dense(self, rule: Rule, scalars: Sequence[Any], state: Sequence[Array], g: Array) -> tuple[Array, ...]:
        # For a small tensor, reshaping is half the time.
        if g.ndim and state[0].shape == state[1].shape == state[-1].shape == g.shape:
            return tuple(rule(*scalars, *state, g))
        results = rule(*scalars, *(array.reshape(-1) for array in (*state, g)))
        return tuple(result.reshape(like.shape) for result, like in zip(results, (*state, g, g), strict=False))

    def sparse(
        self, rule: Rule, scalars: Sequence[Any], state: Sequence[Array], indices: Array, g: Array
    ) -> tuple[Array, ...]:
        indices = indices.astype(np.int64)  # a copy, so that no other thread can change the indices after the check
        check_range(indices, 0, state[0].shape[0], "index")
        extras = len(self.site.outputs[len(state) :])
        return tuple(updated_rows(self.site.device, rule, state, indices, g, scalars, extras))


@primitive
def updated_rows(
    device: Device, rule: Rule, state: Sequence[Array], indices: Array, g: Array, scalars: Sequence[Any], extras: int
) -> Sequence[Array]:
    """Applies the rule to the rows at `indices`, and returns the new state and `extras` further outputs.

    Repeats of an index apply one after another. Without a compiled kernel this takes several rounds, of which round r
    updates the r-th occurrence of every index.
    """
    count, width = len(state[0]), math.prod(state[0].shape[1:])
    # State with another first dimension than P is copied whole, since `next_version` tracks changes by row.
    versions = [next_version(x, indices) if x.shape[:1] == (count,) else (x.copy(),) * 2 for x in state]
    tables = [written.reshape(count, width) for _, written in versions]
    indices, rows = indices.reshape(-1), g.reshape(indices.size, width)
    further = [device.xp.empty(rows.shape, g.dtype) for _ in range(extras)]
    if device is CPU and rows.size and rows.size + _ROUND_ELEMENTS * len(rows) >= _WORTH_COMPILING:
        from blobflow.operators.train.sparse_update_kernels import update_rows

        update_rows(rule, scalars, tables, indices, rows, further)
    elif rows.size:
        order = indices.argsort(kind="stable")
        ordered = indices[order]
        rounds = np.arange(len(order)) - ordered.searchsorted(ordered)
        order = order[rounds.argsort(kind="stable")]
        positions, targets = move(order, device), move(indices[order], device)
        for start, stop in itertools.pairwise(itertools.accumulate(np.bincount(rounds).tolist(), initial=0)):
            here, there = positions[start:stop], targets[start:stop]
            results = rule(*scalars, *(table.take(there, axis=0) for table in tables), rows.take(here, axis=0))
            for table, result in zip(tables, results, strict=False):
                table[there] = result
            for extra, result in zip(further, results[len(tables) :], strict=False):
                extra[here] = result
    return *(value for value, _ in versions), *(extra.reshape(g.shape) for extra in further)


def _rate(lr: Array, p: Array) -> Array:
    return lr.reshape(()).astype(p.dtype, copy=False)


def _fused(request: KernelRequest, expression: Rule) -> Kernel | None:
    """Returns a GPU kernel that fuses the rule into one pass with bit-identical results, or None if not worth it."""
    first, size = request.inputs[0], elements(request.inputs[0])
    if not request.hot:
        return None
    tracer = Tracer(first.dtype)
    others = [tracer.operand((i, (1, elements(x))), x.dtype) for i, x in list(enumerate(request.inputs))[1:]]
    results: Any = expression(tracer.input, *(term.astype(first.dtype) for term in others))
    by_column = tuple(isinstance(item, tuple) and item[1][1] > 1 for item in tracer.operands)
    formula = Formula(tuple(tracer.steps), by_column, tuple(term.step for term in results[: len(request.outputs)]))
    return FusedElementwise(formula, tracer.operands, size, request.device)


@register
class MomentumSGDUpdate(Optimizer):
    """M = momentum * M + lr * G, and P -= step, where the step is the new M and replaces G. The rate is positive."""

    inputs = (Port("G", _WIDE_FLOATS), Port("M", like="G"), _LR, Port("P", like="G"))
    outputs = tuple(Port(name, like="G") for name in "GMP")
    momentum: float = arg(default=0.0, doc="The share of M that is kept.")
    nesterov: bool = arg(default=False, doc="The step is (1 + momentum) * new M - momentum * old M.")

    def infer(self, g: Spec, m: Spec, lr: Spec, p: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, G=g, M=m)
        return g, m, p

    def expression(self, g: Array, m: Array, rate: Array, p: Array) -> Sequence[Array]:
        kept = self.momentum * m
        m = rate * g + kept
        # * 1 copies, so that the step and M do not share memory
        step = (1 + self.momentum) * m - kept if self.nesterov else m * 1
        return step, m, p - step

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return _fused(request, self.expression)

    def run(self, g: Array, m: Array, lr: Array, p: Array) -> tuple[Array, ...]:
        return self.dense(lambda rate, p, m, g: self.expression(g, m, rate, p)[::-1], [_rate(lr, p)], (p, m), g)[::-1]


class AdamRule(Optimizer):
    outputs: ClassVar[tuple[Port, ...]] = (_NEW_P, _M, _V, Port("step", like="P", optional=True))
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
        return self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * (g * g)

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

    inputs = (_P, _M, _V, _G, _LR, ITERATION)

    def infer(self, p: Spec, m: Spec, v: Spec, g: Spec, lr: Spec, iteration: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, M=m, V=v, G=g)
        check_one_element(iteration, "iter")
        return p, m, v, g

    def run(self, p: Array, m: Array, v: Array, g: Array, lr: Array, iteration: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, (_rate(lr, p), self.correction(iteration)[0]), (p, m, v), g)

    def parts(self, *inputs: Spec) -> Sequence[Part]:
        return self.corrected_parts(CorrectedAdam)


class AdamCorrection(AdamRule):
    """The part of Adam that computes the bias correction from the iteration, on the host."""

    inputs = (ITERATION,)
    outputs = (Port("correction", (np.dtype(np.float64),)),)

    def infer(self, iteration: Spec) -> Spec:
        return Spec(())

    def run(self, iteration: Array) -> Any:
        return self.xp.full((), self.correction(iteration)[0], np.float64)


class CorrectedAdam(AdamRule):
    """The part of Adam that updates the tensors. It is the same at every iteration, so a CUDA graph can replay it."""

    inputs = (_P, _M, _V, _G, _LR, *AdamCorrection.outputs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs[:4]

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return _fused(request, lambda p, m, v, g, rate, correction: self.rule(rate, correction, p, m, v, g))

    def run(self, p: Array, m: Array, v: Array, g: Array, lr: Array, correction: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, (_rate(lr, p), _rate(correction, p)), (p, m, v), g)


@register
class SparseAdam(AdamRule):
    """Adam on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (_TABLE, _M, _V, _INDICES, _G, _LR, ITERATION)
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
            self.rule if adaptive else self.early_rule, (_rate(lr, p), correction), (p, m, v), indices, g
        )

    def parts(self, *inputs: Spec) -> Sequence[Part] | None:
        is_usual = self.site.device is CPU and not self.enableRAdam and len(self.site.outputs) == 3
        return self.corrected_parts(CorrectedSparseAdam) if is_usual else None


class CorrectedSparseAdam(AdamRule):
    """The part of SparseAdam that updates the rows, and so can be part of a native launch."""

    inputs, outputs = (*SparseAdam.inputs[:-1], *AdamCorrection.outputs), (_NEW_P, _M, _V)

    def infer(self, p: Spec, m: Spec, v: Spec, indices: Spec, g: Spec, *scalars: Spec) -> tuple[Spec, ...]:
        return p, m, v

    def run(self, p: Array, m: Array, v: Array, indices: Array, g: Array, *scalars: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [_rate(scalar, p) for scalar in scalars], (p, m, v), indices, g)


class AdagradRule(Optimizer):
    epsilon: float = arg(default=1e-5, doc="Added to the root of H.")
    decay: float = arg(default=1.0, doc="The share of H that is kept.")
    weight_decay: float = arg(default=0.0, doc="This multiple of P is first added to G.")

    def rule(self, rate: Array, p: Array, h: Array, g: Array) -> Sequence[Array]:
        if self.weight_decay:
            g = g + self.weight_decay * p
        h = g * g + (h if self.decay == 1 else self.decay * h)
        rates = rate / (np.sqrt(h) + self.epsilon)
        step = rates * g
        return p + step, h, rates, step


@register
class Adagrad(AdagradRule):
    """H = decay * H + G ** 2, and P += lr / (sqrt(H) + epsilon) * G. The rate is negative."""

    inputs = (_P, _H, _G, _LR)
    outputs = (_NEW_P, _H, Port("effective_lr", like="P", optional=True), Port("update", like="P", optional=True))

    def infer(self, p: Spec, h: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h, G=g)
        return p, h, g, g

    def run(self, p: Array, h: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.dense(self.rule, [_rate(lr, p)], (p, h), g)

    def tuned(self, request: KernelRequest) -> Kernel | None:
        return _fused(request, lambda p, h, g, rate: self.rule(rate, p, h, g))


@register
class SparseAdagrad(AdagradRule):
    """Adagrad on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (_TABLE, _H, _INDICES, _G, _LR)
    outputs = (_NEW_P, _H)
    decay: float = arg(default=1.0, ge=1, le=1, doc="Must be 1: rows that no index names could not decay.")

    def infer(self, p: Spec, h: Spec, indices: Spec, g: Spec, lr: Spec) -> tuple[Spec, ...]:
        self.check_inputs(p, lr, H=h)
        check_rows("G", g, indices, p)
        return p, h

    def run(self, p: Array, h: Array, indices: Array, g: Array, lr: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [_rate(lr, p)], (p, h), indices, g)
