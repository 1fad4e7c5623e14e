"""Fields that accept TensorProtos records as Caffe2's ImageInput does: it counts values, and seldom looks at dims."""

import math
from dataclasses import dataclass, replace

from google.protobuf.message import DecodeError

from blobflow.proto import TensorProtos
from blobflow.proto.tensors import DATA_TYPES, elements_of
from blobflow.runtime.spec import Field


@dataclass(frozen=True)
class OpenField(Field):
    """A ragged field whose tensors may leave out their last dimension, which follows from the number of values.

    So a vector needs no dims, and an image with one channel needs only its height and width.
    """

    optional: bool = False  # a record may end before it, which gives it no values

    def like(self, found: Field) -> "OpenField":
        """With the dtype and rank of a record's tensor, which is taken to be a vector or an image if it could be."""
        rank = len(found.dims)
        return replace(self, dtype=self.dtype or found.dtype, dims=(None,) * {0: 1, 2: 3}.get(rank, rank))


def are_open(fields: tuple[Field, ...] | None) -> bool:
    return bool(fields) and all(isinstance(field, OpenField) for field in fields or ())


def spelled_out(record: bytes, fields: tuple[Field, ...]) -> bytes:
    """The record with the dims and the optional tensors that it leaves out. Other faults are left for the parser."""
    try:
        message = TensorProtos.FromString(record)
    except DecodeError:
        return record
    for tensor, field in zip(message.protos, fields, strict=False):
        if len(tensor.dims) == max(len(field.dims), 1) - 1:
            tensor.dims.append(len(elements_of(tensor)) // max(math.prod(tensor.dims), 1))
    last = fields[-1]
    if isinstance(last, OpenField) and last.optional and len(message.protos) == len(fields) - 1:
        message.protos.add(data_type=DATA_TYPES[last.dtype], dims=[0] * len(last.dims))
    return message.SerializeToString()
