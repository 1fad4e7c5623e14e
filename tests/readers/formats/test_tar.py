import gzip
import itertools
import tarfile
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import blobflow as bf
from blobflow.readers.formats.parsing import pieces
from blobflow.readers.formats.tar import sample_kernels
from blobflow.readers.formats.tar.samples import TarSampleFormat
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.spec import Field
from support.data_sets import EDITS, STREAMS, assert_agrees, assert_kernel_reads, edited, npy, rows, saved, tar
from support.databases import reading
from support.nets import host

FOLDER = STREAMS / "webdataset"
STRING, INT64 = np.dtype(object), np.dtype(np.int64)


def samples(count, first=0):
    ids = range(first, first + count)
    return [member for i in ids for member in ((f"s{i}.cls", b"%d" % i), (f"s{i}.jpg", bytes([i]) * 700))]


def record(members, format=tarfile.PAX_FORMAT):
    """A sample's stretch of its archive."""
    return tar([*members, ("end of the sample", b"")], format).partition(b"end of the sample")[0]


def test_python_reads_the_first_records_and_the_kernel_the_rest(tmp_path, monkeypatch):
    clock, locate, firsts = itertools.count(), sample_kernels.locate, []
    monkeypatch.setattr(pieces, "time", SimpleNamespace(thread_time=lambda: next(clock) / 1024))
    monkeypatch.setattr(pieces, "PLAIN_SECONDS", 5 / 1024)
    monkeypatch.setattr(pieces, "_plain_seconds", defaultdict(float))
    monkeypatch.setattr(sample_kernels, "locate", lambda *given: firsts.append(given[-2]) or locate(*given))
    (batch,) = bf.stream(saved(tmp_path / "a.tar", tar(samples(12))), threads=1, prefetch=0)
    assert batch["cls"].tolist() == list(range(12)) and batch["jpg"].tolist() == [bytes([i]) * 700 for i in range(12)]
    assert firsts == [5]


def test_it_reads_what_webdataset_does(device):
    want = np.load(FOLDER / "expected.npz")
    fields = ["cls", "npy", "jpg", {"name": "txt", "default": "none"}, "seg.png", "_source"]
    (batch,) = bf.stream("shard-000.tar", device, root=FOLDER, fields=fields)
    assert batch["_source"].tolist() == [f"shard-000.tar:{key}".encode() for key in want["keys"]]
    assert rows([batch], "cls") == want["cls"].tolist()
    assert batch["txt"].tolist() == np.where(want["has_txt"], want["txt"], "none").tolist()
    assert b"".join(batch["jpg"]) == want["jpg/values"].tobytes() and batch["seg.png"][0].startswith(b"\x89PNG")
    for i, array in enumerate(batch["npy"]):
        np.testing.assert_array_equal(host(array), want[f"npy/{i}"], strict=True)
    (batch,) = bf.stream(FOLDER / "pax_names.tar", device, fields=["cls", "txt", "_source"])
    assert batch["txt"].tolist() == want["pax_keys"].tolist() and rows([batch], "cls") == want["pax_cls"].tolist()
    assert [source.decode().partition(".tar:")[2] for source in batch["_source"]] == want["pax_keys"].tolist()


def test_a_missing_member_is_named():
    with pytest.raises(bf.DataError, match='shard-000.tar:sample3990_3: the record has no member "txt"'):
        list(bf.stream(FOLDER / "shard-000.tar"))


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_that_follow_each_other_with_one_key_are_a_sample(tmp_path, format, pack):
    keys = ["a", "v1.2/a", "d" * 90 + "/" + "n" * 60, "e" * 90 + "/" + "n" * 60, "кот", "a"]
    members = [("README", b"x"), ("v1.2", None)]
    for i, key in enumerate(keys):
        members += [(f"{key}.CLS", b"%d" % i), ("v1.2/._a.cls", b"junk"), (f"{key}.seg.png", b"p"), (".DS_Store", b"")]
    archives = tar(members, format) + tar([("a.cls", b"6"), ("a.seg.png", b"")], format)  # as `cat` joins them
    (batch,) = bf.stream(
        "shard", root=saved(tmp_path / "shard", pack(archives)).parent, fields=["cls", "seg.png", "_source"]
    )
    assert batch["cls"].tolist() == list(range(7))
    assert batch["_source"].tolist() == [f"shard:{key}".encode() for key in [*keys, "a"]]


