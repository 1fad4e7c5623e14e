"""Caffe2's protodb: a file of one TensorProtos. Each tensor is a record, and its name the key."""

import itertools
from collections.abc import Iterator

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.proto import TensorProtos
from blobflow.proto.errors import DataError
from blobflow.proto.wire import spans
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.mapped_file import MappedFile


class ProtoDB(MappedFile):
    """`ranges` and `value` include a tensor's tag and length, which make it a TensorProtos: a record of one field."""

    def scan(self, limit: int | None) -> Index:
        starts, sizes = [], []
        try:
            for span in itertools.islice(spans(self.data.data, 0, len(self.data)), limit):
                if span.number != TensorProtos.PROTOS_FIELD_NUMBER or not span.sized:
                    raise DecodeError(f"no tensor starts at byte {span.start}")
                starts.append(span.start)
                sizes.append(span.stop - span.start)
        except DecodeError as error:
            raise DataError(
                f"{self.name} at record {len(starts)}: the file is damaged or cut short: {error}",
                "" if starts else "if it is not a protodb, set db_type",
            ) from None
        return [np.array(starts, np.int64), np.array(sizes, np.int64)]

    def key(self, i: int) -> bytes:
        try:
            name: str | bytes = TensorProtos.FromString(self.value(i)).protos[0].name
        except DecodeError:
            raise DataError(f"{self.name} at record {i}: the record is not a TensorProto") from None
        return name.encode() if isinstance(name, str) else name  # invalid UTF-8 comes back as bytes

    def source(self, i: int) -> str:
        try:
            return super().source(i)
        except DataError:  # the key is inside the damaged record
            return f"{self.name} at record {i}"

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """As Caffe2's cursor gives them: each value is one serialized TensorProto."""
        for key, record in super().items():
            yield key, record[next(spans(memoryview(record), 0, len(record))).payload :]
