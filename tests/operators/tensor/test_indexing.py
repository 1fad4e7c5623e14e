import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

WORDS = np.array([b"a", b"b\0", b"ccc"], object)


def gather(type="Gather", **arguments):
    return op(type, "x i", "y", **arguments)


def each_row(x, i):
    return np.stack([row[own] for row, own in zip(x, i, strict=True)])


CASES = {
    "rows": Case(gather(), [(4, 3), np.int32([3, 0, 3])], lambda x, i: np.stack([x[3], x[0], x[3]])),
    "matrix of indices": Case(gather(), [(4, 3), np.int64([[1, 2], [0, 1]])], lambda x, i: x[i]),
    "negative index": Case(gather(), [(4, 3), np.int32([-4, -1])], lambda x, i: x[::3]),
    "last axis": Case(gather(axis=-1), [(2, 3, 4), np.int32([[2], [1]])], lambda x, i: x[..., i]),
    "wrapping on request": Case(gather(axis=1, wrap_indices=1), [(2, 3), np.int32([-1])], lambda x, i: x[:, 2:]),
    "0-d index": Case(gather(), [(4,), np.array(2)], lambda x, i: x[2]),
    "strings": Case(gather(), [WORDS, np.int32([2, 1])], lambda x, i: x[:0:-1]),
    "one string": Case(gather(), [WORDS, np.array(1)], lambda x, i: np.array(b"b\0", object)),
    "no indices": Case(gather(), [(0, 3), np.int32([])], lambda x, i: np.empty((0, 3))),
    "match_outer": Case(gather(axis=1, match_outer=1), [(2, 3, 4), np.int32([[2, 0], [1, 1]])], each_row),
    "BatchGather": Case(gather("BatchGather"), [(2, 3, 4), np.int32([2, 0])], lambda x, i: x[:, ::-2]),
    "BatchGather match_outer": Case(gather("BatchGather", match_outer=1), [(2, 3), np.int32([2, 0])], each_row),
    "index too large": Case(gather(), [(4, 3), np.int32([0, 4])], raises=r"index 4 at position 1 is outside \[-4, 4\)"),
    "index too small": Case(gather(), [(4, 3), np.array(-5)], raises="index -5 at position 0"),
    "nothing to index": Case(gather(), [(0, 3), np.int32([0])], raises="index 0 at position 0"),
    "negative on axis 1": Case(gather(axis=1), [(4, 3), np.int32([-1])], raises=r"index -1 .* \[0, 3\)"),
    "wrapping refused": Case(gather(wrap_indices=0), [(4, 3), np.int32([-1])], raises="index -1"),
    "BatchGather negative": Case(gather("BatchGather"), [(4, 3), np.int32([-1])], raises="index -1"),
    "float indices": Case(gather(), [(4, 3), (2,)], raises="indices is float32"),
    "axis too large": Case(gather(axis=2), [(4, 3), np.int32([0])], raises="axis=2 is out of range"),
    "match_outer on axis 0": Case(gather(match_outer=1), [(4, 3), np.int32([0])], raises="an axis after the first"),
    "outer mismatch": Case(gather(axis=1, match_outer=1), [(4, 3), np.int32([[0]])], raises=r"start with \(4,\)"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_indexing(case, device):
    check(case, device)


def test_a_lookup_keeps_the_sequences_of_its_indices():
    inputs = {"x": bf.Spec((10, 4), "float32"), "i": bf.Spec(("N",), "int64", lod_level=1)}
    y = bf.infer(net(gather()), inputs)["y"]
    assert (y.shape, y.lod_level) == (("N", 4), 1)
