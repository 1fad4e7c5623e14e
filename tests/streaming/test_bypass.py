"""Where the reader computes the whole net, a stream goes around the executor, and nothing else shows it."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blobflow as bf
from blobflow.runtime.memory.blobs import host_copy
from support.databases import labels, reading, record, write
from support.nets import net, op

SCALE = op("Cast", "x", "y", to="float"), op("Mul", "y scale", "y")


def functions_entered(batches, count):
    """Python functions of the product for each batch, on this thread. The simulated GPU's stand for C."""
    entered = 0

    def note(frame, event, _):
        nonlocal entered
        entered += event == "call" and "/tests/" not in frame.f_code.co_filename

    sys.setprofile(note)
    try:
        assert len(list(itertools.islice(batches, count))) == count
    finally:
        sys.setprofile(None)
    return entered / count


def on_a_queue(ws, kind="db", capacity=10_000, **arguments):
    """Opens a queue and its reader in the workspace, and gives the queue and the net that reads."""
    opening = [op("CreateBlobsQueue", "", "q", capacity=capacity, num_blobs=1 if kind == "db" else 2)]
    opening += [op("CreateBlobsQueueDB", "q", "db")] * (kind == "db")
    ws.run(net(*opening, op("CreateReader", "db" if kind == "db" else "q", "reader", **arguments)))
    step = net(op("Read", "reader", "x label"), SCALE[0])
    step.external_output.extend(["y", "label"])
    return ws.queue("q"), step


@pytest.mark.parametrize("source", ["net", "many fields", "ragged", "torch", "buckets", "mix"])
def test_a_batch_of_a_file_costs_few_functions(tmp_path, device, source):
    if source == "torch" and (device != "cpu" or not pytest.importorskip("torch")):
        pytest.skip("on a GPU, PyTorch's own import of each tensor counts")
    step = reading(write(tmp_path / "db", 2000), *SCALE, outputs="y label", batch_size=2)
    sources = {
        "net": (step, {"feeds": {"scale": np.float32(2)}}),
        "many fields": ({f"f{i}": np.arange(2000) for i in range(12)}, {"batch_size": 2, "last_batch": "pad"}),
        "ragged": ({"t": [np.arange(i % 3) for i in range(2000)], "s": ["a"] * 2000}, {"batch_size": 2}),
        "buckets": ({"t": [np.arange(1 + i % 3) for i in range(4000)]}, {"max_tokens": 6, "pad": {"t": 0}}),
        "mix": (bf.mix([{"x": np.arange(1000)}] * 2, [1, 3]), {"batch_size": 2}),
        "torch": (step, {"feeds": {"scale": np.float32(2)}, "output": "torch"}),
    }
    batches = iter(bf.stream(sources[source][0], device, **sources[source][1]))
    list(itertools.islice(batches, 100))
    assert functions_entered(batches, 800) <= 10


def built_net(tmp_path, count):
    bf.write_db({"image": np.arange(count, dtype=np.uint16), "label": np.arange(count)}, tmp_path / "a.lmdb")
    built = bf.Net()
    image, label = built.read(tmp_path / "a.lmdb", {"image": np.uint16, "label": np.int64}, batch_size=2)
    return built, built.Cast(image, to=np.float32) * 2, label


def test_outputs_that_are_only_renamed_cost_few_functions(tmp_path, device):
    built, doubled, label = built_net(tmp_path, 2000)
    built.output(x=doubled, y=label)
    batches = iter(bf.stream(built, device))
    *_, batch = itertools.islice(batches, 100)
    assert {name: host_copy(value).tolist() for name, value in batch.items()} == {"x": [396, 398], "y": [198, 199]}
    assert functions_entered(batches, 800) <= 10


def test_a_value_under_several_names_is_several_arrays(tmp_path):
    built, doubled, label = built_net(tmp_path, 20)
    built.output(label, y=label, x=doubled, z=doubled)
    for batch in bf.stream(built):
        assert batch["z"].tolist() == batch["x"].tolist() == (2 * batch["y"]).tolist() == (2 * batch["label"]).tolist()
        assert not any(itertools.starmap(np.shares_memory, itertools.combinations(batch.values(), 2)))


def test_a_copy_keeps_the_value_that_its_source_had_then(tmp_path):
    ops = op("Copy", "label", "before"), op("Add", "label label", "label")
    batches = list(bf.stream(reading(write(tmp_path / "db", 20), *ops, outputs="before", batch_size=2)))
    assert np.concatenate([batch["before"] for batch in batches]).tolist() == list(range(20))


