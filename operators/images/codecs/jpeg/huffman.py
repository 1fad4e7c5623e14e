"""Emits the entropy decoder, which turns a JPEG's scan into blocks of 64 int16 coefficients in zigzag order.

A lookup by the next few bits gives an int64 entry for one or two AC coefficients. From its lowest byte up it holds the
bits that they take, how far each of them advances in the block, the bits of the first alone, and the two int16 values.
"""

import numpy as np

from blobflow.runtime.jit.emitter import (
    INT32,
    INT64,
    Operand,
    Value,
    Variable,
    alike,
    builder,
    constant,
    intrinsic,
    load,
    loop,
    maximum,
    select,
    store,
    when,
    while_loop,
)

UINT8, INT16, _UINT16 = map(np.dtype, (np.uint8, np.int16, np.uint16))
BLOCK_BYTES = 128
BLOCKS_OVERRUN = 4  # decoding a block may write to so many after it, and leaves zeros there
SCAN_OVERRUN = 2048  # bytes: more than one MCU can take, so that reading is checked only between MCUs

_LOOKUP_BITS = 11
_ENTRIES = 1 << _LOOKUP_BITS
_END_OF_BLOCK = 128  # as an advance, which no run of zeros reaches
_LIMITS_AT, _OFFSETS_AT = 2 * _ENTRIES, 2 * _ENTRIES + 128
_CODES_BYTES = _OFFSETS_AT + 128
LOOKUP_BYTES = 2 * _CODES_BYTES + 8 * _ENTRIES
_CHUNK = 32  # the bytes that are searched at once for a marker


def _shifted_down(value: Value, bits: Operand) -> Value:
    """Shifts zeros in at the top, where `>>` would repeat the sign."""
    return value.like(builder().lshr(value.ir, alike(value, bits)[1].ir))


def byte_at(address: Value) -> Value:
    return load(address, UINT8).astype(INT64)


def _extended(bits: Value, size: Value) -> Value:
    """The signed number that the top `size` bits stand for."""
    raw, whole = _shifted_down(_shifted_down(bits, 1), 63 - size), constant(1) << size
    return select(raw < whole >> 1, raw - whole + 1, raw)


def _entry(bits: Value, length: Value, symbol: Value) -> Value:
    """The entry for one AC symbol, whose code takes the top `length` bits. Its second value repeats the first."""
    size = symbol & 15
    advance = select((size == 0) & (symbol != 0xF0), _END_OF_BLOCK, (symbol >> 4) + 1)
    value = _extended(bits << length, size) & 0xFFFF
    return (length + size) * 0x01000001 | advance << 8 | value << 32 | value << 48


class Code:
    """One Huffman code: its table in the file, and memory for the length and symbol of each short code."""

    def __init__(self, table: Value, memory: Value) -> None:
        self._table, self._memory = table, memory

    def build(self) -> None:
        memory, code, first, filled = self._memory, Variable(0), Variable(0), Variable(0)
        for length in loop(1, 17):
            count = byte_at(self._table + length - 1)
            store(memory + _OFFSETS_AT + 4 * length, (first - code).astype(INT32))
            store(memory + _LIMITS_AT + 4 * length, (code + count).astype(INT32))
            for i in loop(0, select(length <= _LOOKUP_BITS, count, 0)):
                found = length << 8 | byte_at(self._table + 16 + first + i)
                stop = filled + (constant(_ENTRIES) >> length)
                for index in loop(filled.get(), stop):
                    store(memory + 2 * index, found.astype(INT16))
                filled.set(stop)
            code.set((code + count) * 2)
            first.set(first + count)
        for index in loop(filled.get(), _ENTRIES):
            store(memory + 2 * index, constant(0, INT16))

    def short(self, index: Value) -> Value:
        """A code's length times 256 plus its symbol, or 0 if it is longer than the index."""
        return load(self._memory + 2 * index, _UINT16).astype(INT64)

    def decode(self, bits: Value, failed: Variable) -> tuple[Value, Value]:
        """The length and the symbol of the code at the top of `bits`. If there is none, the symbol is 0."""
        found = Variable(self.short(_shifted_down(bits, 64 - _LOOKUP_BITS)))
        with when(found == 0, likely=False):
            for length in loop(_LOOKUP_BITS + 1, 17):
                code = _shifted_down(bits, 64 - length)
                limit, offset = (load(self._memory + at + 4 * length, INT32) for at in (_LIMITS_AT, _OFFSETS_AT))
                with when((found == 0) & (code < limit.astype(INT64))):
                    found.set(length << 8 | byte_at(self._table + 16 + code + offset.astype(INT64)))
            failed.set(failed | (found == 0))
        return found >> 8, found & 255


