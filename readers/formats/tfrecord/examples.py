"""Records that are a tf.train.Example or SequenceExample in a TFRecord's framing: a field for each feature."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.proto.errors import DataError, counted
from blobflow.proto.example_pb2 import Example, Feature, FeatureList
from blobflow.proto.tensors import STRING, dtype_name, string_array
from blobflow.readers.formats.parsing.base import (
    RAW_HINT,
    ExtraField,
    Fields,
    check_fields,
    declaration,
    parsed_or_empty,
)
from blobflow.readers.formats.parsing.named import narrowed, no_values, shaped
from blobflow.readers.formats.parsing.optional_lists import OptionalListFormat
from blobflow.readers.formats.tfrecord.store import TFRecord, payload_of, records_with_other_features
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array

if TYPE_CHECKING:
    from blobflow.readers.formats.parsing.pieces import KernelParser

# Added to a feature list's name, these give all its values in a row, and how many each step has.
_VALUES, _LENGTHS = _PARTS = ".values", ".lengths"
# A serialized Feature of each type that holds no values. Numbers may be written as a packed run of none.
_EMPTY_LISTS = {b"\x0a\0", b"\x12\0", b"\x1a\0", b"\x12\2\x0a\0", b"\x1a\2\x0a\0"}


@dataclass(frozen=True)
class _Steps:
    """A serialized FeatureList, and which of `_PARTS` is meant, if any."""

    data: bytes
    part: str = ""


class _Features(Mapping[str, bytes | _Steps]):
    """A record's features and feature lists, in name order. Each list's parts can be looked up too, and are listed in
    its place if a feature has the same name. As in TensorFlow, one that holds nothing is missing.
    """

    def __init__(self, example: Example) -> None:
        features, lists = (
            {entry.key.decode(errors="surrogateescape"): entry.feature for entry in group.entry}
            for group in (example.features, example.feature_lists)
        )
        self.lists = {name: data for name, data in lists.items() if data}
        self._members: dict[str, bytes | _Steps] = {name: data for name, data in features.items() if data}
        for name, data in self.lists.items():
            for part in _PARTS if features.get(name) else [""]:
                self._members.setdefault(name + part, _Steps(data, part))
        self.unfilled = {*features, *(name + part for name in lists for part in ("", *_PARTS) if not lists[name])}
        self.unfilled -= self._members.keys()

    def __getitem__(self, key: str) -> bytes | _Steps:
        if key not in self._members and key.endswith(_PARTS) and (name := _whole(key)) in self.lists:
            return _Steps(self.lists[name], key.removeprefix(name))
        return self._members[key]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._members))

    def __len__(self) -> int:
        return len(self._members)


def _whole(key: str) -> str:
    """The name of the feature list of which `key` would be a part, or else `key`."""
    return key.rpartition(".")[0] if key.endswith(_PARTS) else key


class ExampleFormat(OptionalListFormat):
    """A feature is a flat list, which a declaration may give dims. A feature list has a row for each step.

    A string that is declared as numbers with dims holds their little-endian bytes, as for `tf.io.decode_raw`.
    """

    title = "tf.train.Example"
    noun = "feature"
    framed = True

    def __init__(self) -> None:
        # What the records that were looked at have shown: the features that are lists of numbers, in which a string
        # is therefore a mistake and not raw numbers; the feature lists; and those whose steps differ in length.
        self._numeric: set[str] = set()
        self._sequences: set[str] = set()
        self._uneven: set[str] = set()
        self._has_lists = False  # whether any record that Python has read is a SequenceExample

    def members(self, record: bytes) -> Mapping[str, Any]:
        payload = payload_of(record)
        try:
            example = Example.FromString(payload)
        except DecodeError:
            raise DataError(f"the record's {len(payload)} bytes are not a tf.train.Example", RAW_HINT) from None
        self._has_lists |= example.HasField("feature_lists")
        return _Features(example)

    def unfilled(self, members: Any) -> Collection[str]:
        names: set[str] = members.unfilled
        return names

    def is_empty(self, member: Any) -> bool:
        return isinstance(member, bytes) and len(member) <= 4 and member in _EMPTY_LISTS

    def later_records(self, store: Store) -> list[int]:
        shards = [part for part in store.shards() if isinstance(part, TFRecord)]
        return [*super().later_records(store), *records_with_other_features(shards)]

    def unread(self, members: Mapping[str, Any], fields: Fields) -> list[str]:
        return [name for name in super().unread(members, fields) if name + _VALUES not in self.keys(fields)]

    def decode(self, member: bytes | _Steps, field: Field) -> Array:
        if isinstance(member, bytes):
            return shaped(self._values(member, field), field)
        if member.part == _LENGTHS:
            counts = narrowed(np.array(list(map(len, self._steps(member, field))), np.int64), field)
            return counts if field.dtype is None else shaped(counts, field)
        steps = self._steps(member, field)
        filled = [step for step in steps if len(step)] or steps[:1] or [np.empty(0, field.dtype or np.int64)]
        if len({step.dtype for step in filled}) > 1:
            raise DataError(f'the steps of feature list "{field.name}" differ in their type')
        values, lengths = np.concatenate(filled), sorted({len(step) for step in steps})
        if field.dtype is None:
            return values.reshape(len(steps), -1) if not member.part and len(lengths) == 1 < lengths[0] else values
        if member.part:
            return shaped(values, field)
        if len(lengths) > 1:
            raise DataError(
                f'the steps of feature list "{field.name}" have from {lengths[0]} to {lengths[-1]} values',
                f'read it as the two fields "{field.name}{_VALUES}" and "{field.name}{_LENGTHS}"',
            )
        if not steps:
            return no_values(replace(field, dims=(None, *field.dims[1:])))
        if len(field.dims) < 2 and lengths[0] != 1:
            raise DataError(
                f'each step of feature list "{field.name}" has {counted(lengths[0], "value")}, not one',
                f"declare it as {declaration(replace(field, dims=(None, None)))}",
            )
        return values.reshape(len(steps), *shaped(steps[0], replace(field, dims=field.dims[1:])).shape)

    def _steps(self, member: _Steps, field: Field) -> list[Array]:
        try:
            features = FeatureList.FromString(member.data).feature
        except DecodeError:
            raise DataError(f'feature list "{field.name}" is not a list of features') from None
        field = Field(field.name, None, ()) if member.part == _LENGTHS else field
        nothing = np.empty(0, field.dtype or np.int64)
        return [self._values(feature, field) if feature else nothing for feature in features]

    def _values(self, encoded: bytes, field: Field) -> Array:
        """The flat values of a serialized Feature, in the field's dtype if it has one."""
        feature = parsed_or_empty(Feature, encoded)
        kind = feature.WhichOneof("kind")
        if kind is None:
            raise DataError(f'feature "{field.name}" is not a list of bytes, floats or integers')
        listed = getattr(feature, kind).value
        if field.dtype is not None and not listed:  # an empty list may be of any type
            return np.empty(0, field.dtype)
        if kind != "bytes_list":
            values = narrowed(np.array(listed, np.float32 if kind == "float_list" else np.int64), field)
        elif self._takes_raw_numbers(field):
            values = _raw_numbers(listed, field)
        elif field.dtype not in (None, STRING) and field.name not in self._numeric:
            raise DataError(
                f'field "{field.name}" has dtype string, not {dtype_name(field.dtype)}',
                f"if its bytes are raw numbers, declare their dims too: {declaration(replace(field, dims=(None,)))}",
            )
        else:
            values = string_array(listed)
        check_fields([replace(field, dtype=values.dtype)], [field])
        return values

    def _takes_raw_numbers(self, field: Field) -> bool:
        numbers = field.dtype is not None and field.dtype != STRING and field.name not in self._numeric
        return numbers and bool(field.dims) or field.dtype == np.uint8

    def described(self, key: str, member: bytes | _Steps) -> Field:
        field = super().described(key, member)
        if field.dtype != STRING and 0 not in field.dims:
            self._numeric.add(key)
        if isinstance(member, _Steps):
            self._sequences.add(key)
            lengths = set(map(len, self._steps(member, Field(key, None, ()))))
            if not member.part and (len(lengths) > 1 or 0 in lengths):
                self._uneven.add(key)
        return field

    def alike(self, seen: list[Field]) -> list[Field]:
        """Makes a single value a list of one, if other records have more or fewer values in that feature or step."""
        rank = max(len(field.dims) for field in seen)
        return [replace(field, dims=field.dims + (1,) * (rank - len(field.dims))) for field in seen]

    def merged(self, seen: list[Field]) -> Field:
        field = super().merged(seen)
        return ExtraField.of(self.as_optional(field)) if field.name in self._sequences else field

    def learn(
        self, store: Store, keys: Collection[str] | None, defaulted: Collection[str], spread: bool, skip: bool
    ) -> dict[str, Field | None]:
        found = super().learn(store, keys, defaulted, spread, skip)
        for name in self._uneven & found.keys() if keys is None else ():
            if field := found.pop(name):
                found[name + _VALUES] = ExtraField(name + _VALUES, field.dtype, (None,))
                found[name + _LENGTHS] = ExtraField(name + _LENGTHS, np.dtype(np.int64), (None,))
        return dict(sorted(found.items()))

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        from blobflow.readers.formats.tfrecord.example_kernels import find_named

        return self.parser(fields).found_by(find_named, store, False)

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        from blobflow.readers.formats.tfrecord.example_kernels import find_named

        fields = tuple(Field(name, STRING, ()) for name in {key, _whole(key)})
        return self.parser(fields).found_by(find_named, store, True, stop)

    def parser(self, fields: Fields) -> "KernelParser":
        from blobflow.readers.formats.parsing.pieces import KernelParser
        from blobflow.readers.formats.tfrecord import example_kernels as kernels

        modes = [
            kernels.RAW_NUMBERS * (self._takes_raw_numbers(field) and field.dtype != bool)
            | kernels.MAY_BE_PART * field.name.endswith(_PARTS)
            for field in fields
        ]
        return KernelParser(self, fields, lambda *given: kernels.locate(self._has_lists or None, *given), modes=modes)


def _raw_numbers(strings: Collection[bytes], field: Field) -> Array:
    sizes = sorted(set(map(len, strings)))
    if len(sizes) > 1:
        raise DataError(f'the strings of feature "{field.name}" differ in length, so they are not rows of numbers')
    if sizes[0] % field.dtype.itemsize:
        raise DataError(
            f'feature "{field.name}" is a string of {counted(sizes[0], "byte")}, which is not a whole number of '
            f"{dtype_name(field.dtype)} values",
            "declare the dtype that it was written with, or STRING",
        )
    return narrowed(np.frombuffer(b"".join(strings), np.uint8 if field.dtype == bool else field.dtype), field)
