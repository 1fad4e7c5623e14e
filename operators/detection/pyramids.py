"""Feature pyramids (FPN, arXiv:1612.03144): merging the levels' proposals, and dealing them out to levels by size."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.common.arrays import check_range
from blobflow.operators.detection.base import DetectionOperator, DetectronOperator, check_shape, parts_of
from blobflow.operators.detection.boxes import check_rois
from blobflow.operators.detection.geometry import sizes_of, unpacked
from blobflow.operators.detection.suppression.algorithms import best_first
from blobflow.proto.errors import DataError, NetError, ShapeError
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INDICES, INT32, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_LEVELS = Port("levels", FLOAT32, variadic=True)
_MOST_LEVELS = 1 << 10


def _check_scores(rois: Spec, scores: Spec) -> None:
    if conflict(rois.shape[0], product(scores.shape)):
        raise ShapeError(f"there are {rois.shape[0]} RoIs, but {product(scores.shape)} scores")


def _levels_of(areas: Array, scale: float, level: int, lowest: int, highest: int) -> Array:
    """Each box's level, counted from the lowest. A box whose area is the square of `scale` belongs to `level`."""
    exact = np.log2(np.sqrt(areas) / scale + 1e-6) + level
    levels: Array = np.fmin(np.fmax(np.floor(exact), lowest), highest) - lowest
    return levels.astype(np.int64)


def _dealt_out(rois: Array, levels: Array, count: int) -> tuple[list[Array], Array]:
    """Returns each level's RoIs, and where each RoI lies once they are concatenated."""
    places = np.empty(len(rois), np.int32)
    places[levels.argsort(kind="stable")] = np.arange(len(rois))
    return [rois[levels == level] for level in range(count)], places


def _images(counts: Array, rows: int) -> Array:
    """Each row's image, where the last axis of `counts` runs over the images."""
    parts_of(counts.reshape(-1), rows)
    return np.broadcast_to(np.arange(counts.shape[-1]), counts.shape).repeat(counts.reshape(-1))


@register
class CollectRegions(DetectionOperator):
    """The best RoIs of a whole batch, by image and then by score. The inputs are the levels' rows, concatenated.

    `counts` is (levels, images).
    """

    inputs = (Port("rois", FLOAT32, rank=2), Port("scores", FLOAT32), Port("counts", INDICES, rank=2))
    outputs = (Port("best", FLOAT32), Port("best_counts", INT32, optional=True))
    limit: int = arg(ge=0, doc="The most RoIs to keep.")

    def infer(self, rois: Spec, scores: Spec, counts: Spec) -> tuple[Spec, Spec]:
        _check_scores(rois, scores)
        return Spec((None, rois.shape[1])), Spec(counts.shape[1:])

    def run(self, rois: Array, scores: Array, counts: Array) -> tuple[Array, Array]:
        best = best_first(scores.reshape(-1), self.limit)
        images = _images(counts, len(rois))[best]
        return rois[best[images.argsort(kind="stable")]], np.bincount(images, minlength=counts.shape[1]).astype(
            np.int32
        )


@register
class DistributeRegions(DetectionOperator):
    """Deals boxes out to one level for each of the last outputs, by their size.

    `places` gives each box's row among the levels' concatenated rows, and `level_counts` is (levels, images).
    """

    inputs = (Port("rois", FLOAT32, rank=2), Port("counts", INDICES, rank=1))
    outputs = (Port("places", INT32), Port("level_counts", INT32), _LEVELS)
    min_level: int = arg(default=2, ge=-_MOST_LEVELS, le=_MOST_LEVELS, doc="The first level.")
    canonical_level: int = arg(default=4, doc="The level of a box of the canonical scale. Twice that is one higher.")
    canonical_scale: int = arg(default=224, ge=1, doc="The square root of that box's area.")
    plus_one: bool = arg(default=False, doc="A box's width is x2 - x1 + 1.")

    @property
    def levels(self) -> int:
        return len(self.site.outputs) - 2

    def infer(self, rois: Spec, counts: Spec) -> tuple[Spec, ...]:
        check_shape("rois", rois, None, 4)
        return Spec((rois.shape[0], 1)), Spec((self.levels, counts.shape[0])), *[Spec((None, 4))] * self.levels

    def levels_of(self, rois: Array) -> Array:
        box, highest = unpacked(rois), self.min_level + self.levels - 1
        areas = np.where((box[2] < box[0]) | (box[3] < box[1]), 0, np.multiply(*sizes_of(box, self.plus_one)))
        return _levels_of(areas, self.canonical_scale, self.canonical_level, self.min_level, highest)

    def run(self, rois: Array, counts: Array) -> tuple[Array, ...]:
        levels = self.levels_of(rois)
        parts, places = _dealt_out(rois, levels, self.levels)
        found = np.bincount(levels * len(counts) + _images(counts, len(rois)), minlength=self.levels * len(counts))
        return places[:, None], found.reshape(self.levels, len(counts)).astype(np.int32), *parts


