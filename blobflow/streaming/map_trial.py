"""Tries the `map=` function on a stream's first records, because only its results show which fields it returns."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from blobflow.operators.data.mapping import Function, describe, samples_of
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, EndOfData, NetError
from blobflow.readers.file_reader import FileReader
from blobflow.readers.reader import ALWAYS_SKIPPABLE
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.transforms.per_sample import raise_named
from blobflow.runtime.transforms.sample_context import BadRecord
from blobflow.runtime.workspace import Workspace
from blobflow.workspace.pipeline import Pipeline, with_arguments

_CLEARED_ARGUMENTS = ("last_batch", "num_shards", "shard_id", "cache", "cache_mb", "epochs")
# The trial's reader is unsharded, so that all shards see the same records and agree on the fields.
_READER = {"batch_size": ALWAYS_SKIPPABLE - 2, "on_error": "skip", "prefetch": 0, **dict.fromkeys(_CLEARED_ARGUMENTS)}
_MOST_BATCHES = 8


def try_out(
    net: NetDef, workspace: Workspace, names: list[str], function: Function, indices: Any, weights: Any
) -> list[Mapping[str, Any]]:
    """Returns the function's results for the first batch in which any record succeeds.

    Records that fail in that batch are ignored here, and the stream reports them when it reaches them.
    """
    trial = Pipeline(workspace, with_arguments(net, {"CreateReader": _READER}), names)
    reader, *others = trial.sources.values() or [None]
    if others or not isinstance(reader, FileReader):
        raise NetError("map= is tried on the first records, so it needs a net with one CreateReader, on files")
    results, failures = [], []
    with contextlib.closing(reader):
        reader.select(indices, weights)
        for _ in range(_MOST_BATCHES):
            try:
                columns, (rows,) = trial.step()
            except (EndOfData, DataError) as error:
                if isinstance(error, EndOfData) or reader.skipped:  # the reader may have hit its skip limit
                    break
                raise
            for row, sample in enumerate(samples_of(names, [move(column, CPU) for column in columns])):
                try:
                    result = function(sample, np.random.default_rng(row))
                    describe([result])
                    results.append(result)
                except Exception as error:
                    cause = error.error if isinstance(error, BadRecord) else error
                    failures.append((cause, rows.source(rows.ids[row])))
            if results:
                return results
    if failures:
        raise_named(*failures[0])
    if reader.skipped:
        raise DataError(f"{reader.skipped[0]}: {reader.skipped[0].reason}")
    raise DataError(f"{reader.name} holds no records to try map= on")
