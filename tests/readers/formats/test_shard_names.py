"""The ways in which people name several files."""

import gzip
import re

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.system.sandbox import PathSandbox
from support import images
from support.data_sets import example, npy, rows, saved, tar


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
            PathSandbox(tmp_path / "plain", sealed=True).check_read(pattern)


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


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["s-00.tar", "s-001.tar"], "s-00.tar"),
        (["s-000.tra", "s-001.tar"], "s-000.tra"),
        (["s-000.tar", "s-001.tra", "s-002.tar"], "s-001.tra"),
        (["plian/1.tar", "plian/2.tar"], "plian/1.tar"),
        (["tarin", "val"], "tarin"),
        (["gone-00000-of-00002"], "gone-00000-of-00002"),
        (["z-*.tar", "s-*.tar"], r"z-\*.tar"),
    ],
)
def test_a_typo_anywhere_in_a_list_of_paths_is_an_error(shards, tmp_path, names, missing):
    for name in ("train", "val"):
        bf.write_db({"x": [1]}, name, db_type="lmdb")
    with pytest.raises(bf.DataError, match=f'{missing}(?s:.*)give {{"path"'):
        bf.stream(names)
    assert rows(bf.stream({"path": names}), "path") == names


def test_a_typo_in_a_list_of_pictures_is_an_error(shards):
    with pytest.raises(bf.DataError, match="a.jpg does not exist"):
        bf.stream(["a.jpg", "b.jpg"], image="decode")


def numbered(root, numbers, name="t-{:05}-of-00004.npy"):
    for number in numbers:
        saved(root / name.format(number), npy(np.array([number])))


@pytest.mark.parametrize(
    ("numbers", "pattern", "missing"),
    [
        ([0, 1, 3], "t-*", "t-00002-of-00004.npy is"),
        ([0, 1, 2], "*.npy", "t-00003-of-00004.npy is"),
        ([2, 3, 4], "**/t-?????-of-*", "t-00001-of-00004.npy is"),
        ([1, 2, 3], "t-*", "t-00000-of-00004.npy or t-00004-of-00004.npy is"),
        ([0], "t-*", "t-00001-of-00004.npy is"),
        ([0, 1, 3], "t-0000[1-3]-*", "t-00002-of-00004.npy is"),
        ([0, 1, 3], "t-{00000..00003}-*", "t-00002-of-00004.npy is"),
        ([0, 1, 3], "{t,v}-*", "t-00002-of-00004.npy is"),
    ],
)
@pytest.mark.parametrize("parent", ["", "x[1]/"])
def test_a_gap_in_numbered_shards_is_an_error(tmp_path, numbers, pattern, missing, parent):
    numbered(tmp_path / parent, numbers)
    with pytest.raises(bf.DataError, match=re.escape(missing.replace("t-", f"{parent}t-"))) as caught:
        bf.stream(parent + pattern, root=tmp_path)
    some = rows(bf.stream(caught.value.hint.split()[-1], root=tmp_path), "field0")
    assert some and set(some) <= set(numbers)


@pytest.mark.parametrize(
    ("numbers", "pattern", "want"),
    [
        ([0, 1, 2, 3], "t-*", [0, 1, 2, 3]),
        ([1, 2, 3, 4], "t-*", [1, 2, 3, 4]),
        ([0, 1, 2, 3], "t-0000[1-9]-*", [1, 2, 3]),
        ([0, 1, 3], "t-0000[013]-*", [0, 1, 3]),
        ([0, 1, 3], "t-{00000,00003}-*", [0, 3]),
        ([0, 1, 3], "t-00003-of-00004.npy", [3]),
        ([0, 1, 3], ["t-00003-of-00004.npy", "t-00000-of-00004.npy"], [3, 0]),
    ],
)
def test_shards_that_were_not_asked_for_may_be_missing(tmp_path, numbers, pattern, want):
    numbered(tmp_path, numbers)
    assert rows(bf.stream(pattern, root=tmp_path), "field0") == want


