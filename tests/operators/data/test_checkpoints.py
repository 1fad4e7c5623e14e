"""Save, Load, Checkpoint and DBExists."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto.saved_pb2 import BlobProto, DBReaderProto, SerializationOptions
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases import checkpoint_checksums
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import WRITERS
from blobflow.runtime.system.sandbox import PathSandbox
from support.conformance import DATA
from support.nets import net, op
from support.real_caffe2 import needs_caffe2, run_caffe2

needs_plyvel = pytest.mark.skipif(not importlib.util.find_spec("plyvel"), reason="plyvel is not installed")
DB_TYPES = ["minidb", "lmdb", pytest.param("leveldb", marks=needs_plyvel)]
NUMERIC = ["float32", "float64", "float16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64"]
VALUES = {dtype: np.arange(-3, 12).reshape(5, 3).astype(dtype) for dtype in NUMERIC} | {
    "strings": np.array([[b"a\0", b""], [b"\xff", b"bc"]], object),
    "scalar": np.array(2.5, np.float32),
    "empty": np.empty((0, 3), np.int32),
    "specials": np.array([np.nan, np.inf, -0.0], np.float32),
    "plain": b"some\0bytes",
}
W = np.arange(10, dtype=np.float32)


def save(root, blobs, db="db", db_type="minidb", device=None, **arguments):
    with bf.Workspace(device, root) as ws:
        for name, value in blobs.items():
            ws.feed(name, value)
        ws.run(net(op("Save", " ".join(blobs), db=db, db_type=db_type, **arguments)))


def load(root, names="", db="db", device=None, **arguments):
    """Every blob that is in the workspace after a Load of these names, or of all."""
    with bf.Workspace(device, root) as ws:
        ws.run(net(op("Load", "", names, **{"db": db, "load_all": not names} | arguments)))
        return {name: ws.fetch(name) for name in ws.blobs}


def records(path):
    return list(Location(PathSandbox(), str(path)).open().items())


def as_caffe2_writes(path):
    """The records without blobflow's own fields."""
    for key, value in records(path):
        blob = BlobProto.FromString(value)
        for field in ("format_version", "record", "last_record", "checksum"):
            blob.ClearField(field)
        yield key, blob


def write_blobs(path, blobs):
    write_minidb(path, [(key, blob.SerializeToString()) for key, blob in blobs])


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, value in want.items():
        if isinstance(value, bytes):
            assert got[name] == value
        else:
            np.testing.assert_array_equal(got[name], value, strict=True, err_msg=name)


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_every_type_comes_back(tmp_path, db_type):
    save(tmp_path, VALUES, db_type=db_type, chunk_size=1)  # in key order, chunk 10 comes before chunk 2
    assert_same(load(tmp_path), VALUES)


def test_on_a_device(tmp_path, device):
    save(tmp_path, VALUES, device=device)
    with bf.Workspace(device, tmp_path) as ws:
        loading = net(op("Load", db="db", load_all=1, keep_device=1), op("Negative", "float32", "y"))
        np.testing.assert_array_equal(ws.run(loading, fetch=["y"])["y"], -VALUES["float32"])
        assert ws.fetch("plain") == VALUES["plain"]


@pytest.mark.parametrize("scenario", ["save_all_types", "save_chunked", "save_bfloat16"])
def test_records_are_those_that_caffe2_writes(tmp_path, scenario):
    folder = DATA / "data" / scenario
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(op("Load", db=folder / "saved.minidb", absolute_path=1, load_all=1)))
        ws.run(bf.load_net(folder / "save.pbtxt"))
    ours, theirs = (dict(as_caffe2_writes(at / "saved.minidb")) for at in (tmp_path, folder))
    assert ours.keys() == theirs.keys()
    for key, blob in ours.items():
        for tensor in (blob.tensor, theirs[key].tensor):  # Caffe2 states some defaults
            tensor.data_format, tensor.device_detail.device_type = tensor.data_format, 0
        assert blob.SerializeToString() == theirs[key].SerializeToString(), key


