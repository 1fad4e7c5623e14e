"""What an image file says about itself. It is read before any pixel is, and the format is told from the bytes."""

import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from blobflow.operators.images import pillow
from blobflow.operators.images.exif import orientation_in
from blobflow.operators.images.png import Png
from blobflow.operators.images.rasters import Avif, Bmp, Gif, Jpeg2000, PillowRaster, Pnm, Raster
from blobflow.operators.images.tiff import Tiff
from blobflow.proto.errors import DataError

MAX_PIXELS = 1 << 27
_LONGEST_SIDE = 1_000_000
_USUAL_CHANNELS = 4  # an image with more counts as that many more pixels

_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # JPEG markers
_NOTES = range(0xE0, 0xEE)
_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_SAMPLINGS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # one that a length follows

_BITMAP_HEADER = rb"(?:\x0c\0\0\0.{4}|[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{8})\x01\0"  # its size, and one plane
# The only formats that are opened: how a file of each starts, and what reads it.
FORMATS: dict[str, tuple[bytes, Callable[[bytes], Raster]]] = {
    "JPEG": (rb"\xff\xd8\xff", lambda data: PillowRaster("Jpeg", plain_jpeg(data))),
    "PNG": (rb"\x89PNG\r\n\x1a\n", Png),
    "WebP": (rb"RIFF....WEBP", partial(PillowRaster, "WebP")),
    "BMP": (rb"BM.{13}\0\0\0|" + _BITMAP_HEADER, Bmp),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", Tiff),
    "GIF": (rb"GIF8[79]a", Gif),
    "PNM": (rb"P[1-6f]\s+[\d#]", Pnm),
    "JPEG 2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", Jpeg2000),
    "AVIF": (rb"....ftyp(?:....){0,16}avi[fs]", Avif),
    "QOI": (rb"qoif", partial(PillowRaster, "Qoi")),
    # It has no signature. These are the valid headers, without a palette and with one.
    "TGA": (
        rb".\0[\x02\x03\x0a\x0b]\0{4}.{9}[\x01\x08\x10\x18\x20]|.\x01[\x01\x09]\0\0..[\x10\x18\x20].{8}\x08",
        partial(PillowRaster, "Tga"),
    ),
}
_SIGNATURES = re.compile(b"|".join(b"(%b)" % start for start, _ in FORMATS.values()), re.DOTALL)
_NAMES = list(FORMATS)


class Header(NamedTuple):
    format: str
    height: int  # as stored, before the turn
    width: int
    orientation: int = 1  # as in EXIF
    channels: int = 3  # as stored: a palette's numbers are one
    height_at: int = 0  # of a baseline JPEG: where its height is written
    # Of a JPEG in YCbCr, sampled 4:4:4, 4:2:2 or 4:2:0: the segments that say how to decode it, as if for one pixel.
    tables: bytes = b""

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, once it is turned upright."""
        return (self.width, self.height) if 5 <= self.orientation <= 8 else (self.height, self.width)


def read_header(data: bytes, max_pixels: int | None = MAX_PIXELS) -> Header:
    """Raises DataError. With no `max_pixels`, an image may have any size."""
    if not data:
        raise DataError("the image is empty: it has 0 bytes")
    found = _SIGNATURES.match(data)
    if not found or not found.lastindex:
        raise DataError(
            f"it is not an image: its {len(data)} bytes start with {data[:12]!r}",
            f"the formats are {', '.join(FORMATS)}",
        )
    name = _NAMES[found.lastindex - 1]
    if name == "JPEG":
        try:
            header = _jpeg_header(data)
        except (struct.error, LookupError, ValueError):
            raise DataError("the JPEG is cut short or damaged: its header cannot be read") from None
    else:
        with pillow.decoding(name):
            raster = FORMATS[name][1](data)
        header = Header(name, raster.height, raster.width, raster.orientation, raster.channels)
    if max_pixels is not None:
        _check_limits(header, max_pixels)
    if header.height <= 0 or header.width <= 0:
        raise DataError(f"the {name} is damaged: it claims {header.width} x {header.height} pixels")
    # A baseline JPEG spends at least two bits on a block of 64 pixels.
    if header.height_at and header.height * header.width > len(data) * 256:
        raise DataError(f"the JPEG is damaged: {len(data)} bytes cannot hold {header.width} x {header.height} pixels")
    return header


def _check_limits(header: Header, max_pixels: int) -> None:
    name, height, width, _, channels, *_ = header
    if height * width * max(channels, _USUAL_CHANNELS) > max_pixels * _USUAL_CHANNELS:
        many = channels > _USUAL_CHANNELS
        raise DataError(
            f"the {name} claims {width} x {height} pixels{f' of {channels} channels' * many}, "
            f"and the limit is {max_pixels:,}{f' of {_USUAL_CHANNELS}' * many}",
            "if it really is that large, raise max_pixels",
        )
    if height > _LONGEST_SIDE or width > _LONGEST_SIDE:
        raise DataError(f"the {name} claims {width} x {height} pixels, and a side has at most {_LONGEST_SIDE:,}")


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment up to the first scan's. Like libjpeg, it passes over stray bytes."""
    marker, end = 0, 2
    while marker != _SCAN:
        found = _MARKER.search(data, end)
        if not found:
            raise ValueError
        marker, start = found[1][0], found.start()
        end = start + 2 + int.from_bytes(found[2])
        yield marker, start, end


def _jpeg_header(data: bytes) -> Header:
    """Pillow takes three times as long over this, with the GIL held, and finds neither the tables nor a cut."""
    frame, orientation, rgb, tables = 0, None, False, list[bytes]()
    for marker, start, end in jpeg_segments(data):
        if marker in _FRAMES:
            frame = frame or start
            tables += data[start : start + 5], b"\0\1\0\1", data[start + 9 : end]
        elif marker < _NOTES.start:
            tables.append(data[start:end])
        elif marker == _EXIF and orientation is None and data.startswith(b"Exif\0\0", start + 4):
            orientation = orientation_in(data[start + 10 : end])
        elif marker == _ADOBE and data.startswith(b"Adobe", start + 4):
            rgb = data[start + 15] == 0
    if not frame:
        raise ValueError
    # Some decoders fill in what is missing without a word. Inside a scan, these bytes can only be the end marker.
    if data.rfind(b"\xff\xd9", end) < 0:
        raise DataError(f"the JPEG is cut short: its {len(data)} bytes have no end marker")
    height, width, components = struct.unpack_from(">HHB", data, frame + 5)
    usual = (
        components == 3 and not rgb and data[frame + 10] != ord("R") and data[frame + 11 : frame + 19 : 3] in _SAMPLINGS
    )
    height_at = frame + 5 if data[frame + 1] == 0xC0 else 0
    if data[frame + 4] != 8:
        raise DataError(f"the JPEG has {data[frame + 4]} bits a value, and only those with 8 can be decoded")
    return Header("JPEG", height, width, orientation or 1, components, height_at, b"".join(tables) * usual)


def plain_jpeg(data: bytes) -> bytes:
    """Without stray bytes between its segments, and without the notes that decide no colour."""
    *segments, (_, scan, _) = jpeg_segments(data)
    return b"".join(
        [data[:2], *(data[start:end] for marker, start, end in segments if marker not in _NOTES), data[scan:]]
    )
