"""`processes=`, `__getitems__`, and fields that keep their type from batch to batch."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.processes import channel
from blobflow.readers.processes.pool import ProcessPool


class Noisy:
    """Draws from the global generators. `trouble` is called at record 13."""

    def __init__(self, count=40, trouble=None):
        self.count, self.trouble, self.offset = count, trouble, 0

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        if i == 13 and self.trouble:
            self.trouble()
        noise = [random.random(), np.random.random()]
        return {"i": i + self.offset, "noise": noise, "pid": os.getpid(), "tokens": np.arange(i % 3), "text": f"t{i}"}


def jitter(sample, rng):
    return sample | {"more": np.full(5000, np.random.random() + rng.random()), "mapper": os.getpid()}


def plain(batches):
    return [
        {k: [np.asarray(x).tolist() for x in v] for k, v in b.items() if k not in ("pid", "mapper")} for b in batches
    ]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_results_do_not_depend_on_the_number_of_processes_and_resume():
    options = {"batch_size": 16, "shuffle": True, "map": jitter}
    with bf.stream(Noisy(), processes=3, **options) as stream:
        first, loop = list(stream), iter(stream)
        second = [next(loop)]
        state = stream.state_dict()
        second += loop
    assert len({pid for batch in first for pid in [*batch["pid"], *batch["mapper"]]} - {os.getpid()}) == 3
    noise = np.concatenate([batch["noise"] for batch in first + second])
    assert len(np.unique(noise)) == noise.size
    before = random.getstate()
    with bf.stream(Noisy(), processes=0, **options) as stream:
        assert plain(stream) == plain(first)
    assert random.getstate() == before
    with bf.stream(Noisy(), processes=1, **options) as stream:
        stream.load_state_dict(state)
        assert plain(stream) == plain(second[1:])
    wait_until(lambda: not multiprocessing.active_children())


def test_workers_see_a_change_between_epochs():
    data = Noisy(4)
    with bf.stream(data, processes=1) as stream:
        assert [batch["i"].tolist() for batch in stream] == [[0, 1, 2, 3]]
        data.offset = 10
        assert [batch["i"].tolist() for batch in stream] == [[10, 11, 12, 13]]


TROUBLES = {
    "ZeroDivisionError": lambda: 1 / 0,
    "killed by signal 9": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "status 3": lambda: os._exit(3),
    "timed out": lambda: time.sleep(600),
}


@pytest.mark.parametrize("cause", TROUBLES)
@pytest.mark.parametrize("where", ["data set", "map"])
def test_trouble_in_a_worker_names_the_record(cause, where):
    def function(sample, rng):
        return (TROUBLES[cause]() if sample["i"] == 13 else None) or sample

    source, keywords = (
        ({"i": np.arange(200)}, {"map": function}) if where == "map" else (Noisy(300, TROUBLES[cause]), {})
    )
    seen, timeout = [], 0.5 if cause == "timed out" else None
    with bf.stream(source, batch_size=4, processes=1, prefetch=0, timeout=timeout, **keywords) as stream:
        with pytest.raises((bf.DataError, ZeroDivisionError), match="at record 13") as caught:
            seen.extend(i for batch in stream for i in batch["i"])
        assert cause in repr(caught.value) and seen == list(range(12))


def test_a_record_that_raises_in_a_worker_can_be_skipped():
    with bf.stream(Noisy(40, lambda: 1 / 0), batch_size=8, processes=2, on_error="skip") as stream:
        assert [i for batch in stream for i in batch["i"]] == [i for i in range(40) if i != 13]
        assert stream.skipped == ["the Noisy at record 13"]


def test_a_busy_worker_does_not_outlive_a_killed_parent():
    code = """import os
from blobflow.readers.processes.pool import ProcessPool
def job(request, context):
    print("started", flush=True)
    os.kill(os.getppid(), 9)
    return sum(range(10**11))  # holds the GIL
