"""Finds the records of CSV and JSON Lines, and tells which of a CSV's cells are numbers. Arrow then parses them."""

from typing import Any

import numpy as np

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import array_at

# Of a record: the offset after it, its lines, its cells, and those up to the last one that is not empty.
END, LINES, WIDTH, USED = range(4)
BAD_QUOTES = NOT_AN_OBJECT = -1  # in place of a width
TOO_DEEP = -2

# The kinds of cell. PADDED is like 007, and HUGE is past int64. POINT and COMMA have that decimal mark, and the
# GROUPED ones could have thousands instead, as 1.234 could.
TEXT, EMPTY, MISSING, FALSE, TRUE, INTEGER, PADDED, HUGE, POINT, GROUPED_POINT, COMMA, GROUPED_COMMA = range(12)
KINDS = 12

_LF, _CR, _QUOTE, _SPACE, _TAB, _BACKSLASH, _PLUS, _MINUS, _DOT, _COMMA, _ZERO, _NINE, _E = b'\n\r" \t\\+-.,09e'
_BRACE, _BRACKET, _END_BRACE, _END_BRACKET = b"{[}]"
_ONES = 0x0101010101010101


@inlined
def _line_end(data: Any, at: int) -> int:
    while at < len(data) and data[at] != _LF and data[at] != _CR:
        at += 1
    return at


@inlined
def _after_break(data: Any, at: int) -> int:
    return min(len(data), at + 1 + int(at + 1 < len(data) and data[at] == _CR and data[at + 1] == _LF))


@jit
def csv_records(data: Any, delimiter: int, has_quotes: bool, is_last: bool, records: Any) -> int:
    """Fills a row of `records` for each whole record, and returns their number. One with bad quotes is one line."""
    count, start, size = 0, 0, len(data)
    while start < size:
        at, lines, width, used = start, 1, 0, 0
        while True:
            width += 1
            if has_quotes and at < size and data[at] == _QUOTE:
                at += 1
                opened = at
                while at < size and (data[at] != _QUOTE or (at + 1 < size and data[at + 1] == _QUOTE)):
                    lines += int(data[at] == _LF)
                    at += 1 + int(data[at] == _QUOTE)
                used = width if at > opened else used
                at += 1
                if at > size or (at < size and data[at] != delimiter and data[at] != _LF and data[at] != _CR):
                    if at > size and not is_last:
                        return count
                    at, lines, width, used = _line_end(data, start), 1, BAD_QUOTES, 1
                    break
            else:
                while at < size and data[at] != delimiter and data[at] != _LF and data[at] != _CR:
                    used = width if data[at] != _SPACE and data[at] != _TAB else used
                    at += 1
            if at == size or data[at] != delimiter:
                break
            at += 1
        if not is_last and (at >= size or (at + 1 == size and data[at] == _CR)):
            return count
        start = _after_break(data, at)
        records[count, END], records[count, LINES], records[count, WIDTH], records[count, USED] = (
            start,
            lines,
            width,
            used,
        )
        count += 1
    return count


@inlined
def _plain_words_end(data: Any, at: int) -> int:
    """Skips eight bytes of a JSON string at a time, until they hold a quote, a backslash or a line feed."""
    while at + 8 <= len(data):
        word = array_at(data.ctypes.data + at, 1, np.int64)[0]
        a, b, c = word ^ _QUOTE * _ONES, word ^ _BACKSLASH * _ONES, word ^ _LF * _ONES
        if (a - _ONES & ~a | b - _ONES & ~b | c - _ONES & ~c) & _ONES << 7:  # one of them has a byte of zero
            break
        at += 8
    return at


