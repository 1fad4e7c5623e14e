"""Whether a GPU's JPEG decoder can be used, and which images go to it."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from blobflow.operators.images.headers import Header
from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.work import default_threads

if TYPE_CHECKING:
    from blobflow.operators.images.hardware_kernels import Hardware

HOST_SHARE_PER_CORE = 0.02  # of the images: a core decodes about this much of what all the decoders do together
_FEEDING_CORES = 4  # are busy reading files and driving the hardware
_TO_SAMPLING = 6  # bytes, from a JPEG's height
_MOST_PIXELS = 1 << 25
_LEAST_SIDE = 8  # libjpeg upsamples the colours of a narrower image in another way

_found: "WeakKeyDictionary[Device, Hardware | None]" = WeakKeyDictionary()
_finding = threading.Lock()


def hardware_for(gpu: Device) -> "Hardware | None":
    """None without nvJPEG, or on a GPU that has no such decoder."""
    with _finding:
        if gpu not in _found:
            _found[gpu] = None
            with contextlib.suppress(ImportError, RuntimeError):
                if isinstance(gpu, Gpu) and gpu.xp is sys.modules.get("cupy"):
                    from blobflow.operators.images.hardware_kernels import Hardware

                    _found[gpu] = Hardware(gpu)
        return _found[gpu]


def for_hardware(files: Sequence[bytes], headers: Sequence[Header]) -> list[int]:
    """The rows that it should decode: upright baseline JPEGs, less a share for the host's cores.

    The two decoders can differ by a level. So a file's size picks one, and not whichever is idle, and on one
    machine an image has the same pixels at every batch size and thread count.
    """
    cores = default_threads(int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    least = max(0, cores - _FEEDING_CORES) * HOST_SHARE_PER_CORE * 2**32
    rows = [
        row
        for row, (data, header) in enumerate(zip(files, headers, strict=True))
        if header.height_at
        and header.orientation == 1
        and min(header.height, header.width) >= _LEAST_SIDE
        and header.height * header.width <= _MOST_PIXELS
        and len(data) * 0x9E3779B1 % 2**32 >= least
        and header.tables
        and _are_sound(header.tables)
    ]
    # The hardware's cores take neighbours together, and wait for the slowest.
    return sorted(rows, key=lambda row: (files[row][headers[row].height_at + _TO_SAMPLING], len(files[row])))


@functools.lru_cache(maxsize=256)  # most encoders write the same ones into every file
def _are_sound(tables: bytes) -> bool:
    """The hardware makes up pixels where a table is missing or damaged, so libjpeg tries them first."""
    import simplejpeg  # type: ignore[import-untyped]

    try:
        simplejpeg.decode_jpeg(b"\xff\xd8%b\xff\xd9" % tables, strict=False)
    except ValueError:
        return False
    return b"\xff\xc4" in tables  # only libjpeg knows the Huffman tables that Motion JPEG leaves out
