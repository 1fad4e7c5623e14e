"""Whole small programs against the Paddle that saved them: control flow in both formats, and Paddle 3's operators."""

import pickle

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.execute.program import Program as Executor
from support.native import results
from support.nets import op
from support.paddle import Program, recorded_programs, seeded, unpacked

CASES = [(release, name) for release in (2, 3) for name in recorded_programs(release)]


def check(release, name, run):
    for case in recorded_programs(release)[name]["runs"]:
        results = run({feed: seeded(feed, shape, case["seed"]) for feed, shape in case["shapes"].items()})
        for got, (dtype, shape, data) in zip(results.values(), case["outputs"], strict=True):
            want = np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("release", "name"), CASES)
def test_a_program_gives_paddles_results(release, name, tmp_path):
    model = bf.load(unpacked(release, name, tmp_path))
    with bf.Workspace(without=["kernels", "elementwise"]) as ws:

        def run(feeds):
            model.feed_into(ws)
            for blob, array in feeds.items():
                ws.feed(blob, array)
            return ws.run(model.net, fetch=list(model.outputs))

        check(release, name, run)


@pytest.mark.parametrize("release", [2, 3])
@pytest.mark.parametrize("name", ["branches", "pops"])
def test_a_model_with_blocks_is_saved_pickled_and_run_on_any_device(release, name, tmp_path, device):
    bf.load(unpacked(release, name, tmp_path)).save(tmp_path / "saved.minidb")
    check(release, name, pickle.loads(pickle.dumps(bf.load(tmp_path / "saved.minidb", device))).run)


def test_paddle_3s_inputs_and_outputs_keep_their_names_and_order(tmp_path):
    model = bf.load(unpacked(3, "P.scatter(x[0], k, y[0, :3], False)", tmp_path))
    assert list(model.inputs) == ["x", "y", "k"] and list(model.outputs) == ["fetch_name_0"]
    assert model.inputs["x"].shape == ("N", 4, 6, 6)


@pytest.mark.parametrize("name", ["grows", "nested_loops", "collects", "fills_rows"])
def test_more_iterations_compile_nothing_more(name, tmp_path, monkeypatch):
    compiled, compile_segment = [], Executor._compile
    monkeypatch.setattr(Executor, "_compile", lambda *given: compiled.append(1) or compile_segment(*given))
    model = bf.load(unpacked(3, name, tmp_path))
    with bf.Workspace(without=["kernels", "elementwise"]) as ws:
        for rows in (5, 7, 9, 20, 30):
            compiled.clear()
            ws.feed("x", seeded("x", (rows, 4), 0))
            ws.run(model.net, fetch=list(model.outputs))
    assert len(compiled) <= 1


def endless(depth=1):
    program = Program().feed("x", [1]).feed("go", [1], "bool")

    def nest(levels):
        with program.nested("while", "Condition=go X=x", "Out=x"):
            nest(levels - 1) if levels > 1 else program.op("concat", "X=x,x", "Out=x")

    nest(depth)
    return program


def test_an_endless_loop_ends_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("blobflow.runtime.op.context.MAX_ITERATIONS", 10)
    model = bf.load(endless(2).save(tmp_path, "x"))
    with pytest.raises(bf.DataError, match=r"\(while, as Loop\): .* within the limit of 10 iterations"):
        model.run({"x": np.ones(1, "f"), "go": np.array([True])})
    assert model.run({"x": np.ones(1, "f"), "go": np.array([False])})["x"].tolist() == [1]


def test_nesting_past_the_limit_is_refused(tmp_path):
    with pytest.raises(bf.NetError, match="nested deeper than the limit of 24"):
        bf.load(endless(25).save(tmp_path, "x"))
    assert list(bf.load(endless(12).save(tmp_path, "x")).outputs) == ["x"]


@pytest.mark.parametrize("index", [-1, 0, 1, 7])
def test_a_block_cannot_contain_itself_or_be_missing(index, tmp_path):
    program = endless(2)
    program.desc.blocks[1].ops[0].attrs[0].block_idx = index
    with pytest.raises(bf.DataError, match=f"block {index} does not exist, or belongs to two operators"):
        bf.load(program.save(tmp_path, "x"))


def test_a_mistake_in_a_block_is_reported_once_with_its_place(tmp_path):
    program = Program().feed("x", [2, 3]).feed("go", [1], "bool")
    with program.nested("while", "Condition=go X=x", "Out=x"):
        program.op("relu", "X=x", "Out=y").op("mul", "X=y Y=y", "Out=x")
    with pytest.raises(bf.ShapeError, match=r"block 1, op 1 \(mul\)"):
        bf.load(program.save(tmp_path, "x"))


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("SliceAxes", "x starts ends", "7:8 takes 0 of the 3 cells of axis 0"),
        ("SliceAssign", "x row starts ends", "7:8 takes 0 of the 3 cells of axis 0"),
        (
            "SliceAssign",
            "x x starts ends",
            r"\(3, 2\), which does not broadcast to the slice's \(0, 2\)",
        ),
    ],
)
def test_a_computed_bound_that_is_out_of_range_is_a_data_error(kind, inputs, message):
    x, drop = np.zeros((3, 2), "f"), {"drop": [0]} if "takes" in message else {}
    ops = op("ArgMax", "at", "starts", axis=0), op("Add", "starts one", "ends"), op(kind, inputs, "y", axes=[0], **drop)
    with pytest.raises(bf.DataError, match=message):
        results(
            ops,
            {"x": x, "row": x[0], "at": np.arange(8.0), "one": np.ones(1, np.int64)},
            without=["kernels", "elementwise"],
        )
