"""Padding, buckets, mixes and generators through `bf.stream`, beside the usual way to do each in PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import RECORDS
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    WrongResult,
    against,
    attempt,
    best_of,
    imported,
    isolated,
    rate,
    trials_of,
)

_BATCH, _MAX_TOKENS, _POOL = 64, 8192, 4096
_CASES = {"pad": "padded", "max_tokens": "by tokens", "mix": "a mix", "generator": "a generator"}


def batching(settings: Settings) -> Iterator[Figure]:
    count, seconds = max(4 * _BATCH, int(20_000 * settings.scale)), settings.seconds / 2
    for case, what in _CASES.items():
        workers = (0,) if case == "generator" else (0, default_threads())  # each worker would run the whole generator
        trials = trials_of(_pytorch, (case, count), workers, "workers", seconds)
        peer = best_of("batching", f"{what}: DataLoader", RECORDS, trials)
        ours = attempt("batching", f"{what}: blobflow", RECORDS, partial(isolated, _blobflow, case, count, seconds))
        yield from (peer, ours, against(ours, [peer], None))


def _rows(count: int) -> list[dict[str, Any]]:
    """Sequences of about 130 tokens, whose lengths have a long tail. No token is 0."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4.6, 0.7, count).astype(np.int64).clip(1, 2000)
    sequences = np.split(rng.integers(1, 30_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])
    return [{"ids": ids, "label": i} for i, ids in enumerate(sequences)]


def _blobflow(case: str, count: int, seconds: float) -> float:
    rows = _rows(count)
    sources = {"mix": bf.mix([rows[: count // 4], rows[count // 4 :]], [1, 1]), "generator": partial(iter, rows)}
    size: dict[str, Any] = {"max_tokens": _MAX_TOKENS} if case == "max_tokens" else {"batch_size": _BATCH}
    with bf.stream(sources.get(case, rows), shuffle=case != "generator", pad={"ids": 0}, **size) as batches:
        return _rate_of(batches, rows, seconds)


class _ByTokens:
    """A batch sampler that sorts pools of a shuffled epoch by length, and cuts them at `_MAX_TOKENS`."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self._lengths = [len(row["ids"]) for row in rows]

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.permutation(len(self._lengths)).tolist()
        for first in range(0, len(order), _POOL):
            batch: list[int] = []
            for i in sorted(order[first : first + _POOL], key=self._lengths.__getitem__):
                if (len(batch) + 1) * self._lengths[i] > _MAX_TOKENS:
                    yield batch
                    batch = []
                batch.append(i)
            yield batch


def _pytorch(data: tuple[str, int], workers: int, seconds: float) -> float:
    torch, (case, count) = imported("torch", "PyTorch"), data
    torch.set_num_threads(1)  # more only slow down copies as small as these
    rows, tools = _rows(count), torch.utils.data

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(sample["ids"]) for sample in samples], batch_first=True)
        return {"ids": ids, "ids_mask": ids != 0, "label": torch.tensor([sample["label"] for sample in samples])}

    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = partial(tools.DataLoader, collate_fn=collate, num_workers=workers, **options)
    weights = np.where(np.arange(count) < count // 4, 3.0, 1.0)
    loaders: dict[str, Callable[[], Any]] = {
        "pad": lambda: loader(rows, _BATCH, shuffle=True),
        "max_tokens": lambda: loader(rows, batch_sampler=_ByTokens(rows)),
        "mix": lambda: loader(rows, _BATCH, sampler=tools.WeightedRandomSampler(weights, count)),
        "generator": lambda: loader(type("Rows", (tools.IterableDataset,), {"__iter__": rows.__iter__})(), _BATCH),
    }
    return _rate_of(loaders[case](), rows, seconds)


def _rate_of(batches: Iterable[dict[str, Any]], rows: list[dict[str, Any]], seconds: float) -> float:
    """Checks an epoch, and returns the records/s."""
    seen = 0
    for batch in batches:
        ids, mask, labels = (np.asarray(batch[name]) for name in ("ids", "ids_mask", "label"))
        if not np.array_equal(ids[mask], np.concatenate([rows[i]["ids"] for i in labels])) or ids[~mask].any():
            raise WrongResult("a batch does not hold its records' tokens")
        seen += len(labels)
    if seen != len(rows):
        raise WrongResult(f"an epoch has {seen} records, not {len(rows)}")
    return rate(lambda: sum(len(batch["label"]) for batch in batches), seconds)
