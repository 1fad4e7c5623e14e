"""The labels, boxes and further outputs of ImageInput."""

from enum import IntEnum

import numpy as np

from blobflow.operators.images.views import refuse_rows
from blobflow.runtime.ir.values import Array, Checked, TensorList


class LabelType(IntEnum):
    SINGLE, SPARSE, DENSE, WEIGHTED_SPARSE, WEIGHTED_SINGLE, EMBEDDING = range(6)

    @property
    def is_single(self) -> bool:
        return self in (LabelType.SINGLE, LabelType.WEIGHTED_SINGLE)

    @property
    def is_weighted(self) -> bool:
        return self in (LabelType.WEIGHTED_SPARSE, LabelType.WEIGHTED_SINGLE)


def _flat(column: Checked) -> tuple[Array, Array]:
    """Returns a column's values as one flat array, and the number of values in each row."""
    if isinstance(column, TensorList):
        return column.data, np.diff(column.offsets)
    return column.reshape(-1), np.full(len(column), column[:1].size)


def rows_of(column: Checked, width: int, what: str) -> Array:
    values, counts = _flat(column)
    refuse_rows(counts != width, lambda row: f"{what} has {counts[row]} values, not {width}")
    return values.reshape(-1, width)


def boxes_of(column: Checked, default: tuple[int, int, int, int]) -> Array:
    """A row of top, left, height and width for each record. One that has no box gets the default."""
    values, counts = _flat(column)
    refuse_rows((counts != 0) & (counts != 4), lambda row: f"the box has {counts[row]} values, not 4")
    boxes = np.tile(default, (len(counts), 1))
    boxes[counts > 0] = values.reshape(-1, 4)
    return boxes


def labels_of(kind: LabelType, width: int, labels: Checked, weights: Checked = None) -> Array:
    if kind.is_single:
        return rows_of(labels, 1, "the label").reshape(-1)
    if kind in (LabelType.DENSE, LabelType.EMBEDDING):
        return rows_of(labels, width, "the label")
    indices, counts = _flat(labels)
    rows, values = np.arange(len(counts)).repeat(counts), np.ones_like(indices)
    outside = np.bincount(rows[~((indices >= 0) & (indices < width))], minlength=len(counts))
    refuse_rows(outside > 0, lambda row: f"a label is not from 0 to {width - 1}: they are {labels[row]}")
    if kind is LabelType.WEIGHTED_SPARSE:
        values, given = _flat(weights)
        refuse_rows(given != counts, lambda row: f"it has {counts[row]} labels, but {given[row]} weights")
    dense = np.zeros((len(counts), width), values.dtype)
    dense[rows, indices.astype(np.int64)] = values
    return dense
