import gc
import os
import random
import threading
import time

import lmdb
import pytest

import blobflow as bf
from blobflow.readers.formats.databases.lmdb_store import LMDB
from blobflow.readers.formats.location import Location
from blobflow.readers.io import index_cache
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.cache_folder import cache_path
from blobflow.runtime.system.sandbox import PathSandbox
from support.databases import labels, reading, record, write


def open_store(path):
    return Location(PathSandbox(), str(path)).open()


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BLOBFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "_TICK_NS", 0)
    return cache_path("indexes")


def lmdb_versions():
    """The package writes LMDB 1.0's format only from its version 3 on."""
    return [{}, {"lib_version": 1}] if int(lmdb.__version__.split(".")[0]) >= 3 else [{}]


@pytest.mark.parametrize("version", lmdb_versions(), ids=str)
@pytest.mark.parametrize("subdir", [True, False])
def test_an_lmdb_reads_as_the_library_reads_it_even_while_open(tmp_path, subdir, version):
    path = tmp_path / "data set é"
    with lmdb.open(str(path), subdir=subdir, map_size=1 << 26, **version) as env:
        assert len(open_store(path)) == 0
        for turn in range(3):  # overwriting and deleting leave stale pages behind
            with env.begin(write=True) as transaction:
                for i in range(turn, 600, turn + 1):
                    transaction.put(b"%d\xff" % i, bytes([turn]) * (i * i % 9000))
                transaction.delete(b"%d\xff" % (turn + 7))
        with env.begin() as transaction:
            assert list(open_store(path).items()) == list(transaction.cursor())


@pytest.mark.parametrize("version", lmdb_versions(), ids=str)
def test_a_deep_lmdb_reads_as_the_library_reads_it(tmp_path, version):
    rng = random.Random(0)
    with lmdb.open(str(tmp_path), map_size=1 << 28, sync=False, **version) as env:
        for _ in range(4):
            with env.begin(write=True) as transaction:
                for _ in range(1500):
                    transaction.put(rng.randbytes(rng.randint(1, 511)), rng.randbytes(rng.choice([0, 7, 1900, 4081])))
                for key in rng.sample([key for key, _ in transaction.cursor()], 400):
                    transaction.delete(key)
        with env.begin() as transaction:
            records = list(transaction.cursor())
        assert env.stat()["depth"] >= 4 and list(open_store(tmp_path).items()) == records
    for limit in (1, 64):
        assert list(LMDB(LocalFile(tmp_path, ""), limit).items()) == records[:limit]


