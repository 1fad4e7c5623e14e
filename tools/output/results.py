"""Opens the output file of `blobflow run -o`: an .npz, .csv or .jsonl."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from blobflow.proto.files import check_writable, write_whole
from blobflow.runtime.ir.values import Checked
from blobflow.tools.output.lines import Csv, json_lines
from blobflow.tools.output.npz import Npz
from blobflow.tools.output.spools import Spools

SUFFIXES = (".csv", ".jsonl", ".npz")


class Lines:
    """Writes a .csv or .jsonl. It has the interface of Npz, but accepts only rows."""

    def __init__(self, output: Path, spools: Spools) -> None:
        self.output, self.suffix, self._spools = output, output.suffix.lower(), spools
        self._csv, self._rows = Csv(), 0

    @property
    def begun(self) -> bool:
        return bool(self._spools.sizes)

    def add_rows(self, columns: Mapping[str, Checked]) -> None:
        self._spools.append("text", self._csv.lines(columns) if self.suffix == ".csv" else json_lines(columns))
        self._rows += len(next(iter(columns.values())))

    def mark(self) -> Any:
        return [self._spools.mark(), self._csv.shapes, self._rows]

    def resume_from(self, mark: Any) -> None:
        sizes, self._csv.shapes, self._rows = mark
        self._spools.resume_from(sizes)

    def save(self) -> list[dict[str, Any]]:
        with write_whole(self.output) as file:
            file.writelines(self._spools.chunks("text"))
        return [{"name": str(self.output), "rows": self._rows}]


Results: TypeAlias = Npz | Lines


@contextlib.contextmanager
def open_results(output: Path, lasting: Path | None = None) -> Iterator[Results]:
    """Opens a writer for `output`, failing at once if the path is not writable. The file appears only at `save`."""
    check_writable(output)
    with Spools(output, lasting) as spools:
        yield Npz(output, spools) if output.suffix.lower() == ".npz" else Lines(output, spools)
