"""Region proposals and feature pyramids."""

import math
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.rules.arithmetic import top
from blobflow.exporters.onnx.rules.regions import refuse_rotated, with_images
from blobflow.exporters.onnx.rules.segments import occurrences, segment_ids
from blobflow.exporters.onnx.rules.suppression import count_of, detection_rows, divided, greedy, stable_order
from blobflow.exporters.onnx.tracing.control import concatenated
from blobflow.exporters.onnx.tracing.functions import concatenate, flatnonzero, pad, stack
from blobflow.exporters.onnx.tracing.sizes import is_static
from blobflow.exporters.onnx.tracing.tensor import Operand, arange
from blobflow.operators.detection import proposals, pyramids
from blobflow.operators.detection.geometry import MAX_LOG_SCALE, clipped, decoded, original_size, sizes_of, unpacked
from blobflow.operators.detection.suppression.algorithms import Greedy, Overlap


def _best_anchors(scores: Operand, deltas: Operand, limit: int | None) -> tuple[Operand, Any, list[Operand]]:
    """Returns one image's best scores, their anchors' kinds, rows and columns, and their deltas."""
    (values, best), (_, height, width) = top(scores.ravel(), limit), scores.shape
    kinds, cells = divided(best, height * width)
    steps = [deltas.ravel().take((4 * kinds + i) * (height * width) + cells, 0) for i in range(4)]
    return values, (kinds, *divided(cells, width)), steps


def _kept(settings: Greedy, boxes: Operand, values: Operand, is_candidate: Operand) -> Operand:
    return greedy(settings, boxes[None], np.where(is_candidate, values, -math.inf)[None])


@rule(proposals.GenerateProposals)
def _generate(op: Any, scores: Operand, deltas: Operand, im_info: Operand, anchors: Operand) -> Any:
    refuse_rotated(is_static(anchors.shape[1]) and anchors.shape[1] == 5)
    tried, limit = (n if n > 0 else None for n in (op.pre_nms_topN, op.post_nms_topN))
    plus_one, stride = op.legacy_plus_one, np.float32(1 / op.spatial_scale)

    def proposed(image: Operand) -> list[Operand]:
        height, width, scale = (im_info[image][i] for i in range(3))
        values, (kinds, *cell), steps = _best_anchors(scores[image], deltas[image], tried)
        shifts = [place.astype(np.float32) * stride for place in cell[::-1]] * 2
        prior = [anchors[:, i].take(kinds, 0) + shift for i, shift in enumerate(shifts)]
        box = clipped(decoded(prior, steps, plus_one, MAX_LOG_SCALE), np.trunc(width), np.trunc(height), plus_one)
        w, h = sizes_of(box, plus_one)
        fits = (box[0] + w / 2 < width) & (box[1] + h / 2 < height) & (np.minimum(w, h) >= op.min_size * scale)
        kept = _kept(Greedy(op.nms_thresh, Overlap("caffe2", plus_one), limit), stack(box, -1), values, fits)
        return [stack([np.full_like(w, image), *box], -1).take(kept, 0), values.take(kept, 0)]

    return concatenated(scores.shape[0], proposed)


@rule(proposals.ProposeRegions)
def _propose(op: Any, scores: Operand, deltas: Operand, im_info: Operand, *tables: Operand) -> Any:
    def proposed(image: Operand) -> list[Operand]:
        values, (kinds, rows, columns), steps = _best_anchors(scores[image], deltas[image], op.tried)
        places, info = (rows * scores.shape[3] + columns) * scores.shape[1] + kinds, im_info[image]
        prior, factors = (unpacked(table.reshape(-1, 4).take(places, 0)) for table in tables)
        box = decoded(prior, list(map(np.multiply, factors, steps)), op.plus_one, MAX_LOG_SCALE)
        box = clipped(box, info[1], info[0], op.plus_one)
        boxes, fits = stack(box, -1), op.is_large(box, info)
        kept = _kept(op.greedy(op.plus_one), boxes, values, fits) if op.iou_threshold > 0 else flatnonzero(fits)
        # An image with no box that is large enough gets one of zeros.
        table = concatenate([boxes, values[:, None]], 1).take(kept, 0)
        table = pad(table, [(0, (~fits.any()).astype(np.int64).item()), (0, 0)])
        return [table[:, :4], table[:, 4:], count_of(table)]

    return concatenated(scores.shape[0], proposed)


