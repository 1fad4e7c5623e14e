"""Models with free sizes, against ONNX Runtime. test_node_cases.py has ONNX's own cases."""

import numpy as np
import pytest

import blobflow as bf
from support.exported import assert_same, exported_results, in_onnx_runtime
from support.onnx_models import FREE, feeds_for, normal, saved


@pytest.mark.parametrize("name", FREE)
def test_a_model_matches_at_every_size(name, device, tmp_path):
    text, opset, weights = FREE[name]
    model = bf.load(path := saved(tmp_path / "m.onnx", text, opset, **weights), device)
    for size in range(3 if device == "cpu" else 1):  # the CPU compiles a family of shapes, and then binds it
        feeds = feeds_for(text, size)
        assert_same(model.run(feeds).values(), in_onnx_runtime(path, feeds))


@pytest.mark.parametrize("name", ["indices", "cubic align_corners , sizes", "gru that resets first", "branch"])
def test_an_imported_model_exports(name, tmp_path):
    text, opset, weights = FREE[name]
    model, feeds = bf.load(saved(tmp_path / "m.onnx", text, opset, **weights)), feeds_for(text, 1)
    assert_same(exported_results(model, feeds, tmp_path, sizes="own"), model.run(feeds).values())


def test_long_integer_sums_are_exact(tmp_path):
    x, w = np.full((1, 1024, 3, 3), 255, np.uint8), np.full((1, 1024, 3, 3), 127, np.int8)
    w[0, 0, 0, 0] = 126
    path = saved(tmp_path / "m.onnx", "g (uint8[1, 1024, 3, 3] x) => (int32[] y) { y = ConvInteger(x, w) }", w=w)
    assert bf.load(path).run({"x": x})["y"].item() == 255 * (127 * w.size - 1)


def test_axes_may_be_fed(device, tmp_path):
    path = saved(tmp_path / "m.onnx", "g (float[2, 3] x, int64[1] a) => (float[] y) { y = ReduceSum(x, a) }")
    model, x = bf.load(path, device), normal(2, 3)
    for axis in (0, -1, 0):
        assert_same(model.run({"x": x, "a": np.int64([axis])}).values(), [x.sum(axis, keepdims=True)])
    with pytest.raises(bf.ShapeError, match="ReduceSum.*axis=2 is out of range"):
        model.run({"x": x, "a": np.int64([2])})


def test_one_name_may_stand_for_two_sizes(tmp_path):
    text = """g (float[n, 2] a, float[n, 2] b) => (int64[] y) {
        rows = Shape <end = 1> (b)  shape = Concat <axis = 0> (rows, rest)  c = Reshape(a, shape)  y = Shape(c) }"""
    model = bf.load(saved(tmp_path / "m.onnx", text, rest=np.int64([-1])))
    assert model.run({"a": normal(6, 2), "b": normal(3, 2)})["y"].tolist() == [3, 4]


def test_an_imported_model_can_be_fine_tuned(tmp_path):
    text = "g (float[N, 3] x) => (float[] y) { h = Gemm <transB = 1> (x, w, b)  y = Gelu(h) }"
    model, net = bf.load(saved(tmp_path / "m.onnx", text, w=normal(2, 3), b=normal(2))), bf.Net()
    y = net.add_model(model, {"x": net.input("x", (None, 3))}, trainable=True)
    net.output(loss=net.SumElements(net.Sqr(y)))
    with bf.Workspace() as ws:
        ws.run(bf.add_optimizer(net, "loss", lr=0.01))
        ws.feed("x", normal(8, 3))
        losses = [ws.run(net) or float(ws.fetch("loss")) for _ in range(5)]
    assert losses == sorted(losses, reverse=True) and losses[0] > losses[-1]
