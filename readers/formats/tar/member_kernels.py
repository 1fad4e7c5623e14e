"""Kernels that walk the entries of a tar archive (ustar, GNU or PAX), and group them into WebDataset samples.

Throughout, `data` is the archive's bytes, and `at` and `end` are offsets in it.
"""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at, copy

BLOCK = 512
# What starts at an offset. MEMBER is a plain file, and LINK a hard or symbolic link. OTHER is a folder, a device,
# WebDataset's metadata and the like. Those three are sound entries.
MEMBER, LINK, OTHER, ZEROS, CUT, DAMAGED, SPARSE = range(7)
START, END, KEY_END, MEMBERS, LINKS = range(5)  # of a span
_CLOSING, _PADDED_TO = 2 * BLOCK, 20 * BLOCK  # the zeros that end an archive, and the multiple that most are filled to
SIZE, CHECKSUM, TYPE, _MAGIC, _PREFIX = 124, 148, 156, 257, 345
_PATH_IS, _SIZE_IS, _SPARSE = (np.frombuffer(text, np.uint8) for text in (b"path=", b"size=", b"GNU.sparse"))
_USTAR = np.frombuffer(b"ustar\0", np.uint8)
_HERE, _UNDERSCORES = np.frombuffer(b"./", np.uint8), np.frombuffer(b"__", np.uint8)
_SLASH, _DOT = b"/."
# Type flags. Those from HARD_LINK to _FIFO have no contents.
PLAIN, HARD_LINK, SYMBOLIC_LINK, _FIFO, _CONTIGUOUS = b"01267"
PAX, SOLARIS_PAX, _GLOBAL_PAX, _LONG_NAME, LONG_LINK_NAME, _OLD_SPARSE = b"xXgLKS"


@inlined
def has(data: Any, at: int, end: int, text: Any) -> bool:
    """Whether the bytes from `at` up to `end` start with `text`."""
    same = 0
    while same < len(text) and at + same < end and data[at + same] == text[same]:
        same += 1
    return same == len(text)


@inlined
def digits(data: Any, at: int, end: int, base: int) -> tuple[int, int]:
    """Parses up to 18 digits in `base`, from `at`. Returns their value and the offset after them."""
    value, end = 0, min(end, at + 18)
    while at < end and 48 <= data[at] < 48 + base:
        value, at = value * base + np.int64(data[at]) - 48, at + 1  # type: ignore[assignment]
    return value, at


@inlined
def header_number(data: Any, at: int, end: int) -> int:
    """Parses a numeric field of a tar header: octal, or binary if its first byte is 128. Returns -1 if malformed."""
    if data[at] == 0x80:
        value = 0
        for i in range(at + 1, end):
            value = min(value, 1 << 48) << 8 | np.int64(data[i])  # type: ignore[assignment]
        return value
    while at < end and data[at] == 32:
        at += 1
    value, at = digits(data, at, end, 8)
    return value if at == end or data[at] == 0 or data[at] == 32 else -1


@inlined
def text_end(data: Any, at: int, end: int) -> int:
    """Returns the offset of the first zero byte from `at`, or `end` if there is none."""
    while at < end and data[at]:
        at += 1
    return at


@inlined
def byte_sum(data: Any, at: int, count: int) -> Any:
    total = np.uint32(0)
    for octet in array_at(data.ctypes.data + at, count, np.uint8):
        total = np.uint32(total + octet)
    return np.int64(total)


@inlined
def pax_values(data: Any, line: int, end: int, name_key: Any) -> tuple[bool, int, int, int, bool]:
    """Parses the lines of a PAX extended header, from offset `line` up to `end`.

    Returns whether the header is well formed, the start and end of the value that follows `name_key`, the size that the
    header states, and whether it describes a sparse file. Offsets and the size are -1 if they are absent.
    """
    name, name_end, size, sparse = -1, -1, -1, False
    while line < end:  # each is "<length> <key>=<value>\n"
        length, key = digits(data, line, end, 10)
        line, key = line + length, key + 1
        if not key + 2 < line <= end or data[key - 1] != 32 or data[line - 1] != 10:
            return False, -1, -1, -1, False
        if has(data, key, line, name_key):
            name, name_end = key + len(name_key), line - 1
        elif has(data, key, line, _SIZE_IS):
            size, after = digits(data, key + len(_SIZE_IS), line, 10)
            if not key + len(_SIZE_IS) < after == line - 1:
                return False, -1, -1, -1, False
        sparse = sparse or has(data, key, line, _SPARSE)
    return True, name, name_end, size, sparse


