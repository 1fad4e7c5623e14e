"""Records whose fields are whole values of a store, undecoded: image files, their labels, or raw keys and values."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.formats.databases.entry_columns import EntryColumns
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.parsing.named import NamedFormat, one_string, shaped
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array

if TYPE_CHECKING:
    from blobflow.readers.formats.databases.whole_value_parser import WholeValueParser


class WholeValueFormat(NamedFormat):
    """A field is a string, or if it is declared so, an array of uint8. `unwrap` checks and removes a value's framing.

    `key` is a field by default only beside `value`.
    """

    def __init__(self, store: EntryColumns, unwrap: Callable[[bytes], bytes] | None = None) -> None:
        self._store, self._unwrap, self.framed = store, unwrap, unwrap is not None

    def members(self, record: Mapping[str, bytes]) -> Mapping[str, bytes]:
        return {**record, "value": self._unwrap(record["value"])} if self._unwrap else record

    def by_field_name(self, members: Mapping[str, bytes]) -> Mapping[str, bytes]:
        columns = self._store.columns
        return members if "value" in columns else {name: members[name] for name in members if name in columns}

    def decode(self, member: bytes, field: Field) -> Array:
        return shaped(
            np.frombuffer(member, np.uint8) if field.dtype == np.uint8 else one_string(member).reshape(1), field
        )

    def is_text(self, field: Field) -> bool:
        return field.name == "label" and field.dtype == STRING

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        return [i for name in self._store.columns.keys() - self.keys(fields) for i in self.may_have(store, name, None)]

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        if (column := self._store.columns.get(key)) is None:
            return ()
        first: list[int] = column.firsts[column[column.firsts] >= 0][:1].tolist()
        return first

    def unread(self, members: Mapping[str, bytes], fields: Fields) -> list[str]:
        return super().unread(self.by_field_name(members), fields)

    def parser(self, fields: Fields) -> "WholeValueParser":
        from blobflow.readers.formats.databases.whole_value_parser import WholeValueParser

        return WholeValueParser(self, fields, self._store)
