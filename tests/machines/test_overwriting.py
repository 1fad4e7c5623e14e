"""What blobflow overwrites keeps its permissions, and what a killed writer left is removed."""

import errno
import fcntl
import os
import stat
import struct
import time
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.proto import atomic
from blobflow.proto.files import write_whole
from blobflow.readers.formats.databases.leveldb_store import LevelDB
from blobflow.readers.io.byte_source import LocalFile
from support import command
from support.consumers import small_model
from support.nets import net, op
from support.processes import started

blobflow = command.blobflow
FILL = net(op("ConstantFill", "", "y", shape=[2], value=1.0), outputs="y")
IS_ROOT = os.geteuid() == 0


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def save_blobs(path, db_type):
    with bf.Workspace() as ws:
        ws.run(net(*FILL.op, op("Save", "y", db=path, db_type=db_type)))


def save_model(path, _):
    Path("source").mkdir(exist_ok=True)
    small_model(Path("source")).save(path)


WRITERS = {
    "a.lmdb": lambda path, _: bf.write_db({"x": [1]}, path, overwrite=True),
    "blobs.lmdb": lambda path, _: save_blobs(path, "lmdb"),
    "a.minidb": lambda path, _: bf.write_db({"x": [1]}, path, overwrite=True),
    "blobs.minidb": lambda path, _: save_blobs(path, "minidb"),
    "blobs.leveldb": lambda path, _: pytest.importorskip("plyvel") and save_blobs(path, "leveldb"),
    "checkpoint": lambda path, _: bf.Workspace().save(path),
    "model": save_model,
    "net.pbtxt": lambda path, _: bf.save_net(FILL, path),
    "out.csv": lambda path, run: run("run", FILL, "-o", path),
    "out.npz": lambda path, run: run("run", FILL, "-o", path),
}


def permissions(path):
    """Of the path and of the files in it."""
    statuses = [each.stat() for each in (Path(path), *Path(path).glob("*"))]
    return {(stat.S_ISDIR(s.st_mode), stat.S_IMODE(s.st_mode), s.st_uid, s.st_gid) for s in statuses}


def drafts():
    return list(Path().glob(".*.partial"))


def write(path):
    with write_whole(path) as file:
        file.write(b"new")


@pytest.mark.parametrize("path", WRITERS)
def test_overwriting_keeps_mode_owner_and_group(path, blobflow):
    WRITERS[path](path, blobflow)
    assert {mode for _, mode, _, _ in permissions(path)} <= {0o644, 0o755}
    for each in (Path(path), *Path(path).glob("*")):
        each.chmod(0o750 if each.is_dir() else 0o460)
        if IS_ROOT:
            os.chown(each, 1234, 5678)
        os.utime(each, (0, 0))
    before = permissions(path)
    WRITERS[path](path, blobflow)
    assert permissions(path) == before and not drafts()
    assert Path(path).stat().st_mtime


@pytest.mark.parametrize("path", ["a.lmdb", "a.minidb"])
def test_nobody_else_can_reach_a_draft(path):
    with bf.Writer(path) as writer:
        writer.add({"x": 1})
        assert [stat.S_IMODE(draft.stat().st_mode) for draft in drafts()] == [0o700]


@pytest.mark.skipif(not IS_ROOT, reason="only root can give a file to any group")
def test_a_group_that_cannot_be_kept_passes_on_no_access(monkeypatch):
    def refuse(*_):
        raise PermissionError

    write("a"), os.chown("a", -1, 5678), os.chmod("a", 0o664)
    monkeypatch.setattr(os, "chown", refuse)
    write("a")
    assert permissions("a") == {(False, 0o644, 0, os.getegid())}


def test_an_acl_is_kept_and_none_is_gained():
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (0x10, 4, -1), (0x20, 0, -1)  # user 1234 may read, but no group
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    write("shared"), write("plain")
    try:
        os.setxattr("shared", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no ACLs")
    write("shared")
    os.setxattr(".", "system.posix_acl_default", acl)
    write("plain")
    assert os.getxattr("shared", "system.posix_acl_access") == acl
    assert "system.posix_acl_access" not in os.listxattr("plain")


WRITING = """
import os, sys, time, blobflow as bf
os.chdir(sys.argv[1])
writers = [bf.Writer(path) for path in ("a.lmdb", "a.minidb")]
print("writing", flush=True)
time.sleep(600)
"""


def test_any_write_in_the_folder_removes_a_dead_writers_drafts_but_no_live_ones(tmp_path):
    Path(".mine.partial").mkdir()
    with started(WRITING, tmp_path) as process, bf.Writer("own.minidb") as own:
        assert process.stdout.readline() == "writing\n"
        write("b")
        assert len(drafts()) == 4
        process.kill(), process.wait()
        write("b")
        assert len(drafts()) == 2
        own.add({"x": np.int32(1)})
    assert sorted(os.listdir()) == [".mine.partial", "b", "own.minidb"]


READING = """
import os, sys
from pathlib import Path
from blobflow.readers.formats.databases.leveldb_store import LevelDB
from blobflow.readers.io.byte_source import LocalFile
store = LevelDB(LocalFile(Path(sys.argv[1]), "db"))
os.kill(os.getpid(), 9)
"""


def test_the_next_reader_of_a_leveldb_removes_a_killed_ones_private_folder(tmp_path, monkeypatch):
    WRITERS["blobs.leveldb"]("db", None)
    with started(READING, tmp_path / "db", TMPDIR=str(tmp_path)) as process:
        assert process.wait() == -9 and len(drafts()) == 1
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    LevelDB(LocalFile(Path("db"), "db"))
    assert not drafts()


def age(folder):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (0, time.time() - 8 * 24 * 3600))


@pytest.mark.parametrize("locks", ["not shared", "none"])
def test_where_locks_cannot_tell_a_draft_stays_until_it_has_long_been_idle(locks, monkeypatch):
    def flock(*_):
        if locks == "none":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with atomic.staging_folder(Path()) as staging:
        if locks == "not shared":
            monkeypatch.setattr(atomic, "_machine", lambda: "0123abcd")
        (staging / "draft").mkdir(), (data := staging / "draft/data.mdb").touch()
        age(staging), data.touch()
        write("a")
        assert data.exists()
        age(staging), write("a")
        assert os.listdir() == ["a"]


def test_another_machines_lock_is_heeded_however_old_its_draft(monkeypatch):
    with atomic.staging_folder(Path()) as staging:
        monkeypatch.setattr(atomic, "_machine", lambda: "0123abcd")
        age(staging), write("a")
        assert staging.exists()


def test_a_writer_whose_new_folder_is_taken_for_abandoned_makes_another(monkeypatch):
    flock = fcntl.flock

    def late(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        atomic.remove_abandoned(Path())
        assert not drafts()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", late)
    write("a")
    assert os.listdir() == ["a"] and Path("a").read_bytes() == b"new"


def test_a_large_folder_is_listed_only_now_and_then(monkeypatch):
    listings, listdir = [], os.listdir
    monkeypatch.setattr(atomic, "_NAMES_PER_WRITE", 2)
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(names := listdir(path)) or names)
    for number in range(60):
        write(str(number))
    assert 60 < sum(map(len, listings)) < 4 * 60