@inlined
def _is_metadata(data: Any, at: int, end: int) -> bool:
    """Whether the first part of a path is like `__meta__`, which is how WebDataset marks what is in no sample."""
    at += len(_HERE) * has(data, at, end, _HERE)
    if not has(data, at, end, _UNDERSCORES):
        return False
    stop = at
    while stop < end and data[stop] != _SLASH:
        stop += 1
    return stop - at >= 4 and has(data, stop - 2, stop, _UNDERSCORES)


@inlined
def member_at(data: Any, at: int) -> tuple[int, int, int, int, int, int, int]:
    """Parses the archive's entry at offset `at`, with any extended headers before it.

    Returns the entry's kind (MEMBER, LINK, CUT and so on), the offset of the next entry, the offset and size of its
    contents, the start and end of its name, and the length of the ustar prefix that goes before the name. The last five
    are 0 if no header could be read.
    """
    first, end, name, name_end, stated, sparse = at, len(data), -1, -1, -1, False
    while True:
        start = at + BLOCK
        if start > end:
            return CUT, end, 0, 0, 0, 0, 0
        total, size = byte_sum(data, at, BLOCK), header_number(data, at + SIZE, at + SIZE + 12)
        if not total and at == first:
            return ZEROS, start, 0, 0, 0, 0, 0
        if size < 0 or total - byte_sum(data, at + CHECKSUM, 8) + 256 != header_number(data, at + CHECKSUM, at + TYPE):
            return DAMAGED, start, 0, 0, 0, 0, 0
        kind = data[at + TYPE]
        pax = kind == PAX or kind == SOLARIS_PAX or kind == _GLOBAL_PAX
        extends = pax or kind == _LONG_NAME or kind == LONG_LINK_NAME
        size = 0 if HARD_LINK <= kind <= _FIFO else stated if stated >= 0 and not extends else size
        after = start + (size + BLOCK - 1 & -BLOCK)
        if not extends:
            break
        if after > end:
            return CUT, end, 0, 0, 0, 0, 0
        sound, new_name, new_end, new_size, holes = pax_values(data, start, start + size if pax else start, _PATH_IS)
        if kind == _LONG_NAME:
            new_name, new_end = start, text_end(data, start, start + size)
        if (
            (pax or kind == _LONG_NAME) and start + size < after and data[start + size]
        ):  # its text goes on past its size
            sound = False
        # Readers disagree on a name or size that is given twice, or for all members.
        general = kind == _GLOBAL_PAX
        twice = new_name >= 0 and name >= 0 or new_size >= 0 and stated >= 0
        if not sound or twice or general and (new_name >= 0 or new_size >= 0 or holes):
            return DAMAGED, after, 0, 0, 0, 0, 0
        if general and at == first:
            return OTHER, after, 0, 0, 0, 0, 0
        name, name_end, stated = max(name, new_name), max(name_end, new_end), max(stated, new_size)
        at, sparse = after, sparse or holes
    plain, prefix = kind == PLAIN or kind == 0 or kind == _CONTIGUOUS, 0
    what = MEMBER if plain else LINK if HARD_LINK <= kind <= SYMBOLIC_LINK else OTHER
    if sparse or kind == _OLD_SPARSE:
        return SPARSE, min(after, end), 0, 0, 0, 0, 0
    if name < 0:
        name, name_end = at, text_end(data, at, at + 100)
        if has(data, at + _MAGIC, end, _USTAR):
            prefix = text_end(data, at + _PREFIX, at + _PREFIX + 155) - at - _PREFIX
    elif what != OTHER and name < name_end and data[name_end - 1] == _SLASH:
        return DAMAGED, start, 0, 0, 0, 0, 0
    if _is_metadata(data, at + _PREFIX, at + _PREFIX + prefix) if prefix else _is_metadata(data, name, name_end):
        what = OTHER
    return CUT if start + size > end else what, after, start, size, name, name_end, prefix


