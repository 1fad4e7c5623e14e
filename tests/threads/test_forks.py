"""What was made before a fork works in the child, or says why not. The parent never notices."""

import faulthandler
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.devices import get_device
from support import consumers
from support.consumers import ON_FILES, ON_QUEUES, small_model, take_all
from support.databases import labels, reading, write
from support.interrupts import ROUNDS
from support.processes import started

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(check):
    """A child that hangs is ended by its own alarm."""
    pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, lambda *_: (faulthandler.dump_traceback(2), os._exit(2)))
            signal.alarm(100)
            check()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def gives_all(way, count):
    assert sorted(take_all(way)) == list(range(count))


@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize("opened", ON_FILES)
def test_each_process_goes_on_from_where_a_file_was(opened, taken, tmp_path):
    way = opened(write(tmp_path / "db.lmdb", 60))
    for _ in range(taken):
        way.take()
    in_child(lambda: gives_all(way, 60))
    gives_all(way, 60)


class Blocking:
    """Its record 70 keeps a worker, and the locks that it holds, until the test says so."""

    def __init__(self):
        self.entered, self.go_on, self.parent = threading.Event(), threading.Event(), os.getpid()

    def __len__(self):
        return 99

    def __getitem__(self, i):
        if i == 70 and os.getpid() == self.parent and threading.current_thread().name == "blobflow-reader":
            self.entered.set(), self.go_on.wait(100)
        return {"label": i}


@pytest.mark.parametrize("cache", [0, 1])
def test_while_a_worker_and_a_consumer_hold_the_readers_locks(cache):
    source, batches = Blocking(), []
    loop = iter(bf.stream(source, batch_size=99, cache=cache))
    consumer = threading.Thread(target=lambda: batches.extend(loop))
    consumer.start()
    assert source.entered.wait(100)
    in_child(lambda: np.testing.assert_equal(labels(loop), list(range(99))))
    source.go_on.set()
    consumer.join()
    assert labels(batches) == list(range(99))


def test_at_random_moments_of_other_threads_work(tmp_path):
    model, feed = small_model(tmp_path), {"x": np.ones((200, 96), np.float32)}
    expected = [model.run(feed)["y"] for _ in range(3)][-1]
    step, ws, over = reading(write(tmp_path / "db", 40), batch_size=4, epochs=0), bf.Workspace(), threading.Event()

    def work():
        for shared in (model, bf.load(tmp_path)):
            np.testing.assert_array_equal(shared.run(feed)["y"], expected)
        first = ws.run(step, fetch=["label"])["label"][0]
        assert first % 4 == 0 and labels(bf.stream(step, epochs=1, cache=1)) == list(range(40))

    def keep_working():
        while not over.is_set():
            work()

    work()
    threads = [threading.Thread(target=keep_working) for _ in range(2)]
    try:
        for thread in threads:
            thread.start()
        for _ in range(ROUNDS):
            in_child(work)
    finally:
        over.set()
        for thread in threads:
            thread.join()


def test_while_another_thread_compiles():
    from numba.core.compiler_lock import global_compiler_lock

    import blobflow.runtime.jit.decorators

    holding = threading.Event()

    def hold():
        with global_compiler_lock:
            holding.set(), threading.Event().wait(0.2)

    threading.Thread(target=hold).start()
    holding.wait()
    in_child(lambda: np.testing.assert_equal(blobflow.runtime.jit.decorators.jit(lambda x: x + 1)(1), 2))


def test_while_a_worker_imports(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.3)\nONE = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def mapped(sample, rng):
        on_worker = threading.current_thread().name == "blobflow-reader"
        return {"label": sample["label"] * (importlib.import_module("slow_to_import").ONE if on_worker else 1)}

    loop = iter(bf.stream({"label": np.arange(9)}, map=mapped))
    consumer = threading.Thread(target=list, args=[loop])
    consumer.start()
    while "slow_to_import" not in sys.modules:
        consumer.join(0.001)
    in_child(lambda: np.testing.assert_equal(importlib.import_module("slow_to_import").ONE, 1))
    consumer.join()


