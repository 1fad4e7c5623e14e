import math
import statistics

import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op

CUBE = (2, 3, 4)
GRID = np.float32([[1, 2, 4], [8, 16, np.nan]])


def over(type, x, reference, **arguments):
    return Case(op(type, "x", "y", **arguments), [x], reference)


def limited(type, lengths, want=None, raises=None, **arguments):
    return Case(op(type, "x n", "y", **arguments), [GRID, np.int32(lengths)], lambda *_: want, raises)


def like(b, reference=None, raises=None, **arguments):
    return Case(op("SumReduceLike", "a b", "c", **arguments), [CUBE, b], reference, raises)


CASES = {
    "sum of all": over("ReduceSum", CUBE, lambda x: [[[math.fsum(x.flat)]]]),
    "sum over axes": over("ReduceSum", CUBE, lambda x: np.einsum("ijk->j", x), axes=[-1, 0], keepdims=0),
    "sum of integers": over("ReduceSum", np.int32([[1, 2], [3, 4]]), lambda x: [[3], [7]], axes=[1]),
    "sum of a scalar": over("ReduceSum", (), lambda x: x),
    "mean": over("ReduceMean", CUBE, lambda x: np.einsum("ijk->ik", x)[:, None] / 3, axes=[1]),
    "mean of nothing": over("ReduceMean", (0, 2), lambda x: [[0, 0]], axes=[0]),
    "mean past float16's range": over("ReduceMean", np.full(100, 1000, np.float16), lambda x: [1000]),
    "max": over("ReduceMax", CUBE, lambda x: np.sort(x, 1)[:, -1], axes=[1], keepdims=0),
    "max of nothing": over("ReduceMax", np.int32([]), lambda x: [-(2**31)]),
    "max of no rows": over("ReduceMax", (0, 2), lambda x: x[:, :1], axes=[1]),
    "axis twice": Case(op("ReduceSum", "x", "y", axes=[1, -2]), [CUBE], raises="names an axis twice"),
    "axis too large": Case(op("ReduceMax", "x", "y", axes=[3]), [CUBE], raises="axis=3 is out of range"),
    "front sum": over("ReduceFrontSum", CUBE, lambda x: x[0] + x[1]),
    "front mean": over("ReduceFrontMean", CUBE, lambda x: np.einsum("ijk->k", x) / 6, num_reduce_dim=2),
    "back sum": over("ReduceBackSum", CUBE, lambda x: np.einsum("ijk->i", x), num_reduce_dim=2),
    "back mean truncates": over("ReduceBackMean", np.int32([[1, 2], [-1, -2]]), lambda x: [1, -1]),
    "no dimensions": over("ReduceBackMean", CUBE, lambda x: x, num_reduce_dim=0),
    "too many dimensions": Case(op("ReduceBackSum", "x", "y", num_reduce_dim=4), [CUBE], raises="X has only 3"),
    "front sum with lengths": limited("ReduceFrontSum", [2, 0, 1], [9, 0, 4]),
    "front mean with lengths": limited("ReduceFrontMean", [2, 0, 1], [4.5, 0, 4]),
    "back sum with lengths": limited("ReduceBackSum", [3, 1], [7, 8]),
    "back mean with lengths": limited("ReduceBackMean", [1, 2], [1, 12]),
    "length too large": limited("ReduceBackSum", [1, 4], raises="length 4 at position 1"),
    "negative length": limited("ReduceBackSum", [-1, 1], raises="length -1 at position 0"),
    "too few lengths": limited("ReduceFrontSum", [1, 1], raises="2 lengths for 3 results"),
    "lengths for two dimensions": limited("ReduceBackSum", [1], raises="must be 1, not 2", num_reduce_dim=2),
    "SumElements": over("SumElements", CUBE, lambda x: math.fsum(x.flat)),
    "SumElements average": over("SumElements", CUBE, lambda x: statistics.fmean(x.flat), average=1),
    "like a suffix": like((3, 4), lambda a, b: a[0] + a[1]),
    "like a middle axis": like((3, 1), lambda a, b: np.einsum("ijk->j", a)[:, None], axis=1),
    "like the channels": like((3,), lambda a, b: np.einsum("ijk->j", a), axis_str="C"),
    "like one element": like((1,), lambda a, b: [math.fsum(a.flat)]),
    "like itself": like(CUBE, lambda a, b: a),
    "like nothing in it": like((3,), raises="does not match"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_reduce(case, device):
    check(case, device)
