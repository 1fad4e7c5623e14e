"""The general kernel: a loop nest that computes a fused formula over strided views, with or without reductions.

It serves elementwise operators, copies, sums and maxima, and normalisations such as softmax and layer norm. Its axes
are the parallel ones, then the reduced ones, and last the one that is vectorised, which may be of either kind. With
reductions it makes several passes over the reduced axes, while they are in cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic, larger, smaller
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    FLOAT64,
    INT32,
    Mask,
    Operand,
    Value,
    Variable,
    call_named,
    constant,
    first_lanes,
    load,
    load_spaced,
    load_strided,
    loop,
    maximum,
    minimum,
    select,
    stack_space,
    store,
    store_spaced,
    store_strided,
    transposed,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import (
    COSTLY,
    EMITTERS,
    IN_STEP,
    OPERAND,
    SCALAR,
    Evaluator,
    Fusion,
    decline_if,
    part_at,
)
from blobflow.runtime.native.nodes import CHECK, REDUCTIONS
from blobflow.runtime.native.tasks import MOVE_WORK, Pointer, Task, unravel
from blobflow.runtime.native.views import View, collapsed

# How a view lies along the vectorised axis: its stride if that is small, or else one of the last two. A TRANSPOSED view
# is contiguous along the rows instead, and is staged.
_BROADCAST, _CONTIGUOUS, _STRIDED, _TRANSPOSED = 0, 1, 5, 6
_ITEM_ELEMENTS = 1 << 12
_BLOCK_BYTES = 1 << 14
_LONG_RUN = 1 << 16  # bytes, from which the C library moves them faster than a loop of vectors
_TILE = 64  # the side of a staged tile
_LONGEST_FLOAT32_SUM = 128  # terms in one lane; a longer sum would drift, so such blocks are added in float64


class _Variant(NamedTuple):
    fusion: Fusion
    lanes: int
    reduced_axes: int  # besides the vectorised one
    reduces_lanes: bool
    sums_widely: bool
    access: tuple[int, ...]  # for each view
    is_swept: tuple[bool, ...]  # for each view, whether it varies along the reduced axes


class _Arguments(NamedTuple):
    views: Any
    scalars: Any
    item_rows: Any
    item_columns: Any
    row_blocks: Any
    column_blocks: Any


def _is_swept(view: View, reduced: Sequence[bool]) -> bool:
    return any(is_it and stride != 0 for is_it, stride in zip(reduced, view.strides, strict=True))


def _vector_axis(views: Sequence[View], stores: int, reduced: Sequence[bool]) -> int:
    """Prefers an axis along which many views are contiguous, unless it would leave most lanes idle."""

    weights = [2] * (len(views) - stores) + [1 if any(reduced) else 3] * stores
    # A view that the reduced axes do not move, such as a channel's scale, is read too seldom to count.
    weights = [
        weight * (_is_swept(view, reduced) or not any(reduced)) for weight, view in zip(weights, views, strict=True)
    ]

    def merit(axis: int) -> tuple[int, int]:
        return sum(weight for weight, view in zip(weights, views, strict=True) if view.strides[axis] == 1), axis

    ranked = sorted(range(len(reduced)), key=merit, reverse=True)
    return next((axis for axis in ranked if views[0].shape[axis] >= 4), ranked[0])


def _access(view: View, axis: int) -> int:
    stride = view.strides[axis]
    return int(stride) if 0 <= stride < (_STRIDED if view.dtype.itemsize >= 4 or LANES == 16 else 2) else _STRIDED


def plan_loop_nest(fusion: Fusion, scalars: Sequence[int], reduced: Sequence[bool], views: Sequence[View]) -> Task:
    """The views have one shape. An output that is reduced has stride 0 along the `reduced` axes."""
    views, kept = collapsed(views, 0, len(reduced), reduced)
    # Two further axes of size 1 stand in where there is no parallel axis, or none at all.
    views = [view.broadcast((1, 1, *view.shape)) for view in views]
    reduced, shape, stores = [False, False, *(reduced[axis] for axis in kept)], views[0].shape, len(fusion.stored)
    if _is_block_move(fusion, scalars, views) and not any(reduced):
        count = ceil_div(shape[-1] * views[0].dtype.itemsize, _BLOCK_BYTES)
        work = math.prod(shape) * MOVE_WORK // 2 * len(views)
        return Task(_move_blocks, None, (views, count), math.prod(shape[:-1]) * count, work)
    vector = _vector_axis(views, stores, reduced)
    swept = [axis for axis in range(len(shape)) if reduced[axis] and axis != vector]
    parallel = [axis for axis in range(2, len(shape)) if not reduced[axis] and axis != vector] or [0]
    access = [_access(view, vector) for view in views]
    if _STRIDED in access:  # the rows go along that view's contiguous axis, so that a tile uses whole cache lines
        parallel.sort(key=lambda axis: views[access.index(_STRIDED)].strides[axis] == 1)
    rows, columns, depth = shape[parallel[-1]], shape[vector], math.prod(shape[axis] for axis in swept)
    for i, view in enumerate(views[: len(views) - stores]):
        is_transposed = access[i] == _STRIDED and view.strides[parallel[-1]] == 1 and view.dtype == FLOAT32
        if is_transposed and not any(reduced) and rows >= LANES // 2 and columns >= LANES // 2:
            access[i] = _TRANSPOSED

    cost = sum(16 if step.name in COSTLY else step.name not in (OPERAND, SCALAR) for step in fusion.steps)
    is_swept = tuple(_is_swept(view, reduced) for view in views)
    busy = [kind for kind, is_it in zip(access, is_swept, strict=True) if is_it or not any(reduced)]
    lanes = 1 if columns == 1 or (_STRIDED in busy and cost < 8) else LANES
    # Further lanes change no sum that one vector holds, nor any that is not across lanes. So those need no guard.
    is_long = (is_symbolic(columns) or columns > LANES) if reduced[vector] else hint_of(columns) >= 8 * LANES
    if lanes > 1 and any(reduced) and is_long and max(access) <= _CONTIGUOUS:
        lanes *= 4 if cost <= 2 and columns >= 32 * LANES else 2  # to hide the latency of the additions
    elif (
        lanes > 1
        and swept
        and not reduced[vector]
        and parallel[1:]
        and {*busy} <= {_BROADCAST, _CONTIGUOUS}
        and cost <= 8
    ):
        lanes *= 4 if columns > 2 * LANES else 2 if columns > LANES else 1  # likewise; other axes give threads items
    elif 1 < lanes < 16 and not any(reduced) and cost >= 16 and max(access) <= _CONTIGUOUS:
        lanes *= IN_STEP if hint_of(columns) >= 4 * IN_STEP * LANES else 1
    if reduced[vector]:
        item_columns = columns
    elif _STRIDED in access and rows > 4 or _TRANSPOSED in access:
        item_columns = _TILE
    else:
        item_columns = larger(_ITEM_ELEMENTS // depth // lanes, 1) * lanes
    item_rows = larger(_ITEM_ELEMENTS // (smaller(item_columns, columns) * depth), 1)
    item_rows = _TILE if _TRANSPOSED in access else item_rows
    terms = depth * (ceil_div(columns, lanes) if reduced[vector] else 1)  # in one lane
    variant = _Variant(
        fusion,
        lanes,
        len(swept),
        reduced[vector],
        any(step.name == "sum" for step in fusion.steps) and terms > _LONGEST_FLOAT32_SUM,
        tuple(access),
        is_swept,
    )
    blocks = ceil_div(rows, item_rows), ceil_div(columns, item_columns)
    views = [view.transpose([*parallel, *swept, vector]) for view in views]
    items = math.prod(shape[axis] for axis in parallel[:-1]) * math.prod(blocks)
    work = math.prod(shape) * (MOVE_WORK // 2 * len(views) + cost) * (1 + 3 * (_STRIDED in busy))
    return Task(_loop_nest, variant, _Arguments(views, scalars, item_rows, item_columns, *blocks), items, work)


def _is_block_move(fusion: Fusion, scalars: Sequence[int], views: Sequence[View]) -> bool:
    """Whether it only copies or zeroes long runs."""
    if len(fusion.steps) != 1 or len(fusion.stored) != 1 or any(is_symbolic(bits) or bits for bits in scalars):
        return False
    return all(v.strides[-1] == 1 for v in views) and hint_of(views[0].shape[-1]) * views[0].dtype.itemsize >= _LONG_RUN


def _move_blocks(frame: Value, first: Value, stop: Value, arguments: Any, variant: None) -> None:
    """An item is a block of a row. The neighbouring ones of a call move together."""
    (*sources, target), blocks = arguments
    for row in loop(first // blocks, (stop + blocks - 1) // blocks):
        at, start = unravel(row, target.shape[:-1]), maximum(first - row * blocks, 0) * _BLOCK_BYTES
        end = minimum((stop - row * blocks) * _BLOCK_BYTES, target.shape[-1] * target.dtype.itemsize)
        move_bytes(target.at(*at) + start, sources[0].at(*at) + start if sources else None, end - start)


def move_bytes(target: Value, source: Value | None, size: Value) -> None:
    """Emits a call of memcpy, or without a source of memset. On long runs they do not read the lines that they fill."""
    name, given = ("memset", constant(0, INT32)) if source is None else ("memcpy", source)
    call_named(name, target.ir.type, target.ir, given.ir, size.ir)


def transpose_tile(
    source: Value, stride: Value, rows: Value, columns: Value, target: Value, width: int, fills: bool = False
) -> None:
    """Emits a copy of floats whose columns are contiguous and `stride` apart, into contiguous rows of `width`.

    Columns past the end are zeros, up to a whole vector, or with `fills` up to the width.
    """
    for column in loop(0, width if fills else columns, LANES):
        for row in loop(0, rows, LANES):
            # Even a masked load is very slow on an unmapped page, so columns past the end take the last one's address.
            mask, starts = first_lanes(rows - row, LANES), (minimum(column + i, columns - 1) for i in range(LANES))
            square = [
                load(source + 4 * row + start * stride, FLOAT32, LANES, mask & (column + i < columns))
                for i, start in enumerate(starts)
            ]
            for i, vector in enumerate(transposed(square)):
                with when(row + i < rows, likely=True):
                    store(target + (row * width + column) * 4, vector, offset=4 * i * width)


def _loop_nest(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    *outer, rows = given.views[0].shape[: -1 - variant.reduced_axes]
    for item in loop(first, stop):
        *coordinates, row_block, column_block = unravel(item, [*outer, given.row_blocks, given.column_blocks])
        top, left = row_block * given.item_rows, column_block * given.item_columns
        height, width = (
            minimum(rows - top, given.item_rows),
            minimum(given.views[0].shape[-1] - left, given.item_columns),
        )
        tiles = []
        for view, access in zip(given.views, variant.access, strict=True):
            start, strides = view.at(*coordinates, top) + left * view.strides[-1], view.strides[len(outer) :]
            if access == _TRANSPOSED:
                transpose_tile(start, strides[-1], height, width, staged := stack_space(4 * _TILE**2), _TILE)
                start, strides = staged, [constant(4 * _TILE), constant(4)]
            tiles.append(Pointer(start, view.dtype, view.shape[len(outer) :], strides))
        for row in loop(0, height):
            _Row(frame, variant, given.scalars, tiles, row).write(width)


class _Row:
    """Emits the work on one row of a tile: its vectors, and for each the passes over the reduced axes."""

    def __init__(
        self, frame: Value, variant: _Variant, scalars: Sequence[Value], tiles: Sequence[Pointer], row: Value
    ) -> None:
        self._frame, self._variant, self._scalars, self._steps = frame, variant, scalars, variant.fusion.steps
        self._views = [part_at(tile, row) for tile in tiles]
        self._outputs = dict(enumerate(variant.fusion.stored, len(tiles) - len(variant.fusion.stored)))
        # For each step: how many passes must come before it, and whether it varies within a pass and across lanes.
        self._stage: list[int] = []
        self._is_swept: list[bool] = []
        self._is_wide: list[bool] = []
        for name, _, arguments in self._steps:
            inputs, reduces = () if name in (OPERAND, SCALAR) else arguments, name in REDUCTIONS
            self._stage.append(max((self._stage[i] for i in inputs), default=0) + reduces)
            is_swept, is_wide = any(self._is_swept[i] for i in inputs), any(self._is_wide[i] for i in inputs)
            self._is_swept.append(variant.is_swept[arguments[0]] if name == OPERAND else is_swept and not reduces)
            self._is_wide.append(variant.access[arguments[0]] != _BROADCAST if name == OPERAND else is_wide or reduces)

    def write(self, width: Value) -> None:
        evaluate = Evaluator(self._variant.fusion, self._scalars, self._reader((), None, None), {})
        for step, is_wide in enumerate(self._is_wide):
            if not (is_wide or self._is_swept[step]):
                evaluate(step)
        if self._variant.reduces_lanes:
            return self._passes(evaluate, width, None, None)
        for column, mask in vectors(0, width, self._variant.lanes):
            self._passes(evaluate.nested(self._reader((), column, mask)), width, column, mask)

    def _passes(self, evaluate: Evaluator, width: Value, column: Any, mask: Mask) -> None:
        is_swept, stash = self._variant.is_swept, self._stash()
        checks = [step for step, instruction in enumerate(self._steps) if instruction.name == CHECK]
        for stage in range(max(self._stage) + 1):
            for step in range(len(self._steps)):
                if self._stage[step] == stage and not self._is_swept[step]:
                    evaluate(step)
            reductions = [i for i, s in enumerate(self._steps) if s.name in REDUCTIONS and self._stage[i] == stage + 1]
            outputs = {view: i for view, i in self._outputs.items() if self._stage[i] == stage}
            swept = {view: step for view, step in outputs.items() if is_swept[view]}
            swept_checks = [step for step in checks if self._stage[step] == stage and self._is_swept[step]]
            for view in outputs.keys() - swept.keys():
                self._store(view, evaluate(outputs[view]), (), column, mask)
            for step in checks:
                if self._stage[step] == stage and step not in swept_checks:
                    decline_if(evaluate(step), self._frame, mask)
            if not (reductions or swept or swept_checks):
                continue
            totals = {step: Variable(self._neutral(step, self._variant.sums_widely)) for step in reductions}
            for block in self._blocks(width, column, mask):
                parts = {
                    step: total if total.dtype == self._steps[step].dtype else Variable(self._neutral(step, False))
                    for step, total in totals.items()
                }
                for at, lane, lanes in block:
                    inner = evaluate.nested(read := self._reader(at, lane, lanes))
                    if stash and self._stage[stash[0]] < stage:
                        inner.known[stash[0]] = read(stash[1])
                    for step, part in parts.items():
                        combined = self._combine(step)(inner(*self._steps[step].arguments).splat(part.lanes), part)
                        part.set(combined if lanes is None else select(lanes, combined, part))
                    for step in swept_checks:
                        decline_if(inner(step), self._frame, lanes)
                    stashed = {stash[1]: stash[0]} if stash and self._stage[stash[0]] == stage else {}
                    for view, value in [(view, inner(step)) for view, step in (swept | stashed).items()]:
                        self._store(view, value, at, lane, lanes)
                for step, total in totals.items():
                    if total is not parts[step]:
                        total.set(total + parts[step].astype(FLOAT64))
            for step, total in totals.items():
                result = total.get().reduced(self._combine(step)) if self._variant.reduces_lanes else total.get()
                evaluate.known[step] = result.astype(self._steps[step].dtype)

    def _blocks(self, width: Value, column: Any, mask: Mask) -> Iterator[Iterator[tuple[Sequence[Value], Any, Mask]]]:
        """Emits one pass over the reduced axes, in blocks that are short enough to be summed in float32.

        A block yields the coordinates of each of its vectors along the reduced axes, its first column, and its mask.
        """
        variant, sizes = self._variant, list(self._views[0].shape[:-1])
        length = width if variant.reduces_lanes else sizes.pop() if sizes else None
        longest = _LONGEST_FLOAT32_SUM * (variant.lanes if variant.reduces_lanes else 1)

        def block(at: Sequence[Value], start: Operand, stop: Any) -> Iterator[tuple[Sequence[Value], Any, Mask]]:
            if variant.reduces_lanes:
                yield from ((at, *vector) for vector in vectors(start, stop, variant.lanes))
            else:
                yield from (((*at, i), column, mask) for i in loop(start, stop))

        if length is None:
            yield iter([((), column, mask)])
            return
        for at in _nested_loops(sizes):
            for start in loop(0, length, longest) if variant.sums_widely else [0]:
                yield block(at, start, minimum(length, start + longest) if variant.sums_widely else length)

    def _stash(self) -> tuple[int, int] | None:
        """Returns a costly step, and an output of the last pass in which it can wait until then, as softmax's exp."""
        last = max(self._stage)
        views = [v for v, step in self._outputs.items() if self._stage[step] == last and self._variant.is_swept[v]]
        views = [view for view in views if self._views[view].dtype == FLOAT32]
        terms = [arguments[0] for name, _, arguments in self._steps if name in REDUCTIONS]
        costly = [step for step in terms if self._steps[step].name in COSTLY and self._is_swept[step]]
        return (costly[-1], views[0]) if costly and views else None

    def _combine(self, step: int) -> Callable[[Value, Value], Value]:
        return EMITTERS[REDUCTIONS[self._steps[step].name]]

    def _neutral(self, step: int, is_wide: bool) -> Value:
        name, dtype, _ = self._steps[step]
        if name == "sum":
            return constant(0, FLOAT64 if is_wide and dtype == FLOAT32 else dtype, self._variant.lanes)
        limits = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
        return constant(limits[name == "min"], dtype, self._variant.lanes)

    def _address(self, view: int, at: Sequence[Value], column: Value | None) -> Value:
        pointer, access = self._views[view], self._variant.access[view]
        start = pointer.at(*at) if self._variant.is_swept[view] else pointer.address
        if column is None or access == _BROADCAST:
            return start
        return start + column * (pointer.strides[-1] if access == _STRIDED else _step(access) * pointer.dtype.itemsize)

    def _reader(self, at: Sequence[Value], column: Value | None, mask: Mask) -> Callable[[int], Value]:
        def read(view: int) -> Value:
            pointer, access, lanes = self._views[view], self._variant.access[view], self._variant.lanes
            if access == _STRIDED:
                return load_strided(self._address(view, at, column), pointer.strides[-1], pointer.dtype, lanes, mask)
            address = self._address(view, at, column)
            return load_spaced(address, _step(access), pointer.dtype, 1 if access == _BROADCAST else lanes, mask)

        return read

    def _store(self, view: int, value: Value, at: Sequence[Value], column: Value | None, mask: Mask) -> None:
        address, access = self._address(view, at, column), self._variant.access[view]
        if access == _STRIDED:
            store_strided(address, self._views[view].strides[-1], value.splat(self._variant.lanes), mask)
        elif access == _BROADCAST:
            store(address, value)
        else:
            store_spaced(address, _step(access), value.splat(self._variant.lanes), mask)


def _step(access: int) -> int:
    return 1 if access == _TRANSPOSED else access


def _nested_loops(sizes: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
    if not sizes:
        yield ()
        return
    for index in loop(0, sizes[0]):
        for rest in _nested_loops(sizes[1:]):
            yield index, *rest
