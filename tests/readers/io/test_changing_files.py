"""Files that change between runs or during one, and the cache of their indexes."""

import errno
import gzip
import io
import os
import resource
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import lmdb
import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.formats.location import Location
from blobflow.readers.io import compression, index_cache, sigbus, tripwires
from blobflow.readers.io.byte_source import LocalFile
from blobflow.readers.stores import joined
from blobflow.runtime.system.cache_folder import cache_path
from blobflow.runtime.system.sandbox import PathSandbox
from support.data_sets import example, npy, rows, saved, tar
from support.databases import write

KINDS = ["minidb", "lmdb", "tfrecord", "tfrecord.gz", "tar", "npy", "npz"]
CHANGED = "changed while it was being read"
ROOT = Path(__file__).parents[3]
guarded = pytest.mark.skipif(not sigbus.CAUGHT, reason="SIGBUS is caught on Linux only")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BLOBFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "_TICK_NS", 0)
    return cache_path("indexes")


def contents(tmp_path, kind, texts):
    """A file with a record for each text. Its size depends only on their number and total length."""
    if kind in ("minidb", "lmdb"):
        path = write(tmp_path / f"{os.urandom(4).hex()}.{kind}", [encode(np.array(text, object)) for text in texts])
        return (path / "data.mdb" if kind == "lmdb" else path).read_bytes()
    if kind == "tar":
        return tar([(f"{i}.field0", text) for i, text in enumerate(texts)])
    if kind == "npy":
        return npy(np.array(texts, "S40"))
    if kind == "npz":
        np.savez(file := io.BytesIO(), field0=np.array(texts, "S40"))
        return file.getvalue()
    data = b"".join(example(field0=text) for text in texts)
    return gzip.compress(data, 0, mtime=0) if kind.endswith(".gz") else data


def texts(count, letter=b"a"):
    return [letter * (1 + i % 30) for i in range(count)]


def read(source, **options):
    return rows(bf.stream(source, **options), "field0")


def overwrite(path, data):
    """In place, and with the mtime put back."""
    before = path.stat()
    time.sleep(0.011)  # file times may advance only every 10 ms
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, data):
    saved(path.with_name("new"), data).replace(path)


def begun(source, batch_size=10, **options):
    loop = iter(bf.stream(source, batch_size=batch_size, prefetch=0, **options))
    next(loop)
    return loop


def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_no_index_is_stale(tmp_path, cache, kind):
    first = texts(300)
    path = saved(tmp_path / f"a.{kind}", contents(tmp_path, kind, first))
    assert read(path) == first and len(list(cache.iterdir())) == 1
    moved = [*first[:-2], first[-1], first[-2]]  # as large, and with the same start
    for change, now in [(overwrite, moved), (replace, first), (overwrite, texts(400)), (overwrite, texts(200, b"b"))]:
        size = path.stat().st_size
        change(path, contents(tmp_path, kind, now))
        assert read(path) == now and (len(now) != 300 or path.stat().st_size == size)
    assert len(list(cache.iterdir())) == 1


def test_a_file_is_indexed_only_once_its_times_can_tell(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index_cache, "_TICK_NS", 60 * 10**9)
    assert len(read(saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99))))) == 99 and not cache.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_written_in_a_run_is_an_error(tmp_path, kind):
    path = saved(tmp_path / f"a.{kind}", contents(tmp_path, kind, texts(99)))
    loop = begun(path, on_error="skip")
    overwrite(path, contents(tmp_path, kind, texts(99, b"b")))
    for _ in range(2):
        with pytest.raises(bf.DataError, match=f"a.{kind} {CHANGED}"):
            next(loop)


@pytest.mark.parametrize("kind", KINDS)
def test_any_one_of_many_shards_is_noticed_at_once(tmp_path, kind):
    data = contents(tmp_path, kind, texts(20))
    paths = [saved(tmp_path / f"shards/{i:02}.{kind}", data) for i in range(40)]
    loop = begun(tmp_path / "shards/*", 300, shuffle=True)
    overwrite(paths[37], contents(tmp_path, kind, texts(20, b"b")))
    with pytest.raises(bf.DataError, match=f"37.{kind} {CHANGED}"):
        next(loop)


