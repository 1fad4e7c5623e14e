"""Formats in which a field is a list of values, so that a record which lacks the field has an empty list."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.formats.parsing.base import PEEKED, ExtraField
from blobflow.readers.formats.parsing.named import NamedFormat, no_values
from blobflow.readers.stores.store import Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.declarations import is_nameable

_SPREAD_RECORDS, _SPREAD_BYTES = 512, 8 << 20  # the most that is read, after the first records, to see what is optional
_FEW = 32  # one record in this many, which leaves a sample some room above the 1% that a reader may skip


class OptionalListFormat(NamedFormat):
    """A field that only some records fill is learnt as ragged, unless it is declared with a default."""

    def absent(self, field: Field) -> Array | None:
        return no_values(field) if field.default is None and field.varies else super().absent(field)

    def as_optional(self, field: Field) -> Field:
        return replace(field, dims=(None, *field.dims[1:]))

    def is_empty(self, member: Any) -> bool:
        """Whether a member is a list of no values."""
        return False

    def with_optional(
        self, store: Store, found: dict[str, Field | None], keys: Collection[str] | None, spread: bool, skip: bool
    ) -> tuple[dict[str, Field | None], Collection[str]]:
        seen: dict[str, list[Field]] = defaultdict(list)  # of the members that the survey did not describe
        counts, present, optional, sound = Counter[str](), Counter[str](), set[str](), 0
        for i in sorted({*self.peeked(store), *(self.later_records(store) if spread else ())}):
            with contextlib.suppress(DataError):
                members = self.members(store.record(i))
                names = list(members) if keys is None else [key for key in keys if key in members]
                sound += 1
                present.update(names)
                counts.update(key for key in names if not self.is_empty(members[key]))
                optional.update(self.unfilled(members))
                for key in names:
                    if not found.get(key) and len(seen[key]) < PEEKED:
                        seen[key].append(self.described(key, members[key]))
        # For a reader that skips bad records, the few that lack a field are such records.
        lacked = (key for key, count in counts.items() if sound - count > skip * (sound // _FEW))
        # A single record of many that does not even name a field, such as its label, is likelier to be faulty.
        optional.update(key for key in lacked if sound < PEEKED or not counts[key] == present[key] == sound - 1)
        rare = [self.merged(fields) for fields in seen.values() if fields]
        return found | {field.name: ExtraField.of(field) for field in rare if is_nameable(field)}, optional

    def later_records(self, store: Store) -> list[int]:
        """Some records after the first: spread over the data set, or if that would unpack shards, over the first."""
        parts = store.shards()
        last = len(parts[0] if any(part.is_sequential for part in parts) else store) - 1
        count = min(last + 1 - PEEKED, _SPREAD_RECORDS, _SPREAD_BYTES // store.record_size())
        ids: list[int] = np.linspace(PEEKED, last, max(count, 0)).round().astype(int).tolist()
        return ids
