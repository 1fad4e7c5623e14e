"""The code that Ray's workers run: a read task streams a range of batches and converts them to Arrow blocks."""

import itertools
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowVariableShapedTensorType

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, ShapeError
from blobflow.proto.tensors import STRING
from blobflow.readers.batch import Skipped
from blobflow.readers.file_reader import FileReader
from blobflow.readers.reader import SkipList
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Ragged, TensorList, Value
from blobflow.streaming.stream import Stream, stream

# Opening takes time in proportion to the whole data set, so a worker caches its latest streams for later tasks.
_CACHED_STREAMS = 2
_idle: dict[tuple[str, int], tuple["StreamSpec", Stream]] = {}


class SkipCollector:
    """A Ray actor that collects the records that all tasks skip, so that the skip limit applies to their total."""

    def __init__(self, name: str, records: int) -> None:
        self._list, self._records = SkipList(name), records

    def add(self, records: Sequence[Skipped]) -> None:
        self._list.add(records, self._records)

    def records(self) -> list[Skipped]:
        return sorted(self._list.records.values(), key=lambda record: record.number)


@dataclass(frozen=True)
class StreamSpec:
    """What a worker needs to reopen the driver's stream. `state` is that stream's initial state."""

    source: Any
    keywords: Mapping[str, Any]
    state: Mapping[str, Any]
    collector: Any
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def open(self, cores: int) -> Stream:
        # Ray has given the other cores to other tasks. A user's object may not be safe in several threads.
        alone = cores == 1 or not isinstance(self.source, str | os.PathLike | NetDef | Mapping)
        threads = {} if "threads" in self.keywords else {"threads": 1, "prefetch": 0} if alone else {"threads": cores}
        opened = stream(self.source, "cpu", **{**threads, **self.keywords})
        try:
            opened.load_state_dict(self.state)
        except DataError as error:
            opened.close()
            raise DataError(
                f"this worker finds other data than the driver did: {error.message}",
                "every machine needs the same files at the same path, unchanged during the job",
            ) from None
        return opened


def readers_of(opened: Stream, state: Mapping[str, Any]) -> list[FileReader]:
    """Returns a stream's readers. They are all FileReaders, because the stream has a state."""
    return [cast(FileReader, opened.workspace.reader(name)) for name in state["readers"]]


def read(shared: Any, key: str, batches: range) -> Iterator[Any]:
    """Yields an Arrow block for each batch in the range.

    `shared` is Ray's reference to the StreamSpec. A batch depends only on its number, so Ray may retry the task on any
    worker.
    """
    cores = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    spec, opened = _idle.pop((key, cores), None) or (ray.get(shared), None)
    if opened is None:
        opened = spec.open(cores)
    try:
        opened.set_epoch(0)
        for reader in readers_of(opened, spec.state):
            reader.seek(batches.start)
        reported = len(opened.skipped)
        for batch in itertools.islice(opened, len(batches)):
            if skipped := opened.skipped[reported:]:
                ray.get(spec.collector.add.remote(skipped))
                reported += len(skipped)
            if len(next(iter(batch.values()))):  # with no rows, Arrow cannot tell the type of strings
                yield block_of(batch)
    except BaseException:
        opened.close()
        raise
    if isinstance(spec.source, NetDef):  # a net may hold state, such as a counter, so its stream is not reused
        opened.close()
    else:
        _idle[key, cores] = spec, opened
    while len(_idle) > _CACHED_STREAMS:
        _idle.pop(next(iter(_idle)))[1].close()


def block_of(batch: Mapping[str, Checked]) -> Any:
    rows = {name: len(value) if isinstance(value, Ragged) or np.ndim(value) else None for name, value in batch.items()}
    if None in rows.values() or len(set(rows.values())) > 1:
        found = ", ".join(f'"{name}" has {count or "none"}' for name, count in rows.items())
        raise ShapeError(f"Ray needs a row for each record in every output, but {found}", "pick some with fields=")
    plain = {name: value for name, value in batch.items() if _is_plain(value)}
    converted = BlockAccessor.batch_to_arrow_block(plain)  # tensors get the type that Ray is set to use
    return pa.table({name: converted[name] if name in plain else _column(value) for name, value in batch.items()})


def _is_plain(value: Value) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype != STRING or value.ndim == 1)


def _column(value: Checked) -> Any:
    """Converts a ragged or string value to an Arrow column.

    Ray's own conversion goes row by row, and gives a type that depends on whether the rows happen to differ in shape.
    """
    if isinstance(value, LoDTensor) and len(value.lod) == 1:
        rows = np.diff(value.lod[0])[:, None]
        row_dims = np.tile(np.array(value.data.shape[1:], np.int64), (len(rows), 1))
        value = TensorList(value.data.reshape(-1), np.hstack([rows, row_dims]))
    if isinstance(value, LoDTensor):
        column = _lists(value.data)
        for offsets in reversed(value.lod):
            column = pa.LargeListArray.from_arrays(offsets, column)
        return column
    if not isinstance(value, TensorList):
        return _lists(value)
    rank, elements = value.shapes.shape[1], pa.LargeListArray.from_arrays(value.offsets, _lists(value.data))
    if rank == 1:
        return elements
    if value.dtype == STRING:
        return pa.array([sample.tolist() for sample in value])
    tensors = ArrowVariableShapedTensorType(elements.type.value_type, rank)
    parts = [elements, _lists(value.shapes)]
    return tensors.wrap_array(pa.StructArray.from_arrays(parts, ["data", "shape"]).cast(tensors.storage_type))


def _lists(array: Array) -> Any:
    """Converts an array to nested Arrow lists, with a level for each dimension after the first."""
    column = pa.array(array.reshape(-1))
    for axis in reversed(range(1, array.ndim)):
        lists = int(np.prod(array.shape[:axis]))
        column = pa.LargeListArray.from_arrays(np.arange(lists + 1) * array.shape[axis], column)
    return column
