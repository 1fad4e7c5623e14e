"""Pixel rules as machine code for the host, with neighbouring pixels of a row in the lanes of a vector."""

import functools
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from blobflow.operators.images.edits import colors, jobs, loops
from blobflow.operators.images.edits.code import FLOAT64, INT32, INT64, Code, JobRow, Pixel, Raster, Term
from blobflow.operators.images.edits.jobs import Edit, PixelFormat
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit import emitter
from blobflow.runtime.jit.emitter import Value, Variable
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.host_kernel import host_kernel
from blobflow.runtime.native.loop_nests import move_bytes
from blobflow.runtime.native.tasks import Pointer, compiled

_UINT8 = np.dtype(np.uint8)


def _gather(address: Value, index: Value, dtype: DType, unit: DType) -> Value:
    """Loads a `dtype` for each lane, from `index` times the size of `unit` past the address."""
    return emitter.gather(index.astype(INT64) * unit.itemsize + address, dtype)


class HostCode(Code):
    def __init__(self, format: PixelFormat) -> None:
        super().__init__(format)
        self._spare = emitter.stack_space(LANES * 8 * max(4, format.channels))

    def constant(self, number: float, dtype: DType) -> Term:
        return emitter.constant(number, dtype)

    def variable(self, initial: Term, by_pixel: bool = True) -> Term:
        return Variable(initial.splat(LANES) if by_pixel else initial)

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        return emitter.select(condition, a, b)

    def any(self, condition: Term) -> Term:
        return condition.any()

    def floor(self, x: Term) -> Term:
        return emitter.intrinsic("floor", x)

    def when(self, condition: Term) -> AbstractContextManager[None]:
        return emitter.when(condition)

    def loop(self, start: Term, stop: Term) -> Iterator[Term]:
        return emitter.loop(start if isinstance(start, Value) else emitter.constant(start, INT32), stop)

    def load(self, address: Term, dtype: DType, index: Term = 0) -> Term:
        if isinstance(index, Value) and index.lanes > 1:
            return _gather(address, index, dtype, dtype)
        return emitter.load(address, dtype, offset=index * dtype.itemsize)

    def store(self, address: Term, index: Term, value: Term) -> None:
        emitter.store(address, value, offset=index * value.dtype.itemsize)

    def pixels(self, rows: Term, columns: Term) -> Iterator[tuple[Term, Term]]:
        for y in self.loop(0, rows):
            for x in emitter.loop(emitter.constant(0, INT32), columns, LANES):
                self._y, self._x, self._count = y, x, emitter.minimum(columns - x, LANES)
                yield y, emitter.lane_numbers(LANES) + x

    def _planes(self, image: Raster, channels: int) -> tuple[list[Value], int]:
        """The address of each plane of an image, and the channels in one. An HWC image is a single plane."""
        if not self.format.planar:
            return [image.address], channels
        size = image.count.astype(INT64) * self.format.dtype.itemsize
        return [image.address + size * c for c in range(channels)], 1

    def read(self, image: Raster, y: Term, x: Term) -> Pixel:
        index = (y * image.pitch + x).splat(LANES)
        planes, depth = self._planes(image, self.format.channels)
        return [value for plane in planes for value in self._read_plane(plane, depth, index, image.count)]

    def _read_plane(self, address: Value, depth: int, index: Value, count: Value) -> Pixel:
        """Takes one load if the pixels are consecutive, and else gathers. Up to four bytes travel as one int32."""
        dtype, first = self.format.dtype, index.shuffled([0])
        is_packed = dtype == _UINT8 and depth <= 4
        results = [Variable(emitter.constant(0, self.held, LANES)) for _ in range(1 if is_packed else depth)]
        for scattered in emitter.branches(
            (index != emitter.lane_numbers(LANES) + first).any() | (first + LANES > count)
        ):
            if scattered:
                at = emitter.minimum(index, count - 1) * depth
                found = (
                    [self._gather_packed(address, at, count * depth)]
                    if is_packed
                    else [_gather(address, at + c, dtype, dtype) for c in range(depth)]
                )
            else:
                run = emitter.load(address, dtype, LANES * depth, offset=first.astype(INT64) * (depth * dtype.itemsize))
                found = (
                    [run.shuffled([i // 4 * depth + min(i % 4, depth - 1) for i in range(4 * LANES)]).view(INT32)]
                    if is_packed
                    else [run.shuffled(range(c, LANES * depth, depth)) for c in range(depth)]
                )
            for result, value in zip(results, found, strict=True):
                result.set(value.astype(self.held))
        return [(results[0] >> 8 * c) & 255 for c in range(depth)] if is_packed else [each.get() for each in results]

    def _gather_packed(self, address: Value, at: Value, size: Value) -> Value:
        """Loads the four bytes from each offset on, without touching memory past the image's `size` bytes."""
        with emitter.when(size < 4, likely=False):
            for i in range(3):
                byte = emitter.load(address, _UINT8, offset=emitter.minimum(size - 1, i))
                emitter.store(self._spare, byte, offset=i)
        safe = emitter.minimum(at, emitter.maximum(size - 4, 0))
        return _gather(emitter.select(size < 4, self._spare, address), safe, INT32, _UINT8) >> (at - safe) * 8

    def write(self, image: Raster, pixel: Pixel) -> None:
        dtype, (planes, depth) = self.format.dtype, self._planes(image, len(pixel))
        for i, plane in enumerate(planes):
            values = [value.splat(LANES) for value in pixel[i * depth : (i + 1) * depth]]
            address = plane + (self._y * image.pitch + self._x).astype(INT64) * (depth * dtype.itemsize)
            is_whole = self._count == LANES
            target = emitter.select(is_whole, address, self._spare)
            if dtype == _UINT8 and depth <= 4:
                packed = functools.reduce(operator.or_, (value << 8 * c for c, value in enumerate(values))).view(dtype)
                emitter.store(target, packed.shuffled([j // depth * 4 + j % depth for j in range(LANES * depth)]))
            else:
                emitter.store(target, _interleaved([value.astype(dtype) for value in values]))
            with emitter.when(~is_whole):
                move_bytes(address, self._spare, self._count.astype(INT64) * (depth * dtype.itemsize))

    def tally(self, address: Term, bins: list[Term]) -> None:
        for i, vector in enumerate(bins):
            emitter.store(self._spare, vector, offset=4 * LANES * i)
        for lane in self.loop(0, self._count):
            for i in range(len(bins)):
                index = self.load(self._spare, INT32, lane + LANES * i)
                self.store(address, index, self.load(address, INT32, index) + 1)

    def accumulate(self, total: Term, value: Term) -> None:
        total.set(total + emitter.select(emitter.lane_numbers(LANES) < self._count, value, 0))

    def add_to(self, address: Term, total: Term) -> None:
        emitter.store(address, emitter.load(address) + total.get().reduced(Value.__add__))


def _interleaved(vectors: list[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = [i % len(vectors) * LANES + i // len(vectors) for i in range(LANES * len(vectors))]
    return emitter.joined(vectors).shuffled(lanes)


@functools.cache
def _pass_address(format: PixelFormat, sampling: Edit) -> int:
    def edit(address: Value) -> None:
        code = HostCode(format)
        loops.edit(code, JobRow(code, address), sampling)

    return compiled(edit, 1, edit, (format, sampling))


def _run_jobs(format: PixelFormat, table: Pointer) -> None:
    code = HostCode(format)
    for row in emitter.loop(0, table.shape[0]):
        job = JobRow(code, address := table.at(row))
        if format.has_colors:
            with code.when((job.first_color >= Edit.CONTRAST) & (job.first_color <= Edit.AUTOCONTRAST)):
                colors.measure(code, job)
                for channel in code.loop(0, format.channels):
                    colors.tabulate(code, job, channel)
        emitter.call(code.load(address, FLOAT64, jobs.FUNCTION).astype(INT64), address)


def link(format: PixelFormat, table: Array) -> None:
    """Gives each job the address of its kernel. A sampling rule is compiled when a job first needs it."""
    kinds, addresses = table[:, jobs.SAMPLING].astype(np.int64), np.zeros(len(Edit))
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        addresses[kind] = _pass_address(format, Edit(kind))
    table[:, jobs.FUNCTION] = addresses[kinds]


def run(format: PixelFormat, table: Array) -> None:
    """Runs linked jobs in order, without the GIL."""
    host_kernel(_run_jobs, format)(table)
