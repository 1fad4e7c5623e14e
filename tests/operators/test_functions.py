"""The general operators that imported models use: Caffe2's results, bad input, and what stays in one native launch."""

import json
import lzma
import math

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.ir.symbolic import SizeScope
from support.cases import Case, check, check_inference
from support.conformance import DATA, unpacked
from support.native import assert_close, normal, results, run_in
from support.nets import net, op

RECORDS = json.loads(lzma.decompress(DATA.with_name("caffe2_functions.json.xz").read_bytes()))
BY_VALUE = "ATen", "Unique", "BooleanMask", "ONNXWhile"  # the sizes of their results
M, CUBE = (3, 4), (2, 3, 4)


def ints(*values):
    return np.array(values, np.int64)


def test_operators_give_caffe2s_results(device):
    for record in RECORDS:
        made = bf.OpDef.FromString(bytes.fromhex(record["op"]))
        feeds = {name: unpacked(*array) for name, array in zip(made.input, record["feeds"], strict=True)}
        with bf.Workspace(device, optimize=False) as ws:
            got = run_in(ws, net(made), feeds, list(made.output))
        for result, want in zip(got.values(), record["results"], strict=True):
            np.testing.assert_allclose(result, unpacked(*want), 1e-5, 1e-6, strict=True, err_msg=made.type)
        check_inference(net(made), feeds, got, complete=made.type not in BY_VALUE)


def refused(kind, inputs, message, **arguments):
    return Case(op(kind, " ".join("abcde"[: len(inputs)]), "y", **arguments), inputs, raises=message)


CASES = {
    "erf": Case(
        op("Erf", "x", "y"), [np.r_[-np.inf, -9:9:2001j, 1e30].astype("f")], np.vectorize(math.erf), tolerance=1e-6
    ),
    "ties to even": Case(op("Round", "x", "y"), [np.array([0.5, 1.5, -2.5, 2.6], "f")], lambda x: [0, 2, -2, 3]),
    "large quotient": Case(op("FloorDiv", "a b", "y"), [ints(2**62 + 1, -(2**62) - 1), ints(3)], np.floor_divide),
    "empty expansion": Case(op("Expand", "x s", "y"), [(1, 2), ints(0, 2)], lambda *_: np.empty((0, 2))),
    "empty sums": Case(op("CumSum", "x", "y", exclusive=1), [(2, 0)], lambda x: x),
    "empty sort": Case(op("Sort", "x", "y i", descending=1), [(2, 0)], lambda x: (x, x.astype(int))),
    "ties stay in order": Case(
        op("Sort", "x", "y i", descending=1), [ints(1, 2, 1, 2)], lambda x: ([2, 2, 1, 1], [1, 3, 0, 2])
    ),
    "no tuples": Case(op("GatherND", "x i", "y"), [M, np.zeros((0, 1), "i")], lambda x, i: x[:0]),
    "from the end": Case(op("GatherND", "x i", "y"), [M, ints([-1, -4])], lambda x, i: x[2, :1]),
    "outside the row": Case(
        op("OneHot", "i n", "y", allow_out_of_range=1), [ints(-1, 1), ints(2)], lambda *_: [[0, 0], [0, 1]]
    ),
    "stretched axis": Case(op("Einsum", "a b", "y", equation="ij,ij->i"), [(3, 1), M], lambda a, b: (a * b).sum(1)),
    "cropping": Case(op("Pad", "x p", "y"), [M, ints(-1, 1, 0, -2)], lambda x, p: np.pad(x[1:, :2], [(0, 0), (1, 0)])),
    "by zero": refused("FloorDiv", [ints(1), ints(0)], "division by zero"),
    "no divisor": refused("Mod", [ints(1)], "a divisor other than 0"),
    "tuple": refused("GatherND", [M, ints([0, 4])], r"index 4 .* outside \[-4, 4\)"),
    "long tuple": refused("GatherND", [M, ints([0, 0, 0])], "3 coordinates"),
    "element": refused("GatherElements", [M, np.zeros((4, 5), "i")], "must lie within"),
    "updates": refused("ScatterND", [M, ints([0]), (1, 3)], r"the indices name \(1, 4\)"),
    "row": refused("ScatterAssign", [M, ints(3), (4,)], r"index 3 .* outside \[0, 3\)"),
    "hot": refused("OneHot", [ints(2), ints(2)], "index 2"),
    "expansion": refused("Expand", [M, ints(2, 4)], "do not broadcast"),
    "huge expansion": refused("Expand", [(1,), ints(2**30, 2**30)], "too large"),
    "huge tiling": refused("NumpyTile", [M, ints(2**30, 2**30)], "too large"),
    "huge padding": refused("Pad", [M, ints(2**30, 2**30, 0, 0)], "too large"),
    "wrap": refused("Pad", [M, ints(4, 0, 0, 0)], "wrapping 4 cells", mode="wrap"),
    "step": refused("SliceAxes", [M], "step along axis 0 is 0", axes=[0], starts=[0], ends=[1], steps=[0]),
    "value": refused("SliceAssign", [M, (3,)], "does not broadcast", axes=[0], starts=[0], ends=[1]),
    "notation": refused("Einsum", [M], "not in Einstein's notation", equation="i.j"),
    "letter": refused("Einsum", [M], "must come once", equation="ij->k"),
    "term": refused("Einsum", [M], "does not fit", equation="ijk"),
    "sizes": refused("Einsum", [M, M], "labelled j differ", equation="ij,jk"),
    "length": refused("ViterbiDecode", [CUBE, (4, 4), (2, 4), ints(1, 4)], "length 4"),
    "tags": refused("ViterbiDecode", [CUBE, M, (2, 4), ints(1, 2)], r"transitions .* needs \(4, 4\)"),
    "function": refused("ATen", [M], "must be one of where, nonzero", operator="index"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_edges(case, device):
    check(case, device)


def test_functions_are_native(launches):
    rounding = [op(kind, "x", kind) for kind in ("Floor", "Ceil", "Round", "Sin", "Cos", "Erf")]
    ops = [*rounding, op("FloorDiv", "a b", "q"), op("Mod", "a b", "r", sign_follow_divisor=1), op("Div", "a b", "t")]
    ops += [op("Pow", "base x", "power")]
    x = np.r_[-3:3:61j, -1e6, 12345.678, 1e-20].astype("f")
    feeds = {"x": x, "a": np.arange(-32, 32) * (2**40 + 1), "b": np.tile([7, -7, 1, 2**41], 16)}
    feeds["base"] = np.tile([1e4, 0.3, -2, 1.0001], 16).astype("f")
    names = [made.output[0] for made in ops]
    got, want = results(ops, feeds, names), results(ops, feeds, names, optimize=False)
    assert launches.computed == {made.type for made in ops} and not launches.declined
    for name in names:
        np.testing.assert_allclose(
            got[name], want[name], 3e-7 * (name in ("Sin", "Cos", "power")), strict=True, err_msg=name
        )


def test_the_native_power_agrees_with_c(launches):
    edges = np.float32(
        [0, 1e-45, 1e-38, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 1.7, 2, 3, 2**24 - 1, 2**30, 3e38, np.inf, np.nan]
    )
    x, y = (grid.ravel() for grid in np.meshgrid(np.r_[edges, -edges], np.r_[edges, -edges]))
    rng = np.random.default_rng(0)
    bases = np.exp(rng.standard_normal(9999) * 10 ** rng.uniform(-6, 1.2, 9999)).astype("f")
    exponents = rng.uniform(-110, 95, 9999) / np.log(bases + (bases == 1))  # results over the whole range
    feeds = {"a": np.r_[x, bases], "b": np.r_[y, exponents].astype("f")}
    got = results([op("Pow", "a b", "y")], feeds)["y"]
    with np.errstate(all="ignore"):
        want = (feeds["a"].astype(float) ** feeds["b"].astype(float)).astype("f")
    assert launches.computed and not launches.declined
    np.testing.assert_allclose(got, want, 1.2e-7, 1.5e-45)
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))


