"""Reads an ONNX file and its tensors. Large ones go from the file straight into their arrays, and are never parsed."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from blobflow.importers.imported_model import MissingWeights
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import DataError
from blobflow.proto.file_types import head_of, looks_like, wrong_type
from blobflow.proto.files import MAX_MESSAGE_BYTES
from blobflow.proto.limits import MAX_NESTING, MAX_OPERATORS
from blobflow.proto.tensors import DATA_TYPES, shape_of, string_array
from blobflow.proto.wire import sized_field, spans
from blobflow.readers.io.mapping import opened
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.system.sandbox import PathSandbox

_LARGE = 1 << 14  # bytes. A smaller message is left as it is
_MOST_FIELDS = 10 * MAX_OPERATORS
_TENSOR = onnx.TensorProto.DESCRIPTOR
_PAYLOADS = {_TENSOR.fields_by_name[name].number for name in ("raw_data", "float_data", "double_data")}
_HOLDERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "TensorProto"}  # of tensors
_ITSELF = "\0"  # the location of a payload that has been left in the model's own file


def type_name(data_type: int) -> str:
    known = data_type in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(data_type)).lower() if known else f"number {data_type}"


def dtype_for(data_type: int) -> DType:
    """Returns the dtype of one of ONNX's element types, if a blob can hold it."""
    if data_type not in onnx.helper.get_all_tensor_dtypes() or (dtype := _stored_dtype(data_type)) not in DATA_TYPES:
        raise NotTranslated(f"the type {type_name(data_type)}")
    return dtype


def _stored_dtype(data_type: int) -> DType:
    dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(data_type))
    return dtype


def held_dtype(data_type: int) -> DType:
    """As `dtype_for`, but the narrow types in which weights are stored get one that holds all their values."""
    name = type_name(data_type)
    if name in ("int4", "uint4", "int2", "uint2"):
        return np.dtype(name[:-1] + "8")
    return np.dtype(np.float32) if name.startswith(("bfloat", "float8", "float4")) else dtype_for(data_type)


def read_model(path: Path) -> onnx.ModelProto:
    """Parses a model. Its large tensors are marked as external, and `Tensors` reads them."""
    with opened(path, str(path)) as file:
        size = os.fstat(file.fileno()).st_size
        if size >= MAX_MESSAGE_BYTES:
            raise DataError(
                f"cannot read {path}: it is larger than the limit of 2 GiB, past which weights are external"
            )
        try:
            if size < _LARGE:
                model = onnx.ModelProto.FromString(file.read())
            else:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    model = onnx.ModelProto.FromString(_Skeleton(data).of(onnx.ModelProto.DESCRIPTOR, 0, size, 0))
        except DecodeError:
            model = None
    if model is None or not (model.HasField("graph") and model.opset_import):
        if (kind := looks_like("", head_of(path))) and "ONNX" not in kind.description:
            raise wrong_type(DataError, path, kind, "an ONNX model")
        raise DataError(f"{path} is {'cut short, damaged or not an ONNX model' if size else 'empty'}")
    return model


class _Skeleton:
    """Copies a serialized model, with a reference in place of each large payload."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._fields = data, 0

    def of(self, message: Descriptor, start: int, stop: int, depth: int) -> bytes:
        if depth > 3 * MAX_NESTING + 4:
            raise DecodeError("it is nested too deeply")
        return b"".join(self._parts(message, start, stop, depth))

    def _parts(self, message: Descriptor, start: int, stop: int, depth: int) -> Iterator[bytes]:
        copied = start
        for span in spans(self._data, start, stop):
            self._fields += 1
            if self._fields > _MOST_FIELDS:  # numbers that are not packed. The parser is much faster at those
                break
            if span.stop - span.payload < _LARGE or (field := message.fields_by_number.get(span.number)) is None:
                continue
            if message is _TENSOR and span.number in _PAYLOADS:
                place = {"location": _ITSELF, "offset": span.payload, "length": span.stop - span.payload}
                entries = [{"key": key, "value": str(value)} for key, value in place.items()]
                part = onnx.TensorProto(data_location="EXTERNAL", external_data=entries).SerializeToString()
                yield self._data[copied : span.start] + self._data[span.stop : stop] + part
                return
            if field.message_type and field.message_type.name in _HOLDERS:
                yield self._data[copied : span.start]
                yield sized_field(span.number, self.of(field.message_type, span.payload, span.stop, depth + 1))
                copied = span.stop
        yield self._data[copied:stop]


class Tensors:
    """Reads a model's tensors. It allocates no more than the files hold, whatever the tensors claim."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._read: dict[tuple[Path, int, int], Array] = {}  # tied weights share their bytes
        self._bytes_read: dict[Path, int] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        dtype = held_dtype(tensor.data_type)
        try:
            shape = shape_of(tensor)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._external(tensor, math.prod(shape) * dtype.itemsize)
                if _stored_dtype(tensor.data_type) == dtype and dtype.kind != "b":
                    return data.view(dtype).reshape(shape)
                tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
            if dtype.hasobject:
                return string_array(tensor.string_data).reshape(shape)
            if math.prod(shape) > 8 * tensor.ByteSize():
                raise ValueError
            array: Array = numpy_helper.to_array(tensor)
            return array.view(np.uint8).astype(bool) if dtype.kind == "b" else array.astype(dtype)
        except (ValueError, TypeError, OverflowError):
            problem = DataError(f"its data does not fit its dims {list(tensor.dims)}")
        except DataError as error:
            problem = error
        problem.message = f'tensor "{tensor.name}": {problem.message}'
        raise problem

    def _external(self, tensor: onnx.TensorProto, most: int) -> Array:
        place = {entry.key: entry.value for entry in tensor.external_data}
        path, offset = self._path_of(place.get("location", "")), int(place.get("offset", 0))
        with opened(path, str(path)) as file:
            size = os.fstat(file.fileno()).st_size
            length = int(place.get("length", 0)) or (most if size - offset >= most else size - offset)
            if not 0 <= offset <= offset + length <= size:
                raise DataError(f"{path} is cut short: it has {size:,} bytes, and this ends at {offset + length:,}")
            if length > most:
                raise ValueError
            if (data := self._read.get((path, offset, length))) is None:
                real = path.resolve()
                self._bytes_read[real] = self._bytes_read.get(real, 0) + length
                if self._bytes_read[real] > size:
                    raise DataError(f"it overlaps other tensors in {path}")
                data = self._read[path, offset, length] = np.empty(length, np.uint8)
                file.seek(offset)
                if file.readinto(data) != length:  # type: ignore[attr-defined]
                    raise DataError(f"{path} became shorter while it was read")
        return data

    def _path_of(self, location: str) -> Path:
        if location == _ITSELF:
            return self._model
        folder, real_folder = self._model.parent, self._model.resolve().parent
        # A download cache links both the model and its weights into one folder elsewhere.
        is_sibling = os.path.basename(location) == location and (folder / location).resolve().parent == real_folder
        path = folder / location if is_sibling else PathSandbox(folder, sealed=True).to_read(location)
        if not os.path.isfile(path):
            raise MissingWeights(f"its data is in {path}, which is missing", "keep that file beside the model")
        return path
