"""`bf.connect` and `ws.listen`: entries, back-pressure, several producers, and the end of the data."""

import contextlib
import gc
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blobflow as bf
from blobflow.network import calls, client, producers
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support.command import ENVIRONMENT
from support.network import PATIENCE, Proxy, described, drained, with_queue
from support.processes import in_new_process, started


@pytest.fixture
def ws():
    with with_queue() as ws:
        yield ws


@pytest.fixture
def pipelined(monkeypatch):
    monkeypatch.setattr(client, "LOCKSTEP_ENTRIES", 0)


def test_an_entry_arrives_as_from_a_thread(ws, address):
    numbers = np.arange(-6, 6).reshape(3, 4)
    dtypes = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8", ">f4"]
    blobs = [b"", b"a\0\0", "é", bytearray(b"x"), [b"a\0", b"", b"ccc"], (b"",), ["a", "é"], [[b"a"], [b"bc"]], [], 7]
    blobs += [True, -(1 << 63), np.array(2.5), numbers[::2, ::-1]]
    blobs += [numbers.T, numbers[:0], np.float32(1.5), np.array(b"one", object), np.ones(1 << 19, np.int32)]
    blobs += [bf.LoDTensor(numbers, [[0, 2], [0, 1, 3]]), bf.LoDTensor(np.array([b"a", b"b"], object), [[0, 2]])]
    remote, local = bf.connect(ws.listen(address).address).queue("q"), ws.queue("q")
    for blob in [*blobs, *map(numbers.astype, dtypes)]:
        remote.put(blob)
        local.put(blob)
        assert described(*local.get(0)) == described(*local.get(0))


def test_only_the_connections_to_a_server_get_a_wider_send_buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        ours, other, *servers = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(4))
        for name, sender, server in zip(("ours", "other"), (ours, other), servers, strict=True):
            server.bind(name), server.listen(), sender.connect(name)
        usual = ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        calls._widen_send_buffers(b"ours")
        widened, kept = (each.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) for each in (ours, other))
        assert widened > kept == usual


def test_put_copies_and_a_bad_entry_loses_nothing(ws, address, pipelined):
    ws.listen(address, producers=1)
    array, records = np.zeros(3), [b"a"]
    with bf.connect(address).queue("q") as queue:
        queue.put(array)
        array += 1
        for blobs, cause in [
            ((1, 2), "1 blob .* not 2"),
            ((np.ones(2, complex),), "complex"),
            ((bytes(64 << 20),), "limit of a message is 64 MiB"),
            (([b""] * 270_000,), "limit of 1 MiB"),
            ((bf.TensorList.of([array]),), "TensorList"),
        ]:
            with pytest.raises(bf.DataError, match=cause):
                queue.put(*blobs)
        queue.put(records)
        records[0] = b"changed"
    with pytest.raises(bf.Closed):
        queue.put(b"late")
    blobs, end = drained(ws.queue("q"))
    assert [blob.tolist() for blob in blobs] == [[0, 0, 0], [b"a"]] and isinstance(end, bf.EndOfData)


@pytest.mark.parametrize("lockstep", [0, 1000])
def test_a_full_queue_holds_the_producer_back(address, monkeypatch, lockstep):
    monkeypatch.setattr(client, "LOCKSTEP_ENTRIES", lockstep)
    with with_queue(capacity=3) as ws:
        with bf.connect(ws.listen(address, producers=1).address).queue("q") as queue:
            for i in range(3):
                queue.put(i)
            with pytest.raises(bf.Timeout, match="room in"):
                queue.put(-1, timeout=0.15)
            assert ws.queue("q").get(PATIENCE) == (0,)
            queue.put(3, timeout=PATIENCE)
        blobs, end = drained(ws.queue("q"))  # closing did not wait for room
    assert blobs == [1, 2, 3] and isinstance(end, bf.EndOfData)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_lists_of_records_are_batched_once_each(address, pipelined, seed, streams):
    rng, width = random.Random(seed), 5 if seed else 2500  # large entries are parsed where they arrive
    net = bf.Net()
    db = net.CreateBlobsQueueDB(net.CreateBlobsQueue(capacity=40, name="q"))
    reader = net.CreateReader(db, batch_size=(size := rng.choice([3, 8, 50])), on_error="skip")
    net.output(*net.Read(reader, outputs=["x", "id"]))
    records = [encode(np.full(width, i, np.float32), np.array(i, np.int32)) for i in range(2000)]
    records[1234] = b"damaged"

    def produce():
        with bf.connect(address).queue("q") as queue:
            while records:
                count = rng.choice([1, 8, 8, 16, 77])
                queue.put(records[0] if count == 1 and seed == 2 else records[:count])
                del records[:count]

    def fetched():
        with pytest.raises(bf.EndOfData):
            while True:
                yield ws.run(net, fetch=["x", "id"])

    with bf.Workspace() as ws, ThreadPoolExecutor(1) as pool:
        ws.run(net, iterations=0)
        ws.listen(address, producers=1)
        producer = pool.submit(produce)
        batches = list(bf.stream(net, workspace=ws) if streams else fetched())
        producer.result()
    ids, x = (np.concatenate([batch[name] for batch in batches]) for name in ("id", "x"))
    assert ids.tolist() == [i for i in range(2000) if i != 1234] and (x == ids[:, None]).all()
    assert max(len(batch["id"]) for batch in batches) == size


