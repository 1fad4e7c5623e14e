"""Parameters, optimizers, fine-tuning, and models out of trained nets."""

import runpy

import numpy as np
import pytest

import blobflow as bf
from support import command
from support.command import ROOT
from support.databases import write
from support.nets import net, op
from support.training import classifier, weights

blobflow = command.blobflow

START = np.arange(-5, 7, dtype=np.float32).reshape(4, 3) / 4


def trained(step, runs, device="cpu", init=None, **feeds):
    ws = bf.Workspace(device)
    for name, value in feeds.items():
        ws.feed(name, value)
    ws.run(step.init if init is None else init)
    ws.run(step, runs)
    return ws


def descend(gradient, method, lr, rate=lambda i: 1, weight_decay=0, momentum=0, nesterov=False, **more):
    """Five steps from START, as the textbooks write them."""
    w, m, v = START.astype(np.float64), 0, 0
    beta1, beta2, epsilon = more.get("beta1", 0.9), more.get("beta2", 0.999), more.get("epsilon", 1e-5)
    for t in range(1, 6):
        g, a = gradient(w) + weight_decay * w, lr * rate(t - 1)
        if method == "sgd":
            m = momentum * m + a * g
            w = w - (a * g + momentum * m if nesterov else m)
        elif method == "adagrad":
            v = v + g**2
            w = w - a * g / (np.sqrt(v) + epsilon)
        else:
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            w = w - a * np.sqrt(1 - beta2**t) / (1 - beta1**t) * m / (np.sqrt(v) + epsilon)
    return w


