"""The lengths for `bucket=`, where the field is not stored but computed, as by `map=`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import EndOfData, NetError
from blobflow.readers.file_reader import FileReader
from blobflow.readers.loader.lengths import measure
from blobflow.readers.sampling.buckets import Lengths
from blobflow.readers.sampling.selection import Selection
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Value
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.map_trial import UNSHARDED
from blobflow.workspace.pipeline import Pipeline, with_arguments

# Every shard, and every run, must find the same lengths.
_READER = {**UNSHARDED, "batch_size": 256, "shuffle": None, "seed": None, "block_size": None, "window_blocks": None}


def bucket_arguments(net: NetDef) -> tuple[str, int | None]:
    """Returns the `bucket` and `max_tokens` of a net's reader."""
    given = {argument.name: argument for op in net.op if op.type == "CreateReader" for argument in op.arg}
    bucket = given["bucket"].s.decode(errors="surrogateescape") if "bucket" in given else ""
    return bucket, given["max_tokens"].i if "max_tokens" in given else None


def is_computed(net: NetDef) -> bool:
    """Whether the net must run to tell the lengths. Without `max_tokens`, a stored field of that name will do."""
    bucket, max_tokens = bucket_arguments(net)
    writers = {op.type for op in net.op if bucket in op.output}
    return bool(writers - {"Read", "PadBatch"}) and (bool(max_tokens) or "Read" not in writers)


def computed_lengths(net: NetDef, workspace: Workspace, indices: Any) -> Lengths:
    """Runs a net over all the records, or those in `indices`, for the lengths of its `bucket` blob."""
    bucket, max_tokens = bucket_arguments(net)
    whole = with_arguments(net, {"CreateReader": _READER, "CreateDB": {"num_shards": None, "shard_id": None}})
    for index in reversed([i for i, op in enumerate(whole.op) if op.type == "PadBatch" and bucket in op.output]):
        del whole.op[index]
    del whole.external_output[:]
    pipeline = Pipeline(workspace, whole, [bucket])
    reader, *others = pipeline.sources.values()
    if others or not isinstance(reader, FileReader):
        raise NetError(f'bucket names "{bucket}", which is computed, so it needs a net with one CreateReader, on files')

    def read(ids: Ids | None) -> Iterator[tuple[Ids, Value]]:
        reader.select(np.arange(len(reader.store)) if ids is None else ids)
        with contextlib.suppress(EndOfData):
            while True:
                (column,), (rows,) = pipeline.step()
                yield rows.ids, column

    with contextlib.closing(reader):
        reader.open_all()
        selection = None if indices is None else Selection.of(len(reader.store), indices, None)
        shapes = measure(read, reader.store, selection, bucket, True)
    reader.origin = ()  # or a net with the same arguments would reuse the closed reader
    return Lengths.of(bucket, shapes, max_tokens)
