"""Records that are a serialized Caffe Datum: an `image`, a `label`, and `float_data` if that is not the image."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.proto import CaffeDatum
from blobflow.proto.errors import DataError
from blobflow.readers.formats.parsing.base import ExtraField, Fields, Parser
from blobflow.readers.formats.parsing.named import image_and_label, narrowed, one_string, shaped
from blobflow.readers.formats.parsing.optional_lists import OptionalListFormat
from blobflow.readers.stores.store import Ranges, Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array


class DatumFormat(OptionalListFormat):
    """The image is a string if it is encoded, and otherwise uint8 or float32, laid out CHW."""

    title = "Caffe Datums"
    message = CaffeDatum
    direct_fields = 2  # as in Caffe2, the image and the label

    def members(self, record: bytes) -> Mapping[str, Any]:
        try:
            datum = CaffeDatum.FromString(record)
        except DecodeError:
            datum = CaffeDatum()
        if not (datum.data or datum.float_data):
            raise DataError(f"the record's {len(record)} bytes are not a Caffe Datum with data")
        second = {"float_data": np.array(datum.float_data, np.float32)} if datum.data and datum.float_data else {}
        return {"image": datum, "label": datum.label, **second}

    def decode(self, member: CaffeDatum | int | Array, field: Field) -> Array:
        if isinstance(member, np.ndarray):
            return member if field.dtype is None else shaped(member, field)
        if isinstance(member, int):
            return shaped(narrowed(np.array([member], np.int32), field), field)
        if member.encoded:
            return one_string(member.data)
        values = np.frombuffer(member.data, np.uint8) if member.data else np.array(member.float_data, np.float32)
        shape = member.channels, member.height, member.width
        if min(shape) < 1 or math.prod(shape) != len(values):
            raise DataError(f"the Datum's channels, height and width are {shape}, but it holds {len(values)} values")
        return values.reshape(shape)

    def keys(self, fields: Fields) -> list[str]:
        names = [field.name for field in fields]
        return names if "float_data" in names else image_and_label(fields)

    def merged(self, seen: list[Field]) -> Field:
        field = super().merged(seen)
        return ExtraField.of(field) if field.name == "float_data" else field

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        return super().may_have(store, key, stop) if key == "float_data" else ()

    def layout(self, key: str, array: Array) -> str:
        return "CHW" if array.ndim == 3 else ""

    def parser(self, fields: Fields) -> Parser[Ranges]:
        from blobflow.readers.formats.caffe2 import datum_kernels as kernels
        from blobflow.readers.formats.parsing.pieces import KernelParser

        modes = {"image": kernels.IMAGE, "label": kernels.LABEL, "float_data": kernels.SECOND_ARRAY}
        return KernelParser(self, fields, kernels.locate, modes=[modes.get(key, -1) for key in self.keys(fields)])
