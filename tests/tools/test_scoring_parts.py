import csv
import io
import json
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import blobflow as bf
from blobflow.proto.tensors import string_array
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.tools.output.lines import Csv, json_lines
from blobflow.tools.output.throughput import RunTimer
from blobflow.tools.run.score.class_names import read_class_names
from blobflow.tools.run.score.rows import best
from support import command
from support.databases import declare, reading, write
from support.nets import net, op

blobflow = command.blobflow
NAMES = ["tench", "great shark", "café"]


@given(
    arrays.arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(2, 80)), elements=st.floats(width=32)),
    st.integers(1, 6),
)
def test_the_best_are_those_of_a_plain_sort(scores, k):
    def order(row):
        return sorted(range(len(row)), key=lambda i: (0, 0) if np.isnan(row[i]) else (1, -row[i]))[:k]

    assert best(scores, k).tolist() == list(map(order, scores))


@given(st.lists(st.text("ab ,;\"'=+-@\t\r\n%\\é", max_size=4), min_size=1, max_size=4), st.data())
def test_lines_read_back(texts, data):
    dtype = data.draw(st.sampled_from([np.float16, np.float32, np.float64, np.int64, np.uint8]))
    numbers = data.draw(arrays.arrays(dtype, (len(texts), 2)))
    columns = {"100%": string_array(texts), "=n": numbers}
    header, *rows = csv.reader(io.StringIO(Csv().lines(columns).decode(), newline=""))
    assert header == ["100%", "'=n_0", "'=n_1"]
    for (cell, *_), text in zip(rows, texts, strict=True):
        assert (
            cell in (text, f"'{text}")
            and not cell.lstrip(" ").startswith(tuple("=+-@"))
            and cell[:1] not in ("\t", "\r")
        )
    np.testing.assert_array_equal(np.array([row[1:] for row in rows]).astype(dtype), numbers)
    lines = list(map(json.loads, json_lines(columns).splitlines()))
    assert [line["100%"] for line in lines] == texts
    pairs = json_lines({"t": string_array(texts * 2).reshape(-1, 2)}).splitlines()
    assert [text for line in pairs for text in json.loads(line)["t"]] == texts * 2
    np.testing.assert_array_equal(
        np.array([line["=n"] for line in lines], dtype), np.where(np.isfinite(numbers), numbers, None).astype(dtype)
    )


@pytest.mark.parametrize(
    "text",
    [
        "tench\ngreat shark\ncafé",
        "\ufefftench \r\ngreat shark\r\n\r\ncafé\r\n\r\n",
        "# my classes\ntench\rgreat shark\rcafé",
        'Class name\n"tench"\n"great shark"\n"café"\n',
        "tench, great shark, café",
        "0 tench\n1 great shark\n2 café",
        "1: tench\n3: café\n2: great shark",
        'id;name\n0;tench\n1;"great shark"\n2;café\n;\n',
        "name,id\ncafé,2\ntench,0\ngreat shark,1",
        'sep=,\nClasses\n\nindex,mid,display_name\n0.0,/m/1,tench\n2.0,/m/2,café\n1.0,/m/3,"great\nshark"',
        "label\tname\n0\ttench\n1\tgreat\xa0shark\n2\tcafé\n",
        '["tench", "great shark", "café"]',
        '{"1": "great shark", "0": "tench", "2": "café"}',
        "{0: 'tench',\n 1: 'great shark',\n 2: 'café'}",
        '{"café": 2, "tench": 0, "great shark": 1}',
        '{"id2label": {"0": "tench", "1": "great shark", "2": "café"}, "depth": 3}',
    ],
)
def test_class_names_as_people_save_them(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_class_names(tmp_path / "names", 3) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["007", "NA", "null", "1e3", "True"],
        ["20 mph", "30 mph", "50 mph"],
        ["class 0", "class 1", "class 2"],
        ["1 star", "2 stars"],
        ["0 boxes", "1 box", "2 boxes or more"],
        ["1,000", "2,000"],
        ["no", "yes"],
        ["name", "date", "address"],
        ["id", "passport"],
        ["number", "letter"],
        [",", "#", "a", " ", ";"],
        ["etc.,", "two  spaces", ":-;"],
        ['"Weird Al"', "'s'", '12" single', '"a" or "b"'],
        ["[PAD]", "a", "[UNK]"],
        ["cat", "label, tag", "dog"],
        ["n01440764 tench, Tinca tinca", "n01443537 goldfish, Carassius auratus"],
    ],
    ids=lambda names: names[0],
)
@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n\r\n")], ids=["plain", "spaced"])
def test_names_that_look_like_something_else(tmp_path, names, start, end):
    if " " in names:  # among blank lines, a space could not be told from one
        end = end[:2]
    (tmp_path / "names").write_bytes((start + end.join(names) + end).encode())
    assert read_class_names(tmp_path / "names", len(names)) == names
    (tmp_path / "names").write_text(json.dumps(names))
    assert read_class_names(tmp_path / "names", len(names)) == names


