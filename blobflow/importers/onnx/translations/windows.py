"""Convolutions and pools."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.importers.onnx.rules import one_of, rule, rules
from blobflow.importers.onnx.translations.shapes import padded
from blobflow.importers.onnx.values import END, OnnxWriter, Size, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import ShapeError, counted

_MOST_TAPS = 1 << 10  # along one axis of a pool that is computed tap by tap


class Slide(NamedTuple):
    """A window along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: Any  # the padding, as Sizes
    after: Any

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _listed(name: str, values: Sequence[int] | None, count: int, least: int) -> Sequence[int]:
    """Returns an attribute that has a number for each axis, by default the least."""
    if values and (len(values) != count or not all(least <= value < 1 << 31 for value in values)):
        raise ShapeError(f"{name} is {values!r:.80}, but needs {counted(count, 'number')} from {least} up")
    return values or [least] * count


def slides_of(
    kernels: Sequence[Any], strides: Sequence[int] = (), dilations: Sequence[int] = (), pads: Sequence[int] = ()
) -> list[Slide]:
    """Reads the attributes that all window operators share. A rule collects those in `**window`."""
    if not all(isinstance(size, int) for size in kernels):
        raise NotTranslated("a kernel whose size only running can tell")
    rank = len(kernels)
    given = {"the kernel": kernels, "strides": strides, "dilations": dilations}
    steps = [_listed(name, values, rank, 1) for name, values in given.items()]
    margins = _listed("pads", pads, 2 * rank, 0)
    return list(map(Slide, *steps, margins[:rank], margins[rank:]))


def _larger(size: Size, least: int) -> Any:
    return max(size, least) if isinstance(size, int) else size.maximum(least)


def _halved(slide: Slide, total: Any, odd_last: bool) -> Slide:
    half = total // 2
    return (
        slide._replace(before=half, after=total - half) if odd_last else slide._replace(before=total - half, after=half)
    )


def with_auto_pad(x: Value, slides: Sequence[Slide], auto_pad: str) -> list[Slide]:
    if one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") == "NOTSET":
        return list(slides)
    if auto_pad == "VALID":
        return [slide._replace(before=0, after=0) for slide in slides]
    rests = (0 if slide.stride == 1 else (x.size(2 + at) - 1) % slide.stride for at, slide in enumerate(slides))
    return [
        _halved(s, _larger(s.span - 1 - rest, 0), auto_pad == "SAME_UPPER")
        for s, rest in zip(slides, rests, strict=True)
    ]


def _margins(slides: Sequence[Slide]) -> list[Any]:
    return [*(slide.before for slide in slides), *(slide.after for slide in slides)]


def _is_fixed(slides: Sequence[Slide]) -> bool:
    return all(isinstance(size, int) for size in _margins(slides))


def _padded(x: Value, slides: Sequence[Slide], filler: Any = 0) -> tuple[Value, list[Slide]]:
    """Pads X with an operator of its own, and returns it with the windows that then need no padding."""
    margins, rank = _margins(slides), len(slides)
    y = padded(x, x.net.vector([0, 0, *margins[:rank], 0, 0, *margins[rank:]]), filler)
    return y, [slide._replace(before=0, after=0) for slide in slides]


def _arguments(slides: Sequence[Slide]) -> dict[str, Any]:
    return {"kernels": [s.kernel for s in slides], "strides": [s.stride for s in slides], "pads": _margins(slides)}


@rule("Conv")
def convolve(
    net: OnnxWriter, x: Value, w: Value, b: Value | None, *, group: int, auto_pad: str, **window: Any
) -> Value:
    slides = with_auto_pad(x, slides_of(window.pop("kernel_shape", ()) or w.shape[2:], **window), auto_pad)
    x = x.with_rank(2 + len(slides))
    if not _is_fixed(slides):
        x, slides = _padded(x, slides)
    return x.apply(
        "Conv", w, *filter(None, [b]), group=group, dilations=[s.dilation for s in slides], **_arguments(slides)
    )


