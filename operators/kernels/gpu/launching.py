"""Compiles and launches the kernels in sources/. Shapes are arguments, so new ones compile nothing."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.nn.channels import Ordered
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.storage import STORAGE_TYPES, Storage
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, KernelRequest, MemoryFormat

SOURCES = Path(__file__).with_name("sources")
ALIGNMENT = 16  # bytes, of the widest access
_THREADS, _MAX_THREADS, _MAX_BLOCKS = 256, 1024, 1 << 20
_MAX_ELEMENTS = 1 << 30  # the kernels count in 32 bits


def gpu_for(request: KernelRequest) -> Gpu | None:
    """Returns the request's GPU, or None unless it runs CUDA and its tensors are float32 and small enough."""
    gpu = request.device
    if not (isinstance(gpu, Gpu) and gpu.runs_cuda):
        return None
    specs = [spec for spec in (*request.inputs, *request.outputs) if spec.device == gpu.name]
    return gpu if all(spec.dtype == np.float32 and elements(spec) <= _MAX_ELEMENTS for spec in specs) else None


def input_format(op: Ordered, request: KernelRequest) -> MemoryFormat:
    """Returns X's own memory format, for a kernel that is as fast in any. An NHWC operator needs no permutation."""
    memory_format = request.formats[0]
    return MemoryFormat(memory_format.channels_last and not op.channels_last, memory_format.storage)


def has_channels_last(op: Ordered, memory_format: MemoryFormat) -> bool:
    return op.channels_last or memory_format.channels_last


def around_channels(op: Ordered, shape: Any, memory_format: MemoryFormat = PLAIN) -> tuple[int, int, int]:
    """Returns the batch's shape in memory as (outer, channels, inner)."""
    cells = math.prod(op.sizes(shape))
    outer, inner = (shape[0] * cells, 1) if has_channels_last(op, memory_format) else (shape[0], cells)
    return outer, op.channels(shape), inner


def around_cells(op: Ordered, shape: Any, memory_format: MemoryFormat) -> tuple[int, int, int]:
    """Returns the batch's shape in memory as (planes, pixels, depth). Depth is 1 with channels first."""
    batch, channels, cells = shape[0], op.channels(shape), math.prod(op.sizes(shape))
    return (batch, cells, channels) if has_channels_last(op, memory_format) else (batch * channels, cells, 1)


def window_arguments(window: Window) -> tuple[int, ...]:
    """Returns a 1-D or 2-D window as the arguments that the kernels in windows.cu take."""
    fields = window.image, window.kernel, window.strides, window.dilations, window.before, window.output
    return tuple(n for field, absent in zip(fields, (1, 1, 1, 1, 0, 1), strict=True) for n in (absent, *field)[-2:])


def lanes(memory_format: MemoryFormat, *counts: int) -> int:
    """Returns the elements per vector access: the widest that divides all `counts`, or else 1."""
    widest = ALIGNMENT // memory_format.storage.dtype.itemsize
    return widest if math.gcd(*counts) % widest == 0 else 1


def aligned(array: Any) -> Any:
    """Returns the array, or a copy if it is misaligned, as a view of the second batch of a transfer may be."""
    return array if array is None or array.data.ptr % ALIGNMENT == 0 else array.copy()


@functools.cache
def _text(file: str) -> str:
    return (SOURCES / f"{file}.cu").read_text()


def with_prelude(text: str, storage: Storage = Storage.FLOAT32, lanes: int = 1) -> str:
    return "\n".join([STORAGE_TYPES, f"#define T {storage.c_type}", f"#define V {lanes}", _text("common"), text])


@functools.cache
def source(file: str, storage: Storage, lanes: int) -> str:
    return with_prelude(_text(file), storage, lanes)


class Launcher:
    """One CUDA kernel, compiled for a storage type and a vector width.

    Python numbers are passed in 32 bits, and None as a null pointer.
    """

    def __init__(self, gpu: Gpu, file: str, name: str, memory_format: MemoryFormat = PLAIN, lanes: int = 1) -> None:
        self._kernel, self.lanes = gpu.cuda_kernel(source(file, memory_format.storage, lanes), name), lanes

    @classmethod
    def generated(cls, gpu: Gpu, text: str, name: str) -> Self:
        """Returns the launcher of a kernel whose source is in no file."""
        launcher = object.__new__(cls)
        launcher._kernel, launcher.lanes = gpu.cuda_kernel(text, name), 1
        return launcher

    def each(self, threads: int, *arguments: Array | float | None) -> None:
        """Launches a grid-stride kernel over `threads` elements."""
        self._launch(-(-threads // _THREADS), (_THREADS,), arguments)

    def columns(self, shape: tuple[int, int, int], *arguments: Array | float | None) -> None:
        """Launches a reduction of columns.cu over the middle axis of `shape`, which is appended to the arguments."""
        outer, length, inner = shape
        across = min(inner, 32 if outer * inner >= 2048 else 8)  # narrower tiles give every SM a block
        down = 1
        while 4 * down < length and 2 * down * across <= _MAX_THREADS:
            down *= 2
        self._launch(outer * -(-inner // across), (across, down), (*arguments, *shape))

    def _launch(self, blocks: int, threads: tuple[int, ...], arguments: Sequence[Any]) -> None:
        self._kernel((min(blocks, _MAX_BLOCKS),), threads, tuple(map(_argument, arguments)))


def _argument(value: Any) -> Any:
    if value is None:
        return np.int64(0)
    return np.int32(value) if isinstance(value, int) else np.float32(value) if isinstance(value, float) else value