RULES = [
    ("sgd", {}),
    ("sgd", {"weight_decay": 0.5}),
    ("sgd", {"momentum": 0.8}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("adam", {}),
    ("adam", {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1, "weight_decay": 0.1}),
    ("adagrad", {"epsilon": 0.01}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("method, arguments", RULES)
def test_each_method_follows_its_formula(device, method, arguments, sparse, dtype):
    step = bf.Net()
    w = step.param("w", init=START, dtype=dtype)
    off = (step.Gather(w, [[2], [0]]) if sparse else w) - 3
    bf.add_optimizer(step, step.SumElements(off * off), method, 0.05, **arguments)
    rows = np.array([[1], [0], [1], [0]]) if sparse else 1
    expected = descend(lambda w: 2 * (w - 3) * rows, method, 0.05, **arguments)
    np.testing.assert_allclose(trained(step, 5, device).fetch(w), expected, rtol=1e-5, atol=1e-6)
    if sparse and not arguments.keys() & {"momentum", "weight_decay"}:
        assert step.to_proto().op[-2].type in ("ScatterWeightedSum", "SparseAdam", "SparseAdagrad")


@pytest.mark.parametrize(
    "policy, arguments, rate",
    [
        ("step", {"stepsize": 2, "gamma": 0.5}, lambda i: 0.5 ** (i // 2)),
        ("exp", {"gamma": 0.5}, lambda i: 0.5**i),
        ("inv", {"gamma": 1, "power": 2}, lambda i: (1 + i) ** -2),
        ("poly", {"max_iter": 5, "power": 1}, lambda i: 1 - i / 5),
        ("linearWarmup", {"num_iter": 2, "start_multiplier": 0.5}, lambda i: min(1, 0.5 + i / 4)),
        ("constantWarmup", {"num_iter": 2, "multiplier": 0.1}, lambda i: 0.1 if i < 2 else 1),
    ],
)
def test_a_policy_starts_at_step_zero(policy, arguments, rate):
    step = bf.Net()
    w = step.param("w", init=START)
    bf.add_optimizer(step, step.SumElements(w * w), lr=0.1, policy=policy, **arguments)
    np.testing.assert_allclose(trained(step, 5).fetch(w), descend(lambda w: 2 * w, "sgd", 0.1, rate), rtol=1e-5)


@pytest.mark.parametrize("weights_from", ["init", "feed"])
def test_a_netdef(weights_from):
    step = net(op("Mul", "w w", "squares"), op("SumElements", "squares", "loss"))
    if weights_from == "init":
        init = net(op("GivenTensorFill", "", "w", shape=[4, 3], values=START), op("ConstantFill", "", "unused"))
        assert bf.add_optimizer(step, "loss", "adam", 0.1, init=init) is init
        ws = trained(step, 5, init=init)
    else:
        ws = trained(step, 5, init=bf.add_optimizer(step, "loss", "adam", 0.1, params="w"), w=START)
    np.testing.assert_allclose(ws.fetch("w"), descend(lambda w: 2 * w, "adam", 0.1), rtol=1e-5, atol=1e-6)


def test_groups_of_weights_that_share_a_gradient():
    step = bf.Net()
    a, b, c = (step.param(name, init=START) for name in "abc")
    frozen = step.param("frozen", init=START, trainable=False)
    gradients = bf.add_gradients(step, step.SumElements(step.Sum(a, b, c, frozen)))
    bf.add_optimizer(step, gradients, lr=0.1, momentum=0.5, params=[a, b])
    bf.add_optimizer(step, gradients, "adagrad", 0.2)  # the rest
    ws = trained(step, 5)
    for name in "ab":
        np.testing.assert_allclose(ws.fetch(name), descend(np.ones_like, "sgd", 0.1, momentum=0.5), atol=1e-6)
    np.testing.assert_allclose(ws.fetch(c), descend(np.ones_like, "adagrad", 0.2), atol=1e-6)
    assert (ws.fetch(frozen) == START).all()


@pytest.mark.parametrize("as_proto", [False, True])
@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"loss": "squares"}, "must be a scalar"),
        ({"method": "adma"}, 'did you mean "adam"'),
        ({"lr": -0.1}, "lr must be a number above 0"),
        ({"weight_decay": float("nan")}, "weight_decay must be a number from 0"),
        ({"method": "adam", "momentum": 0.9}, 'has no argument "momentum"'),
        ({"method": "adam", "beta1": 1}, "must be below 1"),
        ({"momentum": 1}, "must be below 1"),
        ({"nesterov": True}, "needs a momentum"),
        ({"policy": "step", "stepsize": 5}, "needs stepsize and gamma"),
        ({"policy": "step", "stepsize": 0, "gamma": 0.5}, "stepsize of at least 1"),
        ({"params": ["w", "aside"]}, 'no gradient of the loss reaches "aside"'),
        ({"params": "ww"}, 'did you mean "w"'),
        ({"params": "squares"}, "the net itself writes it"),
        ({"params": []}, "params is empty"),
    ],
)
def test_a_mistake_leaves_both_nets_as_they_were(arguments, cause, as_proto):
    built = bf.Net()
    w = built.param("w", init=START)
    built.Relu(built.param("aside", 3))
    built.SumElements(built.Mul(w, w, name="squares"), name="loss")
    step = built.to_proto() if as_proto else built
    before = str(built.to_proto()), str(built.init), list(built)
    with pytest.raises(bf.Error, match=cause):
        bf.add_optimizer(step, **{"loss": "loss", **arguments}, init=built.init)
    assert (str(built.to_proto()), str(built.init), list(built)) == before
    bf.add_optimizer(step, "loss", lr=0.1, init=built.init)
    np.testing.assert_allclose(trained(step, 1, init=built.init).fetch("w"), 0.8 * START, rtol=1e-6)


def test_a_label_out_of_range_leaves_the_weights(tmp_path, device):
    step = classifier(write(tmp_path / "db", 50), classes=30, shuffle=False)
    ws = trained(step, 3, device)
    before = weights(ws), ws.fetch("w1_first_moment").tobytes()
    with pytest.raises(bf.DataError, match="SoftmaxWithLoss.*label 30"):
        ws.run(step)
        ws.fetch("loss")
    assert (weights(ws), ws.fetch("w1_first_moment").tobytes()) == before and ws.fetch("iter") == 3


def test_parameters_start_as_they_are_told(tmp_path):
    step = bf.Net()
    step.param("matrix", (50, 12))
    step.param("vector", 3)
    step.param("ones", (2,), 1)
    step.param("normal", (500,), "GaussianFill", mean=5, std=0.1, dtype=np.float64)
    step.param("given", init=[[1.5, 2]], trainable=False)
    step.param("table", init=np.arange(3))
    assert step.params == ["matrix", "vector", "ones", "normal"] and step["given"].spec.shape == (1, 2)
    bf.save_net(step.init, tmp_path / "init.pbtxt")
    ws = trained(step, 0, init=bf.load_net(tmp_path / "init.pbtxt"))
    assert 0.45 < abs(ws.fetch("matrix")).max() <= 0.5 and abs(ws.fetch("normal") - 5).max() < 0.5
    assert [ws.fetch(name).tolist() for name in ("vector", "ones", "given")] == [[0, 0, 0], [1, 1], [[1.5, 2]]]
    assert all(ws.fetch(blob).dtype == blob.dtype for blob in step)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({}, "needs a shape"),
        ({"shape": (None, 3)}, "must be whole numbers"),
        ({"shape": 3, "init": START}, r"init has \(4, 3\)"),
        ({"shape": 3, "init": "XaviarFill"}, 'did you mean "XavierFill"'),
        ({"shape": 3, "init": "Relu"}, "not a fill"),
        ({"shape": 3, "init": "MSRAFill"}, "needs at least 2"),
        ({"shape": 3, "std": 1}, "init names none"),
    ],
)
def test_a_bad_parameter(arguments, cause):
    step = bf.Net()
    with pytest.raises(bf.Error, match=f'param "w".*(?s:.*){cause}'):
        step.param("w", **arguments)
    assert "w" not in step and not step.init.op


