"""Starts the kernels of the .cu files here. No shape enters a source, so new shapes compile nothing."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, KernelRequest, MemoryFormat

ALIGNMENT = 16  # bytes, of the widest access
_THREADS, _MOST_THREADS, _MOST_BLOCKS = 256, 1024, 1 << 20
_MOST_ELEMENTS = 1 << 30  # the kernels count in 32 bits
_TYPES = {2: "Half", 4: "float"}


def gpu_for(request: KernelRequest) -> Gpu | None:
    """The GPU, if the request is for float32 on a real one."""
    gpu = request.device
    if not (isinstance(gpu, Gpu) and gpu.runs_cuda):
        return None
    specs = [spec for spec in (*request.inputs, *request.outputs) if spec.device == gpu.name]
    return gpu if all(spec.dtype == np.float32 and elements(spec) <= _MOST_ELEMENTS for spec in specs) else None


def arriving_form(op: Ordered, request: KernelRequest) -> MemoryFormat:
    """For a kernel that is as fast in any form. An operator of order NHWC has its channels last as it is."""
    form = request.forms[0]
    return MemoryFormat(form.channels_last and not op.channels_last, form.half)


def has_channels_last(op: Ordered, form: MemoryFormat) -> bool:
    return op.channels_last or form.channels_last


def around_channels(op: Ordered, shape: Any, form: MemoryFormat = PLAIN) -> tuple[int, int, int]:
    """The batch as it lies in memory: (outer, channels, inner)."""
    cells = math.prod(op.sizes(shape))
    outer, inner = (shape[0] * cells, 1) if has_channels_last(op, form) else (shape[0], cells)
    return outer, op.channels(shape), inner


def around_cells(op: Ordered, shape: Any, form: MemoryFormat) -> tuple[int, int, int]:
    """The batch as it lies in memory: (planes, cells, depth)."""
    batch, channels, cells = shape[0], op.channels(shape), math.prod(op.sizes(shape))
    return (batch, cells, channels) if has_channels_last(op, form) else (batch * channels, cells, 1)


def window_arguments(window: Window) -> tuple[int, ...]:
    """As windows.cu takes a window of one or two dimensions."""
    fields = window.image, window.kernel, window.strides, window.dilations, window.before, window.output
    return tuple(n for field, absent in zip(fields, (1, 1, 1, 1, 0, 1), strict=True) for n in (absent, *field)[-2:])


def lanes(form: MemoryFormat, *counts: int) -> int:
    """How many elements go in one access, if it must divide these counts."""
    widest = ALIGNMENT // (2 if form.half else 4)
    return widest if math.gcd(*counts) % widest == 0 else 1


def aligned(array: Any) -> Any:
    """A contiguous view may start anywhere, such as at the second batch of a transfer."""
    return array if array is None or array.data.ptr % ALIGNMENT == 0 else array.copy()


@functools.cache
def source(file: str, itemsize: int, lanes: int) -> str:
    texts = [Path(__file__).with_name(name).read_text() for name in ("common.cu", f"{file}.cu")]
    return "\n".join([f"#define T {_TYPES[itemsize]}", f"#define V {lanes}", *texts])


class Launcher:
    """One kernel, for arrays in this form. Python's numbers are passed in 32 bits, and None as a null pointer."""

    def __init__(self, gpu: Gpu, file: str, name: str, form: MemoryFormat = PLAIN, lanes: int = 1) -> None:
        self._kernel, self.lanes = gpu.cuda_kernel(source(file, 2 if form.half else 4, lanes), name), lanes

    def each(self, threads: int, *arguments: Array | float | None) -> None:
        self._launch(-(-threads // _THREADS), (_THREADS,), arguments)

    def columns(self, shape: tuple[int, int, int], *arguments: Array | float | None) -> None:
        """For columns.cu, with `shape` as the last arguments."""
        outer, length, inner = shape
        across = min(inner, 32 if outer * inner >= 2048 else 8)  # narrower tiles, to have a block for every core
        down = 1
        while 4 * down < length and 2 * down * across <= _MOST_THREADS:
            down *= 2
        self._launch(outer * -(-inner // across), (across, down), (*arguments, *shape))

    def _launch(self, blocks: int, threads: tuple[int, ...], arguments: Sequence[Any]) -> None:
        self._kernel((min(blocks, _MOST_BLOCKS),), threads, tuple(map(_argument, arguments)))


def _argument(value: Any) -> Any:
    if value is None:
        return np.int64(0)
    return np.int32(value) if isinstance(value, int) else np.float32(value) if isinstance(value, float) else value
