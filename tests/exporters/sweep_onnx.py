"""Every recorded case of Caffe2 and Paddle through export and ONNX Runtime. It is too long for the usual test run."""

import json
import lzma
import runpy

import numpy as np
import pytest

import blobflow as bf
from support import conformance, paddle
from support.conformance import unpacked
from support.exported import assert_same, exported_results, model_of

DATA, ZOO = conformance.DATA.parent, conformance.PUBLIC.with_name("zoo")
TAKE_SIZES = "Expand", "ConstantFill", "Reshape", "Slice"
DELIBERATE = (
    "trains a model",
    "has no counterpart",
    "initialises weights",
    "keeps state",
    "both a size and a scale",
    "has no such operator",
)


def cases(*names):
    found = [(name, json.loads(lzma.decompress((DATA / f"{name}.json.xz").read_bytes()))) for name in names]
    return [pytest.param(case, id=f"{name}-{at}") for name, records in found for at, case in enumerate(records)]


def results_unless_refused(*arguments, **options):
    try:
        return exported_results(*arguments, **options)
    except bf.NetError as error:
        if "the window spans" in str(error):
            pytest.xfail("Paddle and ONNX Runtime pool an image that is smaller than the window, and ONNX does not")
        if not any(reason in str(error) for reason in DELIBERATE):
            raise
        pytest.skip("deliberately not exported")


def check_net(net, feeds, wanted, folder, **tolerances):
    """An operator may work in place, and ONNX cannot give an output its input's name."""
    net.op.extend(bf.OpDef(type="Copy", input=[name], output=[f"{name}/result"]) for name in wanted)
    model = model_of(net, feeds, [f"{name}/result" for name in wanted])
    # The length of a list of sizes is a rank, which ONNX must know.
    lists = [
        name
        for op in net.op
        if op.type in TAKE_SIZES
        for name in op.input
        if name in feeds and feeds[name].dtype.kind == "i"
    ]
    lists += [op.input[3] for op in net.op if op.type == "GenerateProposals"]  # anchors, whose columns are 4 or 5
    assert_same(results_unless_refused(model, feeds, folder, fixed=lists), wanted.values(), **tolerances)


@pytest.mark.parametrize("case", cases("paddle_operators", "paddle_functions", "detection/paddle"))
def test_paddles_operators(case, tmp_path):
    (tmp_path / "model.pdmodel").write_bytes(bytes.fromhex(case["program"]))
    feeds = {name: unpacked(*value) for name, value in case["feeds"].items()}
    wanted = [unpacked(*(x[0] if isinstance(x[0], list) else x)) for x in case["results"]]
    assert_same(results_unless_refused(bf.load(tmp_path), feeds, tmp_path, case["lod"]), wanted)


@pytest.mark.parametrize("case", cases("caffe2_functions", "detection/caffe2"))
def test_caffe2s_functions(case, tmp_path):
    op = bf.OpDef.FromString(bytes.fromhex(case["op"]))
    feeds = {name: unpacked(*value) for name, value in zip(op.input, case["feeds"], strict=True)}
    wanted = {name: x and unpacked(*x) for name, x in zip(op.output, case["results"], strict=True)}
    check_net(bf.NetDef(op=[op]), feeds, wanted, tmp_path)


@pytest.mark.parametrize("path", sorted((conformance.DATA / "ops").glob("*.npz")), ids=lambda path: path.stem)
def test_caffe2s_operators(path, tmp_path):
    case = conformance.Recorded.load(path)
    if case.init_net is not None:
        pytest.skip("it keeps state between runs")
    check_net(
        case.net, case.seeded | case.inputs, case.outputs, tmp_path, rtol=case.meta["rtol"], atol=case.meta["atol"]
    )


@pytest.mark.parametrize("path", sorted(ZOO.glob("*.npz")), ids=lambda path: path.stem)
def test_third_party_models(path, tmp_path):
    with np.load(path) as case:
        runpy.run_path(ZOO.parent.with_name("zoo.py"))["unpack"](case, tmp_path)
        feeds = {key.removeprefix("in/"): case[key] for key in case if key.startswith("in/")}
        wanted = [case[f"out/{column}"] for column in range(sum(key.startswith("out/") for key in case))]
        meta = json.loads(case["meta"].tobytes())
    results = exported_results(bf.load(tmp_path), feeds, tmp_path, sizes="own")
    assert_same(results, wanted, meta["rtol"], meta["atol"])


@pytest.mark.parametrize("folder", paddle.RECORDED)
def test_paddles_models(folder, tmp_path):
    case = paddle.Recorded(folder)
    results = exported_results(bf.load(folder), case.inputs, tmp_path, case.lod, "own")
    assert_same(results, case.outputs, **case.tolerances)


NETS = [path for path in sorted((conformance.DATA / "nets").glob("*.npz")) if "train" not in path.stem]


@pytest.mark.parametrize("path", NETS, ids=lambda path: path.stem)
def test_caffe2s_models(path, tmp_path):
    case = conformance.Recorded.load(path)
    with bf.Workspace() as ws:
        case.prepare(ws)
        made = [name for op in getattr(case.init_net, "op", ()) for name in op.output]
        params = {name: ws.fetch(name) for name in (*case.seeded, *made) if name not in case.inputs}
    results = exported_results(
        model_of(case.net, case.inputs, case.outputs, params), case.inputs, tmp_path, sizes="own"
    )
    assert_same(results, case.outputs.values(), case.meta["rtol"], case.meta["atol"])


seeded = runpy.run_path(DATA.parent / "importers" / "paddle" / "test_programs.py")["seeded"]
PROGRAMS = [(release, name) for release in (2, 3) for name in paddle.recorded_programs(release)]


@pytest.mark.parametrize(("release", "name"), PROGRAMS)
def test_paddles_programs(release, name, tmp_path):
    try:
        model = bf.load(paddle.unpacked(release, name, tmp_path))
    except bf.NetError:
        pytest.skip("the importer refuses it")
    for case in paddle.recorded_programs(release)[name]["runs"]:
        feeds = {feed: seeded(feed, shape, case["seed"]) for feed, shape in case["shapes"].items()}
        results = results_unless_refused(model, feeds, tmp_path, sizes="own")
        assert_same(results, [unpacked(*output) for output in case["outputs"]])
