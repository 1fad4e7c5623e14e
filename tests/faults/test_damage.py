"""Damage that the fuzzer has shown to matter."""

import mmap
import tarfile
import warnings

import lmdb
import numpy as np
import pytest
from faults.fuzz.tars import BLOCK, member, with_checksum

import blobflow as bf
from blobflow.operators.data.saved.checkpoint import STATE
from blobflow.operators.data.saved.writing import save_blobs
from blobflow.proto.saved_pb2 import WorkspaceProto
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases.lmdb_store import LMDB, MAGIC
from blobflow.readers.formats.images.listings import Names
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.cache_folder import cache_path
from support.data_sets import npy, rows, saved
from support.databases import write

END = bytes(2 * BLOCK)
WITH_DEFAULTS = [{"name": "cls", "default": -1}, {"name": "txt", "default": "lost"}, {"name": "jpg", "default": "lost"}]


def members(count, stem="", format=tarfile.PAX_FORMAT):
    return [member(f"{stem}{i}.{x}", b"%d" % i, format) for i in range(count) for x in ("cls", "txt", "jpg")]


def skipping(path):
    """The samples that it gives, all of them whole, and how many it skips."""
    stream = bf.stream(path, on_error="skip", fields=WITH_DEFAULTS)
    batches = list(stream)
    labels = rows(batches, "cls")
    assert rows(batches, "txt") == list(map(str, labels)) and rows(batches, "jpg") == [b"%d" % i for i in labels]
    return labels, len(stream.skipped)