@jit
def json_records(data: Any, most_depth: int, is_last: bool, records: Any) -> int:
    """Like `csv_records`. A line has the width 1 if its brackets make one object."""
    count, start, size = 0, 0, len(data)
    while start < size:
        at, depth, width, used = start, 0, 1, 0
        while at < size and data[at] != _LF and data[at] != _CR:
            letter = data[at]
            at += 1
            if letter == _SPACE or letter == _TAB:
                continue
            if depth <= 0 and (used or letter != _BRACE):
                width = min(width, NOT_AN_OBJECT)
            used = 1
            if letter == _QUOTE:
                at = _plain_words_end(data, at)
                while at < size and data[at] != _QUOTE and data[at] != _LF:
                    if data[at] == _BACKSLASH and at + 1 < size and data[at + 1] != _LF:
                        at = _plain_words_end(data, at + 2)
                    else:
                        at += 1
                at += int(at < size and data[at] == _QUOTE)
            elif letter == _BRACE or letter == _BRACKET:
                depth += 1
                width = TOO_DEEP if depth > most_depth else width
            elif letter == _END_BRACE or letter == _END_BRACKET:
                depth -= 1
        if not is_last and (at >= size or (at + 1 == size and data[at] == _CR)):
            return count
        start = _after_break(data, at)
        records[count, END], records[count, LINES], records[count, USED] = start, 1, used
        records[count, WIDTH] = min(width, NOT_AN_OBJECT) if depth else width
        count += 1
    return count


@inlined
def _trimmed(data: Any, at: int, end: int) -> tuple[int, int]:
    while at < end and (data[at] == _SPACE or data[at] == _TAB):
        at += 1
    while at < end and (data[end - 1] == _SPACE or data[end - 1] == _TAB):
        end -= 1
    return at, end


@inlined
def _digits_end(data: Any, at: int, end: int) -> int:
    while at < end and _ZERO <= data[at] <= _NINE:
        at += 1
    return at


@inlined
def _number_kind(data: Any, start: int, end: int) -> int:
    first = start + int(data[start] == _PLUS or data[start] == _MINUS)
    at = _digits_end(data, first, end)
    whole = at - first
    if at == end:
        value = np.uint64(0)
        for i in range(first, min(end, first + 19)):
            value = value * np.uint64(10) + np.uint64(data[i] - _ZERO)
        if whole > 19 or value > np.uint64(2**63 - 1) + np.uint64(data[start] == _MINUS):
            return HUGE
        return TEXT if not whole else PADDED if whole > 1 and data[first] == _ZERO else INTEGER
    kind, fraction = COMMA if data[at] == _COMMA else POINT, 0
    if data[at] == _DOT or data[at] == _COMMA:
        fraction = _digits_end(data, at + 1, end) - at - 1
        at += 1 + fraction
    if not (whole and fraction if kind == COMMA else whole or fraction):
        return TEXT
    if at == end:
        return kind + int(fraction == 3 and 1 <= whole <= 3 and data[first] != _ZERO)
    if data[at] | 32 != _E:
        return TEXT
    at += 1 + int(at + 1 < end and (data[at + 1] == _PLUS or data[at + 1] == _MINUS))
    return kind if at < end and _digits_end(data, at, end) == end else TEXT


@jit
def classify(data: Any, ends: Any, words: Any, kinds: Any) -> None:
    """Fills in the kind of each string. A row of `words` has a word of up to 8 bytes, in lower case, and its kind."""
    for i in range(len(kinds)):
        at, end = _trimmed(data, ends[i], ends[i + 1])
        kind = EMPTY if at == end else _number_kind(data, at, end)
        if kind == TEXT and end - at <= 8:
            word = np.int64(0)
            for k in range(at, end):
                word = word << 8 | (np.int64(data[k]) | 32 if 65 <= data[k] <= 90 else np.int64(data[k]))
            for k in range(len(words)):
                kind = words[k, 1] if words[k, 0] == word else kind
        kinds[i] = kind


@jit
def normalise(data: Any, ends: Any, is_wanted: Any, target: Any, target_ends: Any) -> None:
    """Writes numbers as Arrow parses them: trimmed, with a point, and with no plus in front. Other cells become 0."""
    size = 0
    for i in range(len(is_wanted)):
        target_ends[i] = size
        if is_wanted[i]:
            at, end = _trimmed(data, ends[i], ends[i + 1])
            for k in range(at + int(data[at] == _PLUS), end):
                target[size] = _DOT if data[k] == _COMMA else data[k]
                size += 1
        else:
            target[size] = _ZERO
            size += 1
    target_ends[len(is_wanted)] = size
