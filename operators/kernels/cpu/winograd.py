"""Winograd's convolution by 3x3 filters, which takes fewer multiplications for each pair of channels.

F(2x2, 3x3) gives a 2x2 block of results from 16 in place of 36, and F(4x4, 3x3) a 4x4 block from 36 in place of 144.
The interpolation points decide the rounding error. With those used here, the larger blocks have two to three times the
error of a plain float32 sum, and the smaller ones less than it.

An item transforms some blocks of the input, multiplies them by the transformed filters, and transforms the products
back, all within one core's cache. The transforms subtract sums from each other, which turns an infinity into NaN, so a
result that is not finite declines the launch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.gemm import contract, pack
from blobflow.operators.kernels.cpu.microkernel import STORAGES, VECTOR_BYTES, Tile, multiply_tile, tile_for
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.ir.symbolic import ceil_div, hint_of, larger, smaller
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    Value,
    Variable,
    constant,
    load,
    loop,
    minimum,
    multiply_add,
    select,
    store,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES, REGISTERS
from blobflow.runtime.native.formulas import Epilogue, EpilogueVariant, Partition, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import Task, unravel
from blobflow.runtime.native.thread_pool import thread_pool
from blobflow.runtime.native.tracing import Tensor
from blobflow.runtime.native.views import Buffer, Sizes, View

_NEAR, _FAR = 5 / 8, 3 / 2  # the usual 1 and 2 would give more than twice the error
_POINTS = {2: (0, 1, -1), 4: (0, _NEAR, -_NEAR, _FAR, -_FAR)}  # by the side of a block; infinity comes after them
_LEAST_OUTPUT = {2: 4, 4: 7}  # along a side; in less, too much of the blocks lies outside the image
_LEAST_DEPTH = {2: 16, 4: 10}  # multiply-adds for each number that is transformed
# With fewer blocks, reading the transformed filters, or computing them anew, takes longer than their products.
_LEAST_USES, _LEAST_USES_OF_CHANGING = {2: 3 * LANES // 2, 4: 24}, 128
_CACHED_BYTES = 1 << 18  # of an item's transformed input
_MOST_BLOCKS = 54  # of an item
_LEAST_BLOCKS = max(24, _MOST_BLOCKS * LANES // 16)  # with fewer, reading large filters again would dominate


def block_side(x: Tensor, w: Tensor, window: Window, rivals_bfloat16: bool) -> int | None:
    """Returns the side of the blocks that save enough multiplications to pay for transforms and larger weights."""
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    filters, channels = w.shape[:2]
    is_fixed = w.tracer.is_invariant(w)

    def pays(side: int) -> bool:
        is_deep = channels * filters >= _LEAST_DEPTH[side] * (channels + filters)
        if not is_deep or any(size < _LEAST_OUTPUT[side] for size in window.output):
            return False
        blocks = x.shape[0] * math.prod(ceil_div(size, side) for size in window.output)
        return bool(blocks >= (_LEAST_USES[side] if is_fixed else _LEAST_USES_OF_CHANGING))

    # The larger blocks leave rounding errors beside a blank region, where a gradient of Relu needs exact zeros.
    return next(filter(pays, [4] if rivals_bfloat16 else [4, 2] if is_fixed else [2]), None)


def _filter_transform(side: int) -> Any:
    """Evaluates a filter's line at each point, and divides by the point's distances from the others."""
    points = _POINTS[side]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, [0, 0, 1]])


def winograd(x: Tensor, w: Tensor, window: Window, side: int) -> Tensor:
    """Convolves channels-last images with filters of shape (outputs, channels, 3, 3)."""
    taps, transform = w.transpose(2, 3, 1, 0).reshape(9, -1), np.kron(*[_filter_transform(side)] * 2)
    filters = contract(x.tracer.tensor(transform, FLOAT32), taps, 1, is_preparation=True)
    inputs = x.contiguous(1), pack(filters.reshape(-1, w.shape[1], w.shape[0]))
    shape = (x.shape[0], *window.output, w.shape[0])
    y = x.tracer.node(KERNEL, inputs, _Winograd(side, window.before, window.output), shape, FLOAT32)
    np.logical_not(np.abs(y) < math.inf).decline_where()  # type: ignore[attr-defined]
    return y


class _Variant(NamedTuple):
    side: int
    tile: Tile
    epilogue: EpilogueVariant


class _Arguments(NamedTuple):
    x: Any
    panels: Any  # (positions in a transformed block, panels, channels, width)
    transformed: Any  # (blocks, positions, channels)
    products: Any  # (blocks, positions, width)
    epilogue: Any
    before: Any
    output: Any  # its height, width and channels
    grid: Any  # the number of samples, and of blocks down and across
    blocks: Any
    groups: Any  # of blocks
    item_panels: Any
    panel_groups: Any


def _scratch(blocks: int, positions: int, columns: int) -> View:
    """With a cache line between blocks, the rows of a tile do not all fall in one set of the cache."""
    row = ceil_div(columns, LANES) * LANES
    block = positions * row + 16
    return View(Buffer(4 * blocks * block, is_local=True), FLOAT32, (blocks, positions, row), (block, row, 1))


@dataclass(frozen=True)
class _Winograd(Producer):
    side: int
    before: Sizes
    output: Sizes

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        return Partition([0, None], 0, shape[0])

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        x, panels = inputs
        positions, count, channels, width = panels.shape
        grid = (x.shape[0], *(ceil_div(size, self.side) for size in self.output))
        blocks, threads = math.prod(grid), thread_pool().threads
        tile = tile_for(blocks, width, STORAGES[FLOAT32])
        large_filters = 4 * panels.size > 2 * _CACHED_BYTES
        cached = min(_MOST_BLOCKS, _CACHED_BYTES // (4 * positions * channels))
        tiles = ceil_div(blocks, tile.rows)
        groups = ceil_div(tiles, ceil_div(max(_LEAST_BLOCKS if large_filters else 24, cached), tile.rows))
        if not large_filters or count == 1:
            groups = larger(groups, 2 * threads)
        # Where there are few blocks, each thread transforms them all, and takes some of the filters.
        item_panels = count if hint_of(groups) >= threads else ceil_div(count, threads)
        groups = smaller(tiles, ceil_div(groups, threads) * threads if item_panels == count else groups)
        item_blocks = ceil_div(tiles, groups) * tile.rows
        transformed, products = (_scratch(item_blocks, positions, size) for size in (channels, width))
        arguments = _Arguments(
            *(x, panels, transformed, products, epilogue.arguments),
            *(self.before, (*self.output, epilogue.views[0].shape[-1]), grid),
            *(blocks, groups, item_panels, ceil_div(count, item_panels)),
        )
        items = groups * arguments.panel_groups
        return Task(_convolve, _Variant(self.side, tile, epilogue.variant), arguments, items, blocks * panels.size)


def _convolve(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    panels, tile = given.panels, variant.tile
    channels, positions, tiles = panels.shape[2], (variant.side + 2) ** 2, (given.blocks + (tile.rows - 1)) // tile.rows
    for item in loop(first, stop):
        group, panel_group = divmod(item, given.panel_groups)
        start, end = (i * tiles // given.groups * tile.rows for i in (group, group + 1))
        count, first_panel = minimum(end, given.blocks) - start, panel_group * given.item_panels
        for block in loop(0, count):
            _transform_input(given, variant.side, unravel(start + block, given.grid), given.transformed.at(block))
        for panel in loop(first_panel, minimum(first_panel + given.item_panels, panels.shape[1])):
            for position in loop(0, positions):
                packed = panels.at(position, panel)
                following = panels.at((position + 1) % positions, panel + (position + 1) // positions)
                ahead = Variable(following)
                for row in loop(0, count, tile.rows):
                    sums = [
                        [Variable(constant(0, FLOAT32, LANES)) for _ in range(tile.vectors)] for _ in range(tile.rows)
                    ]
                    rows = [given.transformed.at(minimum(row + i, count - 1), position) for i in range(tile.rows)]
                    upcoming = select(ahead < following + channels * tile.row_bytes, ahead, packed)
                    multiply_tile(sums, rows, lambda step: step * 4, channels, packed, STORAGES[FLOAT32], upcoming)
                    ahead.set(ahead + 64 * channels)
                    for i, totals in enumerate(sums):
                        for j, total in enumerate(totals):
                            store(given.products.at(row + i, position), total, offset=j * VECTOR_BYTES)
            for block in loop(0, count):
                _transform_output(frame, given, variant, unravel(start + block, given.grid), block, panel)


def _transform_input(given: _Arguments, side: int, block: Sequence[Value], target: Value) -> None:
    x, (sample, down, across), span = given.x, block, side + 2
    top, left = down * side - given.before[0], across * side - given.before[1]
    lines = [(top + i >= 0) & (top + i < x.shape[1]) for i in range(span)]
    cells = [(left + j >= 0) & (left + j < x.shape[2]) for j in range(span)]
    for channel, mask in vectors(0, x.shape[3], LANES):
        corner = x.at(sample, top, left) + 4 * channel
        rows = []
        for i, line in enumerate(lines):
            values = [Variable(constant(0, FLOAT32, LANES)) for _ in cells]
            for j, (cell, value) in enumerate(zip(cells, values, strict=True)):
                with when(line & cell, likely=True):
                    value.set(load(corner + i * x.strides[1] + j * x.strides[2], FLOAT32, LANES, mask))
            rows.append(_forward(values))
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, result in enumerate(_forward(column)):
                store(target + 4 * channel + (span * i + j) * given.transformed.strides[1], result)


def _forward(line: Sequence[Value]) -> list[Value]:
    """Transforms a line of the input. A point's coefficients are those of the polynomial with the others as roots."""
    if len(line) == 4:
        a, b, c, d = line
        return [c - a, b + c, c - b, d - b]
    first, last = (
        multiply_add(low, (_NEAR * _FAR) ** 2, multiply_add(middle, -(_NEAR**2 + _FAR**2), high))
        for low, middle, high in (line[::2], line[1::2])
    )
    inner: list[Value] = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = (multiply_add(line[i], -(other**2), line[i + 2]) for i in (2, 1))
        inner += multiply_add(odd, point, even), multiply_add(odd, -point, even)
    return [first, *inner, last]


