"""A matrix product with packed weights, whose rows are windows of an image that is read where it lies.

Each result adds its terms in one order, however the work is cut into items, chunks and tiles.
"""

import math
from typing import NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, team
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, aligned_zeros, bounds, pieces
from blobflow.operators.kernels.cpu.tile_kernels import TILES, Tile, multiply_tile
from blobflow.operators.kernels.cpu.vector_kernels import (
    LANES,
    WIDTH,
    float_at,
    int_at,
    load,
    put_float,
    put_int,
    splat,
    stack_space,
    store,
)
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Epilogue, scaled

_MOST_ROWS = 240  # of an item
_TABLE_ROWS = _MOST_ROWS + max(tile.rows for tile in TILES)
_PACKED_STEPS = 256  # of an item
_CHUNK_BYTES = 1 << 16  # of weights, which serve all the item's rows before the next are read
_CACHED_BYTES = 1 << 18  # what may be expected to stay in a core's own cache

_table, _partial_sums = stack_space(8 * _TABLE_ROWS), stack_space(4 * TILES[0].width * _TABLE_ROWS)


class Grid(NamedTuple):
    """Where the rows of a matrix are, in floats: one at each sample, line and cell."""

    start: int
    sample: int
    line: int
    cell: int


class _Plan(NamedTuple):
    rows: int
    lines: int
    cells: int
    x_start: int  # a Grid, in bytes
    x_sample: int
    x_line: int
    x_cell: int
    y_start: int
    y_sample: int
    y_line: int
    y_cell: int
    offsets: int
    steps: int
    chunk: int  # steps
    columns: int  # of one group
    group_panels: int
    panels: int
    vectors: int  # a Tile
    tile_rows: int
    few_rows: int
    item_rows: int
    item_panels: int
    row_blocks: int
    panel_blocks: int
    by_panel: int  # whether neighbouring items share their weights, and not their rows
    low: float
    high: float


def _multiply(plan: _Plan, arrays: Addresses, item: int) -> None:
    x, weights, residual, y = arrays[0], arrays[1], arrays[2], arrays[3]
    if plan.by_panel:
        panel_block, row_block = item // plan.row_blocks, item % plan.row_blocks
    else:
        row_block, panel_block = item // plan.panel_blocks, item % plan.panel_blocks
    first = row_block * plan.item_rows
    rows, row_bytes = min(plan.item_rows, plan.rows - first), 4 * LANES * plan.vectors
    sources, targets, held, sums = _table(), _table(), _table(), _partial_sums()
    sample, line, cell = first // (plan.lines * plan.cells), first // plan.cells % plan.lines, first % plan.cells
    for row in range(rows + plan.few_rows):  # past the end, the last row is computed again
        put_int(sources + 8 * row, x + plan.x_start + sample * plan.x_sample + line * plan.x_line + cell * plan.x_cell)
        put_int(targets + 8 * row, y + plan.y_start + sample * plan.y_sample + line * plan.y_line + cell * plan.y_cell)
        put_int(held + 8 * row, sums + row * row_bytes)
        if row + 1 < rows:
            cell += 1
            if cell == plan.cells:
                cell, line = 0, line + 1
                if line == plan.lines:
                    line, sample = 0, sample + 1

    for panel in range(panel_block * plan.item_panels, min((panel_block + 1) * plan.item_panels, plan.panels)):
        group, column = panel // plan.group_panels, panel % plan.group_panels * LANES * plan.vectors
        bias = weights + panel * (plan.steps + 1) * row_bytes
        for step in range(0, max(plan.steps, 1), plan.chunk):
            steps, chunk = min(plan.chunk, plan.steps - step), bias + (step + 1) * row_bytes
            ahead, is_last, row = chunk + steps * row_bytes, step + steps == plan.steps, 0
            while row < rows:
                height = plan.tile_rows if rows - row >= plan.tile_rows else plan.few_rows
                arguments = (
                    sources + 8 * row,
                    plan.offsets + 8 * (group * plan.steps + step),
                    steps,
                    chunk,
                    ahead if ahead < chunk + 2 * steps * row_bytes else chunk,
                    sums + row * row_bytes if step else bias,
                    row_bytes if step else 0,
                    (targets if is_last else held) + 8 * row,
                    4 * (group * plan.columns + column) if is_last else 0,
                    residual - y if is_last and residual else 0,
                    plan.columns - column if is_last else row_bytes,
                    plan.low if is_last else _NO_LOW,
                    plan.high if is_last else _NO_HIGH,
                )
                multiply_tile(height, plan.vectors, arguments)
                row, ahead = row + height, ahead + 64 * steps


_NO_LOW, _NO_HIGH = np.float32(-math.inf), np.float32(math.inf)


def _tile_for(columns: int) -> Tile:
    # A narrower tile needs more loads for each product, which counts as a fraction of a register more.
    return min(TILES, key=lambda tile: pieces(columns, tile.width) * (tile.vectors + 0.3))


