"""TFRecord files. They need no index file: one walk over the lengths finds the records."""

from collections.abc import Iterator, Sequence

import numpy as np

from blobflow.proto.errors import DataError, named
from blobflow.proto.file_types import TFRECORD
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.framed_file import FramedFile, grown
from blobflow.runtime.ir.values import Array

_FOLLOWING_RECORDS = 256


class TFRecord(FramedFile):
    """`ranges` and `value` include the framing, so that the checksums are verified as a record is parsed.

    After the records' offsets and sizes, the index has three arrays with an element for each feature that any record
    fills: a hash of its name, the first record that fills it, and the first that does not, or -1.
    """

    compressions = ("gzip", "zlib")
    has_keys = False

    @staticmethod
    def starts_like(head: bytes) -> bool:
        return TFRECORD.starts(head)

    def has_valid_extras(self, index: Index) -> bool:
        if len(index) != 5 + bool(self.compression) or len(set(map(len, index[2:5]))) > 1:
            return False
        return all(((records >= -1) & (records < len(index[0]))).all() for records in index[3:5])

    def scan(self, limit: int | None) -> Index:
        from blobflow.readers.formats.tfrecord.framing_kernels import CUT, state, walk

        starts, size = np.empty(limit or 1 << 12, np.int64), len(self.data)
        at, count = walk(self.data.ctypes.data, size, 0, starts, 0)
        while at < size and not limit:
            starts = grown(starts)
            at, count = walk(self.data.ctypes.data, size, at, starts, count)
        starts = starts[:count].copy()
        cut = self.cut or not self.watch.status.st_size and self.name.endswith(".gz")  # no gzip is empty
        if cut and at == size and not (count and state(self.data.ctypes.data + starts[-1], at - starts[-1]) == CUT):
            starts = np.append(starts, size)  # cut between two records, so an empty one stands for the rest
        sizes = np.diff(starts, append=at)
        return [starts, sizes, *_feature_census(self.data, starts, sizes)]

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields each key with the record's verified payload, without its framing."""
        for i, (key, record) in enumerate(super().items()):
            try:
                yield key, payload_of(record)
            except DataError as error:
                raise named(error, self.source(i)) from None


def _feature_census(data: Array, starts: Array, sizes: Array) -> Index:
    from blobflow.readers.formats.tfrecord import feature_kernels as kernels

    census = np.full((kernels.SLOTS, 4), -1, np.int64)
    kernels.take_census(data.ctypes.data, starts, sizes, census, np.empty(kernels.SLOTS, np.int64))
    census = census[census[:, kernels.HASH] >= 0]
    return [census[:, column].copy() for column in (kernels.HASH, kernels.FIRST_WITH, kernels.FIRST_WITHOUT)]


def records_with_other_features(shards: Sequence[TFRecord]) -> list[int]:
    """For each feature, the first record of all the shards that fills it, and the first that does not.

    Some records after the latter are listed too, which show whether it is the only one.
    """
    found, start = set[int](), 0
    seen, universal = set[int](), set[int]()  # the features that some records so far fill, and that all do
    for shard in filter(len, shards):
        features = {name: records for name, *records in zip(*(a.tolist() for a in shard.index[2:5]), strict=True)}
        found.update(start + first_with for name, (first_with, _) in features.items() if name not in seen)
        universal = universal if start else set(features)
        lacking = {name: features[name][1] if name in features else 0 for name in universal}
        firsts = {record for record in lacking.values() if record >= 0}
        span = 1 + _FOLLOWING_RECORDS // max(1, len(firsts))
        found.update(start + i for record in firsts for i in range(record, min(record + span, len(shard))))
        universal = {name for name, record in lacking.items() if record < 0}
        seen.update(features)
        start += len(shard)
    return sorted(found)


def payload_of(record: bytes) -> bytes:
    from blobflow.readers.formats.tfrecord import framing_kernels as kernels

    state = kernels.state(np.frombuffer(record, np.uint8).ctypes.data, len(record))
    if state == kernels.CUT:
        needed = int.from_bytes(record[:8], "little") + kernels.FRAME if len(record) >= kernels.HEAD else "more"
        raise DataError(f"the file is cut short: the record has {len(record)} bytes, and needs {needed}")
    if state == kernels.BAD_LENGTH:
        raise DataError("the file is damaged or is not a TFRecord: the checksum of the record's length does not match")
    if state == kernels.BAD_PAYLOAD:
        raise DataError("the record is damaged: its checksum does not match")
    return record[kernels.HEAD : kernels.HEAD - kernels.FRAME]
