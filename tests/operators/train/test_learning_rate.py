import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def rate(iteration, expected=None, raises=None, **arguments):
    operator = op("LearningRate", "i", "lr", base_lr=-2.0, **arguments)
    return Case(operator, [np.array(iteration, ndmin=1)], lambda _: expected, raises)


CASES = {
    "fixed": rate(7, -2, policy="fixed"),
    "step": rate(8, -0.5, policy="step", stepsize=3, gamma=0.5),
    "exp": rate(3, -0.25, policy="exp", gamma=0.5),
    "inv": rate(6, -1, policy="inv", gamma=0.5, power=0.5),
    "poly": rate(5, -0.5, policy="poly", max_iter=10, power=2.0),
    "linear warm-up": rate(2, -1.5, policy="linearWarmup", start_multiplier=0.5, num_iter=4),
    "after a linear warm-up": rate(9, -2, policy="linearWarmup", start_multiplier=0.5, num_iter=4),
    "constant warm-up": rate(3, -1, policy="constantWarmup", num_iter=4),
    "after a constant warm-up": rate(4, -2, policy="constantWarmup", num_iter=4),
    "poly past its end": rate(11, raises="gives the rate nan at iteration 11", policy="poly", max_iter=10, power=0.5),
    "exp overflows": rate(10**6, raises="gives the rate -inf", policy="exp", gamma=2.0),
    "step without a size": rate(0, raises="needs a stepsize", policy="step", gamma=0.5),
    "misspelt policy": rate(0, raises='did you mean "fixed"', policy="fixd"),
    "two counters": rate([1, 2], raises="iter has shape .* must hold one element", policy="fixed"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_learning_rate(case, device):
    check(case, device)
