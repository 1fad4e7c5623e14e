"""Winograd's F(2x2, 3x3): a 2x2 block of results from 16 multiplications for each pair of channels, in place of 36.

An item transforms some blocks of the input, multiplies them by the transformed filters, and transforms the products
back, all within one core's cache. Larger blocks would save more, but lose a digit of precision. The transforms subtract
sums from each other, which turns an infinity into NaN, so a result that is not finite declines the launch.
"""

import math
from collections.abc import Sequence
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
    select,
    store,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.formulas import Epilogue, EpilogueVariant, Parts, Producer
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import Task, unravel
from blobflow.runtime.native.thread_pool import thread_pool
from blobflow.runtime.native.tracing import Tensor
from blobflow.runtime.native.views import Buffer, Sizes, View

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_CACHED_BYTES = 1 << 18  # of an item's transformed input
_LEAST_BLOCKS = 54  # of an item; with fewer, reading large filters again would dominate


def suits_winograd(x: Tensor, w: Tensor, window: Window) -> bool:
    """Whether it applies, and saves enough multiplications to pay for its transforms and larger weights."""
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)) or min(window.output) <= 3:
        return False
    filters, channels = w.shape[:2]
    blocks = x.shape[0] * math.prod(ceil_div(size, 2) for size in window.output)
    return channels * filters >= 16 * (channels + filters) and blocks >= (24 if w.tracer.is_invariant(w) else 128)


def winograd(x: Tensor, w: Tensor, window: Window) -> Tensor:
    """Convolves channels-last images with filters of shape (outputs, channels, 3, 3)."""
    taps, transform = w.transpose(2, 3, 1, 0).reshape(9, -1), x.tracer.tensor(np.kron(_FILTER, _FILTER))
    filters = contract(transform, taps, 1, is_preparation=True).reshape(16, w.shape[1], w.shape[0])
    shape = (x.shape[0], *window.output, w.shape[0])
    y = x.tracer.node(KERNEL, (x.contiguous(1), pack(filters)), _Winograd(window.before, window.output), shape, FLOAT32)
    np.logical_not(np.abs(y) < math.inf).decline_where()  # type: ignore[attr-defined]
    return y


class _Variant(NamedTuple):
    tile: Tile
    epilogue: EpilogueVariant


class _Arguments(NamedTuple):
    x: Any
    panels: Any  # (16, panels, channels, width)
    transformed: Any  # (blocks, 16, channels)
    products: Any  # (blocks, 16, width)
    epilogue: Any
    before: Any
    output: Any  # its height, width and channels
    grid: Any  # the number of samples, and of blocks down and across
    blocks: Any
    item_blocks: Any
    item_panels: Any
    panel_groups: Any


def _scratch(blocks: int, columns: int) -> View:
    """With a cache line between blocks, the rows of a tile do not all fall in one set of the cache."""
    row = ceil_div(columns, LANES) * LANES
    return View(
        Buffer(4 * blocks * (16 * row + 16), is_local=True), FLOAT32, (blocks, 16, row), (16 * row + 16, row, 1)
    )


@dataclass(frozen=True)
class _Winograd(Producer):
    before: Sizes
    output: Sizes

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Parts | None:
        return Parts([0, None], 0, shape[0])

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        x, panels = inputs
        _, count, channels, width = panels.shape
        grid = (x.shape[0], *(ceil_div(size, 2) for size in self.output))
        blocks, threads = math.prod(grid), thread_pool().threads
        tile = tile_for(blocks, width)
        large_filters = 4 * panels.size > 2 * _CACHED_BYTES
        most = max(_LEAST_BLOCKS if large_filters else 0, min(_LEAST_BLOCKS, _CACHED_BYTES // (64 * channels)), 24)
        tiles = ceil_div(blocks, tile.rows)
        groups = ceil_div(tiles, ceil_div(most, tile.rows))
        if not large_filters or count == 1:
            groups = larger(groups, smaller(tiles, 2 * threads))
        item_blocks = ceil_div(tiles, groups) * tile.rows
        # Where there are few blocks, each thread transforms them all, and takes some of the filters.
        item_panels = count if hint_of(groups) >= 2 * threads else ceil_div(count, threads)
        arguments = _Arguments(
            *(x, panels, _scratch(item_blocks, channels), _scratch(item_blocks, width), epilogue.arguments),
            *(self.before, (*self.output, epilogue.views[0].shape[-1]), grid),
            *(blocks, item_blocks, item_panels, ceil_div(count, item_panels)),
        )
        items = ceil_div(blocks, item_blocks) * arguments.panel_groups
        return Task(_convolve, _Variant(tile, epilogue.variant), arguments, items, blocks * panels.size)


def _convolve(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    panels, tile = given.panels, variant.tile
    channels = panels.shape[2]
    for item in loop(first, stop):
        group, panel_group = divmod(item, given.panel_groups)
        start, first_panel = group * given.item_blocks, panel_group * given.item_panels
        count = minimum(given.blocks - start, given.item_blocks)
        for block in loop(0, count):
            _transform_input(given, unravel(start + block, given.grid), given.transformed.at(block))
        for panel in loop(first_panel, minimum(first_panel + given.item_panels, panels.shape[1])):
            for position in loop(0, 16):
                packed, following = panels.at(position, panel), panels.at((position + 1) % 16, panel + position // 15)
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


def _transform_input(given: _Arguments, block: Sequence[Value], target: Value) -> None:
    x, (sample, down, across) = given.x, block
    top, left = down * 2 - given.before[0], across * 2 - given.before[1]
    lines = [(top + i >= 0) & (top + i < x.shape[1]) for i in range(4)]
    cells = [(left + j >= 0) & (left + j < x.shape[2]) for j in range(4)]
    for channel, mask in vectors(0, x.shape[3], LANES):
        corner = x.at(sample, top, left) + 4 * channel
        rows = []
        for i, line in enumerate(lines):
            values = [Variable(constant(0, FLOAT32, LANES)) for _ in cells]
            for j, (cell, value) in enumerate(zip(cells, values, strict=True)):
                with when(line & cell, likely=True):
                    value.set(load(corner + i * x.strides[1] + j * x.strides[2], FLOAT32, LANES, mask))
            rows.append(_forward(*values))
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, result in enumerate(_forward(*column)):
                store(target + 4 * channel + (4 * i + j) * given.transformed.strides[1], result)


def _forward(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, ...]:
    return a - c, b + c, c - b, b - d


def _backward(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, ...]:
    return a + b + c, b - c - d


def _transform_output(
    frame: Value, given: _Arguments, variant: _Variant, block: Sequence[Value], row: Value, panel: Value
) -> None:
    (sample, down, across), (height, width, filters), tile = block, given.output, variant.tile
    left = panel * (tile.vectors * LANES)
    for channel, mask in vectors(left, minimum(left + tile.vectors * LANES, filters), LANES):
        start = given.products.at(row) + 4 * (channel - left)
        products = [load(start, FLOAT32, LANES, offset=position * tile.row_bytes) for position in range(16)]
        for j, column in enumerate(zip(*(_backward(*products[i : i + 4]) for i in range(0, 16, 4)), strict=True)):
            for i, result in enumerate(_backward(*column)):
                line, cell = down * 2 + i, across * 2 + j
                with when((line < height) & (cell < width), likely=True):
                    variant.epilogue.apply(given.epilogue, frame, [(result, (sample, line, cell, channel), mask)])
