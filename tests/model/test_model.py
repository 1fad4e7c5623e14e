"""`bf.load` and `Model`."""

import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers import is_model
from blobflow.operators.data.saved import writing
from blobflow.proto.saved_pb2 import MetaNetDef
from blobflow.runtime.devices import get_device, hand_out
from support.conformance import DATA, PUBLIC, Recorded
from support.nets import host, net, op
from support.real_caffe2 import needs_caffe2, run_caffe2

MOBILE, PREDICTOR = DATA / "data" / "mobile_export", DATA / "data" / "predictor_minidb"
W, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([1, -50])
X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = np.maximum(X @ W.T + B, 0)
LAYERS = op("FC", "x w b", "h"), op("Relu", "h", "y")


def fill(name, array):
    array = np.asarray(array)
    return op(
        "GivenTensorFill" if array.dtype.kind == "f" else "GivenTensorIntFill",
        "",
        name,
        shape=array.shape,
        values=array.ravel(),
    )


WEIGHTS = fill("w", W), fill("b", B)


def write_pair(folder, init=WEIGHTS, predict=LAYERS, names="init_net.pb predict_net.pb", **fields):
    folder.mkdir(exist_ok=True)
    for name, written in zip(names.split(), (net(*init), bf.NetDef(op=predict, **fields)), strict=True):
        bf.save_net(written, folder / name)
    return folder


@pytest.fixture
def model(tmp_path, device):
    return bf.load(write_pair(tmp_path / "pair"), device)


def assert_predicts(model):
    results = model.run({"x": X})
    assert list(results) == ["y"]
    np.testing.assert_array_equal(results["y"], Y, strict=True)


def scenario(folder):
    expected = np.load(folder / "expected.npz")
    return dict(np.load(folder / "inputs.npz")), next(expected[key] for key in expected if key.endswith("/prob"))


@pytest.mark.parametrize("path", [MOBILE, MOBILE / "predict_net.pb", PREDICTOR, PREDICTOR / "model.minidb"])
def test_caffe2s_exports(path, device):
    feeds, want = scenario(path if path.is_dir() else path.parent)
    model = bf.load(path, device)
    assert (list(model.inputs), list(model.outputs)) == (["data"], ["prob"])
    assert list(model.params)[:4] == ["conv_w", "conv_b", "fc_w", "fc_b"] and "data" not in model.params
    np.testing.assert_allclose(model.run(feeds)["prob"], want, atol=1e-5)


def test_specs():
    mobile, predictor = bf.load(MOBILE), bf.load(PREDICTOR)
    assert mobile.inputs["data"] == bf.Spec(("N", None, None, None), np.float32)
    assert predictor.inputs["data"] == bf.Spec(("N", 1, 8, 8), np.float32)
    assert mobile.outputs["prob"] == predictor.outputs["prob"] == bf.Spec(("N", 16), np.float32)


@pytest.mark.skipif(not PUBLIC.exists(), reason="the model zoo's files are not here")
def test_the_zoos_style_transfer():
    model = bf.load(PUBLIC / "style_transfer_crayon")
    assert {name: spec.dtype for name, spec in model.inputs.items()} == {"data_int8_bgra": np.uint8}
    image = Recorded.load(PUBLIC / "cases" / "style_transfer_crayon.npz").inputs
    assert model.run(image)["styled_int8_bgra"].shape[::3] == (1, 4)


@pytest.mark.skipif(not PUBLIC.exists(), reason="the model zoo's files are not here")
def test_the_zoos_squeezenet(tmp_path):
    case = Recorded.load(PUBLIC / "cases" / "squeezenet.npz")
    weights = [fill(name, value) for name, value in case.seeded.items() if name != "data"]
    bf.save_net(net(*weights, op("ConstantFill", "", "data", shape=[1])), tmp_path / "exec_net.pb")
    (tmp_path / "predict_net.pb").symlink_to(PUBLIC / "squeezenet" / "predict_net.pb")
    model = bf.load(tmp_path)
    assert list(model.inputs) == ["data"]
    case.assert_matches(model.run({"data": case.seeded["data"]}, fetch=case.outputs))


