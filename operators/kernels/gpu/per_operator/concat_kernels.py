"""Concat that keeps its inputs' memory format."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.operators.base import elements
from blobflow.operators.kernels.gpu.launching import Launcher, aligned, lanes
from blobflow.operators.tensor.joining import Concat
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRequest, MemoryFormat, memory_shape


def choose(gpu: Gpu, op: Concat, request: KernelRequest) -> Kernel | None:
    # The optional output of sizes belongs on the host, and a kernel's outputs are all on its device.
    return _Concat(gpu, op, request) if len(request.outputs) == 1 else None


class _Concat(Kernel):
    formatted_inputs = None

    def __init__(self, gpu: Gpu, op: Concat, request: KernelRequest) -> None:
        formats, shape = request.formats, request.outputs[0].shape
        storage = formats[0].storage if all(each.is_narrow for each in formats) else PLAIN.storage
        memory_format = PLAIN if op.stacks else MemoryFormat(any(each.channels_last for each in formats), storage)
        self.takes = self.gives = memory_format
        axis = memory_shape(range(len(shape)), memory_format).index(op.along % len(shape))
        rows = math.prod(memory_shape(shape, memory_format)[:axis])
        widths = [elements(spec) // rows for spec in request.inputs]
        self._launcher = Launcher(gpu, "maps", "place", memory_format, lanes(memory_format, *widths))
        self._widths = [width // self._launcher.lanes for width in widths]

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        start, whole = 0, sum(self._widths)
        for x, width in zip(inputs, self._widths, strict=True):
            size = x.size // self._launcher.lanes
            self._launcher.each(size, aligned(x), *outputs, size, width, whole, start)
            start += width
