"""The positions of each row's few largest or smallest floats. Ties go to the lower index, and NaN comes last."""

import numpy as np
from llvmlite import ir

from blobflow.runtime.ir.values import Array
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    INT32,
    INT64,
    Mask,
    Value,
    Variable,
    builder,
    call_named,
    constant,
    load,
    loop,
    minimum,
    select,
    stack_space,
    store,
    vectors,
    when,
    while_loop,
)
from blobflow.runtime.native.host_kernel import host_kernel
from blobflow.runtime.native.tasks import Pointer

_ABSENT = 2**31 - 1  # the key of a lane past the end of a row


def top_positions(rows: Array, count: int, largest: bool) -> Array:
    """`rows` is a contiguous matrix with at least `count` columns, which is at most 32."""
    positions = np.zeros((len(rows), count), np.int64)
    host_kernel(_select, largest, max(16, 2 << (count - 1).bit_length()))(rows, positions)
    return positions


def _keys(largest: bool, address: Value, lanes: int = 1, mask: Mask = None) -> Value:
    """Loads numbers as integers that are least for those that come first."""
    x = load(address, FLOAT32, lanes, mask)
    size = x.view(INT32) & 0x7FFFFFFF
    keys = select(x != x, _ABSENT - 1, select(x > 0 if largest else x < 0, -size, size))
    return keys if mask is None else select(mask, keys, _ABSENT)


def _bits(mask: Value) -> Value:
    return Value(builder().zext(builder().bitcast(mask.ir, ir.IntType(mask.lanes)), ir.IntType(64)), INT64)


def _count_of(bits: Value) -> Value:
    return bits.like(call_named("llvm.ctpop.i64", bits.ir.type, bits.ir))


def _bound(largest: bool, lanes: int, row: Value, size: Value, count: Value) -> Value:
    """The least keys of the lanes give a bound that `count` keys are within, and few more."""
    leaders, held = Variable(constant(_ABSENT, INT32, lanes)), stack_space(4 * lanes)
    for column, mask in vectors(0, size, lanes):
        leaders.set(minimum(leaders, _keys(largest, row + column * 4, lanes, mask)))
    store(held, leaders)
    bound = Variable(constant(_ABSENT - 1, INT32))
    for lane in loop(0, lanes):
        leader = load(held + lane * 4, INT32)
        bound.set(minimum(bound, select(_count_of(_bits(leaders <= leader)) >= count, leader, _ABSENT)))
    return bound.get()


def _select(largest: bool, lanes: int, rows: Pointer, positions: Pointer) -> None:
    """Each key within the bound is inserted into a sorted list. Once that is full, its last key is the bound."""
    size, count, kept = rows.shape[1], positions.shape[1], stack_space(4 * lanes) + 4
    store(kept - 4, constant(-_ABSENT, INT32))  # no key moves past this one
    for number in loop(0, rows.shape[0]):
        row, found, filled = rows.at(number), positions.at(number), Variable(0)
        bound = Variable(_bound(largest, lanes, row, size, count))
        for column, mask in vectors(0, size, lanes):
            candidates = Variable(_bits(_keys(largest, row + column * 4, lanes, mask) <= bound))
            with while_loop(lambda: candidates != 0):  # noqa: B023 (it is emitted at once)
                position = column + _count_of(~candidates & (candidates - 1))
                candidates.set(candidates & (candidates - 1))
                with when((key := _keys(largest, row + position * 4)) <= bound):
                    filled.set(minimum(filled + 1, count))
                    _insert(kept, found, filled - 1, key, position)
                    bound.set(select(filled == count, load(kept + (filled - 1) * 4, INT32) - 1, bound))


def _insert(keys: Value, positions: Value, last: Value, key: Value, position: Value) -> None:
    place = Variable(last)
    with while_loop(lambda: load(keys + (place - 1) * 4, INT32) > key):
        store(keys + place * 4, load(keys + (place - 1) * 4, INT32))
        store(positions + place * 8, load(positions + (place - 1) * 8))
        place.set(place - 1)
    store(keys + place * 4, key)
    store(positions + place * 8, position)
