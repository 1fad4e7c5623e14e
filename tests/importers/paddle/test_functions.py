"""Small programs of Paddle's Python functions against its own results. See tests/data/README.md."""

import json
import lzma

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.paddle_pb2 import ProgramDesc
from support.cases import assert_describes
from support.conformance import unpacked
from support.paddle import DATA, Program

CASES = json.loads(lzma.decompress(DATA.with_name("paddle_functions.json.xz").read_bytes()))
NEED_SIZES = {"tile", "temporal_shift", "conv3d", "conv3d_transpose", "lstm", "gru"}


def check(case, folder, device, declared):
    program = ProgramDesc.FromString(bytes.fromhex(case["program"]))
    for variable in program.blocks[0].vars:
        variable.need_check_feed &= declared
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    model = bf.load(folder)
    with bf.Workspace(device, optimize=False) as ws:
        for name, value in case["feeds"].items():
            ws.feed(name, unpacked(*value), case["lod"].get(name))
        for (name, got), want in zip(ws.run(model.net, fetch=model.outputs).items(), case["results"], strict=True):
            np.testing.assert_allclose(got, unpacked(*want), 1e-5, 1e-5, err_msg=str(case["types"]), strict=True)
            if declared and all(shape for _, shape, _ in case["feeds"].values()):  # no net can declare a 0-d feed
                assert_describes(model.outputs[name], got, case["types"])


def test_programs_give_paddles_results(device, tmp_path):
    for case in CASES:
        check(case, tmp_path, device, declared=True)


def test_translations_hold_where_sizes_are_left_open(tmp_path):
    for case in CASES:
        if NEED_SIZES.isdisjoint(case["types"]):
            check(case, tmp_path, "cpu", declared=False)


def test_pad2d_lists_the_top_and_bottom_first(tmp_path):
    """Paddle 2.6 has no kernel for it."""
    x = np.arange(6, dtype="f").reshape(1, 1, 2, 3)
    program = Program().feed("x", x.shape).op("pad2d", "X=x", "Out=y", paddings=[1, 0, 2, 3], pad_value=7.0)
    want = np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 3)], constant_values=7)
    np.testing.assert_array_equal(bf.load(program.save(tmp_path, "y")).run({"x": x})["y"], want)


@pytest.mark.parametrize(
    ("last", "message"), [("exp", "exp with complex"), ("abs", None), (None, "fetch with complex")]
)
def test_complex_numbers_reach_only_the_rules_that_expect_them(last, message, tmp_path):
    options = {"axes": [0], "normalization": "backward", "forward": True, "onesided": True}
    program = Program().feed("x", [2]).op("fft_r2c", "X=x", "Out=y", **options)
    if last:
        program.op(last, "X=y", "Out=y")
    if message:
        with pytest.raises(bf.NetError, match=message):
            bf.load(program.save(tmp_path, "y"))
    else:
        assert bf.load(program.save(tmp_path, "y")).run({"x": np.float32([1, 3])})["y"].tolist() == [4, 2]


BACKWARDS = {"axes": [0], "starts": [1], "strides": [-1]}
BY_RELEASE = [  # with the results of 2.6.2 and of 3.1.1
    ("round", "X=x", {}, [0, 3], [0, 2]),
    ("equal", "X=x Y=zeros", {}, [True, False], [False, False]),
    ("strided_slice", "Input=x", BACKWARDS | {"ends": [-1]}, [2.5, 1e-9], []),
    ("strided_slice", "Input=x", BACKWARDS | {"ends": [-9]}, [2.5], [2.5, 1e-9]),
]


@pytest.mark.parametrize(("kind", "inputs", "attributes", "old", "new"), BY_RELEASE)
def test_an_operator_follows_the_release_that_saved_the_program(tmp_path, kind, inputs, attributes, old, new):
    for release, want in ((2006002, old), (3000000, old if kind == "round" else new), (3001001, new)):
        program = Program().feed("x", [2]).op("fill_zeros_like", "X=x", "Out=zeros")
        program.op(kind, inputs, "Out=y", **attributes).desc.version.version = release
        got = bf.load(program.save(tmp_path, "y")).run({"x": np.array([1e-9, 2.5], "f")})["y"]
        np.testing.assert_array_equal(got, np.array(want, got.dtype), strict=True)
