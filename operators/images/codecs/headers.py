"""Reads an image file's format, size and orientation, and checks the size limits before any pixel is decoded.

The format is detected from the file's first bytes, never from its name.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from blobflow.operators.images.codecs import pillow
from blobflow.operators.images.codecs.exif import orientation_in
from blobflow.operators.images.codecs.png import Png
from blobflow.operators.images.codecs.rasters import Avif, Bmp, Gif, Jpeg2000, PillowRaster, Pnm, Raster
from blobflow.operators.images.codecs.tiff import Tiff
from blobflow.proto.errors import DataError
from blobflow.readers.transforms.launch import locate_strings

MAX_PIXELS = 1 << 27
_LONGEST_SIDE = 1_000_000
_USUAL_CHANNELS = 4  # an image with more channels counts as proportionally more pixels against the limit

_FILES_AT_ONCE = 1024  # the most JPEG headers that one kernel call parses

_BITMAP_HEADER = rb"(?:\x0c\0\0\0.{4}|[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{8})\x01\0"  # header size, and 1 plane
# The only formats that are opened, each with a regular expression for its signature, and the class that reads it.
FORMATS: dict[str, tuple[bytes, Callable[[bytes], Raster]]] = {
    "JPEG": (rb"\xff\xd8\xff", lambda data: PillowRaster("Jpeg", stripped_jpeg(data))),
    "PNG": (rb"\x89PNG\r\n\x1a\n", Png),
    "WebP": (rb"RIFF....WEBP", partial(PillowRaster, "WebP")),
    "BMP": (rb"BM.{13}\0\0\0|" + _BITMAP_HEADER, partial(Bmp, "Bmp")),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", Tiff),
    "GIF": (rb"GIF8[79]a", partial(Gif, "Gif")),
    "PNM": (rb"P[1-6f]\s+[\d#]", partial(Pnm, "Ppm")),
    "JPEG 2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", Jpeg2000),
    "AVIF": (rb"....ftyp(?:....){0,16}avi[fs]", Avif),
    "QOI": (rb"qoif", partial(PillowRaster, "Qoi")),
    # TGA has no signature, so this matches its valid headers, without a palette and with one.
    "TGA": (
        rb".\0[\x02\x03\x0a\x0b]\0{4}.{9}[\x01\x08\x10\x18\x20]|.\x01[\x01\x09]\0\0..[\x10\x18\x20].{8}\x08",
        partial(PillowRaster, "Tga"),
    ),
}
_SIGNATURES = re.compile(b"|".join(b"(%b)" % start for start, _ in FORMATS.values()), re.DOTALL)
_NAMES = list(FORMATS)
_JPEG_START = re.compile(FORMATS["JPEG"][0])


class Header(NamedTuple):
    format: str
    height: int  # as stored, before the orientation is applied
    width: int
    orientation: int = 1  # as in EXIF
    channels: int = 3  # as stored: a palette image has one
    height_at: int = 0  # the offset of a baseline JPEG's height field, and 0 for other files
    # Set only for an ordinary JPEG, with one scan of YCbCr in 4:4:4, 4:2:2 or 4:2:0: its frame, table and scan headers,
    # rewritten for an image of one pixel, the sampling factors of its luminance, and the offset of its coded data.
    tables: bytes = b""
    sampling: int = 0
    scan_at: int = 0

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the upright image."""
        return (self.width, self.height) if 5 <= self.orientation <= 8 else (self.height, self.width)


def read_header(data: bytes, max_pixels: int | None = MAX_PIXELS) -> Header:
    """Returns a file's header, or raises DataError. If `max_pixels` is None, the image may have any size."""
    return next(read_headers([data], max_pixels))


def read_headers(files: Sequence[bytes], max_pixels: int | None) -> Iterator[Header]:
    """Like `read_header` for each file in turn, but much faster for JPEGs."""
    for first in range(0, len(files), _FILES_AT_ONCE):
        some = files[first : first + _FILES_AT_ONCE]
        jpegs = _jpeg_headers(some) if any(map(_JPEG_START.match, some)) else itertools.repeat(None)
        for data, jpeg in zip(some, jpegs, strict=False):
            header = jpeg or _other_header(data)
            name, height, width, _, channels, height_at, _, _, _ = header
            # Most files are so far within the limits that the call can be saved.
            if max_pixels is not None and (not jpeg or height * width * (channels or 1) > max_pixels):
                _check_limits(header, max_pixels)
            if height <= 0 or width <= 0:
                raise DataError(f"the {name} is damaged: it claims {width} x {height} pixels")
            # A baseline JPEG spends at least two bits on a block of 64 pixels.
            if height_at and height * width > len(data) * 256:
                raise DataError(f"the JPEG is damaged: {len(data)} bytes cannot hold {width} x {height} pixels")
            yield header


def _other_header(data: bytes) -> Header:
    """The header of a file that is not a JPEG."""
    if not data:
        raise DataError("the image is empty: it has 0 bytes")
    found = _SIGNATURES.match(data)
    if not found or not found.lastindex:
        raise DataError(
            f"it is not an image: its {len(data)} bytes start with {data[:12]!r}",
            f"the formats are {', '.join(FORMATS)}",
        )
    name = _NAMES[found.lastindex - 1]
    with pillow.decoding(name):
        raster = FORMATS[name][1](data)
    return Header(name, raster.height, raster.width, raster.orientation, raster.channels)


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


def _jpeg_headers(files: Sequence[bytes]) -> Iterator[Header | None]:
    """Yields each JPEG's header, and None for other files. Pillow is slower, and misses tables and truncation."""
    from blobflow.operators.images.codecs import header_kernels as kernels

    table, room = np.zeros((len(files), kernels.COLUMNS), np.int64), kernels.MOST_TABLES_SIZE
    all_tables = np.empty((len(files), room), np.uint8)
    kernels.read_jpegs(*locate_strings(files), table, all_tables)
    flat = all_tables.reshape(-1).data
    for data, row, at in zip(files, table.tolist(), range(0, len(flat), room), strict=True):
        outcome, height, width, components, bits, height_at, sampling, tables_size, scan_at, exif_start, exif_end = row
        if outcome == kernels.READ and bits == 8:
            orientation = orientation_in(data[exif_start:exif_end]) if exif_start else 1
            tables = flat[at : at + tables_size].tobytes()
            yield Header("JPEG", height, width, orientation, components, height_at, tables, sampling, scan_at)
        elif outcome == kernels.NOT_A_JPEG:
            yield None
        elif outcome == kernels.UNREADABLE:
            raise DataError("the JPEG is cut short or damaged: its header cannot be read")
        elif outcome == kernels.NO_END_MARKER:
            raise DataError(f"the JPEG is cut short: its {len(data)} bytes have no end marker")
        else:
            raise DataError(f"the JPEG has {bits} bits a value, and only those with 8 can be decoded")


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment up to the first scan's. Raises ValueError if there is no scan."""
    from blobflow.operators.images.codecs.header_kernels import SCAN, next_segment

    marker, end, array = 0, 2, np.frombuffer(data, np.uint8)
    while marker != SCAN:
        marker, start, end = next_segment(array, end)
        if not marker:
            raise ValueError
        yield marker, start, end


def stripped_jpeg(data: bytes) -> bytes:
    """Returns a JPEG without stray bytes between segments, and without APP0 to APP13, which decide no colour."""
    from blobflow.operators.images.codecs.header_kernels import ADOBE, APP0

    *segments, (_, scan, _) = jpeg_segments(data)
    kept = (data[start:end] for marker, start, end in segments if not APP0 <= marker < ADOBE)
    return b"".join([data[:2], *kept, data[scan:]])