class _Collecting(DetectronOperator):
    inputs: ClassVar[tuple[Port, ...]] = (Port("rois_and_scores", FLOAT32, rank=1, or_more=True, variadic=True),)
    rpn_min_level: int = arg(default=2, doc="The level of the first input.")
    rpn_max_level: int = arg(default=6, doc="The level of the last input.")
    rpn_post_nms_topN: int = arg(default=2000, doc="The most RoIs to keep, if positive.")

    def check(self) -> None:
        super().check()
        if self.site.inputs and len(self.site.inputs) != (wanted := 2 * (self.rpn_max_level - self.rpn_min_level + 1)):
            raise NetError(f"it has {len(self.site.inputs)} inputs, but its levels' RoIs and scores are {wanted}")

    def collected_spec(self, inputs: Sequence[Spec]) -> Spec:
        for rois, scores in zip(inputs, inputs[len(inputs) // 2 :], strict=False):
            check_shape("rois", rois, None, 5)
            _check_scores(rois, scores)
        return Spec((None, 5))

    def collected(self, inputs: Sequence[Array]) -> Array:
        half, limit = len(inputs) // 2, self.rpn_post_nms_topN
        best = best_first(np.concatenate(inputs[half:], axis=None), limit if limit > 0 else None)
        return np.concatenate(inputs[:half]).take(best, axis=0)


class _Distributing(DetectronOperator):
    outputs: ClassVar[tuple[Port, ...]] = (_LEVELS, Port("places", INT32))
    roi_min_level: int = arg(default=2, ge=-_MOST_LEVELS, le=_MOST_LEVELS, doc="The first level to deal to.")
    roi_max_level: int = arg(default=5, ge=-_MOST_LEVELS, le=_MOST_LEVELS, doc="The last one.")
    roi_canonical_level: int = arg(
        default=4, doc="The level of a box of the canonical scale. Twice that is one higher."
    )
    roi_canonical_scale: int = arg(default=224, ge=1, doc="The square root of that box's area.")
    legacy_plus_one: bool = arg(default=True, doc="A box's width is x2 - x1 + 1.")

    @property
    def levels(self) -> int:
        return self.roi_max_level - self.roi_min_level + 1

    def check(self) -> None:
        super().check()
        if self.site.outputs and len(self.site.outputs) != (wanted := self.levels + len(self.outputs) - 1):
            raise NetError(f"it has {len(self.site.outputs)} outputs, but its levels need {wanted}")

    def distributed_specs(self, rois: Spec) -> tuple[Spec, ...]:
        return *[Spec((None, 5))] * self.levels, Spec(rois.shape[:1])

    def areas_of(self, rois: Array) -> Any:
        return np.multiply(*sizes_of(unpacked(rois[:, 1:]), self.legacy_plus_one))

    def levels_of(self, rois: Array) -> Array:
        canonical = self.roi_canonical_scale, self.roi_canonical_level
        return _levels_of(self.areas_of(rois), *canonical, self.roi_min_level, self.roi_max_level)

    def distributed(self, rois: Array) -> tuple[Array, ...]:
        if not (is_valid := self.areas_of(rois) >= 0).all():
            raise DataError(f"RoI {is_valid.argmin()} has a negative area")
        parts, places = _dealt_out(rois, self.levels_of(rois), self.levels)
        return *parts, places


@register
class CollectRpnProposals(_Collecting):
    """The best RoIs of all levels and images, in order of score. It takes each level's RoIs, and then their scores."""

    outputs = (Port("rois", FLOAT32),)

    def infer(self, *inputs: Spec) -> Spec:
        return self.collected_spec(inputs)

    def run(self, *inputs: Array) -> Array:
        return self.collected(inputs)


@register
class DistributeFpnProposals(_Distributing):
    """Deals RoIs out to levels by their size. `places` gives each one's row among the levels' concatenated rows."""

    inputs = (Port("rois", FLOAT32, rank=2),)

    def infer(self, rois: Spec) -> tuple[Spec, ...]:
        check_rois(rois)
        return self.distributed_specs(rois)

    def run(self, rois: Array) -> tuple[Array, ...]:
        return self.distributed(np.pad(rois, ((0, 0), (5 - rois.shape[1], 0))))


@register
class CollectAndDistributeFpnRpnProposals(_Collecting, _Distributing):
    """CollectRpnProposals, and DistributeFpnProposals on its result."""

    outputs = (Port("rois", FLOAT32), *_Distributing.outputs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        rois = self.collected_spec(inputs)
        return rois, *self.distributed_specs(rois)

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        rois = self.collected(inputs)
        return rois, *self.distributed(rois)


@register
class BatchPermutation(Caffe2Operator):
    """Row i of Y is row `indices[i]` of X."""

    inputs = (Port("X", FLOATS, rank=1, or_more=True), Port("indices", INDICES, rank=1))
    outputs = (Port("Y", like="X"),)
    allocates = True
    cost = free
    gradient = refuses("it is implemented for inference only; Gather does the same, and has a gradient")

    def infer(self, x: Spec, indices: Spec) -> Spec:
        check_shape("indices", indices, x.shape[0])
        return Spec(x.shape, layout=x.layout)

    def run(self, x: Array, indices: Array) -> Array:
        check_range(indices, 0, x.shape[0], "index")
        return x.take(indices, axis=0)
