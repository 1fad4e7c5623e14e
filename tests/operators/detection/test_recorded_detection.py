"""The detection operators against the results of real Paddle and Caffe2; see tests/data/detection/record.py."""

import json
import lzma

import numpy as np
import pytest

import blobflow as bf
from support.cases import assert_describes, check_inference
from support.conformance import DATA

PADDLE, CAFFE2 = (
    json.loads(lzma.decompress((DATA.with_name("detection") / f"{name}.json.xz").read_bytes()))
    for name in ("paddle", "caffe2")
)
WAYS = pytest.mark.parametrize("way", ["compiled", "plain", "gpu"])


def array(dtype, shape, data):
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)


def numbered(cases, kind):
    return [(f"case {number}", case) for number, case in enumerate(case for case in cases if case["type"] == kind)]


@pytest.fixture
def workspace(way, request):
    if way == "gpu":
        request.getfixturevalue("simulated")
    return lambda: bf.Workspace("gpu" if way == "gpu" else "cpu", optimize=way == "compiled")


@WAYS
@pytest.mark.parametrize("kind", sorted({case["type"] for case in PADDLE}))
def test_an_operator_gives_paddles_results(kind, workspace, tmp_path):
    for label, case in numbered(PADDLE, kind):
        (tmp_path / "model.pdmodel").write_bytes(bytes.fromhex(case["program"]))
        model = bf.load(tmp_path)
        with workspace() as ws:
            for name, value in case["feeds"].items():
                ws.feed(name, array(*value), case["lod"].get(name))
            results = ws.run(model.net, fetch=model.outputs)
            for (name, got), (want, lod) in zip(results.items(), case["results"], strict=True):
                np.testing.assert_allclose(got, array(*want), 2e-5, 2e-5, err_msg=f"{label}, {name}", strict=True)
                assert ws.lod(name) == lod, f"{label}, {name}"
                assert_describes(model.outputs[name], got, label)


@WAYS
@pytest.mark.parametrize("kind", sorted({case["type"] for case in CAFFE2}))
def test_an_operator_gives_caffe2s_results(kind, workspace):
    for label, case in numbered(CAFFE2, kind):
        op = bf.OpDef.FromString(bytes.fromhex(case["op"]))
        source = bf.NetDef(op=[op])
        feeds = {name: array(*value) for name, value in zip(op.input, case["feeds"], strict=True)}
        with workspace() as ws:
            for name, value in feeds.items():
                ws.feed(name, value)
            results = ws.run(source, fetch=op.output)
        for (name, got), want in zip(results.items(), case["results"], strict=True):
            if want is None:
                assert not got.size
            else:
                np.testing.assert_allclose(got, array(*want), 2e-5, 2e-5, err_msg=f"{label}, {name}", strict=True)
        check_inference(source, feeds, results)
