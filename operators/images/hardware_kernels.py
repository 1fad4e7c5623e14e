"""A GPU's hardware JPEG decoder, through nvImageCodec."""

import queue
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from nvidia import nvimgcodec

from blobflow.runtime.devices import Device
from blobflow.runtime.values import Array

DECODERS = 3  # one alone leaves the hardware idle while the host prepares its next batch
THREADS_EACH = 3


class Hardware:
    """Threads share it. Each decoder has a stream of its own, so that uploads and kernels do not queue behind it."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(DECODERS):
            self._idle.put(None)  # made when it is first needed
        formats, spaces = nvimgcodec.SampleFormat, nvimgcodec.ColorSpec
        forms = {
            "rgb": {},
            "bgr": {"sample_format": formats.I_BGR},
            "gray": {"color_spec": spaces.GRAY, "sample_format": formats.I_Y},
        }
        self.colors = {
            color: nvimgcodec.DecodeParams(apply_exif_orientation=False, **form) for color, form in forms.items()
        }
        self.colors = {color: self.colors[color] for color in forms if self._agrees_with_host(color)}

    def _agrees_with_host(self, color: str) -> bool:
        """What a decoder can do depends on the GPU, the driver and nvJPEG, and only trying tells."""
        rows, columns = np.indices((64, 96), np.uint8)
        data = simplejpeg.encode_jpeg(np.dstack([rows * 4, columns * 2, 255 - rows]), colorsubsampling="420")
        want = simplejpeg.decode_jpeg(data, color.upper()).astype(int)
        (address,), images = self.decode([data], np.array([want.shape]), color)
        return bool(address and np.abs(np.asarray(images[0].cpu()) - want).max() <= 2)

    def decode(self, files: Sequence[bytes], shapes: Array, color: str) -> tuple[list[int], Any]:
        """The address of each finished image, or 0 where it is refused, and what keeps them alive."""
        held = self._idle.get()
        try:
            with cupy.cuda.Device(self._ordinal):
                decoder, stream = held = held or self._open()
                sources = [np.frombuffer(data, np.uint8) for data in files]
                images = decoder.decode(sources, params=self.colors[color], cuda_stream=stream.ptr)
                done = cupy.cuda.Event(block=True, disable_timing=True)  # the host's decoders need the core
                done.record(stream)
                done.synchronize()
        except RuntimeError:  # the host's decoder does them, or says what is wrong
            return [0] * len(files), None
        finally:
            self._idle.put(held)
        return list(map(_address, images, shapes.tolist())), images

    def _open(self) -> tuple[Any, Any]:
        backends = [nvimgcodec.Backend(nvimgcodec.BackendKind.HW_GPU_ONLY)]
        decoder = nvimgcodec.Decoder(device_id=self._ordinal, max_num_cpu_threads=THREADS_EACH, backends=backends)
        return decoder, cupy.cuda.Stream(non_blocking=True)


def _address(image: Any, shape: list[int]) -> int:
    view = image and image.__cuda_array_interface__
    packed = (
        view and list(view["shape"]) == shape and (not view["strides"] or view["strides"][0] == shape[1] * shape[2])
    )
    return int(view["data"][0]) if packed else 0


def open_hardware(gpu: Device) -> Hardware | None:
    if gpu.xp is not cupy:
        return None
    try:
        hardware = Hardware(int(gpu.name.removeprefix("gpu:")))
    except (AttributeError, TypeError):  # an older nvImageCodec
        return None
    return hardware if hardware.colors else None
