"""Rows on standard output: a table on a terminal, and otherwise CSV or lines of JSON."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Checked, Ragged
from blobflow.tools.output.lines import Csv, json_lines, valid_text
from blobflow.tools.output.tables import aligned, fits, table_lines
from blobflow.tools.output.terminal import note, one_line, say, wrapped

_SHOWN_ROWS = 1000  # more rows would only scroll out of sight
_RANKED = re.compile(r"(.*)score_(\d+)")


class PrintedResults:
    def __init__(self, as_json: bool) -> None:
        self.suffix = ".jsonl" if as_json else ".csv"
        self._lines = json_lines if as_json else Csv().lines
        self._as_table = sys.stdout.isatty() and not as_json
        self._rows: list[dict[str, Any]] = []
        self._count = 0

    def add_rows(self, columns: Mapping[str, Checked]) -> None:
        count = len(columns["source"])
        if self._as_table:
            for i in range(min(count, _SHOWN_ROWS - len(self._rows))):
                self._rows.append({name: _cell(value[i]) for name, value in columns.items()})
        else:
            sys.stdout.buffer.write(self._lines(columns))
            sys.stdout.buffer.flush()
        self._count += count

    def finish(self) -> None:
        if self._rows:
            floats = {name: "{:.4g}".format for name, cell in self._rows[0].items() if type(cell) is float}
            lines = table_lines(self._rows, **floats)
            is_narrow = fits(lines) and not any("\n" in line for line in lines)
            say("\n".join(lines if is_narrow else map(_paragraph, self._rows)))
            if self._count > len(self._rows):
                note(f"and {self._count - len(self._rows):,} more rows, which -o or a pipe would get")


def _paragraph(row: Mapping[str, Any]) -> str:
    """Formats a row that is too wide for the terminal: its source, then a line for each column and each rank."""
    rest = {name: f"{cell:.4g}" if type(cell) is float else str(cell) for name, cell in row.items()}
    ranks = []
    for prefix, rank in (match.groups() for match in map(_RANKED.fullmatch, row) if match):
        if f"{prefix}class_{rank}" in rest:
            score, number, name = (rest.pop(f"{prefix}{part}_{rank}", "") for part in ("score", "class", "name"))
            ranks.append(("", f"{prefix}{rank}.", score.ljust(9), number, name))
    source = one_line(rest.pop("source"))
    others = [wrapped(one_line(f"{name}: {cell}"), "  ", 4) for name, cell in rest.items()]
    return "\n".join([source, *others, *aligned(ranks, right=[1, 3])])


def _cell(sample: Any) -> Any:
    if isinstance(sample, str | bytes):
        return valid_text(sample)
    if isinstance(sample, Ragged):
        return f"{len(sample)} sequences"
    if sample.size == 1:
        return valid_text(sample.item()) if sample.dtype == object else sample.item()
    return np.array2string(sample.reshape(-1), 1000, precision=4, threshold=8, edgeitems=2, separator=", ")
