"""A decoded column in NumPy, as a table's file has it, and the faults that make some of its rows bad records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.values import Array, offsets_of


class Fault(NamedTuple):
    """Why some rows are bad. With `details`, a row's message is `message`, its detail, and `ending`."""

    rows: Ids  # rising
    message: str
    hint: str = ""
    details: Array | None = None
    ending: str = ""
    is_null: bool = False

    def text(self, row: int) -> str:
        detail = "" if self.details is None else self.details[self.rows.searchsorted(row)]
        return f"{self.message}{tuple(detail.tolist()) if isinstance(detail, np.ndarray) else detail}{self.ending}"


class NullValue(DataError):
    """A row has no value for a field that has no default."""


@dataclass
class Cells:
    """Consecutive rows of one column. An element is a number or a string, and a row is an array of elements."""

    rows: int
    values: Array | None = None  # flat: the numbers, or the bytes of the strings. None if it has no type, only nulls
    ends: Ids | None = None  # the offsets of the strings in `values`
    shape: list[int | Ids] = field(default_factory=list)  # for each axis, the size in all rows or in each
    offsets: Ids | None = None  # of the rows among the elements, unless `shape` has only numbers
    nulls: Array | None = None  # a mask of the rows
    holes: Array | None = None  # a mask of the elements that are null
    faults: list[Fault] = field(default_factory=list)  # whose messages go on from the field's name
    paths: "Cells | None" = None  # of the files that hold the strings which are null here

    @classmethod
    def missing(cls, rows: int) -> "Cells":
        return cls(rows, offsets=np.zeros(rows + 1, np.int64), nulls=np.ones(rows, bool))

    @property
    def unit(self) -> int:
        """The elements in a row, where there are no `offsets`."""
        return math.prod(size for size in self.shape if isinstance(size, int))

    @property
    def nbytes(self) -> int:
        own = sum(array.nbytes for array in (self.values, self.ends, self.offsets) if array is not None)
        return own + (self.paths.nbytes if self.paths else 0)

    def row_offsets(self) -> Ids:
        return np.arange(self.rows + 1) * self.unit if self.offsets is None else self.offsets

    def rows_of(self, elements: Array) -> tuple[Ids, Ids]:
        """Returns the rows that hold the elements of a mask, and the first such element of each."""
        found = np.flatnonzero(elements)
        rows, firsts = np.unique(self.row_offsets().searchsorted(found, "right") - 1, return_index=True)
        return rows, found[firsts]

    def set_strings(self, strings: Sequence[bytes]) -> None:
        self.values = np.frombuffer(b"".join(strings), np.uint8)
        self.ends = offsets_of(np.fromiter(map(len, strings), np.int64, len(strings)))


@dataclass
class Decoded:
    """Consecutive rows of a table, with the cells of each field that was asked for."""

    columns: list[Cells]
    faults: list[Fault] = field(default_factory=list)  # of whole rows
    lines: Ids | None = None  # for a text file: the line on which each row starts
