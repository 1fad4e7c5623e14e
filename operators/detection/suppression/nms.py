"""The operators that pick a batch's detections from scored boxes. They run on the host."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.detection.base import (
    ROTATED,
    DetectionOperator,
    DetectronOperator,
    check_shape,
    counts_of,
    joined,
    parts_of,
)
from blobflow.operators.detection.suppression.algorithms import (
    Convention,
    Greedy,
    Overlap,
    above,
    boxes_of,
    by_class,
    matrix_nms,
    soft_nms,
)
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INDICES, INT32, INT64, Port
from blobflow.runtime.op.registry import register


def detection_rows(labels: Array, scores: Array, boxes: Array) -> Array:
    """Rows of a class, a score and a box."""
    rows = np.empty((len(scores), 2 + boxes.shape[1]), np.float32)
    rows[:, 0], rows[:, 1], rows[:, 2:] = labels, scores, boxes
    return rows


@register
class NonMaxSuppression(DetectionOperator):
    """Greedy NMS for each image and class. A row of the result is (image, class, box), by class and then by score.

    `boxes` is (N, M, 4) and `scores` is (N, classes, M). Without scores there is one class, and the boxes are in order.
    """

    inputs = (Port("boxes", FLOAT32, rank=3), Port("scores", FLOAT32, rank=3, optional=True))
    outputs = (Port("selected", INT64),)
    iou_threshold: float = arg(default=0.0, doc="A box that overlaps a better one by more than this is dropped.")
    score_threshold: float = arg(default=-np.inf, doc="Only boxes with a higher score are kept.")
    max_per_class: int | None = arg(default=None, ge=0, doc="The most boxes to keep for an image and class.")

    def infer(self, boxes: Spec, scores: Spec | None = None) -> Spec:
        check_shape("boxes", boxes, None, None, 4)
        if scores is not None:
            check_shape("scores", scores, boxes.shape[0], None, boxes.shape[1])
        return Spec((None, 3))

    def run(self, boxes: Array, scores: Array | None = None) -> Array:
        greedy = Greedy(self.iou_threshold, Overlap(), kept_per_class=self.max_per_class)
        selected, size = [], boxes.shape[1]
        for image, own in enumerate(boxes[:, None]):
            if scores is None:
                kept = greedy.in_order(own, 1, np.arange(size))
            else:
                kept = greedy(own, scores[image], above(scores[image], self.score_threshold))
            labels, rows = np.divmod(kept[by_class(kept, size)], max(size, 1))
            selected.append(np.stack([np.full_like(rows, image), labels, rows], 1))
        return joined(selected, (3,), np.int64)


class _Multiclass(DetectionOperator):
    """The ports and arguments that the kinds of multi-class NMS share."""

    inputs: ClassVar[tuple[Port, ...]] = (Port("boxes", FLOAT32, rank=3), Port("scores", FLOAT32, rank=3))
    outputs = (Port("detections", FLOAT32), Port("index", INT32, optional=True), Port("counts", INT32, optional=True))
    score_threshold: float = arg(default=0.0, doc="Only boxes with a higher score are tried.")
    tried_per_class: int | None = arg(default=None, ge=0, doc="The most boxes to try for an image and class.")
    max_per_image: int | None = arg(default=None, ge=0, doc="The most detections to keep for an image.")
    background: int = arg(default=-1, doc="A class to leave out.")
    plus_one: bool = arg(default=False, doc="A box's width is x2 - x1 + 1.")
    overlap: Convention = arg(
        default="standard", doc="Whose rule gives the overlap of boxes that are empty, inverted or barely apart."
    )

    def infer(self, boxes: Spec, scores: Spec, counts: Spec | None = None) -> tuple[Spec, ...]:
        if len(scores.shape) != (3 if counts is None else 2):
            raise ShapeError("scores needs 3 dimensions, or 2 with counts")
        check_shape("boxes", boxes, scores.shape[0], scores.shape[-1], 4)
        return Spec((None, 6)), Spec((None, 1)), Spec(((counts or scores).shape[0],))

    def packed(self, detections: Sequence[Array], indices: Sequence[Array]) -> tuple[Array, ...]:
        return joined(detections, (6,)), joined(indices, (), np.int32)[:, None], counts_of(detections)


@register
class MulticlassNMS(_Multiclass):
    """Greedy NMS for each image and class. A detection is (class, score, x1, y1, x2, y2), by class and then by score.

    `boxes` is (N, M, 4) and `scores` is (N, classes, M), and `index` counts the batch's boxes. With each image's number
    of rows in `counts`, they are (rows, classes, 4) and (rows, classes), and a class's detections stay in row order.
    """

    inputs = (
        _Multiclass.inputs[0],
        Port("scores", FLOAT32, rank=2, or_more=True),
        Port("counts", INDICES, rank=1, optional=True),
    )
    iou_threshold: float = arg(default=0.3, doc="A box that overlaps a better one by more than this is dropped.")
    eta: float = arg(default=1.0, doc="Multiplies an `iou_threshold` above 0.5 after each kept box, if below 1.")
    marks_empty: bool = arg(default=False, doc="No detection at all gives [[-1]], and the counts [1].")

    def infer(self, boxes: Spec, scores: Spec, counts: Spec | None = None) -> tuple[Spec, ...]:
        detections, index, found = super().infer(boxes, scores, counts)
        return (Spec((None, None)), index, Spec((None,))) if self.marks_empty else (detections, index, found)

    def images(self, boxes: Array, scores: Array, counts: Array | None) -> Iterator[tuple[Array, Array, int]]:
        """Yields each image's boxes and scores with the classes first, and the number of rows before it."""
        if counts is None:
            return ((boxes[i : i + 1], scores[i], i * boxes.shape[1]) for i in range(len(boxes)))
        return ((boxes[p].swapaxes(0, 1), scores[p].T, p.start) for p in parts_of(counts, len(boxes)))

    def run(self, boxes: Array, scores: Array, counts: Array | None = None) -> tuple[Array, ...]:
        overlap = Overlap(self.overlap, self.plus_one)
        greedy = Greedy(self.iou_threshold, overlap, self.max_per_image, self.tried_per_class, eta=self.eta)
        detections, indices = [], []
        for own_boxes, own_scores, first in self.images(boxes, scores, counts):
            classes, size = own_scores.shape
            kept = greedy(own_boxes, own_scores, above(own_scores, self.score_threshold, self.background))
            kept = kept[by_class(kept, size)] if counts is None else np.sort(kept)
            labels, rows = np.divmod(kept, max(size, 1))
            detections.append(detection_rows(labels, own_scores[labels, rows], boxes_of(own_boxes, kept)))
            indices.append(first + rows if counts is None else (first + rows) * classes + labels)
        rows, index, found = self.packed(detections, indices)
        if self.marks_empty and not len(rows):
            return np.full((1, 1), -1, np.float32), index, np.ones(1, np.int32)
        return rows, index, found


