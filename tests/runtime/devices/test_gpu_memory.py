"""Pinned and GPU memory is bounded while a stream runs, and goes back to the driver afterwards."""

import gc
import time

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.devices import get_device
from blobflow.runtime.memory.buffer_pool import BufferPool
from support import consumers
from support.databases import reading, write
from support.nets import net, op

MB = 1 << 20
BYTE = np.dtype(np.uint8)
DATA = {"x": np.arange(40_000, dtype=np.float32).reshape(200, 200)}


def soon(condition):
    """A reader's threads let go a moment after they are told to."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def pinned_pool(driver):
    return BufferPool(get_device("gpu:0").pinned, 80, max_idle_bytes=16 * MB)


def test_mixed_sizes_keep_idle_pinned_memory_within_the_limit(driver, pinned_pool):
    for size in np.random.default_rng(0).integers(MB, 12 * MB, 300).tolist():
        pinned_pool.take((size,), BYTE)
    assert driver.peak["pinned"] <= (16 + 13) * MB


def test_equal_sizes_above_the_limit_are_allocated_once(driver, pinned_pool):
    for _ in range(200):
        transfers = [pinned_pool.take((size,), BYTE) for size in (40 * MB, 20 * MB, 999) * 3]
        transfers.clear()
    assert driver.allocations["pinned"] == 9


def test_one_large_block_does_not_stay(driver, pinned_pool):
    pinned_pool.take((MB,), BYTE)
    pinned_pool.take((99 * MB,), BYTE)
    for _ in range(600):
        pinned_pool.take((MB,), BYTE)
    assert driver.bytes["pinned"] < 2 * MB and driver.allocations["pinned"] == 2


def test_a_stream_of_mixed_sizes_stays_within_its_budget(driver):
    driver.memory_bytes = 128 * MB  # a budget of 4 MB
    sizes = np.random.default_rng(0).integers(MB // 8, MB, 100)
    samples = [{"x": np.zeros(size, np.uint8)} for size in sizes]
    assert sum(1 for _ in bf.stream(samples, "gpu", batch_size=1, prefetch=0)) == 100
    assert driver.peak["pinned"] <= (4 + 4) * MB  # the ring holds three transfers, and a fourth is being filled


def test_a_stream_of_equal_sizes_stops_allocating(driver):
    driver.memory_bytes = MB  # a budget that one transfer exceeds
    with bf.stream(DATA, "gpu", batch_size=50, prefetch=0, epochs=9) as stream:
        counts = [driver.allocations.copy() for _ in stream]
    assert counts[8] == counts[-1]


def softmax_of_records(folder):
    scaled = op("Cast", "x", "y", to="float"), op("Softmax", "y", "y")
    return reading(write(folder / "db", 200), *scaled, outputs="y label")


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize("kind", ["arrays", "cached", "net"])
def test_a_stream_gives_its_memory_back(driver, no_collector, tmp_path, kind, closed):
    cupy = get_device("gpu:0").xp
    cupy.empty(MB, np.uint8)  # the user's own, idle in the same pool
    source = softmax_of_records(tmp_path) if kind == "net" else DATA
    stream = bf.stream(source, "gpu", batch_size=4, prefetch=8, cache=int(kind == "cached"))
    loop = iter(stream)
    for _ in range(9):
        next(loop)
    assert driver.bytes["device"] > MB and driver.bytes["pinned"]
    if closed:
        stream.close()
    else:
        del stream, loop
    assert soon(lambda: (driver.bytes["device"], driver.bytes["pinned"]) == (MB, 0)), driver.bytes


def test_a_batch_that_outlives_its_stream_stays_valid_and_is_then_given_back(driver, no_collector):
    with bf.stream(DATA, "gpu", batch_size=4, prefetch=0) as stream:
        kept = list(stream)[7]["x"]
    assert DATA["x"][:4].nbytes <= driver.bytes["device"] < 2 * DATA["x"][:4].nbytes
    assert np.array_equal(kept.get(), DATA["x"][28:32])
    del kept
    assert driver.bytes["device"] == 0


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize("device", ["gpu", None], ids=["workspace on the GPU", "net on the GPU"])
def test_a_workspace_gives_its_memory_back(driver, no_collector, device, closed):
    ws, step = bf.Workspace(device), net(op("Softmax", "x", "y"))
    step.device_option.device_type = 1
    ws.feed("x", DATA["x"])
    ws.run(step, 3)
    assert driver.bytes["device"]
    if closed:
        ws.close()
    else:
        del ws
    assert driver.bytes["device"] == 0


def test_a_dropped_model_gives_its_memory_back(driver, no_collector, tmp_path):
    consumers.small_model(tmp_path)
    model = bf.load(tmp_path, "gpu")
    for _ in range(3):
        model.run({"x": np.ones((5, 96), np.float32)})
    assert driver.bytes["device"] and model.params
    del model
    assert driver.bytes["device"] == 0


def test_short_lived_operators_and_cpu_workspaces_leave_the_pool_alone(driver, no_collector):
    def step():
        bf.ops.Relu(device="gpu")(DATA["x"])
        bf.Workspace().close()
        return driver.allocations["device"]

    assert 0 < step() == step()


@pytest.mark.gpu
def test_a_real_gpu_gets_its_memory_back():
    gpu = get_device("gpu:0")
    pool = gpu.xp.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    before = pool.total_bytes()
    with bf.stream({"x": np.ones((64, MB), np.uint8)}, "gpu", batch_size=8) as stream:
        kept = next(iter(stream))["x"]
        assert pool.total_bytes() > before
    assert kept.get().all()
    del kept
    assert soon(lambda: pool.total_bytes() <= before)
