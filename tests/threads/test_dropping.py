"""A stream that is left half-way frees what it holds, with no help from the garbage collector."""

import contextlib
import gc
import gzip
import os
import tempfile
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.devices import get_device
from support import consumers
from support.data_sets import example, npy, saved, tar
from support.databases import labels, pixels, reading, record, write
from support.images import encoded, picture
from support.interrupts import once_blocked
from support.nets import net, op

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it needs Linux's /proc")


def soon_empty(leftovers):
    """Threads end, and let go, a moment after they are told to."""
    deadline = time.monotonic() + 120
    while leftovers():
        assert time.monotonic() < deadline, leftovers()
        time.sleep(0.002)


def open_files():
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed since it was listed
            yield os.readlink(link)


@pytest.fixture
def held(tmp_path, monkeypatch, device):
    """Gives a function that lists what has been taken since, and not yet freed."""
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    gpu, memory = get_device("gpu:0") if device == "gpu" else None, []

    def watch(name, owner):
        allocate = getattr(gpu, name)

        def watched(*arguments):
            array = allocate(*arguments)
            memory.append((name, weakref.ref(owner(array))))
            return array

        monkeypatch.setattr(gpu, name, watched)

    if gpu:
        watch("pinned", lambda array: array)
    if gpu and not gpu.runs_cuda:
        watch("empty", lambda array: array.block)
    in_use = gpu.xp.get_default_memory_pool().used_bytes if gpu and gpu.runs_cuda else int

    def since_now():
        gc.collect()
        gc.disable()
        threads, used = set(threading.enumerate()), in_use()
        memory.clear()

        def leftovers():
            if gpu:
                gpu.finish(gpu.record(gpu.copy_stream)), gpu.synchronize()
            files = [*open_files(), *Path("/proc/self/maps").read_text().splitlines(), *map(str, temporary.iterdir())]
            return [
                *(thread for thread in set(threading.enumerate()) - threads if thread.name != "blobflow-compute"),
                *(file for file in files if str(tmp_path) in file),
                *(name for name, reference in memory if reference() is not None),
                *[f"{in_use() - used} bytes on the GPU"] * (in_use() > used),
            ]

        return leftovers

    yield since_now
    gc.enable()


def lmdb_net(folder, records=200):
    scaled = op("Cast", "x", "y", to="float"), op("Softmax", "y", "y")
    return reading(write(folder / "db.lmdb", records), *scaled, outputs="y label"), {}


def leveldb(folder):
    with pytest.importorskip("plyvel").DB(str(folder / "db"), create_if_missing=True) as db:
        for i in range(200):
            db.put(b"%04d" % i, record(i))
    return folder / "db", {}


def packed_tfrecord(folder):
    return saved(folder / "a.tfrecord.gz", gzip.compress(b"".join(example(label=i) for i in range(200)))), {}


def cached_tar(folder):
    return saved(folder / "a.tar", tar((f"{i}.npy", npy(pixels(i))) for i in range(200))), {"cache": 1}


def mapped_npy(folder):
    return saved(folder / "a.npy", npy(np.zeros((200, 9)))), {"map": lambda sample, rng: sample}


def photos(folder):
    for i in range(40):
        saved(folder / "photos" / str(i % 2) / f"{i}.jpg", encoded(picture(i)))
    return folder / "photos", {"image": "train", "size": 32}


def by_deleting(opened, check):
    loop = iter(opened())
    for _ in range(4):
        next(loop)
    assert check()
    del loop
    soon_empty(check)


def by_breaking(opened, check):
    for _ in opened():
        break
    del _
    soon_empty(check)


def by_raising(opened, check):
    def train():
        for _ in opened():
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        train()
    soon_empty(check)


def by_closing(opened, check):
    with opened() as stream:
        next(iter(stream))
        facts = len(stream), stream.classes, stream.skipped, stream.state_dict()
    soon_empty(check)
    assert (len(stream), stream.classes, stream.skipped, stream.state_dict()) == facts
    with pytest.raises(bf.Closed):
        iter(stream)