pool = ProcessPool(1)
pool.submit(pool.add(job), 0, str).result()"""
    # The output ends only once the worker has, since it holds the pipe too.
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, timeout=60).stdout == b"started\n"


def test_results_stay_valid_while_kept_and_may_outgrow_a_segment(monkeypatch):
    monkeypatch.setattr(channel, "_LEAST_SEGMENT_BYTES", 1 << 17)

    def job(n, context):
        shared = context.allocate((4000,), np.dtype(np.int64))
        shared[:] = n
        return shared, np.full(3000 * (n % 20), n)

    pool = ProcessPool(1)
    number, descriptors, kept = pool.add(job), len(os.listdir("/dev/fd")), {}
    for n in range(120):
        result = pool.submit(number, n, str).result()
        if n % 3 == 0:
            kept[n] = result
    assert all((a == n).all() and (b == n).all() and len(b) == 3000 * (n % 20) for n, (a, b) in kept.items())
    assert len(os.listdir("/dev/fd")) - descriptors < 25
    pool.close()


class Together(Noisy):
    def __getitems__(self, ids):
        return [self[i] | {"pid": -len(ids)} for i in ids]


def test_getitems_gets_whole_batches_unless_a_subclass_outdates_it():
    class Changed(Together):
        def __getitem__(self, i):
            return super().__getitem__(i)

    runs = [list(bf.stream(Together(20), batch_size=8, processes=n)) for n in (None, 1, 2)]
    assert all([batch["pid"][0] for batch in run] == [-8, -8, -4] for run in runs)
    assert plain(runs[1]) == plain(runs[2])
    assert next(iter(bf.stream(Changed(20))))["pid"][0] == os.getpid()
    with pytest.raises(bf.DataError, match="at record 13"):
        list(bf.stream(Together(200, lambda: 1 / 0)))


def test_a_slow_data_set_gives_its_first_batch_before_it_reads_many_more():
    class Slow(Noisy):
        def __getitem__(self, i):
            time.sleep(0.002)
            calls.append(i)
            return i

    calls = []
    with bf.stream(Slow(400), batch_size=16, threads=1) as stream:
        calls.clear()
        next(iter(stream))
        assert len(calls) < 200  # a transfer sized by bytes would have 384


@pytest.mark.parametrize("keywords", [{"processes": -1}, {"processes": "2"}, {"timeout": 1}])
def test_bad_keywords(keywords):
    with pytest.raises(bf.NetError, match=f"{next(iter(keywords))}= must be"):
        bf.stream(Noisy(), **keywords)


def test_a_field_of_map_that_varies_late_is_ragged_from_the_start():
    stream = bf.stream({"i": np.arange(100)}, batch_size=10, map=lambda s, rng: {"x": np.ones(2 + (s["i"] > 70))})
    assert {type(batch["x"]) for batch in stream} == {bf.TensorList}


def test_a_dense_field_of_map_never_turns_ragged_unless_declared():
    def function(sample, rng):
        return {"x": np.ones(2 + (sample["i"] == 501))}

    with pytest.raises(bf.DataError, match=r'(?s)record 501.*shape \(3,\).*"dims": \[-1\]'):
        list(bf.stream({"i": np.arange(1000)}, map=function))
    stream = bf.stream({"i": np.arange(1000)}, map=function, fields=[{"name": "x", "dims": [-1]}])
    assert {type(batch["x"]) for batch in stream} == {bf.TensorList}


def test_an_empty_list_of_boxes():
    records = [{"boxes": [[1.0, 2, 3, 4]] * (i % 2)} for i in range(6)]
    for stream in bf.stream(records), bf.stream({"i": np.arange(6)}, map=lambda s, rng: records[s["i"]]):
        (batch,) = stream
        assert [boxes.shape for boxes in batch["boxes"]] == [(0, 4), (1, 4)] * 3


def test_ragged_batches_move_and_unsigned_tokens_can_be_embedded():
    torch = pytest.importorskip("torch")
    records = [{"a": np.arange(i, dtype=np.uint16), "input_ids": np.ones(2, np.uint8)} for i in range(1, 4)]
    (batch,) = bf.stream([record | {"image": np.ones((2, 2), np.uint16)} for record in records], output="torch")
    embedding = torch.nn.Embedding(3, 5)
    assert embedding(batch["a"].data).shape == (6, 5) and embedding(batch["input_ids"]).shape == (3, 2, 5)
    assert batch["image"].dtype == torch.uint16
    for ragged in batch["a"], bf.TensorList.of([record["a"] for record in records]):
        moved = ragged.to("cpu", torch.float32)
        assert moved.dtype == torch.float32 and [x.tolist() for x in moved] == [[0], [0, 1], [0, 1, 2]]
