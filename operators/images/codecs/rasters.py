"""Image files as Pillow opens and decodes them, with corrections for the files that it would get wrong."""

import functools
import io
import re
from typing import Any

import numpy as np

from blobflow.operators.images.codecs import pillow
from blobflow.operators.images.codecs.exif import orientation_in
from blobflow.operators.images.codecs.samples import Samples
from blobflow.proto.errors import DataError


class Raster:
    """An image file whose header has been read. Create and decode it inside `pillow.decoding`."""

    height: int  # as stored, before the orientation is applied
    width: int
    channels: int  # as stored: a palette image has one
    orientation = 1  # as in EXIF
    lost_bits = 0  # how many low bits of each stored value `decode` drops

    def decode(self) -> Any:
        """The first frame, as `Samples` or as a Pillow image of up to 8 bits a channel."""
        raise NotImplementedError


class PillowRaster(Raster):
    def __init__(self, plugin: str, data: bytes) -> None:
        """`plugin` is the prefix of Pillow's names for the format, such as "WebP" for `WebPImagePlugin`."""
        self.data, self.image = data, self._open(plugin, data)
        self.width, self.height = self.image.size
        self.channels = len(self.image.getbands())
        self.orientation = orientation_in(self.image.info.get("exif", b""))

    def _open(self, plugin: str, data: bytes) -> Any:
        return getattr(pillow.module(f"{plugin}ImagePlugin"), f"{plugin}ImageFile")(io.BytesIO(data))

    def decode(self) -> Any:
        self.image.load()
        return self.image


class Avif(PillowRaster):
    def __init__(self, data: bytes) -> None:
        pillow.module("TiffImagePlugin")  # the AVIF plugin parses EXIF with this module, whose warnings must be off
        super().__init__("Avif", data)
        flags = data[data.index(b"av1C") + 6]  # the codec's configuration
        self.lost_bits = 4 if flags & 0x20 else 2 if flags & 0x40 else 0


class Bmp(PillowRaster):
    """A BMP file, or a DIB, which is a BMP without the 14-byte file header."""

    def _open(self, plugin: str, data: bytes) -> Any:
        bmp, start = pillow.module("BmpImagePlugin"), 14 if data.startswith(b"BM") else 0
        image = (bmp.BmpImageFile if start else bmp.DibImageFile)(io.BytesIO(data))
        bits = data[start + (10 if data[start] == 12 else 14)]
        # Pillow takes a black and white palette to mean 1 bit a pixel, and a gray ramp to mean 8.
        if image.mode in ("1", "L") and bits != (1 if image.mode == "1" else 8):
            levels = [0, 255] if image.mode == "1" else range(256)
            image.palette = pillow.module("ImagePalette").raw("RGB", np.array(levels, np.uint8).repeat(3).tobytes())
            image._mode, (tile,) = "P", image.tile
            image.tile = [tile._replace(args=(bmp.BIT2MODE[bits][1], *tile.args[1:]))]
        return image

    def decode(self) -> Any:
        (tile,) = self.image.tile
        if tile.codec_name != "raw" or tile.args[0] != "BGR":
            return super().decode()
        # Uncompressed 24-bit pixels need no decoding, and Pillow would copy them three times.
        _, stride, direction = tile.args
        rows = np.ndarray((self.height, self.width, 3), np.uint8, self.data, tile.offset, (stride, 3, 1))
        return Samples(rows[::direction, :, ::-1], 3, 8)


class Gif(PillowRaster):
    def _open(self, plugin: str, data: bytes) -> Any:
        return _first_frame_of_gif()(io.BytesIO(data))


@functools.cache
def _first_frame_of_gif() -> Any:
    class FirstFrame(pillow.module("GifImagePlugin").GifImageFile):  # type: ignore[misc]
        # Otherwise Pillow paints the second frame's background on opening, before the size has been checked.
        disposal_method = property(lambda self: 0, lambda self, method: None)

    return FirstFrame


class Jpeg2000(PillowRaster):
    _CODESTREAM, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
    _TO_DEPTHS = 42  # the offset of the bit depths in the codestream. Each channel has 3 bytes there.

    def __init__(self, data: bytes) -> None:
        super().__init__("Jpeg2K", data)
        start = data.index(self._CODESTREAM)
        if data.rfind(self._END, start) < 0:  # OpenJPEG leaves missing tiles black
            raise DataError(f"the JPEG 2000 is cut short: its {len(data)} bytes have no end marker")
        self._depths = slice(start + self._TO_DEPTHS, start + self._TO_DEPTHS + 3 * self.channels, 3)
        self._signed, bits_less_one = divmod(data[self._depths.start], 128)
        self._bits, self._decoded_bits = bits_less_one + 1, 16 if self.image.mode == "I;16" else 8
        self.lost_bits = max(0, self._bits - self._decoded_bits)

    def decode(self) -> Any:
        image = super().decode()
        if self._bits == 8 and not self._signed or image.mode in ("P", "PA"):
            return image
        values, bits = np.atleast_3d(np.asarray(image)), self._bits - self.lost_bits
        values = self._without_overflow(values) if self.lost_bits else values >> self._decoded_bits - bits
        if self._signed:
            values = values.astype(np.int32) - (1 << bits - 1)
        return Samples(values, 4 if image.mode == "CMYK" else 3 if self.channels > 2 else 1, bits)

    def _without_overflow(self, values: Any) -> Any:
        """Repairs white pixels, which overflow to 0 where Pillow rounds off low bits.

        The file is decoded again, claiming no more bits than Pillow keeps. OpenJPEG then clips instead, which tells
        white from black.
        """
        if values.all():
            return values
        data = bytearray(self.data)
        data[self._depths] = [depth & 128 | self._decoded_bits - 1 for depth in data[self._depths]]
        clipped = np.atleast_3d(np.asarray(self._open("Jpeg2K", bytes(data))))
        white = (1 << self._decoded_bits) - 1
        return np.where((values == 0) & (clipped > white // 2), white, values)


class Pnm(PillowRaster):
    """PBM, PGM, PPM and gray PFM."""

    def decode(self) -> Any:
        (tile,) = self.image.tile
        if self.image.mode == "F":
            return Samples(np.atleast_3d(np.asarray(self.image)), 1, 32)
        if self.image.mode == "1" or tile.codec_name == "raw" and self.image.mode != "I":
            return super().decode()
        # For the other kinds, Pillow would rescale in a Python loop, and keep only 8 bits of each colour.
        white, count = 65535 if tile.codec_name == "raw" else tile.args[1], self.height * self.width * self.channels
        if tile.codec_name == "ppm_plain":
            values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", self.data[tile.offset :]).strip(), np.int64, sep=" ")
        else:
            values = np.frombuffer(self.data, "u1" if white < 256 else ">u2", count, tile.offset)
        values = values[:count].reshape(self.height, self.width, self.channels)
        if values.min() < 0 or values.max() > white:
            raise DataError(f"the PNM is damaged: it has values outside its range of 0 to {white}")
        return Samples(values.astype(np.uint16), self.channels, 16, white=white)
