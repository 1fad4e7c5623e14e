import contextlib
import json
import math
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import numpy as np
import pytest

import blobflow as bf
from blobflow.tools.bench.harness import Figure, Settings, Skip, Worker, against
from blobflow.tools.bench.nets import engines, inference, zoo
from blobflow.tools.bench.nets.engines import BLOBFLOW, ONNX_RUNTIME, OPENVINO, Timing, Trial

ONES = [np.ones(4, np.float32)]


@pytest.fixture
def settings(tmp_path):
    """Settings that select one held-out model: a dense layer over a sequence of free length."""
    net, folder = bf.Net(), tmp_path / "models/dense"
    weights = net.param("w", (3, 4), np.ones((3, 4), np.float32))
    y = net.FC(net.input("x", (None, None, 4)), weights, net.param("b", 3), axis=2, name="y")
    with bf.Workspace() as ws:
        ws.run(net.init)
        folder.parent.mkdir()
        bf.extract_model(net, ws, inputs="x", outputs=y).save(folder)
    entry = {"name": "x", "dtype": "float32", "shape": [1, 20, 4], "free_axes": [0, 1]}
    (folder / "spec.json").write_text(json.dumps({"held_out": True, "inputs": [entry]}))
    return Settings(tmp_path, 1, 0, None, None, paddle_models=folder.parent, models=["dense"], batch_sizes=[2])


@pytest.fixture
def model(settings):
    return zoo.find(settings)[0]


def test_n4_times_blobflow_when_no_peer_can_run(settings):
    figures = {figure.what: figure for figure in inference.n4(settings)}
    assert not any(figure.failed for figure in figures.values())
    assert figures["dense (held out), batch 2: OpenVINO"].goal.startswith("skipped")
    assert figures["dense (held out), batch 2: Model.run"].goal == "unchecked: no peer ran"
    assert figures["dense (held out), batch 2: share of the float32 peak"].value > 0


def test_an_unknown_model_lists_the_known_ones(settings):
    with pytest.raises(Skip, match="no model dens; the models are dense, caffe2_resnet50"):
        zoo.find(replace(settings, models=["dens"]))


def test_feeds_and_flops_follow_the_spec(model):
    assert model.feeds(3)["x"].shape == (3, 20, 4) and model.feeds(1, 7)["x"].shape == (1, 7, 4)
    assert 2 * 20 * 4 * 3 <= model.flops() <= 2 * 20 * 5 * 3
    ids = replace(model, inputs=[zoo.Input("ids", "int32", [1, 99], range=[5, 7])]).feeds(2)["ids"]
    assert ids.dtype == np.int32 and set(ids.flat) == {5, 6}


def test_a_recorded_input_is_tiled(model):
    recorded = np.arange(8, dtype=np.float32).reshape(1, 2, 4)
    np.savez(model.folder / "case.npz", **{"in/x": recorded})
    np.testing.assert_array_equal(model.feeds(2)["x"], np.tile(recorded, (2, 10, 1)))


def test_no_shape_repeats_until_the_new_ones_are_timed(model, monkeypatch):
    lengths, seen = inference.new_lengths(model.length, 1000), []
    monkeypatch.setattr(Trial, "load", lambda _: lambda feeds: seen.append(feeds["x"].shape[1]) or ONES)
    assert engines.at_new_shapes(Trial(BLOBFLOW, model), lengths).repeated_milliseconds is not None
    assert sorted(seen[: len(lengths)]) == list(range(10, 31))


@pytest.mark.parametrize(
    ("precision", "peer", "ours", "failed"),
    [
        ("float32", 1, 1.0001, False),
        ("float32", 1, 1.01, True),
        ("float32", 1, math.nan, True),
        ("bf16", 1, 1.01, False),
        ("bf16", 1, 1.1, True),
        ("bf16", 1.1, 1.1, False),
    ],
)
def test_results_are_checked_against_float32(model, precision, peer, ours, failed):
    def measure(trial):
        return Timing(1, [ONES[0] * (ours if trial.engine == BLOBFLOW else peer)])

    comparison = inference.Comparison("N4", "net", measure, None if precision == "float32" else ONES)
    assert comparison.peer(Trial(OPENVINO, model, precision)).value == 1
    assert comparison.ours(Trial(BLOBFLOW, model, precision)).failed == failed


def test_a_wrong_shape_is_an_infinite_error():
    assert inference.relative_error([np.ones((1, 4))], ONES) == inference.relative_error([], ONES) == math.inf


def test_detections_are_compared_in_any_order():
    rows = np.random.default_rng(0).uniform(1, 2, (101, 6)).astype("f") * np.float32([1, 0.1, 99, 99, 99, 99])
    assert inference.relative_error([rows[:0:-1]], [rows[:100]], detects=True) == 0
    for wrong in (rows[:80], rows[:0], rows * np.float32([1, 1.01, 1, 1, 1, 1]), rows * math.nan):
        assert inference.relative_error([wrong], [rows], detects=True) > 1e-3


def test_new_lengths_keep_to_the_models_multiple():
    assert sorted(inference.new_lengths(128, 1000, 32)) == [64, 96, 128, 160, 192]


def test_a_peer_gets_its_fastest_thread_setting(model, monkeypatch):
    monkeypatch.setattr(inference, "default_threads", lambda: 8)
    comparison = inference.Comparison("N4", "net", lambda trial: Timing({8: 3, 4: 1, 1: 2}[trial.threads], ONES))
    assert comparison.peer(Trial(ONNX_RUNTIME, model)).what == "net: ONNX Runtime (4 threads)"


def test_a_summary_meets_no_target_while_a_case_is_missing():
    peer = Figure("N4", "peer", 8, "ms")
    ratios = [against(Figure("N4", f"{ms}: Model.run", ms, "ms"), [peer], 1) for ms in (1, 4, None)]
    mean, worst = inference.summary("N4", "all", ratios[:2])
    assert (mean.value, mean.met, worst.value, worst.what) == (pytest.approx(4), True, 2, "all: worst, 4")
    assert [figure.met for figure in inference.summary("N4", "all", ratios)] == [False, False]


def test_a_worker_keeps_its_process_until_it_crashes():
    with contextlib.closing(Worker()) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(BrokenProcessPool):
            worker.call(os._exit, 1)
        assert worker.call(os.getpid) != first


def test_the_peers_are_imported_without_telemetry(tmp_path):
    stand_ins = {
        "openvino_telemetry": "raise SystemExit('imported')",
        "openvino": "try:\n    import openvino_telemetry\nexcept ImportError:\n    pass",
        "onnxruntime": "import os\nos.environ['ORT_DISABLE_TELEMETRY']\ndisable_telemetry_events = int",
    }
    for name, source in stand_ins.items():
        (tmp_path / f"{name}.py").write_text(source)
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import {engines.__name__} as engines;"
    subprocess.run(
        [sys.executable, "-c", code + "engines.import_openvino(); engines.import_onnx_runtime()"], check=True
    )


def test_engines_take_turns_and_get_their_medians(model):
    order, times = [], iter([9, 8, 1, 5, 2, 30, 3])

    def measure(trial):
        order.append(trial.engine)
        return Timing(next(times), ONES)

    comparison = inference.Comparison("N4", "net", measure)
    first = [comparison._timed(engine, Trial(engine, model)) for engine in (OPENVINO, BLOBFLOW)]
    assert [figure.value for figure in comparison.in_turns(first, 3)] == [2, 8]
    assert order == [OPENVINO, BLOBFLOW] * 3
