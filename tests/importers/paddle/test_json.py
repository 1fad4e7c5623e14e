"""Paddle 3's files: how they are found, and what is refused."""

import json

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers.paddle.rules import USER_RULES
from support.paddle import unpacked


def edited(folder, name, edit):
    path = unpacked(3, name, folder) / "model.json"
    document = json.loads(path.read_text())
    edit(document["program"]["regions"][0]["blocks"][0]["ops"])
    path.write_text(json.dumps(document))
    return path


def of_type(ops, name):
    return next(op for op in ops if op["#"].endswith(f".{name}"))


@pytest.mark.parametrize("path", ["", "inference", "inference.json", "inference.pdiparams"])
def test_a_model_is_found_from_any_of_its_names(path, tmp_path):
    for file in list(unpacked(3, "Buffered", tmp_path).iterdir()):
        file.rename(file.with_stem("inference"))
    (tmp_path / "config.json").write_text('{"labels": []}')
    assert list(bf.load(tmp_path / path).inputs) == ["x"]


def nest(ops):
    branch = of_type(ops, "if")
    for _ in range(30):
        inner = json.loads(json.dumps(branch))
        branch["regions"] = [{"blocks": [{"ops": [inner]}]}]


DAMAGE = {
    "reads value 999, which no earlier": lambda ops: of_type(ops, "mean")["I"][0].update({"%": 999}),
    "value 1 is written twice": lambda ops: of_type(ops, "mean")["O"][0].update({"%": 1}),
    '"I" is missing, or is no list': lambda ops: of_type(ops, "mean").update(I=7),
    "a shape is not a list of integers": lambda ops: ops[0]["O"][0]["TT"]["D"][1].append(10**30),
    "dimensions, which is past the limit": lambda ops: ops[0]["O"][0]["TT"]["D"][1].extend([1] * 99),
    "if gives 2 values, but needs 1": lambda ops: of_type(ops, "if")["O"].pop(),
    "a data has no name": lambda ops: ops[0].update(A=[]),
    "a name that is not UTF-8": lambda ops: of_type(ops, "mean").update({"#": "1.\ud800"}),
    "nested deeper than the limit of 24": nest,
    "more operators than the limit": lambda ops: ops.extend([0] * 200_000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_malformed_program_is_refused(message, tmp_path):
    with pytest.raises(bf.Error, match=f"model.json: .*{message}"):
        bf.load(edited(tmp_path, "branches", DAMAGE[message]))


@pytest.mark.parametrize(
    "text", [b'{"base_code": {"magic"', b'{"base_code":' + b"[" * 100_000, b'{"base_code": "\xff"}']
)
def test_what_is_not_json_is_refused(text, tmp_path):
    (tmp_path / "model.json").write_bytes(text)
    with pytest.raises(bf.DataError, match="model.json: it is .*damaged"):
        bf.load(tmp_path)


def test_a_program_past_the_size_limit_is_not_read(tmp_path):
    with open(tmp_path / "model.json", "wb") as file:
        file.write(b'{"base_code":' + b" " * 9000)
        file.truncate((1 << 27) + 1)
    with pytest.raises(bf.DataError, match="larger than the limit of 128 MiB"):
        bf.load(tmp_path)


def test_errors_use_paddle_3s_names(tmp_path):
    def edit(ops):
        of_type(ops, "hardswish")["A"].append({"N": "novel", "AT": {"#": "0.a_i32", "D": 1}})

    with pytest.raises(bf.NetError, match="hardswish with novel=1"):
        bf.load(edited(tmp_path, "F.hardswish(x)", edit))
    model = bf.load(unpacked(3, "x + y", tmp_path))
    with pytest.raises(bf.ShapeError, match=r"\(add, as Add\)"):
        model.run({"x": np.ones((2, 4, 6, 6), "f"), "y": np.ones((3, 4, 6, 6), "f")})


def test_an_unknown_operator_of_several_results_is_one_mistake(tmp_path):
    def edit(ops):
        of_type(ops, "topk")["#"] = "1.novel"

    with pytest.raises(bf.NetError, match="novel") as raised:
        bf.load(edited(tmp_path, "P.topk(m, 2)", edit))
    assert "no result" not in str(raised.value)


def test_a_users_rule_takes_paddle_3s_operands_in_order(tmp_path, monkeypatch):
    path = edited(tmp_path, "x + y", lambda ops: of_type(ops, "add").update({"#": "custom_op.reversed_sub"}))
    with pytest.raises(bf.NetError, match="reversed_sub\n  hint: add a rule with bf.paddle_rule"):
        bf.load(path)
    monkeypatch.setitem(USER_RULES, "reversed_sub", None)  # so that it is removed afterwards

    @bf.paddle_rule()
    def reversed_sub(net, first, second, result):
        net.op("Sub", [second, first], result)

    ones = np.ones((1, 4, 6, 6), "f")
    assert (bf.load(path).run({"x": ones, "y": 3 * ones})["fetch_name_0"] == 2).all()


@pytest.mark.parametrize(("version", "rounded"), [(1, [-2, -1, 1, 2]), (2, [-2, 0, 0, 2])])
def test_rounding_follows_the_release(version, rounded, tmp_path):
    path = unpacked(3, "P.round(i.astype('float32') - 1.5)", tmp_path) / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_code": {"magic": "pir", "version": version}}))
    assert bf.load(path).run({"i": np.arange(4)[None]})["fetch_name_0"].tolist() == [rounded]
