"""The one GEMM: cache-blocked and threaded, over a strided A and a packed B, with a fused epilogue.

A's rows and its reduction (K) dimension may each span several axes. So a row can be a window of an image, and a
convolution is this GEMM on an im2col matrix that is only a view. B is packed into panels as wide as the microkernel's
tile. Each result adds its terms in order however the work is cut, so the number of threads does not change it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from blobflow.operators.kernels.cpu.microkernel import (
    STORAGES,
    VECTOR_BYTES,
    WIDEST_PANEL,
    Tile,
    multiply_tile,
    panel_width,
    tile_for,
)
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic, larger, never_one, smaller
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT32,
    INT64,
    Value,
    Variable,
    branches,
    constant,
    first_lanes,
    lane_numbers,
    load,
    load_strided,
    loop,
    minimum,
    prefetch,
    select,
    stack_space,
    store,
    vectors,
    when,
    while_loop,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.jit.vector_math import BFLOAT16, bfloat16_pair
from blobflow.runtime.native.formulas import Epilogue, EpilogueVariant, Partition, Producer
from blobflow.runtime.native.loop_nests import transpose_tile
from blobflow.runtime.native.nodes import KERNEL
from blobflow.runtime.native.tasks import MOVE_WORK, Banding, Pointer, Task, unravel
from blobflow.runtime.native.thread_pool import thread_pool
from blobflow.runtime.native.tracing import Tensor
from blobflow.runtime.native.views import Sizes, View, collapsed

_MAX_ROWS = 240  # of an item
_ROWS_IN_L1 = 48  # of an item that has several panels
_MAX_STEPS = 768  # of a chunk of K, whose packed panel serves all of an item's rows before the next is read
_CACHED_BYTES = 1 << 17  # of B, for one item
_PACKED_STEPS = 128  # of an item of packing
_MOST_THIN_WEIGHTS = 1 << 20  # a larger B is bound by memory, and is not worth packing in a second way
_TABLE_LANES = 8
_TRANSFER_COST = 8  # of reading what another core has written, in reads of a weight


def pack(b: Tensor, storage: DType = FLOAT32, is_thin: bool = False) -> Tensor:
    """Cuts (..., K, N) into panels, (..., panels, K, width), whose last is filled up with zeros.

    For A of a narrower `storage` type, neighbours along K share an element. A last pair is filled up with zero.
    """
    if b.dtype != FLOAT32:
        raise Untraceable
    width = panel_width(b.shape[-1], STORAGES[storage], is_thin)
    is_paired = storage == BFLOAT16
    shape = (*b.shape[:-2], never_one(ceil_div(b.shape[-1], width)), ceil_div(b.shape[-2], 1 + is_paired), width)
    panels = b.tracer.node(KERNEL, (b,), _Pack(), shape, INT32 if is_paired else FLOAT32)
    if STORAGES[storage].sums == INT32:
        together, bits = 4 // storage.itemsize, 8 * storage.itemsize
        *lower, joined = (panels[..., i::together, :].astype(INT32) for i in range(together))
        for part in reversed(lower):
            joined = joined * (1 << bits) + part.astype(f"u{storage.itemsize}")
        return joined.contiguous(3)
    return panels


def contract(a: Tensor, b: Tensor, row_axes: int, rows_first: bool = False, is_preparation: bool = False) -> Tensor:
    """Multiplies A, which is (*batch, *rows, *K), by B, which is (*batch, K, N) or broadcasts to that.

    The result is (*batch, M, N), or (M, *batch, N) with `rows_first`.
    """
    if a.dtype not in STORAGES:
        raise Untraceable
    batch = a.shape[: b.ndim - 2]
    rows, kernel = math.prod(a.shape[len(batch) :][:row_axes]), _Gemm(len(batch), row_axes, rows_first, is_preparation)
    panels = pack(b, a.dtype, is_thin=not is_symbolic(rows) and rows <= 2 and hint_of(b.size) <= _MOST_THIN_WEIGHTS)
    shape = (rows, *batch, b.shape[-1]) if rows_first else (*batch, rows, b.shape[-1])
    inputs = a, panels.broadcast_to((*batch, *panels.shape[-3:]))
    return a.tracer.node(KERNEL, inputs, kernel, shape, STORAGES[a.dtype].sums)


def contract_in_place(a: Tensor, b: Tensor, depth: Sequence[tuple[int, int, int]], columns: int) -> Tensor:
    """Multiplies A, which is (M, K), by overlapping windows of each sample of B, which are not packed.

    The `depth` axes of those make up K, as `Tensor.windows` takes them. The columns lie along B's last axis, which must
    have room for WIDEST_PANEL more. The result is (samples, M, columns).
    """
    if a.dtype != FLOAT32:
        raise Untraceable
    samples, last = b.shape[0], b.ndim - 1
    panels = b.contiguous(1).windows(
        [(0, samples, 1), (last, ceil_div(columns, WIDEST_PANEL), WIDEST_PANEL), *depth, (last, WIDEST_PANEL, 1)]
    )
    inputs = a.broadcast_to((samples, *a.shape)), panels
    return a.tracer.node(KERNEL, inputs, _Gemm(1, 1, False, False), (samples, a.shape[0], columns), FLOAT32)


class _PackVariant(NamedTuple):
    width: int
    contiguous_axis: int | None


@dataclass(frozen=True)
class _Pack(Producer):
    fuses = False
    is_preparation = True

    def plan(self, inputs: Sequence[View], epilogue: Epilogue) -> Task:
        (b,), (panels,) = inputs, epilogue.views
        axis = next((axis for axis in (-1, -2) if b.strides[axis] == 1), None)
        blocks = ceil_div(b.shape[-2], _PACKED_STEPS)
        items, work = math.prod(panels.shape[:-2]) * blocks, MOVE_WORK * panels.size * (1 if axis == -1 else 2)
        return Task(_pack, _PackVariant(panels.shape[-1], axis), (b, panels, blocks), items, work)

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        axis = next((axis for axis, size in enumerate(shape[:-3]) if size != 1), None)
        return None if axis is None else Partition([axis], axis, 1, shape[axis + 1] if axis + 4 < len(shape) else 1)


def _pack(frame: Value, first: Value, stop: Value, arguments: Any, variant: _PackVariant) -> None:
    """An item is a block of one panel's steps."""
    b, panels, blocks = arguments
    is_paired = panels.dtype != FLOAT32
    for item in loop(first, stop):
        *batch, panel, block = unravel(item, [*panels.shape[:-2], blocks])
        top, left = block * _PACKED_STEPS, panel * variant.width
        steps, columns = minimum(b.shape[-2] - top, _PACKED_STEPS), minimum(b.shape[-1] - left, variant.width)
        source = Pointer(b.at(*batch, top, left), FLOAT32, (steps, columns), b.strides[-2:])
        target = panels.at(*batch, panel, top // (1 + is_paired))
        if variant.contiguous_axis != -2:
            _copy_rows(source, target, variant.width, is_paired, variant.contiguous_axis == -1)
            continue
        # Floats are transposed straight into the panel. Pairs are made from a transposed copy on the stack.
        staged = stack_space(_PACKED_STEPS * 4 * variant.width) if is_paired else target
        transpose_tile(source.address, b.strides[-1], steps, columns, staged, variant.width, fills=True)
        if is_paired:
            strides = constant(4 * variant.width), constant(4)
            _copy_rows(source._replace(address=staged, strides=strides), target, variant.width, True, True)


def _copy_rows(source: Pointer, target: Value, width: int, is_paired: bool, is_dense: bool) -> None:
    """Emits a copy of a matrix into rows of `width`, filled up with zeros. Two rows may become one of pairs."""
    (steps, columns), together = source.shape, 1 + is_paired

    def read(step: Value, column: int) -> Value:
        start, mask = source.at(minimum(step, steps - 1), column), first_lanes(columns - column, LANES) & (step < steps)
        if is_dense:
            return load(start, FLOAT32, LANES, mask)
        return load_strided(start, source.strides[1], FLOAT32, LANES, mask)

    for step in loop(0, steps, together):
        for column in range(0, width, LANES):
            values = bfloat16_pair(read(step, column), read(step + 1, column)) if is_paired else read(step, column)
            store(target + step // together * (4 * width), values, offset=4 * column)


class _Variant(NamedTuple):
    tile: Tile
    batch_axes: int
    row_axes: int
    is_chunked: bool
    is_banded: bool
    is_masked: bool  # whether a tile that is cut off at the right is finished in registers too
    prefetches_rows: bool
    epilogue: EpilogueVariant


class _Arguments(NamedTuple):
    a: Any  # (*batch, *rows, *K)
    panels: Any  # (*batch, panels, *K, width); with several axes of K, they are a view, and A has only one
    epilogue: Any  # its views are (*batch, M, N)
    rows: Any
    columns: Any
    chunk: Any
    item_rows: Any  # if banded
    item_panels: Any
    row_blocks: Any
    panel_blocks: Any
    by_panel: Any  # whether consecutive items share their panels rather than their rows


@dataclass(frozen=True)
class _Gemm(Producer):
    batch_axes: int
    row_axes: int
    rows_first: bool
    is_preparation: bool

    def parts(self, inputs: Sequence[View], shape: Sizes) -> Partition | None:
        a, batch = inputs[0], self.batch_axes
        axes = range(batch, batch + self.row_axes) if self.rows_first else range(batch + self.row_axes)
        axis = next((axis for axis in axes if a.shape[axis] != 1), None)
        if axis is None:
            return None
        if axis < batch:
            return Partition([axis, axis], axis, a.shape[axis], a.shape[axis + 1] if axis + 1 < batch else 1)
        is_sample = axis == batch and self.row_axes > 2
        return Partition([axis, None], 0 if self.rows_first else batch, a.shape[axis] if is_sample else 1)

    def banding(self, inputs: Sequence[View], shape: Sizes) -> Banding | None:
        a, panels = inputs
        is_one_product = math.prod(a.shape[: self.batch_axes]) == 1 and len(panels.shape) == self.batch_axes + 3
        return (
            Banding(partial(self.plan, is_banded=True), math.prod(shape[:-1]), panels.shape[-2])
            if is_one_product
            else None
        )

    def plan(self, inputs: Sequence[View], epilogue: Epilogue, is_banded: bool = False) -> Task:
        (a, panels), batch, threads = inputs, self.batch_axes, thread_pool().threads
        if self.rows_first:
            order = [*range(1, batch + 1), 0, batch + 1]
            epilogue = epilogue._replace(views=[view.transpose(order) for view in epilogue.views])
        if (together := 4 // a.dtype.itemsize) > 1:
            a = a.strided((*a.shape[:-1], a.shape[-1] // together), (*a.strides[:-1], together))
        (a,), _ = _at_least_one(a, batch + self.row_axes, len(a.shape))
        (a,), row_axes = _at_least_one(a, batch, batch + self.row_axes)
        samples, (count, *depth, width) = panels.shape[:batch], panels.shape[batch:]
        steps = math.prod(depth)
        rows = math.prod(a.shape[batch : batch + row_axes])
        tile = tile_for(rows, width, STORAGES[a.dtype], has_table=len(a.shape) > batch + row_axes + 1)

        columns = epilogue.views[0].shape[-1]
        # Split by rows, every core reads all of B. Split by panels, they read each other's parts of A and the result.
        exchanged = rows * (hint_of(a.shape[-1]) + hint_of(columns) // threads)
        margin = larger(hint_of(steps) * hint_of(columns) - _TRANSFER_COST * exchanged, 12 * threads - rows)
        by_panel = smaller(larger(margin, 0), 1)  # 0 or 1, with no guard on the number of rows
        splits = (_split(way, math.prod(samples), rows, count, width * steps, tile) for way in (False, True))
        item_rows, item_panels, blocks, panel_blocks = (x + by_panel * (y - x) for x, y in zip(*splits, strict=True))
        arguments = _Arguments(
            *(a, panels, epilogue.arguments, rows, columns, ceil_div(steps, ceil_div(steps, _MAX_STEPS))),
            *(item_rows, item_panels, blocks, panel_blocks, by_panel),
        )
        is_chunked = is_symbolic(steps) or steps > _MAX_STEPS
        is_masked = LANES == 16 and (is_symbolic(columns) or columns % width != 0)  # masks are slow before AVX-512
        # With one panel, each part of a volume is used so briefly that waiting for it would take half the time.
        is_volume = a.dtype == FLOAT32 and self.row_axes > 3 and hint_of(count) == 1
        variant = _Variant(tile, batch, row_axes, is_chunked, is_banded, is_masked, is_volume, epilogue.variant)
        items = rows if is_banded else math.prod(samples) * blocks * arguments.panel_blocks
        work = math.prod(samples) * (rows + 4) * count * width * (steps + epilogue.work)
        return Task(_multiply, variant, arguments, items, work)


def _split(by_panel: bool, samples: int, rows: int, panels: int, panel_size: int, tile: Tile) -> Sizes:
    """Returns an item's most rows and its panels, and the numbers of blocks of rows and of panels.

    They only share out the work, so examples of the sizes may choose them.
    """
    threads, count = thread_pool().threads, hint_of(panels)
    wanted = ceil_div(8 * threads, hint_of(samples))  # items that balance the load
    item_panels = min(max(1, _CACHED_BYTES // (4 * hint_of(panel_size))), ceil_div(count, wanted if by_panel else 1))
    most_tiles = (_MAX_ROWS if item_panels == 1 else _ROWS_IN_L1) // tile.rows
    least_blocks, tiles = ceil_div(wanted, ceil_div(count, item_panels)), ceil_div(rows, tile.rows)
    blocks = larger(ceil_div(tiles, most_tiles), smaller(least_blocks, ceil_div(tiles, 4)))
    if not (by_panel and count >= threads):
        blocks = smaller(ceil_div(blocks, threads) * threads, tiles)
    return most_tiles * tile.rows, item_panels, blocks, ceil_div(panels, item_panels)


def _at_least_one(view: View, start: int, stop: int) -> tuple[list[View], int]:
    """Merges these axes where their strides allow it, but leaves one. Returns the view, and how many there are."""
    (merged,), kept = collapsed([view], start, stop)
    if kept:
        return [merged], len(kept)
    shape, strides = (
        (*sizes[:start], size, *sizes[start:]) for sizes, size in ((merged.shape, 1), (merged.strides, 0))
    )
    return [merged.strided(shape, strides)], 1


def _fill_table(
    table: Value, start: Value | int, first: Value, count: Value, sizes: Sequence[Value], strides: Sequence[Value]
) -> None:
    """Emits a table of the addresses of `count` elements from `first` on. It may write _TABLE_LANES more."""
    done = Variable(0)
    with while_loop(lambda: done < count):
        coordinates = unravel(first + done, sizes)
        run, address = minimum(sizes[-1] - coordinates[-1], count - done), start
        for coordinate, stride in zip(coordinates, strides, strict=True):
            address = coordinate * stride + address
        addresses = lane_numbers(_TABLE_LANES).astype(INT64) * strides[-1] + address
        for i in loop(0, run, _TABLE_LANES):
            store(table + (done + i) * 8, addresses + i * strides[-1])
        done.set(done + run)


def _blocks(first: Value, stop: Value, given: _Arguments, variant: _Variant) -> Iterator[tuple[Any, ...]]:
    """Emits the loop over items. Yields each one's batch coordinates, its range of rows and its range of panels."""
    batch_sizes, count, height = (
        given.a.shape[: variant.batch_axes],
        given.panels.shape[variant.batch_axes],
        variant.tile.rows,
    )
    if variant.is_banded:  # an item is one row
        for top in loop(first, stop, given.item_rows):
            yield [constant(0)] * len(batch_sizes), top, minimum(top + given.item_rows, stop), 0, count
        return
    for item in loop(first, stop):
        *batch, block = unravel(item, [*batch_sizes, given.row_blocks * given.panel_blocks])
        major, minor = divmod(block, select(given.by_panel != 0, given.row_blocks, given.panel_blocks))
        down, left = (
            select(given.by_panel != 0, minor, major),
            select(given.by_panel != 0, major, minor) * given.item_panels,
        )
        top, bottom = (i * ((given.rows + height - 1) // height) // given.row_blocks * height for i in (down, down + 1))
        yield batch, top, minimum(bottom, given.rows), left, minimum(left + given.item_panels, count)


def _multiply(frame: Value, first: Value, stop: Value, given: _Arguments, variant: _Variant) -> None:
    """An item is a block of rows times a block of panels. Between chunks of K, its sums wait on the stack."""
    a, panels, tile, batch_axes = given.a, given.panels, variant.tile, variant.batch_axes
    rows_of, depth_of = slice(batch_axes, batch_axes + variant.row_axes), slice(batch_axes + variant.row_axes, None)
    sources, offsets = stack_space(8 * (_MAX_ROWS + 2 * _TABLE_LANES)), stack_space(8 * (_MAX_STEPS + _TABLE_LANES))
    waiting = stack_space(tile.row_bytes * (_MAX_ROWS + tile.rows if variant.is_chunked else tile.rows))
    # Where K has several axes, in A or in B, a table holds each step's offset.
    is_packed = len(panels.shape) == batch_axes + 3
    tabled, axes = (a, depth_of) if is_packed else (panels, slice(batch_axes + 1, -1))
    storage = STORAGES[a.dtype]
    has_table, tabled_step = len(tabled.shape[axes]) > 1, Variable(-1)
    all_steps = math.prod(panels.shape[batch_axes + 2 : -1], start=panels.shape[batch_axes + 1])

    def look_up(index: Value) -> Value:
        return load(offsets, offset=index * 8)

    for batch, top, bottom, first_panel, stop_panel in _blocks(first, stop, given, variant):
        rows = bottom - top
        _fill_table(sources, a.at(*batch), top, rows, a.shape[rows_of], a.strides[rows_of])
        store(sources + rows * 8, load(sources + rows * 8 - 8).splat(_TABLE_LANES))  # for the last tile's spare rows
        for panel in loop(first_panel, stop_panel):
            for step in loop(0, all_steps, given.chunk) if variant.is_chunked else [constant(0)]:
                steps, packed = (
                    minimum(all_steps - step, given.chunk),
                    panels.at(*batch, panel, step if is_packed else None),
                )
                if has_table:
                    with when(tabled_step != step):
                        _fill_table(offsets, 0, step, steps, tabled.shape[axes], tabled.strides[axes])
                        tabled_step.set(step)

                def offset_of(index: Value, step: Value = step) -> Value:
                    return look_up(index) if has_table and is_packed else (step + index) * a.strides[-1]

                ahead, chunk_bytes = Variable(packed + steps * tile.row_bytes), steps * tile.row_bytes
                for row in loop(0, rows, tile.rows):
                    held = waiting + row * tile.row_bytes if variant.is_chunked else waiting
                    sums = [
                        [Variable(constant(0, storage.sums, LANES)) for _ in range(tile.vectors)]
                        for _ in range(tile.rows)
                    ]
                    if variant.is_chunked:
                        with when(step > 0):
                            for offset, total in enumerate(total for totals in sums for total in totals):
                                total.set(load(held, storage.sums, LANES, offset=offset * VECTOR_BYTES))
                    starts = [load(sources + row * 8, offset=8 * i) for i in range(tile.rows)]
                    if variant.prefetches_rows:
                        _prefetch_tile(sources + minimum(row + tile.rows, rows - 1) * 8, tile.rows, steps, offset_of)
                    upcoming = select(ahead < packed + 2 * chunk_bytes, ahead, packed)
                    reach = (upcoming, None) if is_packed else (None, look_up)
                    multiply_tile(sums, starts, offset_of, steps, packed, storage, *reach)
                    ahead.set(ahead + 64 * steps)
                    corner = (*batch, top + row, panel * (tile.vectors * LANES))
                    _finish(frame, given, variant, sums, held, corner, bottom, step + steps == all_steps)


def _prefetch_tile(table: Value, rows: int, steps: Value, offset_of: Callable[[Value], Value]) -> None:
    """Emits prefetches of a tile's part of A. `table` has the addresses of its rows."""
    starts = [load(table, offset=8 * i) for i in range(rows)]
    for step in loop(0, steps, 16):
        offset = offset_of(step)
        for start in starts:
            prefetch(start, 2, offset)


def _finish(
    frame: Value,
    given: _Arguments,
    variant: _Variant,
    sums: Sequence[Sequence[Value]],
    held: Value,
    corner: Sequence[Value],
    end: Value,
    is_last: Value,
) -> None:
    """Emits a tile's epilogue. A short one works on a whole tile in registers, and otherwise the sums go to `held`."""
    (*batch, top, left), tile, epilogue = corner, variant.tile, variant.epilogue
    bottom, right = minimum(top + tile.rows, end), minimum(left + tile.vectors * LANES, given.columns)
    is_whole = is_last & (bottom == top + tile.rows)
    is_whole = is_whole if variant.is_masked else is_whole & (right == left + tile.vectors * LANES)
    for in_registers in branches(is_whole) if epilogue.is_short else [False]:
        if in_registers:
            lines, columns = [top + i for i in range(tile.rows)], [left + j * LANES for j in range(tile.vectors)]
            masks = [first_lanes(right - column, LANES) if variant.is_masked else None for column in columns]
            cells = itertools.product(range(tile.rows), range(tile.vectors))
            results = [(sums[i][j], (*batch, lines[i], columns[j]), masks[j]) for i, j in cells]
            epilogue.apply(given.epilogue, frame, results)
            continue
        for offset, total in enumerate(total for totals in sums for total in totals):
            store(held, total, offset=offset * VECTOR_BYTES)
        with when(is_last):
            # A long formula takes several vectors at once: a row of the tile where masks are fast, or else a column.
            across = tile.vectors if LANES == 16 and not epilogue.is_short else 1
            down = tile.rows if LANES < 16 and not epilogue.is_short else 1
            for column, mask in vectors(left, right, LANES * across):
                height = down if mask is None else 1
                for row in loop(top, bottom, height):
                    lines = [minimum(row + i, bottom - 1) if i else row for i in range(height)]
                    sources = (held + (line - top) * tile.row_bytes + (column - left) * 4 for line in lines)
                    parts = (load(source, sums[0][0].dtype, LANES * across) for source in sources)
                    results = [(part, (*batch, line, column), mask) for part, line in zip(parts, lines, strict=True)]
                    epilogue.apply(given.epilogue, frame, results)
