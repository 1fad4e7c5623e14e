"""Formats batches as lines of CSV or JSON, a whole column at a time, so that little Python runs for each cell."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.values import Array, Checked, Ragged

MOST_COLUMNS = 16_384  # the limit of common spreadsheets

# Characters that need quoting. In some locales a spreadsheet also splits cells at semicolons or tabs.
_QUOTED = ',;\t"\r\n'
# Text that a spreadsheet would run as a formula, and that is escaped with an apostrophe. Leading apostrophes match too,
# so that removing one always restores the text. A signed number is not a formula.
_FORMULA = re.compile(r"(?![+-][0-9]+(?:\.[0-9]+)?\Z)'*(?:\s*[=+\-@]|[\t\r])")
_MAY_BE_FORMULA = re.compile(r"\0['\s=+\-@]")


class Csv:
    """Formats batches as CSV with a header. Each element of a sample gets a column, and a ragged sample is JSON."""

    def __init__(self) -> None:
        self.shapes: dict[str, Sequence[int]] = {}  # each column's sample shape, set when the header is written

    def lines(self, columns: Mapping[str, Checked]) -> bytes:
        shapes = {name: () if isinstance(value, Ragged) else value.shape[1:] for name, value in columns.items()}
        header = b"" if self.shapes else b",".join(_csv_texts(headings(shapes))) + b"\n"
        self.shapes = self.shapes or dict(shapes)
        for name, shape in shapes.items():
            if shape != tuple(self.shapes[name]):
                raise DataError(
                    f'the rows of "{name}" had the shape {self.shapes[name]}, and now have {shape}, so they do not '
                    "fit the columns of a CSV",
                    "write .jsonl or .npz",
                )
        cells = [part for value in columns.values() for part in _csv_cells(value)]
        if len(cells) == 1:  # quote a lone empty cell, since CSV readers skip empty lines
            cells = [[cell or b'""' for cell in cells[0]]]
        return header + b"\n".join([*map(b",".join, zip(*cells, strict=True)), b""])


def headings(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Returns the CSV header: a name for each element of a row."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    if sum(sizes.values()) > MOST_COLUMNS:
        widest = max(sizes, key=sizes.__getitem__)
        raise DataError(
            f'"{widest}" has {sizes[widest]:,} values in each row, and a table has at most {MOST_COLUMNS:,} columns',
            "write .npz or .jsonl with -o, or pick other blobs with --fetch",
        )
    names = [name if size == 1 else f"{name}_{i}" for name, size in sizes.items() for i in range(size)]
    for name in (name for name, count in Counter(names).items() if count > 1):  # a CSV reader would keep only one
        raise DataError(f'two columns of the CSV would be named "{name}"', "write .jsonl or .npz")
    return names


def json_lines(columns: Mapping[str, Checked]) -> bytes:
    """Formats a batch as a JSON object for each row. JSON has no NaN or infinity, so those become null."""
    count = len(next(iter(columns.values())))
    if not count:
        return b""
    members, cells = [], np.empty((count, len(columns)), object)
    for i, (name, value) in enumerate(columns.items()):
        before, cells[:, i], after = _json_cells(value)
        members.append(orjson.dumps(valid_text(name)).replace(b"%", b"%%") + b":" + before + b"%b" + after)
    return (b"{" + b",".join(members) + b"}\n") * count % tuple(cells.reshape(-1).tolist())


def valid_text(text: str | bytes) -> str:
    """Returns valid UTF-8 text. Invalid bytes are escaped, since a single one would make a whole file unreadable."""
    raw = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def plain(value: Checked) -> Any:
    """Converts a sample to types that orjson can serialize."""
    if isinstance(value, Ragged):
        return list(map(plain, value))
    if isinstance(value, str | bytes):
        return valid_text(value)
    if value.dtype == STRING:
        return list(map(plain, value)) if value.ndim else plain(value.item())
    return np.ascontiguousarray(value) if value.ndim else value[()]


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _csv_cells(value: Checked) -> Iterable[list[bytes]]:
    """Formats a column as lists with an item for each row. An item may hold several comma-separated cells."""
    if isinstance(value, Ragged):
        return [[b'"%b"' % _dumps(plain(sample)).replace(b'"', b'""') for sample in value]]
    matrix = value.reshape(len(value), math.prod(value.shape[1:]))
    if not matrix.shape[1]:
        return []
    if value.dtype == STRING:
        return map(_csv_texts, matrix.T.tolist())
    cells = _numbers(matrix)
    if matrix.dtype.kind == "f" and not (finite := np.isfinite(matrix)).all():
        for row in np.flatnonzero(~finite.all(axis=1)):
            words = (repr(number).encode() for number in matrix[row][~finite[row]].tolist())
            cells[row] = cells[row].replace(b"null", b"%b") % tuple(words)
    return [cells]


def _numbers(array: Array) -> list[bytes]:
    """Formats each row of a vector or matrix as comma-separated numbers."""
    if not len(array):
        return []
    if array.size == len(array):
        return _dumps(np.ascontiguousarray(array.reshape(-1)))[1:-1].split(b",")
    return _dumps(np.ascontiguousarray(array))[2:-2].split(b"],[")


def _csv_texts(texts: list[Any]) -> list[bytes]:
    if texts and isinstance(texts[0], str):
        joined = "\0".join(["", *texts])
        harmless = not any(character in joined for character in _QUOTED) and not _MAY_BE_FORMULA.search(joined)
        if harmless and joined.count("\0") == len(texts):
            return valid_text(joined).encode().split(b"\0")[1:]
    return list(map(_csv_text, texts))


@functools.lru_cache(maxsize=1 << 12)  # the same class names recur in every batch
def _csv_text(given: str | bytes) -> bytes:
    text = valid_text(given).replace("\0", "\\x00")
    if _FORMULA.match(text):
        text = f"'{text}"
    if any(character in text for character in _QUOTED):
        text = '"{}"'.format(text.replace('"', '""'))
    return text.encode()


def _json_cells(value: Checked) -> tuple[bytes, list[bytes], bytes]:
    """Formats a column as JSON. Returns a prefix for every cell, a cell for each row, and a suffix for every cell."""
    if not isinstance(value, Ragged):
        shape = value.shape
        while len(shape) > 2 and shape[-1] == 1:  # as in the (N, C, 1, 1) of a net that ends in pooling
            shape = shape[:-1]
        value = value.reshape(shape)
        if value.dtype == STRING and value.ndim <= 2 and value.size:
            with contextlib.suppress(orjson.JSONEncodeError):  # bytes, or a name that is not UTF-8
                # No string holds a bare line break, so the indenting marks where each row starts.
                text = orjson.dumps(value.tolist(), option=orjson.OPT_INDENT_2)[4:-2]
                text = text.replace(b"\n    ", b"").replace(b"\n  ]", b"]") if value.ndim == 2 else text
                return b"", text.split(b",\n  "), b""
        elif value.dtype != STRING and value.ndim <= 2:
            return b"[" * (value.ndim - 1), _numbers(value), b"]" * (value.ndim - 1)
    return b"", [_dumps(plain(sample)) for sample in value], b""
