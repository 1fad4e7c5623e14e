"""Results as a table, or the same as JSON under `--json`. No cell is ever cut or wrapped."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from blobflow.tools.output.terminal import one_line

Row = Mapping[str, Any]


def show_json(value: Any) -> None:
    """One line of ASCII. Arrays become lists, NaN and infinities null, and other objects their `str`."""
    click.echo(json.dumps(_plain(value)))


def table_lines(rows: Sequence[Row], right: Collection[str] = (), /, **formats: Callable[[Any], str]) -> list[str]:
    """A heading and rows, with numbers and the columns in `right` to the right. `formats` writes a column's cells."""
    keys = list(rows[0])
    numeric = [i for i, key in enumerate(keys) if key in right or any(type(row[key]) in (int, float) for row in rows)]
    cells = [[formats.get(key, _cell)(row[key]) for key in keys] for row in rows]
    return aligned([[key.replace("_", " ") for key in keys], *cells], numeric)


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Cells in columns, those numbered in `right` to the right."""
    columns = []
    for i, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(one_line, column))
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if i in right else cell.ljust(width) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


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
