"""Fields that accept TensorProtos records as Caffe2's ImageInput does: it counts values, and seldom looks at dims."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from google.protobuf.message import DecodeError

from blobflow.proto import TensorProtos
from blobflow.proto.tensors import DATA_TYPES, elements_of
from blobflow.readers.formats.parsing.base import Fields
from blobflow.runtime.ir.spec import Field


@dataclass(frozen=True)
class OpenField(Field):
    """A ragged field whose tensors may leave out their last dimension, which follows from the number of values.

    So a vector needs no dims, and an image with one channel needs only its height and width.
    """

    optional: bool = False  # for the last field only: a record may end before it, which gives it no values


def are_open(fields: Fields | None) -> TypeGuard[Fields]:
    return any(isinstance(field, OpenField) for field in fields or ())


def fitted(fields: Fields, found: Fields) -> Fields:
    """Open fields, with the dtypes and ranks of a record's tensors. A matrix is taken for an image with one channel.

    If the record has another number of tensors, their own fields are returned, for the caller to refuse.
    """
    if len(found) != len(fields):
        return found
    return tuple(
        replace(field, dtype=tensor.dtype, dims=(None,) * (3 if len(tensor.dims) == 2 else len(tensor.dims)))
        for field, tensor in zip(fields, found, strict=True)
    )


def spelled_out(record: bytes, fields: Fields) -> bytes:
    """Returns the record with the dimension and the last tensor that OpenFields let it omit. Errors are left in."""
    if not are_open(fields):
        return record
    try:
        message = TensorProtos.FromString(record)
    except DecodeError:
        return record
    for tensor, field in zip(message.protos, fields, strict=False):
        if len(tensor.dims) + 1 == len(field.dims):
            tensor.dims.append(len(elements_of(tensor)) // max(math.prod(tensor.dims), 1))
    last: Any = fields[-1]
    if last.optional and len(message.protos) == len(fields) - 1:
        message.protos.add(data_type=DATA_TYPES[last.dtype], dims=[0] * len(last.dims))
    return message.SerializeToString()
