"""Convolutions, pools and normalisations. ONNX has them only with the channels first."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.tracing.functions import pad
from blobflow.exporters.onnx.tracing.sizes import is_static, larger, same
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, full, node, zeros
from blobflow.operators.common.arrays import per_row
from blobflow.operators.nn import channels, dropout, softmax, stylizer
from blobflow.operators.nn.norms import batch_norm, local_norm, norm
from blobflow.operators.nn.windows import adaptive_windows, conv, patches, pool
from blobflow.operators.nn.windows.window import LegacyPad, per_dimension
from blobflow.runtime.ir.formula import Untraceable


def first(op: Any, x: Operand) -> Operand:
    """Moves the channels to axis 1."""
    return np.moveaxis(x, -1, 1) if op.channels_last else x


def back(op: Any, y: Operand) -> Operand:
    """Moves the channels to where the operator has them."""
    return np.moveaxis(y, 1, -1) if op.channels_last else y


def _margins(op: Any, sizes: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The padding before and after each axis, with which whole windows give the operator's output."""
    if is_static(*sizes):
        window = op.window(tuple(sizes))
        return list(zip(window.before, window.after, strict=True))
    rank, margins = len(sizes), []
    steps = (per_dimension(op, name, rank, 1) for name in ("kernel", "stride", "dilation"))
    for axis, (size, kernel, stride, dilation) in enumerate(zip(sizes, *steps, strict=True)):
        (before, after), span = per_dimension(op, "pad", rank, 0)[axis::rank], (kernel - 1) * dilation + 1
        overhangs = isinstance(op, adaptive_windows.OverhangingPool)
        if op.legacy_pad == LegacyPad.SAME:
            needed = span - 1 - (size - 1) % stride
            needed = larger(needed, 0) if overhangs else needed
            before = larger(needed, 0) // 2 - larger(-needed, 0) // 2
            after = needed - before
        if overhangs and op.ceil_mode:
            after = after + (stride - 1)
        elif op.legacy_pad == LegacyPad.CAFFE and not overhangs:
            after = before + stride - 1
            after = min(after, span - 1) if before else after  # no window may start in the padding
        margins.append((before, after))
    return margins


