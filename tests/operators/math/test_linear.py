import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def fc(**arguments):
    return op("FC", "x w b", "y", **arguments)


def product(type, formula, a, b, **arguments):
    return Case(op(type, "a b", "y", **arguments), [a, b], lambda a, b: np.einsum(formula, a, b))


CASES = {
    "FC matrix": Case(fc(), [(4, 3), (5, 3), (5,)], lambda x, w, b: np.einsum("ni,oi->no", x, w) + b),
    "FC sequence": Case(fc(axis=2), [(2, 4, 3), (5, 3), (5,)], lambda x, w, b: np.einsum("nti,oi->nto", x, w) + b),
    "FC empty batch": Case(fc(), [(0, 3), (5, 3), (5,)], lambda x, w, b: np.empty((0, 5))),
    "FC transposed W": Case(fc(), [(4, 3), (3, 5), (5,)], raises="X has 3 features .* but W takes 5"),
    "FC short bias": Case(fc(), [(4, 3), (5, 3), (4,)], raises="W gives 5 outputs, but b has 4"),
    "FC axis too large": Case(fc(axis=2), [(4, 3), (5, 3), (5,)], raises="axis=2 is out of range"),
    "FC axis_w": Case(fc(axis=-1, axis_w=2), [(4, 3), (1, 5, 3), (5,)], lambda x, w, b: np.inner(x, w[0]) + b),
    "MatMul": product("MatMul", "ik,kj->ij", (2, 3), (3, 4)),
    "MatMul transposed": product("MatMul", "ki,jk->ij", (3, 2), (4, 3), trans_a=1, trans_b=1),
    "MatMul flattened": product("MatMul", "ikl,klj->ij", (2, 3, 2), (3, 2, 4), axis_b=2),
    "MatMul over nothing": product("MatMul", "ik,kj->ij", (2, 0), (0, 4)),
    "MatMul like": Case(
        op("MatMul", "a b c", "y", axis_a=2), [(2, 3, 4), (4, 5), (2, 3, 5)], lambda a, b, c: np.dot(a, b)
    ),
    "MatMul unlike": Case(op("MatMul", "a b c", "y"), [(2, 3), (3, 4), (7,)], raises=r"cannot become \(7,\)"),
    "MatMul mismatch": Case(
        op("MatMul", "a b", "y", trans_b=1), [(2, 3), (3, 4)], raises=r"B.T is \(4, 3\), but 3 col"
    ),
    "BatchMatMul": product("BatchMatMul", "nik,nkj->nij", (5, 2, 3), (5, 3, 4)),
    "BatchMatMul transposed": product("BatchMatMul", "nki,njk->nij", (5, 3, 2), (5, 4, 3), trans_a=1, trans_b=1),
    "BatchMatMul broadcast": product("BatchMatMul", "mxik,nkj->mnij", (2, 1, 2, 3), (5, 3, 4), broadcast=1),
    "BatchMatMul vector first": product("BatchMatMul", "k,njk->nj", (3,), (5, 4, 3), trans_b=1),
    "BatchMatMul vector second": product("BatchMatMul", "nki,k->ni", (5, 3, 2), (3,), trans_a=1),
    "BatchMatMul vectors": Case(op("BatchMatMul", "a b", "y"), [(3,), (3,)], lambda a, b: [sum(a * b)]),
    "BatchMatMul batches differ": Case(op("BatchMatMul", "a b", "y"), [(5, 2, 3), (3, 4)], raises="broadcast=1"),
    "BatchMatMul mismatch": Case(op("BatchMatMul", "a b", "y"), [(5, 2, 3), (5, 2, 3)], raises="3 columns .* 2 rows"),
    "DotProduct": product("DotProduct", "nij,nij->n", (4, 2, 3), (4, 2, 3)),
    "DotProduct of vectors": product("DotProduct", "n,n->n", (4,), (4,)),
    "DotProduct mismatch": Case(op("DotProduct", "a b", "y"), [(4, 2), (4, 1)], raises="must be equal"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_linear(case, device):
    check(case, device)
