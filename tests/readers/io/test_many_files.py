import gc
import gzip
import os
import resource
import shutil

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.images import listings
from blobflow.readers.formats.registry import WRITERS
from blobflow.readers.io import index_cache, mapping, sigbus
from support.data_sets import example, npy, rows, saved, tar

SHARDS, SPARE_FILES = 90, 70


def write_shard(path, kind, numbers):
    if kind in WRITERS:
        WRITERS[kind](path, [(b"%03d" % i, encode(np.array(i))) for i in numbers])
    elif kind == "npz":
        np.savez_compressed(path, field0=numbers)
    else:
        data = npy(np.array(numbers)) if kind == "npy" else b"".join(example(field0=i) for i in numbers)
        data = tar([(f"{i}.cls", b"%d" % i) for i in numbers]) if kind == "tar" else data
        saved(path, gzip.compress(data) if kind.endswith("gz") else data)


@pytest.mark.parametrize("kind", ["lmdb", "minidb", "leveldb", "tfrecord", "tfrecord.gz", "tar", "npy", "npz"])
def test_there_may_be_more_shards_than_open_files(tmp_path, kind, monkeypatch):
    if kind == "leveldb":
        pytest.importorskip("plyvel")
    monkeypatch.setattr("blobflow.readers.formats.location.default_threads", lambda: 2)
    for shard in range(SHARDS):
        write_shard(tmp_path / f"{shard:02}.{kind}", kind, list(range(3 * shard, 3 * shard + 3)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + SPARE_FILES, limits[1]))
    try:
        batches = list(bf.stream(tmp_path / "*", shuffle=True, fields=["cls" if kind == "tar" else "field0", "_index"]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    numbers = rows(batches, next(iter(batches[0])))
    assert numbers == rows(batches, "_index") and sorted(numbers) == list(range(3 * SHARDS))


@pytest.mark.parametrize("folder", ["", "cat/"])
def test_a_long_listing_is_cached_but_never_stale(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(index_cache, "_TICK_NS", 0)
    monkeypatch.setattr(listings, "_FEW", 2)

    def sources():
        return [source.decode() for source in rows(bf.stream(tmp_path, fields=["_source"]), "_source")]

    names = [f"{folder}{name}.png" for name in "abc"]
    for name in names:
        saved(tmp_path / name, b"an image")
    assert sources() == names
    with monkeypatch.context() as patch:
        real = listings._listing
        patch.setattr(listings, "_listing", lambda at: pytest.fail("listed again") if real(at)[0] else real(at))
        assert len(bf.stream(tmp_path, batch_size=1)) == 3
    (tmp_path / names[0]).rename(tmp_path / f"{folder}d.png")
    assert sources() == [*names[1:], f"{folder}d.png"]
    if folder:
        shutil.copytree(tmp_path / "cat", tmp_path / "bat")
        assert rows(bf.stream(tmp_path), "label") == [0, 0, 0, 1, 1, 1]


def test_more_shards_than_can_be_mapped_are_refused_before_the_system_runs_out(tmp_path, monkeypatch):
    for shard in range(30):
        write_shard(tmp_path / f"{shard}.npy", "npy", [shard])
    gc.collect()
    most = len(sigbus.guarded) + mapping._SPARE_MAPPINGS + 20
    monkeypatch.setattr(mapping, "_MOST_MAPPINGS", saved(tmp_path / "limit", b"%d\n" % most))
    monkeypatch.setattr(mapping, "_USUAL_MAPPINGS", 0)
    with pytest.raises(bf.DataError, match=r"\.npy: too many files are mapped.*vm.max_map_count"):
        bf.stream(tmp_path / "*.npy")
