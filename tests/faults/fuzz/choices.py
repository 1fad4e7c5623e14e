"""A fuzzer's input as a source of random choices, and the ways in which a sound file or message is spoilt."""

import random

from support.data_sets import chunk, varint

EDGES = sorted({sign * (1 << bits) + step for bits in (0, 3, 7, 8, 16, 20, 24, 28, 31, 32, 40, 56, 62, 63)
                for sign in (1, -1) for step in (-1, 0, 1)})  # fmt: skip


class Choices(random.Random):
    """Each choice takes bytes of the input, so a small change to it changes little. Past its end they are random."""

    def __init__(self, data):
        super().__init__(data[:4])
        self._data, self._at = data, 4

    def getrandbits(self, bits):
        start, self._at = self._at, self._at + (bits + 7) // 8
        if self._at > len(self._data):
            return super().getrandbits(bits)
        return int.from_bytes(self._data[start : self._at], "little") & (1 << bits) - 1

    def one_in(self, count):
        return self.randrange(count) == 0

    def noise(self, size):
        """Bytes that decide nothing, and so use up little of the input."""
        return random.Random(self.getrandbits(8)).randbytes(size)

    def number(self, near=0):
        return self.choice([self.choice(EDGES), self.randrange(18), near + self.randint(-9, 9), near * 2])

    def several(self, spoil, value):
        for _ in range(self.choice([1, 1, 1, 2, 2, 4])):
            value = spoil(self, value)
        return value


def little(value, size):
    return (value % (1 << 8 * size)).to_bytes(size, "little")


def overwritten(data, at, new):
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def overwrite(rng, data):
    """Damage that moves nothing."""
    at, size = rng.randrange(len(data) or 1), rng.choice([1, 1, 2, 4, 8])
    old = int.from_bytes(data[at : at + size], "little")
    return overwritten(data, at, rng.choice([
        little(old ^ 1 << rng.randrange(8), size),
        little(rng.number(old), size),
        little(rng.number(), size)[::-1],
        bytes(rng.choice([1, 16, 600])),
        rng.noise(rng.choice([1, 3, 40])),
    ]))  # fmt: skip


def spoil_bytes(rng, data):
    at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 5, 16, 512])
    match rng.randrange(8):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + size :]
        case 2:
            return data[:at] + rng.noise(size) + data[at:]
        case 3:
            return data[:at] + data[rng.randrange(len(data) + 1) :][:size] + data[at:]
    return overwrite(rng, data)


def spoil_list(rng, items, spoil):
    """Drops, repeats, moves or spoils one item."""
    items = list(items)
    if items:
        at = rng.randrange(len(items))
        match rng.randrange(8):
            case 0:
                del items[at]
            case 1:
                items.insert(rng.randrange(len(items) + 1), items[at])
            case 2:
                items.insert(rng.randrange(len(items)), items.pop(at))
            case 3:
                items.insert(at + rng.randrange(2), spoil(rng, items[at]))
            case _:
                items[at] = spoil(rng, items[at])
    return items


def _varint_at(data, at):
    end = next(i for i in range(at, at + 10) if data[i] < 128) + 1
    return sum((octet & 127) << 7 * i for i, octet in enumerate(data[at:end])), end


def _fields(message):
    """Each field's bytes, or None for what is no message."""
    at, fields = 0, []
    try:
        while at < len(message):
            tag, end = _varint_at(message, at)
            if tag & 7 in (0, 2):
                value, end = _varint_at(message, end)
            end += {0: 0, 1: 8, 5: 4}[tag & 7] if tag & 7 != 2 else value
            if tag < 8 or end > len(message):
                return None
            fields.append(message[at:end])
            at = end
    except (IndexError, KeyError, StopIteration):
        return None
    return fields


def _padded(rng, value):
    """A varint with more bytes than it needs, or than are allowed."""
    plain = varint(value)
    more = rng.choice([1, 2, 5 - len(plain), 6 - len(plain), 10 - len(plain), 11 - len(plain)])
    return (
        plain
        if more < 1
        else bytes(o | 128 for o in plain) + b"\x80" * (more - 1) + rng.choice([b"\0", b"\0", b"\x7e"])
    )


def _any_field(rng, number):
    wire = rng.choice([0, 0, 1, 2, 2, 2, 3, 4, 5, 7])
    size = rng.choice([0, 1, 4, 8])
    body = {0: varint(rng.number()), 1: rng.noise(8), 2: varint(size) + rng.noise(size), 5: rng.noise(4)}
    return varint(number << 3 | wire) + body.get(wire, varint(number << 3 | 4) * (wire == 3))


def _spoil_field(rng, field):
    tag, at = _varint_at(field, 0)
    number, wire = tag >> 3, tag & 7
    value, start = _varint_at(field, at) if wire in (0, 2) else (0, at)
    body = field[start:]
    if wire == 2 and _fields(body) and not rng.one_in(4):
        return chunk(number, spoil_message(rng, body))
    match rng.randrange(10):
        case 0:
            return _any_field(rng, rng.choice([number, rng.randrange(17), 1 << 28, 1 << 29]))
        case 1:
            return varint(rng.randrange(17) << 3 | wire) + field[at:]
        case 2:
            return _padded(rng, tag) + field[at:]
        case 3 if wire in (0, 2):
            return field[:at] + _padded(rng, value) + body
        case 4 | 5 if wire == 2:  # two runs, or two messages that merge
            cut = len(b"".join((_fields(body) or [body[: rng.choice([1, 4, 8])]])[: rng.randrange(3)]))
            return chunk(number, body[:cut]) + chunk(number, body[cut:])
        case 4:
            return chunk(number, field[at:])
        case 6 | 7 | 8 if wire == 2:
            return chunk(number, spoil_bytes(rng, body))
    return field[:at] + (varint(rng.number(value)) + body if wire in (0, 2) else rng.noise(len(body)))


def spoil_message(rng, message):
    """Changes a field at some depth, and mostly keeps the lengths around it right, so that a parser gets there."""
    fields = _fields(message)
    if not fields or rng.one_in(16):
        return spoil_bytes(rng, message)
    if rng.one_in(12):
        fields.insert(rng.randrange(len(fields) + 1), _any_field(rng, rng.randrange(17)))
        return b"".join(fields)
    return b"".join(spoil_list(rng, fields, _spoil_field))


def spoil_json(rng, value):
    if isinstance(value, dict) and value and not rng.one_in(16):
        key = rng.choice(list(value))
        return (
            {k: v for k, v in value.items() if k != key}
            if rng.one_in(8)
            else value | {key: spoil_json(rng, value[key])}
        )
    if isinstance(value, list) and value and not rng.one_in(4):
        return spoil_list(rng, value, spoil_json)
    number = rng.number(value if isinstance(value, int) else 0)
    others = [None, True, 1.5, float("inf"), 10**30, "", "1", [], {}, [number], [[number, rng.number()]], [value], [[]]]
    return number if rng.one_in(2) else rng.choice(others)
