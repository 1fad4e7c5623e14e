"""Operators that give a tensor another shape, or join and split tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import alike, one_of, rule
from blobflow.importers.onnx.values import END, OnnxWriter, Size, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError, ShapeError, counted

alike("Expand", "Size", Tile="NumpyTile")


@rule("Identity", "Optional", "OptionalGetElement")
def identity(net: OnnxWriter, x: Value | None) -> Value:
    if x is None:
        raise NotTranslated("an empty optional")
    return x


@rule("OptionalHasElement")
def has_element(net: OnnxWriter, x: Value | None) -> Value:
    return net.value(x is not None)


@rule("Shape")
def shape_of(net: OnnxWriter, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    if start == 0 and end is None:
        return x.dims()
    if x.spec.shape is None:
        return x.dims().cut(0, start, END if end is None else end)
    axes = range(x.rank)[start:end]
    return x.dims(axes) if axes else net.value([], np.int64)


@rule("Reshape")
def reshape(net: OnnxWriter, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if (sizes := shape.constant) is None or sizes.ndim != 1:
        return x.apply("Reshape", shape, allow_zero=bool(allowzero) or None)
    return x.apply("Reshape", shape=shape, allow_zero=bool(allowzero and 0 in sizes) or None)


@rule("Flatten")
def flatten(net: OnnxWriter, x: Value, *, axis: int) -> Value:
    return x.apply("Flatten", axis=axis if axis >= 0 else x.ndim + axis)


def _from_front(axes: Value, x: Value, added: int = 0) -> Value:
    known = axes.constant
    return axes if known is not None and (known >= 0).all() else (axes < 0).where(axes + (x.ndim + added), axes)


@rule("Squeeze")
def squeeze(net: OnnxWriter, x: Value, axes: Value | None) -> Value:
    if axes is None or not axes.count:
        return x.apply("SqueezeOnes")
    return x.apply("Squeeze", dims=_from_front(axes, x))


@rule("Unsqueeze")
def unsqueeze(net: OnnxWriter, x: Value, axes: Value) -> Value:
    return x.apply("ExpandDims", dims=_from_front(axes, x, axes.count)) if axes.count else x


@rule("Transpose")
def transpose(net: OnnxWriter, x: Value, *, perm: Sequence[int] = ()) -> Value:
    x = x.with_rank(len(perm)) if perm else x
    return x.apply("Transpose", axes=[axis if axis >= 0 else x.axis(axis) for axis in perm] or None)


@rule("Concat")
def concat(net: OnnxWriter, *inputs: Value, axis: int) -> Value:
    return net.concat([x for x in inputs if x.spec.shape != (0,)] or inputs, axis)  # as PyTorch, which skips those


@rule("Split")
def split_up(net: OnnxWriter, x: Value, split: Value | None, *, axis: int, num_outputs: int | None = None) -> Any:
    parts = len(net.wanted)
    if split and split.constant is None:
        return net.apply_many("Split", parts, x, split, axis=axis)
    if split or num_outputs is None:
        return net.apply_many("Split", parts, x, axis=axis, split=split)
    if num_outputs != parts:
        raise NetError(f"num_outputs is {num_outputs}, but it has {counted(parts, 'output')}")
    step = (x.size(axis) + (parts - 1)) // parts
    return [x.cut(axis, step * at, step * (at + 1)) for at in range(parts)]


def on_all_axes(x: Value, axes: Value | None, values: Value, default: int) -> Value:
    """Spreads a number for each of `axes` over all the axes of X."""
    others = x.net.value([default] * x.rank, np.int64)
    return others.apply("Scatter", axes, values.astype(np.int64), axis=0) if axes else values


def padded(x: Value, pads: Value, filler: Any = 0, mode: str = "constant") -> Value:
    """`pads` has the cells to add before each axis, and then after each. Negative ones take cells off."""
    if (widths := pads.constant) is not None and not widths.any() and widths.size == 2 * len(x.spec.shape or ()):
        return x
    if x.dtype.kind == "b":
        return padded(x.astype(np.uint8), pads, x.net.value(filler, bool).astype(np.uint8), mode).astype(bool)
    filler = x.net.value(filler, x.dtype)
    number = filler.constant
    if mode != "constant" or (number is not None and number.size == 1 and np.float32(number.item()).item() == number):
        return x.apply("Pad", pads, mode=mode, value=filler if mode == "constant" else None)
    is_inside = x.net.full(x.apply("Shape"), 1, np.dtype(np.uint8)).apply("Pad", pads).equals(1)
    return is_inside.where(x.apply("Pad", pads), filler.astype(x.dtype).reshape())


@rule("Pad")
def pad(net: OnnxWriter, x: Value, pads: Value, value: Value | None, axes: Value | None, *, mode: str) -> Value:
    if axes:
        sides = pads.cut(0, 0, axes.count), pads.cut(0, axes.count)
        pads = net.concat([on_all_axes(x, axes, side, 0) for side in sides])
    if one_of("mode", mode, "constant", "reflect", "edge", "wrap") == "constant":
        return padded(x, pads, value if value and value.count else 0)
    return padded(padded(x, pads.minimum(0)), pads.maximum(0), mode=mode)  # cells that are taken off are not repeated


@rule("DepthToSpace")
def depth_to_space(net: OnnxWriter, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = _image_sizes(x, blocksize), blocksize
    depth = channels // block**2
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        y = x.reshape(batch, block, block, depth, height, width).transpose([0, 3, 4, 1, 5, 2])
    else:
        y = x.reshape(batch, depth, block, block, height, width).transpose([0, 1, 4, 2, 5, 3])
    return y.reshape(batch, depth, height * block, width * block)


@rule("SpaceToDepth")
def space_to_depth(net: OnnxWriter, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = _image_sizes(x, blocksize), blocksize
    rows, columns = height // block, width // block
    order = [0, 3, 5, 1, 2, 4] if one_of("mode", mode, "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    y = x.reshape(batch, channels, rows, block, columns, block).transpose(order)
    return y.reshape(batch, channels * block**2, rows, columns)


def _image_sizes(x: Value, blocksize: int) -> list[Size]:
    if x.rank != 4 or not 1 <= blocksize < 1 << 24:
        raise ShapeError("it needs an input of 4 dimensions, and a positive blocksize")
    return x.sizes
