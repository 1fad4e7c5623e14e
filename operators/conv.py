"""Convolutions."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from blobflow.operators.base import ELEMENT_WORK, elements, tuned_kernel
from blobflow.operators.channels import Ordered, widened
from blobflow.operators.window import Sliding, Spreading, Window
from blobflow.proto.errors import ShapeError, counted
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import Dim, conflict, product, shapes_conflict, show, unify
from blobflow.runtime.operator import FLOATS, Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.tuning import Kernel, Request
from blobflow.runtime.values import Array

COLUMN_BYTES = 1 << 25  # a batch goes in parts whose columns fit in this, or else sample by sample

_ALL: Any = slice(None)  # NumPy's stubs cannot type an index with unpacked parts


def _parts(batch: int, sample_bytes: int) -> Iterator[slice]:
    """The first part is the largest."""
    step = max(1, COLUMN_BYTES // sample_bytes)
    return (slice(start, min(start + step, batch)) for start in range(0, batch, step))


class Convolution(Ordered):
    """What Conv and ConvTranspose share."""

    inputs = (
        Port("X", FLOATS, rank=3, or_more=True),
        Port("W", like="X", rank=3, or_more=True),
        Port("b", like="X", rank=1, optional=True),
    )
    outputs = (Port("Y", like="X"),)
    ignored = ("no_bias", "no_gradient_to_input")
    group: int = arg(default=1, ge=1, doc="Splits the channels of X and of Y into this many blocks, joined one to one.")

    def check_filter(self, x: Spec, w: Spec, kernel: tuple[int, ...], taken: Dim) -> None:
        if len(w.shape) != len(x.shape):
            raise ShapeError(f"X has {counted(len(x.shape), 'dimension')}, but W has {len(w.shape)}")
        layout_hint = f"with order {self.order}, W's kernel is its dimensions {self.spatial_axes(len(w.shape))}"
        if shapes_conflict(self.sizes(w.shape), kernel):
            raise ShapeError(f"the kernel is {show(kernel)}, but W's is {show(self.sizes(w.shape))}", layout_hint)
        if conflict(self.channels(x.shape), taken):
            raise ShapeError(
                f"X has {self.channels(x.shape)} channels, but W takes {taken} with group={self.group}",
                self.order_hint(x, taken),
            )
        if isinstance(w.shape[0], int) and w.shape[0] % self.group:
            raise ShapeError(f"W has {w.shape[0]} filters, which group={self.group} does not divide")

    def with_bias(self, channels: Dim, b: Spec | None) -> Dim:
        if b is not None and conflict(channels, b.shape[0]):
            raise ShapeError(f"W gives {channels} channels, but b has {b.shape[0]}")
        return channels if b is None else unify(channels, b.shape[0])

    def channel_of(self, y: Spec) -> int:
        return self.channel_axis(len(y.shape))

    def tuned(self, request: Request) -> Kernel | None:
        x, w, y = *request.inputs[:2], request.outputs[0]
        positions = min(elements(spec) // self.channels(spec.shape) for spec in (x, y))
        cells = self.channels(x.shape) * math.prod(self.sizes(w.shape))  # of a window, which NumPy would copy
        return tuned_kernel("conv", self, request, positions * (elements(w) + ELEMENT_WORK * cells))

    def finished(self, y: Array, b: Array | None, like: Array) -> Array:
        if b is not None:
            y += self.per_channel(b, y.ndim)
        return y.astype(like.dtype, copy=False)


@register
class Conv(Convolution, Sliding):
    """Correlates X with the filters W over any number of spatial dimensions, and adds b.

    W is (outputs, channels / group, *kernel), or (outputs, *kernel, channels / group) with order NHWC.
    """

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        kernel = self.spelled("kernel", len(x.shape) - 2, 1)
        self.check_filter(x, w, kernel, product((self.channels(w.shape), self.group)))
        return self.resized(x, self.with_bias(w.shape[0], b), self.output_sizes(self.sizes(x.shape)))

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        window = self.window(self.sizes(x.shape))
        shape = self.joined(len(x), len(w), window.output)
        if not (x.size and w.size):
            y = self.xp.zeros(shape, x.dtype)
        elif self.channels_last and window.is_pointwise and self.group == 1:
            y = (widened(x).reshape(-1, x.shape[-1]) @ widened(w).reshape(len(w), -1).T).reshape(shape)
        else:
            images, filters = self.to_channels_first(widened(x)), self.to_channels_first(widened(w))
            convolve = self._depthwise if self.group > 1 and filters.shape[1] == 1 else self._by_columns
            y = self.from_channels_first(convolve(images, filters, window))
        return self.finished(y, b, x)

    def _by_columns(self, x: Array, w: Array, window: Window) -> Array:
        batch, channels, positions = len(x), x.shape[1], math.prod(window.output)
        matrices = w.reshape(self.group, len(w) // self.group, -1)
        if window.is_pointwise or window.covers_few(x):
            cells = x if window.is_pointwise else window.gathered(x, 0)
            products: Array = matrices @ cells.reshape(batch, self.group, -1, positions)
            return products.reshape(batch, len(w), *window.output)
        y: Array = self.xp.empty((batch, len(w), *window.output), x.dtype)
        products = y.reshape(batch, self.group, -1, positions)
        parts = list(_parts(batch, channels * math.prod(window.kernel) * positions * x.itemsize))
        # No tap writes where the padding is, so those zeros last from part to part.
        buffer = self.xp.zeros((parts[0].stop, channels, *window.kernel, *window.output), x.dtype)
        for part in parts:
            columns = buffer[: part.stop - part.start]
            for tap in window.taps():
                columns[_ALL, _ALL, *tap.offset, *tap.windows] = x[part, _ALL, *tap.cells]
            self.xp.matmul(matrices, columns.reshape(len(columns), self.group, -1, positions), out=products[part])
        return y

    def _depthwise(self, x: Array, w: Array, window: Window) -> Array:
        """With one channel in a group there is no matrix product to gain from columns."""
        copies = len(w) // self.group
        y: Array = self.xp.zeros((len(x), self.group, copies, *window.output), x.dtype)
        weights = w.reshape(self.group, copies, *window.kernel, *[1] * len(window.kernel))
        for part in _parts(len(x), y.nbytes // len(x)):
            for tap in window.taps():
                sums = y[part, _ALL, _ALL, *tap.windows]
                sums += x[part, _ALL, np.newaxis, *tap.cells] * weights[_ALL, _ALL, *tap.offset]
        return y.reshape(len(x), len(w), *window.output)


@register
class Conv1D(Conv):
    """Another name for Conv."""


@register
class Conv2D(Conv):
    """Another name for Conv."""


@register
class Conv3D(Conv):
    """Another name for Conv."""


@register
class ConvTranspose(Convolution, Spreading):
    """The transpose of Conv: each cell of X adds its filters to a window of Y, and the padding is taken off Y.

    W is (channels, outputs / group, *kernel), or (channels, *kernel, outputs / group) with order NHWC.
    """

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        self.check_filter(x, w, self.spelled("kernel", len(x.shape) - 2, 1), w.shape[0])
        channels = self.with_bias(product((self.channels(w.shape), self.group)), b)
        return self.resized(x, channels, self.output_sizes(self.sizes(x.shape)))

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        window = self.window(self.sizes(x.shape))
        images, filters = self.to_channels_first(widened(x)), self.to_channels_first(widened(w))
        channels, positions = filters.shape[1] * self.group, math.prod(window.output)
        y = self.xp.zeros((len(x), channels, *window.image), images.dtype)
        if x.size and w.size:
            matrices = filters.reshape(self.group, len(w) // self.group, -1).swapaxes(1, 2)
            rows = images.reshape(len(x), self.group, -1, positions)
            for part in _parts(len(x), channels * math.prod(window.kernel) * positions * y.itemsize):
                columns = (matrices @ rows[part]).reshape(-1, channels, *window.kernel, *window.output)
                for tap in window.taps():
                    sums = y[part, _ALL, *tap.cells]
                    sums += columns[_ALL, _ALL, *tap.offset, *tap.windows]
        return self.finished(self.from_channels_first(y), b, x)
