"""Convolution and its two gradients: channels-last, by an implicit GEMM, Winograd's algorithm or sliding windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.kernels.cpu.gemm import contract, contract_in_place
from blobflow.operators.kernels.cpu.microkernel import WIDEST_PANEL
from blobflow.operators.kernels.cpu.products import in_bfloat16, in_quads, is_worth_rounding
from blobflow.operators.kernels.cpu.quantized import QUAD, Quantized, integer_sums, quantized_form
from blobflow.operators.kernels.cpu.sliding import slide
from blobflow.operators.kernels.cpu.winograd import block_side, winograd
from blobflow.operators.nn.windows.im2col import correlate, data_gradient, weight_gradient
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.symbolic import ceil_div, has_symbols
from blobflow.runtime.jit.emitter import FLOAT32, INT32
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.composites import concatenate, pad
from blobflow.runtime.native.tracing import Tensor, implements

_MAX_PHASES = 64
_MAX_PADDED = 1024  # a padded copy may be this many times the image; beyond that the plain kernel runs
_MOST_LIVE_SHARE, _LEAST_BAND_PIXELS = 0.8, 48
FEW_CHANNELS = 8  # fewer are read in place from planes


def channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def padded(x: Tensor, axes: Sequence[int], before: Sequence[int], after: Sequence[int], value: Any = 0) -> Tensor:
    """Pads these axes. A negative width at the start takes cells off, and at the end is ignored."""
    widths, cuts = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, start, end in zip(axes, before, after, strict=True):
        widths[axis], cuts[axis] = (max(start, 0), max(end, 0)), slice(max(-start, 0), None)
    if math.prod(size + sum(width) for size, width in zip(x.shape, widths, strict=True)) > _MAX_PADDED * x.size:
        raise Untraceable
    return pad(x, widths, constant_values=value)[tuple(cuts)]


def require_finite(x: Tensor) -> None:
    np.logical_not(np.abs(x) < math.inf).decline_where()  # type: ignore[attr-defined]


def _im2col(x: Tensor, window: Window, group: int, fill: Any = 0) -> Tensor:
    """A view of channels-last images, of shape (group, samples, *output, *kernel, channels / group)."""
    last, channels = x.ndim - 1, x.shape[-1] // group
    x = x if x.shape[-1] < FEW_CHANNELS and x.dtype == FLOAT32 else x.contiguous(1)
    x = padded(x, range(1, last), window.before, window.after, fill)
    positions = zip(range(1, last), window.output, window.strides, strict=True)
    taps = zip(range(1, last), window.kernel, window.dilations, strict=True)
    return x.windows([(last, group, channels), (0, x.shape[0], 1), *positions, *taps, (last, channels, 1)])


def _along_lines(x: Tensor, w: Tensor, window: Window) -> Tensor:
    """For filters too few to fill a vector: vectors lie along the flattened planes, where each tap is only a shift.

    The windows that wrap around from one line to the next are computed too, and dropped.
    """
    sizes = [
        count + (size - 1) * step
        for count, size, step in zip(window.output, window.kernel, window.dilations, strict=True)
    ]
    sizes[0] += ceil_div(WIDEST_PANEL, math.prod(sizes[1:])) + 1  # room for the last panel
    after = [size - given - before for size, given, before in zip(sizes, window.image, window.before, strict=True)]
    planes = padded(x.contiguous(1), range(2, x.ndim), window.before, after)
    sizes = list(planes.shape[2:])
    taps = [(2, size, window.dilations[i] * math.prod(sizes[i + 1 :])) for i, size in enumerate(window.kernel)]
    flat, shape = planes.reshape(*x.shape[:2], -1), (window.output[0], *sizes[1:])
    y = contract_in_place(w.reshape(len(w), -1), flat, [(1, x.shape[1], 1), *taps], math.prod(shape))
    return y.reshape(x.shape[0], len(w), *shape)[:, :, *map(slice, window.output)]


def _without_idle_taps(w: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Drops the kernel's outer cells where they read only padding, as under a dilation that is wider than the image."""
    if has_symbols(window.image):
        return w, window
    offsets = [[tap[0] for tap in window.taps_along(dim)] or [0] for dim in range(len(window.kernel))]
    kept = [slice(each[0], each[-1] + 1) for each in offsets]
    sizes = list(zip(kept, window.kernel, window.dilations, window.before, window.after, strict=True))
    return w[:, :, *kept], replace(
        window,
        kernel=tuple(cut.stop - cut.start for cut in kept),
        before=tuple(before - cut.start * step for cut, _, step, before, _ in sizes),
        after=tuple(after - (size - cut.stop) * step for cut, size, step, _, after in sizes),
    )


