"""Converts a program's variable declarations to Specs."""

import numpy as np

from blobflow.proto.errors import DataError, NetError
from blobflow.proto.paddle_pb2 import LoDTensorDesc, VarDesc
from blobflow.proto.tensors import MAX_RANK
from blobflow.runtime.ir.spec import DType, Spec

LOD_TENSOR, FEED_MINIBATCH, FETCH_LIST, TENSOR_ARRAY, READER, RAW = 7, 9, 10, 13, 15, 17
_DTYPES = dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64")))
_DTYPES |= {20: "uint8", 21: "int8"}
_OTHER_TYPES = {19: "SIZE_T", 22: "BF16", 23: "COMPLEX64", 24: "COMPLEX128"}


def dtype_for(number: int) -> DType:
    if number not in _DTYPES:
        raise DataError(f"a blob cannot hold elements of Paddle's type {_OTHER_TYPES.get(number, number)}")
    return np.dtype(_DTYPES[number])


def tensor_spec(described: LoDTensorDesc) -> Spec:
    dims = tuple(described.tensor.dims)
    if not 0 <= described.lod_level <= MAX_RANK - len(dims):
        raise DataError(f"it has {len(dims)} dimensions and lod_level {described.lod_level}, which is out of range")
    return Spec(dims, dtype_for(described.tensor.data_type), lod_level=described.lod_level if dims else 0)


def variable_spec(variable: VarDesc) -> Spec:
    if variable.type.type != LOD_TENSOR:
        raise NetError(f'variable "{variable.name}" is of Paddle\'s type {variable.type.type}, and not a tensor')
    try:
        return tensor_spec(variable.type.lod_tensor)
    except DataError as error:
        raise DataError(f'variable "{variable.name}": {error.message}') from None


def is_saved(variable: VarDesc) -> bool:
    return variable.persistable and variable.type.type not in (FEED_MINIBATCH, FETCH_LIST, READER, RAW)