@pytest.mark.parametrize("kind", KINDS)
def test_shards_that_are_replaced_moved_or_deleted_are_read_as_they_were(tmp_path, kind):
    data = contents(tmp_path, kind, texts(70))
    paths = [saved(tmp_path / f"shards/{i}.{kind}", data) for i in range(8)]
    read(tmp_path / "shards/*")  # so that compressed ones are now unpacked only on first use
    loop = begun(tmp_path / "shards/*")
    replace(paths[2], contents(tmp_path, kind, texts(5, b"b")))
    paths[3].unlink()
    paths[4].rename(tmp_path / "moved")
    paths[5].chmod(0o400)
    (tmp_path / "link").hardlink_to(paths[6])
    assert rows(loop, "field0") == (texts(70) * 8)[10:]


@pytest.mark.skipif(not os.path.exists("/proc/self/map_files"), reason="it needs Linux's /proc")
def test_a_moved_file_is_still_watched(tmp_path):
    loop = begun(path := saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99))))
    path.rename(tmp_path / "b")
    next(loop)
    overwrite(tmp_path / "b", contents(tmp_path, "minidb", texts(99, b"b")))
    with pytest.raises(bf.DataError, match=CHANGED):
        next(loop)


HARMLESS = [
    lambda path: path.chmod(0o640),
    lambda path: path.chmod(0o640),  # which changes nothing
    lambda path: os.chown(path, os.getuid(), -1),
    lambda path: path.with_name(".link").hardlink_to(path),
    lambda path: path.with_name(".link").unlink(),
    lambda path: path.rename(path.with_name(".away")).rename(path),
    lambda path: os.utime(path, ns=(0, path.stat().st_mtime_ns)),
    lambda path: path.open("r+b").close(),
]


@pytest.mark.parametrize("shards", [1, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_mode_owner_or_link_is_no_change_but_hides_none(tmp_path, kind, shards):
    paths = [saved(tmp_path / f"shards/{i}.{kind}", contents(tmp_path, kind, texts(500))) for i in range(shards)]
    loop = begun(tmp_path / "shards/*", 50 * shards, shuffle=True)
    for change in HARMLESS:
        time.sleep(0.011 * (kind == "minidb"))
        change(paths[0])
        assert len(next(loop)["field0"]) == 50 * shards
    overwrite(paths[0], contents(tmp_path, kind, texts(500, b"b")))
    paths[0].chmod(0o600)
    with pytest.raises(bf.DataError, match=CHANGED):
        next(loop)


def test_without_inotify_size_and_mtime_decide(tmp_path, monkeypatch):
    monkeypatch.setattr(tripwires, "_MOST_WATCHES", 0)
    loop = begun(path := saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99))))
    time.sleep(0.011)
    path.chmod(0o600), next(loop)
    path.touch()
    with pytest.raises(bf.DataError, match=CHANGED):
        next(loop)


def test_readers_of_one_file_share_a_tripwire_until_the_last_is_gone(tmp_path):
    def laid():
        descriptor = tripwires._inotify(os.getpid()).descriptor
        return Path(f"/proc/self/fdinfo/{descriptor}").read_text().count(f" ino:{path.stat().st_ino:x} ")

    path = saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99)))
    first, second = MiniDB(LocalFile(path, "a")), MiniDB(LocalFile(path, "a"))
    del first
    path.chmod(0o600), second.check_unchanged()
    assert laid() == 1
    del second
    assert laid() == 0


@pytest.mark.parametrize("shards", [1, 8])
@pytest.mark.parametrize("writemap", [False, True])
def test_a_commit_to_an_lmdb_is_an_error(tmp_path, writemap, shards):
    paths = [write(tmp_path / f"{i}.lmdb", [encode(np.array(b"a", object))] * 99) for i in range(shards)]
    with lmdb.open(str(paths[0]), writemap=writemap, sync=False) as env:

        def commit(text):
            with env.begin(write=True) as transaction:
                for i in range(99):
                    transaction.put(b"%08d" % i, encode(np.array(text, object)))

        for _ in range(8):  # a writer that maps the file moves its times only when it first touches a page
            commit(b"a")
        loop = begun(tmp_path / "*.lmdb", 40, shuffle=True)
        for _ in range(4):
            commit(b"b")
        with pytest.raises(bf.DataError, match=f"0.lmdb {CHANGED}"):
            next(loop)


