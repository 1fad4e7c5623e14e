"""The ways in which people name several files."""

import pytest

import blobflow as bf
from blobflow.runtime.folder import Folder
from support import images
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


def test_a_list_of_shards_is_read_and_not_taken_for_strings(shards, tmp_path):
    assert rows(bf.stream(["s-003.tar", tmp_path / "plain/1.tar"]), "cls") == [3, 1]
    assert rows(bf.stream(("s-003.tar",), fields=["cls"]), "cls") == [3]
    with pytest.raises(bf.DataError, match=r"absent\.tar does not exist"):
        bf.stream(["s-003.tar", "absent.tar"])
    for texts in (["good", "s-003.tar"], ["", "."], ["plain"], ["x" * 5000], ["\0"]):
        assert rows(bf.stream(texts), "field0") == texts


def test_a_listed_shard_is_not_overwritten(shards):
    for name in ("a.minidb", "b.minidb"):
        bf.write_db({"x": [1, 2]}, name)
    with pytest.raises(bf.DataError, match="would change the source"):
        bf.write_db(["a.minidb", "b.minidb"], "b.minidb", overwrite=True)
    assert bf.write_db(["a.minidb", "b.minidb"], "c.minidb") == 4


def test_a_list_of_pictures_is_decoded_only_if_asked(shards, tmp_path):
    names = [str(saved(tmp_path / f"{i}.png", images.encoded(images.picture(0, 8, 9 - i), "PNG"))) for i in (1, 0)]
    (batch,) = bf.stream(names, image="decode")
    assert [image.shape for image in batch["image"]] == [(8, 8, 3), (8, 9, 3)]
    assert rows(bf.stream(names), "field0") == names
