"""A Datasource beside Ray Data's own readers of the same files, and scoring in Ray beside one process."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import BATCH, RECORDS, Images
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, best_of, require
from blobflow.tools.bench.loading.clusters.local_ray import local_ray
from blobflow.tools.bench.loading.databases.streaming import SMALL
from blobflow.tools.bench.loading.sources import sentences, write_tar, write_tfrecord
from blobflow.tools.bench.nets.architectures import squeezenet
from blobflow.tools.bench.photos import Photos

_FILES = 8  # Ray's own readers cannot split a file between tasks
_PASSES = 3
_SCORED_BATCH = 16


def ray(settings: Settings) -> Iterator[Figure]:
    require("ray", "Ray")
    folder, cores, each = settings.folder, default_threads(), max(BATCH, int(5_000 * settings.scale))
    photos, model = Photos.in_folder(folder, 1_000 * settings.scale), squeezenet(folder / "squeezenet")
    examples = sentences(_FILES * each)
    for i in range(_FILES):
        write_tfrecord(folder / f"ray-{i}.tfrecord", itertools.islice(examples, each))
        write_tar(folder / f"ray-{i}.tar", Images(folder, each, SMALL))

    with local_ray(cores) as instance:
        from blobflow.ray import Datasource

        data = instance.data
        logging.getLogger("ray.data").setLevel(logging.ERROR)

        def ours(source: Any, **keywords: Any) -> Any:
            return data.read_datasource(Datasource(source, **keywords))

        def tfrecords() -> Any:
            require("tensorflow", "TensorFlow, which read_tfrecords needs,")
            return data.read_tfrecords([str(path) for path in folder.glob("ray-*.tfrecord")])

        tars = partial(data.read_webdataset, [str(path) for path in folder.glob("ray-*.tar")])
        pictures = partial(data.read_images, str(photos.path), mode="RGB")
        cases: list[tuple[str, int, Callable[[], Any], str, Callable[[], Any]]] = [
            ("JPEGs, decoded", photos.count, partial(ours, photos.path, image="decode"), "read_images", pictures),
            ("text and tokens", _FILES * each, partial(ours, folder / "ray-*.tfrecord"), "read_tfrecords", tfrecords),
            ("npy and cls", _FILES * each, partial(ours, folder / "ray-*.tar"), "read_webdataset", tars),
        ]
        for what, count, read, name, peer in cases:
            theirs = best_of("RAY", f"{name}: {what}", RECORDS, [("", partial(_rate, peer, count))])
            figure = Figure("RAY", f"Datasource: {what}", _rate(read, count), RECORDS)
            yield from (theirs, figure, against(figure, [theirs], None))

        scores = ours(photos.path, image="eval").map_batches(
            bf.Model, fn_constructor_args=(model,), batch_size=_SCORED_BATCH
        )
        in_ray = _rate(lambda: scores, photos.count)
        yield Figure("RAY", "SqueezeNet on JPEGs, in actors, with their start", in_ray, RECORDS)
    loaded = bf.load(model)
    with bf.stream(photos.path, image="eval", batch_size=_SCORED_BATCH, shard=None) as stream:
        alone = _best(lambda: sum(len(loaded(batch)["prob"]) for batch in stream), photos.count)
    yield Figure("RAY", "SqueezeNet on JPEGs, in one process", alone, RECORDS)


def _rate(dataset: Callable[[], Any], count: int) -> float:
    """Returns the rows/s of a Ray Dataset, from its creation until its last block is in the object store."""
    return _best(lambda: dataset().materialize().count(), count)


def _best(one_pass: Callable[[], int], count: int) -> float:
    """Returns the best rate of several passes, since the first pass also starts the workers."""
    seconds = []
    for _ in range(_PASSES):
        start = time.perf_counter()
        if (rows := one_pass()) != count:
            raise WrongResult(f"{count} records gave {rows} rows")
        seconds.append(time.perf_counter() - start)
    return count / min(seconds)
