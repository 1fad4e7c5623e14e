"""Every way to take records, behind one face. Record i has the label i."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.importers import ImportedModel
from support.databases import record
from support.nets import host, net, op


@dataclasses.dataclass
class Way:
    """`take()` adds one result to `results`, with no step in between at which an interrupt could lose it."""

    take: Any
    results: list
    close: Any
    queue: Any = None
    entry: Any = None  # what to put for some labels

    def labels(self):
        columns = [result[0] if isinstance(result, tuple) else result["label"] for result in self.results]
        return [label for column in columns for label in np.ravel(host(column)).tolist()]


def _fetching(ws, step, entry=None):
    results = []
    take = lambda: results.append(ws.run(step, fetch=["label"]))  # noqa: E731
    return Way(take, results, ws.close, entry and ws.queue("q"), entry)


def _looping(stream, queue=None, entry=None):
    loop, results = iter(stream), []
    return Way(lambda: results.append(loop.__next__()), results, stream.close, queue, entry)


def _with_queue(capacity, *more, device=None):
    ws = bf.Workspace(device)
    ws.run(net(op("CreateBlobsQueue", "", "q", capacity=capacity), *more))
    return ws


def _array(labels):
    return np.array(labels[:1])


def serialized(labels):
    return [record(i) for i in labels] if len(labels) > 1 else record(labels[0])


def get(capacity, timeout):
    ws, results = _with_queue(capacity), []
    queue = ws.queue("q")
    return Way(lambda: results.append(queue.get(timeout or None)), results, ws.close, queue, _array)


def dequeue(capacity, timeout):
    return _fetching(_with_queue(capacity), net(op("DequeueBlobs", "q", "label", timeout_secs=timeout)), _array)


def _queue_db(capacity, timeout, **reader):
    db = op("CreateBlobsQueueDB", "q", "db", timeout_secs=timeout)
    return _with_queue(capacity, db, op("CreateReader", "db", "reader", batch_size=3, **reader))


READ = net(op("Read", "reader", "x label"), outputs="x label")


def queue_db(capacity, timeout):
    return _fetching(_queue_db(capacity, timeout), READ, serialized)


def stream_on_queue(capacity, timeout):
    ws = _queue_db(capacity, timeout, shuffle=1, buffer_size=5)
    return _looping(bf.stream(READ, workspace=ws), ws.queue("q"), serialized)


def queue_reader(capacity, timeout):
    ws = _with_queue(capacity, op("CreateReader", "q", "reader", batch_size=2))
    return _fetching(ws, net(op("Read", "reader", "label")), _array)


def regrouped(capacity, timeout):
    ws = _with_queue(
        capacity,
        op("CreateReader", "q", "single", batch_size=0),
        op("CreateShufflingReader", "single", "shuffled", buffer_size=3),
        op("CreateJoiningReader", "shuffled", "reader", batch_size=2),
    )
    return _fetching(ws, net(op("Read", "reader", "label")), _array)


def model(capacity, timeout):
    ops = op("CreateBlobsQueue", "", "q", capacity=capacity), op("DequeueBlobs", "q", "label", timeout_secs=timeout)
    built, results = bf.Model(ImportedModel(net(*ops), {}, {}, ["label"], Path())), []
    return Way(lambda: results.append(built.run({})), results, built.queue().close, built.queue(), _array)


def file_reader(path, device=None):
    ws = bf.Workspace(device)
    ws.run(net(op("CreateDB", "", "db", db=path), op("CreateReader", "db", "reader", batch_size=2, shuffle=1)))
    return _fetching(ws, READ)


def database(path, device=None):
    ws = bf.Workspace(device)
    ws.run(net(op("CreateDB", "", "db", db=path)))
    return _fetching(ws, net(op("Read", "db", "x label")))


def _labelled(sample, rng):
    return {"label": sample["field1"]}


def stream(path, device=None):
    return _looping(bf.stream(path, device, batch_size=2, shuffle=True, map=_labelled, threads=3, prefetch=3))


def stream_in_caller(path, device=None):
    return _looping(bf.stream(path, device, batch_size=2, map=_labelled, prefetch=0, cache=1))


ON_QUEUES = [get, dequeue, queue_db, stream_on_queue, queue_reader, regrouped, model]
ON_FILES = [file_reader, database, stream, stream_in_caller]
END = (bf.EndOfData, StopIteration)


def take_all(way):
    try:
        while True:
            way.take()
    except END:
        return way.labels()


def filled(way, count):
    way.queue.fill([way.entry([i]) for i in range(count)])
    return way


def small_model(folder):
    """y from x. With 200 rows it is large enough for the CPU's tuned kernels, and their helper threads."""
    builder = bf.Net("small")
    x = builder.input("x", ("N", 96))
    y = builder.Relu(builder.FC(x, builder.param("w", (128, 96)), builder.param("b", 128)), name="y")
    with bf.Workspace() as ws:
        ws.run(builder.init)
        bf.extract_model(builder, ws, x, y).save(folder)
    return bf.load(folder)
