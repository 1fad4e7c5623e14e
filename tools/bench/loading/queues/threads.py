"""S4: a Python producer, a queue, CreateBlobsQueueDB and Read, on records of 784 bytes."""

import itertools
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.tools.bench.datasets import BATCH, RECORDS, Images
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, best_of, in_caffe2, isolated, rate

CAPACITIES = (1024, 8192)  # in records

OPEN = """
op {{ type: "CreateBlobsQueue"  output: "queue"  arg {{ name: "capacity"  i: {capacity} }} }}
op {{ type: "CreateBlobsQueueDB"  input: "queue"  output: "db" }}
op {{ type: "CreateReader"  input: "db"  output: "reader"  arg {{ name: "batch_size"  i: {batch} }} }}
"""
STEP = b'op { type: "Read"  input: "reader"  output: ["pixels", "label"] }  external_output: ["pixels", "label"]'


def s4(settings: Settings) -> Iterator[Figure]:
    count, seconds = max(4, int(200 * settings.scale)) * BATCH, settings.seconds
    trials = [(f"room for {n}", partial(in_caffe2, settings, "queue", count, BATCH, n, seconds)) for n in CAPACITIES]
    peer = best_of("S4", "Caffe2", RECORDS, trials)
    yield peer
    for per_entry, times in ((1, 3), (BATCH, 10)):
        trials = [(f"room for {n}", partial(isolated, _queue, count, per_entry, n, True, seconds)) for n in CAPACITIES]
        ours = best_of("S4", f"bf.stream, {per_entry} to an entry", RECORDS, trials)
        yield from (ours, against(ours, [peer], times))
    fetching = isolated(_queue, count, BATCH, max(CAPACITIES), False, seconds)
    yield Figure("S4", f"Workspace.run and fetch, which copies; {BATCH} to an entry", fetching, RECORDS)


def _queue(count: int, per_entry: int, capacity: int, streams: bool, seconds: float) -> float:
    images = Images(Path(), count, (1, 28, 28))
    records = list(images.records())
    entries = records if per_entry == 1 else [records[i : i + per_entry] for i in range(0, count, per_entry)]
    step = bf.load_net(STEP)
    with bf.Workspace() as workspace:
        workspace.run(bf.load_net(OPEN.format(capacity=capacity // per_entry, batch=BATCH).encode()))
        queue = workspace.queue("queue")

        def fetched() -> Iterator[dict[str, Any]]:
            while True:
                workspace.run(step)
                yield {"pixels": workspace.fetch("pixels"), "label": workspace.fetch("label")}

        batches = iter(bf.stream(step, workspace=workspace)) if streams else fetched()

        def produce() -> None:
            for entry in entries:
                queue.put(entry)

        def one_pass() -> int:
            producer = threading.Thread(target=produce)
            producer.start()
            labels = []
            for batch in itertools.islice(batches, count // BATCH):
                labels.append(batch["label"])
            producer.join()
            if (
                not np.array_equal(np.concatenate(labels), np.arange(count))
                or (batch["pixels"][-1] != images.pixels(count - 1)).any()
            ):
                raise WrongResult("the queue's records did not arrive once each, in order")
            return count

        one_pass()
        return rate(one_pass, seconds)
