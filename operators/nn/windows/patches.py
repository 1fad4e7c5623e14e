"""Operators that lay out the cells of sliding windows as channels, and back."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from blobflow.operators.base import shaped
from blobflow.operators.nn.windows.window import Dilated, Window, per_dimension
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import free
from blobflow.runtime.op.registry import register

_MOST_CELLS = 1 << 16  # of a window; each takes a pass


class OnPatches(Dilated):
    outputs = (Port("Y", like="X"),)
    cost = free

    def check(self) -> None:
        super().check()
        if self.legacy_pad:
            raise NetError("legacy_pad is not implemented")

    def patches(self, image: Spec) -> Spec:
        if (cells := math.prod(per_dimension(self, "kernel", 2, 1))) > _MOST_CELLS:
            raise ShapeError(f"a window has {cells} cells, but the most is {_MOST_CELLS}")
        channels = product((self.channels(image.shape), cells))
        return self.resized(image, channels, self.output_sizes(self.sizes(image.shape)))

    def taps(self, window: Window) -> Iterator[Any]:
        """Yields, for each cell of the kernel, the index of what it reads from the padded images."""
        whole: Any = slice(None)
        for offset in itertools.product(*map(range, window.kernel)):
            steps = zip(offset, window.dilations, window.strides, window.output, strict=True)
            cells: Any = tuple(slice(k * gap, k * gap + (n - 1) * stride + 1, stride) for k, gap, stride, n in steps)
            yield self.joined(whole, whole, cells)

    @property
    def cell_axis(self) -> int:
        """Where a window's cells lie when they have an axis of their own, next to the channels."""
        return 3 if self.channels_last else 2


@register
class Im2Col(OnPatches):
    """The cells of each window as the channels of one cell of Y, in the order of a Conv's filter."""

    inputs = (Port("X", FLOATS, rank=4),)

    def infer(self, x: Spec) -> Spec:
        return self.patches(x)

    def run(self, x: Array) -> Any:
        window = self.window(self.sizes(x.shape))
        none: Any = (0, 0)
        margins: Any = tuple(zip(window.before, window.after, strict=True))
        padded = self.xp.pad(x, self.joined(none, none, margins))
        y = self.xp.stack([padded[cells] for cells in self.taps(window)], self.cell_axis)
        return y.reshape(self.patches(Spec(x.shape)).shape)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("Col2Im", g.dy, g.x)


@register
class Col2Im(OnPatches):
    """The transpose of Im2Col: adds each cell of each window to its place in images of the shape of `like`."""

    inputs = (Port("X", FLOATS, rank=3, or_more=True), Port("like", rank=4, anywhere=True))

    def infer(self, x: Spec, like: Spec) -> Spec:
        needed = self.patches(like).shape
        if conflict(x.shape[0], needed[0]) or conflict(product(x.shape[1:]), product(needed[1:])):
            raise ShapeError(f"X has shape {show(x.shape)}, but the windows of like make {show(needed)}")
        return shaped(like)

    def run(self, x: Array, like: Array) -> Any:
        window, channels, axis = self.window(self.sizes(like.shape)), self.channels(like.shape), self.cell_axis
        tap_shape = self.joined(x.shape[0], channels, window.output)
        by_cell = x.reshape(*tap_shape[:axis], math.prod(window.kernel), *tap_shape[axis:])
        sizes = tuple(map(sum, zip(window.image, window.before, window.after, strict=True)))
        padded = self.xp.zeros(self.joined(x.shape[0], channels, sizes), x.dtype)
        whole: Any = slice(None)
        for number, cells in enumerate(self.taps(window)):
            padded[cells] = padded[cells] + by_cell[*[whole] * axis, number]
        inside: Any = tuple(slice(start, start + n) for start, n in zip(window.before, window.image, strict=True))
        return padded[self.joined(whole, whole, inside)].copy()

    def gradient(self, g: Backward) -> Gradients:
        return g.add("ResizeLike", *g.gradient_op("Im2Col", g.dy), g.x)
