import json
import os
import shutil
import struct

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.paddle_pb2 import OpDesc, TensorDesc
from support.paddle import DATA, Program, Recorded, serialized

W = np.arange(6, dtype="f").reshape(3, 2)


@pytest.fixture
def mlp(tmp_path):
    return shutil.copytree(DATA / "mlp", tmp_path / "mlp")


def product(weight="w", checked=True):
    program = Program().feed("x", [-1, 1, 3], checked=checked).weight(weight, W)
    return program.op("mul", f"X=x Y={weight}", "Out=y")


@pytest.mark.parametrize(
    ("program", "weights", "path"),
    [
        ("inference.pdmodel", "inference.pdiparams", ""),
        ("v1.2.pdmodel", "v1.2.pdiparams", "v1.2"),
        ("a.pdmodel", "a.pdiparams", "a.pdmodel"),
        ("a.pdmodel", "a.pdiparams", "a.pdiparams"),
        ("__model__", "__params__", ""),
        ("__model__", "params", "__model__"),
        ("__model__", None, ""),
        ("model", "params", ""),
        ("model", "params", "model"),
        ("model", "params", "params"),
        ("model", "weights", ""),
        ("model", None, ""),
        ("__model__", "__params__", "__params__"),
        ("det.model", "det.params", ""),
        ("det.model", "det.params", "det"),
        ("det_model", "det_params", ""),
        ("model.pdmodel", "params.pdparams", ""),
        ("model.pdmodel", "model.pdparams", ""),
    ],
)
def test_layouts(mlp, program, weights, path):
    for name, value in {} if weights else bf.load(mlp).params.items():
        (mlp / name).write_bytes(serialized(value))
    (mlp / "model.pdmodel").rename(mlp / program)
    (mlp / "model.pdiparams").rename(mlp / (weights or "unused"))
    case = Recorded(mlp)
    case.assert_matches(case.run(bf.load(mlp / path)))


def test_files_that_only_look_like_the_weights_are_passed_over(tmp_path):
    (product("weights").weight("z", W).save(tmp_path, "y") / "model.pdiparams").unlink()
    (tmp_path / "model.pdparams").write_bytes(b"\x80\x04 a pickle")
    for name in ("weights", "z"):
        (tmp_path / name).write_bytes(serialized(W))
    assert list(bf.load(tmp_path).params) == ["weights", "z"]


def test_a_named_program_does_not_take_another_ones_weights(mlp):
    (mlp / "model.pdmodel").rename(mlp / "det.pdmodel")
    (mlp / "model.pdiparams").rename(mlp / "params")
    with pytest.raises(bf.DataError, match="neither det.pdiparams nor"):
        bf.load(mlp)


def test_two_programs_in_a_folder_are_listed(mlp):
    shutil.copy(mlp / "model.pdmodel", mlp / "other.pdmodel")
    with pytest.raises(bf.DataError, match="2 models: model.pdmodel, other.pdmodel"):
        bf.load(mlp)


def test_weights_of_any_other_length_are_refused_by_name(tmp_path):
    path = product().weight("z", W).save(tmp_path, "y") / "model.pdiparams"
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(bf.DataError, match=f'model.pdiparams, variable "{"wz"[2 * size // len(whole)]}".* short'):
            bf.load(tmp_path)
    path.write_bytes(whole + b"\0")
    with pytest.raises(bf.DataError, match='1 byte after its last variable, "z"'):
        bf.load(tmp_path)
    path.unlink()
    with pytest.raises(bf.DataError, match='"w", but neither model.pdiparams nor'):
        bf.load(tmp_path)


def record(**tensor):
    header = TensorDesc(**tensor).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(header)) + header + W.tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (record(data_type=5, dims=[1 << 18, 1 << 18]), "needs 274877906944 bytes, but 24 are left"),
        (record(data_type=5, dims=[0, 1 << 62]), "too large"),
        (record(data_type=5, dims=[-1, 6]), "damaged"),
        (record(data_type=22, dims=[3, 4]), "BF16"),
        (record(data_type=5, dims=[2, 3]), r"is float32 \(2, 3\), but the program declares float32 \(3, 2\)"),
        (struct.pack("<IQQ", 0, 1, 1 << 60), "LoD needs"),
        (struct.pack("<IQIi", 0, 0, 0, -5), "descriptor needs -5"),
        (b"\x80\x04" + bytes(40), "version"),
    ],
)
def test_what_a_weight_claims_is_checked(tmp_path, content, message):
    (product().save(tmp_path, "y") / "model.pdiparams").write_bytes(content)
    with pytest.raises(bf.DataError, match=f'variable "w": .*{message}'):
        bf.load(tmp_path)


@pytest.mark.parametrize("name", ["../secret", "link"])
def test_a_variables_file_must_be_in_the_folder(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "secret").write_bytes(serialized(W))
    os.symlink(tmp_path / "secret", folder / "link")
    (product(name).save(folder, "y") / "model.pdiparams").unlink()
    with pytest.raises(bf.Error, match="outside its folder"):
        bf.load(folder)


