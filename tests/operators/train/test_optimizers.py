import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def momentum(nesterov):
    def reference(g, m, lr, p):
        m = 0.5 * m + lr * g
        step = lr * g + 0.5 * m if nesterov else m
        return step, m, p - step

    return reference


def adam(p, m, v, g, lr, iteration, rectified=False):
    """As in the papers, with moments corrected for their bias."""
    t = iteration[0] + 1
    m, v = m + 0.5 * (g - m), v + 0.25 * (g**2 - v)
    step = m / (1 - 0.5**t)
    rho = 7 - 2 * t * 0.75**t / (1 - 0.75**t)
    if not rectified or rho >= 5:
        step /= np.sqrt(v / (1 - 0.75**t)) + 0.125 / np.sqrt(1 - 0.75**t)
        step *= np.sqrt((rho - 4) * (rho - 2) * 7 / (3 * 5 * rho)) if rectified else 1
    return p + lr.item() * step, m, v, step


def adagrad(p, h, g, lr, decay=1, weight_decay=0):
    g = g + weight_decay * p
    h = decay * h + g**2
    rates = lr.item() / (h**0.5 + 1e-5)
    return p + rates * g, h, rates, rates * g


def row_by_row(rule, count, **options):
    def reference(*inputs):
        state, (indices, g, *rest) = [array.copy() for array in inputs[:count]], inputs[count:]
        steps = np.zeros_like(g)
        for at, index in np.ndenumerate(indices):
            results = rule(*(array[index] for array in state), g[at], *rest, **options)
            for array, result in zip(state, results, strict=False):
                array[index] = result
            steps[at] = results[-1]
        return *state, steps

    return reference


def sgd(**arguments):
    return op("MomentumSGDUpdate", "g m lr p", "g2 m2 p2", momentum=0.5, **arguments)


def sparse_adam(**arguments):
    return op("SparseAdam", "p m v i g lr t", "p2 m2 v2 step", **ADAM, **arguments)


P, SQUARES = (4, 3), np.linspace(0, 2, 12, dtype=np.float32).reshape(4, 3)
LR, EARLY, LATE = np.float32([-0.1]), np.array([1]), np.array([20])
REPEATS = np.array([2, 0, 2, 3, 2, 0], np.int32)
ADAM = {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.125}
DENSE_ADAM = op("Adam", "p m v g lr t", "p2 m2 v2 step", **ADAM)
SPARSE_ADAGRAD = op("SparseAdagrad", "p h i g lr", "p2 h2")

CASES = {
    "momentum": Case(sgd(), [P, P, LR, P], momentum(False)),
    "Nesterov": Case(sgd(nesterov=1), [P, P, LR, P], momentum(True)),
    "momentum on a scalar": Case(sgd(), [(), (), (), ()], momentum(False)),
    "momentum in float64": Case(sgd(), [np.ones(2), np.ones(2), LR, np.ones(2)], momentum(False)),
    "momentum short gradient": Case(sgd(), [(4, 2), P, LR, P], raises=r"P has shape \(4, 3\), but G has \(4, 2\)"),
    "momentum two rates": Case(sgd(), [P, P, (2,), P], raises="lr has shape .* must hold one element"),
    "Adam": Case(DENSE_ADAM, [P, P, SQUARES, P, LR, EARLY], adam),
    "Adam negative iteration": Case(DENSE_ADAM, [P, P, SQUARES, P, LR, -EARLY], raises="at least 0, not -1"),
    "Adam beta 1": Case(
        op("Adam", "p m v g lr t", "p m v", beta1=1.0), [P, P, SQUARES, P, LR, EARLY], raises="below 1"
    ),
    "SparseAdam": Case(sparse_adam(), [P, P, SQUARES, REPEATS, (6, 3), LR, EARLY], row_by_row(adam, 3)),
    "RAdam early": Case(
        sparse_adam(enableRAdam=1), [P, P, SQUARES, REPEATS, (6, 3), LR, EARLY], row_by_row(adam, 3, rectified=True)
    ),
    "RAdam late": Case(
        sparse_adam(enableRAdam=1), [P, P, SQUARES, REPEATS, (6, 3), LR, LATE], row_by_row(adam, 3, rectified=True)
    ),
    "Adagrad": Case(
        op("Adagrad", "p h g lr", "p2 h2 rates update", decay=0.5, weight_decay=0.25),
        [P, SQUARES, P, LR],
        lambda *inputs: adagrad(*inputs, decay=0.5, weight_decay=0.25),
    ),
    "SparseAdagrad": Case(SPARSE_ADAGRAD, [P, SQUARES, REPEATS.reshape(3, 2), (3, 2, 3), LR], row_by_row(adagrad, 2)),
    "SparseAdagrad no rows": Case(SPARSE_ADAGRAD, [P, SQUARES, REPEATS[:0], (0, 3), LR], row_by_row(adagrad, 2)),
    "SparseAdagrad bad index": Case(
        SPARSE_ADAGRAD, [P, SQUARES, REPEATS + 1, (6, 3), LR], raises="index 4 at position 3"
    ),
    "SparseAdagrad too few rows": Case(
        SPARSE_ADAGRAD, [P, SQUARES, REPEATS, (5, 3), LR], raises=r"G has shape \(5, 3\)"
    ),
    "SparseAdagrad decay": Case(
        op("SparseAdagrad", "p h i g lr", "p h", decay=0.5), [P, SQUARES, REPEATS, (6, 3), LR], raises="decay must be"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_optimizers(case, device):
    check(case, device)