X = np.random.default_rng(0).normal(3, 2, (16, 2, 2, 2)).astype(np.float32)
LABELS = np.arange(16, dtype=np.int32) % 3


def normalising():
    """Scale in place, SpatialBN, Dropout, FC, softmax."""
    step = bf.Net("normalising")
    x, label = step.input("x", (None, 2, 2, 2)), step.input("label", (None,), np.int32)
    mean, var = step.param("mean", 2), step.param("var", 2, 1)
    learned = step.param("scale", 2, 1), step.param("bias", 2)
    y = step.Scale(x, scale=2, name="doubled")
    step.Relu(y, outputs=y)
    y, *_ = step.SpatialBN(y, *learned, mean, var, is_test=0, outputs=["y", mean, var, "saved_mean", "saved_std"])
    y = step.Dropout(y, is_test=0, name="features")
    step.SoftmaxWithLoss(step.FC(y, step.param("w", (3, 8)), step.param("b", 3)), label, outputs=["p", "loss"])
    bf.add_optimizer(step, "loss", lr=0.1)
    return step, trained(step, 4, x=X, label=LABELS)


@pytest.mark.parametrize("source", ["workspace", "checkpoint"])
def test_an_extracted_model_predicts_in_test_mode(tmp_path, source):
    step, ws = normalising()
    ws.save(tmp_path / "saved")
    bf.extract_model(step, ws if source == "workspace" else tmp_path / "saved", "x", "p").save(tmp_path / "model")
    model = bf.load(tmp_path / "model")
    assert [op.type for op in model.net.op] == ["Scale", "Relu", "SpatialBN", "Dropout", "FC", "Softmax"]
    assert set(model.params) == {"scale", "bias", "mean", "var", "w", "b"} and ws.fetch("mean").min() > 1
    assert model.inputs["x"].shape == ("N", 2, 2, 2) and model.outputs["p"].shape == ("N", 3)
    scale, bias, mean, var = (ws.fetch(name).reshape(2, 1, 1) for name in ("scale", "bias", "mean", "var"))
    y = (np.maximum(2 * X[:5], 0) - mean) / np.sqrt(var + 1e-5) * scale + bias
    scores = np.exp(y.reshape(5, 8) @ ws.fetch("w").T + ws.fetch("b"))
    np.testing.assert_allclose(model.run({"x": X[:5]})["p"], scores / scores.sum(1, keepdims=True), rtol=1e-5)


def test_what_a_model_can_and_cannot_be_made_of(tmp_path):
    step, ws = normalising()
    assert bf.extract_model(step, ws, "doubled", "p").net.op[0].type == "SpatialBN"
    assert bf.extract_model(step, ws, ["x", "label"], "loss").run({"x": X, "label": LABELS})["loss"] > 0
    reader = classifier(write(tmp_path / "db", 50))
    for arguments, cause in [
        ((step, ws, "x", "loss"), 'need "label", which is fed'),
        ((step, ws, ["x", "label"], "p"), 'do not depend on the input "label"'),
        ((step, ws, "x", "pp"), 'no blob "pp"'),
        ((step, bf.Workspace(), "x", "p"), "run the init net first"),
        ((reader, trained(reader, 1), "image", "loss"), 'need "label", which Read reads'),
    ]:
        with pytest.raises(bf.NetError, match=cause):
            bf.extract_model(*arguments)


