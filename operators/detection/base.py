"""What the detection operators share: their base classes, a shape check, and rows that are grouped by image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import Caffe2Operator, ExtensionOperator
from blobflow.proto.errors import DataError, ShapeError
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Dim, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, offsets_of

ROTATED = "A box is (center x, center y, width, height, degrees counterclockwise)."  # as an argument's doc


class DetectionOperator(ExtensionOperator):
    """A host operator that Caffe2 lacks."""

    host_only = allocates = True


class DetectronOperator(Caffe2Operator):
    """A host operator of Caffe2's that selects or moves boxes, which passes no gradient."""

    host_only = allocates = True
    gradient = stops


def check_shape(name: str, spec: Spec, *wanted: Dim) -> None:
    """Raises ShapeError unless the spec may have this shape, where None stands for any size."""
    if shapes_conflict(spec.shape, wanted):
        raise ShapeError(f"{name} has shape {show(spec.shape)}, but needs {show(wanted)}")


def bad_counts(counts: Array, rows: int) -> DataError:
    return DataError(f"the images' counts of boxes are {counts.tolist()!s:.80}, but must add up to the {rows} rows")


def parts_of(counts: Array, rows: int) -> list[slice]:
    """Returns each image's rows."""
    if not ((counts >= 0) & (counts <= rows) & (counts % 1 == 0)).all() or counts.sum() != rows:
        raise bad_counts(counts, rows)
    offsets = offsets_of(counts.astype(np.int64)).tolist()
    return list(map(slice, offsets, offsets[1:]))


def counts_of(parts: Sequence[Array]) -> Array:
    return np.array(list(map(len, parts)), np.int32)


def joined(parts: Sequence[Array], row: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Concatenates the images' rows, of which there may be none."""
    return np.concatenate([np.empty((0, *row), dtype), *parts], dtype=dtype)
