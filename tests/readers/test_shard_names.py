"""The ways in which people name several files."""

import pytest

import blobflow as bf
from blobflow.runtime.folder import Folder
from support.data_sets import rows, saved, tar


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(12):
        saved(tmp_path / f"s-{i:03}.tar", tar([(f"{i}.cls", b"%d" % i)]))
        saved(tmp_path / "plain" / f"{i}.tar", tar([(f"{i}.cls", b"%d" % i)]))
    saved(tmp_path / "{a,b}" / "{1..2}.tar", tar([("a.cls", b"77")]))


@pytest.mark.parametrize(
    ("pattern", "want"),
    [
        ("s-{000..009}.tar", list(range(10))),
        ("plain/{8..11}.tar", [8, 9, 10, 11]),
        ("{s-003,plain/{2,1}}.tar", [3, 2, 1]),
        ("s-{01,010,02}*.tar", [10, 11]),
        ("{a,b}/{1..2}.tar", [77]),
        ("{a,b}/*.tar", [77]),
    ],
)
def test_braces_list_shards_in_their_order_and_each_once(shards, pattern, want):
    assert rows(bf.stream(pattern), "cls") == want


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("s-{000..012}.tar", "s-012.tar does not exist, but"),
        ("s-{000.tar", "no database matches"),
        ("s-{0..99999999999}.tar", "limit of 100,000"),
        ("{a," * 1000 + "}" * 1000, "limit of 100,000"),
        ("~/s-*.tar", "only a shell replaces ~"),
    ],
    ids=range(5),
)
def test_a_pattern_that_cannot_be_met_says_why(shards, pattern, message):
    with pytest.raises(bf.Error, match=message):
        bf.stream(pattern)


def test_braces_do_not_lead_a_model_out_of_its_folder(shards, tmp_path):
    for pattern in ("{.,..}/1.tar", "{1.tar,../s-000.tar}", "{1.tar,../absent}", "{.,..}/*.tar"):
        with pytest.raises(bf.NetError, match="outside its folder"):
            Folder(tmp_path / "plain", sealed=True).check_read(pattern)


def test_dataloaders_keywords_name_their_counterparts(shards):
    with pytest.raises(bf.NetError, match='last_batch="drop"'):
        bf.stream("s-*.tar", drop_last=True)
