"""Crop, resize, flip and normalise an image in one call, on the host. warp.cu is the same for a GPU.

Like Pillow, it filters along one axis and then the other, and for uint8 rounds after each, in fixed point. To filter
along rows it transposes a block of them, so that the lanes of a vector hold one element of each.
"""

import functools
import operator
from collections.abc import Iterator

from blobflow.operators.images.warp import warp_table
from blobflow.operators.images.warp.taps import FRACTION_BITS, Taps
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT32,
    Mask,
    Operand,
    Value,
    Variable,
    branches,
    constant,
    load,
    loop,
    maximum,
    minimum,
    select,
    store,
    transposed,
    vectors,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.host_kernel import allocated, host_kernel
from blobflow.runtime.native.loop_nests import move_bytes
from blobflow.runtime.native.tasks import Pointer

_VECTOR = 4 * LANES  # in bytes
_GROUP = 3  # the vectors that share one walk over the taps


def warp(table: Array, norms: Array, source: DType, target: DType) -> None:
    """Renders each row of `table` (see warp_table.py). Both arrays are contiguous.

    `norms` has a mean, a scale and a shift for each channel, or one row for all.
    """
    host_kernel(_warp, source, target)(table, norms)


def _warp(source: DType, target: DType, table: Pointer, norms: Pointer) -> None:
    for row in loop(0, table.shape[0]):
        job = [load(table.at(row), offset=8 * column) for column in range(warp_table.COLUMNS)]
        with when(job[warp_table.EXTENT] * job[warp_table.EXTENT + 1] * job[warp_table.CHANNELS] > 0):
            _Warp(job, source, target, norms.address, norms.shape[0]).emit()


