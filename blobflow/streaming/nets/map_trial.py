"""Tries the `map=` function on a stream's first records, because only its results show which fields it returns."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from blobflow.operators.data.mapping import Function, RecordFunction, describe, detached, samples_of
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, EndOfData, NetError
from blobflow.readers.file_reader import FileReader
from blobflow.readers.processes.pool import opening_pool
from blobflow.readers.processes.worker import JobContext
from blobflow.readers.reader import ALWAYS_SKIPPABLE
from blobflow.readers.sampling.selection import Selection
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.transforms.per_sample import raise_named
from blobflow.runtime.transforms.sample_context import BadRecord
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.sources import FieldLike, declaration_of
from blobflow.workspace.pipeline import Pipeline, with_arguments

_Call: TypeAlias = Callable[[int, dict[str, Any], str], Any]  # of a number for the seed, a sample and its name

_BATCH_SIZE, _SPREAD = ALWAYS_SKIPPABLE - 2, 24
# The arguments to clear for a reader that gives the same records on every shard.
UNSHARDED = dict.fromkeys(
    ("last_batch", "num_shards", "shard_id", "cache", "cache_mb", "epochs", "bucket", "max_tokens")
)
_READER = {**UNSHARDED, "batch_size": _BATCH_SIZE, "on_error": "skip", "prefetch": 0}
_MOST_BATCHES = 8


def try_out(
    net: NetDef, workspace: Workspace, names: list[str], function: Function, indices: Any, weights: Any
) -> list[Mapping[str, Any]]:
    """Returns the function's results for the first batch in which any record succeeds.

    If those hold arrays, results for records from all over the data follow, which show whose sizes vary. Records that
    fail are ignored here, and the stream reports them when it reaches them.
    """
    trial = Pipeline(workspace, with_arguments(net, {"CreateReader": _READER}), names)
    reader, *others = trial.sources.values() or [None]
    if others or not isinstance(reader, FileReader):
        raise NetError("map= is tried on the first records, so it needs a net with one CreateReader, on files")
    failures: list[tuple[Exception, str]] = []
    call = _caller(function)
    with contextlib.closing(reader):
        reader.select(indices, weights)
        results = next(filter(None, _batches(trial, reader, names, call, failures)), [])
        selection = Selection.of(reader.store.records_at_hand, indices, weights)
        if results and selection.count > _BATCH_SIZE and any(field.dims for field in describe(results)):
            # A stride would miss a pattern with its period, such as every other record.
            shares = (np.arange(_SPREAD) + np.random.default_rng(0).random(_SPREAD)) / _SPREAD
            positions = np.append(shares * selection.count, selection.count - 1).astype(np.int64)
            reader.select(selection.records(np.unique(positions), 0, 0))
            for batch in _batches(trial, reader, names, call, []):
                results += [result for result in batch if result.keys() == results[0].keys()]
    if results:
        return results
    if failures:
        raise_named(*failures[0])
    if reader.skipped:
        raise DataError(f"{reader.skipped[0]}: {reader.skipped[0].reason}")
    raise DataError(f"{reader.name} holds no records to try map= on")


def _caller(function: Function) -> _Call:
    """Returns a function that tries a sample, in a worker process if the stream has any. That raises BadRecord."""

    def job(request: tuple[int, dict[str, Any]], context: JobContext | None = None) -> Mapping[str, Any]:
        row, sample = request
        if context:
            context.begin(0, seed=row)
        try:
            result = function(sample, np.random.default_rng(row))
        except Exception as error:
            raise BadRecord(0, error) from None
        describe([result])
        return {name: detached(value) for name, value in result.items()}

    if (pool := opening_pool.get()) is None:
        return lambda row, sample, source: job((row, sample))
    number = pool.add(job)
    return lambda row, sample, source: pool.submit(number, (row, sample), lambda row: source).result()


def _batches(
    trial: Pipeline, reader: FileReader, names: list[str], call: _Call, failures: list[tuple[Exception, str]]
) -> Iterator[list[Mapping[str, Any]]]:
    """Yields the results for each of the trial's next few batches, and adds to `failures`."""
    for _ in range(_MOST_BATCHES):
        try:
            columns, (rows,) = trial.step()
        except (EndOfData, DataError) as error:
            if isinstance(error, EndOfData) or reader.skipped:  # the reader may have hit its skip limit
                return
            raise
        results = []
        for row, sample in enumerate(samples_of(names, [move(column, CPU) for column in columns])):
            source = rows.source(rows.ids[row])
            try:
                results.append(call(int(rows.ids[row]), sample, source))
            except BadRecord as bad:
                failures.append((bad.error, source))
        yield results


def declare_results(net: NetDef, workspace: Workspace, asked: Sequence[FieldLike]) -> None:
    """Makes the results of the net's last `map=` ragged where `fields=` declares so, whatever the trial has shown."""
    declared = {field.name: field.dims for field in map(declaration_of, asked) if -1 in field.dims}
    for op in [op for op in net.op if op.type == "Map" and declared][-1:]:
        function = workspace.blobs[op.input[0]]
        assert isinstance(function, RecordFunction)
        function.fields = tuple(
            replace(field, dims=tuple(None if dim < 0 else dim for dim in declared[field.name]))
            if field.name in declared
            else field
            for field in function.fields
        )
