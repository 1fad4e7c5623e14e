"""Locates whole values of a store, many at a time. Importing this module imports Numba."""

from blobflow.proto.tensors import STRING
from blobflow.readers.formats.databases.entry_columns import EntryColumns
from blobflow.readers.formats.parsing import piece_kernels as kernels
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.formats.parsing.pieces import PieceParser
from blobflow.readers.stores.store import Ranges, RecordIndices
from blobflow.runtime.ir.values import Array


class WholeValueParser(PieceParser[RecordIndices]):
    def __init__(self, format: NamedFormat, fields: Fields, store: EntryColumns) -> None:
        super().__init__(fields)
        self._format, self._store = format, store
        strings = all(field.name in store.columns and field.dtype == STRING and not field.dims for field in fields)
        self._at_once = strings and not format.framed

    def locate(self, records: RecordIndices, pieces: Array, owners: list[object], first: int, stop: int) -> None:
        ids = records.ids[first:stop]
        if not (self._at_once and self._locate_strings(ids, pieces[first:stop], owners)):
            for row, i in enumerate(ids.tolist(), first):
                self.read_row(self._format, self._store.record, i, pieces, owners, row)

    def _locate_strings(self, ids: Array, pieces: Array, owners: list[object]) -> bool:
        """Returns False if a record lacks a field, or if the values are not in memory."""
        for i, field in enumerate(self.fields):
            entries = self._store.columns[field.name][ids]
            if (entries < 0).any() or not isinstance(values := self._store.base.ranges(entries), Ranges):
                return False
            owners.append(values)
            pieces[:, i, kernels.ADDRESS], pieces[:, i, kernels.SIZE] = values.addresses, values.sizes
            pieces[:, i, kernels.ENCODING], pieces[:, i, kernels.COUNT] = kernels.STRING, 1
        return True