@pytest.mark.parametrize(
    "names",
    [
        "init_net.pbtxt predict_net.pbtxt",
        "a_init_net.pb a_predict_net.pbtxt",
        "init_net_v2.pb predict_net_v2.pb",
        "exec_net.pb predict_net.pb",
        "a_init_net.pb predict_net.pb",
        "model_init.pb model.pb",
        "init.pb predict.pb",
    ],
)
def test_usual_names(tmp_path, names):
    write_pair(tmp_path, names=names)
    assert is_model(tmp_path)
    assert_predicts(bf.load(tmp_path))
    assert_predicts(bf.load(tmp_path / names.split()[1]))


def test_folders_without_exactly_one_model(tmp_path):
    assert not is_model(tmp_path) and not is_model(tmp_path / "no") and not is_model(MOBILE / "predict_net.pb")
    assert not is_model(DATA / "data" / "mnist_lmdb" / "train.lmdb") and is_model(PREDICTOR / "model.minidb")
    with pytest.raises(bf.DataError, match="holds no model"):
        bf.load(tmp_path)
    with pytest.raises(bf.DataError, match="holds blobs, but no model"):
        bf.load(DATA / "data" / "save_chunked" / "saved.minidb")
    write_pair(tmp_path, names="a_init_net.pb a_predict_net.pb")
    write_pair(tmp_path, init=[fill("w", -W), fill("b", B)], names="b_init_net.pb b_predict_net.pb")
    with pytest.raises(bf.DataError, match="holds 2 models: a_predict_net.pb, b_predict_net.pb"):
        bf.load(tmp_path)
    assert_predicts(bf.load(tmp_path / "a_predict_net.pb"))
    (tmp_path / "a_predict_net.pb").unlink()
    (tmp_path / "b_init_net.pb").unlink()
    with pytest.raises(bf.DataError, match="holds a_init_net.pb, but no predict net"):
        bf.load(tmp_path)


STAND_INS = {
    "none": [],
    "mobile": [fill("x", [[0.0]])],
    "constant": [op("ConstantFill", "", "x", shape=[1])],
    "full constant": [op("ConstantFill", "", "x", shape=[4, 3], value=1.0)],
    "one element": [fill("x", [0.5])],
    "example": [fill("x", X + 1)],
}


@pytest.mark.parametrize("stand_in", STAND_INS.values(), ids=list(STAND_INS))
@pytest.mark.parametrize("listed", ["", "x w b", "w unused b x"])
def test_inputs_are_told_from_weights(tmp_path, stand_in, listed):
    model = bf.load(write_pair(tmp_path, [*WEIGHTS, *stand_in], external_input=listed.split()))
    assert (list(model.inputs), list(model.params)) == (["x"], ["w", "b"])
    assert_predicts(model)
    with pytest.raises(bf.NetError, match='no feed is given for the input "x"'):
        model.run({})


def zeros(name, *shape):
    return op("ConstantFill", "", name, shape=shape)


