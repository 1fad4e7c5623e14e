"""Reading S1's records unconverted from a cold page cache, beside the disk's sequential rate."""

import ctypes
import gc
import mmap
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.readers.io.mapping import mapped
from blobflow.readers.io.sigbus import libc
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.tools.bench.datasets import BATCH, Images
from blobflow.tools.bench.harness import Figure, Settings, Skip, WrongResult, against, best_of, isolated, trials_of
from blobflow.tools.bench.loading.databases.streaming import NET, SMALL, lmdb_loader

RATE = "MB/s"
_READ_BYTES = 4 << 20
_ROUNDS = 3


def cold(settings: Settings) -> Iterator[Figure]:
    """Yields rates as file size over epoch time, including the open. A slow epoch is timed only in part."""
    if not hasattr(os, "posix_fadvise"):
        raise Skip("it needs posix_fadvise")
    images, seconds = Images.in_lmdb(settings.folder, 500_000 * settings.scale, SMALL), 2 * settings.seconds
    size = _file(images).stat().st_size
    yield Figure("cold", f"the file, with {free_bytes() / 1e6:,.0f} MB of memory to be had", size / 1e6, "MB")
    buffered, direct, blocks, in_order, shuffled = isolated(_in_turn, images, seconds)
    disk = max(buffered, direct)
    yield Figure("cold", "the disk in order, 4 MB at a time: through the page cache", buffered, RATE)
    yield Figure("cold", "the disk in order, 4 MB at a time: O_DIRECT", direct or None, RATE)
    yield Figure("cold", "bf.stream in order", in_order, RATE)
    yield Figure("cold", 'bf.stream, shuffle="blocks"', blocks, RATE)
    yield Figure("cold", "  of the disk's better rate", 100 * blocks / disk, "%", "at least 70", blocks >= 0.7 * disk)
    ours = Figure("cold", "bf.stream, full shuffle", shuffled, RATE)
    peer = best_of(
        "cold", "DataLoader, full shuffle", RATE, trials_of(_data_loader, images, (2, 8), "workers", seconds)
    )
    yield from (ours, peer, against(ours, [peer], None))


def _file(images: Images) -> Path:
    return images.path / "data.mdb"


def resident_share(path: Path) -> float:
    with open(path, "rb") as file:
        data = mapped(file)
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    libc().mincore(ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(len(data)), ctypes.c_void_p(pages.ctypes.data))
    return float((pages & 1).mean())


def evict(path: Path) -> None:
    """Drops this one file from the page cache."""
    for _ in range(50):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if resident_share(path) < 0.001:
            return
        gc.collect()  # a page stays while it is mapped, and a closed stream's threads may still be ending
        time.sleep(0.1)
    raise Skip(f"{path} stays in memory; give a --folder that is on a disk")


def _in_turn(images: Images, seconds: float) -> list[float]:
    """Returns each contender's median rate. They take turns within each round, since a disk's rate drifts."""
    ways = [partial(_sequential, _file(images), flags) for flags in (0, os.O_DIRECT)]
    ways += [partial(_stream, images, shuffle, seconds) for shuffle in ("blocks", 0, 1)]
    with bf.stream(NET, db=images.path, shuffle="blocks") as stream:  # which also makes the index, and compiles
        images.check((batch["x"], batch["label"]) for batch in stream)
    del stream
    _stream(images, 1, 0)
    rounds = [[way() for way in ways] for _ in range(_ROUNDS)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def _sequential(path: Path, flags: int) -> float:
    """Returns the rate of reading the file sequentially, or 0 if the file system refuses the open `flags`."""
    evict(path)
    start, buffer = time.perf_counter(), mmap.mmap(-1, _READ_BYTES)  # page-aligned, as O_DIRECT requires
    try:
        descriptor = os.open(path, os.O_RDONLY | flags)
    except OSError:
        return 0
    with open(descriptor, "rb", buffering=0) as file:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while file.readinto(buffer) == len(buffer):
            pass
        return file.tell() / 1e6 / (time.perf_counter() - start)


def _stream(images: Images, shuffle: object, seconds: float) -> float:
    def labels() -> Iterator[Any]:
        with bf.stream(images.path, batch_size=BATCH, shuffle=shuffle) as stream:
            yield from (batch["label"].copy() for batch in stream)

    return _epoch(images, labels, seconds)


def _data_loader(images: Images, workers: int, seconds: float) -> float:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # workers that wait for a disk need no core
    loader = lmdb_loader(images, workers)
    return _epoch(images, lambda: (labels.numpy().copy() for _, labels in loader), seconds)


def _epoch(images: Images, labels: Callable[[], Iterable[Any]], seconds: float) -> float:
    evict(_file(images))
    start, seen = time.perf_counter(), []
    for batch in labels():
        seen.append(batch)
        if (elapsed := time.perf_counter() - start) > seconds:
            break
    records = np.concatenate(seen)
    if len(np.unique(records)) < len(records) or elapsed <= seconds and len(records) != images.count:
        raise WrongResult("the epoch does not have each record once")
    return len(records) / images.count * _file(images).stat().st_size / 1e6 / elapsed
