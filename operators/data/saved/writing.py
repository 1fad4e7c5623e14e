"""Blobs as the records of a checkpoint, in the forms that Caffe2's Save writes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import Error as ProtobufError

from blobflow.operators.data.saved.handles import handle_to_proto
from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError
from blobflow.proto.saved_pb2 import BlobProto
from blobflow.proto.tensor_pb2 import PROTO_CPU, PROTO_CUDA
from blobflow.proto.tensors import from_array
from blobflow.readers.formats.databases.checkpoint_checksums import with_checksums
from blobflow.readers.formats.registry import WRITERS
from blobflow.runtime.devices import CPU, device_of, move
from blobflow.runtime.ir.values import Array, Checked, Handle, LoDTensor, Ragged, TensorList, Value

TENSOR = "Tensor"
STRING = "std::string"
CHUNK_MARK = "#%"
CHUNK_SIZE = 1_000_000


@dataclass(frozen=True)
class Encoding:
    chunk_size: int | None = CHUNK_SIZE  # in elements; None writes a tensor as one chunk
    bfloat16: bool = False  # whether to store float32 as bfloat16


def save_blobs(
    path: Path, db_type: str, blobs: Mapping[str, Value], encoding: Callable[[str], Encoding] = lambda name: Encoding()
) -> None:
    """Writes blobs to a database with checksums, atomically: it appears whole or not at all."""
    records = (record for name, value in blobs.items() for record in _records(name, value, encoding(name)))
    WRITERS[db_type.lower()](path, with_checksums(records))


def _records(name: str, value: Value, encoding: Encoding) -> Iterator[tuple[bytes, bytes]]:
    if isinstance(value, Handle):
        yield name.encode(), handle_to_proto(name, value).SerializeToString()
        return
    try:
        if isinstance(value, bytes):
            yield name.encode(), BlobProto(name=name, type=STRING, content=value).SerializeToString()
        else:
            for number, chunk in enumerate(_chunks(name, value, encoding)):
                yield f"{name}{CHUNK_MARK}{number}".encode(), chunk.SerializeToString()
    except ProtobufError:
        raise DataError(f'blob "{name}" needs a record of more than 2 GB', "set a smaller chunk_size") from None


def _chunks(name: str, value: Checked, encoding: Encoding) -> Iterator[BlobProto]:
    array = value.data if isinstance(value, Ragged) else value
    _, _, ordinal = device_of(array).name.partition(":")
    flat = move(array, CPU).reshape(-1)
    step = encoding.chunk_size or len(flat) or 1
    for begin in range(0, len(flat) or 1, step):
        part = flat[begin : begin + step]
        narrow = encoding.bfloat16 and part.dtype == np.float32
        blob = BlobProto(name=name, type=TENSOR, tensor=_bfloat16(part) if narrow else from_array(part, compact=False))
        tensor = blob.tensor
        tensor.name, tensor.dims[:] = name, array.shape
        tensor.segment.begin, tensor.segment.end = begin, begin + len(part)
        tensor.device_detail.device_type = PROTO_CUDA if ordinal else PROTO_CPU
        if ordinal:
            tensor.device_detail.device_id = int(ordinal)
        if begin == 0 and isinstance(value, LoDTensor):
            blob.lod.extend(map(from_array, value.lod))
        if begin == 0 and isinstance(value, TensorList):
            blob.sample_shapes.CopyFrom(from_array(value.shapes))
        yield blob


def _bfloat16(floats: Array) -> TensorProto:
    """Converts to bfloat16, rounding ties away from zero as Caffe2 does. A NaN is not rounded, so it stays NaN."""
    bits = floats.view(np.uint32)
    upper = np.where(np.isnan(floats), bits >> 16 | 0x40, (bits + 0x8000) >> 16).astype(np.uint16)
    return TensorProto(data_type=TensorProto.FLOAT, data_format=TensorProto.FMT_BFLOAT16, raw_data=upper.tobytes())