@register
class MatrixNMS(_Multiclass):
    """Lowers each box's score by its overlaps with the better boxes of its class (SOLOv2, arXiv:2003.10152).

    The inputs and outputs are those of MulticlassNMS, but an image's detections are in order of their new scores.
    """

    post_threshold: float = arg(default=0.0, doc="Only boxes whose new score is higher are kept.")
    sigma: float | None = arg(default=None, doc="The factor in a Gaussian decay's exponent. Without it, linear decay.")

    def run(self, boxes: Array, scores: Array) -> tuple[Array, ...]:
        settings = Overlap(self.overlap, self.plus_one), self.tried_per_class, self.sigma, self.post_threshold
        detections, indices, size = [], [], boxes.shape[1]
        for image, (own_boxes, own_scores) in enumerate(zip(boxes[:, None], scores, strict=True)):
            candidates = above(own_scores, self.score_threshold, self.background)
            kept, values = (x[: self.max_per_image] for x in matrix_nms(own_boxes, own_scores, candidates, *settings))
            labels, rows = np.divmod(kept, max(size, 1))
            detections.append(detection_rows(labels, values, boxes_of(own_boxes, kept)))
            indices.append(image * size + rows)
        return self.packed(detections, indices)


@register
class BoxWithNMSLimit(DetectronOperator):
    """Greedy or soft NMS for each image and class but the background. Detections are by class and then by score.

    `scores` is (rows, classes) and `boxes` is (rows, 4 * classes). `batch_splits` holds each image's number of rows.
    `keeps` gives each detection's row within its image, and `keeps_size` the count for each image and class.
    """

    inputs = (
        Port("scores", FLOAT32, rank=2, or_more=True),
        Port("boxes", FLOAT32, rank=2, or_more=True),
        Port("batch_splits", FLOAT32 + INT32, rank=1, optional=True),
    )
    outputs = (
        *(Port(name, FLOAT32) for name in ("kept_scores", "kept_boxes", "classes")),
        Port("kept_splits", FLOAT32, optional=True),
        *(Port(name, INT32, optional=True) for name in ("keeps", "keeps_size")),
    )
    score_thresh: float = arg(default=0.05, doc="Only boxes with a higher score are tried.")
    nms: float = arg(default=0.3, doc="The overlap above which a box is dropped, or its score lowered linearly.")
    detections_per_im: int = arg(default=100, doc="The most detections to keep for an image, if positive.")
    soft_nms_enabled: bool = arg(default=False, doc="Lower the scores of overlapping boxes, and do not drop them.")
    soft_nms_method: Literal["linear", "gaussian"] = arg(default="linear", doc="By 1 - IoU, or exp(-IoU² / sigma).")
    soft_nms_sigma: float = arg(default=0.5, doc="That sigma.")
    soft_nms_min_score_thres: float = arg(default=0.001, doc="A box whose score falls below this is dropped.")
    cls_agnostic_bbox_reg: bool = arg(default=False, doc="A row has one box for all classes.")
    input_boxes_include_bg_cls: bool = arg(
        default=True, doc="The background is the first class. Otherwise it has the last score, and no box."
    )
    output_classes_include_bg_cls: bool = arg(default=True, doc="The other classes count from 1, and not from 0.")
    legacy_plus_one: bool = arg(default=True, doc="A box's width is x2 - x1 + 1.")
    rotated: bool = arg(default=False, doc=ROTATED)

    @property
    def columns(self) -> int:
        return 4 + self.rotated

    def boxes_per_row(self, classes: Any) -> Any:
        if self.cls_agnostic_bbox_reg:
            return 1
        return classes - (not self.input_boxes_include_bg_cls) if isinstance(classes, int) else None

    def infer(self, scores: Spec, boxes: Spec, splits: Spec | None = None) -> tuple[Spec, ...]:
        (rows, classes, *_), images = scores.shape, 1 if splits is None else splits.shape[0]
        if classes == 0:
            raise ShapeError("scores has no column for the background")
        for name, spec, width in (("scores", scores, classes), ("boxes", boxes, self.boxes_per_row(classes))):
            ones = [1] * (len(spec.shape) - 2)
            check_shape(name, spec, rows, product((width, self.columns if name == "boxes" else 1)), *ones)
        each = Spec((None,))
        return each, Spec((None, self.columns)), each, Spec((images,)), each, Spec((images, classes))

    def suppressed(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Returns one image's kept candidates and their scores, best first."""
        overlap = Overlap("rotated" if self.rotated else "caffe2", self.legacy_plus_one)
        candidates = above(scores, self.score_thresh)
        limit = self.detections_per_im if self.detections_per_im > 0 else None
        if not self.soft_nms_enabled:
            kept = Greedy(self.nms, overlap, limit)(boxes, scores, candidates)
            return kept, scores.take(kept)
        is_gaussian = self.soft_nms_method == "gaussian"
        settings = is_gaussian, self.soft_nms_sigma if is_gaussian else self.nms, self.soft_nms_min_score_thres
        kept, values = soft_nms(boxes, scores, candidates, overlap, *settings)
        return kept[:limit], values[:limit]

    def run(self, scores: Array, boxes: Array, splits: Array | None = None) -> tuple[Array, ...]:
        (count, classes), first = scores.shape[:2], int(self.input_boxes_include_bg_cls)
        scores = scores.reshape(count, classes)[:, first : first + classes - 1]
        boxes = boxes.reshape(count, self.boxes_per_row(classes), self.columns)
        boxes = boxes[:, 0 if self.cls_agnostic_bbox_reg else first :]
        detections, keeps, sizes = [], [], []
        for part in parts_of(np.array([count]) if splits is None else splits, count):
            own_boxes, size = boxes[part].swapaxes(0, 1), part.stop - part.start
            kept, values = self.suppressed(own_boxes, np.ascontiguousarray(scores[part].T))
            order = by_class(kept, size)
            labels, rows = np.divmod(kept[order], max(size, 1))
            detections.append(detection_rows(labels, values[order], boxes_of(own_boxes, kept[order])))
            keeps.append(rows)
            sizes.append(np.bincount(labels + 1, minlength=classes)[None])
        table, kept_splits = joined(detections, (2 + self.columns,)), counts_of(detections).astype(np.float32)
        found = table[:, 1].copy(), table[:, 2:].copy(), table[:, 0] + self.output_classes_include_bg_cls
        return *found, kept_splits, joined(keeps, (), np.int32), joined(sizes, (classes,), np.int32)
