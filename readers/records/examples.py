"""Records that are a tf.train.Example in a TFRecord's framing: a field for each feature."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.proto.errors import DataError
from blobflow.proto.example_pb2 import Example, Feature
from blobflow.proto.tensors import string_array
from blobflow.readers.records.base import Fields, check_fields
from blobflow.readers.records.named import NamedFormat, narrowed, no_values, shaped
from blobflow.readers.stores.base import Store
from blobflow.readers.stores.tfrecord import payload_of
from blobflow.runtime.spec import Field
from blobflow.runtime.values import Array

if TYPE_CHECKING:
    from blobflow.readers.records.pieces import KernelParser


class ExampleFormat(NamedFormat):
    """A feature is a flat list, which a declaration may give dims. A string may be declared as an array of uint8."""

    noun = "feature"
    framed = True

    def members(self, record: bytes) -> Mapping[str, Any]:
        payload = payload_of(record)
        try:
            entries = Example.FromString(payload).features.entry
        except DecodeError:
            raise DataError(f"the record's {len(payload)} bytes are not a tf.train.Example") from None
        features = {entry.key.decode(errors="surrogateescape"): entry.feature for entry in entries}
        # A map has no order. TensorFlow takes a feature that holds no list as missing.
        return {name: features[name] for name in sorted(features) if features[name]}

    def decode(self, member: bytes, field: Field) -> Array:
        try:
            feature = Feature.FromString(member)
        except DecodeError:
            feature = Feature()
        kind = feature.WhichOneof("kind")
        if kind is None:
            raise DataError(f'feature "{field.name}" is not a list of bytes, floats or integers')
        listed = getattr(feature, kind).value
        if kind == "bytes_list":
            as_array = field.dtype == np.uint8 and len(listed) == 1
            values = np.frombuffer(listed[0], np.uint8) if as_array else string_array(listed)
        else:
            values = narrowed(np.array(listed, np.float32 if kind == "float_list" else np.int64), field)
        check_fields([replace(field, dtype=values.dtype)], [field])
        return shaped(values, field)

    def absent(self, field: Field) -> Array | None:
        """A feature whose length varies is empty if it is missing, as in TensorFlow."""
        return no_values(field) if field.default is None and field.varies else super().absent(field)

    def alike(self, seen: list[Field]) -> list[Field]:
        """A single value is a list of one if other records have more or fewer."""
        if len({len(field.dims) for field in seen}) == 1:
            return seen
        return [replace(field, dims=field.dims or (1,)) for field in seen]

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        from blobflow.readers.records.example_kernels import find_others

        return self.parser(fields).found_by(find_others, store)

    def parser(self, fields: Fields) -> "KernelParser":
        from blobflow.readers.records.example_kernels import locate
        from blobflow.readers.records.pieces import KernelParser

        return KernelParser(self, fields, locate)
