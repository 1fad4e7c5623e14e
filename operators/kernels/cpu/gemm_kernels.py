"""A cache-blocked, multithreaded GEMM, Y = X @ W, with packed weights and a fused epilogue.

X is indirect: a row is a start address plus a table of offsets, one for each step along the reduction (K) dimension,
so it can be a window of an image. W is packed into panels, each as wide as the microkernel's tile. A work item is a
block of rows times a block of panels, and it goes through K in chunks that fit in cache.

Each result adds its terms in the same order however the work is cut, so the thread count does not change it.
"""

import math
from typing import NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.job_kernels import Addresses, KernelJob, thread_pool
from blobflow.operators.kernels.cpu.layout import MOVE_WORK, aligned_zeros, bounds, ceil_div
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

_MAX_ROWS = 240  # of an item
_TABLE_ROWS = _MAX_ROWS + max(tile.rows for tile in TILES)
_PACKED_STEPS = 256  # of an item
_CHUNK_BYTES = 1 << 16  # of packed weights that serve all of an item's rows before the next are read
_CACHED_BYTES = 1 << 18  # what is expected to stay in a core's L2 cache

_table, _partial_sums = stack_space(8 * _TABLE_ROWS), stack_space(4 * TILES[0].width * _TABLE_ROWS)


class Grid(NamedTuple):
    """Where a matrix's rows start: a first offset, and strides for the samples, lines and cells, all in floats."""

    start: int
    sample: int
    line: int
    cell: int


class _Plan(NamedTuple):
    """The parameters of `_multiply`."""

    rows: int
    lines: int
    cells: int
    x_start: int  # X's Grid and then Y's, in bytes
    x_sample: int
    x_line: int
    x_cell: int
    y_start: int
    y_sample: int
    y_line: int
    y_cell: int
    offsets: int
    steps: int
    chunk: int  # steps in one chunk of K
    columns: int  # of one group
    group_panels: int
    panels: int
    vectors: int  # this and the next two are the Tile
    tile_rows: int
    few_rows: int
    item_rows: int
    item_panels: int
    row_blocks: int
    panel_blocks: int
    by_panel: int  # whether consecutive items share their panels rather than their rows
    low: float
    high: float


def _multiply(plan: _Plan, arrays: Addresses, item: int) -> None:
    """Computes one work item of Y. Partial sums stay on the stack, and the last chunk applies the epilogue."""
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
    # A narrower tile needs more loads per multiply-add, which is counted as 0.3 of a register.
    return min(TILES, key=lambda tile: ceil_div(columns, tile.width) * (tile.vectors + 0.3))


def pack_weights(matrices: Array, bias: Array, scale: Array | None) -> Array:
    """Packs weights of shape (groups, columns, *steps) into panels, times `scale`. A panel's first row is its bias."""
    groups, columns, *steps = matrices.shape
    width = _tile_for(columns).width
    panels = aligned_zeros((groups, ceil_div(columns, width), 1 + math.prod(steps), width))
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
    """`pack_weights` without a bias, as a parallel job, for a matrix that is new at each run.

    Call it with the matrix, and with scratch memory of `floats` floats. An element's offset in the matrix, in floats,
    is `steps[step] + columns[group, column]`.
    """

    def __init__(self, steps: Array, columns: Array) -> None:
        self._offsets = [4 * np.ascontiguousarray(offsets, np.int64) for offsets in (steps, columns)]
        (groups, count), blocks = columns.shape, ceil_div(len(steps), _PACKED_STEPS)
        width, adjacent = _tile_for(count).width, bool((np.diff(columns) == 1).all())
        panels, tables = ceil_div(count, width), (offsets.ctypes.data for offsets in self._offsets)
        self.floats = groups * panels * (len(steps) + 1) * width
        plan = _PackingPlan._make((*tables, len(steps), count, panels, width, blocks, adjacent))
        super().__init__(_pack, plan, groups * panels * blocks, MOVE_WORK * self.floats * (1 if adjacent else 4))


class Gemm(KernelJob):
    """A GEMM of fixed shape. Call it with X, the packed weights, the residual or None, and Y.

    `counts` is (samples, lines, cells), whose product is the number of rows. `offsets[group, step]` is the distance in
    floats from a row's start in X. Each group gives `columns` results, which lie side by side in Y.
    """

    def __init__(
        self, counts: tuple[int, int, int], x: Grid, y: Grid, offsets: Array, columns: int, epilogue: Epilogue
    ) -> None:
        self._offsets = 4 * np.ascontiguousarray(offsets, np.int64)
        (groups, steps), rows, tile = offsets.shape, math.prod(counts), _tile_for(columns)
        panels = groups * ceil_div(columns, tile.width)
        panel_bytes, wanted = (
            4 * tile.width * max(steps, 1),
            8 * thread_pool().threads,
        )  # `wanted` items balance the load
        item_panels = min(panels, max(1, _CACHED_BYTES // panel_bytes))
        by_panel = panels * tile.width > rows  # whichever is larger, the weights or X, is read by one core only
        if by_panel:
            item_panels = min(item_panels, ceil_div(panels, wanted))
        panel_blocks = ceil_div(panels, item_panels)
        most_rows = _MAX_ROWS if item_panels == 1 else _MAX_ROWS // 5  # fewer rows stay in L1 across panels
        row_blocks = max(ceil_div(rows, most_rows), min(ceil_div(wanted, panel_blocks), ceil_div(rows, 4 * tile.rows)))
        item_rows = ceil_div(ceil_div(rows, row_blocks), tile.rows) * tile.rows
        row_blocks = ceil_div(rows, item_rows)
        plan = _Plan._make(
            (
                *(rows, *counts[1:]),
                *(4 * distance for distance in (*x, *y)),
                *(self._offsets.ctypes.data, steps, ceil_div(max(steps, 1), ceil_div(panel_bytes, _CHUNK_BYTES))),
                *(columns, panels // groups, panels, *tile),
                *(item_rows, item_panels, row_blocks, panel_blocks, by_panel),
                *bounds(epilogue),
            )
        )
        super().__init__(_multiply, plan, row_blocks * panel_blocks, rows * panels * tile.width * (steps + 8))
