"""A training step on a GPU is one graph, which the host feeds without waiting for it."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.execute import replay
from blobflow.tools.bench.nets import training

STEPS = 6


@pytest.fixture
def replays(monkeypatch):
    """The operator types of each graph that is launched."""
    launched, launch = [], replay._Recording.replay

    def noting(recording, env):
        launched.append([part.call.node.type for part in recording.owner().parts])
        launch(recording, env)

    monkeypatch.setattr(replay._Recording, "replay", noting)
    return launched


def classifier(method):
    net = bf.Net("classifier")
    x, labels = net.input("x", (8, 6)), net.input("labels", (8,), np.int32)
    y, _ = net.Dropout(net.Tanh(net.PRelu(x, net.param("slope", 6, 0.5))), is_test=0, outputs=["y", "mask"])
    p, loss = net.SoftmaxWithLoss(y, labels, outputs=["p", "loss"])
    net.Accuracy(p, labels, name="accuracy")
    bf.add_optimizer(net, loss, method, 0.1)
    return net


def step(ws, net, turn, labels=None):
    rng = np.random.default_rng(turn)
    ws.feed("x", rng.standard_normal((8, 6), np.float32))
    ws.feed("labels", rng.integers(0, 6, 8, np.int32) if labels is None else labels)
    return ws.run(net, fetch=["loss", "accuracy", "mask", "slope"])


@pytest.mark.parametrize("method", ["sgd", "adam", "adagrad"])
def test_a_replayed_step_is_the_plain_one(method, device, replays):
    net, masks = classifier(method), set()
    with bf.Workspace(device) as ours, bf.Workspace("cpu", optimize=False) as plain:
        ours.run(net.init)
        plain.run(net.init)
        for turn in range(STEPS):
            replays.clear()
            got = step(ours, net, turn)
            masks.add(got["mask"].tobytes())
            for name, want in step(plain, net, turn).items():
                np.testing.assert_allclose(got[name], want, rtol=1e-5, atol=1e-6, strict=True, err_msg=name)
    assert len(masks) == STEPS
    assert [{"Dropout", "SoftmaxWithLoss", "PReluGradient"} <= set(types) for types in replays] == [True] * (
        device != "cpu"
    )


def test_a_bad_label_leaves_the_weights_as_they_were(device):
    net = classifier("adam")
    with bf.Workspace(device) as ws:
        ws.run(net.init)
        slope = [step(ws, net, turn)["slope"] for turn in range(STEPS)][-1]
        with pytest.raises(bf.Error, match=r"\(SoftmaxWithLoss\): label 6 at position 7 is outside \[0, 6\)"):
            step(ws, net, 0, np.arange(8, dtype=np.int32).clip(1) - 1)
        np.testing.assert_array_equal(ws.fetch("slope"), slope)


def test_lenet_from_a_reader_is_one_graph(device, replays, tmp_path):
    net, loss = training.lenet(training.write_records(tmp_path / "db", 2 * training.BATCH))
    with bf.Workspace(device) as ours, bf.Workspace("cpu", optimize=False) as plain:
        for ws in (ours, plain):
            ws.run(net.init)
        got, want = (ws.run(net, 4, fetch=[loss])[loss] for ws in (ours, plain))
    np.testing.assert_allclose(got, want, rtol=1e-4)
    assert device == "cpu" or {"Conv", "ConvGradient", "FCGradient", "MomentumSGDUpdate"} <= set(replays[-1])


def test_a_readers_labels_are_checked_without_a_download(simulated, tmp_path):
    net, _ = training.lenet(training.write_records(tmp_path / "db", training.BATCH))
    with bf.Workspace("gpu") as ws:
        ws.run(net.init)
        ws.run(net, 2, fetch=())
    assert simulated.downloads == 0
