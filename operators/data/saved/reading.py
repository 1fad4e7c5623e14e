"""The blobs in a checkpoint, whether blobflow or Caffe2 wrote it."""

import math
import re
from typing import NamedTuple

import numpy as np

from blobflow.operators.data.saved.handles import handle_from_proto
from blobflow.operators.data.saved.writing import CHUNK_MARK, STRING, TENSOR
from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError, Error
from blobflow.proto.saved_pb2 import BlobProto
from blobflow.proto.tensors import dtype_of, elements_of, shape_of, to_array
from blobflow.readers.formats.databases.checkpoint_checksums import checked_records, parse_blob
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, TensorList
from blobflow.runtime.memory.blobs import freeze
from blobflow.runtime.system.sandbox import PathSandbox

_CHUNK_NUMBER = re.compile(rf"{CHUNK_MARK}[0-9]+\Z")


class _Record(NamedTuple):
    number: int
    size: int  # in bytes
    header: TensorProto | None  # a tensor's dims and data type
    segment: tuple[int, int] | None


class SavedBlobs:
    """The blobs in a store. Creating it verifies every record but keeps no values; `load` then reads one blob."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._records: dict[str, list[_Record]] = {}
        for number, (key, blob, size) in enumerate(checked_records(store)):
            name, header, segment = key.decode(errors="backslashreplace"), None, None
            if blob.type == TENSOR:
                name, tensor = _CHUNK_NUMBER.sub("", name), blob.tensor
                header = TensorProto(dims=tensor.dims, data_type=tensor.data_type)
                segment = (tensor.segment.begin, tensor.segment.end) if tensor.HasField("segment") else None
            self._records.setdefault(name, []).append(_Record(number, size, header, segment))

    @property
    def names(self) -> list[str]:
        return list(self._records)

    def load(self, name: str, sandbox: PathSandbox) -> Checked:
        """Returns a blob's value on the host. A saved database's path is resolved in the sandbox."""
        records = self._records[name]
        try:
            if all(record.header is not None for record in records):
                return self._tensor(records)
            if len(records) > 1:
                raise DataError(f"it is there {len(records)} times")
            blob = self._blob(records[0])
            return blob.content if blob.type == STRING else handle_from_proto(blob, sandbox)
        except Error as error:
            raise DataError(f'{self.store.name}, blob "{name}": {error.message}', error.hint) from error.__cause__

    def _blob(self, record: _Record) -> BlobProto:
        return parse_blob(self.store, record.number, self.store.value(record.number))

    def _tensor(self, records: list[_Record]) -> Checked:
        header = records[0].header
        assert header is not None
        if any(record.header != header for record in records):
            raise DataError("its chunks differ in dims or data type")
        shape = shape_of(header)
        chunks = _in_order(records, math.prod(shape))
        array = np.empty(shape, dtype_of(header.data_type))
        value: Checked = array
        for begin, end, record in chunks:
            blob = self._blob(record)
            elements = elements_of(blob.tensor)
            if len(elements) != end - begin:
                raise DataError(f"the chunk for elements {begin} to {end} holds {len(elements)} values")
            array.reshape(-1)[begin:end] = elements
            if blob.lod:
                value = LoDTensor.checked(array, [to_array(level).tolist() for level in blob.lod])
            elif blob.HasField("sample_shapes"):
                value = _samples(array, to_array(blob.sample_shapes))
        freeze(array)
        return value


def _in_order(records: list[_Record], total: int) -> list[tuple[int, int, _Record]]:
    """Returns a tensor's chunks as sorted (begin, end, record), after checking that they cover it exactly once."""
    chunks = sorted(((*(record.segment or (0, total)), record) for record in records), key=lambda chunk: chunk[:2])
    covered = 0
    for begin, end, record in chunks:
        if not 0 <= begin <= end <= total:
            raise DataError(f"a chunk is for elements {begin} to {end}, but the tensor has {total}")
        if end - begin > record.size:  # no element takes less than a byte
            raise DataError(f"a chunk claims {end - begin} elements, but has only {record.size} bytes")
        if begin < covered or (begin == end and len(chunks) > 1):
            raise DataError(f"a chunk is doubled: elements {begin} to {min(end, covered)} are there twice")
        if begin > covered:
            raise DataError(f"a chunk is missing: elements {covered} to {begin} of {total} are not there")
        covered = end
    if covered < total:
        raise DataError(f"a chunk is missing: elements {covered} to {total} of {total} are not there")
    return chunks


def _samples(flat: Array, shapes: Array) -> TensorList:
    sound = flat.ndim == 1 and shapes.ndim == 2 and shapes.dtype == np.int64 and (shapes >= 0).all()
    if not sound or shapes.prod(axis=1, dtype=np.float64).sum() != len(flat):  # float64, since int64 could overflow
        raise DataError("the shapes of its samples do not add up to its elements")
    return TensorList(flat, shapes)
