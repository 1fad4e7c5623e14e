"""Fills, shapes, indexing and slicing."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.tracing.control import Sequences
from blobflow.exporters.onnx.tracing.functions import concatenate, stack
from blobflow.exporters.onnx.tracing.sizes import is_extent, is_static, larger, same, size_of
from blobflow.exporters.onnx.tracing.tensor import Operand, arange, node, symbol, widest, zeros
from blobflow.exporters.onnx.translation import spec_of
from blobflow.operators.tensor import (
    broadcasting,
    coordinates,
    copies,
    fills,
    indexing,
    joining,
    masks,
    metadata,
    picking,
    random_fills,
    reshape,
    slicing,
)

_LAST = np.iinfo(np.int64).max


@rule(copies.CopyOnDeviceLike)
def _copy(op: Any, x: Any, like: Any) -> Any:
    return x


def _filled_shape(op: Any, x: Operand) -> list[Any]:
    return list(op.shape) if x is None else [*(x.tolist() if op.input_as_shape else x.shape), *op.extra_shape]


@rule(fills.ConstantFill)
def _constant_fill(op: Any, x: Operand = None, value: Operand = None) -> Any:
    value = symbol(np.array(op.value or 0).astype(op.filled_dtype())) if value is None else value.reshape(())
    return value.broadcast_to(_filled_shape(op, x))


@rule(fills.GivenFill)
def _given_fill(op: Any, x: Operand = None) -> Any:
    return symbol(op.values).reshape(_filled_shape(op, x))


@rule(random_fills.GaussianFill)
def _gaussian_fill(op: Any, x: Operand = None) -> Any:
    return node("RandomNormalLike", zeros(_filled_shape(op, x), np.float32), mean=op.mean, scale=op.std)


@rule(random_fills.UniformFill)
def _uniform_fill(op: Any, x: Operand = None, *bounds: Operand) -> Any:
    low, high = [bound.reshape(()) for bound in bounds] or (op.min, op.max)
    return node("RandomUniformLike", zeros(_filled_shape(op, x), np.float32)) * (high - low) + low


@rule(fills.Range)
def _range(op: Any, *bounds: Operand) -> Any:
    start, stop, step = (symbol(x, bounds[0].dtype).reshape(()) for x in fills._bounds(list(bounds)))
    return node("Range", start, stop, step)


@rule(metadata.Shape)
def _shape(op: Any, x: Any) -> Any:
    x = x.data if isinstance(x, Sequences) else x
    if x.value.type.dims is None and not op.axes:
        return node("Shape", x)
    return symbol(np.array([x.shape[axis] for axis in op._chosen(x.ndim)], object))


@rule(metadata.Size)
def _size(op: Any, x: Operand) -> Any:
    return symbol(x.size)


@rule(reshape.Reshape)
def _reshape(op: Any, x: Operand, shape: Operand = None) -> Any:
    wanted = op.shape if shape is None else shape.elements
    if wanted is None or x.value.type.dims is None or not all(is_static(n) or is_extent(n) for n in wanted):
        target = list(op.shape) if shape is None else shape.astype(np.int64)
        return node("Reshape", x, target, allowzero=int(op.allow_zero)), node("Shape", x)
    copied = 0 if op.allow_zero else x.ndim
    sizes = [x.shape[axis] if same(size, 0) and axis < copied else size for axis, size in enumerate(wanted)]
    return x.reshape(sizes), symbol(np.array(x.shape, object))


@rule(picking.SqueezeOnes)
def _squeeze_ones(op: Any, x: Operand) -> Any:
    if (shape := op.infer(spec_of(x)).shape) is not None:
        return x.reshape(list(map(size_of, shape)))
    sizes, axes = node("Shape", x), [axis % x.ndim for axis in op.axes or range(x.ndim)]
    kept = sizes[(sizes != 1) | ~np.isin(np.arange(x.ndim), axes)]
    return node("Reshape", x, kept, allowzero=1)


@rule(broadcasting.Expand)
def _expand(op: Any, x: Operand, shape: Operand) -> Any:
    return node("Expand", x, [size if is_extent(size) else larger(size, -size) for size in shape.tolist()])


@rule(broadcasting.NumpyTile)
def _tile_axes(op: Any, x: Operand, repeats: Operand) -> Any:
    return node("Tile", x, repeats.astype(np.int64))


@rule(slicing.Tile)
def _tile(op: Any, x: Operand, *settings: Operand) -> Any:
    tiles, axis = op.settings([setting.item() for setting in settings])
    return node("Tile", x, np.where(arange(x.ndim) == axis % x.ndim, tiles, 1))


@rule(joining.Concat)
def _concat(op: Any, *inputs: Operand) -> Any:
    y = (stack if op.stacks else concatenate)(inputs, op.along)
    return y if len(op.site.outputs) == 1 else (y, symbol([1 if op.stacks else x.shape[op.along] for x in inputs]))


@rule(joining.Split)
def _split(op: Any, x: Operand, sizes: Operand = None) -> Any:
    count, given = len(op.site.outputs), list(op.split) or None if sizes is None else sizes.reshape(-1).astype(np.int64)
    given = None if op.stacks else given
    parts = node("Split", x, given, outputs=count, axis=op.along, num_outputs=count if given is None else None)
    return [part.squeeze(op.along) for part in parts] if op.stacks else parts


@rule(slicing.Slice)
def _slice(op: Any, x: Operand, *bounds: Operand) -> Any:
    def position(at: Any, size: Any) -> Any:  # -1 is the end, and not the last cell
        if is_static(at):
            return at if at >= 0 else at + 1 or _LAST
        return at if is_extent(at) else np.where(symbol(at) < 0, at + size + 1, at).item()

    starts, ends = [bound.tolist() for bound in bounds] or (op.starts, op.ends)
    cuts = zip(starts, ends, x.shape, strict=False)
    return x[tuple(slice(position(start, size), position(end, size)) for start, end, size in cuts)]


def _cuts(op: Any, rank: int, bounds: Sequence[Operand]) -> tuple[tuple[slice, ...], set[int]]:
    given = [bound.tolist() for bound in bounds]
    starts, ends, steps = given + [op.starts, op.ends, op.steps or [1] * len(op.axes)][len(given) :]
    cuts, dropped = [slice(None)] * rank, {axis % rank for axis in op.drop}
    for axis, start, end, step in zip(op.axes, starts, ends, steps, strict=True):
        if axis % rank in dropped and not is_extent(start):  # the last cell is given as -1:0
            end = np.where((symbol(start) == -1) & (symbol(end) == 0), _LAST, symbol(end)).item()
        cuts[axis] = slice(start, end, None if same(step, 1) else step)
    return tuple(cuts), dropped


@rule(picking.SliceAxes)
def _slice_axes(op: Any, x: Operand, *bounds: Operand) -> Any:
    cuts, dropped = _cuts(op, x.ndim, bounds)
    return node("Squeeze", x[cuts], sorted(dropped)) if dropped else x[cuts]


@rule(picking.SliceAssign)
def _assign_slice(op: Any, x: Operand, value: Operand, *bounds: Operand) -> Any:
    (cuts, dropped), sizes = _cuts(op, x.ndim, bounds), list(value.shape)
    shape = [1 if axis in dropped or not sizes else sizes.pop() for axis in reversed(range(x.ndim))]
    x[cuts] = value.reshape(shape[::-1])
    return x


@rule(picking.Roll)
def _roll(op: Any, x: Operand, shifts: Operand) -> Any:
    for axis, shift in zip(op.axes, shifts.tolist(), strict=True):
        cut, outer = -shift % larger(x.shape[axis], 1), [slice(None)] * (axis % x.ndim)
        x = node("Concat", x[*outer, cut:], x[*outer, :cut], axis=axis, shape=x.shape)
    return x


@rule(picking.Embedding)
def _embedding(op: Any, table: Operand, ids: Operand) -> Any:
    if not op.padding:
        return table.take(ids, 0)
    is_padding = functools.reduce(np.logical_or, (ids == padding for padding in op.padding))
    return np.where(is_padding[..., None], 0, table.take(np.where(is_padding, 0, ids), 0))


@rule(indexing.Gathering)
def _gather(op: Any, x: Operand, indices: Operand) -> Any:
    axis = op.indexed_axis() % x.ndim
    if not op.match_outer:
        return x.take(indices, axis)
    return node("GatherND", x, indices.astype(np.int64)[..., None], batch_dims=axis)


@rule(coordinates.GatherND)
def _gather_tuples(op: Any, x: Operand, indices: Operand) -> Any:
    return NotImplemented if same(indices.shape[-1], 0) else node("GatherND", x, indices.astype(np.int64))


@rule(coordinates.ScatterND)
def _scatter_tuples(op: Any, x: Operand, indices: Operand, updates: Operand) -> Any:
    return node("ScatterND", x, indices.astype(np.int64), updates, reduction=op.reduction)


@rule(coordinates.GatherElements)
def _gather_elements(op: Any, x: Operand, indices: Operand) -> Any:
    return np.take_along_axis(x, indices, op.axis)


@rule(coordinates.Scatter)
def _scatter_elements(op: Any, x: Operand, indices: Operand, updates: Operand) -> Any:
    return node("ScatterElements", x, indices, updates, axis=op.axis, reduction=op.reduction)


@rule(coordinates.ScatterAssign)
def _assign_rows(op: Any, x: Operand, indices: Operand, rows: Operand) -> Any:
    return node("ScatterND", x, indices.astype(np.int64).reshape(-1, 1), rows.reshape(indices.size, *x.shape[1:]))


@rule(masks.Trilu)
def _triangle(op: Any, x: Operand) -> Any:
    return node("Trilu", widest(x), symbol(op.k), upper=int(op.upper))


@rule(masks.NonZero)
def _nonzero(op: Any, x: Operand) -> Any:
    return node("NonZero", x.astype(bool))


@rule(masks.ATen)
def _aten(op: Any, x: Operand, *options: Operand) -> Any:
    return NotImplemented if options else _nonzero(op, x).T


@rule(masks.Unique)
def _unique(op: Any, x: Operand) -> Any:
    flat = x.reshape(-1).astype(np.int64 if x.dtype.kind in "iu" else x.dtype)
    values, firsts, places, counts = node("Unique", flat, outputs=4)
    return values, places, firsts, counts


@rule(metadata.IsEmpty)
def _is_empty(op: Any, x: Operand) -> Any:
    return symbol(x.size) == 0