def _padded(size: Value) -> Value:
    """A size in bytes as whole vectors, with room for a group of vectors to run past its end."""
    return (size // _VECTOR + _GROUP + 1) * _VECTOR


class _Warp:
    """Emits the code for one row of the table."""

    def __init__(self, job: list[Value], source: DType, target: DType, norms: Value, norm_rows: Value) -> None:
        self.job, self.source, self.target, self.norms, self.norm_rows = job, source, target, norms, norm_rows
        self.is_fixed, self.packing = source.itemsize == 1, 4 // source.itemsize
        self.summed = INT32 if self.is_fixed else FLOAT32
        self.channels, self.width = job[warp_table.CHANNELS], job[warp_table.EXTENT + 1]
        self.elements = self.width * self.channels

    def emit(self) -> None:
        job, size = self.job, self.source.itemsize
        down, across = (Taps(job, axis, self.summed) for axis in (0, 1))
        line_bytes = _padded(self.elements * size)
        with allocated(down.bytes, across.bytes, line_bytes, 12 * self.elements + _VECTOR) as spaces:
            down.fill(spaces[0])
            across.fill(spaces[1])
            pitch, read = job[warp_table.PITCH] * size, (across.stop - across.start) * self.channels
            corner = job[warp_table.SOURCE] + down.start * pitch + across.start * self.channels * size
            filters = (job[warp_table.WINDOW + 1] != job[warp_table.SIZE + 1]) | (job[warp_table.FLIP + 1] != 0)
            down_first = filters & (job[warp_table.VERTICAL_FIRST] != 0)
            rows = select(down_first, job[warp_table.EXTENT], down.stop - down.start)
            read_bytes = _padded((read + across.most * self.channels) * size)
            widening = _VECTOR // size  # an element becomes a vector
            sizes = LANES * read_bytes, widening * read_bytes, widening * line_bytes, (rows + LANES) * line_bytes
            with allocated(*(select(filters, each, 0) for each in sizes)) as (staged, columns, results, middle):
                for first in loop(0, select(filters, rows, 0), LANES):
                    for y in loop(first, minimum(first + LANES, rows)):
                        self._make_row(staged + (y - first) * read_bytes, read, corner, pitch, y, down, down_first)
                    self._to_columns(columns, staged, read_bytes, read * size)
                    self._filter_rows(results, columns, across)
                    self._to_rows(middle + first * line_bytes, line_bytes, results)
                image, pitch = select(filters, middle, corner), select(filters, line_bytes, pitch)
                for y in self._written_rows(*spaces[2:]):
                    self._make_row(spaces[2], self.elements, image, pitch, y, down, ~down_first)

    def _make_row(
        self, target: Value, elements: Value, image: Value, pitch: Value, y: Value, down: Taps, filters: Value
    ) -> None:
        """Copies row `y` of an image, or if `filters`, computes that row of the image filtered along its columns."""
        first, count, weights = down.of(select(filters, y, 0))
        source = image + select(filters, first, y) * pitch
        for is_copy in branches(~filters | (count == 1)):
            if is_copy:
                move_bytes(target, source, elements * self.source.itemsize)
            else:
                self._filter_columns(target, elements, source, pitch, count, weights)

    def _to_columns(self, columns: Value, staged: Value, pitch: Value, count: Value) -> None:
        """Turns `count` bytes of LANES rows into a vector for each element."""
        for at in loop(0, count, _VECTOR):
            words = transposed([load(staged + row * pitch + at, INT32, LANES) for row in range(LANES)])
            target = columns + at * (LANES * self.packing)
            for i, word in enumerate(words):
                for j in range(self.packing):
                    store(
                        target, (word >> 8 * j) & 255 if self.is_fixed else word, None, (i * self.packing + j) * _VECTOR
                    )

    def _to_rows(self, rows: Value, pitch: Value, results: Value) -> None:
        """The inverse of `_to_columns`. Each result already fits its element."""
        for at in loop(0, self.elements * self.source.itemsize, _VECTOR):
            source = results + at * (LANES * self.packing)
            parts = [load(source, INT32, LANES, None, i * _VECTOR) for i in range(LANES * self.packing)]
            words = [
                functools.reduce(operator.or_, (parts[i + j] << 8 * j for j in range(self.packing)))
                for i in range(0, len(parts), self.packing)
            ]
            for row, vector in enumerate(transposed(words)):
                store(rows + row * pitch + at, vector)

    def _sums(self, count: int) -> list[Variable]:
        half = 1 << FRACTION_BITS - 1 if self.is_fixed else 0
        return [Variable(constant(half, self.summed, LANES)) for _ in range(count)]

    def _finished(self, total: Variable) -> Value:
        return minimum(maximum(total >> FRACTION_BITS, 0), 255) if self.is_fixed else total.get()

    def _filter_rows(self, results: Value, columns: Value, across: Taps) -> None:
        step = self.channels * _VECTOR
        for x in loop(0, self.width):
            first, count, weights = across.of(x)
            for channel in loop(0, self.channels, _GROUP):  # the next pixel overwrites what lies past the last channel
                sums, source = self._sums(_GROUP), columns + first * step + channel * _VECTOR
                # A constant count is predicted better, but a weight of 0 would not hide a float that is not finite.
                for tap in loop(0, across.most if self.is_fixed else count):
                    weight = load(weights + 4 * tap, self.summed)
                    for i, total in enumerate(sums):
                        total.set(total + load(source + tap * step, self.summed, LANES, None, i * _VECTOR) * weight)
                for i, total in enumerate(sums):
                    store(results + x * step + channel * _VECTOR, self._finished(total), None, i * _VECTOR)

    def _filter_columns(
        self, line: Value, elements: Value, source: Value, pitch: Value, count: Value, weights: Value
    ) -> None:
        def filter_at(at: Value, vector_count: int, mask: Mask) -> None:
            sums, size = self._sums(vector_count), self.source.itemsize
            for tap in loop(0, count):
                weight, row = load(weights + 4 * tap, self.summed), source + tap * pitch + at * size
                for i, total in enumerate(sums):
                    total.set(
                        total + load(row, self.source, LANES, mask, i * LANES * size).astype(self.summed) * weight
                    )
            for i, total in enumerate(sums):
                store(line + at * size, self._finished(total).astype(self.source), None, i * LANES * size)

        grouped = elements - elements % (_GROUP * LANES)
        for at in loop(0, grouped, _GROUP * LANES):
            filter_at(at, _GROUP, None)
        for at, mask in vectors(grouped, elements, LANES):
            filter_at(at, 1, mask)

    def _norm(self, channel: Operand) -> list[Value]:
        row = minimum(self.job[warp_table.FIRST_CHANNEL] + channel, self.norm_rows - 1)
        return [load(self.norms + 12 * row, FLOAT32, offset=4 * i) for i in range(3)]

    def _normalized(self, value: Value, mean: Value, scale: Value, shift: Value) -> Value:
        value = (value.astype(FLOAT32) - mean) * scale + shift
        if self.target == FLOAT32:
            return value
        return (minimum(select(value > 0, value, 0), 255) + 0.5).astype(INT32).astype(self.target)

    def _written_rows(self, line: Value, element_norms: Value) -> Iterator[Value]:
        """Emits the loop over output rows. It yields y, and then writes what the caller has left in `line`."""
        step, channel_step = self.job[warp_table.PIXEL_STEP], self.job[warp_table.CHANNEL_STEP]
        size, out_size, channels = self.source.itemsize, self.target.itemsize, self.channels
        keeps_order = (step == channels) & ((channel_step == 1) | (channels == 1))
        to_planes = (step == 1) & (channels == 3)
        with when(keeps_order):
            for c in loop(0, channels):
                norm = self._norm(c)
                for element in loop(c, self.elements, channels):
                    for i, number in enumerate(norm):
                        store(element_norms + 4 * (i * self.elements + element), number)
        for y in loop(0, self.job[warp_table.EXTENT]):
            yield y
            row = self.job[warp_table.TARGET] + y * self.job[warp_table.ROW_STEP] * out_size
            with when(keeps_order):
                for at, mask in vectors(0, self.elements, LANES):
                    norm = [load(element_norms + 4 * (i * self.elements + at), FLOAT32, LANES) for i in range(3)]
                    store(
                        row + at * out_size, self._normalized(load(line + at * size, self.source, LANES), *norm), mask
                    )
            with when(to_planes):
                norms = [self._norm(c) for c in range(3)]
                for x, mask in vectors(0, self.width, LANES):
                    pixels = load(line + x * (3 * size), self.source, 3 * LANES)
                    for i, norm in enumerate(norms):
                        value = self._normalized(pixels.shuffled(range(i, 3 * LANES, 3)), *norm)
                        store(row + (x + i * channel_step) * out_size, value, mask)
            with when(~(keeps_order | to_planes)):
                for c in loop(0, channels):
                    norm = self._norm(c)
                    for x in loop(0, self.width):
                        value = self._normalized(load(line + (x * channels + c) * size, self.source), *norm)
                        store(row + (x * step + c * channel_step) * out_size, value)