def test_long_keys_and_many_shards(tmp_path):
    for shard in range(3):
        saved(tmp_path / f"{shard}.tar", tar([(f"{'k' * 900}{i}.cls", b"%d" % (shard * 100 + i)) for i in range(100)]))
    assert sorted(rows(bf.stream(tmp_path / "*.tar", shuffle=True), "cls")) == list(range(300))
    assert str(bf.infer(reading(tmp_path / "*.tar", fields="cls"))["cls"]) == "int64 (N,)"


@pytest.mark.parametrize("text", [b"-7", b"-7\n", b"-7\r\n", b"\xef\xbb\xbf-7", b" -007\t"])
def test_a_class_may_be_typed_in_any_editor(tmp_path, text):
    assert rows(bf.stream(saved(tmp_path / "a.tar", tar([("a.cls", text)]))), "cls") == [-7]


DTYPES = st.sampled_from([np.float32, np.float64, np.float16, np.int64, np.uint8, np.int16])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))


def fields_for(array, ragged):
    dims = (None,) * array.ndim if ragged else array.shape
    return Field("x.npy", array.dtype, dims), Field("cls", INT64, ()), Field("txt", STRING, ()), Field("b", STRING, ())


@given(ARRAYS, st.booleans(), st.integers(-(10**17), 10**17), st.text(), st.binary(), st.sampled_from([0, 1, 2]))
def test_the_kernel_alone_reads_every_ordinary_form(array, ragged, label, text, data, format):
    key = "a" if format == tarfile.USTAR_FORMAT else "é" * 80
    members = {"x.npy": npy(array), "cls": b"%d\n" % label, "txt": text.encode(), "B": data, "other.npy": b"?"}
    sample = record([(f"{key}.{extension}", data) for extension, data in members.items()], format)
    assert_kernel_reads(TarSampleFormat(), fields_for(array, ragged), [sample] * 2)


@settings(max_examples=500)
@given(ARRAYS, st.booleans(), st.text(max_size=3), st.sampled_from(["x.npy", "cls", "txt", "tar"]), EDITS)
def test_it_accepts_and_refuses_what_the_libraries_do(array, ragged, text, victim, edits):
    members = {"x.npy": npy(array), "cls": b"12", "txt": text.encode(), "b": b""}
    members[victim] = edited(members.get(victim, b""), edits)
    sample = record([(f"é.{extension}", data) for extension, data in members.items()])
    if victim == "tar":  # a PAX header's own text has no checksum, so only what has one is changed
        sample = sample[:1024] + edited(sample[1024:1536], edits) + sample[1536:]
    assert_agrees(TarSampleFormat(), fields_for(array, ragged), sample)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5"), max_size=4))
def test_text_is_checked_as_python_checks_it(octets):
    assert_agrees(TarSampleFormat(), (Field("txt", STRING, ()),), record([("a.txt", bytes(octets))]))


def test_unusual_arrays_are_converted(tmp_path):
    array = np.arange(6, dtype=np.int64).reshape(2, 3)
    forms = [array, np.asfortranarray(array), array.astype(">i8"), array.astype(np.uint32)]
    path = saved(tmp_path / "a.tar", tar([(f"{i}.npy", npy(form)) for i, form in enumerate(forms)]))
    assert rows(bf.stream(path), "npy") == [array.tolist()] * 4


HUGE = npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")


