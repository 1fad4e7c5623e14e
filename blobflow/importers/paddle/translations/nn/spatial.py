"""Rules for the operators that pad feature maps or rearrange their cells."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.translations.nn.layers import Layout, order_of
from blobflow.importers.paddle.translations.operands import integers, size_op
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.dims import axis_in

_MODES = {"replicate": "edge", "circular": "wrap"}
PadMode: TypeAlias = Literal["constant", "reflect", "edge", "replicate", "circular"]


@rule()
def pad(net: NetWriter, X: str, Out: str, *, paddings: Sequence[int], pad_value: float = 0.0) -> None:
    net.op("Pad", [X, net.vector([*paddings[::2], *paddings[1::2]])], Out, value=pad_value)


def _padding(name: str, starts: Sequence[int]) -> None:
    """`starts` says where in the paddings each spatial dimension has its first. Its second follows."""
    order = [*starts, *(at + 1 for at in starts)]

    @rule(name)
    def translate(
        net: NetWriter,
        X: str,
        Paddings: str | None,
        Out: str,
        *,
        paddings: Sequence[int] = (),
        mode: PadMode = "constant",
        value: float = 0.0,
        pad_value: float = 0.0,
        data_format: Layout = "NCHW",
    ) -> None:
        filling: dict[str, Any] = {"mode": _MODES.get(mode, mode), "value": value or pad_value}
        if Paddings:
            zero = len(order)  # the position of one that is appended
            sides = order[: len(starts)], order[len(starts) :]
            last = order_of(data_format) == "NHWC"
            places = [at for side in sides for at in ([zero, *side, zero] if last else [zero, zero, *side])]
            given = net.cast(integers(net, Paddings, (), ()), "int64")
            widths = net.op("Gather", [net.op("Concat", [given, net.vector([0])], axis=0), net.vector(places)])
            net.op("Pad", [X, widths], Out, **filling)
        elif len(paddings) != len(order):
            raise NetError(f"paddings is {list(paddings)}, but needs {len(order)} values")
        else:
            net.op("PadImage", [X], Out, pads=[paddings[at] for at in order], order=order_of(data_format), **filling)


_padding("pad2d", [0, 2])
_padding("pad3d", [4, 2, 0])


def _image_sizes(net: NetWriter, name: str, layout: Layout, factor: int) -> list[int | str]:
    """Returns the channels, height and width."""
    if net.rank(name) != 4:
        raise ShapeError(f'"{name}" has {counted(net.rank(name), "dimension")}, but needs 4')
    if factor < 1:
        raise NetError(f"its factor is {factor}, but must be at least 1")
    return net.sizes(name, (3, 1, 2) if layout == "NHWC" else (1, 2, 3))


@rule()
def pixel_shuffle(net: NetWriter, X: str, Out: str, *, upscale_factor: int = 1, data_format: Layout = "NCHW") -> None:
    r = upscale_factor
    channels, height, width = _image_sizes(net, X, data_format, r)
    fewer, larger = size_op(net, "FloorDiv", channels, r * r), [size_op(net, "Mul", n, r) for n in (height, width)]
    if data_format == "NHWC":
        blocks = net.op("Transpose", [net.reshaped(X, [0, 0, 0, fewer, r, r])], axes=[0, 1, 4, 2, 5, 3])
        net.reshaped(blocks, [0, *larger, fewer], Out)
    else:
        blocks = net.op("Transpose", [net.reshaped(X, [0, fewer, r, r, height, width])], axes=[0, 1, 4, 2, 5, 3])
        net.reshaped(blocks, [0, fewer, *larger], Out)


@rule()
def pixel_unshuffle(
    net: NetWriter, X: str, Out: str, *, downscale_factor: int = 1, data_format: Layout = "NCHW"
) -> None:
    r = downscale_factor
    channels, *sizes = _image_sizes(net, X, data_format, r)
    more, (height, width) = size_op(net, "Mul", channels, r * r), (size_op(net, "FloorDiv", n, r) for n in sizes)
    if data_format == "NHWC":
        blocks = net.op("Transpose", [net.reshaped(X, [0, height, r, width, r, channels])], axes=[0, 1, 3, 5, 2, 4])
        net.reshaped(blocks, [0, height, width, more], Out)
    else:
        blocks = net.op("Transpose", [net.reshaped(X, [0, 0, height, r, width, r])], axes=[0, 1, 3, 5, 2, 4])
        net.reshaped(blocks, [0, more, height, width], Out)


@rule()
def channel_shuffle(net: NetWriter, X: str, Out: str, *, groups: int, data_format: Layout = "NCHW") -> None:
    net.op("ChannelShuffle", [X], Out, group=groups, order=order_of(data_format))


@rule()
def shuffle_channel(net: NetWriter, X: str, Out: str, *, group: int = 1) -> None:
    channel_shuffle(net, X, Out, groups=group)


@rule()
def temporal_shift(
    net: NetWriter, X: str, Out: str, *, seg_num: int, shift_ratio: float = 0.25, data_format: Layout = "NCHW"
) -> None:
    channels = _image_sizes(net, X, data_format, seg_num)[0]
    if not isinstance(channels, int):
        raise NotTranslated("channels whose number only running can tell")
    clips = net.reshaped(X, [-1, seg_num, *net.sizes(X, (1, 2, 3))])
    padded, axis = net.op("Pad", [clips, net.vector([0, 1, 0, 0, 0] * 2)]), 4 if data_format == "NHWC" else 2
    first, second = (int(np.float32(channels * count) * np.float32(shift_ratio)) for count in (1, 2))
    parts = [
        net.op("SliceAxes", [padded], axes=[1, axis], starts=[frame, start], ends=[frame + seg_num, end])
        for frame, start, end in ((0, 0, first), (2, first, second), (1, second, channels))
    ]
    net.op("ResizeLike", [net.op("Concat", parts, axis=axis), X], Out)


@rule()
def maxout(net: NetWriter, X: str, Out: str, *, groups: int, axis: int = 1) -> None:
    axis = axis_in(axis, net.rank(X))
    grouped = net.reshaped(X, [*[0] * axis, -1, groups, *net.sizes(X, range(axis + 1, net.rank(X)))])
    net.op("ReduceMax", [grouped], Out, axes=[axis + 1], keepdims=False)


def _window(
    kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> dict[str, Any]:
    return {
        "kernels": kernel,
        "strides": strides,
        "pads": pads if len(pads) != 2 else [*pads] * 2,
        "dilations": dilations,
    }


@rule()
def unfold(
    net: NetWriter,
    X: str,
    Y: str,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> None:
    net.reshaped(net.op("Im2Col", [X], **_window(kernel_sizes, strides, paddings, dilations)), [0, 0, -1], Y)


@rule()
def fold(
    net: NetWriter,
    X: str,
    Y: str,
    *,
    output_sizes: Sequence[int],
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> None:
    batch, rows = net.sizes(X, (0, 1)) if net.rank(X) == 3 else (0, 0)
    shape = net.vector([batch, size_op(net, "FloorDiv", rows, max(math.prod(kernel_sizes), 1)), *output_sizes])
    like = net.op("ConstantFill", [shape], input_as_shape=True)
    net.op("Col2Im", [X, like], Y, **_window(kernel_sizes, strides, paddings, dilations))
