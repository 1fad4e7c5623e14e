"""`ops`, `convert`, `check --json`, completion, and what the command does in a pipe."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.op.registry import registered
from blobflow.tools.bench.nets.architectures import write_pair
from support import command
from support.command import COMMAND, ENVIRONMENT
from support.databases import reading, write
from support.nets import net, op

blobflow = command.blobflow


def test_ops_lists_every_operator(blobflow):
    status, out, _ = blobflow("ops")
    assert status == 0 and sorted(re.findall(r"^  (\w+)", out, re.M)) == list(registered())
    assert [each["type"] for each in json.loads(blobflow("ops", "--json")[1])] == list(registered())
    assert re.findall(r"^  (\w+)", blobflow("ops", "sparseadagr")[1], re.M) == ["RowWiseSparseAdagrad", "SparseAdagrad"]


def test_ops_describes_one(blobflow):
    rows = [" ".join(line.split()) for line in blobflow("ops", "lrn")[1].splitlines()]
    assert rows[0] == "LRN(X) -> Y, scale?" and rows[-1] == "Gradient: yes."
    assert "input X float32, float64, float16; rank 2 or more" in rows
    assert any(row.startswith("size i; required; at least 1 The number") for row in rows)
    described = json.loads(blobflow("ops", "LRN", "--json")[1])
    size = next(argument for argument in described["arguments"] if argument["name"] == "size")
    assert (size["required"], size["at_least"], described["outputs"][1]["optional"]) == (True, 1, True)
    assert all(blobflow("ops", name)[1].startswith(f"{name}(") for name in list(registered())[::7])
    status, out, err = blobflow("ops", "Scael")
    assert (status, out) == (1, "") and 'did you mean "Scale"' in err


def test_ops_has_those_of_installed_packages(tmp_path):
    source = "import blobflow as bf\nclass Twice(bf.Elementwise):\n    inputs = outputs = (bf.Port('X'),)\n"
    (tmp_path / "mine.py").write_text(source)
    (metadata := tmp_path / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[blobflow.operators]\ntwice = mine:Twice\n")
    done = subprocess.run([*COMMAND, "ops", "Twic"], cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True)
    assert done.stdout == b"mine:\n  Twice\n", done.stderr


def test_check_as_json(blobflow, tmp_path):
    source = reading(write(tmp_path / "db", 3), op("Cast", "x", "y", to="float"), op("CopyGPUToCPU", "y", "back"))
    found = json.loads(blobflow("check", source, "--device", "gpu", "--json")[1])
    blobs = {blob["name"]: blob for blob in found["blobs"]}
    assert [blobs["y"][key] for key in ("dtype", "shape", "device")] == ["float32", ["N", 3, 4, 4], "gpu:0"]
    assert [field["shape"] for field in blobs["reader"]["fields"]] == [[3, 4, 4], []]
    assert found["copies_to_host"] == [{"blob": "y", "net": "test", "op": 4, "type": "CopyGPUToCPU"}]


@pytest.mark.parametrize(
    "source, target, status, cause",
    [
        ("a.pbtxt", "./a.pbtxt", 2, "are the same"),
        ("a.pbtxt", "a.tflite", 2, "cannot write .tflite"),
        ("a.pbtxt", "a.minidb", 1, "no init net"),
        ("a.lmdb", "a.pb", 1, "blobflow db convert"),
        ("b.minidb", "a.pb", 1, "blobflow db convert"),
    ],
)
def test_convert_refuses_what_would_mislead_or_lose(blobflow, tmp_path, source, target, status, cause):
    Path("a.pbtxt").write_text(text := '# a comment\nop { type: "Relu" input: "x" output: "y" }')
    write(tmp_path / "a.lmdb", 3)
    Path("b.minidb").write_bytes(b"\1\0\0\0\1\0\0\0kv")
    result = blobflow("convert", source, target)
    assert result[0] == status and cause in result[2]
    assert sorted(os.listdir()) == ["a.lmdb", "a.pbtxt", "b.minidb"] and Path("a.pbtxt").read_text() == text


def test_convert_prints_a_net_that_reads_back(blobflow):
    original = bf.NetDef(name="é\xa0\x1b\u202e", op=[op("Relu", "x", "y")])
    status, out, _ = blobflow("convert", original, "-")
    assert status == 0 and bf.load_net(out.encode()) == original and out.isascii()


def test_large_weights_survive_as_text_in_short_lines(blobflow):
    weights = {"w": np.random.default_rng(0).standard_normal((100, 100), "f"), "b": np.ones(100, "f")}
    write_pair(Path("pair"), net(op("FC", "x w b", "y"), outputs="y"), weights)
    assert blobflow("convert", "pair/predict_net.pb", "saved/")[0] == blobflow("convert", "saved", "a.pbtxt")[0] == 0
    lines = Path("a.pbtxt").read_text().splitlines()
    assert len(lines) < 300 and max(map(len, lines)) < 20_000
    np.testing.assert_array_equal(bf.load("a.pbtxt").params["w"], weights["w"], strict=True)


@pytest.mark.parametrize(
    "line, offered",
    [
        ("ins", "plain,inspect"),
        ("ops spatialb", "plain,SpatialBN plain,SpatialBNGradient"),
        ("bench gro", "plain,growth"),
        ("inspect --sv", "plain,--svg"),
        ("check --device g", "plain,gpu"),
        ("run ne", "file,ne"),
        ("convert a.pb ne", "file,ne"),
    ],
)
def test_completion(blobflow, monkeypatch, line, offered):
    monkeypatch.setenv("_BLOBFLOW_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"blobflow {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert blobflow()[1].split() == offered.split()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_takes_its_completion_script(blobflow, shell):
    status, script, _ = blobflow("--completion", shell)
    assert status == 0 and f"_BLOBFLOW_COMPLETE={shell}_complete" in script
    if shutil.which(shell):
        subprocess.run([shell, "-n"], input=script.encode(), check=True)


def test_a_closed_pipe_is_quiet():
    ours, theirs = os.pipe()
    os.close(ours)
    done = subprocess.run([*COMMAND, "ops"], env=os.environ | ENVIRONMENT, stdout=theirs, stderr=subprocess.PIPE)
    os.close(theirs)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_pipe_gets_whole_cells_and_no_colour(blobflow, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    name = "long" * 100
    for verb in ("check", "inspect"):
        _, out, err = blobflow(verb, net(op("Relu", "x", name)), "--shape", "3")
        assert name in out and "\x1b" not in out + err
