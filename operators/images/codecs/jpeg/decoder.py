"""Joins the stages into one kernel, which takes a row of MCUs through all of them while it is in the cache."""

import math
from collections.abc import Sequence

from blobflow.operators.images.codecs.headers import Header
from blobflow.operators.images.codecs.jpeg import huffman, pixels
from blobflow.operators.images.codecs.jpeg.huffman import BLOCK_BYTES, LOOKUP_BYTES, UINT8, Lookup, Scan
from blobflow.operators.images.codecs.jpeg.tables import HUFFMAN_BYTES, QUANTIZERS_AT, tables_of
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import (
    INT64,
    Value,
    Variable,
    branches,
    call_named,
    constant,
    load,
    loop,
    maximum,
    minimum,
    select,
    stack_space,
    store,
    when,
    while_loop,
)
from blobflow.runtime.jit.llvm import LANES, has_feature
from blobflow.runtime.native.host_kernel import HostKernel, allocated
from blobflow.runtime.native.tasks import Pointer

# For a smaller file, building the lookup tables takes longer than they save. Without AVX2, libjpeg-turbo is faster.
LEAST_BYTES = 8192 if has_feature("avx2") else math.inf

_LEAST_WIDTH = 5  # libjpeg does not interpolate the chroma of a narrower image
_RING_ROWS = 32  # of each component's levels: two rows of MCUs
_MARGIN = 64  # bytes on either side of such a row, for the neighbours of its ends and for whole vectors
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9


def decode_window(data: bytes, header: Header, is_bgr: bool, target: Array, window: Sequence[int]) -> bool:
    """Fills at least a window (top, left, height, width) of `target`, which is contiguous uint8 for the whole image.

    Returns False if the file must go to libjpeg-turbo. The call releases the GIL.
    """
    if not (header.tables and header.width >= _LEAST_WIDTH and (tables := tables_of(header.tables))):
        return False
    shape = header.sampling, header.height, header.width
    scan = data, header.scan_at, len(data), tables.restart_interval
    return not _decode_jpeg(target, is_bgr, *scan, tables.packed, *shape, *window)


@HostKernel
def _decode_jpeg(
    target: Pointer, is_bgr: Value, data: Value, scan_at: Value, size: Value, interval: Value, *image: Value
) -> Value:
    return _Decoder(*image).emit(data + scan_at, data + size, interval, target.address, is_bgr != 0)


