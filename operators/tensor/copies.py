"""Copy operators.

Values are immutable, and the compiler's placement pass moves them between devices. So these operators return their
input, and differ only in the device on which they run.
"""

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import device_of, move
from blobflow.runtime.gradient import Backward, Gradients, stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, Value
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register


@register
class Copy(Caffe2Operator):
    """Y = X. Later writes to either blob do not reach the other."""

    inputs = (Port("X", ragged=True),)
    outputs = (Port("Y", like="X"),)
    rearranges = fusable = True

    def infer(self, x: Spec) -> Spec:
        return x

    def run(self, x: Value) -> Value:
        return x

    def gradient(self, g: Backward) -> Gradients:
        return g.dy  # the placement pass moves dY to the device that reads it


@register
class Alias(Copy):
    """Y = X. Unlike in Caffe2, later writes to either blob do not reach the other."""


@register
class StopGradient(Copy):
    """Y = X, and no gradient flows back through it."""

    gradient = stops


@register
class CopyCPUToGPU(Copy):
    """Y = X on the GPU. Where the user has chosen the CPU, it stays there."""

    default_device = "gpu:0"


@register
class CopyFromCPUInput(Copy):
    """Y = X on this operator's device."""


@register
class CopyGPUToCPU(Copy):
    """Y = X on the host."""

    host_only = True


@register
class EnsureCPUOutput(CopyGPUToCPU):
    """Y = X on the host, wherever X is."""


@register
class CopyOnDeviceLike(Caffe2Operator):
    """Y = X on the device where `like` is."""

    inputs = (Port("X", anywhere=True, ragged=True), Port("like", anywhere=True))
    outputs = (Port("Y", like="X", anywhere=True),)
    rearranges = True

    def infer(self, x: Spec, like: Spec) -> Spec:
        return x if x.dtype == STRING else x.but(device=like.device)

    def run(self, x: Checked, like: Array) -> Checked:
        return move(x, device_of(like))

    def gradient(self, g: Backward) -> Gradients:
        return g.dy  # the placement pass moves dY to the device that reads it
