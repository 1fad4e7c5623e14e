"""Each format's file, cut at every byte: an error that names it, or where the format cannot tell, the whole records."""

import gzip
import io
import itertools
import os
import shutil

import numpy as np
import pytest
from faults.fuzz.pictures import seeds

import blobflow as bf
from blobflow.operators.images.encoded import Encoded
from blobflow.proto import TensorProtos
from blobflow.proto.tensors import from_array
from blobflow.readers.formats.databases import leveldb_store
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.formats.registry import WRITERS
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.devices import CPU
from blobflow.runtime.system.cache_folder import cache_path
from blobflow.runtime.transforms.sample_context import BadRecord
from support.conformance import DATA
from support.data_sets import example, npy, rows, saved, tar
from support.databases import reading, record, write
from support.nets import net, op
from support.paddle import Program

COUNT = 3


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(leveldb_store, "_WRITE_SECONDS", 0)


def outcomes(path, read, naming=None):
    """What `read` gives for each length of the file that is not refused."""
    whole, passed = path.read_bytes(), {}
    for size in reversed(range(len(whole))):
        os.truncate(path, size)
        try:
            passed[size] = read()
        except bf.Error as error:
            assert (naming or path.name) in str(error), size
    path.write_bytes(whole)
    return passed


def streamed(source, field, **options):
    def read():
        with bf.stream(source, prefetch=0, **options) as stream:
            return rows(stream, field)

    return read


def between(records):
    """The lengths at which a file of these records holds some of them whole, and the numbers of those."""
    return {end: list(range(i + 1)) for i, end in enumerate(itertools.accumulate(map(len, records[:-1])))}


def npz(save):
    file = io.BytesIO()
    save(file, i=np.arange(COUNT), x=np.ones((COUNT, 2)))
    return file.getvalue()


