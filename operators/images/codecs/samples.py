"""Converts a decoded image to the channels and dtype that DecodeImage was asked for."""

from typing import Any, NamedTuple

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535, np.dtype(np.float32): 1}
DTYPES = tuple(_WHITE)
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
# non-integer values that all stay below this are ambiguous: metres, say, or colours that overshoot 1
_DIMMEST_WHITE = 16
_AS_STORED = 'DecodeImage gives its numbers with color="unchanged" and dtype="float32"'


class Samples(NamedTuple):
    """An image's values as its file stores them, for files that do not fit Pillow's 8-bit modes."""

    values: Array  # HWC
    colors: int  # how many channels hold colour: 1 (gray), 3 (RGB) or 4 (CMYK). Alpha or other data follows them.
    bits: int  # the bit depth, which may be less than the dtype's
    premultiplied: bool = False  # the colours have been multiplied by the alpha that follows them
    white: int | None = None  # the value of white, if the file states it


def converted(decoded: Any, color: str, dtype: DType) -> Array:
    """Converts `Samples` or a Pillow image to HWC pixels. The result's dtype may differ, but its values fit `dtype`."""
    if isinstance(decoded, Samples):
        return _unchanged(decoded.values, dtype) if color == "unchanged" else _from_samples(decoded, color, dtype)
    if color == "unchanged":
        return np.atleast_3d(np.asarray(decoded.convert("L")) // 255 if decoded.mode == "1" else np.asarray(decoded))
    mode = "L" if color == "gray" else "RGB"
    if decoded.mode == "LAB":  # Pillow converts LAB only to RGB
        decoded = decoded.convert("RGB")
    image = decoded if decoded.mode == mode else decoded.convert(mode)
    pixels = np.frombuffer(image.tobytes("raw", "BGR" if color == "bgr" else mode), np.uint8)
    return widened(pixels.reshape(image.height, image.width, -1), dtype)


def widened(pixels: Array, dtype: DType) -> Array:
    """uint8 pixels, scaled to the range of `dtype`."""
    if dtype == np.uint8:
        return pixels
    return pixels * np.uint16(257) if dtype == np.uint16 else pixels / np.float32(255)


def _unchanged(values: Array, dtype: DType) -> Array:
    if dtype.kind == "u" and not np.can_cast(values.dtype, dtype) and not _are_whole(values, _WHITE[dtype]):
        wider = "uint16" if _are_whole(values, 65535) else "float32"
        raise DataError(f"{_range_of(values)}, which {dtype.name} cannot hold", f'set dtype="{wider}"')
    if dtype.kind == "f" and values.dtype.kind != "f" and (values.astype(dtype) != values).any():
        raise DataError(f"{_range_of(values)}, which float32 cannot hold exactly")
    return values


def _are_whole(values: Array, most: int) -> bool:
    """Whether all are whole numbers from 0 to `most`."""
    inside = float(values.min()) >= 0 and float(values.max()) <= most
    return inside and (values.dtype.kind != "f" or bool((values == np.rint(values)).all()))


def _range_of(values: Array) -> str:
    return f"the image has {values.dtype.name} values from {values.min():.10g} to {values.max():.10g}"


def _black_and_white(values: Array, bits: int) -> tuple[int, int]:
    """Returns the values of black and white. Integers of up to 16 bits span their whole range.

    Wider integers and floats have no agreed range, so they must clearly lie in 0 to 1, or in 0 to 255.
    """
    if values.dtype.kind != "f" and bits <= 16:
        black = -(1 << bits - 1) if values.dtype.kind == "i" else 0
        return black, black + (1 << bits) - 1
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and low >= 0 and high <= 1:
        return 0, 1
    if low >= 0 and _DIMMEST_WHITE <= high <= 255 or _are_whole(values, 255):  # as Pillow's modes F and I hold them
        return 0, 255
    raise DataError(f"{_range_of(values)}, and does not say which is white", _AS_STORED)


def _from_samples(samples: Samples, color: str, dtype: DType) -> Array:
    values, colors = samples.values, samples.colors
    if colors == 1 and values.shape[2] > 2:
        raise DataError(f"the image has {values.shape[2]} bands, and does not say which are colours", _AS_STORED)
    values = values[..., : colors + samples.premultiplied]
    if values.dtype == dtype == np.uint8 and values.shape[2] == 3 and samples.bits == 8 and color != "gray":
        return values[..., ::-1] if color == "bgr" else values
    black, white = (0, samples.white) if samples.white else _black_and_white(values, samples.bits)
    pixels = (values.astype(np.float32) - black) / np.float32(white - black)
    if samples.premultiplied:
        pixels, alpha = pixels[..., :colors], pixels[..., colors:]
        pixels = np.minimum(pixels / np.where(alpha > 0, alpha, 1), 1)
    if colors == 4:
        pixels = (1 - pixels[..., :3]) * (1 - pixels[..., 3:])
    if color == "gray" and colors > 1:
        pixels = (pixels * _LUMINANCE).sum(axis=2, keepdims=True)
    if dtype.kind == "u":
        pixels = np.rint(pixels * _WHITE[dtype]).astype(dtype)
    pixels = pixels[..., ::-1] if color == "bgr" else pixels
    return np.broadcast_to(pixels, (*pixels.shape[:2], 1 if color == "gray" else 3))
