"""S4: a Python producer, a queue, CreateBlobsQueueDB and Read, on records of 784 bytes."""

import itertools
import threading
from collections.abc import Iterator, Mapping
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


def entries_of(images: Images, per_entry: int) -> list[Any]:
    records = list(images.records())
    return records if per_entry == 1 else [records[i : i + per_entry] for i in range(0, len(records), per_entry)]


def take_in_order(batches: Iterator[Mapping[str, Any]], images: Images) -> int:
    """Takes the batches of one pass over the images, and checks them. Returns the number of records."""
    labels = []
    for batch in itertools.islice(batches, images.count // BATCH):
        labels.append(batch["label"])
    is_ordered = np.array_equal(np.concatenate(labels), np.arange(images.count))
    if not is_ordered or (batch["pixels"][-1] != images.pixels(images.count - 1)).any():
        raise WrongResult("the queue's records did not arrive once each, in order")
    return images.count


def _queue(count: int, per_entry: int, capacity: int, streams: bool, seconds: float) -> float:
    images = Images(Path(), count, (1, 28, 28))
    entries, step = entries_of(images, per_entry), bf.load_net(STEP)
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
            take_in_order(batches, images)
            producer.join()
            return count

        one_pass()
        return rate(one_pass, seconds)
