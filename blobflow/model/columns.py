"""Between a model and a table's batch, which has one row for each record in every column."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from blobflow.proto.errors import NetError, ShapeError, did_you_mean
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import LoDTensor, Ragged, TensorList, offsets_of


def input_columns(inputs: Mapping[str, Spec], batch: Any, given: Mapping[str, str]) -> dict[str, str]:
    """The column for each feed: the given one, or its namesake. A sole input also takes "image", or a sole column."""
    if not isinstance(batch, Mapping):
        raise NetError(f"a model takes a dict of columns, not a {type(batch).__name__}", 'use batch_format="numpy"')
    chosen = {name: name for name in inputs} | dict(given)
    if len(inputs) == 1 and not inputs.keys() & {*given, *batch}:
        data = ["image"] if "image" in batch else [name for name in batch if not name.startswith("_")]
        if len(data) == 1:
            chosen |= dict.fromkeys(inputs, data[0])
    for name, column in chosen.items():
        if column not in batch:
            how = f'name one of {", ".join(batch)} with columns={{"{name}": ...}}, which in Ray goes in fn_kwargs'
            raise NetError(
                f'the batch has no column "{column}" for the input "{name}"', did_you_mean(column, batch, how)
            )
    return chosen


def as_feed(name: str, column: Any, spec: Spec | None) -> Any:
    """Rows of different sizes come as an array of arrays, and so may rows that happen to have one size."""
    levels = spec.lod_level if spec else 0
    nested = isinstance(column, np.ndarray) and column.dtype == object and len(column) > 0
    if levels and isinstance(column, TensorList):
        return column.as_lod(levels)
    if isinstance(column, Ragged) or not (levels or nested and isinstance(column.flat[0], np.ndarray)):
        return column
    lod = []
    try:
        for _ in range(levels):
            lod.append(offsets_of([len(row) for row in column]))
            column = np.concatenate(list(column))
        column = _stacked(column)
    except (TypeError, ValueError) as error:
        wanted = "sequences of like rows" if levels else "rows of one shape"
        raise ShapeError(f'the input "{name}" takes {wanted}, which its column does not hold: {error}') from None
    return LoDTensor(column, lod) if lod else column


def _stacked(rows: Any) -> Any:
    if rows.dtype == object and rows.size and isinstance(rows.flat[0], np.ndarray):
        return np.stack([_stacked(row) for row in rows])
    return rows


def with_results(batch: Mapping[str, Any], fed: Collection[str], results: Mapping[str, Any]) -> dict[str, Any]:
    """The other columns stay, and so tie each result to its record."""
    kept, records = {name: batch[name] for name in batch if name not in fed}, len(next(iter(batch.values()), ()))
    for name in kept.keys() & results.keys():
        raise NetError(f'the output "{name}" would replace the column of that name', "rename or drop the column")
    return kept | {name: _as_column(name, result, records) for name, result in results.items()}


def _as_column(name: str, result: Any, records: int) -> Any:
    """A result with sequences gives each record its own rows."""
    if isinstance(result, Ragged) and len(result) == records:
        samples = (_as_column(name, s, len(s)) if isinstance(s, Ragged) else s for s in result)
        return np.fromiter(samples, object, records)
    shape = getattr(result, "shape", ())
    if shape[:1] != (records,):
        raise ShapeError(
            f'the output "{name}" has shape {shape}, and so no row for each of the {records} records',
            "pick the others with fetch=",
        )
    return result
