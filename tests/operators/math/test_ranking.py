import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op

TIES = np.float32([[1, 3, 3, 0], [2, 2, 2, 2]])


def top(x, *want, **arguments):
    return Case(op("TopK", "x", "values indices flat", **arguments), [x], lambda x: want)


CASES = {
    "ArgMax ties": Case(op("ArgMax", "x", "y"), [TIES], lambda x: [[1], [0]]),
    "ArgMax down columns": Case(op("ArgMax", "x", "y", axis=-2, keepdims=0), [TIES], lambda x: [1, 0, 0, 1]),
    "ArgMax of a vector": Case(op("ArgMax", "x", "y", keepdims=0), [np.int32([1, 5, 2])], lambda x: 1),
    "ArgMax of no rows": Case(op("ArgMax", "x", "y"), [(0, 3)], lambda x: np.empty((0, 1))),
    "ArgMax of nothing": Case(op("ArgMax", "x", "y"), [(3, 0)], raises="no largest element"),
    "TopK ties": top(TIES, [[3, 3, 1], [2, 2, 2]], [[1, 2, 0], [0, 1, 2]], [1, 2, 0, 4, 5, 6], k=3),
    "TopK down columns": top(TIES, [[2, 3, 3, 2]], [[1, 0, 0, 1]], [4, 1, 2, 7], k=1, axis=0),
    "TopK past the end": top(np.float32([-2, -1]), [-1, -2, 0], [1, 0, -1], [1, 0, -1], k=3),
    "TopK unsigned": top(np.uint8([0, 255, 7]), [255, 7], [1, 2], [1, 2], k=2),
    "TopK lowest integer": top(np.int32([-(2**31), 0]), [0], [1], [1], k=1),
    "TopK puts NaN last": top(np.float32([np.nan, -np.inf, 1]), [1, -np.inf], [2, 1], [2, 1], k=2),
    "TopK of no rows": top((0, 3), np.empty((0, 2)), np.empty((0, 2)), [], k=2),
    "k as an input": Case(op("TopK", "x k", "y i"), [(3, 5), np.int64([2])], lambda x, k: np.sort(x)[:, :2:-1]),
    "k of 0": Case(op("TopK", "x k", "y i"), [(3, 5), np.int64([0])], raises="k must be at least 1, not 0"),
    "k beyond reason": Case(op("TopK", "x", "y i", k=2**62), [(3, 5)], raises="too large"),
    "no k": Case(op("TopK", "x", "y i"), [(3, 5)], raises="it needs k"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_ranking(case, device):
    check(case, device)