ROLES = {
    "zero weights": ([zeros("w", 1, 3), zeros("b", 1), zeros("x", 1)], LAYERS, "x"),
    "second input": ([zeros("x", 1), zeros("z", 1)], [op("Add", "x z", "y")], "x z"),
    "one of two has a stand-in": ([zeros("z", 1)], [op("Add", "x z", "y")], "x z"),
    "twins": ([*WEIGHTS, fill("x", [1.0]), fill("z", [1.0])], [*LAYERS, op("Add", "y z", "y")], "x z"),
    "two examples": ([*WEIGHTS, fill("x", X), fill("z", Y)], [*LAYERS, op("Add", "y z", "y")], "x z"),
    "an example for a second tower": ([*WEIGHTS, fill("z", X)], [*LAYERS, op("FC", "z w b", "t")], "x z"),
    "an example of ids": ([fill("w", W), fill("i", [1, 0])], [op("Gather", "w i", "t"), op("Mul", "x t", "y")], "i x"),
    "an example of as many rows": ([zeros("x", *X.shape), fill("z", X)], [op("Mul", "x z", "y")], "x z"),
    "a random example": ([*WEIGHTS, op("UniformFill", "", "z", shape=[1])], [*LAYERS, op("Add", "y z", "y")], "x z"),
    "a table of another size": ([zeros("x", 1, *X.shape), fill("z", X)], [op("Mul", "x z", "y")], "x"),
    "positions": ([fill("w", W), fill("i", [0, 1])], [op("Gather", "w i", "t"), op("Mul", "x t", "y")], "x"),
    "a matrix of as many rows": ([zeros("x", len(X), len(X)), fill("m", X)], [op("MatMul", "x m", "y")], "x"),
    "scalar": ([fill("s", [2.0]), zeros("x", 1)], [op("Sub", "s x", "y")], "x"),
    "zero beside a mark": ([fill("s", [0.0]), fill("x", [[0.0]])], [op("Add", "x s", "y")], "x"),
    "zero shift": ([zeros("s", 3)], [op("Add", "x s", "y", broadcast=1)], "x"),
    "index": ([fill("i", [0]), zeros("x", 1)], [op("Gather", "x i", "y")], "x"),
    "ids": ([fill("w", W), fill("i", [0]), fill("n", [1])], [op("SparseLengthsSum", "w i n", "y")], "i n"),
    "nested": ([*WEIGHTS, zeros("x", 1)], [op("If", "c", "y", then_net=net(*LAYERS))], "c x"),
}


@pytest.mark.parametrize(("init", "predict", "inputs"), ROLES.values(), ids=list(ROLES))
def test_harder_roles(tmp_path, init, predict, inputs):
    assert list(bf.load(write_pair(tmp_path, init, predict)).inputs) == inputs.split()


def test_inputs_can_be_named(tmp_path):
    write_pair(tmp_path, [zeros("x", 1), zeros("z", 1)], [op("Add", "x z", "y")])
    np.testing.assert_array_equal(bf.load(tmp_path, inputs=["x"]).run({"x": X})["y"], X)


def test_any_blob_is_fetched_and_a_parameter_overridden(model):
    results = model.run({"x": X, "b": B + 1}, fetch=["h", "w", "x", "b"])
    assert list(results) == ["h", "w", "x", "b"]
    for got, want in zip(results.values(), (X @ W.T + B + 1, W, X, B + 1), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert_predicts(model)


def test_results_are_the_callers_own_and_feeds_are_never_stale(tmp_path, device):
    aliases = op("Alias", "x", "x"), op("Alias", "w", "v"), op("Relu", "x", "y"), op("Alias", "y", "z")
    model = bf.load(write_pair(tmp_path, [fill("w", W)], aliases), device)
    x = X.copy()
    read_only = x.view()
    read_only.setflags(write=False)
    for feed in (x, read_only, read_only):
        x += 1
        results = model.run({"x": feed}, fetch=["x", "y", "z", "w", "v"])
        for name, result in results.items():
            np.testing.assert_array_equal(result, W if name in "wv" else x)
            result[...] = -1
    np.testing.assert_array_equal(x, X + 3)


def test_gpu_feeds_give_gpu_results(model, device):
    gpu = get_device("cpu" if device == "cpu" else "gpu:0")
    results = model.run({"x": hand_out(gpu.upload(X), copy=True)}, fetch=["y", "w"])
    assert [isinstance(result, np.ndarray) for result in results.values()] == [device == "cpu"] * 2
    np.testing.assert_array_equal(host(results["y"]), Y)


def test_lod_and_other_forms_of_feed(model):
    np.testing.assert_array_equal(model.run({"x": X}, lod={"x": [[0, 1, 4]]})["y"], Y)
    np.testing.assert_array_equal(model.run({"x": np.asfortranarray(X)})["y"], Y)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"feeds": X}, "feeds must be a dict"),
        ({"feeds": {"X": X}}, 'no input or parameter "X"\n.*did you mean "x"'),
        ({"feeds": {"x": X, "h": X}}, 'no input or parameter "h"'),
        ({"feeds": {"x": X.astype(float)}}, 'feed "x" is float64, but the model takes float32'),
        ({"feeds": {"x": X, "b": [1, 2]}}, 'feed "b" is int64, but the model takes float32'),
        ({"feeds": {"x": None}}, 'feed "x": .*not NoneType'),
        ({"feeds": {"x": X.T}}, 'X has 4 features(?s:.*)X = "x"'),
        ({"feeds": {"x": X}, "fetch": ["Y"]}, 'no such blob\n.*did you mean "y"'),
        ({"feeds": {"x": X}, "lod": [[0, 4]]}, "lod must map names"),
        ({"feeds": {"x": X}, "lod": {"x": [[0, 9]]}}, 'feed "x": level 0 of the lod'),
    ],
)
def test_bad_calls(tmp_path, arguments, cause):
    model = bf.load(write_pair(tmp_path))
    with pytest.raises(bf.Error, match=cause):
        model.run(**arguments)
    assert_predicts(model)


