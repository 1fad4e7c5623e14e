"""The two ends of Caffe2's style transfer nets: from a phone's BGRA pixels to floats, and back."""

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import ShapeError
from blobflow.runtime.devices import move
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Dim, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, UINT8, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register


def _check_channels(channels: Dim, colors: str, mean: Spec) -> None:
    if conflict(channels, len(colors)):
        raise ShapeError(f"X has {channels} channels, but needs the {len(colors)} of {colors}")
    if conflict(product(mean.shape), 3):
        raise ShapeError(f"mean has {product(mean.shape)} values, but needs the 3 of BGR")


@register
class PackedInt8BGRANHWCToNCHWCStylizerPreprocess(Caffe2Operator):
    """Turns NHWC bytes of BGRA into NCHW floats of BGR, subtracts the mean and adds Gaussian noise."""

    inputs = (Port("X", UINT8, rank=4), Port("mean", FLOAT32))
    outputs = (Port("Y", FLOAT32),)
    pure = False
    contextual = True
    allocates = True
    gradient = stops
    noise_std: float = arg(default=10.0, ge=0, doc="The standard deviation of the noise.")
    noise_size: int = arg(default=491, ge=1, doc="The noise repeats after this many pixels.")

    def check(self) -> None:
        self.set_trait("pure", not self.noise_std)

    def infer(self, x: Spec, mean: Spec) -> Spec:
        batch, height, width, channels = x.shape
        _check_channels(channels, "BGRA", mean)
        return Spec((batch, 3, height, width), layout=x.layout and "CHW", lod_level=x.lod_level)

    def run(self, context: Context, x: Array, mean: Array) -> Array:
        y: Array = x[..., :3].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        y -= mean.reshape(3, 1, 1)
        if self.noise_std and y.size:
            height, width = y.shape[2:]
            cycle = context.rng(self).standard_normal(min(self.noise_size, height * width), np.float32)
            y += move(np.resize(cycle * self.noise_std, (height, width)), self.site.device)
        return y


@register
class BRGNCHWCToPackedInt8BGRAStylizerDeprocess(Caffe2Operator):
    """Adds the mean to NCHW floats of BGR, and clamps and truncates them to NHWC bytes of BGRA with alpha 255."""

    inputs = (Port("X", FLOAT32, rank=4), Port("mean", FLOAT32))
    outputs = (Port("Y", UINT8),)
    allocates = True
    gradient = stops

    def infer(self, x: Spec, mean: Spec) -> Spec:
        batch, channels, height, width = x.shape
        _check_channels(channels, "BGR", mean)
        return Spec((batch, height, width, 4), layout=x.layout and "HWC", lod_level=x.lod_level)

    def run(self, x: Array, mean: Array) -> Array:
        y: Array = self.xp.full((len(x), *x.shape[2:], 4), 255, np.uint8)
        y[..., :3] = (x + mean.reshape(3, 1, 1)).clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
        return y
