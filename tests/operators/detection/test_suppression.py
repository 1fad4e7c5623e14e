"""NMS against plain loops, at sizes that span many vectors and need more candidates than are sorted at first."""

import numpy as np
import pytest

from blobflow.operators.detection.suppression.algorithms import best_first
from support.cases import Case, check
from support.nets import op


def scored_boxes(count, classes, extent):
    rng = np.random.default_rng(count)
    starts = rng.integers(0, extent, (2, count, 2))
    boxes = np.concatenate([starts, starts + rng.integers(8, 16, starts.shape)], -1).astype("f")
    return [boxes, (rng.integers(-200, 200, (2, classes, count)) / 200).astype("f")]  # with many ties


def overlaps(box, others):
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared)


def survivors(boxes, scores, least):
    waiting = np.array([i for i in np.argsort(-scores, kind="stable") if scores[i] > least])
    while len(waiting):
        yield waiting[0]
        waiting = waiting[1:][overlaps(boxes[waiting[0]], boxes[waiting[1:]]) <= 0.25]


@pytest.mark.parametrize(("count", "extent", "limit"), [(300, 200, 7), (900, 14, 12), (900, 4, 50), (200, 150, 1000)])
def test_ending_early_gives_the_best_of_all_classes(count, extent, limit):
    def reference(boxes, scores):
        rows = []
        for own, table in zip(boxes, scores, strict=True):
            kept = [(c, table[c, i], *own[i]) for c in range(3) for i in survivors(own, table[c], -0.5)]
            rows += sorted(sorted(kept, key=lambda row: -row[1])[:limit], key=lambda row: row[0])
        return np.array(rows)

    nms = op("MulticlassNMS", "b s", "y", score_threshold=-0.5, iou_threshold=0.25, max_per_image=limit)
    check(Case(nms, scored_boxes(count, 3, extent), reference), "cpu")


@pytest.mark.parametrize("limit", [0, 3, 1000])
def test_the_limit_for_each_class(limit, device):
    def reference(boxes, scores):
        kept = {(n, c): list(survivors(boxes[n], scores[n, c], -2))[:limit] for n in range(2) for c in range(2)}
        return np.array([(*key, i) for key, rows in kept.items() for i in rows]).reshape(-1, 3)

    nms = op("NonMaxSuppression", "b s", "y", iou_threshold=0.25, max_per_class=limit)
    check(Case(nms, scored_boxes(150, 2, 90), reference), device)


@pytest.mark.parametrize("limit", [None, 0, 1, 40, 900])
def test_ranking_is_a_stable_sort(limit):
    special = [0.0, -0.0, np.inf, -np.inf, 1e-45, -1e-45]
    scores = np.random.default_rng(0).choice([*special, *range(-20, 20)], 500).astype("f")
    np.testing.assert_array_equal(best_first(scores, limit), np.argsort(-scores, kind="stable")[:limit])


@pytest.mark.parametrize("kind", ["MulticlassNMS", "MatrixNMS"])
@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_nothing_to_suppress(kind, shape):
    empty = np.empty((0, 6)), np.empty((0, 1)), np.zeros(shape[0])
    check(Case(op(kind, "b s", "y i n"), [(shape[0], shape[2], 4), shape], lambda *_: empty), "cpu")


def test_soft_nms_ends_on_scores_and_boxes_that_are_not_finite():
    scores = np.array([[0, np.inf], [0, np.nan], [0, 0.5], [0, np.inf]], "f")
    boxes = np.array([[0, 0, 4, 4], [0, 0, 4, 4], [np.nan] * 4, [0, 0, 4, 4]], "f")
    nms = op("BoxWithNMSLimit", "s b", "y kept classes", soft_nms_enabled=1, cls_agnostic_bbox_reg=1)
    check(Case(nms, [scores, boxes], lambda *_: np.array([np.inf, 0.5])), "cpu")
