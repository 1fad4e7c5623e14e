"""Rules for convolutions, pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.importers.paddle.rules import NotTranslated, Sizes, rule
from blobflow.importers.paddle.writer import NetWriter
from blobflow.operators.nn.windows.window import LegacyPad
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.dims import is_concrete

Layout: TypeAlias = Literal["NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"]
Padding: TypeAlias = Literal["EXPLICIT", "VALID", "SAME"]
_NUMBERS = {2: "two", 3: "three", 4: "four", 6: "six"}


def _rank(*attributes: Sequence[int]) -> int:
    """Returns the number of spatial dimensions, from attributes that have a value for each."""
    return 3 if all(len(values) == 3 for values in attributes) else 2


def order_of(layout: Layout) -> str:
    return "NHWC" if layout in ("NHWC", "NDHWC") else "NCHW"


def _images(net: NetWriter, name: str, layout: Layout, rank: int) -> tuple[Any, ...]:
    """Returns the sizes of a batch of images in their `rank` spatial dimensions."""
    shape = net.spec(name).shape or (None,) * (rank + 2)
    if len(shape) != rank + 2:
        raise ShapeError(f'"{name}" has {counted(len(shape), "dimension")}, but needs {rank + 2}')
    return tuple(shape[1:-1] if order_of(layout) == "NHWC" else shape[2:])


def _check_each(rank: int, least: int, **attributes: Sequence[int]) -> None:
    for name, values in attributes.items():
        if len(values) != rank or min(values) < least:
            raise NetError(f"{name} is {list(values)}, but needs {_NUMBERS[rank]} values of at least {least}")


def _pads(paddings: Sequence[int], algorithm: Padding, rank: int) -> list[int]:
    """Converts Paddle's paddings to those at the start of each dimension, and then at each end."""
    if algorithm != "EXPLICIT":
        return [0] * 2 * rank
    if len(paddings) not in (rank, 2 * rank):
        raise NetError(f"paddings is {list(paddings)}, but needs {_NUMBERS[rank]} values or {_NUMBERS[2 * rank]}")
    return [*paddings, *paddings] if len(paddings) == rank else [*paddings[::2], *paddings[1::2]]


def _kernel(net: NetWriter, filters: str, rank: int) -> tuple[int, ...]:
    kernel = _images(net, filters, "NCHW", rank)
    if not is_concrete(kernel):
        raise NotTranslated("a Filter whose size only running can tell")
    return kernel


def _in_order(net: NetWriter, filters: str, layout: Layout) -> str:
    return net.op("NCHW2NHWC", [filters]) if order_of(layout) == "NHWC" else filters