def test_options_choose_by_name(tmp_path):
    options = SerializationOptions()
    options.options.add(blob_name_regex="hal.*", float_format=2, chunk_size=-1)
    options.options.add(blob_name_regex="ha", chunk_size=1)
    ties = np.array([0x3F808000, 0xBF808000, 0x3F807FFF, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    save(tmp_path, {"halves": ties, "hat": W}, options=options.SerializeToString(), chunk_size=6)
    assert [key for key, _ in records(tmp_path / "db")] == [b"halves#%0", b"hat#%0", b"hat#%1"]
    assert_same(load(tmp_path), {"halves": np.float32([1.0078125, -1.0078125, 1, np.nan, np.nan]), "hat": W})


def test_names_are_rewritten(tmp_path):
    save(tmp_path, {"x/gpu_0/w": W, "b": W + 1}, strip_prefix="gpu_0/")
    assert_same(load(tmp_path), {"w": W, "b": W + 1})
    save(tmp_path, {"w": W, "b": W + 1}, blob_name_overrides=["old/v", "old/c"])
    assert_same(load(tmp_path, strip_prefix="old/", add_prefix="new/"), {"new/v": W, "new/c": W + 1})
    assert_same(load(tmp_path, "y", source_blob_names=["old/c"]), {"y": W + 1})


def test_several_databases(tmp_path):
    save(tmp_path, {"a": W, "both": W}, db="one")
    save(tmp_path, {"b": W + 1, "both": W}, db="two")
    assert_same(load(tmp_path, "a b", dbs=["one", "two"]), {"a": W, "b": W + 1})
    with pytest.raises(bf.DataError, match='"both" is there twice: as "both" in one and "both" in two'):
        load(tmp_path, dbs=["one", "two"])


def test_a_missing_blob_changes_nothing_unless_allowed(tmp_path):
    save(tmp_path, {"weight": W})
    with bf.Workspace(root=tmp_path) as ws:
        ws.feed("weight", W * 0)
        ws.feed("kept", W)
        with pytest.raises(bf.DataError, match='no blob "weigth" in db\n.*did you mean "weight"'):
            ws.run(net(op("Load", "", "weight weigth", db="db")))
        assert not ws.fetch("weight").any()
        ws.run(net(op("Load", "", "weight kept absent", db="db", allow_incomplete=1)))
        assert_same({name: ws.fetch(name) for name in ws.blobs}, {"weight": W, "kept": W})


def test_a_reader_gives_its_blobs_in_any_order(tmp_path):
    save(tmp_path, {"a": W, "b": W + 1})
    loading = net(op("CreateDB", "", "r", db="db"), op("Load", "r", "b"), op("Load", "r", "a"))
    with bf.Workspace(root=tmp_path) as ws:
        assert_same(ws.run(loading, fetch=["a", "b"]), {"a": W, "b": W + 1})


def test_counters_and_mutexes(tmp_path):
    with bf.Workspace(root=tmp_path) as ws:
        ws.feed("i", np.array([4]))
        making = op("CreateCounter", "", "c", init_count=7), op("CreateMutex", "", "m")
        ws.run(net(*making, op("Save", "c m i", db="db", db_type="minidb")))
    using = net(op("Load", "", "c m i", db="db"), op("RetrieveCount", "c", "n"), op("AtomicIter", "m i", "i"))
    with bf.Workspace(root=tmp_path) as ws:
        assert_same(ws.run(using, fetch=["n", "i"]), {"n": np.array(7), "i": np.array([5])})


def test_ragged_values(tmp_path):
    with bf.Workspace(root=tmp_path) as ws:
        ws.feed("words", W.reshape(5, 2), lod=[[0, 1, 3], [0, 2, 2, 5]])
        ws.feed("list", bf.TensorList.of([W[:3], W[3:]]))
        ws.run(net(op("Save", "words list", db="db", db_type="minidb", chunk_size=4)))
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(op("Load", db="db", load_all=1)))
        assert ws.lod("words") == [[0, 1, 3], [0, 2, 2, 5]]
        np.testing.assert_array_equal(ws.fetch("words"), W.reshape(5, 2))
        assert [sample.tolist() for sample in ws.fetch("list")] == [W[:3].tolist(), W[3:].tolist()]


def write_rows(path, db_type="minidb", count=7):
    WRITERS[db_type](path, [(b"%02d" % i, encode(np.array(i, np.int32))) for i in range(count)])


READ = op("TensorProtosDBInput", "r", "x", batch_size=2)


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_a_reloaded_reader_keeps_its_position_and_shard(tmp_path, db_type):
    write_rows(tmp_path / "rows", db_type)
    opening = op("CreateDB", "", "r", db="rows", num_shards=2, shard_id=1)
    var = 'var { name: "r" kind: DB field { name: "id" dtype: INT32 } }'
    with bf.Workspace(root=tmp_path) as ws:
        ws.run(net(opening, READ, op("Save", "r", db="db", db_type="minidb"), var=var))
        assert ws.fetch("x").tolist() == [1, 3]
    for resumed in (net(READ), net(opening, READ, var=var)):
        with bf.Workspace(root=tmp_path) as ws:
            ws.run(net(op("Load", "", "r", db="db")))
            assert [ws.run(resumed, fetch=["x"])["x"].tolist() for _ in range(2)] == [[5, 1], [3, 5]]
    write_rows(tmp_path / "rows", db_type, count=8)
    with pytest.raises(bf.DataError, match='blob "r": rows no longer holds the records'):
        load(tmp_path)


def test_caffe2s_reader_resumes_at_its_key(tmp_path):
    write_rows(tmp_path / "rows", "lmdb")
    content = DBReaderProto(name="r", source="rows", db_type="lmdb", key="04").SerializeToString()
    write_blobs(tmp_path / "db", [(b"r", BlobProto(name="r", type="DBReader", content=content))])
    with bf.Workspace(root=tmp_path) as ws:
        assert ws.run(net(op("Load", "", "r", db="db"), READ), fetch=["x"])["x"].tolist() == [4, 5]


def failing_save(root, db_type):
    """The last blob fails after the first has been written."""
    with bf.Workspace(root=root) as ws, pytest.raises(bf.DTypeError, match='"r" is a DB on a queue'):
        ws.feed("w", W + 1)
        opening = op("CreateBlobsQueue", "", "q"), op("CreateBlobsQueueDB", "q", "r")
        ws.run(net(*opening, op("Save", "w r", db="db", db_type=db_type, chunk_size=2)))


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_a_failed_save_leaves_the_earlier_database(tmp_path, db_type):
    failing_save(tmp_path, db_type)
    assert not os.listdir(tmp_path)
    save(tmp_path, {"w": W}, db_type=db_type)
    failing_save(tmp_path, db_type)
    assert os.listdir(tmp_path) == ["db"]
    assert_same(load(tmp_path), {"w": W})


KILLED = """
import os, signal, sys
import numpy as np
import blobflow as bf
from blobflow.operators.data.saved import writing

def dying(records, checksummed=writing.with_checksums):
    for number, record in enumerate(checksummed(records)):
        if number == 30:
            os.kill(os.getpid(), signal.SIGKILL)
        yield record

writing.with_checksums = dying
ws = bf.Workspace(root=sys.argv[1])
ws.feed("w", np.ones(400_000, np.float32))
ws.run(bf.load_net(os.path.join(sys.argv[1], "save.pb")))
"""


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_a_killed_save_leaves_the_earlier_database(tmp_path, db_type):
    save(tmp_path, {"w": W}, db_type=db_type)
    bf.save_net(net(op("Save", "w", db="db", db_type=db_type, chunk_size=10_000)), tmp_path / "save.pb")
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(bf.__file__).parent.parent)
    assert killed.returncode == -signal.SIGKILL
    assert_same(load(tmp_path), {"w": W})


