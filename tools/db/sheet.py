"""A contact sheet: pictures in a grid, with lines of text under each."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from blobflow.runtime.values import Array
from blobflow.tools.output.terminal import one_line

_LEAST_SIDE, _MOST_SIDE, _WIDTH = 128, 256, 1900
_GAP, _LINE = 8, 16
_PAPER, _INKS = 236, ((0, 0, 0), (96, 96, 96))  # off white, so that a white picture has an edge
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42


def shrunk(picture: Array) -> Array:
    """No larger than a sheet can show it."""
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
    sheet = np.full((-(-len(pictures) // columns) * step_y, columns * step_x + _GAP, 3), _PAPER, np.uint8)
    for i, (picture, lines) in enumerate(zip(pictures, captions, strict=True)):
        top, left = i // columns * step_y + _GAP, i % columns * step_x + _GAP
        sheet[top + height - len(picture) : top + height, left : left + picture.shape[1]] = picture[..., ::-1]
        for number, line in enumerate(lines):
            corner = left, top + height + _LINE * (number + 1) - 2
            text = _fitted(one_line(line), width, keep_end=number > 0)
            cv2.putText(sheet, text, corner, _FONT, _FONT_SCALE, _INKS[number > 0], 1, cv2.LINE_AA)
    return cv2.imencode(".png", sheet)[1].tobytes()


def _scaled(picture: Array, factor: float) -> Array:
    height, width = (max(1, round(side * factor)) for side in picture.shape[:2])
    resized = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_NEAREST)
    return resized.reshape(height, width, -1)


def _fitted(text: str, width: int, keep_end: bool) -> str:
    """A source tells most at its end."""
    kept, shown = min(len(text), width), text
    while kept and (len(shown) > width or cv2.getTextSize(shown, _FONT, _FONT_SCALE, 1)[0][0] > width):
        kept -= 1
        shown = f"...{text[len(text) - kept :]}" if keep_end else f"{text[:kept]}..."
    return shown
