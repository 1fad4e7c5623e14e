"""What an image file says about itself. It is read before any pixel is, and the format is told from the bytes."""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from blobflow.proto.errors import DataError

MAX_PIXELS = 1 << 27

_ORIENTATION, _WIDTH, _HEIGHT, _EXTRA_SAMPLES = 274, 256, 257, 338  # TIFF tags
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # JPEG markers
_NOTES = range(0xE0, 0xEE)
_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_SAMPLINGS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # one that a length follows
_PNM_NUMBER = rb"(?:\s|#[^\n]*\n)+(\d{1,12})"
_PNM_SIZE = re.compile(rb"P[1-6]" + _PNM_NUMBER * 2 + rb"\s")
_PNM_WHITE = re.compile(rb"P[2356]" + _PNM_NUMBER * 3 + rb"\s")


class Header(NamedTuple):
    format: str
    height: int  # as stored, before the turn
    width: int
    orientation: int = 1  # as in EXIF
    components: int = 3  # of a JPEG
    height_at: int = 0  # of a baseline JPEG: where its height is written
    # Of a JPEG in YCbCr, sampled 4:4:4, 4:2:2 or 4:2:0: the segments that say how to decode it, as if for one pixel.
    tables: bytes = b""

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, once it is turned upright."""
        return (self.width, self.height) if 5 <= self.orientation <= 8 else (self.height, self.width)


def read_header(data: bytes, max_pixels: int | None = MAX_PIXELS) -> Header:
    if not data:
        raise DataError("the image is empty: it has 0 bytes")
    for signature, name, read in _FORMATS:
        if data.startswith(signature):
            try:
                header = Header(name, *read(data))
            except (struct.error, LookupError, ValueError):
                raise DataError(f"the {name} is cut short or damaged: its header cannot be read") from None
            break
    else:
        known = ", ".join(name for _, name, _ in _FORMATS)
        raise DataError(
            f"it is not an image: its {len(data)} bytes start with {data[:12]!r}", f"the formats are {known}"
        )
    pixels = header.height * header.width
    if max_pixels is not None and pixels > max_pixels:
        raise DataError(
            f"the {name} claims {header.width} x {header.height} pixels, and the limit is {max_pixels:,}",
            "if it really is that large, raise max_pixels",
        )
    if header.height <= 0 or header.width <= 0:
        raise DataError(f"the {name} is damaged: it claims {header.width} x {header.height} pixels")
    # A baseline JPEG spends two bits on a block of 64 at least, and deflate shrinks a PNG's bits 1032 times at most.
    if pixels > len(data) * (256 if header.height_at else 8 * 1032 if name == "PNG" else pixels):
        raise DataError(f"the {name} is damaged: {len(data)} bytes cannot hold {header.width} x {header.height} pixels")
    return header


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


def _jpeg(data: bytes) -> tuple[Any, ...]:
    frame, orientation, rgb, tables = 0, None, False, list[bytes]()
    for marker, start, end in jpeg_segments(data):
        if marker in _FRAMES:
            frame = frame or start
            tables += data[start : start + 5], b"\0\1\0\1", data[start + 9 : end]
        elif marker < _NOTES.start:
            tables.append(data[start:end])
        elif marker == _EXIF and orientation is None and data.startswith(b"Exif\0\0", start + 4):
            orientation = _orientation(data[start + 10 : end])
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
    return height, width, orientation or 1, components, height_at, b"".join(tables) * usual


def png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The type of each chunk, and all its bytes."""
    start, kind = 8, b""
    while kind != b"IEND":
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if end > len(data):
            raise DataError(f"the PNG is cut short: its {len(data)} bytes have no end chunk")
        kind = data[start + 4 : start + 8]
        yield kind, memoryview(data)[start:end]
        start = end


def plain_jpeg(data: bytes) -> bytes:
    """Without stray bytes between its segments, and without the notes that decide no colour."""
    *segments, (_, scan, _) = jpeg_segments(data)
    return b"".join(
        [data[:2], *(data[start:end] for marker, start, end in segments if marker not in _NOTES), data[scan:]]
    )


