import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def ints(*values):
    return np.array(values, np.int32)


def dense(rows):
    return lambda indices, values, *like: np.eye(rows, dtype=values.dtype)[indices].T @ values


def scattered(p, weight, indices, *terms):
    p = p.copy()
    for index in indices.flat:
        p[index] *= weight
    for g, w in zip(terms[::2], terms[1::2], strict=True):
        np.add.at(p, indices, g * w)
    return p


INDICES = ints(3, 1, 3, 0)
TO_DENSE = op("SparseToDense", "i v", "y")
SCATTER = op("ScatterWeightedSum", "p w i g wg", "y")

CASES = {
    "to dense": Case(TO_DENSE, [INDICES, (4, 2)], dense(4)),
    "to dense integers": Case(TO_DENSE, [INDICES, ints(1, 2, 3, 4)], dense(4)),
    "to dense like": Case(op("SparseToDense", "i v like", "y"), [INDICES, (4, 2), (6, 9)], dense(6)),
    "to dense sized": Case(op("SparseToDense", "i v", "y", output_first_dim=5), [INDICES, (4,)], dense(5)),
    "to dense nothing": Case(TO_DENSE, [ints(), (0, 2)], dense(0)),
    "to dense too small": Case(
        op("SparseToDense", "i v like", "y"), [INDICES, (4,), (3,)], raises="index 3 at position 0"
    ),
    "to dense negative": Case(TO_DENSE, [ints(1, -1), (2,)], raises="index -1 at position 1"),
    "to dense absurd": Case(TO_DENSE, [np.array([2**63 - 1]), (1,)], raises="is too large"),
    "to dense too few rows": Case(TO_DENSE, [INDICES, (3, 2)], raises="4 indices, but values has 3"),
    "to dense sized twice": Case(
        op("SparseToDense", "i v like", "y", output_first_dim=5), [INDICES, (4,), (5,)], raises="both"
    ),
    "scatter": Case(SCATTER, [(5, 2), np.ones(1, np.float32), INDICES, (4, 2), ()], scattered),
    "scatter two terms": Case(
        op("ScatterWeightedSum", "p w i g wg h wh", "y"),
        [(5, 3), np.float32([-0.5]), INDICES.reshape(2, 2), (2, 2, 3), (1,), (2, 2, 3), (1,)],
        scattered,
    ),
    "scatter nothing": Case(SCATTER, [(5, 2), (1,), ints(), (0, 2), (1,)], scattered),
    "scatter bad index": Case(SCATTER, [(3, 2), (1,), INDICES, (4, 2), (1,)], raises="index 3 at position 0"),
    "scatter narrow rows": Case(
        SCATTER, [(5, 2), (1,), INDICES, (4,), (1,)], raises=r"G1 has shape \(4,\), .* \(4, 2\)"
    ),
    "scatter two weights": Case(
        SCATTER, [(5,), (1,), INDICES, (4,), (2,)], raises="w1 has shape .* must hold one element"
    ),
    "scatter float64 rows": Case(SCATTER, [(5,), (1,), INDICES, np.ones(4), (1,)], raises="G1 is float64"),
    "scatter no weight": Case(
        op("ScatterWeightedSum", "p w i g", "y"), [(5,), (1,), INDICES, (4,)], raises="has no weight"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_scatter(case, device):
    check(case, device)
