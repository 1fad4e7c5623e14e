"""Non-maximum suppression, one image at a time. Scores, boxes and candidates are as in its plain algorithms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.rules.arithmetic import top
from blobflow.exporters.onnx.rules.regions import refuse_rotated
from blobflow.exporters.onnx.rules.segments import occurrences, offsets_of
from blobflow.exporters.onnx.tracing.control import concatenated, cond, loop
from blobflow.exporters.onnx.tracing.functions import concatenate, flatnonzero, pad
from blobflow.exporters.onnx.tracing.sizes import is_static, larger, same
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, full, node, symbol
from blobflow.operators.detection.geometry import sizes_of, unpacked
from blobflow.operators.detection.suppression import nms
from blobflow.operators.detection.suppression.algorithms import Greedy, Overlap

_LOWEST = float(np.finfo(np.float32).min)
_UNLIMITED = np.iinfo(np.int32).max


def stable_order(keys: Operand) -> Operand:
    return top(keys, largest=False)[1]


def count_of(rows: Operand) -> Operand:
    return symbol([rows.shape[0]])


def divided(candidates: Operand, size: Any) -> tuple[Operand, Operand]:
    """`divmod` of candidates, of which there are none if the size is 0."""
    quotients = node("Div", candidates, symbol(larger(size, 1)))
    return quotients, candidates - quotients * size


def _boxes_of(boxes: Operand, candidates: Operand) -> Operand:
    if same(boxes.shape[0], 1):
        return boxes[0].take(divided(candidates, boxes.shape[1])[1], 0)
    return boxes.reshape(-1, 4).take(candidates, 0)


def detection_rows(labels: Operand, scores: Operand, boxes: Operand) -> Operand:
    return concatenate([labels.astype(np.float32)[:, None], scores[:, None], boxes], 1)


def _above(scores: Operand, threshold: float, background: int = -1) -> Operand:
    """The scores, with -inf for those that are not candidates."""
    passes = scores > threshold
    return np.where(
        passes & (arange(scores.shape[0])[:, None] != background) if background >= 0 else passes, scores, -math.inf
    )


def _overlaps(overlap: Overlap, a: Operand, b: Operand) -> Operand:
    first, second, is_paddle = unpacked(a), unpacked(b), overlap.convention == "paddle"
    both = [(np.maximum if i < 2 else np.minimum)(first[i], second[i]) for i in range(4)]
    shared = np.multiply(*(size if is_paddle else np.maximum(size, 0) for size in sizes_of(both, overlap.plus_one)))
    areas = [np.multiply(*sizes_of(box, overlap.plus_one)) for box in (first, second)]
    if not is_paddle:
        ratio = shared / (areas[0] + areas[1] - shared)
        return np.where(shared > 0, ratio, 0) if overlap.convention == "standard" else ratio
    areas = [np.where((x[2] < x[0]) | (x[3] < x[1]), 0, area) for x, area in zip((first, second), areas, strict=True)]
    apart = (first[0] > second[2]) | (first[2] < second[0]) | (first[1] > second[3]) | (first[3] < second[1])
    return np.where(apart, 0, shared / (areas[0] + areas[1] - shared))


def _one_by_one(
    boxes: Operand, scores: Operand, overlap: Overlap, limit: Any, lowered: Callable[..., Any], *settings: float
) -> tuple[Operand, Operand]:
    """Keeps the best candidate, lowers the others' scores, and repeats. Returns those kept, with their scores.

    `lowered(scores, overlaps, is_same_class, *states)` returns the scores and states, of which each setting starts one.
    """
    candidates = flatnonzero(scores > -math.inf)
    corners, labels = _boxes_of(boxes, candidates), divided(candidates, scores.shape[1])[0]

    def step(_: Operand, values: Operand, *states: Operand) -> list[Operand]:
        best = values.argmax(0)
        later, *others = lowered(values, _overlaps(overlap, corners, corners[best]), labels == labels[best], *states)
        later = np.where(arange(candidates.size) == best, -math.inf, later)
        return [later.max() > -math.inf, later, *others, candidates[best], values[best]]

    states = [scores.ravel().take(candidates, 0), *(full(candidates.size, x, np.float32) for x in settings)]
    *_, kept, values = loop(limit, symbol(candidates.size) > 0, states, step)
    return kept, values


def _selected(boxes: Operand, scores: Operand, threshold: float, most: int | None, least: float = _LOWEST) -> Operand:
    """ONNX's operator. It would put a flipped box's corners in order, so such a box is made empty."""
    corners = concatenate([boxes[..., :2], np.maximum(boxes[..., :2], boxes[..., 2:])], -1)
    limits = symbol([_UNLIMITED if most is None else most]), *(symbol([x], np.float32) for x in (threshold, least))
    return node("NonMaxSuppression", corners, scores, *limits)


def greedy(settings: Greedy, boxes: Operand, scores: Operand) -> Operand:
    """Returns the candidates that are kept, best first. A score of -inf marks what is no candidate."""
    overlap, size, boxes = settings.overlap, scores.shape[1], boxes.reshape(*boxes.shape[:2], 4)
    if settings.tried_per_class is not None and not (is_static(size) and size <= settings.tried_per_class):
        values, rows = top(scores, settings.tried_per_class)
        scores = node("ScatterElements", np.full_like(scores, -math.inf), rows, values, axis=1)

    def lowered(values: Operand, overlaps: Operand, is_same: Operand, worst: Operand, threshold: Operand) -> Any:
        worst = np.where(is_same & ~(overlaps <= worst), overlaps, worst)
        threshold = np.where(is_same & (threshold > 0.5), threshold * min(settings.eta, 1), threshold)
        return np.where(is_same & ~(worst <= threshold), -math.inf, values), worst, threshold

    def stepwise() -> list[Operand]:
        return [_one_by_one(boxes, scores, overlap, settings.limit, lowered, -math.inf, settings.threshold)[0]]

    # ONNX's operator has a fixed threshold, and cannot count the extra pixel only for boxes that touch, as Paddle does.
    if settings.eta < 1 or overlap == Overlap("paddle", True) or not 0 <= settings.threshold <= 1:
        return stepwise()[0]
    grown = boxes + np.array([0, 0, 1, 1], np.float32) if overlap.plus_one else boxes

    def at_once() -> list[Operand]:
        by_image = scores[None] if same(boxes.shape[0], 1) else scores[:, None]
        selected = _selected(grown, by_image, settings.threshold, settings.limit)
        kept = (selected[:, 0] + selected[:, 1]) * size + selected[:, 2]
        return [kept.take(top(scores.ravel().take(kept, 0), settings.limit)[1], 0)]

    if overlap.convention == "standard":
        return at_once()[0]
    # Each framework has its own way with a box of no area.
    is_empty = np.minimum(*sizes_of(unpacked(grown), False)) <= 0
    return cond((is_empty & (scores > -math.inf)).any(), stepwise, at_once)[0]


@rule(nms.NonMaxSuppression)
def _suppress(op: Any, boxes: Operand, scores: Operand = None) -> Any:
    least = _LOWEST if scores is None else max(op.score_threshold, _LOWEST)
    if scores is None:
        scores = (-arange(boxes.shape[1], dtype=np.float32)).broadcast_to((boxes.shape[0], 1, boxes.shape[1]))
    return _selected(boxes, scores, op.iou_threshold, op.max_per_class, least)


def _rows_of(counts: Operand, image: Operand) -> slice:
    offsets = offsets_of(counts.astype(np.int64))
    return slice(offsets[image].item(), offsets[image + 1].item())


@rule(nms.MulticlassNMS)
def _multiclass(op: Any, boxes: Operand, scores: Operand, counts: Operand = None) -> Any:
    overlap = Overlap(op.overlap, op.plus_one)
    settings = Greedy(op.iou_threshold, overlap, op.max_per_image, op.tried_per_class, eta=op.eta)

    def detections(image: Operand) -> list[Operand]:
        if counts is None:
            own_boxes, own_scores, start = boxes[image][None], scores[image], image * boxes.shape[1]
        else:
            part = _rows_of(counts, image)
            own_boxes, own_scores, start = boxes[part].swapaxes(0, 1), scores[part].T, part.start
        classes, size = own_scores.shape
        kept = greedy(settings, own_boxes, _above(own_scores, op.score_threshold, op.background))
        kept = kept.take(stable_order(divided(kept, size)[0] if counts is None else kept), 0)
        labels, rows = divided(kept, size)
        index = rows + start if counts is None else (rows + start) * classes + labels
        table = detection_rows(labels, own_scores.ravel().take(kept, 0), _boxes_of(own_boxes, kept))
        return [table, index[:, None], count_of(kept)]

    table, index, found = concatenated((boxes if counts is None else counts).shape[0], detections)
    if op.marks_empty:
        mark = [symbol([[-1]], np.float32), symbol([1])]
        table, found = cond(symbol(table.shape[0]) == 0, lambda: mark, lambda: [table, found])
    return table, index, found


@rule(nms.MatrixNMS)
def _matrix(op: Any, boxes: Operand, scores: Operand) -> Any:
    overlap, (images, classes, size) = Overlap(op.overlap, op.plus_one), scores.shape
    boxes = boxes.reshape(images, size, 4)

    def detections(image: Operand) -> list[Operand]:
        passing = _above(scores[image], op.score_threshold, op.background)

        def decayed(label: Operand) -> list[Operand]:
            rows = flatnonzero(passing[label] > -math.inf)
            values, order = top(passing[label].take(rows, 0), op.tried_per_class)
            rows = rows.take(order, 0)
            own, is_earlier = boxes[image].take(rows, 0), arange(rows.size) < arange(rows.size)[:, None]
            overlaps = np.where(is_earlier, _overlaps(overlap, own[None], own[:, None]), 0)
            worst = pad(overlaps, [(0, 0), (0, 1)]).max(1)
            if op.sigma is None:
                decays = (1 - overlaps) / (1 - worst)
            else:
                decays = np.exp((worst * worst - overlaps * overlaps) * op.sigma)
            decays = pad(np.where(is_earlier, decays, 1), [(0, 0), (0, 1)], "constant", 1)
            return [label * size + rows, values * decays.min(1)]

        candidates, values = concatenated(classes, decayed)
        passed = flatnonzero(values > op.post_threshold)
        values, order = top(values.take(passed, 0), op.max_per_image)
        labels, rows = divided(candidates.take(passed.take(order, 0), 0), size)
        return [
            detection_rows(labels, values, boxes[image].take(rows, 0)),
            (image * size + rows)[:, None],
            count_of(rows),
        ]

    return concatenated(images, detections)


@rule(nms.BoxWithNMSLimit)
def _limited(op: Any, scores: Operand, boxes: Operand, splits: Operand = None) -> Any:
    refuse_rotated(op.rotated)
    (count, classes), skipped = scores.shape[:2], int(op.input_boxes_include_bg_cls)
    scores = scores.reshape(count, classes)[:, skipped : skipped + classes - 1]
    boxes = boxes.reshape(count, math.prod(boxes.shape[1:]) // 4, 4)
    boxes = boxes[:, :1].reshape(count, 1, 4) if op.cls_agnostic_bbox_reg else boxes[:, skipped:]
    overlap, limit = Overlap("caffe2", op.legacy_plus_one), op.detections_per_im if op.detections_per_im > 0 else None

    def softened(values: Operand, overlaps: Operand, is_same: Operand) -> list[Operand]:
        if op.soft_nms_method == "gaussian":
            later = values * np.exp(-(overlaps * overlaps) / op.soft_nms_sigma)
        else:
            later = values * np.where(overlaps > op.nms, 1 - overlaps, 1)
        return [np.where(is_same, np.where(later >= op.soft_nms_min_score_thres, later, -math.inf), values)]

    def detections(image: Operand) -> list[Operand]:
        part = slice(None) if splits is None else _rows_of(splits, image)
        own_boxes, own_scores = boxes[part].swapaxes(0, 1), _above(scores[part].T, op.score_thresh)
        if op.soft_nms_enabled:
            kept, values = _one_by_one(own_boxes, own_scores, overlap, limit, softened)
        else:
            kept = greedy(Greedy(op.nms, overlap, limit), own_boxes, own_scores)
            values = own_scores.ravel().take(kept, 0)
        order = stable_order(divided(kept, own_scores.shape[1])[0])
        labels, rows = divided(kept := kept.take(order, 0), own_scores.shape[1])
        found = values.take(order, 0), _boxes_of(own_boxes, kept), labels + int(op.output_classes_include_bg_cls)
        return [*found, count_of(kept), rows, occurrences(labels + 1, classes)[None]]

    return concatenated(1 if splits is None else splits.shape[0], detections)