def test_a_launch_leaves_integers_past_float64_to_numpy(launches):
    feeds = {"a": ints(2**62 + 1, 5), "b": ints(3, 2)}
    assert results([op("FloorDiv", "a b", "y")], feeds)["y"].tolist() == [(2**62 + 1) // 3, 2]
    assert launches.declined


def test_windows_masks_and_indices_are_one_launch_for_every_batch(launches, monkeypatch):
    def constant(name, *values):
        return op("GivenTensorInt64Fill", "", name, shape=[len(values)], values=values)

    ops = [
        *(
            constant(name, *values)
            for name, values in (("two", [2]), ("rest", [2, 4, 4]), ("pads", [0, 1, 0, 0, 0, 1]))
        ),
        op("Pad", "x pads", "padded", mode="wrap"),
        op("Roll", "padded two", "rolled", axes=[1]),
        op("SliceAssign", "rolled v", "assigned", axes=[2], starts=[-1], ends=[-9], steps=[-2]),
        op("CumSum", "assigned", "sums", axis=1, exclusive=1),
        op("Einsum", "sums x", "scores", equation="bij,bkl->bij"),
        op("Trilu", "scores", "masked"),
        op("ScatterND", "masked i u", "written"),
        op("Shape", "written", "batch", axes=[0]),
        op("FloorDiv", "batch two", "pairs"),
        op("Concat", "pairs rest", "shape", axis=0),
        op("Reshape", "written shape", "paired"),
        op("Range", "pairs", "numbers"),
        op("Gather", "paired numbers", "y"),
    ]
    source, compiled = net(*ops), []
    evaluator = SizeScope.evaluator
    monkeypatch.setattr(SizeScope, "evaluator", lambda *given: compiled.append(given) or evaluator(*given))
    with bf.Workspace() as ws:
        for batch in (132, 134, 136, 138):
            feeds = normal(batch, x=(batch, 3, 3), v=(2,), u=(1, 4)) | {"i": ints([1, -1])}
            assert_close(run_in(ws, source, feeds, ["y"]), results(ops, feeds, optimize=False))
    assert launches.computed >= {made.type for made in ops[3:]} and not launches.declined
    assert len(compiled) == 1  # one compilation over symbolic sizes serves all batches after the first