def test_shards_may_be_spread_over_folders_or_repeat_in_each(tmp_path):
    numbered(tmp_path / "disk1", [0, 1])
    numbered(tmp_path / "disk2", [2, 3])
    assert rows(bf.stream("disk*/*", root=tmp_path), "field0") == [0, 1, 2, 3]
    numbered(tmp_path / "en", range(12), "{}_of_12.npy")
    numbered(tmp_path / "fr", range(11), "{}_of_12.npy")
    with pytest.raises(bf.DataError, match="fr/11_of_12.npy is missing"):
        bf.stream("??/*", root=tmp_path)


@pytest.mark.parametrize("parent, decoy", [("x[1]", "x1"), ("why?", "whys"), ("{a,b}", "a"), ("[2020] a*", "2 ab")])
def test_a_folder_whose_name_holds_a_globs_characters_is_that_folder(tmp_path, parent, decoy):
    numbered(tmp_path / "in" / parent, [0, 1], "p{}.npy")
    numbered(tmp_path / "in" / decoy, [7], "p{}.npy")
    for pattern in ("in/%s/p*.npy", "in/%s/p{0..1}.npy", "*/%s/p*.npy", f"{tmp_path}/in/%s/**/*.npy"):
        assert rows(bf.stream(pattern % parent, root=tmp_path), "field0") == [0, 1]
    with pytest.raises(bf.DataError, match="p2.npy does not exist"):
        bf.stream(f"in/{parent}/p{{0..2}}.npy", root=tmp_path)


def test_brackets_in_the_shards_own_names_are_literal_where_such_files_exist(tmp_path):
    numbered(tmp_path, [0, 1], "x[1]-{}.npy")
    numbered(tmp_path, [7], "x1-{}.npy")
    assert rows(bf.stream("x[1]-*.npy", root=tmp_path), "field0") == [0, 1]
    assert rows(bf.stream("x[12]-*.npy", root=tmp_path), "field0") == [7]


def test_a_folder_that_braces_list_must_exist(shards):
    with pytest.raises(bf.DataError, match="plian does not exist"):
        bf.stream("{plain,plian}/*.tar")


@pytest.mark.parametrize(
    ("shard", "side_files", "pattern"),
    [
        ("{}.tar", ["0.parquet", "0_stats.json", "a.npy"], "*.tar"),
        ("{}.tar.gz", ["0.json.gz"], "*.tar.gz"),
        ("a.tfrecord-0000{}-of-00002", ["dataset_info.json"], "*.tfrecord-*-of-*"),
        ("train-0000{}-of-00002", ["train-00000-of-00002.idx", "README"], "train-*[0-9]-of-*[0-9]"),
        ("inner/{}.tar", ["README.md"], "inner/*.tar"),
    ],
)
def test_the_glob_that_is_suggested_for_a_folder_of_shards_works(tmp_path, shard, side_files, pattern):
    for i in range(2):
        data = tar([("a.cls", b"%d" % i)]) if ".tar" in shard else example(cls=i)
        saved(tmp_path / "set[1]" / shard.format(i), gzip.compress(data) if shard.endswith(".gz") else data)
    for name in side_files:
        saved(tmp_path / "set[1]" / name, npy(np.zeros(1)) if name.endswith(".npy") else b"about the shards")
    for source in ["set[1]"] + ["set[1]/*"] * ("/" not in shard):
        with pytest.raises(bf.DataError) as caught:
            bf.stream(source, root=tmp_path)
        assert caught.value.hint.endswith(f" set[1]/{pattern}")
    assert rows(bf.stream(f"set[1]/{pattern}", root=tmp_path), "cls") == [0, 1]


def test_a_path_object_in_a_list_is_always_a_path(tmp_path):
    np.save(tmp_path / "b.npy", [1])
    with pytest.raises(bf.DataError, match="other does not exist"):
        bf.stream([tmp_path / "other", tmp_path / "b.npy"])
