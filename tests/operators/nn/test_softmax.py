import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def softmax(**arguments):
    return op("Softmax", "x", "y", **arguments)


def over(*axes):
    return lambda x: np.exp(x - np.logaddexp.reduce(x.astype(float), axes, keepdims=True))


CASES = {
    "rows": Case(softmax(), [(3, 4)], over(1)),
    "all dimensions after the first": Case(softmax(), [(2, 3, 4)], over(1, 2)),
    "last axis": Case(softmax(axis=-1), [(2, 3, 4)], over(2)),
    "everything": Case(softmax(axis=0), [(2, 3)], over(0, 1)),
    "extremes": Case(softmax(), [np.float32([[1000, 1000, -np.inf], [-1000, -1001, -1002]])], over(1)),
    "no rows": Case(softmax(), [(0, 3)], lambda x: x),
    "no classes": Case(softmax(), [(3, 0)], lambda x: x),
    "vector": Case(softmax(), [(3,)], raises="axis=1 is out of range"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_softmax(case, device):
    check(case, device)
