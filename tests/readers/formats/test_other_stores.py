"""protodb and LevelDB."""

import gc
import os
import sys
import tempfile

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.tensors import from_array, to_array
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.identification.db_types import type_of
from blobflow.readers.formats.location import Location
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.sandbox import PathSandbox
from support.conformance import DATA
from support.nets import host, net, op

PROTODB = DATA / "data" / "protodb"


def open_store(path, db_type=""):
    return Location(PathSandbox(), str(path), db_type).open()


def batches(path, device=None):
    reading = op("CreateDB", "", "db", db=path), op("CreateReader", "db", "r", batch_size=4), op("Read", "r", "x")
    with bf.stream(net(*reading, outputs="x"), device=device) as stream:
        return [host(batch["x"]).tolist() for batch in stream]


def test_a_protodb_has_caffe2s_keys_and_values():
    expected = np.load(PROTODB / "expected.npz")
    items = dict(open_store(PROTODB / "tensors.protodb").items())
    assert b"".join(items) == expected["keys#bytes"].tobytes()
    with bf.Workspace(root=PROTODB) as ws:
        ws.run(bf.load_net(PROTODB / "init.pbtxt"))
        for key, value in items.items():
            want = expected[f"value/{key.decode()}"]
            np.testing.assert_array_equal(to_array(bf.TensorProto.FromString(value)), want, strict=True)
            np.testing.assert_array_equal(ws.run(net(op("Read", "reader", "x")), fetch=["x"])["x"], want, strict=True)


def test_a_protodb_is_told_by_its_content_and_batched(tmp_path, device):
    tensors = [from_array(np.array([i], np.int32)) for i in range(6)]
    (tmp_path / "rows").write_bytes(bf.TensorProtos(protos=tensors).SerializeToString())
    assert batches(tmp_path / "rows", device) == [[[0], [1], [2], [3]], [[4], [5]]]


def test_a_cut_protodb_is_refused(tmp_path):
    (tmp_path / "cut").write_bytes((PROTODB / "tensors.protodb").read_bytes()[:-1])
    with pytest.raises(bf.DataError, match="cut at record 2: the file is damaged or cut short"):
        open_store(tmp_path / "cut")


@pytest.fixture
def leveldb(tmp_path):
    """An open database, with rows 0 to 2 in a table and 3 to 5 in its log."""
    plyvel = pytest.importorskip("plyvel")
    with plyvel.DB(str(tmp_path / "db"), create_if_missing=True) as db:
        for i in range(6):
            db.put(b"%d" % i, encode(np.array(i, np.int32)))
            if i == 2:
                db.compact_range()
        yield db


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in ("LOCK", "LOG")}


def test_a_leveldb_is_read_beside_its_writer_and_left_as_it_was(tmp_path, leveldb, device):
    before = contents(tmp_path / "db")
    assert type_of(LocalFile(tmp_path / "db", "db")) == "leveldb"
    other_reader = open_store(tmp_path / "db")
    assert batches(tmp_path / "db", device) == [[0, 1, 2, 3], [4, 5]]
    assert contents(tmp_path / "db") == before
    leveldb.delete(b"0")
    leveldb.compact_range()
    assert dict(other_reader.items()) == {b"0": encode(np.array(0, np.int32))} | dict(leveldb)


def test_a_table_that_the_writer_has_only_begun_is_left_alone(tmp_path, leveldb):
    leveldb.close()
    newest = max(int(file.stem) for file in (tmp_path / "db").glob("0*"))
    for number in range(newest + 1, newest + 8):
        (tmp_path / "db" / f"{number:06}.ldb").write_bytes(b"begun")
    before = contents(tmp_path / "db")
    assert len(open_store(tmp_path / "db")) == 6
    assert contents(tmp_path / "db") == before


def test_a_leveldb_reader_leaves_no_files_behind(tmp_path, leveldb, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    store = open_store(tmp_path / "db")
    assert os.listdir(tmp_path / "temp")
    del store
    gc.collect()
    assert not os.listdir(tmp_path / "temp")


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.ldb"])
def test_a_damaged_leveldb_is_refused(tmp_path, leveldb, pattern):
    leveldb.close()
    for file in (tmp_path / "db").glob(pattern):
        file.write_bytes(b"\xff" * 9 + file.read_bytes()[9:])
    with pytest.raises(bf.DataError, match="cannot read .*db: "):
        open_store(tmp_path / "db")


def test_without_plyvel_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plyvel", None)
    (tmp_path / "CURRENT").touch()
    with pytest.raises(bf.DataError, match=r'plyvel is not installed\n.*pip install "blobflow\[leveldb\]"'):
        open_store(tmp_path)
