"""The quadratic loops of non-maximum suppression, in machine code.

NMS gives a result of unknown size, so it cannot be part of a launch, and these functions are called by themselves.
They take contiguous arrays. `columns` is a float32 table with a row for each of a box's numbers and
one for its area, so that a vector holds one of them for several boxes.
"""

import itertools
import math
from collections.abc import Sequence

from blobflow.runtime.jit import vector_math
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    Mask,
    Value,
    Variable,
    constant,
    first_lanes,
    load,
    loop,
    maximum,
    minimum,
    select,
    store,
    vectors,
    when,
    while_loop,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.tasks import Pointer


def fields(convention: str) -> int:
    """A box is x1, y1, x2 and y2. A rotated one is its center, its width and height, and its cosine and sine."""
    return 6 if convention == "rotated" else 4


def _box(convention: str, plus: int, boxes: Pointer, row: Value) -> list[Value]:
    """Loads a row of a table, and appends its area."""
    box = [load(boxes.at(row), FLOAT32, offset=4 * i) for i in range(fields(convention))]
    if convention == "rotated":
        return [*box, box[2] * box[3]]
    x1, y1, x2, y2 = box
    area = (x2 - x1 + plus) * (y2 - y1 + plus)
    return [x1, y1, x2, y2, select((x2 < x1) | (y2 < y1), 0, area) if convention == "paddle" else area]


def _read(convention: str, columns: Pointer, at: Value, lanes: int = 1, mask: Mask = None) -> list[Value]:
    return [load(columns.at(i) + at * 4, FLOAT32, lanes, mask) for i in range(fields(convention) + 1)]


def _write(columns: Pointer, at: Value, box: Sequence[Value]) -> None:
    for i, value in enumerate(box):
        store(columns.at(i) + at * 4, value)


def _overlap(convention: str, plus: int, many: Sequence[Value], one: Sequence[Value]) -> Value:
    """The intersection over the union."""
    if convention == "rotated":
        shared = _rotated_intersection(many, one)
        return shared / (one[6] + many[6] - shared)
    width, height = (minimum(many[i + 2], one[i + 2]) - maximum(many[i], one[i]) for i in (0, 1))
    width, height = (size + plus if convention == "paddle" else maximum(size + plus, 0) for size in (width, height))
    shared = width * height
    ratio = shared / (one[4] + many[4] - shared)
    if convention == "paddle":
        return select((many[0] > one[2]) | (many[2] < one[0]) | (many[1] > one[3]) | (many[3] < one[1]), 0, ratio)
    return select(shared > 0, ratio, 0) if convention == "standard" else ratio


def _rotated_intersection(many: Sequence[Value], one: Sequence[Value]) -> Value:
    """The shared area, by Green's theorem in the frame of `one`.

    It is the integral of x dy around the other box, with x and y clamped to `one`. Unlike the clipping of polygons,
    this needs no branch, and has no special case for edges that are parallel or that coincide.
    """
    (cos, sin), (a, b) = one[4:6], (size * 0.5 for size in one[2:4])
    right, down = many[0] - one[0], many[1] - one[1]
    center = right * cos - down * sin, right * sin + down * cos
    half_cos, half_sin = (many[4] * cos + many[5] * sin) * 0.5, (many[5] * cos - many[4] * sin) * 0.5
    along, across = (many[2] * half_cos, -many[2] * half_sin), (many[3] * half_sin, many[3] * half_cos)
    signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
    corners = [[center[i] + along[i] * u + across[i] * v for i in (0, 1)] for u, v in signs]
    parts = []
    for (x0, y0), (x1, y1) in itertools.pairwise([*corners, corners[0]]):
        ends = [maximum(minimum(y, b), -b) for y in (y0, y1)]
        first, last = (x0 + (x1 - x0) * ((y - y0) / (y1 - y0)) for y in ends)
        mean = _clamped_mean(minimum(first, last), maximum(first, last), a)
        parts.append(select(ends[0] != ends[1], mean * (ends[1] - ends[0]), 0))
    return maximum(parts[0] + parts[1] + parts[2] + parts[3], 0)


def _clamped_mean(low: Value, high: Value, bound: Value) -> Value:
    """The mean over x from `low` to `high` of x clamped to [-bound, bound]."""
    start, stop = (maximum(minimum(x, bound), -bound) for x in (low, high))
    below, above = minimum(high, -bound) - minimum(low, -bound), maximum(high, bound) - maximum(low, bound)
    length = below + (stop - start) + above
    return select(length > 0, ((above - below) * bound + (stop - start) * (start + stop) * 0.5) / length, start)


def _masked(values: Value, mask: Mask, neutral: float) -> Value:
    return values if mask is None else select(mask, values, neutral)


