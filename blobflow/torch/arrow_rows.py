"""Reads the rows of a Hugging Face Dataset from Arrow's buffers. Its own `__getitems__` builds a table for each row."""

import sys
from typing import Any, Self

import numpy as np
import torch

from blobflow.runtime.ir.values import Array, offsets_of


class _Column:
    """A column of numbers, or of lists of numbers, as NumPy views of its chunks."""

    def __init__(self, chunks: list[tuple[Array, Array | None]], lengths: list[int]) -> None:
        self._chunks, self._starts = chunks, offsets_of(lengths)

    @classmethod
    def of(cls, column: Any) -> Self | None:
        """Returns None for a column of any other type, or with nulls."""
        types, chunks = sys.modules["pyarrow"].types, []
        for chunk in column.chunks:
            values, offsets = chunk, None
            if types.is_list(chunk.type) or types.is_large_list(chunk.type):
                values, offsets = chunk.values, chunk.offsets.to_numpy()
            elif types.is_fixed_size_list(chunk.type):
                values, offsets = chunk.flatten(), np.arange(len(chunk) + 1) * chunk.type.list_size
            is_number = types.is_signed_integer(values.type) or types.is_floating(values.type)
            if not is_number or chunk.null_count or values.null_count:
                return None
            chunks.append((values.to_numpy(), offsets))
        return cls(chunks, list(map(len, column.chunks)))

    def rows(self, ids: Array) -> list[Any]:
        numbers = self._starts.searchsorted(ids, "right") - 1
        places = zip(
            map(self._chunks.__getitem__, numbers.tolist()), (ids - self._starts[numbers]).tolist(), strict=True
        )
        return [values[i] if ends is None else values[ends[i] : ends[i + 1]] for (values, ends), i in places]


class ArrowRows:
    """Gives what the data set's `__getitems__` would, for numeric columns in its plain or "torch" format."""

    def __init__(self, dataset: Any, columns: dict[str, _Column]) -> None:
        self._columns, self._as_tensors = columns, dataset.format["type"] == "torch"
        mapping = dataset._indices  # which `shuffle`, `select` and `filter` leave
        self._ids = np.arange(len(dataset)) if mapping is None else mapping.column(0).to_numpy().astype(np.int64)

    @classmethod
    def of(cls, dataset: Any) -> Self | None:
        """Returns None for any other data set."""
        if type(dataset) is not getattr(sys.modules.get("datasets"), "Dataset", None):
            return None
        format = dataset.format
        if format["type"] not in (None, "torch") or format["format_kwargs"] or format["output_all_columns"]:
            return None
        columns = {}
        for name in filter(format["columns"].__contains__, dataset.column_names):
            if (column := _Column.of(dataset.data.column(name))) is None:
                return None
            columns[name] = column
        return cls(dataset, columns) if columns else None

    def samples(self, keys: Any) -> list[dict[str, Any]]:
        convert = _as_tensor if self._as_tensors else lambda row: row.tolist()
        ids = self._ids[np.asarray(keys, np.int64)]
        columns = [map(convert, column.rows(ids)) for column in self._columns.values()]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def stacked(self, keys: Any) -> dict[str, torch.Tensor] | None:
        """Returns the batch that PyTorch's `default_collate` would make, or None if this is not a plain stacking."""
        if not self._as_tensors:
            return None
        ids = self._ids[np.asarray(keys, np.int64)]
        try:
            return {name: _as_tensor(np.array(column.rows(ids))) for name, column in self._columns.items()}
        except ValueError:  # the rows differ in length
            return None


def _as_tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32 if values.dtype.kind == "f" else np.int64))