def test_a_damaged_lmdb_is_refused_or_has_its_records_inside_the_file(tmp_path):
    sound = (write(tmp_path / "a.lmdb", [bytes(i * i % 5000) for i in range(90)]) / "data.mdb").read_bytes()
    rng, refused = random.Random(0), 0
    for trial in range(400):
        data = bytearray(sound)
        for _ in range(3):  # headers and node tables are at the start of a page, and nodes at its end
            data[rng.choice([0, 1, *range(len(data) // 4096)]) * 4096 + rng.randint(-40, 150)] = rng.randrange(256)
        (path := tmp_path / str(trial)).write_bytes(data)
        try:
            store = LMDB(LocalFile(path, "the file"))
        except bf.DataError as error:
            refused += "the file" in error.message
        else:
            assert len(store) in (0, 90) and (store.starts + store.sizes <= len(data)).all()
        path.unlink()
    assert refused > 20


def test_a_long_minidb_is_scanned_whole(tmp_path, cache):
    values = [b"%d" % i for i in range(10_000)]
    path = write(tmp_path / "db", values)
    for _ in range(2):
        assert list(open_store(path).items()) == [(b"%08d" % i, value) for i, value in enumerate(values)]
    assert len(list(cache.iterdir())) == 1


def test_a_minidb_cut_at_any_byte_is_refused_or_shorter_by_whole_records(tmp_path):
    values = [b"first", b"second", b"third"]
    data = write(tmp_path / "whole", values).read_bytes()
    boundaries = {0: 0, 21: 1, 43: 2}
    for size in range(len(data)):
        (path := tmp_path / f"cut{size}").write_bytes(data[:size])
        if size in boundaries:
            assert [value for _, value in open_store(path).items()] == values[: boundaries[size]]
        else:
            with pytest.raises(bf.DataError, match=f"cut{size} at record .* cut short"):
                open_store(path)


@pytest.mark.parametrize("keep", [0, 10, 4096, 8192, 40960, -4096, -1])
def test_a_cut_lmdb_is_an_error_and_no_crash(tmp_path, keep):
    path = write(tmp_path / "train.lmdb", [record(i, (3000,)) for i in range(40)])
    os.truncate(path / "data.mdb", keep % (path / "data.mdb").stat().st_size)
    with pytest.raises(bf.DataError, match="train.lmdb: .*cut short"):
        bf.stream(reading(path))


def test_an_lmdb_with_a_wiped_page_is_an_error(tmp_path):
    path = write(tmp_path / "train.lmdb", 500)
    with open(path / "data.mdb", "r+b") as file:
        file.seek(6 * 4096)
        file.write(bytes(4096))
    with pytest.raises(bf.DataError, match="train.lmdb"):
        open_store(path)


def test_the_index_is_cached_but_never_stale_or_damaged(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.lmdb", 99)
    assert len(open_store(path)) == 99
    with monkeypatch.context() as patch:
        patch.setattr(LMDB, "scan", lambda *_: pytest.fail("scanned again"))
        assert len(open_store(path)) == 99
    with lmdb.open(str(path)) as env, env.begin(write=True) as transaction:
        transaction.put(b"more", record(99))
    assert labels(bf.stream(reading(path))) == list(range(100))
    (index,) = cache.iterdir()
    sound = index.read_bytes()
    for damaged in (b"", sound[:-20], sound[:-100] + bytes(100)):
        index.unlink()
        index.write_bytes(damaged)
        assert labels(bf.stream(reading(path))) == list(range(100))


def test_nothing_is_lost_without_a_cache_folder(tmp_path, cache):
    cache.parent.write_text("a file in the folder's place")
    assert labels(bf.stream(reading(write(tmp_path / "a.lmdb", 99)))) == list(range(99))


def test_inference_writes_nothing(tmp_path, cache):
    path = write(tmp_path / "a.lmdb", 99)
    before = sorted(tmp_path.rglob("*"))
    assert str(bf.infer(reading(path))["x"]) == "uint8 (N, 3, 4, 4)"
    assert sorted(tmp_path.rglob("*")) == before


def test_a_glob_reads_its_files_in_name_order(tmp_path):
    for name, ids in (("b.lmdb", [2]), ("a[1]", [0, 1]), ("bb", []), ("c", [3, 4])):
        write(tmp_path / name, list(map(record, ids)))
    (batch,) = bf.stream(reading("*"), root=tmp_path, fields=["label", "_source"])
    assert batch["label"].tolist() == [0, 1, 2, 3, 4] and batch["_source"][3] == b"c at key 00000000"
    assert labels(bf.stream(reading("a[1]"), root=tmp_path)) == [0, 1]


@pytest.mark.parametrize(
    "name, cause",
    [
        ("trian.lmdb", 'trian.lmdb does not exist(?s:.*)did you mean "train.lmdb"'),
        ("*.tar", r"no database matches \*.tar"),
        ("empty", "empty holds no records"),
        ("notes.txt", "notes.txt looks like plain text"),
        ("pipe", "not a regular file"),
    ],
)
def test_what_is_not_a_database_is_named(tmp_path, name, cause):
    write(tmp_path / "train.lmdb", 1)
    (tmp_path / "empty").touch()
    (tmp_path / "notes.txt").write_text("Some notes about the data")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(bf.DataError, match=cause):
        bf.stream(reading(name), root=tmp_path)


def test_a_file_that_changes_while_it_is_read_is_an_error_and_a_replaced_one_is_not(tmp_path):
    path = write(tmp_path / "db", 50)
    loop = iter(bf.stream(reading(path, batch_size=1, prefetch=0)))
    next(loop)
    write(path, 3)
    assert labels(loop) == list(range(1, 50))
    loop = iter(bf.stream(reading(path, batch_size=1, prefetch=0)))
    next(loop)
    os.truncate(path, 0)
    with pytest.raises(bf.DataError, match="changed while it was being read"):
        next(loop)


def test_a_dropped_stream_ends_its_threads(tmp_path):
    gc.collect()
    before = set(threading.enumerate())
    stream = bf.stream(reading(write(tmp_path / "db", 50), batch_size=1, threads=3))
    kept = next(iter(stream))
    started = set(threading.enumerate()) - before
    del stream
    deadline = time.monotonic() + 30
    for thread in started:
        thread.join(deadline - time.monotonic())
    assert started and not any(thread.is_alive() for thread in started) and labels([kept]) == [0]
