"""Lists a tar's members with what their links name, and copies samples with their links turned into plain files."""

from typing import Any

import numpy as np

from blobflow.readers.formats.tar.member_kernels import (
    BLOCK,
    CHECKSUM,
    CUT,
    DAMAGED,
    HARD_LINK,
    LINK,
    LONG_LINK_NAME,
    PAX,
    PLAIN,
    SIZE,
    SOLARIS_PAX,
    SYMBOLIC_LINK,
    TYPE,
    ZEROS,
    byte_sum,
    copy_name,
    dot_of,
    header_number,
    member_at,
    pax_values,
    text_end,
)
from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy

_LINK_NAME, _LINK_NAME_BYTES = 157, 100  # in a header
_SPACE, _ZERO = b" 0"
_LINK_PATH_IS = np.frombuffer(b"linkpath=", np.uint8)


@inlined
def _link_name(data: Any, at: int, header: int) -> tuple[int, int]:
    """Returns the start and end of the path that a link points to.

    The link's own header is at offset `header`, and its extended headers, already validated, start at `at`. The path is
    empty if one of those gives the link a size, which would contradict the size of its target.
    """
    name = header + _LINK_NAME
    name_end = text_end(data, name, name + _LINK_NAME_BYTES)
    while at < header:
        start, kind = at + BLOCK, data[at + TYPE]
        end = start + header_number(data, at + SIZE, at + SIZE + 12)
        if kind == LONG_LINK_NAME:
            name, name_end = start, text_end(data, start, end)
        elif kind == PAX or kind == SOLARIS_PAX:
            _, path, path_end, size, _ = pax_values(data, start, end, _LINK_PATH_IS)
            if size >= 0:
                return 0, 0
            if path >= 0:
                name, name_end = path, path_end
        at = end + BLOCK - 1 & -BLOCK
    return name, name_end


@jit
def list_members(base: int, size: int, members: Any, names: Any) -> tuple[int, int]:
    """Lists every entry of the archive at address `base`, so that links can be resolved by name.

    Each entry gets a row of `members`: its tar type flag, the offset and size of its contents, and whether it is a link
    that belongs to a sample. Its name and its link target are appended to `names`, each ending in a zero byte.

    Returns the number of entries, and the number of bytes used in `names`, or -1 if `names` is too short.
    """
    data, at, count, used = array_at(base, size, np.uint8), 0, 0, 0
    while True:
        what, after, start, length, name, name_end, prefix = member_at(data, at)
        if what == CUT:
            return count, used
        if what != ZEROS and what != DAMAGED and start:
            kind = data[start - BLOCK + TYPE]
            target, target_end = _link_name(data, at, start - BLOCK) if HARD_LINK <= kind <= SYMBOLIC_LINK else (0, 0)
            if used + prefix + name_end - name + target_end - target + 3 > len(names):
                return count, -1
            used += copy_name(names, used, base, start, name, text_end(data, name, name_end), prefix) + 1
            names[used - 1] = 0
            used += copy_name(names, used, base, start, target, text_end(data, target, target_end), 0) + 1
            names[used - 1] = 0
            members[count, 0], members[count, 1], members[count, 2] = kind, start, length
            members[count, 3] = what == LINK and dot_of(data, name, name_end) >= 0
            count += 1
        at = after


@inlined
def _make_plain(header: Any, size: int) -> None:
    """Turns a link's header into that of a plain file of this size."""
    header[TYPE], header[SIZE] = PLAIN, 0x80  # the size follows in binary
    for i in range(1, 12):
        header[SIZE + 12 - i] = size >> min(8 * (i - 1), 63) & 0xFF
    header[CHECKSUM:TYPE] = _SPACE
    total = byte_sum(header, 0, BLOCK)
    for i in range(6):
        header[CHECKSUM + 5 - i] = _ZERO + (total >> 3 * i & 7)


@jit
def copy_with_targets(base: int, starts: Any, ends: Any, links: Any, targets: Any, sizes: Any, into: Any) -> None:
    """Copies the archive's ranges from `starts` to `ends` into the zeroed array `into`, with links as plain files.

    `base` is the archive's address. `links` has the sorted offsets at which the links' headers end, and `targets` and
    `sizes` have the offset and size of the contents that each link leads to.
    """
    out = 0
    for row in range(len(starts)):
        at = starts[row]
        link = np.searchsorted(links, at, "right")
        while link < len(links) and links[link] <= ends[row]:
            copy(into.ctypes.data + out, base + at, links[link] - at)
            out, at = out + links[link] - at, links[link]
            if out >= BLOCK:  # always, unless a cached index is wrong
                _make_plain(into[out - BLOCK : out], sizes[link])
            copy(into.ctypes.data + out, base + targets[link], sizes[link])
            out, link = out + (sizes[link] + BLOCK - 1 & -BLOCK), link + 1
        copy(into.ctypes.data + out, base + at, ends[row] - at)
        out += ends[row] - at
