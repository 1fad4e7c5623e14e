import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

WORDS = np.array([b"a", b"b\0"], object)


def concat(**arguments):
    return op("Concat", "a b", "y sizes", **arguments)


def split(inputs="x", **arguments):
    return op("Split", inputs, "a b", **arguments)


def cut(starts, ends):
    return op("Slice", "x", "y", starts=starts, ends=ends)


CASES = {
    "Concat channels": Case(concat(), [(2, 3), (2, 1)], lambda a, b: (np.c_[a, b], [3, 1])),
    "Concat NHWC": Case(concat(order="NHWC"), [(1, 2, 2, 1), (1, 2, 2, 2)], lambda a, b: (np.block([a, b]), [1, 2])),
    "Concat an empty part": Case(concat(axis=-2), [(0, 3), (2, 3)], lambda a, b: (b, [0, 2])),
    "Concat a new axis": Case(concat(axis=-1, add_axis=1), [(3,), (3,)], lambda a, b: (np.transpose([a, b]), [1, 1])),
    "Concat scalars": Case(concat(axis=0, add_axis=1), [(), ()], lambda a, b: [a, b]),
    "Concat strings": Case(concat(axis=0), [WORDS, WORDS[:1]], lambda a, b: a[[0, 1, 0]]),
    "Concat of one": Case(op("Concat", "a", "y"), [(2, 3)], lambda a: a),
    "Concat mismatch": Case(concat(), [(2, 3), (4, 3)], raises=r"input 1 has shape \(4, 3\), .* with \(2, 3\)"),
    "Concat of two ranks": Case(concat(), [(2, 3), (2,)], raises="input 1 has shape"),
    "Concat of two dtypes": Case(concat(axis=0), [(2,), np.int32([1])], raises="X is int32, but X0 is float32"),
    "axis and order": Case(concat(axis=1, order="NCHW"), [(2, 3), (2, 3)], raises="cannot be used together"),
    "Split equally": Case(split(), [(2, 4)], lambda x: tuple(np.hsplit(x, 2))),
    "Split by sizes": Case(split(axis=-2, split=[3, 0]), [(3, 2)], lambda x: (x, np.empty((0, 2)))),
    "Split by an input": Case(split("x s"), [(2, 4), np.int32([1, 3])], lambda x, s: tuple(np.hsplit(x, [1]))),
    "Split an axis away": Case(split(axis=1, add_axis=1), [(3, 2)], lambda x: tuple(x.T)),
    "Split into strings": Case(split(axis=0, add_axis=1), [WORDS], lambda x: (x[0, ...], x[1, ...])),
    "Split unequally": Case(split(), [(2, 3)], raises="does not make 2 equal parts"),
    "Split short": Case(split(split=[1, 1]), [(2, 3)], raises=r"\(1, 1\) do not add up to X's 3"),
    "Split negative": Case(split("x s"), [(2, 3), np.int32([4, -1])], raises="a negative one"),
    "Split miscounted": Case(split(split=[1, 1, 1]), [(2, 3)], raises="2 outputs, but sizes for 3"),
    "Split a long axis away": Case(split(axis=1, add_axis=1), [(2, 3)], raises="3 slices .* 2 outputs"),
    "Split sizes twice": Case(split("x s", split=[1, 1]), [(2, 2), np.int32([1, 1])], raises="both as an input and"),
    "Slice": Case(cut([0, 1], [-1, 3]), [(2, 4)], lambda x: x[:, [1, 2]]),
    "Slice from the end": Case(cut([-3], [-2]), [(5, 2)], lambda x: x[[3]]),
    "Slice past the end": Case(cut([1], [9]), [(3,)], lambda x: x[[1, 2]]),
    "Slice two axes": Case(cut([1, 1], [2, 2]), [(3, 3)], lambda x: [[x[1, 1]]]),
    "Slice an empty batch": Case(cut([1], [-3]), [(0, 2)], lambda x: x),
    "Slice by inputs": Case(
        op("Slice", "x s e", "y"), [(4,), np.int32([1]), np.int32([-2])], lambda x, s, e: x[[1, 2]]
    ),
    "Slice backwards": Case(cut([2], [1]), [(3,)], raises="cannot cut from 2 to 1 on axis 0"),
    "Slice before the start": Case(cut([-5], [1]), [(3,)], raises="cannot cut from -5"),
    "Slice unpaired": Case(cut([0, 0], [1]), [(3, 3)], raises="2 starts, but 1 ends"),
    "Slice too deep": Case(cut([0, 0], [1, 1]), [(3,)], raises="X has 1 dimension"),
    "Slice without ends": Case(op("Slice", "x s", "y"), [(4,), np.int32([1])], raises="not ends"),
    "Tile": Case(op("Tile", "x", "y", tiles=3, axis=1), [(2, 2, 2)], lambda x: np.hstack([x, x, x])),
    "Tile by inputs": Case(
        op("Tile", "x n a", "y"), [(2, 3), np.int32([2]), np.int64([-1])], lambda x, n, a: np.c_[x, x]
    ),
    "Tile no times": Case(op("Tile", "x", "y", tiles=0, axis=0), [(2, 3)], lambda x: np.empty((0, 3))),
    "Tile negative": Case(op("Tile", "x n", "y", axis=0), [(2,), np.int32([-1])], raises="at least 0, not -1"),
    "Tile beyond reason": Case(op("Tile", "x", "y", tiles=2**62, axis=0), [(2,)], raises="too large"),
    "Tile without an axis": Case(op("Tile", "x", "y", tiles=2), [(2,)], raises="it needs axis"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_slicing(case, device):
    check(case, device)


@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (op("Concat", "x x", "y", axis=0), ("4*N", 6)),
        (op("Concat", "x x", "y", axis=1, add_axis=1), ("2*N", 2, 6)),
        (op("Split", "x", "y z", axis=0), ("N", 6)),
        (op("Split", "x", "y z", split=[2, 4]), ("2*N", 2)),
        (cut([0, 1], [-1, -2]), ("2*N", 4)),
        (cut([1], [-1]), (None, 6)),
        (op("Tile", "x", "y", tiles=3, axis=0), ("6*N", 6)),
    ],
)
def test_names_of_dimensions(operator, shape):
    assert bf.infer(net(operator), {"x": bf.Spec(("2*N", 6), "float32")})["y"].shape == shape


def test_sizes_known_only_when_running_are_still_checked(device):
    parts = net(op("Cast", "floats", "sizes", to="int32"), split("x sizes", axis=0))
    with bf.Workspace(device) as ws:
        ws.feed("x", np.float32([1, 2, 3]))
        ws.feed("floats", np.float32([1, 2]))
        assert ws.run(parts, fetch=["b"])["b"].tolist() == [2, 3]
        ws.feed("floats", np.float32([2, 2]))
        with pytest.raises(bf.Error, match="do not add up"):
            ws.run(parts)