@rule("ConvTranspose")
def convolve_transposed(
    net: OnnxWriter,
    x: Value,
    w: Value,
    b: Value | None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **window: Any,
) -> Value:
    window |= {"pads": ()} if auto_pad == "VALID" else {}
    slides = slides_of(window.pop("kernel_shape", ()) or w.shape[2:], **window)
    x = x.with_rank(2 + len(slides))
    extras = _listed("output_padding", output_padding, len(slides), 0)
    is_same = "SAME" in one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    sizes = _listed("output_shape", output_shape and output_shape[-len(slides) :], len(slides), 0)
    for at, (slide, extra) in enumerate(zip(slides, extras, strict=True)):
        if slide.dilation > 1:
            spaced = net.full([*w.sizes[: 2 + at], slide.span, *w.sizes[3 + at :]], 0, w.dtype)
            w = spaced.apply("SliceAssign", w, axes=[2 + at], starts=[0], ends=[END], steps=[slide.dilation])
        slide = slide._replace(kernel=slide.span, dilation=1)
        if output_shape or is_same:
            total = (
                extra + slide.span - slide.stride + (x.size(2 + at) * slide.stride - sizes[at] if output_shape else 0)
            )
            slide = _halved(slide, _larger(total, 0), auto_pad == "SAME_UPPER")
            slide = slide._replace(after=total - slide.before)  # an output that is too large grows at its end
        slides[at] = slide._replace(after=slide.after - extra)
    if _is_fixed(slides) and all(slide.after >= -slide.stride for slide in slides):
        cropped = [slide._replace(after=max(slide.after, 0)) for slide in slides]
        added = [max(-slide.after, 0) for slide in slides]
        return x.apply("ConvTranspose", w, *filter(None, [b]), group=group, adjs=added, **_arguments(cropped))
    whole = x.apply("ConvTranspose", w, group=group, **_arguments(slides) | {"pads": None})
    y, _ = _padded(whole, [slide._replace(before=-slide.before, after=-slide.after) for slide in slides])
    return y + b.along(1, x.rank) if b else y


def _rounded_up(slides: Sequence[Slide]) -> list[Slide]:
    """Returns the padding with which rounding down gives `ceil_mode`'s windows, none of which starts past X."""
    return [s._replace(after=max(s.after, min(s.after + s.stride, s.span) - 1)) for s in slides]


def _is_usual(x: Value, slides: Sequence[Slide]) -> bool:
    """Whether blobflow's own pools take these windows."""
    return (
        x.dtype.kind == "f"
        and _is_fixed(slides)
        and all(s.dilation == 1 and max(s.before, s.after) < s.kernel for s in slides)
    )


def _taps(x: Value, axis: int, slide: Slide) -> list[Value]:
    """Returns what each cell of the kernel reads along one axis of a padded tensor."""
    if slide.kernel > _MOST_TAPS:
        raise NotTranslated(f"such windows of over {_MOST_TAPS} cells")
    offsets = range(0, slide.span, slide.dilation)
    return [x.cut(axis, at, at + 1 - slide.span or END, slide.stride) for at in offsets]


def _by_taps(x: Value, slides: Sequence[Slide], combine: Callable[[Value, Value], Value], neutral: Any) -> Value:
    y, _ = _padded(x, slides, neutral)
    for axis, slide in enumerate(slides, 2):
        y = functools.reduce(combine, _taps(y, axis, slide))
    return y


def _sums(x: Value, slides: Sequence[Slide]) -> Value:
    if _is_usual(x, slides):
        return x.apply("AveragePool", count_include_pad=True, **_arguments(slides)) * math.prod(
            s.kernel for s in slides
        )
    return _by_taps(x, slides, Value.__add__, 0)


def _max_pool(x: Value, slides: Sequence[Slide], storage_order: int) -> Any:
    net, lowest = x.net, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    if not any(net.wanted[1:]):
        is_usual = _is_usual(x, slides)
        return x.apply("MaxPool", **_arguments(slides)) if is_usual else _by_taps(x, slides, Value.maximum, lowest)
    order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
    places = net.arange(x.apply("Size")).reshape(*(x.size(axis) for axis in order)).transpose(order)
    y, places = _padded(x, slides, lowest)[0], _padded(places, slides, -1)[0]
    for axis, slide in reversed(list(enumerate(slides, 2))):  # so that of equal cells, the first in C order wins
        (y, places), *others = zip(_taps(y, axis, slide), _taps(places, axis, slide), strict=True)
        for cells, numbers in others:
            wins = (cells > y) | (places < 0)
            y, places = wins.where(cells, y), wins.where(numbers, places)
    return y, places


