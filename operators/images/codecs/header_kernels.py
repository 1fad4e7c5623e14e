"""Parses JPEG headers in Numba, without the GIL. In Python, parsing would be the largest cost of each image."""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy

# The columns of the table that `read_jpegs` fills. `Header` in headers.py explains most of them.
OUTCOME, HEIGHT, WIDTH, COMPONENTS, BITS, HEIGHT_AT, SAMPLING, TABLES_SIZE, SCAN_AT, EXIF_START, EXIF_END = range(11)
COLUMNS = 11
READ, NOT_A_JPEG, UNREADABLE, NO_END_MARKER = range(4)
MOST_TABLES_SIZE = 2048  # bytes: enough for every table that a baseline JPEG can use, unless it repeats them

BASELINE, SCAN, APP0, ADOBE = 0xC0, 0xDA, 0xE0, 0xEE  # the markers SOF0, SOS, APP0 and APP14
_EXIF, _LAST_APP, _COMMENT, _END = 0xE1, 0xEF, 0xFE, 0xD9
_HUFFMAN, _EXTENSION, _ARITHMETIC = 0xC4, 0xC8, 0xCC  # the markers up to 0xCF that start no frame
_EXIF_NAME, _ADOBE_NAME, _ONE_PIXEL = (np.frombuffer(text, np.uint8) for text in (b"Exif\0\0", b"Adobe", b"\0\1\0\1"))


@jit
def next_segment(data: Any, at: int) -> tuple[int, int, int]:
    """The marker, start and end of the first segment from `at` on, or zeros. Like libjpeg, it skips stray bytes."""
    for start in range(at, len(data) - 3):
        marker = int(data[start + 1])
        if data[start] == 0xFF and (0xC0 <= marker <= 0xCF or 0xDA <= marker <= 0xFE):  # markers with a length field
            return marker, start, start + 2 + _uint16(data, start + 2)
    return 0, 0, 0


@inlined
def _uint16(data: Any, at: int) -> int:
    return int(data[at]) * 256 + int(data[at + 1])


@inlined
def _has(data: Any, at: int, name: Any) -> bool:
    found = at + len(name) <= len(data)
    for i in range(len(name)):
        found = found and data[at + i] == name[i]
    return found


@inlined
def _append(tables: Any, size: int, data: Any, at: int, end: int) -> int:
    """Appends `data[at:end]` to `tables`, if it fits. Returns the new size, which may exceed the capacity."""
    count = max(min(end, len(data)) - at, 0)
    if size + count <= len(tables):
        copy(tables.ctypes.data + size, data.ctypes.data + at, count)
    return size + count


@inlined
def _is_usual(data: Any, frame: int) -> bool:
    """Whether a frame has three components that are not named R, G and B, in 4:4:4, 4:2:2 or 4:2:0."""
    if frame + 18 > len(data) or data[frame + 9] != 3 or data[frame + 10] == 0x52:
        return False
    luma = data[frame + 11]
    return bool((luma == 0x11 or luma == 0x21 or luma == 0x22) and data[frame + 14] == data[frame + 17] == 0x11)


@inlined
def _read(data: Any, row: Any, tables: Any) -> int:
    if len(data) < 3 or _uint16(data, 0) != 0xFFD8 or data[2] != 0xFF:
        return NOT_A_JPEG
    marker, start, end, frame, size, is_rgb = 0, 0, 2, 0, 0, False
    while marker != SCAN:
        marker, start, end = next_segment(data, end)
        if not marker:
            return UNREADABLE
        if marker <= 0xCF and marker != _HUFFMAN and marker != _EXTENSION and marker != _ARITHMETIC:
            frame = frame or start
            size = _append(tables, size, data, start, start + 5)
            size = _append(tables, size, _ONE_PIXEL, 0, 4)
            size = _append(tables, size, data, start + 9, end)
        elif marker < APP0 or _LAST_APP < marker < _COMMENT:  # a reserved marker makes the tables irregular
            size = _append(tables, size, data, start, end)
        elif marker == _EXIF and not row[EXIF_START] and _has(data, start + 4, _EXIF_NAME):
            row[EXIF_START], row[EXIF_END] = start + 10, end
        elif marker == ADOBE and _has(data, start + 4, _ADOBE_NAME):
            if start + 15 >= len(data):
                return UNREADABLE
            is_rgb = data[start + 15] == 0
    if not frame:
        return UNREADABLE
    # Some decoders silently fill in a truncated file, so look for the end marker, which cannot occur inside a scan.
    last = len(data) - 2
    while last >= end and not (data[last] == 0xFF and data[last + 1] == _END):
        last -= 1
    if last < end:
        return NO_END_MARKER
    if max(frame + 10, start + 5) > len(data):
        return UNREADABLE
    row[BITS], row[COMPONENTS] = data[frame + 4], data[frame + 9]
    row[HEIGHT], row[WIDTH] = _uint16(data, frame + 5), _uint16(data, frame + 7)
    row[HEIGHT_AT] = frame + 5 if data[frame + 1] == BASELINE else 0
    if _is_usual(data, frame) and not is_rgb and data[start + 4] == 3 and size <= len(tables):
        row[SAMPLING], row[TABLES_SIZE], row[SCAN_AT] = data[frame + 11], size, end
    return READ


@jit
def read_jpegs(addresses: Any, lengths: Any, table: Any, tables: Any) -> None:
    """Parses each file into a row of `table`, which must be zeroed, and copies its coding tables to `tables`."""
    for i in range(len(addresses)):
        table[i, OUTCOME] = _read(array_at(addresses[i], lengths[i], np.uint8), table[i], tables[i])
