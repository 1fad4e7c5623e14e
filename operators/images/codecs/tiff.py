"""TIFF files. Pillow parses the tags, and its libtiff decompresses the pixels.

Pillow has modes for only some layouts, and narrows or scrambles several others. So a file with deep, signed, float,
planar or further channels is described to it anew, as 8-bit gray. That yields the stored bytes, which NumPy arranges.
"""

import functools
import io
from typing import Any

import numpy as np

from blobflow.operators.images.codecs import pillow
from blobflow.operators.images.codecs.exif import ORIENTATION, valid_orientation
from blobflow.operators.images.codecs.rasters import Raster
from blobflow.operators.images.codecs.samples import Samples
from blobflow.proto.errors import DataError
from blobflow.runtime.ir.values import Array

# Tags.
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER = 256, 257, 258, 259, 262, 266
_STRIP_OFFSETS, _CHANNELS, _ROWS_PER_STRIP, _STRIP_SIZES, _PLANAR, _PREDICTOR = 273, 277, 278, 279, 284, 317
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 322, 323, 324, 325, 338, 339

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5  # photometric interpretations
_COLORS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _CMYK: 4}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}  # NumPy's dtype kind for each sample format
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # kinds of extra sample
_HORIZONTAL, _FLOATING_POINT = 2, 3  # predictors
_PREDICTED = (5, 8, 32946, 34925, 50000)  # the compressions that heed a predictor: LZW, deflate twice, LZMA and zstd
# the codecs that compress plain bytes, whatever the pixels: none, PackBits and those above
_OF_BYTES = (1, 32773, *_PREDICTED)
_LARGE_TILE = 4096 * 4096  # pixels


