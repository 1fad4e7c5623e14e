"""The interface of a record format, and the check of a record against its fields."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError, counted, named
from blobflow.proto.tensors import DATA_TYPES, STRING, dtype_name
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.dims import shapes_conflict, show
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Checked

Fields: TypeAlias = tuple[Field, ...]
Allocate: TypeAlias = Callable[[tuple[int, ...], DType], Array]
R = TypeVar("R", bound=Sized)
M = TypeVar("M", bound=Message)

PEEKED = 64  # the most records that are looked at to learn the fields
RAW_HINT = (
    'to decode the records yourself, give bf.stream fields=["key", "value"] and a map=; in a net, set raw to 1 on '
    "CreateDB; for blobflow db, add --field key --field value"
)


@dataclass(frozen=True)
class ExtraField(Field):
    """A field that a net need not give an output: a feature list, a rare feature, or a Datum's second array."""

    @classmethod
    def of(cls, field: Field) -> Self:
        return cls(**vars(field))


def for_outputs(fields: Fields, count: int) -> Fields:
    """Returns the fields for an operator with `count` outputs. ExtraFields are dropped if that makes the count fit."""
    main = tuple(field for field in fields if not isinstance(field, ExtraField))
    return main if len(main) == count else fields


@dataclass
class Parse:
    """A batch's columns while a parser fills them. Each has a row per record, and is ragged if its field varies."""

    columns: list[Checked]
    # Fills rows `first` up to `stop`, unless the columns came full. Threads may fill different ranges at once.
    fill: Callable[[int, int], None] = lambda first, stop: None
    finish: Callable[[], None] = lambda: None  # to be called once every row is filled
    # For each field that was left in the records, the address of each row's values. Its column is not filled.
    addresses: dict[int, Array] = dataclasses.field(default_factory=dict)


class Parser(ABC, Generic[R]):
    """Parses records into a column for each of `fields`. Threads share it.

    `R` is how it gets a batch's records: what its store's `ranges` returns, or a queue's entries.
    """

    # Whether `in_place` may have ragged fields too. Their columns are then `Addressed`, if they are numbers.
    leaves_ragged_in_place = False

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    @abstractmethod
    def begin(self, records: R, allocate: Allocate, in_place: Collection[int] = ()) -> Parse:
        """Allocates the columns for some records, and returns the Parse that fills them. Both may raise BadRecord.

        The fields whose indices are in `in_place` may be left in the records, with `Parse.addresses` locating them.
        """


class RecordFormat(ABC):
    """How a record encodes its fields. It infers a data set's fields, and makes the parser for them."""

    title: str | None = None  # what `blobflow db info` calls the records, where the db_type does not say it
    by_name = False  # a declaration picks fields by name. Otherwise it lists them all, in order.
    classes: Sequence[str] = ()  # the name of each label, where the records hold those
    has_checksums = False  # the records end in `bf.Writer`'s checksums, which the loader verifies
    message: type[Message] | None = None  # the Caffe or Caffe2 message that each record is, which their operators need
    direct_fields: int | None = None  # how many of the fields an operator gets that reads the database undeclared

    @property
    def has_schema(self) -> bool:
        """Whether the data names its fields. Otherwise they are only what each record happens to hold."""
        return self.by_name

    @abstractmethod
    def describe(self, record: Any) -> Fields:
        """The fields that one record has. Raises DataError."""

    @abstractmethod
    def parser(self, fields: Fields) -> Parser[Any]:
        """Returns a parser for these fields. A parser that needs Numba is imported here, on first use."""

    def for_reader(self, store: Store, fields: Fields, budget_bytes: int) -> tuple[Store, "RecordFormat"]:
        """Returns the store and the format for one reader of these fields, which may keep `budget_bytes` decoded.

        Most formats return themselves. The store's length may depend on the fields, as that of raw records does.
        """
        return store, self

    def files_named_by(self, field: Field) -> str | None:
        """If a field's strings can be read as paths, returns the name of the field that has those files' bytes."""
        return None

    def decoded(self, record: Any, wanted: Sequence[str]) -> dict[str, Array]:
        """For `blobflow db`: decodes a record's `wanted` fields (none: all) or more, each in its own type."""
        raise NotImplementedError

    def field_names(self, store: Store) -> Collection[str]:
        """Returns the names of the fields that the first records have."""
        return {field.name for field in self.fields_in(store, None, True, False)}

    def fields_with_defaults(self, store: Store, wanted: Sequence[str], defaulted: Collection[str]) -> Fields | None:
        """Infers the `wanted` fields (none: the usual and the `defaulted` ones). None if no record can lack a field."""
        return None

    def left_unread(self, store: Store, fields: Fields) -> Iterator[tuple[int, list[str]]]:
        """Yields records that have more than these fields, each with the names of what would not be read."""
        return iter(())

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
        """Infers a store's fields from its first record, or with `skip` its first good one, and completes `declared`.

        With `verify`, a complete declaration is checked against the data too. With `spread`, a format may also sample
        records from the whole store.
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
        """Raises NoSuchField for a field that no record has, if a default or `skip` would hide the mistake."""

    def check_end(self, store: Store) -> None:  # noqa: B027 (most stores refuse a cut file when it is opened)
        """Raises DataError if the last record shows that the file is cut short."""

    def is_text(self, field: Field) -> bool:
        """Whether the field's strings are known to be UTF-8."""
        return False


def parsed_or_empty(kind: type[M], data: bytes) -> M:
    """Parses a message, for a caller that treats one which does not parse like one that lacks what it looks for."""
    try:
        return kind.FromString(data)
    except DecodeError:
        return kind()


def completed(declared: Fields, known: Fields | None) -> Fields:
    """Fills in what declared fields leave out, which may be the dtype or all but the name, from the `known` fields."""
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


def common_dims(fields: Iterable[Field]) -> tuple[int | None, ...]:
    """The dims of fields of one rank, with None for each in which they differ."""
    by_axis = zip(*(field.dims for field in fields), strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in by_axis)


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
    dims = common_dims([actual, field])
    return f"if its size varies, declare it ragged in the reader's var: {declaration(replace(actual, dims=dims))}"


def declaration(field: Field, more: str = "") -> str:
    """Returns the field as the text of a net's declaration, for hints."""
    data_type: Any = DATA_TYPES[field.dtype]
    dims = f"  dims: {[-1 if dim is None else dim for dim in field.dims]}" if field.dims else ""
    return f'field {{ name: "{field.name}"  dtype: {TensorProto.DataType.Name(data_type)}{dims}{more and "  "}{more} }}'
