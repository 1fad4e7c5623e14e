"""What convolutions and linear layers share: repacking weights, and the epilogue where the library does not fuse it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.kernels.gpu.launching import Launcher, aligned, lanes
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Epilogue, MemoryFormat


def repacked(gpu: Gpu, x: Array, memory_format: MemoryFormat, columns: int = 0, scale: Array | None = None) -> Array:
    """Returns a contiguous copy of a 3-D view in the format's dtype, zero-padded to `columns`, scaled along axis 0."""
    if min(x.strides) < 0:
        x = x.copy()
    y: Array = gpu.xp.empty((*x.shape[:2], columns or x.shape[2]), memory_format.storage.dtype)
    relay = Launcher(gpu, "maps", "relay", memory_format, lanes(memory_format, y.shape[2]))
    size, strides = y.size // relay.lanes, [stride // x.itemsize for stride in x.strides]
    relay.each(size, x, x.itemsize == 2, scale, y, size, y.shape[1], y.shape[2] // relay.lanes, x.shape[2], *strides)
    return y


def folded_bias(
    gpu: Gpu, b: Sequence[Array], scale: Any, shift: Any, channels: int, memory_format: MemoryFormat
) -> Array:
    """Returns the bias with the epilogue's scale and shift folded in. `b` holds the operator's bias, if any."""
    if scale is None:
        bias = b[0] if b else gpu.xp.zeros(channels, np.float32)
    else:
        bias = b[0] * scale + shift if b else shift
    return repacked(gpu, bias.reshape(1, 1, -1), memory_format)


def bounds(epilogue: Epilogue) -> tuple[float, float]:
    high = math.inf if epilogue.high is None else epilogue.high
    return min(high, -math.inf if epilogue.low is None else epilogue.low), high


class EpiloguePass:
    """Applies an epilogue in place, as a separate kernel, to a result of shape (outer, channels, inner)."""

    def __init__(self, gpu: Gpu, memory_format: MemoryFormat, channels: int, inner: int, epilogue: Epilogue) -> None:
        self._launcher = Launcher(
            gpu, "maps", "finish", memory_format, lanes(memory_format, channels if inner == 1 else inner)
        )
        self._arguments = channels, inner, *bounds(epilogue)

    def __call__(self, y: Array, scale: Array | None, bias: Array, residual: Array | None) -> None:
        size = y.size // self._launcher.lanes
        self._launcher.each(size, y, scale, bias, aligned(residual), size, *self._arguments)
