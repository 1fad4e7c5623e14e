"""Formats whose records name their fields, so that a declaration picks some and the rest are never parsed."""

import contextlib
import itertools
import math
import warnings
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetError, NetWarning, counted, did_you_mean, listed, named
from blobflow.proto.tensors import STRING, dtype_name, string_array
from blobflow.readers.formats.parsing.base import (
    PEEKED,
    RAW_HINT,
    Fields,
    RecordFormat,
    check_fields,
    completed,
    declaration,
    is_complete,
)
from blobflow.readers.stores.store import NoSuchField, Store, picked
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.waiting import check_cancelled

_MOST_DEFAULT_ELEMENTS = 1 << 28
_SEARCHED_BYTES = 64 << 20  # for a field that is asked for by its name alone, which may be that of a result of `map=`


class NamedFormat(RecordFormat):
    """A format whose records are mappings of named members, such as a tar's files or an Example's features.

    A subclass defines `decode` and `parser`, and `members` if a record is bytes. The other methods infer the fields.
    """

    by_name = True
    noun = "field"  # what error messages call a member
    framed = False  # the store is a FramedFile, so a cut shows as a bad last record

    def members(self, record: Any) -> Mapping[str, Any]:
        """Splits a record into its undecoded members, by name. By default its store has done so. Raises DataError."""
        return record  # type: ignore[no-any-return]

    @abstractmethod
    def decode(self, member: Any, field: Field) -> Array:
        """Decodes a member, to the field's dtype and shape if possible. Raises DataError.

        While the fields are being inferred, `field.dtype` is None, and the member's own type is wanted.
        """

    def keys(self, fields: Fields) -> list[str]:
        """Returns the name of the member that each field reads."""
        return [field.name for field in fields]

    def layout(self, key: str, array: Array) -> str:
        return ""

    def absent(self, field: Field) -> Array | None:
        """Returns the field's value for a record that lacks it, or None if such a record is bad."""
        return default_value(field)

    def unfilled(self, members: Any) -> Collection[str]:
        """Returns the names that a record lists without a value. They are not among its `members`."""
        return ()

    def stand_ins(self, field: Field, fields: Fields) -> Collection[str]:
        """Returns the members that may replace a missing field, as `png` for `jpg`, if a record has exactly one."""
        return ()

    def by_field_name(self, members: Mapping[str, Any]) -> Mapping[str, Any]:
        """The members under the names that their fields get when none are declared."""
        return members

    def unread(self, members: Mapping[str, Any], fields: Fields) -> list[str]:
        """The members of a record that none of the fields takes."""
        read = {
            self._member_for(members, key, field, fields) for key, field in zip(self.keys(fields), fields, strict=True)
        }
        return [name for name in members if name not in read]

    def _member_for(self, members: Mapping[str, Any], key: str, field: Field, fields: Fields) -> str | None:
        found = [key] if key in members else [name for name in self.stand_ins(field, fields) if name in members]
        return found[0] if len(found) == 1 else None

    def read(self, record: Any, fields: Fields) -> list[Array]:
        """Decodes one record in Python. It is the reference for a kernel, and reads the records that one refuses."""
        members, keys, arrays = self.members(record), self.keys(fields), []
        for key, field in zip(keys, fields, strict=True):
            name = self._member_for(members, key, field, fields)
            array = self.absent(field) if name is None else self.decode(members[name], field)
            if array is None:
                raise self._lacking(members, key, field, keys)
            check_fields([Field(key, array.dtype, array.shape)], [field])
            arrays.append(array)
        return arrays

    def _lacking(self, members: Mapping[str, Any], key: str, field: Field, keys: Collection[str]) -> DataError:
        value = {"O": 's: ""', "f": "f: 0"}.get(field.dtype.kind, "i: 0")
        hint = (
            f"it has {listed(members)}. Leave this one out of the fields, or declare a default: "
            f"{declaration(field, f'default {{ {value} }}')}"
        )
        if (optional := self.as_optional(field)) != field:
            hint += f", or declare it ragged: {declaration(optional)}"
        guess = "" if key in self._known else did_you_mean(key, [name for name in members if name not in keys])
        return DataError(f'the record has no {self.noun} "{key}"', f"{guess} {hint}".lstrip())

    def describe(self, record: Any) -> Fields:
        return tuple(self.described(key, member) for key, member in self.members(record).items())

    def decoded(self, record: Any, wanted: Sequence[str]) -> dict[str, Array]:
        members = self.members(record)
        return {key: self.decode(members[key], Field(key, None, ())) for key in wanted or members if key in members}

    def field_names(self, store: Store) -> Collection[str]:
        return self.survey(store, None)

    def fields_with_defaults(self, store: Store, wanted: Sequence[str], defaulted: Collection[str]) -> Fields:
        if not wanted:
            usual = self.learn(store, None, defaulted, spread=True, skip=False)
            wanted = tuple(dict.fromkeys([*(name for name in usual if usual[name]), *defaulted]))
        found = self.learn(store, wanted, defaulted, spread=True, skip=False)
        return tuple(filter(None, map(found.get, wanted)))

    def left_unread(self, store: Store, fields: Fields) -> Iterator[tuple[int, list[str]]]:
        for i in self.may_have_others(store, fields):
            with contextlib.suppress(DataError):  # a reader reports a bad record
                if others := self.unread(self.members(store.record(i)), fields):
                    yield i, others

    def described(self, key: str, member: Any) -> Field:
        array = self.decode(member, Field(key, None, ()))
        return Field(key, array.dtype, array.shape, self.layout(key, array))

    def check_end(self, store: Store) -> None:
        if self.framed and (last := len(store) - 1) >= 0:
            try:
                self.members(store.record(last))
            except DataError as error:
                raise named(error, store.source(last)) from None

    def peeked(self, store: Store) -> Iterable[int]:
        """Returns the numbers of the records from which the fields are inferred."""
        return range(min(len(store), PEEKED))

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        """Returns records that between them hold every member outside `fields`. By default the first few do."""
        return self.peeked(store)

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        """Returns the records to search for the member `key`, among the first `stop` or among all.

        A format that cannot scan quickly returns none if `stop` is given.
        """
        return range(len(store)) if stop is None and not store.has_file_per_record else ()

    @cached_property
    def _known(self) -> dict[str, None]:
        """The names of the members that have been seen, in that order."""
        return {}

    def _having(self, store: Store, key: str, everywhere: bool) -> Iterator[Mapping[str, Any]]:
        """The members of each record that names `key`. Unless `everywhere`, a large data set is searched in part."""
        stop = None if everywhere else _SEARCHED_BYTES // store.record_size()

        def later() -> Iterator[int]:  # only if it comes to that, since it may compile a kernel
            yield from self.may_have(store, key, stop)

        for i in itertools.chain(self.peeked(store), later()):
            check_cancelled()
            try:
                members = self.members(store.record(i))
            except DataError:
                store.check_unchanged()
                continue
            self._known.update(dict.fromkeys([*members, *self.unfilled(members)]))
            if key in members or key in self.unfilled(members):
                yield members

    def check_names(self, store: Store, fields: Fields, skip: bool) -> None:
        for key, field in zip(self.keys(fields), fields, strict=True):
            unnoticed = skip or self.absent(field) is not None or self.stand_ins(field, fields)
            if (
                unnoticed
                and key not in self._known
                and next(self._having(store, key, True), None) is None
                and self._known
            ):
                picked(store.name, self._known, [key], self.noun)

    def survey(self, store: Store, keys: Collection[str] | None) -> dict[str, Field | None]:
        """Infers fields from the first records. Returns a Field, or None if it is not wanted, for each member seen.

        The wanted ones are `keys`, or with None those that most records have. Several records are read, to see which
        sizes vary, and so that a bad one decides nothing.
        """
        seen: dict[str, list[Field]] = defaultdict(list)
        failures: dict[str | None, DataError] = {}
        counts, first, sound = Counter[str](), set[str](), 0
        for i in self.peeked(store):
            try:
                members = self.members(store.record(i))
            except DataError as error:
                failures.setdefault(None, named(error, store.source(i)))
                continue
            self._known.update(dict.fromkeys(members))
            members = self.by_field_name(members) if keys is None else members
            described = list(members) if keys is None else [key for key in keys if key in members]
            first, sound = first or set(members), sound + 1
            counts.update(dict.fromkeys([*members, *described], 1))
            for key in described:
                try:
                    seen[key].append(self.described(key, members[key]))
                except DataError as error:
                    failures.setdefault(key, named(error, store.source(i)))
        if not sound:
            raise failures.get(None) or DataError(f"{store.name} holds no records")
        # The first record decides, unless it is the odd one out.
        usual = {key for key, n in counts.items() if (2 * n >= sound if key in first else n >= max(0.9 * sound - 1, 2))}
        wanted = usual if keys is None else counts.keys() & keys
        for key in counts:
            if key in wanted and not seen[key]:
                raise failures[key]
        return {key: self.merged(seen[key]) if key in wanted else None for key in counts}

    def merged(self, seen: list[Field]) -> Field:
        """Merges the fields of several records: the commonest dtype and rank, ragged where their sizes differ."""
        telling = [field for field in seen if 0 not in field.dims] or seen  # an empty list may be of any type
        dtype = Counter(field.dtype for field in telling).most_common(1)[0][0]
        alike = self.alike([replace(f, dtype=dtype) for f in seen if f.dtype == dtype or 0 in f.dims])
        rank = Counter(len(field.dims) for field in alike).most_common(1)[0][0]
        alike = [field for field in alike if len(field.dims) == rank]
        sizes = zip(*(field.dims for field in alike), strict=True)
        return replace(alike[0], dims=tuple(dims[0] if len(set(dims)) == 1 and dims[0] else None for dims in sizes))

    def alike(self, seen: list[Field]) -> list[Field]:
        """Gives several records' fields one rank, if the format allows that."""
        return seen

    def as_optional(self, field: Field) -> Field:
        """The field in a form that a record may lack without a default, if the format has one."""
        return field

    def with_optional(
        self, store: Store, found: dict[str, Field | None], keys: Collection[str] | None, spread: bool, skip: bool
    ) -> tuple[dict[str, Field | None], Collection[str]]:
        """Adds the members that only some records have to a `survey`. Returns it, and those members' names."""
        return found, ()

    def learn(
        self, store: Store, keys: Collection[str] | None, defaulted: Collection[str], spread: bool, skip: bool
    ) -> dict[str, Field | None]:
        """Like `survey`, but it describes all of `keys`, however rare, or raises NoSuchField. Those that are
        `defaulted` are searched for in every record, and are never made optional.
        """
        found, optional = self.with_optional(store, self.survey(store, keys), keys, spread, skip)
        late = [key for key in keys or () if not found.get(key)]
        found |= {key: self._first_seen(store, key, key in defaulted, found) for key in late}
        optional = {*optional, *late}.difference(defaulted)
        return {key: self.as_optional(field) if field and key in optional else field for key, field in found.items()}

    def _first_seen(self, store: Store, key: str, everywhere: bool, known: Collection[str]) -> Field:
        is_named = False
        for members in self._having(store, key, everywhere):
            is_named = True
            with contextlib.suppress(DataError):
                if key in members:
                    return self.merged([self.described(key, members[key])])
        if is_named:
            raise NoSuchField(
                f'{self.noun} "{key}" of {store.name} has no value to learn its type from', "declare its dtype"
            )
        known = {**dict.fromkeys(known), **self._known}
        rare = ". If few records have it, declare its dtype and a default" * (not everywhere and len(store) > PEEKED)
        raise NoSuchField(
            f'{store.name} has no {self.noun} "{key}"', did_you_mean(key, known, f"it has {listed(known)}{rare}")
        )

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        if declared is None:
            found = self.learn(store, None, (), spread, skip)
            fields = tuple(filter(None, found.values()))
            if fields and (left_out := [key for key, field in found.items() if field is None]):
                warnings.warn(
                    f"{store.name}: left out {listed(left_out)}, which only some records have. "
                    "To read one, list it among the fields with a default",
                    NetWarning,
                    stacklevel=1,
                )
            if not fields:
                raise DataError(f"the records of {store.name} have no {self.noun} in common", RAW_HINT * self.framed)
        else:
            keys = self.keys(declared)
            untyped = {key: field for key, field in zip(keys, declared, strict=True) if field.dtype is None}
            defaulted = [key for key, field in untyped.items() if field.default is not None or field.varies]
            found = self.learn(store, list(untyped), defaulted, spread, skip) if untyped else {}
            fields = tuple(completed((d,), (found.get(key) or d,))[0] for key, d in zip(keys, declared, strict=True))
        for field in fields:
            self.absent(field)  # a default must fit its field
        if verify:
            self.check_names(store, fields, skip)
        if verify and not skip and len(store):
            try:
                self.read(store.record(0), fields)
            except DataError as error:
                raise named(error, store.source(0)) from None
        return fields


