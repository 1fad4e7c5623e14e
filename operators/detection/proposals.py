"""The operators that decode only the best of many anchors and then suppress overlaps: RPN's and RetinaNet's."""

from typing import Any

import numpy as np

from blobflow.operators.detection.base import (
    DetectionOperator,
    check_shape,
    counts_of,
    joined,
)
from blobflow.operators.detection.boxes import DetectronDecoding
from blobflow.operators.detection.geometry import (
    MAX_LOG_SCALE,
    Coordinates,
    clipped,
    decoded,
    original_size,
    packed,
    sizes_of,
    unpacked,
)
from blobflow.operators.detection.suppression.algorithms import Greedy, Overlap, best_first, by_class
from blobflow.operators.detection.suppression.nms import detection_rows
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.dims import Dim, conflict, product, show, total
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INT32, Port
from blobflow.runtime.op.registry import register

_HEAD = (Port("scores", FLOAT32, rank=4), Port("deltas", FLOAT32, rank=4), Port("im_info", FLOAT32, rank=2))


def _check_head(scores: Spec, deltas: Spec, im_info: Spec, columns: int, coordinates: Dim = 4) -> None:
    batch, anchors, *sizes = scores.shape
    check_shape("deltas", deltas, batch, product((anchors, coordinates)), *sizes)
    check_shape("im_info", im_info, batch, columns)


def _best_anchors(
    scores: Array, deltas: Array, limit: int | None, count: int = 4
) -> tuple[Array, tuple[Array, ...], Coordinates]:
    """For one image's best anchors, in order: their scores, their (anchor, row, column), and their `count` deltas."""
    best = best_first(scores.reshape(-1), limit)
    anchors, rows, columns = places = np.unravel_index(best, scores.shape)
    return scores[places], places, [deltas[count * anchors + i, rows, columns] for i in range(count)]


@register
class GenerateProposals(DetectronDecoding):
    """A region proposal network's best boxes after NMS, as rows of (image, x1, y1, x2, y2), and their scores.

    `scores` is (N, A, H, W), `deltas` is (N, 4 A, H, W), and `im_info` has each image's (height, width, scale). The A
    anchors are repeated at each cell. If they have 5 columns, all boxes are rotated ones, as in BBoxTransform.
    """

    inputs = (*_HEAD, Port("anchors", FLOAT32, rank=2))
    outputs = (Port("rois", FLOAT32), Port("roi_scores", FLOAT32))
    host_only = True
    spatial_scale: float = arg(default=1 / 16, ge=1e-30, doc="The cells for each pixel.")
    pre_nms_topN: int = arg(default=6000, doc="How many of an image's best anchors to try, if positive.")
    post_nms_topN: int = arg(default=300, doc="The most proposals to keep for an image, if positive.")
    nms_thresh: float = arg(default=0.7, doc="A box that overlaps a better one by more than this is dropped.")
    min_size: float = arg(default=16.0, doc="The least width and height, in pixels of the image before scaling.")

    def infer(self, scores: Spec, deltas: Spec, im_info: Spec, anchors: Spec) -> tuple[Spec, Spec]:
        if (columns := anchors.shape[1]) == 5:
            self.check_angles()
        elif isinstance(columns, int):
            columns = 4
        check_shape("anchors", anchors, scores.shape[1], columns)
        _check_head(scores, deltas, im_info, 3, columns)
        return Spec((None, total((columns, 1)))), Spec((None,))

    def run(self, scores: Array, deltas: Array, im_info: Array, anchors: Array) -> tuple[Array, Array]:
        tried, limit = (n if n > 0 else None for n in (self.pre_nms_topN, self.post_nms_topN))
        plus_one, stride = self.legacy_plus_one, np.float32(1 / self.spatial_scale)
        is_rotated, rois, kept_scores = (columns := anchors.shape[1]) == 5, [], []
        greedy = Greedy(self.nms_thresh, Overlap("rotated" if is_rotated else "caffe2", plus_one), limit)
        for image, (height, width, scale) in enumerate(im_info):
            values, (kinds, *cell), steps = _best_anchors(scores[image], deltas[image], tried, columns)
            shifts: list[Any] = [place.astype(np.float32) * stride for place in cell[::-1]]
            shifts += [0, 0, 0] if is_rotated else shifts
            prior = [corner.take(kinds) + shift for corner, shift in zip(unpacked(anchors), shifts, strict=True)]
            box = self.moved(prior, steps, np.trunc(width), np.trunc(height))
            w, h = box[2:4] if is_rotated else sizes_of(box, plus_one)
            x, y = box[:2] if is_rotated else (box[0] + w / 2, box[1] + h / 2)
            is_inside = (x < width) & (y < height)
            table = packed([np.full_like(w, image), *box])
            candidates = np.flatnonzero(is_inside & (np.minimum(w, h) >= self.min_size * scale))
            kept = greedy.in_order(table[None, :, 1:], 1, candidates)
            rois.append(table[kept])
            kept_scores.append(values[kept])
        return joined(rois, (columns + 1,)), joined(kept_scores, ())


