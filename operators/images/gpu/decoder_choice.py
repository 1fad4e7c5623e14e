"""Which files go to a GPU's hardware decoder, and which to the host's threads.

The two decoders can differ by a level or two. So the choice follows from the file and the machine, never from which
decoder is idle, and an image has the same pixels at every run, batch size and thread count.
"""

import functools
from collections.abc import Iterable

import simplejpeg  # type: ignore[import-untyped]

from blobflow.operators.images.codecs.headers import Header
from blobflow.operators.images.gpu.lanes import chunk_bytes
from blobflow.runtime.devices import Gpu
from blobflow.runtime.system.launchers import local_processes
from blobflow.runtime.transforms.sample_context import default_threads

# The speed of one hardware decoder core, in CPU cores. An H100's seven decode 14,000 images a second, and a CPU core
# 450. Ampere's figure is an estimate, and other generations are assumed to be like Hopper.
_HOPPER_SPEED, _AMPERE_SPEED = 4.4, 2.8
_FEEDING_CORES = 4  # the CPU cores that are busy reading files and driving the hardware
_MOST_PIXELS = 1 << 25
_LEAST_SIDE = 8  # libjpeg upsamples the colours of a narrower image in another way


def host_share(gpu: Gpu, decoder_cores: int) -> float:
    """Returns the share of images to decode on the host, so that this rank's CPU cores and the GPU finish together."""
    host = max(0, default_threads(local_processes()) - _FEEDING_CORES)
    return host / (host + decoder_cores * (_AMPERE_SPEED if gpu.compute_capability < 89 else _HOPPER_SPEED))


def reasons_for_host(gpu: Gpu, share: float, files: Iterable[bytes], headers: Iterable[Header]) -> list[str]:
    """For each file, why the host decodes it, or "" if the hardware should."""
    most_pixels, least_hash = min(_MOST_PIXELS, chunk_bytes(gpu) // 3), share * 2**32

    def reason(data: bytes, header: Header) -> str:
        if header.format != "JPEG":
            return "not a JPEG"
        if not header.height_at:
            return "progressive, or otherwise not baseline"
        if header.orientation != 1:
            return "rotated or mirrored by its EXIF"
        if header.height * header.width > most_pixels:
            return "too large"
        if header.height < _LEAST_SIDE or header.width < _LEAST_SIDE:
            return "too small"
        if not header.tables:
            return "not one scan of YCbCr in 4:4:4, 4:2:2 or 4:2:0"
        if len(data) * 0x9E3779B1 % 2**32 < least_hash:
            return "the host's share"
        return "" if _are_valid(header.tables) else "missing or damaged tables"

    return list(map(reason, files, headers))


@functools.lru_cache(maxsize=256)  # most encoders write the same tables into every file
def _are_valid(tables: bytes) -> bool:
    """Whether libjpeg accepts a JPEG's tables. The hardware would silently invent pixels for bad or missing ones."""
    try:
        simplejpeg.decode_jpeg(b"\xff\xd8%b\xff\xd9" % tables, strict=False)
    except ValueError:
        return False
    return b"\xff\xc4" in tables  # Motion JPEG omits its Huffman tables, which only libjpeg then supplies