def plain_tiff(data: bytes) -> bytes:
    """With its alpha marked as already applied, or libtiff would darken the colours by it."""
    order = _BYTE_ORDERS[data[:2]]
    (start,) = struct.unpack_from(f"{order}I", data, 4)
    apart, applied = (struct.pack(f"{order}HHIH", _EXTRA_SAMPLES, 3, 1, kind) for kind in (2, 1))
    if _tiff_tags(data).get(_EXTRA_SAMPLES) != 2:
        return data
    return data[:start] + data[start:].replace(apart, applied, 1)


def plain_pnm(data: bytes) -> tuple[bytes, int | None]:
    """A file that claims the whole range of its samples, and its real white. OpenCV heeds that in some files only."""
    found = _PNM_WHITE.match(data)
    if not found or not 0 < (white := int(found[3])) < 65535 or white == 255:
        return data, None
    return b"%b%d%b" % (data[: found.start(3)], 255 if white < 255 else 65535, data[found.end(3) :]), white


def _png(data: bytes) -> tuple[int, ...]:
    chunks = dict(png_chunks(data))
    width, height = struct.unpack_from(">II", chunks[b"IHDR"], 8)
    if data[12:16] != b"IHDR" or chunks[b"IHDR"] != data[8:33] or b"IDAT" not in chunks:
        raise ValueError
    return height, width, _orientation(bytes(chunks.get(b"eXIf", b"")[8:-4]))


def _tiff_tags(data: bytes) -> dict[int, int]:
    """The tags of the first directory that hold one integer."""
    order = _BYTE_ORDERS[data[:2]]
    (start,) = struct.unpack_from(f"{order}I", data, 4)
    (count,) = struct.unpack_from(f"{order}H", data, start)
    entries = struct.iter_unpack(f"{order}HHI4s", data[start + 2 : start + 2 + 12 * count])
    found = [
        (tag, struct.unpack_from(order + "HI"[kind - 3], value)[0])
        for tag, kind, length, value in entries
        if kind in (3, 4) and length == 1
    ]
    return dict(reversed(found))  # libtiff takes the first of a repeated tag


def _orientation(exif: bytes) -> int:
    try:
        return _tiff_tags(exif.removeprefix(b"Exif\0\0")).get(_ORIENTATION, 1)
    except (struct.error, LookupError):
        return 1  # damaged notes do not spoil the picture


def _tiff(data: bytes) -> tuple[int, ...]:
    tags = _tiff_tags(data)
    return tags[_HEIGHT], tags[_WIDTH], tags.get(_ORIENTATION, 1)


def _webp(data: bytes) -> tuple[int, ...]:
    chunks, start = {}, 12
    while start + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, start)
        chunks[kind] = memoryview(data)[start + 8 : start + 8 + length]
        start += 8 + length + length % 2
    if b"VP8X" in chunks:
        width, height = (int.from_bytes(chunks[b"VP8X"][at : at + 3], "little") + 1 for at in (4, 7))
    elif b"VP8L" in chunks:
        (bits,) = struct.unpack_from("<I", chunks[b"VP8L"], 1)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", chunks[b"VP8 "], 6))
    return height, width, _orientation(bytes(chunks.get(b"EXIF", b"")))


def _bmp(data: bytes) -> tuple[int, ...]:
    width, height = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    return abs(height), width  # a negative height stores the top row first


def _gif(data: bytes) -> tuple[int, ...]:
    return struct.unpack_from("<HH", data, 6)[::-1]


def _pnm(data: bytes) -> tuple[int, ...]:
    found = _PNM_SIZE.match(data)
    if not found:
        raise ValueError
    return int(found[2]), int(found[1])


def _jpeg_2000(data: bytes) -> tuple[int, ...]:
    right, bottom, left, top = struct.unpack_from(">4I", data, data.index(b"\xff\x4f\xff\x51") + 8)
    return bottom - top, right - left


_FORMATS: list[tuple[bytes | tuple[bytes, ...], str, Callable[[bytes], tuple[Any, ...]]]] = [
    (b"\xff\xd8\xff", "JPEG", _jpeg),
    (b"\x89PNG\r\n\x1a\n", "PNG", _png),
    (b"RIFF", "WebP", _webp),
    (b"BM", "BMP", _bmp),
    ((b"II*\0", b"MM\0*"), "TIFF", _tiff),
    ((b"GIF87a", b"GIF89a"), "GIF", _gif),
    (tuple(b"P%d" % kind for kind in range(1, 7)), "PNM", _pnm),
    ((b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"), "JPEG 2000", _jpeg_2000),
]