@pytest.mark.parametrize("trainable, moved", [(False, []), (True, ["scale", "bias"]), (["bias"], ["bias"])])
def test_fine_tuning_moves_only_what_is_trainable(device, trainable, moved):
    model = bf.extract_model(*normalising(), "x", "p")
    step = bf.Net()
    images, label = step.input("doubled", (None, 2, 2, 2)), step.input("label", (None,), np.int32)
    features = step.add_model(model, images, until="features", trainable=trainable)
    assert "w" not in step and set(step.params) == set(moved)
    _, loss = step.SoftmaxWithLoss(step.FC(features, step.param("w", (3, 8)), step.param("b", 3)), label)
    bf.add_optimizer(step, loss, lr=0.1)
    ws = trained(step, 1, device, doubled=X, label=LABELS)
    np.testing.assert_allclose(ws.fetch(features), model.run({"x": X}, fetch="features")["features"], atol=1e-5)
    kept = ("scale", "bias", "mean", "var")
    assert [name for name in kept if (ws.fetch(name) != model.params[name]).any()] == moved
    assert (ws.fetch(images) == X).all() and ws.fetch("b").any()


def test_adding_a_model_twice_or_wrongly():
    source = bf.Workspace()
    source.feed("w", np.float32([1, 2]))
    in_place = net(op("Scale", "w", "w", scale=2.0), op("Mul", "x w", "x"))
    model = bf.extract_model(in_place, source, "x", "x")
    step = bf.Net()
    x = step.input("x", (2,))
    once = step.add_model(model, x)
    before = str(step.to_proto()), str(step.init), list(step)
    for arguments, cause in [
        ({}, "prefix="),
        ({"prefix": "b/", "until": "y"}, 'no blob "y"'),
        ({"prefix": "b/", "trainable": ["ww"]}, 'did you mean "w"'),
        ({"prefix": "b/", "inputs": {}}, '"x" is not given'),
        ({"prefix": "b/", "inputs": {"x": once, "w": "absent"}}, "does not exist"),
        ({"model": "a/path"}, "bf.load"),
    ]:
        with pytest.raises(bf.Error, match=cause):
            step.add_model(**{"model": model, "inputs": once, **arguments})
        assert (str(step.to_proto()), str(step.init), list(step)) == before
    with pytest.raises(bf.ShapeError):
        step.add_model(model, step.input("wide", (3,)), prefix="b/")
    twice = step.add_model(model, once, prefix="b/")
    ws = trained(step, 2, x=np.ones(2, np.float32))
    assert [ws.fetch(name).tolist() for name in (x, "w", twice)] == [[1, 1], [1, 2], [4, 16]]


def test_the_digits_examples(blobflow, capsys):
    folder = ROOT / "examples/digits"

    def accuracy(script):
        runpy.run_path(str(folder / script))
        return float(capsys.readouterr().out.split()[-1])

    runpy.run_path(str(folder / "make_databases.py"))
    status, out, _ = blobflow("run", folder / "init.pbtxt", folder / "train.pbtxt", "--checkpoint", "checkpoint")
    assert status == 0 and "accuracy" in out
    assert accuracy("predict.py") >= 0.97
    assert accuracy("fine_tune.py") >= 0.95


def test_a_stand_in_for_a_feed_is_not_trained():
    shapes = {"w": [2, 3], "b": [2], "data": [1]}
    init = net(*(op("ConstantFill", "", name, shape=shape) for name, shape in shapes.items()))
    step = net(op("FC", "data w b", "y"), op("SumElements", "y", "loss"))
    with pytest.raises(bf.NetError, match='"data" is the data of a layer'):
        bf.add_optimizer(step, "loss", init=init)
    with pytest.raises(bf.NetError, match="a pair of indices and values"):
        bf.add_optimizer(step, {"w": []}, init=init, params="w")
    bf.add_optimizer(step, "loss", init=init, params=["w", "b"])
    assert {"w", "b", "data"} & {name for operator in step.op for name in operator.output} == {"w", "b"}