MINIDB = [bytes([1, 0, 0, 0, len(r), 0, 0, 0]) + b"k" + r for r in (record(i, (2,)) for i in range(COUNT))]
PROTODB = [TensorProtos(protos=[from_array(np.array(i))]).SerializeToString() for i in range(COUNT)]
EXAMPLES = [example(i=i, x=b"abc") for i in range(COUNT)]
TAR = tar([(f"{i}.{extension}", b"%d" % i) for i in range(2) for extension in ("cls", "jpg")])[: 10 * 512]
FILES = {
    "a.minidb": (b"".join(MINIDB), "field1", between(MINIDB)),
    "a.protodb": (b"".join(PROTODB), "field0", between(PROTODB)),
    "a.tfrecord": (b"".join(EXAMPLES), "i", between(EXAMPLES)),
    "a.tfrecord.gz": (gzip.compress(b"".join(EXAMPLES)), "i", {}),
    "joined.tfrecord.gz": (b"".join(parts := list(map(gzip.compress, EXAMPLES))), "i", between(parts)),
    # Its first block of zeros shows that nothing is missing.
    "a.tar": (TAR, "cls", dict.fromkeys(range(9 * 512, len(TAR)), [0, 1])),
    "a.tar.gz": (gzip.compress(TAR), "cls", {}),
    "a.npy": (npy(np.arange(COUNT)), "field0", {}),
    "a.npz": (npz(np.savez), "i", {}),
    "packed.npz": (npz(np.savez_compressed), "i", {}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_data_set(tmp_path, name):
    data, field, untold = FILES[name]
    assert outcomes(saved(tmp_path / name, data), streamed(name, field)) == untold
    assert streamed(name, field)() in ([0, 1, 2], [0, 1])


@pytest.mark.parametrize("name", ["a.tfrecord.gz", "a.tar.gz", "a.npy", "a.npz"])
def test_a_shard_among_whole_ones(tmp_path, name):
    data, field, _ = FILES[name]
    saved(tmp_path / f"0{name}", data)
    assert outcomes(saved(tmp_path / f"1{name}", data), streamed(f"*{name}", field)) == {}


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.tar.gz"])
def test_a_reader_that_skips_gives_whole_records_and_lists_the_cut(tmp_path, name):
    data, field, untold = FILES[name]

    def read():
        with bf.stream(name, prefetch=0, on_error="skip") as stream:
            batches = list(stream)
        assert all(len(batch) == 2 for batch in batches)  # both fields
        return rows(batches, field), len(stream.skipped)

    passed = outcomes(saved(tmp_path / name, data), read)
    assert len(passed) > 8
    for size, (found, skipped) in passed.items():
        assert found == list(range(len(found))) and skipped == (size not in untold)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tar.gz"])
def test_a_cut_is_not_dropped_with_the_last_batch(tmp_path, name):
    data, field, _ = FILES[name]
    with pytest.raises(bf.DataError, match=f"{name}.*cut short"):
        streamed(saved(tmp_path / name, data[:-1]), field, batch_size=2, last_batch="drop")()


def test_an_lmdb(tmp_path):
    path = write(tmp_path / "a.lmdb", COUNT) / "data.mdb"
    assert outcomes(path, lambda: bf.infer(reading("a.lmdb")), "a.lmdb") == {}


@pytest.mark.parametrize("file", ["*.ldb", "MANIFEST-*", "CURRENT"])
def test_a_leveldb(tmp_path, file):
    pytest.importorskip("plyvel")
    WRITERS["leveldb"](tmp_path / "a.db", [(b"%d" % i, record(i, (2,))) for i in range(COUNT)])
    (path,) = (tmp_path / "a.db").glob(file)
    assert all(found == [0, 1, 2] for found in outcomes(path, streamed("a.db", "field1"), "a.db").values())


def test_the_log_of_a_leveldb(tmp_path):
    with pytest.importorskip("plyvel").DB("a.db", create_if_missing=True) as db:
        for i in range(COUNT):
            db.put(b"%d" % i, record(i, (2,)))
    (path,) = (tmp_path / "a.db").glob("*.log")
    entries = [bytes(path.stat().st_size // COUNT)] * COUNT
    assert outcomes(path, streamed("a.db", "field1"), "a.db") == between(entries)


@pytest.mark.parametrize("size", [1 << 15, (1 << 15) + 3, 1 << 16])
def test_a_long_entry_of_a_leveldb_cut_at_a_block(tmp_path, size):
    with pytest.importorskip("plyvel").DB("a.db", create_if_missing=True) as db:
        db.put(b"0", record(0))
        db.put(b"1", record(1, (70_000,)))
    assert len(bf.stream("a.db", batch_size=1)) == 2
    os.truncate(next((tmp_path / "a.db").glob("*.log")), size)
    with pytest.raises(bf.DataError, match=r"a.db: its file \d+.log is cut short"):
        bf.stream("a.db")


@pytest.mark.parametrize("whole", seeds(), ids=lambda whole: whole[:4].hex())
def test_an_image(whole, capfd):
    def pixels(data):
        images = Encoded([data], "rgb", 1 << 20, CPU)
        images.decode(0, memory := np.zeros(images.shapes.prod(), np.uint8))
        return images.shapes.tolist(), memory.tobytes()

    for size in range(len(whole)):
        try:
            assert pixels(whole[:size]) == pixels(whole), size  # only what follows the pixels may be missing
        except BadRecord as bad:
            assert isinstance(bad.error, bf.DataError)
    assert capfd.readouterr().err == ""


def test_an_image_is_named_by_its_folder(tmp_path):
    path = saved(tmp_path / "photos" / "cat" / "a.png", next(data for data in seeds() if b"PNG" in data[:4]))
    assert outcomes(path, streamed("photos", "label", image="eval", size=4), "cat/a.png") == {}


NET = net(op("Relu", "x", "y"), op("Scale", "y", "z", scale=0.25), outputs="z")


@pytest.mark.parametrize("name", ["net.pb", "net.pbtxt"])
def test_a_net(tmp_path, name):
    """Protobuf does not mark a message's end, so a cut between two of its fields leaves a shorter net."""
    bf.save_net(NET, name)
    passed = outcomes(tmp_path / name, lambda: bf.load_net(name))
    for size, found in passed.items():
        assert found.name in ("", NET.name) and found.external_output in ([], ["z"]), size
        assert list(found.op) == NET.op[: len(found.op)], size
    assert any(len(found.op) == 1 for found in passed.values())


@pytest.mark.parametrize("name", ["model.pdmodel", "model.pdiparams"])
def test_a_paddle_model(tmp_path, name):
    program = Program().feed("x", [-1, 3]).weight("w", np.ones((3, 2), "f")).op("mul", "X=x Y=w", "Out=y")
    assert outcomes(program.save(tmp_path, "y") / name, lambda: bf.load(tmp_path)) == {}


def restored(path):
    with bf.Workspace() as ws:
        ws.restore(path)


def loaded(path):
    with bf.Workspace() as ws:
        ws.run(net(op("Load", db=path, db_type="minidb", load_all=1)))
        return {name: repr(ws.fetch(name)) for name in ws.blobs}


def test_a_checkpoint(tmp_path):
    with bf.Workspace() as ws:
        ws.feed("a", np.arange(4))
        ws.feed("b", b"text")
        ws.save("workspace")
        ws.run(net(op("Save", "a b", db="blobs", db_type="minidb", chunk_size=2)))
    assert outcomes(tmp_path / "workspace", lambda: restored("workspace")) == {}
    assert outcomes(tmp_path / "blobs", lambda: loaded("blobs")) == {}


def test_a_checkpoint_of_caffe2s_cannot_tell_a_cut_between_blobs(tmp_path):
    shutil.copyfile(DATA / "data" / "save_all_types" / "saved.minidb", "blobs")
    whole, store = loaded("blobs"), MiniDB(LocalFile(tmp_path / "blobs", "blobs"))
    ends, names = (store.starts + store.sizes).tolist(), list(whole)
    expected = {end: {name: whole[name] for name in names[: i + 1]} for i, end in enumerate(ends[:-1])}
    assert outcomes(tmp_path / "blobs", lambda: loaded("blobs")) == expected


def test_a_cut_index_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOBFLOW_CACHE", "cache")
    monkeypatch.setattr(index_cache, "stamp_of", lambda *_: "settled")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    path = write(tmp_path / "a.minidb", [b"%d" % i for i in range(64)])
    expected = list(MiniDB(LocalFile(path, "a")).items())
    (file,) = cache_path().glob("indexes/*")
    whole = file.read_bytes()
    passed = outcomes(
        file, lambda: (list(MiniDB(LocalFile(path, "a")).items()), file.read_bytes()) == (expected, whole)
    )
    assert passed == dict.fromkeys(range(len(whole)), True)