def test_threads_do_not_meet(tmp_path):
    model = bf.load(write_pair(tmp_path, predict=[op("Scale", "b", "b", scale=2.0), op("FC", "x w b", "y")]))
    feeds = [X[: i % 4 + 1] + i for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(feeds, pool.map(lambda x: model.run({"x": x}), feeds), strict=True):
            np.testing.assert_array_equal(results["y"], x @ W.T + 2 * B)


def test_pickling_needs_no_files(tmp_path, device):
    write_pair(tmp_path / "pair", [*WEIGHTS, op("CreateCounter", "", "c", init_count=3)])
    pickled = pickle.dumps(bf.load(tmp_path / "pair", device))
    shutil.rmtree(tmp_path / "pair")
    model = pickle.loads(pickled)
    assert_predicts(model)
    assert model.params["c"].count == 3 and not model.params["w"].flags.writeable


@pytest.mark.parametrize("device", ["cpu", "auto", None])
def test_cuda_options_need_no_gpu(tmp_path, device):
    init, predict = net(*WEIGHTS), net(*LAYERS)
    for operator in (*init.op, *predict.op):
        operator.device_option.device_type, operator.device_option.device_id = 1, 99
    assert_predicts(bf.load(write_pair(tmp_path, init.op, predict.op), device))
    with pytest.raises(bf.DeviceError, match="GPU 99"):
        bf.load(tmp_path, "gpu:99")


def marked(proto):
    proto.device_option.device_type = 1
    return proto


DOUBLE = op("Scale", "x", "y", scale=2.0)
ALWAYS = op("ConstantFill", "", "always", shape=[1], value=1, dtype=5)
MARKED_FOR_A_GPU = {
    "net": marked(net(DOUBLE)),
    "operator": net(marked(op("Scale", "x", "y", scale=2.0))),
    "copy": net(op("CopyCPUToGPU", "x", "there"), op("Scale", "there", "y", scale=2.0)),
    "branch": net(ALWAYS, op("If", "always", then_net=marked(net(DOUBLE)))),
    "operator in a branch": net(ALWAYS, op("If", "always", then_net=net(marked(op("Scale", "x", "y", scale=2.0))))),
}


@pytest.mark.parametrize("predict", MARKED_FOR_A_GPU.values(), ids=list(MARKED_FOR_A_GPU))
def test_a_model_that_is_marked_for_a_gpu_runs_with_or_without_one(tmp_path, device, predict):
    (tmp_path / "init_net.pb").write_bytes(marked(net(fill("w", W))).SerializeToString())
    (tmp_path / "predict_net.pb").write_bytes(predict.SerializeToString())
    model = bf.load(tmp_path)
    model.save(tmp_path / "saved")
    for each in (model, bf.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(each.run({"x": X}, fetch="y")["y"], 2 * X)
    if device != "cpu" and predict is MARKED_FOR_A_GPU["net"]:
        assert model.outputs["y"].device == "gpu:0"


SAVE = op("Save", "w", db="out", db_type="minidb")
FORBIDDEN = {
    "save": (SAVE, "may not write"),
    "nested save": (op("If", "w", then_net=net(SAVE)), "may not write"),
    "log": (op("Print", "w", to_file=1), "may not write"),
    "load": (op("Load", "", "v", db="../other"), "outside its folder"),
    "open": (op("CreateDB", "", "v", db="../other"), "outside its folder"),
    "probe": (op("DBExists", "", "v", db_name="../other"), "outside its folder"),
}


@pytest.mark.parametrize(("operator", "cause"), FORBIDDEN.values(), ids=list(FORBIDDEN))
def test_a_model_stays_in_its_folder(tmp_path, operator, cause):
    for init, predict in (([*WEIGHTS, operator], LAYERS), (WEIGHTS, [*LAYERS, operator])):
        with pytest.raises(bf.NetError, match=cause):
            bf.load(write_pair(tmp_path, init, predict))
    assert len(os.listdir(tmp_path)) == 2


def test_saving_follows_no_link_that_came_with_the_folder(tmp_path, model):
    (tmp_path / "saved_model.minidb").symlink_to(tmp_path / "other")
    with pytest.raises(bf.DataError, match="it is a link"):
        model.save(tmp_path)
    assert not (tmp_path / "other").exists()


def test_an_init_net_may_load_from_its_folder(tmp_path):
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(*WEIGHTS, op("Save", "w b", db="weights.minidb", db_type="minidb")))
    assert_predicts(bf.load(write_pair(tmp_path, [op("Load", db="weights.minidb", load_all=1)])))


def test_missing_operators_are_listed_together(tmp_path):
    predict = op("Zeta", "x", "y"), op("If", "c", then_net=net(op("Beta"))), op("Zeta", "y", "y")
    with pytest.raises(bf.NetError, match="needs 3 operators that blobflow lacks: AlphaFill, Beta, Zeta"):
        bf.load(write_pair(tmp_path, [op("AlphaFill", "", "w")], predict))


def test_a_large_init_net(tmp_path):
    w = np.random.default_rng(0).random((100_000, 3), np.float32)
    init = fill("w", w), op("Negative", "w", "w"), zeros("b", len(w)), fill("table", np.arange(5000))
    write_pair(tmp_path, init)
    tracemalloc.start()
    params = bf.load(tmp_path).params
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = (tmp_path / "init_net.pb").read_bytes()
    assert list(params) == ["w", "b", "table"] and peak < 3 * len(whole)
    np.testing.assert_array_equal(params["w"], -w, strict=True)
    (tmp_path / "init_net.pb").write_bytes(whole[:1_200_000])
    with pytest.raises(bf.NetError, match="init_net.pb is neither a whole binary"):
        bf.load(tmp_path)
    init[0].arg[0].ints[0] = 1 << 30
    with pytest.raises(bf.ShapeError, match="but there are 300000(?s:.*)init_net.pb"):
        bf.load(write_pair(tmp_path, init))


def export(path, names, db_type="minidb"):
    """The predictor scenario again, with a copy of its export under each name."""
    with bf.Workspace(root=PREDICTOR) as ws:
        ws.run(net(op("Load", db="model.minidb", load_all=1)))
        blobs, meta = dict(ws.blobs), MetaNetDef()
    for name in names:
        named = MetaNetDef.FromString(blobs["!!META_NET_DEF"])
        for entry in (*named.nets, *named.blobs):
            entry.key += f"_{name}"
        meta.MergeFrom(named)
    writing.save_blobs(path, db_type, blobs | {"!!META_NET_DEF": meta.SerializeToString()})
    return path


def test_named_exports(tmp_path):
    feeds, want = scenario(PREDICTOR)
    one, two = export(tmp_path / "one", ["a"], "lmdb"), export(tmp_path / "two", ["a", "b"])
    assert is_model(one)
    for model in (bf.load(one), bf.load(two, name="b")):
        np.testing.assert_allclose(model.run(feeds)["prob"], want, atol=1e-5)
    with pytest.raises(bf.DataError, match='2 exports: "a", "b"\n.*name='):
        bf.load(two)


@pytest.mark.parametrize("name", ["new/folder", "file.minidb", "pair"])
def test_save_and_load_again(tmp_path, model, device, name):
    write_pair(tmp_path / "pair", [fill("w", -W), fill("b", B)])
    model.save(tmp_path / name)
    again = bf.load(tmp_path / name, device)
    assert (again.inputs, again.outputs, again.net) == (model.inputs, model.outputs, model.net)
    assert_predicts(again)
    assert {"init_net.pb", "predict_net.pb"} <= set(os.listdir(tmp_path / "pair"))


def test_a_model_without_parameters_is_saved(tmp_path):
    bf.load(write_pair(tmp_path, [], [op("Negative", "x", "y")])).save(tmp_path / "saved")
    np.testing.assert_array_equal(bf.load(tmp_path / "saved").run({"x": X})["y"], -X)


def test_a_failed_save_leaves_things_as_they_were(tmp_path):
    bf.load(write_pair(tmp_path / "good")).save(tmp_path / "saved")
    unsaveable = bf.load(write_pair(tmp_path / "bad", [*WEIGHTS, op("CreateBlobsQueue", "", "q")]))
    for name in ("saved", "new/folder"):
        with pytest.raises(bf.DTypeError, match='"q" is a QUEUE'):
            unsaveable.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["bad", "good", "saved"]
    assert_predicts(bf.load(tmp_path / "saved"))


def test_a_cut_or_damaged_saved_model_is_refused(tmp_path):
    bf.load(write_pair(tmp_path / "pair")).save(tmp_path)
    file = tmp_path / "saved_model.minidb"
    whole = file.read_bytes()
    for data in (b"", whole[: whole.index(b"b#%0") - 8], whole.replace(b"Relu", b"Tanh")):
        file.write_bytes(data)
        with pytest.raises(bf.DataError, match="saved_model.minidb.* (cut short|damaged)"):
            bf.load(tmp_path)


@needs_caffe2
def test_real_caffe2_loads_a_saved_model(tmp_path):
    dtypes = ["float64", "float16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64"]
    casts = [op("Cast", "w", dtype, to=dtype) for dtype in dtypes]
    init = *WEIGHTS, *casts, op("GivenTensorStringFill", "", "text", shape=[1], values=[b"a"])
    pair = write_pair(tmp_path / "pair", init, external_input=["x", "w", "b", "unused"], external_output=["y"])
    bf.load(pair).save(tmp_path)
    np.save(tmp_path / "x.npy", X)
    script = f"""
from caffe2.python.predictor import predictor_exporter
net = predictor_exporter.prepare_prediction_net("saved_model.minidb", "minidb")
workspace.FeedBlob("x", np.load("x.npy"))
workspace.RunNet(net)
assert workspace.FetchBlob("text").tolist() == [b"a"]
np.savez("back.npz", **{{name: workspace.FetchBlob(name) for name in {["y", *dtypes]}}})
"""
    run_caffe2(script, tmp_path)
    for name, got in np.load(tmp_path / "back.npz").items():
        np.testing.assert_array_equal(got, Y if name == "y" else W.astype(name), strict=True)
