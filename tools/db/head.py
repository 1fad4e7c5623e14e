"""`blobflow db head`."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, counted
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.formats.parsing.base import Fields
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.values import Array
from blobflow.streaming.nets.preprocessing import LABEL_NAMES
from blobflow.tools.db.opening import FieldOverrides, OpenedDataSet, header_of, locate
from blobflow.tools.output.tables import aligned, show_json
from blobflow.tools.output.terminal import note, one_line, say, scaled

_SHOWN_VALUES, _SHOWN_CHARACTERS, _SHOWN_BYTES = 8, 80, 20


def show_head(
    path: str, count: int, first: int, db_type: str, names: Sequence[str], raw_fields: Fields, as_json: bool
) -> bool:
    """Returns whether every record could be read."""
    opened = OpenedDataSet(locate(path, db_type, names), FieldOverrides(raw_fields=raw_fields), first + count)
    store, rows = opened.store, list[dict[str, Any]]()
    if first >= len(store):
        note(f"{opened.location.name} has {counted(len(store), 'record')}")
    for i in range(first, min(first + count, len(store))):
        try:
            rows.append({"record": i, "source": store.source(i), "fields": opened.record(i)})
        except DataError as error:
            rows.append({"record": i, "source": store.source(i), "error": error.message})
    good = [row for row in rows if "fields" in row]
    if names and good:
        if not all(any(name in row["fields"] for row in good) for name in names):
            names = [field.name for field in opened.fields]  # which raises for one that the first records lack too
        for row in good:
            row["fields"] = {name: row["fields"][name] for name in names if name in row["fields"]}
    if as_json:
        for row in good:
            row["fields"] = {name: _in_full(array) for name, array in row["fields"].items()}
        show_json(rows)
    else:
        for row in rows:
            say("\n  ".join([one_line(row["source"]), *_lines(row, opened.classes)]))
    return len(good) == len(rows)


def _lines(row: dict[str, Any], classes: Sequence[str]) -> list[str]:
    if "error" in row:
        return [one_line(f"bad record: {row['error']}")]
    cells = []
    for name, array in row["fields"].items():
        text = _summary(array)
        is_label = name.lower() in LABEL_NAMES and array.dtype.kind in "iu" and array.size == 1
        if is_label and 0 <= array.item() < len(classes):
            text += f" ({classes[array.item()]})"
        cells.append([name, f"{dtype_name(array.dtype)} {show(array.shape)}", text])
    return aligned(cells)


def _summary(array: Array) -> str:
    shown = [_string(item) if array.dtype == STRING else str(item) for item in array.flat[:_SHOWN_VALUES]]
    if not array.ndim:
        return shown[0]
    if array.size <= _SHOWN_VALUES:
        return f"[{', '.join(shown)}]"
    extent = "" if array.dtype == STRING else f"  from {array.min()!s} to {array.max()!s}"
    return f"[{', '.join(shown)}, ...]{extent}"


def _string(data: bytes) -> str:
    if header := header_of(data):
        return f"{header.format} of {header.size[1]} x {header.size[0]} pixels, {scaled(len(data), 'B')}"
    try:
        text = data.decode()
    except UnicodeDecodeError:
        shown, whole = repr(data[:_SHOWN_BYTES]), len(data) <= _SHOWN_BYTES
    else:
        shown, whole = repr(text[:_SHOWN_CHARACTERS]), len(text) <= _SHOWN_CHARACTERS
    return shown if whole else f"{shown}... {scaled(len(data), 'B')}"


def _in_full(array: Array) -> Any:
    return np.frompyfunc(_text_or_base64, 1, 1)(array) if array.dtype == STRING else array


def _text_or_base64(data: bytes) -> Any:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}