def _flat(margins: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [pair[side] for side in (0, 1) for pair in margins]


def _padded(x: Operand, margins: Sequence[tuple[Any, Any]], value: float = 0) -> Operand:
    return pad(x, [(0, 0), (0, 0), *margins], "constant", value)


def _steps(op: Any, rank: int, *names: str) -> dict[str, Any]:
    spelled = {"kernel": "kernel_shape", "stride": "strides", "dilation": "dilations"}
    return {spelled[name]: per_dimension(op, name, rank, 1) for name in names}


@rule(conv.Conv)
def _convolve(op: Any, x: Operand, w: Operand, b: Operand = None) -> Any:
    x = first(op, x)
    margins, steps = _margins(op, x.shape[2:]), _steps(op, x.ndim - 2, "kernel", "stride", "dilation")
    if is_static(*_flat(margins)) and min(_flat(margins)) >= 0:
        return back(op, node("Conv", x, first(op, w), b, group=op.group, pads=_flat(margins), **steps))
    return back(op, node("Conv", _padded(x, margins), first(op, w), b, group=op.group, **steps))


@rule(conv.ConvTranspose)
def _convolve_transposed(op: Any, x: Operand, w: Operand, b: Operand = None) -> Any:
    rank = x.ndim - 2
    pads, extra = per_dimension(op, "pad", rank, 0), per_dimension(op, "adj", rank, 0)
    convolve = functools.partial(node, "ConvTranspose", first(op, x), first(op, w), group=op.group)
    steps = _steps(op, rank, "kernel", "stride")
    if all(cells < stride for cells, stride in zip(extra, steps["strides"], strict=True)):
        return back(op, convolve(b, pads=pads, output_padding=extra, **steps))
    y = _padded(convolve(**steps), [(-pads[axis], extra[axis] - pads[rank + axis]) for axis in range(rank)])
    return back(op, y if b is None else y + per_row(b, rank + 1))


def _pooled(op: Any, op_type: str, x: Operand, neutral: float, **options: Any) -> Operand:
    """Pools with the padding as an attribute where runtimes take it as one."""
    margins, steps = _margins(op, x.shape[2:]), _steps(op, x.ndim - 2, "kernel", "stride")
    pads = _flat(margins)
    if is_static(*pads) and all(0 <= n < k for n, k in zip(pads, steps["kernel_shape"] * 2, strict=True)):
        return node(op_type, x, pads=pads, **steps, **options)
    return node(op_type, _padded(x, margins, neutral), **steps, **options)


@rule(pool.MaxPool)
def _max_pool(op: Any, x: Operand) -> Any:
    x = first(op, x)
    lowest = float(np.finfo(x.dtype).min) if isinstance(op, adaptive_windows.OverhangingPool) else -math.inf
    return back(op, node("GlobalMaxPool", x) if op.global_pooling else _pooled(op, "MaxPool", x, lowest))


@rule(pool.AveragePool)
def _average_pool(op: Any, x: Operand) -> Any:
    x = first(op, x)
    if op.global_pooling:
        return back(op, node("GlobalAveragePool", x))
    margins, steps = _margins(op, x.shape[2:]), _steps(op, x.ndim - 2, "kernel", "stride")
    pads, overhangs = _flat(margins), isinstance(op, adaptive_windows.OverhangingPool)
    is_usual = is_static(*pads) and all(0 <= n < k for n, k in zip(pads, steps["kernel_shape"] * 2, strict=True))
    if op.count_include_pad and (not overhangs or is_usual and all(after <= before for before, after in margins)):
        return back(op, _pooled(op, "AveragePool", x, 0, count_include_pad=1))
    if is_usual and not op.count_include_pad:
        return back(op, _pooled(op, "AveragePool", x, 0))
    y = _pooled(op, "AveragePool", x, 0, count_include_pad=1)
    for axis, ((before, _), kernel, stride) in enumerate(zip(margins, *steps.values(), strict=True), 2):
        margin, starts = before * int(op.count_include_pad), arange(y.shape[axis]) * stride - before
        counts = np.minimum(starts + kernel, x.shape[axis] + margin) - np.maximum(starts, -margin)
        y = y * per_row(kernel / (counts if overhangs else np.maximum(counts, 1)).astype(x.dtype), x.ndim - axis)
    return back(op, y)


@rule(pool.LpPool)
def _lp_pool(op: Any, x: Operand) -> Any:
    powers = abs(first(op, x)) ** op.p
    if op.global_pooling:
        return back(op, powers.sum(range(2, x.ndim), keepdims=True) ** (1 / op.p))
    cells = math.prod(per_dimension(op, "kernel", x.ndim - 2, 1))
    return back(op, (_pooled(op, "AveragePool", powers, 0, count_include_pad=1) * cells) ** (1 / op.p))


@rule(adaptive_windows.AdaptivePool)
def _adaptive_pool(op: Any, x: Operand) -> Any:
    y, kind = first(op, x), "AveragePool" if isinstance(op, adaptive_windows.AdaptiveAveragePool) else "MaxPool"
    pairs = list(zip(y.shape[2:], op.output_size, strict=True))
    if max(op.output_size) == 1:
        return back(op, node(f"Global{kind}", y))
    if all(is_static(size) and size % count == 0 for size, count in pairs):
        kernel = [size // count for size, count in pairs]
        return back(op, node(kind, y, kernel_shape=kernel, strides=kernel))
    for axis, (size, count) in enumerate(pairs, 2):
        edges = arange(count + 1).reshape(-1, 1) * size
        cells, stops = edges[:-1] // count + arange(size // count + 2), (edges[1:] + (count - 1)) // count
        y = op.combined(y.take(np.minimum(cells, stops - 1), axis), axis, cells < stops)
    return back(op, y)


def _same_margins(op: Any, x: Operand, sign: int) -> list[tuple[Any, Any]]:
    steps = zip(op.sizes(x.shape), op.kernels, op.strides, strict=True)
    totals = [larger(kernel - 1 - (size - 1) % stride, 0) for size, kernel, stride in steps]
    return list(op.joined((0, 0), (0, 0), [(total // 2 * sign, (total - total // 2) * sign) for total in totals]))


@rule(adaptive_windows.PadSame)
def _pad_same(op: Any, x: Operand) -> Any:
    return pad(x, _same_margins(op, x, 1))


@rule(adaptive_windows.CropSame)
def _crop_same(op: Any, x: Operand, like: Operand) -> Any:
    return pad(x, _same_margins(op, like, -1))


def _patches(op: Any, images: Operand) -> Operand:
    """Returns each window's cells as (batch, channels, cell, *windows), of images that have their channels first."""
    padded, steps = _padded(images, _margins(op, images.shape[2:])), _steps(op, 2, "kernel", "stride", "dilation")
    for axis, (kernel, stride, dilation) in reversed(list(enumerate(zip(*steps.values(), strict=True), 2))):
        count = (padded.shape[axis] - (kernel - 1) * dilation - 1) // stride + 1
        padded = padded.take(arange(kernel)[:, None] * dilation + arange(count) * stride, axis)
    cells = padded.transpose(0, 1, 2, 4, 3, 5)
    return cells.reshape(*cells.shape[:2], math.prod(steps["kernel_shape"]), *cells.shape[4:])


@rule(patches.Im2Col)
def _image_to_columns(op: Any, x: Operand) -> Any:
    cells = _patches(op, first(op, x))
    cells = cells.swapaxes(1, 2) if op.channels_last else cells
    return back(op, cells.reshape(cells.shape[0], cells.shape[1] * cells.shape[2], *cells.shape[3:]))


@rule(patches.Col2Im)
def _columns_to_image(op: Any, x: Operand, like: Operand) -> Any:
    shape, x = first(op, like).shape, first(op, x)
    places = _patches(op, arange(1, math.prod(shape) + 1).reshape(shape))  # 0 is the padding
    places = places.swapaxes(1, 2) if op.channels_last else places
    sums = node("ScatterElements", zeros(math.prod(shape) + 1, x.dtype), places.ravel(), x.ravel(), reduction="add")
    return back(op, sums[1:].reshape(shape))


@rule(batch_norm.SpatialBN)
def _batch_norm(op: Any, x: Operand, *parameters: Operand) -> Any:
    if not op.is_test:
        raise Untraceable("with is_test=0 it trains a model")
    vectors = (p.reshape(-1).astype(x.dtype) for p in parameters[:4])
    return back(op, node("BatchNormalization", first(op, x), *vectors, epsilon=op.epsilon))


def _statistics(x: Operand, axes: Sequence[int], epsilon: float) -> tuple[Operand, Operand]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.sqrt(np.square(x - mean).mean(axes, keepdims=True) + epsilon)


@rule(norm.InstanceNorm)
def _instance_norm(op: Any, x: Operand, scale: Operand, bias: Operand) -> Any:
    x = first(op, x)
    rows = x if x.ndim > 2 else x[..., None]
    y = node("InstanceNormalization", rows, scale.ravel(), bias.ravel(), epsilon=op.epsilon).reshape(x.shape)
    mean, std = (part.reshape(x.shape[:2]) for part in _statistics(rows, range(2, rows.ndim), op.epsilon))
    return back(op, y), mean, 1 / std


@rule(norm.LayerNorm)
def _layer_norm(op: Any, x: Operand, *parameters: Operand) -> Any:
    axis = op.axis % x.ndim
    inner = x.shape[axis:]
    affine = [p if p.ndim == len(inner) == 1 else p.reshape(inner) for p in parameters] if op.elementwise_affine else []
    y = node("LayerNormalization", x, *affine or [full(inner, 1, x.dtype)], axis=axis, epsilon=op.epsilon)
    return y, *(part.reshape(*x.shape[:axis], 1) for part in _statistics(x, range(axis, x.ndim), op.epsilon))


@rule(local_norm.LRN)
def _local_norm(op: Any, x: Operand) -> Any:
    x, before = first(op, x), (op.size - 1) // 2
    squares = pad(x * x, [(0, 0), (before, op.size - 1 - before), *[(0, 0)] * (x.ndim - 2)])
    scale = sum(squares[:, at : at + x.shape[1]] for at in range(op.size)) * (op.alpha / op.size) + op.bias
    if x.ndim == 4 and op.size % 2 and op.alpha > 0 and op.beta > 0:  # ONNX Runtime takes no others
        return back(op, node("LRN", x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)), back(op, scale)
    return back(op, x * scale**-op.beta), back(op, scale)


@rule(channels.PRelu)
def _prelu(op: Any, x: Operand, slope: Operand) -> Any:
    return back(op, node("PRelu", first(op, x), per_row(slope.ravel(), x.ndim - 1)))


@rule(softmax.Softmax)
def _softmax(op: Any, x: Operand) -> Any:
    axis = op.axis % x.ndim
    if all(same(size, 1) for size in x.shape[axis + 1 :]):
        return node("Softmax", x, axis=axis)
    return node("Softmax", x.reshape(*x.shape[:axis], -1), axis=axis).reshape(x.shape)


@rule(softmax.LogSoftmax)
def _log_softmax(op: Any, x: Operand) -> Any:
    return node("LogSoftmax", x, axis=op.axis)


@rule(dropout.Dropout)
def _dropout(op: Any, x: Operand) -> Any:
    if not op.is_test:
        raise Untraceable("with is_test=0 it trains a model")
    return x if len(op.site.outputs) == 1 else (x, full(x.shape, True))


@rule(stylizer.PackedInt8BGRANHWCToNCHWCStylizerPreprocess)
def _unpack_pixels(op: Any, x: Operand, mean: Operand) -> Any:
    y = x[..., :3].transpose(0, 3, 1, 2).astype(np.float32) - mean.reshape(3, 1, 1)
    if not op.noise_std:
        return y
    noise = node("RandomNormalLike", zeros(op.noise_size, np.float32), scale=op.noise_std)
    return y + noise.take(arange(y.shape[2] * y.shape[3]) % op.noise_size, 0).reshape(y.shape[2:])


@rule(stylizer.BRGNCHWCToPackedInt8BGRAStylizerDeprocess)
def _pack_pixels(op: Any, x: Operand, mean: Operand) -> Any:
    colors = (x + mean.reshape(3, 1, 1)).clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    return pad(colors, [(0, 0), (0, 0), (0, 0), (0, 1)], "constant", 255)