@jit
def member_in(address: int, size: int, at: int) -> tuple[int, int, int, int, int, int, int]:
    """Calls `member_at` from Python, for an archive of `size` bytes at `address`."""
    return member_at(array_at(address, size, np.uint8), at)


@inlined
def dot_of(data: Any, name: int, name_end: int) -> int:
    """Returns the offset of the first dot in a path's last part, which separates a sample's key from the extension.

    Returns -1 if that part has no dot or starts with one, since such a file belongs to no sample.
    """
    dot, part = -1, name_end
    while part > name and data[part - 1] != _SLASH:
        part -= 1
        dot = part if data[part] == _DOT else dot
    return dot if dot > part else -1


@inlined
def copy_name(into: Any, at: int, base: int, start: int, name: int, name_end: int, prefix: int) -> int:
    """Copies an entry's full name to `into[at:]`, and returns its length.

    The name is the `prefix` bytes of the header that ends at offset `start`, a slash if there are any, and the bytes
    from `name` up to `name_end`. `base` is the archive's address.
    """
    if prefix:
        copy(into.ctypes.data + at, base + start - BLOCK + _PREFIX, prefix)
        into[at + prefix] = _SLASH
        prefix += 1
    copy(into.ctypes.data + at + prefix, base + name, name_end - name)
    return prefix + name_end - name


@inlined
def _same(keys: Any, a: int, b: int, size: int) -> bool:
    return b - a == size and has(keys, a, b, array_at(keys.ctypes.data + b, size, np.uint8))


@inlined
def _note(spans: Any, row: int, start: int, end: int, key_end: int, members: int) -> None:
    spans[row, START], spans[row, END], spans[row, KEY_END], spans[row, MEMBERS] = start, end, key_end, members
    spans[row, LINKS] = 0


@jit
def walk(base: int, size: int, cut: bool, spans: Any, keys: Any) -> tuple[int, int]:
    """Fills a row of `spans` for each sample in the archive at address `base`, and packs the samples' keys in `keys`.

    Returns the number of rows and a status: -1 at the archive's end, 0 if `spans` is full, or 1 if `keys` is full.
    Unless the status is -1, the last row may be incomplete. `cut` says that the archive is known to be truncated.

    Damaged bytes inside a sample count as part of it. Those between samples get a row with no key and no members.
    """
    data = array_at(base, size, np.uint8)
    at = count = used = key = archive = 0
    open_, zeros, damage = False, -1, -1  # where a run of each began
    while True:
        what, after, start, _, name, name_end, prefix = member_at(data, at)
        dot = dot_of(data, name, name_end) if what == MEMBER or what == LINK or what == CUT else -1
        if damage < 0 and zeros >= 0 and what == CUT and (at == size or not data[at]):
            damage = at if cut else -1
        elif damage < 0 and what != ZEROS:
            if zeros >= 0:  # `cat` may have joined two archives. Other zeros stand where members were.
                ended = at - zeros == _CLOSING or at - zeros > _CLOSING and (at - archive) % _PADDED_TO == 0
                open_, archive, damage = open_ and not ended, at if ended else archive, -1 if ended else zeros
            if damage < 0 and (what == DAMAGED or what == SPARSE or what == CUT and dot < 0):
                damage = at
        zeros = -1 if what != ZEROS else at if zeros < 0 else zeros
        if count + 2 > len(spans):
            return count, 0
        length = 0
        if dot >= 0:
            if used + prefix + 1 + dot - name > len(keys):
                return count, 1
            length = copy_name(keys, used, base, start, name, dot, prefix)
        goes_on = dot >= 0 and open_ and _same(keys, key, used, length)
        if damage >= 0 and (dot >= 0 or what == CUT):
            # A sample that is cut in its last member's padding is not whole blocks, and so shows it.
            if not goes_on and not (open_ and damage > size and spans[count - 1, END] == size):
                _note(spans, count, min(damage, size), at if dot >= 0 else size, used, 0)
                count, open_ = count + 1, False
            damage = -1
        if goes_on:
            spans[count - 1, END] = min(after, size)
            spans[count - 1, MEMBERS] += 1
        elif dot >= 0:
            _note(spans, count, at, min(after, size), used + length, 1)
            count, key, used, open_ = count + 1, used, used + length, True
        if dot >= 0 and what == LINK:
            spans[count - 1, LINKS] += 1
        if what == CUT:
            return count, -1
        at = after
