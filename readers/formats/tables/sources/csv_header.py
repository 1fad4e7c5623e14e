"""Finds a CSV's delimiter and its header, also below the titles and empty rows that a spreadsheet leaves."""

import csv
import io
import os
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from blobflow.proto.errors import DataError, listed
from blobflow.readers.formats.images.listings import is_image
from blobflow.readers.formats.tables.sources.text import record_table
from blobflow.readers.formats.tables.sources.text_kernels import BAD_QUOTES, END, LINES, USED, WIDTH, csv_records
from blobflow.runtime.ir.values import Array

_DELIMITERS = "\t;,|"  # where two fit equally well, the earlier is less likely to be mere text
_STATED = re.compile(rb'"?sep=([^\r\n])"?[^\S\r\n]*(\r\n|\r|\n)')  # Excel's own first line
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_SAMPLED_RECORDS = 200
_LEAST_REGULAR = 0.8  # the share of the rows below a title that must be as wide as the header


class Header(NamedTuple):
    delimiter: str
    names: list[str]  # empty for a column that has none
    width: int  # the cells in a row. Any beyond the names must be empty
    is_spaced: bool  # a space follows each delimiter
    size: int  # the bytes up to the first row
    lines: int


def _records(data: Array, delimiter: str, has_quotes: bool, is_last: bool) -> Array:
    records = record_table(data)
    return records[: min(csv_records(data, ord(delimiter), has_quotes, is_last, records), _SAMPLED_RECORDS)]


def _commonest(numbers: Array) -> tuple[int, int]:
    """Returns the most frequent number, or the largest of those, and how often it occurs."""
    return max(Counter(numbers.tolist()).items(), key=lambda item: item[::-1], default=(0, 0))


def _delimiter(data: Array, has_quotes: bool, is_last: bool) -> str:
    """The one that gives the largest share of the rows the same number of cells. A single column gets the comma."""
    shares = {}
    for delimiter in _DELIMITERS:
        records = _records(data, delimiter, has_quotes, is_last)
        widths = records[records[:, USED] > 0, WIDTH]
        width, count = _commonest(widths[widths != BAD_QUOTES])
        if width > 1:
            shares[delimiter] = count / len(widths)
    return max(shares, key=shares.__getitem__, default=",")


def header_in(data: Array, is_last: bool, has_quotes: bool, name: str) -> Header:
    """Reads the header from the start of a file. Raises DataError if there is none."""
    stated = _STATED.match(data[:16].tobytes())
    skipped = stated.end() if stated else 0
    data = data[skipped:]
    delimiter = chr(stated[1][0]) if stated else _delimiter(data, has_quotes, is_last)
    records = _records(data, delimiter, has_quotes, is_last)
    starts, filled = np.append(0, records[:, END]), np.flatnonzero(records[:, USED] > 0).tolist()
    if not filled:
        raise DataError(f"cannot read {name}: it is empty" if is_last else f"cannot read {name}: it has no header")

    def cells(number: int) -> list[str]:
        text = data[starts[number] : starts[number + 1]].tobytes().decode(errors="surrogateescape")
        quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
        try:
            return next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting))
        except csv.Error:  # a cell is past its limit, so this is no title or header
            return [""] * int(records[number, USED])

    usual = _commonest(records[filled, USED])[0]

    def is_title(number: int) -> bool:
        count = sum(bool(cell.strip()) for cell in cells(number))
        stands_apart = number + 1 < len(records) and not records[number + 1, USED]
        is_short = records[number, USED] < usual and (count == 1 or 2 * count <= usual or stands_apart)
        return bool(is_short or (count == 1 and usual > 2))

    number = next((number for number in filled if not is_title(number)), filled[0])
    line, raw = int(records[:number, LINES].sum()) + 1 + bool(stated), cells(number)[: records[number, USED]]
    names = [cell.strip() for cell in raw]
    if records[number, WIDTH] == BAD_QUOTES:
        raise DataError(
            f"cannot read {name}: its header, on line {line}, has a quote that is not closed or not doubled"
        )
    _check_names(names, f"cannot read {name}: line {line}")
    below = records[[later for later in filled if later > number], WIDTH]
    width, count = _commonest(below)
    is_spaced = len(raw) > 1 and all(cell.startswith(" ") for cell in raw[1:])
    # One column of sentences with no quotes around them looks like a title above a ragged table.
    is_ragged = is_spaced or width != records[number, WIDTH] or count < _LEAST_REGULAR * len(below)
    if is_ragged and number == filled[0] + 1 and records[filled[0], WIDTH] == 1:
        raise DataError(
            f"cannot read {name}: the line above line {line} has one cell, so it could be a title or the header",
            f"remove the title, or put quotes around the cells that hold {delimiter!r}",
        )
    lines = line - 1 + int(records[number, LINES])
    return Header(delimiter, names, max(width, len(names)), is_spaced, skipped + int(records[number, END]), lines)


def _check_names(names: list[str], place: str) -> None:
    """Refuses a row of values, which would be lost if it were taken for the header."""
    if any("\udc80" <= letter <= "\udcff" or letter == "\0" for letter in "".join(names)):
        raise DataError(f"{place} is not UTF-8", 'save it as "CSV UTF-8"')
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    # Columns are often numbered, or named after years.
    are_counted = len(numbers) > 1 and all(number.isdigit() and len(number) < 10 for number in numbers)
    are_counted = are_counted and bool((np.diff(list(map(int, numbers))) == 1).all())
    if (numbers and not are_counted and names not in (["0"], ["", "0"])) or any(
        is_image(os.fsencode(name)) for name in names
    ):
        raise DataError(
            f"{place} has values where the header should be: {listed(names, 6)}",
            "add a first line that names the columns. If these are their names, rename those that are numbers",
        )
