"""The geometry of sliding windows: their arguments, their output sizes, and which cells each window covers."""

import functools
import itertools
import warnings
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from blobflow.operators.nn.channels import Ordered
from blobflow.proto.errors import NetError, NetWarning, ShapeError, counted
from blobflow.runtime.ir.dims import Dim, Shape
from blobflow.runtime.op.arguments import arg


class LegacyPad(IntEnum):
    """The values of Caffe2's `legacy_pad` argument, which derives the padding from the input's size."""

    NOTSET = 0
    VALID = 1
    SAME = 2
    CAFFE = 3


class Tap(NamedTuple):
    """One position in the kernel: the windows in which it falls inside the image, and the image cells it reads."""

    offset: tuple[int, ...]
    windows: tuple[slice, ...]
    cells: tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """A window resolved for one image size. Each field has an entry per spatial dimension.

    Cell k of window i lies on cell `i * stride + k * dilation - before` of the image. Under SAME padding, a stride
    longer than the kernel can make `before` and `after` negative. A transposed convolution has the window of the
    convolution that it reverses, so its image is its output.
    """

    image: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    output: tuple[int, ...]

    @property
    def is_pointwise(self) -> bool:
        """Whether this is a 1x1 kernel with stride 1 and no padding, for which im2col changes nothing."""
        return {*self.kernel, *self.strides} == {1} and not any(self.before + self.after)

    @property
    def is_global(self) -> bool:
        """Whether there is one window, which is the whole image."""
        return self.kernel == self.image and not any(self.before + self.after)

    def taps(self) -> tuple[Tap, ...]:
        """Returns the kernel positions that touch the image. Looping over them avoids a padded copy of the image."""
        return _taps(self)

    def taps_along(self, dim: int) -> list[tuple[int, slice, slice]]:
        """The offset, windows and cells of each tap of one dimension."""
        size, count, stride = self.image[dim], self.output[dim], self.strides[dim]
        dilation, before = self.dilations[dim], self.before[dim]
        taps = []
        lowest = max(0, (before - (count - 1) * stride) // dilation)
        for offset in range(lowest, min(self.kernel[dim], (before + size) // dilation + 1)):
            shift = offset * dilation - before
            first, last = max(0, -(shift // stride)), min(count - 1, (size - 1 - shift) // stride)
            if first <= last:
                cells = slice(first * stride + shift, last * stride + shift + 1, stride)
                taps.append((offset, slice(first, last + 1), cells))
        return taps


@functools.lru_cache(maxsize=512)
def _taps(window: Window) -> tuple[Tap, ...]:
    by_dim = map(window.taps_along, range(len(window.image)))
    return tuple(Tap(*zip(*parts, strict=True)) for parts in itertools.product(*by_dim))


def _sides(op: Ordered, name: str) -> dict[str, Any]:
    return {f"{name}_{side}": getattr(op, f"{name}_{side}") for side in ("tlbr" if name == "pad" else "hw")}


def given_values(op: Ordered, name: str) -> tuple[int, ...]:
    """Returns the values given for an argument that Caffe2 spells in three ways, or () if there are none.

    As in Caffe2, the list (`strides`) wins over the single number (`stride`), and that wins over the sides (`stride_h`
    and `stride_w`), which count only if all are given.
    """
    listed, single = getattr(op, f"{name}s"), getattr(op, name)
    if listed or single is not None:
        return listed or (single,)
    sides = tuple(_sides(op, name).values())
    return () if None in sides else sides


def warn_if_ignored(op: Ordered, name: str) -> None:
    """Warns of each spelling of an argument that was given but has no effect (see `given_values`)."""
    used = given_values(op, name)
    for spelling, value in {name: getattr(op, name), **_sides(op, name)}.items():
        if value is not None and value not in used:
            reason = "another spelling of it wins" if used else f"it needs all of {', '.join(_sides(op, name))}"
            message = f'{type(op).__name__} ignores its argument "{spelling}": {reason}'
            warnings.warn(message, NetWarning, stacklevel=1)


def per_dimension(op: Ordered, name: str, rank: int, default: int) -> tuple[int, ...]:
    """Returns an argument's value for each of `rank` spatial dimensions. Padding has all starts, then all ends."""
    values, count = given_values(op, name), 2 * rank if name == "pad" else rank
    if len(values) <= 1 and not getattr(op, f"{name}s"):
        return (values or (default,)) * count
    if len(values) != count:
        raise ShapeError(
            f"{name} has {counted(len(values), 'value')}, but X has {counted(rank, 'spatial dimension')}",
            f"give {name}s {counted(count, 'value')}",
        )
    return values


class Windowed(Ordered):
    """The base of convolutions and pools: a kernel that slides over X, with strides and padding."""

    pad: int | None = arg(default=None, doc="Cells to add on every side. By default, none.")
    pad_t: int | None = arg(default=None, doc="Rows to add at the top. The four sides are given together.")
    pad_l: int | None = arg(default=None, doc="Columns to add on the left.")
    pad_b: int | None = arg(default=None, doc="Rows to add at the bottom.")
    pad_r: int | None = arg(default=None, doc="Columns to add on the right.")
    pads: tuple[int, ...] = arg(default=(), doc="Cells to add at the start of each dimension, then at each end.")
    kernel: int | None = arg(default=None, ge=0, doc="The window's size in every dimension.")
    kernel_h: int | None = arg(default=None, ge=0, doc="The window's height, with `kernel_w`.")
    kernel_w: int | None = arg(default=None, ge=0, doc="The window's width, with `kernel_h`.")
    kernels: tuple[int, ...] = arg(default=(), ge=0, doc="The window's size in each dimension.")
    stride: int | None = arg(default=None, ge=1, doc="The step between windows in every dimension. By default, 1.")
    stride_h: int | None = arg(default=None, ge=1, doc="The vertical step, with `stride_w`.")
    stride_w: int | None = arg(default=None, ge=1, doc="The horizontal step, with `stride_h`.")
    strides: tuple[int, ...] = arg(default=(), ge=1, doc="The step in each dimension.")
    legacy_pad: int = arg(
        default=0,
        ge=0,
        le=3,
        doc="1: no padding. 2: pad to the input's size over the stride, with the odd cell at the end. "
        "3: round the output's size up, as Caffe's pooling does.",
    )

    def check(self) -> None:
        warn_if_ignored(self, "pad")
        self.check_kernel()
        warn_if_ignored(self, "kernel")
        warn_if_ignored(self, "stride")
        pads = given_values(self, "pad")
        if min(pads, default=0) < 0:
            raise NetError(f"padding must be at least 0, not {min(pads)}")
        if any(pads) and self.legacy_pad in (LegacyPad.VALID, LegacyPad.SAME):
            raise NetError(f"legacy_pad={self.legacy_pad} decides the padding, so none may be given")

    def check_kernel(self) -> None:
        if not min(given_values(self, "kernel"), default=0):
            raise NetError("it needs a kernel size of at least 1", "give kernel, kernel_h and kernel_w, or kernels")

    def window(self, sizes: tuple[int, ...]) -> Window:
        """Returns the window's geometry for an X of these spatial sizes."""
        return Window(sizes, *zip(*map(_Slide.resolved, self._slides(len(sizes)), sizes), strict=True))

    def output_sizes(self, sizes: Shape) -> Shape:
        return tuple(map(_Slide.output, self._slides(len(sizes)), sizes))

    def _slides(self, rank: int) -> list["_Slide"]:
        pads = per_dimension(self, "pad", rank, 0)
        steps = (per_dimension(self, name, rank, 1) for name in ("kernel", "stride", "dilation"))
        return list(map(_Slide._make, zip(*steps, pads[:rank], pads[rank:], [self.legacy_pad] * rank, strict=True)))


class _Slide(NamedTuple):
    """A window's arguments along one spatial dimension. `rule` is a LegacyPad."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    rule: int

    def resolved(self, size: int) -> tuple[int, ...]:
        """Returns the kernel, stride, dilation, padding before and after, and output size for an input of `size`."""
        kernel, stride, dilation, before, after, rule = self
        span = (kernel - 1) * dilation + 1
        if rule == LegacyPad.SAME:
            needed = (size - 1) // stride * stride + span - size
            before = needed // 2 if needed >= 0 else -(-needed // 2)  # rounded toward zero
            after = needed - before
        elif rule == LegacyPad.CAFFE:
            last = -((span - size - 2 * before) // stride) * stride
            if before and last >= size + before:
                last -= stride
            after = max(before, last + span - size - before) if last >= 0 else before
        if not size:
            raise ShapeError("X has a spatial dimension of size 0")
        if size + before + after < span:
            raise ShapeError(f"the window spans {span} cells, but X has {size + before + after} with its padding")
        return kernel, stride, dilation, before, after, (size + before + after - span) // stride + 1

    def output(self, size: Dim) -> Dim:
        if isinstance(size, int):
            return self.resolved(size)[-1]
        # The size is symbolic. At stride 1 the window changes every size by the same amount, so one trial tells whether
        # the size is kept.
        ample = self.kernel * self.dilation
        return size if self.stride == 1 and self.output(ample) == ample else None


class Dilated(Windowed):
    """The base of windows that accept a dilation. ConvTranspose has none, and a geometry of its own."""

    dilation: int | None = arg(default=None, ge=1, doc="The step between a window's cells. By default, 1.")
    dilation_h: int | None = arg(default=None, ge=1, doc="The vertical dilation, with `dilation_w`.")
    dilation_w: int | None = arg(default=None, ge=1, doc="The horizontal dilation, with `dilation_h`.")
    dilations: tuple[int, ...] = arg(default=(), ge=1, doc="The dilation in each dimension.")

    def check(self) -> None:
        super().check()
        warn_if_ignored(self, "dilation")
