"""S10: data sets whose time is in their own Python, through `bf.DataLoader` and through PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import RECORDS
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    against,
    attempt,
    best_of,
    imported,
    isolated,
    trials_of,
)
from blobflow.tools.bench.loading.sources import checked_rate

_BATCH = 64


class Computed:
    """Each sample takes `steps` turns of a Python loop, and has `shape`."""

    def __init__(self, count: int, steps: int, shape: tuple[int, ...]) -> None:
        self._count, self._steps, self._values = count, steps, np.ones(shape, np.float32)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> dict[str, Any]:
        total = sum(step * i % 7 for step in range(self._steps))
        return {"x": self._values * total, "label": i}


def tokenized(count: int) -> Any:
    """Returns a Hugging Face data set of 128 tokens a record, which gives tensors."""
    ids = np.random.default_rng(0).integers(0, 30_000, (count, 128), np.int32)
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids, np.int8), "label": np.arange(count)}
    return imported("datasets", "Hugging Face's datasets").Dataset.from_dict(columns).with_format("torch")


def s10(settings: Settings) -> Iterator[Figure]:
    count, seconds, cores = max(2 * _BATCH, int(4096 * settings.scale)), settings.seconds, default_threads()
    for what, make, target in [
        ("small samples", partial(Computed, count, 10_000, (256,)), 1),
        ("samples of 600 KB", partial(Computed, count, 2_000, (3, 224, 224)), 1.5),
        ("a Hugging Face data set", partial(tokenized, 4 * count), 5),
    ]:
        peer = best_of("S10", f"{what}: DataLoader", RECORDS, trials_of(_pytorch, make, (0, cores), "workers", seconds))
        ours = attempt("S10", f"{what}: bf.DataLoader", RECORDS, partial(isolated, _blobflow, make, cores, seconds))
        yield from (peer, ours, against(ours, [peer], target))


def _pytorch(make: Callable[[], Any], workers: int, seconds: float) -> float:
    return _rate_of(imported("torch", "PyTorch").utils.data.DataLoader, make(), workers, seconds)


def _blobflow(make: Callable[[], Any], workers: int, seconds: float) -> float:
    imported("torch", "PyTorch")
    return _rate_of(bf.DataLoader, make(), workers, seconds)


def _rate_of(kind: Any, dataset: Any, workers: int, seconds: float) -> float:
    """Checks an epoch, and returns the records/s. The workers last for all epochs."""
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = kind(dataset, _BATCH, shuffle=True, num_workers=workers, **options)
    return checked_rate(lambda: (batch["label"] for batch in loader), len(dataset), seconds)
