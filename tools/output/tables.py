"""Prints results as a table, or as JSON under `--json`. Cells are never truncated."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from blobflow.tools.output.terminal import one_line, room, wrapped

Row = Mapping[str, Any]

_NARROWEST = 32  # the narrowest that a column of wrapped text may be
_INDENT = 6


def show_json(value: Any) -> None:
    """Prints one line of ASCII JSON. Arrays become lists, NaN and infinities null, and other objects their `str`."""
    click.echo(json.dumps(_plain(value)))


def table_lines(rows: Sequence[Row], right: Collection[str] = (), /, **formats: Callable[[Any], str]) -> list[str]:
    """Formats rows as a table with a header.

    Numbers and the columns in `right` are right-aligned. `formats` has the function that formats a column's cells.
    """
    keys = list(rows[0])
    numeric = [i for i, key in enumerate(keys) if key in right or any(type(row[key]) in (int, float) for row in rows)]
    cells = [[formats.get(key, _cell)(row[key]) for key in keys] for row in rows]
    return aligned([[key.replace("_", " ") for key in keys], *cells], numeric)


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Aligns cells in columns, right-aligning those numbered in `right`. On a terminal the last cell may wrap."""
    columns, start = list[list[str]](), 0
    for i, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(one_line, column))
        if i == len(rows[0]) - 1 and i not in right:
            return [_ended("".join(before), last, start) for *before, last in zip(*columns, cells, strict=True)]
        widths = list(map(_width, cells))
        widest = max(widths)
        gaps = [" " * (widest - width) for width in widths]
        columns.append([f"{gap}{c}  " if i in right else f"{c}{gap}  " for c, gap in zip(cells, gaps, strict=True)])
        start += widest + 2
    return ["".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def fits(lines: Sequence[str]) -> bool:
    return all(_width(line) <= room() for row in lines for line in row.split("\n"))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _ended(before: str, last: str, start: int) -> str:
    if not last or start + len(last) <= room() or room() - start >= _NARROWEST:
        return wrapped(last, before, start)
    return before.rstrip() + "\n" + wrapped(last, " " * _INDENT, _INDENT)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)
