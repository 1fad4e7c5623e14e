"""Whether a GPU's JPEG decoder can be used, and which images go to it."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from blobflow.operators.images.headers import Header
from blobflow.runtime.devices import Device
from blobflow.runtime.work import default_threads

if TYPE_CHECKING:
    from blobflow.operators.images.hardware_kernels import Hardware

HOST_SHARE_PER_CORE = 0.02  # of the images: a core decodes about this much of what all the decoders do together
_FEEDING_CORES = 4  # are busy reading files and driving the hardware
_MOST_PIXELS = 1 << 25

_found: "WeakKeyDictionary[Device, Hardware | None]" = WeakKeyDictionary()
_finding = threading.Lock()


def hardware_for(gpu: Device) -> "Hardware | None":
    """None without nvImageCodec, or on a GPU that has no such decoder."""
    with _finding:
        if gpu not in _found:
            # Unless told, it prints errors about optional codecs, and about each image that it refuses.
            os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
            try:
                from blobflow.operators.images.hardware_kernels import open_hardware
            except ImportError:
                _found[gpu] = None
            else:
                _found[gpu] = open_hardware(gpu)
        return _found[gpu]


def for_hardware(files: Sequence[bytes], headers: Sequence[Header]) -> list[int]:
    """The rows that it should decode: upright baseline JPEGs, less a share for the host's cores.

    The two decoders can differ by a level. So a file's size picks one, and not whichever is idle, and on one
    machine an image has the same pixels at every batch size and thread count.
    """
    cores = default_threads(int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    least = max(0, cores - _FEEDING_CORES) * HOST_SHARE_PER_CORE * 2**32
    return [
        row
        for row, (data, header) in enumerate(zip(files, headers, strict=True))
        if header.height_at
        and header.orientation == 1
        and header.usual
        and header.height * header.width <= _MOST_PIXELS
        and len(data) * 0x9E3779B1 % 2**32 >= least
    ]
