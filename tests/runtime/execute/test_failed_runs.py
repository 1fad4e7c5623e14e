"""What a run leaves behind when it does not finish, or has company."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from support.databases import labels, pixels, reading, record, write
from support.interrupts import once_blocked
from support.nets import net, op


def with_queue(*entries, **arguments):
    ws = bf.Workspace()
    ws.run(net(op("CreateBlobsQueue", "", "q", capacity=9, **arguments), op("CreateCounter", "", "counter")))
    for entry in entries:
        ws.queue("q").put(entry)
    ws.feed("sum", 0)
    return ws


TAKE = op("DequeueBlobs", "q", "x", timeout_secs=0.01)
ADD = op("Add", "sum x", "sum")
COUNT = op("CountUp", "counter", "seen")


def test_threads_on_one_reader_each_get_their_own_batch(tmp_path, device):
    step = reading(write(tmp_path / "db", 400), batch_size=1)
    with bf.Workspace(device) as ws, ThreadPoolExecutor(4) as pool:
        batches = [ws.run(step, fetch=["x", "label"])]
        batches += pool.map(lambda _: ws.run(step, fetch=["x", "label"]), range(399))
    assert sorted(labels(batches)) == list(range(400))
    assert all(np.array_equal(batch["x"][0], pixels(batch["label"][0])) for batch in batches)


def test_a_bad_record_in_one_reader_does_not_use_up_the_others_batch(tmp_path):
    ws = with_queue(record(0), b"\xff", record(1))
    ws.run(net(op("CreateBlobsQueueDB", "q", "records")))
    step = reading(write(tmp_path / "db", 3), op("Read", "records", "y other"), batch_size=0)
    ws.run(step)
    with pytest.raises(bf.DataError):
        ws.run(step)
    assert ws.run(step, fetch=["label", "other"]) == {"label": 1, "other": 1}


def test_a_bad_value_leaves_the_batch_but_no_new_state_and_no_old_result():
    ws = with_queue(2, 0)
    step = net(
        TAKE,
        ADD,
        op("ConstantFill", "", "one", value=1),
        op("Add", "sum one", "sum"),
        op("Add", "x x", "twice"),
        op("Div", "one twice", "y"),
    )
    ws.run(step)
    with pytest.raises(bf.DataError, match="division by zero"):
        ws.run(step, fetch=["x", "y"])
    assert ws.fetch("x") == 0 and ws.fetch("sum") == 3 and "twice" not in ws


def test_a_reader_that_is_made_again_goes_on_with_its_queues_records():
    ws = with_queue([record(i) for i in range(10)])
    ws.queue("q").close()
    seen = []
    for size in (3, 2, 5):
        ws.run(net(op("CreateBlobsQueueDB", "q", "db"), op("CreateReader", "db", "reader", batch_size=size, shuffle=1)))
        seen += labels([ws.run(net(op("Read", "reader", "x label")), fetch=["label"])])
    assert sorted(seen) == list(range(10))


def test_a_net_does_not_replace_a_queue_that_holds_records():
    step = net(op("CreateBlobsQueue", "", "q"), TAKE)
    with pytest.raises(bf.NetError, match="would lose the records in it"):
        with_queue(1).run(step)
    with bf.Workspace() as ws:
        ws.run(step, 0)
        ws.queue("q").put(7)
        assert ws.run(step, fetch=["x"]) == {"x": 7}


def test_a_timeout_takes_back_a_count():
    ws = with_queue()
    with pytest.raises(bf.Timeout):
        ws.run(net(COUNT, TAKE))
    assert ws.run(net(COUNT), fetch=["seen"]) == {"seen": 0}


def test_what_was_passed_on_before_a_timeout_stays_counted():
    ws = with_queue(5)
    ws.run(net(op("CreateBlobsQueue", "", "out")))
    with pytest.raises(bf.Timeout):
        ws.run(net(TAKE, ADD, op("EnqueueBlobs", "out x", "x"), TAKE))
    assert ws.fetch("sum") == 5 and ws.queue("out").get() == (5,)


def test_each_round_of_a_loop_counts_once_whatever_ends_it():
    ws = with_queue(1, 2)
    ws.feed("more", True)
    loop = net(op("While", "more", "", loop_net=net(COUNT, TAKE, ADD)))
    with pytest.raises(bf.Timeout):
        ws.run(loop)
    ws.queue("q").put(4)
    ws.queue("q").close()
    with pytest.raises(bf.EndOfData):
        ws.run(loop)
    assert (ws.fetch("sum"), ws.fetch("seen")) == (7, 2)


def test_a_loop_sees_another_threads_write():
    ws = with_queue()
    ws.feed("more", True)
    threading.Timer(0.02, ws.feed, ["more", False]).start()
    ws.run(net(op("While", "more", "", loop_net=net(COUNT))))
    assert not ws.fetch("more")


def test_a_waiting_enqueue_does_not_undo_a_later_feed():
    with bf.Workspace() as ws:
        ws.run(net(op("CreateBlobsQueue", "", "q")))
        ws.feed("x", 1)
        ws.queue("q").put(0)
        with once_blocked(lambda: (ws.feed("x", 2), ws.queue("q").get())):
            ws.run(net(op("EnqueueBlobs", "q x", "x")))
        assert ws.fetch("x") == 2


@pytest.mark.parametrize(
    "step",
    [op("SafeDequeueBlobs", "q", "x ended"), op("If", "yes", "", then_net=net(TAKE))],
    ids=["status", "nested"],
)
def test_a_stream_ends_with_its_queue(step):
    ws = with_queue(0, 1, 2)
    ws.queue("q").close()
    assert [batch["x"] for batch in bf.stream(net(step, outputs="x"), workspace=ws, feeds={"yes": True})] == [0, 1, 2]


def test_consumers_finish_after_their_producers_data_has_ended(tmp_path):
    read = reading(write(tmp_path / "db", 30), op("EnqueueBlobs", "q label", "label"), batch_size=0)
    nets = [net(op("CreateBlobsQueue", "", "q", capacity=50), op("CreateCounter", "", "counter"), name="init"), read]
    nets.append(net(op("DequeueBlobs", "q", "got"), COUNT, name="take"))
    loops = [{"network": [name], "num_iter": 99} for name in ("test", "take")]
    plan = bf.PlanDef(
        network=nets, execution_step=[{"network": ["init"]}, {"substep": loops, "concurrent_substeps": True}]
    )
    with bf.Workspace() as ws:
        with pytest.raises(bf.EndOfData):
            ws.run(plan)
        assert ws.fetch("got") == ws.fetch("seen") == 29


def test_one_allowed_folder_is_not_taken_letter_by_letter(tmp_path):
    with bf.Workspace(root=tmp_path / "root", allow_write=str(tmp_path / "allowed")) as ws:
        ws.feed("../other/x", 1)
        with pytest.raises(bf.NetError, match="outside its root"):
            ws.run(net(op("Print", "../other/x", to_file=1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda: bf.load_net(None),
        lambda: bf.load_net("a\0"),
        lambda: bf.Workspace().run(net(), {"a": 1}),
        lambda: bf.Workspace().run("net.pbtxt"),
        lambda: bf.Workspace().feed("x", [1, 2, 3], lod=[[0, [1], 3]]),
        lambda: bf.Workspace(seed=-1),
        lambda: bf.infer(net(), [1]),
    ],
)
def test_wrong_arguments_are_blobflows_errors(call):
    with pytest.raises(bf.Error):
        call()
