import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blobflow as bf
from support.databases import declare, drain, labels, pixels, reading, record, write
from support.interrupts import once_blocked
from support.nets import net, op

STEP = net(op("Read", "reader", "x label"), op("Cast", "x", "y", to="float"), outputs="y label")


def opened(device=None, capacity=100, num_blobs=1, db=None, var="", **reader):
    ws = bf.Workspace(device)
    ws.run(
        net(
            op("CreateBlobsQueue", "", "queue", capacity=capacity, num_blobs=num_blobs),
            op("CreateBlobsQueueDB", "queue", "db", **(db or {})),
            op("CreateReader", "db", "reader", **reader),
            var=var,
        )
    )
    return ws, ws.queue("queue")


@given(
    sizes=st.lists(st.none() | st.integers(0, 9), max_size=25),
    capacity=st.integers(1, 5),
    batch_size=st.integers(1, 12),
    producers=st.integers(1, 3),
    shuffle=st.booleans(),
)
def test_every_record_arrives_once(device, sizes, capacity, batch_size, producers, shuffle):
    """A size of None is a record put as plain bytes."""
    ids = iter(range(1000))
    entries = [record(next(ids)) if size is None else [record(next(ids)) for _ in range(size)] for size in sizes]
    ws, queue = opened(device, capacity, batch_size=batch_size, shuffle=shuffle, buffer_size=8)

    def produce():
        with ThreadPoolExecutor(producers) as pool:
            list(pool.map(queue.put, entries))
        queue.close()

    with ws:
        threading.Thread(target=produce).start()
        batches = drain(ws, STEP, "y", "label")
    got = labels(batches)
    assert (sorted(got) if shuffle or producers > 1 else got) == list(range(next(ids)))
    assert all(len(batch["label"]) == batch_size for batch in batches[:-1])
    assert all(np.array_equal(batch["y"], [pixels(i) for i in batch["label"]]) for batch in batches)


