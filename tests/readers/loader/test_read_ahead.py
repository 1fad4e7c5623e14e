import itertools
import mmap
import os
import threading

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.location import Location
from blobflow.readers.io import sigbus
from blobflow.readers.loader import page_prefetch
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.tools.bench.harness import Skip
from blobflow.tools.bench.loading.databases.cold import evict
from support.data_sets import npy, rows, saved, tar
from support.databases import write

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="it needs posix_fadvise")
COUNT = 6000


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ahead") / "db", [encode(np.zeros(3000, np.uint8))] * COUNT)


def noting(calls):
    """A function that adds its argument's items to `calls`, except on the threads that earlier tests have left."""
    leftover = set(threading.enumerate()) - {threading.current_thread()}
    return lambda items: calls.extend(() if threading.current_thread() in leftover else items)


@pytest.fixture
def asked(monkeypatch):
    """The records that were asked for ahead."""
    note = noting(ids := [])
    monkeypatch.setattr(MappedFile, "read_ahead", lambda _, more: note(more.tolist()))
    return ids


@pytest.mark.parametrize("shuffle", [0, 1, "blocks"])
def test_cold_records_are_asked_for_before_they_are_read(database, asked, monkeypatch, shuffle):
    monkeypatch.setattr(page_prefetch, "disk_reads", itertools.count().__next__)
    ranges, note = MappedFile.ranges, noting(late := [])
    monkeypatch.setattr(MappedFile, "ranges", lambda *call: note(set(call[1]) - set(asked)) or ranges(*call))
    blocks = {"block_size": 20, "window_blocks": 30} if shuffle == "blocks" else {}
    stream = bf.stream(database, shuffle=shuffle, batch_size=100, threads=3, prefetch=8, fields=["_index"], **blocks)
    assert len(rows(stream, "_index")) == COUNT and not late


def test_it_stops_on_warm_data_and_starts_again_on_cold(database, asked, monkeypatch):
    monkeypatch.setattr(page_prefetch, "disk_reads", lambda: 0)
    loop = iter(bf.stream(database, shuffle=True, batch_size=10, prefetch=0))
    for _ in range(100):
        next(loop)
    assert len(asked) == 40
    monkeypatch.setattr(page_prefetch, "disk_reads", itertools.count().__next__)
    for _ in range(100):
        next(loop)
    assert len(asked) == len(set(asked)) > 3000


def test_what_the_record_cache_holds_is_not_read_again(database, asked, monkeypatch):
    monkeypatch.setattr(page_prefetch, "disk_reads", itertools.count().__next__)
    stream = bf.stream(database, shuffle=True, cache=1, prefetch=0)
    list(stream)
    asked.clear()
    assert len(list(stream)) == len(stream) and not asked


@pytest.mark.parametrize("free, flagged", [(1 << 40, False), (1 << 20, True)])
def test_data_that_fits_is_swept_in_and_other_data_is_not_read_around(database, asked, monkeypatch, free, flagged):
    monkeypatch.setattr(page_prefetch, "disk_reads", itertools.count().__next__)
    monkeypatch.setattr(page_prefetch, "free_bytes", lambda: free)
    note_spans, note_flags = noting(spans := []), noting(flags := [])
    monkeypatch.setattr(page_prefetch, "advise_random_access", lambda file: note_flags([file]))
    monkeypatch.setattr(page_prefetch.Ranges, "read_ahead", lambda ranges: note_spans(ranges.sizes))
    list(bf.stream(database, shuffle=True, prefetch=0))
    assert (len(flags), sum(spans)) == ((1, 0) if flagged else (0, database.stat().st_size))


def shards(tmp_path, kind):
    row = np.zeros(40_000, np.uint8)
    for shard in range(2):
        if kind == "png":
            yield from (saved(tmp_path / f"{shard}{i:02}.png", row.tobytes()) for i in range(50))
        elif kind == "minidb":
            yield write(tmp_path / f"{shard}.minidb", [encode(row)] * 50)
        else:
            data = npy(np.tile(row, (50, 1))) if kind == "npy" else tar([(f"{i}.a", row.tobytes()) for i in range(50)])
            yield saved(tmp_path / f"{shard}.{kind}", data)


@pytest.mark.parametrize("pattern", ["*", "0*"])
@pytest.mark.parametrize("kind", ["minidb", "npy", "tar", "png"])
def test_a_store_reads_ahead_just_the_records_that_it_is_given(tmp_path, kind, pattern):
    files = [file for file in shards(tmp_path, kind) if file.match(pattern)]
    Location(PathSandbox(tmp_path), pattern).open()
    store = Location(PathSandbox(tmp_path), pattern).open()
    for data in store.mappings():  # a page that is mapped cannot be dropped
        sigbus.libc().madvise(data.ctypes.data & -mmap.PAGESIZE, data.nbytes, mmap.MADV_DONTNEED)
    try:
        for file in files:
            evict(file)
    except Skip as skip:
        pytest.skip(str(skip))
    before = page_prefetch.disk_reads()
    store.read_ahead(np.arange(3, len(store), 10))
    requested = (page_prefetch.disk_reads() - before) * 512 / sum(file.stat().st_size for file in files)
    if not os.path.exists("/proc/self/io"):
        pytest.skip("this system does not count reads")
    assert 0.09 < requested < 0.2
