"""Links, metadata and mixed image types in tars."""

import gzip
import tarfile

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.tar.samples import TarSampleFormat
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.spec import Field
from support.data_sets import assert_kernel_reads, rows, saved, tar
from support.databases import reading

HARD, SYMBOLIC = tarfile.LNKTYPE, tarfile.SYMTYPE


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_link_is_the_file_that_it_leads_to(tmp_path, format, pack):
    folder = "d" * (80 if format == tarfile.USTAR_FORMAT else 200)
    members = [
        (f"{folder}/first.bin", b"x" * 700),
        ("blob", b"no sample's"),
        *((f"{i}.bin", b"%d" % i) for i in range(100)),
        ("far.bin", (HARD, f"{folder}/first.bin")),
        (f"{folder}/{'n' * 60}.bin", (SYMBOLIC, "../blob")),
        ("ahead.bin", (SYMBOLIC, "./last.bin")),
        ("chain.bin", (SYMBOLIC, "far.bin")),
        ("old.bin", (HARD, "./7.bin")),
        ("7.bin", b"written again"),
        ("last.bin", b""),
    ]
    path = saved(tmp_path / "a.tar", pack(tar(members, format)))
    got = rows(bf.stream(path), "bin")
    assert got[:101] == [b"x" * 700, *(b"%d" % i for i in range(100))]
    assert got[101:] == [b"x" * 700, b"no sample's", b"", b"x" * 700, b"7", b"written again", b""]


def test_linked_members_of_shuffled_shards(tmp_path):
    for shard in range(3):
        members = []
        for i in range(40):
            label = b"%d" % (i % 2) if i < 2 or shard == 1 else (HARD, f"{i % 2}.cls")
            members += [(f"{i}.cls", label), (f"{i}.txt", b"%d" % (40 * shard + i))]
        saved(tmp_path / f"{shard}.tar", tar(members))
    batches = list(bf.stream(tmp_path / "*.tar", shuffle=True, batch_size=16))
    pairs = zip(map(int, rows(batches, "txt")), rows(batches, "cls"), strict=True)
    assert sorted(pairs) == [(i, i % 2) for i in range(120)]


def test_a_net_follows_a_link_to_the_far_end_of_a_gzip(tmp_path):
    members = [("a.bin", (SYMBOLIC, "z")), *((f"{i}.bin", bytes(12_000)) for i in range(100)), ("z", b"end")]
    path = saved(tmp_path / "a.tar.gz", gzip.compress(tar(members), 1))
    assert rows(bf.stream(reading(path, fields="bin")), "bin")[0] == b"end"


@pytest.mark.parametrize("link", [(SYMBOLIC, "/photos/a.jpg"), (SYMBOLIC, "b.jpg"), (HARD, "c.jpg")], ids=str)
def test_a_link_to_no_file_of_the_tar_is_a_bad_record(tmp_path, link):
    members = [(f"{key}.{kind}", b"1") for key in "abc" for kind in ("cls", "jpg")]
    members[3] = "b.jpg", link
    path = saved(tmp_path / "a.tar", tar(members))
    with pytest.raises(bf.DataError, match='a.tar:b: member "jpg": it is a link(?s:.*)--dereference'):
        list(bf.stream(path))
    assert rows(bf.stream(path, fields=["jpg", "_index"], on_error="skip"), "_index") == [0, 2]
    assert rows(bf.stream(path, fields=["cls"]), "cls") == [1, 1, 1]


def test_links_cannot_make_one_sample_huge(tmp_path):
    members = [("blob", bytes(1 << 20)), *((f"a.{i}", (HARD, "blob")) for i in range(1100))]
    with pytest.raises(bf.DataError, match="the links of one sample lead to"):
        bf.stream(saved(tmp_path / "a.tar", tar(members)))


def test_metadata_is_in_no_sample(tmp_path):
    metadata = ["__meta__/a.txt", "./__meta__/deep/a.txt", "__a.txt__", f"__meta__/{'d' * 90}/{'n' * 60}.txt"]
    ordinary = ["__init__.txt", "data/__meta__/a.txt", "__a/b__/c.txt", "__/a.txt"]
    members = [(name, name.encode()) for pair in zip(metadata, ordinary, strict=True) for name in pair]
    path = saved(tmp_path / "a.tar", tar(members, tarfile.USTAR_FORMAT))
    assert rows(bf.stream(path), "txt") == ordinary


@pytest.mark.parametrize(
    "extra, records, is_the_same",
    [
        ([], 500, True),
        ([("README", (SYMBOLIC, "1.cls")), ("__meta__/notes", b"")], 500, True),
        ([("3.txt", (HARD, "1.cls"))], 500, False),
        ([("__meta__/a.cls", b"1")], 501, False),
    ],
    ids=["plain", "no sample's link", "a link in a sample", "metadata"],
)
def test_a_state_from_before_links_and_metadata_were_known(tmp_path, extra, records, is_the_same):
    members = [(f"{i}.cls", b"%d" % i) for i in range(500)]
    stream = bf.stream(saved(tmp_path / "a.tar", tar(members[:4] + extra + members[4:])), fields=["cls"])
    state = stream.state_dict()
    fingerprint = {500: "cda198711743d2f94820244d3d3f35b5", 501: "1db6938ef2a2900f6dbcc57f122ae815"}[records]
    state["readers"]["reader"] |= {"records": records, "fingerprint": fingerprint, "batch": 7}
    if is_the_same:
        stream.load_state_dict(state)
        assert rows(stream, "cls") == list(range(448, 500))
    else:
        with pytest.raises(bf.DataError, match="fingerprint|records"):
            stream.load_state_dict(state)


def images(kinds):
    return [pair for i, kind in enumerate(kinds) for pair in ((f"{i}.{kind}", b"%d" % i), (f"{i}.cls", b"%d" % i))]


@pytest.mark.parametrize(
    "kinds, name",
    [
        (["png", "JPG", "webp", "JPEG"], "jpg"),
        (["jpg", "png", "PNG"], "png"),
        (["jpeg"] * 100 + ["png", "webp"], "jpeg"),
    ],
)
def test_an_image_field_takes_every_image_type(tmp_path, kinds, name):
    path, want = saved(tmp_path / "a.tar", tar(images(kinds))), [b"%d" % i for i in range(len(kinds))]
    batches = list(bf.stream(path))
    assert list(batches[0]) == [name, "cls"] and rows(batches, name) == want
    assert rows(bf.stream(path, fields=["png"]), "png") == want
    store = Tar(LocalFile(path, "a.tar"))
    fields = (Field(name, np.dtype(object), ()),)
    assert_kernel_reads(TarSampleFormat(store), fields, [store.value(i) for i in range(len(store))])


def test_image_types_that_are_declared_with_defaults_stay_apart(tmp_path):
    path = saved(tmp_path / "a.tar", tar(images(["jpg", "png"])))
    (batch,) = bf.stream(path, fields=[{"name": name, "default": b""} for name in ("jpg", "png")])
    assert (batch["jpg"].tolist(), batch["png"].tolist()) == ([b"0", b""], [b"", b"1"])


@pytest.mark.parametrize("mask", ["png", "seg.png"])
def test_a_mask_never_stands_in_for_a_photo(tmp_path, mask):
    path = saved(tmp_path / "a.tar", tar([("a.jpg", b"photo"), (f"a.{mask}", b"mask"), (f"b.{mask}", b"mask")]))
    with pytest.raises(bf.DataError, match='a.tar:b: the record has no member "jpg"'):
        list(bf.stream(path, fields=["jpg"]))
