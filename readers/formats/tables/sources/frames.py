"""The tables that a program holds: Arrow's, pandas', Hugging Face's, and any other that exports Arrow's stream."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.numpy.arrays import Column
from blobflow.readers.formats.tables.sources.arrow import Batches, cause_of
from blobflow.readers.formats.tables.sources.arrow_types import arrow_array, stored_leaves
from blobflow.readers.io.byte_source import ByteSource
from blobflow.readers.stores.store import reading
from blobflow.runtime.ir.values import TensorList

# The dtypes that Hugging Face's "numpy" and "torch" formats give, by kind.
_FORMATTED = {"i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float32)}


def table_of(source: Any, names: Sequence[str], beside: ByteSource) -> Batches:
    """Returns the store of a table in memory. Of a DataFrame, only the columns of these fields are converted."""
    name = f"the {type(source).__name__}"
    if isinstance(source, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _of_hugging_face(source, name, names, beside)
    if isinstance(source, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        table = _of_pandas(source, name, names)
    else:
        try:
            table = source if isinstance(source, pa.Table) else pa.table(source)
        except (pa.ArrowException, TypeError) as error:
            raise DataError(f"cannot read {name} as a table: {cause_of(error)}") from None
    return Batches(name, table.schema, table.to_batches(), beside)


def _needed(columns: Sequence[str], names: Sequence[str]) -> list[bool]:
    """Which columns the fields come from. All are needed to suggest a name in the place of an unknown one."""
    holds = [[name == column or name.startswith(f"{column}.") for name in names] for column in columns]
    is_known = bool(names) and all(map(any, zip(*holds, strict=True)))
    return [any(row) or not is_known for row in holds]


def _of_pandas(frame: Any, name: str, names: Sequence[str]) -> Any:
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    titles = [".".join(filter(None, map(str, c))) if isinstance(c, tuple) else str(c) for c in frame.columns]
    numbers = np.flatnonzero(_needed(titles, names)).tolist()
    arrays = []
    for number in numbers:
        with reading(f'column "{titles[number]}" of {name}'):
            arrays.append(_of_series(frame.iloc[:, number]))
    return pa.Table.from_arrays(arrays, [titles[number] for number in numbers])


def _of_series(series: Any) -> Any:
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError, TypeError):  # Arrow takes no arrays of several axes, and no tensors
        values = Column.of("", series.tolist()).values
    flat = values.data if isinstance(values, TensorList) else np.ascontiguousarray(values).reshape(-1)
    array = pa.array(flat, pa.large_binary()) if flat.dtype == STRING else arrow_array(flat)
    if isinstance(values, TensorList):
        for offsets in reversed(values.as_lod(values.shapes.shape[1], ()).lod):
            array = pa.LargeListArray.from_arrays(arrow_array(offsets), array)
        return array
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _of_hugging_face(dataset: Any, name: str, names: Sequence[str], beside: ByteSource) -> Batches:
    """Its fields are as its own `__getitem__` gives them: of its format's dtypes, and dense where sizes agree."""
    format, table = dataset.format, dataset.data.table
    shown = [c for c in table.column_names if format["output_all_columns"] or c in format["columns"]]
    table = table.select([column for column, is_needed in zip(shown, _needed(shown, names), strict=True) if is_needed])
    store = Batches(name, table.schema, table.to_batches(), beside)
    store.known_by_type = True
    if dataset._indices is not None:  # which `shuffle`, `select` and `filter` leave
        store.row_map = dataset._indices.column(0).to_numpy().astype(np.int64)
    leaves = dict(store.leaves)
    for leaf in (leaves[stored.field.name] for stored in stored_leaves(pa.struct(table.schema))):
        field = leaf.field
        if format["type"] and leaf.path[0] in format["columns"] and field.dtype is not None and not leaf.unit:
            field = replace(field, dtype=_FORMATTED.get(field.dtype.kind, field.dtype))
        if field.varies and len(leaf.path) == 1:
            field = replace(field, dims=_common_dims(table.column(leaf.path[0]), field.dims))
        leaves[field.name] = replace(leaf, field=field)
    store.leaves = leaves
    return store


def _common_dims(column: Any, dims: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """Fills in the sizes that all lists of a column have."""
    import pyarrow.compute as pc

    found = []
    for dim in dims:
        if isinstance(column.type, pa.BaseExtensionType):
            column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
        least, most = pc.min_max(pc.list_value_length(column)).as_py().values()
        found.append(dim or (least if least and least == most else None))
        column = pc.list_flatten(column) if len(found) < len(dims) else None
    return tuple(found)
