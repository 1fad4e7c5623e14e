import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

CUBE = (2, 3, 4)


def into(type, x, result, **arguments):
    return Case(op(type, "x", "y", **arguments), [x], lambda x: np.resize(x, result))


def refused(type, x, message, **arguments):
    return Case(op(type, "x", "y", **arguments), [x], raises=message)


def permuted(type, x, formula, **arguments):
    return Case(op(type, "x", "y", **arguments), [x], lambda x: np.einsum(formula, x))


CASES = {
    "Reshape": Case(op("Reshape", "x", "y old", shape=[4, 6]), [CUBE], lambda x: (np.resize(x, (4, 6)), CUBE)),
    "Reshape by an input": Case(
        op("Reshape", "x s", "y old"), [CUBE, np.int32([-1, 0])], lambda x, s: (np.resize(x, (8, 3)), CUBE)
    ),
    "Reshape copies and infers": into("Reshape", CUBE, (2, 12), shape=[0, -1]),
    "Reshape to a scalar": into("Reshape", (1, 1), (), shape=[]),
    "Reshape an empty batch": into("Reshape", (0, 3, 4), (0, 12), shape=[0, -1]),
    "Reshape moves a 0": into("Reshape", (0, 3), (5, 0), shape=[5, 0]),
    "Reshape strings": into("Reshape", np.array([b"a", b"b"], object), (2, 1), shape=[-1, 1]),
    "Reshape to another size": refused("Reshape", CUBE, r"cannot be reshaped to \(5, 5\)", shape=[5, 5]),
    "Reshape with a remainder": refused("Reshape", CUBE, "cannot be reshaped", shape=[5, -1]),
    "Reshape nothing to something": refused("Reshape", (0,), "cannot be reshaped", shape=[2]),
    "Reshape with two unknowns": refused("Reshape", CUBE, "may have one -1", shape=[-1, -1]),
    "Reshape past the highest rank": refused("Reshape", (1,), "70 dimensions", shape=[1] * 70),
    "Reshape without a shape": refused("Reshape", CUBE, "either as an argument or"),
    "Reshape by a bad input": Case(op("Reshape", "x s", "y"), [CUBE, np.int64([-2, 12])], raises="no other negative"),
    "ResizeLike": Case(op("ResizeLike", "x like", "y"), [CUBE, (6, 4)], lambda x, like: np.vstack(x)),
    "ResizeLike mismatch": Case(op("ResizeLike", "x like", "y"), [CUBE, (5,)], raises="24 elements, but like has 5"),
    "Flatten": into("Flatten", CUBE, (2, 12)),
    "Flatten at 0": into("Flatten", CUBE, (1, 24), axis=0),
    "Flatten at the end": into("Flatten", CUBE, (24, 1), axis=3),
    "Flatten past the end": refused("Flatten", CUBE, "axis=4 is out of range", axis=4),
    "FlattenToVec": into("FlattenToVec", CUBE, (24,)),
    "Squeeze": into("Squeeze", (1, 3, 1, 1), (3, 1), dims=[2, 0, 2]),
    "Squeeze a long dimension": refused("Squeeze", CUBE, "dimension 1 of X is 3", dims=[1]),
    "Squeeze past the end": refused("Squeeze", CUBE, "dims=3 is out of range", dims=[3]),
    "ExpandDims": into("ExpandDims", (2, 3), (1, 2, 3, 1), dims=[3, 0]),
    "ExpandDims past the end": refused("ExpandDims", (2,), "dims=2 is out of range", dims=[2]),
    "ExpandDims without dims": refused("ExpandDims", (2,), "dims is empty", dims=[]),
    "Transpose": permuted("Transpose", CUBE, "ijk->kji"),
    "Transpose by axes": permuted("Transpose", CUBE, "ijk->jki", axes=[1, 2, 0]),
    "Transpose a scalar": into("Transpose", (), ()),
    "Transpose an axis twice": refused("Transpose", CUBE, "each of X's 3 dimensions once", axes=[0, 0, 1]),
    "NCHW2NHWC": permuted("NCHW2NHWC", (2, 3, 4, 5), "nchw->nhwc"),
    "NHWC2NCHW": permuted("NHWC2NCHW", (2, 3, 4, 5, 6), "ndhwc->ncdhw"),
    "NCHW2NHWC of a matrix": refused("NCHW2NHWC", (2, 3), "needs at least 3"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_reshape(case, device):
    check(case, device)


@pytest.mark.parametrize(
    ("type", "arguments", "batch", "shape", "lod_level"),
    [
        ("Reshape", {"shape": [0, -1]}, "N", ("N", 12), 1),
        ("Reshape", {"shape": [0, -1]}, None, (None, 12), 1),
        ("Reshape", {"shape": [-1, 12]}, "N", ("N", 12), 1),
        ("Reshape", {"shape": [-1, 4]}, "N", ("3*N", 4), 0),
        ("Reshape", {"shape": [-1, 8]}, "N", (None, 8), 0),
        ("Flatten", {}, "N", ("N", 12), 1),
        ("Flatten", {"axis": 2}, "N", ("3*N", 4), 0),
        ("FlattenToVec", {}, "N", ("12*N",), 0),
        ("ExpandDims", {"dims": [0]}, "N", (1, "N", 3, 4), 0),
        ("Transpose", {}, "N", (4, 3, "N"), 0),
    ],
)
def test_names_last_and_sequences_follow_the_rows(type, arguments, batch, shape, lod_level):
    x = bf.Spec((batch, 3, 4), "float32", lod_level=1)
    y = bf.infer(net(op(type, "x", "y", **arguments)), {"x": x})["y"]
    assert (y.shape, y.lod_level) == (shape, lod_level)


def test_a_wrong_shape_is_found_without_the_batch_size():
    with pytest.raises(bf.Error, match="cannot be reshaped"):
        bf.infer(net(op("Reshape", "x", "y", shape=[0, 11])), {"x": bf.Spec(("N", 3, 4), "float32")})


@pytest.mark.parametrize(
    ("type", "shape", "layout"),
    [
        ("NHWC2NCHW", ("N", 4, 5, 3), "CHW"),
        ("Transpose", (4, 5, 3), "CWH"),
        ("Transpose", ("N", 4, 5, 3), ""),
        ("Flatten", ("N", 4, 5, 3), ""),
    ],
)
def test_the_layout_follows_the_axes(type, shape, layout):
    assert bf.infer(net(op(type, "x", "y")), {"x": bf.Spec(shape, "uint8", layout="HWC")})["y"].layout == layout


@pytest.mark.parametrize(
    "pick",
    [op("Slice", "dims", "batch", starts=[0], ends=[1]), op("Gather", "dims zero", "batch")],
    ids=["Slice", "Gather"],
)
def test_a_shape_computed_in_the_net(pick, device):
    flattening = net(
        op("Shape", "x", "dims"),
        op("GivenTensorInt64Fill", "", "zero", shape=[1], values=[0]),
        op("GivenTensorInt64Fill", "", "rest", shape=[1], values=[-1]),
        pick,
        op("Concat", "batch rest", "shape sizes", axis=0),
        op("Reshape", "x shape", "y old"),
    )
    assert bf.infer(flattening, {"x": bf.Spec(("N", 3, 4), "float32")})["y"].shape == ("N", 12)
    with bf.Workspace(device) as ws:
        for batch in (2, 5, 0):
            ws.feed("x", np.zeros((batch, 3, 4), np.float32))
            assert ws.run(flattening, fetch=["y"])["y"].shape == (batch, 12)