@rule("conv2d", "depthwise_conv2d", "conv3d")
def conv2d(
    net: NetWriter,
    Input: str,
    Filter: str,
    Output: str,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    padding_algorithm: Padding = "EXPLICIT",
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> None:
    rank = _rank(strides, dilations)
    _check_each(rank, 1, strides=strides, dilations=dilations)
    kernel = _kernel(net, Filter, rank)
    window: dict[str, Any] = {"kernels": kernel, "strides": strides, "order": order_of(data_format)}
    if padding_algorithm != "SAME":
        window |= {"pads": _pads(paddings, padding_algorithm, rank), "dilations": dilations}
    elif all(stride <= size + 1 for size, stride in zip(kernel, strides, strict=True)):
        window["legacy_pad"] = LegacyPad.SAME
    else:  # Caffe2's SAME would skip the first cells
        Input = net.op("PadSame", [Input], **window)
    net.op("Conv", [Input, _in_order(net, Filter, data_format)], Output, group=groups, **window)


@rule("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def conv2d_transpose(
    net: NetWriter,
    Input: str,
    Filter: str,
    Output: str,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    padding_algorithm: Padding = "EXPLICIT",
    output_padding: Sequence[int] = (),
    output_size: Sizes = (),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> None:
    rank = _rank(strides, dilations)
    same, pads, extra = (
        padding_algorithm == "SAME",
        _pads(paddings, padding_algorithm, rank),
        output_padding or (0,) * rank,
    )
    _check_each(rank, 1, strides=strides, dilations=dilations)
    kernel, dilations = _kernel(net, Filter, rank), (1,) * rank if same else dilations
    is_cut = False
    if output_size:
        if same:
            raise NotTranslated("output_size with SAME padding")
        _check_each(rank, 1, output_size=[size if isinstance(size, int) else 1 for size in output_size])
        sizes: Any = (*_images(net, Input, data_format, rank), *output_size)
        is_cut = not all(isinstance(size, int) for size in sizes)  # from the largest output that Paddle allows
        spans = [(kernel[i] - 1) * dilations[i] + 1 - sum(pads[i::rank]) for i in range(rank)]
        extra = [
            stride - 1 if is_cut else sizes[rank + i] - (sizes[i] - 1) * stride - spans[i]
            for i, stride in enumerate(strides)
        ]
    _check_each(rank, 0, output_padding=extra)
    adjs = list(map(min, extra, strides))
    if max(dilations) > 1:
        Filter = _dilated(net, Filter, dilations, [more - adj for more, adj in zip(extra, adjs, strict=True)])
    window: dict[str, Any] = {"kernels": _kernel(net, Filter, rank), "strides": strides, "order": order_of(data_format)}
    inputs, adjs = [Input, _in_order(net, Filter, data_format)], adjs if max(dilations) > 1 else list(extra)
    target = None if same or is_cut else Output
    spread = net.op("ConvTranspose", inputs, target, group=groups, pads=pads, adjs=adjs, **window)
    if same:
        net.op("CropSame", [spread, Input], Output, **window)
    elif is_cut:
        axes = range(2, 2 + rank) if window["order"] == "NCHW" else range(1, 1 + rank)
        net.op("SliceAxes", [spread, net.vector([0] * rank), net.vector(output_size)], Output, axes=axes)


def _dilated(net: NetWriter, filters: str, dilations: Sequence[int], trailing: Sequence[int]) -> str:
    """Returns the filters with zeros between the taps and after the last one.

    A transposed convolution with a single 1 inserts the zeros.
    """
    planes = net.reshaped(filters, [-1, 1, *_kernel(net, filters, len(dilations))])
    one = net.op("ConstantFill", [], shape=[1] * net.rank(planes), value=1.0, dtype=net.dtype(filters))
    planes = net.op("ConvTranspose", [planes, one], kernel=1, strides=dilations, adjs=trailing)
    return net.reshaped(planes, [*net.sizes(filters, (0, 1)), *_kernel(net, planes, len(dilations))])


@rule("pool2d", "pool3d")
def pool2d(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    pooling_type: Literal["max", "avg"],
    ksize: Sequence[int] = (),
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    padding_algorithm: Padding = "EXPLICIT",
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    data_format: Layout = "NCHW",
) -> None:
    kind, order = "MaxPool" if pooling_type == "max" else "AveragePool", order_of(data_format)
    rank = _rank(ksize or strides)
    sizes = _images(net, X, data_format, rank)
    if adaptive and pooling_type == "max" and not global_pooling:
        # Paddle's kernel then takes ksize for the window too. Its adaptive layers use max_pool2d_with_index.
        raise NotTranslated('adaptive=True with pooling_type="max"')
    if global_pooling or (adaptive and set(ksize) == {1}):
        net.op(kind, [X], Out, global_pooling=True, order=order)
        return
    _check_each(rank, 1, ksize=ksize)
    if adaptive:
        net.op("AdaptiveAveragePool", [X], Out, output_size=ksize, order=order)
        return
    _check_each(rank, 1, strides=strides)
    pads, counts_padding = _pads(paddings, padding_algorithm, rank), pooling_type == "avg" and not exclusive
    window: dict[str, Any] = {"kernels": ksize, "strides": strides, "order": order}
    window |= {"legacy_pad": LegacyPad.SAME} if padding_algorithm == "SAME" else {"pads": pads}
    window |= {"count_include_pad": True} if counts_padding else {}

    def is_like_caffe2(size: Any, kernel: int, stride: int, before: int, after: int) -> bool:
        room = (size if isinstance(size, int) else 1) + before + after - kernel
        exact = stride == 1 or (room >= 0 and not (ceil_mode and (room % stride or not isinstance(size, int))))
        return exact and max(before, after) < kernel and not (counts_padding and after > before)

    if padding_algorithm != "SAME" and all(map(is_like_caffe2, sizes, ksize, strides, pads[:rank], pads[rank:])):
        net.op(kind, [X], Out, **window)
    else:
        net.op(f"Overhanging{kind}", [X], Out, ceil_mode=ceil_mode, **window)


def _positions_of_maxima(
    net: NetWriter, images: str, output: str, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> None:
    """Writes where in its flattened plane the first largest cell of each window lies."""
    _images(net, images, "NCHW", 2)
    sizes = net.sizes(images, (2, 3))
    numbers = net.cast(net.op("Range", [net.op("ReduceProd", [net.vector(sizes)])]), np.float64)
    padded = (
        net.op("PadImage", [net.reshaped(x, [-1, 1, *sizes])], pads=pads, value=-math.inf) for x in (images, numbers)
    )
    cells, places = (net.op("Im2Col", [x], kernels=kernel, strides=strides) for x in padded)
    best = net.op("ArgMax", [cells], axis=1)
    found = net.op("GatherElements", [net.op("Expand", [places, net.op("Shape", [best])]), best], axis=1)
    net.reshaped(net.cast(found, np.int32), [*net.sizes(images, (0, 1)), *net.sizes(best, (2, 3))], output)


@rule()
def unpool(
    net: NetWriter,
    X: str,
    Indices: str,
    Out: str,
    *,
    ksize: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    output_size: Sizes = (),
    unpooling_type: Literal["max"] = "max",
    data_format: Literal["NCHW"] = "NCHW",
) -> None:
    _check_each(2, 0, ksize=ksize, strides=strides, paddings=paddings)
    _images(net, X, "NCHW", 2)
    if output_size and all(isinstance(length, str) or length > 0 for length in output_size):
        size = net.cast(net.vector(output_size), np.int64)
    else:
        margins = net.vector([k - stride - 2 * pad for k, stride, pad in zip(ksize, strides, paddings, strict=True)])
        size = net.op("Add", [net.op("Mul", [net.op("Shape", [X], axes=[2, 3]), net.vector(strides)]), margins])
    shape = net.op("Concat", [net.op("Shape", [X], axes=[0, 1]), size], axis=0)
    zeros = net.op("Expand", [net.number(0, net.dtype(X)), shape])
    planes = [net.op("Flatten", [name], axis=2) for name in (zeros, Indices, X)]
    net.op("ResizeLike", [net.op("Scatter", planes, axis=1), zeros], Out)


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool2d_with_index(
    net: NetWriter,
    X: str,
    Out: str,
    Mask: str | None,
    *,
    ksize: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    dilations: Sequence[Literal[1]] = (1, 1),
) -> None:
    # Paddle's adaptive layers have a Mask whether or not it is wanted, and the others only if it is.
    if Mask and len(ksize) == 2 and not (adaptive or global_pooling or ceil_mode):
        _positions_of_maxima(net, X, Mask, ksize, strides, _pads(paddings, "EXPLICIT", 2))
    whole = global_pooling or (adaptive and set(ksize) == {1})
    if whole or not adaptive:
        window: dict[str, Any] = {"ksize": ksize, "strides": strides, "paddings": paddings, "ceil_mode": ceil_mode}
        pool2d(net, X, Out, pooling_type="max", global_pooling=whole, **window)
    else:
        _images(net, X, "NCHW", _rank(ksize))
        _check_each(_rank(ksize), 1, ksize=ksize)
        net.op("AdaptiveMaxPool", [X], Out, output_size=ksize)


def _interpolation(names: Sequence[str], is_v2: bool) -> None:
    """In the first version a scale is one number that gives only the size, and OutSize wins over it."""

    @rule(*names)
    def interpolate(
        net: NetWriter,
        X: str,
        SizeTensor: list[str],
        OutSize: str | None,
        Scale: str | None,
        Out: str,
        *,
        interp_method: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"] = "bilinear",
        scale: Sequence[float] = (),
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        align_corners: bool = True,
        align_mode: Literal[0, 1] = 1,
        data_layout: Layout = "NCHW",
    ) -> None:
        rank = {"linear": 1, "trilinear": 3}.get(interp_method, 2)
        if interp_method == "nearest" and len(net.spec(X).shape or ()) == 5:
            rank = 3
        _images(net, X, data_layout, rank)
        target = net.vector(SizeTensor) if SizeTensor else OutSize or Scale
        if not is_v2:
            scale = [*scale] * rank if max(scale, default=0) > 0 and not target else ()
        elif Scale and OutSize and not SizeTensor:  # the size comes from OutSize, and the ratio from Scale
            scale = (net.constant([Scale], "Scale beside OutSize") * rank)[:rank]
        has_scale = len(scale) >= rank and not SizeTensor
        if has_scale and not min(scale[:rank]) > 0:
            raise NetError(f"scale is {list(scale)}, but must be positive")
        net.op(
            "Interpolate",
            [X, target] if target else [X],
            Out,
            method="bilinear" if interp_method.endswith("linear") else interp_method,
            size=None if target or has_scale else [out_d, out_h, out_w][-rank:],
            scale=scale[:rank] if has_scale else None,
            align_corners=align_corners,
            half_pixel=align_mode == 0 or interp_method == "bicubic",
            recompute_scale=not is_v2 or None,
            order=order_of(data_layout),
        )


_RESIZING = [f"{method}_interp" for method in ("nearest", "linear", "bilinear", "trilinear", "bicubic")]
_interpolation(_RESIZING, False)
_interpolation([f"{name}_v2" for name in _RESIZING], True)
