"""CSV and TSV. Arrow splits the cells, and a column's type follows from all of its cells."""

import codecs
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.readers.formats.tables.cells import Cells, Decoded, Fault
from blobflow.readers.formats.tables.planes import Plane
from blobflow.readers.formats.tables.sources import text_kernels as kernels
from blobflow.readers.formats.tables.sources.arrow_types import cells_of, numbers_of
from blobflow.readers.formats.tables.sources.csv_header import header_in
from blobflow.readers.formats.tables.sources.text import PIECE_BYTES, Piece, TextTable, record_table, with_gaps
from blobflow.readers.formats.tables.sources.text_kernels import (
    BAD_QUOTES,
    COMMA,
    EMPTY,
    FALSE,
    GROUPED_COMMA,
    GROUPED_POINT,
    HUGE,
    INTEGER,
    KINDS,
    MISSING,
    PADDED,
    POINT,
    TEXT,
    TRUE,
    USED,
    WIDTH,
)
from blobflow.readers.formats.tables.table import Leaf
from blobflow.readers.io.index_cache import Index
from blobflow.readers.stores.bytes_kernels import SPAN, strings_at
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array

_SPELLINGS = {
    MISSING: "na n/a #n/a <na> null none \\n",
    FALSE: "false",
    TRUE: "true",
    POINT: "nan inf +inf -inf infinity",
}
_WORDS = np.array(
    [(int.from_bytes(word.encode()), kind) for kind, words in _SPELLINGS.items() for word in words.split()]
)
_UNCLEAR = {".": (COMMA, GROUPED_COMMA), ",": (GROUPED_POINT,), "": (GROUPED_POINT, GROUPED_COMMA)}  # by decimal mark
# A column of numbers may have this share of other cells, or one among so many. They are bad records.
_MOST_STRAY, _FEWEST_WITH_STRAY = 0.1, 5
_SHOWN_BYTES = 60
_COLUMN_BYTES, _MOST_PIECE_BYTES = 16 << 10, 8 << 20  # Python runs for each column of a piece, so wide ones are larger
_AS_TEXT = 'to get the column as text, declare it with "dtype": "string"'


class _QuotesAreText(DataError):
    """A file of tabs has quotes that enclose nothing, so its writer did not quote."""


