"""Fields that are picked by name: a misspelt one is an error, and a rare one is found."""

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto import CaffeDatum
from support.data_sets import example, npy, rows, saved, tar
from support.databases import declare, reading, write
from support.nets import net, op


def sources(folder):
    datum = CaffeDatum(data=b"file", label=1, encoded=True).SerializeToString()
    return {
        "tfrecord": lambda: saved(folder / "a.tfrecord", example(label=1) * 70),
        "tar": lambda: saved(folder / "a.tar", tar([(f"{i}.label", b"1") for i in range(70)])),
        "datums": lambda: write(folder / "a.lmdb", [datum] * 70),
        "written": lambda: bf.write_db({"x": [1], "label": [1]}, folder / "a.minidb") and folder / "a.minidb",
        "npy": lambda: saved(folder / "a.npy", npy(np.zeros(3, [("label", int)]))),
        "folder": lambda: saved(folder / "cat" / "a.jpg", b"file").parent.parent,
        "objects": lambda: [{"label": 1}] * 70,
    }


@pytest.mark.parametrize("kind", list(sources(None)))
@pytest.mark.parametrize(
    "declared, keywords",
    [
        ({}, {}),
        ({"default": 0}, {}),
        ({"dtype": "int64"}, {}),
        ({"dtype": "int64"}, {"on_error": "skip"}),
        ({"dtype": "int64", "dims": [-1]}, {}),
        ({"dtype": "int64", "default": 0}, {}),
    ],
    ids=str,
)
def test_a_misspelt_field_is_an_error_that_gives_the_right_name(tmp_path, kind, declared, keywords):
    with pytest.raises(bf.DataError, match='"lable"(?s:.*)did you mean "label"'):
        list(bf.stream(sources(tmp_path)[kind](), fields=[{"name": "lable", **declared}], **keywords))


@pytest.mark.parametrize("kind", ["tfrecord", "written"])
def test_a_misspelt_field_in_a_net(tmp_path, kind):
    path, field = sources(tmp_path)[kind](), 'name: "lable" dtype: INT64 dims: [-1]'
    var = declare(field, name="db", kind="DB")
    for each in (
        reading(path, fields="y", var=declare(field)),
        net(op("CreateDB", "", "db", db=path), op("TensorProtosDBInput", "db", "y"), var=var),
    ):
        with pytest.raises(bf.DataError, match='did you mean "label"'):
            bf.Workspace().run(each)


@pytest.mark.parametrize("declared", [{"default": -1}, {"dtype": "int64", "default": -1}], ids=str)
def test_a_field_that_only_the_last_record_has(tmp_path, declared):
    for shard, last in enumerate([{}, {"cls": 5}]):
        saved(tmp_path / f"{shard}.tfrecord", example(id=0) * 2499 + example(id=0, **last))
        members = [*((f"{i}.id", b"0") for i in range(100)), *((f"99.{name}", b"5") for name in last)]
        saved(tmp_path / f"{shard}.tar", tar(members))
    objects = [{"id": 0}] * 500 + [{"id": 0, "cls": 5}, {"id": 0}]
    for source in (tmp_path / "*.tfrecord", tmp_path / "*.tar", objects):
        got = rows(bf.stream(source, fields=[{"name": "cls", **declared}], batch_size=1000), "cls")
        assert got.count(5) == 1 and got.count(-1) == len(got) - 1


def test_a_net_learns_the_type_of_a_late_feature(tmp_path):
    path = saved(tmp_path / "a.tfrecord", example(id=0) * 100 + example(id=0, tip=2.5))
    assert rows(bf.stream(reading(path, fields="tip", var=declare('name: "tip"'))), "tip")[-2:] == [[], [2.5]]


@pytest.fixture
def written(tmp_path):
    bf.write_db({"x": np.arange(3), "tokens": [[1], [], [2, 3]], "label": np.arange(3) * 2}, tmp_path / "a.lmdb")
    return tmp_path / "a.lmdb"


@pytest.mark.parametrize("names", [["label"], ["label", "x"], ["tokens", "label"], ["label", "tokens", "x"]], ids=str)
def test_a_net_picks_a_written_databases_fields_by_name(written, names, device):
    want = {"x": [0, 1, 2], "tokens": [[1], [], [2, 3]], "label": [0, 2, 4]}
    built = bf.Net()
    built.read(written, names, outputs=names)
    built.output(*names)
    (batch,) = bf.stream(built, device)
    assert {name: rows([batch], name) for name in batch} == {name: want[name] for name in names}


def test_caffe2s_operator_picks_them_too(written):
    var = declare('name: "label"', 'name: "x" dtype: INT64', name="db", kind="DB")
    with bf.Workspace() as ws:
        ws.run(net(op("CreateDB", "", "db", db=written), op("TensorProtosDBInput", "db", "y x", batch_size=3), var=var))
        assert (ws.fetch("y").tolist(), ws.fetch("x").tolist()) == ([0, 2, 4], [0, 1, 2])


def test_a_full_declaration_still_goes_by_position(written):
    var = declare('name: "a"', 'name: "tokens"', 'name: "y" dtype: INT64')
    assert rows(bf.stream(reading(written, fields="a tokens y", var=var)), "y") == [0, 2, 4]
