import pickle
import shutil

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.native import launch
from support import command
from support.cases import assert_describes
from support.nets import net, op
from support.paddle import DATA, PUBLIC, RECORDED, Program, Recorded

blobflow = command.blobflow


@pytest.mark.parametrize("folder", RECORDED)
def test_every_run_gives_paddles_results(folder, device):
    case, model = Recorded(folder), bf.load(folder, device)
    for _ in range(4):
        results = case.run(model)
        case.assert_matches(results)
    for name, result in results.items():
        assert_describes(model.outputs[name], result, name)


@pytest.mark.parametrize("folder", RECORDED)
def test_the_net_runs_in_a_plain_workspace(folder, device):
    case, model = Recorded(folder), bf.load(folder)
    with bf.Workspace(device, optimize=False) as ws:
        for queue in model.feed_into(ws).values():
            queue.put(*case.inputs.values())
        for name in model.inputs:
            ws.feed(name, case.inputs[name], case.lod.get(name))
        case.assert_matches(ws.run(model.net, fetch=model.outputs))


@pytest.mark.parametrize("folder", RECORDED)
def test_a_model_survives_convert_save_and_pickle(folder, device, tmp_path, blobflow):
    case, original = Recorded(folder), bf.load(folder, device)
    assert blobflow("convert", folder, "net.pb")[0] == 0
    bf.load(tmp_path / "net.pb").save(tmp_path / "saved")
    converted, saved = (bf.load(tmp_path / name, device) for name in ("net.pb", "saved"))
    for model in (converted, saved, pickle.loads(pickle.dumps(saved))):
        assert (list(model.inputs), list(model.outputs)) == (list(original.inputs), list(original.outputs))
        assert (model.inputs, model.outputs) == (original.inputs, original.outputs)
        assert model.params.keys() == original.params.keys()
        case.assert_matches(case.run(model))


@pytest.mark.parametrize("folder", RECORDED)
def test_the_net_can_be_checked_without_its_weights(folder):
    case, model = Recorded(folder), bf.load(folder)
    specs = bf.infer(model.net, model.inputs)
    for name, result in zip(model.outputs, case.outputs, strict=True):
        assert (specs[name].dtype, len(specs[name].shape)) == (result.dtype, result.ndim)
        assert_describes(specs[name], result, name)


def test_a_converted_net_keeps_the_shape_of_an_unchecked_feed(tmp_path, blobflow):
    program = Program().feed("x", [-1, 3, 8, 8], checked=False).weight("w", np.ones((2, 3, 1, 1), "f"))
    program.op("conv2d", "Input=x Filter=w", "Output=y").save(tmp_path, "y")
    for source, target in (("model.pdmodel", "a.pbtxt"), ("a.pbtxt", "b.minidb")):
        assert blobflow("convert", source, target)[0] == 0
        assert bf.load(tmp_path / target).inputs["x"].shape == ("N", 3, None, None)


@pytest.mark.parametrize("target", ["net.pbtxt", "folder", "file.minidb"])
def test_convert_writes_what_the_name_says(target, tmp_path, blobflow):
    assert blobflow("convert", DATA / "lod_text_cnn/model.pdmodel", target)[0] == 0
    case = Recorded(DATA / "lod_text_cnn")
    case.assert_matches(case.run(bf.load(tmp_path / target)))
    assert (tmp_path / target).is_dir() == (target == "folder")


def test_a_converted_net_runs_by_itself(tmp_path, blobflow):
    blobflow("convert", DATA / "mlp", "net.pbtxt")
    case, converted = Recorded(DATA / "mlp"), bf.load_net(tmp_path / "net.pbtxt")
    case.assert_matches(case.run(bf.load(tmp_path)))
    with bf.Workspace() as ws:
        ws.feed("x", case.inputs["x"])
        case.assert_matches(ws.run(converted, fetch=converted.external_output))


def test_convert_takes_nets_and_plans_to_binary_and_back(tmp_path, blobflow):
    source = net(op("Scale", "x", "y", scale=0.1), var='var { name: "x" dims: [-1, 2] }')
    for name, message, load in (("net", source, bf.load_net), ("plan", bf.PlanDef(network=[source]), bf.load_plan)):
        bf.save_net(message, tmp_path / f"{name}.pbtxt")
        assert blobflow("convert", f"{name}.pbtxt", f"{name}.pb")[0] == 0
        assert blobflow("convert", f"{name}.pb", "back.pbtxt")[0] == 0
        assert (tmp_path / f"{name}.pb").read_bytes() == message.SerializeToString()
        assert load(tmp_path / "back.pbtxt") == message


def test_convert_joins_a_caffe2_pair(tmp_path, blobflow):
    (tmp_path / "pair").mkdir()
    bf.save_net(net(op("GivenTensorFill", "", "w", shape=[2], values=[2.0, 3.0])), tmp_path / "pair/init_net.pb")
    bf.save_net(net(op("Mul", "x w", "y")), tmp_path / "pair/predict_net.pb")
    assert blobflow("convert", "pair", "one.pbtxt")[0] == 0
    assert bf.load(tmp_path / "one.pbtxt").run({"x": np.ones(2, "f")})["y"].tolist() == [2, 3]


@pytest.mark.parametrize("target", ["old.pb", "new/folder"])
def test_a_failed_convert_writes_nothing(target, tmp_path, blobflow):
    weights = shutil.copytree(DATA / "mlp", tmp_path / "model") / "model.pdiparams"
    weights.write_bytes(weights.read_bytes()[:-4])
    (tmp_path / "old.pb").write_bytes(b"earlier")
    status, out, err = blobflow("convert", "model", target)
    assert (status, out) == (1, "") and "cut short" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "old.pb"]
    assert (tmp_path / "old.pb").read_bytes() == b"earlier"


def test_check_takes_a_program(blobflow):
    status, out, _ = blobflow("check", DATA / "lod_text_cnn/model.pdmodel")
    assert status == 0 and "lod_level=1" in out


@pytest.mark.parametrize("name", ["crnn_lstm", "db_detector", "tensor_plumbing", "transformer_encoder"])
def test_shapes_made_of_constants_and_other_shapes_do_not_break_a_segment(name):
    model = bf.load(DATA / name)
    Recorded(DATA / name).run(model)
    assert not model._fetches[None, False].executor._cursors


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="no public models")
def test_the_classifier_is_one_segment_with_every_batch_norm_in_a_convolution(launches, monkeypatch):
    monkeypatch.setattr(launch, "tile", lambda jobs, *_: jobs)  # so that each kernel is an entry
    model = bf.load(PUBLIC / "ch_ppocr_mobile_v2.0_cls")
    Recorded(PUBLIC / "ch_ppocr_mobile_v2.0_cls").run(model)
    (segment,) = model._fetches[None, False].executor._first.segments.values()
    assert segment.following is None and sum("Conv+SpatialBN" in label for label in launches.kernels) == 35
    assert model.inputs["x"].shape == ("N", 3, None, None)
    assert [result.shape for result in model.run({"x": np.zeros((1, 3, 32, 100), "f")}).values()] == [(1, 2)]
