"""Records that are a row of each of some arrays."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from blobflow.proto.errors import DataError, named
from blobflow.readers.formats.numpy.arrays import Arrays
from blobflow.readers.formats.parsing.base import Fields, Parser
from blobflow.readers.formats.parsing.named import NamedFormat, narrowed
from blobflow.readers.stores.store import RecordIndices, Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.coercion import blob_array


class RowFormat(NamedFormat):
    """The format whose record is one row of each array, in one store or in several shards."""

    def __init__(self, store: Store) -> None:
        self._parts = [part for part in store.shards() if isinstance(part, Arrays)]

    def decode(self, member: Any, field: Field) -> Array:
        try:
            return narrowed(blob_array(member), field)
        except DataError as error:
            raise named(error, f'field "{field.name}"') from None

    def survey(self, store: Store, keys: Collection[str] | None) -> dict[str, Field | None]:
        first = self._parts[0].columns
        return {
            key: self.merged([part.columns[key].field for part in self._parts if key in part.columns])
            if len(self._parts) > 1
            else first[key].field
            for key in first
        }

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        return self._first_records()

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        return self._first_records()

    def _first_records(self) -> list[int]:
        """Each part's first record, which has the same members as its others."""
        firsts = itertools.accumulate(map(len, self._parts), initial=0)
        return [first for first, part in zip(firsts, self._parts, strict=False) if len(part)]

    def is_text(self, field: Field) -> bool:
        return all(field.name in part.columns and part.columns[field.name].text for part in self._parts)

    def parser(self, fields: Fields) -> Parser[RecordIndices]:
        from blobflow.readers.formats.numpy.row_parser import RowParser

        return RowParser(self, fields, self._parts)
