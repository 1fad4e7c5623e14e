"""Decodes one image on the host. The codecs release the GIL.

jpeg/ decodes ordinary JPEGs, and libjpeg-turbo the others, through simplejpeg. Both write straight to the caller's
memory. Pillow decodes everything else.
"""

from collections.abc import Sequence

import numpy as np
import simplejpeg  # type: ignore[import-untyped]

from blobflow.operators.images.codecs import pillow
from blobflow.operators.images.codecs.exif import stored_window, upright
from blobflow.operators.images.codecs.headers import FORMATS, Header, stripped_jpeg
from blobflow.operators.images.codecs.jpeg import decoder
from blobflow.operators.images.codecs.samples import converted, widened
from blobflow.proto.errors import DataError
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_SENTINEL = b"\x5b\xff\x5b\xfd\x02\xa7\x11\xe9\xfc\x03\x80\x3d"
_CONTEXT_ROWS = 4  # chroma upsampling reads this many rows below the last one that is wanted


def decode(data: bytes, header: Header, color: str, target: Array, window: Sequence[int]) -> None:
    """Decodes a file into `target`, which has the upright image's shape. Raises DataError for a bad file.

    Only the window (top, left, height, width) is sure to be filled.
    """
    pixels, (top, left, height, width) = None, window
    if header.format == "JPEG" and header.channels in (1, 3):
        space = color.upper() if color != "unchanged" else "RGB" if header.channels == 3 else "GRAY"
        is_direct = header.orientation == 1 and target.dtype == np.uint8
        stored = target if is_direct else np.empty((header.height, header.width, target.shape[2]), np.uint8)
        is_worthwhile = space != "GRAY" and len(data) >= decoder.LEAST_BYTES
        wanted = stored_window(window, header.orientation, header.height, header.width)
        if is_worthwhile and decoder.decode_window(data, header, space == "BGR", stored, wanted):
            pixels = stored
        else:
            if is_direct and header.height_at and top + height + _CONTEXT_ROWS < header.height:
                header = header._replace(height=top + height + _CONTEXT_ROWS)
                data, target = _with_height(data, header), target[: header.height]
            pixels = _by_simplejpeg(data, space, stored[: header.height])
        if pixels is not None and color != "unchanged" and not is_direct:
            pixels = widened(pixels, target.dtype)
    elif header.format == "JPEG" and header.channels == 4:
        pixels = _decode_cmyk(data, header, color, target.dtype)
    if pixels is None:
        pixels = _by_pillow(data, header, color, target.dtype)
    pixels = upright(pixels, header.orientation)
    if pixels.shape != target.shape:
        raise DataError(f"the {header.format} is damaged: it does not have the size that its header claims")
    if np.may_share_memory(pixels, target):
        return
    if pixels.flags.c_contiguous:
        target[top : top + height] = pixels[top : top + height]
        return
    for channel in range(target.shape[2]):  # NumPy is slow when its innermost loop is only a pixel long
        part = np.s_[top : top + height, left : left + width, channel]
        target[part] = pixels[part]


def _with_height(data: bytes, header: Header) -> bytes:
    """Returns a baseline JPEG with `header.height` as its height, which makes the decoder stop at that row."""
    view, at = memoryview(data), header.height_at
    return b"".join([view[:at], header.height.to_bytes(2), view[at + 2 :]])


def _by_libjpeg(data: bytes, space: str, buffer: Array) -> Array:
    """Decodes a JPEG into `buffer`. Like Pillow, it accepts files about which libjpeg only warns.

    In that lenient mode simplejpeg hides a failure that follows a warning. So a sentinel is written to the end of the
    buffer, and if it survives, the file is decoded again strictly.
    """
    end = buffer.reshape(-1)[-len(_SENTINEL) :].data
    end[:] = mark = _SENTINEL[: len(end)]
    pixels: Array = simplejpeg.decode_jpeg(data, space, buffer=buffer, strict=False)
    if end == mark:
        try:
            simplejpeg.decode_jpeg(data, space, buffer=buffer, strict=True)
        except ValueError as error:
            raise DataError(f"the JPEG is damaged, and cannot be decoded: {error}") from None
    return pixels


def _by_simplejpeg(data: bytes, space: str, buffer: Array) -> Array | None:
    """Decodes a JPEG, or returns None for a kind that simplejpeg lacks, such as lossless or oddly subsampled."""
    try:
        return _by_libjpeg(data, space, buffer)
    except ValueError:  # simplejpeg is always strict about headers, so retry with a cleaned one
        try:
            return _by_libjpeg(stripped_jpeg(data), space, buffer)
        except ValueError:
            return None


def _decode_cmyk(data: bytes, header: Header, color: str, dtype: DType) -> Array | None:
    """Decodes a CMYK JPEG, which stores its values inverted. The conversion to RGB rounds down, as DALI's does."""
    inverted = _by_simplejpeg(data, "CMYK", np.empty((header.height, header.width, 4), np.uint8))
    if inverted is None or color == "unchanged":
        return None if inverted is None else ~inverted
    image = pillow.module("Image")
    *colors, key = image.fromarray(inverted).split()
    rgb = image.merge("RGB", [pillow.module("ImageChops").multiply(channel, key) for channel in colors])
    return converted(rgb, color, dtype)


def _by_pillow(data: bytes, header: Header, color: str, dtype: DType) -> Array:
    with pillow.decoding(header.format):
        raster = FORMATS[header.format][1](data)
        # the size limit was checked for the other size
        if (raster.height, raster.width) != (header.height, header.width):
            raise DataError(f"the {header.format} is damaged: it claims two sizes")
        if raster.lost_bits and (color == "unchanged" or dtype != np.uint8):
            raise DataError(
                f"the lowest {raster.lost_bits} bits of this {header.format}'s values cannot be decoded",
                'decode it with color="rgb" to uint8, or store it as PNG or TIFF',
            )
        return converted(raster.decode(), color, dtype)
