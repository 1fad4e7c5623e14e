"""Verifies the checksums that `bf.Writer` puts in its records. Importing this module imports Numba."""

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.proto.errors import DataError
from blobflow.proto.written_pb2 import RecordNotes
from blobflow.readers.formats.caffe2.encoding import checksums_of
from blobflow.readers.formats.caffe2.encoding_kernels import mark, unmarked
from blobflow.readers.stores.store import Ids, Store
from blobflow.runtime.transforms.sample_context import BadRecord


class Checksums:
    """Each record is verified once, since a file that changes afterwards is refused. Threads share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sound = np.zeros(len(store) // 8 + 1, np.uint8)  # a bit each. One that a race loses costs a second look.

    def verify(self, ids: Ids) -> None:
        """Verifies the records that have not been verified yet. Raises BadRecord."""
        rows = np.empty(len(ids), np.int64)
        if not len(rows := rows[: unmarked(self._sound, ids, rows)]):
            return
        fresh = ids[rows]
        records = self._store.byte_ranges(fresh)
        stored, computed = checksums_of(records)
        for at in np.flatnonzero((stored != computed) & (stored >= 0)).tolist():
            if _has_checksum(records[at]):
                mark(self._sound, fresh[:at])
                self._store.check_unchanged(fresh)
                error = DataError(
                    "the record is damaged: its checksum does not match",
                    "a program that edits a record must call DiscardUnknownFields() on it",
                )
                raise BadRecord(int(rows[at]), error)
        mark(self._sound, fresh)


def _has_checksum(record: bytes) -> bool:
    """Whether a record really has a checksum field. Another program's record may end in the same bytes by chance."""
    try:
        return RecordNotes.FromString(record).HasField("checksum")
    except DecodeError:
        return True