class Tiff(Raster):
    def __init__(self, data: bytes) -> None:
        self._data, self._tags = data, _first_directory(data)
        tags = self._tags
        self.width, self.height = int(tags[_WIDTH]), int(tags[_HEIGHT])
        self.orientation = valid_orientation(tags.get(ORIENTATION))
        self.channels = int(tags.get(_CHANNELS, 1))
        self._bits, self._kind = int(tags.get(_BITS, (1,))[0]), _KINDS[tags.get(_SAMPLE_FORMAT, (1,))[0]]
        self._photometric = tags.get(_PHOTOMETRIC, _RGB if self.channels > 2 else _BLACK_IS_ZERO)
        self._planes = self.channels if tags.get(_PLANAR) == 2 else 1
        self._image = _open(data) if self._suits_pillow() else None
        if self._image:
            self.channels = len(self._image.getbands())
        elif self.channels < _COLORS[self._photometric] or len(set(tags[_BITS])) > 1:
            raise ValueError(f"it has {self.channels} channels of {tags[_BITS][:8]} bits")

    def _suits_pillow(self) -> bool:
        """Whether the layout is an ordinary one of 8 bits, or one that only Pillow and libtiff can interpret."""
        tags = self._tags
        if self._bits < 8 or self._photometric not in _COLORS or tags.get(_COMPRESSION, 1) not in _OF_BYTES:
            return True
        has_alpha = self._photometric in (_BLACK_IS_ZERO, _RGB) and tags.get(_EXTRA_SAMPLES) == (_ALPHA,)
        layout = self._bits, self._kind, self._planes, self.channels
        is_usual = _PHOTOMETRIC in tags and tags.get(_FILL_ORDER, 1) == 1 and not self._data.startswith(b"MM\0+")
        return is_usual and layout == (8, "u", 1, _COLORS[self._photometric] + has_alpha)

    def decode(self) -> Any:
        tile = int(self._tags.get(_TILE_WIDTH, 1)), int(self._tags.get(_TILE_HEIGHT, 1))
        padded = (self.width + -self.width % tile[0]) * (self.height + -self.height % tile[1])
        if padded * self.channels > 4 * max(_LARGE_TILE, self.width * self.height * self.channels):
            raise DataError("the TIFF is damaged: its tiles of {} x {} pixels are far larger than it is".format(*tile))
        if not self._image:
            return self._samples()
        self._image.load()
        if self._image.mode == "L" and self._bits < 8:  # Pillow has scaled the values
            return Samples(np.atleast_3d(np.asarray(self._image)) // (255 // ((1 << self._bits) - 1)), 1, self._bits)
        if self._bits > 8:
            raise ValueError(f"it has {self._bits} bits a value, with this compression or colour space")
        return self._image

    def _samples(self) -> Samples:
        values = np.dstack([self._plane(plane) for plane in range(self._planes)])
        if self._photometric == _WHITE_IS_ZERO:
            gray = values[..., 0]
            gray[...] = {"u": (1 << self._bits) - 1, "i": -1, "f": 1}[self._kind] - gray
        colors = _COLORS[self._photometric]
        premultiplied = self.channels > colors and self._tags.get(_EXTRA_SAMPLES, (0,))[0] == _PREMULTIPLIED_ALPHA
        return Samples(values, colors, self._bits, premultiplied)

    def _plane(self, plane: int) -> Array:
        """Returns the HWC values of one plane. A file that is not planar has a single plane with all the channels."""
        tags, channels = self._tags, self.channels // self._planes
        if _TILE_WIDTH in tags:
            width, height = tags[_TILE_WIDTH], tags[_TILE_HEIGHT]
            across, down = -(-self.width // width), -(-self.height // height)
            offsets, sizes, rows = tags[_TILE_OFFSETS], tags[_TILE_SIZES], across * down * height
        else:
            width, height = self.width, min(tags.get(_ROWS_PER_STRIP, self.height), self.height)
            across, down = 1, -(-self.height // height)
            offsets, sizes, rows = tags[_STRIP_OFFSETS], tags[_STRIP_SIZES], self.height
        own = slice(plane * across * down, (plane + 1) * across * down)
        if min(len(offsets), len(sizes)) < own.stop:
            raise DataError("the TIFF is damaged: it lists too few strips or tiles")
        stored = self._decompressed(offsets[own], sizes[own], (width * channels * self._bits + 7) // 8, rows, height)
        values = self._values(stored, width, channels)
        if across > 1:
            values = values.reshape(down, across, height, width, channels).swapaxes(1, 2)
        return values.reshape(-1, across * width, channels)[: self.height, : self.width]

    def _decompressed(self, offsets: Any, sizes: Any, row_bytes: int, rows: int, rows_per_strip: int) -> Array:
        """Decompresses strips or tiles by presenting them to Pillow as an 8-bit gray TIFF, one below the other."""
        start, end = min(offsets), max(map(sum, zip(offsets, sizes, strict=True)))
        if not start:
            raise DataError("the TIFF is damaged: it does not say where some of its pixels are")
        if end > len(self._data):
            raise DataError(f"the TIFF is cut short: it has {len(self._data)} bytes, and its pixels end at {end}")
        directory, file = pillow.module("TiffImagePlugin").ImageFileDirectory_v2(), io.BytesIO()
        directory.update({_WIDTH: row_bytes, _HEIGHT: rows, _BITS: 8, _PHOTOMETRIC: _BLACK_IS_ZERO})
        directory.update({tag: self._tags[tag] for tag in (_COMPRESSION, _FILL_ORDER) if tag in self._tags})
        directory.update({_ROWS_PER_STRIP: rows_per_strip, _STRIP_SIZES: sizes})
        directory[_STRIP_OFFSETS] = tuple(offset - start for offset in offsets)  # `save` adds the directory's size
        directory.save(file)
        file.write(memoryview(self._data)[start:end])
        return np.asarray(_open(file.getvalue()))

    def _values(self, stored: Array, width: int, channels: int) -> Array:
        """Rows of bytes as rows of pixels, with the predictor undone."""
        rows, size = len(stored), self._bits // 8
        if self._bits % 8:
            if self._bits > 16 or self._kind != "u":
                raise ValueError(f"it has {self._bits} bits a value")
            bits = np.unpackbits(stored, axis=1, count=width * channels * self._bits).reshape(rows, width, channels, -1)
            return np.asarray(np.einsum("...b,b", bits, 2 ** np.arange(self._bits, dtype=np.uint16)[::-1]))
        predictor = self._tags.get(_PREDICTOR, 1) if self._tags.get(_COMPRESSION) in _PREDICTED else 1
        order = ">" if self._data.startswith(b"MM") else "<"
        if predictor == _FLOATING_POINT:  # differences of bytes, with the highest byte of every value first
            stored = stored.reshape(rows, -1, channels).cumsum(axis=1, dtype=np.uint8)
            stored, order = stored.reshape(rows, size, -1).swapaxes(1, 2).copy().reshape(rows, -1), ">"
        elif predictor not in (1, _HORIZONTAL):
            raise ValueError(f"it has the predictor {predictor}")
        values = stored.view(f"{order}u{size}").astype(f"u{size}", copy=False).reshape(rows, width, channels)
        if predictor == _HORIZONTAL:
            values = values.cumsum(axis=1, dtype=values.dtype)
        return values.view(f"{self._kind}{size}")


def _first_directory(data: bytes) -> Any:
    """The tags of the first image. Pillow tells a BigTIFF from its third byte, which fails for a big-endian one."""
    header = b"II+\0" + data[4:16] if b"+" in data[2:4] else data[:8]
    tags, file = pillow.module("TiffImagePlugin").ImageFileDirectory_v2(header, data[:2]), io.BytesIO(data)
    file.seek(tags.next)
    tags.next = None
    tags.load(file)
    if tags.next is None:  # `load` only warns, and the tags that it did not reach would take their defaults
        raise DataError("the TIFF is cut short or damaged: its tags cannot be read")
    return tags


def _open(data: bytes) -> Any:
    return _unturned_tiff()(io.BytesIO(data))


@functools.cache
def _unturned_tiff() -> Any:
    class Unturned(pillow.module("TiffImagePlugin").TiffImageFile):  # type: ignore[misc]
        """Does not apply the orientation, which the caller does for every format."""

        def _setup(self) -> None:
            self.tag_v2.pop(ORIENTATION, None)
            super()._setup()

        def getexif(self) -> Any:
            return {}  # Pillow 13 looks for the orientation here, and earlier ones in `tag_v2`

        def load_end(self) -> None:
            pass

    return Unturned