def image_and_label(fields: Fields) -> list[str]:
    """Returns the member for each field. Two fully declared fields are `image` and `label`, whatever their names."""
    names = [field.name for field in fields]
    renamed = len(fields) == 2 and is_complete(fields) and names[0] != "label" and names[1] != "image"
    return ["image", "label"] if renamed else names


def one_string(string: bytes) -> Array:
    return string_array([string]).reshape(())


def shaped(values: Array, field: Field) -> Array:
    """Reshapes flat values to the field's dims, of which one may vary. With no dtype, a single value is a scalar."""
    if field.dtype is None:
        return values.reshape(()) if len(values) == 1 else values
    unit = math.prod(dim for dim in field.dims if dim is not None)
    if field.dims.count(None) > 1:
        raise DataError(f'field "{field.name}" is a flat list, so only one of its dims can vary')
    if (len(values) % unit if unit and None in field.dims else len(values) - unit) != 0:
        raise DataError(
            f'field "{field.name}" has {counted(len(values), "value")}, which is not of shape {show(field.dims)}',
            f"if its length varies, declare it ragged: {declaration(replace(field, dims=(None,)))}",
        )
    return values.reshape([len(values) // max(unit, 1) if dim is None else dim for dim in field.dims])


def narrowed(values: Array, field: Field) -> Array:
    """Casts integers to the field's integer dtype, or raises DataError if they do not fit. Other values are kept."""
    if field.dtype is None or values.dtype.kind not in "iu" or field.dtype.kind not in "iub":
        return values
    result = values.astype(field.dtype)
    if (result != values).any():
        raise DataError(f'field "{field.name}" holds {values[result != values][0]}, which does not fit {field.dtype}')
    return result


def default_value(field: Field) -> Array | None:
    """Returns a field's default as a record's value, if it has one. Raises NetError if that does not fit the field."""
    if (given := field.default) is None:
        return None
    kinds = {"O": (bytes,), "f": (float, int)}.get(field.dtype.kind, (int,))
    try:
        if not all(isinstance(value, kinds) for value in given):
            raise DataError(f"it is not of dtype {dtype_name(field.dtype)}")
        if math.prod(filter(None, field.dims)) > _MOST_DEFAULT_ELEMENTS:
            raise DataError(f"shape {show(field.dims)} is too large for one")
        if field.dtype == STRING:
            values = string_array(given)
        else:
            values = narrowed(np.array(given, field.dtype if field.dtype.kind == "f" else np.int64), field)
        if len(values) == 1:
            return np.full([1 if dim is None else dim for dim in field.dims], values.reshape(()), field.dtype)
        return shaped(values, field) if len(values) or not field.varies else no_values(field)
    except DataError as error:
        raise NetError(f'the default of field "{field.name}" does not fit: {error.message}') from None


def no_values(field: Field) -> Array:
    return np.empty([dim or 0 for dim in field.dims], field.dtype)
