"""Many threads at once, with Ctrl-C, timeouts, failures and closing at random moments."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from support import consumers
from support.consumers import END, ON_FILES, ON_QUEUES
from support.databases import labels, record, write
from support.interrupts import ROUNDS, Storm
from support.nets import net, op

RECORDS = 60


class Broken(Exception):
    pass


@pytest.fixture
def rounds(request, record_property):
    """A seeded generator for each round, and the storm that rages meanwhile."""
    before = set(threading.enumerate())
    with Storm(random.Random(0)).raging() as storm:
        yield ((random.Random(f"{request.node.name} {number}"), storm) for number in range(ROUNDS))
    record_property("interrupts", storm.count)
    for thread in set(threading.enumerate()) - before:
        if thread.name != "blobflow-compute":
            thread._started.wait(60)  # an interrupted call may have left it about to start
            thread.join(60)
            assert not thread.is_alive(), thread


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("storms") / "db.minidb", RECORDS)
    for opened in ON_FILES:  # no interrupt should land in an import
        consumers.take_all(opened(path))
    consumers.take_all(consumers.filled(consumers.queue_db(9, 0.0), 1))
    return path


def consume(way, attempt=lambda call: call()):
    """Gives the error that ended it."""
    while True:
        try:
            attempt(way.take)
        except bf.Timeout:
            pass
        except (*END, bf.Closed, Broken) as error:
            return type(error)


def later(rng, action):
    time.sleep(rng.uniform(0, 0.02))
    action()


@pytest.mark.parametrize("opened", ON_QUEUES)
def test_every_record_that_a_queue_accepts_comes_once(opened, rounds, path):
    for rng, storm in rounds:
        way = opened(rng.choice([1, 2, 7]), rng.choice([0.0, 1e-4, 2e-3]))
        ending, patience = rng.choice(["all put", "closed", "failed"]), rng.choice([None, 1e-4])
        size = rng.choice([1, 4]) if way.entry is consumers.serialized else 1
        unsent, sent = iter([list(range(i, i + size)) for i in range(0, RECORDS, size)]), []

        def put(numbers, way=way, sent=sent, patience=patience):
            way.queue.put(way.entry(numbers), timeout=patience)
            sent += numbers

        def produce(attempt=lambda call: call() or True, unsent=unsent):
            for numbers in unsent:
                while True:
                    try:
                        if attempt(lambda: put(numbers)):  # noqa: B023
                            break
                    except bf.Timeout:
                        pass
                    except bf.Closed:
                        return

        def end(producers, way=way, ending=ending, rng=rng):
            if ending == "all put":
                for producer in producers:
                    producer.result()
            later(rng, lambda: way.queue.close(Broken() if ending == "failed" else None))

        with ThreadPoolExecutor(9) as pool:
            producers = [pool.submit(produce) for _ in range(rng.randint(1, 3))]
            takers = [pool.submit(consume, way) for _ in range(rng.randint(1, 3))]
            if rng.random() < 0.3:  # this thread, which gets the signals, is a producer too
                produce(storm.attempt)
            ender = pool.submit(end, producers)
            ends = {consume(way, storm.attempt), *(taker.result() for taker in takers)}
            for job in (ender, *producers):
                job.result()
        way.close()
        assert sorted(way.labels()) == sorted(sent) and (ending != "all put" or len(sent) == RECORDS)
        assert ends <= ({Broken} if ending == "failed" else set(END))


@pytest.mark.parametrize("opened", ON_FILES)
def test_threads_that_share_a_file_get_each_record_once(opened, rounds, path):
    for rng, storm in rounds:
        way = opened(path)
        with ThreadPoolExecutor(3) as pool:
            takers = [pool.submit(consume, way) for _ in range(rng.randint(0, 3))]
            assert {consume(way, storm.attempt), *(taker.result() for taker in takers)} <= set(END)
        way.close()
        assert sorted(way.labels()) == list(range(RECORDS))


@pytest.mark.parametrize(
    "opened", [*ON_FILES, *(way for way in ON_QUEUES if way not in (consumers.get, consumers.model))]
)
def test_closing_from_another_thread_wakes_all_and_never_passes_for_the_end(opened, rounds, path):
    for rng, storm in rounds:
        way = opened(path) if opened in ON_FILES else opened(RECORDS, 0.0)
        for number in range(rng.randrange(RECORDS) if way.queue else 0):
            way.queue.put(way.entry([number]))
        with ThreadPoolExecutor(4) as pool:
            takers = [pool.submit(consume, way) for _ in range(rng.randint(0, 3))]
            closer = pool.submit(later, rng, way.close)
            ends = {consume(way, storm.attempt), *(taker.result() for taker in takers)}
            closer.result()
        got = way.labels()
        assert len(set(got)) == len(got)
        assert bf.Closed in ends or len(got) == RECORDS
        assert ends == {bf.Closed} or not way.queue


def test_a_stream_resumes_exactly_after_ctrl_c_or_a_failing_map(rounds, path):
    for rng, storm in rounds:
        failing = {rng.randrange(RECORDS)}

        def fail_once(sample, _, failing=failing):
            if sample["field1"] in failing and is_open:  # noqa: B023
                raise Broken
            return {"label": sample["field1"]}

        batches, state, ended = [], None, False
        options = {"batch_size": rng.choice([1, 7]), "prefetch": rng.choice([0, 1, None]), "seed": rng.randrange(99)}
        while not ended:
            is_open = False
            with bf.stream(path, shuffle=True, map=fail_once, **options) as stream:
                stream.load_state_dict(state or stream.state_dict())
                loop, is_open = iter(stream), True
                try:
                    while storm.attempt(lambda: batches.append(loop.__next__())) or rng.random() < 0.8:  # noqa: B023
                        pass
                except Broken:
                    failing.clear()
                except StopIteration:
                    ended = True
            state = stream.state_dict()
        assert labels(batches) == [n for b in bf.stream(path, shuffle=True, **options) for n in b["field1"].tolist()]


def test_a_plan_that_is_interrupted_or_fails_goes_on_where_it_was(rounds, path):
    queues = [op("CreateBlobsQueue", "", name, capacity=size) for name, size in (("q", 2), ("out", RECORDS))]
    start = net(op("CreateDB", "", "db", db=path), op("CreateReader", "db", "reader", batch_size=0), *queues)
    nets = [
        net(op("Read", "reader", "x label"), op("EnqueueBlobs", "q label", "label"), name="produce"),
        net(op("DequeueBlobs", "q", "got", timeout_secs=0.02), op("EnqueueBlobs", "out got", "got"), name="consume"),
        net(op("Div", "one divisor", "quotient"), name="divide"),
    ]
    for rng, storm in rounds:
        names = ["produce"] * rng.randint(1, 3) + ["consume"] * rng.randint(1, 3) + ["divide"]
        loops = [{"network": [name], "num_iter": RECORDS + 1} for name in names]
        plan = bf.PlanDef(network=nets, execution_step=[{"substep": loops, "concurrent_substeps": True}])
        with bf.Workspace() as ws:
            ws.run(start)
            ws.feed("one", 1)
            for turn in range(999):
                ws.feed("divisor", int(turn > 5 or rng.random() < 0.7))
                with contextlib.suppress(bf.Timeout, bf.EndOfData, bf.DataError):
                    storm.attempt(lambda: ws.run(plan), calm=rng.uniform(0, 0.01) * turn)  # noqa: B023
                if ws.queue("out").waiting == RECORDS:
                    break
            assert sorted(ws.queue("out").get(0)[0] for _ in range(RECORDS)) == list(range(RECORDS))
            assert not ws.queue("q").waiting and ws.reader("reader").at_end


def test_threads_that_share_a_model_each_get_their_own_result(rounds, tmp_path):
    inputs = [np.random.default_rng(n).standard_normal((n, 96), np.float32) for n in (1, 2, 3, 200)]
    first = consumers.small_model(tmp_path)
    expected = [[first.run({"x": feed})["y"] for _ in range(3)][-1] for feed in inputs]
    for rng, storm in rounds:
        model = bf.load(tmp_path)

        def score(order, attempt=lambda call: call(), model=model):
            for n in order:
                results = []
                while not results:
                    attempt(lambda: results.append(model.run({"x": inputs[n]})))  # noqa: B023
                np.testing.assert_array_equal(results[0]["y"], expected[n])

        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(score, rng.choices(range(4), k=12)) for _ in range(3)]
            score(rng.choices(range(4), k=12), storm.attempt)
            for job in jobs:
                job.result()


def test_giving_records_back_does_not_wait_for_a_reader_that_waits_for_them():
    way = consumers.queue_db(9, 0.0)
    ws = way.close.__self__
    ws.run(net(op("CreateBlobsQueue", "", "other")))
    way.queue.put([record(i) for i in range(3)])
    both = net(*consumers.READ.op, op("DequeueBlobs", "other", "never", timeout_secs=0.3))
    with ThreadPoolExecutor(1) as pool:
        timing_out = pool.submit(ws.run, both)
        while way.queue.waiting and not timing_out.done():
            time.sleep(0.001)
        way.take()
    assert way.labels() == [0, 1, 2] and isinstance(timing_out.exception(), bf.Timeout)