@pytest.mark.parametrize("opened", ON_QUEUES)
def test_a_queue_stays_with_the_parent(opened):
    way = opened(99, 0.0)
    for number in range(9):
        way.queue.put(way.entry([number]))
    way.take()

    def refused():
        for use in (way.take, lambda: way.queue.put(way.entry([0])), lambda: way.queue.fill([])):
            with pytest.raises(bf.Error, match="made before this process was forked"):
                use()
        own = consumers.filled(opened(9, 0.0), 5)
        gives_all(own, 5)

    in_child(refused)
    way.queue.close()
    gives_all(way, 9)


def test_a_gpu_stays_with_the_parent(device, tmp_path):
    path = write(tmp_path / "db", 60)
    way = consumers.file_reader(path, device)
    way.take()

    def refused():
        for use in (way.take, lambda: bf.Workspace("gpu"), lambda: get_device("gpu:0")):
            with pytest.raises(bf.DeviceError, match='(?s)forked.*"spawn"'):
                use()
        gives_all(consumers.file_reader(path, "auto"), 60)

    in_child(refused if device == "gpu" else way.take)
    gives_all(way, 60)


def _score(rows):
    return _inherited.run({"x": np.ones((rows, 96), np.float32)})["y"]


def test_a_pool_of_processes_shares_a_model(tmp_path):
    global _inherited
    _inherited, sizes = small_model(tmp_path), [1, 200, 200, 200, 3]
    expected = list(map(_score, sizes))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        np.testing.assert_equal(pool.map_async(_score, sizes).get(100), expected)


def test_in_a_data_loaders_workers(tmp_path):
    data = pytest.importorskip("torch.utils.data")
    step = reading(write(tmp_path / "db", 40), batch_size=4)
    inherited = bf.stream(step)
    next(iter(inherited))

    def sharded():
        worker = data.get_worker_info()
        return bf.stream(step, num_shards=worker.num_workers, shard_id=worker.id)

    def loaded(opened, workers):
        batches = type("Batches", (data.IterableDataset,), {"__iter__": lambda _: iter(opened())})()
        return sorted(labels(data.DataLoader(batches, None, num_workers=workers, multiprocessing_context="fork")))

    assert loaded(sharded, 2) == loaded(lambda: inherited, 1) == list(range(40))
    with pytest.raises(bf.Error, match="each of them would give every record"):
        loaded(lambda: inherited, 2)


CHILD_EXITS = """
import glob, gzip, os, sys, numpy as np, plyvel
import blobflow as bf
from support.data_sets import example
from support.databases import record

os.chdir(sys.argv[1])
with plyvel.DB("db", create_if_missing=True) as db, gzip.open("a.tfrecord.gz", "wb") as file:
    for i in range(99):
        db.put(b"%04d" % i, record(i)), file.write(example(field1=i))
streams = [bf.stream(path, batch_size=1, prefetch=1) for path in ("db", "a.tfrecord.gz")]
loops = [iter(stream) for stream in streams]
print([next(loop)["field1"].item() for loop in loops], flush=True)
writers = [bf.Writer(path) for path in ("new.lmdb", "new.minidb")]
for writer in writers:
    writer.add_batch({"field1": np.arange(50)})
files = glob.glob("**", recursive=True, include_hidden=True)
if not os.fork():
    try:
        writers[1].add({"field1": 7})
    except bf.Error as error:
        assert "only the parent" in str(error)
        sys.exit(len([*loops[0], *loops[1]]))
print(os.waitstatus_to_exitcode(os.wait()[1]), files == glob.glob("**", recursive=True, include_hidden=True))
for writer in writers:
    writer.close()
    loops.append(bf.stream(writer.path, batch_size=1))
print([sum(batch["field1"].item() for batch in loop) for loop in loops])
"""


def test_a_childs_exit_leaves_the_parents_temporary_files(tmp_path):
    pytest.importorskip("plyvel")
    with started(CHILD_EXITS, tmp_path, TMPDIR=str(tmp_path), PYTHONWARNINGS="ignore::DeprecationWarning") as process:
        assert process.communicate() == ("[0, 0]\n196 True\n[4851, 4851, 1225, 1225]\n", "")
    assert sorted(os.listdir(tmp_path)) == ["a.tfrecord.gz", "db", "new.lmdb", "new.minidb"]
