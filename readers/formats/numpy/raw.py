"""Files of records of one size with nothing around them, such as token files. A reader's fields give the layout."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from blobflow.proto.errors import DataError, counted
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.numpy.arrays import Arrays
from blobflow.readers.formats.numpy.rows import RowFormat
from blobflow.readers.formats.parsing.base import Fields, RecordFormat
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.joined import JoinedColumns
from blobflow.readers.stores.store import ColumnStore, Store

_HOW = 'list all of them in order, as in fields=[{"name": "tokens", "dtype": "uint16", "dims": [1024]}], or in a var'


class RawFile(ColumnStore):
    """A file whose records are not known yet. Until a reader lays them out, each byte counts as one."""

    record_bytes = 1

    def __init__(self, file: ByteSource, limit: int | None = None, wanted: Sequence[str] = ()) -> None:
        with file.open() as (_, self.watch):
            self.name, self._data = file.name, self.watch.data

    def __len__(self) -> int:
        return len(self._data)

    def record(self, i: int) -> int:
        return i

    def value(self, i: int) -> bytes:
        return self._data[i].tobytes()  # type: ignore[no-any-return]

    def laid_out(self, fields: Fields) -> Arrays:
        sizes = [field.dtype.itemsize * math.prod(filter(None, field.dims)) for field in fields]
        count, rest = divmod(len(self._data), sum(sizes))
        if rest:
            raise DataError(
                f"{self.name} is cut short, or has other fields: it has {counted(count, 'record')} of "
                f"{counted(sum(sizes), 'byte')}, and {counted(rest, 'byte')} more",
                "check the dtypes and dims. To drop the rest, map the file with np.memmap, cut and reshape that, and "
                "give bf.stream a dict",
            )
        rows, arrays, start = self._data.reshape(count, sum(sizes)), {}, 0
        for field, size in zip(fields, sizes, strict=True):
            arrays[field.name] = (
                rows[:, start : start + size].view(field.dtype).reshape(count, *filter(None, field.dims))
            )
            start += size
        return Arrays(self.name, arrays, self.watch)


class RawFormat(RecordFormat):
    by_name = True

    def __init__(self, store: Store) -> None:
        self._name = store.name

    def fields_in(
        self, store: Store, declared: Fields | None, skip: bool, verify: bool, spread: bool = False
    ) -> Fields:
        if not declared:
            self.describe(None)
        for field in declared:
            if field.dtype is None or field.dtype == STRING or field.varies or 0 in field.dims:
                raise DataError(
                    f'field "{field.name}" of the raw records of {self._name} '
                    "needs a dtype of numbers and a fixed size",
                    _HOW,
                )
        return declared

    def for_reader(self, store: Store, fields: Fields, budget_bytes: int) -> tuple[Store, RecordFormat]:
        fields = self.fields_in(store, fields, False, False)
        parts = [part.laid_out(fields) for part in store.shards() if isinstance(part, RawFile)]
        records = parts[0] if len(parts) == 1 else JoinedColumns(parts, store.name)
        return records, RowFormat(records)

    def describe(self, record: Any) -> NoReturn:
        raise DataError(f"{self._name} holds raw records, so only a declaration can tell their fields", _HOW)

    def decoded(self, record: Any, wanted: Sequence[str]) -> NoReturn:
        self.describe(record)

    def parser(self, fields: Fields) -> NoReturn:
        raise DataError(f"the raw records of {self._name} need a reader", "read them with CreateReader and Read")