def greedy(
    convention: str,
    plus: int,
    boxes: Pointer,
    labels: Pointer,
    classes: Pointer,
    thresholds: Pointer,
    columns: Pointer,
    chosen: Pointer,
    most_tried: Value,
    most_kept: Value,
    limit: Value,
) -> Value:
    """Goes through boxes in order, and writes the positions of those that it keeps to `chosen`. Returns their count.

    A row of `classes` holds where the class's kept boxes start in `columns`, and how many it has kept and tried.
    `thresholds` holds the factor by which a threshold adapts, and then each class's threshold.
    """
    position, count = Variable(0), Variable(0)
    with while_loop(lambda: (position < boxes.shape[0]) & (count < limit)):
        label = load(labels.at(position))
        state, own_threshold = classes.at(label), thresholds.at(label + 1)
        start, kept, tried = (load(state, offset=8 * i) for i in range(3))
        with when((tried < most_tried) & (kept < most_kept)):
            store(state + 16, tried + 1)
            box, threshold = _box(convention, plus, boxes, position), load(own_threshold, FLOAT32)
            other, is_free = Variable(0), Variable(constant(0) == 0)
            with while_loop(lambda: (other < kept) & is_free):
                mask = first_lanes(kept - other, LANES)
                overlaps = _overlap(convention, plus, _read(convention, columns, start + other, LANES, mask), box)
                is_free.set(~(~(overlaps <= threshold) & mask).any())
                other.set(other + LANES)
            with when(is_free):
                _write(columns, start + kept, box)
                store(state + 8, kept + 1)
                store(own_threshold, select(threshold > 0.5, threshold * load(thresholds.at(0), FLOAT32), threshold))
                store(chosen.at(count), position)
                count.set(count + 1)
        position.set(position + 1)
    return count.get()


def soft(
    convention: str,
    plus: int,
    is_gaussian: bool,
    boxes: Pointer,
    offsets: Pointer,
    settings: Pointer,
    columns: Pointer,
    scores: Pointer,
    results: Pointer,
) -> None:
    """Moves each class's best score to `results` and lowers the others, until all are -inf, which marks a box as gone.

    `settings` holds the overlap threshold or sigma, and the least score.
    """
    parameter, least = load(settings.at(0), FLOAT32), load(settings.at(1), FLOAT32)
    for label in loop(0, offsets.shape[0] - 1):
        start, stop = load(offsets.at(label)), load(offsets.at(label + 1))
        best = Variable(constant(-math.inf, FLOAT32))
        for row in loop(start, stop):
            _write(columns, row, _box(convention, plus, boxes, row))
            best.set(maximum(best.get(), load(scores.at(row), FLOAT32)))
        with while_loop(lambda best=best: best > -math.inf):  # type: ignore[misc]
            row = Variable(start)
            with while_loop(lambda row=row, best=best: load(scores.at(row), FLOAT32) != best):  # type: ignore[misc]
                row.set(row + 1)
            store(results.at(row), best)
            store(scores.at(row), constant(-math.inf, FLOAT32))
            box, highest = _read(convention, columns, row), Variable(constant(-math.inf, FLOAT32, LANES))
            for at, mask in vectors(start, stop, LANES):
                overlaps = _overlap(convention, plus, _read(convention, columns, at, LANES, mask), box)
                if is_gaussian:
                    weights = vector_math.exp(-(overlaps * overlaps) / parameter)
                else:
                    weights = select(overlaps > parameter, 1 - overlaps, 1)
                old = load(scores.at(at), FLOAT32, LANES, mask)
                new = select((old > -math.inf) & (old * weights >= least), old * weights, -math.inf)
                store(scores.at(at), new, mask)
                highest.set(maximum(highest.get(), _masked(new, mask, -math.inf)))
            best.set(highest.get().reduced(maximum))


def matrix(
    convention: str,
    plus: int,
    is_gaussian: bool,
    boxes: Pointer,
    offsets: Pointer,
    sigma: Pointer,
    columns: Pointer,
    worst: Pointer,
    decays: Pointer,
) -> None:
    """Writes each box's decay, or its logarithm if Gaussian. `worst` gets its largest overlap with an earlier box."""
    neutral = 0 if is_gaussian else 1
    for label in loop(0, offsets.shape[0] - 1):
        start = load(offsets.at(label))
        for row in loop(start, load(offsets.at(label + 1))):
            box = _box(convention, plus, boxes, row)
            _write(columns, row, box)
            largest, least = (Variable(constant(first, FLOAT32, LANES)) for first in (0, neutral))
            for at, mask in vectors(start, row, LANES):
                overlaps = _overlap(convention, plus, _read(convention, columns, at, LANES, mask), box)
                theirs = load(worst.at(at), FLOAT32, LANES, mask)
                if is_gaussian:
                    decay = (theirs * theirs - overlaps * overlaps) * load(sigma.at(0), FLOAT32)
                else:
                    decay = (1 - overlaps) / (1 - theirs)
                largest.set(maximum(largest.get(), _masked(overlaps, mask, 0)))
                least.set(minimum(least.get(), _masked(decay, mask, neutral)))
            store(worst.at(row), largest.get().reduced(maximum))
            store(decays.at(row), least.get().reduced(minimum))
