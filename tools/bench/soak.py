"""A long run of mixed work in one process, which shows whether memory, threads or descriptors pile up.

Each job keeps its streams and workspaces for the whole run, and checks every record.
"""

import gzip
import itertools
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import blobflow as bf
from blobflow.readers.formats.databases.minidb import write_minidb
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.datasets import BATCH, Images
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, at_most, process_status, require_proc
from blobflow.tools.bench.loading.databases.streaming import NET, SMALL
from blobflow.tools.bench.loading.queues.threads import OPEN, STEP
from blobflow.tools.bench.loading.sources import Samples, sentences, write_tar, write_tfrecord
from blobflow.tools.bench.nets.architectures import INPUT, OUTPUTS, squeezenet
from blobflow.tools.bench.photos import SIZE, Photos

_AT_ONCE = 3  # jobs that run concurrently
_PARTS = 10  # equal intervals of the run, each reported on its own line
_SETTLED = 2  # the interval by which kernels are compiled, and pools and caches are full
Workload: TypeAlias = Iterator[int]  # each `next` runs one round, and returns the number of records it checked


class Usage(NamedTuple):
    megabytes: float
    python_blocks: float
    threads: float
    descriptors: float
    mappings: float


# The allowances are for pools, which add a buffer or a thread whenever they are busier than ever before.
_MEASURES = [
    ("resident memory, mapped files aside", "MB", 20),
    ("Python's live objects", "blocks", 5000),
    ("threads", "", 2),
    ("open descriptors", "", 0),
    ("mappings of files", "", 0),
]


def soak(settings: Settings) -> Iterator[Figure]:
    require_proc()
    work, records, rounds = jobs(settings.folder, settings.scale), 0, 0
    parts: list[Usage] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        start = time.monotonic()
        for part in range(1, _PARTS + 1):
            samples: list[Usage] = []
            while not samples or time.monotonic() < start + 60 * settings.minutes * part / _PARTS:
                records, rounds = records + sum(pool.map(next, work)), rounds + 1
                samples.append(usage())
            # Take the minimum of each count, since the streams that a round dropped may still be shutting down.
            memory, *others = zip(*samples, strict=True)
            parts.append(now := Usage(statistics.median(memory), *map(min, others)))
            counts = f"{now.threads} threads, {now.descriptors} descriptors, {now.python_blocks:,} blocks"
            yield Figure("soak", f"minute {(time.monotonic() - start) / 60:.0f}: {counts}", now.megabytes, "MB")
    yield Figure("soak", f"records that came exactly once, in {rounds:,} rounds", records, "records")
    yield from verdicts(parts)


def verdicts(parts: Sequence[Usage]) -> Iterator[Figure]:
    for (what, unit, allowed), early, late in zip(_MEASURES, parts[_SETTLED], parts[-1], strict=True):
        yield at_most("soak", f"growth of {what}", late - early, unit, allowed)


def usage() -> Usage:
    return Usage(
        process_status("RssAnon") * 1024 / 1e6,
        sys.getallocatedblocks(),
        process_status("Threads"),
        len(os.listdir("/proc/self/fd")),
        sum(" /" in line for line in Path("/proc/self/maps").read_text().splitlines()),
    )


def jobs(folder: Path, scale: float) -> list[Workload]:
    count = max(2, int(16 * scale)) * BATCH
    images, photos = Images.in_lmdb(folder, count, SMALL), Photos.in_folder(folder, 72 * scale)
    minidb, tar, text, packed = (folder / f"soak.{kind}" for kind in ("minidb", "tar", "tfrecord", "tfrecord.gz"))
    write_minidb(minidb, ((b"%08d" % i, record) for i, record in enumerate(images.records())))
    write_tar(tar, images)
    write_tfrecord(text, sentences(count))
    with open(text, "rb") as plain, gzip.open(packed, "wb", 1) as zipped:
        shutil.copyfileobj(plain, zipped)
    (folder / "soak-model").mkdir()
    shuffled = partial(bf.stream, shuffle=True, batch_size=100)
    labelled: list[tuple[Callable[[], Any], str]] = [
        (partial(bf.stream, NET, db=minidb), "label"),
        (partial(shuffled, tar), "cls"),
        (partial(shuffled, text, cache=1), "label"),
        (partial(shuffled, packed), "label"),
        (partial(shuffled, Samples(count), map=_flipped), "label"),
    ]
    return [
        _normalising(images),
        *(_streaming(open_stream(), label, count) for open_stream, label in labelled),
        _augmenting(photos),
        _scoring(photos, bf.load(squeezenet(folder / "soak-model"))),
        _queueing(images),
        _training(images, folder / "soak-checkpoint.minidb"),
        _resuming(labelled, count),
        _dropping([*(open_stream for open_stream, _ in labelled), partial(_photos, photos, "train")]),
    ]