@pytest.mark.parametrize("stem", ["", "long" * 30])
@pytest.mark.parametrize("damage", [b"?", bytes(BLOCK)], ids=["a byte", "zeros"])
def test_a_damaged_tar_header_is_one_skip_and_no_default_hides_it(tmp_path, stem, damage):
    for at in range(9):
        parts = members(3, stem)
        parts[at] = damage + parts[at][len(damage) :]
        path = saved(tmp_path / f"{at}.tar", b"".join(parts) + END)
        assert skipping(path) == ([i for i in range(3) if i != at // 3], 1)


def test_zeros_in_the_place_of_samples_are_not_taken_for_the_end_of_a_tar(tmp_path):
    parts = members(4)
    parts[3:6] = map(bytes, map(len, parts[3:6]))
    path = saved(tmp_path / "a.tar", b"".join(parts) + END)
    with pytest.raises(bf.DataError, match="a.tar at byte 3072, after 0: the tar is damaged"):
        list(bf.stream(path))
    assert skipping(path) == ([0, 2, 3], 1)


def test_tars_with_no_padding_can_be_joined(tmp_path):
    parts = members(2)
    assert skipping(saved(tmp_path / "a.tar", b"".join([*parts[:3], END, *parts[3:], END]))) == ([0, 1], 0)


def pax(**values):
    return member("p", b"", tarfile.PAX_FORMAT, values)[:-BLOCK]


def of_type(kind, data):
    return with_checksum(data[:156] + kind + data[157:BLOCK]) + data[BLOCK:]


ONE = member("1.cls", b"1", tarfile.USTAR_FORMAT)
LONG = member("n" * 200 + ".cls", b"1", tarfile.GNU_FORMAT)
UNREAD = {
    "a name past its size": (with_checksum(LONG[:124] + b"%011o" % 6 + LONG[135:BLOCK]) + LONG[BLOCK:], "damaged"),
    "sparse": (of_type(b"S", ONE), "sparse file"),
    "sparse in PAX": (pax(**{"GNU.sparse.size": "9"}) + ONE, "sparse file"),
    "a size that is no number": (pax(size="x") + ONE, "damaged"),
    "a size of many digits": (pax(size="0" * 19 + "1") + ONE, "damaged"),
    "two names": (pax(path="2.cls") + pax(path="3.cls") + ONE, "damaged"),
    "a name for all": (tarfile.TarInfo.create_pax_global_header({"path": "2.cls"}) + ONE, "damaged"),
    "a file with a folder's name": (pax(path="2.cls/") + ONE, "damaged"),
    "a name and no member": (pax(path="2.cls"), "damaged"),
}


@pytest.mark.parametrize("data, cause", UNREAD.values(), ids=list(UNREAD))
def test_a_member_that_cannot_be_read_as_it_was_meant_is_an_error(tmp_path, data, cause):
    path = saved(tmp_path / "a.tar", member("0.cls", b"0", tarfile.USTAR_FORMAT) + data + END)
    with pytest.raises(bf.DataError, match=f"a.tar.*{cause}"):
        list(bf.stream(path))


def test_solaris_names_and_a_comment_for_all_are_read(tmp_path):
    comment = tarfile.TarInfo.create_pax_global_header({"comment": "as git writes one"})
    saved(tmp_path / "a.tar", comment + of_type(b"X", pax(path="long.cls")) + ONE + END)
    assert rows(bf.stream("a.tar", root=tmp_path, fields=["cls", "_source"]), "_source") == [b"a.tar:long"]


def npy_with(descr="'<f4'", shape="(2,)", version=1):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    size = len(header).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + size + header + bytes(8)


@pytest.mark.parametrize(
    "odd", [{"descr": "()"}, {"descr": "'2f4'"}, {"shape": "(-1,)"}, {"shape": "-" * 7000 + "1"}, {"version": 4}]
)
def test_a_header_that_numpy_does_not_write_is_refused(tmp_path, odd):
    assert len(rows(bf.stream(saved(tmp_path / "sound.npy", npy_with())), "field0")) == 2
    with pytest.raises(bf.DataError, match="a.npy: it is damaged"):
        bf.stream(saved(tmp_path / "a.npy", npy_with(**odd)))


def test_a_structured_array_keeps_names_beyond_latin_1(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # about the format's version
        data = npy(np.array([(7,)], [("класс", "i4")]))
    assert rows(bf.stream(saved(tmp_path / "a.npy", data)), "класс") == [7]


def test_an_lmdb_whose_page_lists_a_record_twice_is_refused(tmp_path):
    path = write(tmp_path / "a.lmdb", 3) / "data.mdb"
    data, nodes = path.read_bytes(), LMDB(LocalFile(path, "a")).index[2].tolist()
    page = nodes[0] & -mmap.PAGESIZE
    table = page + data.index(MAGIC)  # it follows a page's header, as the mark does
    saved(tmp_path / "b.mdb", data[:table] + data[table + 2 : table + 4] + data[table + 2 :])
    with pytest.raises(bf.DataError, match="b.mdb.*two of its records overlap"):
        bf.stream(tmp_path / "b.mdb")


def test_a_named_database_in_an_lmdb_is_no_record(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=2) as env:
        env.open_db(b"about")
        with pytest.raises(bf.DataError, match=r"only named databases \(about\)"):
            bf.stream(tmp_path)
        with env.begin(write=True) as transaction:
            for i, key in enumerate([b"a", b"z"]):
                transaction.put(key, encode(np.array(i)))
    assert rows(bf.stream(tmp_path), "field0") == [0, 1]


@pytest.mark.parametrize("kind", ["lmdb", "minidb"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "cache": "cpu"}, {"shuffle": "blocks", "batch_size": 7}])
def test_a_flipped_bit_in_a_written_record_is_not_delivered(tmp_path, kind, options):
    x = np.random.default_rng(0).integers(0, 256, (50, 300), np.uint8)
    bf.write_db({"x": x, "i": np.arange(50)}, path := tmp_path / f"a.{kind}")
    file = path / "data.mdb" if kind == "lmdb" else path
    data = bytearray(file.read_bytes())
    for record, at in ((0, 299), (31, 0), (32, 150), (49, 299)):
        data[data.index(x[record].tobytes()) + at] ^= 4
    file.write_bytes(data)
    with pytest.raises(bf.DataError, match=f"a.{kind} at key 00000000(00|31|32|49).*checksum does not match"):
        list(bf.stream(path, **options))
    stream = bf.stream(path, on_error="skip", epochs=2, **options)
    assert sorted(rows(stream, "i")) == sorted([*range(1, 31), *range(33, 49)] * 2) and len(stream.skipped) == 4


def test_another_programs_records_need_no_checksum(tmp_path):
    bf.write_db({"x": [b"ours"]}, tmp_path / "0.minidb")
    lookalike = bf.TensorProtos(protos=[{"data_type": "STRING", "string_data": [b"\xbd\x06four"]}])
    write(tmp_path / "1.minidb", [lookalike.SerializeToString()])
    assert rows(bf.stream(tmp_path / "*.minidb"), "x") == [b"ours", b"\xbd\x06four"]


def test_a_listed_name_ends_where_the_kernels_end_it():
    assert Names(np.frombuffer(b"a\0b\0", np.uint8), np.array([0, 4]))[0] == b"a"


@pytest.mark.parametrize("kind", [Tar, LMDB])
@pytest.mark.parametrize("spoil", [lambda index: index[:2], lambda index: [*index[:2], index[2][:9], *index[3:]]])
def test_a_cached_index_without_its_keys_is_made_again(tmp_path, monkeypatch, kind, spoil):
    monkeypatch.setenv("BLOBFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "stamp_of", lambda *_: "settled")
    path = write(tmp_path / "a.lmdb", 70) if kind is LMDB else saved(tmp_path / "a.tar", b"".join(members(70)) + END)
    store = kind(LocalFile(path, "a"))
    expected = list(store.items())
    index_cache._save(*cache_path().glob("indexes/*"), "settled", spoil(store.index))
    assert list(kind(LocalFile(path, "a")).items()) == expected


@pytest.mark.parametrize(
    "part", [{"discarded": ["name"]}, {"weights": {"name": ""}}, {"handles": [{"blobs": ["name"]}]}]
)
def test_a_checkpoint_with_a_name_that_is_not_text_is_refused(tmp_path, part):
    state = WorkspaceProto(version=1, seed="1", **part).SerializeToString().replace(b"name", b"\xff" * 4)
    save_blobs(tmp_path / "saved", "minidb", {STATE: state})
    with pytest.raises(bf.DataError, match="saved is damaged"):
        bf.Workspace().restore(tmp_path / "saved")


@pytest.mark.parametrize("change", [{"first_epoch": 5}, {"returned": [[0, 0], [0, 0]]}, {"returned": [[0, 2]]}])
def test_a_state_that_would_repeat_records_is_refused(tmp_path, change):
    stream = bf.stream(write(tmp_path / "db", 10), batch_size=2)
    next(iter(stream))
    state = stream.state_dict()
    for reader in state["readers"].values():
        reader.update(change)
    with pytest.raises(bf.DataError, match="no reader can be at its position"):
        stream.load_state_dict(state)


@pytest.mark.parametrize("order", "<>")
def test_an_arrays_text_that_is_no_unicode_is_a_bad_record(tmp_path, order):
    data = npy(np.array(["one", "two"], f"{order}U3"))
    assert rows(bf.stream(saved(tmp_path / "sound.npy", data)), "field0") == ["one", "two"]
    with pytest.raises(bf.DataError, match="a.npy.*no Unicode character"):
        list(bf.stream(saved(tmp_path / "a.npy", data[:-4] + b"\x7f" * 4)))


def test_a_tars_array_of_text_is_given_as_its_file(tmp_path):
    data = npy(np.array(["one", "two"]))
    path = saved(tmp_path / "a.tar", member("0.npy", data, tarfile.GNU_FORMAT) + bytes(2 * BLOCK))
    assert rows(bf.stream(path), "npy") == [data]
