"""Copies. Values never change, and placement moves them between devices, so each only says where it runs."""

from blobflow.operators.base import Caffe2Operator
from blobflow.runtime.operator import Port
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Spec
from blobflow.runtime.values import Value


@register
class Copy(Caffe2Operator):
    """Y = X. Later writes to either blob do not reach the other."""

    inputs = (Port("X", ragged=True),)
    outputs = (Port("Y", like="X"),)
    rearranges = True

    def infer(self, x: Spec) -> Spec:
        return x

    def run(self, x: Value) -> Value:
        return x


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