def packed(matrices: Array, bias: Array, scale: Array | None) -> Array:
    """For weights of shape (groups, columns, *steps): panels as wide as a tile, each headed by its bias."""
    groups, columns, *steps = matrices.shape
    width = _tile_for(columns).width
    panels = aligned_zeros((groups, pieces(columns, width), 1 + math.prod(steps), width))
    for panel, first in enumerate(range(0, columns, width)):
        part, target = slice(first, first + width), panels[:, panel, :, : columns - first]
        target[:, 0] = bias.reshape(groups, columns)[:, part]
        target[:, 1:] = matrices[:, part].reshape(groups, target.shape[2], math.prod(steps)).swapaxes(1, 2)
        if scale is not None:
            target[:, 1:] = scaled(target[:, 1:], scale.reshape(groups, 1, columns)[..., part])
    return panels


class _PackingPlan(NamedTuple):
    step_offsets: int
    column_offsets: int
    steps: int
    columns: int  # of one group
    group_panels: int
    width: int
    blocks: int  # of steps, in a panel
    adjacent: int  # whether the columns lie side by side


def _pack(plan: _PackingPlan, arrays: Addresses, item: int) -> None:
    panel, first = item // plan.blocks, item % plan.blocks * _PACKED_STEPS
    column = panel % plan.group_panels * plan.width
    offsets = plan.column_offsets + 8 * (panel // plan.group_panels * plan.columns + column)
    count, bias = min(plan.width, plan.columns - column), arrays[1] + 4 * panel * (plan.steps + 1) * plan.width
    for i in range(0, 0 if first else plan.width, WIDTH):
        store(bias + 4 * i, plan.width - i, splat(0))
    for step in range(first, min(first + _PACKED_STEPS, plan.steps)):
        source, target = arrays[0] + int_at(plan.step_offsets + 8 * step), bias + 4 * (step + 1) * plan.width
        if plan.adjacent and plan.width % WIDTH == 0:
            for i in range(0, plan.width, WIDTH):
                store(target + 4 * i, WIDTH, load(source + int_at(offsets) + 4 * i, max(0, count - i)))
        else:
            for i in range(plan.width):
                put_float(target + 4 * i, float_at(source + int_at(offsets + 8 * i)) if i < count else _ZERO)


_ZERO = np.float32(0)


class Packing(KernelJob):
    """`packed` without a bias, for a matrix that is new at each run. Called with it, and with room for `floats`.

    An element's offset in floats is that of its step plus that of its column, which is given by group.
    """

    def __init__(self, steps: Array, columns: Array) -> None:
        self._offsets = [4 * np.ascontiguousarray(offsets, np.int64) for offsets in (steps, columns)]
        (groups, count), blocks = columns.shape, pieces(len(steps), _PACKED_STEPS)
        width, adjacent = _tile_for(count).width, bool((np.diff(columns) == 1).all())
        panels, tables = pieces(count, width), (offsets.ctypes.data for offsets in self._offsets)
        self.floats = groups * panels * (len(steps) + 1) * width
        plan = _PackingPlan._make((*tables, len(steps), count, panels, width, blocks, adjacent))
        super().__init__(_pack, plan, groups * panels * blocks, MOVE_WORK * self.floats * (1 if adjacent else 4))


class Gemm(KernelJob):
    """Called with X, the packed weights, the residual or None, and Y.

    `counts` are the samples, lines and cells. `offsets` has, for each group and step, the distance in floats from a
    row's start in X. Each group gives `columns` results, which lie side by side in Y.
    """

    def __init__(
        self, counts: tuple[int, int, int], x: Grid, y: Grid, offsets: Array, columns: int, epilogue: Epilogue
    ) -> None:
        self._offsets = 4 * np.ascontiguousarray(offsets, np.int64)
        (groups, steps), rows, tile = offsets.shape, math.prod(counts), _tile_for(columns)
        panels = groups * pieces(columns, tile.width)
        panel_bytes, wanted = 4 * tile.width * max(steps, 1), 8 * team().threads  # items, so that all finish together
        item_panels = min(panels, max(1, _CACHED_BYTES // panel_bytes))
        by_panel = panels * tile.width > rows  # whichever is larger, the weights or X, is read by one core only
        if by_panel:
            item_panels = min(item_panels, pieces(panels, wanted))
        panel_blocks = pieces(panels, item_panels)
        most_rows = _MOST_ROWS if item_panels == 1 else _MOST_ROWS // 5  # for many panels, rows stay in the first cache
        row_blocks = max(pieces(rows, most_rows), min(pieces(wanted, panel_blocks), pieces(rows, 4 * tile.rows)))
        item_rows = pieces(pieces(rows, row_blocks), tile.rows) * tile.rows
        row_blocks = pieces(rows, item_rows)
        plan = _Plan._make(
            (
                *(rows, *counts[1:]),
                *(4 * distance for distance in (*x, *y)),
                *(self._offsets.ctypes.data, steps, pieces(max(steps, 1), pieces(panel_bytes, _CHUNK_BYTES))),
                *(columns, panels // groups, panels, *tile),
                *(item_rows, item_panels, row_blocks, panel_blocks, by_panel),
                *bounds(epilogue),
            )
        )
        super().__init__(_multiply, plan, row_blocks * panel_blocks, rows * panels * tile.width * (steps + 8))
