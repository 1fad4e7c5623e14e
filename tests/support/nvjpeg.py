"""A stand-in for nvJPEG with the C signatures of nvjpeg.h. It decodes through libjpeg, and counts its calls.

It takes its memory from the allocators that it is given. On the simulated GPU its work runs late, like a kernel's.
It flips the lowest bit of every value, so that a test can tell which decoder an image went to.
"""

import ctypes
import itertools
import threading
import types
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import simplejpeg

from blobflow.operators.images.gpu import decoder_choice, nvjpeg
from blobflow.readers.transforms.launch import host_array_at

INVALID_PARAMETER, BAD_JPEG, ALLOCATOR_FAILURE, EXECUTION_FAILED, ARCH_MISMATCH, INTERNAL_ERROR = 2, 3, 5, 6, 7, 8
_SPACES = {5: "RGB", 6: "BGR", 2: "GRAY"}
_HANDLE, _NEW_HANDLE = c_void_p, POINTER(c_void_p)


class _Allocator(ctypes.Structure):
    _fields_ = (
        ("malloc", CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), c_size_t, c_void_p)),
        ("free", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)),
        ("context", c_void_p),
    )


class _Image(ctypes.Structure):
    _fields_ = (("channel", c_void_p * 4), ("pitch", c_size_t * 4))


_SIGNATURES = {
    "CreateExV2": (c_int, POINTER(_Allocator), POINTER(_Allocator), c_uint, _NEW_HANDLE),
    "Destroy": (_HANDLE,),
    "SetDeviceMemoryPadding": (c_size_t, _HANDLE),
    "SetPinnedMemoryPadding": (c_size_t, _HANDLE),
    "GetHardwareDecoderInfo": (_HANDLE, POINTER(c_uint), POINTER(c_uint)),
    "JpegStateCreate": (_HANDLE, _NEW_HANDLE),
    "JpegStateDestroy": (_HANDLE,),
    "JpegStreamCreate": (_HANDLE, _NEW_HANDLE),
    "JpegStreamDestroy": (_HANDLE,),
    "JpegStreamParseHeader": (_HANDLE, c_void_p, c_size_t, _HANDLE),
    "DecodeBatchedSupported": (_HANDLE, _HANDLE, POINTER(c_int)),
    "DecodeBatchedPreAllocate": (_HANDLE, _HANDLE, c_int, c_int, c_int, c_int, c_int),
    "DecodeBatchedInitialize": (_HANDLE, _HANDLE, c_int, c_int, c_int),
    "DecodeBatched": (_HANDLE, _HANDLE, POINTER(c_void_p), POINTER(c_size_t), POINTER(_Image), c_void_p),
}


