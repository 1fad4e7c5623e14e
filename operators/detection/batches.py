"""Batches of boxes: which image each belongs to, as a LoD, as counts or as indices."""

from typing import Any

import numpy as np

from blobflow.operators.common.arrays import occurs
from blobflow.operators.detection.base import DetectionOperator, bad_counts, parts_of
from blobflow.operators.sparse.lengths import segment_ids
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, LoDTensor, offsets_of
from blobflow.runtime.op.base import INDICES, INT32, INT64, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_COUNTS = Port("counts", INDICES, rank=1)


@register
class LoDToCounts(DetectionOperator):
    """The number of rows in each sequence of X's last level."""

    inputs = (Port("X", ragged=True, anywhere=True),)
    outputs = (Port("counts", INT32),)
    cost = free

    def infer(self, x: Spec) -> Spec:
        if not x.lod_level:
            raise ShapeError("X has no LoD that says which image each row belongs to", "feed its offsets with lod=")
        return Spec((None,))

    def run(self, x: LoDTensor) -> Array:
        return np.diff(x.lod[-1]).astype(np.int32)


@register
class CountsToLoD(DetectionOperator):
    """X with a LoD of one level, whose sequences have these numbers of rows."""

    inputs = (Port("X", rank=1, or_more=True), _COUNTS)
    outputs = (Port("Y", like="X"),)
    allocates = False
    cost = free

    def infer(self, x: Spec, counts: Spec) -> Spec:
        return Spec(x.shape, lod_level=1)

    def run(self, x: Array, counts: Array) -> LoDTensor:
        parts_of(counts, len(x))
        return LoDTensor(x, [offsets_of(counts)])


@register
class CountsToImages(DetectionOperator):
    """The image of each row of X. Unlike in LengthsToSegmentIds, shapes alone give the size of the result."""

    inputs = (Port("X", rank=1, or_more=True, anywhere=True), _COUNTS)
    outputs = (Port("images", INT64),)
    cost = free

    def infer(self, x: Spec, counts: Spec) -> Spec:
        return Spec(x.shape[:1])

    def run(self, x: Array, counts: Array) -> Any:
        rows = x.shape[0]
        if occurs((counts < 0) | (counts > rows)) or occurs(counts.sum(keepdims=True) != rows):
            raise bad_counts(counts, rows)
        return segment_ids(self.site.device, counts, rows).astype(np.int64)
