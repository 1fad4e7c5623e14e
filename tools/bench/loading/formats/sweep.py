"""The CPU time per record of every source through `bf.stream`, shuffled, beside the fastest peer."""

import queue
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    Skip,
    WrongResult,
    beside,
    cpu_seconds,
    on_one_thread,
    times_of,
)
from blobflow.tools.bench.loading.formats.cases import SIZES, Case, Sizes, cases
from blobflow.tools.bench.loading.formats.peers import BATCH
from blobflow.tools.bench.nets.operators import caffe2_timer

_SHARE = 1 / 30  # of the settings' seconds, for each of the many measurements
_QUEUE = b"""
op { type: "CreateBlobsQueue"  output: "queue"  arg { name: "capacity"  i: 100 }  arg { name: "num_blobs"  i: 2 } }
op { type: "CreateReader"  input: "queue"  output: "reader"  arg { name: "batch_size"  i: 100 } }
"""


def formats(settings: Settings) -> Iterator[Figure]:
    return on_one_thread(measure, SIZES, settings)


def measure(size: str, settings: Settings, wanted: Callable[[str], Any] = bool) -> Iterator[Figure]:
    seconds, folder = settings.seconds * _SHARE, settings.folder / "formats"
    with caffe2_timer(settings) as caffe2:
        for name, make in (row for row in cases(folder, SIZES[size]) if wanted(row[0])):
            folder.mkdir()
            try:
                case = make()
                peers = {key: partial(peer, seconds, caffe2) for key, peer in case.peers.items()}
                yield beside("format", f"{name}, {size}", _ours(case, seconds), times_of(peers), case.records)
            except Skip as skip:
                yield Figure("format", f"{name}, {size}", None, goal=f"skipped: {skip}")
            shutil.rmtree(folder)
    if wanted("queue"):
        yield _queue(f"queue of arrays, {size}", SIZES[size], seconds)


def _ours(case: Case, seconds: float) -> float:
    keywords = {key: value for key, value in case.keywords.items() if value is not None}
    opened = partial(bf.stream, case.source, batch_size=BATCH, shuffle=True, threads=1, shard=None, **keywords)

    def epoch(stream: Any) -> None:
        if sum(len(next(iter(batch.values()))) for batch in stream) != case.records:
            raise WrongResult("an epoch has not every record once")

    def anew() -> None:
        with opened() as stream:
            epoch(stream)

    with opened() as stream:
        return cpu_seconds(anew if case.reopened else partial(epoch, stream), seconds)


def _queue(what: str, sizes: Sizes, seconds: float) -> Figure:
    """Times one thread that fills a queue and takes a batch. `put` copies each value, since it may change."""
    rows = [(np.full(sizes.values, i, np.float32), np.array(i)) for i in range(BATCH)]
    read, plain = bf.load_net(b'op { type: "Read"  input: "reader"  output: ["x", "label"] }'), queue.Queue[Any](BATCH)

    def in_python() -> None:
        for row in rows:
            plain.put([value.copy() for value in row])
        [np.stack(column) for column in zip(*(plain.get() for _ in rows), strict=True)]

    with bf.Workspace() as workspace:
        workspace.run(bf.load_net(_QUEUE))
        put = workspace.queue("queue").put
        ours = cpu_seconds(lambda: ([put(*row) for row in rows], workspace.run(read)), seconds)
    return beside("format", what, ours, {"queue.Queue": cpu_seconds(in_python, seconds)}, BATCH)
