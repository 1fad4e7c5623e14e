"""Checks a JPEG's coding tables, and packs them for the decoder."""

import functools
from typing import NamedTuple

HUFFMAN_BYTES = 16 + 256  # the number of codes of each length, and their symbols
QUANTIZERS_AT = 4 * HUFFMAN_BYTES

_FRAME, _HUFFMAN, _SCAN, _QUANTIZERS, _RESTART = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD


class Tables(NamedTuple):
    """`packed` has the DC and AC codes of luma, those of chroma, and then 64 quantizers for each component."""

    packed: bytes
    restart_interval: int  # in MCUs, or 0 for none


@functools.lru_cache(maxsize=64)
def tables_of(segments: bytes) -> Tables | None:
    """Reads a header's `tables`. Returns None unless they are regular, and both chroma components share their codes."""
    codes, quantizers, frames, scan, interval, at = {}, dict[int, bytes](), [], b"", 0, 0
    while at < len(segments):
        marker, end = segments[at + 1], at + 2 + int.from_bytes(segments[at + 2 : at + 4])
        body = segments[at + 4 : end]
        if marker == _HUFFMAN:
            while body:
                size = 17 + sum(body[1:17])
                if size > min(len(body), 1 + HUFFMAN_BYTES) or body[0] & 0xEC:
                    return None
                codes[body[0]], body = body[1:size], body[size:]
        elif marker == _QUANTIZERS and len(body) % 65 == 0 and max(body[::65], default=0) < 4:
            quantizers |= {body[i]: body[i + 1 : i + 65] for i in range(0, len(body), 65)}
        elif marker == _RESTART and len(body) == 2:
            interval = int.from_bytes(body)
        elif marker == _FRAME and len(body) == 15:
            frames.append(body)
        elif marker == _SCAN and body[7:] == b"\0\x3f\0":
            scan = body
        else:
            return None
        at += 4 + len(segments[at + 4 : end])
        if at != end or at < len(segments) < at + 4:
            return None
    if (
        len(frames) != 1
        or not scan
        or scan[1:7:2] != frames[0][6::3]
        or len(set(scan[1:7:2])) < 3
        or scan[4] != scan[6]
    ):
        return None
    parts = [_checked(codes.get(key), key < 16) for i in (2, 4) for key in (scan[i] >> 4, 16 | scan[i] & 15)]
    parts += [quantizers.get(number, b"") for number in frames[0][8::3]]
    return Tables(b"".join(parts), interval) if all(parts) else None


def _checked(table: bytes | None, is_dc: bool) -> bytes:
    """Returns a Huffman table padded to its full size, or no bytes if it is missing or is no prefix code."""
    if not table or is_dc and max(table[16:], default=0) > 15:
        return b""
    code_space = sum(count << 15 - i for i, count in enumerate(table[:16]))
    return table.ljust(HUFFMAN_BYTES, b"\0") if code_space < 1 << 16 else b""
