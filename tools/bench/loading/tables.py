"""S11: a Parquet file of ragged tokens, in shuffled and padded batches."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.datasets import BATCH, RECORDS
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

_ROWS, _GROUP_ROWS, _VOCABULARY = 200_000, 4096, 50_000
_SHORTEST, _LONGEST = 16, 512
_CHECKED_BATCHES, _PEER_ROWS = 8, 24_576


@dataclass(frozen=True)
class Tokens:
    """Row i has the label i, and tokens from 1 up, which are drawn by Zipf's law as words are."""

    folder: Path
    count: int

    @property
    def path(self) -> Path:
        return self.folder / f"tokens-{self.count}.parquet"

    @cached_property
    def offsets(self) -> Array:
        return offsets_of(np.random.default_rng(0).integers(_SHORTEST, _LONGEST + 1, self.count))

    @cached_property
    def _text(self) -> Array:
        return (_VOCABULARY ** np.random.default_rng(1).random(1 << 22)).astype(np.int32)

    def ids(self, start: int, stop: int) -> Array:
        """The tokens of these rows, joined."""
        return self._text.take(np.arange(self.offsets[start], self.offsets[stop]), mode="wrap")

    def check(self, batch: Any) -> None:
        labels, ids, mask = (np.asarray(batch[name]) for name in ("label", "ids", "ids_mask"))
        expected = _padded([{"ids": self.ids(i, i + 1), "label": i} for i in labels.tolist()])
        if not (np.array_equal(ids, expected["ids"]) and np.array_equal(mask, expected["ids_mask"])):
            raise WrongResult("a batch has other tokens than were written")
        if (np.diff(labels) == 1).all():
            raise WrongResult("a batch is not shuffled")


