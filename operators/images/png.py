"""A PNG in a form about which libpng has nothing to say: it prints its complaints, and decodes on after some.

The pixels are inflated here, where a fault can be named, and handed on uncompressed. ISA-L makes that the faster way.
"""

import zlib

from isal import isal_zlib

from blobflow.operators.images.headers import Header, png_chunks
from blobflow.proto.errors import DataError

_PALETTE = 3  # a colour type
# By colour type: the samples of a pixel, and the bits that one may have.
_COLOURS = {0: (1, (1, 2, 4, 8, 16)), 2: (3, (8, 16)), _PALETTE: (1, (1, 2, 4, 8)), 4: (2, (8, 16)), 6: (4, (8, 16))}
# By interlace method, each pass's first column and row, and its steps along them.
_PASSES = {
    0: [(0, 0, 1, 1)],
    1: [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)],
}
_FILTERS = bytes(range(5))
_LONGEST_SIDE = 1_000_000  # libpng's limit
_CHUNK_BYTES = 1 << 20
_END = b"\0\0\0\0IEND\xaeB`\x82"


def _damaged(cause: str) -> DataError:
    return DataError(f"the PNG is damaged: {cause}")


def plain_png(data: bytes, header: Header) -> bytes:
    """Only the chunks that decide the colours, checked."""
    found: dict[bytes, list[memoryview]] = {b"IHDR": [], b"PLTE": [], b"IDAT": [], b"IEND": []}
    for kind, chunk in png_chunks(data):
        if kind in found:
            if isal_zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise _damaged("a checksum is wrong")
            found[kind].append(chunk)
    depth, colours, compression, filtering, interlace = data[24:29]
    samples, depths = _COLOURS.get(colours, (0, ()))
    if depth not in depths or compression or filtering or interlace not in _PASSES:
        raise _damaged("its header names no known kind of image")
    if max(header.height, header.width) > _LONGEST_SIDE:
        raise DataError(
            f"the PNG has {header.width} x {header.height} pixels, and a side has at most {_LONGEST_SIDE:,}"
        )
    palettes = found[b"PLTE"] if colours == _PALETTE else []
    if colours == _PALETTE and not (len(palettes) == 1 and len(palettes[0]) - 12 in range(3, 769, 3)):
        raise _damaged("it needs one palette of up to 256 colours")
    rows = _rows(b"".join([chunk[8:-4] for chunk in found[b"IDAT"]]), header, samples * depth, interlace)
    stored = memoryview(zlib.compress(rows, 0))
    parts: list[bytes | memoryview] = [data[:33], *palettes]
    for at in range(0, len(stored), _CHUNK_BYTES):
        part = stored[at : at + _CHUNK_BYTES]
        parts += len(part).to_bytes(4) + b"IDAT", part, isal_zlib.crc32(part, zlib.crc32(b"IDAT")).to_bytes(4)
    return b"".join([*parts, _END])


def _rows(packed: bytes, header: Header, bits: int, interlace: int) -> bytes:
    """Each starts with its filter's number. As other decoders do, it lets pass what follows the last."""
    passes, size = [], 0
    for left, top, across, down in _PASSES[interlace]:
        if width := len(range(left, header.width, across)):
            stride = 1 + (width * bits + 7) // 8
            passes.append(slice(size, size := size + stride * len(range(top, header.height, down)), stride))
    try:
        rows = isal_zlib.decompressobj().decompress(packed, size + 1)[:size]  # one more, to reach the checksum
    except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
        raise _damaged("its pixels cannot be decompressed") from None
    if len(rows) < size:
        raise _damaged(f"its pixels take {size} bytes, and it holds {len(rows)}")
    for firsts in passes:
        if rows[firsts].translate(None, _FILTERS):
            raise _damaged("a row has an unknown filter")
    return rows
