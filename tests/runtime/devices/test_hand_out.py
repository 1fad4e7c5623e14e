"""A batch is the user's until they drop it: never stale when they read it, and never overwritten while they do."""

import gc

import numpy as np
import pytest

import blobflow as bf
from blobflow.readers.loader.collate import GpuCollator
from blobflow.runtime.devices import get_device
from blobflow.runtime.devices.gpu import Loan
from support.databases import pixels, reading, record, write
from support.nets import host, net, op
from support.simulated import DEFAULT_STREAM

COUNT, SHAPE = 40, (270_000,)  # large enough for pooled buffers
SIDE_STREAM = 7
WIDEN = op("Cast", "x", "x", to="float")
# Straight from the copy stream, or from the compute stream.
TAILS = {"staged": [WIDEN], "computed": [WIDEN, op("Cast", "x", "x", to="float16"), op("Cast", "x", "x", to="float")]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hand_out") / "db", [record(i, SHAPE) for i in range(COUNT)])


def wrong(copies):
    assert len(copies) == COUNT
    return sum(not np.array_equal(copy[0], pixels(i, SHAPE)) for i, copy in enumerate(copies))


def source(path, tail):
    return reading(path, *TAILS[tail], batch_size=1, prefetch=2, threads=1)


@pytest.mark.parametrize("tail", TAILS)
def test_kept_batches_and_their_views_stay_right(path, device, tail):
    with bf.stream(source(path, tail), device) as stream:
        views = [batch["x"][:1] for batch in stream]
        list(stream)
    assert wrong([host(view) for view in views]) == 0


def read_on_simulated_stream(gpu, path, tail, stream, at_once):
    """Like PyTorch: takes each batch by DLPack, queues a read of it, and drops it."""
    copies = []
    for batch in bf.stream(source(path, tail), "gpu"):
        memory = batch.pop("x").__dlpack__(stream=stream)
        gpu.enqueue(stream, lambda memory=memory.memory: copies.append(memory.copy()))
        del memory
        if at_once:
            gpu.drain(stream)
        else:  # the reader and the operators race ahead as far as their waits let them
            gpu.drain(gpu.copy_stream)
            gpu.drain(gpu.compute_stream)
    gpu.drain(stream)
    return copies


@pytest.mark.parametrize("at_once", [True, False], ids=["stale", "overwritten"])
@pytest.mark.parametrize("stream", [DEFAULT_STREAM, SIDE_STREAM])
@pytest.mark.parametrize("tail", TAILS)
def test_both_traps_on_the_simulated_gpu(path, simulated, tail, stream, at_once):
    assert wrong(read_on_simulated_stream(simulated, path, tail, stream, at_once)) == 0


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("guard, at_once", [("lend_to", True), ("__del__", False)])
def test_the_simulation_shows_each_trap_when_its_guard_is_gone(path, simulated, monkeypatch, tail, guard, at_once):
    monkeypatch.setattr(Loan, guard, lambda *_: None)
    assert wrong(read_on_simulated_stream(simulated, path, tail, SIDE_STREAM, at_once)) > 0


def test_pinned_buffers_wait_for_their_copies(path, simulated, monkeypatch):
    def late_reads():
        return wrong([host(batch["x"]) for batch in list(bf.stream(source(path, "staged"), "gpu"))])

    assert late_reads() == 0
    monkeypatch.setattr(GpuCollator, "_hold", lambda *_: None)
    assert late_reads() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["producer", "consumer"])
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("tail", TAILS)
def test_both_traps_with_pytorch(path, tail, side, slow):
    torch = pytest.importorskip("torch")
    gpu, copies = get_device("gpu:0"), []
    ours = [torch.cuda.ExternalStream(stream) for stream in (gpu.copy_stream, gpu.compute_stream)]
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
        for batch in bf.stream(source(path, tail), "gpu"):
            tensor = torch.from_dlpack(batch.pop("x"))
            for stream in ours if slow == "producer" else [torch.cuda.current_stream()]:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(5_000_000)
            copies.append(tensor.clone())
            del tensor
    torch.cuda.synchronize()
    assert wrong([copy.cpu().numpy() for copy in copies]) == 0


@pytest.mark.gpu
def test_gpu_memory_is_given_back_and_gpu_arrays_can_be_fed(path):
    torch = pytest.importorskip("torch")
    cupy = get_device("gpu:0").xp
    with bf.Workspace("gpu") as ws:
        for array in (torch.ones(99, device="cuda", requires_grad=True).detach(), cupy.ones((9, 11), "f").T):
            ws.feed("x", array)
            array *= 2
            assert ws.run(net(op("Relu", "x", "y")), fetch=["y"])["y"].sum() == 99
    del array
    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    with bf.stream(source(path, "staged"), "gpu") as stream:
        total = sum(float(batch["x"].sum(dtype="d")) for batch in stream)
    assert total == sum(int(pixels(i, SHAPE).sum()) for i in range(COUNT))
    del stream
    for thread in __import__("threading").enumerate():
        if thread.name.startswith("blobflow-reader"):
            thread.join(1)
    gc.collect()
    assert cupy.get_default_memory_pool().used_bytes() <= before


def test_changing_a_batch_reaches_nothing_else(tmp_path):
    ops = [
        op("Copy", "x", "same"),
        op("ConstantFill", "", "constant", shape=[2], value=1.0),
        op("Copy", "previous", "old"),
        op("Copy", "label", "previous"),
    ]
    pipeline = reading(write(tmp_path / "db", 3), *ops, batch_size=1, outputs="x same constant label old")
    for i, batch in enumerate(bf.stream(pipeline, feeds={"previous": np.array([-1], np.int32)})):
        batch["x"][:] = 0
        assert (
            np.array_equal(batch["same"][0], pixels(i))
            and batch["constant"].tolist() == [1, 1]
            and batch["old"] == i - 1
        )
        for array in batch.values():
            array[:] = 99
