"""Arrays to and from TensorProto."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blobflow.proto.errors import DataError, did_you_mean
from blobflow.proto.tensor_pb2 import TensorProto

MAX_RANK = 32
STRING = np.dtype(object)

DTYPES: dict[int, np.dtype[Any]] = {
    TensorProto.FLOAT: np.dtype("float32"),
    TensorProto.INT32: np.dtype("int32"),
    TensorProto.BYTE: np.dtype("uint8"),
    TensorProto.STRING: STRING,
    TensorProto.BOOL: np.dtype("bool"),
    TensorProto.UINT8: np.dtype("uint8"),
    TensorProto.INT8: np.dtype("int8"),
    TensorProto.UINT16: np.dtype("uint16"),
    TensorProto.INT16: np.dtype("int16"),
    TensorProto.INT64: np.dtype("int64"),
    TensorProto.FLOAT16: np.dtype("float16"),
    TensorProto.DOUBLE: np.dtype("float64"),
}
DATA_TYPES = {dtype: number for number, dtype in DTYPES.items()}  # uint8 is UINT8, the later entry
_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()} | {
    TensorProto.DataType.Name(number).lower(): dtype for number, dtype in DTYPES.items()
}
_OWN_FIELD: dict[int, str] = {
    TensorProto.FLOAT: "float_data",
    TensorProto.DOUBLE: "double_data",
    TensorProto.INT32: "int32_data",
    TensorProto.INT64: "int64_data",
    TensorProto.STRING: "string_data",
}


def dtype_of(data_type: int | str) -> np.dtype[Any]:
    """The dtype for a DataType's number or name, or for NumPy's name of it."""
    dtype = _BY_NAME.get(data_type.lower()) if isinstance(data_type, str) else DTYPES.get(data_type)
    if dtype is None:
        raise DataError(f"unknown data type {data_type!r}", did_you_mean(str(data_type), _BY_NAME))
    return dtype


def dtype_name(dtype: np.dtype[Any] | None) -> str:
    return "?" if dtype is None else "string" if dtype == STRING else dtype.name


def string_array(items: Any) -> NDArray[Any]:
    """A 1-D object array. NumPy's own bytes dtype would drop trailing zeros."""
    return np.fromiter(items, STRING, len(items))


def shape_of(tensor: TensorProto) -> tuple[int, ...]:
    if len(tensor.dims) > MAX_RANK:
        raise DataError(f"it has {len(tensor.dims)} dimensions, and the limit is {MAX_RANK}")
    shape = tuple(tensor.dims)
    # NumPy refuses a huge extent even beside a zero.
    if any(extent < 0 for extent in shape) or math.prod(filter(None, shape)) >= 1 << 56:
        raise DataError(f"its dims {list(shape)} are not a possible shape")
    return shape


def elements_of(tensor: TensorProto) -> NDArray[Any]:
    """The payload as a flat array, whichever of its forms the tensor uses."""
    dtype = dtype_of(tensor.data_type)
    if tensor.storage_type in (TensorProto.EXTERNAL, TensorProto.NO_CONTENT):
        raise DataError(f"its storage_type is {TensorProto.StorageType.Name(tensor.storage_type)}: it holds no data")
    if tensor.data_format == TensorProto.FMT_BFLOAT16 and tensor.data_type == TensorProto.FLOAT:
        return (_from_bytes(tensor.raw_data, np.dtype("uint16")).astype(np.uint32) << 16).view(np.float32)
    if tensor.data_format != TensorProto.FMT_PROTOBUF:
        raise DataError(f"data_format {tensor.data_format} is not defined for {dtype_name(dtype)}")
    if dtype == STRING:
        return string_array(tensor.string_data)
    if tensor.storage_type == TensorProto.RAW:
        return _from_bytes(tensor.raw_data, dtype)
    if tensor.data_type in _OWN_FIELD:
        return np.array(getattr(tensor, _OWN_FIELD[tensor.data_type]), dtype)
    if tensor.data_type == TensorProto.BYTE or tensor.HasField("byte_data"):
        return _from_bytes(tensor.byte_data, dtype)
    widened = np.array(tensor.int32_data, np.int32)
    return widened.astype(np.uint16).view(dtype) if dtype == np.float16 else widened.astype(dtype)


def _from_bytes(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    if len(data) % dtype.itemsize:
        raise DataError(f"its {len(data)} bytes are not a whole number of {dtype.name} values")
    if dtype == np.bool_:
        return np.frombuffer(data, np.uint8).astype(dtype)
    return np.frombuffer(data, dtype)


def to_array(tensor: TensorProto) -> NDArray[Any]:
    """The tensor as an array, which may be read-only."""
    shape, elements = shape_of(tensor), elements_of(tensor)
    if len(elements) != math.prod(shape):
        raise DataError(f"its dims {list(shape)} call for {math.prod(shape)} values, but it holds {len(elements)}")
    return elements.reshape(shape)


def payload_field(dtype: np.dtype[Any]) -> str:
    """Where a compact tensor holds its values."""
    return _OWN_FIELD.get(DATA_TYPES[dtype], "byte_data")


def from_array(array: NDArray[Any], compact: bool = True) -> TensorProto:
    """A tensor for the array. `compact` keeps narrow types as bytes; Caffe2's Save widens them to int32."""
    if array.dtype not in DATA_TYPES:
        raise DataError(f"a TensorProto cannot hold {array.dtype.name}")
    data_type: Any = DATA_TYPES[array.dtype]
    tensor = TensorProto(dims=array.shape, data_type=data_type)
    flat = array.reshape(-1)
    if array.dtype.kind == "f" and data_type in _OWN_FIELD:
        # Packed floats are their little-endian bytes, so they need not pass through Python one by one.
        packed = TensorProto(byte_data=flat.tobytes()).SerializeToString()
        number = TensorProto.DESCRIPTOR.fields_by_name[_OWN_FIELD[data_type]].number
        tensor.MergeFromString(bytes([number << 3 | 2]) + packed[1:])
    elif data_type in _OWN_FIELD:
        getattr(tensor, _OWN_FIELD[data_type]).extend(flat.tolist())
    elif compact:
        tensor.byte_data = flat.tobytes()
        if data_type == TensorProto.UINT8:
            tensor.data_type = TensorProto.BYTE  # what Caffe2's data set tools write
    else:
        tensor.int32_data.extend((flat.view(np.uint16) if flat.dtype == np.float16 else flat).astype(np.int32).tolist())
    return tensor