@register
class GenerateProposalsCPP(GenerateProposals):
    """An earlier name of GenerateProposals."""


class _Proposing(DetectionOperator):
    tried: int | None = arg(default=None, ge=0, doc="How many of the best scores of an image and level to try.")
    max_per_image: int | None = arg(default=None, ge=0, doc="The most boxes to keep for an image.")
    iou_threshold: float = arg(default=0.5, doc="A box that overlaps a better one by more than this is dropped.")
    eta: float = arg(default=1.0, doc="Multiplies an `iou_threshold` above 0.5 after each kept box, if below 1.")

    def greedy(self, plus_one: bool) -> Greedy:
        return Greedy(self.iou_threshold, Overlap("paddle", plus_one), self.max_per_image, eta=self.eta)


@register
class ProposeRegions(_Proposing):
    """As GenerateProposals, but with anchors and variances for all cells, as (H, W, A, 4), and a count for each image.

    An image without a large enough box gives one of zeros. Unless `iou_threshold` is positive, all boxes are kept.
    """

    inputs = (*_HEAD, Port("anchors", FLOAT32), Port("variances", FLOAT32))
    outputs = (Port("rois", FLOAT32), Port("roi_scores", FLOAT32), Port("counts", INT32, optional=True))
    min_size: float = arg(default=1.0, doc="The least width and height.")
    plus_one: bool = arg(default=False, doc="A box's width is x2 - x1 + 1.")
    scaled: bool = arg(default=False, doc="`im_info` has a third column, the scale, and `min_size` applies before it.")

    def infer(self, scores: Spec, deltas: Spec, im_info: Spec, anchors: Spec, variances: Spec) -> tuple[Spec, ...]:
        _check_head(scores, deltas, im_info, 3 if self.scaled or im_info.shape[1] == 3 else 2)
        for name, spec in (("anchors", anchors), ("variances", variances)):
            if conflict(product(spec.shape), product(deltas.shape[1:])):
                raise ShapeError(f"{name} has shape {show(spec.shape)}, but needs 4 values for each score of an image")
        return Spec((None, 4)), Spec((None, 1)), Spec(scores.shape[:1])

    def is_large(self, box: Coordinates, info: Array) -> Any:
        w, h = sizes_of(box, self.plus_one)
        is_inside = (box[0] + w / 2 <= info[1]) & (box[1] + h / 2 <= info[0]) if self.plus_one else True
        if self.scaled:
            w, h = (size / info[2] + int(self.plus_one) for size in sizes_of(box, False))
        return is_inside & (np.minimum(w, h) >= self.min_size)

    def run(self, scores: Array, deltas: Array, im_info: Array, anchors: Array, variances: Array) -> tuple[Array, ...]:
        rois, kept_scores, (_, count, _, width) = [], [], scores.shape
        for image, info in enumerate(im_info):
            values, (kinds, rows, columns), steps = _best_anchors(scores[image], deltas[image], self.tried)
            places = (rows * width + columns) * count + kinds
            prior, factors = (unpacked(table.reshape(-1, 4).take(places, axis=0)) for table in (anchors, variances))
            box = decoded(prior, list(map(np.multiply, factors, steps)), self.plus_one, MAX_LOG_SCALE)
            box = clipped(box, info[1], info[0], self.plus_one)
            boxes, kept = packed(box), np.flatnonzero(self.is_large(box, info))
            if not len(kept):
                boxes, values, kept = np.zeros((1, 4), np.float32), np.zeros(1, np.float32), np.arange(1)
            elif self.iou_threshold > 0:
                kept = self.greedy(self.plus_one).in_order(boxes[None], 1, kept)
            rois.append(boxes[kept])
            kept_scores.append(values[kept, None])
        return joined(rois, (4,)), joined(kept_scores, (1,)), counts_of(rois)


