"""Local response normalisation, across neighbouring channels."""

import numpy as np

from blobflow.operators.base import (
    Gradient,
    check_gradient,
    shaped,
)
from blobflow.operators.common.arrays import narrowed, widened
from blobflow.operators.nn.channels import IMAGES, Ordered
from blobflow.operators.nn.windows.pool import pool
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register


@register
class LRN(Ordered):
    """Y = X / scale ** beta, where scale = bias + alpha / size * (the sum of X ** 2 over `size` nearby channels)."""

    inputs = (IMAGES,)
    outputs = (Port("Y", like="X"), Port("scale", like="X", optional=True))
    size: int = arg(ge=1, doc="The number of channels in each sum. If it is even, the odd one comes after.")
    alpha: float = arg(default=0.0, doc="The weight of the mean square.")
    beta: float = arg(default=0.0, doc="The exponent.")
    bias: float = arg(default=1.0, doc="Added to the weighted mean square.")

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return x, x

    def nearby_sums(self, x: Array, before: int) -> Array:
        """Sums `x` over a sliding window of `size` channels, which starts `before` channels before each one."""
        channels = (self.channels(x.shape),)
        window = Window(channels, (self.size,), (1,), (1,), (before,), (self.size - 1 - before,), channels)
        return pool(self.xp, x, (self.channel_axis(x.ndim),), window, np.add, 0)

    def scale_of(self, x: Array) -> Array:
        scale = self.nearby_sums(x * x, (self.size - 1) // 2)
        scale *= self.alpha / self.size
        scale += self.bias
        return scale

    def run(self, x: Array) -> tuple[Array, ...]:
        wide = widened(x)
        scale = self.scale_of(wide)
        y = scale**-self.beta
        y *= wide
        return narrowed(x, y, scale) if len(self.site.outputs) > 1 else narrowed(x, y)

    def gradient(self, g: Backward) -> Gradients:
        return g.gradient_op("LRNGradient", g.x, g.y, g.dy)


@register
class LRNGradient(Gradient[LRN]):
    """dX = dY / scale ** beta - 2 * alpha * beta / size * X * (the sum of dY * Y / scale over nearby channels)."""

    inputs = (IMAGES, Port("Y", like="X"), Port("dY", like="X"))
    outputs = (Port("dX", like="X"),)

    def infer(self, x: Spec, y: Spec, dy: Spec) -> Spec:
        check_gradient(x, Y=y, dY=dy)
        return shaped(x)

    def run(self, x: Array, y: Array, dy: Array) -> tuple[Array, ...]:
        forward, scale = self.forward, self.forward.scale_of(widened(x))
        dx = forward.nearby_sums(dy / scale * y, forward.size // 2)
        dx *= x
        dx *= -2 * forward.alpha * forward.beta / forward.size
        dx += dy * scale**-forward.beta
        return narrowed(x, dx)
