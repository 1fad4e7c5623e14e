"""PNG files. Their chunks are checked and inflated here, and Pillow undoes the filters and unpacks the pixels.

Pillow's own reader verifies no checksum of the pixels, leaves missing rows black, refuses a file for the sake of its
metadata, and keeps 8 of a colour's 16 bits. ISA-L also inflates faster.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from isal import isal_zlib

from blobflow.operators.images.codecs import pillow
from blobflow.operators.images.codecs.exif import orientation_in
from blobflow.operators.images.codecs.rasters import Raster
from blobflow.operators.images.codecs.samples import Samples
from blobflow.proto.errors import DataError

# For each PNG colour type: Pillow's mode, which has a letter for each channel, and the allowed bit depths.
_MODES = {
    0: ("L", (1, 2, 4, 8, 16)),
    2: ("RGB", (8, 16)),
    3: ("P", (1, 2, 4, 8)),
    4: ("LA", (8, 16)),
    6: ("RGBA", (8, 16)),
}
# For each interlace method (none, Adam7): each pass's first column and row, and its horizontal and vertical steps.
_PASSES = {
    0: [(0, 0, 1, 1)],
    1: [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)],
}
_FILTERS = bytes(range(5))
_MOST_PIXELS_PER_BYTE = 8 * 1032  # at 1 bit a pixel, and deflate's best ratio of 1032 to 1


def _damaged(cause: str) -> DataError:
    return DataError(f"the PNG is damaged: {cause}")


def png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields each chunk's type and all its bytes, including the length, type and checksum."""
    start, kind, view = 8, b"", memoryview(data)
    while kind != b"IEND":
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if end > len(data):
            raise DataError(f"the PNG is cut short: its {len(data)} bytes have no end chunk")
        kind = data[start + 4 : start + 8]
        yield kind, view[start:end]
        start = end


class Png(Raster):
    def __init__(self, data: bytes) -> None:
        self._size, self._chunks = len(data), dict[bytes, list[memoryview]]()
        for kind, chunk in png_chunks(data):
            self._chunks.setdefault(kind, []).append(chunk)
        if data[8:16] != b"\0\0\0\x0dIHDR" or len(self._chunks[b"IHDR"]) > 1 or b"IDAT" not in self._chunks:
            raise _damaged("it needs one header, and pixels after it")
        self.width, self.height, self._depth, colors, *methods, self._interlace = struct.unpack_from(">II5B", data, 16)
        self._mode, depths = _MODES.get(colors, ("", ()))
        if self._depth not in depths or any(methods) or self._interlace not in _PASSES:
            raise _damaged("its header names no known kind of image")
        self.channels = len(self._mode)
        if b"eXIf" in self._chunks:
            self.orientation = orientation_in(bytes(self._chunks[b"eXIf"][-1][8:-4]))

    def decode(self) -> Any:
        if self.width * self.height > self._size * _MOST_PIXELS_PER_BYTE:
            raise _damaged(f"{self._size} bytes cannot hold {self.width} x {self.height} pixels")
        for kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            for chunk in self._chunks.get(kind, ()):
                if isal_zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                    raise _damaged("a checksum is wrong")
        stored, mode = zlib.compress(self._rows(), 0), self._mode

        def unpacked(mode: str, raw_mode: str) -> Any:
            size = self.width, self.height
            return pillow.module("Image").frombytes(mode, size, stored, "zip", raw_mode, self._interlace)

        if self._depth == 16:
            if self.channels <= 2:  # a pixel's bytes fit the channels of an 8-bit mode
                as_bytes = "LA" if mode == "L" else "RGBA"
                values = np.asarray(unpacked(as_bytes, as_bytes)).view(">u2")
            else:
                high, low = (np.asarray(unpacked(mode, f"{mode};16{order}")) for order in "BL")
                values = high.astype(np.uint16) << 8 | low
            return Samples(values, 3 if self.channels > 2 else 1, 16)
        image = unpacked(mode, mode) if self._depth == 8 else unpacked("P", f"P;{self._depth}")
        if image.mode == "P":
            image.putpalette(self._palette())
        return image

    def _palette(self) -> bytes:
        if self._mode == "L":  # gray of fewer than 8 bits is unpacked through a palette
            return np.linspace(0, 255, 1 << self._depth).round().astype(np.uint8).repeat(3).tobytes()
        palettes = self._chunks.get(b"PLTE", [])
        if len(palettes) != 1 or len(palettes[0]) - 12 not in range(3, 769, 3):
            raise _damaged("it needs one palette of up to 256 colours")
        return bytes(palettes[0][8:-4])

    def _rows(self) -> bytes:
        """Returns the inflated scanlines, each starting with its filter type. Any bytes after the last are ignored."""
        passes, size = [], 0
        for left, top, across, down in _PASSES[self._interlace]:
            if width := len(range(left, self.width, across)):
                stride = 1 + (width * self.channels * self._depth + 7) // 8
                passes.append(slice(size, size := size + stride * len(range(top, self.height, down)), stride))
        packed = b"".join([chunk[8:-4] for chunk in self._chunks[b"IDAT"]])
        try:
            # the extra byte makes zlib verify its checksum
            rows = isal_zlib.decompressobj().decompress(packed, size + 1)[:size]
        except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
            raise _damaged("its pixels cannot be decompressed") from None
        if len(rows) < size:
            raise _damaged(f"its pixels take {size} bytes, and it holds {len(rows)}")
        for firsts in passes:
            if rows[firsts].translate(None, _FILTERS):
                raise _damaged("a row has an unknown filter")
        return rows