@pytest.mark.parametrize(
    "name, good, bad, cause",
    [
        ("cls", b"1", [b"cat"], "b'cat' is not a whole number"),
        ("cls", b"1", [b""], "not a whole number"),
        ("cls", b"1", [b"1", b"2"], "has it twice"),
        ("txt", b"a", ["é".encode("latin-1")], "not UTF-8"),
        ("npy", npy(np.zeros(1)), [npy(np.array([{}]))], "pickled"),
        ("npy", npy(np.zeros(1)), [HUGE], "cut short.*8000000000000 bytes"),
        ("npy", npy(np.zeros(1)), [b"text"], "not a NumPy file"),
    ],
    ids=["word", "empty", "twice", "latin-1", "pickle", "huge", "no array"],
)
def test_a_bad_member_is_named_and_loses_only_its_sample(tmp_path, name, good, bad, cause):
    members = [*((f"a.{name}", data) for data in bad), (f"b.{name}", good), (f"c.{name}", good)]
    path = saved(tmp_path / "x.tar", tar(members))
    with pytest.raises(bf.DataError, match=f'x.tar:a: member "{name}".*{cause}'):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip", fields=[name, "_index"]), "_index") == [1, 2]


def test_a_bad_byte_is_found_anywhere_in_a_long_text(tmp_path):
    texts = [b"a" * before + middle + b"a" * 9 for before in range(9) for middle in ("é".encode(), b"\xe9")]
    path = saved(tmp_path / "x.tar", tar([(f"{i}.txt", text) for i, text in enumerate(texts)]))
    assert rows(bf.stream(path, on_error="skip", fields=["txt", "_index"]), "_index") == list(range(0, 18, 2))


def test_a_cut_anywhere_is_an_error_and_loses_nothing_before_it(tmp_path):
    data, size = tar(samples(4)), len(record(samples(1)))
    for cut in [*range(3 * size, 4 * size, 128), 4 * size]:
        path = saved(tmp_path / f"{cut}.tar", data[:cut])
        with pytest.raises(bf.DataError, match=rf"{cut}\.tar(:s3| at byte \d+, after s[23]): the tar is .*cut short"):
            list(bf.stream(path, prefetch=0))
        stream = bf.stream(path, on_error="skip", prefetch=0)
        assert rows(stream, "cls") == [0, 1, 2, 3][: 3 + (cut == 4 * size)] and len(stream.skipped) == 1


@pytest.mark.parametrize("header", range(8))
def test_a_damaged_header_loses_one_sample(tmp_path, header):
    members = samples(4)
    data = bytearray(tar(members))
    data[len(record(members[:header])) + 130] ^= 1
    path = saved(tmp_path / "a.tar", data)
    with pytest.raises(bf.DataError, match="a.tar.*(damaged|no member)"):
        list(bf.stream(path))
    assert rows(bf.stream(path, on_error="skip"), "cls") == [i for i in range(4) if i != header // 2]


@given(st.lists(st.tuples(st.integers(0), st.binary(min_size=1, max_size=600)), max_size=3), st.integers(0))
def test_records_lie_in_order_inside_any_file(tmp_path, changes, cut):
    data = bytearray(tar([(f"é{name}", content) for name, content in samples(3)]))
    for at, noise in changes:
        data[at % len(data) : at % len(data) + len(noise)] = noise
    path = saved(tmp_path / f"{hash((bytes(data), cut))}", data[: cut % len(data) or None])
    store = Tar(LocalFile(path, "a"))
    bounds = np.stack([store.starts, store.starts + store.sizes], 1).ravel().tolist()
    assert bounds == sorted(bounds) and all(0 <= bound <= len(store.data) for bound in bounds)


@pytest.mark.parametrize(
    "data, cause",
    [(b"", "cut short"), (tar([("README", b"")]), "holds no records"), (b"text" * 300, "not a tar")],
    ids=["empty", "no samples", "text"],
)
def test_what_holds_no_samples_is_named(tmp_path, data, cause):
    with pytest.raises(bf.DataError, match=f"a.tar.*{cause}"):
        bf.stream(saved(tmp_path / "a.tar", data))
