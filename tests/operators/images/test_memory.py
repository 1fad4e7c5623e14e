"""Decoding takes memory that is bounded in bytes, and allocates none in the steady state."""

import gc
import itertools
import tracemalloc
import types

import numpy as np
import pytest
import simplejpeg

import blobflow as bf
from blobflow.operators.images import encoded as encoded_files
from blobflow.operators.images.gpu import decoder_choice
from blobflow.operators.images.gpu.lanes import capped_chunks
from blobflow.readers.loader import prefetch
from blobflow.readers.loader.collate import Limits
from blobflow.runtime.devices import get_device
from support.images import encoded, folder, picture
from support.nets import host
from support.nvjpeg import ARCH_MISMATCH

CARD = 8 << 30


def photos(path, count, height, width):
    """Files of one size that differ in length, so that the host's share is not all or none of them."""
    data = encoded(picture(0, height, width), quality=30)
    return folder(path, count, changed={i: data + bytes(i) for i in range(count)})


def distinct(path, count):
    """Files that differ in size and content."""
    rng, whole = np.random.default_rng(0), picture(0, 200, 200)
    corners = rng.integers(0, 100, (count, 2)).tolist()
    files = [simplejpeg.encode_jpeg(whole[top:, left:].copy(), colorsubsampling="420") for top, left in corners]
    for i, data in enumerate(files):
        (path / f"{i:04}.jpg").write_bytes(data)
    return path


@pytest.fixture
def no_kernels(driver, monkeypatch):
    """A machine of 16 cores, whose GPU's kernels do nothing."""
    monkeypatch.setattr(decoder_choice, "default_threads", lambda processes: 16)
    driver.kernels.update(dict.fromkeys(["warp_uint8_float32", "gather"], lambda *arguments: None))


@pytest.mark.parametrize(
    "sizes, most, multiple, counts",
    [
        ([3] * 10, 12, 1, [4, 4, 2]),
        ([3] * 10, 12, 3, [3, 3, 4]),
        ([99, 1, 1, 5, 1], 10, 3, [1, 2, 2]),
        ([], 10, 1, []),
    ],
)
def test_runs_are_capped(sizes, most, multiple, counts):
    assert [run.stop - run.start for run in capped_chunks(np.array(sizes, np.int64), most, multiple)] == counts


@pytest.mark.parametrize("keeps_buffers", [True, False])
def test_files_that_do_not_repeat_allocate_nothing(driver, nvjpeg, no_kernels, tmp_path, keeps_buffers):
    nvjpeg.keeps_buffers = keeps_buffers
    with bf.stream(distinct(tmp_path, 640), "gpu", image="train", size=16, batch_size=32, prefetch=0) as stream:
        batches = iter(stream)
        assert sum(1 for _ in itertools.islice(batches, 6)) == 6
        allocations, calls, waits = driver.allocations.copy(), nvjpeg.calls.copy(), driver.waits
        assert sum(1 for _ in batches) == 14
        assert driver.allocations == allocations
        calls = nvjpeg.calls - calls
        assert calls["DecodeBatched"] == 14 and not calls["DecodeBatchedPreAllocate"]
        assert driver.waits - waits <= 8 * 14  # two for each run, and one for the batch


@pytest.mark.parametrize("has_hardware", [True, False])
@pytest.mark.parametrize("cache", [0, "gpu", "cpu"])
def test_large_photos_stay_within_the_budget(driver, nvjpeg, no_kernels, tmp_path, has_hardware, cache):
    """4000 x 3000 photos at batch 256 on a card of 8 GB, with each side a twentieth and the card a 400th."""
    driver.memory_bytes, nvjpeg.pads = CARD // 400, False
    nvjpeg.statuses = {} if has_hardware else {"CreateExV2": ARCH_MISMATCH}
    options = {"image": "train", "size": 11, "batch_size": 256, "threads": 4, "cache": cache}
    with bf.stream(photos(tmp_path, 256, 150, 200), "gpu", **options, **{"cache_mb": 1} if cache else {}) as stream:
        for _ in range(2):
            assert [batch["image"].shape for batch in stream] == [(256, 3, 11, 11)]
    budget, batches = driver.memory_bytes // 32, 4 * 256 * 3 * 11 * 11 * 4
    cached = 2 << 20 if cache else 0  # on its way to the host too, with the block that the pool keeps
    unscaled = 32 << 10  # the labels, and the padding of nvJPEG's buffers
    assert bool(nvjpeg.batches) == has_hardware
    assert driver.peak["pinned"] <= budget and driver.peak["device"] <= budget + batches + cached + unscaled


def test_closing_a_stream_frees_the_decoders(driver, nvjpeg, no_kernels, tmp_path):
    for _ in range(2):
        with bf.stream(photos(tmp_path / str(_), 16, 60, 80), "gpu", image="train", size=8, prefetch=0) as stream:
            assert sum(len(batch["image"]) for batch in stream) == 16 and nvjpeg.objects
        del stream
        assert not nvjpeg.objects and not +driver.bytes


