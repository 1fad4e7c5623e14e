"""S7's JPEGs, only decoded onto the GPU: by blobflow, which calls nvJPEG directly, and by nvImageCodec."""

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import on_host
from blobflow.tools.bench.gpu_access import cupy_cuda, require_gpu, wait_for_results
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    WrongResult,
    against,
    attempt,
    imported,
    isolated,
    rate,
    warm_rate,
)
from blobflow.tools.bench.loading.images.jpegs import IMAGES, s7_photos
from blobflow.tools.bench.photos import Photos, check_tint

# nvImageCodec's settings: the decoders that run at once, and the share of each batch that the hardware takes.
_CONTENDERS = ((2, 1.0), (4, 1.0), (3, 0.7))


def decoders(settings: Settings) -> Iterator[Figure]:
    require_gpu()
    (photos, batch), seconds = s7_photos(settings), settings.seconds
    yield (ours := attempt("S7", 'bf.stream, image="decode"', IMAGES, partial(isolated, _ours, photos, batch, seconds)))
    for count, share in _CONTENDERS:
        measure = partial(isolated, _nvimagecodec, photos, batch, count, share, seconds)
        yield (peer := attempt("S7", f"nvImageCodec ({count} decoders, {share:.0%} in hardware)", IMAGES, measure))
        yield against(ours, [peer], None, "  against it")


def _ours(photos: Photos, batch_size: int, seconds: float) -> float:
    with bf.stream(photos.path, "gpu", image="decode", batch_size=batch_size, shuffle=True) as stream:
        for batch in stream:
            check_tint(on_host(batch["image"][0]), int(on_host(batch["label"]).flat[0]))
        return warm_rate(lambda: ((batch["image"], batch["label"]) for batch in stream), seconds, wait_for_results)


def _nvimagecodec(photos: Photos, batch_size: int, count: int, hardware_share: float, seconds: float) -> float:
    """Times nvImageCodec on files already in memory, which favours it. Each epoch shuffles them into new batches."""
    nvimgcodec, cuda = imported("nvidia.nvimgcodec", "nvImageCodec"), cupy_cuda()
    backends = [nvimgcodec.Backend(nvimgcodec.BackendKind.HW_GPU_ONLY, load_hint=hardware_share)]
    if hardware_share < 1:
        backends.append(nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY))
    threads = max(1, default_threads() // count)
    codecs = [nvimgcodec.Decoder(device_id=0, max_num_cpu_threads=threads, backends=backends) for _ in range(count)]
    streams = [cuda.Stream(non_blocking=True) for _ in range(count)]
    files, rng = [(np.fromfile(path, np.uint8), label) for path, label in photos.files()], random.Random(0)

    def decode(decoder: Any, stream: Any, batches: Iterator[Any], check: bool) -> None:
        for batch in batches:
            images = decoder.decode([data for data, _ in batch], cuda_stream=stream.ptr)
            done = cuda.Event(block=True, disable_timing=True)  # a wait that leaves the core to the other decoders
            done.record(stream)
            done.synchronize()
            if any(image is None for image in images):
                raise WrongResult("nvImageCodec refused a file: it may have no hardware decoder")
            if check:
                check_tint(np.asarray(images[0].cpu()), batch[0][1])

    with ThreadPoolExecutor(count) as pool:

        def epoch(check: bool = False) -> int:
            rng.shuffle(files)
            batches = iter([files[first : first + batch_size] for first in range(0, len(files), batch_size)])
            list(pool.map(partial(decode, batches=batches, check=check), codecs, streams))
            return len(files)

        epoch(check=True)
        return rate(epoch, seconds)