def test_a_reader_on_the_queue_gets_lists_of_bytes_as_a_field(address):
    net = bf.Net()
    net.output(net.Read(net.CreateReader(net.CreateBlobsQueue(capacity=9, name="q"), batch_size=2), outputs=["words"]))
    with bf.Workspace() as ws:
        ws.run(net, iterations=0)
        with bf.connect(ws.listen(address, producers=1).address) as connection:
            for i in range(3):
                connection.queue("q").put([b"a", b"%d" % i])
        batches = [batch["words"].tolist() for batch in bf.stream(net, workspace=ws)]
    assert batches == [[[b"a", b"0"], [b"a", b"1"]], [[b"a", b"2"]]]


def is_open(queue):
    with pytest.raises(bf.Error) as raised:
        queue.get(0.25)
    return raised.type is bf.Timeout


def test_the_data_ends_when_the_last_producer_closes(ws, address, monkeypatch):
    monkeypatch.setattr(producers, "START_UP_SECONDS", 0)
    ws.listen(address)
    first, second = bf.connect(address).queue("q"), bf.connect(address).queue("q")
    first.close()
    assert is_open(ws.queue("q"))
    second.put(b"last")
    second.close()
    blobs, end = drained(ws.queue("q"))
    assert blobs == [b"last"] and isinstance(end, bf.EndOfData)
    with pytest.raises(bf.Closed, match="is closed"):
        bf.connect(address).queue("q")


@pytest.mark.parametrize("expected", [2, None])
def test_a_late_producer_is_waited_for(ws, address, monkeypatch, expected):
    monkeypatch.setattr(producers, "START_UP_SECONDS", 0 if expected else PATIENCE)
    ws.listen(address, producers=expected)
    bf.connect(address).queue("q").close()
    assert is_open(ws.queue("q"))
    with bf.connect(address).queue("q") as queue:
        queue.put(b"late")
    monkeypatch.setattr(producers, "START_UP_SECONDS", 0)
    blobs, end = drained(ws.queue("q"))
    assert blobs == [b"late"] and isinstance(end, bf.EndOfData)


def test_an_exception_reaches_the_consumer_and_the_other_producers(ws, address, pipelined):
    other = bf.connect(ws.listen(address).address).queue("q")
    with pytest.raises(ValueError), bf.connect(address).queue("q") as queue:
        queue.put(b"good")
        raise ValueError("no file \udcff")
    blobs, end = drained(ws.queue("q"))
    assert blobs == [b"good"] and isinstance(end, bf.DataError) and "failed: ValueError: no file" in str(end)
    with pytest.raises(bf.Closed, match="(?s)ValueError: no file.*confirmed 0 of this producer's 1"), other:
        other.put(b"lost, and said to be")


@pytest.mark.parametrize("closer", ["workspace", "coordinator", "successor", "peer", "nobody"])
def test_a_producer_that_does_not_close_needs_a_coordinator(ws, address, monkeypatch, pipelined, closer):
    monkeypatch.setattr(producers, "START_UP_SECONDS", 0)
    is_sound = closer not in ("peer", "nobody")
    ws.listen(address, reconnect_timeout=PATIENCE if is_sound else 0.1)
    early = bf.connect(address).queue("q") if closer in ("coordinator", "peer") else None
    bf.connect(address).queue("q").put(b"first")
    if closer == "workspace":
        ws.queue("q").close()
    elif closer != "nobody":
        with early or bf.connect(address).queue("q") as queue:
            if closer != "coordinator":
                queue.put(b"second")
    blobs, end = drained(ws.queue("q"))
    assert blobs[0] == b"first" and len(blobs) == 1 + (closer in ("successor", "peer"))
    assert isinstance(end, bf.EndOfData) if is_sound else "ended without closing it" in str(end)


