"""Finds every failing checksum or record count in a database from `bf.Writer`, or in a .npz file."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from blobflow.proto import TensorProtos
from blobflow.readers.formats.caffe2.counts import EMPTY_SHARD, count_problem, empty_shards
from blobflow.readers.formats.caffe2.description import has_checksums
from blobflow.readers.formats.caffe2.encoding import checksums_of
from blobflow.readers.stores.store import Store
from blobflow.tools.db.opening import OpenedDataSet

_AT_ONCE = 1024


@dataclass(frozen=True)
class Problem:
    record: int | None  # None: it is a whole file's
    source: str
    cause: str


def checksum_problems(opened: OpenedDataSet) -> Iterator[Problem]:
    first = 0
    for part in opened.parts:
        yield from (Problem(None, part.name, cause) for cause in part.checksum_failures())
        if opened.format.message is TensorProtos and has_checksums(part):
            yield from _in_records(part, first)
        first += len(part)
    if opened.format.message is TensorProtos:
        yield from (Problem(None, part.name, EMPTY_SHARD) for part in empty_shards(opened.parts))


def _in_records(part: Store, first: int) -> Iterator[Problem]:
    for start in range(0, len(part), _AT_ONCE):
        stored, computed = checksums_of(part.byte_ranges(np.arange(start, min(start + _AT_ONCE, len(part)))))
        part.check_unchanged()
        for row in np.flatnonzero(stored != computed).tolist():
            cause = (
                "the record is damaged: its checksum does not match"
                if stored[row] >= 0
                else "the record is damaged, or another program added it: it does not end in a checksum, as the rest do"
            )
            yield Problem(first + start + row, part.source(start + row), cause)
    if wrong_count := count_problem(part):
        yield Problem(None, part.name, wrong_count)
