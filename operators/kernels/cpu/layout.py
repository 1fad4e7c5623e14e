"""What the kernels share in Python: batches of images as they lie in memory, epilogues, and scratch space."""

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
# In multiply-adds of a matrix product: what it takes to move a float through the caches.
MOVE_WORK = 8
LEAST_RUN = 16  # floats that are worth a loop of their own. Smaller planes are better transposed


class Images(NamedTuple):
    """A batch with the channels innermost. One with fewer than two spatial dimensions has a single row."""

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


def form_for(op: Ordered) -> MemoryFormat:
    """The form in which the operator's channels are innermost."""
    return PLAIN if op.channels_last else CHANNELS_LAST


def is_planar(op: Ordered, request: KernelRequest) -> bool:
    """Whether X arrives with its channels apart."""
    return not (op.channels_last or request.forms[0].channels_last)


def in_two_dimensions(window: Window) -> Window:
    if len(window.image) == 2:
        return window
    sizes = (window.image, window.kernel, window.strides, window.dilations)
    image, kernel, strides, dilations = ((1, *size) for size in sizes)
    return Window(image, kernel, strides, dilations, (0, *window.before), (0, *window.after), (1, *window.output))


def bounds(epilogue: Epilogue) -> tuple[float, float]:
    return -math.inf if epilogue.low is None else epilogue.low, math.inf if epilogue.high is None else epilogue.high


def folded_bias(channels: int, given: Sequence[Array], scale: Array | None, shift: Array | None) -> Array:
    """What is left to add once the weights are scaled. `given` holds the operator's own bias, if it has one."""
    bias = given[0].reshape(-1) if given else np.zeros(channels, np.float32)
    return bias.copy() if scale is None or shift is None else bias * scale + shift


def pieces(count: int, size: int) -> int:
    return -(-count // size)


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """It starts at a pair of cache lines, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, np.uint8)
    aligned: Array = raw[-raw.ctypes.data % 128 :][:size].view(dtype).reshape(shape)
    return aligned


_spare: list[Array] = []


def borrow(floats: int) -> Array:
    """Scratch space, to `give_back`. It is likely to be in the cache, and costs no page faults."""
    try:
        space = _spare.pop()
    except IndexError:
        return aligned_zeros((floats,))
    return space if len(space) >= floats else aligned_zeros((floats,))


def give_back(space: Array) -> None:
    if space.nbytes <= 1 << 27:  # a rare giant is not kept for the life of the process
        _spare.append(space)
