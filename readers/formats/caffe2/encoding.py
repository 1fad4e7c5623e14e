"""Columns as TensorProtos records, with no Python for each record. Importing it loads Numba."""

import math
from collections.abc import Sequence

import numpy as np

from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, from_array, payload_field
from blobflow.proto.written_pb2 import RecordNotes
from blobflow.readers.formats.caffe2 import encoding_kernels as kernels
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.stores.bytes_kernels import blank_strings, spans_of
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.values import Array, TensorList
from blobflow.runtime.transforms.sample_context import BadRecord

MOST_RECORD_BYTES = (1 << 31) - (1 << 26)  # protobuf's limit, less room for the notes
_ENCODINGS = {"string_data": kernels.STRINGS, "int32_data": kernels.VARINTS, "int64_data": kernels.VARINTS}


class Encoder:
    """Each tensor has the payload form that `from_array` would give it.

    Names are only in the first record's notes: in every tensor, they made shuffled reading a quarter slower.
    """

    def __init__(self, fields: Fields) -> None:
        self._heads = []
        self._table = np.zeros((len(fields), kernels.SHAPES + 1), np.int64)
        for row, field in zip(self._table, fields, strict=True):
            data_type, payload = from_array(np.empty(0, field.dtype)).data_type, payload_field(field.dtype)
            head = np.frombuffer(TensorProto(data_type=data_type).SerializeToString(), np.uint8)
            self._heads.append(head)
            row[kernels.ENCODING] = _ENCODINGS.get(payload, kernels.RAW)
            row[kernels.TAG] = TensorProto.DESCRIPTOR.fields_by_name[payload].number << 3 | 2
            row[kernels.RANK], row[kernels.HEAD], row[kernels.HEAD_SIZE] = len(field.dims), head.ctypes.data, len(head)

    def encode(self, columns: Sequence[Array | TensorList]) -> list[bytes]:
        """Serializes columns of one length, with their fields' dtypes and ranks, as records. Raises BadRecord."""
        table, held = self._table.copy(), []
        for row, column in zip(table, columns, strict=True):
            if isinstance(column, TensorList):
                values, offsets, shapes = column.data, column.offsets, np.ascontiguousarray(column.shapes, np.int64)
            else:
                dims = column.shape[1:]
                values, offsets, shapes = column, np.array([0, math.prod(dims)], np.int64), np.array(dims, np.int64)
            values = spans_of(values) if values.dtype == STRING else np.ascontiguousarray(values)
            held.append((values, offsets, shapes))
            row[kernels.ITEMSIZE], row[kernels.VARIES] = values.itemsize, isinstance(column, TensorList)
            row[kernels.VALUES :] = [array.ctypes.data for array in held[-1]]
        sizes = np.empty(len(columns[0]), np.int64)
        kernels.measure(table, sizes)
        for large in np.flatnonzero(sizes > MOST_RECORD_BYTES).tolist():
            raise BadRecord(large, DataError(f"it has {sizes[large]:,} bytes, and the limit is {MOST_RECORD_BYTES:,}"))
        records, addresses = blank_strings(sizes)
        kernels.write(table, addresses)
        return list(records.tolist())


def checksums_of(records: Ranges) -> tuple[Array, Array]:
    """Returns each record's stored checksum, or -1 if it has none, and the checksum computed from its bytes."""
    stored, computed = np.empty((2, len(records)), np.int64)
    kernels.checksums(records.addresses, records.sizes, stored, computed)
    return stored, computed


def with_notes(record: bytes, notes: RecordNotes) -> bytes:
    body = record[: -kernels.CHECKSUM_BYTES] + notes.SerializeToString()
    checksum = checksums_of(Ranges.of([body + bytes(kernels.CHECKSUM_BYTES)]))[1][0]
    return body + RecordNotes(checksum=int(checksum)).SerializeToString()
