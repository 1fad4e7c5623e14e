"""Splits one pass of a stream into Ray Data's read tasks."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
import ray.data
from numpy.lib.npyio import NpzFile
from ray.data.block import BlockMetadata

from blobflow.proto.errors import NetError
from blobflow.proto.files import PathLike
from blobflow.proto.io import net_from
from blobflow.ray.tasks import SkipCollector, StreamSpec, block_of, read, readers_of
from blobflow.readers.batch import Skipped
from blobflow.runtime.system.urls import given_urls
from blobflow.streaming.nets.sources import is_net
from blobflow.streaming.stream import Stream, stream

_REFUSED = ("device", "output", "workspace", "epochs", "last_batch", "cache", "shard", "num_shards", "shard_id")
_ONE_PASS = {"shard": None, "epochs": 1, "last_batch": "partial", "cache": 0}
_SAMPLED_ROWS = 8
_BATCH_BYTES = 8 << 20  # large enough to amortise the cost of a batch in Python, Arrow and Ray
_BATCHES_PER_CPU = 4  # for a small data set. More would balance no better, and each task costs Ray milliseconds
_ASSUMED_CPUS = 16


class Datasource(ray.data.Datasource):  # type: ignore[misc]
    """A Ray Data source with the rows of one pass of `bf.stream(source, **keywords)`.

    Parameters
    ----------
    source : path, list of paths, dict, data set object, Net or NetDef
        Any source of `bf.stream` that has a length. Every machine needs the files at the same path. Data in memory
        is sent once, through Ray's object store.
    root : path, default "."
        The folder where relative paths start.
    **keywords
        The keywords of `bf.stream`, except `device`, `output`, `workspace`, `epochs`, `last_batch`, `cache` and those
        for sharding.

    Examples
    --------
    >>> import ray.data
    >>> from blobflow.ray import Datasource
    >>> source = Datasource({"x": np.arange(6)})
    >>> ray.data.read_datasource(source).count()  # doctest: +SKIP
    6
    """

    def __init__(self, source: Any, *, root: PathLike = ".", **keywords: Any) -> None:
        super().__init__()
        for name in keywords.keys() & _REFUSED:
            raise NetError(f"a Datasource takes no {name}=: it gives each record once, and Ray divides the work")
        keywords |= {**_ONE_PASS, "root": Path(root).absolute()}  # a worker has another working folder
        self._rows = None  # Ray answers `count()` from this without reading, so it is set only where it is certain
        if is_net(source, keywords["root"], keywords.get("db"), keywords.get("db_type")):
            if urls := given_urls(source):
                keywords.setdefault("allow_urls", urls)
            source = net_from(source)
        else:
            source = dict(source) if isinstance(source, NpzFile) else source  # an open file cannot be pickled
            with _opened(source, {**keywords, "batch_size": 1}) as rows:
                fitting = min(_BATCH_BYTES // _mean_bytes(rows, _SAMPLED_ROWS), len(rows) // _least_batches())
                keywords["batch_size"] = keywords.get("batch_size") or max(1, fitting)
                self._rows = None if keywords.get("on_error") == "skip" else len(rows)
        self._source, self._keywords = source, keywords
        with _opened(source, keywords) as opened:
            self._state, self._batches = opened.state_dict(), len(opened)
            self._batch_bytes = _mean_bytes(opened, 1)
            readers = readers_of(opened, self._state)
            self._name, self._records = readers[0].name, len(readers[0].store)
            self._skips = any(reader.options.on_error == "skip" for reader in readers)

    @property
    def skipped(self) -> list[Skipped]:
        """The sources of the records that tasks have left out so far under `on_error="skip"`. Each has a `reason`."""
        return ray.get(self._collector.records.remote()) if self._skips else []

    def get_name(self) -> str:
        return "Blobflow"

    def estimate_inmemory_data_size(self) -> int:
        return self._batches * self._batch_bytes

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None) -> Any:
        """Splits the batches into at most `parallelism` consecutive ranges, and returns a Ray ReadTask for each."""
        tasks = min(parallelism, self._batches)
        edges = [self._batches * task // tasks for task in range(tasks + 1)] if tasks else []
        return [self._task(range(*pair), per_task_row_limit) for pair in itertools.pairwise(edges)]

    def _task(self, batches: range, row_limit: int | None) -> Any:
        (shared, key), size = self._shared, self._keywords.get("batch_size", 0)
        rows = None if self._rows is None else len(range(self._rows)[batches.start * size : batches.stop * size])
        metadata = BlockMetadata(
            num_rows=rows, size_bytes=len(batches) * self._batch_bytes, input_files=None, exec_stats=None
        )
        return ray.data.ReadTask(lambda: read(shared, key, batches), metadata, per_task_row_limit=row_limit)

    @cached_property
    def _shared(self) -> tuple[Any, str]:
        spec = StreamSpec(self._source, self._keywords, self._state, self._collector if self._skips else None)
        return ray.put(spec), spec.key

    @cached_property
    def _collector(self) -> Any:
        """The actor that collects skipped records. It runs on the driver's node, which the job cannot outlive."""
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        return ray.remote(SkipCollector).options(num_cpus=0, label_selector=here).remote(self._name, self._records)


def _opened(source: Any, keywords: Mapping[str, Any]) -> Stream:
    return stream(source, "cpu", **{**keywords, "prefetch": 0})


def _least_batches() -> int:
    cpus = ray.cluster_resources().get("CPU") if ray.is_initialized() else None
    return _BATCHES_PER_CPU * max(1, int(cpus or _ASSUMED_CPUS))  # an autoscaling cluster may start with no CPUs


def _mean_bytes(opened: Stream, batches: int) -> int:
    sizes = [block_of(batch).nbytes for batch in itertools.islice(opened, batches)]
    return sum(sizes) // max(1, len(sizes)) + 1