def test_a_rank_on_gpu_1_decodes_there_and_leaves_a_capture_alone(driver, nvjpeg, no_kernels, tmp_path):
    stream = bf.stream(photos(tmp_path, 16, 60, 80), "gpu:1", image="train", size=8, batch_size=4)
    with stream, driver.global_capture(types.SimpleNamespace(ptr=7)):
        assert sum(1 for _ in stream) == 4
    assert nvjpeg.batches and driver.contexts == {1} and not driver.violations


@pytest.mark.parametrize("memory, most_under_way", [(1 << 30, 5), (32 << 20, 3), (8 << 20, 1)])
@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_read_ahead_follows_the_decoded_size(simulated, monkeypatch, tmp_path, where, memory, most_under_way):
    """A batch is 20 KB of files, and 1.4 MB of pixels."""
    simulated.memory_bytes, asked, next_job = memory, [], prefetch.Prefetcher._next_job
    monkeypatch.setattr(prefetch, "free_bytes", lambda: memory)
    monkeypatch.setattr(prefetch.Collator, "limits", staticmethod(lambda device: Limits(1 << 20, memory // 32)))
    monkeypatch.setattr(prefetch.Prefetcher, "_next_job", lambda *given: asked.append(1) or next_job(*given))
    with bf.stream(photos(tmp_path, 16, 300, 400), where, image="decode", batch_size=4, threads=4) as stream:
        ahead = [len(asked) - taken for taken, _ in enumerate(stream)]
    assert ahead == [most_under_way] * 4


@pytest.mark.parametrize("cache", [0, 1])
def test_the_cpu_holds_only_the_photos_that_its_threads_work_on(tmp_path, cache):
    options = {"image": "eval", "size": 8, "batch_size": 64, "threads": 2, "prefetch": 0}
    options |= {"cache": 1, "cache_mb": 1} if cache else {}
    next(iter(bf.stream(photos(tmp_path / "warm", 1, 9, 9), **options)))
    stream = bf.stream(photos(tmp_path / "large", 64, 450, 600), **options)
    tracemalloc.start()
    try:
        assert [len(batch["image"]) for batch in stream] == [64]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 450 * 600 * 3


@pytest.mark.parametrize("cache", ["cpu", "gpu"])
def test_a_bad_file_costs_the_cache_no_room(device, monkeypatch, tmp_path, cache):
    good = encoded(picture(0, 200, 200))
    files = dict.fromkeys(range(8), good) | {5: good.replace(b"\xff\xdb", b"\xff\xfe")}
    options = {"image": "train", "size": 8, "batch_size": 4, "on_error": "skip", "prefetch": 0}
    decoded, start = [], encoded_files.Encoded.__init__
    monkeypatch.setattr(
        encoded_files.Encoded, "__init__", lambda e, files, *more: decoded.extend(files) or start(e, files, *more)
    )
    with bf.stream(folder(tmp_path, 8, changed=files), device, cache=cache, cache_mb=1, **options) as stream:
        for _ in range(2):
            decoded.clear()
            assert [label for batch in stream for label in host(batch["label"]).flat] == [0, 1, 2, 3, 4, 6, 7]
    assert good not in decoded


@pytest.mark.gpu
def test_a_real_gpu_allocates_nothing_for_files_that_do_not_repeat(tmp_path):
    import cupy

    with bf.stream(distinct(tmp_path, 2560), "gpu", image="train", size=16, batch_size=128, prefetch=0) as stream:
        held = [(cupy.get_default_memory_pool().total_bytes(), cupy.cuda.runtime.memGetInfo()[0]) for _ in stream]
    assert len(set(held[6:])) == 1


@pytest.mark.gpu
def test_large_photos_on_a_real_gpu_stay_within_the_budget_of_a_small_card(monkeypatch, tmp_path):
    import cupy

    gpu, pinned = get_device("gpu:0"), []
    gc.collect()
    gpu.release_memory()
    allocate = gpu.pinned
    monkeypatch.setattr(gpu, "memory_bytes", CARD)
    monkeypatch.setattr(gpu, "pinned", lambda size: pinned.append(size) or allocate(size))
    before = cupy.cuda.runtime.memGetInfo()[0]
    with bf.stream(photos(tmp_path, 256, 3000, 4000), "gpu", image="train", batch_size=256, prefetch=0) as stream:
        taken = [before - cupy.cuda.runtime.memGetInfo()[0] for _ in stream]
    # One batch, the budget, and as much again for what the driver loads and keeps for the hardware.
    assert max(taken) <= 256 * 3 * 224 * 224 * 4 + 2 * (CARD // 32) and sum(pinned) <= CARD // 32