def _average_pool(x: Value, stated: Sequence[Slide], slides: Sequence[Slide], count_include_pad: int) -> Value:
    if count_include_pad and slides is not stated:  # what ceil_mode adds does not count
        if any(slide.dilation > 1 for slide in slides):  # here ONNX's own test counts it, and ONNX Runtime does not
            raise NotTranslated("dilations, ceil_mode and count_include_pad together")
        added = [new._replace(before=0, after=new.after - old.after) for old, new in zip(stated, slides, strict=True)]
        x, slides, count_include_pad = _padded(x, stated)[0], added, 0
    if _is_usual(x, slides):
        return x.apply("AveragePool", count_include_pad=bool(count_include_pad), **_arguments(slides))
    if count_include_pad:
        return _sums(x, slides) / math.prod(slide.kernel for slide in slides)
    return _sums(x, slides) / _sums(x.net.full([1, 1, *x.sizes[2:]], 1, x.dtype), slides)


def _pool(
    kind: str,
    net: OnnxWriter,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    storage_order: int = 0,
    count_include_pad: int = 0,
    p: int = 2,
    **window: Any,
) -> Any:
    x = x.with_rank(2 + len(kernel_shape))
    stated = with_auto_pad(x, slides_of(kernel_shape, **window), auto_pad)
    slides = _rounded_up(stated) if ceil_mode and "SAME" not in auto_pad else stated
    if kind == "max":
        return _max_pool(x, slides, storage_order)
    if kind == "average":
        return _average_pool(x, stated, slides, count_include_pad)
    return _sums(x.apply("Abs").apply("Pow", exponent=one_of("p", p, p or 1)), slides).apply("Pow", exponent=1 / p)


def _global_pool(kind: str, net: OnnxWriter, x: Value, *, p: int | None = None) -> Value:
    return x.apply(kind, global_pooling=True, p=p)


rules({"MaxPool": "max", "AveragePool": "average", "LpPool": "norm"}, _pool)
rules({f"Global{kind}": kind for kind in ("MaxPool", "AveragePool", "LpPool")}, _global_pool)


@rule("MaxUnpool")
def unpool(net: OnnxWriter, x: Value, places: Value, shape: Value | None, **window: Any) -> Value:
    slides = enumerate(slides_of(window.pop("kernel_shape"), **window), 2)
    sizes = [(x.size(axis) - 1) * s.stride + (s.kernel - s.before - s.after) for axis, s in slides]
    zeros = net.full(shape or [x.size(0), x.size(1), *sizes], 0, x.dtype)
    flat = (each.apply("FlattenToVec") for each in (zeros, places, x))
    return net.apply("Scatter", *flat, axis=0).apply("ResizeLike", zeros)


@rule("Col2Im")
def fold(net: OnnxWriter, x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    """Adds each element at its place in the flattened, padded image."""
    rank = image_shape.count
    slides = slides_of([1] * rank, **window)
    places, sizes, channels = net.value(0, np.int64), list[Value](), net.value(x.size(1), np.int64)
    for at, slide in enumerate(slides):
        kernel, size = block_shape.pick(0, at), image_shape.pick(0, at) + (slide.before + slide.after)
        starts = net.arange((size - (kernel - 1) * slide.dilation - 1) // slide.stride + 1) * slide.stride
        cells = (net.arange(kernel) * slide.dilation).along(at, 2 * rank) + starts.along(rank + at, 2 * rank)
        places, sizes, channels = places * size + cells, [*sizes, size], channels // kernel
    rows = x.reshape(x.size(0) * channels, places.apply("Size"))
    zeros = net.full([rows.size(0), functools.reduce(Value.__mul__, sizes)], 0, x.dtype)
    y = zeros.apply("Scatter", places.apply("FlattenToVec").expand(rows.sizes), rows, axis=1, reduction="add")
    crops = [slide._replace(before=-slide.before, after=-slide.after) for slide in slides]
    return _padded(y.reshape(x.size(0), channels, *sizes), crops)[0]