@pytest.mark.parametrize("kind, per_entry", [("db", 1), ("db", 3), ("db", 8), ("db", 100), ("blobs", 1)])
def test_a_batch_of_a_queue_costs_few_functions(device, kind, per_entry):
    with bf.Workspace(device) as ws:
        queue, step = on_a_queue(ws, kind, batch_size=8)
        for i in range(8000 // per_entry):
            blobs = [record(i) if per_entry == 1 else [record(i)] * per_entry]
            queue.put(*(blobs if kind == "db" else (np.zeros(3, np.uint8), np.int32(i))))
        batches = iter(bf.stream(step, workspace=ws))
        list(itertools.islice(batches, 100))
        assert functions_entered(batches, 800) <= 10


def as_lists(batch):
    values = {name: host_copy(value) for name, value in batch.items()}
    return {
        name: v.tolist() if isinstance(v, np.ndarray) else [row.tolist() for row in v] for name, v in values.items()
    }


@pytest.mark.parametrize("batch_size, last_batch", [(0, "partial"), (3, "partial"), (4, "pad")])
def test_batches_are_the_interpreters(device, batch_size, last_batch):
    data = {"i": np.arange(70), "t": [np.arange(i % 3 + 1) for i in range(70)], "s": [f"é{i}" for i in range(70)]}
    keywords = {"batch_size": batch_size, "last_batch": last_batch, "shuffle": True, "epochs": 2}
    keywords["fields"] = [*data, "_index", "_source"]
    plain = bf.stream(data, workspace=bf.Workspace(device, optimize=False), **keywords)
    assert list(map(as_lists, bf.stream(data, device, **keywords))) == list(map(as_lists, plain))


def test_a_feed_takes_effect_at_the_next_batch(tmp_path, device):
    step = reading(write(tmp_path / "db", 300), *SCALE, outputs="x y", batch_size=2)
    stream, scale = bf.stream(step, device, feeds={"scale": np.float32(1)}), 1
    for i, batch in enumerate(stream):
        np.testing.assert_array_equal(host_copy(batch["y"]), host_copy(batch["x"]).astype(np.float32) * scale)
        if i % 20 == 9 or 50 < i < 60:
            stream.workspace.feed("scale", np.float32(scale := i))


@given(st.lists(st.sampled_from(["next", "next", "next", "run", "state", "other"]), max_size=40))
def test_a_files_other_consumers_and_states_see_the_delivered_position(actions):
    with bf.Workspace() as ws:
        stream, seen = bf.stream({"label": np.arange(200)}, workspace=ws, batch_size=2), []
        step = net(op("Read", "reader", "label"))
        step.external_output.append("label")
        loops = {"next": iter(stream), "other": iter(bf.stream(step, workspace=ws))}
        for action in actions:
            if action == "state":
                ws.reader("reader").load_state_dict(stream.state_dict()["readers"]["reader"])
            else:
                batch = ws.run(step, fetch=["label"]) if action == "run" else next(loops[action])
                seen += batch["label"].tolist()
                batch["label"][:] = -1
        assert seen + labels(loops["next"]) == list(range(200))


@given(
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=30),
    batch_size=st.integers(1, 5),
    actions=st.lists(st.sampled_from(["next", "next", "next", "run", "other", "get"]), max_size=40),
)
def test_a_queues_other_consumers_get_what_a_stream_has_not_delivered(sizes, batch_size, actions):
    with bf.Workspace() as ws:
        queue, step = on_a_queue(ws, batch_size=batch_size)
        numbers, read, got = itertools.count(), [], []
        for size in sizes:
            queue.put(record(next(numbers)) if size == 1 else [record(next(numbers)) for _ in range(size)])
        queue.close()
        number_of = {record(i): i for i in range(sum(sizes))}
        loops = {name: iter(bf.stream(step, workspace=ws, fields=["label", "_index"])) for name in ("next", "other")}
        for action in [*actions, *["next"] * sum(sizes)]:
            with contextlib.suppress(bf.EndOfData, StopIteration):
                if action == "get":
                    (blob,) = queue.get()
                    got += map(number_of.get, [blob] if isinstance(blob, bytes) else blob)
                    continue
                batch = ws.run(step, fetch=["label"]) if action == "run" else next(loops[action])
                indices = list(range(len(read), len(read) + len(batch["label"])))
                assert action == "run" or batch["_index"].tolist() == indices
                read += batch["label"].tolist()
        assert read == sorted(read) and sorted(read + got) == list(range(sum(sizes)))


def test_a_bad_record_in_a_queue_comes_after_the_good_batches_before_it():
    with bf.Workspace() as ws:
        queue, step = on_a_queue(ws, batch_size=2)
        for i in range(60):
            queue.put(b"\xff" if i == 41 else record(i))
        queue.close()
        batches, seen = iter(bf.stream(step, workspace=ws)), []
        with pytest.raises(bf.DataError, match="record 41"):
            seen.extend(batches)
        assert labels(seen) == list(range(40)) and labels(batches) == [40, *range(42, 60)]


@pytest.mark.parametrize("source", ["file", "queue"])
def test_threads_that_share_a_loop_get_each_batch_once(source):
    with bf.Workspace() as ws:
        if source == "file":
            batches = iter(bf.stream({"label": np.arange(6000)}, workspace=ws, batch_size=2))
        else:
            queue, step = on_a_queue(ws, capacity=50, batch_size=2)
            queue.fill(map(record, range(6000)))
            batches = iter(bf.stream(step, workspace=ws))
        seen, interval = [], sys.getswitchinterval()
        threads = [threading.Thread(target=lambda: seen.extend(labels(batches))) for _ in range(3)]
        sys.setswitchinterval(1e-5)
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            sys.setswitchinterval(interval)
        assert sorted(seen) == list(range(6000))
