"""TFRecord files. They need no index file: one walk over the lengths finds the records."""

from collections.abc import Iterator

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import TFRECORD
from blobflow.readers.batch import named
from blobflow.readers.stores.framed import FramedFile, grown
from blobflow.readers.stores.index_cache import Index


class TFRecord(FramedFile):
    """`ranges` and `value` include the framing, so that the checksums are verified as a record is parsed."""

    compressions = ("gzip", "zlib")

    @staticmethod
    def starts_like(head: bytes) -> bool:
        return TFRECORD.starts(head)

    def has_keys(self, index: Index) -> bool:
        return len(index) == 2 + bool(self.compression)

    def scan(self, limit: int | None) -> Index:
        from blobflow.readers.stores.tfrecord_kernels import CUT, state, walk

        starts, size = np.empty(limit or 1 << 12, np.int64), len(self.data)
        at, count = walk(self.data.ctypes.data, size, 0, starts, 0)
        while at < size and not limit:
            starts = grown(starts)
            at, count = walk(self.data.ctypes.data, size, at, starts, count)
        starts = starts[:count].copy()
        cut = self.cut or not self.watch.status.st_size and self.path.suffix == ".gz"  # no gzip is empty
        if cut and at == size and not (count and state(self.data.ctypes.data + starts[-1], at - starts[-1]) == CUT):
            starts = np.append(starts, size)  # cut between two records, so an empty one stands for the rest
        return [starts, np.diff(starts, append=at)]

    def key(self, i: int) -> bytes:
        return b"%d" % i

    def source(self, i: int) -> str:
        return f"{self.name} at record {i}"

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Each value is a payload alone."""
        for i, (key, record) in enumerate(super().items()):
            try:
                yield key, payload_of(record)
            except DataError as error:
                raise named(error, self.source(i)) from None


def payload_of(record: bytes) -> bytes:
    from blobflow.readers.stores import tfrecord_kernels as kernels

    state = kernels.state(np.frombuffer(record, np.uint8).ctypes.data, len(record))
    if state == kernels.CUT:
        needed = int.from_bytes(record[:8], "little") + kernels.FRAME if len(record) >= kernels.HEAD else "more"
        raise DataError(f"the file is cut short: the record has {len(record)} bytes, and needs {needed}")
    if state == kernels.BAD_LENGTH:
        raise DataError("the file is damaged or is not a TFRecord: the checksum of the record's length does not match")
    if state == kernels.BAD_PAYLOAD:
        raise DataError("the record is damaged: its checksum does not match")
    return record[kernels.HEAD : kernels.HEAD - kernels.FRAME]
