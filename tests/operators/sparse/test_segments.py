import numpy as np
import pytest

from support.cases import Case, check
from support.nets import op


def ints(*values):
    return np.array(values, np.int32)


def each(reduce):
    def reference(x, lengths):
        parts = np.split(x.astype(np.float64), np.cumsum(lengths)[:-1])
        return [reduce(part, axis=0) if len(part) else np.zeros(x.shape[1:]) for part in parts]

    return reference


def weighted(table, weights, indices, lengths):
    return each(np.sum)(table[indices] * weights[:, None], lengths)


LENGTHS, INDICES, TABLE = ints(2, 0, 3, 1, 2), ints(4, 0, 1, 1, 3, 2, 4, 4), (5, 3)
SIX = np.arange(1, 7, dtype=np.float32)
SPARSE_SUM = op("SparseLengthsSum", "t i l", "y")
WEIGHTED_SUM = op("SparseLengthsWeightedSum", "t w i l", "y")

CASES = {
    "sum": Case(op("LengthsSum", "x l", "y"), [(8, 2, 3), LENGTHS], each(np.sum)),
    "sum of small rows after huge ones": Case(
        op("LengthsSum", "x l", "y"), [np.float32([1e30, 1, 2]), ints(1, 2)], each(np.sum)
    ),
    "mean": Case(op("LengthsMean", "x l", "y"), [(8,), LENGTHS], each(np.mean)),
    "max": Case(op("LengthsMax", "x l", "y"), [(8, 4), LENGTHS], each(np.max)),
    "only empty segments": Case(op("LengthsMax", "x l", "y"), [(0, 4), ints(0, 0)], each(np.max)),
    "no segments": Case(op("LengthsSum", "x l", "y"), [(0, 4), ints()], lambda x, lengths: x),
    "lengths too short": Case(
        op("LengthsSum", "x l", "y"), [(9,), LENGTHS], raises="add up to 8, but there are 9 rows"
    ),
    "negative length": Case(op("LengthsSum", "x l", "y"), [(2,), ints(3, -1)], raises="length -1 at position 1"),
    "sparse sum": Case(SPARSE_SUM, [TABLE, INDICES, LENGTHS], lambda t, i, lengths: each(np.sum)(t[i], lengths)),
    "sparse sum past float16": Case(SPARSE_SUM, [np.float16([6e4]), ints(0, 0), ints(2)], lambda *_: [12e4]),
    "sparse mean": Case(
        op("SparseLengthsMean", "t i l", "y"),
        [TABLE, INDICES.astype(np.int64), LENGTHS],
        lambda t, i, lengths: each(np.mean)(t[i], lengths),
    ),
    "sparse index too large": Case(SPARSE_SUM, [(4, 3), INDICES, LENGTHS], raises="index 4 at position 0"),
    "sparse negative index": Case(SPARSE_SUM, [TABLE, ints(0, -1), ints(2)], raises="index -1 at position 1"),
    "sparse lengths too long": Case(
        SPARSE_SUM, [TABLE, ints(0), ints(2)], raises="add up to 2, but there are 1 indices"
    ),
    "weighted": Case(WEIGHTED_SUM, [TABLE, (8,), INDICES, LENGTHS], weighted),
    "too few weights": Case(WEIGHTED_SUM, [TABLE, (7,), INDICES, LENGTHS], raises="8 indices, but 7 weights"),
    "float64 weights": Case(WEIGHTED_SUM, [TABLE, np.ones(8), INDICES, LENGTHS], raises="weights is float64"),
    "segment ids": Case(op("LengthsToSegmentIds", "l", "y"), [LENGTHS], lambda _: [0, 0, 2, 2, 2, 3, 4, 4]),
    "range fill": Case(op("LengthsRangeFill", "l", "y"), [LENGTHS], lambda _: [0, 1, 0, 1, 2, 0, 0, 1]),
    "range fill negative": Case(op("LengthsRangeFill", "l", "y"), [ints(-2)], raises="length -2 at position 0"),
    "pack": Case(
        op("PackSegments", "l x", "y m", return_presence_mask=1),
        [ints(2, 0, 4), SIX],
        lambda *_: ([[1, 2, 0, 0], [0, 0, 0, 0], [3, 4, 5, 6]], [[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]]),
    ),
    "pack cut": Case(
        op("PackSegments", "l x", "y", max_length=2, pad_minf=1),
        [ints(3, 1, 2), SIX],
        lambda *_: [[1, 2], [4, -np.inf], [5, 6]],
    ),
    "pack strings": Case(
        op("PackSegments", "l x", "y"),
        [ints(1, 2), np.array([b"a", b"b", b"c"], object)],
        lambda *_: np.array([[b"a", b""], [b"b", b"c"]], object),
    ),
    "pack no rows": Case(
        op("PackSegments", "l x", "y", max_length=2), [ints(0), (0, 3)], lambda *_: np.zeros((1, 2, 3))
    ),
    "pack too few rows": Case(op("PackSegments", "l x", "y"), [ints(7), SIX], raises="add up to 7, but there are 6"),
    "unpack": Case(
        op("UnpackSegments", "l x", "y"), [ints(1, 0, 2), (3, 2, 4)], lambda _, x: [x[0, 0], x[2, 0], x[2, 1]]
    ),
    "unpack cut": Case(
        op("UnpackSegments", "l x", "y", max_length=3), [ints(5, 1), SIX.reshape(2, 3)], lambda *_: [1, 2, 3, 4]
    ),
    "unpack too long": Case(
        op("UnpackSegments", "l x", "y"), [ints(1, 5), (2, 3)], raises="length 5 at position 1 is more than the 3"
    ),
    "unpack too few lengths": Case(
        op("UnpackSegments", "l x", "y"), [ints(1, 1), (3, 3)], raises="2 lengths, but X has 3"
    ),
    "unpack other max_length": Case(
        op("UnpackSegments", "l x", "y", max_length=2), [ints(1), (1, 3)], raises="packed to 3"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_segments(case, device):
    check(case, device)
