"""Conv, ConvTranspose and their gradients.

The `run` methods are the reference implementation, by im2col and GEMM (im2col.py). The CPU's kernels implement that
module's three functions, and the GPU's replace whole operators. Both are in operators/kernels.
"""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from blobflow.operators.base import Gradient, check_gradient, shaped
from blobflow.operators.common.arrays import widened
from blobflow.operators.nn.windows.im2col import correlate, data_gradient, weight_gradient
from blobflow.operators.nn.windows.window import Dilated, Window, Windowed, per_dimension, warn_if_ignored
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, Shape, conflict, product, shapes_conflict, show, unify
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.registry import register


class Convolution(Windowed):
    """The ports, shape checks, cost and choice of kernel that Conv and ConvTranspose share."""

    inputs = (
        Port("X", FLOATS, rank=3, or_more=True),
        Port("W", like="X", rank=3, or_more=True),
        Port("b", like="X", rank=1, optional=True),
    )
    outputs = (Port("Y", like="X"),)
    ignored = ("no_bias",)
    gradient_type: ClassVar[str]
    no_gradient_to_input: bool = arg(default=False, doc="X has no gradient.")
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

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        x, w, *b = inputs
        # Each element of Y (of X, if transposed) costs one multiply-add for each weight of a filter.
        cells = size_of(x if isinstance(self, ConvTranspose) else outputs[0])
        return Cost(product((cells, *w.shape[1:])), size_of(outputs[0]) if b else 0)

    def finished(self, y: Array, b: Array | None, like: Array) -> Array:
        """The reference epilogue: adds the bias in place, and casts to the dtype of `like`."""
        if b is not None:
            y += self.per_channel(b, y.ndim)
        return y.astype(like.dtype, copy=False)

    def gradient(self, g: Backward) -> Gradients:
        to_bias, to_input = len(g.inputs) == 3, g.wants(0) and not self.no_gradient_to_input
        found = g.gradient_op(
            self.gradient_type, *g.inputs[:2], g.dy, outputs=1 + to_bias + to_input, no_bias=not to_bias
        )
        return found.pop() if to_input else None, *found


C = TypeVar("C", "Conv", "ConvTranspose")


class ConvolutionGradient(Gradient[C]):
    inputs = (*Convolution.inputs[:2], Port("dY", like="X"))
    outputs = (Port("dW", like="X"), Port("db", like="X", optional=True), Port("dX", like="X", optional=True))
    no_bias: bool = arg(default=False, doc="There is no db, and the second output is dX.")

    def check(self) -> None:
        super().check()
        if len(self.site.outputs) == 1 and not self.no_bias:
            raise NetError("it needs db as its second output, unless no_bias is 1")
        self.set_trait("spares_last", len(self.site.outputs) == 3 - self.no_bias)

    @property
    def to_input(self) -> bool:
        """Whether the net asks for dX."""
        return len(self.site.outputs) != 2 - self.no_bias

    def infer(self, x: Spec, w: Spec, dy: Spec) -> tuple[Spec, ...]:
        y: Spec = self.forward.infer(x, w)
        check_gradient(y, dY=dy)
        return shaped(w), *[Spec((self.forward.channels(y.shape),))] * (not self.no_bias), shaped(x)

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        x, w, dy = inputs
        each = self.forward.cost((x, w), (dy,)).multiply_adds
        return Cost(product((1 + self.to_input, each)), 0 if self.no_bias else size_of(dy))

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        forward = self.forward
        window = forward.window(forward.sizes(x.shape))
        dw, dx = self.adjoints(*(forward.to_channels_first(widened(array)) for array in (x, w, dy)), window)
        results: list[Array] = [
            forward.from_channels_first(a).astype(x.dtype, copy=False) for a in (dw, dx) if a is not None
        ]
        return tuple(results) if self.no_bias else (results[0], forward.channel_sums(dy), *results[1:])

    adjoints: ClassVar[Callable[..., tuple[Array, Array | None]]]  # returns dW, and dX if the net asks for it


@register
class Conv(Convolution, Dilated):
    """Correlates X with the filters W over any number of spatial dimensions, and adds b.

    W is (outputs, channels / group, *kernel), or (outputs, *kernel, channels / group) with order NHWC.
    """

    gradient_type = "ConvGradient"

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        kernel = per_dimension(self, "kernel", len(x.shape) - 2, 1)
        self.check_filter(x, w, kernel, product((self.channels(w.shape), self.group)))
        return self.resized(x, self.with_bias(w.shape[0], b), self.output_sizes(self.sizes(x.shape)))

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        window = self.window(self.sizes(x.shape))
        images, filters = self.to_channels_first(widened(x)), self.to_channels_first(widened(w))
        y = self.from_channels_first(correlate(self.xp, images, filters, window, self.group))
        return self.finished(y, b, x)


