"""ONNX files as people have them: with external weights, damaged, or with what blobflow lacks."""

import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

import blobflow as bf
from support.command import blobflow  # noqa: F401
from support.onnx_models import normal, onnx, parsed, saved

LAYER = "g (float[N, 100] x) => (float[] y) { h = MatMul(x, w)  y = Relu(h) }"
W, X = normal(100, 90), normal(2, 100)


def assert_is_the_layer(model):
    np.testing.assert_allclose(model.run({"x": X})["y"], np.maximum(X @ W, 0), atol=1e-4)


def with_external_weights(folder, **entries):
    model = parsed(LAYER, w=W)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "model.pb"])
def test_a_file_or_its_folder_loads(name, tmp_path):
    model = bf.load(saved(tmp_path / name, LAYER, w=W))
    assert dict(model.inputs) == {"x": bf.Spec(("N", 100), np.float32)} and list(model.params) == ["w"]
    assert model.run({"x": X}, fetch="h")["h"].shape == (2, 90)
    for each in (model, bf.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert_is_the_layer(each)


@pytest.mark.parametrize("form", ["floats", "constant", "input", "unsorted", "opset 6"])
def test_other_ways_to_write_it(form, tmp_path):
    model = parsed(LAYER, 6 if form == "opset 6" else 21, w=W)
    graph = model.graph
    if form == "floats":
        graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, W.shape, W.ravel()))
    elif form == "constant":
        graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=graph.initializer.pop()))
    elif form == "unsorted":
        graph.node.reverse()
    else:
        graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    onnx.save(model, tmp_path / "m.onnx")
    assert_is_the_layer(bf.load(tmp_path / "m.onnx"))
    assert list(bf.load(tmp_path / "m.onnx").inputs) == ["x"]


def test_a_weight_can_become_an_input(tmp_path):
    model = bf.load(saved(tmp_path / "m.onnx", LAYER, w=W), inputs=["x", "w"])
    assert not model.params and not model.run({"x": X, "w": W * 0})["y"].any()


def test_weights_of_four_bits_are_dequantized(tmp_path):
    model = parsed("g (float[] x) => (float[] y) { y = DequantizeLinear(w, x) }")
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 1, 7]))
    onnx.save(model, tmp_path / "m.onnx")
    assert bf.load(tmp_path).run({"x": np.float32(2)})["y"].tolist() == [-16, 2, 14]


def test_loading_holds_the_weights_once(tmp_path):
    bf.load(saved(tmp_path / "small.onnx", LAYER, w=W))
    path = saved(tmp_path / "m.onnx", LAYER, w=np.zeros((100, 50_000), np.float32))
    tracemalloc.start()
    bf.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * path.stat().st_size


def test_external_weights_load_also_from_a_download_cache(tmp_path):
    assert_is_the_layer(bf.load(with_external_weights(tmp_path / "blobs")))
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"{name}.hash")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}.hash")
    assert_is_the_layer(bf.load(tmp_path / "snapshot"))


@pytest.mark.parametrize("location", ["../other/m.data", "ABSOLUTE", "link"])
def test_external_weights_stay_in_the_models_folder(location, tmp_path):
    outside = with_external_weights(tmp_path / "other").with_name("m.data")
    path = with_external_weights(tmp_path / "model", location=outside if location == "ABSOLUTE" else location)
    (tmp_path / "model" / "link").symlink_to(outside)
    with pytest.raises(bf.Error, match="m.onnx.*outside"):
        bf.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "cut short"),
        ({"length": 1 << 60}, "cut short"),
        ({"length": 400}, "does not fit its dims"),
        ({"offset": "x"}, "does not fit"),
        ({"location": "gone"}, "gone, which is missing"),
    ],
)
def test_bad_external_weights_are_refused(entries, message, tmp_path):
    with pytest.raises(bf.DataError, match=f'(?s)m.onnx.*"w".*{message}'):
        bf.load(with_external_weights(tmp_path, **entries))


def test_tensors_cannot_claim_the_same_bytes_over_and_over(tmp_path):
    model = onnx.load(with_external_weights(tmp_path), load_external_data=False)
    other = model.graph.initializer.add(name="v", dims=[90, 99], data_type=1, data_location="EXTERNAL")
    other.external_data.add(key="location", value="./m.data")
    model.graph.node[1].CopyFrom(onnx.helper.make_node("MatMul", ["h", "v"], ["y"]))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bf.DataError, match="overlaps"):
        bf.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("weights", [W, W[:, :2]], ids=["large", "small"])
