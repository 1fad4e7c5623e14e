"""Ways around what a model lacks: `outputs=`, `--fetch`, a user's rule, and a description without weights."""

import json

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers.imported_model import unknown_types
from blobflow.importers.paddle.rules import USER_RULES
from support.command import blobflow  # noqa: F401
from support.nets import net, op
from support.paddle import Program, unpacked

X, W = np.float32([[1, -2]]), np.float32([[1, 2], [3, 1]])
HIDDEN = X @ W


def paddle(folder):
    program = Program().feed("x", [-1, 2]).feed("extra", [-1]).weight("w", W).weight("v", W)
    program.op("mul", "X=x Y=w", "Out=h").op("unheard_of", "X=h Y=extra,v", "Out=y", gain=2.0)
    return program.save(folder, "y")


def pair(folder):
    fills = [op("GivenTensorFill", "", "w", shape=[2, 2], values=W.ravel().tolist()), op("UnheardOfFill", "", "v")]
    bf.save_net(net(*fills), folder / "init_net.pb")
    bf.save_net(
        net(op("MatMul", "x w", "h"), op("UnheardOf", "h extra v", "y"), outputs="y"), folder / "predict_net.pb"
    )
    return folder


def rewritten(name):
    """A model that blobflow has written, in which one operator is then given an unknown type."""

    def make(folder):
        from blobflow.importers import import_model
        from blobflow.importers.net_files import as_single_net
        from blobflow.importers.predictor import save_model

        model = import_model(paddle(folder), None, None, ["h"])
        model.net.op.append(op("UnheardOf", "h", "y"))
        model.outputs = ["y"]
        bf.save_net(as_single_net(model), folder / name) if name.endswith(".pb") else save_model(model, folder / name)
        return folder / name

    return make


FORMATS = {"paddle": paddle, "pair": pair, "single net": rewritten("one.pb"), "predictor": rewritten("one.minidb")}


@pytest.mark.parametrize("make", FORMATS.values(), ids=list(FORMATS))
def test_outputs_stop_before_an_unsupported_operator(make, tmp_path, blobflow):  # noqa: F811
    path = make(tmp_path)
    with pytest.raises(bf.NetError, match="(?i)unheard_?of(.|\n)*outputs=.* or --fetch"):
        bf.load(path)
    model = bf.load(path, outputs=["h", "x"])
    assert (list(model.inputs), list(model.params), list(model.outputs)) == (["x"], ["w"], ["h", "x"])
    np.testing.assert_array_equal(model.run({"x": X})["h"], HIDDEN)
    with pytest.raises(bf.NetError, match='asked for "hh", but has no such blob'):
        bf.load(path, outputs=["hh"])
    np.save(tmp_path / "x.npy", X)
    assert blobflow("run", path, "--feed", "x=x.npy", "--fetch", "h", "-o", "out.npz")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["h"], HIDDEN)


def test_outputs_keep_a_loop_that_they_need(tmp_path):
    whole = bf.load(unpacked(3, "swaps", tmp_path))
    x = np.ones((3, 4), "f")
    for part in (bf.load(tmp_path, outputs="fetch_name_1"), bf.Model(whole, outputs=["fetch_name_1"])):
        np.testing.assert_array_equal(part.run({"x": x})["fetch_name_1"], 8 * x)


@pytest.mark.parametrize("outputs", [[], 3, [None]])
def test_outputs_must_be_names(outputs, tmp_path):
    with pytest.raises(bf.NetError, match="outputs= must list"):
        bf.load(paddle(tmp_path), outputs=outputs)


def test_a_user_adds_a_rule(tmp_path, monkeypatch):
    with pytest.raises(bf.NetError, match=r"bf.paddle_rule.*outputs=\['h'\]"):
        bf.load(paddle(tmp_path))
    monkeypatch.setitem(USER_RULES, "unheard_of", None)  # so that it is removed afterwards

    @bf.paddle_rule("unheard_of")
    def translate(net, X, Y: "list[str]", Out, *, gain=1.0):
        net.op("Scale", [net.op("Add", [X, Y[0]])], Out, scale=gain)

    results = bf.load(tmp_path).run({"x": X, "extra": np.float32([1, 2])})
    np.testing.assert_array_equal(results["y"], 2 * (HIDDEN + [1, 2]))


@pytest.mark.parametrize("release", [2, 3])
@pytest.mark.parametrize("command", ["check", "inspect"])
def test_a_program_is_described_without_its_weights(release, command, tmp_path, blobflow):  # noqa: F811
    arguments = command, unpacked(release, "Buffered", tmp_path), "--json", "--device", "cpu"
    _, whole, _ = blobflow(*arguments)
    (tmp_path / "model.pdiparams").unlink()
    code, bare, warning = blobflow(*arguments)
    assert code == 0 and "has no weights beside it" in warning
    if command == "inspect":
        assert json.loads(bare) == json.loads(whole)
    else:
        assert all(blob in json.loads(whole)["blobs"] for blob in json.loads(bare)["blobs"])
    with pytest.raises(bf.DataError, match="neither model.pdiparams nor"):
        bf.load(tmp_path)


def test_a_net_that_an_operator_ignores_may_use_any_operator():
    nets = {name: net(op(f"In_{name}", "x", "y")) for name in ("step_net", "backward_step_net")}
    recurrent = bf.OpDef(type="RecurrentNetwork", arg=[{"name": name, "n": inner} for name, inner in nets.items()])
    assert unknown_types([net(recurrent)]) == {"In_step_net": 1}
