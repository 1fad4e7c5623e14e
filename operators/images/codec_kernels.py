"""Decodes one image on the host, with the GIL released.

JPEG goes to libjpeg-turbo through simplejpeg, which returns the library's complaints where OpenCV prints them,
and writes to the caller's memory. OpenCV has the other formats.
"""

import os

import numpy as np
import simplejpeg  # type: ignore[import-untyped]

from blobflow.operators.images.headers import Header, plain_jpeg, plain_pnm, plain_tiff
from blobflow.operators.images.png import plain_png
from blobflow.proto.errors import DataError
from blobflow.runtime.values import Array

# For each EXIF orientation: whether rows and columns are swapped, and then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
_MARK = b"\x5b\xff\x5b\xfd\x02\xa7\x11\xe9\xfc\x03\x80\x3d"
_CONTEXT_ROWS = 4  # upsampling a row's colours reads the rows around it


def decode(data: bytes, header: Header, color: str, target: Array, rows: int) -> None:
    """Fills `target`, which has the upright image's shape, at least down to `rows`. Raises DataError."""
    turn = _TURNS.get(header.orientation)
    if header.format != "JPEG":
        pixels = _by_opencv(data, header, color)
        turn = None if header.format == "TIFF" else turn  # OpenCV always turns those
    elif turn or header.components == 4:
        pixels = _jpeg(data, header, color, None)
    else:
        if header.height_at and rows + _CONTEXT_ROWS < header.height:
            header = header._replace(height=rows + _CONTEXT_ROWS)
            data, target = _with_height(data, header), target[: header.height]
        pixels = _jpeg(data, header, color, target)
    if turn:
        pixels = (pixels.swapaxes(0, 1) if turn[0] else pixels)[:: turn[1], :: turn[2]]
    if pixels.shape != target.shape:
        raise DataError(f"the {header.format} is damaged: it does not have the size that its header claims")
    if not np.may_share_memory(pixels, target):
        target[...] = pixels


def _with_height(data: bytes, header: Header) -> bytes:
    """A baseline JPEG is stored from the top down, so claiming fewer rows makes the decoder stop early."""
    view, at = memoryview(data), header.height_at
    return b"".join([view[:at], header.height.to_bytes(2), view[at + 2 :]])


def _by_libjpeg(data: bytes, space: str, buffer: Array) -> Array:
    """Like Pillow and OpenCV, it takes the files that libjpeg only warns about.

    simplejpeg then keeps quiet about a failure that follows a warning, so a mark shows whether the last row came.
    """
    end = buffer.reshape(-1)[-len(_MARK) :].data
    end[:] = mark = _MARK[: len(end)]
    pixels: Array = simplejpeg.decode_jpeg(data, space, buffer=buffer, strict=False)
    if end == mark:
        try:
            simplejpeg.decode_jpeg(data, space, buffer=buffer, strict=True)
        except ValueError as error:
            raise DataError(f"the JPEG is damaged, and cannot be decoded: {error}") from None
    return pixels


def _jpeg(data: bytes, header: Header, color: str, buffer: Array | None) -> Array:
    inks = header.components == 4
    space = "CMYK" if inks else color.upper()
    if buffer is None:
        buffer = np.empty((header.height, header.width, 1 if space == "GRAY" else len(space)), np.uint8)
    try:
        pixels = _by_libjpeg(data, space, buffer)
    except ValueError:  # about a header it is always strict
        data = plain_jpeg(data)
        try:
            pixels = _by_libjpeg(data, space, buffer)
        except ValueError as error:  # it also refuses unusual subsampling
            return _by_opencv(data, header, color, f": {error}")
    if not inks:
        return pixels
    rgb = pixels[..., :3].astype(np.uint16) * pixels[..., 3:] // 255  # the inks are stored inverted
    return recolored(rgb[..., ::-1].astype(np.uint8), color)


def _by_opencv(data: bytes, header: Header, color: str, cause: str = "") -> Array:
    import cv2  # slow to import, and most data sets never need it

    if "OPENCV_LOG_LEVEL" not in os.environ:
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    data, white = plain_pnm(data)
    data = plain_png(data, header) if header.format == "PNG" else plain_tiff(data) if header.format == "TIFF" else data
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DataError(f"the {header.format} is cut short or damaged, and cannot be decoded{cause}")
    if white or pixels.dtype == np.uint16:
        pixels = cv2.convertScaleAbs(pixels, alpha=255 / (white or 65535))
    elif pixels.dtype != np.uint8:
        raise DataError(f"the {header.format} holds {pixels.dtype}, and only unsigned 8 and 16 bits can be decoded")
    return recolored(pixels, color)


def recolored(bgr: Array, color: str) -> Array:
    import cv2

    if color == "bgr":
        return bgr
    return np.atleast_3d(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB if color == "rgb" else cv2.COLOR_BGR2GRAY))