@pytest.mark.parametrize(
    "text, names",
    [
        ('"tench, Tinca"\ncod\n"12"" single"', ["tench, Tinca", "cod", '12" single']),
        ("'a',\n'b',\n'c'", ["a", "b", "c"]),
        ("no;;\nyes;;", ["no", "yes"]),
        ("0 1 star\n1 2 stars", ["1 star", "2 stars"]),
        ("0 N/A\n1 car\n2 N/A\n3 cars\n4 bus\n5 van", ["N/A", "car", "N/A", "cars", "bus", "van"]),
        ("id,name\n0,no\n1,007\n2,NA", ["no", "007", "NA"]),
        ("name\nlabel\nbutton", ["label", "button"]),
        ("[true, 0.50, 7]", ["true", "0.50", "7"]),
    ],
)
def test_only_what_a_format_adds_is_taken_off_a_name(tmp_path, text, names):
    (tmp_path / "names").write_text(text)
    assert read_class_names(tmp_path / "names", len(names)) == names


def test_a_signed_number_is_written_as_typed_and_a_formula_is_not():
    assert Csv().lines({"name": string_array(["-1", "+1.5", "-1+A1"])}) == b"name\n-1\n+1.5\n'-1+A1\n"


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"background\na\nb\nc", 'names 4 classes, but the model has 3.*\n.*"background"'),
        (b"label\na\nb", "names 2 classes"),
        (b"no\nyes\nmaybe\nnever", "names 4 classes"),
        (b"PK\3\4\xff", "looks like a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9", "Git LFS"),
        (b"", "names 0 classes"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
        (b'{"0": "a", "1": "b", "3": "c"}', "gap"),
        (b"[" * 100_000 + b"]", "not a JSON list"),
    ],
    ids=range(9),
)
def test_class_names_that_cannot_be_right(tmp_path, data, cause):
    (tmp_path / "names").write_bytes(data)
    with pytest.raises(bf.Error, match=cause):
        read_class_names(tmp_path / "names", 3)


def test_a_nets_rows_as_csv_and_json(blobflow, tmp_path, device):
    records = [encode(np.arange(i, dtype=np.int32), np.array(b"=\xff", object), np.float32([i, 0.1])) for i in range(3)]
    write(tmp_path / "db", records)
    var = declare("dtype: INT32 dims: [-1] lod_level: 1", "dtype: STRING", "dtype: FLOAT dims: [2]")
    source = reading("db", op("SumElements", "v", "loss"), fields="r s v", var=var, batch_size=2, last_batch="pad")
    asked = "run", source, "--device", device
    assert blobflow(*asked, "-o", "out.csv")[:2] == (0, "out.csv  3 rows\n")
    assert Path("out.csv").read_text().split("\n")[::3] == ["r,s,v_0,v_1", '"[0,1]",\'=\\xff,2.0,0.1']
    assert json.loads(blobflow(*asked, "-o", "out.jsonl", "--json")[1]) == [{"name": "out.jsonl", "rows": 3}]
    assert json.loads(Path("out.jsonl").read_text().split("\n")[1]) == {"r": [0], "s": "=\\xff", "v": [1, 0.1]}
    assert blobflow(*asked, "--fetch", "loss", "-o", "out.csv")[0] == 0
    assert Path("out.csv").read_text() == "loss\n1.2\n4.2\n"
    status, _, err = blobflow(*asked, "--fetch", "loss", "--fetch", "v", "-o", "out.csv")
    assert status == 1 and '"loss" has one value for each run' in err


def test_a_resumed_job_has_one_header_and_every_row(blobflow, tmp_path):
    write(tmp_path / "db", 5)
    asked = "run", reading("db", outputs="label", batch_size=2), "--checkpoint", "job"
    assert blobflow(*asked, "-n", 1, "-o", "out.csv")[0] == 0
    assert "for a .csv file" in blobflow(*asked, "-o", "out.npz")[2]
    for _ in range(2):
        assert blobflow(*asked, "-o", "out.csv")[0] == 0 and Path("out.csv").read_text() == "label\n0\n1\n2\n3\n4\n"


def test_last_values_and_a_profile_as_json(blobflow):
    source = net(op("ConstantFill", "", "x", shape=[2], value=0.5), op("Relu", "x", "y"), outputs="y")
    _, out, err = blobflow("run", source, "--json", "--profile", "--device", "cpu")
    assert json.loads(out) == [{"name": "y", "dtype": "float32", "shape": [2], "value": [0.5, 0.5]}]
    assert "step" in json.loads(err.splitlines()[-1])["profile"]
    assert blobflow("run", source, "-o", "out.csv")[0] == 0 and Path("out.csv").read_text() == "y\n0.5\n0.5\n"


def test_the_rate_leaves_out_compiling(monkeypatch):
    from numba.core.compiler_lock import global_compiler_lock

    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with RunTimer(True) as timer:
        with global_compiler_lock, global_compiler_lock:
            now[0] += 5
        now[0] += 0.5
        timer.ran()
    assert timer.summary("1 run", 100) == (
        "1 run in 5.50 s, 100 records, 200 records/s apart from 5.00 s for compiling or loading"
    )