class Nvjpeg:
    def __init__(self):
        self.engines, self.cores_per_engine = 7, 1
        self.statuses = {}  # what a function returns, by its name without the prefix, in the place of doing its work
        self.unsupported, self.bad = set(), set()  # files that it declines when asked, and files that fail a batch
        self.keeps_buffers = True  # or it allocates and frees them for every batch
        self.pads = True  # a scaled-down test leaves out the padding
        self.calls, self.errors = Counter(), []
        self.batches, self.preallocations = [], []  # the files of each; the count, width and height of each
        self.objects, self._handles, self._lock = {}, itertools.count(1), threading.Lock()
        self._gpu = None
        for name, arguments in _SIGNATURES.items():
            # The real library has no prototypes in ctypes, so callers' pointers are not checked against these.
            callback = CFUNCTYPE(c_int, *arguments)(self._counted(name))
            loose = [c_void_p if hasattr(kind, "contents") else kind for kind in arguments]
            setattr(self, f"nvjpeg{name}", ctypes.cast(callback, CFUNCTYPE(c_int, *loose)))

    def load(self, gpu):
        self._gpu = gpu
        return self

    def _counted(self, name):
        def function(*arguments):
            with self._lock:
                self.calls[name] += 1
            try:
                return self.statuses.get(name) or getattr(self, name)(*arguments) or 0
            except MemoryError:
                return ALLOCATOR_FAILURE
            except Exception as error:
                self.errors.append(error)
                return INTERNAL_ERROR

        return function

    def _new(self, result, **members):
        result[0] = handle = next(self._handles)
        self.objects[handle] = types.SimpleNamespace(**members)

    def CreateExV2(self, backend, device, pinned, flags, result):
        assert (backend, flags) == (3, 1 << 5)
        allocators = {
            "device": _Allocator.from_buffer_copy(device[0]),
            "pinned": _Allocator.from_buffer_copy(pinned[0]),
        }
        self._new(result, allocators=allocators, padding={})

    def Destroy(self, handle):
        del self.objects[handle]

    JpegStreamDestroy = Destroy

    def SetDeviceMemoryPadding(self, size, handle):
        self.objects[handle].padding["device"] = size

    def SetPinnedMemoryPadding(self, size, handle):
        self.objects[handle].padding["pinned"] = size

    def GetHardwareDecoderInfo(self, handle, engines, cores):
        engines[0], cores[0] = self.engines, self.cores_per_engine

    def JpegStateCreate(self, handle, result):
        self._new(result, library=self.objects[handle], buffers={}, is_preallocated=False, is_busy=False, count=None)

    def JpegStateDestroy(self, handle):
        state = self.objects.pop(handle)
        assert not state.is_busy
        for kind in list(state.buffers):
            _free(state, kind)

    def JpegStreamCreate(self, handle, result):
        self._new(result, file=None)

    def JpegStreamParseHeader(self, handle, data, length, stream):
        self.objects[stream].file = ctypes.string_at(data, length)

    def DecodeBatchedSupported(self, handle, stream, answer):
        answer[0] = self.objects[stream].file in self.unsupported

    def DecodeBatchedPreAllocate(self, handle, state, count, width, height, subsampling, format):
        state = self.objects[state]
        assert not state.is_preallocated and state.count is None and (subsampling, format) == (0, 5)
        state.is_preallocated = True
        self.preallocations.append((count, width, height))
        self._reserve(state, "device", 3 * count * width * height)

    def DecodeBatchedInitialize(self, handle, state, count, threads, format):
        state = self.objects[state]
        assert state.is_preallocated and not state.is_busy and count > 0
        state.count, state.space = count, _SPACES[format]

    def DecodeBatched(self, handle, state, data, lengths, images, stream):
        state = self.objects[state]
        files = [ctypes.string_at(data[i], lengths[i]) for i in range(state.count)]
        targets = [(images[i].channel[0], images[i].pitch[0]) for i in range(state.count)]
        self.batches.append(files)
        if self.bad.intersection(files):
            return BAD_JPEG
        self._reserve(state, "device", sum(3 * np.prod(simplejpeg.decode_jpeg_header(file)[:2]) for file in files))
        self._reserve(state, "pinned", sum(map(len, files)))
        for kind in () if self.keeps_buffers else list(state.buffers):
            _free(state, kind)

        def decode():
            for file, (address, pitch) in zip(files, targets, strict=True):
                pixels = simplejpeg.decode_jpeg(file, state.space) ^ 1
                assert pitch == pixels[0].size
                host_array_at(address, pixels.size, pixels.dtype)[:] = pixels.reshape(-1)
            state.is_busy = False

        state.is_busy = True
        return self._gpu.enqueue(stream, decode) if hasattr(self._gpu, "enqueue") else decode()

    def _reserve(self, state, kind, size):
        if size > state.buffers.get(kind, (0, 0))[1]:
            _free(state, kind)
            padding = state.library.padding[kind] if self.pads else 1 << 14
            address, size = c_void_p(), int(-(-size // padding) * padding)
            if state.library.allocators[kind].malloc(None, ctypes.byref(address), size, None):
                raise MemoryError
            state.buffers[kind] = address.value, size


def _free(state, kind):
    if kind in state.buffers:
        state.library.allocators[kind].free(None, *state.buffers.pop(kind), None)


def install(monkeypatch, cores=1):
    """Gives every GPU a hardware decoder, on a machine with this many CPU cores for each rank."""
    library = Nvjpeg()
    monkeypatch.setattr(nvjpeg, "load_library", library.load)
    monkeypatch.setattr(nvjpeg, "has_libnvcuvid", lambda: True)
    monkeypatch.setattr(decoder_choice, "default_threads", lambda processes: max(1, cores // processes))
    return library
