"""Results as a table, or the same as JSON under `--json`. No cell is ever cut or wrapped."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from blobflow.proto.errors import printable
from blobflow.tools.output.terminal import say

Row = Mapping[str, Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def show_table(rows: Sequence[Row], as_json: bool, **formats: Callable[[Any], str]) -> None:
    """Prints rows that have the same keys: under those as headings, or as one JSON list of objects."""
    if as_json:
        show_json(rows)
    elif rows:
        say("\n".join(table_lines(rows, (), **formats)))


def show_json(value: Any) -> None:
    """One line of ASCII. Arrays become lists, NaN and infinities null, and other objects their `str`."""
    click.echo(json.dumps(_plain(value)))


def table_lines(rows: Sequence[Row], right: Collection[str] = (), /, **formats: Callable[[Any], str]) -> list[str]:
    """A heading and rows, with numbers and the columns in `right` to the right. `formats` writes a column's cells."""
    columns = []
    for key in rows[0]:
        values = [row[key] for row in rows]
        cells = [key.replace("_", " "), *map(formats.get(key, _cell), values)]
        cells = [printable(cell, keep="") for cell in cells]
        width = max(map(len, cells))
        numeric = key in right or any(type(value) in (int, float) for value in values)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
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
