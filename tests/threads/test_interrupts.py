"""Ctrl-C at every place of a call, in turn. The call must have done everything or nothing."""

import itertools
import threading

import numpy as np
import pytest

import blobflow as bf
from support import consumers
from support.consumers import ON_FILES, ON_QUEUES, take_all
from support.databases import labels, reading, write
from support.interrupts import ROUNDS, interrupted_at
from support.nets import net, op

# A generator that is interrupted as it is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def at_every_place(call, after=lambda: None, handler=lambda: None):
    """Calls that get through have done their work, and the next may be longer. So it stops after several in a row."""
    through = 0
    for place in itertools.count():
        through = 0 if interrupted_at(place, call, handler) else through + 1
        after()
        if through == 4:
            assert place > 8
            return place


def on_another_thread(call):
    """This one could take again a lock that it has failed to release."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(60)
    return results[0]


@pytest.mark.parametrize("opened", ON_QUEUES)
def test_taking_from_a_queue(opened):
    way, count = opened(10_000, 0.0), itertools.count()

    def stock():
        while way.queue.waiting < 12:
            way.queue.put(way.entry([next(count)]))

    for _ in range(3):  # compiling is another test's matter
        stock(), way.take()
    at_every_place(way.take, after=lambda: (stock(), way.take(), stock()))
    way.queue.close()
    assert sorted(on_another_thread(lambda: take_all(way))) == list(range(next(count)))


@pytest.mark.parametrize("opened", ON_FILES)
def test_taking_from_a_file(opened, tmp_path):
    way = opened(write(tmp_path / "db.minidb", 3000))
    for _ in range(3):
        way.take()
    at_every_place(way.take, after=way.take)
    assert sorted(on_another_thread(lambda: take_all(way))) == list(range(3000))


@pytest.mark.parametrize("opened", [consumers.dequeue, consumers.queue_db])
def test_waiting_in_vain(opened):
    way = opened(1, 1e-4)

    def time_out():
        with pytest.raises(bf.Timeout):
            way.take()

    time_out()
    at_every_place(time_out)
    way.queue.fill(way.entry([i]) for i in range(7)).join(0)
    while len(way.labels()) < 7:
        with pytest.raises((bf.Timeout, bf.EndOfData)):
            take_all(way), way.take()
    assert way.labels() == list(range(7))


def test_a_first_run_which_compiles_and_starts_threads(tmp_path):
    path, more = write(tmp_path / "db", 6), op("Cast", "x", "y", to="float")
    step, before = reading(path, more, outputs="y label", batch_size=2), set(threading.enumerate())
    assert labels(bf.stream(step)) == list(range(6))
    for place in itertools.count(0, max(1, 1500 // ROUNDS)):
        with bf.stream(step) as stream:
            loop, batches = iter(stream), []
            interrupted = interrupted_at(place, lambda: batches.append(loop.__next__()))  # noqa: B023
            assert labels([*batches, *loop]) == list(range(6))
        if not interrupted:
            break
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_compiling_leaves_numba_free_for_other_threads():
    from blobflow.runtime.jit.decorators import jit

    def compiled_after(place):
        namespace = {"__name__": "interrupted", "UNCACHED": place}  # a module's numbers are part of the cache's key
        exec(compile("def plus_one(x): return x + 1", "<none>", "exec"), namespace)
        kernel = jit(namespace["plus_one"])
        interrupted_at(place, lambda: kernel(1))
        return on_another_thread(lambda: kernel(1))

    assert [compiled_after(place) for place in range(0, 150, 10)] == [2] * 15


def test_a_put_that_raises_has_put_nothing():
    way, done = consumers.get(10_000, 0.0), []

    def put():
        nonlocal done
        number = len(done)
        way.queue.put(np.array([number]))
        done += [number]

    def let_a_consumer_run():
        while way.queue.waiting:
            way.take()

    at_every_place(put, handler=let_a_consumer_run)
    way.queue.close()
    assert take_all(way) == done


def test_a_record_is_passed_on_or_given_back():
    with bf.Workspace() as ws:
        ws.run(net(*(op("CreateBlobsQueue", "", name, capacity=999) for name in ("from", "to"))))
        ws.queue("from").fill(range(999)).join()
        step = net(op("DequeueBlobs", "from", "x"), op("EnqueueBlobs", "to x", "x"))
        ws.run(step, 3)
        at_every_place(lambda: ws.run(step))
        with pytest.raises(bf.EndOfData):
            ws.run(step, 999)
        assert [ws.queue("to").get(0)[0] for _ in range(999)] == list(range(999)) and not ws.queue("to").waiting


def test_a_branch_does_not_keep_a_batch_from_going_back(tmp_path):
    branch = op("If", "yes", "", then_net=net(op("Add", "label label", "twice")))
    step = reading(write(tmp_path / "db", 999), branch, outputs="label twice", batch_size=1)
    loop = iter(bf.stream(step, feeds={"yes": True}))
    batches = [next(loop) for _ in range(3)]
    at_every_place(lambda: batches.append(loop.__next__()))
    batches += loop
    assert labels(batches) == list(range(999)) and all(batch["twice"] == 2 * batch["label"] for batch in batches)


def test_state_and_position_move_together(tmp_path):
    counting = op("Add", "a label", "a"), op("Sub", "b label", "b"), op("CountUp", "counter", "runs")
    step = reading(write(tmp_path / "db", 500), *counting, batch_size=0)
    with bf.Workspace() as ws:
        ws.run(net(op("CreateCounter", "", "counter")))
        ws.feed("a", np.int32(0)), ws.feed("b", np.int32(0))
        ws.run(step, 3)

        def check():
            taken = ws.reader("reader").state_dict()["batch"]
            assert ws.fetch("a") == -ws.fetch("b") == sum(range(taken)) and ws.fetch("runs") == taken - 1
            assert np.geterr()["divide"] == "warn"

        at_every_place(lambda: ws.run(step), after=check)


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_streams_state_is_that_after_its_last_batch(output):
    if output == "torch":
        pytest.importorskip("torch")
    stream = bf.stream({"label": np.arange(2000)}, batch_size=2, fields=["label", "_source"], output=output)
    loop, batches = iter(stream), []

    def check():
        batches.append(next(loop))
        assert [reader["batch"] for reader in stream.state_dict()["readers"].values()] == [len(batches)]

    check(), check(), check()
    at_every_place(lambda: batches.append(loop.__next__()), after=check)
    assert labels([*batches, *loop]) == list(range(2000))
