"""Caffe2's side of the benchmarks, as a script for its own Python 3.9. It prints a number for each."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

if sys.argv[1:2] == ["net"]:  # its libraries read these as they are loaded
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1" if sys.argv[3] == "dag" else sys.argv[4]

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace


def median_seconds(work: Callable[[], object], seconds: float) -> float:
    work()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def queue(count: int, batch: int, capacity: int, seconds: float) -> float:
    """Returns the records/s from a Python thread through CreateBlobsQueueDB and TensorProtosDBInput."""
    pixels = np.random.default_rng(0).bytes(784 + count)
    records = []
    for i in range(count):
        record = caffe2_pb2.TensorProtos()
        record.protos.add(dims=[1, 28, 28], data_type=3, byte_data=pixels[i : i + 784])
        record.protos.add(data_type=2, int32_data=[i])
        records.append(record.SerializeToString())
    opening, put, read = core.Net("open"), core.Net("put"), core.Net("read")
    opening.CreateBlobsQueue([], "queue", capacity=capacity, num_blobs=1)
    opening.CreateBlobsQueueDB("queue", "reader", value_blob_index=0)
    put.EnqueueBlobs(["queue", "record"], "record")
    read.TensorProtosDBInput("reader", ["pixels", "label"], batch_size=batch)
    workspace.RunNetOnce(opening)
    workspace.FeedBlob("record", records[0])
    workspace.CreateNet(put)
    workspace.CreateNet(read)

    def produce() -> None:
        # Caffe2 holds a record back until the next has come, so the producer never stops.
        feed, run = workspace.C.feed_blob, workspace.C.run_net
        while True:
            for record in records:
                feed("record", record)
                run("put", 1, False)

    def one_pass() -> None:
        labels = []
        for _ in range(count // batch):
            workspace.C.run_net("read", 1, False)
            workspace.FetchBlob("pixels")
            labels.append(workspace.FetchBlob("label"))
        if not np.array_equal(np.concatenate(labels), np.arange(count)):
            raise SystemExit("the records did not arrive once each, in order")

    threading.Thread(target=produce, daemon=True).start()
    return count / median_seconds(one_pass, seconds)


def net(path: str, way: str, threads: int, seconds: float) -> float:
    """Returns the milliseconds of a run, without feed or fetch. `way` is a scheduler or a convolution engine."""
    case = dict(np.load(path))
    model = caffe2_pb2.NetDef.FromString(case["net"].tobytes())
    model.name, model.type, model.num_workers = "timed", "dag" if way == "dag" else "simple", threads
    workspace.GlobalInit(["caffe2", f"--caffe2_omp_num_threads={os.environ['OMP_NUM_THREADS']}"])
    model.device_option.CopyFrom(core.DeviceOption(caffe2_pb2.CPU))
    for op in model.op:
        op.device_option.CopyFrom(model.device_option)
        op.engine = way if op.type == "Conv" and way in ("EIGEN", "NNPACK") else ""
    for key, value in case.items():
        if key.startswith("in/"):
            workspace.FeedBlob(key[3:], value)
    for op in model.op:
        if op.type == "AtomicIter":
            workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], op.input[:1]))
    workspace.CreateNet(model)
    workspace.RunNet(model.name, int(case["runs"]))
    for key, want in case.items():
        if key.startswith("out/") and not np.allclose(workspace.FetchBlob(key[4:]), want, case["rtol"], case["atol"]):
            raise SystemExit(f"it gave a wrong {key[4:]}")
    return 1000 * median_seconds(partial(workspace.C.run_net, model.name, 1, False), seconds)


def operator(path: str, seconds: str) -> object:
    """Returns the CPU seconds of one run of the net at `path`, or the reason why it could not run."""
    case = dict(np.load(path))
    model = caffe2_pb2.NetDef.FromString(case["net"].tobytes())
    model.name = "timed"
    workspace.ResetWorkspace()
    for key in (key for key in case if key.startswith("in/")):
        workspace.FeedBlob(key[3:], case[key])
    if model.op[0].type == "CreateDB":  # running CreateDB at every run would rewind the database
        workspace.RunOperatorOnce(model.op.pop(0))
    try:
        workspace.C.create_net(model.SerializeToString(), True)
        workspace.C.run_net("timed", 1, False)
    except RuntimeError:
        return "lacking"
    for key, want in ((key, want) for key, want in case.items() if key.startswith("out/")):
        if not np.allclose(workspace.FetchBlob(key[4:]), want, 1e-3, 1e-3 * np.abs(want).max()):
            return "wrong"
    start, calls = time.process_time(), 0
    while not calls or time.process_time() - start < float(seconds):
        for _ in range(1 + calls // 4):  # reading the clock takes longer than a small net
            workspace.C.run_net("timed", 1, False)
            calls += 1
    return (time.process_time() - start) / calls


if __name__ == "__main__":
    if sys.argv[1] == "operators":
        for line in sys.stdin:
            print(operator(sys.argv[2], line), flush=True)
    elif sys.argv[1] == "net":
        print(net(sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5])), flush=True)
    else:
        print(queue(*map(int, sys.argv[2:5]), float(sys.argv[5])), flush=True)  # type: ignore[call-arg]
    os._exit(0)  # its prefetching thread would hang the exit