@pytest.mark.parametrize(("file", "path"), [("inference.json", ""), ("a.json", "a.json"), ("a.pdmodel", "")])
def test_a_json_program_is_recognised(tmp_path, file, path):
    (tmp_path / file).write_text(json.dumps({"base_code": {"magic": "pir", "version": 1}, "program": {}}))
    with pytest.raises(bf.DataError, match=f"{file}: .* not a Paddle 3 program"):
        bf.load(tmp_path / path)


def test_a_damaged_program_loads_or_is_a_plain_error(tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for name in ("tensor_plumbing", "read_op", "lod_text_cnn"):
        path = shutil.copytree(DATA / name, tmp_path / name) / "model.pdmodel"
        whole = path.read_bytes()
        for at, byte in zip(rng.integers(len(whole), size=100), rng.integers(256, size=100).tolist(), strict=True):
            path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                bf.load(path)
            except bf.Error:
                refused += 1
        path.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(bf.DataError, match="model.pdmodel is cut short"):
            bf.load(path)
    assert refused > 100


def test_all_that_is_unsupported_is_in_one_error(tmp_path):
    program = Program().feed("x", [1, 2, 4, 4]).var("a", [1, 2, 4, 4])
    program.op("novelty", "X=x", "Out=a")
    with program.nested("recurrent", "X=a", "Out=b"):
        program.op("oddity", "X=a", "Out=b").op("relu", "X=b", "Out=b")
    program.op("pool2d", "X=a", "Out=c", pooling_type="max", adaptive=True, ksize=[2, 2])
    program.op("conv2d", "Input=b Filter=x Bias=x", "Output=d", fuse_relu=True, padding_algorithm="FULL", novel=0)
    program.op("dropout", "X=x", "Out=e").op(
        "concat", "X=x", "Out=f", axis=OpDesc.Attr(name="axis", type=13, var_name="x")
    )
    with pytest.raises(bf.NetError, match="model.pdmodel uses") as caught:
        bf.load(program.save(tmp_path, "d"))
    assert caught.value.details == [
        "novelty, oddity, recurrent",
        "concat with a value of axis that only running can tell",
        "conv2d with fuse_relu=True, padding_algorithm='FULL', novel=0, the input Bias",
        "dropout with is_test=False",
        'pool2d with adaptive=True with pooling_type="max"',
    ]


def test_a_mistake_names_the_programs_operator(tmp_path):
    program = Program().feed("x", [-1, 4]).weight("w", W).op("mul", "X=x Y=w", "Out=y").op("relu", "X=y", "Out=z")
    with pytest.raises(bf.ShapeError, match=r"model.pdmodel, op 1 \(mul\): .*4 columns cannot multiply 3 rows"):
        bf.load(program.save(tmp_path, "z"))


def test_clipping_booleans_is_a_plain_error(tmp_path):
    program = Program().feed("x", [2], "bool").op("clip", "X=x", "Out=y", min=0.0, max=1.0)
    with pytest.raises(bf.Error, match=r'op 1 \(clip\): "x" is bool'):
        bf.load(program.save(tmp_path, "y"))


def test_an_output_for_training_cannot_be_fetched(tmp_path):
    program = Program().feed("x", [2]).op("reshape2", "X=x", "Out=y XShape=old", shape=[-1])
    with pytest.raises(bf.NetError, match='reads "old", which is no feed'):
        bf.load(program.save(tmp_path, "old"))


@pytest.mark.parametrize("shape", [(2, 3, 1), (2, 3)])
def test_declared_dims_bind_only_under_need_check_feed(tmp_path, shape):
    x = np.ones(shape, "f")
    assert bf.load(product(checked=False).save(tmp_path, "y")).run({"x": x})["y"].tolist() == [[6, 9]] * 2
    with pytest.raises(bf.ShapeError, match=r'"x" is declared as float32 \(N, 1, 3\)'):
        bf.load(product().save(tmp_path, "y")).run({"x": x})


def test_a_rank_that_the_translation_relies_on_binds(tmp_path):
    program = Program().feed("x", [2, 3], checked=False).op("softmax", "X=x", "Out=y", axis=1)
    model = bf.load(program.save(tmp_path, "y"))
    assert model.run({"x": np.ones((1, 4), "f")})["y"].tolist() == [[0.25] * 4]
    with pytest.raises(bf.ShapeError, match="declared"):
        model.run({"x": np.ones((1, 4, 2), "f")})


def test_fetches_keep_their_columns_and_the_values_that_they_saw(tmp_path):
    program = Program().feed("x", [1]).op("scale", "X=x", "Out=y", scale=2.0).op("fetch", "X=y", "Out=fetch", col=3)
    program.op("scale", "X=y", "Out=y", bias=1.0)
    results = bf.load(program.save(tmp_path, "y", "x", "y")).run({"x": np.ones(1, "f")})
    assert [result.item() for result in results.values()] == [3, 1, 3, 2]