class CsvFile(TextTable[Array]):
    is_untyped = True
    _has_quotes = True

    def scan(self, start: int) -> Index:
        with contextlib.suppress(_QuotesAreText):
            return super().scan(start)
        self._has_quotes = False
        return super().scan(start)

    def skip_header(self, data: Array, is_last: bool) -> tuple[int, int]:
        header = header_in(data, is_last, self._has_quotes, self.name)
        self.about = header._asdict() | {"has_quotes": self._has_quotes}
        self.piece_bytes = min(max(PIECE_BYTES, header.width * _COLUMN_BYTES), _MOST_PIECE_BYTES)
        return header.size, header.lines

    def records_in(self, data: Array, is_last: bool) -> Array:
        records = record_table(data)
        return records[
            : kernels.csv_records(data, ord(self.about["delimiter"]), self.about["has_quotes"], is_last, records)
        ]

    def _split(self, piece: Piece, numbers: Sequence[int], types: Mapping[int, str]) -> tuple[list[Cells], Array]:
        """Returns the cells of these columns, and a mask of the rows that have the right number of cells.

        The cells are strings, but in the columns that `types` names.
        """
        about, rows = self.about, piece.rows
        is_good = (rows[:, WIDTH] == about["width"]) & (rows[:, USED] <= len(about["names"]))
        schema = pa.schema({str(number): types.get(number, "binary") for number in numbers or [0]})
        table = schema.empty_table() if not is_good.any() else None
        if table is None:
            # Arrow would drop a byte-order mark at the start, and wants a line's end after a single row.
            text = np.concatenate(
                [np.frombuffer(b"\n", np.uint8), piece.text_of(is_good)[0], np.frombuffer(b"\n", np.uint8)]
            )
            table = csv.read_csv(
                pa.BufferReader(pa.py_buffer(text)),
                csv.ReadOptions(
                    use_threads=False, block_size=len(text) + 1, column_names=list(map(str, range(about["width"])))
                ),
                csv.ParseOptions(
                    delimiter=about["delimiter"],
                    quote_char='"' if about["has_quotes"] else False,
                    newlines_in_values=True,
                ),
                csv.ConvertOptions(column_types=schema, include_columns=schema.names, null_values=[]),
            )
        batch = with_gaps(table, is_good)
        return [cells_of(batch, Leaf(Field("", STRING, ()), (str(number),))) for number in numbers], is_good

    def tally(self, piece: Piece) -> Array:
        numbers = range(len(self.about["names"]))
        if self.about["delimiter"] == "\t" and (piece.records[:, WIDTH] == BAD_QUOTES).any():
            raise _QuotesAreText("")
        if not len(piece.rows):
            return np.zeros((len(numbers), KINDS), np.int64)
        return np.stack([np.bincount(_kinds(cells), minlength=KINDS) for cells in self._split(piece, numbers, {})[0]])

    def conclude(self, tallies: Iterator[Array]) -> None:
        counts = sum(tallies, np.zeros((len(self.about["names"]), KINDS), np.int64))
        self.about["types"] = list(map(_type_of, counts))
        # Spreadsheets separate cells with semicolons where the decimal mark is a comma, so there a number must tell.
        commas, points = counts[:, COMMA].sum(), counts[:, POINT].sum()
        is_point = self.about["delimiter"] != ";" or points > commas
        self.about["decimal_mark"] = "." if is_point else "," if commas else ""
        # The columns with nothing but numbers as Arrow reads them, which so need no second look.
        plain = counts[:, [INTEGER, POINT, *[GROUPED_POINT] * bool(is_point)]].sum(1) == counts.sum(1)
        self.about["plain"] = np.flatnonzero(plain).tolist()

    def schema(self) -> Any:
        # A column with no name is usually pandas' index, or a spreadsheet's margin.
        return pa.schema(
            [(name, kind) for name, kind in zip(self.about["names"], self.about["types"], strict=True) if name]
        )

    def parsed(self, piece: Piece, fields: Sequence[Field]) -> Decoded:
        leaves = [self.leaves.get(field.name) for field in fields]
        numbers = {name: number for number, name in enumerate(self.about["names"])}
        wanted = [(numbers[leaf.path[0]], field) for leaf, field in zip(leaves, fields, strict=True) if leaf]
        split, is_good = self._split_with_numbers(piece, wanted)
        strings, columns = iter(split), []
        for field, leaf in zip(fields, leaves, strict=True):
            if leaf is None:
                columns.append(Cells.missing(len(is_good)))
            elif leaf.role == "file":
                columns.append(replace(Cells.missing(len(is_good)), paths=self._trimmed(next(strings))))
            elif field.dtype == STRING:
                columns.append(_as_text(self._trimmed(next(strings)), field))
            else:
                cells = next(strings)
                columns.append(cells if cells.ends is None else _as_numbers(cells, field, self.about["decimal_mark"]))
        return Decoded(columns, self._faults(piece.rows, is_good), piece.lines())

    def _split_with_numbers(self, piece: Piece, wanted: Sequence[tuple[int, Field]]) -> tuple[list[Cells], Array]:
        """Like `_split`, for some columns with their fields. Arrow parses the plain numbers, unless it refuses one."""
        numbers, plain, types = [number for number, _ in wanted], set(self.about["plain"]), dict[int, str]()
        for number, field in wanted:
            if field.dtype.kind == "f" or field.dtype.kind in "iu" and self.about["types"][number] == "int64":
                types[number] = "float64" if field.dtype.kind == "f" else "int64"
        if len(set(numbers)) == len(numbers):
            with contextlib.suppress(pa.ArrowInvalid):
                return self._split(piece, numbers, {number: types[number] for number in plain & types.keys()})
        return self._split(piece, numbers, {})

    def _trimmed(self, cells: Cells) -> Cells:
        """Drops the space that follows each delimiter, if the header has them."""
        if self.about["is_spaced"] and cells.values is not None and cells.ends is not None:
            spans = _spans(cells)
            has_space = (spans[:, 1] > 0) & (np.append(cells.values, 0)[cells.ends[:-1]] == ord(" "))
            plane = Plane.packed(spans + has_space[:, None] * np.array([1, -1]))
            cells.values, cells.ends = plane.data, plane.offsets
        return cells

    def _faults(self, rows: Array, is_good: Array) -> list[Fault]:
        has_bad_quotes, named = rows[:, WIDTH] == BAD_QUOTES, len(self.about["names"])
        miscounted = np.flatnonzero(~is_good & ~has_bad_quotes)
        faults = [
            Fault(np.flatnonzero(has_bad_quotes), "a quote is not closed, or is not doubled within quotes"),
            Fault(
                miscounted,
                "its number of cells is ",
                f"a cell that holds {self.about['delimiter']!r} needs quotes around it",
                np.where(rows[:, USED] > named, rows[:, USED], rows[:, WIDTH])[miscounted],
                f", but the header names {named}",
            ),
        ]
        return [fault for fault in faults if len(fault.rows)]


