"""What `blobflow run` prints or saves when the runs are over."""

from collections.abc import Mapping

import numpy as np

from blobflow.proto.errors import counted
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.ir.values import Ragged, Value
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.tools.output.lines import plain
from blobflow.tools.output.results import Lines, Results
from blobflow.tools.output.tables import show_json
from blobflow.tools.output.terminal import say
from blobflow.tools.run.loop import as_rows

_SHOWN_VALUES = 32  # a larger blob's values are printed only if `--fetch` names it


def save(results: Results, last: Mapping[str, Value], as_json: bool) -> None:
    """Saves the output file. A blob whose batches were not joined is saved with its value in `last`, the last run."""
    if not isinstance(results, Lines):
        for name, value in last.items():
            if name not in results:
                results.add(name, value, "whole")
    elif last and not results.begun:
        results.add_rows(as_rows(last, False))
    saved = results.save()
    if as_json:
        show_json(saved)
        return
    for part in saved:
        held = counted(part["rows"], "row") if "rows" in part else f"{part['dtype']} {part['shape']}"
        say(f"{part['name']}  {held}")


def show(values: Mapping[str, Value], asked: bool, as_json: bool) -> None:
    rows = []
    for name, value in values.items():
        held = host_copy(value)
        spec, shown = spec_of(held), held.data if isinstance(held, Ragged) else held
        wanted = isinstance(shown, bytes) or asked or shown.size <= _SHOWN_VALUES
        if as_json:
            dtype = "bytes" if spec.dtype is None else dtype_name(spec.dtype)
            rows.append({"name": name, "dtype": dtype, "shape": spec.shape, "value": plain(held) if wanted else None})
        elif isinstance(shown, bytes):
            say(f"{name}  {spec}  {shown[:200]!r}")
        elif wanted:
            text = np.array2string(shown, threshold=200, edgeitems=2, separator=", ")
            say(f"{name}  {spec}" + (f"\n{text}" if "\n" in text else f"  {text}"))
        else:
            say(f"{name}  {spec}")
    if as_json:
        show_json(rows)
