"""A GPU's hardware JPEG decoder, through nvJPEG's C interface.

nvImageCodec wraps the same calls, but makes Python objects for each image under the GIL, and prints about the
codecs that it lacks.
"""

import ctypes
import queue
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from cuda.pathfinder import load_nvidia_dynamic_lib

from blobflow.runtime.devices import Gpu
from blobflow.runtime.values import Array, offsets_of

DECODERS = 2  # one alone leaves the hardware idle while the host prepares its next batch

# From nvjpeg.h. An nvjpegImage_t is four addresses and then four pitches.
_HARDWARE_BACKEND, _UPSAMPLE_AS_LIBJPEG, _FULL_CHROMA = 3, 1 << 5, 0
_OUTPUTS = {"rgb": 5, "bgr": 6, "gray": 2}
_ADDRESS, _PITCH, _IMAGE_WORDS = 0, 4, 8
_ALIGNMENT = 256
_PADDING, _RESERVED_STEP, _MOST_RESERVED_SIDE = 8 << 20, 32, 640


class _Decoder:
    """For one thread at a time. It has a stream of its own, so that uploads and kernels do not queue behind it."""

    def __init__(self, library: Any) -> None:
        self._library, self._handle, self._state = library, c_void_p(), c_void_p()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        status = library.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, _UPSAMPLE_AS_LIBJPEG, byref(self._handle))
        if status := status or library.nvjpegJpegStateCreate(self._handle, byref(self._state)):
            raise RuntimeError(f"nvJPEG's status is {status}")
        library.nvjpegSetDeviceMemoryPadding(c_size_t(_PADDING), self._handle)
        library.nvjpegSetPinnedMemoryPadding(c_size_t(_PADDING), self._handle)
        self._reserved: tuple[int, ...] = 0, 0, 0

    def reserve(self, shapes: Array) -> None:
        """Left to itself it allocates again for each batch that needs a little more, and waits for the GPU to do so."""
        height, width = np.minimum(shapes[:, :2].max(axis=0), _MOST_RESERVED_SIDE).tolist()
        needed = [-(-size // _RESERVED_STEP) * _RESERVED_STEP for size in (len(shapes), width, height)]
        if (grown := tuple(map(max, needed, self._reserved))) != self._reserved:
            self._reserved = grown
            self._library.nvjpegDecodeBatchedPreAllocate(
                self._handle, self._state, *grown, _FULL_CHROMA, _OUTPUTS["rgb"]
            )

    def decode(self, files: Sequence[bytes], images: Array, color: str) -> None:
        """Clears the address of each image that it refuses."""
        count, both = len(files), (self._handle, self._state)
        sources = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files))
        status = self._library.nvjpegDecodeBatchedInitialize(*both, count, 1, _OUTPUTS[color])
        status = status or self._library.nvjpegDecodeBatched(*both, *sources, images.ctypes, c_void_p(self.stream.ptr))
        done = cupy.cuda.Event(block=True, disable_timing=True)  # the host's decoders need the core
        done.record(self.stream)
        done.synchronize()
        if status and count == 1:
            images[0, _ADDRESS] = 0
        elif status:  # one file fails them all, but must not change the others' pixels
            for half in (slice(count // 2), slice(count // 2, None)):
                self.decode(files[half], images[half], color)


class Hardware:
    """Threads share it. Raises RuntimeError where there is none."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._library = gpu, ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        self._idle: queue.LifoQueue[_Decoder] = queue.LifoQueue()
        with gpu.copying():
            for _ in range(DECODERS):
                self._idle.put(_Decoder(self._library))
        self.colors = list(filter(self._agrees_with_host, _OUTPUTS))

    def _agrees_with_host(self, color: str) -> bool:
        """What a decoder can do depends on the GPU, the driver and nvJPEG, and only trying tells."""
        rows, columns = np.indices((64, 96), np.uint8)
        data = simplejpeg.encode_jpeg(np.dstack([rows * 4, columns * 2, 255 - rows]), colorsubsampling="420")
        want = simplejpeg.decode_jpeg(data, color.upper()).astype(int)
        (address,), pixels = self.decode([data], np.array([want.shape]), color)
        return bool(address and np.abs(self._gpu.download(pixels)[: want.size] - want.reshape(-1)).max() <= 2)

    def decode(self, files: Sequence[bytes], shapes: Array, color: str) -> tuple[Array, Any]:
        """The address of each finished image, or 0 where it is refused, and what keeps them alive."""
        offsets = offsets_of(-(-shapes.prod(axis=1) // _ALIGNMENT) * _ALIGNMENT)
        images = np.zeros((len(files), _IMAGE_WORDS), np.int64)
        images[:, _PITCH] = shapes[:, 1] * shapes[:, 2]
        decoder = self._idle.get()
        try:
            with self._gpu.copying(), decoder.stream:
                pixels = cupy.empty(int(offsets[-1]), np.uint8)
                images[:, _ADDRESS] = pixels.data.ptr + offsets[:-1]
                decoder.reserve(shapes)
                decoder.decode(files, images, color)
        finally:
            self._idle.put(decoder)
        return images[:, _ADDRESS], pixels