@pytest.mark.parametrize("db_type", DB_TYPES)
@pytest.mark.parametrize("exchange", [True, False], ids=["exchanged", "renamed"])
def test_saving_again_replaces_everything(tmp_path, db_type, exchange, monkeypatch):
    if not exchange:
        monkeypatch.setattr("blobflow.proto.atomic._exchange_at_once", lambda a, b: False)
    save(tmp_path, {"old": W}, db_type=db_type)
    save(tmp_path, {"new": W}, db_type=db_type)
    assert_same(load(tmp_path), {"new": W})
    assert os.listdir(tmp_path) == ["db"]


@needs_plyvel
def test_other_files_in_a_folder_are_never_lost(tmp_path):
    (tmp_path / "db").mkdir()
    (tmp_path / "db" / "notes.txt").write_text("mine")
    for db_type, cause in (("leveldb", "holds notes.txt"), ("minidb", "Is a directory")):
        with pytest.raises(bf.DataError, match=cause):
            save(tmp_path, {"w": W}, db_type=db_type)
    save(tmp_path, {"w": W}, db_type="lmdb")
    assert (tmp_path / "db" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("kept", "cause"),
    [
        ([0, 2], "missing: elements 4 to 8 of 10"),
        ([0, 1], "missing: elements 8 to 10 of 10"),
        ([0, 0, 2], "doubled: elements 0 to 4"),
        ([0, 1, 2, 2], "doubled: elements 8 to 10"),
    ],
)
def test_a_missing_or_doubled_chunk_is_refused(tmp_path, kept, cause):
    save(tmp_path, {"w": W}, chunk_size=4)
    sealed, plain = records(tmp_path / "db"), list(as_caffe2_writes(tmp_path / "db"))
    write_blobs(tmp_path / "db", [plain[i] for i in kept])
    with pytest.raises(bf.DataError, match=f'db, blob "w": a chunk is {cause}'):
        load(tmp_path)
    write_minidb(tmp_path / "db", [sealed[i] for i in kept])
    with pytest.raises(bf.DataError, match="db is (damaged|cut short)"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("dims", "end", "cause"),
    [
        ([1 << 40], 1 << 40, "claims 1099511627776 elements, but has only"),
        ([1 << 40], 10, "a chunk is missing"),
        ([1 << 40, 1 << 40], 10, "not a possible shape"),
        ([-1], 10, "not a possible shape"),
        ([5], 10, "elements 0 to 10, but the tensor has 5"),
        ([12], 12, "holds 10 values"),
    ],
)
def test_claimed_sizes_are_checked(tmp_path, dims, end, cause):
    save(tmp_path, {"w": W})
    [(key, blob)] = as_caffe2_writes(tmp_path / "db")
    blob.tensor.dims[:], blob.tensor.segment.end = dims, end
    write_blobs(tmp_path / "db", [(key, blob)])
    with pytest.raises(bf.DataError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("names", [["a"], ["a", "text", "b"]])
def test_a_file_cut_or_changed_at_any_byte_is_refused(tmp_path, names):
    save(tmp_path, {name: b"text" if name == "text" else W[:3] for name in names}, chunk_size=2 * (len(names) > 1))
    whole = (tmp_path / "db").read_bytes()
    spoilt = [whole[:size] for size in range(len(whole))]
    spoilt += [whole[:i] + bytes([byte ^ bits]) + whole[i + 1 :] for i, byte in enumerate(whole) for bits in (1, 0xAA)]
    loading = net(op("Load", "", "a", db="db", db_type="minidb", allow_incomplete=1))
    with bf.Workspace(root=tmp_path) as ws:
        for data in spoilt:
            (tmp_path / "db").unlink()
            (tmp_path / "db").write_bytes(data)
            with pytest.raises(bf.DataError, match="db"):
                ws.run(loading)
        assert "a" not in ws


@pytest.mark.parametrize("db_type", DB_TYPES[1:])
def test_a_damaged_or_cut_folder_is_refused(tmp_path, db_type):
    noise = np.random.default_rng(0).bytes(5000)
    save(tmp_path, {"a": W, "noise": noise}, db_type=db_type)
    file = max((tmp_path / "db").iterdir(), key=os.path.getsize)
    whole = file.read_bytes()
    for data in (whole.replace(noise[100:110], bytes(10)), whole[: len(whole) // 2]):
        file.write_bytes(data)
        with pytest.raises(bf.DataError, match="db"):
            load(tmp_path, "a")


def test_a_later_format_version_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_checksums, "FORMAT_VERSION", 2)
        save(tmp_path, {"w": W})
    with pytest.raises(bf.DataError, match="db has format version 2, and this blobflow reads up to version 1"):
        load(tmp_path)


def test_a_name_may_hold_the_chunk_mark(tmp_path):
    blobs = {"a#%b": W, "a#%1": W + 1, "a": W + 2, "text#%7": b"text"}
    save(tmp_path, blobs, chunk_size=4)
    assert_same(load(tmp_path), blobs)


def test_a_data_set_is_not_a_checkpoint(tmp_path):
    write_rows(tmp_path / "db")
    with pytest.raises(bf.DataError, match="db at key 00: .* not a saved blob"):
        load(tmp_path)


@pytest.mark.parametrize("type", ["Checkpoint", "Snapshot"])
def test_checkpoints_follow_the_iteration(tmp_path, device, type):
    with bf.Workspace(device, tmp_path) as ws:
        ws.feed("i", np.array([-1]))
        ws.feed("w", W)
        saving = op(type, "i w", db="100%%_%03lld", db_type="minidb", every=2)
        ws.run(net(op("Iter", "i", "i"), op("Scale", "w", "w", scale=2.0), saving), iterations=4)
    assert sorted(os.listdir(tmp_path)) == ["100%_000", "100%_002"]
    assert_same(load(tmp_path, db="100%_002"), {"i": np.array([2]), "w": W * 8})


MINIDB = {"db": "db", "db_type": "minidb"}
MISTAKES = {
    "no type": (op("Save", "w", db="db"), '"db_type" is required'),
    "protodb": (op("Save", "w", db="db", db_type="protodb"), "cannot be saved with"),
    "same name": (op("Save", "w w", **MINIDB), 'two blobs would be saved as "w"'),
    "no name": (op("Save", "w", strip_prefix="w", **MINIDB), "not empty"),
    "overrides": (op("Save", "w", blob_name_overrides=["a", "b"], **MINIDB), "1 input, but 2"),
    "options": (op("Save", "w", options=b"\xff", **MINIDB), "not a serialized"),
    "queue": (op("Save", "w q", **MINIDB), '"q" is a QUEUE, which cannot be saved'),
    "outside": (op("Save", "w", db="../db", db_type="minidb"), "outside its root"),
    "outside later": (op("Checkpoint", "i", db="../%d", db_type="minidb", every=9), "outside its root"),
    "no folder": (op("Save", "w", db="/a/db", db_type="minidb"), "does not exist(?s:.*)absolute_path"),
    "float iteration": (op("Checkpoint", "w", **MINIDB), "must be int64"),
    "no source": (op("Load", "", "w"), "nothing to load from"),
    "no file": (op("Load", "", "w", db="db"), "database db does not exist"),
    "unknown type": (op("DBExists", "", "e", db_name="db", db_type="rocksdb"), "unknown db_type"),
} | {
    pattern: (op("Checkpoint", "i", db=pattern, db_type="minidb"), "not a pattern for one whole number")
    for pattern in ("%s", "%n", "%d_%d", "%*d", "%999999999d", "50%")
}


@pytest.mark.parametrize(("operator", "cause"), MISTAKES.values(), ids=list(MISTAKES))
def test_mistakes(tmp_path, operator, cause):
    with bf.Workspace(root=tmp_path) as ws:
        ws.feed("w", W)
        ws.feed("i", np.array([1]))
        with pytest.raises(bf.Error, match=cause):
            ws.run(net(op("CreateBlobsQueue", "", "q"), operator))
    assert not os.listdir(tmp_path)


def test_db_exists(tmp_path):
    save(tmp_path, {"w": W}, db="file")
    save(tmp_path, {"w": W}, db=tmp_path / "folder", db_type="lmdb", absolute_path=1)
    asked = [("/file", "minidb"), ("folder", "lmdb"), ("folder", ""), ("folder", "leveldb"), ("no", ""), (".", "")]
    ops = [op("DBExists", "", str(i), db_name=name, db_type=db_type) for i, (name, db_type) in enumerate(asked)]
    with bf.Workspace(root=tmp_path) as ws:
        answers = ws.run(net(*ops), fetch=map(str, range(len(ops))))
    assert [answer.item() for answer in answers.values()] == [True, True, True, False, False, False]


@needs_caffe2
def test_real_caffe2_loads_what_save_writes(tmp_path):
    write_rows(tmp_path / "rows")
    options = SerializationOptions()
    options.options.add(blob_name_regex="half", float_format=2)
    blobs = VALUES | {"half": W}
    with bf.Workspace(root=tmp_path) as ws:
        for name, value in blobs.items():
            ws.feed(name, value)
        ws.feed("words", W, lod=[[0, 4, 10]])
        making = (
            op("CreateCounter", "", "c", init_count=7),
            op("CreateMutex", "", "m"),
            op("CreateDB", "", "r", db="rows"),
        )
        saving = op(
            "Save", " ".join([*blobs, "words c m r"]), chunk_size=4, options=options.SerializeToString(), **MINIDB
        )
        ws.run(net(*making, saving))
    script = f"""
run = lambda *ports, **arguments: workspace.RunOperatorOnce(core.CreateOperator(*ports, **arguments))
run("Load", [], [], db="db", db_type="minidb", load_all=1, keep_device=1)
run("RetrieveCount", "c", "count")
run("TensorProtosDBInput", "r", "x", batch_size=2)
run("Save", {[*blobs, "words", "count", "x"]}, [], db="back", db_type="minidb")
"""
    run_caffe2(script, tmp_path)
    assert_same(load(tmp_path, db="back"), blobs | {"words": W, "count": np.array(7), "x": np.int32([0, 1])})
