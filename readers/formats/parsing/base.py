"""The interface of a record format, and the check of a record against its fields."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError, counted
from blobflow.proto.tensors import DATA_TYPES, STRING, dtype_name
from blobflow.readers.batch import named
from blobflow.readers.io.store import Store
from blobflow.runtime.ir.dims import shapes_conflict, show
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Value

Fields: TypeAlias = tuple[Field, ...]
Allocate: TypeAlias = Callable[[tuple[int, ...], DType], Array]

PEEKED = 64  # the most records that are looked at to learn the fields
RAW_HINT = (
    'to decode the records yourself, give bf.stream fields=["key", "value"] and a map=; in a net, set raw to 1 on '
    "CreateDB; for blobflow db, add --field key --field value"
)


@dataclass(frozen=True)
class ExtraField(Field):
    """A feature list, a feature that few records have, or a Datum's second array. A net need not give it an output."""

    @classmethod
    def of(cls, field: Field) -> Self:
        return cls(**vars(field))


def for_outputs(fields: Fields, count: int) -> Fields:
    """The fields that an operator with `count` outputs takes: without the extra ones, if that leaves as many."""
    main = tuple(field for field in fields if not isinstance(field, ExtraField))
    return main if len(main) == count else fields


@dataclass
class Parse:
    """Columns being filled: an array with a row per record, or for a field that varies, a ragged value."""

    columns: list[Value]
    fill: Callable[[int, int], None]  # a range of rows; different ranges may be filled at once
    finish: Callable[[], None] = lambda: None  # once every row is filled
    # For the columns that were left in place, which are then not to be read: the address of each row's values.
    addresses: dict[int, Array] = dataclasses.field(default_factory=dict)


class Parser(ABC):
    """Reads records that have certain fields. Threads share it."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    @abstractmethod
    def begin(self, records: Any, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        """It and `fill` raise BadRecord. The fields `in_place` need not be copied out of the records."""


class RecordFormat(ABC):
    title: str | None = None  # what `blobflow db info` calls the records, where the db_type does not say it
    by_name = False  # a declaration picks fields by name. Otherwise it lists them all, in order.
    classes: Sequence[str] = ()  # the name of each label, where the records hold those
    has_checksums = False  # from `bf.Writer`, which its parser does not verify

    @abstractmethod
    def describe(self, record: Any) -> Fields:
        """The fields that one record has. Raises DataError."""

    @abstractmethod
    def parser(self, fields: Fields) -> Parser: ...

    def fields_for(self, declared: Fields | None, record: Any) -> Fields:
        """The declared fields, with what they leave out taken from a record."""
        found = self.describe(record)
        if declared is None:
            return found
        fields = completed(declared, found)
        check_fields(found, fields)
        return fields

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        """Like `fields_for`, by the first record, or with `skip` the first good one.

        With `spread`, records from all over the store may be looked at too, so its first ones may give other fields.
        """
        failures = []
        for i in range(min(len(store), PEEKED if skip else 1)):
            try:
                return self.fields_for(declared, store.record(i))
            except DataError as error:
                failures.append(named(error, store.source(i)))
        if declared and is_complete(declared) and not failures:
            return declared
        raise failures[0] if failures else DataError(f"{store.name} holds no records")

    def check_names(self, store: Store, fields: Fields, skip: bool) -> None:  # noqa: B027 (positions have no names)
        """Raises NoSuchField for a name that no record has, where reading would not show it."""

    def check_end(self, store: Store) -> None:  # noqa: B027 (most stores refuse a cut file when it is opened)
        """Raises DataError if the last record stands for a cut."""

    def is_text(self, field: Field) -> bool:
        """Whether the field's strings are known to be UTF-8."""
        return False


def completed(declared: Fields, known: Fields | None) -> Fields:
    """A declaration may leave out a field's dtype, or all but its name."""
    by_name = {field.name: field for field in known or ()}
    if all(field.name in by_name for field in declared):
        known = tuple(by_name[field.name] for field in declared)
    if known is None or len(known) != len(declared):
        return declared
    return tuple(map(_completed, declared, known))


def _completed(declared: Field, known: Field) -> Field:
    if declared.is_bare:
        return Field(declared.name, known.dtype, known.dims, known.layout, known.lod_level, declared.default)
    return replace(declared, dtype=known.dtype) if declared.dtype is None else declared


def is_complete(fields: Fields | None) -> bool:
    return fields is not None and all(field.dtype is not None for field in fields)


def check_fields(found: Sequence[Field], expected: Sequence[Field]) -> None:
    if len(found) != len(expected):
        raise DataError(
            f"the record has {counted(len(found), 'field')}, but the reader has {len(expected)}",
            f"the record holds {'; '.join(f'{dtype_name(f.dtype)} {show(f.dims)}' for f in found[:20])}"
            if found
            else "",
        )
    for actual, field in zip(found, expected, strict=True):
        if field.dtype is not None and actual.dtype != field.dtype:
            raise DataError(
                f'field "{field.name}" has dtype {dtype_name(actual.dtype)}, not {dtype_name(field.dtype)}',
                "a field has one dtype, in every record and in its declaration"
                + "; Cast converts it after the Read" * (STRING not in (actual.dtype, field.dtype)),
            )
        if shapes_conflict(actual.dims, field.dims):
            raise DataError(
                f'field "{field.name}" has shape {show(actual.dims)}, not {show(field.dims)}',
                _shape_hint(actual, field),
            )


def _shape_hint(actual: Field, field: Field) -> str:
    actual = replace(actual, name=field.name)
    if len(actual.dims) != len(field.dims):
        return f"even a ragged field (-1 in its dims) has one rank; this record's is {declaration(actual)}"
    dims = tuple(a if a == b else None for a, b in zip(actual.dims, field.dims, strict=True))
    return f"if its size varies, declare it ragged in the reader's var: {declaration(replace(actual, dims=dims))}"


def declaration(field: Field, more: str = "") -> str:
    """The field as a net declares it."""
    data_type: Any = DATA_TYPES[field.dtype]
    dims = f"  dims: {[-1 if dim is None else dim for dim in field.dims]}" if field.dims else ""
    return f'field {{ name: "{field.name}"  dtype: {TensorProto.DataType.Name(data_type)}{dims}{more and "  "}{more} }}'