@guarded
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "tfrecord.gz"])
def test_a_cut_under_the_mapping_is_an_error_and_no_crash(tmp_path, kind):
    path = saved(tmp_path / f"a.{kind}", contents(tmp_path, kind, texts(300)))
    with open(path, "r+b") as file:
        loop = begun(path)
        path.unlink()  # so that only the fault can tell
        file.truncate(0)
    with pytest.raises(bf.DataError, match=f"a.{kind}.* {CHANGED}"):
        next(loop)


@guarded
def test_a_cut_while_threads_read_gives_only_sound_batches(tmp_path):
    data = write(tmp_path / "whole", [encode(np.full(3000, i % 255 + 1, np.uint8)) for i in range(2000)]).read_bytes()
    for turn in range(10):
        path = saved(tmp_path / str(turn), data)
        stream = bf.stream(path, epochs=0, shuffle=True, threads=4, fields=["field0", "_index"])
        with stream, pytest.raises(bf.DataError, match=CHANGED):
            for number, batch in enumerate(stream):
                assert (batch["field0"] == batch["_index"][:, None] % 255 + 1).all()
                if number == 7 * turn:
                    os.truncate(path, 100_001 * turn)


@guarded
def test_an_index_that_is_cut_in_a_run_is_an_error(tmp_path, cache):
    loop = begun(saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99))), on_error="skip")
    os.truncate(next(cache.iterdir()), 0)
    with pytest.raises(bf.DataError, match="its index changed"):
        next(loop)


@guarded
def test_the_handler_runs_no_python_and_needs_no_numba(tmp_path):
    code = """
import os, sys
from blobflow.readers.io import sigbus
from blobflow.readers.io.mapping import mapped
cut, whole = (mapped(open(path, "rb")) for path in sys.argv[1:])
os.truncate(sys.argv[1], 0)
calls = []
sys.settrace(lambda *event: calls.append(event))
value = cut[8999]
sys.settrace(None)
print(value, calls, sigbus.is_lost(cut.ctypes.data), sigbus.is_lost(whole.ctypes.data), "numba" in sys.modules)
del cut
print(sigbus.any_lost())
"""
    with python(code, *(saved(tmp_path / name, b"x" * 9000) for name in "ab")) as process:
        assert process.communicate(timeout=120)[0] == "0 [] True False False\nFalse\n"


@guarded
@pytest.mark.parametrize("cause", ["os.truncate(path, 0); other[0]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_a_sigbus_from_elsewhere_still_ends_the_process(tmp_path, cause):
    code = f"""
import mmap, os, resource, signal, sys
from blobflow.readers.io.mapping import mapped
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file = open(path := sys.argv[1], "r+b")
ours, other = mapped(file), mmap.mmap(file.fileno(), 0)
{cause}
"""
    with python(code, saved(tmp_path / "a", bytes(9000))) as process:
        assert process.wait(120) == -signal.SIGBUS


@guarded
def test_a_handler_that_is_set_later_gets_only_the_faults_of_others(tmp_path):
    code = """
import faulthandler, mmap, os, resource, sys
import blobflow as bf
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file = open(path := sys.argv[1], "r+b")
loop, other = iter(bf.stream(path, batch_size=2, prefetch=0)), mmap.mmap(file.fileno(), 0)
next(loop)
faulthandler.enable(sys.stdout)
file.truncate(0)
try:
    next(loop)
except bf.DataError:
    print("refused", flush=True)
other[0]
"""
    with python(code, saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99)))) as process:
        assert process.communicate(timeout=120)[0].startswith("refused\nFatal Python error: Bus error")
        assert process.returncode == -signal.SIGBUS


def test_a_cached_index_that_leads_outside_the_file_is_not_used(tmp_path, monkeypatch):
    path, scan = saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99))), MiniDB.scan
    with monkeypatch.context() as patch:
        patch.setattr(MiniDB, "scan", lambda *given: [scan(*given)[0] + (1 << 40), scan(*given)[1]])
        MiniDB(LocalFile(path, "a"))
    assert read(path) == texts(99)