def test_a_full_batch_does_not_wait_for_a_further_record():
    ws, queue = opened(batch_size=2)
    queue.put(record(0))
    queue.put([record(1), record(2), record(3)])
    assert [ws.run(STEP, fetch=["label"])["label"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]


def test_a_timeout_loses_nothing_of_any_reader_in_the_net(tmp_path):
    ws, queue = opened(batch_size=3, db={"timeout_secs": 0.02})
    step = reading(write(tmp_path / "db", 4), fields="pixels ids", batch_size=2)
    for operator in step.op:
        for names in (operator.input, operator.output):
            names[:] = [f"file {name}" if name in ("db", "reader") else name for name in names]
    step.op.extend(STEP.op)
    for i in range(3):
        with pytest.raises(bf.Timeout, match='0.02 s waiting for an entry in queue "queue"'):
            ws.run(step)
        queue.put(record(i))
    ws.run(step)
    assert ws.fetch("label").tolist() == [0, 1, 2] and ws.fetch("ids").tolist() == [0, 1]


def test_a_bad_record_is_named_by_its_key_and_takes_no_other_with_it():
    ws, queue = opened(batch_size=3, num_blobs=2, db={"key_blob_index": 1, "value_blob_index": 0})
    queue.put([record(0), b"\xff", record(1)], [b"a", b"b", b"c"])
    queue.put(np.zeros(3, np.uint8), b"d")
    queue.put(record(2), b"e")
    queue.close()
    with pytest.raises(bf.DataError, match='queue "queue" at key b: .*not a TensorProtos'):
        ws.run(STEP)
    with pytest.raises(bf.DataError, match=r"is uint8 \(3,\), but must hold byte strings"):
        ws.run(STEP)
    assert labels(drain(ws, STEP, "label")) == [0, 1, 2]


def test_a_wrong_output_count_on_an_undeclared_queue_uses_nothing_up():
    ws, queue = opened(batch_size=1)
    queue.put(record(7))
    with pytest.raises(bf.NetError, match="it has 1 output, but the records have 2 fields"):
        ws.run(net(op("Read", "reader", "x")))
    assert ws.run(STEP, fetch=["label"])["label"].tolist() == [7]


@pytest.mark.parametrize(
    "options, expected",
    [({"last_batch": "drop"}, [[0, 1]]), ({"last_batch": "pad"}, [[0, 1], [2, 2]]), ({"batch_size": 0}, [0, 1, 2])],
)
def test_last_batches(options, expected):
    ws, queue = opened(**{"batch_size": 2} | options)
    queue.put([record(i) for i in range(3)])
    queue.close()
    stream = bf.stream(STEP, workspace=ws)
    assert [batch["label"].tolist() for batch in stream] == expected
    for ask in (len, iter, type(stream).state_dict):
        with pytest.raises(bf.Error, match="no length|no state|second epoch"):
            ask(stream)


def test_a_queue_reader_says_what_it_lacks():
    reader = opened()[0].reader("reader")
    for ask, lack in ((reader.__len__, "length"), (reader.state_dict, "state"), (reader.reset, "second epoch")):
        with pytest.raises(bf.Error, match=f"has no {lack}"):
            ask()
    with pytest.raises(bf.NetError, match="a queue has no second epoch"):
        opened(epochs=2)


def test_the_reading_net_may_hold_the_declaration():
    ws, queue = opened()
    step = net(*STEP.op, var=declare('name: "x" dtype: UINT8 dims: [-1]', 'name: "label" dtype: INT32'))
    assert str(bf.infer(step)["y"]) == "float32 (N, ?) ragged"
    queue.put([record(0, (2,)), record(1, (5,))])
    queue.close()
    assert [sample.shape for sample in ws.run(step, fetch=["y"])["y"]] == [(2,), (5,)]


def test_a_reader_batches_a_queues_arrays(device):
    var = declare("dtype: FLOAT dims: [2]", "dtype: STRING", "dtype: INT64 lod_level: 1")
    with bf.Workspace(device) as ws:
        ws.run(
            net(
                op("CreateBlobsQueue", "", "q", capacity=9, num_blobs=3),
                op("CreateReader", "q", "reader", batch_size=2),
                var=var,
            )
        )
        reused = np.zeros(2, np.float32)
        for i in range(3):
            reused[:] = i
            ws.queue("q").put(reused if i != 1 else np.zeros(2), b"%d\0" % i, np.arange(i + 1))
        step = net(op("Read", "reader", "a b c"))
        with pytest.raises(bf.DataError, match="at record 1: .* has dtype float64, not float32"):
            ws.run(step)
        ws.run(step)
        assert ws.fetch("a").tolist() == [[0, 0], [2, 2]] and ws.fetch("b").tolist() == [b"0\0", b"2\0"]
        assert ws.fetch("c").tolist() == [0, 0, 1, 2] and ws.lod("c") == [[0, 1, 4]]


def queue_in(ws, **arguments):
    ws.run(net(op("CreateBlobsQueue", "", "q", **arguments)))
    return ws.queue("q")


def test_enqueued_blobs_keep_their_values_and_a_closed_queue_takes_no_more(device):
    with bf.Workspace(device) as ws:
        queue = queue_in(ws, capacity=5)
        ws.feed("x", [1.5, 2.5])
        ws.run(net(op("EnqueueBlobs", "q x", "x")))
        ws.run(net(op("EnqueueBlobs", "q x", "elsewhere"), op("CloseBlobsQueue", "q"), op("CloseBlobsQueue", "q")))
        for write_more in (lambda: queue.put(b"late"), lambda: ws.run(net(op("EnqueueBlobs", "q x", "x")))):
            with pytest.raises(bf.Closed, match="takes no more"):
                write_more()
        assert ws.run(net(op("SafeEnqueueBlobs", "q x", "x refused")), fetch=["refused"])["refused"]
        assert queue.get()[0].tolist() == ws.fetch("x").tolist() == [1.5, 2.5]
        assert ws.run(net(op("DequeueBlobs", "q", "y"), op("Relu", "y", "y")), fetch=["y"])["y"].tolist() == [1.5, 2.5]
        for take in (queue.get, lambda: ws.run(net(op("DequeueBlobs", "q", "y")))):
            with pytest.raises(bf.EndOfData, match="closed and empty"):
                take()
        ws.run(net(op("SafeDequeueBlobs", "q", "y ended")))
        assert ws.fetch("ended") and ws.fetch("y").tolist() == [1.5, 2.5]


def test_entries_of_different_widths_are_not_joined_or_lost():
    with bf.Workspace() as ws:
        queue = queue_in(ws, capacity=2)
        queue.put(np.zeros((1, 2)))
        queue.put(np.zeros((1, 3)))
        with pytest.raises(bf.DataError, match="cannot be joined"):
            ws.run(net(op("SafeDequeueBlobs", "q", "y ended", num_records=2)))
        assert [queue.get()[0].shape for _ in range(2)] == [(1, 2), (1, 3)]


@pytest.mark.parametrize(
    "ops, cause",
    [
        ([op("CreateBlobsQueue", "", "r", capacity=0)], "capacity must be at least 1"),
        (
            [op("CreateBlobsQueueDB", "q", "db", value_blob_index=1)],
            "value_blob_index is 1, but the queue has num_blobs 1",
        ),
        ([op("CreateBlobsQueueDB", "q", "db", timeout_secs=1)], "is given as i, but takes f"),
        ([op("DequeueBlobs", "q", "a b")], "it has 2 blobs, but the queue has num_blobs 1"),
        ([op("Read", "q", "a")], "reader is a QUEUE, but must be a READER or DB"),
    ],
)
def test_mistakes(ops, cause):
    with pytest.raises(bf.NetError, match=cause):
        bf.infer(net(op("CreateBlobsQueue", "", "q"), *ops))


def test_put_and_get_time_out():
    queue = queue_in(bf.Workspace())
    with pytest.raises(bf.Timeout):
        queue.get(timeout=0)
    queue.put(b"first")
    with pytest.raises(bf.Timeout, match="room"):
        queue.put(b"second", timeout=0.01)
    assert queue.get() == (b"first",)


def test_ctrl_c_ends_every_wait_and_loses_nothing():
    ws, queue = opened(capacity=1, batch_size=3)
    queue.put(record(0))
    for wait in (lambda: queue.put(record(9)), lambda: ws.run(STEP), queue.get):
        with pytest.raises(KeyboardInterrupt), once_blocked(_thread.interrupt_main):
            wait()
    queue.put([record(1), record(2)])
    assert ws.run(STEP, fetch=["label"])["label"].tolist() == [0, 1, 2]


def test_closing_the_workspace_wakes_readers_and_writers():
    ws, _ = opened()
    with pytest.raises((bf.Closed, bf.EndOfData)), once_blocked(ws.close):
        ws.run(STEP)
    ws, queue = opened(capacity=1)
    queue.put(b"fills it")
    with pytest.raises(bf.Closed), once_blocked(ws.close):
        queue.put(b"waits")
