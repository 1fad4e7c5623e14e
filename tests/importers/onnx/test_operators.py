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


def matches_onnx_runtime(path, feeds, device="cpu"):
    assert_same(bf.load(path, device).run(feeds).values(), in_onnx_runtime(path, feeds))


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("factor", [1 / 3, 1.7])
def test_nearest_cells_at_a_factor_that_float32_rounds_up(factor, coordinates, device, tmp_path):
    options = f'nearest_mode = "floor", coordinate_transformation_mode = "{coordinates}"'
    text = f"g (float[N, W] x) => (float[] y) {{ y = Resize <{options}> (x, , scales) }}"
    path = saved(tmp_path / "m.onnx", text, scales=np.float32([1, factor]))
    matches_onnx_runtime(path, {"x": normal(2, 30)}, device)


def test_a_signal_needs_no_axis_for_its_imaginary_part(tmp_path):
    text = "g (float[N, T] x) => (float[] y) { y = STFT(x, step, window) }"
    matches_onnx_runtime(saved(tmp_path / "m.onnx", text, step=np.int64(5), window=normal(20)), {"x": normal(2, 50)})


def test_the_angle_of_the_origin_is_zero(device, tmp_path):
    path = saved(tmp_path / "m.onnx", "g (float[N] a, float[N] b) => (float[] y) { q = Div(a, b)  y = Atan(q) }")
    a, b = np.float32([[0, 0, -1, 2, np.nan], [0, 3, 0, 1, 0]])
    assert_same(bf.load(path, device).run({"a": a, "b": b}).values(), [np.arctan2(a, b)])


def test_a_body_ends_a_loop_that_has_no_condition(tmp_path):
    text = """g (float[N] x) => (float[] y) { y = Loop(five, , x)
        <body = b (int64 i, bool c, float[] p) => (bool d, float[] q) { d = Less(i, two)  q = Add(p, p) }> }"""
    matches_onnx_runtime(saved(tmp_path / "m.onnx", text, five=np.int64(5), two=np.int64(2)), {"x": normal(3)})


@pytest.mark.parametrize(
    "node, opset",
    [
        ("y = Softmax <axis = 0> (u)", 21),
        ("y = Softmax <axis = 0> (u)", 12),
        ("y = Unsqueeze(u, last)", 21),
        ("v = Unsqueeze(u, last)  y = Squeeze(v, last)", 21),
        ("y = Flatten <axis = -1> (u)", 21),
        ("y, places = TopK(u, two)", 21),
        ("y, rest = Split <axis = -1, num_outputs = 2> (u)", 21),
        ("sizes = Shape <start = -1> (u)  y = Expand(u, sizes)", 21),
    ],
)
def test_the_rank_may_depend_on_the_batch_size(node, opset, device, tmp_path):
    text = f"g (float[N, 5, 1] x) => (float[] y) {{ u = Squeeze(x)  {node} }}"
    model = bf.load(path := saved(tmp_path / "m.onnx", text, opset, last=np.int64([-1]), two=np.int64([2])), device)
    for feeds in ({"x": normal(batch, 5, 1)} for batch in (3, 1)):
        assert_same(model.run(feeds).values(), in_onnx_runtime(path, feeds))


def test_a_scalar_input_stays_one(tmp_path):
    model = bf.load(saved(tmp_path / "m.onnx", "g (float[N] x, float gain) => (float[] y) { y = Mul(x, gain) }"))
    feeds = {"x": normal(3), "gain": np.array(2, np.float32)}
    assert model.inputs["gain"].shape == ()
    assert_same(exported_results(model, feeds, tmp_path, sizes="own"), [2 * feeds["x"]])


def test_float16_is_computed_in_float32_and_rounded_once(device, tmp_path):
    text = """g (float16[N, 4, H, W] x) => (float16[] y, float16[] z) {
        c = Conv(x, w)  large = Mul(c, most)  y = Div(large, most)  u = Squeeze(y)  z = Relu(u) }"""
    x, w = normal(2, 4, 5, 5).astype(np.float16), normal(3, 4, 3, 3).astype(np.float16)
    model = bf.load(saved(tmp_path / "m.onnx", text, w=w, most=np.float16(60_000)), device)
    wide = saved(tmp_path / "wide.onnx", text.replace("float16", "float"), w=w.astype("f"), most=np.float32(60_000))
    wanted = [y.astype(np.float16) for y in in_onnx_runtime(wide, {"x": x.astype("f")})]
    assert [op.type for op in model.net.op].count("Cast") == 3
    assert_same(model.run({"x": x}).values(), wanted, rtol=1e-3)


@pytest.mark.parametrize("node", ["y = GRU <hidden_size = 2> (u, w, r)", "y = Transpose <perm = [2, 0, 1]> (u)"])
def test_an_operator_of_one_rank_settles_it(node, tmp_path):
    text = f"g (float[T, 1, N, 4] x) => (float[] z) {{ u = Squeeze(x)  {node}  z = Hardmax <axis = 0> (y) }}"
    path = saved(tmp_path / "m.onnx", text, w=normal(1, 6, 4), r=normal(1, 6, 2))
    matches_onnx_runtime(path, {"x": normal(3, 1, 2, 4)})


@pytest.mark.parametrize("upper", [0, 1])
def test_a_triangle_with_a_computed_diagonal_exports(upper, tmp_path):
    text = f"g (float[N, H, W] x, int64 k) => (float[] y) {{ y = Trilu <upper = {upper}> (x, k) }}"
    path, feeds = saved(tmp_path / "m.onnx", text), {"x": normal(2, 3, 5), "k": np.array(1, np.int64)}
    assert_same(exported_results(bf.load(path), feeds, tmp_path, sizes="own"), in_onnx_runtime(path, feeds))
