"""Learning rate schedules."""

from typing import Any, Literal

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
    # Only Caffe2's other policies read these, and asking for one of those is an error.
    ignored = (
        "active_first", "active_period", "constant_warmup_num_iter", "cosine_lr_shrink", "cosine_max_lr",
        "cosine_min_lr", "cosine_period", "cosine_t_mult", "cyclical_decay", "cyclical_max_lr", "cyclical_step_size",
        "decay", "end_multiplier", "inactive_period", "linear_warmup_num_iter", "lr_shrink", "m1", "m2", "m3",
        "max_lr", "min_lr", "multiplier_1", "multiplier_2", "n1", "n2", "num_iter_1", "num_iter_2", "period",
        "start_warmup_multiplier", "sub_policy_num_iters", "t_mult",
    )  # fmt: skip
    gradient = stops
    base_lr: float = arg(doc="The rate at factor 1. It is negative for the updates that add.")
    policy: Literal["fixed", "step", "exp", "inv", "poly", "linearWarmup", "constantWarmup"] = arg(
        doc="fixed: 1. step: gamma ** (i // stepsize). exp: gamma ** i. inv: (1 + gamma * i) ** -power. "
        "poly: (1 - i / max_iter) ** power. linearWarmup and constantWarmup: 1 from num_iter on."
    )
    gamma: float = arg(default=0.0, doc="The decay of step, exp and inv.")
    power: float = arg(default=0.0, doc="The exponent of inv and poly.")
    stepsize: int = arg(default=0, doc="The iterations between the decays of step.")
    max_iter: int = arg(default=-1, doc="The iteration at which poly reaches 0.")
    num_iter: int = arg(default=0, doc="The length of a warm-up.")
    start_multiplier: float = arg(default=0.0, doc="The factor from which linearWarmup rises to 1.")
    multiplier: float = arg(default=0.5, doc="The factor during constantWarmup.")

    def check(self) -> None:
        needed = {"step": "stepsize", "poly": "max_iter"}.get(self.policy)
        if needed and getattr(self, needed) < 1:
            raise NetError(f'policy "{self.policy}" needs a {needed} of at least 1')

    def infer(self, iteration: Spec) -> Spec:
        check_one_element(iteration, "iter")
        return Spec(())

    def run(self, iteration: Array) -> Any:
        i = iteration_in(iteration)
        rate = np.float32(self.base_lr * self._factor(i))
        if not np.isfinite(rate):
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
            case "linearWarmup" if i < self.num_iter:
                return self.start_multiplier + (1 - self.start_multiplier) * i / self.num_iter
            case "constantWarmup" if i < self.num_iter:
                return self.multiplier
        return 1.0
