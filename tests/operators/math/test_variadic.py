import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

THREE = [(2, 3)] * 3
MASK = np.array([[True, False], [False, True]])
WORDS = np.array([b"a", b"b"], object)


def where(**arguments):
    return op("Where", "c a b", "y", **arguments)


CASES = {
    "Sum": Case(op("Sum", "a b c", "y"), THREE, lambda *x: np.stack(x).sum(0)),
    "Sum of one": Case(op("Sum", "a", "y"), [(2, 3)], lambda a: a),
    "Sum of scalars": Case(op("Sum", "a b", "y"), [np.array(2), np.array(3)], lambda a, b: 5),
    "Max": Case(op("Max", "a b c", "y"), THREE, lambda *x: np.sort(x, 0)[-1]),
    "Min": Case(op("Min", "a b c", "y"), THREE, lambda *x: np.sort(x, 0)[0]),
    "Sum does not broadcast": Case(op("Sum", "a b", "y"), [(2, 3), (1, 3)], raises="must be equal"),
    "Sum does not promote": Case(op("Sum", "a b", "y"), [(1,), np.int32([1])], raises="X is int32, but X0 is float32"),
    "WeightedSum": Case(
        op("WeightedSum", "a u b v", "y"), [(3,), (), (3,), (1, 1)], lambda a, u, b, v: np.dot([u, v.item()], [a, b])
    ),
    "WeightedSum of one": Case(op("WeightedSum", "a u", "y"), [(), (1,)], lambda a, u: a * u[0]),
    "weight missing": Case(op("WeightedSum", "a u b", "y"), [(3,), (), (3,)], raises="a weight after each"),
    "weight too long": Case(op("WeightedSum", "a u", "y"), [(3,), (3,)], raises="w0 has shape .* one element"),
    "WeightedSum mismatch": Case(op("WeightedSum", "a u b v", "y"), [(3,), (), (1,), ()], raises="must be equal"),
    "Where": Case(where(), [MASK, (2, 2), (2, 2)], lambda c, a, b: c * a + ~c * b),
    "Where on rows": Case(where(broadcast_on_rows=1), [MASK[0], (2, 2), (2, 2)], lambda c, a, b: [a[0], b[1]]),
    "Where of strings": Case(where(), [MASK[0], WORDS, WORDS[::-1]], lambda c, a, b: a[[0, 0]]),
    "Where with a short condition": Case(where(), [MASK[0], (2, 2), (2, 2)], raises=r"\(2,\), but needs \(2, 2\)"),
    "Where mismatch": Case(where(), [MASK, (2, 2), (2,)], raises="must be equal"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_variadic(case, device):
    check(case, device)


def test_equal_shapes_complete_each_other():
    inputs = {"a": bf.Spec(("N", None), "float32"), "b": bf.Spec((None, 1), "float32")}
    assert bf.infer(net(op("Sum", "a b", "y")), inputs)["y"].shape == ("N", 1)