@register
class RetinaNetDetections(_Proposing):
    """RetinaNet's detections as (class from 1, score, x1, y1, x2, y2) in the image before scaling, best first.

    `levels` holds each level's deltas (N, M, 4), then each one's scores (N, M, classes), then its anchors (M, 4).
    """

    inputs = (Port("im_info", FLOAT32, rank=2), Port("levels", FLOAT32, rank=2, or_more=True, variadic=True))
    outputs = (Port("detections", FLOAT32), Port("counts", INT32, optional=True))
    score_threshold: float = arg(default=0.05, doc="Only higher scores are tried. For the last level it is 0.")

    def check(self) -> None:
        if self.site.inputs and len(self.site.inputs) % 3 != 1:
            raise NetError("it needs deltas, scores and anchors for each level")

    def by_level(self, levels: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return [levels[i :: len(levels) // 3] for i in range(len(levels) // 3)]

    def infer(self, im_info: Spec, *levels: Spec) -> tuple[Spec, Spec]:
        check_shape("im_info", im_info, None, 3)
        for deltas, scores, anchors in self.by_level(levels):
            check_shape("anchors", anchors, None, 4)
            check_shape("deltas", deltas, im_info.shape[0], *anchors.shape)
            check_shape("scores", scores, *deltas.shape[:2], levels[len(levels) // 3].shape[-1])
        return Spec((None, 6)), Spec(im_info.shape[:1])

    def candidates(self, deltas: Array, scores: Array, anchors: Array, info: Array, threshold: float) -> Array:
        """One image's best rows of one level."""
        best = best_first(scores.reshape(-1), self.tried, np.flatnonzero(scores > threshold))
        rows, labels = np.divmod(best, max(scores.shape[1], 1))
        box = [x / info[2] for x in decoded(unpacked(anchors[rows]), unpacked(deltas[rows]), True)]
        width, height = original_size(unpacked(info[None]))
        return detection_rows(labels + 1, scores[rows, labels], packed(clipped(box, width, height, True)))

    def run(self, im_info: Array, *levels: Array) -> tuple[Array, Array]:
        groups, detections = self.by_level(levels), []
        classes, thresholds = groups[0][1].shape[2] + 1, [self.score_threshold] * (len(groups) - 1) + [0.0]
        for image, info in enumerate(im_info):
            found = (
                self.candidates(deltas[image], scores[image], anchors, info, threshold)
                for (deltas, scores, anchors), threshold in zip(groups, thresholds, strict=True)
            )
            table = np.concatenate(list(found))
            size = len(table)
            candidates = table[:, 0].astype(np.int64) * size + np.arange(size)
            order = by_class(candidates, size)  # so that of equal scores, the lower class comes first
            ranked = candidates[order[best_first(table[order, 1])]]
            kept = self.greedy(True).in_order(table[None, :, 2:], classes, ranked)
            detections.append(table[kept % max(size, 1)])
        return joined(detections, (6,)), counts_of(detections)
