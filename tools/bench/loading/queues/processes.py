"""S13: S4 with the producer in another process, beside multiprocessing.Queue with Python parsing."""

import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.datasets import BATCH, RECORDS, Images
from blobflow.tools.bench.harness import Figure, Settings, against, best_of, isolated, rate, require
from blobflow.tools.bench.loading.queues.threads import OPEN, STEP, entries_of, take_in_order

CAPACITIES = (2048, 8192, 16384)  # in records
SHAPE = (1, 28, 28)


def s13(settings: Settings) -> Iterator[Figure]:
    require("grpc", "grpcio")
    count = max(4, int(200 * settings.scale)) * BATCH

    def best(name: str, contender: Any, per_entry: int) -> Figure:
        measure = partial(isolated, contender, count, per_entry, settings.seconds)
        trials = [(f"room for {n}", partial(measure, n // per_entry)) for n in CAPACITIES]
        return best_of("S13", f"{name}, {per_entry} to an entry", RECORDS, trials)

    for per_entry, times in ((BATCH, 3), (1, None)):
        peer = best("multiprocessing.Queue", _multiprocessing, per_entry)
        ours = best("bf.connect", _blobflow, per_entry)
        yield from (peer, ours, against(ours, [peer], times))


def _timed(batches: Iterator[dict[str, Array]], count: int, seconds: float, produce: Any, *arguments: Any) -> float:
    """Returns the records/s of `batches` while `produce` runs in another process."""
    one_pass = partial(take_in_order, batches, Images(Path(), count, SHAPE))
    producer = multiprocessing.get_context("spawn").Process(target=produce, args=arguments)
    producer.start()
    try:
        one_pass()
        return rate(one_pass, seconds)
    finally:
        producer.kill()
        producer.join()


def _blobflow(count: int, per_entry: int, seconds: float, capacity: int) -> float:
    with tempfile.TemporaryDirectory() as folder, bf.Workspace() as workspace:
        workspace.run(bf.load_net(OPEN.format(capacity=capacity, batch=BATCH).encode()))
        address = workspace.listen(f"unix:{folder}/feed").address
        batches = iter(bf.stream(bf.load_net(STEP), workspace=workspace))
        return _timed(batches, count, seconds, _put_remotely, address, count, per_entry)


def _put_remotely(address: str, count: int, per_entry: int) -> None:
    with bf.connect(address).queue("queue") as queue:
        _put(queue, count, per_entry)


def _put(queue: Any, count: int, per_entry: int) -> None:
    for entry in itertools.cycle(entries_of(Images(Path(), count, SHAPE), per_entry)):
        queue.put(entry)


def _multiprocessing(count: int, per_entry: int, seconds: float, capacity: int) -> float:
    queue = multiprocessing.get_context("spawn").Queue(capacity)

    def batches() -> Iterator[dict[str, Array]]:
        while True:
            records = queue.get() if per_entry == BATCH else [queue.get() for _ in range(BATCH)]
            tensors = [bf.TensorProtos.FromString(record).protos for record in records]
            pixels = np.frombuffer(b"".join([pair[0].byte_data for pair in tensors]), np.uint8)
            labels = np.array([pair[1].int32_data[0] for pair in tensors], np.int32)
            yield {"pixels": pixels.reshape(BATCH, *SHAPE), "label": labels}

    return _timed(batches(), count, seconds, _put, queue, count, per_entry)
