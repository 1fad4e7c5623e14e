"""A batch as an Arrow table, which is what Ray Data passes around. Numbers are not copied."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowVariableShapedTensorType

from blobflow.proto.errors import ShapeError
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.values import Array, LoDTensor, Ragged, TensorList, Value


def block_of(batch: Mapping[str, Value]) -> Any:
    rows = {name: len(value) if isinstance(value, Ragged) or np.ndim(value) else None for name, value in batch.items()}
    if None in rows.values() or len(set(rows.values())) > 1:
        found = ", ".join(f'"{name}" has {count or "none"}' for name, count in rows.items())
        raise ShapeError(f"Ray needs a row for each record in every output, but {found}", "pick some with fields=")
    plain = {name: value for name, value in batch.items() if _is_plain(value)}
    converted = BlockAccessor.batch_to_arrow_block(plain)  # tensors get the type that Ray is set to use
    return pa.table({name: converted[name] if name in plain else _column(value) for name, value in batch.items()})


def _is_plain(value: Value) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype != STRING or value.ndim == 1)


def _column(value: Value) -> Any:
    """Ray would convert these row by row, and give a type that depends on whether the rows happen to differ."""
    if isinstance(value, LoDTensor) and len(value.lod) == 1:
        rows = np.diff(value.lod[0])[:, None]
        row_dims = np.tile(np.array(value.data.shape[1:], np.int64), (len(rows), 1))
        value = TensorList(value.data.reshape(-1), np.hstack([rows, row_dims]))
    if isinstance(value, LoDTensor):
        column = _lists(value.data)
        for offsets in reversed(value.lod):
            column = pa.LargeListArray.from_arrays(offsets, column)
        return column
    if not isinstance(value, TensorList):
        return _lists(value)
    rank, elements = value.shapes.shape[1], pa.LargeListArray.from_arrays(value.offsets, _lists(value.data))
    if rank == 1:
        return elements
    if value.dtype == STRING:
        return pa.array([sample.tolist() for sample in value])
    tensors = ArrowVariableShapedTensorType(elements.type.value_type, rank)
    parts = [elements, _lists(value.shapes)]
    return tensors.wrap_array(pa.StructArray.from_arrays(parts, ["data", "shape"]).cast(tensors.storage_type))


def _lists(array: Array) -> Any:
    """A level of lists for each dimension after the first."""
    column = pa.array(array.reshape(-1))
    for axis in reversed(range(1, array.ndim)):
        lists = int(np.prod(array.shape[:axis]))
        column = pa.LargeListArray.from_arrays(np.arange(lists + 1) * array.shape[axis], column)
    return column