@pytest.mark.parametrize("what", ["listener", "workspace"])
def test_producers_learn_that_the_server_has_stopped(address, what):
    with with_queue(capacity=1) as ws, ThreadPoolExecutor(1) as pool:
        listener, local = ws.listen(address), ws.queue("q")
        idle, blocked = (bf.connect(address, timeout=None).queue("q") for _ in range(2))
        blocked.put(b"first")
        waiting = pool.submit(blocked.put, b"second")
        (listener if what == "listener" else ws).close()
        assert isinstance(waiting.exception(PATIENCE), bf.Closed)
        with pytest.raises(bf.Closed):
            idle.put(b"late")
        blocked.close()
        if what == "listener":
            blobs, end = drained(local)
            assert blobs == [b"first"] and isinstance(end, bf.Closed) and "before the producers" in str(end)


def test_connect_waits_for_the_server_and_queue_for_the_net(address):
    with pytest.raises(bf.Timeout, match="(?s)waiting for a server at unix:.*No such file.*--listen"):
        bf.connect(address, timeout=0)
    net = bf.Net()
    net.CreateBlobsQueue(name="records")
    with bf.Workspace() as ws, ThreadPoolExecutor(1) as pool:
        early = pool.submit(lambda: bf.connect(address, PATIENCE).queue("records").put(b"early"))
        time.sleep(0.15)
        ws.listen(address)
        with pytest.raises(bf.Timeout, match="no net has made"):
            bf.connect(address, timeout=0).queue("records")
        ws.run(net)
        early.result()
        assert ws.queue("records").get(0) == (b"early",)
        with pytest.raises(bf.NetError, match='did you mean "records"'):
            bf.connect(address).queue("record")
        with pytest.raises(bf.NetError, match="listening at .* already"):
            ws.listen(address + "2")


