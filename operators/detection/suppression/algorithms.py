"""Greedy, soft and matrix NMS on one image.

`scores` is (classes, n), and `boxes` is (classes, n, 4), or (1, n, 4) if the classes share them. A candidate is an
index into the flattened scores. Each algorithm returns the candidates that it keeps, best first. Of equal scores, the
lower index is the better.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from blobflow.operators.detection.geometry import direction
from blobflow.runtime.ir.values import Array, offsets_of

Convention: TypeAlias = Literal["standard", "caffe2", "paddle"]

_UNLIMITED = 1 << 62
_TRIED_FOR_EACH_KEPT = 16  # a guess, which decides only how many candidates are sorted at first


class Overlap(NamedTuple):
    """How the intersection over the union is computed.

    In Caffe2 and Paddle, two boxes without area have an overlap of NaN, which suppresses. In Paddle, boxes that do not
    touch have none, even with `plus_one`, and an inverted box has no area. "rotated" is Caffe2's rule for boxes of five
    columns, to which `plus_one` does not apply.
    """

    convention: Convention | Literal["rotated"] = "standard"
    plus_one: bool = False  # a box includes its last row and column of pixels


def best_first(scores: Array, limit: int | None = None, candidates: Array | None = None) -> Array:
    """Returns the indices of the `limit` highest of flat float32 scores, or of those among the `candidates`."""
    values = scores if candidates is None else scores.take(candidates)
    if limit and 2 * limit < len(values):
        near = np.flatnonzero(~(values < np.partition(values, -limit)[-limit]))
        values, candidates = values.take(near), near if candidates is None else candidates.take(near)
    # A plain sort of (score, index) packed in an integer is several times faster than a stable argsort.
    bits = (0 - values).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32
    keys |= np.arange(len(values)) if candidates is None else candidates
    keys.sort()
    return keys[:limit] & 0xFFFFFFFF


def above(scores: Array, threshold: float, background: int = -1) -> Array:
    """Returns the candidates whose score exceeds the threshold, without those of the class `background`."""
    passes = scores > threshold
    if 0 <= background < len(scores):
        passes[background] = False
    return np.flatnonzero(passes)


def by_class(candidates: Array, size: int) -> Array:
    """The permutation that groups candidates by class, and keeps their order within each."""
    return (candidates // max(size, 1)).argsort(kind="stable")


def boxes_of(boxes: Array, candidates: Array) -> Array:
    labels, rows = np.divmod(candidates, max(boxes.shape[1], 1))
    return boxes[0].take(rows, axis=0) if len(boxes) == 1 else np.ascontiguousarray(boxes[labels, rows])


def _table(boxes: Array, candidates: Array) -> Array:
    """The candidates' boxes as the native loops take them, with a cosine and a sine in the place of an angle."""
    rows = boxes_of(boxes, candidates)
    return rows if rows.shape[1] == 4 else np.column_stack([rows[:, :4], *direction(rows[:, 4])]).copy("C")


def _loop(name: str, overlap: Overlap, size: int, *variant: bool) -> tuple[Any, Array]:
    """Returns a native loop, and its table of columns for this many boxes."""
    from blobflow.operators.detection.suppression import overlap_kernels as kernels  # these load LLVM
    from blobflow.runtime.native.host_kernel import host_kernel

    write = {"greedy": kernels.greedy, "soft": kernels.soft, "matrix": kernels.matrix}[name]
    function = host_kernel(write, overlap.convention, int(overlap.plus_one), *variant)
    return function, np.empty((kernels.fields(overlap.convention) + 1, size), np.float32)


def _class_offsets(labels: Array, classes: int) -> Array:
    return offsets_of(np.bincount(labels, minlength=classes))


class Greedy(NamedTuple):
    """Keeps each box unless it overlaps a better kept box of its class by more than the threshold."""

    threshold: float
    overlap: Overlap
    limit: int | None = None  # of the kept boxes of all classes
    tried_per_class: int | None = None
    kept_per_class: int | None = None
    eta: float = 1.0  # multiplies a threshold above 0.5 for each kept box

    def __call__(self, boxes: Array, scores: Array, candidates: Array) -> Array:
        """The classes advance together in order of score, so the search ends as soon as `limit` boxes are kept."""
        flat, first = scores.reshape(-1), self.limit and _TRIED_FOR_EACH_KEPT * self.limit
        kept = self.in_order(boxes, len(scores), best_first(flat, first, candidates))
        if first and first < len(candidates) and len(kept) != self.limit:
            return self.in_order(boxes, len(scores), best_first(flat, None, candidates))
        return kept

    def in_order(self, boxes: Array, classes: int, candidates: Array) -> Array:
        """The same for candidates that are sorted already."""
        if not (size := len(candidates)):
            return candidates
        labels, state = candidates // boxes.shape[1], np.zeros((classes, 3), np.int64)
        state[:, 0] = _class_offsets(labels, classes)[:-1]
        thresholds, chosen = np.full(classes + 1, self.threshold, np.float32), np.empty(size, np.int64)
        thresholds[0] = min(self.eta, 1)
        limits = (_UNLIMITED if n is None else n for n in (self.tried_per_class, self.kept_per_class, self.limit))
        greedy, columns = _loop("greedy", self.overlap, size)
        count = greedy(_table(boxes, candidates), labels, state, thresholds, columns, chosen, *limits)
        return candidates.take(chosen[:count])


def soft_nms(
    boxes: Array, scores: Array, candidates: Array, overlap: Overlap, is_gaussian: bool, parameter: float, least: float
) -> tuple[Array, Array]:
    """Returns the kept candidates and their lowered scores. `parameter` is sigma, or else the overlap threshold."""
    size, offsets = len(candidates), _class_offsets(candidates // max(scores.shape[1], 1), len(scores))
    settings, results = np.array([parameter, least], np.float32), np.full(size, -np.inf, np.float32)
    soft, columns = _loop("soft", overlap, size, is_gaussian)
    soft(_table(boxes, candidates), offsets, settings, columns, scores.take(candidates), results)
    return _above_after_decay(candidates, results, -np.inf)


def matrix_nms(
    boxes: Array,
    scores: Array,
    candidates: Array,
    overlap: Overlap,
    tried_per_class: int | None,
    sigma: float | None,
    least: float,
) -> tuple[Array, Array]:
    """Returns the kept candidates and their lowered scores. Without `sigma` the decay is linear."""
    flat, (classes, width) = scores.reshape(-1), scores.shape
    bounds = _class_offsets(candidates // max(width, 1), classes).tolist()
    parts = [candidates[start:stop] for start, stop in zip(bounds, bounds[1:], strict=False) if start < stop]
    parts = [best_first(flat, tried_per_class, part) for part in parts]
    candidates, offsets = np.concatenate([candidates[:0], *parts]), offsets_of(list(map(len, parts)))
    size, factor = len(candidates), np.array([sigma or 0], np.float32)
    worst, decays = np.empty((2, size), np.float32)
    matrix, columns = _loop("matrix", overlap, size, sigma is not None)
    matrix(_table(boxes, candidates), offsets, factor, columns, worst, decays)
    return _above_after_decay(candidates, flat.take(candidates) * (decays if sigma is None else np.exp(decays)), least)


def _above_after_decay(candidates: Array, scores: Array, least: float) -> tuple[Array, Array]:
    kept = best_first(scores, None, np.flatnonzero(scores > least))
    return candidates.take(kept), scores.take(kept)