class _Decoder:
    """Emits the kernel. `across` and `down` are 1 along an axis on which chroma has half the resolution, and else 0."""

    def __init__(self, tables: Value, sampling: Value, height: Value, width: Value, *window: Value) -> None:
        self.tables, self.height, self.width = tables, height, width
        self.across, self.down = (sampling >> 4) - 1, (sampling & 15) - 1
        self.top, self.left = maximum(window[0], 0), maximum(window[1], 0) & -2
        self.bottom, self.right = minimum(window[0] + window[2], height), minimum(window[1] + window[3], width)
        self.luma_blocks = constant(1) << self.across + self.down
        self.mcu_bytes, self.columns = (self.luma_blocks + 2) * BLOCK_BYTES, (width - 1 >> 3 + self.across) + 1
        self.pitch = (self.columns << 3 + self.across) + 2 * _MARGIN
        self.rows_needed = self._mcus(self.top, self.bottom, height, self.down)
        self.columns_needed = self._mcus(self.left, self.right, width, self.across)

    @staticmethod
    def _mcus(start: Value, stop: Value, length: Value, halved: Value) -> tuple[Value, Value]:
        """The range of MCUs that some pixels depend on, with the neighbours that chroma is interpolated from."""
        return maximum(start - halved, 0) >> 3 + halved, (minimum(stop + halved, length) - 1 >> 3 + halved) + 1

    def emit(self, start: Value, end: Value, interval: Value, target: Value, is_bgr: Value) -> Value:
        """Returns 1 if the file is declined, and else 0."""
        row_bytes = self.columns * self.mcu_bytes
        sizes = (
            constant(2 * LOOKUP_BYTES),
            end - start + huffman.SCAN_OVERRUN,
            row_bytes + huffman.BLOCKS_OVERRUN * BLOCK_BYTES,
            3 * _RING_ROWS * self.pitch,
        )
        with allocated(*sizes) as (self.lookups, unstuffed, self.blocks, self.levels):
            for is_chroma in loop(0, 2):
                self._lookup(is_chroma).build()
            scan, row, written = Scan(start, end, unstuffed), Variable(0), Variable(self.top)
            self.predictions, self.mcus_left, self.intervals = stack_space(3 * 8), Variable(0), Variable(0)
            with while_loop(lambda: (row < self.rows_needed[1]) & ~scan.failed):
                is_needed = row >= self.rows_needed[0]
                with when(is_needed):
                    call_named("memset", row_bytes.ir.type, self.blocks.ir, constant(0).ir, row_bytes.ir)
                self._decode_row(scan, row, interval)
                with when(is_needed & ~scan.failed):
                    self._transform_row(row, scan.failed)
                    # A row's last line of pixels needs the next row's chroma.
                    ready = select(row + 1 == self.rows_needed[1], self.bottom, (row + 1 << 3 + self.down) - self.down)
                    for y in loop(written.get(), ready):
                        self._write_line(y, target + 3 * y * self.width, is_bgr)
                    written.set(maximum(written, ready))
                row.set(row + 1)
        return scan.failed.astype(INT64)

    def _lookup(self, is_chroma: Value) -> Lookup:
        dc_table = self.tables + is_chroma * (2 * HUFFMAN_BYTES)
        return Lookup(dc_table, dc_table + HUFFMAN_BYTES, self.lookups + is_chroma * LOOKUP_BYTES)

    def _component(self, block: Value) -> Value:
        return maximum(block - self.luma_blocks + 1, 0)

    def _line(self, component: Value | int, y: Value) -> Value:
        return self.levels + (component * _RING_ROWS + (y & _RING_ROWS - 1)) * self.pitch + _MARGIN

    def _decode_row(self, scan: Scan, row: Value, interval: Value) -> None:
        column = Variable(0)
        with while_loop(lambda: (column < self.columns) & ~scan.failed):
            with when(self.mcus_left == 0, likely=False):
                remaining = ((self.height - 1 >> 3 + self.down) + 1 - row) * self.columns - column
                is_last = (interval == 0) | (interval >= remaining)
                expected = select(is_last, _END_OF_IMAGE, _FIRST_RESTART + (self.intervals & 7))
                marker = scan.begin_interval()
                scan.failed.set(scan.failed | (marker != expected))
                self.mcus_left.set(select(is_last, remaining, interval))
                self.intervals.set(self.intervals + 1)
                store(self.predictions, constant(0, INT64, 3))
            for block in loop(0, self.luma_blocks + 2):
                component = self._component(block)
                target = self.blocks + column * self.mcu_bytes + block * BLOCK_BYTES
                prediction = self.predictions + 8 * component
                store(prediction, scan.decode_block(self._lookup(minimum(component, 1)), target, load(prediction)))
            scan.check_position()
            self.mcus_left.set(self.mcus_left - 1)
            column.set(column + 1)

    def _transform_row(self, row: Value, failed: Variable) -> None:
        for column in loop(*self.columns_needed):
            for block in loop(0, self.luma_blocks + 2):
                component = self._component(block)
                y = select(component == 0, (row << self.down) + (block >> self.across), row)
                x = select(component == 0, (column << self.across) + (block & self.across), column)
                source = self.blocks + column * self.mcu_bytes + block * BLOCK_BYTES
                quantizers = self.tables + QUANTIZERS_AT + 64 * component
                overflows = pixels.write_block(source, quantizers, self._line(component, 8 * y) + 8 * x, self.pitch)
                failed.set(failed | overflows)
        for y in loop(8 * row, 8 * (row + self.across)):  # chroma that is interpolated repeats at both edges
            for line in (self._line(1, y), self._line(2, y)):
                last = line + (self.width - 1 >> 1)
                store(line - 1, load(line, UINT8))
                store(last + 1, load(last, UINT8))

    def _write_line(self, y: Value, target: Value, is_bgr: Value) -> None:
        near = y >> self.down
        far = minimum(maximum(near + self.down * (2 * (y & 1) - 1), 0), self.height - 1 >> self.down)
        luma, chroma = self._line(0, y), [(self._line(c, near), self._line(c, far)) for c in (1, 2)]
        for is_halved in branches(self.across != 0):
            for x in loop(self.left, self.right, LANES):
                cb, cr = (
                    pixels.upsampled(a + (x >> 1), b + (x >> 1), self.down != 0)
                    if is_halved
                    else pixels.levels_at(a + x)
                    for a, b in chroma
                )
                pixels.write_pixels(target + 3 * x, self.width - x, pixels.levels_at(luma + x), cb, cr, is_bgr)