def _once_each(parts: Iterable[Array], count: int, what: str) -> int:
    if not np.array_equal(np.sort(np.concatenate(list(parts))), np.arange(count)):
        raise WrongResult(f"{what} did not give each record once")
    return count


def _flipped(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample | {"image": sample["image"][..., :: rng.choice([-1, 1])]}


def _photos(photos: Photos, image: str) -> Any:
    fields = ["image", "label", "_index"]
    return bf.stream(photos.path, image=image, size=SIZE, batch_size=8, shuffle=True, fields=fields)


def _normalising(images: Images) -> Workload:
    stream = bf.stream(NET, db=images.path)
    while True:
        images.check((batch["x"], batch["label"]) for batch in stream)
        yield images.count


def _streaming(stream: Any, label: str, count: int) -> Workload:
    while True:
        yield _once_each((batch[label].copy() for batch in stream), count, "a stream")


def _augmenting(photos: Photos) -> Workload:
    stream = _photos(photos, "train")
    while True:
        seen = []
        for batch in stream:
            photos.check([(batch["image"], batch["label"])])
            seen.append(batch["_index"])
        yield _once_each(seen, photos.count, "a folder of images")


def _scoring(photos: Photos, model: bf.Model) -> Workload:
    stream, known = _photos(photos, "eval"), {}  # type: ignore[var-annotated]
    while True:
        batch = next(iter(stream))
        for index, scores in zip(batch["_index"], model.run({INPUT: batch["image"]})[OUTPUTS[0]], strict=True):
            if not np.allclose(scores, known.setdefault(index, scores.copy()), atol=1e-4):
                raise WrongResult(f"the model's scores for image {index} have changed")
        yield len(batch["_index"])


def _queueing(images: Images) -> Workload:
    """Reads from queues in one workspace. Each round makes a new queue and a new producer."""
    records, workspace = list(images.records()), bf.Workspace()
    opening, step = bf.load_net(OPEN.format(capacity=500, batch=100).encode()), bf.load_net(STEP)
    while True:
        workspace.run(opening)
        producer = workspace.queue("queue").fill(records)
        labels = [batch["label"].copy() for batch in bf.stream(step, workspace=workspace, fields=["label"])]
        producer.join()
        yield _once_each(labels, images.count, "a queue")


def _training(images: Images, checkpoint: Path) -> Workload:
    """Trains an epoch each round. A new workspace must take the same next step from a checkpoint saved half-way."""
    net = bf.Net("soak")
    pixels, label = net.read(images.path, ["pixels", "label"], batch_size=BATCH, shuffle=True, epochs=0)
    hidden = net.FC(net.Cast(pixels, to=np.float32) / 255, net.param("w1", (32, 3072)), net.param("b1", 32))
    scores = net.FC(net.Relu(hidden), net.param("w2", (2, 32)), net.param("b2", 2))
    _, loss = net.SoftmaxWithLoss(scores, net.Gather(np.arange(images.count, dtype=np.int32) % 2, label))
    bf.add_optimizer(net, loss, "adam")
    workspace, steps = bf.Workspace(), images.count // BATCH
    workspace.run(net.init)
    while True:
        runs: list[Any] = [workspace.run(net, fetch=[label, loss]) for _ in range(steps // 2)]
        workspace.save(checkpoint)
        runs += [workspace.run(net, fetch=[label, loss]) for _ in range(steps - steps // 2)]
        with bf.Workspace() as resumed:
            resumed.restore(checkpoint)
            again: Any = resumed.run(net, fetch=[label, loss])
        if not all(np.allclose(again[name], runs[steps // 2][name]) for name in again):
            raise WrongResult("training did not go on from its checkpoint as it had before")
        yield _once_each((run[label] for run in runs), images.count, "training")


def _resuming(labelled: list[tuple[Callable[[], Any], str]], count: int) -> Workload:
    for open_stream, label in itertools.cycle(labelled):
        with open_stream() as first, open_stream() as second:
            seen = [batch[label].copy() for batch in itertools.islice(first, 1)]
            second.load_state_dict(first.state_dict())
            seen += [batch[label].copy() for batch in second]
        yield _once_each(seen, count, "a resumed stream")


def _dropping(openers: list[Callable[[], Any]]) -> Workload:
    """Opens streams and abandons each after one batch, without closing it."""
    while True:
        for open_stream in openers:
            next(iter(open_stream()))
        yield 0