def s11(settings: Settings) -> Iterator[Figure]:
    """The peers read the file's first rows from a copy in their own formats, and so decode no Parquet.

    blobflow's later epochs are as free of it. In the other figures, and in pyarrow's, each epoch opens and decodes it.
    """
    data, cores = Tokens(settings.folder, max(_GROUP_ROWS, int(_ROWS * settings.scale))), default_threads()
    if (written := attempt("S11", "Parquet", RECORDS, partial(isolated, _write, data))).value is None:
        yield written
        return
    trials = trials_of(_pyarrow, data, (1, cores), "threads", settings.seconds)
    yield (limit := best_of("S11", "pyarrow in order, unpadded", RECORDS, trials))
    peers = [
        best_of("S11", name, RECORDS, trials_of(peer, data, (0, cores), "workers", settings.seconds))
        for name, peer in [("Hugging Face datasets with DataLoader", _hugging_face), ("LitData", _litdata)]
    ]
    yield from peers
    later = attempt("S11", "bf.stream, later epochs", RECORDS, partial(isolated, _later, data, settings.seconds))
    yield from (later, against(later, peers, 5))
    megabytes = int(data.offsets[-1]) * 4 >> 20
    for what, buffer_mb in [("bf.stream, first epoch", None), ("with a tenth as the budget", max(1, megabytes // 10))]:
        ours = attempt("S11", what, RECORDS, partial(isolated, _blobflow, data, buffer_mb, settings.seconds))
        yield from (ours, against(ours, peers, 5), against(ours, [limit], 0.5, "  against pyarrow"))


def _write(data: Tokens) -> float:
    pa, pq = imported("pyarrow", "pyarrow"), imported("pyarrow.parquet", "pyarrow")
    with pq.ParquetWriter(data.path, pa.schema({"ids": pa.list_(pa.int32()), "label": pa.int64()})) as writer:
        for start, stop in itertools.pairwise([*range(0, data.count, _GROUP_ROWS), data.count]):
            offsets = (data.offsets[start : stop + 1] - data.offsets[start]).astype(np.int32)
            ids = pa.ListArray.from_arrays(offsets, data.ids(start, stop))
            writer.write_table(pa.table({"ids": ids, "label": np.arange(start, stop)}))
    return 0


def _pyarrow(data: Tokens, threads: int, seconds: float) -> float:
    imported("pyarrow", "pyarrow").set_cpu_count(threads)
    datasets, pq = imported("pyarrow.dataset", "pyarrow"), imported("pyarrow.parquet", "pyarrow")

    def epoch() -> int:
        if threads > 1:  # only the scanner decodes row groups side by side
            return sum(map(len, datasets.dataset(data.path).to_batches(batch_size=_GROUP_ROWS)))
        return sum(map(len, pq.ParquetFile(data.path).iter_batches(_GROUP_ROWS, use_threads=False)))

    epoch()
    return rate(epoch, seconds)


def _stream(data: Tokens, buffer_mb: int | None) -> Any:
    return bf.stream(data.path, batch_size=BATCH, shuffle=True, pad={"ids": 0}, buffer_mb=buffer_mb)


def _later(data: Tokens, seconds: float) -> float:
    with _stream(data, None) as stream:
        return _checked_rate(data, lambda: stream, seconds)


def _blobflow(data: Tokens, buffer_mb: int | None, seconds: float) -> float:
    def batches() -> Iterator[Any]:
        with _stream(data, buffer_mb) as stream:
            yield from stream

    return _checked_rate(data, batches, seconds)


def _checked_rate(data: Tokens, batches: Callable[[], Iterable[Any]], seconds: float) -> float:
    labels = []
    for number, batch in enumerate(batches()):
        labels.append(batch["label"].copy())
        if number < _CHECKED_BATCHES:
            data.check(batch)
    if not np.array_equal(np.sort(np.concatenate(labels)), np.arange(data.count)):
        raise WrongResult("the epoch did not have each record once")
    return rate(lambda: sum(len(batch["label"]) for batch in batches()), seconds)


def _padded(samples: Sequence[Any]) -> dict[str, Array]:
    lengths = np.array([len(sample["ids"]) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate([sample["ids"] for sample in samples])
    return {"ids": ids, "ids_mask": mask, "label": np.array([sample["label"] for sample in samples])}


def _hugging_face(data: Tokens, workers: int, seconds: float) -> float:
    datasets, torch = imported("datasets", "Hugging Face's datasets"), imported("torch", "PyTorch")
    table = imported("pyarrow.parquet", "pyarrow").read_table(data.path)[:_PEER_ROWS]
    samples = datasets.Dataset(table, fingerprint="tokens").with_format("numpy")
    return _peer_rate(data, partial(torch.utils.data.DataLoader, samples, shuffle=True), workers, seconds)


def _litdata(data: Tokens, workers: int, seconds: float) -> float:
    litdata, folder = imported("litdata", "litdata"), data.path.with_suffix(".litdata")
    if not (folder / "index.json").exists():
        folder.mkdir(exist_ok=True)
        cache = imported("litdata.streaming", "litdata").Cache(str(folder), chunk_bytes="64MB")
        for i in range(min(data.count, _PEER_ROWS)):
            cache[i] = {"ids": data.ids(i, i + 1), "label": i}
        cache.done()
        cache.merge()
    samples = litdata.StreamingDataset(str(folder), shuffle=True)
    return _peer_rate(data, partial(litdata.StreamingDataLoader, samples), workers, seconds)


def _peer_rate(data: Tokens, make_loader: Callable[..., Any], workers: int, seconds: float) -> float:
    """Returns the records/s within epochs. The wait for each one's first batch is left out."""
    multiprocessing.set_start_method("fork", force=True)
    loader, count, spent = make_loader(batch_size=BATCH, num_workers=workers, collate_fn=_padded), 0, 0.0
    while not count or spent < seconds:
        batches = iter(loader)
        data.check(next(batches))
        start = time.perf_counter()
        count += sum(len(batch["label"]) for batch in batches)
        spent += time.perf_counter() - start
    return count / spent