@register
class ConvGradient(ConvolutionGradient[Conv]):
    """The gradients of W, of b unless `no_bias`, and of X if there is an output left for it."""

    def adjoints(self, x: Array, w: Array, dy: Array, window: Window) -> tuple[Array, Array | None]:
        dw = weight_gradient(self.xp, x, dy, window, self.forward.group)
        return dw, data_gradient(self.xp, dy, w, window, self.forward.group) if self.to_input else None


@register
class Conv1D(Conv):
    """Another name for Conv."""


@register
class Conv1DGradient(ConvGradient):
    """Another name for ConvGradient."""


@register
class Conv2D(Conv):
    """Another name for Conv."""


@register
class Conv2DGradient(ConvGradient):
    """Another name for ConvGradient."""


@register
class Conv3D(Conv):
    """Another name for Conv."""


@register
class Conv3DGradient(ConvGradient):
    """Another name for ConvGradient."""


@register
class ConvTranspose(Convolution):
    """The transpose of Conv: each cell of X adds its filters to a window of Y, and the padding is taken off Y.

    W is (channels, outputs / group, *kernel), or (channels, *kernel, outputs / group) with order NHWC.
    """

    gradient_type = "ConvTransposeGradient"
    legacy_pad: int = arg(default=0, ge=0, le=2, doc="1 and 2 both mean no padding.")
    adj: int | None = arg(default=None, ge=0, doc="Cells to add at the end of every dimension. By default, none.")
    adj_h: int | None = arg(default=None, ge=0, doc="Rows to add at the bottom, with `adj_w`.")
    adj_w: int | None = arg(default=None, ge=0, doc="Columns to add on the right, with `adj_h`.")
    adjs: tuple[int, ...] = arg(default=(), ge=0, doc="Cells to add at the end of each dimension.")

    def check(self) -> None:
        super().check()
        warn_if_ignored(self, "adj")

    def window(self, sizes: tuple[int, ...]) -> Window:
        """Returns the window of the convolution that this one transposes, for an X of these spatial sizes."""
        rank = len(sizes)
        kernel, strides = per_dimension(self, "kernel", rank, 1), per_dimension(self, "stride", rank, 1)
        pads = per_dimension(self, "pad", rank, 0)
        return Window(self.output_sizes(sizes), kernel, strides, (1,) * rank, pads[:rank], pads[rank:], sizes)

    def output_sizes(self, sizes: Shape) -> tuple[Any, ...]:
        rank = len(sizes)
        kernel, strides = per_dimension(self, "kernel", rank, 1), per_dimension(self, "stride", rank, 1)
        pads, adjs = per_dimension(self, "pad", rank, 0), per_dimension(self, "adj", rank, 0)
        results: list[Dim] = []
        for dim, (size, stride, adj) in enumerate(zip(sizes, strides, adjs, strict=True)):
            if adj > stride:
                raise ShapeError(f"adj={adj} is larger than stride={stride}")
            extra = kernel[dim] + adj - pads[dim] - pads[rank + dim] - stride
            if not isinstance(size, int):
                results.append(None if extra else product((size, stride)))
            elif not size or size * stride + extra < 1:
                raise ShapeError(f"a spatial dimension of size {size} leaves no output once the padding is taken off")
            else:
                results.append(size * stride + extra)
        return tuple(results)

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        self.check_filter(x, w, per_dimension(self, "kernel", len(x.shape) - 2, 1), w.shape[0])
        channels = self.with_bias(product((self.channels(w.shape), self.group)), b)
        return self.resized(x, channels, self.output_sizes(self.sizes(x.shape)))

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        images, filters = self.to_channels_first(widened(x)), self.to_channels_first(widened(w))
        y = data_gradient(self.xp, images, filters, self.window(self.sizes(x.shape)), self.group)
        return self.finished(self.from_channels_first(y), b, x)


@register
class ConvTransposeGradient(ConvolutionGradient[ConvTranspose]):
    """The gradients of W, of b unless `no_bias`, and of X if there is an output left for it."""

    def adjoints(self, x: Array, w: Array, dy: Array, window: Window) -> tuple[Array, Array | None]:
        dw = weight_gradient(self.xp, dy, x, window, self.forward.group)
        return dw, correlate(self.xp, dy, w, window, self.forward.group) if self.to_input else None
