"""Walks a tar's members: ustar, GNU and PAX."""

from typing import Any

import numpy as np

from blobflow.runtime.jit import inlined, jit
from blobflow.runtime.memory_kernels import array_at, copy

BLOCK = 512
# What starts at an offset. A member is a plain file; OTHER is a folder, a link and the like.
MEMBER, OTHER, ZEROS, CUT, DAMAGED = range(5)
_SIZE, _CHECKSUM, _TYPE, _MAGIC, _PREFIX = 124, 148, 156, 257, 345
_PATH_IS, _SIZE_IS, _SPARSE = (np.frombuffer(text, np.uint8) for text in (b"path=", b"size=", b"GNU.sparse"))
_USTAR = np.frombuffer(b"ustar\0", np.uint8)
_SLASH, _DOT = b"/."


@inlined
def has(data: Any, at: int, end: int, text: Any) -> bool:
    same = 0
    while same < len(text) and at + same < end and data[at + same] == text[same]:
        same += 1
    return same == len(text)


@inlined
def digits(data: Any, at: int, end: int, base: int) -> tuple[int, int]:
    """A number of up to 18 digits, and the offset after it."""
    value, end = 0, min(end, at + 18)
    while at < end and 48 <= data[at] < 48 + base:
        value, at = value * base + np.int64(data[at]) - 48, at + 1  # type: ignore[assignment]
    return value, at


@inlined
def _number(data: Any, at: int, end: int) -> int:
    """Octal, or after a byte of 128, binary. It is -1 for anything else."""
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
def _text_end(data: Any, at: int, end: int) -> int:
    while at < end and data[at]:
        at += 1
    return at


@inlined
def _sum(data: Any, at: int, count: int) -> Any:
    total = np.uint32(0)
    for octet in array_at(data.ctypes.data + at, count, np.uint8):
        total = np.uint32(total + octet)
    return np.int64(total)


@inlined
def member_at(data: Any, at: int) -> tuple[int, int, int, int, int, int, int]:
    """What starts at an offset, and the offset after it; then for a member, where its bytes start, how many they
    are, where its name starts and ends, and how many bytes of its header's prefix go before the name.
    """
    end, name, name_end, stated, sparse = len(data), -1, -1, -1, False
    while True:
        start = at + BLOCK
        if start > end:
            return CUT, end, 0, 0, 0, 0, 0
        total, size = _sum(data, at, BLOCK), _number(data, at + _SIZE, at + _SIZE + 12)
        if not total:
            return ZEROS, start, 0, 0, 0, 0, 0
        if size < 0 or total - _sum(data, at + _CHECKSUM, 8) + 256 != _number(data, at + _CHECKSUM, at + _TYPE):
            return DAMAGED, start, 0, 0, 0, 0, 0
        kind = data[at + _TYPE]
        extends = kind == ord("x") or kind == ord("L") or kind == ord("K")
        size = 0 if ord("1") <= kind <= ord("6") else stated if stated >= 0 and not extends else size
        after = start + (size + BLOCK - 1 & -BLOCK)
        if kind == ord("L") and after <= end:
            name, name_end = start, _text_end(data, start, start + size)
        line = start
        while kind == ord("x") and after <= end and line < start + size:  # each is "<length> <key>=<value>\n"
            length, key = digits(data, line, start + size, 10)
            line, key = line + length, key + 1
            if not key + 2 < line <= start + size or data[key - 1] != 32 or data[line - 1] != 10:
                return DAMAGED, after, 0, 0, 0, 0, 0
            if has(data, key, line, _PATH_IS):
                name, name_end = key + len(_PATH_IS), line - 1
            elif has(data, key, line, _SIZE_IS):
                stated = digits(data, key + len(_SIZE_IS), line, 10)[0]
            sparse = sparse or has(data, key, line, _SPARSE)
        if not extends:
            break
        at = after
    prefix = 0
    if name < 0:
        name, name_end = at, _text_end(data, at, at + 100)
        if has(data, at + _MAGIC, end, _USTAR):
            prefix = _text_end(data, at + _PREFIX, at + _PREFIX + 155) - at - _PREFIX
    plain = (kind == ord("0") or kind == 0 or kind == ord("7")) and not sparse
    return CUT if start + size > end else MEMBER if plain else OTHER, after, start, size, name, name_end, prefix


@inlined
def dot_of(data: Any, name: int, name_end: int) -> int:
    """The first dot of a name's last part, which ends the sample's key. It is -1 for a file that is in no sample."""
    dot, part = -1, name_end
    while part > name and data[part - 1] != _SLASH:
        part -= 1
        dot = part if data[part] == _DOT else dot
    return dot if dot > part else -1


@inlined
def _same(keys: Any, a: int, b: int, size: int) -> bool:
    return b - a == size and has(keys, a, b, array_at(keys.ctypes.data + b, size, np.uint8))


@jit
def walk(base: int, size: int, spans: Any, keys: Any) -> tuple[int, int]:
    """Notes each sample's start, end and the end of its key. Returns how many, and -1 if that is all of them, 0 if
    `spans` is full or 1 if `keys` is. The last one noted is whole only in the first case.

    Damage belongs to the sample around it, or to one before it that lacks members. Otherwise it is a keyless sample.
    """
    data = array_at(base, size, np.uint8)
    at = count = used = key = members = usual = 0
    open_, ended, damage = False, False, -1
    while True:
        what, after, start, _, name, name_end, prefix = member_at(data, at)
        if what == DAMAGED and damage < 0:
            damage = at
        dot = dot_of(data, name, name_end) if what == MEMBER or what == CUT else -1
        closed = ended and (at == size or not data[at])  # an archive ends with zeros
        if what == CUT and dot < 0 and damage < 0 and not closed:
            damage = at
        if damage < 0 or what != ZEROS:
            ended = what == ZEROS
        if count + 2 > len(spans):
            return count, 0
        length = 0
        if dot >= 0:
            length = prefix + (prefix > 0) + dot - name
            if used + length > len(keys):
                return count, 1
            if prefix:
                copy(keys.ctypes.data + used, base + start - BLOCK + _PREFIX, prefix)
                keys[used + prefix] = _SLASH
            copy(keys.ctypes.data + used + length - (dot - name), base + name, dot - name)
        goes_on = dot >= 0 and open_ and _same(keys, key, used, length)
        if damage >= 0 and (dot >= 0 or what == CUT):
            if open_ and (goes_on or members < usual or damage > size):
                # A sample that is not whole blocks is known to be cut, so one that is cut between members loses a byte.
                spans[count - 1, 1] = at if dot >= 0 else size - (damage == size)
            else:
                spans[count, 0], spans[count, 1], spans[count, 2] = min(damage, size), at if dot >= 0 else size, used
                count, open_ = count + 1, False
            damage = -1
        if dot >= 0:
            if not goes_on:
                spans[count, 0], spans[count, 2] = at, used + length
                count, key, used, usual, members, open_ = count + 1, used, used + length, members, 0, True
            spans[count - 1, 1], members = min(after, size), members + 1
        if what == CUT:
            return count, -1
        open_ = open_ and not ended
        at = after