@pytest.mark.parametrize("seed", range(3))
def test_each_entry_arrives_once_though_connections_are_cut(address, monkeypatch, seed):
    monkeypatch.setattr(client, "LOCKSTEP_ENTRIES", 20)
    rng, count = random.Random(seed), 400

    def produce(number):
        with bf.connect(proxy.address, PATIENCE).queue("q") as queue:
            for i in range(count):
                queue.put(np.full(100, number * count + i))

    def budget(is_request):  # a cut reply leaves the producer in doubt about entries that have arrived
        return rng.randrange(60_000) if is_request else rng.randrange(150, 700)

    with with_queue(capacity=16) as ws, Proxy(address, budget) as proxy, ThreadPoolExecutor(2) as pool:
        ws.listen(address, producers=2, reconnect_timeout=PATIENCE)
        done = pool.map(produce, range(2))
        blobs, end = drained(ws.queue("q"))
        list(done)
    numbers = [int(blob[-1]) for blob in blobs]
    assert isinstance(end, bf.EndOfData) and proxy.cuts > 5
    assert sorted(numbers, key=lambda n: n // count) == list(range(2 * count))


def test_a_producer_does_not_resume_on_another_server(address):
    with with_queue() as first, with_queue() as second, Proxy(address, lambda _: 5000) as proxy:
        first.listen(address)
        second.listen(address + "2")
        queue = bf.connect(proxy.address).queue("q")
        proxy._target += "2"
        with pytest.raises(bf.Closed, match="has been replaced"):
            queue.put(bytes(9000))
        assert not second.queue("q").waiting


ENDLESS = """
import itertools, sys, blobflow as bf
with bf.connect(sys.argv[1], 60).queue("q") as queue:
    for i in itertools.count():
        queue.put([b"%s %d" % (sys.argv[2].encode(), i), bytes(3000)])
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))])
def test_a_producer_that_is_killed_is_an_error_after_its_records(address, seed):
    rng, seen = random.Random(seed), {b"0": [], b"1": []}
    victim, moment = rng.randrange(2), rng.choice([1, rng.randrange(1000), rng.randrange(1000, 4000)])

    def note(blob):
        name, number = blob[0].split()
        seen[name].append(int(number))

    with with_queue(capacity=rng.choice([8, 500])) as ws:
        ws.listen(address, reconnect_timeout=0.1)
        with started(ENDLESS, address, "0") as first, started(ENDLESS, address, "1") as second:
            while min(map(len, seen.values())) < moment:
                note(ws.queue("q").get(PATIENCE)[0])
            dead, alive = (second, first) if victim else (first, second)
            dead.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            blobs, end = drained(ws.queue("q"))
            assert "Closed" in alive.communicate(timeout=PATIENCE)[1]
    list(map(note, blobs))
    assert all(numbers == list(range(len(numbers))) for numbers in seen.values())
    count = len(seen[b"%d" % victim])
    assert isinstance(end, bf.DataError) and f"after {count:,} of its entries" in str(end)
    assert f"process {dead.pid} " in str(end) and "died" in str(end)


@pytest.mark.parametrize(
    "count, ending, cause",
    [(50, "os._exit(0)", "died"), (3000, "1 / 0", "ZeroDivisionError"), (3000, "", "without closing")],
)
def test_a_process_that_ends_without_closing_delivers_its_entries(ws, address, count, ending, cause):
    ws.listen(address, reconnect_timeout=0.1)
    script = f"import os, blobflow as bf\nq = bf.connect({address!r}).queue('q')\nfor i in range({count}): q.put(i)"
    with started(f"{script}\n{ending}"):
        blobs, end = drained(ws.queue("q"))
    assert blobs == list(range(count)) and isinstance(end, bf.DataError) and cause in str(end)


FORKING = """
import multiprocessing, sys, blobflow as bf
from support.network import drained, with_queue

def produce(number):
    try:
        inherited.put(-1)
    except bf.Unsupported:
        queue = bf.connect(sys.argv[1]).queue("q")
        for i in range(1500):
            queue.put(1500 * number + i)

ws = with_queue(capacity=9999)
inherited = bf.connect(ws.listen(sys.argv[1], reconnect_timeout=60).address).queue("q")
children = [multiprocessing.get_context("fork").Process(target=produce, args=[number]) for number in range(3)]
for child in children:
    child.start()
for child in children:
    child.join()
inherited.close()
blobs, end = drained(ws.queue("q"))
print(sorted(blobs) == list(range(4500)), type(end).__name__)
"""


def test_forked_children_of_the_server_produce(address):
    assert in_new_process(["-c", FORKING, address]) == "True EndOfData\n"


FORKED_AND_KILLED = """
import os, signal, sys, time, blobflow as bf
from blobflow.network import transport
bf.connect(sys.argv[1])
if not os.fork():
    queue = bf.connect(sys.argv[1]).queue("q")
    queue.put(b"first")
    transport._own_relay().process.kill()  # which is a broken connection
    queue.put(bytes(3 << 20))
    try:
        bf.connect(sys.argv[1]).queue("other")
    except bf.NetError as error:
        queue.put(str(error).encode())
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    sys.stdin.read()  # the orphan has the producer's sockets
"""


def test_a_forked_producer_reconnects_and_is_missed_when_killed(ws, address, monkeypatch):
    ws.listen(address, reconnect_timeout=PATIENCE)
    command = [sys.executable, "-c", FORKED_AND_KILLED, address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | ENVIRONMENT):
        queue = ws.queue("q")
        assert [queue.get(PATIENCE)[0] for _ in range(2)] == [b"first", bytes(3 << 20)]
        (group,) = ws._listener._service._groups.values()
        monkeypatch.setattr(group, "_patience", 0)
        (refusal,), end = drained(queue)
    assert b'no queue "other"' in refusal and isinstance(end, bf.DataError) and "after 3 of its entries" in str(end)


def test_a_connection_is_not_pickled(ws, address):
    with bf.connect(ws.listen(address).address) as connection:
        for handle in (connection, connection.queue("q")):
            with pytest.raises(bf.Unsupported, match="call bf.connect in each process"):
                pickle.dumps(handle)


def test_a_dropped_workspace_stops_its_server_and_threads(address):
    before = set(threading.enumerate())
    ws = with_queue()
    listener = ws.listen(address)
    bf.connect(address).queue("q").close()
    del ws
    gc.collect()
    assert listener.is_closed
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_missing_grpcio_names_the_extra(ws, address, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    for call in (ws.listen, bf.connect):
        with pytest.raises(bf.Error, match=r"blobflow\[grpc\]"):
            call(address)