@rule(proposals.RetinaNetDetections)
def _retinanet(op: Any, im_info: Operand, *levels: Operand) -> Any:
    groups = op.by_level(levels)

    def candidates(image: Operand, threshold: float, deltas: Operand, scores: Operand, anchors: Operand) -> Operand:
        passed, info = flatnonzero(scores[image] > threshold), im_info[image]
        values, order = top(scores[image].ravel().take(passed, 0), op.tried)
        rows, labels = divided(passed.take(order, 0), scores.shape[2])
        box = decoded(unpacked(anchors.take(rows, 0)), unpacked(deltas[image].take(rows, 0)), True)
        width, height = original_size(info)
        return detection_rows(labels + 1, values, stack(clipped([x / info[2] for x in box], width, height, True), -1))

    def detections(image: Operand) -> list[Operand]:
        thresholds = [op.score_threshold] * (len(groups) - 1) + [0.0]
        table = concatenate([candidates(image, least, *group) for least, group in zip(thresholds, groups, strict=True)])
        is_own = table[:, 0] == arange(groups[0][1].shape[2] + 1, dtype=np.float32)[:, None]
        kept = greedy(op.greedy(True), table[None, :, 2:], np.where(is_own, table[:, 1], -math.inf))
        return [table.take(divided(kept, table.shape[0])[1], 0), count_of(kept)]

    return concatenated(im_info.shape[0], detections)


def _images(counts: Operand, rows: Any) -> Operand:
    return segment_ids(counts.ravel(), rows) % counts.shape[-1]


def _dealt_out(rois: Operand, levels: Operand, count: int) -> tuple[list[Operand], Operand]:
    return [rois[levels == level] for level in range(count)], stable_order(stable_order(levels))


@rule(pyramids.CollectRegions)
def _collect(op: Any, rois: Operand, scores: Operand, counts: Operand) -> Any:
    best = top(scores.ravel(), op.limit)[1]
    images = _images(counts, rois.shape[0]).take(best, 0)
    return rois.take(best.take(stable_order(images), 0), 0), occurrences(images, counts.shape[1])


@rule(pyramids.DistributeRegions)
def _distribute(op: Any, rois: Operand, counts: Operand) -> Any:
    levels, batch = op.levels_of(rois.reshape(rois.shape[0], 4)), counts.shape[0]
    parts, places = _dealt_out(rois, levels, op.levels)
    found = occurrences(levels * batch + _images(counts, rois.shape[0]), batch * op.levels)
    return places[:, None], found.reshape(op.levels, batch), *parts


@rule(pyramids.CollectRpnProposals)
def _collect_levels(op: Any, *inputs: Operand) -> Any:
    half, limit = len(inputs) // 2, op.rpn_post_nms_topN if op.rpn_post_nms_topN > 0 else None
    return concatenate(inputs[:half]).take(top(concatenate([x.ravel() for x in inputs[half:]]), limit)[1], 0)


@rule(pyramids.DistributeFpnProposals)
def _distribute_levels(op: Any, rois: Operand) -> Any:
    rois = with_images(rois)
    parts, places = _dealt_out(rois, op.levels_of(rois), op.levels)
    return *parts, places


@rule(pyramids.CollectAndDistributeFpnRpnProposals)
def _collect_and_distribute(op: Any, *inputs: Operand) -> Any:
    rois = _collect_levels(op, *inputs)
    return rois, *_distribute_levels(op, rois)
