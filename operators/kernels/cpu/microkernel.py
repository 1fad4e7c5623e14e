"""The GEMM microkernel: it computes a tile of results whose sums stay in registers.

Each step along K broadcasts one element from each of the tile's rows of A, and multiplies it by a row of packed B. An
element is four bytes: a float32, a pair of bfloat16 or int16, or four 8-bit integers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.symbolic import ceil_div, hint_of, is_symbolic
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT32,
    Value,
    Variable,
    call_named,
    load,
    loop,
    multiply_add,
    prefetch,
    type_of,
)
from blobflow.runtime.jit.llvm import LANES, REGISTERS, has_feature
from blobflow.runtime.jit.vector_math import BFLOAT16, dot_bfloat16

VECTOR_BYTES = 4 * LANES
# The most rows for each width in vectors. Sums, one row of B and a broadcast element must fit in the registers.
_MOST_ROWS = {4: 6, 3: 8, 2: 8, 1: 8} if REGISTERS == 32 else {2: 6, 1: 8}
WIDEST_PANEL = LANES * max(_MOST_ROWS)
# With 16 registers, one or two rows of such panels have too few sums to hide the latency of a multiply-add.
_THIN_ROWS = {4: 2} | _MOST_ROWS


def _dot_bytes(a: Value, b: Value, total: Value) -> Value:
    """Adds to each lane the four products of the unsigned bytes of `a` and the signed bytes of `b`, exactly."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
    return total.like(call_named(name, type_of(INT32, LANES), total.ir, a.ir, b.ir))


def _dot_words(a: Value, b: Value, total: Value) -> Value:
    """Adds to each lane the two products of the int16 pairs in that lane of `a` and of `b`."""
    products = a.view("i2").astype(INT32) * b.view("i2").astype(INT32)  # with the next line, one instruction on x86
    return total + (products.shuffled(range(0, 2 * LANES, 2)) + products.shuffled(range(1, 2 * LANES, 2)))


class Storage(NamedTuple):
    """How the GEMM multiplies A of one dtype."""

    element: DType  # of four bytes, as which A and packed B are loaded
    sums: DType
    dot: Callable[[Value, Value, Value], Value]
    in_flight: int = 8  # with fewer sums in a tile, each multiply-add waits for the one before


STORAGES = {
    FLOAT32: Storage(FLOAT32, FLOAT32, multiply_add),
    BFLOAT16: Storage(INT32, FLOAT32, dot_bfloat16, 12),
    np.dtype(np.uint8): Storage(INT32, INT32, _dot_bytes),
    np.dtype(np.int16): Storage(INT32, INT32, _dot_words),
}
# Without VNNI, the instruction that multiplies bytes saturates, so they are widened before the GEMM.
_HAS_VNNI = has_feature("avx512vnni") or (has_feature("avxvnni") and LANES == 8)
BYTE_STORAGE = np.dtype(np.uint8 if _HAS_VNNI else np.int16)


class Tile(NamedTuple):
    rows: int
    vectors: int

    @property
    def row_bytes(self) -> int:
        return self.vectors * VECTOR_BYTES


def panel_width(columns: Any, storage: Storage, is_thin: bool = False) -> int:
    """A narrower tile needs more loads for each multiply-add, which is counted as 0.3 of a vector.

    With `is_thin`, the panels need serve only an A of one or two rows.
    """
    if is_thin and REGISTERS == 16 and hint_of(columns) >= 4 * LANES:
        return 4 * LANES

    def cost(vectors: int) -> float:
        panels: int = ceil_div(hint_of(columns), vectors * LANES)
        return panels * (max(vectors, storage.in_flight / _MOST_ROWS[vectors]) + 0.3)

    return LANES * min(_MOST_ROWS, key=cost)


def tile_for(rows: Any, width: int, storage: Storage, has_table: bool = False) -> Tile:
    """The last tile repeats the last row, so this picks the height that wastes least."""
    most = _THIN_ROWS[width // LANES]
    most -= has_table and width == 3 * LANES  # with a table of offsets, the tallest tile of that width is slower
    if is_symbolic(rows) or rows > 16 * most:
        return Tile(most, width // LANES)
    heights, least = (most, most - 1, min(most, 4), 2, 1), storage.in_flight * LANES / width
    return Tile(min(heights, key=lambda h: ceil_div(rows, h) * (max(h, least) + 0.3 + h / 99)), width // LANES)


def multiply_tile(
    sums: Sequence[Sequence[Variable]],
    rows: Sequence[Value],
    offset_of: Callable[[Value], Value],
    steps: Value,
    packed: Value,
    storage: Storage,
    ahead: Value | None,
    row_of_b: Callable[[Value], Value] | None = None,
) -> None:
    """Emits the loop along K. `rows` are addresses in A, and `offset_of(step)` is the distance from them in bytes.

    Each step also prefetches one cache line from `ahead` on, which is the part of B that comes next. Where B is not
    packed, `row_of_b(step)` is the distance from `packed`.
    """
    vectors, dtype, dot = len(sums[0]), storage.element, storage.dot
    for step in loop(0, steps):
        offset, start = offset_of(step), packed + (row_of_b(step) if row_of_b else step * (vectors * VECTOR_BYTES))
        weights = [load(start, dtype, LANES, offset=i * VECTOR_BYTES) for i in range(vectors)]
        if ahead is not None and min(vectors, len(rows)) > 1:  # a thinner tile is bound by its loads
            prefetch(ahead, 2, step * 64)
        for row, totals in zip(rows, sums, strict=True):
            element = load(row, dtype, offset=offset).splat(LANES)
            for total, weight in zip(totals, weights, strict=True):
                total.set(dot(element, weight, total))
