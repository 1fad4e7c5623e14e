"""S12: one shuffled epoch of shards from an S3 server on loopback, with a cold cache and 30 ms for each request."""

import contextlib
import io
import multiprocessing
import os
import socket
import statistics
import tarfile
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.tools.bench.harness import (
    ROUNDS,
    Figure,
    Settings,
    WrongResult,
    against,
    attempt,
    best_of,
    imported,
    isolated,
    require,
)
from blobflow.tools.bench.loading.remote.local_s3 import BUCKET, bucket_at, environment, local_s3
from blobflow.tools.bench.loading.sources import add_sample

RATE = "MB/s"
_LATENCY_SECONDS, _BATCH = 0.03, 64
_SHARDS, _PER_SHARD, _RECORD_BYTES = 32, 160, 100_000  # a record is as large as one of ImageNet's files


@dataclass(frozen=True)
class Shards:
    port: int
    count: int
    folder: Path  # for the contenders' caches

    @property
    def keys(self) -> list[str]:
        return [f"tar/{number:04}.tar" for number in range(self.count)]

    @property
    def records(self) -> int:
        return self.count * _PER_SHARD


def s12(settings: Settings) -> Iterator[Figure]:
    """Each epoch is timed from opening the data set to its last batch. Records are delivered undecoded."""
    with local_s3() as port, _delayed(port) as slow:
        shards = Shards(port, max(4, round(_SHARDS * settings.scale)), settings.folder)
        _write_tars(shards)
        written = attempt("S12", "LitData", RATE, partial(isolated, _write_litdata, shards))
        measure = partial(isolated, _rate, replace(shards, port=slow))
        limit = best_of("S12", "a parallel download to files", RATE, _trials(measure, _download, (8, 32), "threads"))
        ours = attempt("S12", "bf.stream", RATE, partial(measure, _stream, 0))
        peers = [best_of("S12", "WebDataset", RATE, _trials(measure, _webdataset, (2, 8), "workers"))]
        trials = _trials(measure, _litdata, (2, 4), "workers")
        peers.append(written if written.value is None else best_of("S12", "LitData", RATE, trials))
    yield from (limit, ours, *peers, against(ours, peers, 2), against(ours, [limit], 0.7, "  against the download"))


def _trials(measure: Callable[..., float], epoch: object, counts: Iterable[int], noun: str) -> list[Any]:
    return [(f"{count} {noun}", partial(measure, epoch, count)) for count in counts]


def _payload(label: int) -> bytes:
    return np.random.default_rng(label).bytes(_RECORD_BYTES)


def _write_tars(shards: Shards) -> None:
    bucket = bucket_at(shards.port)
    for number, key in enumerate(shards.keys):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            for label in range(number * _PER_SHARD, (number + 1) * _PER_SHARD):
                add_sample(archive, f"{label:08}", {"bin": _payload(label), "cls": b"%d" % label})
        bucket.put(key, data.getvalue(), use_multipart=False)


def _write_litdata(shards: Shards) -> float:
    """Writes the same records in LitData's own format, in chunks of the shards' size."""
    os.environ.update(environment(shards.port))
    require("boto3", "boto3")
    with tempfile.TemporaryDirectory(dir=shards.folder) as folder:
        cache = imported("litdata.streaming", "litdata").Cache(folder, chunk_size=_PER_SHARD)
        for label in range(shards.records):
            cache[label] = {"bin": _payload(label), "cls": label}
        cache.done()
        cache.merge()
        for file in filter(Path.is_file, Path(folder).iterdir()):
            bucket_at(shards.port).put(f"litdata/{file.name}", file.read_bytes(), use_multipart=False)
    return 0


def _rate(shards: Shards, epoch: Callable[..., Iterable[Any]], workers: int) -> float:
    """Returns the median rate of several epochs, each with an empty cache. One more before them loads the libraries."""
    os.environ.update(environment(shards.port))
    warnings.filterwarnings("ignore", "This DataLoader will create")  # workers that wait for a server need no core
    rates = []
    for _ in range(1 + ROUNDS):
        os.sync()  # or the server's files, or those of the last epoch, would be written to the disk during this one
        with tempfile.TemporaryDirectory(dir=shards.folder) as cache:
            start, seen = time.perf_counter(), []
            for payloads, labels in epoch(shards, workers, cache):
                seen += [(int(labels[0]), bytes(payloads[0]), np.array(labels))]
            rates.append(shards.records * _RECORD_BYTES / 1e6 / (time.perf_counter() - start))
        if epoch is not _download:
            if sorted(np.concatenate([labels for _, _, labels in seen])) != list(range(shards.records)):
                raise WrongResult("the epoch did not have each record once")
            if any(payload != _payload(label) for label, payload, _ in seen):
                raise WrongResult("a record has other bytes than were written")
    return statistics.median(rates[1:])


def _download(shards: Shards, threads: int, cache: str) -> Iterable[Any]:
    bucket = bucket_at(shards.port)

    def fetch(key: str) -> None:
        with open(Path(cache, Path(key).name), "wb") as file:
            file.writelines(bucket.get(key).stream(min_chunk_size=1 << 20))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fetch, shards.keys))
    return ()


def _stream(shards: Shards, workers: int, cache: str) -> Iterable[Any]:
    os.environ["BLOBFLOW_CACHE"] = cache
    with bf.stream(f"s3://{BUCKET}/tar/*.tar", batch_size=_BATCH, shuffle=True) as batches:
        yield from ((batch["bin"], batch["cls"]) for batch in batches)


def _listed(samples: list[Any]) -> tuple[list[bytes], list[int]]:
    return [sample["bin"] for sample in samples], [int(sample["cls"]) for sample in samples]


def _webdataset(shards: Shards, workers: int, cache: str) -> Any:
    """It reads signed URLs with curl, which starts far sooner than the `aws s3 cp` of its manual."""
    webdataset, data = imported("webdataset", "webdataset"), imported("torch.utils.data", "torch")
    urls = imported("obstore", "obstore").sign(bucket_at(shards.port), "GET", shards.keys, timedelta(hours=1))
    multiprocessing.set_start_method("fork", force=True)
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls), seed=0, empty_check=False).shuffle(1000)
    return data.DataLoader(samples, batch_size=_BATCH, num_workers=workers, collate_fn=_listed)


def _litdata(shards: Shards, workers: int, cache: str) -> Any:
    litdata = imported("litdata", "litdata")
    downloader = imported("litdata.streaming.downloader", "litdata")
    getattr(downloader, "_OBSTORE_CLIENT_OPTIONS", {})["allow_http"] = True  # it has no setting for a plain endpoint
    multiprocessing.set_start_method("fork", force=True)
    samples = litdata.StreamingDataset(f"s3://{BUCKET}/litdata", cache_dir=cache, shuffle=True, max_pre_download=4)
    return litdata.StreamingDataLoader(samples, batch_size=_BATCH, num_workers=workers, collate_fn=_listed)


@contextlib.contextmanager
def _delayed(port: int) -> Iterator[int]:
    """Yields the port of a proxy that holds each request back. It runs in a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, port), daemon=True)
        proxy.start()
        try:
            yield listener.getsockname()[1]
        finally:
            proxy.kill()
            proxy.join()


def _serve(listener: socket.socket, port: int) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, target, seconds in ((client, server, _LATENCY_SECONDS), (server, client, 0)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_forward, args=(source, target, seconds), daemon=True).start()


def _forward(source: socket.socket, target: socket.socket, seconds: float) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while size := source.recv_into(buffer):
            if seconds:  # a request has no body, and so comes in one piece
                time.sleep(seconds)
            target.sendall(buffer[:size])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