class Lookup:
    """The DC and AC codes of a component, in LOOKUP_BYTES of memory."""

    def __init__(self, dc_table: Value, ac_table: Value, memory: Value) -> None:
        self.dc, self.ac = Code(dc_table, memory), Code(ac_table, memory + _CODES_BYTES)
        self.entries = memory + 2 * _CODES_BYTES  # 0 where the first coefficient is longer than the index

    def build(self) -> None:
        self.dc.build()
        self.ac.build()
        for index in loop(0, _ENTRIES):
            found = self.ac.short(index)
            entry = _entry(index << 64 - _LOOKUP_BITS, found >> 8, found & 255)
            store(self.entries + 8 * index, select((found != 0) & (entry & 255 <= _LOOKUP_BITS), entry, 0))
        for index in loop(0, _ENTRIES):  # it reads only the parts of an entry that pairing leaves alone
            first = load(self.entries + 8 * index)
            second = load(self.entries + 8 * (index << (first & 255) & _ENTRIES - 1))
            bits = (first & 255) + (second >> 24 & 255)
            pair = first & 0xFFFFFF00FF00 | bits | (second & 0xFF00) << 8 | (second >> 32) << 48
            fits = (first != 0) & (second != 0) & (bits <= _LOOKUP_BITS) & (first & _END_OF_BLOCK << 8 == 0)
            store(self.entries + 8 * index, select(fits, pair, first))


class Scan:
    """Reads a scan, one restart interval at a time. `memory` has room for all its bytes, and SCAN_OVERRUN more."""

    def __init__(self, start: Value, end: Value, memory: Value) -> None:
        self._source, self._end, self._memory = Variable(start), end, memory
        self._next, self._stop = Variable(memory), Variable(memory)
        self._bits, self._count = Variable(0), Variable(0)  # the next bits from the top down, and how many are valid
        self.failed = Variable(constant(0) != 0)

    def begin_interval(self) -> Value:
        """Copies the bytes up to the next marker without their stuffing, and returns the marker, or 0 if none comes."""
        source, target, marker = self._source, Variable(self._memory), Variable(0)
        with while_loop(lambda: (marker == 0) & (source + 1 < self._end)):
            plain = Variable((byte_at(source) != 255).astype(INT64))
            store(target, load(source, UINT8))
            with when(source + _CHUNK + 1 < self._end):
                chunk = load(source, UINT8, _CHUNK)
                store(target, chunk)
                flags = Value(builder().bitcast((chunk == 255).ir, constant(0, INT32).ir.type), INT32)
                plain.set(flags.like(builder().cttz(flags.ir, constant(0, np.dtype(bool)).ir)).astype(INT64))
            source.set(source + plain)
            target.set(target + plain)
            with when((source + 1 < self._end) & (byte_at(source) == 255)):
                marker.set(byte_at(source + 1))
                store(target, constant(255, UINT8))
                target.set(target + (marker == 0).astype(INT64))
                source.set(source + 2)
        self._next.set(self._memory)
        self._stop.set(target)
        self._bits.set(0)
        self._count.set(0)
        self._refill()
        return marker.get()

    def check_position(self) -> None:
        """Fails if more bits were taken than the interval has."""
        self.failed.set(self.failed | ((self._next - self._stop) * 8 > self._count))

    def _refill(self) -> None:
        """Makes at least 56 bits valid, with no branch."""
        self._bits.set(self._bits | _shifted_down(intrinsic("bswap", load(self._next)), self._count))
        self._next.set(self._next + (63 - self._count >> 3))
        self._count.set(self._count | 56)

    def _take(self, bits: Value) -> None:
        self._bits.set(self._bits << bits)
        self._count.set(self._count - bits)

    def decode_block(self, lookup: Lookup, block: Value, previous_dc: Value) -> Value:
        """Decodes into a block of zeros, and returns its DC coefficient."""
        self._refill()
        length, size = lookup.dc.decode(self._bits.get(), self.failed)
        dc = previous_dc + _extended(self._bits << length, size)
        self._take(length + size)
        store(block, dc.astype(INT16))
        first, second, entry, before = Variable(0), Variable(0), Variable(0), Variable(0)
        with while_loop(lambda: second < 63):
            # At least 25 bits are left, so the lookup need not wait for the refill.
            entry.set(load(lookup.entries + 8 * _shifted_down(self._bits, 64 - _LOOKUP_BITS)))
            self._refill()
            before.set(self._bits)
            with when(entry == 0, likely=False):
                entry.set(_entry(before, *lookup.ac.decode(before, self.failed)))
            self._take(entry & 63)
            first.set(second + (entry >> 8 & 255))
            second.set(first + (entry >> 16 & 255))
            store(block + 2 * first, (entry >> 32).astype(INT16))
            store(block + 2 * second, (entry >> 48).astype(INT16))
        # If a pair's first coefficient has filled the block, the second was misread from the next block's bits.
        used = select(first >= 63, entry >> 24, entry) & 63
        self._bits.set(before << used)
        self._count.set(self._count + (entry & 63) - used)
        store(block + 2 * maximum(second, 64), constant(0, INT16))
        last = select(first >= 63, first, second)
        self.failed.set(self.failed | (last > 63) & (last < _END_OF_BLOCK))
        return dc