def test_a_cut_file_and_claimed_sizes_are_refused(weights, tmp_path):
    data = parsed(LAYER, w=weights).SerializeToString()
    for size in {0, 1, 2, len(data) // 2, *range(len(data) - 24, len(data) - 9)}:  # the rest is an unused opset
        (tmp_path / "m.onnx").write_bytes(data[:size])
        with pytest.raises(bf.DataError, match="m.onnx is (cut short|empty)"):
            bf.load(tmp_path / "m.onnx")
    model = parsed(LAYER, w=weights)
    model.graph.initializer[0].dims[1] = 1 << 30
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(bf.DataError, match='"w": its data does not fit'):
        bf.load(tmp_path / "m.onnx")


def test_a_pointer_in_place_of_the_file_is_named(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(bf.DataError, match="LFS"):
        bf.load(tmp_path)


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    text = """g (float[N, 1, 4, 4] x, float[N, 2, 2, 2] grid) => (float[] y) {
        h = Relu(x)  a = own.Magic(h)  b = own.Magic(a)  c = GridSample <mode = "cubic"> (x, grid)
        d = Cast <to = 16> (x)  e = TfIdfVectorizer(b)  y = Sum(c, d, e)  unused = own.Unused(x) }"""
    with pytest.raises(bf.NetError) as refusal:
        bf.load(path := saved(tmp_path / "m.onnx", text))
    lines = ["TfIdfVectorizer, own.Magic (2 times)", "Cast with the type bfloat16", "GridSample with mode='cubic'"]
    assert refusal.value.details == lines and "outputs=['h']" in refusal.value.hint
    assert bf.load(path, outputs=["h"]).run({"x": np.ones((1, 1, 4, 4), "f")})["h"].all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z)", 'node 0 .Relu.*reads "z"'),
        ("y = Relu(x, x)", "2 inputs"),
        ("y = Relu <alpha = 1.0> (x)", 'attribute "alpha"'),
        ("y = Softmax <axis = 1.0> (x)", "must be of type INT"),
        ("y = Concat(x)", 'lacks the attribute "axis"'),
        ("a = Relu(y)  y = Relu(a)", "computed from itself"),
        ("y = Relu(x)  y = Abs(x)", 'two nodes give "y"'),
        (
            'm = ReduceMax(x)  c = IsNaN(m)  y = If(c) <then_branch = t () => ("") {}, else_branch = e () => ("") {}>',
            "output without a name",
        ),
        ("s = Constant <value_ints = [1000000, 1000000, 1000000]> ()  y = ConstantOfShape(s)", "too large"),
    ],
)
def test_a_malformed_graph_is_refused(body, message, tmp_path):
    with pytest.raises(bf.NetError, match=f"m.onnx.*{message}"):
        bf.load(saved(tmp_path / "m.onnx", f"g (float[2] x) => (float[] y) {{ {body} }}"))


@pytest.mark.parametrize(("last", "message"), [("Relu", "more operators than the limit"), ("own.f0", "recursive")])
def test_functions_cannot_expand_without_end(last, message, tmp_path):
    calls = [*(f"own.f{at + 1}" for at in range(20)), last]
    head = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    functions = (f"{head} f{at} (x) => (y) {{ a = {call}(x)  y = {call}(a) }}" for at, call in enumerate(calls))
    with pytest.raises(bf.NetError, match=message):
        bf.load(saved(tmp_path / "m.onnx", "g (float[2] x) => (float[] y) { y = own.f0(x) }" + "".join(functions)))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.onnx", LAYER, w=W)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(bf.DataError, match='"onnx" extra'):
        bf.load(path)


def test_the_commands_take_it(blobflow, tmp_path):  # noqa: F811
    path = with_external_weights(tmp_path / "model")
    np.save("x.npy", X)
    for target in ("m.pb", "m.minidb", "m.onnx"):
        assert blobflow("convert", path, target)[0] == 0
        assert_is_the_layer(bf.load(target))
    assert blobflow("run", path, "--data", "x.npy", "-o", "y.npz")[0] == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], np.maximum(X @ W, 0), atol=1e-4)
    shutil.copy(path, "bare.onnx")
    for command in ("check", "inspect"):
        for model in (path, "bare.onnx"):
            status, output, _ = blobflow(command, model)
            assert status == 0 and ", 90)" in output