def _backward(line: Sequence[Value]) -> list[Value]:
    """Transforms a line of products into a line of results."""
    if len(line) == 4:
        a, b, c, d = line
        return [a + b + c, b - c + d]
    a, b, c, d, e, f = line
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return [
        a + even + far_even,
        multiply_add(far_odd, _FAR, odd * _NEAR),
        multiply_add(far_even, _FAR**2, even * _NEAR**2),
        multiply_add(far_odd, _FAR**3, multiply_add(odd, _NEAR**3, f)),
    ]


def _transform_output(
    frame: Value, given: _Arguments, variant: _Variant, block: Sequence[Value], row: Value, panel: Value
) -> None:
    (sample, down, across), (height, width, filters), (side, tile, epilogue) = block, given.output, variant
    left = panel * (tile.vectors * LANES)
    for channel, mask in vectors(left, minimum(left + tile.vectors * LANES, filters), LANES):
        for i, line in _columns_transformed(given.products.at(row) + 4 * (channel - left), side, tile.row_bytes):
            for j, result in enumerate(_backward(line)):
                at = sample, down * side + i, across * side + j, channel
                with when((at[1] < height) & (at[2] < width), likely=True):
                    epilogue.apply(given.epilogue, frame, [(result, at, mask)])


def _columns_transformed(start: Value, side: int, stride: int) -> Iterator[tuple[Value | int, Sequence[Value]]]:
    """Emits the transform of each column of a block's products, and yields the rows that result, with their numbers."""
    span = side + 2
    addresses = [[start + (i * span + j) * stride for i in range(span)] for j in range(span)]
    columns = (_backward([load(address, FLOAT32, LANES) for address in column]) for column in addresses)
    if span * span <= REGISTERS:
        yield from enumerate(zip(*columns, strict=True))
        return
    for column, results in zip(addresses, columns, strict=True):  # in place, since the registers cannot hold them
        for address, result in zip(column, results, strict=False):
            store(address, result)
    for i in loop(0, side):
        yield i, [load(start + i * (span * stride), FLOAT32, LANES, offset=j * stride) for j in range(span)]
