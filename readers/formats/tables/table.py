"""The store of a table: a row is a record, a column is a field, and rows are decoded a row group at a time."""

import copy
import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.tables.cells import Decoded
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.joined import Joined
from blobflow.readers.stores.store import ColumnStore, Ids, RecordIndices, Store
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, offsets_of

DEFAULT_BUDGET_BYTES = 256 << 20
FILE_SUFFIX = ".bytes"  # after the name of a column of paths, it names the field that has the files' contents
_SAMPLED_SHARDS = 8
_SAMPLED_PLACES, _SAMPLED_BYTES = 16, 256  # of a file, for its fingerprint


class Damaged(DataError):
    """The rest of a row group cannot be decoded, which makes its rows bad records."""


@dataclass(frozen=True)
class Leaf:
    """A field that a table can give: a column, a member of a nested one, or something derived from those."""

    field: Field  # with no dtype if the column has only nulls
    path: tuple[str, ...]  # the column's name, and those of the members on the way
    is_text: bool = False
    is_listed: bool = True  # it is read when no fields are asked for
    # "file" reads the files that paths name, and "embedded" a struct of `bytes` and `path`. Lists of lists whose
    # lengths differ are read as their "values" and their "lengths".
    role: Literal["", "file", "embedded", "values", "lengths"] = ""
    unit: str = ""  # of times, which shards must agree in
    refusal: str = ""  # why it cannot be read

    @property
    def least_bytes(self) -> int:
        """The size of a row, apart from what varies."""
        dtype, dims = self.field.dtype, self.field.dims
        return 8 if dtype is None or dtype == STRING or None in dims else dtype.itemsize * math.prod(filter(None, dims))


