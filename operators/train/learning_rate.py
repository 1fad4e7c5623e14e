"""Learning rate schedules."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element
from blobflow.proto.errors import DataError, NetError
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INT64, Port
from blobflow.runtime.op.registry import register

ITERATION = Port("iter", INT64, host=True, by_value=False)
Policy: TypeAlias = Literal[
    "fixed", "step", "exp", "inv", "poly", "linearWarmup", "constantWarmup", "hill", "gate", "slope", "pieceWarmup",
    "alter", "cyclical", "cosine", "constantThenLinearWarmup", "compositeCyclical", "compositeCosine",
]  # fmt: skip
# For each policy that divides by a number of iterations, the argument that gives it.
_PERIODS = {
    "step": "stepsize", "poly": "max_iter", "alter": "active_period", "cyclical": "stepsize", "cosine": "period",
    "compositeCyclical": "cyclical_step_size", "compositeCosine": "cosine_period",
}  # fmt: skip


def iteration_in(counter: Array) -> int:
    iteration = int(counter.item())
    if iteration < 0:
        raise DataError(f"iter must be at least 0, not {iteration}")
    return iteration


@register
class LearningRate(Caffe2Operator):
    """The rate for iteration i: base_lr times the policy's factor."""

    inputs = (ITERATION,)
    outputs = (Port("lr", FLOAT32),)
    host_only = True
    ignored = ("sub_policy_num_iters",)  # only the policy "composite" reads it, and asking for that is an error
    gradient = stops
    base_lr: float = arg(doc="The rate at factor 1. It is negative for the updates that add.")
    policy: Policy = arg(
        doc="fixed: 1. step: gamma ** (i // stepsize). exp: gamma ** i. inv: (1 + gamma * i) ** -power. "
        "poly: (1 - i / max_iter) ** power. linearWarmup and constantWarmup: 1 from num_iter on. hill: linearWarmup, "
        "then inv. gate, slope, pieceWarmup, alter, cyclical, cosine and constantThenLinearWarmup: see the arguments. "
        "compositeCyclical and compositeCosine: constantThenLinearWarmup, then cyclical or cosine."
    )
    gamma: float = arg(default=0.0, doc="The decay of step, exp and inv.")
    power: float = arg(default=0.0, doc="The exponent of inv and poly.")
    stepsize: int = arg(default=0, doc="The iterations between the decays of step, or in half a cycle.")
    max_iter: int = arg(default=-1, doc="The iteration at which poly reaches 0.")
    num_iter: int = arg(default=0, doc="The length of a warm-up, or where gate switches.")
    start_multiplier: float = arg(default=0.0, doc="The factor from which linearWarmup rises to 1.")
    multiplier: float = arg(default=0.5, doc="The factor during constantWarmup.")
    end_multiplier: float = arg(default=0.0, doc="The least factor of hill after its warm-up.")
    multiplier_1: float | None = arg(default=None, doc="The first factor of gate (by default 1) and slope (0).")
    multiplier_2: float | None = arg(default=None, doc="Their last factor, with the same defaults.")
    num_iter_1: int = arg(default=0, doc="Where slope starts to fall.")
    num_iter_2: int = arg(default=0, doc="Where slope reaches multiplier_2.")
    m1: float = arg(default=0.5, doc="The factor of pieceWarmup before n1.")
    m2: float = arg(default=0.5, doc="Its factor from then until n2.")
    m3: float = arg(default=0.5, doc="Its factor afterwards.")
    n1: int = arg(default=0, doc="The end of pieceWarmup's first piece.")
    n2: int = arg(default=0, doc="The end of its second piece.")
    active_period: int = arg(default=-1, doc="The iterations for which alter gives 1.")
    inactive_period: int = arg(default=-1, doc="The iterations for which it gives 0.")
    active_first: bool = arg(default=True, doc="Start alter with 1.")
    max_lr: float | None = arg(default=None, doc="The top rate of cyclical (0.005), or the top factor of cosine (0.5).")
    decay: float = arg(default=1.0, doc="Multiplies the rise of cyclical after each cycle.")
    min_lr: float = arg(default=0.1, doc="The factor to which cosine falls.")
    period: int = arg(default=50, doc="The iterations before cosine first restarts.")
    t_mult: float = arg(default=1.0, doc="Multiplies that period at each restart.")
    lr_shrink: float = arg(default=0.99, doc="Multiplies cosine's factor at each restart.")
    start_warmup_multiplier: float = arg(default=0.1, doc="The first factor of constantThenLinearWarmup.")
    constant_warmup_num_iter: int = arg(default=10**7, doc="The iterations for which it holds.")
    linear_warmup_num_iter: int = arg(default=10**7, doc="The iterations over which it then rises to 1.")
    cyclical_max_lr: float = arg(default=0.05, doc="max_lr for compositeCyclical.")
    cyclical_step_size: int = arg(default=10**6, doc="stepsize for compositeCyclical.")
    cyclical_decay: float = arg(default=1.0, doc="decay for compositeCyclical.")
    cosine_max_lr: float = arg(default=0.5, doc="max_lr for compositeCosine.")
    cosine_min_lr: float = arg(default=0.1, doc="min_lr for compositeCosine.")
    cosine_period: int = arg(default=50, doc="period for compositeCosine.")
    cosine_t_mult: float = arg(default=1.0, doc="t_mult for compositeCosine.")
    cosine_lr_shrink: float = arg(default=0.99, doc="lr_shrink for compositeCosine.")

    def check(self) -> None:
        needed = _PERIODS.get(self.policy)
        if needed and getattr(self, needed) < 1:
            raise NetError(f'policy "{self.policy}" needs a {needed} of at least 1')
        if self.policy == "alter" and self.inactive_period < 0:
            raise NetError('policy "alter" needs an inactive_period')
        if self.policy == "slope" and self.num_iter_2 <= self.num_iter_1:
            raise NetError('policy "slope" needs a num_iter_2 above num_iter_1')

    def infer(self, iteration: Spec) -> Spec:
        check_one_element(iteration, "iter")
        return Spec(())

    def run(self, iteration: Array) -> Any:
        i = iteration_in(iteration)
        rate = np.float32(self.base_lr * self._factor(i))
        if not math.isfinite(rate):
            raise DataError(f'policy "{self.policy}" gives the rate {rate} at iteration {i}')
        last = vars(self).get("_last")  # returning the same array again saves a GPU an upload
        if last is None or last.tobytes() != rate.tobytes():
            last = vars(self)["_last"] = freeze(np.array(rate))
        return last

    def _factor(self, i: int) -> Any:
        gamma = np.float64(self.gamma)  # unlike a Python float, it overflows to infinity and never turns complex
        match self.policy:
            case "step":
                return gamma ** (i // self.stepsize)
            case "exp":
                return gamma**i
            case "inv":
                return (1 + gamma * i) ** -self.power
            case "poly":
                return np.float64(1 - i / self.max_iter) ** self.power
            case "linearWarmup" | "hill" if i < self.num_iter:
                return _rising(self.start_multiplier, i, self.num_iter)
            case "constantWarmup" if i < self.num_iter:
                return self.multiplier
            case "hill":
                return max((1 + gamma * (i - self.num_iter)) ** -self.power, self.end_multiplier)
            case "gate":
                factor = self.multiplier_1 if i < self.num_iter else self.multiplier_2
                return 1.0 if factor is None else factor
            case "slope":
                first, last = self.multiplier_1 or 0.0, self.multiplier_2 or 0.0
                share = (i - self.num_iter_1) / (self.num_iter_2 - self.num_iter_1)
                return first if share < 0 else max(last, first + share * (last - first))
            case "pieceWarmup":
                return self.m1 if i < self.n1 else self.m2 if i < self.n2 else self.m3
            case "alter":
                at = i % (self.active_period + self.inactive_period)
                return float(at < self.active_period if self.active_first else at >= self.inactive_period)
            case "cyclical":
                return self._cyclical(i, 0.005 if self.max_lr is None else self.max_lr, self.stepsize, self.decay)
            case "cosine":
                top = 0.5 if self.max_lr is None else self.max_lr
                return _cosine(i, self.min_lr, top, self.period, self.t_mult, self.lr_shrink)
            case "constantThenLinearWarmup" | "compositeCyclical" | "compositeCosine":
                return self._after_warm_up(i - self.constant_warmup_num_iter - self.linear_warmup_num_iter)
        return 1.0

    def _after_warm_up(self, i: int) -> Any:
        """`i` counts from the end of the warm-up, and so is negative during it."""
        if i < 0:
            risen, length = i + self.linear_warmup_num_iter, self.linear_warmup_num_iter
            return self.start_warmup_multiplier if risen < 0 else _rising(self.start_warmup_multiplier, risen, length)
        if self.policy == "compositeCyclical":
            return self._cyclical(i, self.cyclical_max_lr, self.cyclical_step_size, self.cyclical_decay)
        if self.policy == "compositeCosine":
            bounds = self.cosine_min_lr, self.cosine_max_lr
            return _cosine(i, *bounds, self.cosine_period, self.cosine_t_mult, self.cosine_lr_shrink)
        return 1.0

    def _cyclical(self, i: int, top: float, half: int, decay: float) -> Any:
        cycle, at = divmod(i, 2 * half)
        return 1 + (abs(np.float64(top) / self.base_lr) - 1) * (1 - abs(at / half - 1)) * np.float64(decay) ** cycle


def _rising(start: float, i: int, length: int) -> float:
    return start + (1 - start) * i / length


def _cosine(i: int, low: float, high: float, period: int, growth: float, shrink: float) -> Any:
    """Cosine annealing with warm restarts."""
    restarts: Any = i // period
    share: Any = i % period / period
    if growth != 1:
        restarts = np.floor(np.log(1 - i / period * (1 - growth)) / np.log(growth))
        share = (i / period - (1 - growth**restarts) / (1 - growth)) / growth**restarts
    return np.float64(shrink) ** restarts * (low + (high - low) * (1 + np.cos(np.pi * share)) / 2)