def _type_of(counts: Array) -> str:
    """Whole numbers are text if any would lose a digit, as 007 would."""
    present = counts.sum() - counts[EMPTY] - counts[MISSING]
    truths, numbers, fractions = counts[FALSE] + counts[TRUE], counts[INTEGER:].sum(), counts[POINT:].sum()
    if not present:
        return "null"
    least = present - max(_MOST_STRAY * present, present >= _FEWEST_WITH_STRAY)
    if truths >= least:
        return "bool"
    if numbers < least or (counts[PADDED] + counts[HUGE] > fractions):
        return "string"
    return "float64" if fractions else "int64"


def _kinds(cells: Cells) -> Array:
    kernels.classify(cells.values, cells.ends, _WORDS, kinds := np.empty(cells.rows, np.uint8))
    return kinds


def _spans(cells: Cells) -> Array:
    assert cells.values is not None and cells.ends is not None
    return np.stack([cells.ends[:-1] + cells.values.ctypes.data, np.diff(cells.ends)], 1)


def _shown(cells: Cells, rows: Ids) -> Array:
    spans = _spans(cells)[rows]
    spans[:, 1] = spans[:, 1].clip(max=_SHOWN_BYTES)
    return string_array([f'"{text.decode(errors="replace")}"' for text in strings_at(spans.view(SPAN).reshape(-1))])


def _as_text(cells: Cells, field: Field) -> Cells:
    """An empty cell is an empty string, unless the field has a default."""
    assert cells.values is not None and cells.ends is not None
    cells.holes, cells.nulls = None, None if field.default is None else np.diff(cells.ends) == 0
    try:
        codecs.utf_8_decode(cells.values.data, "strict", True)
    except UnicodeDecodeError:
        strings = strings_at(_spans(cells).view(SPAN).reshape(-1))
        rows = np.flatnonzero([string.decode(errors="ignore").encode() != string for string in strings])
        cells.faults.append(
            Fault(rows, "is ", 'save the file as "CSV UTF-8"', _shown(cells, rows), ", which is not UTF-8")
        )
    return cells


def _as_numbers(cells: Cells, field: Field, decimal_mark: str) -> Cells:
    kinds = _kinds(cells)
    is_unclear = np.isin(kinds, _UNCLEAR[decimal_mark])
    is_whole = (kinds == INTEGER) | (kinds == PADDED)
    is_fraction = (kinds >= HUGE) & ~is_unclear
    faults = {
        ("which is not a number", f"correct it, or {_AS_TEXT}"): kinds == TEXT,
        (
            "whose mark could be a decimal one or divide thousands",
            f"write numbers as in 1234.5, or {_AS_TEXT}",
        ): is_unclear,
    }
    if field.dtype.kind == "f":
        values = _parsed(cells, is_whole | is_fraction, np.float64)
    else:
        values = _parsed(cells, is_whole, np.int64)
        if is_fraction.any():
            fractions = _parsed(cells, is_fraction, np.float64)
            fits = (fractions == np.trunc(fractions)) & (abs(fractions) <= 2**53)
            faults[f"which does not fit {field.dtype}", _AS_TEXT] = ~fits
            values = values + np.where(fits, fractions, 0).astype(np.int64)
    nulls = (kinds == EMPTY) | (kinds == MISSING)
    numbers = Cells(cells.rows, np.where(kinds == TRUE, 1, values), nulls=nulls if nulls.any() else None)
    for (ending, hint), mask in faults.items():
        if len(rows := np.flatnonzero(mask)):
            numbers.faults.append(Fault(rows, "is ", hint, _shown(cells, rows), f", {ending}"))
    return numbers


def _parsed(cells: Cells, is_wanted: Array, dtype: Any) -> Array:
    """Parses the cells of a mask. The others give 0."""
    assert cells.values is not None
    text, ends = np.empty(len(cells.values) + cells.rows, np.uint8), np.empty(cells.rows + 1, np.int64)
    kernels.normalise(cells.values, cells.ends, is_wanted, text, ends)
    strings = pa.Array.from_buffers(pa.large_string(), cells.rows, [None, pa.py_buffer(ends), pa.py_buffer(text)])
    return numbers_of(strings.cast(pa.from_numpy_dtype(dtype)), dtype)
