"""Emits the stages from coefficients to pixels, in the integer arithmetic that libjpeg uses by default."""

import functools
import operator

from blobflow.operators.images.codecs.jpeg.huffman import INT16, UINT8
from blobflow.runtime.jit.emitter import (
    INT32,
    Value,
    load,
    maximum,
    minimum,
    select,
    stack_space,
    store,
    transposed,
    when,
)
from blobflow.runtime.jit.llvm import LANES
from blobflow.runtime.native.loop_nests import move_bytes

# A block's positions in the order of its coefficients: by diagonals, whose direction alternates.
_ZIGZAG = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))
_DCT_BITS, _EXTRA_BITS, _COLOR_BITS = 13, 2, 16  # of the DCT's factors, between its passes, and of the colours' factors
_MOST_BETWEEN_PASSES = 1 << 14


def _fixed(factor: float, bits: int = _DCT_BITS) -> int:
    return round(factor * (1 << bits))


def _clipped(level: Value) -> Value:
    return minimum(maximum(level, 0), 255)


def _inverse_dct(x: list[Value], shift: int, bias: int = 0) -> list[Value]:
    """The transform of eight points by Loeffler, Ligtenberg and Moschytz (1989), rounded and then biased."""
    turned = (x[2] + x[6]) * _fixed(0.541196100)
    outer, inner = turned + x[2] * _fixed(0.765366865), turned - x[6] * _fixed(1.847759065)
    offset = (1 << shift - 1) + (bias << shift)
    total, difference = (((x[0] + x[4]) << _DCT_BITS) + offset), (((x[0] - x[4]) << _DCT_BITS) + offset)
    even = [total + outer, difference + inner, difference - inner, total - outer]
    shared = (x[1] + x[3] + x[5] + x[7]) * _fixed(1.175875602)
    of_1_7, of_3_5 = (x[1] + x[7]) * -_fixed(0.899976223), (x[3] + x[5]) * -_fixed(2.562915447)
    of_3_7, of_1_5 = shared - (x[3] + x[7]) * _fixed(1.961570560), shared - (x[1] + x[5]) * _fixed(0.390180644)
    odd = [
        x[1] * _fixed(1.501321110) + of_1_7 + of_1_5,
        x[3] * _fixed(3.072711026) + of_3_5 + of_3_7,
        x[5] * _fixed(2.053119869) + of_3_5 + of_1_5,
        x[7] * _fixed(0.298631336) + of_1_7 + of_3_7,
    ]
    pairs = list(zip(even, odd, strict=True))
    return [a + b >> shift for a, b in pairs] + [a - b >> shift for a, b in reversed(pairs)]


def write_block(block: Value, quantizers: Value, target: Value, pitch: Value) -> Value:
    """Turns a block of coefficients into 8 x 8 levels.

    Returns whether they are larger than any image's. libjpeg-turbo's sums of 16 bits would then overflow.
    """
    scaled = load(block, INT16, 64) * load(quantizers, UINT8, 64).astype(INT16)
    natural = scaled.shuffled([_ZIGZAG.index(i) for i in range(64)])
    rows = [natural.shuffled(range(8 * y, 8 * y + 8)).astype(INT32) for y in range(8)]
    rows = _inverse_dct(rows, _DCT_BITS - _EXTRA_BITS)
    columns = transposed(rows)
    for y, row in enumerate(transposed(_inverse_dct(columns, _DCT_BITS + _EXTRA_BITS + 3, 128))):
        store(target + y * pitch, _clipped(row).astype(UINT8))
    any_bits: Value = functools.reduce(operator.or_, [row + _MOST_BETWEEN_PASSES for row in rows])
    return (any_bits & -2 * _MOST_BETWEEN_PASSES != 0).any()


def levels_at(address: Value) -> Value:
    return load(address, UINT8, LANES).astype(INT32)


def upsampled(near: Value, far: Value, is_vertical: Value) -> Value:
    """Interpolates LANES chroma levels from half as many in each of two rows, which are one unless `is_vertical`."""

    def column_sums(offset: int) -> Value:
        nearer, farther = (load(row + offset, UINT8, LANES // 2).astype(INT16) for row in (near, far))
        return nearer * 3 + farther

    centre = column_sums(0) * 3
    even = centre + column_sums(-1) + select(is_vertical, 8, 4).astype(INT16)
    odd = centre + column_sums(1) + select(is_vertical, 7, 8).astype(INT16)
    return (even.shuffled([i // 2 + i % 2 * (LANES // 2) for i in range(LANES)], odd) >> 4).astype(INT32)


def write_pixels(target: Value, room: Value, luma: Value, cb: Value, cr: Value, is_bgr: Value) -> None:
    """Converts LANES pixels from YCbCr, and stores them, or the first `room` if that is fewer."""

    def channel(of_cb: float, of_cr: float) -> Value:
        mixed = (cb - 128) * _fixed(of_cb, _COLOR_BITS) + (cr - 128) * _fixed(of_cr, _COLOR_BITS)
        return _clipped(luma + (mixed + (1 << _COLOR_BITS - 1) >> _COLOR_BITS))

    red_at, spare = select(is_bgr, 16, 0).astype(INT32), stack_space(3 * LANES)
    packed = channel(0, 1.402) << red_at | channel(-0.34414, -0.71414) << 8 | channel(1.772, 0) << 16 - red_at
    store(
        select(room < LANES, spare, target), packed.view(UINT8).shuffled([i // 3 * 4 + i % 3 for i in range(3 * LANES)])
    )
    with when(room < LANES):
        move_bytes(target, spare, 3 * room)
