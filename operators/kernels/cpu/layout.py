"""Python helpers for the CPU kernels: image shapes, memory formats, epilogue constants and scratch memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.window import Window
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Epilogue, KernelRequest, MemoryFormat

CHANNELS_LAST = MemoryFormat(channels_last=True)
# The cost of moving one float through the caches, in GEMM multiply-adds.
MOVE_WORK = 8
MIN_RUN = 16  # the fewest contiguous floats worth a loop; smaller planes are transposed to channels-last


class Images(NamedTuple):
    """The NHWC shape of a batch. With fewer than two spatial dimensions, the height is 1."""

    batch: int
    height: int
    width: int
    channels: int

    @classmethod
    def of(cls, op: Ordered, spec: Spec) -> "Images":
        shape: Any = spec.shape
        height, width = (1, 1, *op.sizes(shape))[-2:]
        return cls(shape[0], height, width, op.channels(shape))

    @property
    def size(self) -> int:
        return math.prod(self)


def has_images(request: KernelRequest) -> bool:
    x = request.inputs[0]
    return x.dtype == np.float32 and len(x.shape) in (3, 4)


def channels_last_format(op: Ordered) -> MemoryFormat:
    """Returns the memory format that makes the operator's channels innermost. An NHWC operator's already are."""
    return PLAIN if op.channels_last else CHANNELS_LAST


def is_planar(op: Ordered, request: KernelRequest) -> bool:
    """Whether X arrives channels-first, as one plane for each channel."""
    return not (op.channels_last or request.forms[0].channels_last)


def in_two_dimensions(window: Window) -> Window:
    if len(window.image) == 2:
        return window
    sizes = (window.image, window.kernel, window.strides, window.dilations)
    image, kernel, strides, dilations = ((1, *size) for size in sizes)
    return Window(image, kernel, strides, dilations, (0, *window.before), (0, *window.after), (1, *window.output))


def bounds(epilogue: Epilogue) -> tuple[float, float]:
    """Returns the limits of the epilogue's clamp, infinite where it has none."""
    return -math.inf if epilogue.low is None else epilogue.low, math.inf if epilogue.high is None else epilogue.high


def folded_bias(channels: int, given: Sequence[Array], scale: Array | None, shift: Array | None) -> Array:
    """Returns the bias with the epilogue's scale and shift folded in. `given` holds the operator's bias, if any."""
    bias = given[0].reshape(-1) if given else np.zeros(channels, np.float32)
    return bias.copy() if scale is None or shift is None else bias * scale + shift


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Returns zeros aligned to 128 bytes, so that no vector straddles a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, np.uint8)
    aligned: Array = raw[-raw.ctypes.data % 128 :][:size].view(dtype).reshape(shape)
    return aligned


_spare: list[Array] = []


def borrow_scratch(floats: int) -> Array:
    """Returns scratch memory for at least `floats`. Reused memory is likely in cache, and costs no page faults."""
    try:
        space = _spare.pop()
    except IndexError:
        return aligned_zeros((floats,))
    return space if len(space) >= floats else aligned_zeros((floats,))


def release_scratch(space: Array) -> None:
    if space.nbytes <= 1 << 27:  # a rare huge buffer is not kept for the life of the process
        _spare.append(space)