@pytest.mark.parametrize("made", [lmdb_net, leveldb, packed_tfrecord, cached_tar, mapped_npy, photos])
def test_a_stream_that_is_left(made, held, device, tmp_path):
    source, options = made(tmp_path)

    def opened():
        return bf.stream(source, device, batch_size=2, prefetch=4, **options)

    with opened() as first:  # what is made once for a process, such as a library's workspace, stays
        assert len(list(first)) > 9
    for leave in (by_deleting, by_breaking, by_raising, by_closing):
        leave(opened, held())


def failing(sample, rng):
    if sample["label"] == 70:
        raise ZeroDivisionError
    return sample


@pytest.mark.parametrize("prefetch", [0, 8])
@pytest.mark.parametrize("batches", [33, 99], ids=["error read ahead", "error raised"])
@pytest.mark.parametrize("cause", ["record", "map"])
def test_a_stream_that_has_met_an_error(cause, batches, prefetch, held, device, tmp_path):
    records = [b"\xff" if (i, cause) == (70, "record") else record(i) for i in range(200)]
    path = write(tmp_path / "db.minidb", records)
    source = (
        {"source": reading(path)}
        if cause == "record"
        else {"source": path, "map": lambda sample, rng: failing({"label": sample["field1"]}, rng)}
    )

    def read():
        try:
            for number, _ in enumerate(bf.stream(**source, device=device, batch_size=2, prefetch=prefetch)):
                if number == batches:
                    return "left"
        except (bf.DataError, ZeroDivisionError):
            return "raised"

    read()
    check = held()
    assert read() == ("left" if batches < 35 else "raised")
    soon_empty(check)


def test_a_batch_outlives_its_stream(held, device, tmp_path):
    step = reading(write(tmp_path / "db", 200), batch_size=3)
    batch = next(iter(bf.stream(step, device)))
    for _ in bf.stream(step, device, shuffle=True):
        pass
    assert labels([batch]) == [0, 1, 2]


@pytest.mark.parametrize("closed", [False, True])
def test_a_workspace_with_a_reader_and_a_blocked_producer(closed, held, device, tmp_path):
    step, _ = lmdb_net(tmp_path)
    with bf.Workspace(device) as first:
        first.run(step, 3)
    check, ws = held(), bf.Workspace(device)
    ws.run(step, 2)
    ws.run(net(op("CreateBlobsQueue", "", "q")))
    ws.queue("q").fill(iter(int, 1))
    assert check()
    if closed:
        ws.close()
    else:
        del ws
    soon_empty(check)


def test_readers_that_an_init_net_has_replaced(tmp_path):
    path = write(tmp_path / "db", 200)
    init, readers = net(op("CreateDB", "", "db", db=path), op("CreateReader", "db", "reader", batch_size=1)), []
    with bf.Workspace() as ws:
        for _ in range(5):
            ws.run(init), ws.run(consumers.READ, 3)
            readers.append(weakref.ref(ws.reader("reader")))
        soon_empty(lambda: [reader for reader in readers[:-1] if reader() is not None])


def test_closing_does_not_wait_for_a_slow_map_and_stops_it_at_the_next_record():
    entered, go_on, calls = threading.Event(), threading.Event(), []

    def slow(sample, rng):
        if threading.current_thread().name == "blobflow-reader":
            calls.append(threading.current_thread())
            entered.set(), go_on.wait(60)
        return sample

    stream = bf.stream({"label": np.arange(999)}, map=slow, threads=1)
    threading.Thread(target=lambda: (entered.wait(60), stream.close())).start()
    with pytest.raises(bf.Closed):
        next(iter(stream))
    go_on.set()
    calls[0].join(60)
    assert len(calls) == 1 and not calls[0].is_alive()


def test_closing_a_stream_leaves_a_borrowed_workspace_its_records():
    way = consumers.queue_db(9, 0.0)
    way.queue.put(record(0))
    stream = bf.stream(consumers.READ, workspace=way.close.__self__)
    with pytest.raises(bf.Closed, match="stream is closed"), once_blocked(stream.close):
        list(stream)
    way.queue.close()
    assert consumers.take_all(way) == [0]
