"""The record format of tables: which fields their columns give, and whether declarations and shards agree."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetWarning, did_you_mean, listed
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.formats.parsing.base import PEEKED, Fields, Parser, RecordFormat, common_dims, completed
from blobflow.readers.formats.parsing.named import default_value
from blobflow.readers.formats.tables.cells import NullValue
from blobflow.readers.formats.tables.table import FILE_SUFFIX, Leaf, Table, Tabular
from blobflow.readers.stores.store import NoSuchField, RecordIndices, Store
from blobflow.runtime.ir.dims import shapes_conflict, show
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Ragged
from blobflow.runtime.transforms.sample_context import BadRecord

_PEEKING_BYTES = 1 << 20  # the budget for each field of single records


class TableFormat(RecordFormat):
    by_name = True

    def __init__(self, store: Tabular) -> None:
        self._store = store
        self._tables = [table for table in store.tables if len(table)] or store.tables  # an empty shard says nothing
        self._peeking: dict[str, tuple[Table, Parser[RecordIndices]]] = {}

    def for_reader(self, store: Store, fields: Fields, budget_bytes: int) -> tuple[Store, RecordFormat]:
        own = self._store.for_reader([field.name for field in fields], budget_bytes)
        return own, TableFormat(own)

    @cached_property
    def _distinct(self) -> list[Table]:
        """A table for each schema. Shards that have the same one share their `leaves`."""
        return list({id(table.leaves): table for table in reversed(self._tables)}.values())[::-1]

    def _listed(self) -> list[str]:
        leaves = (item for table in self._distinct for item in table.leaves.items())
        return list(dict.fromkeys(name for name, leaf in leaves if leaf.is_listed))

    def _having(self, name: str) -> list[tuple[Table, Leaf]]:
        return [(table, table.leaves[name]) for table in self._distinct if name in table.leaves]

    def _leaves(self, name: str) -> list[tuple[Table, Leaf]]:
        """Returns a field's leaf in each schema that has it. Raises DataError if it cannot be read."""
        if not (found := self._having(name)):
            known = self._listed()
            if members := [other for other in known if other.startswith(f"{name}.")]:
                raise NoSuchField(
                    f'column "{name}" of {self._store.name} is a struct', f"ask for its members: {listed(members)}"
                )
            raise NoSuchField(
                f'{self._store.name} has no field "{name}"', did_you_mean(name, known, f"it has {listed(known)}")
            )
        for table, leaf in found:
            if leaf.refusal:
                raise DataError(f'cannot read column "{name}" of {table.name}: {leaf.refusal}')
        return found

    def _stored(self, name: str) -> Field:
        """Returns the field that holds a column of every shard. It has no dtype if the column has only nulls."""
        found = self._leaves(name)
        typed = [(table, leaf) for table, leaf in found if leaf.field.dtype is not None]
        if not typed:
            return max((leaf.field for _, leaf in found), key=lambda field: len(field.dims))
        first_table, first = typed[0]
        field = first.field
        for table, leaf in typed[1:]:
            other, are_mixed = leaf.field, (leaf.field.dtype == STRING) != (field.dtype == STRING)
            may_be_text = table.is_untyped and first_table.is_untyped
            if (are_mixed and not may_be_text) or len(other.dims) != len(field.dims) or leaf.unit != first.unit:
                raise DataError(
                    f'column "{name}" is {_described(first)} in {first_table.name}, '
                    f"but {_described(leaf)} in {table.name}",
                    "write the shards again with one schema, or pick the other columns with fields=",
                )
            field = replace(field, dtype=np.promote_types(field.dtype, other.dtype), dims=common_dims([field, other]))
        return field

    def _field(self, declared: Field) -> Field:
        """Completes a declaration, and refuses one that no row could fit."""
        stored, name = self._stored(declared.name), declared.name
        field = completed((declared,), (stored,))[0]
        if field.dtype is None:
            field = replace(field, dtype=self._dtype_of_nulls(field))
        default_value(field)
        if field.default is None:
            for table in (table for table in self._distinct if name not in table.leaves):
                raise DataError(
                    f'{table.name} has no column "{name}", which {self._having(name)[0][0].name} has',
                    f'declare a default, as in fields=[{{"name": "{name}", "default": ...}}], '
                    "or pick the other columns with fields=",
                )
        if stored.dtype is not None and not self._can_give(stored, field):
            raise DataError(
                f'field "{name}" of {self._store.name} is {dtype_name(stored.dtype)} {show(stored.dims)}, '
                f"and cannot be read as {dtype_name(field.dtype)} {show(field.dims)}"
            )
        return field

    def _dtype_of_nulls(self, field: Field) -> DType:
        kinds = set(map(type, field.default or ()))
        if bytes in kinds or (not kinds and self._tables[0].is_untyped):
            return STRING
        return np.dtype(np.int64 if kinds == {int} else np.float64)

    def _can_give(self, stored: Field, field: Field) -> bool:
        if self._reads_files(field):
            return bool(field.dtype == STRING and not field.dims)
        if (stored.dtype == STRING) != (field.dtype == STRING) and not all(t.is_untyped for t in self._distinct):
            is_binary = stored.dtype == STRING and not stored.dims and not self.is_text(stored)
            return is_binary and bool(field.dims) and field.dims.count(None) <= 1  # as raw numbers
        if len(stored.dims) == len(field.dims):
            return not shapes_conflict(stored.dims, field.dims)
        return len(stored.dims) <= 1 and field.dims.count(None) <= 1

    def _reads_files(self, field: Field) -> bool:
        roles = {leaf.role for _, leaf in self._having(field.name)}
        return "file" in roles or ("embedded" in roles and field.dtype == STRING and not field.dims)

    def _usual(self) -> list[str]:
        """Returns the fields to read when none are asked for, and warns of the columns that cannot be read."""
        names = self._listed()
        refused = {name: leaf.refusal for name in names for _, leaf in self._having(name) if leaf.refusal}
        for name, refusal in refused.items():
            warnings.warn(f'{self._store.name}: left out column "{name}": {refusal}', NetWarning, stacklevel=1)
        if len(refused) == len(names):
            raise DataError(f"{self._store.name} has no column that blobflow can read")
        return [name for name in names if name not in refused]

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        names = () if declared else self._store.wanted or self._usual()
        return tuple(map(self._field, declared or [Field(name, None, ()) for name in names]))

    def fields_with_defaults(self, store: Store, wanted: Sequence[str], defaulted: Collection[str]) -> Fields:
        names = wanted or self._usual()
        return tuple(self._typed(name) if name in defaulted else self._field(Field(name, None, ())) for name in names)

    def _typed(self, name: str) -> Field:
        field = self._stored(name)
        return field if field.dtype is not None else replace(field, dtype=self._dtype_of_nulls(field))

    def check_names(self, store: Store, fields: Fields, skip: bool) -> None:
        self.fields_in(store, fields, skip, True)

    def _as_read(self, field: Field) -> Field:
        """A mix knows the files at a column's paths by the name of that column, as its other sources do."""
        wanted, files = self._store.wanted, field.name + FILE_SUFFIX
        return replace(field, name=files) if files in wanted and field.name not in wanted else field

    def is_text(self, field: Field) -> bool:
        field = self._as_read(field)
        leaves = [
            (table, leaf)
            for table, leaf in self._having(field.name)
            if table.is_untyped or leaf.field.dtype is not None
        ]
        is_text = all((table.is_untyped and not leaf.role) or leaf.is_text for table, leaf in leaves)
        return field.dtype == STRING and is_text

    def files_named_by(self, field: Field) -> str | None:
        leaves = self._having(name := field.name + FILE_SUFFIX)
        return name if field.dtype == STRING and any(leaf.role == "file" for _, leaf in leaves) else None

    def describe(self, record: Any) -> Fields:
        return tuple(Field(name, array.dtype, array.shape) for name, array in self.decoded(record, ()).items())

    def decoded(self, record: Any, wanted: Sequence[str]) -> dict[str, Array]:
        """A field that is null is left out."""
        table, row = record
        arrays = {}
        for leaf in table.leaves_for(wanted):
            try:
                column = self._peeker(table, leaf.field.name).begin(table.ranges(np.array([row])), np.empty).columns[0]
            except BadRecord as bad:
                if not isinstance(bad.error, NullValue):
                    raise bad.error from None
            else:
                arrays[leaf.field.name] = column[0] if isinstance(column, Ragged) else column[0, ...]
        return arrays

    def _peeker(self, table: Table, name: str) -> Parser[RecordIndices]:
        """Returns a parser of one field of one shard, which decodes few rows at a time."""
        from blobflow.readers.formats.tables.parser import TableParser

        known = self._peeking.get(name)
        if known is None or known[0] is not table:
            field, own = self._typed(name), table.for_reader([name], _PEEKING_BYTES)
            known = self._peeking[name] = table, TableParser(own, (field,), [self._reads_files(field)], PEEKED)
        return known[1]

    def parser(self, fields: Fields) -> Parser[RecordIndices]:
        from blobflow.readers.formats.tables.parser import TableParser

        fields = tuple(map(self._as_read, fields))
        self.check_names(self._store, fields, False)
        return TableParser(self._store, fields, list(map(self._reads_files, fields)))


def _described(leaf: Leaf) -> str:
    return f"{leaf.unit or dtype_name(leaf.field.dtype)}{f' {show(leaf.field.dims)}' if leaf.field.dims else ''}"
