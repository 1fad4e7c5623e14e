import math
import operator

import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op

TIES = [np.int32([1, 2, 3]), np.int32([[2], [3]])]
BOOLS = [np.array([True, False]), np.array([[True], [False]])]


def binary(type, **arguments):
    return op(type, "a b", "c", **arguments)


def table(function):
    """The function of every element of a vector with every element of a column."""
    return lambda a, b: [[function(x, y) for x in a.tolist()] for [y] in b.tolist()]


CASES = {
    **{
        type: Case(binary(type), TIES, table(getattr(operator, type.lower())))
        for type in ("Add", "Sub", "Mul", "EQ", "NE", "LT", "LE", "GT", "GE")
    },
    "And": Case(binary("And"), BOOLS, table(lambda x, y: x and y)),
    "Or": Case(binary("Or"), BOOLS, table(lambda x, y: x or y)),
    "NE of NaN": Case(binary("NE"), [np.float32([np.nan])] * 2, lambda a, b: [True]),
    "Div": Case(binary("Div"), [(3,), (2, 1)], table(operator.truediv)),
    "Div truncates": Case(binary("Div"), [np.int64([7, -7]), np.int64([[2], [-2]])], lambda a, b: [[3, -3], [-3, 3]]),
    "Div by 0": Case(binary("Div"), [np.int32([1]), np.int32([0])], raises="integer division by zero"),
    "Pow of two tensors": Case(binary("Pow"), [np.float32([0.5, 2]), (3, 1)], table(math.pow)),
    "Pow with an exponent": Case(op("Pow", "a", "c", exponent=3.0), [(2, 3)], lambda a: a * a * a),
    "Pow without one": Case(op("Pow", "a", "c"), [(2,)], raises="a second input or the exponent"),
    "scalars": Case(binary("Add"), [(), ()], lambda a, b: float(a) + float(b)),
    "legacy suffix": Case(binary("Mul", broadcast=1), [(2, 3), (3,)], lambda a, b: np.einsum("ij,j->ij", a, b)),
    "legacy axis": Case(binary("Mul", broadcast=1, axis=0), [(3, 3), (3,)], lambda a, b: np.einsum("ij,i->ij", a, b)),
    "legacy axis_str": Case(
        binary("Mul", broadcast=1, axis_str="C"), [(2, 3, 3), (3,)], lambda a, b: np.einsum("nch,c->nch", a, b)
    ),
    "legacy ones past A": Case(binary("Sub", broadcast=1, axis=1), [(2, 3), (3, 1)], lambda a, b: a - b.T),
    "legacy one element": Case(binary("Add", broadcast=1), [(2,), (1, 1, 1)], lambda a, b: a + b.item()),
    "legacy mismatch": Case(binary("Add", broadcast=1), [(2, 3), (2,)], raises="does not match A's .* from axis 1"),
    "legacy B too deep": Case(binary("Add", broadcast=1), [(3,), (2, 3)], raises="B has 2 dimensions"),
    "mismatch": Case(binary("LT"), [(2, 3), (2,)], raises="do not broadcast"),
    "axis alone": Case(binary("Add", axis=0), [(2,), (2,)], raises="need broadcast=1"),
    "bad axis_str": Case(binary("Add", broadcast=1, axis_str="X"), [(2,), (2,)], raises="not a letter"),
    "no promotion": Case(binary("Add"), [(2,), np.int32([1, 2])], raises="B is int32, but A is float32"),
    "And of floats": Case(binary("And"), [(2,), (2,)], raises="must be bool"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_binary(case, device):
    check(case, device)