class Tabular(Store):
    """One table or several shards. Each reader has a shallow copy, whose attributes say how it will read the rows."""

    has_keys = False
    wanted: Sequence[str] = ()  # the names of the fields to read. By default, the listed ones
    budget_bytes = DEFAULT_BUDGET_BYTES  # for decoded rows in memory
    is_shuffled = False
    # If the order is done with a row group before this many other rows have been decoded, older rows are dropped.
    working_rows: int | None = None
    reordered_rows = 0  # buckets or a mix may move a row so far from its place in that order
    spills = False  # those rows are far more than the budget, so all go to scratch files

    def for_reader(self, names: Sequence[str], budget_bytes: int) -> Self:
        """Returns a copy for a reader of these fields, which reads in order until it says otherwise."""
        own = copy.copy(self)
        vars(own).pop("decoded_row_bytes", None)
        own.wanted, own.budget_bytes = names, budget_bytes
        own.is_shuffled, own.working_rows, own.reordered_rows, own.spills = False, None, 0, False
        return own

    @property
    def tables(self) -> list["Table"]:
        return [part for part in self.shards() if isinstance(part, Table)]

    @property
    def kept_rows(self) -> int | None:
        """How many decoded rows a reader that is not in order may come back to, or None if it may to any."""
        if self.working_rows is None and (self.is_shuffled or not self.reordered_rows):
            return None
        return (self.working_rows or 0) + 2 * self.reordered_rows

    def bytes_for(self, names: Sequence[str]) -> int:
        """Estimates the decoded size of a row with these fields (none: the listed ones), from a few shards."""
        tables = [table for table in self.tables if len(table)]
        tables = tables[:: -(-len(tables) // _SAMPLED_SHARDS) or 1]
        total = sum(len(table) * table.row_bytes(table.leaves_for(names)) for table in tables)
        return max(1, total // max(1, sum(map(len, tables))))

    @cached_property
    def decoded_row_bytes(self) -> int:
        return self.bytes_for(self.wanted)

    def record_size(self) -> int:
        return self.decoded_row_bytes

    def ranges(self, ids: Ids) -> RecordIndices:
        return RecordIndices(ids, np.full(len(ids), self.decoded_row_bytes))

    def read_ahead(self, ids: Ids) -> None:
        if not self.tables[0].is_remote:  # the kernel reads ahead within a column
            return
        tables = self.tables
        firsts = offsets_of(list(map(len, tables)))
        numbers = firsts.searchsorted(ids, "right") - 1
        for number in np.unique(numbers).tolist():
            table = tables[number]
            groups = table.groups.searchsorted(ids[numbers == number] - firsts[number], "right") - 1
            table.prefetch(np.unique(groups).tolist(), table.leaves_for(self.wanted))


class Table(Tabular, ColumnStore):
    """One table. A subclass sets `leaves`, `groups` and `digest_of_rows`, and defines `read` and `row_bytes`."""

    leaves: Mapping[str, Leaf]
    groups: Ids  # the first row of each row group, and then the number of rows
    digest_of_rows: bytes  # tells it from other tables
    file: ByteSource | None = None  # the paths in the table start beside it
    is_remote = False
    is_in_place = False  # its columns lie decoded in memory or in a mapped file, so any order is as fast
    is_untyped = False  # its values are text, so a column of numbers may be read as strings too
    row_map: Ids | None = None  # the stored row of each record, if it has only some, or has them in another order
    known_by_type = False  # saved states identify it as they do any Python object: by its type and length

    @abstractmethod
    def read(self, group: int, fields: Sequence[Field], rows: int) -> Iterator[Decoded]:
        """Decodes a row group, in the chunks that `cuts(rows)` gives. Raises Damaged, or another DataError."""

    @abstractmethod
    def row_bytes(self, leaves: Sequence[Leaf]) -> int:
        """Estimates the decoded size of a row. The order depends on it, so it must follow from the data alone."""

    def first_row_bytes(self, fields: Sequence[Field], rows: int) -> int:
        """Decodes the first chunk of about `rows` rows, and returns their mean size. Raises Damaged."""
        group = int(self.groups.searchsorted(0, "right")) - 1  # the first that is not empty
        return sum(cells.nbytes // cells.rows for cells in next(self.read(group, fields, rows)).columns)

    def cuts(self, rows: int) -> Ids:
        """Returns the first row of each chunk. No chunk is empty or spans row groups, and each has about `rows`."""
        return cut(self.groups, rows)

    def prefetch(self, groups: Sequence[int], leaves: Sequence[Leaf]) -> None:
        """Starts to download these columns of some row groups, and does not wait."""

    def allocate(self, size: int) -> Array:
        """Returns so many bytes, for decoded rows."""
        return np.empty(size, np.uint8)

    def is_borrowed(self, array: Array) -> bool:
        """Whether a decoded array is a view of the table's own memory, and so takes none."""
        return False

    def leaves_for(self, names: Iterable[str]) -> list[Leaf]:
        """Returns those of the named leaves that the table has, or with no names the listed ones."""
        found = [self.leaves.get(name) for name in names] or [leaf for leaf in self.leaves.values() if leaf.is_listed]
        return [leaf for leaf in found if leaf and not leaf.refusal]

    def __len__(self) -> int:
        return int(self.groups[-1]) if self.row_map is None else len(self.row_map)

    def row_groups(self) -> Ids | None:
        return None if self.is_in_place else self.groups

    def source(self, i: int) -> str:
        return f"{self.name} at row {i}"

    def record(self, i: int) -> Any:
        """A row has no form of its own, so this only tells `TableFormat` where it is."""
        return self, i

    def fingerprint(self) -> str:
        return self.digest([self.name.encode(), b"[]"] if self.known_by_type else [self.digest_of_rows])

    def structure(self) -> str | None:
        selected = [] if self.row_map is None else [self.row_map.tobytes()]
        return self.digest([self.name.removeprefix("the ").encode(), *selected]) if self.known_by_type else None

    def sample_digest(self, number: int, i: int) -> bytes:
        return self.digest_of_rows[:8]


class JoinedTables(Tabular, Joined[Table]):
    def __init__(self, parts: Sequence[Table], name: str) -> None:
        Joined.__init__(self, parts, name)
        self.wanted, self.classes = parts[0].wanted, parts[0].classes
        for part in parts:
            if len(part) and list(part.classes) != list(self.classes) and part.classes and self.classes:
                raise DataError(
                    f"{part.name} names other classes than {parts[0].name}, so their labels mean different things",
                    "read them apart, or write them again with one list of classes",
                )

    def fingerprint(self) -> str:
        return self.digest(part.digest_of_rows for part in self.parts)


def cut(bounds: Ids, rows: int) -> Ids:
    """Divides the stretches between `bounds` into parts of at most `rows`, and returns where each part starts."""
    counts = -(-np.diff(bounds) // rows)
    return np.asarray(
        bounds[:-1].repeat(counts) + (np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts)) * rows
    )


def digest_of_file(data: Array) -> bytes:
    """Hashes a mapped file's size and a few places in it."""
    starts = np.linspace(0, max(0, len(data) - _SAMPLED_BYTES), _SAMPLED_PLACES).astype(np.int64).tolist()
    return hashlib.sha256(
        b"".join([b"%d" % len(data), *(data[at : at + _SAMPLED_BYTES].tobytes() for at in starts)])
    ).digest()
