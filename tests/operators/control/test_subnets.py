"""Cond, Loop and tensor arrays, in nets written by hand."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.math.linear import BatchMatMul
from blobflow.runtime.op.arguments import encode_argument
from support.native import results
from support.nets import host, net, op


def function(parameters, *ops, returns):
    body = net(*ops, outputs=returns)
    body.external_input.extend(parameters.split())
    return body


def index(name, value):
    return op("ConstantFill", "", name, value=value, dtype=int(bf.TensorProto.INT64))


POWERS = function(
    "p seen n x",
    op("ArrayWrite", "seen p", "seen"),
    op("Mul", "p x", "next"),
    op("ArrayLength", "seen", "count"),
    op("LT", "count n", "more"),
    returns="more next seen",
)
X, TRUE = np.float32([2, 3]), np.array(True)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_loop_carries_tensors_and_arrays(optimize, device):
    ops = (
        op("CreateArray", "", "a"),
        op("Loop", "go x a n x", "last a", body=POWERS),
        op("ArrayConcat", "a", "y", add_axis=1),
    )
    got = results(ops, {"go": TRUE, "x": X, "n": np.array(4)}, ["y", "last"], device=device, optimize=optimize)
    np.testing.assert_array_equal(host(got["y"]), X ** np.arange(1, 5)[:, None])
    np.testing.assert_array_equal(host(got["last"]), X**5)


@pytest.mark.parametrize("condition", [False, True])
def test_a_cond_runs_one_net(condition, device):
    nets = {
        "then_net": function("a", op("Concat", "a a", "b", axis=0), returns="b"),
        "else_net": function("c", returns="c"),
    }
    cond = op("Cond", "go x", "y", **nets)
    got = results([cond], {"go": np.array(condition), "x": X}, device=device)
    assert host(got["y"]).tolist() == [2, 3] * (1 + condition)
    assert bf.infer(net(cond), {"go": TRUE, "x": X})["y"].shape == (None,)


def test_writing_leaves_the_earlier_array_as_it_was():
    ops = [op("CreateArray", "", "a"), op("ArrayWrite", "a x", "a"), op("Negative", "x", "minus"), index("zero", 0)]
    ops += [op("ArrayWrite", "a x", "b"), op("ArrayWrite", "a minus", "c"), op("ArrayWrite", "b minus zero", "d")]
    ops += [
        op("ArraySlice", "c", "e", step=-1),
        op("ArrayErase", "c zero", "f"),
        op("ArrayInsert", "c minus zero", "g"),
    ]
    got = results([*ops, *(op("ArrayConcat", name, name.upper()) for name in "abcdefg")], {"x": X[:1]}, list("ABCDEFG"))
    assert [value.tolist() for value in got.values()] == [[2], [2, 2], [2, -2], [-2, 2], [-2, 2], [-2], [-2, 2, -2]]


ONE = [op("CreateArray", "", "a"), op("ArrayWrite", "a x", "a")]
MISTAKES = {
    "index 1 is out of range for an array of 1 tensor": [*ONE, index("i", 1), op("ArrayRead", "a i", "y")],
    "element 1 of the array has not been": [
        *ONE,
        index("i", 2),
        op("ArrayWrite", "a x i", "a"),
        op("ArrayConcat", "a", "y"),
    ],
    "past the limit of 1,000,000": [
        *ONE,
        index("i", 2**40),
        op("ArrayWrite", "a x i", "a"),
        op("ArrayLength", "a", "y"),
    ],
    "X is bool, but the array holds float32": [*ONE, op("ArrayWrite", "a go", "a"), op("ArrayLength", "a", "y")],
    "the array is empty": [ONE[0], op("ArrayConcat", "a", "y")],
    "cannot be joined": [
        *ONE,
        op("Concat", "x x", "z", axis=0),
        op("ArrayWrite", "a z", "a"),
        op("ArrayConcat", "a", "y", add_axis=1),
    ],
    "the condition must be one bool": [op("Loop", "x x", "y", body=function("a", returns="a a"))],
    'uses "go", which is neither': [op("Loop", "go x", "y", body=function("a", returns="go a"))],
    "has 1 in external_output, but needs 2": [op("Loop", "go x", "y", body=function("a", returns="a"))],
    "a distinct external_input for each of 2": [op("Loop", "go x x", "y", body=function("a a", returns="a a"))],
    "too few inputs or outputs to carry 1 value": [
        index("n", 2),
        op("ONNXWhile", "n go x", "y", body=function("i c", returns="c i")),
    ],
    r"from shape \(4,\) to \(8,\)": [
        index("n", 2),
        op("ONNXWhile", "n go x", "z y", body=function("i c a", op("Concat", "a a", "b", axis=0), returns="c b b")),
    ],
    "assertion failed: never": [op("Not", "go", "y"), op("Assert", "y", "", error_msg="never")],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(bf.Error, match=message):
        results(MISTAKES[message], {"x": X, "go": TRUE})


@pytest.mark.parametrize("disable_scopes", [0, 1])
def test_an_onnx_while_reads_the_blobs_around_it(disable_scopes, device):
    step = op("If", "early", "b", then_net=net(op("Mul", "a x", "b")), else_net=net(op("Add", "a x", "b")))
    body = function("i c a x two", op("LT", "i two", "early"), step, op("Copy", "b", "own"), returns="c b")
    looping = op("ONNXWhile", "n go x", "y", body=body, has_trip_count=1, disable_scopes=disable_scopes)
    feeds = {"n": np.array(3), "two": np.array(2), "go": TRUE, "x": X, "own": -X}
    got = results([looping, op("Copy", "own", "z")], feeds, ["y", "z"], device=device)
    np.testing.assert_array_equal(host(got["y"]), X**3 + X)
    np.testing.assert_array_equal(host(got["z"]), X**3 + X if disable_scopes else -X)
    assert bf.infer(net(looping), feeds)["y"].shape == (2,)
    assert not bf.infer(net(looping), dict.fromkeys(feeds, bf.Spec()))["y"].is_known


def test_only_a_loaded_models_while_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("blobflow.runtime.op.context.MAX_ITERATIONS", 3)
    counting = op("While", "go", "", cond_net=net(op("LT", "x end", "go")), loop_net=net(op("Add", "x x", "x")))
    feeds = {"x": np.float32([1]), "end": np.float32([30]), "go": TRUE}
    assert results([counting], feeds, ["x"])["x"] == 32
    single = net(counting, outputs="x")
    single.arg.append(encode_argument("weight_ops", 0))
    bf.save_net(single, tmp_path / "model.pb")
    with pytest.raises(bf.DataError, match="limit of 3 iterations"):
        bf.load(tmp_path / "model.pb").run(feeds)


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_computes_an_invariant_product_once_a_run(grows, device, monkeypatch):
    counted, run = [], BatchMatMul.run
    monkeypatch.setattr(BatchMatMul, "run", lambda self, *inputs: counted.append(1) or run(self, *inputs))
    body = function(
        "s i spare x w n",
        op("Negative", "x", "minus"),
        op("BatchMatMul", "minus w", "keys"),
        op("Concat", "s keys", "s", axis=0) if grows else op("Add", "s keys", "s"),
        index("one", 1),
        op("Add", "i one", "i"),
        op("LT", "i n", "more"),
        returns="more s i spare",
    )
    looping, w = net(op("Loop", "go x i x x w n", "y last same", body=body)), np.float32([[1, 2], [3, 4]])
    with bf.Workspace(device, without=["kernels"]) as ws:
        for x in (X[None], X[None] + 1, np.stack([X, -X])):
            counted.clear()
            for name, value in {"go": TRUE, "x": x, "w": w, "i": np.array(0), "n": np.array(6)}.items():
                ws.feed(name, value)
            y, same = map(host, ws.run(looping, fetch=["y", "same"]).values())
            np.testing.assert_array_equal(y, np.concatenate([x, *[-x @ w] * 6]) if grows else x - 6 * x @ w)
            np.testing.assert_array_equal(same, x)
            assert len(counted) == 1 or (device != "cpu" and len(counted) <= 2)  # a capture runs it again
