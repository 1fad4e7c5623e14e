"""blobflow shares a process with PyTorch and CuPy, and leaves their device, stream and graph capture alone."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime import devices
from blobflow.runtime.devices import get_device
from support import stubbed
from support.nets import net, op

DATA = {"x": np.arange(600, dtype=np.float32).reshape(200, 3), "label": np.arange(200, dtype=np.int32)}


def on_new_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def labels_of(batches, device):
    return [label for batch in batches for label in get_device(device).download(batch["label"]).tolist()]


def use_gpu_1(**options):
    """Streams, runs a net and hands arrays over, and then drops everything on threads that have never used a GPU."""
    batches = list(bf.stream(DATA, "gpu:1", batch_size=8, threads=2, **options))
    assert labels_of(batches, "gpu:1") == list(range(200))
    batches[0]["x"].__dlpack__(stream=77)
    with bf.Workspace("gpu:1") as ws:
        ws.feed("x", DATA["x"] - 1)
        assert ws.run(net(op("Relu", "x", "y")), fetch=["y"])["y"].min() == 0
    loops = [iter(bf.stream(DATA, "gpu:1", batch_size=8, **options))]
    next(loops[0])
    on_new_thread(batches.clear)
    on_new_thread(loops.clear)


@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch": 0}, {"cache": 1}, {"map": lambda sample, rng: sample}],
    ids=lambda keywords: "".join(keywords),
)
@pytest.mark.parametrize("chosen", [None, 1])
def test_a_rank_on_gpu_1_creates_no_context_on_gpu_0(driver, chosen, options):
    if chosen:
        driver.set_device(chosen)
    use_gpu_1(**options)
    assert driver.contexts == {1}
    assert (driver.thread.bound, driver.thread.capture_mode) == (chosen, stubbed.GLOBAL)


def test_a_thread_on_another_gpu_stays_there(driver):
    driver.set_device(0)
    use_gpu_1()
    assert driver.thread.bound == driver.get_device() == 0


def test_one_thread_can_use_both_gpus(driver):
    for name in ("gpu:1", "gpu:0", "gpu:1"):
        batches = list(bf.stream(DATA, name, batch_size=100, prefetch=0))
        assert devices.device_of(batches[0]["x"]).name == name and labels_of(batches, name) == list(range(200))
        assert driver.thread.bound in (None, 0)


def test_the_garbage_collector_creates_no_context(driver):
    gpu = get_device("gpu:1")
    cycle = [gpu.record(gpu.copy_stream), gpu.pinned(99)]
    cycle.append(cycle)
    del cycle
    on_new_thread(gc.collect)
    assert driver.contexts == {1} and driver.bytes["pinned"] == 0


@pytest.mark.gpu
def test_a_rank_on_a_real_gpu_1_creates_no_context_on_gpu_0():
    if devices.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    script = """
import numpy as np, blobflow as bf
from cuda.bindings import driver
with bf.stream({"x": np.ones((999, 9), np.float32)}, "gpu:1", batch_size=9) as stream:
    for batch in stream:
        batch["x"].__dlpack__()
del batch
print(driver.cuDevicePrimaryCtxGetState(0)[2], int(driver.cuCtxGetCurrent()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "0"]


def test_reader_threads_leave_a_capture_intact(driver):
    driver.set_device(0)
    with driver.global_capture():
        assert labels_on_host(bf.stream(DATA, "gpu", batch_size=2, prefetch=4, threads=2)) == list(range(200))
    assert driver.allocations["pinned"] and driver.allocations["device"] and not driver.violations
    assert driver.thread.capture_mode == stubbed.GLOBAL


def labels_on_host(stream):
    """Without a download, which the capturing thread itself may not make."""
    with stream:
        return [label for batch in stream for label in batch["label"].host.tolist()]


def test_reading_on_a_users_thread_leaves_a_capture_and_the_threads_mode_intact(driver):
    seen = []

    def read():
        seen.append(labels_on_host(bf.stream(DATA, "gpu", batch_size=8, prefetch=0)))
        seen.append(driver.thread.capture_mode)

    with driver.global_capture():
        on_new_thread(read)
    assert seen == [list(range(200)), stubbed.GLOBAL] and not driver.violations


def test_a_batch_dropped_during_a_capture_on_its_stream_is_freed_afterwards(driver):
    with stubbed.Stream() as side:
        stream = bf.stream(DATA, "gpu", batch_size=200, prefetch=0)
        (batch,) = stream
    with driver.global_capture(side):
        del batch
    assert not driver.violations and driver.pool.used_bytes() >= DATA["x"].nbytes
    stream.close()
    assert driver.bytes["device"] == 0


@pytest.mark.gpu
def test_pytorch_captures_a_graph_while_readers_allocate():
    torch = pytest.importorskip("torch")
    capturing, read_during_capture = threading.Event(), threading.Event()

    def growing(sample, rng):  # later batches need larger blocks, on the host and on the GPU
        label = int(sample["label"])
        if label >= 1 and threading.current_thread().name == "blobflow-reader":
            capturing.wait(60)
            if label == 6:
                read_during_capture.set()
        return {"x": np.full(1000 << label, label, np.float32)}

    x, graph = torch.zeros(9, device="cuda"), torch.cuda.CUDAGraph()
    with bf.stream({"label": np.arange(8)}, "gpu", batch_size=1, map=growing, threads=1, prefetch=8) as stream:
        loop = iter(stream)
        next(loop)
        with torch.cuda.graph(graph):
            capturing.set()
            assert read_during_capture.wait(60)
            x += 1
        assert len(list(loop)) == 7
    graph.replay()
    assert x.tolist() == [1] * 9


@pytest.fixture(params=["stubbed", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "stubbed":
        request.getfixturevalue("driver")
    cupy = get_device("gpu:0").xp
    yield cupy
    cupy.cuda.Stream.null.use()


def test_a_stream_chosen_with_use_is_kept(cupy):
    mine, gpu = cupy.cuda.Stream(non_blocking=True).use(), get_device("gpu:0")
    for batch in bf.stream(DATA, "gpu", batch_size=50, prefetch=0):
        assert cupy.cuda.get_current_stream() is mine and mine.ptr in gpu.loan_of(batch["x"]).borrowers
    with bf.Workspace("gpu") as ws:
        ws.feed("x", DATA["x"])
        ws.run(net(op("Relu", "x", "y")), fetch=["y"])
    assert cupy.cuda.get_current_stream() is mine


def test_a_with_block_inside_an_operator_comes_back_to_the_compute_stream(cupy):
    gpu = get_device("gpu:0")
    with gpu.computing():
        with cupy.cuda.Stream():
            pass
        assert cupy.cuda.get_current_stream().ptr == gpu.compute_stream


@pytest.mark.parametrize(
    ("count", "launched"), [(0, []), (2, []), (3, [3]), (64, [64]), (66, [64]), (131, [64, 64, 3])]
)
def test_copies_are_launched_in_groups(driver, count, launched):
    gpu = get_device("gpu:0")
    with gpu.computing():
        pairs = [(gpu.xp.zeros(5, np.int64), gpu.xp.full(5, i + 1)) for i in range(count)]
        gpu.copy_all(pairs)
    assert [gpu.download(target).tolist() for target, _ in pairs] == [[i + 1] * 5 for i in range(count)]
    assert [grid[1] for _, grid in driver.launches] == launched
