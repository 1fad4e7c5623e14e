"""Arithmetic on boxes, which can be traced. It takes and gives the coordinates as separate arrays.

A box is (x1, y1, x2, y2). A rotated box is its center's x and y, its width and height, and degrees counterclockwise.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Coordinates: TypeAlias = Sequence[Any]

MAX_LOG_SCALE = math.log(1000 / 16)  # Detectron's bound on how much a delta may enlarge a box


def unpacked(boxes: Any) -> Coordinates:
    return [boxes[..., i] for i in range(boxes.shape[-1])]


def packed(coordinates: Coordinates) -> Any:
    return np.stack(list(coordinates), -1)


def sizes_of(box: Coordinates, plus_one: bool) -> Coordinates:
    """The width and height. With `plus_one`, a box includes its last column and row of pixels."""
    return [box[i + 2] - box[i] + int(plus_one) for i in (0, 1)]


def around(centers: Coordinates, sizes: Coordinates, plus_one: bool = False) -> Coordinates:
    starts = [center - size * 0.5 for center, size in zip(centers, sizes, strict=True)]
    return [*starts, *(center + size * 0.5 - int(plus_one) for center, size in zip(centers, sizes, strict=True))]


def decoded(prior: Coordinates, deltas: Coordinates, plus_one: bool, max_log_scale: float | None = None) -> Coordinates:
    """Applies R-CNN's deltas: two shifts of the center in units of the size, and the logarithms of two factors.

    A rotated box has a fifth, in radians.
    """
    is_rotated = len(prior) == 5
    sizes = prior[2:4] if is_rotated else sizes_of(prior, plus_one)
    centers = [deltas[i] * sizes[i] + (prior[i] if is_rotated else prior[i] + sizes[i] * 0.5) for i in (0, 1)]
    logs = deltas[2:4] if max_log_scale is None else [np.minimum(delta, max_log_scale) for delta in deltas[2:4]]
    sizes = [np.exp(log) * size for log, size in zip(logs, sizes, strict=True)]
    return (
        [*centers, *sizes, deltas[4] * (180 / math.pi) + prior[4]] if is_rotated else around(centers, sizes, plus_one)
    )


def clipped(box: Coordinates, width: Any, height: Any, plus_one: bool) -> Coordinates:
    limits = [width - int(plus_one), height - int(plus_one)] * 2
    return [np.maximum(np.minimum(x, limit), 0) for x, limit in zip(box, limits, strict=True)]


def direction(degrees: Any) -> Coordinates:
    """The cosine and sine."""
    return [function(degrees * (math.pi / 180)) for function in (np.cos, np.sin)]


def rounded(x: Any) -> Any:
    """Rounds halves away from zero, as C does."""
    whole = np.floor(abs(x))
    whole = whole + (abs(x) - whole >= 0.5).astype(x.dtype)
    return np.where(x < 0, -whole, whole)


def original_size(im_info: Coordinates) -> Coordinates:
    """The width and height that an image had before it was scaled, from its (height, width, scale)."""
    return [rounded(im_info[i] / im_info[2]) for i in (1, 0)]
