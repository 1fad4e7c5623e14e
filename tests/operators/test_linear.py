import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def fc(**arguments):
    return op("FC", "x w b", "y", **arguments)


CASES = {
    "FC matrix": Case(fc(), [(4, 3), (5, 3), (5,)], lambda x, w, b: np.einsum("ni,oi->no", x, w) + b),
    "FC sequence": Case(fc(axis=2), [(2, 4, 3), (5, 3), (5,)], lambda x, w, b: np.einsum("nti,oi->nto", x, w) + b),
    "FC empty batch": Case(fc(), [(0, 3), (5, 3), (5,)], lambda x, w, b: np.empty((0, 5))),
    "FC transposed W": Case(fc(), [(4, 3), (3, 5), (5,)], raises="X has 3 features .* but W takes 5"),
    "FC short bias": Case(fc(), [(4, 3), (5, 3), (4,)], raises="W gives 5 outputs, but b has 4"),
    "FC axis too large": Case(fc(axis=2), [(4, 3), (5, 3), (5,)], raises="axis=2 is out of range"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_linear(case, device):
    check(case, device)
