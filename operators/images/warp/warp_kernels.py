"""Crop, resize, flip and normalise in one pass over an image, on the host. warp.cu is the same for a GPU.

Each output row is first blended from whole source rows, which vectorises, and then along itself, with the
channels of a pixel in the lanes of a vector.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from blobflow.operators.images.warp import warp_table
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at
from blobflow.runtime.jit.numba_internals import cgutils

LANES = 4


def scratch_size(table: Any) -> int:
    """Returns the float32 elements of scratch memory that `warp` needs for any row of this table."""
    height, width, extent, channels = table[
        :, [warp_table.WINDOW, warp_table.WINDOW + 1, warp_table.EXTENT + 1, warp_table.CHANNELS]
    ].max(0)
    return int((3 * width + extent + 8) * channels + 2 * (height + width) + 6 * extent + 16 * LANES)


def _blend(typing: Any, target: Any, source: Any, step: Any, weights: Any, taps: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source, step, weights, taps = arguments
        vector, zeros = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)(None)
        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, taps) as loop:
            pixel = builder.inttoptr(builder.add(source, builder.mul(loop.index, step)), vector.as_pointer())
            weight = builder.load(builder.gep(builder.inttoptr(weights, ir.FloatType().as_pointer()), [loop.index]))
            spread = builder.shuffle_vector(
                builder.insert_element(vector(None), weight, loop.index.type(0)), vector(None), zeros
            )
            builder.store(builder.fadd(builder.load(total), builder.fmul(builder.load(pixel, align=4), spread)), total)
        builder.store(builder.load(total), builder.inttoptr(target, vector.as_pointer()), align=4)
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 5), generate


# Writes to `target` the weighted sum of `taps` vectors that lie `step` bytes apart.
blend: Callable[[int, int, int, int, int], None] = numba.extending.intrinsic(_blend)


@inlined
def _most_taps(window: int, size: int, kind: int) -> int:
    if kind == warp_table.NEAREST or window == size:
        return 1
    if kind == warp_table.AREA:
        return -(-window // size) + 1
    return max(2, -(-2 * window // size)) if kind == warp_table.ANTIALIASED else 2


@inlined
def _weigh(weights: Any, job: Any, axis: int, i: int, kind: int) -> int:
    """Fills in the filter weights of output position `i`, and returns the source position of the first tap."""
    window, size = job[warp_table.WINDOW + axis], job[warp_table.SIZE + axis]
    i = job[warp_table.START + axis] + (job[warp_table.EXTENT + axis] - 1 - i if job[warp_table.FLIP + axis] else i)
    if len(weights) == 1:
        weights[0] = 1
        return int(i if window == size else (2 * i + 1) * window // (2 * size))
    scale = window / size
    centre = (i + 0.5) * scale
    radius = scale / 2 + 0.5 if kind == warp_table.AREA else max(scale, 1.0) if kind == warp_table.ANTIALIASED else 1.0
    first, total = max(0, math.floor(centre - radius + 0.5)), 0.0
    for tap in range(len(weights)):
        weight = max(0.0, radius - abs(first + tap + 0.5 - centre)) if first + tap < window else 0.0
        weight = min(weight, scale, 1.0) if kind == warp_table.AREA else weight
        weights[tap] = weight
        total += weight
    for tap in range(len(weights)):  # normalising gives the taps inside an edge more weight, as in Pillow
        weights[tap] *= np.float32(1 / total)
    return first


@inlined
def _blend_rows(row: Any, address: int, pitch: int, weights: Any, like: Any) -> None:
    taps = len(weights)
    while weights[taps - 1] == 0:  # a row with no weight may lie outside the image
        taps -= 1
    for tap in range(0, taps, 2):
        other = min(tap + 1, taps - 1)
        a = array_at(address + tap * pitch, len(row), like.dtype.type)
        b = array_at(address + other * pitch, len(row), like.dtype.type)
        wa, wb = weights[tap], weights[other] if other > tap else np.float32(0)
        if tap:
            for i in range(len(row)):
                row[i] += np.float32(a[i]) * wa + np.float32(b[i]) * wb
        elif other:
            for i in range(len(row)):
                row[i] = np.float32(a[i]) * wa + np.float32(b[i]) * wb
        else:
            for i in range(len(row)):
                row[i] = np.float32(a[i])


@inlined
def _blend_columns(line: Any, row: Any, firsts: Any, weights: Any, taps: int, channels: int) -> None:
    for x in range(len(firsts)):
        for lane in range(0, channels, LANES):  # lanes past the last channel are overwritten by the next pixel
            blend(
                line + 4 * (x * channels + lane),
                row + 4 * (firsts[x] * channels + lane),
                4 * channels,
                weights + 4 * x * taps,
                taps,
            )


@inlined
def _write(target: Any, step: int, line: Any, channels: int, count: int, norm: Any, whole: bool) -> None:
    mean, scale, shift = norm[0], norm[1], norm[2]
    for x in range(count):
        value = line[np.uint64(x * channels)]
        value = ((np.floor(value + np.float32(0.5)) if whole else value) - mean) * scale + shift
        if target.itemsize == 1:
            target[np.uint64(x * step)] = np.int32(min(max(value, np.float32(0)), np.float32(255)) + np.float32(0.5))
        else:
            target[np.uint64(x * step)] = value


@jit
def warp(table: Any, kind: int, norms: Any, like_source: Any, like_target: Any, scratch: Any) -> None:
    """Renders each row of `table` (see warp_table.py) with the filter `kind`.

    `norms` has a mean, a scale and a shift for each channel, or one row for all. The `like` arrays only give dtypes.
    """
    whole = like_source.itemsize == 1  # resized uint8 pixels are rounded before they are normalised
    for j in range(len(table)):
        job = table[j]
        height, width, channels = job[warp_table.EXTENT], job[warp_table.EXTENT + 1], job[warp_table.CHANNELS]
        if not (height and width and channels):
            continue
        taps = _most_taps(job[warp_table.WINDOW + 1], job[warp_table.SIZE + 1], kind)
        down = scratch[: _most_taps(job[warp_table.WINDOW], job[warp_table.SIZE], kind)]
        rest = scratch[len(down) :]
        firsts, rest = array_at(int(np.int64(rest.ctypes.data)), width, np.int32), rest[width:]
        across, rest = rest[: width * taps], rest[width * taps :]
        line, rest = rest[: width * channels + LANES], rest[width * channels + LANES :]
        for x in range(width):
            firsts[x] = _weigh(across[x * taps : (x + 1) * taps], job, 1, x, kind)
        left, right = min(firsts[0], firsts[width - 1]), max(firsts[0], firsts[width - 1]) + taps
        rest[: (right - left) * channels + LANES] = 0  # taps past the edge have weight 0, but must not read NaN
        row = rest[: (min(right, job[warp_table.WINDOW + 1]) - left) * channels]
        line_at, across_at = np.int64(line.ctypes.data), np.int64(across.ctypes.data)
        row_at = np.int64(row.ctypes.data) - 4 * left * channels
        source, pitch = (
            job[warp_table.SOURCE] + left * channels * like_source.itemsize,
            job[warp_table.PITCH] * like_source.itemsize,
        )
        step, unchanged = (
            job[warp_table.PIXEL_STEP],
            job[warp_table.WINDOW + 1] == job[warp_table.SIZE + 1] and not job[warp_table.FLIP + 1],
        )
        pixels = row if unchanged else line
        for y in range(height):
            _blend_rows(row, source + _weigh(down, job, 0, y, kind) * pitch, pitch, down, like_source)
            # The common cases are spelt out, so that the compiler can unroll and vectorise them.
            if unchanged:
                pass
            elif channels == 3 and taps == 2:
                _blend_columns(line_at, row_at, firsts, across_at, 2, 3)
            elif channels == 3 and taps == 3:
                _blend_columns(line_at, row_at, firsts, across_at, 3, 3)
            elif channels == 3 and taps == 4:
                _blend_columns(line_at, row_at, firsts, across_at, 4, 3)
            elif channels == 1 and taps == 1:
                for x in range(width):
                    line[x] = row[np.uint64(firsts[x] - left)]
            else:
                _blend_columns(line_at, row_at, firsts, across_at, taps, channels)
            interleaved = step == channels and job[warp_table.CHANNEL_STEP] == 1 and len(norms) == 1
            for c in range(1 if interleaved else channels):
                at = (
                    job[warp_table.TARGET]
                    + (y * job[warp_table.ROW_STEP] + c * job[warp_table.CHANNEL_STEP]) * like_target.itemsize
                )
                target = array_at(at, (width - 1) * step + (channels if interleaved else 1), like_target.dtype.type)
                norm = norms[min(job[warp_table.FIRST_CHANNEL] + c, len(norms) - 1)]
                if interleaved or channels == step == 1:
                    _write(target, 1, pixels, 1, width * channels, norm, whole)
                elif channels == 3 and step == 1:
                    _write(target, 1, pixels[c:], 3, width, norm, whole)
                else:
                    _write(target, step, pixels[c:], channels, width, norm, whole)
