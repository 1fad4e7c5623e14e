"""nvJPEG's C interface to a GPU's hardware JPEG decoder. Names and numbers are those of nvjpeg.h, for CUDA 12 and 13.

nvImageCodec wraps the same calls, but makes Python objects for each image under the GIL, and prints about the
codecs that it lacks.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from blobflow.readers.transforms.launch import address_of, locate_strings
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array

OUTPUT_FORMATS = {"rgb": 5, "bgr": 6, "gray": 2}  # RGBI, BGRI and Y
_BACKEND_HARDWARE, _UPSAMPLING_WITH_INTERPOLATION, _CSS_444 = 3, 1 << 5, 0  # that upsampling flag matches libjpeg
_ADDRESS, _PITCH, _IMAGE_WORDS = 0, 4, 8  # an nvjpegImage_t is four addresses and then four pitches
_PADDING = 8 << 20  # nvJPEG rounds its buffers up to this, so that a slightly larger batch needs no new ones
_STATUSES = (
    *("SUCCESS", "NOT_INITIALIZED", "INVALID_PARAMETER", "BAD_JPEG", "JPEG_NOT_SUPPORTED", "ALLOCATOR_FAILURE"),
    *("EXECUTION_FAILED", "ARCH_MISMATCH", "INTERNAL_ERROR", "IMPLEMENTATION_NOT_SUPPORTED", "INCOMPLETE_BITSTREAM"),
)
_FILE_STATUSES = ("INVALID_PARAMETER", "BAD_JPEG", "JPEG_NOT_SUPPORTED", "INCOMPLETE_BITSTREAM")

_Malloc = CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), c_size_t, c_void_p)  # context, result, size, stream
_Free = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)  # context, address, size, stream


class NvjpegError(Exception):
    def __init__(self, function: str, status: int) -> None:
        self.status = _STATUSES[status] if 0 <= status < len(_STATUSES) else str(status)
        self.may_be_a_file = function == "nvjpegDecodeBatched" and self.status in _FILE_STATUSES
        super().__init__(f"{function} returned {self.status}")


def load_library(gpu: Gpu) -> Any:
    """Raises ImportError, OSError or RuntimeError where nvJPEG is not installed."""
    if gpu.xp is not sys.modules.get("cupy"):
        raise ImportError("nvJPEG can only write to the memory of a CUDA device")
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)


def has_libnvcuvid() -> bool:
    """Whether the driver's video library can be loaded. nvJPEG reaches the hardware through it."""
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return False
    return True


class _AllocatorV2(ctypes.Structure):
    """nvjpegDevAllocatorV2_t and nvjpegPinnedAllocatorV2_t."""

    _fields_ = (("malloc", _Malloc), ("free", _Free), ("context", c_void_p))


class Allocator:
    """Serves nvJPEG from a pool. `take` gives an array of so many bytes, which goes back to its pool when dropped.

    nvJPEG frees memory that queued work still uses, so a freed block is held until `recycle` is called.
    """

    def __init__(self, take: Callable[[int], Array]) -> None:
        blocks: dict[int, Array] = {}
        freed: list[Array | None] = []

        def malloc(context: int, result: Any, size: int, stream: int) -> int:
            try:
                block = take(max(1, size))
            except BaseException:  # an exception cannot cross C frames, and ctypes would return an arbitrary status
                return 1
            result[0] = address = address_of(block)
            blocks[address] = block
            return 0

        def free(context: int, address: int, size: int, stream: int) -> int:
            freed.append(blocks.pop(address, None))
            return 0

        self.recycle = freed.clear
        self.struct = _AllocatorV2(_Malloc(malloc), _Free(free), None)


class BatchDecoder:
    """A library handle and a decoding state, for one thread at a time. Its GPU must be current for every call.

    The methods raise NvjpegError.
    """

    def __init__(self, library: Any, device: Allocator, pinned: Allocator) -> None:
        self._library, self._allocators = library, (device, pinned)
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        try:
            allocators, flags = (byref(device.struct), byref(pinned.struct)), c_uint(_UPSAMPLING_WITH_INTERPOLATION)
            self._call("nvjpegCreateExV2", _BACKEND_HARDWARE, *allocators, flags, byref(self._handle))
            self._call("nvjpegSetDeviceMemoryPadding", c_size_t(_PADDING), self._handle)
            self._call("nvjpegSetPinnedMemoryPadding", c_size_t(_PADDING), self._handle)
            self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))
            self._call("nvjpegJpegStreamCreate", self._handle, byref(self._header))
        except NvjpegError:
            self.close()
            raise

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise NvjpegError(function, status)

    def cores(self) -> int:
        """How many images the hardware decodes at once: its engines times the cores of each."""
        engines, cores = c_uint(), c_uint()
        self._call("nvjpegGetHardwareDecoderInfo", self._handle, byref(engines), byref(cores))
        return engines.value * cores.value

    def preallocate(self, count: int, height: int, width: int) -> None:
        """Reserves memory for images of any subsampling and colours. It also makes nvJPEG pool its surfaces."""
        sizes = count, width, height
        self._call("nvjpegDecodeBatchedPreAllocate", self._handle, self._state, *sizes, _CSS_444, OUTPUT_FORMATS["rgb"])

    def supports(self, files: Sequence[bytes]) -> Array:
        """Whether the hardware can decode each file, by its header."""
        from blobflow.operators.images.gpu.nvjpeg_kernels import check_support

        functions = self._library.nvjpegJpegStreamParseHeader, self._library.nvjpegDecodeBatchedSupported
        parse, ask = (ctypes.cast(function, c_void_p).value or 0 for function in functions)
        supported = np.empty(len(files), bool)
        check_support(parse, ask, self._handle.value or 0, self._header.value or 0, *locate_strings(files), supported)
        return supported

    def submit(self, files: Sequence[bytes], addresses: Array, pitches: Array, color: str, stream: int) -> None:
        """Queues the decoding of each file to its address. The files must live until the stream has done it."""
        images = np.zeros((len(files), _IMAGE_WORDS), np.int64)
        images[:, _ADDRESS], images[:, _PITCH] = addresses, pitches
        self._submitted = arrays = *locate_strings(files), images
        both, pointers = (self._handle, self._state), [c_void_p(address_of(array)) for array in arrays]
        self._call("nvjpegDecodeBatchedInitialize", *both, len(files), 1, OUTPUT_FORMATS[color])
        self._call("nvjpegDecodeBatched", *both, *pointers, c_void_p(stream))

    def close(self) -> None:
        """Frees nvJPEG's memory, once no work is queued. It may follow a failure, so it reports none."""
        for function, handle in (
            (self._library.nvjpegJpegStreamDestroy, self._header),
            (self._library.nvjpegJpegStateDestroy, self._state),
            (self._library.nvjpegDestroy, self._handle),
        ):
            if handle:
                function(handle)
                handle.value = None
