"""A contact sheet: pictures in a grid, with lines of text under each."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from blobflow.runtime.ir.values import Array
from blobflow.tools.output.terminal import one_line

_LEAST_SIDE, _MOST_SIDE, _WIDTH = 128, 256, 1900
_GAP, _LINE = 8, 16
_PAPER, _INKS = 236, ((0, 0, 0), (96, 96, 96))  # off white, so that a white picture has an edge
_FONT = ImageFont.load_default(12)


def shrunk(picture: Array) -> Array:
    """Scales a picture down to the largest size that a contact sheet shows."""
    height, width = picture.shape[:2]
    return _scaled(picture, _MOST_SIDE / max(height, width)) if max(height, width) > _MOST_SIDE else picture


def sheet_as_png(pictures: Sequence[Array], captions: Sequence[Sequence[str]]) -> bytes:
    """Takes uint8 RGB, already `shrunk`. Small pictures are enlarged by a whole factor, so their pixels show."""
    zoom = math.ceil(_LEAST_SIDE / max(max(picture.shape[:2]) for picture in pictures))
    pictures = [_scaled(picture, zoom) for picture in pictures]
    height = max(picture.shape[0] for picture in pictures)
    width = max(_LEAST_SIDE, *(picture.shape[1] for picture in pictures))
    step_y, step_x = height + _LINE * max(map(len, captions)) + 2 * _GAP, width + _GAP
    columns = min(len(pictures), max(min(8, _WIDTH // step_x), math.isqrt(len(pictures))))
    sheet = Image.new("RGB", (columns * step_x + _GAP, -(-len(pictures) // columns) * step_y), (_PAPER,) * 3)
    draw, file = ImageDraw.Draw(sheet), io.BytesIO()
    for i, (picture, lines) in enumerate(zip(pictures, captions, strict=True)):
        top, left = i // columns * step_y + _GAP, i % columns * step_x + _GAP
        sheet.paste(Image.fromarray(picture), (left, top + height - len(picture)))
        for number, line in enumerate(lines):
            text = _fitted(one_line(line), width, keep_end=number > 0)
            draw.text((left, top + height + _LINE * number + 2), text, _INKS[number > 0], _FONT)
    sheet.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _scaled(picture: Array, factor: float) -> Array:
    """Resizes a picture one channel at a time, because Pillow has no mode for several channels of float32."""
    height, width = (max(1, round(side * factor)) for side in picture.shape[:2])
    resample = Image.Resampling.BOX if factor < 1 else Image.Resampling.NEAREST
    planes = [Image.fromarray(plane).resize((width, height), resample) for plane in picture.transpose(2, 0, 1)]
    return np.dstack([np.asarray(plane) for plane in planes])


def _fitted(text: str, width: int, keep_end: bool) -> str:
    """Shortens text to `width` pixels. `keep_end` is for a record's source, whose end says most."""
    kept, shown = min(len(text), width), text
    while kept and (len(shown) > width or _FONT.getlength(shown) > width):
        kept -= 1
        shown = f"...{text[len(text) - kept :]}" if keep_end else f"{text[:kept]}..."
    return shown
