"""The orientation in an EXIF block, and how to undo it."""

import struct
from collections.abc import Sequence

from blobflow.runtime.ir.values import Array

ORIENTATION = 274  # the number of the EXIF and TIFF tag
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGERS = {3: "H", 4: "I"}  # struct's format character for each TIFF field type
# For each orientation: whether rows and columns are swapped, and then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def orientation_in(exif: bytes) -> int:
    """Returns the EXIF orientation, from 1 (upright) to 8. Pillow's parser would be too slow to run on every photo."""
    exif = exif.removeprefix(b"Exif\0\0")
    try:
        order = _BYTE_ORDERS[exif[:2]]
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for tag, kind, length, value in struct.iter_unpack(f"{order}HHI4s", exif[start + 2 : start + 2 + 12 * count]):
            if tag == ORIENTATION and length == 1:
                return valid_orientation(struct.unpack_from(order + _INTEGERS[kind], value)[0])
    except (struct.error, LookupError):
        pass  # damaged metadata does not spoil the picture
    return 1


def valid_orientation(value: object) -> int:
    return value if isinstance(value, int) and value in _TURNS else 1


def upright(pixels: Array, orientation: int) -> Array:
    if orientation == 1:
        return pixels
    swap, down, across = _TURNS[orientation]
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def stored_window(window: Sequence[int], orientation: int, height: int, width: int) -> Sequence[int]:
    """Returns where a window (top, left, height, width) of the upright image lies in a stored image of this size."""
    if orientation == 1:
        return window
    (swap, down, across), (top, left, rows, columns) = _TURNS[orientation], window
    if down < 0:
        top = (width if swap else height) - top - rows
    if across < 0:
        left = (height if swap else width) - left - columns
    return (left, top, columns, rows) if swap else (top, left, rows, columns)