def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path, cache):
    path = saved(tmp_path / "a", contents(tmp_path, "minidb", texts(999)))
    packed = saved(tmp_path / "a.tfrecord.gz", contents(tmp_path, "tfrecord.gz", texts(999)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        store = MiniDB(LocalFile(path, "a"))
        with pytest.raises(bf.DataError, match="cannot unpack .*a.tfrecord.gz(?s:.*)TMPDIR"):
            Location(PathSandbox(), str(packed)).open()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(file.stat().st_size for file in cache.iterdir())
    assert list(store.items()) == list(MiniDB(LocalFile(path, "a")).items()) and len(store) == 999


def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, cache, monkeypatch):
    old, new = (saved(tmp_path / name, contents(tmp_path, "minidb", texts(99))) for name in "ab")
    MiniDB(LocalFile(old, "a"))

    def refuse(path):  # root may write to any folder, so its mode would show nothing
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(index_cache, "make_parent", refuse)
    assert read(new) == texts(99) and len(list(cache.iterdir())) == 1
    monkeypatch.setattr(MiniDB, "scan", lambda *_: pytest.fail("scanned again"))
    assert len(MiniDB(LocalFile(old, "a"))) == 99


def test_an_indexed_gzip_shard_is_unpacked_on_first_use(tmp_path, monkeypatch):
    for i in range(9):
        saved(tmp_path / f"{i}.tfrecord.gz", contents(tmp_path, "tfrecord.gz", texts(70)))
    read(tmp_path / "*.gz")
    names, unpacked = [], compression.unpacked
    monkeypatch.setattr(compression, "unpacked", lambda *given: names.append(given[1]) or unpacked(*given))
    store = Location(PathSandbox(tmp_path), "*.gz").open()
    assert len(store) == 630 and store.record_size() > 16 and store.fingerprint() and not names
    assert store.ranges(np.array([143, 144]))[0] == example(field0=b"aaaa") and names == ["2.tfrecord.gz"]


def test_gzip_shards_that_are_read_in_order_need_room_for_a_few(tmp_path, monkeypatch):
    for i in range(30):
        saved(tmp_path / f"{i:02}.tfrecord.gz", contents(tmp_path, "tfrecord.gz", texts(70)))
    monkeypatch.setattr(joined, "scratch_room", lambda: 20_000)
    alive, counts, unpacked = [], [], compression.unpacked

    def counting(*given):
        data, cut = unpacked(*given)
        alive.append(weakref.ref(data))
        counts.append(sum(each() is not None for each in alive))
        return data, cut

    monkeypatch.setattr(compression, "unpacked", counting)
    monkeypatch.setattr("blobflow.readers.formats.location.default_threads", lambda: 2)
    assert read(tmp_path / "*.gz", prefetch=0, epochs=2) == texts(70) * 60
    assert max(counts) <= 4 and len(counts) <= 3 * 30 + 2  # once for the index, and once an epoch
    assert sorted(read(tmp_path / "*.gz", shuffle=True)) == sorted(texts(70) * 30)


def test_the_fingerprint_of_shards_is_by_content_whether_compressed_or_not(tmp_path):
    def fingerprint(kind, letter):
        for i in range(9):
            saved(tmp_path / f"{i}.{kind}", contents(tmp_path, kind, texts(99, letter if i == 5 else b"a")))
        return Location(PathSandbox(tmp_path), f"*.{kind}").open().fingerprint()

    assert fingerprint("tfrecord", b"a") == fingerprint("tfrecord.gz", b"a") != fingerprint("tfrecord.gz", b"b")


RANK = """
import os, sys, time
from pathlib import Path
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.io.byte_source import LocalFile

class Slow(MiniDB):
    def scan(self, limit):
        if sys.argv[2:] and not os.fork():  # a child that outlives it
            sys.stdin.read()
            os._exit(0)
        print("scans", flush=True)
        time.sleep(600 if sys.argv[2:] else 0.3)
        return super().scan(limit)

print("ready", flush=True)
sys.stdin.readline()
print(len(Slow(LocalFile(Path(sys.argv[1]), ""))))
"""


@pytest.mark.parametrize("kill", [False, True])
def test_of_ranks_that_start_together_one_builds_the_index(tmp_path, cache, kill):
    path = saved(tmp_path / "a", contents(tmp_path, "minidb", texts(99)))
    ranks = [python(RANK, path) for _ in range(3)]
    first = [python(RANK, path, "stalls")] if kill else []
    try:
        assert all(rank.stdout.readline() == "ready\n" for rank in first + ranks)
        for rank in first + ranks:
            print(file=rank.stdin, flush=True)
            assert rank in ranks or rank.stdout.readline() == "scans\n"
        for rank in first:
            rank.kill()
        assert sorted(rank.communicate(timeout=120)[0] for rank in ranks) == ["99\n", "99\n", "scans\n99\n"]
    finally:
        for rank in first + ranks:
            with rank:
                rank.kill()
    assert len(list(cache.iterdir())) == 1