def _bands_of_like_taps(samples: int, window: Window) -> list[Window]:
    """Cuts the output's lines where a tap enters or leaves the image, if that skips much of a dilation's padding."""
    if has_symbols(window.image) or window.dilations[0] == 1:
        return []
    lines, stride, reached = window.output[0], window.strides[0], [tap[1] for tap in window.taps_along(0)]
    bands = list(itertools.pairwise(sorted({0, lines, *(end for cut in reached for end in (cut.start, cut.stop))})))
    is_covered = all(any(cut.start <= top < cut.stop for cut in reached) for top, _ in bands)
    if not is_covered or sum(cut.stop - cut.start for cut in reached) > _MOST_LIVE_SHARE * lines * len(reached):
        return []
    if samples * lines * math.prod(window.output[1:]) < _LEAST_BAND_PIXELS * len(bands):
        return []
    return [
        replace(
            window,
            before=(window.before[0] - top * stride, *window.before[1:]),
            after=(window.after[0] - (lines - bottom) * stride, *window.after[1:]),
            output=(bottom - top, *window.output[1:]),
        )
        for top, bottom in bands
    ]


@implements(correlate)
def _correlate(xp: Any, x: Tensor, w: Tensor, window: Window, group: int) -> Tensor:
    if max(window.dilations) > 1:
        w, window = _without_idle_taps(w, window)
        if bands := _bands_of_like_taps(x.shape[0], window):
            return concatenate([_correlate(xp, x, w, band, group) for band in bands], 2)
    images, (filters, members) = channels_last(x), w.shape[:2]
    # Whole groups fill a vector of filters, and each channel has equally many of them, but fewer than a vector.
    copies, spare = divmod(filters, x.shape[1])
    is_narrow = members < LANES and LANES % (filters // group) == 0 and not spare and copies < LANES
    integers = quantized_form(images)
    weights = integers and quantized_form(w, 0)
    if group > 1 and (members == 1 or is_narrow):
        order, copies = (*range(2, x.ndim), 1, 0), 1 if is_narrow else copies
        if integers and weights:  # in float32, whose sums are exact up to 258 terms
            taps = weights.values.transpose(order).astype(FLOAT32)
            taps = taps if weights.zero is None else taps - weights.zero.astype(FLOAT32)
            y = slide(integers.values.repeat(copies, -1), window, "add", 0, taps, integers.zero)
            return channels_first(y * (integers.scale * weights.scale))
        return channels_first(slide(images.repeat(copies, -1), window, "add", 0, w.transpose(order)))
    if integers and weights and (group == 1 or members % QUAD == 0):
        sums = _integer_sums(integers, weights, window, group)
        return channels_first(sums.astype(FLOAT32) * (integers.scale * weights.scale))
    if group == 1 and filters < FEW_CHANNELS and max(window.strides) == 1 and max(window.kernel) > 1:
        return _along_lines(x, w, window)
    rounds = is_worth_rounding(x, x.shape[0] * math.prod(window.output), w.size // filters, filters)
    if rounds and group == 1 and members < FEW_CHANNELS and window.dilations[-1] == 1 and window.kernel[-1] > 3:
        return channels_first(_in_pairs_of_cells(x, w, window))
    rounds = rounds and members >= FEW_CHANNELS and members % 2 == 0
    if group == 1 and (side := block_side(x, w, window, rivals_bfloat16=rounds)):
        return channels_first(winograd(images, w, window, side))
    return channels_first(_multiplied(in_bfloat16(images) if rounds else images, w, window, group))


def _multiplied(images: Tensor, w: Tensor, window: Window, group: int, fill: Any = 0) -> Tensor:
    """The implicit GEMM, from and to channels-last. The padding has the value `fill`."""
    columns, taps, rank = _im2col(images, window, group, fill), channels_last(w), images.ndim
    if images.shape[-1] < FEW_CHANNELS and images.dtype == FLOAT32:  # K then goes plane by plane
        columns, taps = columns.transpose(*range(rank), -1, *range(rank, columns.ndim - 1)), w
    matrices = taps.reshape(group, len(w) // group, -1).swapaxes(1, 2)
    return contract(columns, matrices, rank - 1, rows_first=True).reshape(images.shape[0], *window.output, len(w))


def _in_pairs_of_cells(x: Tensor, w: Tensor, window: Window) -> Tensor:
    """The bfloat16 GEMM for images of few channels, which stay planes. Neighbours in a line make up the pairs.

    A kernel of three cells would gain little speed for the error of rounding the pixels.
    """
    if odd := window.kernel[-1] % 2:
        require_finite(x)  # since a further tap of 0 completes the last pair
        w = padded(w, [w.ndim - 1], [0], [1])
    planes = padded(in_bfloat16(x), range(2, x.ndim), window.before, (*window.after[:-1], window.after[-1] + odd))
    positions = zip(range(2, x.ndim), window.output, window.strides, strict=True)
    taps = zip(range(2, x.ndim), w.shape[2:], window.dilations, strict=True)
    columns = planes.contiguous(1).windows([(0, x.shape[0], 1), *positions, (1, x.shape[1], 1), *taps])
    return contract(columns, w.reshape(len(w), -1).T, x.ndim - 1).reshape(x.shape[0], *window.output, len(w))


def _integer_sums(images: Quantized, w: Quantized, window: Window, group: int) -> Tensor:
    rank, filters = images.values.ndim, len(w.values)

    def multiply(x: Tensor, zero: Any, taps: Tensor) -> Tensor:
        return _multiplied(
            in_quads(x.contiguous(1)), channels_first(in_quads(channels_last(taps))), window, group, zero
        )

    def row_sums(x: Any, zero: Any) -> Any:
        pixels = x.reshape(*x.shape[:-1], group, -1).sum(-1, INT32) - zero * (x.shape[-1] // group)
        if max(*window.kernel, *window.strides) > 1 or any((*window.before, *window.after)):
            cells = _im2col(pixels, window, group)[..., 0]
            pixels = cells.sum(tuple(range(rank, cells.ndim)), INT32).transpose(*range(1, rank), 0)
        return pixels if group == 1 else pixels.repeat(filters // group, -1)

    return integer_sums(images, w, tuple(range(1, rank)), multiply, row_sums)


@implements(weight_gradient)
def _weight_gradient(xp: Any, x: Tensor, y: Tensor, window: Window, group: int) -> Tensor:
    rank, (channels, filters) = len(window.kernel), (x.shape[1] // group, y.shape[1])
    columns, dy = _im2col(channels_last(x), window, group), channels_last(y)
    positions, taps = range(1, rank + 2), range(rank + 2, 2 * rank + 2)
    if 1 < group == x.shape[1] == filters:
        cells = columns.transpose(*taps, *positions, 0, -1)[..., 0]
        sums = (cells * dy.contiguous(1)).sum(axis=tuple(range(rank, 2 * rank + 1)))
        require_finite(sums)  # the plain kernel skips the padding, where 0 times an infinity is NaN
        return sums.transpose(-1, *range(rank))[:, None]  # type: ignore[no-any-return]
    matrices = dy.reshape(-1, group, filters // group).swapaxes(0, 1)
    sums = contract(columns.transpose(0, *taps, -1, *positions), matrices, rank + 1)
    return channels_first(
        sums.swapaxes(1, 2).reshape(group, -1, *window.kernel, channels).reshape(filters, *window.kernel, channels)
    )


class Phase(NamedTuple):
    """Along one dimension, the cells of an image that the same taps reach: one in each stride."""

    first: int
    cells: int
    taps: list[int]  # last first
    shifts: list[int]  # for each tap, the window in which it lies on the first cell


def phases(window: Window) -> Iterator[tuple[Phase, ...]]:
    """The polyphase decomposition, which turns the transpose of strided windows into windows of stride 1."""
    if math.prod(window.strides) > _MAX_PHASES:
        raise Untraceable
    by_dimension = []
    for size, kernel, stride, dilation, before in zip(
        window.image, window.kernel, window.strides, window.dilations, window.before, strict=True
    ):
        by_dimension.append(found := list[Phase]())
        for first in range(min(stride, size)):
            taps = [tap for tap in reversed(range(kernel)) if (first + before - tap * dilation) % stride == 0]
            shifts = [(first + before - tap * dilation) // stride for tap in taps]
            found.append(Phase(first, ceil_div(size - first, stride), taps, shifts))
    return itertools.product(*by_dimension)


def interleaved(window: Window, axes: Sequence[int], parts: Sequence[tuple[Sequence[Phase], Tensor]]) -> Tensor:
    """Assembles an image from its phases."""
    like, indexed = parts[0][1], []
    for phase, part in parts:
        index = [(0, size, 1) for size in like.shape]
        for axis, along, stride in zip(axes, phase, window.strides, strict=True):
            index[axis] = along.first, along.cells, stride
        indexed.append((tuple(index), part))
    sizes = dict(zip(axes, window.image, strict=True))
    return like.tracer.assemble(tuple(sizes.get(axis, size) for axis, size in enumerate(like.shape)), indexed)


@implements(data_gradient)
def _data_gradient(xp: Any, y: Tensor, w: Tensor, window: Window, group: int) -> Tensor:
    rank, samples, channels = len(window.kernel), y.shape[0], w.shape[1] * group
    covered = tuple(count * size for count, size in zip(window.output, window.kernel, strict=True))
    is_dense = not any(window.before) and max(window.dilations) == 1
    if group == 1 and window.kernel == window.strides and is_dense and covered == window.image:
        # The windows tile the image, so one product gives all of each window's cells.
        cells = channels_last(y).contiguous(1) @ channels_last(w).reshape(w.shape[0], -1)
        order = itertools.chain(*zip(range(1, rank + 1), range(rank + 1, 2 * rank + 1), strict=True))
        cells = cells.reshape(samples, *window.output, *window.kernel, channels).transpose(0, *order, -1)
        return channels_first(cells.reshape(samples, *window.image, channels))
    require_finite(w)  # the plain kernel multiplies no padding
    flipped = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2).reshape(channels, -1, *window.kernel)
    parts = []
    for phase in phases(window):
        counts = tuple(along.cells for along in phase)
        if not all(along.taps for along in phase):
            parts.append((phase, xp.zeros((samples, channels, *counts), y.dtype)))
            continue
        taps = (
            slice(p.taps[0], None, p.taps[1] - p.taps[0] if p.taps[1:] else -size)
            for p, size in zip(phase, window.kernel, strict=True)
        )
        inner = replace(
            window,
            image=window.output,
            kernel=tuple(len(p.taps) for p in phase),
            strides=(1,) * rank,
            dilations=tuple(p.shifts[1] - p.shifts[0] if p.taps[1:] else 1 for p in phase),
            before=tuple(-p.shifts[0] for p in phase),
            after=tuple(p.cells + p.shifts[-1] - size for p, size in zip(phase, window.output, strict=True)),
            output=counts,
        )
        parts.append((phase, _correlate(xp, y, flipped[:, :, *taps], inner, group)))
    return interleaved(window, range(2, rank + 2), parts)
