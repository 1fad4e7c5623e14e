"""Imported Paddle models learn: their gradients are right, and what they learn is saved."""

import numpy as np
import pytest

import blobflow as bf
from support.differences import as_dense, blobs_of
from support.paddle import DATA, Recorded

FOLDERS = sorted(folder for folder in DATA.iterdir() if folder.name != "read_op")  # that one has no inputs


def with_a_loss(model):
    net = bf.Net("tuned")
    inputs = {
        name: net.input(name, [n if isinstance(n, int) else None for n in x.shape], x.dtype, lod_level=x.lod_level)
        for name, x in model.inputs.items()
    }
    y = net.add_model(model, inputs, until=next(iter(model.outputs)), trainable=True)
    return net, y, net.SumElements(net.Sqr(net.Cast(y, to="double")))


def started(init, case, inputs):
    ws = bf.Workspace(optimize=False)
    ws.run(init)
    for name in inputs:
        ws.feed(name, case.inputs[name], case.lod.get(name))
    return ws


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_loss_falls_as_the_gradient_says(folder):
    case, model = Recorded(folder), bf.load(folder)
    net, _, loss = with_a_loss(model)
    gradients = bf.add_gradients(net, loss, net.params)
    with started(net.init, case, model.inputs) as ws:
        results = ws.run(net, fetch=[loss, *blobs_of(gradients)])
        weights = {name: ws.fetch(name) for name in gradients}
        slopes = {name: as_dense(found, results, weights[name]) for name, found in gradients.items()}
        change, losses = 1e-4 * results[loss].item(), []
        step = change / sum(np.square(slope, dtype=float).sum() for slope in slopes.values()).item()
        for sign in (1, -1):
            for name, weight in weights.items():
                ws.feed(name, weight + sign * step * slopes[name])
            losses.append(ws.run(net, fetch=[loss])[loss])
    assert (losses[0] - losses[1]) / 2 == pytest.approx(change, 0.02)  # the models compute in float32


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_tuned_model_is_saved_and_loaded(folder, tmp_path):
    case, model = Recorded(folder), bf.load(folder)
    net, y, loss = with_a_loss(model)
    with started(bf.add_optimizer(net, loss, "adam", lr=1e-5), case, model.inputs) as ws:
        losses = [ws.run(net, fetch=[loss])[loss] for _ in range(3)]
        bf.extract_model(net, ws, list(model.inputs), y).save(tmp_path / "tuned")
        want = ws.run(net, fetch=[y])[y]
    assert losses[0] > losses[1] > losses[2]
    tuned = bf.load(tmp_path / "tuned")
    with bf.Workspace(optimize=False) as ws:
        tuned.feed_into(ws)
        for name in tuned.inputs:
            ws.feed(name, case.inputs[name], case.lod.get(name))
        np.testing.assert_array_equal(ws.run(tuned.net, fetch=[y])[y], want)


def test_an_input_that_no_operator_reads_may_be_given(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x, float[N] idle) => (float[N] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    net, ws = bf.Net(), bf.Workspace()
    x = net.constant([1.0, -2.0])
    y = net.add_model(bf.load(tmp_path / "m.onnx"), {"x": x, "idle": x})
    assert ws.run(net, fetch=[y])[y].tolist() == [-1, 2]
